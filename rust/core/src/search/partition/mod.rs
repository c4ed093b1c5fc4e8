//! The least transfer volume within a cap on each device's time: hypergraph partitioning.
//!
//! Multilevel runs start from cuts of the graph's own orders, which suit deep models, and from
//! devices grown around seeds, which suit wide ones. The best are coarsened and refined again, and
//! then annealed. Small cases and two uncapped devices are solved exactly.

pub mod coarsen;
mod refine;

use crate::model::{DeviceId, Placement, Problem, TaskId};
use crate::search::budgets;
use crate::tables::Table;
use crate::units::{LIMIT, Nanos};
use itertools::Itertools;
use rand::RngExt;
use rayon::prelude::*;

use super::anneal::Annealer;
use super::hypergraph::{Clustering, Hypergraph, NetId, PerVertex, Vertex};
use super::mincut::Network;
use super::placed::{Limits, Placed};
use super::{bounds, exhaustive, fit, pipeline, simple};
use crate::Result;
use crate::plan::Objective;
use crate::search::{Best, Rng, Search};

/// The excess over the limits and the volume, then the devices that have them.
type Partition = ((f64, u64), PerVertex<DeviceId>);

fn by_score(a: &Partition, b: &Partition) -> std::cmp::Ordering {
    a.0.0.total_cmp(&b.0.0).then(a.0.1.cmp(&b.0.1))
}

/// Each device's time if all took shares in proportion to their speed.
pub fn fair_share(problem: &Problem) -> f64 {
    let total: Nanos = problem.tasks().map(|task| problem.demand.least_time(task)).sum();
    let speeds = bounds::relative_speeds(problem, &problem.demand).into_iter().zip(&problem.twins);
    let speeds = speeds.map(|(speed, twins)| speed * twins.len() as f64);
    total.as_f64() / speeds.sum::<f64>().max(1.0)
}

pub fn search(best: &mut Best, imbalance: Option<f64>) -> Result<()> {
    let (search, problem) = (best.search, best.search.problem);
    let (groups, graph) = Hypergraph::of_groups(problem);
    if let Some(imbalance) = imbalance {
        set_cap(best, &graph, imbalance);
    }
    best.offer_single_devices();
    best.raise_bound(bounds::volume(&graph, best.load_cap));
    exhaustive::search(best, &graph, |devices| Some(groups.expand(devices)));
    if problem.cluster.len() == 2 && best.load_cap.is_none() && !best.is_settled() {
        let (volume, devices) = minimum_cut(&graph);
        best.raise_bound(volume);
        best.offer_devices(groups.expand(&devices));
    }
    if !best.is_settled() {
        search.control.enter("partitioning")?;
        let cap = best.load_cap.unwrap_or(Nanos::MAX);
        best.offer_within_room(budgets::ROOM_TRIES - 1, |room| {
            Placement::in_canonical_order(groups.expand(&partition(
                search,
                &groups,
                &graph,
                Limits { cap, room },
            )))
        });
        best.is_cut_short = affordable_runs(search, &graph) < budgets::PARTITION_RUNS;
        fit::repair(best);
        search.control.enter("polishing")?;
        polish(best, &groups, &graph);
    }
    search.control.check()
}

/// The fair share plus the imbalance, or the greatest load of the cost-based plan if that is more.
fn set_cap(best: &mut Best, groups: &Hypergraph, imbalance: f64) {
    let problem = best.search.problem;
    let share = fair_share(problem).ceil();
    // The nudge keeps a product such as 1.15 × 100 from rounding down to 114.
    let cap = Nanos((((1.0 + imbalance) * share * (1.0 + 1e-15)) as u64).min(LIMIT));
    best.load_cap = Some(cap);
    // On equal devices that plan is within one group of the share (Graham, 1966).
    let is_slight = |time: &Nanos| share + time.as_f64() <= cap.as_f64();
    if problem.twins.len() > 1
        || problem.memory_may_bind
        || !groups.demand.time.iter().all(is_slight)
    {
        let balanced = simple::cost_based(problem, &problem.capacity);
        best.load_cap = Some(problem.busy(&balanced).iter().copied().fold(cap, Nanos::max));
        best.offer_devices(balanced);
    }
}

