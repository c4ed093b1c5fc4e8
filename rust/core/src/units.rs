//! Times and sizes, as types that do not mix.
//!
//! Both stay within 63 bits, so they fit NumPy's `int64` and two can be added.

use std::fmt;
use std::ops::Mul;

use derive_more::{Add, AddAssign, Display, Into, Sub, SubAssign, Sum};
use itertools::Itertools;

use crate::{Result, error};

pub const LIMIT: u64 = i64::MAX as u64;

macro_rules! unit {
    ($(#[$meta:meta])* $name:ident) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Add, AddAssign, Sub, SubAssign, Sum, Into, serde::Serialize, serde::Deserialize)]
        #[into(u64, u128)]
        pub struct $name(pub u64);

        impl $name {
            pub const ZERO: Self = Self(0);
            /// More than any real amount: no limit, or never.
            pub const MAX: Self = Self(u64::MAX);

            /// `value`, or an overflow error about `what`.
            pub fn narrow(value: u128, what: &str) -> Result<Self> {
                narrow(value, what).map(Self)
            }

            pub fn checked_sum(values: impl IntoIterator<Item = Self>, what: &str) -> Result<Self> {
                Self::narrow(values.into_iter().map(u128::from).sum(), what)
            }

            pub fn is_zero(self) -> bool {
                self.0 == 0
            }

            pub fn as_f64(self) -> f64 {
                self.0 as f64
            }

            pub fn saturating_add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }

            pub fn saturating_sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }

            /// Adds `amount` if `sign` is 1, and takes it away if `sign` is -1.
            pub fn add_signed(&mut self, sign: i64, amount: Self) {
                self.0 = self.0.wrapping_add_signed(sign * amount.0 as i64);
            }
        }

        impl Mul<u64> for $name {
            type Output = Self;
            fn mul(self, times: u64) -> Self {
                Self(self.0.saturating_mul(times))
            }
        }
    };
}

unit!(
    #[derive(Display)]
    #[display("{_0} ns")]
    Nanos
);
unit!(Bytes);

/// In binary units: `336 B`, `1.50 MiB`.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0.checked_ilog(1024).unwrap_or(0) {
            0 => format!("{} B", self.0),
            power => {
                let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
                format!("{:.2} {unit}", self.as_f64() / 1024f64.powi(power as i32))
            }
        })
    }
}

/// `value`, or an overflow error about `what`.
#[inline]
pub fn narrow(value: u128, what: &str) -> Result<u64> {
    u64::try_from(value)
        .ok()
        .filter(|&value| value <= LIMIT)
        .ok_or_else(|| error!(Overflow, "{what} exceeds 2^63 - 1. Use smaller sizes or costs."))
}

pub fn checked_sum(values: impl IntoIterator<Item = u64>, what: &str) -> Result<u64> {
    narrow(values.into_iter().map(u128::from).sum(), what)
}

/// Saturates instead of wrapping, so a later factor of zero still gives zero.
pub fn product(values: impl IntoIterator<Item = u64>) -> u128 {
    values.into_iter().fold(1, |product, value| product.saturating_mul(value.into()))
}

/// A shape as Python prints it.
pub fn format_shape(shape: &[u64]) -> String {
    format!("({}{})", shape.iter().join(", "), if shape.len() == 1 { "," } else { "" })
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
