//! Lower bounds on the volume of a partition.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;
use petgraph::unionfind::UnionFind;
use rustc_hash::FxHashMap;

use crate::constraints::SetId;
use crate::model::DeviceId;
use crate::search::bounds::round_bound;
use crate::search::hypergraph::{Hypergraph, NetId, PerNet, PerVertex, Vertex};
use crate::search::{Search, budgets};
use crate::tables::{Table, sorted_by_key};
use crate::units::Nanos;

/// Transfers that the load cap and the pins force.
///
/// Take the nets of at least some volume. A component of them that needs `m` devices has at least
/// `m - 1` of them cut. Summing that over every threshold, heaviest first, bounds the volume.
pub fn volume(graph: &Hypergraph, cap: Option<Nanos>) -> u64 {
    let demand = &graph.demand;
    // Per component: its time, and the devices that its pinned vertices force.
    let mut times: Vec<Nanos> = graph.vertices().map(|vertex| demand.least_time(vertex)).collect();
    let limited = graph.vertices().filter(|&vertex| demand.allowed[vertex] != SetId::ALL);
    let only = |vertex: Vertex| Some((vertex.0, vec![demand.devices(vertex).exactly_one().ok()?]));
    let mut forced: FxHashMap<u32, Vec<DeviceId>> = limited.filter_map(only).collect();
    let cuts = |time: Nanos, forced: &[DeviceId]| {
        let over = cap.filter(|&cap| time > cap);
        over.map_or(1, |cap| time.0.div_ceil(cap.0.max(1))).max(forced.len() as u64) - 1
    };
    let mut components = UnionFind::<u32>::new(graph.len());
    let (mut needed, mut counted, mut bound) = (0, 0, 0);
    // Rounding down to powers of two at worst halves the bound, and keeps a large graph in cache.
    let weight = |net: NetId| match graph.nets.volume[net].checked_ilog2() {
        Some(power) if graph.len() > 100_000 => 1 << power,
        _ => graph.nets.volume[net],
    };
    for net in sorted_by_key(graph.nets.ids(), |net| !weight(net)) {
        for (a, b) in graph.pins[net].iter().tuple_windows() {
            let (a, b) = (components.find_mut(a.0), components.find_mut(b.0));
            if components.union(a, b) {
                let (root, [x, y]) =
                    (components.find_mut(a), [a, b].map(|own| times[own as usize]));
                let mut pins = [Vec::new(), Vec::new(), Vec::new()];
                if !forced.is_empty() {
                    let [x, y] = [a, b].map(|own| forced.remove(&own).unwrap_or_default());
                    let both = x.iter().merge(&y).dedup().copied().collect_vec();
                    forced.extend((!both.is_empty()).then(|| (root, both.clone())));
                    pins = [x, y, both];
                }
                needed = needed + cuts(x + y, &pins[2]) - cuts(x, &pins[0]) - cuts(y, &pins[1]);
                times[root as usize] = x + y;
            }
        }
        bound += needed.saturating_sub(counted) * weight(net);
        counted = counted.max(needed);
    }
    bound
}

/// Transfers that the load cap forces, from a multicommodity flow (after Even et al., 1999).
///
/// A source sends to each of its nearest vertices as much as that takes time. Its own device holds
/// at most the cap of those, so the rest of the flow crosses nets that are cut. No partition is
/// therefore cheaper than the nets that carry that much for the least volume. The bound holds for
/// any routes, and is best where they load the nets evenly, so each source avoids those before it.
pub fn by_flows(search: &Search, graph: &Hypergraph, cap: Option<Nanos>) -> u64 {
    /// With fewer sources, cutting just those off would be cheap.
    const FEWEST_SOURCES: usize = 16;
    let steps = search.steps(budgets::FLOWS.min(budgets::FLOW_PASSES * graph.size()));
    let reach = (2 * graph.size() / graph.cluster.len()).min(graph.size());
    let Some(cap) = cap.filter(|_| steps >= FEWEST_SOURCES * reach) else { return 0 };
    let mut flows = Flows::new(graph, cap.as_f64());
    let totals = flows.time.iter().scan(0.0, |total, time| {
        *total += time;
        Some(*total)
    });
    let totals = totals.collect_vec();
    // Multiples of the golden ratio spread the sources evenly over the work, however many there are.
    let mut share = 0.5;
    while flows.steps < steps && !search.control.is_stopped() {
        share = (share + 0.618_033_988_749_895) % 1.0;
        let source = totals.partition_point(|&total| total < share * totals[totals.len() - 1]);
        flows.send_from(Vertex::new(source.min(graph.len() - 1)));
    }
    flows.cheapest_cover()
}

