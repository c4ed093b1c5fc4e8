//! Branch and bound over the schedules of a small graph.
//!
//! Tasks are appended in order of start time, so each schedule is met once, and only the first
//! unused device of each class is tried. The recursion is as deep as the graph is large.

use crate::model::{DeviceId, PerDevice, PerTask, Placement, Problem, TaskId};
use crate::search::estimate;
use crate::tables::Table;
use crate::units::{Bytes, Nanos};
use itertools::Itertools;

use crate::constraints::SetId;
use crate::search::Best;
use crate::search::bounds::{Speeds, Tails};

const MOST_TASKS: usize = 40;

/// Schedules are built in rising order of this: start, whether the task takes time, task.
type Key = (Nanos, bool, TaskId);

struct Tree<'a, 'b> {
    best: &'b mut Best<'a>,
    problem: &'a Problem<'a>,
    tails: &'b Tails,
    speeds: Speeds<TaskId>,
    /// Each task's predecessors as a mask.
    needs: PerTask<u64>,
    /// The tasks that inputs live with. Their devices are decided first.
    anchors: Vec<TaskId>,
    placement: Placement,
    finish: PerTask<Nanos>,
    /// By leader.
    chosen: PerTask<Option<DeviceId>>,
    /// Per device: when it is free, how many decisions name it, and its unshared resident bytes.
    free: PerDevice<Nanos>,
    uses: PerDevice<u32>,
    held: PerDevice<Bytes>,
    /// The shortest schedule met. Its memory, or the runtime, may make it slower or rule it out.
    least: Nanos,
    steps: usize,
}

/// Offers better schedules, and proves the best one if the whole tree is walked within `steps`.
pub fn search(best: &mut Best, tails: &Tails, steps: usize) {
    let problem = best.search.problem;
    if problem.len() > MOST_TASKS || best.is_settled() {
        return;
    }
    let inputs = problem.inputs().map(|input| &problem.flows[input]);
    let mut uses = problem.cluster.per_device(0);
    for input in problem.inputs().filter(|&input| problem.origin[input] != SetId::ALL) {
        uses[problem.home_beside(input, DeviceId(0))] = 1;
    }
    let mut tree = Tree {
        best,
        problem,
        tails,
        speeds: Speeds::new(problem, &problem.demand),
        needs: problem
            .tasks()
            .map(|t| problem.predecessors(t).fold(0, |mask, p| mask | 1 << p.0.0))
            .collect(),
        anchors: inputs.map(|input| input.source).unique().collect(),
        placement: Placement {
            devices: Table::filled(problem.len(), DeviceId(0)),
            order: Vec::new(),
        },
        finish: Table::filled(problem.len(), Nanos::ZERO),
        chosen: Table::filled(problem.len(), None),
        free: problem.cluster.per_device(Nanos::ZERO),
        uses,
        held: problem.cluster.per_device(Bytes::ZERO),
        least: Nanos::MAX,
        steps,
    };
    tree.anchor(0);
    tree.best.is_cut_short = tree.steps == 0;
    if tree.steps > 0 {
        let bound = tree.least.0.min(tree.best.value());
        tree.best.raise_bound(bound);
    }
}

impl Tree<'_, '_> {
    fn choices(&self, task: TaskId) -> impl Iterator<Item = DeviceId> {
        let (problem, chosen) = (self.problem, self.chosen[self.problem.leader[task]]);
        let distinct = problem.device_classes.iter().flat_map(|alike| {
            let first_unused = alike.iter().find(|&&device| self.uses[device] == 0);
            alike.iter().filter(|&&device| self.uses[device] > 0).chain(first_unused).copied()
        });
        distinct.filter(move |&device| {
            chosen.map_or(problem.demand.allows(task, device), |chosen| chosen == device)
                && self.held[device] + problem.demand.bytes[task] <= problem.capacity[device]
        })
    }

    /// Gives the task and its group a device for as long as `explore` runs.
    fn with_device(&mut self, task: TaskId, device: DeviceId, explore: impl FnOnce(&mut Self)) {
        let leader = self.problem.leader[task];
        let before = self.chosen[leader].replace(device);
        self.placement.devices[task] = device;
        self.uses[device] += 1;
        explore(self);
        self.uses[device] -= 1;
        self.chosen[leader] = before;
    }

    fn spend(&mut self, steps: usize) -> bool {
        let is_stopped = self.best.search.control.is_stopped();
        self.steps = if is_stopped { 0 } else { self.steps.saturating_sub(steps) };
        self.steps > 0
    }

    fn anchor(&mut self, index: usize) {
        let Some(&task) = self.anchors.get(index) else { return self.extend(0, None) };
        for device in self.choices(task).collect_vec() {
            if self.spend(1) {
                self.with_device(task, device, |tree| tree.anchor(index + 1));
            }
        }
    }

    /// Whether the devices have time for the remaining work before the best schedule ends.
    fn has_time(&self, done: u64, now: Nanos) -> bool {
        let (problem, deadline) = (self.problem, Nanos(self.best.value().saturating_sub(1)));
        let work: f64 =
            problem.tasks().filter(|t| done >> t.0 & 1 == 0).map(|t| self.speeds.work[t]).sum();
        let spare = |device: DeviceId| {
            deadline.saturating_sub(self.free[device].max(now)).as_f64()
                * self.speeds.speed[problem.device_class_of[device]]
        };
        work * (1.0 - 1e-9) <= problem.cluster.ids().map(spare).sum()
    }

    fn extend(&mut self, done: u64, last: Option<Key>) {
        let problem = self.problem;
        if self.placement.order.len() == problem.len() {
            self.spend(problem.size());
            self.least = self.least.min(estimate::latest(&self.free));
            self.best.offer(self.placement.clone());
            return;
        }
        let now = last.map_or(Nanos::ZERO, |key| key.0);
        if !self.spend(problem.len() / 4 + 1) || !self.has_time(done, now) {
            return;
        }
        let (mut branches, mut steps) = (Vec::new(), 0);
        for task in problem.tasks().filter(|&t| done >> t.0 & 1 == 0 && self.needs[t] & !done == 0)
        {
            let mut soonest = Nanos::MAX;
            for device in self.choices(task) {
                steps += 1;
                let start =
                    estimate::ready(problem, task, device, &self.placement.devices, &self.finish)
                        .max(self.free[device]);
                let end = start.max(now) + self.tails.get(task, problem.device_class_of[device]);
                let key = (start, !problem.demand.time(task, device).is_zero(), task);
                soonest = soonest.min(end);
                branches.extend((Some(key) > last).then_some((key, end, device)));
            }
            if soonest.0 >= self.best.value() {
                return;
            }
        }
        self.spend(steps);
        branches.sort_unstable();
        for (key @ (start, _, task), end, device) in branches {
            if end.0 < self.best.value() && self.steps > 0 {
                self.finish[task] = start + problem.demand.time(task, device);
                let free = std::mem::replace(&mut self.free[device], self.finish[task]);
                self.held[device] += problem.demand.bytes[task];
                self.placement.order.push(task);
                self.with_device(task, device, |tree| tree.extend(done | 1 << task.0, Some(key)));
                self.placement.order.pop();
                self.held[device] -= problem.demand.bytes[task];
                self.free[device] = free;
            }
        }
    }
}
