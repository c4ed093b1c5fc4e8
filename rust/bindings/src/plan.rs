//! The plan. Its tables become arrays only when they are asked for.

use std::num::NonZeroUsize;
use std::sync::OnceLock;

use pyo3::prelude::*;
use tensorlogic_core::explain::SingleDeviceBaseline::{Cannot, Runs};
use tensorlogic_core::graph::{NodeId, TensorId};
use tensorlogic_core::model::{self, Resource, Timer};
use tensorlogic_core::units::{Bytes, Nanos};
use tensorlogic_core::{explain, job, plan, transfers};

use crate::convert::{Column, column, indices};
use crate::error::Result;
use crate::graph::Graph;
use crate::job::Job;
use crate::memory::Arena;
use crate::sharding::{Division, Exchange, Layout};
use crate::watch::{watch, watch_if_large};

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Plan {
    job: Py<Job>,
    pub plan: plan::Plan,
    transfers: OnceLock<Vec<plan::Transfer>>,
}

#[pyclass(frozen, get_all, new = "from_fields", module = "tensorlogic._core")]
pub struct Claims {
    lower_bound: u64,
    stopped: String,
    fits: bool,
    contiguous: bool,
    load_cap_ns: Option<u64>,
    absorbed: usize,
}

/// Per device.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Usage {
    busy_ns: Column,
    load_ns: Column,
    resident_bytes: Column,
    peak_bytes: Column,
}

/// Per transfer.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Transfers {
    tensors: Column,
    sources: Column,
    destinations: Column,
    nbytes: Column,
    start_ns: Column,
    time_ns: Column,
}

/// The device and the link that count most, each with the plan's time if it were twice as fast.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Bottleneck {
    critical_path: Column,
    device: u32,
    with_faster_device_ns: u64,
    link: Option<(u32, u32)>,
    with_faster_link_ns: Option<u64>,
    network: Option<NetworkLoad>,
}

/// The busiest port, or a bus, and the plan's time if all links were twice as fast.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
#[derive(Clone)]
pub struct NetworkLoad {
    /// `out`, `in` or `bus`, and the position of the device or the number of the bus.
    kind: &'static str,
    number: u32,
    load_ns: u64,
    with_faster_links_ns: u64,
}

/// The weakest source of a plan's times, and their expected relative error.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Accuracy {
    source: &'static str,
    error: f64,
}

/// The whole graph on one device. With no time it does not run there, as far as `is_known`.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
#[derive(Default)]
pub struct SingleDeviceBaseline {
    time_ns: Option<u64>,
    period_ns: Option<u64>,
    beside_replicas_ns: Option<u64>,
    error: f64,
    is_known: bool,
}

impl Plan {
    pub fn new(job: Py<Job>, plan: plan::Plan) -> Self {
        Self { job, plan, transfers: OnceLock::new() }
    }

    fn sent(&self, py: Python) -> Result<&[plan::Transfer]> {
        if let Some(transfers) = self.transfers.get() {
            return Ok(transfers);
        }
        let listed = py.detach(|| self.job().traffic(&self.plan))?.1;
        Ok(self.transfers.get_or_init(|| listed))
    }

    fn groups(&self) -> &[model::Group] {
        &self.plan.mapping.groups.0
    }

    fn job(&self) -> job::Job<'_> {
        self.job.get().get()
    }
}

#[pymethods]
impl Plan {
    fn check(&self, py: Python) -> Result<()> {
        watch_if_large(py, self.job().graph, |control| self.job().check(&self.plan, control))
    }

    fn claims(&self) -> Claims {
        let plan::Claims { lower_bound, stopped, fits, contiguous, load_cap_ns, absorbed } =
            self.plan.claims;
        let (stopped, load_cap_ns) = (stopped.name().into(), load_cap_ns.map(u64::from));
        Claims { lower_bound, stopped, fits, contiguous, load_cap_ns, absorbed }
    }

    /// The same plan with what a search once claimed for it, checked again.
    fn claiming(&self, py: Python, claims: &Claims) -> Result<Self> {
        let Claims { lower_bound, ref stopped, fits, contiguous, load_cap_ns, absorbed } = *claims;
        let (stopped, load_cap_ns) = (stopped.parse()?, load_cap_ns.map(Nanos));
        let claims = plan::Claims { lower_bound, stopped, fits, contiguous, load_cap_ns, absorbed };
        let plan = plan::Plan { claims, ..self.plan.clone() };
        let claimed = Self::new(self.job.clone_ref(py), plan);
        claimed.check(py).map(|()| claimed)
    }

