//! From groups and layouts to a program. O(devices × (nodes + reads)).
//!
//! A group has the inputs that it reads on all its devices. What it needs of an earlier group is
//! sent whole to each. Those, and what it hands on, stay in memory to the end.

use rustc_hash::FxHashMap;

use super::*;
use crate::graph::PerTensor;
use crate::model::{Action, Buffer, BufferId, Problem, Resource, Work};
use crate::tables::Table;

/// A tensor in one layout, with a buffer on each device of a group.
struct Value {
    layout: Layout,
    buffers: Range<usize>,
    /// The value that it is a view of, and how many reads and views it still has to serve.
    within: Option<usize>,
    uses: u32,
}

struct Lowering<'a, F> {
    problem: &'a Problem<'a>,
    group: &'a Group,
    emit: F,
    action: Action,
    values: Vec<Value>,
    /// Each tensor's value in this group, and in the one that made it, with that one's devices.
    current: FxHashMap<TensorId, usize>,
    origins: FxHashMap<TensorId, (usize, &'a [DeviceId])>,
    /// How often this group reads each tensor, and once more if it must keep it.
    uses: PerTensor<u32>,
    previous: Option<NodeId>,
}

impl Problem<'_> {
    /// Calls `emit` with each action. What none of these groups makes is taken for an input.
    pub fn lower_sharded(
        &self,
        groups: &[Group],
        emit: impl FnMut(&Action) -> Result<()>,
    ) -> Result<()> {
        let Some(group) = groups.first() else { return Ok(()) };
        let (action, values, current, origins, uses) = Default::default();
        let mut lowering = Lowering {
            problem: self,
            group,
            emit,
            action,
            values,
            current,
            origins,
            uses,
            previous: None,
        };
        groups.iter().try_for_each(|group| lowering.run(group))
    }

    /// Whether each tensor is an output, or is read after these steps.
    pub fn outlasts(&self, steps: &Range<usize>) -> PerTensor<bool> {
        let (graph, mut outlasts) = (self.graph, Table::filled(self.graph.num_tensors(), false));
        let later = graph.order()[steps.end..].iter().flat_map(|&node| graph.data_operands(node));
        later.copied().chain(graph.outputs()).for_each(|tensor| outlasts[tensor] = true);
        outlasts
    }
}

impl<'a, F: FnMut(&Action) -> Result<()>> Lowering<'a, F> {
    fn run(&mut self, group: &'a Group) -> Result<()> {
        let graph = self.problem.graph;
        let nodes = &graph.order()[group.steps.clone()];
        let reads = || nodes.iter().flat_map(|&node| graph.data_operands(node)).copied();
        (self.group, self.uses) = (group, self.problem.outlasts(&group.steps).map(|&is| is.into()));
        self.current.clear();
        reads().for_each(|tensor| self.uses[tensor] += 1);
        for tensor in reads().filter(|&tensor| !graph.is_stored(tensor)) {
            let step = graph.producer(tensor).map(|node| self.problem.task_of[node].index());
            let is_own = step.is_some_and(|step| group.steps.contains(&step));
            if !is_own && !self.current.contains_key(&tensor) {
                self.receive(tensor)?;
            }
        }
        nodes.iter().try_for_each(|&node| self.compute(node))
    }

    fn receive(&mut self, tensor: TensorId) -> Result<()> {
        let (cluster, meter) = (self.problem.cluster, &self.problem.meter);
        self.action.reset(Work::Start, Nanos::ZERO);
        let value = self.make(tensor, Layout::Whole, None, self.uses[tensor] + 1);
        self.current.insert(tensor, value);
        let Some(&(origin, senders)) = self.origins.get(&tensor) else {
            return (self.emit)(&self.action);
        };
        for (rank, copy) in std::mem::take(&mut self.action.makes).into_iter().enumerate() {
            let (source, destination) = (senders[rank % senders.len()], copy.device);
            let link = cluster.links[cluster.link(source, destination)];
            let explicit = self.problem.graph.transfer_cost(tensor);
            let time = crate::model::transfer_time(explicit, meter.bytes(tensor), link)?;
            self.action.reset(Work::Send { tensor, source, destination }, time);
            self.action.resources.extend([source, destination].map(Resource::Device));
            self.action.resources.push(Resource::link(cluster, source, destination));
            let original = self.values[origin].buffers.start + rank % senders.len();
            self.action.reads.push(BufferId::new(original));
            self.action.makes.push(copy);
            self.action.writes.push(copy.id);
            (self.emit)(&self.action)?;
        }
        Ok(())
    }

