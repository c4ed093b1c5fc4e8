//! A graph, a cluster and solved constraints, flattened into the tables that every search reads.
//!
//! A *task* is a node, numbered in canonical order, so every edge goes up. A *flow* is a tensor
//! that can travel.

mod build;
mod groups;

use std::sync::OnceLock;

use super::stages::Skeleton;
use super::*;
use crate::constraints::SetId;
use crate::graph::{NodeId, PerNode, Snapshot, TensorId};
use crate::runtime::Runtime;
use crate::tables::{Column, Lists, SparseLists, Table, id, prefetch};
use crate::units::{Bytes, Nanos};

id!(TaskId);
id!(FlowId);
id!(
    /// A weight that several tasks hold.
    WeightId
);
pub type PerTask<T> = Table<TaskId, T>;
pub type PerFlow<T> = Table<FlowId, T>;

/// The decisions: a device for each task, and a topological order of the tasks.
#[derive(Clone)]
pub struct Placement {
    pub devices: PerTask<DeviceId>,
    pub order: Vec<TaskId>,
}

impl Placement {
    pub fn in_canonical_order(devices: PerTask<DeviceId>) -> Self {
        Self { order: devices.ids().collect(), devices }
    }
}

#[derive(Clone, Copy)]
pub struct Flow {
    pub tensor: TensorId,
    /// Its producer. For an input or a state, the task that it lives with.
    pub source: TaskId,
    pub bytes: Bytes,
}

#[derive(Clone)]
pub struct Problem<'a> {
    pub graph: &'a Snapshot,
    pub cluster: &'a Cluster,
    pub runtime: Runtime,
    /// The most stages that a placement may have, on all devices together.
    pub max_stages: Option<usize>,
    pub cost_model: CostModel<'a>,
    pub capacity: PerDevice<Bytes>,
    /// The devices in sets that no cost, link or constraint tells apart.
    pub device_classes: Vec<Vec<DeviceId>>,
    pub device_class_of: PerDevice<usize>,

    pub task_of: PerNode<TaskId>,
    nodes: &'a [NodeId],
    /// On a machine with several cores, a task's time here is its share of the machine's.
    pub demand: Demand<TaskId>,
    /// The times from start to finish, if they differ from those.
    durations: Option<Demand<TaskId>>,
    /// The first task of each task's group.
    pub leader: PerTask<TaskId>,
    /// Predecessors that send no data.
    pub after: SparseLists<TaskId, TaskId>,

    /// The inputs and the states, then the results of each task in turn.
    pub flows: PerFlow<Flow>,
    num_inputs: usize,
    /// Each task's first result, and last the number of flows.
    first_made: PerTask<u32>,
    /// Where an input may live. It leaves its `source` for the first of these if it must.
    pub origin: Column<FlowId, SetId>,
    /// Inputs and outputs stay in memory to the end.
    pub is_kept: Column<FlowId, bool>,
    /// As [`CostModel::is_counted_apart`].
    pub(super) is_counted_apart: Column<FlowId, bool>,
    /// The flow that a view lies within.
    pub base: Column<FlowId, Option<FlowId>>,
    volume_unit: VolumeUnit,
    pub reads: Lists<TaskId, FlowId>,
    pub readers: Lists<FlowId, TaskId>,
    /// Reads of a shape alone. They keep the flow alive, but do not move it.
    pub shape_reads: SparseLists<TaskId, FlowId>,
    pub shape_read_counts: Column<FlowId, u32>,
    /// Each flow's time on each of the cluster's distinct links.
    prices: Vec<Nanos>,
    /// The state that a flow is written into, whose home it must reach.
    pub written_into: Column<FlowId, Option<FlowId>>,
    /// The memory that a task takes for itself, and the task at whose end each part is given back.
    pub holds: SparseLists<TaskId, (Bytes, Option<TaskId>)>,

    /// The least that the runtime keeps for a task on any device, which is in `demand.bytes`.
    pub least_kept: Column<TaskId, Bytes>,
    /// As [`CostModel::contention`].
    pub contention: PerDevice<f64>,
    /// The devices that some devices stand for. A search sees none.
    pub groups: Groups,
    /// How many replicas take turns at the batches of each device's stages.
    pub copies: PerDevice<u64>,
    /// Weights that several tasks read. The others are in `demand.bytes`.
    pub shared_bytes: Table<WeightId, Bytes>,
    pub sharers: Lists<WeightId, TaskId>,
    pub shares: SparseLists<TaskId, WeightId>,
    /// All resident bytes, each weight counted once.
    pub total_resident: Bytes,
    /// False if everything at once would fit on the smallest device.
    pub memory_may_bind: bool,
    /// Whether every time is explicit, or follows from rates that a user wrote.
    pub times_are_given: bool,
    pub(super) skeleton: OnceLock<Skeleton>,
}

