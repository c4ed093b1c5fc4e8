//! Making a problem's tables. It checks that all times together, and all sizes together, fit in
//! 63 bits, so no search needs checked arithmetic.

use itertools::Itertools;

use super::*;
use crate::constraints::Rules;
use crate::graph::PerTensor;
use crate::limits::unaffordable;
use crate::runtime::Runtime;
use crate::tables::inverse;
use crate::units::narrow;
use crate::{Result, bail};

impl<'a> Problem<'a> {
    pub fn new(
        graph: &'a Snapshot,
        cluster: &'a Cluster,
        rules: Rules,
        runtime: Runtime,
        max_stages: Option<usize>,
    ) -> Result<Self> {
        let cost_model = CostModel::new(graph, cluster, runtime)?;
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
            max_stages,
            capacity: cluster.devices.map(|device| device.capacity.unwrap_or(Bytes::MAX)),
            device_classes: Vec::new(),
            device_class_of: Table::default(),
            task_of,
            demand: task_demand(graph, cluster, &cost_model, &rules)?,
            contention: cluster.ids().map(|device| cost_model.contention(device)).collect(),
            cost_model,
            leader,
            after: Lists::with_capacity(graph.num_nodes(), 0),
            flows: Table::with_capacity(graph.num_tensors()),
            num_inputs: 0,
            makes: Lists::with_capacity(graph.num_nodes(), graph.num_tensors()),
            reads: Lists::with_capacity(graph.num_nodes(), graph.earlier().items().len()),
            readers: Lists::default(),
            shape_reads: Lists::with_capacity(graph.num_nodes(), 0),
            shape_read_counts: Column::default(),
            prices: Vec::new(),
            written_into: Column::default(),
            holds: Lists::default(),
            least_kept: Column::default(),
            groups: Groups::default(),
            copies: cluster.per_device(1),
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
        problem.find_device_classes();
        let most_kept = problem.add_kept()?;
        problem.add_weights()?;
        problem.add_holds();
        problem.check_totals(most_kept)?;
        problem.times_are_given = problem.device_classes.iter().all(|alike| {
            let timer = &problem.cost_model.timers[alike[0]];
            graph.nodes().all(|node| timer.source(graph, node).0 == TimeSource::Given)
        });
        Ok(problem)
    }

    fn add_flows(&mut self, rules: &Rules) -> Result<PerTensor<Option<FlowId>>> {
        let (graph, unit) = (self.graph, VolumeUnit::of(self.graph));
        let cost_model = &self.cost_model;
        let flow = |tensor, source, origin| Flow {
            tensor,
            source,
            origin,
            base: None,
            is_kept: graph.producer(tensor).is_none() || graph.is_output(tensor),
            is_counted_apart: cost_model.is_counted_apart(tensor),
            bytes: cost_model.bytes(tensor),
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
        self.prices.reserve(self.flows.len() * self.cluster.links.len());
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

    /// Sorts what each task waits for into reads, reads of a shape, and mere order.
    fn add_reads(&mut self, flow_of: &PerTensor<Option<FlowId>>) {
        let graph = self.graph;
        let (mut reads, mut shape_reads, mut after) = (Vec::new(), Vec::new(), Vec::new());
        for node in graph.walk() {
            let is_idle = graph.is_folded(node) || self.cost_model.is_skipped(node);
            after.extend(graph.ordered_after(node).iter().map(|&before| self.task_of[before]));
            for &tensor in graph.operands(node) {
                match (flow_of[tensor], is_idle || self.cost_model.is_unmade(tensor)) {
                    (Some(flow), false) => {
                        reads.push(flow);
                        continue;
                    }
                    (Some(flow), true) => {
                        shape_reads.push(flow);
                        self.shape_read_counts.set(flow, self.shape_read_counts[flow] + 1);
                    }
                    (None, _) => {}
                }
                after.extend(graph.producer(tensor).map(|before| self.task_of[before]));
            }
            reads.sort_unstable();
            after.sort_unstable();
            self.reads.push(reads.drain(..).dedup());
            self.shape_reads.push(shape_reads.drain(..));
            self.after.push(after.drain(..).dedup());
        }
        self.readers = self.reads.transpose(self.flows.len());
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
        let holds = self.cost_model.holds().iter().map(|hold| {
            let task = self.task_of[hold.node];
            (task, (hold.nbytes, hold.until.map(|node| task.max(self.task_of[node]))))
        });
        if holds.len() > 0 {
            self.holds = Lists::group(self.len(), holds);
        }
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
            let handover =
                |d: &Vec<DeviceId>| self.cost_model.handover(self.flows[flow].tensor, d[0]);
            time += self.device_classes.iter().map(handover).max().map_or(0, u128::from)
                * (1 + wanted as u128);
            volume += copies * u128::from(self.flows[flow].volume);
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
    cost_model: &CostModel,
    rules: &Rules,
) -> Result<Demand<TaskId>> {
    // One device of each class.
    let mut distinct: Vec<DeviceId> = Vec::new();
    let mut class_of = Table::default();
    for (device, timer) in cost_model.timers.entries() {
        let known = distinct.iter().position(|&other| cost_model.timers[other] == *timer);
        class_of.push(known.unwrap_or(distinct.len()));
        distinct.extend(known.is_none().then_some(device));
    }
    check_memory(graph, distinct.len(), cluster.links.len())?;
    let mut time = Vec::with_capacity(graph.num_nodes() * distinct.len());
    for node in graph.nodes() {
        for &device in &distinct {
            time.push(cost_model.time(node, device)?);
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
