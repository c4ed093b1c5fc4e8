//! Coarsening: each vertex joins the neighbouring cluster that it is most heavily tied to.
//!
//! The rating is the heavy-edge score of hMETIS (Karypis et al., 1999): a net counts its volume
//! divided by its other pins. One level costs O(pins).
//!
//! On a large graph a batch of vertices chooses side by side, from the clusters as they were before
//! it. They then join in order, so the result is the same on any number of threads.

use rand::RngExt;
use rand::seq::SliceRandom;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::search::hypergraph::{Clustering, Hypergraph, NetId, PerVertex, Vertex};
use crate::search::{Rng, Search};
use crate::tables::{Table, warm};
use crate::units::Nanos;

/// From this many vertices on, a graph no longer fits in the cache.
const LARGE: usize = 60_000;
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
    // In half of the runs, a vertex that cannot join its closest cluster stays alone. That keeps
    // cheap cuts where tensor sizes are skewed, but is worse on circuit netlists.
    let (mut levels, is_picky) = (Vec::<Level>::new(), rng.random_bool(0.5));
    let mut labels = labels.unwrap_or_else(|| Table::filled(graph.len(), 0));
    loop {
        let finer = levels.last().map_or(graph, |level| &level.graph);
        if finer.len() <= target || search.control.is_stopped() {
            return levels;
        }
        let interiors = if levels.is_empty() { interiors(finer, &labels) } else { None };
        let clusters =
            interiors.unwrap_or_else(|| cluster(search, finer, &labels, target, is_picky, rng));
        // To pack pieces whole, even a level that merges few is worth making.
        let is_packing = target <= 2 * graph.cluster.len() && levels.len() < 40;
        let most = if is_packing { finer.len() - 1 } else { finer.len() * 19 / 20 };
        if clusters.count > most {
            return levels;
        }
        labels = clusters.restrict(&labels);
        levels.push(Level { graph: finer.contract(&clusters, false), clusters });
    }
}

/// If few vertices of a large graph are near a border between labels, the others of each label form
/// one cluster. Refining then costs as much as the cut, and not as the graph.
fn interiors(graph: &Hypergraph, labels: &PerVertex<u32>) -> Option<Clustering> {
    /// How many vertices stay apart for each that is on a border.
    const BAND: usize = 8;
    if graph.len() < 4 * LARGE || labels.iter().all(|&label| label == labels[Vertex(0)]) {
        return None;
    }
    let (mut is_near, mut near) = (Table::filled(graph.len(), false), Vec::new());
    let mut is_crossed = Table::filled(graph.nets.len(), false);
    let mut cross = |net: NetId, near: &mut Vec<Vertex>| {
        if !std::mem::replace(&mut is_crossed[net], true) {
            let pins = graph.pins[net].iter().copied();
            near.extend(pins.filter(|&pin| !std::mem::replace(&mut is_near[pin], true)));
        }
    };
    for (net, pins) in graph.nets.ids().zip(graph.pins.iter()) {
        if pins.iter().any(|&pin| labels[pin] != labels[pins[0]]) {
            cross(net, &mut near);
        }
    }
    let (most, mut next) = (near.len() * BAND, 0);
    if 2 * most > graph.len() {
        return None;
    }
    while let Some(&vertex) = near.get(next).filter(|_| near.len() < most) {
        graph.incident[vertex].iter().for_each(|&net| cross(net, &mut near));
        next += 1;
    }
    let mut first_inside = FxHashMap::default();
    let leader = |vertex: Vertex| match is_near[vertex] {
        true => vertex.index(),
        false => *first_inside.entry(labels[vertex]).or_insert(vertex.index()),
    };
    Some(Clustering::by_label(graph.vertices().map(leader), graph.len()))
}

/// A vertex, and the cluster that it leads if it has joined no other.
#[derive(Clone, Copy)]
struct Cell {
    leader: Vertex,
    members: u32,
    /// Its share of the time or of the memory, whichever is more.
    weight: f32,
    label: u32,
}

