//! A hypergraph with a device for each vertex, whose figures follow each move exactly.
//!
//! A move costs the vertex's degree, times the devices that each of its nets reaches.

use super::hypergraph::{Hypergraph, NetId, PerNet, PerVertex, Vertex};
use crate::model::{DeviceId, PerDevice};
use crate::plan::Objective;
use crate::tables::{Lists, Table};
use crate::units::{Bytes, Nanos};

/// A device that a net reaches, and how many of its pins are there.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub device: DeviceId,
    pub pins: u32,
}

/// The devices that each net reaches. They are laid out like its pins, which are never fewer.
#[derive(Clone)]
pub struct Spans<'a> {
    pins: &'a Lists<NetId, Vertex>,
    spans: Vec<Span>,
    reach: PerNet<u16>,
}

impl<'a> Spans<'a> {
    pub fn new(graph: &'a Hypergraph, devices: &PerVertex<DeviceId>) -> Self {
        let (spans, reach) =
            (vec![Span::default(); graph.pins.items().len()], Table::filled(graph.nets.len(), 0));
        let mut spans = Self { pins: &graph.pins, spans, reach };
        // Looking all pins up first lets their misses of the cache overlap.
        for (span, &pin) in spans.spans.iter_mut().zip(graph.pins.items()) {
            span.device = devices[pin];
        }
        for net in graph.nets.ids() {
            let own = &mut spans.spans[graph.pins.span(net)];
            if own.iter().all(|span| span.device == own[0].device) {
                (own[0].pins, spans.reach[net]) = (own.len() as u32, 1);
            } else {
                // A net's spans never overtake the pins that are still to be read.
                graph.pins.span(net).for_each(|at| _ = spans.add(net, spans.spans[at].device));
            }
        }
        spans
    }

    #[inline]
    pub fn of(&self, net: NetId) -> &[Span] {
        &self.spans[self.pins.span(net).start..][..self.reach[net].into()]
    }

    pub fn pins_on(&self, net: NetId, device: DeviceId) -> u32 {
        self.of(net).iter().find(|span| span.device == device).map_or(0, |span| span.pins)
    }

    /// Returns how many pins were there before.
    #[inline]
    fn add(&mut self, net: NetId, device: DeviceId) -> u32 {
        let (spans, reach) = (&mut self.spans[self.pins.span(net)], &mut self.reach[net]);
        if let Some(span) =
            spans[..usize::from(*reach)].iter_mut().find(|span| span.device == device)
        {
            span.pins += 1;
            return span.pins - 1;
        }
        spans[usize::from(*reach)] = Span { device, pins: 1 };
        *reach += 1;
        0
    }

    /// Moves a pin. Returns how many are left on `from`, and how many were on `to`.
    #[inline]
    pub fn shift(&mut self, net: NetId, from: DeviceId, to: DeviceId) -> (u32, u32) {
        let spans = &mut self.spans[self.pins.span(net).start..][..self.reach[net].into()];
        let at = spans.iter().position(|span| span.device == from).unwrap_or(0);
        spans[at].pins -= 1;
        let left = spans[at].pins;
        if left == 0 {
            spans[at] = spans[spans.len() - 1];
            self.reach[net] -= 1;
        }
        (left, self.add(net, to))
    }
}

#[derive(Clone)]
pub struct Placed<'a> {
    pub graph: &'a Hypergraph<'a>,
    pub devices: PerVertex<DeviceId>,
    /// Per device: its node time, the time of its transfers, and its resident bytes.
    pub busy: PerDevice<Nanos>,
    moving: PerDevice<Nanos>,
    pub resident: PerDevice<Bytes>,
    pub volume: u64,
    pub spans: Spans<'a>,
}

impl<'a> Placed<'a> {
    pub fn new(graph: &'a Hypergraph, devices: PerVertex<DeviceId>) -> Self {
        let mut placed = Self {
            graph,
            spans: Spans::new(graph, &devices),
            devices,
            busy: graph.cluster.per_device(Nanos::ZERO),
            moving: graph.cluster.per_device(Nanos::ZERO),
            resident: graph.cluster.per_device(Bytes::ZERO),
            volume: 0,
        };
        for (vertex, &device) in placed.devices.entries() {
            placed.busy[device] += graph.demand.time(vertex, device);
            placed.resident[device] += graph.demand.bytes[vertex];
        }
        graph.nets.ids().for_each(|net| placed.charge(net, placed.devices[graph.pins[net][0]], 1));
        placed
    }

