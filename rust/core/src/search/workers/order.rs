//! A good order for given devices: the plan is simulated, and each free core takes the most urgent
//! task that is ready. The order in which they start is then the plan's.
//!
//! A port shares itself evenly among its transfers, so an urgent one is slowed by all the others. A
//! task whose result would join a backlog therefore gives way to one whose result stays at home.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::model::{
    DeviceId, Dispatcher, PerDevice, PerTask, Placement, Problem, State, TaskId, Timetable,
};
use crate::search::budgets;
use crate::tables::{Table, inverse, sorted_by_key};
use crate::units::Nanos;

/// A placement, and what it comes to. Waiting for memory counts only where there are cores: tasks
/// that run side by side can then fill a machine, and no later search would mend that.
#[derive(Clone)]
pub struct Trial {
    pub placement: Placement,
    pub latency: Nanos,
    /// The time of its transfers on idle links.
    pub traffic: Nanos,
    /// What it took to find out.
    pub steps: usize,
}

/// How tasks are dispatched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DispatchRule {
    /// From this many transfers in flight on a port, a task that would send through it gives way.
    pub backlog: u32,
    /// In the longest way that is left from a task, transfers count this many times over. Without it,
    /// the given order says what is urgent.
    pub transfer_weight: Option<u64>,
}

struct Greedy<'a> {
    problem: &'a Problem<'a>,
    devices: &'a PerTask<DeviceId>,
    by_urgency: &'a [TaskId],
    place: PerTask<u32>,
    sends: PerTask<bool>,
    backlog: u32,
    /// Per device, the places of its ready tasks: those that send nothing, and the others.
    ready: PerDevice<[BinaryHeap<Reverse<u32>>; 2]>,
}

impl Dispatcher for Greedy<'_> {
    fn add_ready(&mut self, task: TaskId) {
        self.ready[self.devices[task]][usize::from(self.sends[task])]
            .push(Reverse(self.place[task]));
    }

    fn next(&mut self, device: DeviceId, state: &mut State) -> Option<TaskId> {
        let [staying, sending] =
            self.ready[device].each_ref().map(|own| own.peek().map(|first| first.0));
        let is_held_up = |place: u32| {
            let trips = self
                .problem
                .makes(self.by_urgency[place as usize])
                .flat_map(|flow| &state.trips[flow]);
            trips
                .into_iter()
                .any(|trip| state.network.backlog(device, trip.destination) >= self.backlog)
        };
        let place = match (staying, sending) {
            (Some(staying), Some(sending)) if staying < sending || is_held_up(sending) => staying,
            _ => sending.or(staying)?,
        };
        let task = self.by_urgency[place as usize];
        if self.problem.width(task, device) > state.idle_cores[device] {
            return None;
        }
        self.ready[device][usize::from(self.sends[task])].pop();
        Some(task)
    }
}

/// The tasks by the longest way that is still to go from each.
fn by_rank(problem: &Problem, devices: &PerTask<DeviceId>, transfer_weight: u64) -> Vec<TaskId> {
    let mut rank = Table::filled(problem.len(), Nanos::ZERO);
    for task in problem.tasks().rev() {
        rank[task] = rank[task].saturating_add(problem.duration(task, devices[task]));
        for (before, flow) in problem.predecessors(task) {
            let price = flow
                .map_or(Nanos::ZERO, |flow| problem.price(flow, devices[before], devices[task]));
            rank[before] = rank[before].max(rank[task].saturating_add(price * transfer_weight));
        }
    }
    sorted_by_key(problem.tasks(), |task| !rank[task].0)
}

impl Trial {
    /// The placement in its own order.
    pub fn new(problem: &Problem, placement: Placement) -> Self {
        let timetable = problem.timetable(&placement, None);
        Self::timed(problem, placement.devices, timetable)
    }

    fn timed(problem: &Problem, devices: PerTask<DeviceId>, timetable: Timetable) -> Self {
        let Timetable { order, trips, latency, .. } = timetable;
        let prices = problem.flows.ids().flat_map(|flow| {
            let home = problem.home(flow, &devices);
            trips[flow].iter().map(move |trip| problem.price(flow, home, trip.destination))
        });
        let steps = problem.size()
            + budgets::TRIP * trips.items().len()
            + problem.cluster.len().pow(2) / 16
            + 50;
        let (traffic, placement) = (prices.sum(), Placement { devices, order });
        let may_wait = problem.memory_may_bind && problem.has_cores();
        let latency = if may_wait { problem.simulate(&placement).latency } else { latency };
        Self { placement, latency, traffic, steps }
    }

    pub fn best_of(problem: &Problem, placement: &Placement, rules: &[DispatchRule]) -> Self {
        let trials = rules.iter().map(|&rule| Self::dispatched(problem, placement, rule));
        trials
            .min_by_key(|trial| trial.latency)
            .unwrap_or_else(|| Self::new(problem, placement.clone()))
    }

    pub fn dispatched(
        problem: &Problem,
        Placement { devices, order }: &Placement,
        rule: DispatchRule,
    ) -> Self {
        let ranked =
            rule.transfer_weight.map(|transfer_weight| by_rank(problem, devices, transfer_weight));
        let by_urgency = ranked.as_ref().unwrap_or(order);
        let sends = |task: TaskId| {
            problem
                .makes(task)
                .flat_map(|flow| &problem.readers[flow])
                .any(|&t| devices[t] != devices[task])
        };
        let greedy = Greedy {
            problem,
            devices,
            by_urgency,
            place: inverse(by_urgency),
            sends: problem.tasks().map(sends).collect(),
            backlog: rule.backlog,
            ready: problem.cluster.per_device(Default::default()),
        };
        Self::timed(problem, devices.clone(), problem.dispatch(devices, greedy))
    }
}

/// The most often useful first, as a large graph can afford only a few.
pub const RULES: [DispatchRule; 7] = [
    DispatchRule { backlog: 6, transfer_weight: Some(1) },
    DispatchRule { backlog: u32::MAX, transfer_weight: None },
    DispatchRule { backlog: u32::MAX, transfer_weight: Some(1) },
    DispatchRule { backlog: 2, transfer_weight: None },
    DispatchRule { backlog: 6, transfer_weight: Some(8) },
    DispatchRule { backlog: 2, transfer_weight: Some(1) },
    DispatchRule { backlog: 12, transfer_weight: Some(3) },
];

/// The same devices, in the quickest order that was found and is no further from fitting.
pub fn well_ordered(problem: &Problem, placement: Placement, effort: f64) -> Placement {
    let (mut left, overflow) =
        ((budgets::ORDERS as f64 * effort) as usize, problem.overflow(&placement));
    let latency = |placement: &Placement, unbound: Nanos| match problem.memory_may_bind {
        true => problem.simulate(placement).latency,
        false => unbound,
    };
    let mut best =
        (latency(&placement, problem.timetable(&placement, None).latency), placement.clone());
    for rule in RULES {
        let trial = Trial::dispatched(problem, &placement, rule);
        if trial.latency < best.0 && problem.overflow(&trial.placement) <= overflow {
            let latency = latency(&trial.placement, trial.latency);
            best = if latency < best.0 { (latency, trial.placement) } else { best };
        }
        let Some(rest) = left.checked_sub(2 * trial.steps) else { break };
        left = rest;
    }
    best.1
}
