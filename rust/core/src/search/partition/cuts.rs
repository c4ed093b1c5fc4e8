//! Partitions that cut a topological order into stretches, which suit deep graphs.

use rayon::prelude::*;

use super::bisect::bisect;
use super::multilevel::{Multilevel, Partition, by_score};
use super::parts::Parts;
use crate::model::TaskId;
use crate::search::hypergraph::{Clustering, Hypergraph, NetId, Vertex};
use crate::search::{Rng, budgets, orders, pipeline};
use crate::tables::{Table, inverse};

/// The best cuts of the graph's own orders, the best first.
pub fn of_orders(multilevel: Multilevel, groups: &Clustering<TaskId>) -> Vec<Partition> {
    let Multilevel { search, graph, limits } = multilevel;
    let vertices = |order: &Vec<TaskId>| -> Vec<Vertex> {
        let mut is_seen = Table::filled(graph.len(), false);
        let vertices = order.iter().map(|&task| groups.of[task]);
        vertices.filter(|&vertex| !std::mem::replace(&mut is_seen[vertex], true)).collect()
    };
    let orders: Vec<_> = if graph.size() < budgets::LARGE_PARTITION && search.is_thorough() {
        search.orders().iter().map(vertices).collect()
    } else {
        let promise = |order: Vec<Vertex>| (expected_volume(graph, &order), order);
        let promises = rayon::join(
            || promise(graph.vertices().collect()),
            || promise(vertices(&orders::by_level(search.problem))),
        );
        let best = <[_; 2]>::from(promises).into_iter().min_by_key(|(volume, _)| *volume);
        let is_small = graph.size() < budgets::LARGE_PARTITION;
        let is_hopeful = |(volume, _): &(u64, _)| is_small || is_thin(graph, (0.0, volume / 4));
        best.filter(is_hopeful).map(|(_, order)| order).into_iter().collect()
    };
    let cap = limits.cap.iter().copied().max().unwrap_or_default();
    let cut = |order: &Vec<Vertex>| pipeline::least_volume(search, graph, order, cap, limits.room);
    let mut cuts: Vec<_> =
        orders.par_iter().filter_map(cut).map(|cut| multilevel.scored(cut)).collect();
    cuts.sort_by(by_score);
    cuts
}

/// Whether a partition of this score is within its limits, and sends under 1% of all tensors.
pub fn is_thin(graph: &Hypergraph, (excess, volume): (f64, u64)) -> bool {
    excess == 0.0
        && volume as f64 <= 0.01 * graph.nets.volume.iter().map(|&v| v as f64).sum::<f64>()
}

/// Tries whether cutting across the order is best: a run divides the vertices of two devices in the
/// middle of it afresh. If that gains little, it returns the outcome. On a mesh the run finds a far
/// shorter cut along the order.
pub fn confirmed(multilevel: Multilevel, cut: &Partition, rng: &mut Rng) -> Option<Partition> {
    let Multilevel { graph, limits, .. } = multilevel;
    let mut parts = Parts::new(graph, cut.devices.clone(), limits);
    let is_cut = |&net: &NetId| parts.spans.of(net).len() == 2;
    let crossing: Vec<NetId> = graph.nets.ids().filter(is_cut).collect();
    let Some(&middle) = crossing.get(crossing.len() / 2) else {
        return (cut.score.1 == 0).then(|| cut.clone());
    };
    let pair = [0, 1].map(|end| parts.spans.of(middle)[end].device);
    let vertices: Vec<_> = graph.vertices().filter(|&v| pair.contains(&cut.devices[v])).collect();
    parts.assign(&vertices, &bisect(multilevel, &vertices, &pair, rng).0);
    // Refining the cut that is there gains about this much too.
    let margin = cut.score.1 / (graph.cluster.len() as u64 - 1) / 5;
    (parts.volume + margin >= cut.score.1).then(|| parts.into())
}

/// The volume of cuts at random places of the order.
fn expected_volume(graph: &Hypergraph, order: &[Vertex]) -> u64 {
    let (position, cuts) = (inverse(order), (graph.cluster.len() - 1) as f64);
    let sent = graph.pins.iter().zip(&graph.nets.volume).map(|(pins, &volume)| {
        let positions = pins.iter().map(|&pin| position[pin]);
        let (first, last) = positions.fold((u32::MAX, 0), |(a, b), at| (a.min(at), b.max(at)));
        let crossed = f64::from(last - first) * cuts / order.len() as f64;
        volume as f64 * crossed.min((pins.len() - 1) as f64)
    });
    sent.sum::<f64>() as u64
}
