//! The searches: a device and a step for every task, under one of the strategies.
//!
//! A search may work on a simplified picture. It offers placements to the judge, [`Best`], which
//! scores each by the [`crate::model`] and keeps the best that fits. So a search that has not heard
//! of a rule finds worse plans, but never wrong ones.
//!
//! Modules depend one way: `context`, `bounds`, `judge`, the searches, `explore`, `staging` and
//! `ties`, `run`, and last the searches for groups.

mod anneal;
mod bounds;
mod budgets;
mod context;
mod descent;
mod estimate;
mod exhaustive;
mod explore;
mod fit;
pub mod groups;
mod hypergraph;
mod judge;
mod latency;
mod mincut;
mod orders;
mod partition;
mod pipeline;
mod placed;
pub mod replicas;
mod run;
pub mod shard;
mod simple;
mod staging;
#[cfg(test)]
mod tests;
mod throughput;
mod ties;
mod workers;

pub use bounds::quick_bound;
pub use context::{Budget, MOST_THREADS, Rng, Search, Strategy, TIE_MARGIN, tied_with};
pub use fit::{Failure, Obstacle};
pub use judge::Best;
pub use partition::fair_share;
pub use run::{Outcome, run};
pub use ties::MAX_UTILIZATION;
pub use workers::well_ordered;
