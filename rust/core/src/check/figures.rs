//! Once the program has run: what must be left, and the figures that the plan states.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Checker;
use crate::Result;
use crate::constraints::Requirements;
use crate::graph::NodeId;
use crate::model::{DeviceId, PerDevice, Resource};
use crate::plan::{Figures, Objective};
use crate::units::Nanos;

impl Checker<'_> {
    pub fn finish(mut self, needs: &Requirements, stated: &Figures) -> Result<()> {
        require!(
            [stated.start_ns.len(), stated.finish_ns.len()] == [self.graph.num_nodes(); 2]
                && stated.usage.len() == self.cluster.len(),
            "The plan does not have times for every node and figures for every device."
        );
        self.check_constraints(needs)?;
        self.check_groups(needs)?;
        self.check_what_is_left()?;
        if self.is_sharded {
            self.check_final_layouts()?;
        }
        self.check_times(stated)?;
        self.check_ports()?;
        self.check_loads(stated)?;
        self.check_memory(stated)?;
        self.check_value(stated)
    }

    fn check_what_is_left(&self) -> Result<()> {
        let Self { graph, plan, .. } = self;
        let is_done = self.step == graph.num_nodes() && self.stage.is_none();
        require!(is_done, "The program does not run every node.");
        let writes = graph.execution().writes.iter();
        let returned: FxHashSet<_> = writes.map(|&(state, new)| (new, self.home(state))).collect();
        let mut left = FxHashSet::default();
        for held in self.buffers.iter().flatten() {
            let place = (held.tensor, Some(held.device()));
            require!(
                !held.is_unread_copy || returned.contains(&place),
                "'{}' is sent where no node needs it.",
                graph.tensor_name(place.0)
            );
            left.extend(held.written().map(|_| place));
        }
        let outputs = graph.outputs().filter(|&tensor| !graph.is_static(tensor));
        for tensor in outputs.chain(plan.input_homes.iter().map(|home| home.0)) {
            let is_left = left.contains(&(tensor, self.home(tensor)));
            require!(is_left, "'{}' is gone by the end.", graph.tensor_name(tensor));
        }
        for place in returned.iter().filter(|place| place.1.is_some()) {
            let name = || graph.tensor_name(place.0);
            require!(left.contains(place), "'{}' never reaches the state that it changes.", name());
        }
        Ok(())
    }

    /// As the replay has found it to be.
    fn time(&self, node: NodeId) -> Result<Nanos> {
        let device = self.plan.mapping.assignment[node];
        match self.groups.sharded_at(device) {
            Some(group) => {
                self.cost_model.shared_time(node, &group.layouts(self.graph, node), group.ranks())
            }
            None => self.cost_model.time(node, device),
        }
    }

    fn check_times(&self, stated: &Figures) -> Result<()> {
        for (node, &finish) in self.finishes.entries() {
            let start = finish - self.time(node)?;
            require!(
                (stated.start_ns[node], stated.finish_ns[node]) == (start, finish),
                "'{}' runs from {start} to {finish}, not as stated.",
                self.graph.node_name(node)
            );
        }
        let sent = self.sent.0;
        require!(stated.transfer_bytes == sent, "The program sends {sent} bytes, not as stated.");
        Ok(())
    }

    /// What the device spends on each batch if no other core slows it.
    fn load_alone(&self, id: DeviceId) -> Nanos {
        let (role, device) = (self.groups.role(id), &self.cluster.devices[id]);
        let totals = &self.totals[role.leader];
        let overlaps = device.overlaps_transfers && !self.runtime.keeps_program_order();
        let own = totals.busy
            + totals.exchanging
            + totals.overheads
            + if overlaps { Nanos::ZERO } else { totals.moving };
        let load = if device.is_host() { own + totals.issuing } else { own.max(totals.issuing) };
        Nanos(load.0.div_ceil(role.data_parallel))
    }

    fn check_loads(&self, stated: &Figures) -> Result<()> {
        let contention: PerDevice<_> =
            self.cluster.ids().map(|d| self.cost_model.contention(d)).collect();
        for (id, device) in self.cluster.devices.entries() {
            let (role, usage) = (self.groups.role(id), stated.usage[id]);
            let busy = Nanos(self.totals[role.leader].busy.0.div_ceil(role.data_parallel));
            let mut load = self.load_alone(id);
            if contention[id] > 0.0 {
                let others = self.cluster.ids().filter(|&d| d != id && contention[d] > 0.0);
                let overlap: Nanos = others.map(|other| self.load_alone(other).min(load)).sum();
                load += Nanos((contention[id] * overlap.as_f64()) as u64);
            }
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

    /// Bytes if any tensor that can travel has a size, or else their times, or else their number.
    fn volume(&self) -> u64 {
        let (graph, (bytes, times, count)) = (self.graph, self.sent);
        let touched = graph.touched();
        let mut movable = graph.tensors().filter(|&t| touched[t] && !graph.is_static(t));
        let has_sizes = movable.clone().any(|tensor| !graph.known_bytes(tensor).is_zero());
        let has_times = movable.any(|tensor| graph.transfer_cost(tensor).is_some());
        (if has_sizes {
            bytes
        } else if has_times {
            times
        } else {
            count
        }) as u64
    }

    /// The most that a link or a bus carries for each batch.
    fn link_load(&self) -> Option<Nanos> {
        let replicas = |device| self.groups.role(device).data_parallel;
        let sends = self.links.iter().map(|(&wire, &(_, sending))| match wire {
            Resource::Link(a, b) => (wire, Nanos(sending.0.div_ceil(replicas(a).max(replicas(b))))),
            Resource::Out(own) | Resource::In(own) => {
                (wire, Nanos(sending.0.div_ceil(replicas(own))))
            }
            _ => (wire, sending),
        });
        let mut loads: FxHashMap<_, _> = sends.collect();
        for ranks in self.groups.0.iter().flat_map(|group| &group.replicas).filter(|r| r.len() > 1)
        {
            let role = self.groups.role(ranks[0]);
            let share = Nanos(self.totals[role.leader].exchanging.0.div_ceil(role.data_parallel));
            self.cluster.ring(ranks).for_each(|wire| *loads.entry(wire).or_default() += share);
        }
        loads.into_values().max()
    }

    fn check_value(&self, stated: &Figures) -> Result<()> {
        let (plan, latency) = (self.plan, self.end);
        let loads = stated.usage.iter().map(|usage| usage.load_ns).chain(self.link_load());
        let load = loads.max().unwrap_or_default();
        let period = if self.runtime.is_dataflow() { load } else { load.min(latency) };
        require!(
            (stated.latency_ns, stated.period_ns) == (latency, period),
            "The latency is {latency} and the period {period}, not as stated."
        );
        let value = match plan.objective {
            Objective::Latency => latency.0,
            Objective::Throughput => period.0,
            Objective::MinTransfer => self.volume(),
        };
        let (stated, bound) = (stated.value, plan.claims.lower_bound);
        require!(stated == value, "The plan's value is {value}, not the stated {stated}.");
        require!(bound <= value, "The lower bound {bound} is above the value {value}.");
        Ok(())
    }
}