struct Clusters<'a> {
    graph: &'a Hypergraph<'a>,
    cells: PerVertex<Cell>,
    heaviest: f32,
    /// What counts against a cluster for its weight.
    penalty: f32,
    /// Whether a vertex stays alone if its heaviest tie is barred, and the rest are far lighter.
    is_picky: bool,
}

fn cluster(
    search: &Search,
    graph: &Hypergraph,
    labels: &PerVertex<u32>,
    target: usize,
    is_picky: bool,
    rng: &mut Rng,
) -> Clustering {
    const LANES: usize = 8;
    const PER_LANE: usize = 512;
    let (problem, demand) = (search.problem, &graph.demand);
    let total_time =
        graph.vertices().map(|vertex| demand.least_time(vertex)).sum::<Nanos>().0.max(1) as f32;
    let total_bytes = if problem.memory_may_bind {
        problem.total_resident.0.max(1) as f32
    } else {
        f32::INFINITY
    };
    let alone = |leader: Vertex| {
        let (time, bytes) = (demand.least_time(leader).0 as f32, demand.bytes[leader].0 as f32);
        let weight = (time / total_time).max(bytes / total_bytes);
        Cell { leader, members: 1, weight, label: labels[leader] }
    };
    // A penalty on heavy clusters helps on netlists and harms on meshes, so half of the levels have it.
    let penalty = if rng.random_bool(0.5) { graph.len() as f32 / 2.0 } else { 0.0 };
    let (cells, heaviest) = (graph.vertices().map(alone).collect(), 2.0 / target as f32);
    let mut clusters = Clusters { graph, cells, heaviest, penalty, is_picky };

    // Shuffling within blocks is random enough, and keeps the walk in cache.
    let mut order: Vec<Vertex> = graph.vertices().collect();
    let is_large = graph.len() >= LARGE;
    order
        .chunks_mut(if is_large { 4 * LANES * PER_LANE } else { 4096 })
        .for_each(|block| block.shuffle(rng));
    let (mut count, fewest) = (graph.len(), target.max(graph.len() / MOST_SHRINKING));
    let mut ratings = vec![Ratings::new(graph.len()); if is_large { LANES } else { 1 }];
    let mut choices = Vec::new();
    for batch in order.chunks(if is_large { LANES * PER_LANE } else { 1 }) {
        if count <= fewest || search.control.is_stopped() {
            break;
        }
        let lone = batch.iter().filter(|&&vertex| clusters.cells[vertex].members == 1);
        choices.extend(lone.map(|&vertex| (vertex, vertex)));
        if is_large {
            let each = choices.len().div_ceil(LANES).max(1);
            let lanes = choices.par_chunks_mut(each).zip(&mut ratings);
            lanes.for_each(|(choices, ratings)| clusters.choose_all(choices, ratings));
        } else if let [(vertex, choice)] = &mut choices[..] {
            *choice = clusters.choose(*vertex, &mut ratings[0]);
        }
        count -= choices.drain(..).filter(|&(vertex, other)| clusters.join(vertex, other)).count();
    }
    Clustering::by_label(clusters.cells.iter().map(|cell| cell.leader.index()), graph.len())
}

