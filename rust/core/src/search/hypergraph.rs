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
    last_net: PerVertex<usize>,
    offered: usize,
    pins: Vec<Vertex>,
    /// Two-pin nets, by their pins. Coarse graphs have many in parallel, which act as one.
    edges: FxHashMap<(Vertex, Vertex), NetId>,
}

impl<'a> Builder<'a> {
    fn new(cluster: &'a Cluster, demand: Demand<Vertex>) -> Self {
        let last_net = Table::filled(demand.count(), 0);
        let (nets, pins, incident, prices) = Default::default();
        let graph = Hypergraph { cluster, demand, nets, pins, incident, prices };
        Self { graph, last_net, offered: 0, pins: Vec::new(), edges: FxHashMap::default() }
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
            [source, reader] if merge => {
                let first = *self.edges.entry((source, reader)).or_insert(id);
                if first != id {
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

    /// Each cluster's vertices must have a device in common.
    pub fn contract(&self, clusters: &Clustering) -> Self {
        let demand = self.demand.contract(&clusters.of, clusters.count);
        let mut builder = Builder::new(self.cluster, demand.expect("clusters keep a device"));
        for id in self.net_ids() {
            let pins = self.pins[id].iter().map(|&pin| clusters.of[pin]);
            builder.add(self.nets[id], self.prices(id), pins, true);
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

    /// The steps that a pass of refinement takes, which looks at every device for each move.
    pub fn refining_size(&self) -> usize {
        self.size() * self.cluster.len().div_ceil(16)
    }

    pub fn vertices(
        &self,
    ) -> impl DoubleEndedIterator<Item = Vertex> + ExactSizeIterator + Clone + use<> {
        Vertex::range(self.len())
    }

    pub fn net_ids(&self) -> impl Iterator<Item = NetId> + Clone + use<> {
        NetId::range(self.nets.len())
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
