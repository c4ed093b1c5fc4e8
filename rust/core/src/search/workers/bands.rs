//! Partitions that keep all devices busy throughout: the levels are divided into bands, and each band
//! is balanced on its own, with the earlier ones fixed.

use crate::constraints::SetId;
use crate::model::{Demand, DeviceId, PerTask, TaskId};
use crate::search::bounds::{relative_speeds, round_bound};
use crate::search::hypergraph::{Clustering, Hypergraph, Vertex};
use crate::search::partition::Multilevel;
use crate::search::placed::Limits;
use crate::search::{Rng, Search, orders};
use crate::tables::Table;
use crate::units::Nanos;

const IMBALANCE: f64 = 0.05;

/// The vertices in about so many bands of equal work. No level is divided.
fn bands(
    search: &Search,
    groups: &Clustering<TaskId>,
    graph: &Hypergraph,
    count: usize,
) -> Vec<Vec<Vertex>> {
    let (level, time) =
        (orders::levels(search.problem), |vertex| graph.demand.least_time(vertex).as_f64());
    let level = groups.restrict(&level);
    let mut by_level: Vec<Vertex> = graph.vertices().collect();
    by_level.sort_by_key(|&vertex| level[vertex]);
    let (share, mut done) = (graph.vertices().map(time).sum::<f64>() / count as f64, 0.0);
    let mut bands = vec![Vec::new()];
    for own in by_level.chunk_by(|&a, &b| level[a] == level[b]) {
        if done >= share * bands.len() as f64 && bands.len() < count && done > 0.0 {
            bands.push(Vec::new());
        }
        done += own.iter().copied().map(time).sum::<f64>();
        bands.last_mut().into_iter().for_each(|band| band.extend(own));
    }
    bands
}

/// Each task's device, and the steps that it took.
pub fn partition(
    search: &Search,
    (groups, graph): &(Clustering<TaskId>, Hypergraph),
    count: usize,
    rng: &mut Rng,
) -> (PerTask<DeviceId>, usize) {
    let (problem, cluster) = (search.problem, graph.cluster);
    let speeds = relative_speeds(problem, &graph.demand);
    let speed: f64 = problem.device_class_of.iter().map(|&class| speeds[class]).sum();
    let mut devices = Table::filled(graph.len(), DeviceId(0));
    // In a band's own graph, the first vertices stand for all that each device has been given.
    let (mut renamed, mut steps) = (Table::filled(graph.len(), None), 0);
    for band in bands(search, groups, graph, count) {
        let own = |at: usize| Vertex::new(cluster.len() + at);
        band.iter().enumerate().for_each(|(at, &vertex)| renamed[vertex] = Some(own(at)));
        let part = graph.around(&band, demand(graph, &band), &renamed);
        let times = || band.iter().map(|&vertex| graph.demand.least_time(vertex));
        let share =
            round_bound((1.0 + IMBALANCE) * times().sum::<Nanos>().as_f64() / speed.max(1.0));
        let cap = &cluster.per_device(times().fold(share, Nanos::max));
        let limits = Limits { cap, room: &problem.capacity };
        let run = Multilevel { search, graph: &part, limits }.fresh(1, rng);
        let found = run.devices;
        // Its steps take about half as long as those of a simulation.
        steps += run.steps / 2;
        for (at, &vertex) in band.iter().enumerate() {
            (devices[vertex], renamed[vertex]) = (found[own(at)], Some(Vertex(found[own(at)].0)));
        }
    }
    (groups.expand(&devices), steps)
}

fn demand(graph: &Hypergraph, band: &[Vertex]) -> Demand<Vertex> {
    let (whole, cluster, mut sets) = (&graph.demand, graph.cluster, graph.demand.sets.clone());
    let pinned = |own| sets.intern(cluster.subset(|device| device == own)).unwrap_or(SetId::ALL);
    let allowed = cluster.ids().map(pinned).chain(band.iter().map(|&v| whole.allowed[v])).collect();
    let mut time = vec![Nanos::ZERO; cluster.len() * whole.classes];
    time.extend(band.iter().flat_map(|&vertex| whole.times(vertex)));
    Demand {
        class_of: whole.class_of.clone(),
        classes: whole.classes,
        count: cluster.len() + band.len(),
        time,
        bytes: Default::default(),
        allowed,
        sets,
    }
}
