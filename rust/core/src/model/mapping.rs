//! A plan's decisions: a device for each node, an order, and the groups that devices stand for.
//!
//! A [`Group`] is tensor parallel, data parallel or both. Its first device is its *leader*, which
//! the assignment names. Any other device is a group of one, and costs nothing.
//!
//! The ranks of a group run in step: each takes its portion of every node, and the slowest sets the
//! pace. A result is brought into its *held* layout at once. A reader that needs another layout
//! makes a copy of its own, unless the tensor is replicated, which serves for anything.

use std::collections::BTreeMap;
use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::DeviceId;
use crate::graph::{Graph, Layout, NodeId, PerNode, Split, TensorId};
use crate::{Result, bail, error};

#[derive(Clone, Debug)]
pub struct Mapping {
    pub assignment: PerNode<DeviceId>,
    pub order: Vec<NodeId>,
    pub groups: Groups,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Groups(pub Vec<Group>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    /// The data-parallel replicas, which take turns at batches. Each lists its devices by
    /// tensor-parallel rank. The program is lowered for the first.
    pub replicas: Vec<Vec<DeviceId>>,
    /// Every rank runs the whole of any other node.
    pub ops: BTreeMap<NodeId, OpSharding>,
    /// Any other tensor is replicated.
    pub held: BTreeMap<TensorId, Layout>,
    /// Whether no other layouts are faster for these devices and their shares.
    pub is_exact: bool,
}

/// How a node is divided: one of its factors, and unless that is a linearity, how it is split.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OpSharding {
    pub factor: usize,
    pub split: Option<Split>,
}

/// The part that a device plays in its group.
#[derive(Clone, Copy)]
pub struct Role {
    pub leader: DeviceId,
    /// The device of the same rank in the first replica.
    pub original: DeviceId,
    pub data_parallel: u64,
}

impl Group {
    pub fn new(replicas: Vec<Vec<DeviceId>>) -> Self {
        Self { replicas, ..Self::default() }
    }

    pub fn leader(&self) -> DeviceId {
        self.replicas[0][0]
    }

    /// The devices of the first replica.
    pub fn ranks(&self) -> &[DeviceId] {
        &self.replicas[0]
    }

    pub fn devices(&self) -> impl Iterator<Item = DeviceId> + Clone {
        self.replicas.iter().flatten().copied()
    }

    pub fn held(&self, tensor: TensorId) -> &Layout {
        self.held.get(&tensor).unwrap_or(&Layout::Replicate)
    }

    /// The layouts of the node's operands, and then of its results.
    pub fn layouts(&self, graph: &Graph, node: NodeId) -> Vec<Layout> {
        match self.ops.get(&node) {
            Some(way) => graph.factors(node)[way.factor].layouts(way.split.as_ref()),
            None => graph.tensors_of(node).map(|_| Layout::Replicate).collect(),
        }
    }
}

impl Groups {
    /// Whether any group is tensor parallel.
    pub fn is_sharded(&self) -> bool {
        self.0.iter().any(|group| group.ranks().len() > 1)
    }

    /// Whether any group is data parallel.
    pub fn has_replicas(&self) -> bool {
        self.0.iter().any(|group| group.replicas.len() > 1)
    }

    /// Whether no other layouts are faster for any group.
    pub fn is_exact(&self) -> bool {
        self.0.iter().all(|group| group.is_exact)
    }

    pub fn led_by(&self, leader: DeviceId) -> Option<&Group> {
        self.0.iter().find(|group| group.leader() == leader)
    }

    /// The tensor-parallel group that the device leads.
    pub fn sharded_at(&self, leader: DeviceId) -> Option<&Group> {
        self.led_by(leader).filter(|group| group.ranks().len() > 1)
    }

    /// The devices that share each node of `leader`, which may be alone.
    pub fn ranks<'a>(&'a self, leader: &'a DeviceId) -> &'a [DeviceId] {
        self.led_by(*leader).map_or(std::slice::from_ref(leader), Group::ranks)
    }

    /// All the devices that `leader` stands for, replica by replica.
    pub fn members(&self, leader: DeviceId) -> Vec<DeviceId> {
        self.led_by(leader).map_or(vec![leader], |group| group.devices().collect())
    }

