//! A fast estimate of a schedule, for the inner loops: no program, no buffers, one pass.
//!
//! It is never above the simulation, so the judge may drop an offer whose estimate is too slow.

use crate::model::{DeviceId, PerTask, Placement, Problem, TaskId};
use crate::runtime::Schedule;
use crate::tables::{Table, sorted_by_key};
use crate::units::Nanos;

/// Whether nothing that the estimate leaves out can matter.
pub fn is_exact(problem: &Problem) -> bool {
    problem.runtime.schedule == Schedule::Dataflow
        && !problem.memory_may_bind
        && problem.written_into.is_blank()
}

/// When all that the task waits for has reached `device`.
#[inline]
pub fn ready(
    problem: &Problem,
    task: TaskId,
    device: DeviceId,
    devices: &PerTask<DeviceId>,
    finish: &PerTask<Nanos>,
) -> Nanos {
    let mut ready = problem.after[task].iter().map(|&t| finish[t]).fold(Nanos::ZERO, Nanos::max);
    for &flow in &problem.reads[task] {
        let made =
            if problem.is_input(flow) { Nanos::ZERO } else { finish[problem.flows[flow].source] };
        ready = ready.max(made + problem.price(flow, problem.home(flow, devices), device));
    }
    ready
}

/// Each task's finish, when every device runs its tasks in order and as early as it can.
pub fn finishes(problem: &Problem, Placement { devices, order }: &Placement) -> PerTask<Nanos> {
    let mut finish = Table::filled(problem.len(), Nanos::ZERO);
    let mut free = problem.cluster.per_device(Nanos::ZERO);
    for &task in order {
        let device = devices[task];
        let start = ready(problem, task, device, devices, &finish).max(free[device]);
        finish[task] = start + problem.demand.time(task, device);
        free[device] = finish[task];
    }
    finish
}

pub fn latest(times: &[Nanos]) -> Nanos {
    times.iter().copied().fold(Nanos::ZERO, Nanos::max)
}

/// The tasks by start time. Ties keep tasks of no length first and edges going forward.
pub fn order_by_start(
    problem: &Problem,
    devices: &PerTask<DeviceId>,
    finish: impl Fn(TaskId) -> Nanos,
) -> Vec<TaskId> {
    let key = |task: TaskId| {
        let time = problem.duration(task, devices[task]);
        (finish(task) - time).0 << 1 | u64::from(!time.is_zero())
    };
    sorted_by_key(problem.tasks(), key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{for_cases, random_placement};

    #[test]
    fn the_estimate_is_the_simulated_latency_unless_memory_binds() {
        for_cases(500, 30, |_, problem, rng| {
            let placement = random_placement(problem, rng);
            let estimate = latest(&finishes(problem, &placement));
            let (waits, latency) = (
                problem.memory_policy(&placement).room.is_some(),
                problem.simulate(&placement).latency,
            );
            assert!(estimate == latency || (waits && estimate < latency));
        });
    }
}
