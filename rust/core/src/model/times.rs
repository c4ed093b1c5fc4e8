//! How long a node takes on a device, and a tensor on a link.

use itertools::Itertools;

use super::roofline::part;
use super::{Cluster, DeviceId, Link, PerDevice, Portion, Roofline};
use crate::graph::{CostKey, Graph, NodeId, PerNode};
use crate::units::{Bytes, Nanos};
use crate::{Result, bail};

crate::named! {
    /// Where a time comes from, the most trustworthy first.
    #[derive(PartialOrd, Ord)]
    TimeSource, "source of times", Placement:
    /// An explicit cost, or rates that a user wrote.
    Given = "given",
    Measured = "measured",
    /// From constants that were fitted to this kind of device, or to similar ones.
    Fitted = "fitted",
    Inferred = "inferred",
}

/// The relative error that is assumed of a measured time whose noise was not recorded.
const UNKNOWN_NOISE: f64 = 0.25;

/// Times the nodes of one graph on one device. Devices with equal timers are equally fast.
#[derive(Clone, PartialEq)]
pub struct Timer<'a> {
    roofline: Option<&'a Roofline>,
    /// The columns of explicit costs that apply to the device, most specific first.
    columns: Vec<usize>,
    /// Which of the graph's measurements applies to the device.
    pub measured: Option<usize>,
    pub is_eager: bool,
}

#[inline]
pub(super) fn duration(amount: u64, per_second: f64) -> u128 {
    // Rounding up by hand avoids two library calls, and signed casts take one instruction.
    let exact = amount as f64 * 1e9 / per_second;
    // The cast saturates, and what is then added makes it an overflow.
    u128::from(exact as i64 as u64) + u128::from((exact as i64 as f64) < exact)
}

impl<'a> Timer<'a> {
    /// A timer per device of the cluster.
    pub fn all(graph: &Graph, cluster: &'a Cluster) -> Result<PerDevice<Self>> {
        let keys = graph.costs().keys();
        let width = keys.iter().filter(|key| matches!(key, CostKey::Position(_))).count();
        if width != 0 && width != cluster.len() {
            bail!(
                Placement,
                "The graph's cost matrix has {width} columns, but the cluster has {} devices. \
                 Give one column per device, in cluster order.",
                cluster.len()
            );
        }
        let timer = |position: DeviceId| {
            let device = &cluster.devices[position];
            let applies = |&column: &usize| match &keys[column] {
                CostKey::Any => true,
                CostKey::Position(index) => *index == position.0,
                CostKey::Type(kind) => *kind == device.kind,
                CostKey::Device(kind, id) => *kind == device.kind && *id == device.id,
            };
            let columns = (0..keys.len()).filter(applies).sorted_by_key(|&c| &keys[c]).rev();
            let taken = |alias| graph.setting.measured.iter().rposition(|(name, _)| *name == alias);
            let measured = device.aliases().find_map(taken);
            Self {
                roofline: device.roofline.as_ref(),
                columns: columns.collect(),
                measured,
                is_eager: false,
            }
        };
        Ok(cluster.ids().map(timer).collect())
    }

    fn explicit(&self, graph: &Graph, node: NodeId) -> Option<Nanos> {
        self.columns.iter().find_map(|&column| graph.costs().get(column, node))
    }

    /// False if the node has explicit costs, but none for this device.
    pub fn can_run(&self, graph: &Graph, node: NodeId) -> bool {
        self.explicit(graph, node).is_some() || graph.costs().least(node).is_none()
    }

    fn measured_time(&self, graph: &Graph, node: NodeId) -> Option<u128> {
        let (_, times) = &graph.setting.measured[self.measured?];
        graph.members(node).map(|member| times.get(member.index()).map(|&t| u128::from(t))).sum()
    }