    pub fn role(&self, device: DeviceId) -> Role {
        let role = |group: &Group| {
            let rank = group.devices().position(|d| d == device)? % group.ranks().len();
            let data_parallel = group.replicas.len() as u64;
            Some(Role { leader: group.leader(), original: group.ranks()[rank], data_parallel })
        };
        let alone = Role { leader: device, original: device, data_parallel: 1 };
        self.0.iter().find_map(role).unwrap_or(alone)
    }
}

/// The `sharding` of a plan file.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredSharding {
    groups: Vec<StoredGroup>,
    is_exact: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredGroup {
    devices: Vec<DeviceId>,
    steps: Range<usize>,
    ways: BTreeMap<NodeId, OpSharding>,
    held: BTreeMap<TensorId, Layout>,
}

impl Mapping {
    /// The stretches of the order that have one device, with that device.
    pub fn stretches(&self) -> impl Iterator<Item = (DeviceId, &[NodeId])> {
        let stretches = self.order.chunk_by(|&a, &b| self.assignment[a] == self.assignment[b]);
        stretches.map(|nodes| (self.assignment[nodes[0]], nodes))
    }

    /// The `sharding` of a plan file, as JSON.
    pub fn stored_sharding(&self) -> Option<String> {
        let mut end = 0;
        let stored = |(leader, nodes): (DeviceId, &[NodeId])| {
            let Group { replicas, ops, held, .. } = self.groups.sharded_at(leader)?.clone();
            end += nodes.len();
            let steps = end - nodes.len()..end;
            Some(StoredGroup { devices: replicas[0].clone(), steps, ways: ops, held })
        };
        let groups = self.stretches().map(stored).collect::<Option<_>>()?;
        let is_exact = self.groups.is_exact();
        serde_json::to_string(&StoredSharding { groups, is_exact }).ok()
    }

    /// The `replicas` of a plan file: each device that has copies, and then those copies.
    pub fn stored_replicas(&self) -> Vec<Vec<DeviceId>> {
        let copied = self.groups.0.iter().filter(|group| group.replicas.len() > 1);
        let by_rank = |group: &Group| {
            let copies = |rank: usize| group.replicas.iter().map(|own| own[rank]).collect_vec();
            (0..group.ranks().len()).map(copies).collect_vec()
        };
        copied.flat_map(by_rank).collect()
    }

    /// The mapping with the groups that a plan file gives it. They are still to be checked.
    pub fn with_stored(self, sharding: Option<&str>, copies: &[Vec<DeviceId>]) -> Result<Self> {
        let replicas = |ranks: &[DeviceId]| {
            let of = |&rank| copies.iter().find(|own| own.first() == Some(&rank));
            let lists = ranks.iter().filter_map(of).collect_vec();
            let nth = |n: usize| lists.iter().filter_map(|own| own.get(n).copied()).collect_vec();
            let count = lists.first().map_or(0, |own| own.len());
            [ranks.to_vec()].into_iter().chain((1..count).map(nth)).collect()
        };
        let parse = |json: &str| serde_json::from_str::<StoredSharding>(json);
        let stored = sharding.map(parse).transpose();
        let stored = stored.map_err(|cause| error!(Format, "Not a valid sharding: {cause}."))?;
        let groups: Vec<Group> = match &stored {
            None => {
                copies.iter().flat_map(|own| own.get(..1)).map(replicas).map(Group::new).collect()
            }
            Some(StoredSharding { groups, is_exact }) => (groups.iter())
                .map(|own| Group {
                    replicas: replicas(&own.devices),
                    ops: own.ways.clone(),
                    held: own.held.clone(),
                    is_exact: *is_exact,
                })
                .collect(),
        };
        let is_even = |group: &Group| group.replicas.iter().map(Vec::len).all_equal();
        if !groups.iter().all(|group| is_even(group) && group.devices().count() > 1) {
            bail!(InvalidPlan, "Each group needs two or more devices, in replicas of one size.");
        }
        let mapping = Self { groups: Groups(groups), ..self };
        let again = sharding.and_then(|_| parse(&mapping.stored_sharding()?).ok());
        if again != stored || mapping.stored_replicas() != copies {
            bail!(InvalidPlan, "The plan's assignment and order are not those of its groups.");
        }
        Ok(mapping)
    }
}