fn minimum_cut(graph: &Hypergraph) -> (u64, PerVertex<DeviceId>) {
    let is_held = |net: NetId| graph.demand.sets.get(graph.nets[net].origin).count_ones(..) == 1;
    let mut network =
        Network::new(graph, |net| if is_held(net) { 0 } else { graph.nets[net].volume });
    for net in graph.net_ids().filter(|&net| is_held(net)) {
        let home =
            network.terminal(graph.demand.sets.contains(graph.nets[net].origin, DeviceId(0)));
        network.join(
            graph.pins[net].iter().map(|pin| pin.index()).chain([home]),
            graph.nets[net].volume,
        );
    }
    for vertex in graph.vertices() {
        if !graph.demand.allows(vertex, DeviceId(1)) {
            network.pull_in(vertex, Network::FIRMLY);
        } else if !graph.demand.allows(vertex, DeviceId(0)) {
            network.push_out(vertex, Network::FIRMLY);
        }
    }
    let (volume, is_inside) = network.cut();
    (volume, is_inside.into_iter().map(|is_inside| DeviceId(u32::from(!is_inside))).collect())
}

fn affordable_runs(search: &Search, graph: &Hypergraph) -> usize {
    /// Each run's result is kept until all are done.
    const MOST_RUNS: usize = 2_000;
    let runs = search.steps(budgets::PARTITIONS) / graph.refining_size();
    runs.min(search.steps(budgets::PARTITION_RUNS)).min(MOST_RUNS)
}

fn partition(
    search: &Search,
    groups: &Clustering<TaskId>,
    graph: &Hypergraph,
    limits: Limits,
) -> PerVertex<DeviceId> {
    const FINALISTS: usize = 4;
    let orders = &search.orders()[..if search.is_thorough() { search.orders().len() } else { 1 }];
    let cut = |order: &Vec<_>| {
        let mut is_seen = Table::filled(graph.len(), false);
        let vertices = order.iter().map(|&task| groups.of[task]);
        let order: Vec<Vertex> =
            vertices.filter(|&v| !std::mem::replace(&mut is_seen[v], true)).collect();
        let devices = pipeline::least_volume(search, graph, &order, limits.cap, limits.room)?;
        let placed = Placed::new(graph, devices);
        Some(((limits.excess(&placed), placed.volume), placed.devices))
    };
    let mut cuts: Vec<Partition> = orders.par_iter().filter_map(cut).collect();
    cuts.sort_by(by_score);
    let runs = affordable_runs(search, graph);
    cuts.truncate(runs.max(1));
    let starts = match cuts.first() {
        None if runs == 0 => vec![Start::Fresh],
        Some(cut) if runs == 0 && search.is_thorough() => vec![Start::Near(cut)],
        _ => cuts.iter().map(|cut| Start::From(&cut.1)).chain(vec![Start::Fresh; runs]).collect(),
    };
    let jobs = starts.len();
    let run = |(job, start)| multilevel(search, graph, start, limits, &mut search.rng(job));
    let mut found: Vec<Partition> = starts.into_par_iter().enumerate().map(run).collect();
    found.extend(cuts.into_iter().take(1));
    found.sort_by(by_score);
    found.truncate(FINALISTS.min(runs).max(1));

    let steps = search.steps(budgets::PARTITION_WALK.min(budgets::PARTITION_SWEEPS * graph.size()));
    found.par_iter_mut().enumerate().for_each(|(job, partition)| {
        let mut rng = search.rng(jobs + job);
        for _ in 0..runs.div_ceil(8) {
            *partition = multilevel(search, graph, Start::From(&partition.1), limits, &mut rng);
        }
        let (objective, control) = (Objective::MinTransfer, search.control);
        let annealer = Annealer { graph, objective, limits, control, heat: (2e-2, 1e-3) };
        if steps > 100 * graph.size()
            && let Some((volume, devices)) = annealer.run(partition.1.clone(), steps, rng)
        {
            *partition = ((0.0, volume), devices);
        }
    });
    found.into_iter().min_by(by_score).map(|partition| partition.1).unwrap_or_default()
}

