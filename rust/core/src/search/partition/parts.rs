//! A partition that follows each move cheaply: its volume, its excess over the limits, and what any
//! vertex would gain by moving. Unlike [`Placed`](crate::search::placed::Placed), it has no loads,
//! and takes a pinned input to start with its first reader.

use crate::model::{DeviceId, PerDevice};
use crate::search::hypergraph::{Hypergraph, NetId, PerVertex, Vertex};
use crate::search::placed::{Limits, Spans};
use crate::tables::Table;
use crate::units::{Bytes, Nanos};

const NO_ROW: u32 = u32::MAX;

pub struct Parts<'a> {
    pub graph: &'a Hypergraph<'a>,
    limits: Limits<'a>,
    pub devices: PerVertex<DeviceId>,
    pub busy: PerDevice<Nanos>,
    resident: PerDevice<Bytes>,
    pub volume: u64,
    pub spans: Spans<'a>,
    /// The devices that are over their limits.
    pub over: Vec<DeviceId>,
    /// Rows are made for the vertices that have been looked at. Per row and device: the volume of
    /// the vertex's nets that have another pin there.
    row_of: PerVertex<u32>,
    ties: Vec<i64>,
    /// How many pins have been visited.
    pub steps: usize,
}

impl<'a> Parts<'a> {
    pub fn new(graph: &'a Hypergraph, devices: PerVertex<DeviceId>, limits: Limits<'a>) -> Self {
        let (mut busy, mut resident) =
            (graph.cluster.per_device(Nanos::ZERO), graph.cluster.per_device(Bytes::ZERO));
        for (vertex, &device) in devices.entries() {
            busy[device] += graph.demand.time(vertex, device);
            resident[device] += graph.demand.bytes[vertex];
        }
        let (spans, mut volume) = (Spans::new(graph, &devices), 0);
        for id in graph.nets.ids() {
            let net = graph.nets.get(id);
            volume += net.volume * (spans.of(id).len() as u64 - 1);
            if !net.resident.is_zero() {
                spans.of(id).iter().for_each(|span| resident[span.device] += net.resident);
            }
        }
        let (row_of, over, ties) = (Table::filled(graph.len(), NO_ROW), Vec::new(), Vec::new());
        let steps = graph.size();
        let mut parts = Self {
            graph,
            limits,
            devices,
            busy,
            resident,
            volume,
            spans,
            over,
            row_of,
            ties,
            steps,
        };
        graph.cluster.ids().for_each(|device| parts.note(device));
        parts
    }

    pub fn excess_on(&self, device: DeviceId) -> f64 {
        self.limits.excess_with(device, self.busy[device], self.resident[device])
    }

    /// Lower is better: first the excess, then the volume.
    pub fn score(&self) -> (f64, u64) {
        (self.over.iter().fold(0.0, |sum, &device| sum + self.excess_on(device)), self.volume)
    }

    #[inline]
    fn note(&mut self, device: DeviceId) {
        let is_over = self.busy[device] > self.limits.cap[device]
            || self.resident[device] > self.limits.room[device];
        match (self.over.binary_search(&device), is_over) {
            (Err(at), true) => self.over.insert(at, device),
            (Ok(at), false) => _ = self.over.remove(at),
            _ => {}
        }
    }

    #[inline]
    fn row(&mut self, vertex: Vertex) -> usize {
        let count = self.busy.len();
        if self.row_of[vertex] == NO_ROW {
            let start = self.ties.len();
            self.row_of[vertex] = (start / count) as u32;
            self.ties.resize(start + count, 0);
            for &net in &self.graph.incident[vertex] {
                let (volume, spans) = (self.graph.nets.volume[net] as i64, self.spans.of(net));
                for span in spans.iter().filter(|s| s.pins > 1 || s.device != self.devices[vertex])
                {
                    self.ties[start + span.device.index()] += volume;
                }
            }
            self.steps += self.graph.incident[vertex].len();
        }
        self.row_of[vertex] as usize * count
    }

    #[cfg(test)]
    fn gain(&mut self, vertex: Vertex, to: DeviceId) -> i64 {
        let row = self.row(vertex);
        self.ties[row + to.index()] - self.ties[row + self.devices[vertex].index()]
    }

    /// The vertex's best move. It may go to a full neighbour only if `is_hopeful`.
    #[inline]
    pub fn best_move(&mut self, vertex: Vertex, is_hopeful: bool) -> Option<(i64, DeviceId)> {
        let (row, from, demand) = (self.row(vertex), self.devices[vertex], &self.graph.demand);
        let ties = &self.ties[row..][..self.busy.len()];
        self.steps += 2 + ties.len() / 8;
        // Only a device that must shed work sends any to a stranger.
        let mut least = if self.over.contains(&from) { 0 } else { 1 };
        let mut choice: Option<DeviceId> = None;
        for (to, &tie) in (0..).map(DeviceId).zip(ties) {
            if tie < least || to == from || !demand.allows(vertex, to) {
                continue;
            }
            let has_room = self.busy[to] + demand.time(vertex, to) <= self.limits.cap[to]
                && self.resident[to] + demand.bytes[vertex] <= self.limits.room[to];
            let is_better =
                choice.is_none_or(|other| tie > least || self.busy[to] < self.busy[other]);
            if is_better && (has_room || (is_hopeful && tie > 0)) {
                (least, choice) = (tie, Some(to));
            }
        }
        choice.map(|to| (least - ties[from.index()], to))
    }

