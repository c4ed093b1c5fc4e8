//! Replaying a sharded program. Each buffer's layout is followed along with its tensor, so a partial
//! sum or a slice that is read as anything else is caught.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::graph::{Layout, NodeId, PerNode, Snapshot, TensorId};
use crate::job::Job;
use crate::model::{
    Action, Buffer, BufferId, Cluster, Collective, DeviceId, Group, Meter, PerDevice, Work,
    transfer_time,
};
use crate::plan::{Claims, Figures, Objective};
use crate::units::{Bytes, Nanos};
use crate::{Result, error};

struct Held {
    buffer: Buffer,
    layout: Layout,
    written: Nanos,
    views: usize,
}

/// What the actions so far add up to on one device.
#[derive(Clone, Default)]
struct Totals {
    free_at: Nanos,
    occupied: Nanos,
    issuing: Nanos,
    resident: Bytes,
    used: Bytes,
    peak: Bytes,
}

/// Give it groups that [`super::check_groups`] has passed, then every action with
/// [`Self::replay`], and at last the plan's figures with [`Self::finish`].
pub struct LayoutChecker<'a> {
    graph: &'a Snapshot,
    cluster: &'a Cluster,
    meter: Meter<'a>,
    groups: &'a [Group],
    group_of: PerNode<usize>,
    buffers: FxHashMap<BufferId, Held>,
    totals: PerDevice<Totals>,
    /// The stored tensors that each group reads.
    stored: Vec<(TensorId, usize)>,
    /// When each step ran.
    spans: Vec<(Nanos, Nanos)>,
    host: Nanos,
}

fn describe(layout: &Layout) -> String {
    match layout {
        Layout::Whole => "whole".into(),
        Layout::Partial => "a partial sum".into(),
        Layout::Cut(axis, split) => format!("cut in axis {axis} at {:?}", split.ends),
    }
}

impl<'a> LayoutChecker<'a> {
    pub fn new(job: Job<'a>, groups: &'a [Group], group_of: PerNode<usize>) -> Result<Self> {
        let Job { graph, cluster, runtime, .. } = job;
        let (meter, totals) =
            (Meter::new(graph, cluster, runtime)?, cluster.per_device(Totals::default()));
        let (buffers, stored, spans, host) = Default::default();
        Ok(Self { graph, cluster, meter, groups, group_of, buffers, totals, stored, spans, host })
    }

    pub fn replay(&mut self, action: &Action, start: Nanos) -> Result<()> {
        let graph = self.graph;
        for id in &action.reads {
            let is_ready = self.buffers.get(id).is_some_and(|held| held.written <= start);
            require!(is_ready, "The program reads a buffer that is freed, or not yet written.");
        }
        match action.work {
            Work::Compute(node, _) => self.compute(action, start, node)?,
            Work::Collective(kind, tensor) => self.exchange(action, start, kind, tensor)?,
            Work::Send { tensor, source, destination } => {
                self.require_read(action, tensor, &Layout::Whole, &[source])?;
                let link = self.cluster.links[self.cluster.link(source, destination)];
                let time =
                    transfer_time(graph.transfer_cost(tensor), self.meter.bytes(tensor), link)?;
                self.occupy(action, start, time, Nanos::ZERO, &[source, destination])?;
                self.write(action, start, tensor, &Layout::Whole, &[destination])?;
            }
            _ => {
                for &Buffer { tensor, device, .. } in &action.makes {
                    require!(
                        graph.is_input(tensor),
                        "'{}' is no input.",
                        graph.tensor_name(tensor)
                    );
                    self.write(action, start, tensor, &Layout::Whole, &[device])?;
                }
            }
        }
        action.frees.iter().try_for_each(|id| self.free(id))
    }

    fn compute(&mut self, action: &Action, start: Nanos, node: NodeId) -> Result<()> {
        let (graph, at) = (self.graph, self.group_of[node]);
        let (group, name) = (&self.groups[at], || graph.node_name(node));
        let is_next = graph.order().get(self.spans.len()) == Some(&node)
            && self.spans.last().is_none_or(|&(_, finish)| finish <= start);
        require!(is_next, "'{}' does not run in its turn.", name());
        let layouts = group.layouts(graph, node);
        let (needed, made) = layouts.split_at(graph.operands(node).len());
        for (&tensor, need) in graph.operands(node).iter().zip(needed) {
            if graph.is_stored(tensor) {
                let is_here = graph.producer(tensor).is_none_or(|maker| self.group_of[maker] == at);
                require!(is_here, "'{}' stays in another group.", graph.tensor_name(tensor));
                self.require_serves(tensor, group.held(tensor), need)?;
                self.stored.extend((!graph.is_folded(node)).then_some((tensor, at)));
            } else if !graph.is_folded(node) {
                self.require_read(action, tensor, need, &group.devices)?;
            }
        }
        let time = self.meter.shared_time(node, &layouts, &group.devices)?;
        self.occupy(
            action,
            start,
            time,
            self.meter.shared_issue(time, &group.devices),
            &group.devices,
        )?;
        self.spans.push((start, start + time));
        for (&tensor, layout) in graph.results(node).iter().zip(made) {
            match graph.is_static(tensor) {
                true => self.require_serves(tensor, layout, group.held(tensor))?,
                false => self.write(action, start, tensor, layout, &group.devices)?,
            }
        }
        let cut = layouts.iter().find(|layout| matches!(layout, Layout::Cut(..)));
        for (rank, &device) in group.devices.iter().enumerate() {
            let own = cut.unwrap_or(&Layout::Whole).part_of(graph.resident_bytes(node), rank);
            self.totals[device].resident += own;
        }
        Ok(())
    }

