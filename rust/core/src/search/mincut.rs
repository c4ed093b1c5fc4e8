//! The cheapest way to divide a hypergraph in two, when balance does not matter.
//!
//! Each net becomes one arc that all paths through it must cross (Lawler, 1973), so a maximum flow
//! gives the cut. The flow is found by Dinic's blocking flows, with no recursion.

use super::hypergraph::{Hypergraph, NetId, Vertex};
use crate::tables::Lists;

pub struct Network {
    vertices: usize,
    nodes: usize,
    /// Arcs come in pairs, so the reverse of arc `i` is arc `i ^ 1`.
    heads: Vec<u32>,
    spare: Vec<u64>,
}

impl Network {
    /// More than any cut of a problem can cost.
    pub const FIRMLY: u64 = 1 << 63;

    pub fn new(graph: &Hypergraph, weight: impl Fn(NetId) -> u64) -> Self {
        let vertices = graph.len();
        let mut network =
            Self { vertices, nodes: vertices + 2, heads: Vec::new(), spare: Vec::new() };
        for net in graph.nets.ids() {
            network.join(graph.pins[net].iter().map(|pin| pin.index()), weight(net));
        }
        network
    }

    /// The terminal that is inside the cut, or the one outside.
    pub fn terminal(&self, inside: bool) -> usize {
        self.vertices + usize::from(!inside)
    }

    fn arc(&mut self, from: usize, to: usize, forward: u64, backward: u64) {
        self.heads.extend([to as u32, from as u32]);
        self.spare.extend([forward, backward]);
    }

    /// Makes separating these vertices or terminals cost `weight`.
    pub fn join(&mut self, pins: impl Iterator<Item = usize>, weight: u64) {
        match pins.collect::<Vec<_>>()[..] {
            _ if weight == 0 => {}
            [] | [_] => {}
            [a, b] => self.arc(a, b, weight, weight),
            ref pins => {
                let (entry, exit) = (self.nodes, self.nodes + 1);
                self.nodes += 2;
                self.arc(entry, exit, weight, 0);
                for &pin in pins {
                    self.arc(pin, entry, Self::FIRMLY, 0);
                    self.arc(exit, pin, Self::FIRMLY, 0);
                }
            }
        }
    }

    /// Makes leaving the vertex outside cost `weight`.
    pub fn pull_in(&mut self, vertex: Vertex, weight: u64) {
        self.arc(self.terminal(true), vertex.index(), weight, 0);
    }

    /// Makes taking the vertex inside cost `weight`.
    pub fn push_out(&mut self, vertex: Vertex, weight: u64) {
        self.arc(vertex.index(), self.terminal(false), weight, 0);
    }

    /// The cost of a minimum cut, and whether each vertex is inside it.
    pub fn cut(mut self) -> (u64, Vec<bool>) {
        let (source, sink) = (self.terminal(true), self.terminal(false));
        let tails = (0..self.heads.len()).map(|arc| (self.heads[arc ^ 1] as usize, arc));
        let leaving = Lists::group(self.nodes, tails);
        let mut total = 0;
        loop {
            // Measuring from the sink leaves the undecided vertices inside, on the first device.
            let mut distance = vec![u32::MAX; self.nodes];
            let mut queue = std::collections::VecDeque::from([sink]);
            distance[sink] = 0;
            while let Some(node) = queue.pop_front().filter(|&node| node != source) {
                for &arc in &leaving[node] {
                    let other = self.heads[arc] as usize;
                    if self.spare[arc ^ 1] > 0 && distance[other] == u32::MAX {
                        distance[other] = distance[node] + 1;
                        queue.push_back(other);
                    }
                }
            }
            if distance[source] == u32::MAX {
                return (total, distance[..self.vertices].iter().map(|&d| d == u32::MAX).collect());
            }
            total += self.saturate(&leaving, &distance);
        }
    }

    /// Sends flow along shortest paths until none is left.
    fn saturate(&mut self, leaving: &Lists<usize, usize>, distance: &[u32]) -> u64 {
        let (mut tried, mut path, mut total) = (vec![0; self.nodes], Vec::<usize>::new(), 0);
        loop {
            let node = path.last().map_or(self.terminal(true), |&arc| self.heads[arc] as usize);
            if distance[node] == 0 {
                let flow = path.iter().map(|&arc| self.spare[arc]).min().unwrap_or_default();
                for &arc in &path {
                    self.spare[arc] -= flow;
                    self.spare[arc ^ 1] += flow;
                }
                total += flow;
                path.truncate(path.iter().position(|&arc| self.spare[arc] == 0).unwrap_or(0));
            } else if let Some(&arc) = leaving[node].get(tried[node]) {
                if self.spare[arc] > 0 && distance[self.heads[arc] as usize] == distance[node] - 1 {
                    path.push(arc);
                } else {
                    tried[node] += 1;
                }
            } else if let Some(dead_end) = path.pop() {
                tried[self.heads[dead_end ^ 1] as usize] += 1;
            } else {
                return total;
            }
        }
    }
}
