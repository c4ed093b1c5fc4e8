//! What is sent, and what that adds to a device's load.
//!
//! A flow goes from its home to each other device that reads it, once. What is written into a
//! state also goes to the home of that. O(flows + reads).

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::*;
use crate::control::map_stretches;
use crate::units::Nanos;

/// What one batch asks of the cluster.
pub struct Loads {
    pub devices: PerDevice<Nanos>,
    /// The most that any one link, bus or port spends on it, and which that is.
    pub link: Nanos,
    pub busiest: Option<Resource>,
    pub bytes_sent: u128,
    /// As [`Problem::volume`].
    pub volume: u64,
}

/// Finds where one flow after another goes.
pub(super) struct Router {
    /// The first `count` are the destinations of the latest flow.
    found: Vec<DeviceId>,
    count: usize,
    pub readers: PerDevice<u32>,
}

impl Router {
    pub fn new(problem: &Problem) -> Self {
        Self {
            found: problem.cluster.ids().collect(),
            count: 0,
            readers: problem.cluster.per_device(0),
        }
    }

    #[inline]
    pub fn destinations(&self) -> &[DeviceId] {
        &self.found[..self.count]
    }

    /// Returns the flow's home.
    #[inline(always)]
    pub fn route(&mut self, problem: &Problem, flow: FlowId, on: &PerTask<DeviceId>) -> DeviceId {
        self.found[..self.count].iter().for_each(|&device| self.readers[device] = 0);
        self.count = 0;
        let home = problem.home(flow, on);
        self.readers[home] = 1;
        for device in problem.readers[flow].iter().map(|&task| on[task]) {
            // A branch on whether the device is new could not be predicted.
            self.found[self.count] = device;
            self.count += usize::from(self.readers[device] == 0);
            self.readers[device] += 1;
        }
        if let Some(state) = problem.written_into[flow] {
            let device = problem.home(state, on);
            self.found[self.count] = device;
            self.count += usize::from(self.readers[device] == 0);
        }
        self.readers[home] = 0;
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
        self.demand.sets.nearest(self.origin[flow], device)
    }

    /// Each device's node time.
    pub fn busy(&self, devices: &PerTask<DeviceId>) -> PerDevice<Nanos> {
        let mut busy = self.cluster.per_device(Nanos::ZERO);
        devices.entries().for_each(|(task, &d)| busy[d] += self.demand.time(task, d));
        busy
    }

    /// A device's load is its node time and its stages' overheads. Unless it overlaps them, each flow that it
    /// receives is added, and each that it sends, once, at its slowest link. In program order every
    /// copy holds up both ends, and a device is no faster than its own host can issue kernels.
    /// Collectives load their group and its links. Replicas of a stage divide its load, and that of
    /// their links unless those share a bus. The load stands with the first replica.
    pub fn loads(&self, placement: &Placement) -> Loads {
        let (devices, holds_up) = (&placement.devices, self.runtime.keeps_program_order());
        let (mut loads, mut router) = (self.busy(devices), Router::new(self));
        let pays =
            self.cluster.devices.map(|device| u64::from(holds_up || !device.overlaps_transfers));
        let mut links = FxHashMap::<Resource, Nanos>::default();
        let (mut bytes_sent, mut volume) = (0, 0);
        for flow in self.flows.ids().filter(|&flow| !self.is_given_to_all(flow)) {
            let (home, mut sending) = (router.route(self, flow, devices), Nanos::ZERO);
            for &device in router.destinations() {
                let price = self.send_time(flow, home, device);
                loads[device] += price * pays[device];
                bytes_sent +=
                    u128::from(self.flows[flow].bytes) * self.groups.ranks(&device).len() as u128;
                sending = if holds_up { sending + price } else { sending.max(price) };
                if !self.runtime.is_dataflow() {
                    self.wires(home, device, |wire| *links.entry(wire).or_default() += price);
                } else if self.runtime.has_ports() {
                    let work = price
                        - self.cost_model.latency(self.flows[flow].tensor, home, device, price);
                    self.cluster
                        .ports(home, device)
                        .for_each(|port| *links.entry(port).or_default() += work);
                }
            }
            loads[home] += sending * pays[home];
            volume += self.volume_of(&self.flows[flow]) * router.destinations().len() as u64;
        }
        for (link, load) in &mut links {
            load.0 = load.0.div_ceil(match *link {
                Resource::Link(a, b) => self.copies[a].max(self.copies[b]),
                Resource::Out(device) | Resource::In(device) => self.copies[device],
                _ => 1,
            });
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
            let mut add = |action: Action, _| {
                if let Work::Collective(_, tensor, leader) = action.work {
                    exchanging[leader] += action.time;
                    issuing[leader] += action.issue;
                    bytes_sent += u128::from(self.graph.known_bytes(tensor));
                }
            };
            self.follow(placement, &MemoryPolicy::default(), &mut add);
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
        let busiest = links.into_iter().map(|(own, load)| (load, Reverse(own))).max();
        let (link, busiest) =
            (busiest.map_or(Nanos::ZERO, |own| own.0), busiest.map(|own| own.1.0));
        Loads { devices: self.contended(loads), link, busiest, bytes_sent, volume }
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
        let of_stretch = |flows: Range<usize>| {
            let mut router = Router::new(self);
            let volume = |flow| {
                router.route(self, flow, devices);
                self.volume_of(&self.flows[flow]) * router.destinations().len() as u64
            };
            flows.map(FlowId::new).map(volume).sum::<u64>()
        };
        map_stretches(self.flows.len(), 1 << 14, of_stretch).into_iter().sum()
    }
}