impl<'a> Problem<'a> {
    #[expect(clippy::len_without_is_empty, reason = "a problem is never empty")]
    pub fn len(&self) -> usize {
        self.task_of.len()
    }

    /// The steps that one pass over the tasks and their edges takes.
    pub fn size(&self) -> usize {
        self.len() + self.reads.items().len() + self.after.items().len()
    }

    /// Whether the tables are so small that bringing them into the cache ahead of time gains nothing.
    pub fn fits_cache(&self) -> bool {
        self.len() < 20_000
    }

    pub fn tasks(&self) -> impl DoubleEndedIterator<Item = TaskId> + Clone + use<> {
        TaskId::range(self.len())
    }

    pub fn node(&self, task: TaskId) -> NodeId {
        self.nodes[task.index()]
    }

    #[inline(always)]
    pub(super) fn prefetch_task(&self, task: TaskId) {
        prefetch(self.nodes, task.index());
        prefetch(&self.demand.time, task.index() * self.demand.classes);
        self.first_made.prefetch(task);
        self.reads.prefetch_span(task);
    }

    #[inline(always)]
    pub(super) fn prefetch_flow(&self, flow: FlowId) {
        prefetch(&self.prices, flow.index() * self.cluster.links.len());
        self.flows.prefetch(flow);
        self.readers.prefetch_span(flow);
    }

    /// The decisions in the caller's ids, with this problem's groups.
    pub fn mapping(&self, placement: &Placement) -> Mapping {
        Mapping {
            assignment: self.task_of.map(|&task| placement.devices[task]),
            order: placement.order.iter().map(|&task| self.node(task)).collect(),
            groups: self.groups.clone(),
        }
    }

    /// From the caller's ids.
    pub fn placement(&self, Mapping { assignment, order, .. }: &Mapping) -> Placement {
        let order = order.iter().map(|&node| self.task_of[node]).collect();
        Placement { devices: self.graph.per_step(assignment), order }
    }

    pub fn inputs(&self) -> impl Iterator<Item = FlowId> + Clone + use<> {
        FlowId::range(self.num_inputs)
    }

    pub fn is_input(&self, flow: FlowId) -> bool {
        flow.index() < self.num_inputs
    }

    /// Whether a pipeline must follow program order. That stays so when a search relaxes `runtime`.
    pub fn is_in_program_order(&self) -> bool {
        self.cost_model.runtime.keeps_program_order()
    }

    #[inline]
    pub fn makes(&self, task: TaskId) -> impl Iterator<Item = FlowId> + Clone + use<> {
        (self.first_made[task]..self.first_made[TaskId(task.0 + 1)]).map(FlowId)
    }

    /// From the task's start to its finish.
    #[inline]
    pub fn duration(&self, task: TaskId, device: DeviceId) -> Nanos {
        self.durations.as_ref().unwrap_or(&self.demand).time(task, device)
    }

    /// How many of the device's cores the task takes.
    #[inline]
    pub fn width(&self, task: TaskId, device: DeviceId) -> u32 {
        if self.durations.is_some() { self.cost_model.width(self.node(task), device) } else { 1 }
    }

    pub fn has_cores(&self) -> bool {
        self.durations.is_some()
    }

    /// Makes the device twice as fast.
    pub fn halve_times(&mut self, device: DeviceId) {
        for demand in self.durations.iter_mut().chain([&mut self.demand]) {
            demand.speed_up(device, 2);
        }
    }

