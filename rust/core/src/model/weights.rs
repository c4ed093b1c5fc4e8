//! What a weight occupies: its storage, once, on each device where a node holds it. Under
//! the `stages` runtime each stage is a model of its own, so it counts once in each.

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::problem::WeightId;
use super::*;
use crate::graph::{Layout, NodeId, Snapshot, TensorId};
use crate::runtime::Schedule;
use crate::units::Bytes;

/// The storage of each weight or constant, with each node that holds it, sorted.
///
/// Those are the nodes that read its elements. One that is only an output is held by the node that
/// makes it, or else by the first node.
pub fn weight_holders(graph: &Snapshot) -> Vec<(TensorId, NodeId)> {
    if graph.statics().next().is_none() {
        return Vec::new();
    }
    let (owners, mut holders) = (graph.storage_owners(), Vec::new());
    for node in graph.nodes() {
        let weights = graph.data_operands(node).iter().filter(|&&tensor| graph.is_static(tensor));
        holders.extend(weights.map(|&weight| (owners[weight], node)));
    }
    let mut is_held: FxHashSet<_> = holders.iter().map(|&(weight, _)| weight).collect();
    for output in graph.outputs().filter(|&t| graph.is_static(t) && is_held.insert(owners[t])) {
        let holder = graph.producer(output).or(graph.order().first().copied());
        holders.extend(holder.map(|node| (owners[output], node)));
    }
    holders.sort_unstable();
    holders.dedup();
    holders
}

/// The resident bytes of each device as tasks are added one by one.
pub struct Residency<'a> {
    problem: &'a Problem<'a>,
    used: PerDevice<Bytes>,
    held: FxHashSet<(WeightId, DeviceId)>,
}

impl<'a> Residency<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        Self { problem, used: problem.cluster.per_device(Bytes::ZERO), held: FxHashSet::default() }
    }

    /// What the device would hold with these tasks too.
    pub fn with(&self, tasks: &[TaskId], device: DeviceId) -> Bytes {
        let problem = self.problem;
        let mut shared: Vec<_> = tasks.iter().flat_map(|&task| &problem.shares[task]).collect();
        shared.sort_unstable();
        shared.dedup();
        let new = shared.into_iter().filter(|&&weight| !self.held.contains(&(weight, device)));
        let own = tasks.iter().map(|&task| problem.demand.bytes[task]);
        let own = own.chain(tasks.iter().map(|&task| problem.further_kept(task, device)));
        self.used[device] + new.map(|&weight| problem.shared_bytes[weight]).chain(own).sum()
    }

    pub fn add(&mut self, task: TaskId, device: DeviceId) {
        self.used[device] +=
            self.problem.demand.bytes[task] + self.problem.further_kept(task, device);
        for &weight in &self.problem.shares[task] {
            if self.held.insert((weight, device)) {
                self.used[device] += self.problem.shared_bytes[weight];
            }
        }
    }
}

impl Problem<'_> {
    /// What the runtime keeps for the task on this device, beyond what it would on any.
    #[inline]
    fn further_kept(&self, task: TaskId, device: DeviceId) -> Bytes {
        match self.runtime.schedule {
            Schedule::Stages => {
                self.cost_model.kept(self.node(task), device) - self.least_kept[task]
            }
            _ => Bytes::ZERO,
        }
    }

    pub fn resident(&self, placement: &Placement) -> PerDevice<Bytes> {
        let (mut residency, devices) = (Residency::new(self), &placement.devices);
        if self.runtime.runs_stages() && !self.shared_bytes.is_empty() {
            for stage in self.stages(placement) {
                residency.held.clear();
                placement.order[stage.steps]
                    .iter()
                    .for_each(|&task| residency.add(task, devices[task]));
            }
        } else {
            devices.entries().for_each(|(task, &device)| residency.add(task, device));
        }
        let mut used = residency.used;
        for group in self.groups.0.iter().filter(|group| group.ranks().len() > 1) {
            self.divide_resident(group, devices, &mut used);
        }
        used
    }

    /// Each rank of a tensor-parallel group holds all that its leader would alone, but for the
    /// other ranks' shards.
    fn divide_resident(
        &self,
        group: &Group,
        devices: &PerTask<DeviceId>,
        used: &mut PerDevice<Bytes>,
    ) {
        let (graph, owners, whole) =
            (self.graph, self.graph.storage_owners(), used[group.leader()]);
        let nodes = self.tasks().filter(|&t| devices[t] == group.leader()).map(|t| self.node(t));
        let reads = nodes.clone().flat_map(|node| graph.data_operands(node));
        let stored = reads.filter(|&&t| graph.is_stored(t)).map(|&t| owners[t]).unique();
        let stored = stored.map(|tensor| (graph.known_bytes(tensor), group.held(tensor).clone()));
        let kept = nodes.filter_map(|node| {
            Some((
                graph.resident_bytes(node),
                Layout::Shard(0, group.ops.get(&node)?.split.clone()?),
            ))
        });
        group.ranks().iter().for_each(|&device| used[device] = whole);
        for (nbytes, layout) in stored.chain(kept) {
            for (rank, &device) in group.ranks().iter().enumerate() {
                used[device] = used[device]
                    .saturating_sub(nbytes.saturating_sub(layout.part_of(nbytes, rank)));
            }
        }
    }
}
