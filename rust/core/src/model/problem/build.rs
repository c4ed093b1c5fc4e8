//! Making a problem's tables. It checks that all times together, and all sizes together, fit in
//! 63 bits, so no search needs checked arithmetic.

use std::ops::Range;

use itertools::Itertools;

use super::*;
use crate::constraints::Rules;
use crate::control::{join, map_stretches};
use crate::graph::PerTensor;
use crate::limits::unaffordable;
use crate::runtime::Runtime;
use crate::tables::{BLOCK, inverse, warm};
use crate::units::narrow;
use crate::{Result, bail};

/// A tensor that cannot travel has none.
const NO_FLOW: FlowId = FlowId(u32::MAX);

/// What the tasks wait for, sorted into reads, reads of a shape, and mere order.
struct Waits {
    reads: Lists<TaskId, FlowId>,
    readers: Lists<FlowId, TaskId>,
    shape_reads: SparseLists<TaskId, FlowId>,
    after: SparseLists<TaskId, TaskId>,
}

/// Those of a stretch of the tasks.
#[derive(Default)]
struct SomeWaits {
    reads: Lists<TaskId, FlowId>,
    shape_reads: Vec<(TaskId, FlowId)>,
    after: Vec<(TaskId, TaskId)>,
}

impl<'a> Problem<'a> {
    pub fn new(
        graph: &'a Snapshot,
        cluster: &'a Cluster,
        rules: Rules,
        runtime: Runtime,
        max_stages: Option<usize>,
    ) -> Result<Self> {
        let cost_model = CostModel::new(graph, cluster, runtime)?;
        let (task_of, demand) = join(
            || inverse(graph.order()).map(|&step| TaskId(step)),
            || task_demand(graph, cluster, &cost_model, &rules),
        );
        let mut problem = Self {
            graph,
            cluster,
            runtime,
            max_stages,
            capacity: cluster.devices.map(|device| device.capacity.unwrap_or(Bytes::MAX)),
            device_classes: Vec::new(),
            device_class_of: Table::default(),
            task_of,
            nodes: graph.order(),
            demand: demand?,
            durations: None,
            contention: cluster.ids().map(|device| cost_model.contention(device)).collect(),
            cost_model,
            leader: Table::default(),
            after: SparseLists::default(),
            flows: Table::with_capacity(graph.num_tensors()),
            num_inputs: 0,
            first_made: Table::with_capacity(graph.num_nodes() + 1),
            origin: Column::default(),
            is_kept: Column::default(),
            is_counted_apart: Column::default(),
            base: Column::default(),
            volume_unit: VolumeUnit::of(graph),
            reads: Lists::default(),
            readers: Lists::default(),
            shape_reads: SparseLists::default(),
            shape_read_counts: Column::default(),
            prices: Vec::new(),
            written_into: Column::default(),
            holds: SparseLists::default(),
            least_kept: Column::default(),
            groups: Groups::default(),
            copies: cluster.per_device(1),
            shared_bytes: Table::default(),
            sharers: Lists::default(),
            shares: SparseLists::default(),
            total_resident: Bytes::ZERO,
            memory_may_bind: false,
            times_are_given: true,
            skeleton: OnceLock::new(),
        };
        let flow_of = problem.add_flows(&rules)?;
        let (waits, (prices, leader)) =
            join(|| problem.waits(&flow_of), || (problem.all_prices(), problem.leaders(&rules)));
        drop((flow_of, rules));
        for &flow in waits.shape_reads.items() {
            problem.shape_read_counts.set(flow, problem.shape_read_counts[flow] + 1);
        }
        let Waits { reads, readers, shape_reads, after } = waits;
        problem = Self { reads, readers, shape_reads, after, prices: prices?, leader, ..problem };
        problem.find_device_classes();
        let most_kept = problem.add_kept()?;
        problem.add_weights()?;
        problem.add_holds();
        problem.check_totals(most_kept)?;
        if cluster.has_cores() {
            problem.share_cores();
        }
        let is_uniform = graph.costs().uniform(graph.num_nodes()).is_some();
        problem.times_are_given = (is_uniform && graph.setting.cost_error.is_none())
            || problem.device_classes.iter().all(|alike| {
                let timer = &problem.cost_model.timers[alike[0]];
                graph.nodes().all(|node| timer.source(graph, node).0 == TimeSource::Given)
            });
        Ok(problem)
    }

