//! Sharded plans: a line of groups of devices, each of which runs a stretch of the canonical order.
//!
//! The devices of a group go in step. Each runs its portion of every node, and the slowest sets the
//! pace. A result is brought into its *held* layout at once. A reader that needs another makes a
//! copy of its own, unless the tensor is whole, which serves for anything.

mod figures;
mod lower;

use std::collections::BTreeMap;
use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub use figures::Exchange;

use super::{Collective, DeviceId, Meter, Portion};
use crate::graph::{Graph, Layout, NodeId, Split, TensorId};
use crate::units::{Bytes, Nanos};
use crate::{Result, error};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sharding {
    pub groups: Vec<Group>,
    /// Whether no other layouts are faster for these groups and their shares.
    pub is_exact: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// A device's position here is its *rank*.
    pub devices: Vec<DeviceId>,
    pub steps: Range<usize>,
    /// Every device runs the whole of any other node.
    pub ways: BTreeMap<NodeId, Way>,
    /// Any other tensor is held whole.
    pub held: BTreeMap<TensorId, Layout>,
}

/// How a node is divided: one of its factors, and unless that is a linearity, how it is split.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Way {
    pub factor: usize,
    pub split: Option<Split>,
}

impl Sharding {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a sharding holds only integers and lists")
    }

    pub fn from_json(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|cause| error!(Format, "Not a valid sharding: {cause}."))
    }
}

impl Group {
    pub fn held(&self, tensor: TensorId) -> &Layout {
        self.held.get(&tensor).unwrap_or(&Layout::Whole)
    }

    /// What the node reads and makes.
    pub fn layouts(&self, graph: &Graph, node: NodeId) -> Vec<Layout> {
        match self.ways.get(&node) {
            Some(way) => graph.factors(node)[way.factor].layouts(way.split.as_ref()),
            None => graph.tensors_of(node).map(|_| Layout::Whole).collect(),
        }
    }
}

impl Collective {
    /// What turns one layout into another, with the layout that it leaves, if anything must.
    pub fn between(from: &Layout, to: &Layout) -> Option<(Self, Layout)> {
        match (from, to) {
            _ if from == to => None,
            (Layout::Whole, _) => None,
            (Layout::Partial, Layout::Cut(..)) => Some((Self::ReduceScatter, to.clone())),
            (Layout::Partial, _) => Some((Self::AllReduce, Layout::Whole)),
            (Layout::Cut(a, _), Layout::Cut(b, _)) if a != b => Some((Self::AllToAll, to.clone())),
            (Layout::Cut(..), _) => Some((Self::AllGather, Layout::Whole)),
        }
    }
}

impl Meter<'_> {
    /// The time of the slowest of `devices` for its portion of the node.
    pub fn shared_time(
        &self,
        node: NodeId,
        layouts: &[Layout],
        devices: &[DeviceId],
    ) -> Result<Nanos> {
        let graph = self.graph;
        let sizes = || graph.tensors_of(node).map(|tensor| graph.known_bytes(tensor).as_f64());
        let whole: f64 = sizes().sum();
        let portion = |rank: usize| {
            let shares = || layouts.iter().map(|layout| layout.share(rank));
            let flops = shares().fold(1.0, f64::min);
            let own: f64 = sizes().zip(shares()).map(|(size, share)| size * share).sum();
            Portion { flops, traffic: if whole > 0.0 { own / whole } else { flops } }
        };
        let parts = devices.iter().enumerate().map(|(rank, &device)| (device, portion(rank)));
        parts
            .dedup_by(|a, b| a.1 == b.1 && self.timers[a.0] == self.timers[b.0])
            .try_fold(Nanos::ZERO, |most, (d, part)| Ok(most.max(self.time_of(node, d, part)?)))
    }

    /// The size for which a collective is timed: uneven parts are padded to the largest.
    pub fn padded(&self, tensor: TensorId, layouts: [&Layout; 2], ranks: usize) -> Bytes {
        let cuts = layouts.into_iter().filter(|layout| matches!(layout, Layout::Cut(..)));
        let nbytes = self.bytes(tensor);
        let parts = cuts.flat_map(|cut| (0..ranks).map(move |rank| cut.part_of(nbytes, rank)));
        parts.max().map_or(nbytes, |largest| largest * ranks as u64)
    }

    /// Each device has a process of its own, so their hosts issue side by side.
    pub fn shared_issue(&self, time: Nanos, devices: &[DeviceId]) -> Nanos {
        devices.iter().map(|&device| self.issue(time, device)).max().unwrap_or_default()
    }
}
