//! Stages: the stretches of a placement's order that run on one device. O(tasks + edges).
//!
//! A *passive* task, such as shape arithmetic, takes no time, memory or device. It rides in the
//! stage where it stands, and dependencies are followed through it.

use std::collections::VecDeque;
use std::ops::Range;

use itertools::Itertools;

use super::*;
use crate::runtime::Schedule;
use crate::tables::{Lists, Table, inverse};
use crate::units::Nanos;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    pub device: DeviceId,
    /// Its part of the order.
    pub steps: Range<usize>,
}

/// How many batches a pipeline of stages holds: one for each device, and one that waits.
pub fn batches_in_flight(devices: usize) -> u64 {
    if devices > 1 { devices as u64 + 1 } else { 1 }
}

/// The edges between the tasks that are not passive.
#[derive(Clone)]
pub struct Skeleton {
    pub is_passive: PerTask<bool>,
    pub before: Lists<TaskId, TaskId>,
    after: Lists<TaskId, TaskId>,
}

impl Skeleton {
    fn new(problem: &Problem) -> Self {
        /// Looking through a task multiplies edges, so one that waits for more than this is kept.
        const MOST_ANCESTORS: usize = 16;
        let mut is_passive = problem.zero_cost();
        let (mut before, mut found) = (Lists::<TaskId, TaskId>::default(), Vec::new());
        for task in problem.tasks() {
            for (other, _) in problem.predecessors(task) {
                found.extend(if is_passive[other] {
                    &before[other]
                } else {
                    std::slice::from_ref(&other)
                });
            }
            found.sort_unstable();
            found.dedup();
            is_passive[task] &= found.len() <= MOST_ANCESTORS;
            before.push(found.drain(..));
        }
        let active = problem.tasks().filter(|&task| !is_passive[task]);
        let edges = active.flat_map(|task| before[task].iter().map(move |&other| (other, task)));
        Self { after: Lists::group(problem.len(), edges), is_passive, before }
    }

    fn active<'a>(&'a self, order: &'a [TaskId]) -> impl DoubleEndedIterator<Item = TaskId> + 'a {
        order.iter().copied().filter(|&task| !self.is_passive[task])
    }
}

