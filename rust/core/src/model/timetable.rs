//! When each task starts, and how long each send lasts, under the `workers` runtime.
//!
//! A transfer is slowed by others that come later in the program, so these times cannot be found in
//! the program's order. They are found here, event by event, and the program is then given them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::room::Room;
use super::sends::Router;
use super::*;
use crate::graph::PerNode;
use crate::tables::{Lists, SparseLists, Table};
use crate::units::{Bytes, Nanos};

#[derive(Clone, Copy, Default)]
pub struct Trip {
    flow: FlowId,
    pub destination: DeviceId,
    left: Nanos,
    /// From leaving to arriving. Until it has arrived, the time on an idle link.
    pub time: Nanos,
}

pub struct Timetable {
    pub starts: PerNode<Nanos>,
    /// The tasks as they started.
    pub order: Vec<TaskId>,
    pub trips: Lists<FlowId, Trip>,
    pub latency: Nanos,
}

/// Decides what a device runs next.
pub trait Dispatcher {
    /// All that the task waits for has reached its device.
    fn add_ready(&mut self, task: TaskId);

    /// Takes a task that starts now. It may wake other devices, which are then asked again.
    fn next(&mut self, device: DeviceId, state: &mut State) -> Option<TaskId>;

    fn finish(&mut self, _task: TaskId, _state: &mut State) {}
}

/// What a [`Dispatcher`] sees.
pub struct State<'a> {
    pub idle_cores: PerDevice<u32>,
    pub network: Network<'a>,
    pub trips: Lists<FlowId, Trip>,
    pub woken: Vec<DeviceId>,
}

/// Each device starts its tasks in the plan's order.
struct InOrder<'a> {
    problem: &'a Problem<'a>,
    queues: Lists<DeviceId, TaskId>,
    started: PerDevice<usize>,
    is_ready: PerTask<bool>,
    room: Option<Room<'a>>,
}

impl Dispatcher for InOrder<'_> {
    fn add_ready(&mut self, task: TaskId) {
        self.is_ready[task] = true;
    }

    fn next(&mut self, device: DeviceId, state: &mut State) -> Option<TaskId> {
        let task = *self.queues[device].get(self.started[device])?;
        let can_start = self.is_ready[task]
            && self.problem.width(task, device) <= state.idle_cores[device]
            && self.room.as_mut().is_none_or(|room| room.admit(task, &mut state.woken));
        self.started[device] += usize::from(can_start);
        can_start.then_some(task)
    }

    fn finish(&mut self, task: TaskId, state: &mut State) {
        self.room.iter_mut().for_each(|room| room.finish(task, &mut state.woken));
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Finish(TaskId),
    /// The link's latency has passed for the trip at this position.
    Join(u32),
    Arrive(u32),
}

struct Clock<'a, D> {
    problem: &'a Problem<'a>,
    devices: &'a PerTask<DeviceId>,
    dispatcher: D,
    state: State<'a>,
    /// The tasks that wait for each without reading it, and how much each task still waits for.
    followers: SparseLists<TaskId, TaskId>,
    missing: PerTask<u32>,
    events: BinaryHeap<Reverse<(Nanos, Event)>>,
    now: Nanos,
}

impl Problem<'_> {
    /// With `room` for each device's activations, a task waits until what it makes will fit.
    pub fn timetable(&self, placement: &Placement, room: Option<&PerDevice<Bytes>>) -> Timetable {
        let Placement { devices, order } = placement;
        let in_order = InOrder {
            problem: self,
            queues: Lists::group(
                self.cluster.len(),
                order.iter().map(|&task| (devices[task], task)),
            ),
            started: self.cluster.per_device(0),
            is_ready: Table::filled(self.len(), false),
            room: room.map(|room| Room::new(self, placement, room)),
        };
        self.dispatch(devices, in_order)
    }

    pub fn dispatch(&self, devices: &PerTask<DeviceId>, dispatcher: impl Dispatcher) -> Timetable {
        let (mut router, mut trips) =
            (Router::new(self), Lists::with_capacity(self.flows.len(), 0));
        for flow in self.flows.ids() {
            let home = router.route(self, flow, devices);
            trips.push(router.destinations().iter().map(|&destination| Trip {
                flow,
                destination,
                left: Nanos::ZERO,
                time: self.price(flow, home, destination),
            }));
        }
        let waits = self.tasks().flat_map(|task| self.after[task].iter().map(move |&t| (t, task)));
        let state = State {
            idle_cores: self.cluster.devices.map(|device| device.cores),
            network: Network::new(self.cluster),
            trips,
            woken: self.cluster.ids().collect(),
        };
        let clock = Clock {
            problem: self,
            devices,
            dispatcher,
            state,
            followers: SparseLists::group(waits),
            missing: self
                .tasks()
                .map(|t| (self.reads[t].len() + self.after[t].len()) as u32)
                .collect(),
            events: BinaryHeap::new(),
            now: Nanos::ZERO,
        };
        clock.run()
    }
}

