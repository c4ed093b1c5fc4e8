//! What is sent, and what that adds to a device's load.
//!
//! A flow goes from its home to each other device that reads it, once. What is written into a
//! state also goes to the home of that. O(flows + reads).

use std::convert::Infallible;

use rustc_hash::FxHashMap;

use super::*;
use crate::units::Nanos;

/// Finds where one flow after another goes.
pub(super) struct Router {
    /// Of the latest flow.
    pub destinations: Vec<DeviceId>,
    pub readers: PerDevice<u32>,
}

impl Router {
    pub fn new(problem: &Problem) -> Self {
        Self { destinations: Vec::new(), readers: problem.cluster.per_device(0) }
    }

    /// Returns the flow's home.
    #[inline]
    pub fn route(&mut self, problem: &Problem, flow: FlowId, on: &PerTask<DeviceId>) -> DeviceId {
        self.destinations.drain(..).for_each(|device| self.readers[device] = 0);
        let home = problem.home(flow, on);
        for device in problem.readers[flow].iter().map(|&task| on[task]).filter(|&d| d != home) {
            if self.readers[device] == 0 {
                self.destinations.push(device);
            }
            self.readers[device] += 1;
        }
        if let Some(state) = problem.written_into[flow] {
            let device = problem.home(state, on);
            self.destinations
                .extend((device != home && self.readers[device] == 0).then_some(device));
        }
        home
    }
}

impl Problem<'_> {
    /// With its producer. An input is with its first reader, or else on the first device it may use.
    #[inline]
    pub fn home(&self, flow: FlowId, devices: &PerTask<DeviceId>) -> DeviceId {
        self.home_beside(flow, devices[self.flows[flow].source])
    }

    /// The flow's home if its source is on `device`.
    #[inline]
    pub fn home_beside(&self, flow: FlowId, device: DeviceId) -> DeviceId {
        self.demand.sets.nearest(self.flows[flow].origin, device)
    }

    /// Each device's node time.
    pub fn busy(&self, devices: &PerTask<DeviceId>) -> PerDevice<Nanos> {
        let mut busy = self.cluster.per_device(Nanos::ZERO);
        devices.entries().for_each(|(task, &d)| busy[d] += self.demand.time(task, d));
        busy
    }

    /// What each device spends on a batch, and the most that any one link does.
    ///
    /// That is its node time and its stages' overheads. Unless it overlaps them, each flow that it
    /// receives is added, and each that it sends, once, at its slowest link. In program order every
    /// copy holds up both ends, and a device is no faster than its own host can issue kernels.
    /// Collectives load their group and its links. Replicas of a stage divide its load, and that of
    /// their links unless those share a bus. The load stands with the first replica.
    pub fn loads(&self, placement: &Placement) -> (PerDevice<Nanos>, Nanos) {
        let (devices, holds_up) = (&placement.devices, self.runtime.keeps_program_order());
        let (mut loads, mut router) = (self.busy(devices), Router::new(self));
        let pays =
            self.cluster.devices.map(|device| u64::from(holds_up || !device.overlaps_transfers));
        let mut links = FxHashMap::<Resource, Nanos>::default();
        for flow in self.flows.ids().filter(|&flow| !self.is_given_to_all(flow)) {
            let (home, mut sending) = (router.route(self, flow, devices), Nanos::ZERO);
            for &device in &router.destinations {
                let price = self.send_time(flow, home, device);
                loads[device] += price * pays[device];
                sending = if holds_up { sending + price } else { sending.max(price) };
                if !self.runtime.is_dataflow() {
                    self.wires(home, device, |wire| *links.entry(wire).or_default() += price);
                }
            }
            loads[home] += sending * pays[home];
        }
        for (link, load) in &mut links {
            if let Resource::Link(a, b) = *link {
                load.0 = load.0.div_ceil(self.copies[a].max(self.copies[b]));
            }
        }
        if self.runtime.runs_stages() {
            let stages = self.stages(placement);
            let overheads = self.overheads(&stages, &self.stage_of(&placement.order, &stages));
            stages.iter().zip(overheads).for_each(|(stage, time)| loads[stage.device] += time);
        }
        let mut issuing = self.cluster.per_device(Nanos::ZERO);
        for (task, device) in devices.entries().filter(|_| self.runtime.is_eager) {
            issuing[*device] += self.issue(task, *device);
        }
        let mut exchanging = self.cluster.per_device(Nanos::ZERO);
        if self.groups.is_sharded() {
            let Ok(()) = self.lower::<Infallible>(placement, |action| {
                if let Work::Collective(_, _, leader) = action.work {
                    exchanging[leader] += action.time;
                    issuing[leader] += action.issue;
                }
                Ok(())
            });
        }
        // Each replica's collectives occupy its own links, for its share of the batches.
        for group in self.groups.0.iter().filter(|group| group.ranks().len() > 1) {
            let share = Nanos(exchanging[group.leader()].0.div_ceil(group.replicas.len() as u64));
            let wires = group.replicas.iter().flat_map(|ranks| self.cluster.ring(ranks));
            wires.for_each(|wire| *links.entry(wire).or_default() += share);
        }
        let load = |(id, device): (DeviceId, &Device)| {
            let Role { leader, original, data_parallel } = self.groups.role(id);
            let (own, host) = (loads[leader] + exchanging[leader], issuing[leader]);
            let load = if device.is_host() { own + host } else { own.max(host) };
            if original == id { Nanos(load.0.div_ceil(data_parallel)) } else { Nanos::ZERO }
        };
        let loads = self.cluster.devices.entries().map(load).collect();
        (self.contended(loads), links.into_values().max().unwrap_or_default())
    }

    /// Two cores slow each other for as long as both are busy, which is the lesser of their loads.
    fn contended(&self, mut loads: PerDevice<Nanos>) -> PerDevice<Nanos> {
        let cores = self.cluster.ids().filter(|&device| self.contention[device] > 0.0);
        let alone: Vec<_> = cores.map(|core| (core, loads[core])).collect();
        for &(core, own) in &alone {
            let overlaps = alone.iter().map(|&(other, load)| load.min(own) * self.copies[other]);
            let with_others = overlaps.sum::<Nanos>() - own;
            loads[core] += Nanos((self.contention[core] * with_others.as_f64()) as u64);
        }
        loads
    }

    /// In the graph's [`VolumeUnit`].
    pub fn volume(&self, devices: &PerTask<DeviceId>) -> u64 {
        let mut router = Router::new(self);
        let volume = |flow| {
            router.route(self, flow, devices);
            self.flows[flow].volume * router.destinations.len() as u64
        };
        self.flows.ids().map(volume).sum()
    }
}