    /// Where the node's time comes from, and its expected relative error.
    pub fn source(&self, graph: &Graph, node: NodeId) -> (TimeSource, f64) {
        if graph.costs().least(node).is_some() {
            let measured = |error| (TimeSource::Measured, error);
            graph.setting.cost_error.map_or((TimeSource::Given, 0.0), measured)
        } else if graph.is_free(node) {
            (TimeSource::Given, 0.0)
        } else if let Some(index) = self.measured_time(graph, node).and(self.measured) {
            let (name, _) = &graph.setting.measured[index];
            let noise = graph.setting.noise.iter().rfind(|(other, _)| other == name);
            (TimeSource::Measured, noise.map_or(UNKNOWN_NOISE, |&(_, noise)| noise))
        } else {
            self.roofline.map_or((TimeSource::Given, 0.0), |roofline| roofline.source(graph, node))
        }
    }

    /// The node's time, which means nothing unless [`Self::can_run`].
    pub fn time(&self, graph: &Graph, node: NodeId) -> Result<Nanos> {
        self.time_of(graph, node, Portion::ALL, Nanos::MAX)
    }

    /// The time of a portion of the node, with a launch no longer than `most`.
    #[inline]
    pub fn time_of(
        &self,
        graph: &Graph,
        node: NodeId,
        portion: Portion,
        most: Nanos,
    ) -> Result<Nanos> {
        let own = |whole: Nanos| Nanos(part(whole.0, portion.flops));
        if let Some(explicit) = self.explicit(graph, node).or_else(|| graph.costs().least(node)) {
            return Ok(own(explicit));
        }
        if let Some(total) = self.measured_time(graph, node) {
            return Nanos::narrow(total, "A measured time").map(own);
        }
        let Some(roofline) = self.roofline.filter(|_| !graph.is_free(node)) else {
            return graph.abstract_cost(node).map(own);
        };
        let launch = roofline.launch_ns.min(most);
        Nanos::narrow(
            roofline.time(graph, node, self.is_eager, portion)?.saturating_add(launch.into()),
            "A node's time",
        )
    }
}

/// Every node's time on the cluster's first device, or its abstract cost without a cluster.
pub fn node_times(graph: &Graph, cluster: Option<&Cluster>) -> Result<PerNode<Nanos>> {
    if let Some(costs) = graph.costs().uniform(graph.num_nodes()) {
        return Ok(costs.to_vec().into());
    }
    let timer = cluster.map(|cluster| Timer::all(graph, cluster)).transpose()?;
    let mut times = PerNode::with_capacity(graph.num_nodes());
    for node in graph.nodes() {
        times.push(match (&timer, cluster) {
            (Some(timers), Some(cluster)) if !timers[DeviceId(0)].can_run(graph, node) => {
                let (name, device) = (graph.node_name(node), &cluster.devices[DeviceId(0)]);
                bail!(
                    Placement,
                    "'{name}' has no cost for {device}. Add one, or choose another device."
                )
            }
            (Some(timers), _) => timers[DeviceId(0)].time(graph, node)?,
            (None, _) => graph.abstract_cost(node)?,
        });
    }
    Ok(times)
}

/// The time of a tensor of this size, unless it has an explicit one.
#[inline]
pub fn transfer_time(explicit: Option<Nanos>, nbytes: Bytes, link: Link) -> Result<Nanos> {
    match explicit {
        Some(explicit) => Ok(explicit),
        None => {
            let sending = duration(nbytes.0, link.bytes_per_second);
            Nanos::narrow(sending.saturating_add(link.latency_ns.into()), "A transfer's time")
        }
    }
}

crate::named! {
    /// What the transfer volume of a graph is measured in.
    VolumeUnit, "unit", Placement:
    Bytes = "bytes",
    /// No tensor has a size, but some have explicit transfer times.
    Nanos = "ns",
    Transfers = "transfers",
}

impl VolumeUnit {
    pub fn of(graph: &Graph) -> Self {
        let touched = graph.touched();
        let mut movable = graph.tensors().filter(|&t| touched[t] && !graph.is_static(t));
        if movable.clone().any(|tensor| !graph.known_bytes(tensor).is_zero()) {
            Self::Bytes
        } else if movable.any(|tensor| graph.transfer_cost(tensor).is_some()) {
            Self::Nanos
        } else {
            Self::Transfers
        }
    }
}