#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// Grow the devices from seeds.
    Fresh,
    /// Improve these devices. No cluster spans two of them.
    From(&'a PerVertex<DeviceId>),
    /// Grow them, but improve this if that looks hopeless: for when only one run is affordable.
    Near(&'a Partition),
}

/// Coarsens, partitions the coarsest graph, and refines on the way back.
pub fn multilevel(
    search: &Search,
    graph: &Hypergraph,
    start: Start,
    limits: Limits,
    rng: &mut Rng,
) -> Partition {
    if search.control.is_stopped() {
        return ((f64::INFINITY, u64::MAX), Table::filled(graph.len(), DeviceId(0)));
    }
    let target = graph.cluster.len() * rng.random_range(8..40);
    let kept = if let Start::From(devices) = start { Some(devices) } else { None };
    let mut levels = &coarsen::levels(search, graph, kept, target, rng)[..];
    let refined = |graph, devices, rng: &mut Rng| {
        let mut placed = Placed::new(graph, devices);
        refine::refine(&mut placed, limits, rng, search.control);
        ((limits.excess(&placed), placed.volume), placed.devices)
    };
    let coarsest = levels.last().map_or(graph, |level| &level.graph);
    let tries =
        if kept.is_some() { 0 } else { (graph.size().min(500_000) / coarsest.size()).clamp(1, 8) };
    let grown = (0..tries).map(|_| refined(coarsest, seeds(coarsest, rng), rng));
    let mut partition = grown.min_by(by_score).unwrap_or_default();
    let given = match start {
        // Refinement seldom halves a volume. Small clusters can follow the cut; large ones cannot.
        Start::Near(((_, volume), devices)) if partition.0 > (0.0, volume.saturating_mul(2)) => {
            levels = &levels[..levels.len().min(1)];
            Some(devices)
        }
        _ => kept,
    };
    if let Some(devices) = given {
        let coarse =
            levels.iter().fold(devices.clone(), |fine, level| level.clusters.restrict(&fine));
        partition = refined(levels.last().map_or(graph, |level| &level.graph), coarse, rng);
    }
    for (depth, level) in levels.iter().enumerate().rev() {
        let finer = depth.checked_sub(1).map_or(graph, |finer| &levels[finer].graph);
        let devices = level.clusters.expand(&partition.1);
        partition = if search.control.is_stopped() {
            (partition.0, devices)
        } else {
            refined(finer, devices, rng)
        };
    }
    partition
}

/// Everything on one device, but for a few vertices from which refinement grows the others.
fn seeds(graph: &Hypergraph, rng: &mut Rng) -> PerVertex<DeviceId> {
    let mut devices =
        Table::filled(graph.len(), DeviceId::new(rng.random_range(0..graph.cluster.len())));
    let share = rng.random::<f64>();
    for device in graph.cluster.ids() {
        if rng.random_bool(share) {
            devices[Vertex::new(rng.random_range(0..graph.len()))] = device;
        }
    }
    graph.vertices().map(|vertex| graph.demand.nearest(vertex, devices[vertex])).collect()
}

/// Makes single moves, judged by the true volume and the true memory, until none improves the plan.
fn polish(best: &mut Best, groups: &Clustering<TaskId>, graph: &Hypergraph) {
    let (problem, control) = (best.search.problem, best.search.control);
    let Some(Placement { devices, order }) = best.placement().cloned() else { return };
    let mut placed = Placed::new(graph, groups.restrict(&devices));
    let limits = Limits { cap: best.load_cap.unwrap_or(Nanos::MAX), room: &problem.capacity };
    let placement = |placed: &Placed| {
        problem
            .arranged(Placement { devices: groups.expand(&placed.devices), order: order.clone() })
    };
    let mut volume = u64::MAX;
    while placed.volume < volume && !control.is_stopped() {
        volume = placed.volume;
        for vertex in graph.vertices() {
            let is_loose = |&net: &NetId| {
                graph.nets[net].is_anchored() || {
                    placed.spans(net).len() > 1 && placed.pins_on(net, placed.devices[vertex]) == 1
                }
            };
            if !graph.incident[vertex].iter().any(is_loose) || control.is_stopped() {
                continue;
            }
            // Only a device that one of its nets reaches, or may start from, can lower the volume.
            let nets = graph.incident[vertex].iter();
            let targets = if nets.clone().any(|&net| graph.nets[net].is_anchored()) {
                graph.cluster.ids().collect_vec()
            } else {
                let reached = nets.flat_map(|&net| placed.spans(net)).map(|span| span.device);
                reached.sorted_unstable().dedup().collect()
            };
            for to in targets.into_iter().filter(|&to| graph.demand.allows(vertex, to)) {
                let before = placed.volume;
                let from = placed.relocate(vertex, to);
                let is_better = placed.volume < before && limits.excess_on(&placed, to) == 0.0;
                if !is_better
                    || (problem.memory_may_bind && !problem.overflow(&placement(&placed)).is_zero())
                {
                    placed.relocate(vertex, from);
                }
            }
        }
    }
    best.offer(placement(&placed));
}
