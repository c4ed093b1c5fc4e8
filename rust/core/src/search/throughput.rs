//! The shortest period, as a pipeline or with devices free to take any nodes.

use crate::model::TaskId;
use crate::search::budgets;
use crate::units::Nanos;
use rayon::prelude::*;

use super::anneal::Annealer;
use super::hypergraph::{Clustering, Hypergraph};
use super::partition::{self, Multilevel, coarsen};
use super::pipeline::{self, Supernodes};
use super::placed::{Limits, Placed};
use super::{bounds, exhaustive, fit, simple};
use crate::Result;
use crate::plan::Objective;
use crate::search::Best;

/// Returns how many tasks the groups absorbed.
pub fn contiguous(best: &mut Best) -> Result<usize> {
    let supernodes = Supernodes::new(best.search.problem)?;
    let work = bounds::work(best.search.problem, &supernodes.graph.demand);
    best.raise_bound(work.0);
    pipeline::search(best, &supernodes, true)?;
    if best.search.is_thorough() || best.found.is_none() {
        exhaustive::search(best, &supernodes.graph, |devices| supernodes.as_pipeline(devices));
    }
    if !best.is_settled() {
        best.raise_bound(bounds::heaviest_stage(best.search, &supernodes.graph, work).0);
    }
    Ok(supernodes.absorbed)
}

pub fn free(best: &mut Best) -> Result<()> {
    let (search, problem) = (best.search, best.search.problem);
    let (groups, mut graph) = Hypergraph::of_groups(problem);
    // Partitioning then minimises the time of the transfers.
    graph.nets.ids().for_each(|net| graph.nets.volume[net] = graph.least_price(net).0);
    let is_small = graph.size() < search.steps(budgets::MOST_WALKED);
    if let Ok(supernodes) = Supernodes::new(problem) {
        pipeline::search(best, &supernodes, false)?;
    }
    best.offer_single_devices();
    best.offer_devices(simple::cost_based(problem, &problem.capacity));
    best.raise_bound(
        bounds::heaviest_stage(search, &graph, bounds::work(problem, &graph.demand)).0,
    );
    if search.is_thorough() || best.found.is_none() {
        exhaustive::search(best, &graph, |devices| Some(groups.expand(devices)));
    }
    fit::repair(best);
    if search.is_thorough() && !best.is_settled() {
        search.control.enter("partitioning")?;
        level_partition(best, &groups, &graph);
    }
    if search.is_thorough() && !best.is_settled() {
        search.control.enter("annealing")?;
        anneal(best, &groups, &graph, if is_small { &THOROUGH } else { &BRIEF });
    }
    search.control.check()
}

/// A partition with little to send has uneven loads, as some devices send more than others. So each
/// device's cap on node time is set to even the loads out, and the partition is refined again.
fn level_partition(best: &mut Best, groups: &Clustering<TaskId>, graph: &Hypergraph) {
    const MOST_ROUNDS: usize = 8;
    let (search, problem, room) = (best.search, best.search.problem, &best.room());
    let heaviest =
        graph.vertices().map(|vertex| graph.demand.least_time(vertex)).max().unwrap_or_default();
    let cap = bounds::round_bound(1.03 * partition::fair_share(problem)).max(heaviest);
    let cap = &problem.cluster.per_device(cap);
    let (first, _) = partition::partition(search, groups, graph, Limits { cap, room });
    let rounds = (search.steps(budgets::LEVELLING) / graph.size()).clamp(2, MOST_ROUNDS);
    let level = |job: usize| {
        let (mut placed, mut rng) =
            (Placed::new(graph, first.clone()), search.rng(usize::MAX / 2 + job));
        let mut least = (placed.value(Objective::Throughput), first.clone());
        for round in 0..rounds {
            let loads = problem.cluster.ids().map(|device| placed.load(device).as_f64());
            let mean = loads.sum::<f64>() / problem.cluster.len() as f64;
            // The slack that lets vertices trade places shrinks to almost nothing.
            let slack =
                mean * [0.01, 0.02][job] * 0.6f64.powi((round * MOST_ROUNDS / rounds) as i32);
            let cap = |device| {
                let spare = mean - placed.load(device).as_f64();
                Nanos((placed.busy[device].as_f64() + 0.8 * spare + slack) as u64)
            };
            let cap = &problem.cluster.ids().map(cap).collect();
            let multilevel = Multilevel { search, graph, limits: Limits { cap, room } };
            let current = multilevel.scored(placed.devices);
            let next = match round < rounds / 4 + job * (rounds / MOST_ROUNDS) {
                true => multilevel.combine(&current, &current, &mut rng),
                false => multilevel.refined(graph, current.devices, 2, &mut rng),
            };
            placed = Placed::new(graph, next.devices);
            if placed.value(Objective::Throughput) < least.0 {
                least = (placed.value(Objective::Throughput), placed.devices.clone());
            }
        }
        least.1
    };
    for devices in (0..2).into_par_iter().map(level).collect::<Vec<_>>() {
        best.offer_devices(groups.expand(&devices));
    }
}