    pub fn load(&self, device: DeviceId) -> Nanos {
        let overlaps = self.graph.cluster.devices[device].overlaps_transfers;
        self.busy[device] + if overlaps { Nanos::ZERO } else { self.moving[device] }
    }

    /// The volume, or else the period.
    pub fn value(&self, objective: Objective) -> u64 {
        if objective == Objective::MinTransfer { self.volume } else { self.period().0 }
    }

    fn period(&self) -> Nanos {
        self.graph.cluster.ids().map(|device| self.load(device)).max().unwrap_or_default()
    }

    /// Adds what the net costs when its source is on `source`, or with a sign of -1 takes it away.
    #[inline]
    fn charge(&mut self, id: NetId, source: DeviceId, sign: i64) {
        let (graph, net) = (self.graph, self.graph.nets.get(id));
        let (home, mut slowest) = (graph.demand.sets.nearest(net.origin, source), Nanos::ZERO);
        for span in self.spans.of(id) {
            self.resident[span.device].add_signed(sign, net.resident);
            if span.device != home {
                let price = graph.prices(id)[graph.cluster.link(home, span.device)];
                self.moving[span.device].add_signed(sign, price);
                self.volume = self.volume.wrapping_add_signed(sign * net.volume as i64);
                slowest = slowest.max(price);
            }
        }
        self.moving[home].add_signed(sign, slowest);
    }

    /// Moves the vertex, and returns where it was.
    pub fn relocate(&mut self, vertex: Vertex, to: DeviceId) -> DeviceId {
        let (graph, from) = (self.graph, self.devices[vertex]);
        self.busy[from] -= graph.demand.time(vertex, from);
        self.busy[to] += graph.demand.time(vertex, to);
        self.resident[from] -= graph.demand.bytes[vertex];
        self.resident[to] += graph.demand.bytes[vertex];
        for &net in &graph.incident[vertex] {
            let source = graph.pins[net][0];
            self.charge(net, self.devices[source], -1);
            self.spans.shift(net, from, to);
            self.charge(net, if source == vertex { to } else { self.devices[source] }, 1);
        }
        self.devices[vertex] = to;
        from
    }
}

/// How much node time, and how many resident bytes, each device may take.
#[derive(Clone, Copy)]
pub struct Limits<'a> {
    pub cap: &'a PerDevice<Nanos>,
    pub room: &'a PerDevice<Bytes>,
}

impl Limits<'_> {
    /// By what fraction of its limits a device with this time and these bytes is over them.
    pub fn excess_with(self, device: DeviceId, busy: Nanos, resident: Bytes) -> f64 {
        let over = |used: u64, limit: u64| {
            if used > limit { (used - limit) as f64 / limit.max(1) as f64 } else { 0.0 }
        };
        over(busy.0, self.cap[device].0) + over(resident.0, self.room[device].0)
    }

    pub fn excess_on(self, placed: &Placed, device: DeviceId) -> f64 {
        self.excess_with(device, placed.busy[device], placed.resident[device])
    }

    pub fn excess(self, placed: &Placed) -> f64 {
        placed.graph.cluster.ids().map(|device| self.excess_on(placed, device)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{for_cases, random_placement};

    #[test]
    fn the_figures_follow_the_model_through_any_moves() {
        for_cases(500, 30, |_, problem, rng| {
            let (groups, graph) = Hypergraph::of_groups(problem);
            let [first, last] = [(); 2].map(|()| random_placement(problem, rng).devices);
            let mut placed = Placed::new(&graph, groups.restrict(&first));
            for (vertex, &device) in groups.restrict(&last).entries() {
                placed.relocate(vertex, device);
            }
            let loads: PerDevice<_> = graph.cluster.ids().map(|d| placed.load(d)).collect();
            assert_eq!(placed.volume, problem.volume(&last));
            let last = crate::model::Placement::in_canonical_order(last);
            assert_eq!(loads, problem.loads(&last).devices);
            assert_eq!(placed.resident, problem.resident(&last));
        });
    }
}