impl<D: Dispatcher> Clock<'_, D> {
    fn run(mut self) -> Timetable {
        let problem = self.problem;
        let (mut starts, mut order) = (Table::filled(problem.len(), Nanos::ZERO), Vec::new());
        let mut ended = Vec::new();
        for task in problem.tasks().filter(|&task| self.missing[task] == 0) {
            self.dispatcher.add_ready(task);
        }
        problem.inputs().for_each(|input| self.hand_out(input));
        loop {
            while let Some(device) = self.state.woken.pop() {
                while self.state.idle_cores[device] > 0
                    && let Some(task) = self.dispatcher.next(device, &mut self.state)
                {
                    self.state.idle_cores[device] -= problem.width(task, device);
                    starts[problem.node(task)] = self.now;
                    order.push(task);
                    self.schedule(self.now + problem.duration(task, device), Event::Finish(task));
                }
            }
            let timer = self.events.peek().map_or(Nanos::MAX, |first| first.0.0);
            match timer.min(self.state.network.next_update) {
                Nanos::MAX => break,
                next => self.now = next,
            }
            while let Some(&Reverse((time, event))) = self.events.peek()
                && time == self.now
            {
                self.events.pop();
                match event {
                    Event::Finish(task) => self.finish(task),
                    Event::Join(trip) => self.join(trip),
                    Event::Arrive(trip) => self.arrive(trip),
                }
            }
            if self.state.network.next_update == self.now {
                self.state.network.update(&mut ended);
                ended.drain(..).for_each(|trip| self.arrive(trip));
            }
        }
        Timetable { starts, order, trips: self.state.trips, latency: self.now }
    }

    fn schedule(&mut self, time: Nanos, event: Event) {
        self.events.push(Reverse((time, event)));
    }

    fn finish(&mut self, task: TaskId) {
        let (problem, device) = (self.problem, self.devices[task]);
        self.state.idle_cores[device] += problem.width(task, device);
        self.state.woken.push(device);
        self.dispatcher.finish(task, &mut self.state);
        problem.makes(task).for_each(|flow| self.hand_out(flow));
        (0..self.followers[task].len()).for_each(|at| self.satisfy(self.followers[task][at]));
    }

    /// The flow has been made.
    fn hand_out(&mut self, flow: FlowId) {
        self.deliver(flow, self.problem.home(flow, self.devices));
        for at in self.state.trips.span(flow) {
            self.state.trips.items_mut()[at].left = self.now;
            match self.latency(at as u32).1 {
                Nanos::ZERO => self.join(at as u32),
                latency => self.schedule(self.now + latency, Event::Join(at as u32)),
            }
        }
    }

    /// The two ends of a trip, and its latency.
    fn latency(&self, trip: u32) -> ((DeviceId, DeviceId), Nanos) {
        let Trip { flow, destination, time, .. } = self.state.trips.items()[trip as usize];
        let (problem, home) = (self.problem, self.problem.home(flow, self.devices));
        (
            (home, destination),
            problem.cost_model.latency(problem.flows[flow].tensor, home, destination, time),
        )
    }

    fn join(&mut self, trip: u32) {
        let (ends, latency) = self.latency(trip);
        match self.state.trips.items()[trip as usize].time - latency {
            Nanos::ZERO => self.arrive(trip),
            work => self.state.network.add(self.now, ends, work, trip),
        }
    }

    fn arrive(&mut self, at: u32) {
        let trip = &mut self.state.trips.items_mut()[at as usize];
        let Trip { flow, destination, left, time } = *trip;
        // Floats cannot count the nanoseconds of a very long transfer.
        if self.now < left + time {
            return self.schedule(left + time, Event::Arrive(at));
        }
        trip.time = self.now - left;
        self.deliver(flow, destination);
    }

    fn deliver(&mut self, flow: FlowId, device: DeviceId) {
        let (problem, devices) = (self.problem, self.devices);
        for &reader in problem.readers[flow].iter().filter(|&&reader| devices[reader] == device) {
            self.satisfy(reader);
        }
    }

    fn satisfy(&mut self, task: TaskId) {
        self.missing[task] -= 1;
        if self.missing[task] == 0 {
            self.dispatcher.add_ready(task);
            self.state.woken.push(self.devices[task]);
        }
    }
}
