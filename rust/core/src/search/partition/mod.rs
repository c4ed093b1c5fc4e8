//! The least transfer volume within a cap on each device's time: hypergraph partitioning.
//!
//! Multilevel runs start from cuts of the graph's own orders, which suit deep models, and from
//! devices grown around seeds, which suit wide ones. The best are combined, and on a small graph
//! annealed. Small cases and two uncapped devices are solved exactly.

mod bisect;
pub mod coarsen;
mod multilevel;
mod parts;
mod refine;

use itertools::Itertools;
use rayon::prelude::*;

use super::anneal::Annealer;
use super::hypergraph::{Clustering, Hypergraph, NetId, PerVertex, Vertex};
use super::mincut::Network;
use super::placed::{Limits, Placed};
use super::{Best, Search, bounds, budgets, exhaustive, fit, pipeline, simple};
use crate::Result;
use crate::model::{DeviceId, Placement, Problem, TaskId};
use crate::plan::Objective;
use crate::tables::Table;
use crate::units::{LIMIT, Nanos};
pub use multilevel::Multilevel;

/// Each device's time if all took shares in proportion to their speed.
pub fn fair_share(problem: &Problem) -> f64 {
    let total: Nanos = problem.tasks().map(|task| problem.demand.least_time(task)).sum();
    let speeds =
        bounds::relative_speeds(problem, &problem.demand).into_iter().zip(&problem.device_classes);
    let speeds = speeds.map(|(speed, alike)| speed * alike.len() as f64);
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
        let cap = &problem.cluster.per_device(best.load_cap.unwrap_or(Nanos::MAX));
        let is_cut_short = std::cell::Cell::new(false);
        best.offer_within_room(budgets::ROOM_TRIES - 1, |room| {
            let (devices, wants_more) = partition(search, &groups, &graph, Limits { cap, room });
            is_cut_short.set(wants_more);
            Placement::in_canonical_order(groups.expand(&devices))
        });
        best.is_cut_short = is_cut_short.get();
        fit::repair(best);
        // Refinement knows nothing of activations, nor of pinned inputs.
        if problem.memory_may_bind
            || graph.nets.iter().any(|net| net.is_anchored())
            || graph.size() < 100_000
        {
            search.control.enter("polishing")?;
            polish(best, &groups, &graph);
        }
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
    if problem.device_classes.len() > 1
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
    for net in graph.nets.ids().filter(|&net| is_held(net)) {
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

/// The devices of the least volume, and whether more effort would have bought more runs.
pub fn partition(
    search: &Search,
    groups: &Clustering<TaskId>,
    graph: &Hypergraph,
    limits: Limits,
) -> (PerVertex<DeviceId>, bool) {
    let multilevel = Multilevel { search, graph, limits };
    let orders = &search.orders()[..if search.is_thorough() { search.orders().len() } else { 1 }];
    let cut = |order: &Vec<_>| {
        let mut is_seen = Table::filled(graph.len(), false);
        let vertices = order.iter().map(|&task| groups.of[task]);
        let order: Vec<Vertex> =
            vertices.filter(|&v| !std::mem::replace(&mut is_seen[v], true)).collect();
        let cap = limits.cap.iter().copied().max().unwrap_or_default();
        Some(multilevel.scored(pipeline::least_volume(search, graph, &order, cap, limits.room)?))
    };
    let is_small = graph.size() < search.steps(budgets::SMALL_PARTITION);
    let mut cuts: Vec<_> = orders.par_iter().filter_map(cut).collect();
    cuts.sort_by(multilevel::by_score);
    cuts.truncate(if is_small { orders.len() } else { 1 });
    let halvings = graph.cluster.len().ilog2() as usize;
    let passes = budgets::PARTITION_PASSES * (1 + 2 * halvings) * if is_small { 6 } else { 1 };
    let budget = ((graph.size() + budgets::SMALL_PARTITION) * passes).min(budgets::PARTITIONS);
    let (best, is_cut_short) = multilevel.tournament(cuts, search.steps(budget));
    if graph.size() >= search.steps(budgets::MOST_PARTITION_WALKED) {
        return (best.devices, is_cut_short);
    }
    let steps = search.steps(budgets::PARTITION_WALK.min(budgets::PARTITION_SWEEPS * graph.size()));
    let (objective, control) = (Objective::MinTransfer, search.control);
    let annealer = Annealer { graph, objective, limits, control, heat: (2e-2, 1e-3) };
    let walk = |job| annealer.run(best.devices.clone(), steps, search.rng(usize::MAX - 1 - job));
    let walks: Vec<_> = (0..2).into_par_iter().filter_map(walk).collect();
    (walks.into_iter().min_by_key(|walk| walk.0).map_or(best.devices, |walk| walk.1), is_cut_short)
}

/// Makes single moves, judged by the true volume and the true memory, until none improves the plan.
fn polish(best: &mut Best, groups: &Clustering<TaskId>, graph: &Hypergraph) {
    let (problem, control) = (best.search.problem, best.search.control);
    let Some(Placement { devices, order }) = best.placement().cloned() else { return };
    let mut placed = Placed::new(graph, groups.restrict(&devices));
    let cap = &problem.cluster.per_device(best.load_cap.unwrap_or(Nanos::MAX));
    let limits = Limits { cap, room: &problem.capacity };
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
                    placed.spans.of(net).len() > 1
                        && placed.spans.pins_on(net, placed.devices[vertex]) == 1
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
                let reached = nets.flat_map(|&net| placed.spans.of(net)).map(|span| span.device);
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
