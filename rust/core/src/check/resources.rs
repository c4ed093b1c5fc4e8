//! What a runtime adds to the flow of values: stages, the host, and links that carry one thing.

use std::fmt::Display;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::Checker;
use crate::graph::{NodeId, TensorId};
use crate::model::{Action, BufferId, DeviceId, Resource, hops};
use crate::plan::Transfer;
use crate::units::Nanos;
use crate::{Result, bail};

/// The stage that is running.
pub(super) struct OpenStage {
    device: DeviceId,
    start: Nanos,
    overhead: Nanos,
    /// The buffers that it has written, and the tensors that it has read from outside.
    results: Vec<BufferId>,
    handed: FxHashSet<TensorId>,
}

impl Checker<'_> {
    /// The device, and the host if that is the same thing, do nothing else for this time.
    #[inline]
    fn occupy(&mut self, device: DeviceId, start: Nanos, time: Nanos) -> bool {
        let is_host = self.runtime.is_eager
            && self.groups.ranks(&device).iter().any(|&rank| self.cluster.devices[rank].is_host());
        let was_free = start >= self.totals[device].free_at && (!is_host || start >= self.host);
        self.totals[device].free_at = start + time;
        self.host = if is_host { start + time } else { self.host };
        was_free
    }

    pub(super) fn open(&mut self, action: Action, start: Nanos, device: DeviceId) -> Result<()> {
        let (overhead, name) = (action.time, &self.cluster.devices[device]);
        let can_open = self.runtime.runs_stages() && self.stage.is_none();
        require!(can_open, "A stage on {name} opens where its runtime would open none.");
        require!(self.occupy(device, start, overhead), "A stage starts while {name} is busy.");
        self.totals[device].overheads += overhead;
        self.totals[device].has_stage = true;
        let (results, handed) = Default::default();
        self.stage = Some(OpenStage { device, start, overhead, results, handed });
        self.stage_ends.push(Nanos::MAX);
        Ok(())
    }

    /// Only now can anything outside the stage have its results.
    pub(super) fn close(&mut self, action: Action, device: DeviceId) -> Result<()> {
        let Some(mut stage) = self.stage.take().filter(|stage| stage.device == device) else {
            bail!(InvalidPlan, "A stage ends that never began.");
        };
        let given = action.writes.iter().filter_map(|&id| self.buffers[id]);
        stage.handed.extend(given.map(|held| held.tensor));
        let handovers = stage.handed.iter().map(|&tensor| self.cost_model.handover(tensor, device));
        let overhead = self.cost_model.overhead(device) + handovers.sum::<Nanos>();
        require!(stage.overhead == overhead, "A stage does not take its overhead of {overhead}.");
        let end = self.totals[device].free_at;
        for id in stage.results {
            self.buffers[id].iter_mut().for_each(|held| held.write(end));
        }
        self.stage_ends.last_mut().into_iter().for_each(|last| *last = end);
        self.tallies[device].end_stage();
        Ok(())
    }

    /// Checks that the node's turn has come, on its device, on the host and in its stage.
    #[inline(always)]
    pub(super) fn take_turn(
        &mut self,
        action: Action,
        start: Nanos,
        node: NodeId,
        device: DeviceId,
    ) -> Result<()> {
        let graph = self.graph;
        let name = || graph.node_name(node);
        require!(
            !self.runtime.keeps_program_order() || graph.order()[self.step - 1] == node,
            "'{}' is out of program order, which the {} runtime keeps.",
            name(),
            self.runtime.name
        );
        if self.is_sharded && self.step > 1 {
            let ready = self.finishes[graph.order()[self.step - 2]];
            require!(start >= ready, "'{}' starts before the node before it has ended.", name());
        }
        if self.cluster.devices[device].cores > 1 {
            return self.take_cores(node, device, start, action.time);
        }
        // Such a node is worked out wherever it is needed.
        let is_passive = action.resources.is_empty() && action.time.is_zero();
        if !self.runtime.is_dataflow() && is_passive && graph.is_folded(node) {
            return Ok(());
        }
        self.launch(start, action.time, device, self.cost_model.dispatches(node), name)?;
        if self.runtime.runs_stages() {
            self.join_stage(action.reads, action.writes, node, device)
        } else {
            Ok(())
        }
    }

    fn join_stage(
        &mut self,
        reads: &[BufferId],
        writes: &[BufferId],
        node: NodeId,
        device: DeviceId,
    ) -> Result<()> {
        let graph = self.graph;
        let name = || graph.node_name(node);
        let Some(stage) = self.stage.as_mut().filter(|stage| stage.device == device) else {
            bail!(InvalidPlan, "'{}' runs outside any stage of its device.", name());
        };
        let number = self.stage_ends.len();
        self.stage_of.set(node, number);
        let is_own = |before: Option<NodeId>| before.is_some_and(|n| self.stage_of[n] == number);
        let operands = reads.iter().filter_map(|&id| self.buffers[id]);
        let arrivals = operands.filter(|held| !is_own(graph.producer(held.tensor)));
        stage.results.extend(writes);
        stage.handed.extend(arrivals.clone().map(|held| held.tensor));
        let earlier = graph.predecessors(node).map(|before| self.stage_of[before]);
        let ends = earlier.filter(|&n| 0 < n && n < number).map(|n| self.stage_ends[n - 1]);
        require!(
            arrivals
                .filter_map(|held| held.written())
                .chain(ends)
                .all(|ready| ready <= stage.start),
            "The stage of '{}' starts before all its inputs are there.",
            name()
        );
        Ok(())
    }

    /// A kernel must have been issued, and its device must be free.
    #[inline(always)]
    pub(super) fn launch<Name: Display>(
        &mut self,
        start: Nanos,
        time: Nanos,
        device: DeviceId,
        dispatches: u64,
        name: impl Fn() -> Name,
    ) -> Result<()> {
        if self.runtime.is_eager {
            let issue = self.cost_model.shared_issue(time, self.groups.ranks(&device)) * dispatches;
            self.host += issue;
            self.totals[device].issuing += issue;
            let is_issued = issue.is_zero() || start >= self.host;
            require!(is_issued, "'{}' starts before it is issued.", name());
        }
        require!(self.occupy(device, start, time), "'{}' starts on a busy device.", name());
        Ok(())
    }

    /// A link or a bus carries one thing at a time. Returns the time of its sends so far.
    pub(super) fn use_wire<Name: Display>(
        &mut self,
        wire: Resource,
        start: Nanos,
        time: Nanos,
        name: impl Fn() -> Name,
    ) -> Result<&mut Nanos> {
        let (free_at, sending) = self.links.entry(wire).or_default();
        require!(start >= *free_at, "'{}' is sent over a busy link.", name());
        *free_at = start + time;
        Ok(sending)
    }

    /// Checks that the link is free, and in program order both its ends too.
    pub(super) fn carry(&mut self, transfer: Transfer) -> Result<()> {
        let Transfer { tensor, source, destination, start_ns, time_ns } = transfer;
        let name = self.graph.tensor_name(tensor);
        require!(self.stage.is_none(), "'{name}' is sent in the middle of a stage.");
        let Self { cluster, groups, .. } = *self;
        let wire = |(a, b): (DeviceId, DeviceId)| match cluster.links[cluster.link(a, b)].bus {
            Some(bus) => Resource::Bus(bus),
            None => Resource::Link(a.min(b), a.max(b)),
        };
        let wires = hops(groups.ranks(&source), groups.ranks(&destination)).map(wire);
        for wire in wires.sorted_unstable().dedup() {
            *self.use_wire(wire, start_ns, time_ns, || &name)? += time_ns;
        }
        if self.runtime.keeps_program_order() {
            let host = self.host;
            for end in [source, destination] {
                // Both ends may be the host.
                let taken = std::mem::replace(&mut self.host, host);
                require!(
                    self.occupy(end, start_ns, time_ns),
                    "'{name}' is copied while an end is busy."
                );
                self.host = self.host.max(taken);
            }
        }
        Ok(())
    }
}
