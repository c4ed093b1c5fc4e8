//! A graph, a cluster and solved constraints, flattened into the tables that every search reads.
//!
//! A *task* is a node, numbered in canonical order, so every edge goes up. A *flow* is a tensor
//! that can travel. Construction checks that all times together, and all sizes together, fit in
//! 63 bits, so no search needs checked arithmetic.

use std::sync::OnceLock;

use itertools::Itertools;

use super::stages::Skeleton;
use super::*;
use crate::constraints::{Rules, SetId};
use crate::graph::{NodeId, PerNode, PerTensor, Runtime, Snapshot, TensorId};
use crate::limits::unaffordable;
use crate::tables::{BLOCK, Column, Lists, Table, id, inverse};
use crate::units::{Bytes, Nanos, narrow};
use crate::{Result, bail};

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
    /// Where an input may live. It leaves `source` for the first of these if it must.
    pub origin: SetId,
    pub base: Option<FlowId>,
    /// Inputs and outputs stay in memory to the end.
    pub is_kept: bool,
    /// As [`Meter::is_counted_apart`].
    pub is_counted_apart: bool,
    pub bytes: Bytes,
    pub volume: u64,
}

impl Flow {
    /// What its buffer takes where it is made.
    pub fn bytes_at_home(&self) -> Bytes {
        if self.base.is_some() || self.is_counted_apart { Bytes::ZERO } else { self.bytes }
    }
}

#[derive(Clone)]
pub struct Problem<'a> {
    pub graph: &'a Snapshot,
    pub cluster: &'a Cluster,
    pub runtime: Runtime,
    pub revision: Revision,
    pub meter: Meter<'a>,
    pub capacity: PerDevice<Bytes>,
    /// The devices in sets that no cost, link or constraint tells apart.
    pub twins: Vec<Vec<DeviceId>>,
    pub twins_of: PerDevice<usize>,

    pub task_of: PerNode<TaskId>,
    pub demand: Demand<TaskId>,
    /// The first task of each task's group.
    pub leader: PerTask<TaskId>,
    /// Predecessors that send no data.
    pub after: Lists<TaskId, TaskId>,

    /// The inputs and the states, then the results of each task in turn.
    pub flows: PerFlow<Flow>,
    num_inputs: usize,
    pub makes: Lists<TaskId, FlowId>,
    pub reads: Lists<TaskId, FlowId>,
    pub readers: Lists<FlowId, TaskId>,
    /// Reads of a shape alone. They keep the flow alive, but do not move it.
    pub glances: Lists<TaskId, FlowId>,
    pub glance_counts: Column<FlowId, u32>,
    /// Each flow's time on each of the cluster's distinct links.
    prices: Vec<Nanos>,
    /// The state that a flow is written into, whose home it must reach.
    pub written_into: Column<FlowId, Option<FlowId>>,
    /// The memory that a task takes for itself, and the task at whose end each part is given back.
    holds: Lists<TaskId, (Bytes, Option<TaskId>)>,

    /// Weights that several tasks read. The others are in `demand.bytes`.
    pub shared_bytes: Table<WeightId, Bytes>,
    pub sharers: Lists<WeightId, TaskId>,
    pub shares: Lists<TaskId, WeightId>,
    /// All resident bytes, each weight counted once.
    pub total_resident: Bytes,
    /// False if everything at once would fit on the smallest device.
    pub memory_may_bind: bool,
    /// Whether every time is explicit, or follows from rates that a user wrote.
    pub times_are_given: bool,
    pub(super) skeleton: OnceLock<Skeleton>,
}

impl<'a> Problem<'a> {
    pub fn new(
        graph: &'a Snapshot,
        cluster: &'a Cluster,
        rules: Rules,
        runtime: Runtime,
        revision: Revision,
    ) -> Result<Self> {
        let meter = Meter::new(graph, cluster, runtime)?;
        let task_of = inverse(graph.order()).map(|&step| TaskId(step));
        let mut first_of_group =
            vec![TaskId(0); rules.group.iter().max().map_or(0, |&group| group as usize + 1)];
        let groups: PerTask<u32> = graph.per_step(&rules.group);
        for (task, &group) in groups.entries().rev() {
            first_of_group[group as usize] = task;
        }
        let leader = groups.map(|&group| first_of_group[group as usize]);
        let mut problem = Self {
            graph,
            cluster,
            runtime,
            revision,
            capacity: cluster.devices.map(|device| device.capacity.unwrap_or(Bytes::MAX)),
            twins: Vec::new(),
            twins_of: Table::default(),
            task_of,
            demand: task_demand(graph, cluster, &meter, &rules)?,
            meter,
            leader,
            after: Lists::default(),
            flows: Table::with_capacity(graph.num_tensors()),
            num_inputs: 0,
            makes: Lists::default(),
            reads: Lists::default(),
            readers: Lists::default(),
            glances: Lists::default(),
            glance_counts: Column::default(),
            prices: Vec::new(),
            written_into: Column::default(),
            holds: Lists::default(),
            shared_bytes: Table::default(),
            sharers: Lists::default(),
            shares: Lists::default(),
            total_resident: Bytes::ZERO,
            memory_may_bind: false,
            times_are_given: true,
            skeleton: OnceLock::new(),
        };
        let flow_of = problem.add_flows(&rules)?;
        problem.add_reads(&flow_of);
        problem.add_weights()?;
        problem.add_holds();
        problem.find_twins();
        problem.check_totals()?;
        problem.times_are_given = problem.twins.iter().all(|twins| {
            let timer = &problem.meter.timers[twins[0]];
            graph.nodes().all(|node| timer.source(graph, node).0 == TimeSource::Given)
        });
        Ok(problem)
    }

