//! When memory is the obstacle: finding any placement that fits, or a reason why none can.

use rand::RngExt;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::pipeline::{self, Supernodes};
use super::{Best, budgets, latency, simple};
use crate::Result;
use crate::model::{DeviceId, Placement, Problem, Residency, TaskId};
use crate::plan::Objective;
use crate::units::Bytes;

/// A plain reason why no placement can fit.
#[derive(Clone, Copy)]
pub enum Obstacle {
    /// The weights are more than all the devices hold.
    Weights { needed: Bytes, capacity: Bytes },
    /// One task, with its group's weights, is more than the largest device that it may use holds.
    Task { task: TaskId, has_group: bool, needed: Bytes, capacity: Bytes },
}

/// A search that found nothing.
pub struct Failure<'a> {
    pub best: Best<'a>,
    pub obstacle: Option<Obstacle>,
    /// Whether the strategy follows a fixed rule, and whether it asked for a pipeline.
    pub by_rule: bool,
    pub contiguous: bool,
}

impl Failure<'_> {
    /// The placement that overflows least. If the search met none, this looks for one.
    pub fn nearest_miss(&mut self) -> Option<Placement> {
        let (problem, best) = (self.best.search.problem, &mut self.best);
        best.load_cap = None;
        if let (None, Ok(supernodes)) = (&best.nearest, Supernodes::new(problem)) {
            pipeline::near_miss(best, &supernodes);
        }
        if best.nearest.is_none() && !self.contiguous {
            best.offer_devices(simple::largest_first(problem));
        }
        best.nearest.take().map(|(_, placement)| placement)
    }
}

pub fn obstacle(problem: &Problem) -> Option<Obstacle> {
    if !problem.memory_may_bind {
        return None;
    }
    let capacity = problem.capacity.iter().copied().fold(Bytes::ZERO, Bytes::saturating_add);
    if problem.total_resident > capacity {
        return Some(Obstacle::Weights { needed: problem.total_resident, capacity });
    }
    // Whatever the order, a task's operands and results are live together.
    let working_set = |&task: &TaskId| -> Bytes {
        let flows = problem.reads[task].iter().copied().chain(problem.makes(task));
        let holds = problem.holds[task].iter().map(|&(bytes, _)| bytes);
        flows.map(|flow| problem.bytes_at_home(flow)).chain(holds).sum()
    };
    let empty = Residency::new(problem);
    problem.members().iter().find_map(|tasks| {
        let task = *tasks.iter().max_by_key(|task| working_set(task))?;
        let needed = empty.with(tasks, DeviceId(0)) + working_set(&task);
        let capacity = problem.demand.devices(task).map(|device| problem.capacity[device]).max()?;
        let has_group = tasks.len() > 1;
        (needed > capacity).then_some(Obstacle::Task { task, has_group, needed, capacity })
    })
}

/// While nothing fits, walks from the nearest miss by moves and swaps that add no overflow.
pub fn repair(best: &mut Best) {
    let (search, problem) = (best.search, best.search.problem);
    if best.found.is_none() {
        best.offer_devices(simple::cost_based(problem, &problem.capacity));
        best.offer_devices(simple::largest_first(problem));
    }
    let is_open = best.found.is_none() && !best.is_settled();
    let Some((mut overflow, mut current)) = best.nearest.clone().filter(|_| is_open) else {
        return;
    };
    let (members, mut rng) = (problem.members(), search.rng(usize::MAX));
    let tasks: Vec<TaskId> = problem.tasks().collect();
    for _ in 0..search.steps(budgets::REPAIR / (problem.size() + 100)) {
        if overflow.is_zero() || search.control.is_stopped() {
            break;
        }
        let mut next = current.clone();
        let mut send = |task: TaskId, device: DeviceId| {
            if problem.demand.allows(task, device) {
                members[problem.leader[task]].iter().for_each(|&task| next.devices[task] = device);
            }
        };
        let first = rng.random_range(0..tasks.len());
        let target = problem.demand.devices(tasks[first]).choose(&mut rng).unwrap_or_default();
        let length = 1 << rng.random_range(0..=tasks.len().ilog2() / 2);
        current.order[first..].iter().take(length).for_each(|&task| send(task, target));
        if let Some(&other) =
            tasks.choose(&mut rng).filter(|&&other| current.devices[other] == target)
        {
            send(other, current.devices[current.order[first]]);
        }
        if rng.random_bool(0.05) {
            next.order.clone_from(search.tight_orders().choose(&mut rng).unwrap_or(&tasks));
        }
        let next = problem.arranged(next);
        let next_overflow = problem.overflow(&next);
        if next_overflow <= overflow {
            (overflow, current) = (next_overflow, next);
        }
    }
    best.is_cut_short |= !overflow.is_zero();
    best.offer_as_it_is(current);
}

/// While nothing fits, asks the latency search, which alone chooses the order freely. Returns whether
/// its plan was of use.
pub fn borrow_schedule(best: &mut Best, contiguous: bool) -> Result<bool> {
    if best.found.is_some() || best.is_settled() || !best.search.problem.memory_may_bind {
        return Ok(false);
    }
    let mut by_latency = Best::new(best.search, Objective::Latency);
    latency::search(&mut by_latency)?;
    let Some((_, Placement { devices, order })) = by_latency.found else { return Ok(false) };
    let devices = if contiguous {
        let supernodes = Supernodes::new(best.search.problem)?;
        supernodes.as_pipeline(&supernodes.devices_of(&devices))
    } else {
        Some(devices)
    };
    devices
        .into_iter()
        .for_each(|devices| _ = best.offer(Placement { devices, order: order.clone() }));
    Ok(best.found.is_some())
}
