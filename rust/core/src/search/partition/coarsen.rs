//! Coarsening: each vertex joins the neighbouring cluster that it is most heavily tied to.
//!
//! The rating is the heavy-edge score of hMETIS (Karypis et al., 1999): a net counts its volume
//! divided by its other pins. One level costs O(pins).

use crate::tables::Table;
use crate::units::Nanos;
use rand::RngExt;
use rand::seq::SliceRandom;

use crate::search::hypergraph::{Clustering, Hypergraph, PerVertex, Vertex};
use crate::search::{Rng, Search};

/// Of a larger net, only a stretch of this many pins is rated.
const MOST_PINS: usize = 24;
/// A level has at most this many times fewer vertices, so that refinement sees every scale.
const MOST_SHRINKING: usize = 3;

pub struct Level<'a> {
    /// From the vertices of the level before.
    pub clusters: Clustering,
    pub graph: Hypergraph<'a>,
}

/// Ever coarser graphs, down to about `target` vertices. No cluster spans two `labels`.
pub fn levels<'a>(
    search: &Search,
    graph: &Hypergraph<'a>,
    labels: Option<PerVertex<u32>>,
    target: usize,
    rng: &mut Rng,
) -> Vec<Level<'a>> {
    let mut levels: Vec<Level> = Vec::new();
    let mut labels = labels.unwrap_or_else(|| Table::filled(graph.len(), 0));
    loop {
        let finer = levels.last().map_or(graph, |level| &level.graph);
        if finer.len() <= target || search.control.is_stopped() {
            return levels;
        }
        let clusters = cluster(search, finer, &labels, target, rng);
        if clusters.count * 20 > finer.len() * 19 {
            return levels;
        }
        labels = clusters.restrict(&labels);
        levels.push(Level { graph: finer.contract(&clusters, false), clusters });
    }
}

fn cluster(
    search: &Search,
    graph: &Hypergraph,
    kept_apart: &PerVertex<u32>,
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

    // A penalty on heavy clusters helps on netlists and harms on meshes, so half of the levels have it.
    let penalty = if rng.random_bool(0.5) { graph.len() as f32 / 2.0 } else { 0.0 };

    // Shuffling within blocks is random enough, and keeps the walk in cache.
    let mut order: Vec<Vertex> = graph.vertices().collect();
    order.chunks_mut(4096).for_each(|block| block.shuffle(rng));
    let mut label: PerVertex<Vertex> = graph.vertices().collect();
    let mut members = Table::filled(graph.len(), 1u32);
    let (mut rating, mut rated) = (Table::filled(graph.len(), 0f32), Vec::new());
    let (mut count, fewest) = (graph.len(), target.max(graph.len() / MOST_SHRINKING));
    for vertex in order {
        if count <= fewest || search.control.is_stopped() {
            break;
        }
        if members[vertex] > 1 {
            continue;
        }
        for &net in &graph.incident[vertex] {
            let pins = &graph.pins[net];
            if pins.len() > 1 {
                let score = (graph.nets[net].volume as f32).max(1e-3) / (pins.len() - 1) as f32;
                let first =
                    pins.len().checked_sub(MOST_PINS).map_or(0, |last| vertex.index() % (last + 1));
                for other in pins[first..]
                    .iter()
                    .take(MOST_PINS)
                    .filter(|&&pin| pin != vertex)
                    .map(|&pin| label[pin])
                {
                    rated.extend((rating[other] == 0.0).then_some(other));
                    rating[other] += score;
                }
            }
        }
        let mut best = (0.0, vertex);
        for other in rated.drain(..) {
            // Among equals, prefer a small cluster, so that clusters grow evenly.
            let (mine, theirs) = (weight[vertex], weight[other]);
            let tie = std::mem::take(&mut rating[other]);
            let score = tie * (1.0 + 0.1 / members[other] as f32) / (1.0 + penalty * theirs);
            if score > best.0
                && (mine + theirs <= heaviest || mine.min(theirs) <= heaviest / 256.0)
                && kept_apart[other] == kept_apart[vertex]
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