    fn add_flows(&mut self, rules: &Rules) -> Result<PerTensor<Option<FlowId>>> {
        let (graph, unit) = (self.graph, VolumeUnit::of(self.graph));
        let meter = &self.meter;
        let flow = |tensor, source, origin| Flow {
            tensor,
            source,
            origin,
            base: None,
            is_kept: graph.producer(tensor).is_none() || graph.is_output(tensor),
            is_counted_apart: meter.is_counted_apart(tensor),
            bytes: meter.bytes(tensor),
            volume: unit.volume(graph, tensor),
        };
        for (input, reader) in graph.inputs() {
            let sets = &mut self.demand.sets;
            let (mut origin, member) =
                rules.inputs.get(&input).copied().unwrap_or((SetId::ALL, None));
            // An input that only passes through to the outputs lives with its group.
            let host = reader.or(member);
            if host.is_none() {
                let home = sets.nearest(origin, DeviceId(0));
                origin =
                    sets.intern(self.cluster.subset(|device| device == home)).unwrap_or(origin);
            }
            self.flows.push(flow(input, host.map_or(TaskId(0), |node| self.task_of[node]), origin));
        }
        for (state, node) in graph.states() {
            self.flows.push(flow(state, self.task_of[node], SetId::ALL));
            let held = &mut self.demand.bytes[self.task_of[node]];
            *held = Bytes::checked_sum([*held, graph.known_bytes(state)], "The size of the state")?;
        }
        self.num_inputs = self.flows.len();
        for (task, node) in self.tasks().zip(graph.walk()) {
            let first = self.flows.len();
            let movable = graph.results(node).iter().filter(|&&tensor| !graph.is_static(tensor));
            self.flows.extend(movable.map(|&tensor| flow(tensor, task, SetId::ALL)));
            self.makes.push((first..self.flows.len()).map(FlowId::new));
        }
        let mut flow_of = Table::filled(graph.num_tensors(), None);
        for (id, flow) in self.flows.iter_mut().enumerate() {
            flow_of[flow.tensor] = Some(FlowId::new(id));
            flow.base = graph.base(flow.tensor).and_then(|base| flow_of[base]);
        }
        for &(state, result) in &graph.execution().writes {
            flow_of[result].into_iter().for_each(|id| self.written_into.set(id, flow_of[state]));
        }
        for flow in &self.flows {
            for &link in &self.cluster.links {
                self.prices.push(transfer_time(
                    graph.transfer_cost(flow.tensor),
                    flow.bytes,
                    link,
                )?);
            }
        }
        Ok(flow_of)
    }

    /// Sorts what each task waits for into reads, glances and mere order.
    fn add_reads(&mut self, flow_of: &PerTensor<Option<FlowId>>) {
        let graph = self.graph;
        let (mut reads, mut glances, mut after) = (Vec::new(), Vec::new(), Vec::new());
        for node in graph.walk() {
            let is_idle = graph.is_folded(node) || self.meter.is_skipped(node);
            after.extend(graph.ordered_after(node).iter().map(|&before| self.task_of[before]));
            for &tensor in graph.operands(node) {
                match (flow_of[tensor], is_idle || self.meter.is_unmade(tensor)) {
                    (Some(flow), false) => {
                        reads.push(flow);
                        continue;
                    }
                    (Some(flow), true) => {
                        glances.push(flow);
                        self.glance_counts.set(flow, self.glance_counts[flow] + 1);
                    }
                    (None, _) => {}
                }
                after.extend(graph.producer(tensor).map(|before| self.task_of[before]));
            }
            reads.sort_unstable();
            after.sort_unstable();
            self.reads.push(reads.drain(..).dedup());
            self.glances.push(glances.drain(..));
            self.after.push(after.drain(..).dedup());
        }
        self.readers = self.reads.transpose(self.flows.len());
    }

