//! The least transfer volume within a cap on each device's time: hypergraph partitioning.
//!
//! Multilevel runs start from cuts of the graph's own orders, which suit deep models, and from
//! devices grown around seeds, which suit wide ones. The best are combined, improved pair by pair,
//! and on a small graph annealed. Effort 0 takes a thin cut, or else makes one run.
//! Small cases and two uncapped devices are solved exactly.

mod bisect;
pub mod bound;
pub mod coarsen;
mod communities;
mod cuts;
mod multilevel;
mod pairs;
mod parts;
mod refine;

use itertools::Itertools;
use rayon::prelude::*;

use super::anneal::Annealer;
use super::hypergraph::{Clustering, Hypergraph, NetId, PerVertex};
use super::mincut::Network;
use super::placed::{Limits, Placed};
use super::{Best, Search, bounds, budgets, exhaustive, fit, simple};
use crate::Result;
use crate::model::{DeviceId, Placement, Problem, TaskId};
use crate::plan::Objective;
use crate::units::{LIMIT, Nanos};
pub use multilevel::Multilevel;
use multilevel::Partition;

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
    // With a cap that binds, the bound seldom ends the search, so it is found beside that.
    let (load_cap, is_large) = (best.load_cap, graph.size() >= budgets::SMALL_PARTITION);
    let is_deferred = is_large && load_cap.is_some() && best.found.is_none();
    let bound = || bound::volume(&graph, load_cap).max(bound::by_flows(search, &graph, load_cap));
    if !is_deferred {
        best.raise_bound(bound());
    }
    exhaustive::search(best, &graph, |devices| Some(groups.expand(devices)));
    if problem.cluster.len() == 2 && best.load_cap.is_none() && !best.is_settled() {
        let (volume, devices) = minimum_cut(&graph);
        best.raise_bound(volume);
        best.offer_devices(groups.expand(&devices));
    }
    if !best.is_settled() {
        search.control.enter("partitioning")?;
        let cap = &problem.cluster.per_device(best.load_cap.unwrap_or(Nanos::MAX));
        let offer = || {
            let is_cut_short = std::cell::Cell::new(false);
            best.offer_within_room(budgets::ROOM_TRIES - 1, |room| {
                let (devices, wants_more) =
                    partition(search, &groups, &graph, Limits { cap, room });
                is_cut_short.set(wants_more);
                Placement::in_canonical_order(groups.expand(&devices))
            });
            best.is_cut_short = is_cut_short.get();
        };
        let ((), bound) = rayon::join(offer, || if is_deferred { bound() } else { 0 });
        best.raise_bound(bound);
        fit::repair(best);
        // Refinement knows nothing of activations, nor of pinned inputs.
        if problem.memory_may_bind || graph.nets.has_anchored() || graph.size() < 100_000 {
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
    let is_held = |net: NetId| graph.demand.sets.get(graph.nets.origin[net]).count_ones(..) == 1;
    let mut network =
        Network::new(graph, |net| if is_held(net) { 0 } else { graph.nets.volume[net] });
    for net in graph.nets.ids().filter(|&net| is_held(net)) {
        let home =
            network.terminal(graph.demand.sets.contains(graph.nets.origin[net], DeviceId(0)));
        network.join(
            graph.pins[net].iter().map(|pin| pin.index()).chain([home]),
            graph.nets.volume[net],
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
    let is_small = graph.size() < search.steps(budgets::SMALL_PARTITION);
    let cuts = || {
        let mut cuts = cuts::of_orders(multilevel, groups);
        cuts.truncate(if is_small { cuts.len() } else { 1 });
        cuts
    };
    let halvings = graph.cluster.len().ilog2() as usize;
    let passes = budgets::PARTITION_PASSES * (1 + 2 * halvings) * if is_small { 6 } else { 1 };
    let budget = ((graph.size() + budgets::SMALL_PARTITION) * passes).min(budgets::PARTITIONS);
    let fresh = |run| multilevel.fresh(run, &mut search.rng(run));
    let better = |a: Partition, b: Option<Partition>| b.filter(|b| b.score < a.score).unwrap_or(a);
    let (best, is_cut_short) = if !search.is_thorough() {
        let refined =
            |cut: Partition| multilevel.refined(graph, cut.devices, 0, &mut search.rng(1));
        match cuts().pop() {
            Some(cut) if cuts::is_thin(graph, cut.score) => (refined(cut), true),
            cut => (better(fresh(0), cut), true),
        }
    } else if search.steps(budget) <= budgets::TOURNAMENT * graph.size() {
        let runs = || {
            let (first, second) = rayon::join(|| fresh(0), || fresh(1));
            better(first, Some(second))
        };
        let Some(cut) = cuts().into_iter().next() else { return (runs().devices, true) };
        let (refined, confirmed) = rayon::join(
            || multilevel.combine(&cut, &cut, &mut search.rng(2)),
            || {
                cuts::is_thin(graph, cut.score)
                    .then(|| cuts::confirmed(multilevel, &cut, &mut search.rng(3)))?
            },
        );
        (better(refined, Some(confirmed.unwrap_or_else(runs))), true)
    } else {
        let (mut given, packed) =
            rayon::join(cuts, || multilevel.packed(&mut search.rng(usize::MAX / 8)));
        given.push(packed);
        let (best, is_cut_short) = multilevel.tournament(given, search.steps(budget));
        // The more devices, the less a run finds of what is best for each pair.
        let for_pairs = search.steps(budget) / 4 * halvings.saturating_sub(1).min(4);
        (pairs::improve(multilevel, best, for_pairs), is_cut_short)
    };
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
                graph.nets.is_anchored(net) || {
                    placed.spans.of(net).len() > 1
                        && placed.spans.pins_on(net, placed.devices[vertex]) == 1
                }
            };
            if !graph.incident[vertex].iter().any(is_loose) || control.is_stopped() {
                continue;
            }
            // Only a device that one of its nets reaches, or may start from, can lower the volume.
            let nets = graph.incident[vertex].iter();
            let targets = if nets.clone().any(|&net| graph.nets.is_anchored(net)) {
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
