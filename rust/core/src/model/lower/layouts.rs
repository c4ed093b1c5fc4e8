//! What tensor parallelism adds to a program: a layout for each buffer, and the collectives that
//! turn one layout into another. A sharded plan's nodes run one after another, even across groups.

use itertools::Itertools;

use super::*;
use crate::graph::{Layout, NodeId, TensorId};

#[derive(Default)]
pub(super) struct Sharded {
    /// The layout of each live buffer, and what the ranks after the first hold of it.
    live: Table<BufferId, (Layout, Vec<(DeviceId, Bytes)>)>,
    /// The buffers that the next node reads, in the layouts that it needs.
    operands: Vec<(FlowId, BufferId)>,
    /// The layouts in which the current action makes its tensors.
    results: Vec<(TensorId, Layout)>,
    previous: Option<NodeId>,
}

impl Sharded {
    pub fn operand(&self, flow: FlowId) -> Option<BufferId> {
        self.operands.iter().find(|operand| operand.0 == flow).map(|operand| operand.1)
    }

    pub fn free(&mut self, buffer: BufferId, action: &mut Draft) {
        action.returns.append(&mut self.live[buffer].1);
    }
}

impl<E, F: FnMut(&mut Block) -> Result<(), E>> Lowering<'_, F> {
    fn sharded(&mut self) -> &mut Sharded {
        self.sharded.get_or_insert_default()
    }

    /// Converts the task's operands, runs it, and converts its results to their held layouts.
    pub(super) fn compute_sharded(&mut self, task: TaskId) -> Result<(), E> {
        let (problem, device, alone) = (self.problem, self.devices[task], Group::default());
        let (graph, node) = (problem.graph, problem.node(task));
        let group = problem.groups.led_by(device).unwrap_or(&alone);
        let mut needed = group.layouts(graph, node);
        let made = needed.split_off(graph.operands(node).len());
        for &flow in &problem.reads[task] {
            let (original, local) = (self.originals[flow], self.buffer_on(flow, device));
            if local != original {
                self.release(original);
            }
            let places =
                graph.operands(node).iter().positions(|&t| t == problem.flows[flow].tensor);
            self.slots[local].uses += places.clone().count() as u32 - 1;
            for place in places {
                let operand = self.convert(flow, local, &needed[place], 1)?;
                self.sharded().operands.push((flow, operand));
            }
        }
        self.sharded().results = graph.results(node).iter().copied().zip(made).collect();
        self.compute(task);
        let previous = self.sharded().previous.replace(node);
        self.block.draft.after.extend(previous);
        let is_live = |&flow: &FlowId| !self.block.frees().contains(&self.originals[flow]);
        let live = problem.makes(task).filter(is_live).collect_vec();
        self.emit()?;
        self.sharded().results.clear();
        for flow in live {
            let (result, held) = (self.originals[flow], group.held(problem.flows[flow].tensor));
            let uses = std::mem::replace(&mut self.slots[result].uses, 1);
            self.originals[flow] = self.convert(flow, result, held, uses)?;
        }
        Ok(())
    }

    pub(super) fn read_converted(&mut self) {
        for (_, operand) in std::mem::take(&mut self.sharded().operands) {
            self.block.draft.reads.push(operand);
            self.release(operand);
        }
    }

    /// Trades one use of the buffer for so many `uses` of one that serves as `to`.
    fn convert(
        &mut self,
        flow: FlowId,
        from: BufferId,
        to: &Layout,
        uses: u32,
    ) -> Result<BufferId, E> {
        let (problem, device) = (self.problem, self.slots[from].device);
        let (Flow { tensor, bytes, .. }, ranks) =
            (problem.flows[flow], problem.groups.ranks(&device));
        let before = &self.sharded().live[from].0;
        let Some((kind, after)) = Collective::between(before, to) else {
            self.slots[from].uses += uses - 1;
            return Ok(from);
        };
        let nbytes = problem.cost_model.padded(tensor, [before, &after], ranks.len());
        let time = problem.cluster.collective_time(kind, ranks, nbytes);
        self.block.begin(Work::Collective(kind, tensor, device), time);
        self.block.draft.issue = problem.cost_model.shared_issue(time, ranks);
        self.occupy(device);
        self.block.draft.resources.extend(problem.cluster.ring(ranks));
        self.sharded().results.push((tensor, after));
        let converted = self.make(flow, device, bytes, None, uses);
        self.sharded().results.clear();
        self.block.draft.reads.push(from);
        self.block.draft.writes.push(converted);
        self.release(from);
        self.emit().map(|()| converted)
    }

    /// Divides the buffer that has just been made among the ranks of its group.
    pub(super) fn lay_out(&mut self) {
        let (problem, Some(sharded)) = (self.problem, &mut self.sharded) else { return };
        let Some(buffer) = self.block.draft.makes.last_mut() else { return };
        let Buffer { id, tensor, device, bytes, .. } = *buffer;
        let made = sharded.results.iter().find(|result| result.0 == tensor).map(|result| &result.1);
        // A state arrives as it is held. Inputs, and what another group sends, are replicated.
        let group = problem.groups.led_by(device).filter(|_| self.block.draft.work == Work::Start);
        let layout = made.or(group.map(|group| group.held(tensor))).cloned().unwrap_or_default();
        let others = problem.groups.ranks(&device).iter().enumerate().skip(1);
        let parts = others.map(|(rank, &other)| (other, layout.part_of(bytes, rank))).collect_vec();
        buffer.bytes = layout.part_of(bytes, 0);
        self.block.draft.takes.extend(&parts);
        if layout != Layout::Replicate {
            self.block.draft.layouts.push((id, layout.clone()));
        }
        sharded.live.put(id, (layout, parts));
    }
}