    fn add_weights(&mut self) -> Result<()> {
        let holders = weight_holders(self.graph, self.revision).into_iter();
        let reads =
            holders.map(|(weight, node)| (weight, self.task_of[node])).sorted().collect_vec();
        let weights =
            || reads.chunk_by(|a, b| a.0 == b.0).map(|r| (self.graph.known_bytes(r[0].0), r));
        let sizes = weights().map(|(bytes, _)| bytes).chain(self.demand.bytes.iter().copied());
        self.total_resident = Bytes::checked_sum(sizes, "The size of the weights")?;
        let mut shares = Vec::new();
        for (bytes, reads) in weights() {
            if let [(_, task)] = *reads {
                self.demand.bytes[task] += bytes;
            } else if !bytes.is_zero() {
                let weight = self.shared_bytes.push(bytes);
                shares.extend(reads.iter().map(|&(_, task)| (task, weight)));
                self.sharers.push(reads.iter().map(|&(_, task)| task));
            }
        }
        self.shares = Lists::group(self.len(), shares.iter().copied());
        Ok(())
    }

    fn add_holds(&mut self) {
        let holds = self.meter.holds().iter().map(|hold| {
            let task = self.task_of[hold.node];
            (task, (hold.nbytes, hold.until.map(|node| task.max(self.task_of[node]))))
        });
        if holds.len() > 0 {
            self.holds = Lists::group(self.len(), holds);
        }
    }

    fn check_totals(&mut self) -> Result<()> {
        let greatest =
            |times: &[Nanos]| u128::from(times.iter().copied().max().unwrap_or_default());
        let mut time: u128 = self.tasks().map(|task| greatest(self.demand.times(task))).sum();
        let extra = |device| self.meter.overhead(device) + self.meter.issue(Nanos(1), device);
        time += self.len() as u128 * greatest(&self.cluster.ids().map(extra).collect_vec());
        let mut volume = 0;
        for flow in self.flows.ids() {
            let wanted = self.readers[flow].len() + usize::from(self.written_into[flow].is_some());
            let copies = wanted.min(self.cluster.len() - 1) as u128;
            time += copies * greatest(self.prices(flow));
            let handover = |d: &Vec<DeviceId>| self.meter.handover(self.flows[flow].tensor, d[0]);
            time +=
                self.twins.iter().map(handover).max().map_or(0, u128::from) * (1 + wanted as u128);
            volume += copies * u128::from(self.flows[flow].volume);
        }
        narrow(time, "The total time of the nodes and transfers")?;
        narrow(volume, "The transfer volume")?;
        let sizes = self.flows.iter().map(|flow| flow.bytes).chain([self.total_resident]);
        let sizes = sizes.chain(self.holds.items().iter().map(|&(bytes, _)| bytes));
        let mut everything =
            u128::from(Bytes::checked_sum(sizes, "The total size of the tensors")?);
        if self.runtime == Runtime::Stages {
            let sharers = self.shared_bytes.iter().zip(self.sharers.iter());
            everything *= u128::from(batches_in_flight(self.cluster.len()));
            everything +=
                sharers.map(|(&b, tasks)| u128::from(b) * tasks.len() as u128).sum::<u128>();
        }
        let everything = Bytes::narrow(everything, "The total size of the tensors")?;
        self.memory_may_bind = self.capacity.iter().any(|&capacity| capacity < everything);
        Ok(())
    }

    fn find_twins(&mut self) {
        let (cluster, demand) = (self.cluster, &self.demand);
        let traits = |d: DeviceId| {
            let device = &cluster.devices[d];
            let pace = (self.runtime != Runtime::Dataflow)
                .then(|| (self.meter.overhead(d), device.dispatch_ns, device.is_host()));
            (demand.class_of[d], self.capacity[d], device.overlaps_transfers, pace)
        };
        let are_twins = |a: DeviceId, b: DeviceId| {
            traits(a) == traits(b)
                && demand.sets.iter().all(|set| set.contains(a.index()) == set.contains(b.index()))
                && cluster
                    .ids()
                    .all(|c| c == a || c == b || cluster.link(a, c) == cluster.link(b, c))
        };
        for device in cluster.ids() {
            let known = self.twins.iter().position(|twins| are_twins(twins[0], device));
            self.twins_of.push(known.unwrap_or(self.twins.len()));
            match known {
                Some(index) => self.twins[index].push(device),
                None => self.twins.push(vec![device]),
            }
        }
    }

    #[expect(clippy::len_without_is_empty, reason = "a problem is never empty")]
    pub fn len(&self) -> usize {
        self.task_of.len()
    }

