//! List schedulers: take the ready tasks by some priority, and put each in a gap on some device.
//!
//! HEFT and CPoP are from Topcuoglu et al. (2002), and the lookahead is that of PEFT. One schedule
//! costs O(devices × (edges + tasks × log tasks)).

use crate::model::{
    Demand, DeviceId, FlowId, PerDevice, PerFlow, PerTask, Placement, Problem, Residency, TaskId,
};
use crate::search::{estimate, simple};
use crate::tables::{Lists, Table};
use crate::units::{Bytes, Nanos};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;

use super::gaps::Timeline;
use crate::constraints::SetId;
use crate::search::Search;
use crate::search::bounds::Tails;

#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    /// The longest way still to go first, wherever it finishes soonest.
    Heft,
    /// The longest path through it first, with the critical path kept on one device.
    Cpop,
    /// Whatever could finish soonest first.
    EarliestFinish,
    /// As HEFT, but wherever the rest of the graph could finish soonest.
    Lookahead,
}

pub struct Lister<'a> {
    search: &'a Search<'a>,
    tails: &'a Tails,
    successors: Lists<TaskId, TaskId>,
    /// The tasks of each group and their demand, by leader, if there are groups.
    groups: Option<(Lists<TaskId, TaskId>, Demand<TaskId>)>,
    mean_time: PerTask<f64>,
    mean_price: PerFlow<f64>,
    /// The longest path from each task's start to the end, in mean times.
    upward: PerTask<f64>,
}

/// A schedule in the making.
struct Draft<'a> {
    problem: &'a Problem<'a>,
    devices: PerTask<DeviceId>,
    finish: PerTask<Nanos>,
    /// By leader.
    chosen: PerTask<Option<DeviceId>>,
    timelines: PerDevice<Timeline>,
    residency: Residency<'a>,
    /// Scratch: when the task at hand could start on each device.
    ready: PerDevice<Nanos>,
}

impl<'a> Lister<'a> {
    pub fn new(search: &'a Search, tails: &'a Tails) -> Self {
        let (problem, cluster) = (search.problem, search.problem.cluster);
        let mut link_share = vec![0.0; cluster.links.len()];
        let pairs = (cluster.len() * (cluster.len() - 1) / 2) as f64;
        cluster.ids().tuple_combinations().for_each(|(a, b)| link_share[cluster.link(a, b)] += 1.0);
        link_share.iter_mut().for_each(|share| *share /= pairs.max(1.0));
        let mean_price =
            |flow| problem.prices(flow).iter().zip(&link_share).map(|(p, s)| p.as_f64() * s).sum();
        let mean_price: PerFlow<f64> = FlowId::range(problem.flows.len()).map(mean_price).collect();
        let mean_time = |task: TaskId| {
            let usable = problem.twins.iter().filter(|twins| problem.demand.allows(task, twins[0]));
            let times = usable
                .map(|twins| (problem.demand.time(task, twins[0]).as_f64(), twins.len() as f64));
            let (sum, count) =
                times.fold((0.0, 0.0), |(sum, count), (time, n)| (sum + time * n, count + n));
            sum / count
        };
        let mean_time: PerTask<f64> = problem.tasks().map(mean_time).collect();
        let mut upward = Table::filled(problem.len(), 0.0);
        for task in problem.tasks().rev() {
            upward[task] += mean_time[task];
            for (before, flow) in problem.predecessors(task) {
                upward[before] =
                    f64::max(upward[before], upward[task] + flow.map_or(0.0, |f| mean_price[f]));
            }
        }
        let has_groups = problem.tasks().any(|task| problem.leader[task] != task);
        let demand = || problem.demand.contract(&problem.leader, problem.len());
        let groups = has_groups.then(|| Some((problem.members(), demand().ok()?))).flatten();
        let successors = Lists::group(problem.len(), problem.edges());
        Self { search, tails, successors, groups, mean_time, mean_price, upward }
    }

