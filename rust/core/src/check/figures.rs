//! Once the program has run: what must be left, and the figures that the plan states.

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::Checker;
use super::replay::digest;
use crate::Result;
use crate::constraints::Requirements;
use crate::graph::TensorId;
use crate::model::{PerDevice, Revision};
use crate::plan::Objective;
use crate::units::{Bytes, Nanos};

impl Checker<'_> {
    pub fn finish(self, needs: &Requirements) -> Result<()> {
        self.check_constraints(needs)?;
        self.check_what_is_left()?;
        self.check_transfers()?;
        self.check_loads()?;
        self.check_memory()?;
        self.check_times_alone()?;
        self.check_value()
    }

    fn check_what_is_left(&self) -> Result<()> {
        let Self { graph, plan, .. } = self;
        require!(self.step == graph.num_nodes(), "The program does not run every node.");
        let mut left = FxHashSet::default();
        for held in self.buffers.iter().flatten() {
            let tensor = held.buffer.tensor;
            let name = || graph.tensor_name(tensor);
            require!(!held.is_unread_copy, "'{}' is sent where no node needs it.", name());
            left.extend(held.written.map(|_| (tensor, Some(held.buffer.device))));
        }
        let outputs = graph.outputs().filter(|&tensor| !graph.is_static(tensor));
        for tensor in outputs.chain(plan.input_homes.iter().map(|home| home.0)) {
            let is_left = left.contains(&(tensor, self.home(tensor)));
            require!(is_left, "'{}' is gone by the end.", graph.tensor_name(tensor));
        }
        Ok(())
    }

    fn check_transfers(&self) -> Result<()> {
        let listed = &self.plan.transfers;
        require!(
            listed.iter().map(digest).fold(0, u64::wrapping_add) == self.sent && listed.is_sorted(),
            "The plan does not list the transfers that its program makes."
        );
        Ok(())
    }

    fn check_loads(&self) -> Result<()> {
        for (id, device) in self.cluster.devices.entries() {
            let (totals, usage) = (&self.totals[id], self.plan.usage[id]);
            let busy = totals.busy;
            let load = if device.overlaps_transfers { busy } else { busy + totals.moving };
            require!(
                (usage.busy_ns, usage.load_ns) == (busy, load),
                "The load of {device} is {load}, not as stated."
            );
            if let Some(cap) = self.plan.claims.load_cap_ns {
                require!(busy <= cap, "{device} works {busy}, over the cap of {cap}.");
            }
        }
        Ok(())
    }

    fn resident_bytes(&self) -> PerDevice<Bytes> {
        let Self { graph, plan, .. } = self;
        let mut resident = self.cluster.per_device(Bytes::ZERO);
        graph
            .nodes()
            .for_each(|node| resident[plan.assignment[node]] += graph.resident_bytes(node));
        if graph.statics().next().is_none() {
            return resident;
        }
        let (owners, mut held) = (graph.storage_owners(), FxHashSet::default());
        for node in graph.nodes() {
            let weights = graph.data_operands(node).iter().filter(|&&t| graph.is_static(t));
            held.extend(weights.map(|&tensor| (owners[tensor], plan.assignment[node])));
        }
        let mut is_somewhere: FxHashSet<TensorId> = held.iter().map(|held| held.0).collect();
        for output in
            graph.outputs().filter(|&t| graph.is_static(t) && self.revision > Revision::First)
        {
            if is_somewhere.insert(owners[output]) {
                let node = graph.producer(output).unwrap_or(graph.order()[0]);
                held.insert((owners[output], plan.assignment[node]));
            }
        }
        held.into_iter().for_each(|(weight, device)| resident[device] += graph.known_bytes(weight));
        resident
    }

    fn check_memory(&self) -> Result<()> {
        let resident = self.resident_bytes();
        for (id, device) in self.cluster.devices.entries() {
            let (usage, peak) = (self.plan.usage[id], resident[id] + self.totals[id].peak);
            require!(
                (usage.resident_bytes, usage.peak_bytes) == (resident[id], peak),
                "The peak of {device} is {} bytes, not as stated.",
                peak.0
            );
            if let Some(capacity) = device.capacity.filter(|_| self.plan.claims.fits) {
                require!(
                    peak <= capacity,
                    "{device} needs {} bytes, but has {}.",
                    peak.0,
                    capacity.0
                );
            }
        }
        Ok(())
    }

    /// Whether splitting pays rests on these.
    fn check_times_alone(&self) -> Result<()> {
        let Self { graph, timers, .. } = self;
        let stated = self.plan.alone_ns.entries().filter_map(|(id, time)| Some((id, (*time)?)));
        for (id, time) in stated.dedup_by(|a, b| a.1 == b.1 && timers[a.0] == timers[b.0]) {
            let sum: Nanos =
                graph.nodes().map(|node| timers[id].time(graph, node)).sum::<Result<_>>()?;
            let device = &self.cluster.devices[id];
            require!(time == sum, "{device} alone takes {sum}, not the stated {time}.");
        }
        Ok(())
    }

    /// Bytes if any tensor that can travel has a size, or else their times, or else their number.
    fn volume(&self) -> u64 {
        let Self { graph, plan, .. } = self;
        let touched = graph.touched();
        let mut movable = graph.tensors().filter(|&t| touched[t] && !graph.is_static(t));
        let sent = plan.transfers.iter().map(|transfer| transfer.tensor);
        if movable.clone().any(|tensor| !graph.known_bytes(tensor).is_zero()) {
            sent.map(|tensor| graph.known_bytes(tensor).0).sum()
        } else if movable.any(|tensor| graph.transfer_cost(tensor).is_some()) {
            sent.filter_map(|tensor| graph.transfer_cost(tensor)).map(u64::from).sum()
        } else {
            sent.len() as u64
        }
    }

    fn check_value(&self) -> Result<()> {
        let plan = self.plan;
        let latency = self.totals.iter().map(|totals| totals.free_at).max().unwrap_or_default();
        let period = plan.usage.iter().map(|usage| usage.load_ns).max().unwrap_or_default();
        require!(
            (plan.latency_ns, plan.period_ns) == (latency, period),
            "The latency is {latency} and the period {period}, not as stated."
        );
        let value = match plan.objective {
            Objective::Latency => latency.0,
            Objective::Throughput => period.0,
            Objective::MinTransfer => self.volume(),
        };
        let (stated, bound) = (plan.value, plan.claims.lower_bound);
        require!(stated == value, "The plan's value is {value}, not the stated {stated}.");
        require!(bound <= value, "The lower bound {bound} is above the value {value}.");
        Ok(())
    }
}