    /// The steps that one pass over the tasks and their edges takes.
    pub fn size(&self) -> usize {
        self.len() + self.reads.items().len() + self.after.items().len()
    }

    pub fn tasks(&self) -> impl DoubleEndedIterator<Item = TaskId> + Clone + use<> {
        TaskId::range(self.len())
    }

    pub fn node(&self, task: TaskId) -> NodeId {
        self.graph.order()[task.index()]
    }

    /// The order, with each block of tasks brought into the cache before it is visited.
    pub fn walk(&self, Placement { devices, order }: &Placement) -> impl Iterator<Item = TaskId> {
        order.chunks(BLOCK).flat_map(move |block| {
            for &task in block {
                self.reads.warm(task);
                let own = (
                    self.node(task),
                    devices[task],
                    self.demand.times(task)[0],
                    self.after.span(task),
                );
                let flow = self.makes[task].first().map(|&flow| {
                    (self.flows[flow].bytes, self.prices(flow)[0], self.readers.span(flow))
                });
                std::hint::black_box((own, flow, self.glances.span(task)));
            }
            block.iter().copied()
        })
    }

    /// From the caller's ids.
    pub fn placement(&self, assignment: &PerNode<DeviceId>, order: &[NodeId]) -> Placement {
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
        self.meter.runtime.keeps_program_order()
    }

    pub fn holds(&self, task: TaskId) -> &[(Bytes, Option<TaskId>)] {
        if self.holds.is_empty() { &[] } else { &self.holds[task] }
    }

    /// The flow's time on each distinct link.
    pub fn prices(&self, flow: FlowId) -> &[Nanos] {
        let links = self.cluster.links.len();
        &self.prices[flow.index() * links..][..links]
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
        let (twins, twins_of) = Default::default();
        let mut problem = Self { capacity, twins, twins_of, memory_may_bind: true, ..self.clone() };
        problem.find_twins();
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
    pub fn weightless(&self) -> PerTask<bool> {
        let is_idle = |task: TaskId| {
            self.graph.is_folded(self.node(task))
                && self.demand.allowed[task] == SetId::ALL
                && self.demand.bytes[task].is_zero()
                && self.shares[task].is_empty()
                && self.holds(task).is_empty()
                && self.demand.times(task).iter().all(|time| time.is_zero())
        };
        let mut weightless: PerTask<bool> = self.tasks().map(is_idle).collect();
        for task in self.tasks().filter(|&task| self.leader[task] != task) {
            (weightless[task], weightless[self.leader[task]]) = (false, false);
        }
        self.inputs().for_each(|input| weightless[self.flows[input].source] = false);
        weightless
    }
}

/// Times grow with the kinds of device, and prices with the kinds of link. The rest is the least
/// that a problem, a plan and its check take.
fn check_memory(graph: &Snapshot, speeds: usize, links: usize) -> Result<()> {
    let (nodes, tensors) = (graph.num_nodes(), graph.num_tensors());
    if let Some(size) = unaffordable(nodes * (200 + 16 * speeds) + tensors * (100 + 8 * links)) {
        bail!(
            Placement,
            "Planning {nodes} nodes for {speeds} kinds of device and {links} of link needs at \
             least {size}, more memory than there is. Fuse the graph, or use fewer kinds."
        );
    }
    Ok(())
}

fn task_demand(
    graph: &Snapshot,
    cluster: &Cluster,
    meter: &Meter,
    rules: &Rules,
) -> Result<Demand<TaskId>> {
    // One device of each class.
    let mut distinct: Vec<DeviceId> = Vec::new();
    let mut class_of = Table::default();
    for (device, timer) in meter.timers.entries() {
        let known = distinct.iter().position(|&other| meter.timers[other] == *timer);
        class_of.push(known.unwrap_or(distinct.len()));
        distinct.extend(known.is_none().then_some(device));
    }
    check_memory(graph, distinct.len(), cluster.links.len())?;
    let mut time = Vec::with_capacity(graph.num_nodes() * distinct.len());
    for node in graph.nodes() {
        for &device in &distinct {
            time.push(meter.time(node, device)?);
        }
    }
    let row = |node: &NodeId| &time[node.index() * distinct.len()..][..distinct.len()];
    let time = match distinct.len() {
        1 => graph.order().iter().map(|node| time[node.index()]).collect(),
        _ => graph.order().iter().flat_map(row).copied().collect(),
    };
    Ok(Demand {
        class_of,
        classes: distinct.len(),
        time,
        bytes: graph.order().iter().map(|&node| graph.resident_bytes(node)).collect(),
        allowed: graph.per_step(&rules.allowed),
        sets: rules.sets.clone(),
    })
}