    /// The longest path through each task, and the device that runs one longest path soonest.
    fn through(&self) -> (PerTask<f64>, PerTask<Option<DeviceId>>) {
        let problem = self.search.problem;
        let (mut downward, mut via) =
            (Table::filled(problem.len(), 0.0), Table::filled(problem.len(), None));
        for task in problem.tasks() {
            for (before, flow) in problem.predecessors(task) {
                let arrival = downward[before]
                    + self.mean_time[before]
                    + flow.map_or(0.0, |f| self.mean_price[f]);
                if arrival >= downward[task] {
                    (downward[task], via[task]) = (arrival, Some(before));
                }
            }
        }
        let end = |task: TaskId| downward[task] + self.mean_time[task];
        let last = problem.tasks().max_by(|&a, &b| end(a).total_cmp(&end(b)));
        let path = std::iter::successors(last, |&task| via[task]).collect_vec();
        let time_on = |&device: &DeviceId| {
            path.iter().map(|&t| problem.demand.time(t, device)).sum::<Nanos>()
        };
        let mut preferred = Table::filled(problem.len(), None);
        let device = problem.twins.iter().map(|twins| twins[0]).min_by_key(time_on);
        path.iter().for_each(|&task| preferred[task] = device);
        (downward.iter().zip(&self.upward).map(|(down, up)| down + up).collect(), preferred)
    }

    /// No device gets more resident bytes than its `room`, if another has space.
    pub fn schedule(&self, rule: Rule, room: &PerDevice<Bytes>) -> Placement {
        let interrupted = || Placement::in_canonical_order(simple::single(self.search.problem));
        self.draft(rule, room).map_or_else(interrupted, Draft::placement)
    }

    fn draft(&self, rule: Rule, room: &PerDevice<Bytes>) -> Option<Draft<'a>> {
        let problem = self.search.problem;
        let through = (rule == Rule::Cpop).then(|| self.through());
        let rank = through.as_ref().map_or(&self.upward, |(through, _)| through);
        let shortest = problem.demand.time.iter().copied().min().unwrap_or_default();
        let mut draft = Draft {
            problem,
            devices: Table::filled(problem.len(), DeviceId(0)),
            finish: Table::filled(problem.len(), Nanos::ZERO),
            chosen: Table::filled(problem.len(), None),
            timelines: problem.cluster.per_device(Timeline::new(shortest)),
            residency: Residency::new(problem),
            ready: problem.cluster.per_device(Nanos::ZERO),
        };
        let entry = |draft: &mut Draft, task: TaskId| {
            // The bits of non-negative floats sort as the floats do.
            let urgency = match rule {
                Rule::EarliestFinish => !self.choose(draft, task, rule, None, room).2.0,
                _ => rank[task].to_bits(),
            };
            (urgency, Reverse(task))
        };
        let mut waiting = self.successors.occurrences(problem.len());
        let sources = problem.tasks().filter(|&task| waiting[task] == 0);
        let mut queue: BinaryHeap<_> = sources.map(|task| entry(&mut draft, task)).collect();
        while let Some((_, Reverse(task))) = queue.pop() {
            if self.search.control.is_stopped() {
                return None;
            }
            let preferred = through.as_ref().and_then(|(_, preferred)| preferred[task]);
            let (device, start, finish) = self.choose(&mut draft, task, rule, preferred, room);
            draft.timelines[device].occupy(start, finish);
            (draft.devices[task], draft.finish[task]) = (device, finish);
            if draft.chosen[problem.leader[task]].replace(device).is_none()
                && problem.memory_may_bind
            {
                self.group(&task).iter().for_each(|&member| draft.residency.add(member, device));
            }
            for &after in &self.successors[task] {
                waiting[after] -= 1;
                if waiting[after] == 0 {
                    queue.push(entry(&mut draft, after));
                }
            }
        }
        Some(draft)
    }

    fn group<'b>(&'b self, task: &'b TaskId) -> &'b [TaskId] {
        let leader = self.search.problem.leader[*task];
        self.groups.as_ref().map_or(std::slice::from_ref(task), |(members, _)| &members[leader])
    }

    /// The task's device, start and finish.
    fn choose(
        &self,
        draft: &mut Draft,
        task: TaskId,
        rule: Rule,
        preferred: Option<DeviceId>,
        room: &PerDevice<Bytes>,
    ) -> (DeviceId, Nanos, Nanos) {
        let (problem, leader) = (draft.problem, draft.problem.leader[task]);
        draft.find_ready(task);
        let fixed = draft.chosen[leader];
        let (mut least, mut choice) = ((Bytes::MAX, true, Nanos::MAX), Default::default());
        for device in problem.cluster.ids() {
            if fixed.map_or(!problem.demand.allows(task, device), |fixed| fixed != device) {
                continue;
            }
            let time = problem.demand.time(task, device);
            // The first task of a group decides for all of it.
            let ahead =
                self.groups.as_ref().map_or(time, |(_, demand)| demand.time(leader, device));
            let ahead = match rule {
                Rule::Lookahead => ahead - time + self.tails.get(task, problem.twins_of[device]),
                _ => ahead,
            };
            let overflow = match fixed {
                None if problem.memory_may_bind => {
                    draft.residency.with(self.group(&task), device).saturating_sub(room[device])
                }
                _ => Bytes::ZERO,
            };
            let score =
                |start: Nanos| (overflow, preferred != Some(device), start.saturating_add(ahead));
            if score(draft.ready[device]) < least {
                let start = draft.timelines[device].earliest(draft.ready[device], time);
                if score(start) < least {
                    (least, choice) = (score(start), (device, start, start + time));
                }
            }
        }
        choice
    }
}

