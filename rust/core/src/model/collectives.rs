//! How long devices take to exchange a tensor: as a ring within a group, and between two groups.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::times::duration;
use super::{Cluster, DeviceId, Resource};
use crate::graph::Layout;
use crate::units::{Bytes, LIMIT, Nanos};

/// Of a link's latency, the part that each further step of a ring repeats. The rest is the launch.
const STEP: f64 = 0.1;
/// The bandwidth that a ring attains, over that of one copy on the same link.
const RING: f64 = 0.9;

crate::named! {
    Collective, "collective", Placement:
    AllReduce = "all_reduce",
    AllGather = "all_gather",
    ReduceScatter = "reduce_scatter",
    AllToAll = "all_to_all",
}

impl Collective {
    /// What turns one layout into another, with the layout that it leaves, if anything must.
    pub fn between(from: &Layout, to: &Layout) -> Option<(Self, Layout)> {
        match (from, to) {
            _ if from == to => None,
            (Layout::Replicate, _) => None,
            (Layout::Partial, Layout::Shard(..)) => Some((Self::ReduceScatter, to.clone())),
            (Layout::Partial, _) => Some((Self::AllReduce, Layout::Replicate)),
            (Layout::Shard(a, _), Layout::Shard(b, _)) if a != b => {
                Some((Self::AllToAll, to.clone()))
            }
            (Layout::Shard(..), _) => Some((Self::AllGather, Layout::Replicate)),
        }
    }
}

impl Cluster {
    /// `nbytes` is the size of the whole tensor. The ring goes at the pace of its slowest link.
    pub fn collective_time(&self, kind: Collective, group: &[DeviceId], nbytes: Bytes) -> Nanos {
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
        let slowest = group.iter().tuple_combinations().map(time).max().unwrap_or(0);
        Nanos(slowest.min(LIMIT.into()) as u64)
    }

    /// The links and buses that a collective among these devices occupies.
    pub fn ring(&self, group: &[DeviceId]) -> impl Iterator<Item = Resource> {
        group.iter().circular_tuple_windows().map(|(&a, &b)| Resource::link(self, a, b)).unique()
    }

    /// How long one group takes to hand a tensor to another, given the `time` of each of the
    /// [`hops`]. Hops that share a sender or a bus take turns.
    pub fn handover_time(
        &self,
        senders: &[DeviceId],
        receivers: &[DeviceId],
        time: impl Fn(DeviceId, DeviceId) -> Nanos,
    ) -> Nanos {
        let mut busy = FxHashMap::<Resource, Nanos>::default();
        for (from, to) in hops(senders, receivers) {
            for resource in [Resource::Device(from), Resource::link(self, from, to)] {
                let total = busy.entry(resource).or_default();
                *total = total.saturating_add(time(from, to));
            }
        }
        busy.into_values().max().unwrap_or_default()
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

/// Between groups a tensor travels whole. Each receiver gets it from the sender of its own rank.
pub fn hops<'a>(
    senders: &'a [DeviceId],
    receivers: &'a [DeviceId],
) -> impl Iterator<Item = (DeviceId, DeviceId)> + 'a {
    senders.iter().copied().cycle().zip(receivers.iter().copied())
}
