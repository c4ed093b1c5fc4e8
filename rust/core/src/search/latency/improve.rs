//! Local search on a schedule. Only a change on the critical path can shorten it, so most moves
//! start there: send a stretch of the path to another device, or run a task earlier or later.

use crate::model::{DeviceId, PerTask, Placement, Problem, TaskId};
use crate::search::estimate;
use crate::tables::{Lists, Table};
use crate::units::Nanos;
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::search::{Rng, Search};

struct Walk<'a> {
    problem: &'a Problem<'a>,
    members: Lists<TaskId, TaskId>,
    rng: Rng,
    current: Placement,
    /// A chain of tasks, each waiting for the next, from the last finish back to time zero.
    critical: Vec<TaskId>,
}

/// The best schedule that annealing from `start` meets. It stops early at `bound`.
pub fn anneal(
    search: &Search,
    start: &Placement,
    bound: Nanos,
    trials: usize,
    rng: Rng,
) -> Placement {
    let problem = search.problem;
    let mut walk = Walk {
        problem,
        members: problem.members(),
        rng,
        current: start.clone(),
        critical: Vec::new(),
    };
    let finish = estimate::finishes(problem, start);
    let mut value = estimate::latest(&finish);
    walk.trace(&finish);
    // A mistake should cost about a fraction of one step of the path.
    let heat = 0.15 * value.as_f64() / walk.critical.len() as f64
        * (100.0 / problem.len() as f64).min(1.0);
    let (mut best, mut next) = ((value, start.clone()), start.clone());
    let mut trial = 0;
    while trial < trials && best.0 > bound && !search.control.is_stopped() {
        trial += 1;
        next.devices.clone_from(&walk.current.devices);
        next.order.clone_from(&walk.current.order);
        walk.propose(&mut next);
        let temperature = heat * 0.1f64.powf(trial as f64 / trials as f64);
        let limit = value
            .saturating_add(Nanos((-temperature * (1.0 - walk.rng.random::<f64>()).ln()) as u64));
        let finish = estimate::finishes(problem, &next);
        let next_value = estimate::latest(&finish);
        if next_value > limit {
            continue;
        }
        trial += if problem.memory_may_bind { 8 } else { 0 };
        if problem.overflow(&next).is_zero() {
            std::mem::swap(&mut walk.current, &mut next);
            value = next_value;
            if value < best.0 {
                best = (value, walk.current.clone());
            }
            walk.trace(&finish);
        }
    }
    best.1
}

impl Walk<'_> {
    fn trace(&mut self, finish: &PerTask<Nanos>) {
        let (problem, Placement { devices, order }) = (self.problem, &self.current);
        let (mut previous, mut last) =
            (Table::filled(problem.len(), None), problem.cluster.per_device(None));
        order.iter().for_each(|&task| previous[task] = last[devices[task]].replace(task));
        let waited_for = |&task: &TaskId| {
            let start = finish[task] - problem.demand.time(task, devices[task]);
            let arrivals = problem.predecessors(task).map(|(before, flow)| {
                (
                    before,
                    flow.map_or(Nanos::ZERO, |flow| {
                        problem.price(flow, devices[before], devices[task])
                    }),
                )
            });
            let mut causes = arrivals.chain(previous[task].map(|before| (before, Nanos::ZERO)));
            causes
                .find(|&(before, price)| finish[before] + price == start)
                .map(|(before, _)| before)
        };
        self.critical.clear();
        self.critical
            .extend(std::iter::successors(problem.tasks().max_by_key(|&t| finish[t]), waited_for));
        // With the order by start time, a task that changes device lands among its contemporaries.
        if !problem.memory_may_bind && self.rng.random_bool(0.2) {
            self.current.order = estimate::order_by_start(problem, devices, |task| finish[task]);
        }
    }

    fn send(&self, next: &mut Placement, task: TaskId, device: DeviceId) {
        if self.problem.demand.allows(task, device) && next.devices[task] != device {
            self.members[self.problem.leader[task]]
                .iter()
                .for_each(|&task| next.devices[task] = device);
        }
    }

    fn propose(&mut self, next: &mut Placement) {
        let problem = self.problem;
        let at = self.rng.random_range(0..self.critical.len());
        let any_task = TaskId::new(self.rng.random_range(0..problem.len()));
        let task = if self.rng.random_bool(0.7) { self.critical[at] } else { any_task };
        let neighbour = [at.saturating_sub(1), at + 1]
            .choose(&mut self.rng)
            .and_then(|&i| self.critical.get(i));
        let from = next.devices[task];
        let to = match neighbour.map(|&other| next.devices[other]).filter(|&to| to != from) {
            Some(to) if self.rng.random_bool(0.5) => to,
            _ => DeviceId::new(self.rng.random_range(0..problem.cluster.len())),
        };
        let position = next.order.iter().position(|&other| other == task).unwrap_or(0);
        let length = 1 << self.rng.random_range(1..=problem.len().ilog2().max(2) - 1);
        match self.rng.random_range(0..10) {
            0..4 => {
                self.send(next, task, to);
                if from == to || self.rng.random_bool(0.5) {
                    self.shift(next, position);
                }
            }
            4 => self.shift(next, position),
            5 | 6 => {
                // Trade places with a task that runs at about the same time.
                let first =
                    position.saturating_sub(self.rng.random_range(0..=2 * problem.cluster.len()));
                let other =
                    next.order[first..].iter().copied().find(|&other| next.devices[other] == to);
                self.send(next, task, to);
                other.into_iter().for_each(|other| self.send(next, other, from));
            }
            7 => {
                self.critical[at..].iter().take(length).for_each(|&task| self.send(next, task, to))
            }
            8 => {
                // The task with what feeds it here: a branch that could run beside the rest.
                let mut branch = vec![task];
                for _ in 0..length {
                    let Some(task) = branch.pop() else { break };
                    self.send(next, task, to);
                    branch.extend(
                        problem
                            .predecessors(task)
                            .map(|p| p.0)
                            .filter(|&p| next.devices[p] == from),
                    );
                }
            }
            _ => {
                // Two devices trade all that they do for a while.
                for &other in self.current.order[position..].iter().take(4 * length) {
                    match self.current.devices[other] {
                        device if device == from => self.send(next, other, to),
                        device if device == to => self.send(next, other, from),
                        _ => {}
                    }
                }
            }
        }
    }

    /// Moves a task to a random step between its last predecessor and its first successor.
    fn shift(&mut self, next: &mut Placement, position: usize) {
        const FARTHEST: usize = 64;
        let (problem, task) = (self.problem, next.order[position]);
        let feeds = |a: TaskId, b: TaskId| problem.predecessors(b).any(|(before, _)| before == a);
        let earlier =
            next.order[..position].iter().rev().take(FARTHEST).take_while(|&&t| !feeds(t, task));
        let later =
            next.order[position + 1..].iter().take(FARTHEST).take_while(|&&t| !feeds(task, t));
        let target = self.rng.random_range(position - earlier.count()..=position + later.count());
        if target < position {
            next.order[target..=position].rotate_right(1);
        } else {
            next.order[position..=target].rotate_left(1);
        }
    }
}
