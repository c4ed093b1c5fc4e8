//! Enums that users and files spell by name.

/// Declares a fieldless enum whose variants have names, and aliases, that parse ignoring case.
#[macro_export]
macro_rules! named {
    ($(#[$meta:meta])* $name:ident, $what:literal, $kind:ident:
        $($(#[$own:meta])* $variant:ident = $text:literal $(| $alias:literal)*),* $(,)?) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$own])* #[serde(rename = $text)] $variant),*
        }

        impl $name {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text),*
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;
            fn from_str(text: &str) -> $crate::Result<Self> {
                $(if [$text $(, $alias)*].iter().any(|name| text.eq_ignore_ascii_case(name)) {
                    return Ok(Self::$variant);
                })*
                let known = [$($text),*].join(", ");
                $crate::bail!($kind, "Unknown {} '{text}'. Use one of: {known}.", $what)
            }
        }
    };
}
