//! How long a group of devices takes to exchange a tensor, as a ring does it.

use itertools::Itertools;

use super::times::duration;
use super::{Cluster, DeviceId};
use crate::Result;
use crate::units::{Bytes, Nanos};

/// Of a link's latency, the part that each further step of a ring repeats. The rest is the launch.
const STEP: f64 = 0.1;
/// The bandwidth that a ring attains, over that of one copy on the same link.
const RING: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
}

impl Cluster {
    /// `nbytes` is the size of the whole tensor. The ring goes at the pace of its slowest link.
    pub fn collective_time(
        &self,
        kind: Collective,
        group: &[DeviceId],
        nbytes: Bytes,
    ) -> Result<Nanos> {
        let link = |a: DeviceId, b: DeviceId| self.links[self.link(a, b)];
        // An all-reduce is a reduce-scatter and then an all-gather.
        let rounds = if kind == Collective::AllReduce { 2.0 } else { 1.0 };
        let steps = rounds * group.len().saturating_sub(1) as f64;
        // Each step moves one device's part, or in an all-to-all, one device's part of that.
        let parts = (group.len() as f64).powi(if kind == Collective::AllToAll { 2 } else { 1 });
        let sent = (nbytes.as_f64() * steps / parts) as u64;
        let time = |(&a, &b): (&DeviceId, &DeviceId)| {
            let own = link(a, b);
            let rate = own.bytes_per_second / own.bus.map_or(1.0, |bus| self.crowding(bus, group));
            if !own.is_pipelined {
                let launch = |d| self.devices[d].roofline.as_ref().map_or(0, |r| r.launch_ns.0);
                let waits = steps as u128 * u128::from(own.latency_ns);
                return waits + duration(sent, rate) + u128::from(launch(a).max(launch(b)));
            }
            let latency = own.latency_ns.as_f64() * (1.0 + STEP * (steps - 1.0));
            let sending = duration(sent, RING * rate) as f64;
            // Buffers of a middling size are too small to fill the ring's own pipeline.
            (latency + sending + (latency * sending).sqrt()) as u128
        };
        Nanos::narrow(
            group.iter().tuple_combinations().map(time).max().unwrap_or(0),
            "A collective's time",
        )
    }

    /// How many times slower a bus is for the group than for two cards. Measurements show the square
    /// of the number that use it. Cards that have a link of their own between them count as one.
    fn crowding(&self, bus: u32, group: &[DeviceId]) -> f64 {
        let bus_of = |a: DeviceId, b: DeviceId| self.links[self.link(a, b)].bus;
        let mut users: Vec<DeviceId> = Vec::new();
        for &card in group {
            let is_on_it =
                group.iter().any(|&other| other != card && bus_of(card, other) == Some(bus));
            if is_on_it && users.iter().all(|&user| bus_of(card, user) == Some(bus)) {
                users.push(card);
            }
        }
        (users.len().max(2) as f64 / 2.0).powi(2)
    }
}