    /// The most that the volume could grow if the vertex had to leave its device.
    pub fn attachment(&self, vertex: Vertex) -> i64 {
        let device = self.devices[vertex];
        if self.row_of[vertex] != NO_ROW {
            let ties =
                &self.ties[self.row_of[vertex] as usize * self.busy.len()..][..self.busy.len()];
            let others = (0..).map(DeviceId).zip(ties).filter(|&(other, _)| other != device);
            return ties[device.index()] - others.map(|(_, &tie)| tie).max().unwrap_or(0);
        }
        let nets =
            self.graph.incident[vertex].iter().filter(|&&net| self.spans.pins_on(net, device) > 1);
        nets.map(|&net| self.graph.nets.volume[net] as i64).sum()
    }

    /// Moves the vertex. Lists in `raised` the vertices that now gain more by some move.
    #[inline]
    pub fn relocate(&mut self, vertex: Vertex, to: DeviceId, mut raised: impl FnMut(Vertex)) {
        let (graph, count) = (self.graph, self.busy.len());
        let from = std::mem::replace(&mut self.devices[vertex], to);
        self.busy[from] -= graph.demand.time(vertex, from);
        self.busy[to] += graph.demand.time(vertex, to);
        self.resident[from] -= graph.demand.bytes[vertex];
        self.resident[to] += graph.demand.bytes[vertex];
        self.steps += 2 + graph.incident[vertex].len();
        for &id in &graph.incident[vertex] {
            let (left, met) = self.spans.shift(id, from, to);
            if left > 1 && met > 1 {
                continue;
            }
            self.charge(id, from, to, left, met);
            let volume = graph.nets.volume[id] as i64;
            self.steps += graph.pins[id].len();
            for &pin in graph.pins[id].iter().filter(|&&pin| pin != vertex) {
                let device = self.devices[pin];
                let (is_alone, has_company) =
                    (left == 1 && device == from, met == 1 && device == to);
                if self.row_of[pin] != NO_ROW {
                    let row = self.row_of[pin] as usize * count;
                    self.ties[row + from.index()] -= volume * i64::from(left == 0 || is_alone);
                    self.ties[row + to.index()] += volume * i64::from(met == 0 || has_company);
                }
                if met == 0 || is_alone {
                    raised(pin);
                }
            }
        }
        self.note(from);
        self.note(to);
    }

    /// Moves each vertex to its device, and returns where they were.
    pub fn assign(&mut self, vertices: &[Vertex], devices: &[DeviceId]) -> Vec<DeviceId> {
        let before = vertices.iter().map(|&vertex| self.devices[vertex]).collect();
        for (&vertex, &to) in vertices.iter().zip(devices) {
            if self.devices[vertex] != to {
                self.relocate(vertex, to, |_| ());
            }
        }
        before
    }

    /// A net has `left` pins on `from`, and had `met` on `to`.
    #[inline]
    fn charge(&mut self, id: NetId, from: DeviceId, to: DeviceId, left: u32, met: u32) {
        let net = self.graph.nets.get(id);
        if met == 0 {
            self.volume += net.volume;
            self.resident[to] += net.resident;
        }
        if left == 0 {
            self.volume -= net.volume;
            self.resident[from] -= net.resident;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{for_cases, random_placement};

    #[test]
    fn a_cached_gain_is_the_fall_in_the_models_volume() {
        for_cases(500, 30, |_, problem, rng| {
            let (groups, graph) = Hypergraph::of_groups(problem);
            if graph.nets.has_anchored() {
                return;
            }
            let [first, last] = [(); 2].map(|()| random_placement(problem, rng));
            let limits =
                Limits { cap: &graph.cluster.per_device(Nanos(20)), room: &problem.capacity };
            let mut parts = Parts::new(&graph, groups.restrict(&first.devices), limits);
            graph.vertices().for_each(|vertex| _ = parts.row(vertex));
            for (vertex, &to) in groups.restrict(&last.devices).entries() {
                let (gain, before) = (parts.gain(vertex, to), parts.volume);
                if parts.devices[vertex] != to {
                    parts.relocate(vertex, to, |_| ());
                }
                assert_eq!(parts.volume, problem.volume(&groups.expand(&parts.devices)));
                assert_eq!(gain, before as i64 - parts.volume as i64);
            }
            assert_eq!(parts.resident, problem.resident(&last));
        });
    }
}
