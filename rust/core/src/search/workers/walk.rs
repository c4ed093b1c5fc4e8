//! Local search on a small graph: a few tasks that hang together move to another device, and the
//! plan is simulated again. A move stays if the plan is no slower, and then sends no more.

use rand::RngExt;
use rand::seq::{IndexedRandom, IteratorRandom};
use rayon::prelude::*;

use super::order::{DispatchRule, Trial};
use crate::model::{Placement, Problem, TaskId};
use crate::search::{Rng, Search, budgets};
use crate::tables::Lists;

/// The outcomes of two walks, if the graph is small enough for them.
pub fn improve(search: &Search, start: &Trial, bound: u64) -> Vec<Trial> {
    let problem = search.problem;
    let moves = (budgets::WORKERS_WALK / start.steps).min(budgets::MOVES_PER_TASK * problem.len());
    let moves = search.steps(moves);
    let is_perfect = |trial: &Trial| trial.latency.0 <= bound && trial.traffic.is_zero();
    if moves < problem.len() / 4 + 1 || problem.cluster.len() == 1 || is_perfect(start) {
        return Vec::new();
    }
    let both_ways = problem.edges().flat_map(|(a, b)| [(a, b), (b, a)]);
    let (neighbours, members) = (Lists::group(problem.len(), both_ways), problem.members());
    let walk = |job: usize| {
        let (mut best, rng) = (start.clone(), &mut search.rng(usize::MAX / 16 + job));
        for _ in (0..moves).take_while(|_| !search.control.is_stopped()) {
            let Some(next) = moved(problem, &best.placement, &neighbours, &members, rng) else {
                continue;
            };
            let transfer_weight = *[None, None, Some(1), Some(4)].choose(rng).unwrap_or(&None);
            let next = Trial::dispatched(
                problem,
                &next,
                DispatchRule { backlog: u32::MAX, transfer_weight },
            );
            let is_better = (next.latency, next.traffic) <= (best.latency, best.traffic);
            if is_better && problem.overflow(&next.placement).is_zero() {
                best = next;
            }
        }
        best
    };
    (0..2).into_par_iter().map(walk).collect()
}

fn moved(
    problem: &Problem,
    placement: &Placement,
    neighbours: &Lists<TaskId, TaskId>,
    members: &Lists<TaskId, TaskId>,
    rng: &mut Rng,
) -> Option<Placement> {
    let mut task = TaskId::new(rng.random_range(0..problem.len()));
    let (from, mut next) = (placement.devices[task], placement.clone());
    let nearby =
        neighbours[task].iter().map(|&other| placement.devices[other]).filter(|&d| d != from);
    let nearby = nearby.choose(rng).filter(|_| rng.random_bool(0.7));
    let to = nearby.or_else(|| problem.demand.devices(task).filter(|&d| d != from).choose(rng))?;
    let partner =
        placement.order.iter().filter(|&&other| placement.devices[other] == to).choose(rng);
    let mut send = |task: TaskId, to| {
        let group =
            members[problem.leader[task]].iter().filter(|_| problem.demand.allows(task, to));
        group.for_each(|&member| next.devices[member] = to);
    };
    for _ in 0..1 << rng.random_range(0..4) {
        send(task, to);
        let staying = neighbours[task].iter().filter(|&&other| placement.devices[other] == from);
        task = staying.choose(rng).copied().unwrap_or(task);
    }
    // Where the devices are full, only a swap can gain.
    partner.filter(|_| rng.random_bool(0.3)).into_iter().for_each(|&other| send(other, from));
    Some(next)
}
