//! What one node, one tensor or one stage costs under a runtime. The checker takes this on trust.

use std::sync::Arc;

use super::{Cluster, DeviceId, PerDevice, Portion, Timer};
use crate::Result;
use crate::control::Control;
use crate::fusion::{self, Pass};
use crate::graph::{EagerPass, Hold, NodeId, Runtime, Snapshot, TensorId};
use crate::units::{Bytes, Nanos};

/// Waking a device's thread, one call into ONNX Runtime from Python, and starting with cold caches.
const STAGE_OVERHEAD: Nanos = Nanos(250_000);
/// The gap between the kernels of a CUDA graph, as NVIDIA's "Getting Started with CUDA Graphs"
/// measures it, rounded up.
const COMPILED_LAUNCH: Nanos = Nanos(1_000);

#[derive(Clone)]
pub struct Meter<'a> {
    pub(super) graph: &'a Snapshot,
    pub(super) cluster: &'a Cluster,
    pub runtime: Runtime,
    pub timers: PerDevice<Timer<'a>>,
    /// The graph as a compiler would fuse it.
    kernels: Option<Arc<Snapshot>>,
}

impl<'a> Meter<'a> {
    pub fn new(graph: &'a Snapshot, cluster: &'a Cluster, runtime: Runtime) -> Result<Self> {
        let fuse = || {
            let whole = Arc::new(Snapshot::new(Arc::clone(graph.graph()))?);
            let passes = [Pass::Elementwise, Pass::MapReduce];
            Ok(fusion::fuse(&whole, &passes, None, &Control::default())?.0)
        };
        let kernels = (runtime == Runtime::Compiled).then(fuse).transpose()?;
        let mut timers = Timer::all(graph, cluster)?;
        timers.iter_mut().for_each(|timer| timer.is_eager = runtime == Runtime::Eager);
        Ok(Self { graph, cluster, runtime, timers, kernels })
    }

    #[inline]
    pub fn time(&self, node: NodeId, device: DeviceId) -> Result<Nanos> {
        self.time_of(node, device, Portion::ALL)
    }

    /// The member that makes a fused kernel's result takes all of its time.
    #[inline]
    pub fn time_of(&self, node: NodeId, device: DeviceId, portion: Portion) -> Result<Nanos> {
        let (timer, root) = (&self.timers[device], || self.graph.root(node));
        match &self.kernels {
            _ if self.is_skipped(node) => Ok(Nanos::ZERO),
            None => timer.time_of(self.graph, node, portion, Nanos::MAX),
            Some(fused) if fused.root(fused.holder(root())) != root() => Ok(Nanos::ZERO),
            Some(fused) => timer.time_of(fused, fused.holder(root()), portion, COMPILED_LAUNCH),
        }
    }

    /// Whether the tensor exists only within a fused kernel, where no collective can reach it.
    pub fn is_within_kernel(&self, tensor: TensorId) -> bool {
        self.kernels.as_ref().is_some_and(|fused| fused.is_fused_away(tensor))
    }

    /// The host's time to issue a node that takes `time` on the device.
    pub fn issue(&self, time: Nanos, device: DeviceId) -> Nanos {
        let is_kernel = self.runtime == Runtime::Eager && !time.is_zero();
        if is_kernel { self.cluster.devices[device].dispatch_ns } else { Nanos::ZERO }
    }

    /// What ONNX Runtime keeps for the node beyond its weights and results: as a profile saw it on
    /// such a device, or else the weights that it widens on a processor.
    pub fn kept(&self, node: NodeId, device: DeviceId) -> Bytes {
        if self.runtime != Runtime::Stages {
            return Bytes::ZERO;
        }
        let (graph, setting) = (self.graph.unfused(), &self.graph.setting);
        let label = self.timers[device].measured.map(|at| &setting.measured[at].0);
        let seen = setting.kept.iter().rfind(|(name, _)| Some(name) == label);
        let own = |member: NodeId| match seen {
            Some((_, sizes)) => sizes.get(member.index()).copied(),
            None => graph
                .detail(member)
                .filter(|_| self.cluster.devices[device].is_host())
                .map(|d| d.widened_bytes),
        };
        self.graph.members(node).filter_map(own).fold(Bytes::ZERO, Bytes::saturating_add)
    }

    /// What each stage adds. Times on a bare device are abstract, so it adds nothing there.
    pub fn overhead(&self, device: DeviceId) -> Nanos {
        let is_real = self.cluster.devices[device].roofline.is_some();
        if self.runtime == Runtime::Stages && is_real { STAGE_OVERHEAD } else { Nanos::ZERO }
    }

    /// What a stage adds for a tensor that it takes from another or gives to one: it is read and
    /// written once more, as a runtime would have fused it away or kept it in a layout of its own.
    pub fn handover(&self, tensor: TensorId, device: DeviceId) -> Nanos {
        let is_estimated = self
            .graph
            .producer(tensor)
            .is_some_and(|node| self.graph.costs().least(node).is_none());
        let roofline = self.cluster.devices[device].roofline.as_ref();
        match roofline.filter(|_| self.runtime == Runtime::Stages && is_estimated) {
            Some(roofline) => {
                Nanos((2e9 * self.bytes(tensor).as_f64() / roofline.bytes_per_second) as u64)
            }
            None => Nanos::ZERO,
        }
    }

    /// Whether only the trace runs the node, as with a mask that fused attention never builds.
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
    pub fn is_counted_apart(&self, tensor: TensorId) -> bool {
        let covers =
            |pass: &EagerPass| self.graph.producer(tensor).is_some_and(|n| n.0 < pass.nodes);
        self.graph.is_state(tensor) || self.pass().is_some_and(covers)
    }

    pub fn holds(&self) -> &'a [Hold] {
        self.pass().map_or(&[], |pass| &pass.holds)
    }

    /// The pass, if it stands for memory. It says nothing about a graph that has since been fused.
    fn pass(&self) -> Option<&'a EagerPass> {
        let is_whole = || self.graph.unfused().num_nodes() == self.graph.num_nodes();
        let pass = self.graph.execution().pass.as_ref().filter(|pass| !pass.holds.is_empty());
        pass.filter(|_| self.runtime == Runtime::Eager && is_whole())
    }
}
