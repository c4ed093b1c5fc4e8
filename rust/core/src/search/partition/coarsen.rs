//! Coarsening: each vertex joins the neighbouring cluster that it is most heavily tied to.
//!
//! The rating is the heavy-edge score of hMETIS (Karypis et al., 1999): a net counts its volume
//! divided by its other pins. One level costs O(pins × the size of the nets that are rated).

use crate::model::DeviceId;
use crate::tables::Table;
use crate::units::Nanos;
use rand::seq::SliceRandom;

use crate::search::hypergraph::{Clustering, Hypergraph, PerVertex, Vertex};
use crate::search::{Rng, Search};

/// Larger nets say little about which two pins belong together.
const MOST_PINS: usize = 50;

pub struct Level<'a> {
    /// From the vertices of the level before.
    pub clusters: Clustering,
    pub graph: Hypergraph<'a>,
}

/// Ever coarser graphs, down to about `target` vertices. No cluster spans two of `devices`.
pub fn levels<'a>(
    search: &Search,
    graph: &Hypergraph<'a>,
    devices: Option<&PerVertex<DeviceId>>,
    target: usize,
    rng: &mut Rng,
) -> Vec<Level<'a>> {
    let mut levels: Vec<Level> = Vec::new();
    let mut devices = devices.map_or_else(|| Table::filled(graph.len(), DeviceId(0)), Table::clone);
    loop {
        let finer = levels.last().map_or(graph, |level| &level.graph);
        if finer.len() <= target || search.control.is_stopped() {
            return levels;
        }
        let clusters = cluster(search, finer, &devices, target, rng);
        if clusters.count * 20 > finer.len() * 19 {
            return levels;
        }
        devices = clusters.restrict(&devices);
        levels.push(Level { graph: finer.contract(&clusters), clusters });
    }
}

fn cluster(
    search: &Search,
    graph: &Hypergraph,
    devices: &PerVertex<DeviceId>,
    target: usize,
    rng: &mut Rng,
) -> Clustering {
    let demand = &graph.demand;
    // A cluster's weight is its share of the time or of the memory, whichever is more.
    let total_time =
        graph.vertices().map(|vertex| demand.least_time(vertex)).sum::<Nanos>().0.max(1) as f32;
    let problem = search.problem;
    let total_bytes = if problem.memory_may_bind {
        problem.total_resident.0.max(1) as f32
    } else {
        f32::INFINITY
    };
    let share = |v| {
        (demand.least_time(v).0 as f32 / total_time).max(demand.bytes[v].0 as f32 / total_bytes)
    };
    let mut weight: PerVertex<f32> = graph.vertices().map(share).collect();
    let heaviest = 2.0 / target as f32;

    // Shuffling within blocks is random enough, and keeps the walk in cache.
    let mut order: Vec<Vertex> = graph.vertices().collect();
    order.chunks_mut(4096).for_each(|block| block.shuffle(rng));
    let mut label: PerVertex<Vertex> = graph.vertices().collect();
    let mut members = Table::filled(graph.len(), 1u32);
    let (mut rating, mut rated) = (Table::filled(graph.len(), 0f32), Vec::new());
    let (mut count, fewest) = (graph.len(), target.max(graph.len() / 3));
    for vertex in order {
        if count <= fewest || search.control.is_stopped() {
            break;
        }
        if members[vertex] > 1 {
            continue;
        }
        for &net in &graph.incident[vertex] {
            let pins = &graph.pins[net];
            if (2..=MOST_PINS).contains(&pins.len()) {
                let score = (graph.nets[net].volume as f32).max(1e-3) / (pins.len() - 1) as f32;
                for other in pins.iter().filter(|&&pin| pin != vertex).map(|&pin| label[pin]) {
                    rated.extend((rating[other] == 0.0).then_some(other));
                    rating[other] += score;
                }
            }
        }
        let mut best = (0.0, vertex);
        for other in rated.drain(..) {
            // Among equals, prefer a small cluster, so that clusters grow evenly.
            let score = std::mem::take(&mut rating[other]) * (1.0 + 0.1 / members[other] as f32);
            let (mine, theirs) = (weight[vertex], weight[other]);
            if score > best.0
                && (mine + theirs <= heaviest || mine.min(theirs) <= heaviest / 256.0)
                && devices[other] == devices[vertex]
                && demand.allowed[other] == demand.allowed[vertex]
            {
                best = (score, other);
            }
        }
        if best.1 != vertex {
            label[vertex] = best.1;
            members[best.1] += 1;
            weight[best.1] += weight[vertex];
            count -= 1;
        }
    }
    Clustering::by_label(label.iter().map(|vertex| vertex.index()), graph.len())
}
