//! K-way refinement after Fiduccia and Mattheyses (1982).
//!
//! A search moves each vertex at most once, best gain first, and then keeps its best prefix. While a
//! device is over its limits only its vertices move. That one rule repairs a bad start, grows
//! devices from nothing, and turns a move that overshoots into a swap.
//!
//! One search over the whole border takes the easy gains. Then many small ones start from a few
//! vertices each, and climb out of the local minima there (Sanders and Schulz, 2011).

use std::collections::BinaryHeap;

use itertools::Itertools;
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
/// The vertices that are offered each time a device goes over its limits.
const SPARE: usize = 4;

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
    /// Per device, the vertices that it would miss least for their time.
    spare: PerDevice<Vec<Vertex>>,
    /// Those that the current search has been offered. It leaves them free for the next.
    offered: Vec<Vertex>,
    mean_time: f64,
}

/// Lowers first the excess over the limits, then the volume, in at most `rounds` of small searches.
/// Once it is within the limits and has made one pass, it stops after about so many `steps`.
pub fn refine(parts: &mut Parts, rounds: usize, steps: usize, rng: &mut Rng, control: &Control) {
    let (graph, limit) = (parts.graph, parts.steps + steps);
    let is_in_haste = graph.size() > steps;
    let mean_time =
        (parts.busy.iter().map(|busy| busy.as_f64()).sum::<f64>() / graph.len() as f64).max(1.0);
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
        spare: graph.cluster.per_device(Vec::new()),
        offered: Vec::new(),
        mean_time,
    };
    let mut idle = 0;
    for _ in 0..MOST_PASSES {
        let (before, mut seeds) = (refiner.parts.score(), refiner.border(is_in_haste));
        seeds.chunks_mut(4096).for_each(|block| block.shuffle(rng));
        refiner.round += 1;
        if refiner.may_overshoot && !is_in_haste {
            refiner.find_spare();
        }
        refiner.search(&seeds, (graph.len() / 8).clamp(LOCAL_PATIENCE, PATIENCE));
        refiner.may_overshoot ^= true;
        idle = if has_gained(before, refiner.parts.score()) { 0 } else { idle + 1 };
        if idle == 2 || (refiner.parts.steps > limit && refiner.parts.over.is_empty()) {
            break;
        }
    }
    for round in 0..rounds {
        if refiner.parts.steps > limit {
            return;
        }
        let mut seeds = if round == 0 { refiner.border(false) } else { refiner.near_kept() };
        seeds.shuffle(rng);
        refiner.kept.clear();
        (refiner.round, refiner.may_overshoot) = (refiner.round + 1, round % 2 == 1);
        if refiner.may_overshoot && !is_in_haste {
            refiner.find_spare();
        }
        for few in seeds.chunks(LOCAL_SEEDS) {
            if refiner.parts.steps <= limit {
                refiner.search(few, LOCAL_PATIENCE);
            }
        }
    }
}

fn has_gained(before: (f64, u64), after: (f64, u64)) -> bool {
    after.0 < before.0 || after.1 < before.1 - before.1 / 500
}

impl Refiner<'_, '_> {
    /// The pins of the nets that are cut, and all vertices of a device that is over its limits.
    /// With `is_in_haste`, only the pins that are alone on their device: no other can gain by its own move.
    fn border(&mut self, is_in_haste: bool) -> Vec<Vertex> {
        let (parts, graph) = (&*self.parts, self.parts.graph);
        let mut is_active = Table::filled(graph.len(), false);
        if !parts.over.is_empty() {
            is_active = parts.devices.map(|device| parts.over.binary_search(device).is_ok());
        }
        for net in graph.nets.ids().filter(|&net| parts.spans.of(net).len() > 1) {
            let is_alone = |pin: Vertex| parts.spans.pins_on(net, parts.devices[pin]) == 1;
            graph.pins[net].iter().for_each(|&pin| is_active[pin] |= !is_in_haste || is_alone(pin));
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

    /// A gain for each unit of time, scaled so that rounding loses little.
    fn per_time(&self, gain: i64, vertex: Vertex) -> i64 {
        let time = self.parts.graph.demand.time(vertex, self.parts.devices[vertex]).as_f64();
        (gain as f64 * 64.0 * self.mean_time / (time + self.mean_time / 8.0)) as i64
    }

    /// Where one vertex makes room for another, a full device is a knapsack.
    #[inline]
    fn priority(&self, gain: i64, vertex: Vertex) -> i64 {
        if self.may_overshoot { self.per_time(gain, vertex) } else { gain }
    }

    fn find_spare(&mut self) {
        let mut all = self.parts.graph.cluster.per_device(Vec::new());
        for (vertex, &device) in self.parts.devices.entries() {
            all[device].push((self.per_time(self.parts.attachment(vertex), vertex), vertex));
        }
        let loosest = |own: Vec<_>| own.into_iter().k_smallest(8 * SPARE).map(|(_, v)| v).collect();
        self.spare = Vec::from(all).into_iter().map(loosest).collect();
        self.parts.steps += self.parts.graph.size();
    }

    /// Lets a device that has gone over its limits shed vertices that lie far from the search.
    fn offer_spare(&mut self, device: DeviceId) {
        let is_free =
            |&v: &Vertex| self.parts.devices[v] == device && self.moved_in[v] != self.round;
        let first = self.offered.len();
        self.offered.extend(self.spare[device].iter().copied().filter(is_free).take(SPARE));
        (first..self.offered.len()).for_each(|at| self.enqueue(self.offered[at]));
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
            let priority = self.priority(gain, vertex);
            self.queues[device].push((priority, self.clock, vertex));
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
            match self
                .parts
                .best_move(vertex, self.may_overshoot && over.is_none())
                .map(|(gain, to)| (self.priority(gain, vertex), to))
            {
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
            if self.may_overshoot && self.parts.over.contains(&to) {
                self.offer_spare(to);
            }
            let score = self.parts.score();
            if score < best {
                (best, kept) = (score, self.moves.len());
            }
        }
        self.raised = raised;
        for (vertex, device) in self.moves.drain(kept..).rev() {
            self.parts.relocate(vertex, device, |_| ());
        }
        self.offered.drain(..).for_each(|vertex| self.moved_in[vertex] = 0);
        self.kept.extend(self.moves.drain(..).map(|(vertex, _)| vertex));
        self.active.drain(..).for_each(|device| self.queues[device].clear());
    }
}