    /// What the flow's buffer takes where it is made.
    #[inline]
    pub fn bytes_at_home(&self, flow: FlowId) -> Bytes {
        let is_elsewhere = self.base[flow].is_some() || self.is_counted_apart[flow];
        if is_elsewhere { Bytes::ZERO } else { self.flows[flow].bytes }
    }

    /// Whether some input may not live on every device.
    pub fn has_pinned_input(&self) -> bool {
        !self.origin.is_blank()
    }

    /// What one transfer of the flow adds to the volume.
    #[inline]
    pub fn volume_of(&self, flow: &Flow) -> u64 {
        match self.volume_unit {
            VolumeUnit::Bytes => flow.bytes.0,
            VolumeUnit::Nanos => self.graph.transfer_cost(flow.tensor).map_or(0, u64::from),
            VolumeUnit::Transfers => 1,
        }
    }

    /// The flow's time on each distinct link.
    pub fn prices(&self, flow: FlowId) -> &[Nanos] {
        let links = self.cluster.links.len();
        &self.prices[flow.index() * links..][..links]
    }

    /// Each flow's time, if all links are alike.
    pub fn sole_prices(&self) -> Option<&[Nanos]> {
        (self.cluster.links.len() == 1).then_some(&self.prices)
    }

    /// Makes one of the distinct links twice as fast.
    pub fn halve_prices(&mut self, link: usize) {
        let prices = self.prices.iter_mut().skip(link).step_by(self.cluster.links.len());
        prices.for_each(|price| price.0 = price.0.div_ceil(2));
    }

    /// Makes each flow's transfers take this much longer.
    pub fn add_to_prices(&mut self, extra: impl Fn(&Flow) -> Nanos) {
        for (prices, flow) in self.prices.chunks_mut(self.cluster.links.len()).zip(&self.flows) {
            prices.iter_mut().for_each(|price| *price += extra(flow));
        }
    }

    /// The same problem for other capacities, none of them greater.
    pub fn with_capacity(&self, capacity: PerDevice<Bytes>) -> Self {
        let mut problem = Self { capacity, memory_may_bind: true, ..self.clone() };
        problem.find_device_classes();
        problem
    }

    #[inline]
    pub fn price(&self, flow: FlowId, from: DeviceId, to: DeviceId) -> Nanos {
        if from == to { Nanos::ZERO } else { self.prices(flow)[self.cluster.link(from, to)] }
    }

    /// Each predecessor, with the flow that it sends if there is one.
    pub fn predecessors(
        &self,
        task: TaskId,
    ) -> impl Iterator<Item = (TaskId, Option<FlowId>)> + Clone {
        let made = self.reads[task].iter().filter(|&&flow| !self.is_input(flow));
        let senders = made.map(|&flow| (self.flows[flow].source, Some(flow)));
        senders.chain(self.after[task].iter().map(|&before| (before, None)))
    }

    pub fn edges(&self) -> impl Iterator<Item = (TaskId, TaskId)> + Clone {
        self.tasks().flat_map(|task| self.predecessors(task).map(move |(before, _)| (before, task)))
    }

    /// The tasks of each group, listed under its leader.
    pub fn members(&self) -> Lists<TaskId, TaskId> {
        Lists::group(self.len(), self.tasks().map(|task| (self.leader[task], task)))
    }

    /// The tasks whose device changes no figure: no time, memory, flows or constraints.
    pub fn zero_cost(&self) -> PerTask<bool> {
        if self.graph.statics().next().is_none() {
            return Table::filled(self.len(), false);
        }
        let is_idle = |task: TaskId| {
            self.graph.is_folded(self.node(task))
                && self.demand.allowed[task] == SetId::ALL
                && self.demand.bytes[task].is_zero()
                && self.shares[task].is_empty()
                && self.holds[task].is_empty()
                && self.demand.times(task).iter().all(|time| time.is_zero())
        };
        let mut zero_cost: PerTask<bool> = self.tasks().map(is_idle).collect();
        for task in self.tasks().filter(|&task| self.leader[task] != task) {
            (zero_cost[task], zero_cost[self.leader[task]]) = (false, false);
        }
        self.inputs().for_each(|input| zero_cost[self.flows[input].source] = false);
        zero_cost
    }
}