    fn exchange(
        &mut self,
        action: &Action,
        start: Nanos,
        kind: Collective,
        tensor: TensorId,
    ) -> Result<()> {
        let name = || self.graph.tensor_name(tensor);
        let parts = action.reads.iter().map(|id| &self.buffers[id]);
        let devices = parts.clone().map(|held| held.buffer.device).collect_vec();
        let from = parts.map(|held| (held.buffer.tensor, held.layout.clone())).all_equal_value();
        let is_group = self.groups.iter().any(|group| group.devices == devices);
        let Some((_, from)) = from.ok().filter(|from| from.0 == tensor && is_group) else {
            return Err(error!(InvalidPlan, "A collective lacks a device's part of '{}'.", name()));
        };
        let does_it = match (kind, &from, &action.layout) {
            (Collective::AllReduce, Layout::Partial, Layout::Whole)
            | (Collective::ReduceScatter, Layout::Partial, Layout::Cut(..))
            | (Collective::AllGather, Layout::Cut(..), Layout::Whole) => true,
            (Collective::AllToAll, Layout::Cut(a, _), Layout::Cut(b, _)) => a != b,
            _ => false,
        };
        let (before, after) = (describe(&from), describe(&action.layout));
        require!(does_it, "'{}' is {before}, which {kind:?} does not leave {after}.", name());
        let nbytes = self.meter.padded(tensor, [&from, &action.layout], devices.len());
        let time = self.cluster.collective_time(kind, &devices, nbytes)?;
        self.occupy(action, start, time, self.meter.shared_issue(time, &devices), &devices)?;
        self.write(action, start, tensor, &action.layout, &devices)
    }

    fn require_serves(&self, tensor: TensorId, held: &Layout, need: &Layout) -> Result<()> {
        require!(
            held == need || *held == Layout::Whole,
            "'{}' is {}, but is read as {}.",
            self.graph.tensor_name(tensor),
            describe(held),
            describe(need)
        );
        Ok(())
    }

    fn require_read(
        &self,
        action: &Action,
        tensor: TensorId,
        need: &Layout,
        devices: &[DeviceId],
    ) -> Result<()> {
        devices.iter().try_for_each(|&device| {
            let reads = action.reads.iter().map(|id| &self.buffers[id]);
            let own =
                reads.filter(|held| (held.buffer.tensor, held.buffer.device) == (tensor, device));
            let outcomes = own.map(|held| self.require_serves(tensor, &held.layout, need));
            outcomes.reduce(Result::or).unwrap_or_else(|| {
                let (name, place) = (self.graph.tensor_name(tensor), &self.cluster.devices[device]);
                Err(error!(InvalidPlan, "'{name}' never reaches {place}."))
            })
        })
    }

    fn occupy(
        &mut self,
        action: &Action,
        start: Nanos,
        time: Nanos,
        issue: Nanos,
        devices: &[DeviceId],
    ) -> Result<()> {
        require!(action.time == time, "An action does not last the {time} that it takes.");
        self.host += issue;
        require!(issue.is_zero() || self.host <= start, "An action starts before it is issued.");
        for &device in devices {
            let (totals, place) = (&mut self.totals[device], &self.cluster.devices[device]);
            require!(totals.free_at <= start, "{place} does two things at {start}.");
            totals.free_at = start + time;
            totals.occupied += time;
            totals.issuing += issue;
        }
        Ok(())
    }

