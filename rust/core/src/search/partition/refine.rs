//! K-way refinement after Fiduccia and Mattheyses (1982).
//!
//! A search moves each vertex at most once, best gain first, and then keeps its best prefix. While a
//! device is over its limits only its vertices move. That one rule repairs a bad start, grows
//! devices from nothing, and turns a move that overshoots into a swap.
//!
//! One search over the whole border takes the easy gains. Then many small ones start from a few
//! vertices each, and climb out of the local minima there (Sanders and Schulz, 2011).

use std::collections::BinaryHeap;

use rand::seq::SliceRandom;

use super::parts::Parts;
use crate::control::Control;
use crate::model::{DeviceId, PerDevice};
use crate::search::Rng;
use crate::search::hypergraph::{PerVertex, Vertex};
use crate::tables::Table;

/// The searches over the whole border. They stop sooner when two in a row gain next to nothing.
const MOST_PASSES: usize = 6;
/// The moves without a new best after which such a search gives up, and a small one does.
const PATIENCE: usize = 300;
const LOCAL_PATIENCE: usize = 25;
/// The vertices from which a small search starts.
const LOCAL_SEEDS: usize = 4;

struct Refiner<'a, 'b> {
    parts: &'b mut Parts<'a>,
    control: &'b Control,
    /// Per device, its vertices by gain, the latest first. Stale entries are corrected when popped.
    queues: PerDevice<BinaryHeap<(i64, u32, Vertex)>>,
    /// The devices whose queues may have entries.
    active: Vec<DeviceId>,
    clock: u32,
    /// The round in which each vertex last moved.
    moved_in: PerVertex<u32>,
    round: u32,
    may_overshoot: bool,
    moves: Vec<(Vertex, DeviceId)>,
    raised: Vec<Vertex>,
    /// The moves that this round has kept.
    kept: Vec<Vertex>,
}

/// Lowers first the excess over the limits, then the volume, in at most `rounds` of small searches.
pub fn refine(parts: &mut Parts, rounds: usize, rng: &mut Rng, control: &Control) {
    let graph = parts.graph;
    let mut refiner = Refiner {
        parts,
        control,
        queues: graph.cluster.per_device(BinaryHeap::new()),
        active: Vec::new(),
        clock: 0,
        moved_in: Table::filled(graph.len(), 0),
        round: 0,
        may_overshoot: false,
        moves: Vec::new(),
        raised: Vec::new(),
        kept: Vec::new(),
    };
    let mut idle = 0;
    for _ in 0..MOST_PASSES {
        let (before, mut seeds) = (refiner.parts.score(), refiner.border());
        seeds.shuffle(rng);
        refiner.round += 1;
        refiner.search(&seeds, (graph.len() / 8).clamp(LOCAL_PATIENCE, PATIENCE));
        refiner.may_overshoot ^= true;
        idle = if has_gained(before, refiner.parts.score()) { 0 } else { idle + 1 };
        if idle == 2 {
            break;
        }
    }
    for round in 0..rounds {
        let mut seeds = if round == 0 { refiner.border() } else { refiner.near_kept() };
        seeds.shuffle(rng);
        refiner.kept.clear();
        (refiner.round, refiner.may_overshoot) = (refiner.round + 1, round % 2 == 1);
        for few in seeds.chunks(LOCAL_SEEDS) {
            refiner.search(few, LOCAL_PATIENCE);
        }
    }
}

fn has_gained(before: (f64, u64), after: (f64, u64)) -> bool {
    after.0 < before.0 || after.1 < before.1 - before.1 / 500
}

impl Refiner<'_, '_> {
    /// The pins of the nets that are cut, and all vertices of a device that is over its limits.
    fn border(&mut self) -> Vec<Vertex> {
        let (parts, graph) = (&*self.parts, self.parts.graph);
        let mut is_active = Table::filled(graph.len(), false);
        if !parts.over.is_empty() {
            is_active = parts.devices.map(|device| parts.over.binary_search(device).is_ok());
        }
        for net in graph.nets.ids().filter(|&net| parts.spans.of(net).len() > 1) {
            graph.pins[net].iter().for_each(|&pin| is_active[pin] = true);
        }
        self.parts.steps += graph.len() / 4;
        graph.vertices().filter(|&vertex| is_active[vertex]).collect()
    }

    /// The vertices whose moves were kept, and their neighbours in small nets.
    fn near_kept(&self) -> Vec<Vertex> {
        const MOST_PINS: usize = 16;
        let graph = self.parts.graph;
        let nets = self.kept.iter().flat_map(|&vertex| &graph.incident[vertex]);
        let pins = nets.map(|&net| &graph.pins[net]).filter(|pins| pins.len() <= MOST_PINS);
        let mut near: Vec<_> = pins.flatten().chain(&self.kept).copied().collect();
        near.sort_unstable();
        near.dedup();
        near
    }

    #[inline]
    fn enqueue(&mut self, vertex: Vertex) {
        if self.moved_in[vertex] != self.round
            && let Some((gain, _)) = self.parts.best_move(vertex, self.may_overshoot)
        {
            let device = self.parts.devices[vertex];
            if self.queues[device].is_empty() && !self.active.contains(&device) {
                self.active.push(device);
            }
            self.clock = self.clock.wrapping_add(1);
            self.queues[device].push((gain, self.clock, vertex));
        }
    }

    fn next_move(&mut self) -> Option<(Vertex, DeviceId)> {
        loop {
            let (parts, queues) = (&*self.parts, &self.queues);
            let over = parts.over.iter().copied().filter(|&device| !queues[device].is_empty());
            let over = over.max_by(|&a, &b| parts.excess_on(a).total_cmp(&parts.excess_on(b)));
            let from =
                over.or_else(|| self.active.iter().copied().max_by_key(|&d| queues[d].peek()))?;
            self.parts.steps += 2 + self.active.len() / 2;
            let (queued, tie, vertex) = self.queues[from].pop()?;
            if self.moved_in[vertex] == self.round {
                continue;
            }
            match self.parts.best_move(vertex, self.may_overshoot && over.is_none()) {
                Some((gain, to)) if gain >= queued => return Some((vertex, to)),
                Some((gain, _)) => self.queues[from].push((gain, tie, vertex)),
                None => {}
            }
        }
    }

    /// Gives up after `patience` moves that bring no new best.
    fn search(&mut self, seeds: &[Vertex], patience: usize) {
        seeds.iter().for_each(|&vertex| self.enqueue(vertex));
        let (mut best, mut kept) = (self.parts.score(), 0);
        let mut raised = std::mem::take(&mut self.raised);
        while self.moves.len() < kept + patience && !self.control.is_stopped() {
            let Some((vertex, to)) = self.next_move() else { break };
            self.moves.push((vertex, self.parts.devices[vertex]));
            self.moved_in[vertex] = self.round;
            self.parts.relocate(vertex, to, |other| raised.push(other));
            raised.sort_unstable();
            raised.dedup();
            raised.drain(..).for_each(|other| self.enqueue(other));
            let score = self.parts.score();
            if score < best {
                (best, kept) = (score, self.moves.len());
            }
        }
        self.raised = raised;
        for (vertex, device) in self.moves.drain(kept..).rev() {
            self.parts.relocate(vertex, device, |_| ());
        }
        self.kept.extend(self.moves.drain(..).map(|(vertex, _)| vertex));
        self.active.drain(..).for_each(|device| self.queues[device].clear());
    }
}
