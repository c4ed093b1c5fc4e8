//! What one node, one tensor or one stage costs under a runtime. The checker takes this on trust.

use std::sync::Arc;

use itertools::Itertools;

use super::{Cluster, DeviceId, PerDevice, Portion, Timer};
use crate::control::Control;
use crate::fusion::{self, Pass};
use crate::graph::{EagerPass, Hold, Layout, NodeId, Snapshot, TensorId};
use crate::runtime::Runtime;
use crate::units::{Bytes, LIMIT, Nanos};
use crate::{Result, bail};

/// A greater factor comes from activations so small that they say nothing.
pub const MAX_ARENA_FACTOR: f64 = 8.0;

#[derive(Clone)]
pub struct CostModel<'a> {
    pub(super) graph: &'a Snapshot,
    pub(super) cluster: &'a Cluster,
    pub runtime: Runtime,
    pub timers: PerDevice<Timer<'a>>,
    /// The graph as a compiler would fuse it.
    kernels: Option<Arc<Snapshot>>,
    uniform_times: Option<&'a [Nanos]>,
}

impl<'a> CostModel<'a> {
    pub fn new(graph: &'a Snapshot, cluster: &'a Cluster, runtime: Runtime) -> Result<Self> {
        if cluster.has_cores() && !runtime.has_ports() {
            bail!(
                Placement,
                "Machines with cores cannot be sharded. Describe each core as a device."
            );
        }
        let fuse = || {
            let whole = Arc::new(Snapshot::new(Arc::clone(graph.graph()))?);
            let passes = [Pass::Elementwise, Pass::MapReduce];
            Ok(fusion::fuse(&whole, &passes, None, &Control::default())?.0)
        };
        let kernels = runtime.fuses.then(fuse).transpose()?;
        let mut timers = Timer::all(graph, cluster)?;
        timers.iter_mut().for_each(|timer| timer.is_eager = runtime.is_eager);
        let is_as_given = kernels.is_none() && graph.execution().pass.is_none();
        let uniform_times = graph.costs().uniform(graph.num_nodes()).filter(|_| is_as_given);
        Ok(Self { graph, cluster, runtime, timers, kernels, uniform_times })
    }

