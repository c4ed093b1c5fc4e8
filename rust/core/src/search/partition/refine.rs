//! K-way refinement after Fiduccia and Mattheyses (1982).
//!
//! A pass moves each vertex at most once, best gain first, and then keeps its best prefix. While a
//! device is over its limits only its vertices move. That one rule repairs a bad start, grows
//! devices from nothing, and turns a move that overshoots into a swap.

use crate::model::{DeviceId, PerDevice};
use crate::tables::Table;
use std::collections::BinaryHeap;

use rand::RngExt;

use crate::control::Control;
use crate::search::Rng;
use crate::search::hypergraph::{PerVertex, Vertex};
use crate::search::placed::{Limits, Placed};

/// Gains, cached for the vertices that a pass has looked at.
struct Gains {
    row_of: PerVertex<Option<u32>>,
    /// Per row and device, the volume of the vertex's nets that have another pin there.
    ties: Vec<i64>,
    devices: usize,
}

impl Gains {
    fn ties(&mut self, placed: &Placed, vertex: Vertex) -> &[i64] {
        let row = *self.row_of[vertex].get_or_insert_with(|| {
            let start = self.ties.len();
            self.ties.resize(start + self.devices, 0);
            for &net in &placed.graph.incident[vertex] {
                let others = placed.spans(net).iter();
                for span in others.filter(|s| s.pins > 1 || s.device != placed.devices[vertex]) {
                    self.ties[start + span.device.index()] += placed.graph.nets[net].volume as i64;
                }
            }
            (start / self.devices) as u32
        });
        &self.ties[row as usize * self.devices..][..self.devices]
    }

    /// Moves the vertex, and lists in `changed` the vertices whose gains that changes.
    fn relocate(
        &mut self,
        placed: &mut Placed,
        vertex: Vertex,
        to: DeviceId,
        changed: &mut Vec<Vertex>,
    ) {
        let (graph, from) = (placed.graph, placed.relocate(vertex, to));
        for &net in &graph.incident[vertex] {
            let volume = graph.nets[net].volume as i64;
            let others = [
                (from, placed.pins_on(net, from), -volume),
                (to, placed.pins_on(net, to) - 1, volume),
            ];
            for (device, others, change) in others.into_iter().filter(|&(_, others, _)| others < 2)
            {
                for &pin in &graph.pins[net] {
                    if pin != vertex && (others == 0 || placed.devices[pin] == device) {
                        changed.push(pin);
                        if let Some(row) = self.row_of[pin] {
                            self.ties[row as usize * self.devices + device.index()] += change;
                        }
                    }
                }
            }
        }
    }
}

struct Refiner<'a, 'b> {
    placed: &'b mut Placed<'a>,
    limits: Limits<'b>,
    rng: &'b mut Rng,
    gains: Gains,
    /// Per device, its vertices by gain and then at random. Stale entries are corrected when popped.
    queues: PerDevice<BinaryHeap<(i64, u32, Vertex)>>,
    is_locked: PerVertex<bool>,
    may_overshoot: bool,
}

/// Lowers first the excess over the limits, then the volume.
pub fn refine(placed: &mut Placed, limits: Limits, rng: &mut Rng, control: &Control) {
    const MOST_PASSES: usize = 12;
    let (vertices, devices) = (placed.graph.len(), placed.graph.cluster.len());
    let gains = Gains { row_of: Table::filled(vertices, None), ties: Vec::new(), devices };
    let (queues, is_locked) =
        (Table::filled(devices, BinaryHeap::new()), Table::filled(vertices, false));
    let mut refiner =
        Refiner { placed, limits, rng, gains, queues, is_locked, may_overshoot: false };
    let mut idle_passes = 0;
    for _ in 0..MOST_PASSES {
        let before = refiner.score();
        refiner.pass(control);
        let after = refiner.score();
        let has_gained = after.0 < before.0 || after.1 < before.1 - before.1 / 2000;
        idle_passes = if has_gained { 0 } else { idle_passes + 1 };
        if idle_passes == 2 {
            return;
        }
        refiner.may_overshoot ^= true;
    }
}

impl Refiner<'_, '_> {
    fn score(&self) -> (f64, u64) {
        (self.limits.excess(self.placed), self.placed.volume)
    }

    /// The vertex's best move. It may go to a full device only if `is_hopeful`.
    fn best_move(&mut self, vertex: Vertex, is_hopeful: bool) -> Option<(i64, DeviceId)> {
        let (placed, demand) = (&*self.placed, &self.placed.graph.demand);
        let (ties, from) = (self.gains.ties(placed, vertex), placed.devices[vertex]);
        let has_room = |to: DeviceId| {
            let (busy, resident) = (
                placed.busy[to] + demand.time(vertex, to),
                placed.resident[to] + demand.bytes[vertex],
            );
            busy <= self.limits.cap && resident <= self.limits.room[to]
        };
        let targets =
            DeviceId::range(ties.len()).filter(|&to| to != from && demand.allows(vertex, to));
        let open = targets.filter(|&to| has_room(to) || (is_hopeful && ties[to.index()] > 0));
        let to = open.min_by_key(|&to| (-ties[to.index()], placed.busy[to]))?;
        Some((ties[to.index()] - ties[from.index()], to))
    }