    /// The action must make a buffer of the right size for the tensor on each device.
    fn write(
        &mut self,
        action: &Action,
        start: Nanos,
        tensor: TensorId,
        layout: &Layout,
        devices: &[DeviceId],
    ) -> Result<()> {
        let graph = self.graph;
        let base = graph.base(tensor).filter(|_| matches!(action.work, Work::Compute(..)));
        let nbytes = if base.is_some() { Bytes::ZERO } else { self.meter.bytes(tensor) };
        for (rank, &device) in devices.iter().enumerate() {
            let bytes = layout.part_of(nbytes, rank);
            let is_it = |b: &&Buffer| (b.tensor, b.device, b.bytes) == (tensor, device, bytes);
            let Some(&buffer) = action.makes.iter().find(is_it) else {
                let name = graph.tensor_name(tensor);
                return Err(error!(InvalidPlan, "'{name}' has no buffer of its size."));
            };
            let within = buffer.within.and_then(|id| self.buffers.get_mut(&id));
            require!(
                within.as_ref().map(|held| held.buffer.tensor)
                    == base.filter(|&b| !graph.is_stored(b)),
                "'{}' does not lie within its base.",
                graph.tensor_name(tensor)
            );
            within.into_iter().for_each(|held| held.views += 1);
            let held =
                Held { buffer, layout: layout.clone(), written: start + action.time, views: 0 };
            require!(self.buffers.insert(buffer.id, held).is_none(), "A buffer is still in use.");
            let totals = &mut self.totals[device];
            totals.used += bytes;
            totals.peak = totals.peak.max(totals.used);
        }
        Ok(())
    }

    fn free(&mut self, id: &BufferId) -> Result<()> {
        let Some(Held { buffer, views: 0, .. }) = self.buffers.remove(id) else {
            return Err(error!(
                InvalidPlan,
                "A buffer is freed twice, or while a view of it lives."
            ));
        };
        let within = buffer.within.and_then(|id| self.buffers.get_mut(&id));
        within.into_iter().for_each(|held| held.views -= 1);
        self.totals[buffer.device].used -= buffer.bytes;
        Ok(())
    }

    pub fn finish(mut self, objective: Objective, claims: &Claims, stated: &Figures) -> Result<()> {
        self.check_what_is_left()?;
        let (graph, owners) = (self.graph, self.graph.storage_owners());
        let spans = graph.order().iter().map(|&n| (stated.start_ns[n], stated.finish_ns[n]));
        require!(spans.eq(self.spans.iter().copied()), "The nodes do not run at the stated times.");
        for (tensor, at) in self.stored.iter().map(|&(tensor, at)| (owners[tensor], at)).unique() {
            let group = &self.groups[at];
            for (rank, &device) in group.devices.iter().enumerate() {
                self.totals[device].resident +=
                    group.held(tensor).part_of(graph.known_bytes(tensor), rank);
            }
        }
        let (mut latency, mut period) = (Nanos::ZERO, Nanos::ZERO);
        for (id, device) in self.cluster.devices.entries() {
            let Totals { free_at, occupied, issuing, resident, peak, .. } = self.totals[id];
            let load = if device.is_host() { occupied + issuing } else { occupied.max(issuing) };
            let (usage, peak) = (stated.usage[id], resident + peak);
            require!(
                (usage.load_ns, usage.resident_bytes, usage.peak_bytes) == (load, resident, peak),
                "{device} has a load of {load} and a peak of {peak}, not as stated."
            );
            let is_within = !claims.fits || device.capacity.is_none_or(|bytes| peak <= bytes);
            require!(is_within, "{device} needs {} bytes, which is more than it has.", peak.0);
            (latency, period) = (latency.max(free_at), period.max(load));
        }
        let period = period.min(latency);
        let value = if objective == Objective::Latency { latency.0 } else { period.0 };
        require!(
            (stated.latency_ns, stated.period_ns, stated.value) == (latency, period, value),
            "The latency is {latency} and the period {period}, not as stated."
        );
        let bound = claims.lower_bound;
        require!(bound <= value, "The lower bound {bound} is above the value {value}.");
        Ok(())
    }

    fn check_what_is_left(&self) -> Result<()> {
        let graph = self.graph;
        require!(self.spans.len() == graph.num_nodes(), "The program does not run every node.");
        let whole = self.buffers.values().filter(|held| held.layout == Layout::Whole);
        let left = whole.map(|held| held.buffer.tensor).counts();
        for tensor in graph.outputs() {
            let is_whole = match graph.is_stored(tensor) {
                true => self.groups.iter().all(|group| *group.held(tensor) == Layout::Whole),
                false => graph.is_input(tensor) || left.contains_key(&tensor),
            };
            require!(is_whole, "The output '{}' is not left whole.", graph.tensor_name(tensor));
        }
        let homes = self.stored.iter().filter(|(tensor, _)| graph.is_state(*tensor)).unique();
        require!(homes.map(|home| home.0).all_unique(), "Two groups hold the same state.");
        for &(state, result) in &graph.execution().writes {
            let Some(writer) = graph.producer(result) else { continue };
            let group = &self.groups[self.group_of[writer]];
            self.require_serves(result, group.held(result), group.held(state))?;
        }
        Ok(())
    }
}
