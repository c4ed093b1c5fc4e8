//! The problem without its schedule: clusters of tasks, joined by the tensors that they share.

use crate::model::{Cluster, Demand, DeviceId, Problem, TaskId};
use crate::tables::{Key, Lists, Table, id};
use crate::units::{Bytes, Nanos};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::constraints::SetId;

id!(Vertex);
id!(NetId);
pub type PerVertex<T> = Table<Vertex, T>;
pub type PerNet<T> = Table<NetId, T>;

/// A flow, whose first pin is its source, or a weight that several vertices read.
#[derive(Clone, Copy)]
pub struct Net {
    /// Paid for each device that the net reaches beyond its home.
    pub volume: u64,
    /// Held by every device that the net reaches.
    pub resident: Bytes,
    pub origin: SetId,
}

impl Net {
    /// Whether it is an input that may have to start away from all of its readers.
    pub fn is_anchored(&self) -> bool {
        self.origin != SetId::ALL
    }
}

pub struct Hypergraph<'a> {
    pub cluster: &'a Cluster,
    pub demand: Demand<Vertex>,
    pub nets: PerNet<Net>,
    pub pins: Lists<NetId, Vertex>,
    pub incident: Lists<Vertex, NetId>,
    prices: Vec<Nanos>,
}

/// Each item's cluster, with clusters numbered by first appearance.
#[derive(Clone)]
pub struct Clustering<K = Vertex> {
    pub of: Table<K, Vertex>,
    pub count: usize,
}

impl<K: Key> Clustering<K> {
    /// Items with equal labels form a cluster. Labels are below `limit`.
    pub fn by_label(labels: impl Iterator<Item = usize>, limit: usize) -> Self {
        let (mut numbers, mut count) = (vec![None; limit], 0);
        let number = |label: usize| {
            *numbers[label].get_or_insert_with(|| {
                count += 1;
                Vertex::new(count - 1)
            })
        };
        Self { of: labels.map(number).collect(), count }
    }

    /// Each item gets the value of its cluster.
    pub fn expand<T: Copy>(&self, values: &PerVertex<T>) -> Table<K, T> {
        self.of.map(|&cluster| values[cluster])
    }

    /// Each cluster gets the value of its first item.
    pub fn restrict<T: Copy + Default>(&self, values: &Table<K, T>) -> PerVertex<T> {
        let mut restricted = Table::filled(self.count, T::default());
        self.of.iter().zip(values).rev().for_each(|(&cluster, &value)| restricted[cluster] = value);
        restricted
    }

    pub fn then(&self, coarser: &Clustering) -> Self {
        Self { of: self.expand(&coarser.of), count: coarser.count }
    }
}

/// Collects nets over the vertices of a contraction.
struct Builder<'a> {
    graph: Hypergraph<'a>,
    last_net: PerVertex<u32>,
    offered: u32,
    pins: Vec<Vertex>,
    /// Nets by a hash of their pins. Coarse graphs have many in parallel, which act as one.
    known: FxHashMap<u64, NetId>,
    keeps_sources: bool,
}

/// The finaliser of SplitMix64.
fn scramble(vertex: Vertex) -> u64 {
    let x = (u64::from(vertex.0) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x ^ x >> 27
}

impl<'a> Builder<'a> {
    fn new(cluster: &'a Cluster, demand: Demand<Vertex>) -> Self {
        let last_net = Table::filled(demand.count(), 0);
        let (nets, pins, incident, prices) = Default::default();
        let graph = Hypergraph { cluster, demand, nets, pins, incident, prices };
        Self {
            graph,
            last_net,
            offered: 0,
            pins: Vec::new(),
            known: FxHashMap::default(),
            keeps_sources: true,
        }
    }

    fn add(&mut self, net: Net, prices: &[Nanos], pins: impl Iterator<Item = Vertex>, merge: bool) {
        self.offered += 1;
        self.pins.clear();
        let is_new = |&pin: &Vertex| {
            std::mem::replace(&mut self.last_net[pin], self.offered) != self.offered
        };
        self.pins.extend(pins.filter(is_new));
        let (id, graph) = (NetId::new(self.graph.nets.len()), &mut self.graph);
        match self.pins[..] {
            _ if net.is_anchored() => {}
            _ if net.volume == 0
                && net.resident.is_zero()
                && prices.iter().all(|price| price.is_zero()) =>
            {
                return;
            }
            [only] => return graph.demand.bytes[only] += net.resident,
            [source, ..] if merge => {
                // With one kind of link, it costs the same whichever pin is the source.
                let start = if graph.cluster.links.len() > 1 || self.keeps_sources {
                    scramble(source) >> 1
                } else {
                    0
                };
                let hash =
                    self.pins.iter().fold(start, |sum: u64, &pin| sum.wrapping_add(scramble(pin)));
                let first = *self.known.entry(hash).or_insert(id);
                let is_same = first != id
                    && graph.pins[first].len() == self.pins.len()
                    && graph.pins[first].iter().all(|&pin| self.last_net[pin] == self.offered)
                    && (start == 0 || graph.pins[first][0] == source);
                if is_same {
                    graph.nets[first].volume += net.volume;
                    graph.nets[first].resident += net.resident;
                    let sums = &mut graph.prices[first.index() * prices.len()..];
                    return sums.iter_mut().zip(prices).for_each(|(sum, &price)| *sum += price);
                }
            }
            _ => {}
        }
        graph.nets.push(net);
        graph.prices.extend(prices);
        graph.pins.push(self.pins.iter().copied());
    }

    fn finish(self) -> Hypergraph<'a> {
        let incident = self.graph.pins.transpose(self.graph.len());
        Hypergraph { incident, ..self.graph }
    }
}