impl Problem<'_> {
    pub fn skeleton(&self) -> &Skeleton {
        self.skeleton.get_or_init(|| Skeleton::new(self))
    }

    /// A stage ends where the order changes device.
    ///
    /// Under the `stages` runtime, so does the opening of a return to a device, for as long as it
    /// needs nothing that was made since the device was left. It can then run beside that work.
    pub fn stages(&self, Placement { devices, order }: &Placement) -> Vec<Stage> {
        let skeleton = self.skeleton();
        let mut stages: Vec<Stage> = Vec::new();
        let mut step_of = Table::filled(self.len(), 0);
        // Per device, the step at which it was last left; and that, while a return is opening.
        let (mut left_at, mut opening) = (self.cluster.per_device(None), None);
        for (step, &task) in order.iter().enumerate().filter(|&(_, &t)| !skeleton.is_passive[t]) {
            let device = devices[task];
            let needs_news = |since: usize| {
                let is_news = |&other: &TaskId| devices[other] != device && step_of[other] > since;
                skeleton.before[task].iter().any(is_news)
            };
            let is_arrival = stages.last().is_none_or(|stage| stage.device != device);
            if is_arrival {
                opening = left_at[device].filter(|_| self.runtime.runs_stages());
            }
            let has_opened = opening.take_if(|since| needs_news(*since)).is_some();
            match stages.last_mut() {
                Some(stage) if !is_arrival && !has_opened => stage.steps.end = step + 1,
                last => {
                    let steps = last.map_or(0, |stage| stage.steps.end)..step + 1;
                    stages.push(Stage { device, steps });
                }
            }
            (step_of[task], left_at[device]) = (step, Some(step));
        }
        match stages.last_mut() {
            Some(last) => last.steps.end = order.len(),
            None => stages.push(Stage { device: devices[order[0]], steps: 0..order.len() }),
        }
        stages
    }

    /// Each task's position among the stages.
    pub(super) fn stage_of(&self, order: &[TaskId], stages: &[Stage]) -> PerTask<usize> {
        let mut stage_of = Table::filled(self.len(), 0);
        for (index, stage) in stages.iter().enumerate() {
            order[stage.steps.clone()].iter().for_each(|&task| stage_of[task] = index);
        }
        stage_of
    }

    /// Whether the flow is needed outside the stage that makes it.
    pub(super) fn leaves(&self, flow: FlowId, stage_of: &PerTask<usize>) -> bool {
        let home = stage_of[self.flows[flow].source];
        self.written_into[flow].is_some() || self.readers[flow].iter().any(|&t| stage_of[t] != home)
    }

    /// What each stage takes beyond its tasks, under the `stages` runtime.
    pub(super) fn overheads(&self, stages: &[Stage], stage_of: &PerTask<usize>) -> Vec<Nanos> {
        let mut overheads: Vec<_> =
            stages.iter().map(|s| self.cost_model.overhead(s.device)).collect();
        for (id, flow) in self.flows.entries().filter(|&(id, _)| self.leaves(id, stage_of)) {
            let ends =
                [&flow.source].into_iter().chain(&self.readers[id]).map(|&task| stage_of[task]);
            for at in ends.sorted_unstable().dedup() {
                overheads[at] += self.cost_model.handover(flow.tensor, stages[at].device);
            }
        }
        overheads
    }

    /// The placement in an order that suits its runtime, as near to its own as that allows.
    pub fn arranged(&self, placement: Placement) -> Placement {
        match self.runtime.schedule {
            Schedule::Dataflow | Schedule::Workers => placement,
            Schedule::Stages => self.in_fewest_stages(placement),
            Schedule::ProgramOrder => Placement::in_canonical_order(placement.devices),
        }
    }

    /// The placement as it would be cut, and its stages. A dataflow order interleaves devices
    /// freely, so it is gathered first.
    pub fn cut(&self, placement: &Placement) -> (Placement, Vec<Stage>) {
        let mut placement = placement.clone();
        if self.runtime.is_dataflow() {
            placement = self.in_fewest_stages(placement);
        }
        let stages = self.stages(&placement);
        (placement, stages)
    }

    /// Each visit to a device takes all that it can run, and one that finishes its device goes
    /// first. So a pipeline gets one stage for each device.
    pub fn in_fewest_stages(&self, Placement { devices, order }: Placement) -> Placement {
        let (skeleton, step) = (self.skeleton(), inverse(&order));
        let mut waiting = skeleton.after.occurrences(self.len());
        let mut ready = self.cluster.per_device(Vec::new());
        // Per device, how many results it still awaits from others, and its first ready step.
        let (mut awaited, mut first) =
            (self.cluster.per_device(0), self.cluster.per_device(u32::MAX));
        for task in skeleton.active(&order) {
            let (device, before) = (devices[task], &skeleton.before[task]);
            awaited[device] += before.iter().filter(|&&other| devices[other] != device).count();
            if before.is_empty() {
                ready[device].push(task);
                first[device] = first[device].min(step[task]);
            }
        }
        let mut sequence = Vec::with_capacity(self.len());
        while let Some(device) = (self.cluster.ids().filter(|&device| !ready[device].is_empty()))
            .min_by_key(|&device| (awaited[device] > 0, first[device]))
        {
            let start = sequence.len();
            while let Some(task) = ready[device].pop() {
                sequence.push(task);
                for &next in &skeleton.after[task] {
                    waiting[next] -= 1;
                    awaited[devices[next]] -= usize::from(devices[next] != device);
                    if waiting[next] == 0 {
                        ready[devices[next]].push(next);
                        first[devices[next]] = first[devices[next]].min(step[next]);
                    }
                }
            }
            first[device] = u32::MAX;
            sequence[start..].sort_unstable_by_key(|&task| step[task]);
        }
        Placement { order: self.with_passive(&sequence), devices }
    }

    /// Each device keeps its own order, but hands over as soon as another can use a result, unless
    /// too little work is left to run beside that. So branches run side by side.
    pub fn in_prompt_stages(&self, Placement { devices, order }: Placement) -> Placement {
        let (skeleton, step) = (self.skeleton(), inverse(&order));
        let mut waiting = skeleton.after.occurrences(self.len());
        let mut queues = self.cluster.per_device(VecDeque::new());
        // Per device, the time until it next needs a result of another.
        let mut ahead = self.cluster.per_device(Nanos::ZERO);
        for task in skeleton.active(&order).rev() {
            let device = devices[task];
            let is_foreign = |&other: &TaskId| devices[other] != device;
            let hands_over = ahead[device] > self.cost_model.overhead(device)
                && skeleton.after[task].iter().any(is_foreign);
            queues[device].push_front((task, hands_over));
            ahead[device] += self.demand.time(task, device);
            if skeleton.before[task].iter().any(is_foreign) {
                ahead[device] = Nanos::ZERO;
            }
        }
        let (mut sequence, mut last) = (Vec::with_capacity(self.len()), None);
        loop {
            let heads = queues.iter().filter_map(|queue| Some(queue.front()?.0));
            let ready = heads.filter(|&task| waiting[task] == 0);
            let Some(head) = ready.min_by_key(|&task| (Some(devices[task]) == last, step[task]))
            else {
                return Placement { order: self.with_passive(&sequence), devices };
            };
            let queue = &mut queues[*last.insert(devices[head])];
            while let Some((task, hands_over)) = queue.pop_front_if(|(task, _)| waiting[*task] == 0)
            {
                sequence.push(task);
                skeleton.after[task].iter().for_each(|&next| waiting[next] -= 1);
                if hands_over {
                    break;
                }
            }
        }
    }

    /// Puts each passive task just before the first task of `sequence` that needs it.
    fn with_passive(&self, sequence: &[TaskId]) -> Vec<TaskId> {
        if sequence.len() == self.len() {
            return sequence.to_vec();
        }
        let mut due = Table::filled(self.len(), sequence.len());
        sequence.iter().enumerate().for_each(|(at, &task)| due[task] = at);
        for task in self.tasks().rev() {
            for &before in self.after[task].iter().filter(|&&t| self.skeleton().is_passive[t]) {
                due[before] = due[before].min(due[task]);
            }
        }
        Lists::group(sequence.len() + 1, self.tasks().map(|task| (due[task], task)))
            .items()
            .to_vec()
    }
}