struct Flows<'a> {
    graph: &'a Hypergraph<'a>,
    cap: f64,
    time: PerVertex<f64>,
    load: PerNet<f64>,
    /// The load for each unit of volume below which a net counts as idle.
    idle: f64,
    /// How much of the flow must cross nets that are cut.
    crossing: f64,
    /// The number of the latest source, and of the last that reached each vertex and net.
    source: u32,
    reached: (PerVertex<u32>, PerNet<u32>),
    steps: usize,
}

/// A net in a tree of shortest paths: the branch that it hangs from, and the flow that it carries.
struct Branch {
    net: NetId,
    parent: Option<u32>,
    flow: f64,
}

impl<'a> Flows<'a> {
    fn new(graph: &'a Hypergraph, cap: f64) -> Self {
        let volume: f64 = graph.nets.volume.iter().map(|&volume| volume as f64).sum();
        Self {
            graph,
            cap,
            time: graph.vertices().map(|vertex| graph.demand.least_time(vertex).as_f64()).collect(),
            load: Table::filled(graph.nets.len(), 0.0),
            idle: cap / volume.max(1.0),
            crossing: 0.0,
            source: 0,
            reached: (Table::filled(graph.len(), 0), Table::filled(graph.nets.len(), 0)),
            steps: 0,
        }
    }

    fn length(&self, net: NetId) -> f64 {
        let volume = self.graph.nets.volume[net] as f64;
        let congestion = 1.0 + self.load[net] / (volume * self.idle * f64::from(self.source));
        congestion.powi(3) / volume
    }

    /// Dijkstra's algorithm, until twice the cap has been reached.
    fn send_from(&mut self, source: Vertex) {
        self.source += 1;
        let (graph, mut tree, mut queue) = (self.graph, Vec::<Branch>::new(), BinaryHeap::new());
        let (mut pins, mut distance, mut total) = (std::slice::from_ref(&source), 0.0, 0.0);
        loop {
            let parent = tree.len().checked_sub(1).map(|last| last as u32);
            self.steps += 1 + pins.len();
            for &pin in pins {
                if std::mem::replace(&mut self.reached.0[pin], self.source) == self.source {
                    continue;
                }
                total += self.time[pin];
                tree.last_mut().into_iter().for_each(|branch| branch.flow += self.time[pin]);
                for &net in graph.incident[pin].iter().filter(|&&net| graph.nets.volume[net] > 0) {
                    if std::mem::replace(&mut self.reached.1[net], self.source) != self.source {
                        // Positive floats are in the order of their bits.
                        queue.push(Reverse(((distance + self.length(net)).to_bits(), net, parent)));
                        self.steps += 1;
                    }
                }
            }
            let Some(Reverse((bits, net, parent))) = queue.pop().filter(|_| total < 2.0 * self.cap)
            else {
                break;
            };
            tree.push(Branch { net, parent, flow: 0.0 });
            (pins, distance) = (&graph.pins[net], f64::from_bits(bits));
        }
        if total > self.cap {
            self.crossing += total - self.cap;
            while let Some(Branch { net, parent, flow }) = tree.pop() {
                self.load[net] += flow;
                parent.into_iter().for_each(|parent| tree[parent as usize].flow += flow);
            }
        }
    }

    /// A fractional knapsack.
    fn cheapest_cover(&self) -> u64 {
        let volume = |net: NetId| self.graph.nets.volume[net] as f64;
        let loaded = self.graph.nets.ids().filter(|&net| self.load[net] > 0.0);
        // The margin is for the error that sums of floats carry.
        let (mut left, mut cost) = (self.crossing - 1e-9 * self.cap * f64::from(self.source), 0.0);
        for net in sorted_by_key(loaded, |net| !(self.load[net] / volume(net)).to_bits()) {
            cost += volume(net) * (left / self.load[net]).clamp(0.0, 1.0);
            left -= self.load[net];
        }
        round_bound(cost).0
    }
}
