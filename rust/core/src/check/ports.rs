//! What the `workers` runtime shares: a machine's cores, and the ports that transfers pass.
//!
//! The checker does not share out bandwidth again. It tests that each port could have carried all its
//! transfers within the times that are claimed for them, by serving the earliest deadline first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Checker;
use crate::graph::NodeId;
use crate::model::{DeviceId, Resource};
use crate::plan::Transfer;
use crate::tables::sort_by_key;
use crate::units::Nanos;
use crate::{Result, bail};

/// A transfer, as one of its ports sees it.
#[derive(Clone, Copy)]
pub(super) struct Passage {
    opens: Nanos,
    closes: Nanos,
    work: Nanos,
}

/// The nodes that are running on a machine with several cores.
#[derive(Clone, Default)]
pub(super) struct Cores {
    latest_start: Nanos,
    taken: u32,
    running: BinaryHeap<Reverse<(Nanos, u32)>>,
}

impl Checker<'_> {
    /// A machine starts its nodes in order, each on cores that are free.
    pub(super) fn take_cores(
        &mut self,
        node: NodeId,
        device: DeviceId,
        start: Nanos,
        time: Nanos,
    ) -> Result<()> {
        let (own, width) = (&mut self.cores[device], self.graph.cores(node));
        while let Some(&Reverse((finish, width))) = own.running.peek()
            && finish <= start
        {
            own.running.pop();
            own.taken -= width;
        }
        let cores = self.cluster.devices[device].cores;
        require!(
            width <= cores,
            "'{}' takes {width} cores, but its machine has {cores}.",
            self.graph.node_name(node)
        );
        require!(
            start >= own.latest_start && width <= cores - own.taken,
            "'{}' starts out of turn, or on cores that are busy.",
            self.graph.node_name(node)
        );
        (own.latest_start, own.taken) = (start, own.taken + width);
        own.running.push(Reverse((start + time, width)));
        Ok(())
    }

    /// Notes a transfer that would take `idle_time` on its own.
    pub(super) fn pass_ports(&mut self, transfer: Transfer, idle_time: Nanos) {
        let Transfer { tensor, source, destination, start_ns, time_ns } = transfer;
        let latency = self.cost_model.latency(tensor, source, destination, idle_time);
        let passage = Passage {
            opens: start_ns + latency,
            closes: start_ns + time_ns,
            work: idle_time - latency,
        };
        for port in self.cluster.ports(source, destination) {
            self.links.entry(port).or_default().1 += passage.work;
            self.passages.entry(port).or_default().push(passage);
        }
    }

    pub(super) fn check_ports(&mut self) -> Result<()> {
        for (port, passages) in &mut self.passages {
            let Some(late) = first_late(passages) else { continue };
            let name = match *port {
                Resource::Out(device) | Resource::In(device) => {
                    format!("The port of {}", self.cluster.devices[device])
                }
                _ => "A bus".into(),
            };
            bail!(InvalidPlan, "{name} cannot carry all that is said to arrive by {late}.");
        }
        Ok(())
    }
}

/// The first deadline that is missed.
fn first_late(passages: &mut [Passage]) -> Option<Nanos> {
    sort_by_key(passages, |passage| passage.opens.0);
    let (mut now, mut open) = (Nanos::ZERO, BinaryHeap::<Reverse<(Nanos, Nanos)>>::new());
    for next in passages.iter().map(Some).chain([None]) {
        let until = next.map_or(Nanos::MAX, |passage| passage.opens);
        while now < until
            && let Some(Reverse((closes, left))) = open.pop()
        {
            let served = left.min(until - now);
            now += served;
            // Shares are floats, so a time may be short by their rounding.
            if now > closes + Nanos(closes.0 >> 30) {
                return Some(closes);
            }
            open.extend((served < left).then_some(Reverse((closes, left - served))));
        }
        now = until;
        open.extend(
            next.filter(|own| !own.work.is_zero()).map(|own| Reverse((own.closes, own.work))),
        );
    }
    None
}
