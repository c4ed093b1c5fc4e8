//! The searches: a device and a step for every task, under one of the strategies.
//!
//! A search may work on a simplified picture. It offers placements to the judge, [`Best`], which
//! scores each by the [`crate::model`] and keeps the best that fits. So a search that has not heard
//! of a rule finds worse plans, but never wrong ones.

mod anneal;
mod bounds;
mod budgets;
mod estimate;
mod exhaustive;
mod fit;
mod hypergraph;
mod judge;
mod latency;
mod mincut;
mod orders;
mod partition;
mod pipeline;
mod placed;
mod simple;
#[cfg(test)]
mod tests;
mod throughput;

pub use bounds::quick_bound;
pub use fit::{Failure, Obstacle};
pub use judge::{Best, MOST_THREADS, Rng, Search};

use crate::Result;
use crate::graph::PerNode;
use crate::model::{DeviceId, Placement};
use crate::plan::{Claims, Objective};

#[derive(Clone, Debug, PartialEq)]
pub enum Strategy {
    Single,
    RoundRobin,
    CostBased,
    /// A device for each node, chosen by the caller.
    Given(PerNode<DeviceId>),
    /// With no imbalance, there is no cap on a device's time.
    MinTransfer {
        imbalance: Option<f64>,
    },
    Latency,
    Throughput {
        contiguous: bool,
    },
}

impl Strategy {
    pub fn objective(&self) -> Objective {
        match self {
            Self::MinTransfer { .. } => Objective::MinTransfer,
            Self::Throughput { .. } => Objective::Throughput,
            _ => Objective::Latency,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// Scales the number of steps that searches take.
    pub effort: f64,
    pub seed: u64,
    /// By default, one per core.
    pub threads: Option<usize>,
}

/// The best placement that was found and what is claimed for it, or why there is none.
pub type Outcome<'a> = std::result::Result<(Placement, Claims), Box<Failure<'a>>>;

pub fn run<'a>(search: &'a Search, strategy: &Strategy) -> Result<Outcome<'a>> {
    let (problem, objective) = (search.problem, strategy.objective());
    let (mut best, mut absorbed) = (Best::new(search, objective), 0);
    let obstacle = fit::obstacle(problem);
    if obstacle.is_some() {
        best.raise_bound(u64::MAX);
    }
    let by_rule = match strategy {
        Strategy::Single => Some(simple::single(problem)),
        Strategy::RoundRobin => Some(simple::round_robin(problem)),
        Strategy::CostBased => Some(simple::cost_based(problem, &problem.capacity)),
        Strategy::Given(assignment) => Some(problem.graph.per_step(assignment)),
        _ => None,
    };
    match (strategy, &by_rule) {
        (_, Some(devices)) => {
            if !best.offer_devices(devices.clone()) && *strategy == Strategy::CostBased {
                best.offer_within_room(budgets::ROOM_TRIES, |room| {
                    Placement::in_canonical_order(simple::cost_based(problem, room))
                });
            }
            best.raise_bound(quick_bound(problem, objective));
        }
        _ if best.is_settled() => {}
        (&Strategy::MinTransfer { imbalance }, _) => partition::search(&mut best, imbalance)?,
        (Strategy::Throughput { contiguous: true }, _) => {
            absorbed = throughput::contiguous(&mut best)?;
        }
        (Strategy::Throughput { .. }, _) => throughput::free(&mut best)?,
        _ => latency::search(&mut best)?,
    }
    search.control.check()?;

    let (by_rule, contiguous) =
        (by_rule.is_some(), *strategy == Strategy::Throughput { contiguous: true });
    best.is_cut_short |= !by_rule && search.effort == 0.0;
    if !by_rule && !contiguous {
        best.gather_weightless();
    }
    let (lower_bound, stopped, load_cap_ns) = (best.bound, best.stop(), best.load_cap);
    let claims = Claims { lower_bound, stopped, fits: true, contiguous, load_cap_ns, absorbed };
    Ok(match best.found.take() {
        Some((_, placement)) => Ok((placement, claims)),
        None => Err(Box::new(Failure { best, obstacle, by_rule, contiguous })),
    })
}