    fn share_cores(&mut self) {
        let (durations, classes) = (self.demand.clone(), self.demand.classes);
        for device in self.cluster.ids().unique_by(|&device| durations.class_of[device]) {
            for task in self.tasks() {
                let load =
                    self.cost_model.load(self.node(task), device, durations.time(task, device));
                self.demand.time[task.index() * classes + durations.class_of[device]] = load;
            }
        }
        self.durations = Some(durations);
    }

    fn leaders(&self, rules: &Rules) -> PerTask<TaskId> {
        if rules.group.iter().zip(0..).all(|(&group, node)| group == node) {
            return self.tasks().collect();
        }
        let mut first_of_group =
            vec![TaskId(0); rules.group.iter().max().map_or(0, |&group| group as usize + 1)];
        let groups: PerTask<u32> = self.graph.per_step(&rules.group);
        for (task, &group) in groups.entries().rev() {
            first_of_group[group as usize] = task;
        }
        groups.map(|&group| first_of_group[group as usize])
    }

    fn add_flows(&mut self, rules: &Rules) -> Result<PerTensor<FlowId>> {
        let (graph, cost_model) = (self.graph, &self.cost_model);
        let flow = |tensor, source| Flow { tensor, source, bytes: cost_model.bytes(tensor) };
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
            let id =
                self.flows.push(flow(input, host.map_or(TaskId(0), |node| self.task_of[node])));
            self.origin.set(id, origin);
        }
        for (state, node) in graph.states() {
            self.flows.push(flow(state, self.task_of[node]));
            let held = &mut self.demand.bytes[self.task_of[node]];
            *held = Bytes::checked_sum([*held, graph.known_bytes(state)], "The size of the state")?;
        }
        self.num_inputs = self.flows.len();
        for block in self.nodes.chunks(BLOCK) {
            graph.warm_results(block);
            for &node in block {
                let task = self.first_made.push(self.flows.len() as u32);
                for &tensor in graph.results(node).iter().filter(|&&t| !graph.is_static(t)) {
                    self.flows.push(flow(tensor, task));
                }
            }
        }
        self.first_made.push(self.flows.len() as u32);
        let mut flow_of = Table::filled(graph.num_tensors(), NO_FLOW);
        let found = |flow: FlowId| (flow != NO_FLOW).then_some(flow);
        for (id, &Flow { tensor, .. }) in self.flows.entries() {
            flow_of[tensor] = id;
            self.base.set(id, graph.base(tensor).and_then(|base| found(flow_of[base])));
            self.is_counted_apart.set(id, cost_model.is_counted_apart(tensor));
        }
        let outside = FlowId::range(self.num_inputs)
            .filter(|&id| graph.producer(self.flows[id].tensor).is_none());
        for id in outside.chain(graph.outputs().filter_map(|output| found(flow_of[output]))) {
            self.is_kept.set(id, true);
        }
        for &(state, result) in &graph.execution().writes {
            if let Some(id) = found(flow_of[result]) {
                self.written_into.set(id, found(flow_of[state]));
            }
        }
        Ok(flow_of)
    }

    fn all_prices(&self) -> Result<Vec<Nanos>> {
        let mut prices = Vec::with_capacity(self.flows.len() * self.cluster.links.len());
        for flow in &self.flows {
            for &link in &self.cluster.links {
                prices.push(transfer_time(
                    self.graph.transfer_cost(flow.tensor),
                    flow.bytes,
                    link,
                )?);
            }
        }
        Ok(prices)
    }

    fn waits(&self, flow_of: &PerTensor<FlowId>) -> Waits {
        let stretches = map_stretches(self.len(), 1 << 14, |tasks| self.waits_of(tasks, flow_of));
        let mut reads = Lists::with_capacity(self.len(), self.graph.num_reads());
        let (mut shape_reads, mut after) = (Vec::new(), Vec::new());
        for stretch in stretches {
            reads.append(&stretch.reads);
            shape_reads.extend(stretch.shape_reads);
            after.extend(stretch.after);
        }
        after.sort_unstable();
        after.dedup();
        Waits {
            readers: reads.transpose(self.flows.len()),
            reads,
            shape_reads: SparseLists::group(shape_reads.iter().copied()),
            after: SparseLists::group(after.iter().copied()),
        }
    }

    fn waits_of(&self, tasks: Range<usize>, flow_of: &PerTensor<FlowId>) -> SomeWaits {
        let (graph, mut waits, mut own) = (self.graph, SomeWaits::default(), Vec::new());
        for block in self.nodes[tasks.clone()].chunks(BLOCK) {
            graph.warm_operands(block);
            warm(block.iter().flat_map(|&node| graph.operands(node)).map(|&t| flow_of[t]));
            for &node in block {
                let task = TaskId::new(tasks.start + waits.reads.len());
                let is_idle = graph.is_folded(node) || self.cost_model.is_skipped(node);
                let follow = |before: NodeId| (task, self.task_of[before]);
                waits.after.extend(graph.ordered_after(node).iter().copied().map(follow));
                for &tensor in graph.operands(node) {
                    let flow = flow_of[tensor];
                    if flow != NO_FLOW && !is_idle && !self.cost_model.is_unmade(tensor) {
                        own.push(flow);
                        continue;
                    }
                    waits.shape_reads.extend((flow != NO_FLOW).then_some((task, flow)));
                    waits.after.extend(graph.producer(tensor).map(follow));
                }
                match own[..] {
                    // Sorting a pair would take a branch that cannot be predicted.
                    [a, b] if a != b => waits.reads.push([a.min(b), a.max(b)]),
                    _ => {
                        own.sort_unstable();
                        waits.reads.push(own.iter().copied().dedup());
                    }
                }
                own.clear();
            }
        }
        waits
    }

    /// Returns the most that the runtime can keep in all.
    fn add_kept(&mut self) -> Result<Bytes> {
        let mut most = Bytes::ZERO;
        for task in self.tasks().filter(|_| self.runtime.runs_stages()) {
            let sizes = self
                .device_classes
                .iter()
                .map(|alike| self.cost_model.kept(self.node(task), alike[0]));
            let (least, greatest) = sizes.minmax().into_option().unwrap_or_default();
            most = Bytes::checked_sum([most, greatest], "The memory of the runtime")?;
            self.least_kept.set(task, least);
            self.demand.bytes[task] = self.demand.bytes[task].saturating_add(least);
        }
        Ok(most)
    }

    fn add_weights(&mut self) -> Result<()> {
        let holders = weight_holders(self.graph).into_iter();
        let reads =
            holders.map(|(weight, node)| (weight, self.task_of[node])).sorted().collect_vec();
        let weights =
            || reads.chunk_by(|a, b| a.0 == b.0).map(|r| (self.graph.known_bytes(r[0].0), r));
        let sizes =
            weights().map(|(bytes, _)| bytes).chain(self.demand.bytes.stored().iter().copied());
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
        self.shares = SparseLists::group(shares.iter().copied());
        Ok(())
    }

    fn add_holds(&mut self) {
        let holds = self.cost_model.holds().iter().map(|hold| {
            let task = self.task_of[hold.node];
            (task, (hold.nbytes, hold.until.map(|node| task.max(self.task_of[node]))))
        });
        self.holds = SparseLists::group(holds);
    }

    fn check_totals(&mut self, most_kept: Bytes) -> Result<()> {
        let greatest =
            |times: &[Nanos]| u128::from(times.iter().copied().max().unwrap_or_default());
        let mut time: u128 = self.tasks().map(|task| greatest(self.demand.times(task))).sum();
        let on_any =
            |of: &dyn Fn(DeviceId) -> Nanos| greatest(&self.cluster.ids().map(of).collect_vec());
        let dispatches: u64 = self.graph.nodes().map(|node| self.cost_model.dispatches(node)).sum();
        time += self.len() as u128 * on_any(&|device| self.cost_model.overhead(device));
        time += u128::from(dispatches) * on_any(&|device| self.cost_model.issue(Nanos(1), device));
        let mut volume = 0;
        for flow in self.flows.ids() {
            let wanted = self.readers[flow].len() + usize::from(self.written_into[flow].is_some());
            let copies = wanted.min(self.cluster.len() - 1) as u128;
            time += copies * greatest(self.prices(flow));
            if self.runtime.runs_stages() {
                let handover =
                    |d: &Vec<DeviceId>| self.cost_model.handover(self.flows[flow].tensor, d[0]);
                time += self.device_classes.iter().map(handover).max().map_or(0, u128::from)
                    * (1 + wanted as u128);
            }
            volume += copies * u128::from(self.volume_of(&self.flows[flow]));
        }
        let is_contended = self.contention.iter().any(|&share| share > 0.0);
        time *= if is_contended { self.cluster.len() as u128 } else { 1 };
        narrow(time, "The total time of the nodes and transfers")?;
        narrow(volume, "The transfer volume")?;
        let sizes =
            self.flows.iter().map(|flow| flow.bytes).chain([self.total_resident, most_kept]);
        let sizes = sizes.chain(self.holds.items().iter().map(|&(bytes, _)| bytes));
        let mut everything =
            u128::from(Bytes::checked_sum(sizes, "The total size of the tensors")?);
        if self.runtime.runs_stages() || self.graph.setting.arena_factor.is_some() {
            let sharers = self.shared_bytes.iter().zip(self.sharers.iter());
            let all = Bytes(everything as u64);
            let slack = self
                .device_classes
                .iter()
                .map(|alike| self.cost_model.arena_slack(all, alike[0]))
                .max();
            everything *= u128::from(batches_in_flight(self.cluster.len()));
            everything += slack.map_or(0, u128::from);
            everything +=
                sharers.map(|(&b, tasks)| u128::from(b) * tasks.len() as u128).sum::<u128>();
        }
        let everything = Bytes::narrow(everything, "The total size of the tensors")?;
        self.memory_may_bind = self.capacity.iter().any(|&capacity| capacity < everything);
        Ok(())
    }

    pub(super) fn find_device_classes(&mut self) {
        (self.device_classes, self.device_class_of) = Default::default();
        let (cluster, demand) = (self.cluster, &self.demand);
        let traits = |d: DeviceId| {
            let device = &cluster.devices[d];
            let pace = (!self.runtime.is_dataflow())
                .then(|| (self.cost_model.overhead(d), device.dispatch_ns, device.is_host()));
            (demand.class_of[d], self.capacity[d], device.overlaps_transfers, pace)
        };
        let are_alike = |a: DeviceId, b: DeviceId| {
            traits(a) == traits(b)
                && demand.sets.iter().all(|set| set.contains(a.index()) == set.contains(b.index()))
                && cluster
                    .ids()
                    .all(|c| c == a || c == b || cluster.link(a, c) == cluster.link(b, c))
        };
        for device in cluster.ids() {
            let known = self.device_classes.iter().position(|alike| are_alike(alike[0], device));
            self.device_class_of.push(known.unwrap_or(self.device_classes.len()));
            match known {
                Some(index) => self.device_classes[index].push(device),
                None => self.device_classes.push(vec![device]),
            }
        }
    }
}

