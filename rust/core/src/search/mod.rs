//! The searches: a device and a step for every task, under one of the strategies.
//!
//! A search may work on a simplified picture. It offers placements to the judge, [`Best`], which
//! scores each by the [`crate::model`] and keeps the best that fits. So a search that has not heard
//! of a rule finds worse plans, but never wrong ones.

mod anneal;
mod bounds;
mod budgets;
mod descent;
mod estimate;
mod exhaustive;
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
pub mod shard;
mod simple;
mod staging;
#[cfg(test)]
mod tests;
mod throughput;
mod ties;

pub use bounds::quick_bound;
pub use fit::{Failure, Obstacle};
pub use judge::{Best, MOST_THREADS, Rng, Search};
pub use partition::fair_share;
pub use ties::tied_with;

use itertools::Itertools;

use self::pipeline::Units;
use crate::Result;
use crate::graph::PerNode;
use crate::model::{DeviceId, Placement, Problem};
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

impl Budget {
    pub const USUAL: Self = Self { effort: 1.0, seed: 0, threads: None };
}

/// The best placement that was found and what is claimed for it, or why there is none.
pub type Outcome<'a> = std::result::Result<(Placement, Claims), Box<Failure<'a>>>;

pub fn run<'a>(search: &'a Search, strategy: &Strategy) -> Result<Outcome<'a>> {
    let (problem, objective) = (search.problem, strategy.objective());
    let (mut best, mut absorbed, mut stopped) = (Best::new(search, objective), 0, None);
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
    let contiguous = *strategy == Strategy::Throughput { contiguous: true };
    if let Some(devices) = &by_rule {
        if !best.offer_devices(devices.clone()) && *strategy == Strategy::CostBased {
            best.offer_within_room(budgets::ROOM_TRIES, |room| {
                Placement::in_canonical_order(simple::cost_based(problem, room))
            });
        }
        best.bound = best.bound.max(quick_bound(problem, objective));
    } else if !best.is_settled() {
        absorbed = explore(&mut best, strategy)?;
        if objective != Objective::Latency && fit::borrow_schedule(&mut best, contiguous)? {
            explore(&mut best, strategy)?;
        }
        let is_plain = problem.runtime.is_dataflow()
            && problem.times_are_given
            && problem.max_stages.is_none();
        let units = (contiguous && !is_plain).then(|| Units::new(problem)).transpose()?;
        staging::search(&mut best, strategy, units.as_ref())?;
        // Any pipeline that fits is a schedule too, and its stages may have been mended otherwise.
        if objective == Objective::Latency
            && !is_plain
            && best.found.is_none()
            && !best.is_settled()
            && let Ok(Ok((pipeline, _))) = run(search, &Strategy::Throughput { contiguous: true })
        {
            best.offer_as_it_is(pipeline);
        }
        best.is_cut_short |= !search.is_thorough();
        stopped = Some(best.stop());
        ties::settle(&mut best, strategy, units.as_ref())?;
        if !contiguous || best.placement().is_some_and(|found| is_in_line(problem, found)) {
            best.gather_weightless();
        }
    }
    search.control.check()?;

    let by_rule = by_rule.is_some();
    let (lower_bound, stopped, load_cap_ns) =
        (best.bound, stopped.unwrap_or(best.stop()), best.load_cap);
    let claims = Claims { lower_bound, stopped, fits: true, contiguous, load_cap_ns, absorbed };
    Ok(match best.found.take() {
        Some((_, placement)) => Ok((placement, claims)),
        None => Err(Box::new(Failure { best, obstacle, by_rule, contiguous })),
    })
}

/// Runs the strategy's own search. Returns how many tasks a pipeline's groups absorbed.
fn explore(best: &mut Best, strategy: &Strategy) -> Result<usize> {
    match *strategy {
        Strategy::Throughput { contiguous: true } => return throughput::contiguous(best),
        Strategy::Throughput { .. } => throughput::free(best)?,
        Strategy::MinTransfer { imbalance } => partition::search(best, imbalance)?,
        _ => latency::search(best)?,
    }
    Ok(0)
}

/// Whether program order goes once along a line of devices, whatever rides in each stage.
fn is_in_line(problem: &Problem, placement: &Placement) -> bool {
    problem.runtime.keeps_program_order()
        && problem.graph.nodes().all(|node| !problem.graph.is_backward(node))
        && problem.stages(placement).iter().map(|stage| stage.device).all_unique()
}