impl Draft<'_> {
    fn placement(self) -> Placement {
        let order = estimate::order_by_start(self.problem, &self.devices, &self.finish);
        Placement { order, devices: self.devices }
    }

    fn find_ready(&mut self, task: TaskId) {
        let problem = self.problem;
        self.ready.fill(
            problem.after[task].iter().map(|&before| self.finish[before]).max().unwrap_or_default(),
        );
        for &id in &problem.reads[task] {
            let flow = &problem.flows[id];
            // An input whose first reader has no device yet is hoped to be wherever it is needed.
            let (made, source) = match problem.is_input(id) {
                true => (Nanos::ZERO, self.chosen[problem.leader[flow.source]]),
                false => (self.finish[flow.source], Some(self.devices[flow.source])),
            };
            if let (Some(home), SetId::ALL, &[price]) = (source, flow.origin, problem.prices(id)) {
                // The usual case, with one kind of link, is worth a loop that vectorises.
                let at_home = self.ready[home].max(made);
                self.ready.iter_mut().for_each(|ready| *ready = (made + price).max(*ready));
                self.ready[home] = at_home;
                continue;
            }
            for (device, ready) in problem.cluster.ids().zip(self.ready.iter_mut()) {
                let home = problem.home_beside(id, source.unwrap_or(device));
                *ready = (made + problem.price(id, home, device)).max(*ready);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::Control;
    use crate::model::Pace;
    use crate::search::Budget;
    use crate::testing::for_cases;

    #[test]
    fn a_list_schedule_runs_no_later_than_it_was_drafted() {
        let control = Control::default();
        for_cases(500, 30, |_, problem, _| {
            // A draft hopes that an input is wherever it is needed.
            if problem.inputs().any(|input| problem.readers[input].len() > 1) {
                return;
            }
            let (search, tails) =
                (Search::new(problem, &control, Budget::USUAL), Tails::new(problem));
            for rule in [Rule::Heft, Rule::Lookahead, Rule::Cpop, Rule::EarliestFinish] {
                let draft = Lister::new(&search, &tails).draft(rule, &problem.capacity).unwrap();
                let drafted = estimate::latest(&draft.finish);
                let run = problem.follow(&draft.placement(), &Pace::default(), |_, _| ());
                assert!(run.latency <= drafted);
            }
        });
    }
}
