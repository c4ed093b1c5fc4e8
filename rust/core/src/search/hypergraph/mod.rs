//! The problem without its schedule: clusters of tasks, joined by the tensors that they share.

mod assemble;

use crate::model::{Cluster, Demand, DeviceId, FlowId, Problem, TaskId};
use crate::tables::{Column, Key, Lists, Table, id};
use crate::units::{Bytes, Nanos};
use fixedbitset::FixedBitSet;
use itertools::Itertools;

use crate::constraints::SetId;
use assemble::{Merge, assemble};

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

/// The nets, in columns.
#[derive(Default)]
pub struct Nets {
    pub volume: PerNet<u64>,
    pub resident: Column<NetId, Bytes>,
    pub origin: Column<NetId, SetId>,
}

impl Nets {
    pub fn len(&self) -> usize {
        self.volume.len()
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NetId> + Clone + use<> {
        NetId::range(self.len())
    }

    pub fn get(&self, net: NetId) -> Net {
        Net { volume: self.volume[net], resident: self.resident[net], origin: self.origin[net] }
    }

    fn push(&mut self, net: Net) -> NetId {
        let id = self.volume.push(net.volume);
        self.resident.set(id, net.resident);
        self.origin.set(id, net.origin);
        id
    }

    /// Whether it is an input that may have to start away from all of its readers.
    pub fn is_anchored(&self, net: NetId) -> bool {
        self.origin[net] != SetId::ALL
    }

    pub fn has_anchored(&self) -> bool {
        !self.origin.is_blank()
    }
}

pub struct Hypergraph<'a> {
    pub cluster: &'a Cluster,
    pub demand: Demand<Vertex>,
    pub nets: Nets,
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
        // Each is one too high, so that 0 means none.
        let (mut numbers, mut count) = (vec![0u32; limit], 0);
        let number = |label: usize| {
            let is_new = numbers[label] == 0;
            count += usize::from(is_new);
            numbers[label] += u32::from(is_new) * count as u32;
            Vertex(numbers[label] - 1)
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
        let (flows, free) = (problem.flows.len(), vec![Nanos::ZERO; problem.cluster.links.len()]);
        // The flows, and then the shared weights.
        let net = |at: usize| match problem.flows.get(at) {
            Some(flow) => {
                let (volume, origin) = (problem.volume_of(flow), problem.origin[FlowId::new(at)]);
                (Net { volume, resident: Bytes::ZERO, origin }, problem.prices(FlowId::new(at)))
            }
            None => {
                let resident = problem.shared_bytes.as_slice()[at - flows];
                (Net { volume: 0, resident, origin: SetId::ALL }, &free[..])
            }
        };
        let pins = |at: usize| {
            let (source, readers) = match problem.flows.get(at) {
                Some(flow) => (Some(flow.source), &problem.readers[FlowId::new(at)]),
                None => (None, &problem.sharers[Key::from_index(at - flows)]),
            };
            let source = source.filter(|_| !readers.is_empty());
            source.into_iter().chain(readers.iter().copied()).map(|task| tasks.of[task])
        };
        let count = flows + problem.shared_bytes.len();
        Ok(assemble(problem.cluster, demand, count, net, pins, Merge::Nothing))
    }

    /// Each cluster's vertices must have a device in common. Unless it `keeps_sources`, nets that
    /// join the same clusters in opposite directions may become one.
    pub fn contract(&self, clusters: &Clustering, keeps_sources: bool) -> Self {
        let demand = self.demand.contract(&clusters.of, clusters.count);
        let net = |at| (self.nets.get(NetId::new(at)), self.prices(NetId::new(at)));
        let pins = |at| self.pins[NetId::new(at)].iter().map(|&pin| clusters.of[pin]);
        // With one kind of link, a net costs the same whichever pin is the source.
        let is_directed = keeps_sources || self.cluster.links.len() > 1;
        let merge = if is_directed { Merge::SameSource } else { Merge::SamePins };
        let demand = demand.expect("clusters keep a device");
        assemble(self.cluster, demand, self.nets.len(), net, pins, merge)
    }

    /// The nets of these vertices, with other vertices in the place of their pins, or none.
    pub fn around(
        &self,
        vertices: &[Vertex],
        demand: Demand<Vertex>,
        renamed: &PerVertex<Option<Vertex>>,
    ) -> Self {
        let nets = self.nets_of(vertices);
        let net =
            |at| (Net { origin: SetId::ALL, ..self.nets.get(nets[at]) }, self.prices(nets[at]));
        let pins = |at: usize| self.pins[nets[at]].iter().filter_map(|&pin| renamed[pin]);
        assemble(self.cluster, demand, nets.len(), net, pins, Merge::SamePins)
    }

    fn nets_of(&self, vertices: &[Vertex]) -> Vec<NetId> {
        let mut touched = FixedBitSet::with_capacity(self.nets.len());
        touched.extend(vertices.iter().flat_map(|&v| &self.incident[v]).map(|net| net.index()));
        touched.ones().map(NetId::new).collect()
    }

    /// These vertices alone, on a cluster with one kind of link, with nets that have no prices.
    pub fn part<'b>(
        &self,
        vertices: &[Vertex],
        cluster: &'b Cluster,
        demand: Demand<Vertex>,
    ) -> Hypergraph<'b> {
        let mut renamed = Table::filled(self.len(), None);
        vertices.iter().zip(0..).for_each(|(&vertex, new)| renamed[vertex] = Some(Vertex(new)));
        let nets = self.nets_of(vertices);
        let net = |at| (Net { origin: SetId::ALL, ..self.nets.get(nets[at]) }, &[Nanos::ZERO][..]);
        let pins = |at: usize| self.pins[nets[at]].iter().filter_map(|&pin| renamed[pin]);
        assemble(cluster, demand, nets.len(), net, pins, Merge::SamePins)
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