    fn compute(&mut self, node: NodeId) -> Result<()> {
        let (graph, group) = (self.problem.graph, self.group);
        let layouts = group.layouts(graph, node);
        let (needed, made) = layouts.split_at(graph.operands(node).len());
        let mut operands = Vec::new();
        for (&tensor, need) in graph.data_operands(node).iter().zip(needed) {
            if let Some(&value) = self.current.get(&tensor) {
                operands.push((tensor, self.convert(tensor, value, need, 1)?));
            }
        }
        let time = self.problem.meter.shared_time(node, &layouts, &group.devices)?;
        self.begin(Work::Compute(node, group.devices[0]), time);
        self.action.after.extend(self.previous.replace(node));
        let mut results = Vec::new();
        for (&tensor, layout) in graph.results(node).iter().zip(made) {
            if !graph.is_static(tensor) {
                let base = operands.iter().find(|(other, _)| Some(*other) == graph.base(tensor));
                results.push((tensor, self.make(tensor, layout.clone(), base.map(|b| b.1), 1)));
            }
        }
        operands.iter().for_each(|&(_, value)| self.read(value));
        // What nothing needs is freed at once.
        for (_, value) in
            results.extract_if(.., |(tensor, _)| self.uses[*tensor] == 0).collect_vec()
        {
            self.release(value);
        }
        (self.emit)(&self.action)?;
        for (tensor, value) in results {
            let value = self.convert(tensor, value, group.held(tensor), self.uses[tensor])?;
            self.current.insert(tensor, value);
            self.origins.insert(tensor, (value, &group.devices));
        }
        Ok(())
    }

    /// Trades one use of the value for so many `uses` of one that serves as `to`.
    fn convert(&mut self, tensor: TensorId, value: usize, to: &Layout, uses: u32) -> Result<usize> {
        let (from, devices) = (&self.values[value].layout, &self.group.devices);
        let Some((kind, layout)) = Collective::between(from, to) else {
            self.values[value].uses += uses - 1;
            return Ok(value);
        };
        let nbytes = self.problem.meter.padded(tensor, [from, &layout], devices.len());
        let time = self.problem.cluster.collective_time(kind, devices, nbytes)?;
        self.begin(Work::Collective(kind, tensor), time);
        self.action.layout = layout.clone();
        let converted = self.make(tensor, layout, None, uses);
        self.read(value);
        (self.emit)(&self.action).map(|()| converted)
    }

    fn begin(&mut self, work: Work, time: Nanos) {
        let (problem, devices) = (self.problem, &self.group.devices);
        self.action.reset(work, time);
        self.action.issue = problem.meter.shared_issue(time, devices);
        self.action.resources.extend(devices.iter().copied().map(Resource::Device));
        let is_host = |&device: &DeviceId| problem.cluster.devices[device].is_host();
        if problem.runtime.is_eager && devices.iter().any(is_host) {
            self.action.resources.push(Resource::Host);
        }
    }

    fn make(&mut self, tensor: TensorId, layout: Layout, base: Option<usize>, uses: u32) -> usize {
        let first = self.values.last().map_or(0, |value| value.buffers.end);
        let is_view = matches!(self.action.work, Work::Compute(..))
            && self.problem.graph.base(tensor).is_some();
        let nbytes = if is_view { Bytes::ZERO } else { self.problem.meter.bytes(tensor) };
        for (rank, &device) in self.group.devices.iter().enumerate() {
            let (id, bytes) = (BufferId::new(first + rank), layout.part_of(nbytes, rank));
            let within = base.map(|base| BufferId::new(self.values[base].buffers.start + rank));
            self.action.makes.push(Buffer { id, tensor, device, bytes, within });
            self.action.writes.push(id);
        }
        base.into_iter().for_each(|base| self.values[base].uses += 1);
        let buffers = first..first + self.group.devices.len();
        self.values.push(Value { layout, buffers, within: base, uses });
        self.values.len() - 1
    }

    fn read(&mut self, value: usize) {
        self.action.reads.extend(self.values[value].buffers.clone().map(BufferId::new));
        self.release(value);
    }

    /// Ends one use of the value. The last one frees it, which ends a use of its base.
    fn release(&mut self, value: usize) {
        let mut next = Some(value);
        while let Some(value) = next.map(|at| &mut self.values[at]) {
            value.uses -= 1;
            if value.uses > 0 {
                return;
            }
            self.action.frees.extend(value.buffers.clone().map(BufferId::new));
            next = value.within;
        }
    }
}