    /// Each node's time, if that is an explicit cost that holds on every device.
    pub fn uniform_times(&self) -> Option<&'a [Nanos]> {
        self.uniform_times
    }

    #[inline]
    pub fn time(&self, node: NodeId, device: DeviceId) -> Result<Nanos> {
        match self.uniform_times {
            Some(times) => Ok(times[node.index()]),
            None => self.time_of(node, device, Portion::ALL),
        }
    }

    /// How many of the device's cores the node takes. Without `cores`, a device is taken whole.
    #[inline]
    pub fn width(&self, node: NodeId, device: DeviceId) -> u32 {
        match self.cluster.devices[device].cores {
            1 => 1,
            cores => self.graph.cores(node).min(cores),
        }
    }

    /// What a node of this `time` adds to the device's load.
    #[inline]
    pub fn load(&self, node: NodeId, device: DeviceId, time: Nanos) -> Nanos {
        match self.cluster.devices[device].cores {
            1 => time,
            cores => {
                let core_time = u128::from(time) * u128::from(self.width(node, device));
                Nanos(core_time.div_ceil(cores.into()) as u64)
            }
        }
    }

    /// The part of a transfer's `time` that passes before it takes any bandwidth.
    pub fn latency(&self, tensor: TensorId, from: DeviceId, to: DeviceId, time: Nanos) -> Nanos {
        match self.graph.transfer_cost(tensor) {
            Some(_) => Nanos::ZERO,
            None => self.cluster.links[self.cluster.link(from, to)].latency_ns.min(time),
        }
    }

    /// False if the node has explicit costs, but none for this device.
    #[inline]
    pub fn can_run(&self, node: NodeId, device: DeviceId) -> bool {
        self.uniform_times.is_some() || self.timers[device].can_run(self.graph, node)
    }

    /// The member that makes a fused kernel's result takes all of its time.
    #[inline]
    pub fn time_of(&self, node: NodeId, device: DeviceId, portion: Portion) -> Result<Nanos> {
        let (timer, root) = (&self.timers[device], || self.graph.root(node));
        match &self.kernels {
            _ if self.is_skipped(node) => Ok(Nanos::ZERO),
            None => timer.time_of(self.graph, node, portion, Nanos::MAX),
            Some(fused) if fused.root(fused.holder(root())) != root() => Ok(Nanos::ZERO),
            Some(fused) => {
                timer.time_of(fused, fused.holder(root()), portion, self.runtime.max_launch)
            }
        }
    }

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
        let cuts = layouts.into_iter().filter(|layout| matches!(layout, Layout::Shard(..)));
        let nbytes = self.bytes(tensor);
        let parts = cuts.flat_map(|cut| (0..ranks).map(move |rank| cut.part_of(nbytes, rank)));
        parts.max().map_or(nbytes, |largest| largest * ranks as u64)
    }

    /// Each device has a process of its own, so their hosts issue side by side.
    pub fn shared_issue(&self, time: Nanos, devices: &[DeviceId]) -> Nanos {
        devices.iter().map(|&device| self.issue(time, device)).max().unwrap_or_default()
    }

    /// How many times the host takes its dispatch time for the node.
    pub fn dispatches(&self, node: NodeId) -> u64 {
        if self.runtime.is_eager {
            1 + u64::from(self.graph.kernel(node).extra_dispatches)
        } else {
            0
        }
    }

    /// Whether the tensor exists only within a fused kernel, where no collective can reach it.
    pub fn is_within_kernel(&self, tensor: TensorId) -> bool {
        self.kernels.as_ref().is_some_and(|fused| fused.is_fused_away(tensor))
    }

    /// The host's time to issue a node that takes `time` on the device.
    pub fn issue(&self, time: Nanos, device: DeviceId) -> Nanos {
        let is_kernel = self.runtime.is_eager && !time.is_zero();
        if is_kernel { self.cluster.devices[device].dispatch_ns } else { Nanos::ZERO }
    }

    /// The entry of a table that a profile made for such a device.
    fn profiled<T>(&self, table: &'a [(String, T)], device: DeviceId) -> Option<&'a T> {
        let (label, _) = &self.graph.setting.measured[self.timers[device].measured?];
        table.iter().rfind(|(name, _)| name == label).map(|(_, entry)| entry)
    }

    /// What ONNX Runtime keeps for the node beyond its weights and results: as a profile saw it on
    /// such a device, or else as the importer estimates it for a processor.
    pub fn kept(&self, node: NodeId, device: DeviceId) -> Bytes {
        if !self.runtime.runs_stages() {
            return Bytes::ZERO;
        }
        let (graph, seen) = (self.graph.unfused(), self.profiled(&self.graph.setting.kept, device));
        let own = |member: NodeId| match seen {
            Some(sizes) => sizes.get(member.index()).copied(),
            None => graph
                .detail(member)
                .filter(|_| self.cluster.devices[device].is_host())
                .map(|detail| detail.session_bytes),
        };
        self.graph.members(node).filter_map(own).fold(Bytes::ZERO, Bytes::saturating_add)
    }

    /// What the runtime holds beyond a device's `peak` of activations. A session of ONNX Runtime
    /// allocates tensors one by one in its first run, and then a block for them all, and frees
    /// neither. An importer may give a factor for another runtime that the graph is made for.
    pub fn arena_slack(&self, peak: Bytes, device: DeviceId) -> Bytes {
        let (setting, is_real) =
            (&self.graph.setting, self.cluster.devices[device].roofline.is_some());
        let is_own = self.runtime.name == setting.execution.runtime.name;
        let limited = |factor: f64| factor.min(MAX_ARENA_FACTOR);
        let factor = match self.profiled(&setting.kept, device) {
            _ if !self.runtime.runs_stages() => setting.arena_factor.filter(|_| is_own),
            Some(_) => self.profiled(&setting.arena_factors, device).copied().map(limited),
            None => setting.arena_factor.filter(|_| is_real).map(limited),
        };
        let spare = |factor: f64| peak.as_f64() * (factor.max(1.0) - 1.0);
        Bytes((factor.map_or(0.0, spare) as u64).min(LIMIT / 4))
    }

    /// By what share a core is slower for each other core that is busy, as they share caches and
    /// memory. All of a cluster's cores together slow it no more than those in the profile did.
    pub fn contention(&self, device: DeviceId) -> f64 {
        let measured = |device| self.profiled(&self.graph.setting.contention, device);
        match measured(device).filter(|_| self.runtime.runs_stages()) {
            None => 0.0,
            Some(&(busy, slowdown)) => {
                let cores = self.cluster.ids().filter(|&other| measured(other).is_some()).count();
                let others = (busy as usize).max(cores).max(2) - 1;
                ((slowdown - 1.0) / others as f64).clamp(0.0, 1.0)
            }
        }
    }

    /// What each stage adds. Times on a bare device are abstract, so it adds nothing there.
    pub fn overhead(&self, device: DeviceId) -> Nanos {
        let is_real = self.cluster.devices[device].roofline.is_some();
        if is_real { self.runtime.stage_overhead } else { Nanos::ZERO }
    }

    /// What a stage adds for a tensor that it takes from another or gives to one: it is read and
    /// written once more, as a runtime would have fused it away or kept it in a layout of its own.
    pub fn handover(&self, tensor: TensorId, device: DeviceId) -> Nanos {
        let is_estimated = self
            .graph
            .producer(tensor)
            .is_some_and(|node| self.graph.costs().least(node).is_none());
        let roofline = self.cluster.devices[device].roofline.as_ref();
        match roofline.filter(|_| self.runtime.runs_stages() && is_estimated) {
            Some(roofline) => {
                Nanos((2e9 * self.bytes(tensor).as_f64() / roofline.bytes_per_second) as u64)
            }
            None => Nanos::ZERO,
        }
    }

    /// Whether only the trace runs the node, as with a mask that fused attention never builds.
    #[inline]
    pub fn is_skipped(&self, node: NodeId) -> bool {
        let skips = |pass: &EagerPass| pass.skipped.binary_search(&self.graph.root(node)).is_ok();
        self.runtime.keeps_program_order()
            && self.graph.execution().pass.as_ref().is_some_and(skips)
    }

    #[inline]
    pub fn is_unmade(&self, tensor: TensorId) -> bool {
        self.runtime.keeps_program_order()
            && self.graph.producer(tensor).is_some_and(|node| self.is_skipped(node))
    }

    /// The size of a copy of the tensor.
    #[inline]
    pub fn bytes(&self, tensor: TensorId) -> Bytes {
        if self.is_unmade(tensor) { Bytes::ZERO } else { self.graph.known_bytes(tensor) }
    }

    /// Whether the tensor's memory at home is counted in another way: as resident, or by a hold.
    /// A workflow's files are on disk.
    #[inline]
    pub fn is_counted_apart(&self, tensor: TensorId) -> bool {
        let covers =
            |pass: &EagerPass| self.graph.producer(tensor).is_some_and(|n| n.0 < pass.nodes);
        self.graph.is_state(tensor)
            || self.pass().is_some_and(covers)
            || self.graph.workflow().is_some()
    }

    /// The memory that a copy of the tensor takes away from its home.
    pub fn copy_bytes(&self, tensor: TensorId) -> Bytes {
        let is_covered = (self.pass().is_some_and(|pass| pass.is_total)
            || self.graph.workflow().is_some())
            && !self.graph.is_state(tensor);
        if is_covered && self.is_counted_apart(tensor) { Bytes::ZERO } else { self.bytes(tensor) }
    }

    pub fn holds(&self) -> &'a [Hold] {
        let of_tasks = self.graph.workflow().map_or(&[][..], |workflow| &workflow.holds);
        self.pass().map_or(of_tasks, |pass| &pass.holds)
    }

    /// The pass, if it stands for memory. It says nothing about a graph that has since been fused.
    #[inline]
    fn pass(&self) -> Option<&'a EagerPass> {
        let is_whole = || self.graph.unfused().num_nodes() == self.graph.num_nodes();
        let pass = self.graph.execution().pass.as_ref().filter(|pass| !pass.holds.is_empty());
        pass.filter(|pass| (self.runtime.has_python_lifetimes || pass.is_total) && is_whole())
    }
}
