//! What each device holds: the weights, and the buffers by step and on the timeline.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Checker;
use crate::Result;
use crate::graph::{Layout, NodeId, TensorId};
use crate::model::{DeviceId, Group, PerDevice, Role};
use crate::plan::Figures;
use crate::tables::sort_by_key;
use crate::units::{Bytes, Nanos};

/// The buffers of one device.
#[derive(Clone, Default)]
pub(super) struct Tally {
    used: Bytes,
    peak: Bytes,
    /// What finished stages keep, beyond the buffers in `used`.
    idle: Bytes,
    latest: Nanos,
    /// Each change and its time, if the timeline counts.
    changes: Option<Vec<(Nanos, i64)>>,
}

impl Tally {
    pub fn new(follows_time: bool) -> Self {
        Self { changes: follows_time.then(Vec::new), ..Self::default() }
    }

    #[inline]
    pub fn take(&mut self, time: Nanos, bytes: Bytes) {
        self.used += bytes;
        self.peak = self.peak.max(self.used + self.idle);
        if let Some(changes) = self.changes.as_mut().filter(|_| !bytes.is_zero()) {
            self.latest = self.latest.max(time);
            changes.push((time, bytes.0 as i64));
        }
    }

    #[inline]
    pub fn give_back(&mut self, time: Nanos, bytes: Bytes) {
        self.used = self.used.saturating_sub(bytes);
        if let Some(changes) = self.changes.as_mut().filter(|_| !bytes.is_zero()) {
            changes.push((time.max(self.latest), -(bytes.0 as i64)));
        }
    }

    pub fn end_stage(&mut self) {
        self.idle = self.peak - self.used;
    }

    fn peak_in_time(&mut self) -> Option<Bytes> {
        let changes = self.changes.as_mut()?;
        sort_by_key(changes, |&(time, _)| time.0);
        let highest = |(live, most): (i64, i64), &(_, change): &(Nanos, i64)| {
            (live + change, most.max(live + change))
        };
        Some(Bytes(changes.iter().fold((0, 0), highest).1 as u64))
    }
}

impl Checker<'_> {
    /// Per node, what an eager pass saw it take, and the holds that end with it.
    pub(super) fn index_holds(&self) -> FxHashMap<NodeId, (Bytes, Vec<(DeviceId, Bytes)>)> {
        let mut index = FxHashMap::<NodeId, (Bytes, Vec<_>)>::default();
        for hold in self.cost_model.holds() {
            index.entry(hold.node).or_default().0 += hold.nbytes;
            if let Some(last) = hold.until {
                let device = self.plan.mapping.assignment[hold.node];
                index.entry(last).or_default().1.push((device, hold.nbytes));
            }
        }
        index
    }

    /// The memory that the node's pass held, which the action must take too.
    pub(super) fn hold(
        &mut self,
        takes: &[(DeviceId, Bytes)],
        span: Range<Nanos>,
        node: NodeId,
    ) -> Result<()> {
        let (taken, ending) = self.holds.remove(&node).unwrap_or_default();
        require!(
            takes.iter().map(|&(_, bytes)| bytes).sum::<Bytes>() == taken,
            "'{}' does not take the memory that it was seen to.",
            self.graph.node_name(node)
        );
        self.tallies[self.plan.mapping.assignment[node]].take(span.start, taken);
        for (device, bytes) in ending {
            self.tallies[device].give_back(span.end, bytes);
        }
        Ok(())
    }

    fn resident_bytes(&self) -> PerDevice<Bytes> {
        let Self { graph, plan, .. } = self;
        let mut resident = self.cluster.per_device(Bytes::ZERO);
        // A tensor-parallel group's ranks hold their parts, in the layout that `of` gives.
        let mut add = |leader: DeviceId, nbytes: Bytes, of: &dyn Fn(&Group) -> Layout| {
            let Some(group) = self.groups.sharded_at(leader) else {
                return resident[leader] += nbytes;
            };
            for (rank, &device) in group.ranks().iter().enumerate() {
                resident[device] += of(group).part_of(nbytes, rank);
            }
        };
        for (node, &device) in plan.mapping.assignment.entries() {
            add(
                device,
                graph.resident_bytes(node) + self.cost_model.kept(node, device),
                &|group| {
                    let mut layouts = group.layouts(graph, node).into_iter();
                    layouts.find(|layout| matches!(layout, Layout::Shard(..))).unwrap_or_default()
                },
            );
        }
        for &(tensor, home) in plan.input_homes.iter().filter(|home| graph.is_state(home.0)) {
            add(home, graph.known_bytes(tensor), &|group| group.held(tensor).clone());
        }
        if graph.statics().next().is_none() {
            return resident;
        }
        // Where stages are models of their own, each has its own copy.
        let place = |node| (plan.mapping.assignment[node], self.stage_of[node]);
        let (owners, mut held) = (graph.storage_owners(), FxHashSet::default());
        for node in graph.nodes() {
            let weights = graph.data_operands(node).iter().filter(|&&t| graph.is_static(t));
            held.extend(weights.map(|&tensor| (owners[tensor], place(node))));
        }
        let mut is_somewhere: FxHashSet<TensorId> = held.iter().map(|held| held.0).collect();
        for output in graph.outputs().filter(|&t| graph.is_static(t)) {
            if is_somewhere.insert(owners[output]) {
                held.insert((
                    owners[output],
                    place(graph.producer(output).unwrap_or(graph.order()[0])),
                ));
            }
        }
        for (weight, (device, _)) in held {
            add(device, graph.known_bytes(weight), &|group| group.held(weight).clone());
        }
        resident
    }

    pub(super) fn check_memory(&mut self, stated: &Figures) -> Result<()> {
        let resident = self.resident_bytes();
        let roles: PerDevice<Role> = self.cluster.ids().map(|id| self.groups.role(id)).collect();
        let staged = roles.iter().filter(|role| self.totals[role.leader].has_stage).count() as u64;
        let batches = if self.runtime.runs_stages() && staged > 1 { staged + 1 } else { 1 };
        for (id, device) in self.cluster.devices.entries() {
            let Role { original: first, data_parallel: copies, .. } = roles[id];
            let (usage, tally, resident) =
                (stated.usage[id], &mut self.tallies[first], resident[first]);
            let arenas = tally.peak + self.cost_model.arena_slack(tally.peak, first);
            let by_step = resident + arenas + tally.used * (batches.div_ceil(copies) - 1);
            let in_time = tally.peak_in_time().map_or(by_step, |peak| resident + peak);
            let peak = if self.plan.peaks_in_time { in_time } else { by_step };
            require!(
                (usage.resident_bytes, usage.peak_bytes) == (resident, peak),
                "The peak of {device} is {} bytes, not as stated.",
                peak.0
            );
            if let Some(capacity) = device.capacity.filter(|_| self.plan.claims.fits) {
                require!(
                    in_time <= capacity,
                    "{device} needs {} bytes, but has {}.",
                    in_time.0,
                    capacity.0
                );
            }
        }
        Ok(())
    }
}
