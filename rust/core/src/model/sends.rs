//! What is sent, and what that adds to a device's load. Neither depends on the order.
//!
//! A flow goes from its home to each other device that reads it, once. O(flows + reads).

use super::*;
use crate::units::Nanos;

/// Finds where one flow after another goes.
pub(super) struct Router {
    /// Of the latest flow.
    pub destinations: Vec<DeviceId>,
    readers: PerDevice<u32>,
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
        home
    }

    pub fn readers_on(&self, destination: DeviceId) -> u32 {
        self.readers[destination]
    }
}

impl Problem<'_> {
    /// With its producer. An input is with its first reader, or else on the first device it may use.
    pub fn home(&self, flow: FlowId, devices: &PerTask<DeviceId>) -> DeviceId {
        self.home_beside(flow, devices[self.flows[flow].source])
    }

    /// The flow's home if its source is on `device`.
    pub fn home_beside(&self, flow: FlowId, device: DeviceId) -> DeviceId {
        self.demand.sets.nearest(self.flows[flow].origin, device)
    }

    /// Each device's node time.
    pub fn busy(&self, devices: &PerTask<DeviceId>) -> PerDevice<Nanos> {
        let mut busy = self.cluster.per_device(Nanos::ZERO);
        devices.entries().for_each(|(task, &d)| busy[d] += self.demand.time(task, d));
        busy
    }

    /// Each device's node time. Unless it overlaps them, each flow that it receives is added, and
    /// each that it sends, once, at its slowest link.
    pub fn loads(&self, devices: &PerTask<DeviceId>) -> PerDevice<Nanos> {
        let (mut loads, mut router) = (self.busy(devices), Router::new(self));
        let pays = self.cluster.devices.map(|device| u64::from(!device.overlaps_transfers));
        for flow in self.flows.ids() {
            let (home, mut slowest) = (router.route(self, flow, devices), Nanos::ZERO);
            for &device in &router.destinations {
                let price = self.price(flow, home, device);
                loads[device] += price * pays[device];
                slowest = slowest.max(price);
            }
            loads[home] += slowest * pays[home];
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
