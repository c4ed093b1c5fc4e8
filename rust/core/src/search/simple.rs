//! The strategies that follow a fixed rule. A group goes wherever the rule sends its first node.

use crate::model::{DeviceId, PerDevice, PerTask, Problem, Residency, TaskId};
use crate::tables::Table;
use crate::units::{Bytes, Nanos};
use std::cmp::Reverse;

use itertools::Itertools;

/// The first device that each task may use.
pub fn single(problem: &Problem) -> PerTask<DeviceId> {
    problem.tasks().map(|task| problem.demand.nearest(task, DeviceId(0))).collect()
}

/// Node `i` goes to device `i mod n`, or to the next one that it may use.
pub fn round_robin(problem: &Problem) -> PerTask<DeviceId> {
    let mut chosen = Table::filled(problem.len(), None);
    for (node, &task) in problem.task_of.iter().enumerate() {
        let turn = DeviceId::new(node % problem.cluster.len());
        chosen[problem.leader[task]].get_or_insert_with(|| {
            let next = problem.demand.devices(task).find(|&device| device >= turn);
            next.unwrap_or(problem.demand.nearest(task, turn))
        });
    }
    problem.leader.iter().map(|&leader| chosen[leader].unwrap_or_default()).collect()
}

/// Pinned work first. Then, heaviest first, the device whose load would be least with it, among
/// those with room for its resident bytes.
pub fn cost_based(problem: &Problem, room: &PerDevice<Bytes>) -> PerTask<DeviceId> {
    let demand = &problem.demand;
    greedy(problem, room, |tasks| tasks.iter().map(|&task| demand.least_time(task)).sum::<Nanos>())
}

/// As [`cost_based`], but the largest holders of memory go first.
pub fn largest_first(problem: &Problem) -> PerTask<DeviceId> {
    let empty = Residency::new(problem);
    greedy(problem, &problem.capacity, |tasks| empty.with(tasks, DeviceId(0)))
}

fn greedy<W: Ord>(
    problem: &Problem,
    room: &PerDevice<Bytes>,
    weight: impl Fn(&[TaskId]) -> W,
) -> PerTask<DeviceId> {
    let (demand, members) = (&problem.demand, problem.members());
    let priority = |tasks: &&[TaskId]| {
        let is_free = demand.devices(tasks[0]).nth(1).is_some();
        (is_free, Reverse(weight(tasks)), tasks.iter().map(|&task| problem.node(task)).min())
    };
    let mut devices = Table::filled(problem.len(), DeviceId(0));
    let (mut loads, mut residency) =
        (problem.cluster.per_device(Nanos::ZERO), Residency::new(problem));
    for tasks in members.iter().filter(|tasks| !tasks.is_empty()).sorted_by_cached_key(priority) {
        let outcome = |device: DeviceId| {
            let held =
                if problem.memory_may_bind { residency.with(tasks, device) } else { Bytes::ZERO };
            let time: Nanos = tasks.iter().map(|&task| demand.time(task, device)).sum();
            (held.saturating_sub(room[device]), loads[device] + time, device)
        };
        let (_, load, device) = demand.devices(tasks[0]).map(outcome).min().unwrap_or_default();
        loads[device] = load;
        for &task in tasks {
            residency.add(task, device);
            devices[task] = device;
        }
    }
    devices
}

/// The tasks in order, on each device in turn until its room is full. The fastest are filled first.
pub fn in_turn(problem: &Problem, room: &PerDevice<Bytes>) -> PerTask<DeviceId> {
    let (demand, members) = (&problem.demand, problem.members());
    let total =
        |alike: &Vec<DeviceId>| problem.tasks().map(|t| demand.time(t, alike[0])).sum::<Nanos>();
    let totals = problem.device_classes.iter().map(total).collect_vec();
    let line =
        problem.cluster.ids().sorted_by_key(|&d| totals[problem.device_class_of[d]]).collect_vec();
    let (mut devices, mut residency) =
        (Table::filled(problem.len(), line[0]), Residency::new(problem));
    let mut turn = 0;
    for tasks in members.iter().filter(|tasks| !tasks.is_empty()) {
        let has_room =
            |device| !room[device].is_zero() && residency.with(tasks, device) <= room[device];
        let mut turns =
            (turn..line.len()).chain(0..turn).filter(|&at| demand.allows(tasks[0], line[at]));
        let at = turns.clone().find(|&at| has_room(line[at])).or(turns.next()).unwrap_or(turn);
        // A pin takes one group out of turn, but not those after it.
        turn = if demand.allows(tasks[0], line[turn]) { at } else { turn };
        for &task in tasks {
            residency.add(task, line[at]);
            devices[task] = line[at];
        }
    }
    devices
}
