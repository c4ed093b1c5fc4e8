//! The one error type. A message names the thing, gives the numbers and suggests a next move.

crate::named! {
    /// Why a search ended.
    Stop, "reason for stopping", Placement:
    /// It showed that nothing is better, or that nothing fits.
    Proved = "proved",
    /// Its steps ran out with more to try, so more effort may help.
    Budget = "budget",
    /// All that it can try had stopped helping.
    Stalled = "stalled",
}

/// What went wrong, as far as a program needs to tell cases apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Graph,
    EmptyGraph,
    Shape,
    Format,
    Placement,
    Conflict,
    DoesNotFit(Stop),
    InvalidPlan,
    Overflow,
    Type,
    Interrupted,
}

#[derive(Clone, Debug, derive_more::Display, derive_more::Error)]
#[display("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

/// An [`Error`] of the given kind with a formatted message.
#[macro_export]
macro_rules! error {
    ($kind:ident $(($stop:expr))?, $($message:tt)*) => {
        $crate::Error { kind: $crate::ErrorKind::$kind $(($stop))?, message: format!($($message)*) }
    };
}

/// Returns early with [`error!`].
#[macro_export]
macro_rules! bail {
    ($($arguments:tt)*) => { return Err($crate::error!($($arguments)*)) };
}

/// "Did you mean ...?" for the candidates nearest to `name`, or nothing if none is near.
pub fn suggest(name: &str, candidates: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    // Comparing is quadratic, so only the start of a very long name counts.
    let folded =
        |text: &str| text.chars().take(120).flat_map(char::to_lowercase).collect::<String>();
    let wanted = folded(name).replace(['*', '?'], "");
    let mut near: Vec<(f64, String)> = Vec::new();
    for candidate in candidates {
        let candidate = candidate.as_ref();
        let lower = folded(candidate);
        let head: String = lower.chars().take(wanted.chars().count()).collect();
        let score = strsim::normalized_damerau_levenshtein(&wanted, &lower)
            .max(0.8 * strsim::normalized_damerau_levenshtein(&wanted, &head))
            .max(if lower.contains(&wanted) { 0.7 } else { 0.0 });
        if score >= 0.5 && near.iter().all(|(_, seen)| seen != candidate) {
            near.insert(near.partition_point(|(s, _)| *s >= score), (score, candidate.into()));
            near.truncate(3);
        }
    }
    let names: Vec<_> = near.iter().map(|(_, name)| format!("'{name}'")).collect();
    if names.is_empty() { String::new() } else { format!(" Did you mean {}?", names.join(" or ")) }
}