impl<'a> Hypergraph<'a> {
    /// One vertex per group.
    pub fn of_groups(problem: &Problem<'a>) -> (Clustering<TaskId>, Self) {
        let groups =
            Clustering::by_label(problem.leader.iter().map(|task| task.index()), problem.len());
        let graph = Self::of_tasks(problem, &groups).expect("a group's tasks share their devices");
        (groups, graph)
    }

    /// Fails with a task that leaves its cluster with no device.
    pub fn of_tasks(problem: &Problem<'a>, tasks: &Clustering<TaskId>) -> Result<Self, TaskId> {
        let demand = problem.demand.contract(&tasks.of, tasks.count)?;
        let mut builder = Builder::new(problem.cluster, demand);
        for (id, flow) in problem.flows.entries() {
            if !problem.readers[id].is_empty() {
                let pins =
                    [&flow.source].into_iter().chain(&problem.readers[id]).map(|&t| tasks.of[t]);
                let net = Net { volume: flow.volume, resident: Bytes::ZERO, origin: flow.origin };
                builder.add(net, problem.prices(id), pins, false);
            }
        }
        let free = vec![Nanos::ZERO; problem.cluster.links.len()];
        for (&resident, sharers) in problem.shared_bytes.iter().zip(problem.sharers.iter()) {
            let net = Net { volume: 0, resident, origin: SetId::ALL };
            builder.add(net, &free, sharers.iter().map(|&task| tasks.of[task]), false);
        }
        Ok(builder.finish())
    }

    /// Each cluster's vertices must have a device in common. Unless it `keeps_sources`, nets that
    /// join the same clusters in opposite directions may become one.
    pub fn contract(&self, clusters: &Clustering, keeps_sources: bool) -> Self {
        let demand = self.demand.contract(&clusters.of, clusters.count);
        let mut builder = Builder::new(self.cluster, demand.expect("clusters keep a device"));
        builder.keeps_sources = keeps_sources;
        builder.known.reserve(self.nets.len() / 2);
        for id in self.nets.ids() {
            let pins = self.pins[id].iter().map(|&pin| clusters.of[pin]);
            builder.add(self.nets[id], self.prices(id), pins, true);
        }
        builder.finish()
    }

    /// These vertices alone, on another cluster, with nets that have a volume and no prices.
    pub fn part<'b>(
        &self,
        vertices: &[Vertex],
        cluster: &'b Cluster,
        demand: Demand<Vertex>,
    ) -> Hypergraph<'b> {
        let mut renamed = Table::filled(self.len(), None);
        vertices.iter().zip(0..).for_each(|(&vertex, new)| renamed[vertex] = Some(Vertex(new)));
        let mut builder = Builder::new(cluster, demand);
        builder.keeps_sources = false;
        for (id, &net) in self.nets.entries() {
            let mut pins = self.pins[id].iter().filter_map(|&pin| renamed[pin]).peekable();
            if pins.peek().is_some() {
                builder.add(Net { origin: SetId::ALL, ..net }, &[Nanos::ZERO], pins, true);
            }
        }
        builder.finish()
    }

    pub fn len(&self) -> usize {
        self.demand.count()
    }

    /// The steps that one pass over the vertices and pins takes.
    pub fn size(&self) -> usize {
        self.len() + self.pins.items().len()
    }

    pub fn vertices(
        &self,
    ) -> impl DoubleEndedIterator<Item = Vertex> + ExactSizeIterator + Clone + use<> {
        Vertex::range(self.len())
    }

    /// The net's time on each of the cluster's distinct links.
    pub fn prices(&self, net: NetId) -> &[Nanos] {
        let links = self.cluster.links.len();
        &self.prices[net.index() * links..][..links]
    }

    pub fn least_price(&self, net: NetId) -> Nanos {
        self.prices(net).iter().copied().min().unwrap_or_default()
    }

    /// The distinct links that the device has.
    pub fn links_of(&self, device: DeviceId) -> Vec<usize> {
        let others = self.cluster.ids().filter(|&other| other != device);
        others.map(|other| self.cluster.link(device, other)).unique().collect()
    }
}
