//! Why a plan takes the time and the memory that it does, or why there is none.

pub mod advice;
mod baselines;
mod bottleneck;
mod curves;
mod misfit;

pub use baselines::SingleDeviceBaseline;
pub use bottleneck::Bottleneck;
pub use misfit::misfit;
