//! Why a plan takes the time and the memory that it does, or why there is none.

pub mod advice;
mod bottleneck;
mod curves;
mod misfit;

pub use bottleneck::Bottleneck;
pub use misfit::misfit;