    fn objective(&self) -> &'static str {
        self.plan.objective.name()
    }

    fn value(&self) -> u64 {
        self.plan.figures.value
    }

    fn latency_ns(&self) -> u64 {
        self.plan.figures.latency_ns.0
    }

    fn period_ns(&self) -> u64 {
        self.plan.figures.period_ns.0
    }

    fn transfer_bytes(&self) -> u128 {
        self.plan.figures.transfer_bytes
    }

    fn volume_unit(&self) -> &'static str {
        model::VolumeUnit::of(self.job().graph).name()
    }

    fn is_within_memory(&self) -> bool {
        self.plan.is_within(self.job().cluster)
    }

    /// Per device, whether its times were measured.
    fn is_measured(&self) -> Result<Vec<bool>> {
        let timers = Timer::all(self.job().graph, self.job().cluster)?;
        Ok(timers.map(|timer| timer.measured.is_some()).into())
    }

    fn accuracy(&self, py: Python) -> Result<Accuracy> {
        let (source, error) = py.detach(|| self.job().accuracy(&self.plan))?;
        Ok(Accuracy { source: source.name(), error })
    }

    fn alone(&self, py: Python) -> Result<Vec<SingleDeviceBaseline>> {
        let job = self.job();
        let convert = |alone: &explain::SingleDeviceBaseline| match *alone {
            Runs { time, period, beside_replicas, error } => SingleDeviceBaseline {
                time_ns: Some(time.0),
                period_ns: Some(period.0),
                beside_replicas_ns: Some(beside_replicas.0),
                error,
                is_known: true,
            },
            other => SingleDeviceBaseline { is_known: other == Cannot, ..Default::default() },
        };
        Ok(watch_if_large(py, job.graph, |control| job.alone(&self.plan, control))?
            .map(convert)
            .into())
    }

    /// The devices and the nodes of each.
    fn stages(&self, py: Python) -> Result<Vec<(Vec<u32>, Column)>> {
        let stages = py.detach(|| self.job().stages(&self.plan))?.into_iter();
        let members = |leader| indices(&self.plan.mapping.groups.members(leader));
        Ok(stages.map(|(leader, nodes)| (members(leader), column(py, &nodes, |n| n.0))).collect())
    }

    /// For each group, the devices of each data-parallel replica by tensor-parallel rank.
    #[pyo3(name = "groups")]
    fn group_devices(&self) -> Vec<Vec<Vec<u32>>> {
        self.groups().iter().map(|own| own.replicas.iter().map(|r| indices(r)).collect()).collect()
    }

    /// As the plan file stores it.
    fn sharding(&self) -> Option<String> {
        self.plan.mapping.stored_sharding()
    }

    /// `None` unless the plan is sharded.
    fn has_best_layouts(&self) -> Option<bool> {
        self.plan.mapping.groups.is_sharded().then(|| self.plan.mapping.groups.is_exact())
    }

    /// Of the node's operands, and then its results.
    fn layouts(&self, stage: usize, node: u32) -> Result<Vec<Layout>> {
        let (graph, node) = (self.job().graph, NodeId(node));
        graph.check_node(node)?;
        Ok(match self.groups().get(stage) {
            Some(group) => group.layouts(graph, node).iter().map(Layout::from).collect(),
            None => graph.tensors_of(node).map(|_| Layout::new()).collect(),
        })
    }

    fn held(&self, stage: usize, tensor: u32) -> Layout {
        let held = self.groups().get(stage).map(|group| group.held(TensorId(tensor)));
        held.map_or_else(Layout::new, Layout::from)
    }

    fn divisions(&self) -> Vec<Division> {
        self.groups().iter().flat_map(|group| Division::all(self.job().graph, group)).collect()
    }

    fn collectives(&self, py: Python) -> Result<Vec<Exchange>> {
        let job = self.job();
        let convert = |own: &model::Exchange| Exchange {
            kind: own.kind.name(),
            tensor: own.tensor.0,
            stage: self.groups().iter().take_while(|group| group.leader() != own.leader).count(),
            nbytes: job.graph.known_bytes(own.tensor).0,
            start_ns: own.start_ns.0,
            time_ns: own.time_ns.0,
        };
        Ok(py.detach(|| job.traffic(&self.plan))?.0.iter().map(convert).collect())
    }

    /// The device of each input and state in use, by tensor.
    fn input_homes(&self) -> std::collections::HashMap<u32, u32> {
        self.plan.input_homes.iter().map(|(input, device)| (input.0, device.0)).collect()
    }

    /// The first device of each weight or constant that some device holds, by tensor.
    fn holders(&self) -> std::collections::HashMap<u32, u32> {
        self.job().holders(&self.plan).iter().map(|(weight, device)| (weight.0, device.0)).collect()
    }

    /// As the plan file stores them.
    fn replicas(&self) -> Vec<Vec<u32>> {
        self.plan.mapping.stored_replicas().iter().map(|copies| indices(copies)).collect()
    }

    fn assignment(&self, py: Python) -> Column {
        column(py, &self.plan.mapping.assignment, |device| device.0)
    }

    fn order(&self, py: Python) -> Column {
        column(py, &self.plan.mapping.order, |node| node.0)
    }

    fn start_ns(&self, py: Python) -> Column {
        column(py, &self.plan.figures.start_ns, |&time| time)
    }

    fn finish_ns(&self, py: Python) -> Column {
        column(py, &self.plan.figures.finish_ns, |&time| time)
    }

    fn usage(&self, py: Python) -> Usage {
        let usage = &self.plan.figures.usage;
        Usage {
            busy_ns: column(py, usage, |device| device.busy_ns),
            load_ns: column(py, usage, |device| device.load_ns),
            resident_bytes: column(py, usage, |device| device.resident_bytes),
            peak_bytes: column(py, usage, |device| device.peak_bytes),
        }
    }

    fn transfers(&self, py: Python) -> Result<Transfers> {
        let (graph, transfers) = (self.job().graph, self.sent(py)?);
        Ok(Transfers {
            tensors: column(py, transfers, |t| t.tensor.0),
            sources: column(py, transfers, |t| t.source.0),
            destinations: column(py, transfers, |t| t.destination.0),
            nbytes: column(py, transfers, |t| graph.known_bytes(t.tensor)),
            start_ns: column(py, transfers, |t| t.start_ns),
            time_ns: column(py, transfers, |t| t.time_ns),
        })
    }

    /// Per device, its tensors and their arena.
    fn arenas(&self, py: Python, alignment: u64) -> Result<Vec<(Column, Arena)>> {
        let arenas =
            watch(py, None, |control| self.job().arenas(&self.plan, Bytes(alignment), control))?;
        let convert = |(tensors, arena): &(Vec<TensorId>, _)| {
            (column(py, tensors, |tensor| tensor.0), Arena::new(py, arena))
        };
        Ok(arenas.map(convert).into())
    }

    fn bottleneck(&self, py: Python) -> Result<Bottleneck> {
        let sent = self.sent(py)?;
        let found = py.detach(|| self.job().bottleneck(&self.plan, sent))?;
        Ok(Bottleneck {
            critical_path: column(py, &found.critical_path, |node| node.0),
            device: found.device.0.0,
            with_faster_device_ns: found.device.1.0,
            link: found.link.map(|((a, b), _)| (a.0, b.0)),
            with_faster_link_ns: found.link.map(|(_, time)| time.0),
            network: found.network.and_then(|own| {
                let (kind, number) = match own.busiest {
                    Resource::Out(device) => ("out", device.0),
                    Resource::In(device) => ("in", device.0),
                    Resource::Bus(bus) => ("bus", bus),
                    _ => return None,
                };
                let (load_ns, with_faster_links_ns) = (own.load.0, own.with_faster_links.0);
                Some(NetworkLoad { kind, number, load_ns, with_faster_links_ns })
            }),
        })
    }

    fn memory_curves(&self, py: Python, bins: NonZeroUsize) -> Result<Vec<Column>> {
        let curves = py.detach(|| self.job().memory_curves(&self.plan, bins.get()))?;
        Ok(curves.map(|curve| column(py, curve, |&bytes| bytes)).into())
    }

    fn with_copies(&self, py: Python) -> Result<Graph> {
        let (job, sent) = (self.job(), self.sent(py)?);
        Ok(py.detach(|| transfers::with_copies(job.graph, job.cluster, &self.plan, sent))?.into())
    }
}

/// How many batches a pipeline on this many devices holds at once.
#[pyfunction]
pub fn batches_in_flight(devices: usize) -> u64 {
    model::batches_in_flight(devices)
}