/// Times grow with the kinds of device, and prices with the kinds of link. The rest is the least
/// that a problem, a plan and its check take.
fn check_memory(graph: &Snapshot, speeds: usize, links: usize) -> Result<()> {
    let (nodes, tensors) = (graph.num_nodes(), graph.num_tensors());
    if let Some(size) = unaffordable(nodes * (120 + 16 * speeds) + tensors * (60 + 8 * links)) {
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
    cost_model: &CostModel,
    rules: &Rules,
) -> Result<Demand<TaskId>> {
    // One device of each class.
    let mut distinct: Vec<DeviceId> = Vec::new();
    let mut class_of = Table::default();
    for (device, timer) in cost_model.timers.entries() {
        let cores = |device: DeviceId| cluster.devices[device].cores;
        let is_alike =
            |&other: &DeviceId| cost_model.timers[other] == *timer && cores(other) == cores(device);
        let known = distinct.iter().position(is_alike);
        class_of.push(known.unwrap_or(distinct.len()));
        distinct.extend(known.is_none().then_some(device));
    }
    check_memory(graph, distinct.len(), cluster.links.len())?;
    let time = match cost_model.uniform_times() {
        Some(times) if distinct.len() == 1 => {
            graph.order().iter().map(|node| times[node.index()]).collect()
        }
        _ => {
            let mut time = Vec::with_capacity(graph.num_nodes() * distinct.len());
            for node in graph.nodes() {
                for &device in &distinct {
                    time.push(cost_model.time(node, device)?);
                }
            }
            let row = |node: &NodeId| &time[node.index() * distinct.len()..][..distinct.len()];
            graph.order().iter().flat_map(row).copied().collect()
        }
    };
    Ok(Demand {
        class_of,
        classes: distinct.len(),
        count: graph.num_nodes(),
        time,
        bytes: graph.order().iter().map(|&node| graph.resident_bytes(node)).collect(),
        allowed: graph
            .order()
            .iter()
            .map(|&node| rules.allowed[node])
            .take_while(|_| !rules.sets.is_trivial())
            .collect(),
        sets: rules.sets.clone(),
    })
}