/// One round of annealing runs, which are independent.
struct Round {
    runs: usize,
    /// How many of them start from a new partition, not from the best so far.
    fresh: usize,
    steps: usize,
    heat: (f64, f64),
}

/// Many short walks look for the right basin, and then a few long ones descend it.
const THOROUGH: [Round; 2] = [
    Round { runs: 14, fresh: 12, steps: budgets::SHORT_PERIOD_WALK, heat: (2e-3, 1e-4) },
    Round { runs: 4, fresh: 0, steps: budgets::LONG_PERIOD_WALK, heat: (1e-3, 1e-5) },
];
/// On a large graph, no walk finds a better basin than partitioning has.
const BRIEF: [Round; 1] =
    [Round { runs: 2, fresh: 0, steps: budgets::LONG_PERIOD_WALK, heat: (3e-4, 1e-5) }];

fn anneal(best: &mut Best, groups: &Clustering<TaskId>, graph: &Hypergraph, rounds: &[Round]) {
    /// A walk needs many steps per vertex to settle, so larger graphs are coarsened to this.
    const MOST_VERTICES: usize = 4_000;
    let (search, problem) = (best.search, best.search.problem);
    let cap = bounds::round_bound(1.1 * partition::fair_share(problem)).max(Nanos(best.bound));
    let (cap, no_cap) = (&problem.cluster.per_device(cap), &problem.cluster.per_device(Nanos::MAX));
    let mut jobs = 0;
    for &Round { runs, fresh, steps, heat } in rounds {
        let current = best.placement().map(|placement| groups.restrict(&placement.devices));
        let (room, mut rng) = (best.room(), search.rng(jobs));
        let levels = coarsen::levels(
            search,
            graph,
            current.map(|devices| devices.map(|d| d.0)),
            MOST_VERTICES,
            &mut rng,
        );
        let coarse = levels.last().map_or(graph, |level| &level.graph);
        let clusters = levels.iter().fold(groups.clone(), |all, level| all.then(&level.clusters));
        let current = best.placement().map(|placement| clusters.restrict(&placement.devices));
        let steps = search.steps(steps / 4_000 * (graph.size() * graph.len().min(50)).min(4_000));

        let run = |job: usize| {
            let mut rng = search.rng(jobs + 1 + job);
            let start = current.clone().filter(|_| job >= fresh).unwrap_or_else(|| {
                Multilevel { search, graph: coarse, limits: Limits { cap, room: &room } }
                    .fresh(1, &mut rng)
                    .devices
            });
            let (objective, control) = (Objective::Throughput, search.control);
            let limits = Limits { cap: no_cap, room: &room };
            Annealer { graph: coarse, objective, limits, control, heat }.run(start, steps, rng)
        };
        let before = best.value();
        for (_, devices) in (0..runs).into_par_iter().filter_map(run).collect::<Vec<_>>() {
            best.offer_devices(clusters.expand(&devices));
        }
        best.is_cut_short = best.value() < before;
        jobs += 1 + runs;
        if best.is_settled() {
            return;
        }
    }
}
