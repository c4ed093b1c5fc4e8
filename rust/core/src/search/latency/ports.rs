//! A list scheduler's picture of a network: each new copy is booked on the ports of both its ends,
//! and has a price. Fair sharing is slower than such bookings, and the price makes up for that.

use super::gaps::Timeline;
use super::list::Booking;
use crate::model::{DeviceId, FlowId, PerDevice, PerFlow, PerTask, Problem, Resource, TaskId};
use crate::tables::Table;
use crate::units::Nanos;

#[derive(Clone, Copy)]
pub struct TransferPricing<'a> {
    /// Each nanosecond of a new copy counts this much against a device.
    pub price: f64,
    /// Only the devices before this position are used, where a task allows.
    pub devices: usize,
    /// Leaving its device here counts as one more copy of a task's result.
    pub homes: Option<&'a PerTask<DeviceId>>,
}

/// A copy that has been booked, and the one of the same flow before it.
#[derive(Clone, Copy)]
struct Booked {
    device: DeviceId,
    arrival: Nanos,
    previous: Option<u32>,
}

pub struct Ports<'a> {
    problem: &'a Problem<'a>,
    outs: PerDevice<Timeline>,
    ins: PerDevice<Timeline>,
    /// All buses are taken for one.
    bus: Timeline,
    copies: Table<u32, Booked>,
    latest: PerFlow<Option<u32>>,
    /// Of the task at hand: its operands, with when and where each is made, the earliest first.
    operands: Vec<(Nanos, DeviceId, FlowId)>,
    follows: Nanos,
}

impl<'a> Ports<'a> {
    pub fn new(problem: &'a Problem, shortest: Nanos) -> Self {
        let bus = Timeline::new(shortest.max(Nanos(1)));
        Self {
            problem,
            outs: problem.cluster.per_device(bus.clone()),
            ins: problem.cluster.per_device(bus.clone()),
            bus,
            copies: Table::default(),
            latest: Table::filled(problem.flows.len(), None),
            operands: Vec::new(),
            follows: Nanos::ZERO,
        }
    }

    /// `home` gives an input's device, unless that is still open.
    pub fn turn_to(
        &mut self,
        task: TaskId,
        bookings: &PerTask<Booking>,
        home: impl Fn(FlowId) -> Option<DeviceId>,
    ) {
        let problem = self.problem;
        let finish = |task: TaskId| bookings[task].finish;
        self.follows = problem.after[task].iter().copied().map(finish).max().unwrap_or_default();
        self.operands.clear();
        self.operands.extend(problem.reads[task].iter().filter_map(|&flow| {
            let source = problem.flows[flow].source;
            match problem.is_input(flow) {
                true => Some((Nanos::ZERO, home(flow)?, flow)),
                false => Some((finish(source), bookings[source].device, flow)),
            }
        }));
        self.operands.sort_unstable();
    }

    fn arrival(&self, flow: FlowId, device: DeviceId) -> Option<Nanos> {
        let copies = std::iter::successors(self.latest[flow], |&copy| self.copies[copy].previous);
        copies
            .map(|copy| self.copies[copy])
            .find(|copy| copy.device == device)
            .map(|copy| copy.arrival)
    }

    /// When the task at hand could start if the ports were idle, and the time of its new copies.
    pub fn at_best(&self, device: DeviceId) -> (Nanos, Nanos) {
        let (mut ready, mut copying) = (self.follows, Nanos::ZERO);
        for &(made, home, flow) in &self.operands {
            let there = if home == device { Some(made) } else { self.arrival(flow, device) };
            let price =
                if there.is_some() { Nanos::ZERO } else { self.problem.price(flow, home, device) };
            (ready, copying) = (ready.max(there.unwrap_or(made + price)), copying + price);
        }
        (ready, copying)
    }

    /// When its operands would all be on the device. With `books`, their copies are booked.
    pub fn ready(&mut self, device: DeviceId, books: bool) -> Nanos {
        const MOST_TRIES: usize = 8;
        let (problem, mut ready, mut port_free) = (self.problem, self.follows, Nanos::ZERO);
        for at in 0..self.operands.len() {
            let (made, home, flow) = self.operands[at];
            if let Some(there) =
                if home == device { Some(made) } else { self.arrival(flow, device) }
            {
                ready = ready.max(there);
                continue;
            }
            let price = problem.price(flow, home, device);
            let latency =
                problem.cost_model.latency(problem.flows[flow].tensor, home, device, price);
            let (ports, work) = (|| problem.cluster.ports(home, device), price - latency);
            let mut start = made.max(port_free);
            for tries in (0..).take_while(|_| !work.is_zero()) {
                let free = ports().fold(start, |start, port| match tries < MOST_TRIES {
                    true => self.timeline(port).earliest(start, work),
                    false => self.timeline(port).tail().max(start),
                });
                if std::mem::replace(&mut start, free) == free {
                    break;
                }
            }
            (port_free, ready) = (start + work, ready.max(start + price));
            if books {
                ports()
                    .filter(|_| !work.is_zero())
                    .for_each(|port| self.timeline(port).occupy(start, start + work));
                let copy = Booked { device, arrival: start + price, previous: self.latest[flow] };
                self.latest[flow] = Some(self.copies.push(copy));
            }
        }
        ready
    }

    fn timeline(&mut self, port: Resource) -> &mut Timeline {
        match port {
            Resource::Out(device) => &mut self.outs[device],
            Resource::In(device) => &mut self.ins[device],
            _ => &mut self.bus,
        }
    }
}
