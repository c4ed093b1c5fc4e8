//! Trying every assignment, when there are few enough.

use crate::model::{DeviceId, PerTask};
use crate::search::budgets;
use crate::units::Nanos;
use itertools::Itertools;

use super::hypergraph::{Hypergraph, PerVertex};
use super::placed::{Limits, Placed};
use crate::search::Best;

/// Offers the best period or volume and proves it, or does nothing if there is too much to try.
///
/// `expand` gives the tasks' devices, or `None` for an assignment that does not count.
pub fn search(
    best: &mut Best,
    graph: &Hypergraph,
    expand: impl Fn(&PerVertex<DeviceId>) -> Option<PerTask<DeviceId>>,
) {
    let demand = &graph.demand;
    let within = |count: usize, vertex| {
        Some(count * demand.devices(vertex).count()).filter(|&n| n <= budgets::ASSIGNMENTS)
    };
    if best.is_settled() || graph.vertices().try_fold(1, within).is_none() {
        return;
    }
    let dials = graph.vertices().map(|vertex| (vertex, demand.devices(vertex).collect_vec()));
    let dials = dials.filter(|(_, choices)| choices.len() > 1).collect_vec();
    let mut placed =
        Placed::new(graph, graph.vertices().map(|v| demand.nearest(v, DeviceId(0))).collect());
    let cap = &graph.cluster.per_device(best.load_cap.unwrap_or(Nanos::MAX));
    let limits = Limits { cap, room: &best.search.problem.capacity };
    // Activations are left out of the bound: some order that was not tried might fit them.
    let mut least = best.value();
    let mut turns = vec![0; dials.len()];
    while !best.search.control.is_stopped() {
        let value = placed.value(best.objective);
        if value < best.value()
            && limits.excess(&placed) == 0.0
            && let Some(devices) = expand(&placed.devices)
        {
            least = least.min(value);
            best.offer_devices(devices);
        }
        let has_next = dials.iter().zip(&mut turns).rev().any(|((vertex, choices), turn)| {
            *turn = (*turn + 1) % choices.len();
            placed.relocate(*vertex, choices[*turn]);
            *turn > 0
        });
        if !has_next {
            return best.raise_bound(least.min(best.value()));
        }
    }
}
