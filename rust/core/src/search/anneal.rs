//! Simulated annealing of an assignment, for the period or for the transfer volume.
//!
//! A move takes a cluster that grows along expensive nets (after Wolff, 1989), so that tightly
//! joined vertices travel together, and sometimes sends a second cluster the other way.

use crate::model::DeviceId;
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::hypergraph::{Hypergraph, NetId, PerNet, PerVertex, Vertex};
use super::placed::{Limits, Placed};
use crate::control::Control;
use crate::plan::Objective;
use crate::search::Rng;

/// Clusters do not grow through nets with more pins than this.
const MOST_PINS: usize = 64;

pub struct Annealer<'a> {
    pub graph: &'a Hypergraph<'a>,
    pub objective: Objective,
    pub limits: Limits<'a>,
    pub control: &'a Control,
    /// The first and the last temperature, as fractions of the value.
    pub heat: (f64, f64),
}

struct Walk<'a> {
    placed: Placed<'a>,
    rng: Rng,
    /// What cutting each net costs.
    bonds: PerNet<f32>,
    /// The vertices moved by the current proposal, and where they were.
    moved: Vec<(Vertex, DeviceId)>,
    steps: usize,
}

impl Annealer<'_> {
    /// Near 1 at the value `scale`. For the period it is a norm of the loads, because a maximum
    /// would not notice a gain on any device but one.
    fn energy(&self, placed: &Placed, scale: f64, sharpness: u32) -> f64 {
        if self.objective == Objective::MinTransfer {
            return placed.volume as f64 / scale;
        }
        let raise =
            |device| (0..sharpness).fold(placed.load(device).as_f64() / scale, |x, _| x * x);
        (0..sharpness).fold(self.graph.cluster.ids().map(raise).sum(), |x: f64, _| x.sqrt())
    }

    /// The best assignment within the limits that a walk of `steps` from `start` meets.
    pub fn run(
        &self,
        start: PerVertex<DeviceId>,
        steps: usize,
        rng: Rng,
    ) -> Option<(u64, PerVertex<DeviceId>)> {
        const STAGES: usize = 100;
        let graph = self.graph;
        let bond = |net: NetId| match self.objective {
            Objective::MinTransfer => graph.nets.volume[net] as f32,
            _ => graph.least_price(net).0 as f32,
        };
        let bonds = graph.nets.ids().map(bond).collect();
        let mut walk =
            Walk { placed: Placed::new(graph, start), rng, bonds, moved: Vec::new(), steps: 0 };
        let fits = self.limits.excess(&walk.placed) == 0.0;
        let mut best =
            fits.then(|| (walk.placed.value(self.objective), walk.placed.devices.clone()));
        let mut penalty = 1.0;

        for stage in 0..STAGES {
            let progress = stage as f64 / (STAGES - 1) as f64;
            let temperature = self.heat.0 * (self.heat.1 / self.heat.0).powf(progress);
            let scale =
                best.as_ref().map_or(walk.placed.value(self.objective), |best| best.0).max(1)
                    as f64;
            let sharpness = 3 + (progress * 4.0) as u32;
            let excess = self.limits.excess(&walk.placed);
            // The walk may cross the limits, at a price that rises for as long as it stays over.
            penalty = f64::max(penalty * if excess > 0.0 { 1.5 } else { 0.8 }, 0.05);
            let mut energy = self.energy(&walk.placed, scale, sharpness) + penalty * excess;
            while walk.steps < steps / STAGES * (stage + 1) && !self.control.is_stopped() {
                walk.propose();
                let excess = self.limits.excess(&walk.placed);
                let proposed = self.energy(&walk.placed, scale, sharpness) + penalty * excess;
                let rise = (proposed - energy) / temperature;
                if rise <= 0.0 || (rise < 20.0 && walk.rng.random::<f64>() < (-rise).exp()) {
                    energy = proposed;
                    walk.moved.clear();
                    let value = walk.placed.value(self.objective);
                    if excess == 0.0 && best.as_ref().is_none_or(|best| value < best.0) {
                        best = Some((value, walk.placed.devices.clone()));
                        walk.steps += graph.len() / 64;
                    }
                }
                while let Some((vertex, device)) = walk.moved.pop() {
                    walk.placed.relocate(vertex, device);
                }
            }
        }
        best
    }
}

impl Walk<'_> {
    fn any_vertex(&mut self) -> Vertex {
        Vertex(self.rng.random_range(0..self.placed.devices.len() as u32))
    }

    /// A random vertex that shares a net with this one.
    fn neighbour(&mut self, vertex: Vertex) -> Option<Vertex> {
        let graph = self.placed.graph;
        graph.pins[*graph.incident[vertex].choose(&mut self.rng)?].choose(&mut self.rng).copied()
    }

    fn propose(&mut self) {
        let devices = self.placed.busy.len();
        self.steps += 4 + devices / 4;
        let mut seed = self.any_vertex();
        let mut to = DeviceId(self.rng.random_range(0..devices as u32));
        if self.rng.random_bool(0.6) {
            // Most useful moves shift a border, so walk about until one is crossed.
            for _ in 0..8 {
                let Some(next) = self.neighbour(seed) else { break };
                self.steps += 1;
                if self.placed.devices[next] != self.placed.devices[seed] {
                    to = self.placed.devices[next];
                    break;
                }
                seed = next;
            }
        }
        let from = self.placed.devices[seed];
        self.send_cluster(seed, to);
        if !self.moved.is_empty() && self.rng.random_bool(0.4) {
            for _ in 0..2 * devices.min(32) {
                let other = self.any_vertex();
                if self.placed.devices[other] == to {
                    return self.send_cluster(other, from);
                }
            }
        }
    }

    fn send_cluster(&mut self, seed: Vertex, to: DeviceId) {
        let (graph, from) = (self.placed.graph, self.placed.devices[seed]);
        if from == to || !graph.demand.allows(seed, to) {
            return;
        }
        // Small clusters are cheap to try, so they are tried most.
        let doublings = self.rng.random::<u32>().trailing_zeros().min(7);
        let most = self.moved.len() + self.rng.random_range(1..=2usize << doublings);
        let mut next = self.moved.len();
        // Nets at least as strong as this one hold.
        let net = graph.incident[seed].choose(&mut self.rng);
        let threshold = net.map_or(0.0, |&net| self.bonds[net]) * self.rng.random_range(0.0..1.5);
        self.send(seed, to);
        while let Some(&(vertex, _)) = self.moved.get(next) {
            next += 1;
            for &net in &graph.incident[vertex] {
                if self.bonds[net] < threshold || graph.pins[net].len() > MOST_PINS {
                    continue;
                }
                for &pin in &graph.pins[net] {
                    if self.moved.len() >= most {
                        return;
                    }
                    if self.placed.devices[pin] == from && graph.demand.allows(pin, to) {
                        self.send(pin, to);
                    }
                }
            }
        }
    }

    fn send(&mut self, vertex: Vertex, to: DeviceId) {
        self.steps += 1 + 2 * self.placed.graph.incident[vertex].len();
        self.moved.push((vertex, self.placed.relocate(vertex, to)));
    }
}
