//! The layouts of a sharded program: what each node needs and makes, and what each collective does.

use super::Checker;
use super::replay::Held;
use crate::graph::{Layout, NodeId, TensorId};
use crate::model::{Action, Buffer, BufferId, Collective, DeviceId, Group};
use crate::units::{Bytes, Nanos};
use crate::{Result, bail};

fn describe(layout: &Layout) -> String {
    match layout {
        Layout::Replicate => "replicated".into(),
        Layout::Partial => "a partial sum".into(),
        Layout::Shard(axis, split) => format!("sharded in axis {axis} at {:?}", split.ends),
    }
}

impl Checker<'_> {
    pub(super) fn layout(&self, buffer: BufferId) -> &Layout {
        self.layouts.get(&buffer).map_or(&Layout::Replicate, |(layout, _)| layout)
    }

    /// Notes a new buffer's layout, and gives the other ranks their parts of the tensor's `size`.
    /// Returns the leader's part.
    pub(super) fn lay_out(
        &mut self,
        stated: &[(BufferId, Layout)],
        buffer: Buffer,
        size: Bytes,
        start: Nanos,
    ) -> Bytes {
        let stated = stated.iter().find(|(id, _)| *id == buffer.id);
        let layout = stated.map_or(Layout::Replicate, |(_, layout)| layout.clone());
        for (rank, &device) in self.groups.ranks(&buffer.device).iter().enumerate().skip(1) {
            self.tallies[device].take(start, layout.part_of(size, rank));
        }
        let own = layout.part_of(size, 0);
        self.layouts.insert(buffer.id, (layout, size));
        own
    }

    /// The other ranks free their parts of the buffer.
    pub(super) fn free_parts(&mut self, id: BufferId, held: Held) {
        let Some((layout, size)) = self.layouts.remove(&id) else { return };
        for (rank, &device) in self.groups.ranks(&held.device()).iter().enumerate().skip(1) {
            self.tallies[device].give_back(held.last_use, layout.part_of(size, rank));
        }
    }

    /// A replicated tensor serves for any layout.
    pub(super) fn require_serves(
        &self,
        tensor: TensorId,
        held: &Layout,
        need: &Layout,
    ) -> Result<()> {
        require!(
            held == need || *held == Layout::Replicate,
            "'{}' is {}, but is read as {}.",
            self.graph.tensor_name(tensor),
            describe(held),
            describe(need)
        );
        Ok(())
    }

    pub(super) fn require_made(
        &self,
        tensor: TensorId,
        buffer: BufferId,
        layout: &Layout,
    ) -> Result<()> {
        require!(
            self.layout(buffer) == layout,
            "'{}' is {}, but its buffer says that it is {}.",
            self.graph.tensor_name(tensor),
            describe(layout),
            describe(self.layout(buffer))
        );
        Ok(())
    }

    /// Checks the layouts of what the node reads and writes, and returns the group's time for it.
    pub(super) fn compute_sharded(
        &self,
        reads: &[BufferId],
        writes: &[BufferId],
        node: NodeId,
        group: &Group,
    ) -> Result<Nanos> {
        let (graph, layouts) = (self.graph, group.layouts(self.graph, node));
        let (needed, made) = layouts.split_at(graph.operands(node).len());
        let holding = |buffers: &[BufferId], tensor: TensorId| -> Vec<BufferId> {
            let holds = |id: &BufferId| self.buffers[*id].is_some_and(|h| h.tensor == tensor);
            buffers.iter().copied().filter(holds).collect()
        };
        for (&tensor, need) in graph.operands(node).iter().zip(needed) {
            if graph.is_stored(tensor) {
                let is_given = graph.is_static(tensor) && graph.producer(tensor).is_none();
                let is_here = is_given || self.home(tensor) == Some(group.leader());
                require!(is_here, "'{}' stays in another group.", graph.tensor_name(tensor));
                self.require_serves(tensor, group.held(tensor), need)?;
            }
            let buffers = holding(reads, tensor).into_iter();
            let outcomes = buffers.map(|id| self.require_serves(tensor, self.layout(id), need));
            outcomes.reduce(Result::or).transpose()?;
        }
        for (&tensor, layout) in graph.results(node).iter().zip(made) {
            match holding(writes, tensor)[..] {
                [buffer] => self.require_made(tensor, buffer, layout)?,
                _ => self.require_serves(tensor, layout, group.held(tensor))?,
            }
        }
        self.cost_model.shared_time(node, &layouts, group.ranks())
    }

    pub(super) fn exchange(
        &mut self,
        action: Action,
        start: Nanos,
        (kind, tensor, leader): (Collective, TensorId, DeviceId),
    ) -> Result<()> {
        let (graph, cluster) = (self.graph, self.cluster);
        let name = || graph.tensor_name(tensor);
        let (Some(group), &[from], &[into]) =
            (self.groups.sharded_at(leader), action.reads, action.writes)
        else {
            bail!(InvalidPlan, "A collective on '{}' needs a group and two buffers.", name());
        };
        let (source, result) = (self.read(from, leader, start)?, *self.held(into)?);
        require!(
            (source, result.tensor, result.device()) == (tensor, tensor, leader),
            "A collective on '{}' is not between buffers for it.",
            name()
        );
        let (before, after) = (self.layout(from), self.layout(into));
        let does_it = match (kind, before, after) {
            (Collective::AllReduce, Layout::Partial, Layout::Replicate)
            | (Collective::ReduceScatter, Layout::Partial, Layout::Shard(..))
            | (Collective::AllGather, Layout::Shard(..), Layout::Replicate) => true,
            (Collective::AllToAll, Layout::Shard(a, _), Layout::Shard(b, _)) => a != b,
            _ => false,
        };
        require!(
            does_it,
            "'{}' is {}, which {kind:?} does not leave {}.",
            name(),
            describe(before),
            describe(after)
        );
        let nbytes = self.cost_model.padded(tensor, [before, after], group.ranks().len());
        let time = cluster.collective_time(kind, group.ranks(), nbytes);
        require!(action.time == time, "A collective does not last the {time} that it takes.");
        self.launch(start, time, leader, 1, name)?;
        for wire in cluster.ring(group.ranks()) {
            self.use_wire(wire, start, time, name)?;
        }
        self.totals[leader].exchanging += time;
        self.sent.0 += u128::from(graph.known_bytes(tensor));
        Ok(())
    }

    /// Outputs must be left replicated, and what is written into a state must be laid out like it.
    pub(super) fn check_final_layouts(&self) -> Result<()> {
        let graph = self.graph;
        for (id, tensor) in
            self.buffers.entries().filter_map(|(id, &held)| Some((id, held?.tensor)))
        {
            if graph.is_output(tensor) {
                self.require_serves(tensor, self.layout(id), &Layout::Replicate)?;
            }
        }
        for group in &self.groups.0 {
            for tensor in graph.outputs().filter(|&tensor| graph.is_stored(tensor)) {
                self.require_serves(tensor, group.held(tensor), &Layout::Replicate)?;
            }
            for &(state, result) in &graph.execution().writes {
                self.require_serves(result, group.held(result), group.held(state))?;
            }
        }
        Ok(())
    }
}
