//! A whole search: the strategy's own, then what its runtime needs, then the settling of ties.

use itertools::Itertools;

use super::explore::explore;
use super::pipeline::Supernodes;
use super::{
    Best, Failure, Search, Strategy, budgets, fit, quick_bound, simple, staging, ties, workers,
};
use crate::Result;
use crate::model::{Placement, Problem};
use crate::plan::{Claims, Objective};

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
            && !staging::is_held_by_a_port(&best)
            && problem.times_are_given
            && problem.max_stages.is_none();
        let supernodes = (contiguous && !is_plain).then(|| Supernodes::new(problem)).transpose()?;
        staging::search(&mut best, strategy, supernodes.as_ref())?;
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
        ties::settle(&mut best, strategy, supernodes.as_ref())?;
        if !contiguous || best.placement().is_some_and(|found| is_in_line(problem, found)) {
            best.gather_zero_cost();
        }
    }
    if problem.runtime.has_ports() && (by_rule.is_some() || objective != Objective::Latency) {
        let reordered = |(_, placement)| {
            let placement = workers::well_ordered(problem, placement, search.budget.effort);
            (problem.value(objective, &placement), placement)
        };
        best.found = best.found.take().map(reordered);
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

/// Whether program order goes once along a line of devices, whatever rides in each stage.
fn is_in_line(problem: &Problem, placement: &Placement) -> bool {
    problem.runtime.keeps_program_order()
        && problem.graph.nodes().all(|node| !problem.graph.is_backward(node))
        && problem.stages(placement).iter().map(|stage| stage.device).all_unique()
}