    fn enqueue(&mut self, vertex: Vertex) {
        if !self.is_locked[vertex]
            && let Some((gain, _)) = self.best_move(vertex, self.may_overshoot)
        {
            self.queues[self.placed.devices[vertex]].push((gain, self.rng.random(), vertex));
        }
    }

    fn most_over(&self) -> Option<DeviceId> {
        let excesses =
            self.placed.graph.cluster.ids().map(|d| (self.limits.excess_on(self.placed, d), d));
        let over =
            excesses.filter(|&(excess, device)| excess > 0.0 && !self.queues[device].is_empty());
        over.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, device)| device)
    }

    fn next_move(&mut self) -> Option<(Vertex, DeviceId)> {
        let (mut over, cluster) = (self.most_over(), self.placed.graph.cluster);
        loop {
            let from =
                over.or_else(|| cluster.ids().max_by_key(|&device| self.queues[device].peek()))?;
            let Some((queued, tie, vertex)) = self.queues[from].pop() else {
                over?;
                over = self.most_over();
                continue;
            };
            if self.is_locked[vertex] {
                continue;
            }
            match self.best_move(vertex, self.may_overshoot && over.is_none()) {
                Some((gain, to)) if gain >= queued => return Some((vertex, to)),
                Some((gain, _)) => self.queues[from].push((gain, tie, vertex)),
                None => {}
            }
        }
    }

    fn pass(&mut self, control: &Control) {
        let graph = self.placed.graph;
        let is_over: PerDevice<_> =
            graph.cluster.ids().map(|d| self.limits.excess_on(self.placed, d) > 0.0).collect();
        let mut is_active = self.placed.devices.map(|&device| is_over[device]);
        for net in graph.net_ids().filter(|&net| self.placed.spans(net).len() > 1) {
            graph.pins[net].iter().for_each(|&pin| is_active[pin] = true);
        }
        graph
            .vertices()
            .filter(|&vertex| is_active[vertex])
            .for_each(|vertex| self.enqueue(vertex));

        let patience = (graph.len() / 8).clamp(25, 2_000);
        let (mut best, mut kept) = (self.score(), 0);
        let (mut moves, mut changed) = (Vec::new(), Vec::new());
        while moves.len() < kept + patience && !control.is_stopped() {
            let Some((vertex, to)) = self.next_move() else { break };
            moves.push((vertex, self.placed.devices[vertex]));
            self.is_locked[vertex] = true;
            self.gains.relocate(self.placed, vertex, to, &mut changed);
            changed.sort_unstable();
            changed.dedup();
            changed.drain(..).for_each(|other| self.enqueue(other));
            if self.score() < best {
                (best, kept) = (self.score(), moves.len());
            }
        }
        for &(vertex, device) in moves[kept..].iter().rev() {
            self.gains.relocate(self.placed, vertex, device, &mut changed);
            changed.clear();
        }
        moves.iter().for_each(|&(vertex, _)| self.is_locked[vertex] = false);
        self.queues.iter_mut().for_each(BinaryHeap::clear);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::search::hypergraph::Hypergraph;
    use crate::testing::{for_cases, random_placement};

    #[test]
    fn a_cached_gain_is_the_fall_in_the_models_volume() {
        for_cases(500, 30, |_, problem, rng| {
            let (groups, graph) = Hypergraph::of_groups(problem);
            // Gains take a pinned input to start with its first reader.
            if graph.nets.iter().any(|net| net.is_anchored()) {
                return;
            }
            let [first, last] = [(); 2].map(|()| random_placement(problem, rng).devices);
            let mut placed = Placed::new(&graph, groups.restrict(&first));
            let (row_of, devices) = (Table::filled(graph.len(), None), graph.cluster.len());
            let mut gains = Gains { row_of, ties: Vec::new(), devices };
            graph.vertices().for_each(|vertex| _ = gains.ties(&placed, vertex));
            let volume = |placed: &Placed| problem.volume(&groups.expand(&placed.devices)) as i64;
            for (vertex, &to) in groups.restrict(&last).entries() {
                let (from, before) = (placed.devices[vertex], volume(&placed));
                let ties = gains.ties(&placed, vertex);
                let gain = ties[to.index()] - ties[from.index()];
                if from != to {
                    gains.relocate(&mut placed, vertex, to, &mut Vec::new());
                }
                assert_eq!(gain, before - volume(&placed));
            }
        });
    }
}
