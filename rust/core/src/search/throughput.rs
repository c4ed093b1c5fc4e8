//! The shortest period, as a pipeline or with devices free to take any nodes.

use crate::model::TaskId;
use crate::search::budgets;
use crate::units::Nanos;
use rayon::prelude::*;

use super::anneal::Annealer;
use super::hypergraph::{Clustering, Hypergraph};
use super::partition::{self, Start, coarsen};
use super::pipeline::{self, Units};
use super::placed::Limits;
use super::{bounds, exhaustive, fit, simple};
use crate::Result;
use crate::plan::Objective;
use crate::search::Best;

/// Returns how many tasks the groups absorbed.
pub fn contiguous(best: &mut Best) -> Result<usize> {
    let units = Units::new(best.search.problem)?;
    let work = bounds::work(best.search.problem, &units.graph.demand);
    best.raise_bound(work.0);
    pipeline::search(best, &units, true)?;
    if best.search.is_thorough() || best.found.is_none() {
        exhaustive::search(best, &units.graph, |devices| units.as_pipeline(devices));
    }
    if !best.is_settled() {
        best.raise_bound(bounds::heaviest_stage(best.search, &units.graph, work).0);
    }
    Ok(units.absorbed)
}

pub fn free(best: &mut Best) -> Result<()> {
    let (search, problem) = (best.search, best.search.problem);
    if let Ok(units) = Units::new(problem) {
        pipeline::search(best, &units, false)?;
    }
    let (groups, graph) = Hypergraph::of_groups(problem);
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
        search.control.enter("annealing")?;
        refine(best, &groups, &graph);
    }
    search.control.check()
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
fn refine(best: &mut Best, groups: &Clustering<TaskId>, graph: &Hypergraph) {
    const ROUNDS: [Round; 2] = [
        Round { runs: 14, fresh: 12, steps: budgets::SHORT_PERIOD_WALK, heat: (2e-3, 1e-4) },
        Round { runs: 4, fresh: 0, steps: budgets::LONG_PERIOD_WALK, heat: (1e-3, 1e-5) },
    ];
    /// A walk needs many steps per vertex to settle, so larger graphs are coarsened to this.
    const MOST_VERTICES: usize = 4_000;
    let (search, problem) = (best.search, best.search.problem);
    let cap = bounds::round_bound(1.1 * partition::fair_share(problem)).max(Nanos(best.bound));
    let mut jobs = 0;
    for Round { runs, fresh, steps, heat } in ROUNDS {
        let current = best.placement().map(|placement| groups.restrict(&placement.devices));
        let (room, mut rng) = (best.room(), search.rng(jobs));
        let levels = coarsen::levels(search, graph, current.as_ref(), MOST_VERTICES, &mut rng);
        let coarse = levels.last().map_or(graph, |level| &level.graph);
        let clusters = levels.iter().fold(groups.clone(), |all, level| all.then(&level.clusters));
        let current = best.placement().map(|placement| clusters.restrict(&placement.devices));
        let steps = search.steps(steps / 4_000 * (graph.size() * graph.len().min(50)).min(4_000));
        // On a large graph, a partition alone costs as much as a walk.
        let skipped = fresh
            - fresh
                .min(search.steps(budgets::PARTITIONS) / coarse.refining_size())
                .max(fresh.min(1));

        let run = |job: usize| {
            let mut rng = search.rng(jobs + 1 + job);
            let start = current.clone().filter(|_| job >= fresh).unwrap_or_else(|| {
                let limits = Limits { cap, room: &room };
                partition::multilevel(search, coarse, Start::Fresh, limits, &mut rng).1
            });
            let (objective, control) = (Objective::Throughput, search.control);
            let limits = Limits { cap: Nanos::MAX, room: &room };
            Annealer { graph: coarse, objective, limits, control, heat }.run(start, steps, rng)
        };
        let before = best.value();
        for (_, devices) in (skipped..runs).into_par_iter().filter_map(run).collect::<Vec<_>>() {
            best.offer_devices(clusters.expand(&devices));
        }
        best.is_cut_short = best.value() < before;
        jobs += 1 + runs;
        if best.is_settled() {
            return;
        }
    }
}