impl Clusters<'_> {
    /// Of a large net, a stretch that depends on the vertex.
    fn rated_pins(&self, vertex: Vertex, net: NetId) -> &[Vertex] {
        let pins = &self.graph.pins[net];
        match pins.len().checked_sub(MOST_PINS) {
            Some(last) => &pins[vertex.index() % (last + 1)..][..MOST_PINS],
            None => pins,
        }
    }

    fn choose_all(&self, choices: &mut [(Vertex, Vertex)], ratings: &mut Ratings) {
        let (graph, mut nets, mut pins) = (self.graph, Vec::new(), Vec::<Vertex>::new());
        for few in choices.chunks_mut(32) {
            few.iter().for_each(|&(vertex, _)| graph.incident.warm(vertex));
            for &(vertex, _) in &*few {
                nets.extend(graph.incident[vertex].iter().map(|&net| (vertex, net)));
            }
            warm(nets.iter().map(|&(_, net)| (graph.nets.volume[net], graph.pins.span(net).start)));
            nets.iter().for_each(|&(_, net)| graph.pins.warm(net));
            nets.drain(..).for_each(|(vertex, net)| pins.extend(self.rated_pins(vertex, net)));
            pins.iter_mut().for_each(|pin| *pin = self.cells[*pin].leader);
            warm(pins.drain(..).map(|leader| self.cells[leader].members));
            few.iter_mut().for_each(|(vertex, choice)| *choice = self.choose(*vertex, ratings));
        }
    }

    /// The leader of the cluster that the vertex would best join, or else the vertex itself.
    fn choose(&self, vertex: Vertex, ratings: &mut Ratings) -> Vertex {
        let graph = self.graph;
        for &net in &graph.incident[vertex] {
            let others = graph.pins[net].len().max(2) - 1;
            let score = (graph.nets.volume[net] as f32).max(1e-3) / others as f32;
            for &pin in self.rated_pins(vertex, net) {
                ratings.add(self.cells[pin].leader, score);
            }
        }
        let (mut best, mut chosen, mut strongest) = ((0.0, vertex), 0.0, 0f32);
        for (other, tie) in ratings.drain() {
            // Among equals, prefer a small cluster, so that clusters grow evenly.
            let Cell { members, weight, .. } = self.cells[other];
            let score = tie * (1.0 + 0.1 / members as f32) / (1.0 + self.penalty * weight);
            if score > best.0 && self.may_join(vertex, other) {
                (best, chosen) = ((score, other), tie);
            }
            if other != vertex && self.cells[other].label == self.cells[vertex].label {
                strongest = strongest.max(tie);
            }
        }
        if self.is_picky && 2.0 * chosen < strongest { vertex } else { best.1 }
    }

    fn may_join(&self, vertex: Vertex, other: Vertex) -> bool {
        let (mine, theirs, allowed) =
            (self.cells[vertex], self.cells[other], &self.graph.demand.allowed);
        let is_light = mine.weight + theirs.weight <= self.heaviest
            || mine.weight.min(theirs.weight) <= self.heaviest / 256.0;
        vertex != other
            && is_light
            && mine.label == theirs.label
            && allowed[vertex] == allowed[other]
    }

    /// Returns whether it has joined. Since it chose, it may have got members of its own.
    fn join(&mut self, vertex: Vertex, other: Vertex) -> bool {
        let leader = self.cells[other].leader;
        let joins = self.cells[vertex].members == 1 && self.may_join(vertex, leader);
        if joins {
            self.cells[vertex].leader = leader;
            self.cells[leader].members += 1;
            self.cells[leader].weight += self.cells[vertex].weight;
        }
        joins
    }
}

/// How heavily one vertex is tied to each cluster: a hash table that stays in the cache.
#[derive(Clone)]
struct Ratings {
    /// A rating of 0 marks a vacant slot.
    slots: Vec<(Vertex, f32)>,
    used: Vec<u32>,
}

impl Ratings {
    fn new(vertices: usize) -> Self {
        Self {
            slots: vec![(Vertex(0), 0.0); (4 * vertices).next_power_of_two().min(4096)],
            used: Vec::new(),
        }
    }

    /// A hub's clusters beyond half of the slots go unrated.
    #[inline]
    fn add(&mut self, leader: Vertex, score: f32) {
        let mask = self.slots.len() - 1;
        let mut at = (leader.0.wrapping_mul(0x9e37_79b9) >> 20) as usize & mask;
        while self.slots[at].1 != 0.0 {
            if self.slots[at].0 == leader {
                return self.slots[at].1 += score;
            }
            at = (at + 1) & mask;
        }
        if self.used.len() < mask / 2 {
            self.slots[at] = (leader, score);
            self.used.push(at as u32);
        }
    }

    fn drain(&mut self) -> impl Iterator<Item = (Vertex, f32)> {
        self.used.drain(..).map(|at| std::mem::take(&mut self.slots[at as usize]))
    }
}
