//! The list scheduler: take the tasks in some order, and put each in the first gap that suits it.
//!
//! This is HEFT (Topcuoglu et al., 2002), but it can also run the graph backwards, and weigh a
//! device by more than the finish there. A pass costs O(edges + tasks × devices × log tasks).

use std::borrow::Cow;

use itertools::Itertools;

use super::gaps::Timeline;
use super::ports::{Ports, TransferPricing};
use crate::constraints::SetId;
use crate::model::{Demand, DeviceId, FlowId, PerDevice, PerTask, Placement, Residency, TaskId};
use crate::search::bounds::Tails;
use crate::search::{Best, Search, estimate};
use crate::tables::{BLOCK, Lists, Table, prefetch, sorted_by_key};
use crate::units::{Bytes, LIMIT, Nanos};

/// What a task waits for, in one direction of time.
#[derive(Clone, Copy, Default)]
struct Wait {
    task: TaskId,
    /// `NO_FLOW` if no data is sent.
    flow: FlowId,
}

const NO_FLOW: FlowId = FlowId(u32::MAX);

/// What counts against a device, beyond the task's finish there.
#[derive(Clone, Copy)]
pub enum Bias<'a> {
    None,
    /// The least time that the rest of the graph could then take, as in PEFT.
    Lookahead(&'a Tails),
    /// This much, if it is not the task's device in an earlier schedule.
    Toll(&'a Schedule, Nanos),
    /// This share of the time that the rest of the graph would then take, if it ran as in an earlier
    /// schedule of the opposite direction.
    Rest(&'a Schedule, f32),
    /// The price of the new copies, which compete for ports. Only forwards.
    Priced(TransferPricing<'a>),
}

#[derive(Clone, Copy, Default)]
pub struct Booking {
    pub finish: Nanos,
    pub device: DeviceId,
}

/// A backward schedule counts its times from the end.
#[derive(Clone)]
pub struct Schedule {
    pub is_backward: bool,
    /// Whether its times are those of [`estimate::finishes`].
    is_exact: bool,
    pub length: Nanos,
    pub bookings: PerTask<Booking>,
    sequence: Vec<TaskId>,
}

pub struct Lister<'a> {
    search: &'a Search<'a>,
    /// Forwards, and if asked for, backwards.
    waits: [Lists<TaskId, Wait>; 2],
    /// Each flow's mean time over all pairs of devices.
    mean_prices: Cow<'a, [Nanos]>,
    /// The tasks of each group and their demand, by leader, if there are groups.
    groups: Option<(Lists<TaskId, TaskId>, Demand<TaskId>)>,
    shortest: Nanos,
}

/// A schedule in the making.
struct Draft<'a> {
    is_backward: bool,
    transfer_weight: u64,
    bookings: PerTask<Booking>,
    /// By leader, if there are groups or inputs.
    chosen: PerTask<Option<DeviceId>>,
    timelines: PerDevice<Timeline>,
    residency: Residency<'a>,
    ports: Option<Ports<'a>>,
    /// Scratch, for the task at hand: when it could start on each device, and the bias there.
    ready: PerDevice<Nanos>,
    extra: PerDevice<Nanos>,
}

impl<'a> Lister<'a> {
    pub fn new(search: &'a Search, both_ways: bool) -> Self {
        let (problem, cluster) = (search.problem, search.problem.cluster);
        let mut pairs = vec![0.0; cluster.links.len()];
        cluster.ids().tuple_combinations().for_each(|(a, b)| pairs[cluster.link(a, b)] += 1.0);
        let count = pairs.iter().sum::<f64>().max(1.0);
        let mean_price = |flow| {
            let weighted = problem.prices(flow).iter().zip(&pairs).map(|(p, n)| p.as_f64() * n);
            Nanos((weighted.sum::<f64>() / count) as u64)
        };
        let mean_prices = match problem.sole_prices() {
            Some(prices) => prices.into(),
            None => problem.flows.ids().map(mean_price).collect(),
        };
        let mut forward = Lists::with_capacity(problem.len(), problem.size() - problem.len());
        for task in problem.tasks() {
            let wait = |(task, flow): (_, Option<_>)| Wait { task, flow: flow.unwrap_or(NO_FLOW) };
            forward.push(problem.predecessors(task).map(wait));
        }
        let turned = |task: TaskId| {
            forward[task].iter().map(move |&wait| (wait.task, Wait { task, ..wait }))
        };
        let backward = if both_ways {
            Lists::group(problem.len(), problem.tasks().flat_map(turned))
        } else {
            Lists::default()
        };
        let has_groups = problem.tasks().any(|task| problem.leader[task] != task);
        let demand = || problem.demand.contract(&problem.leader, problem.len());
        let groups = has_groups.then(|| Some((problem.members(), demand().ok()?))).flatten();
        let shortest = problem.demand.time.iter().copied().min().unwrap_or_default();
        Self { search, waits: [forward, backward], mean_prices, groups, shortest }
    }

    #[inline]
    fn price(&self, wait: &Wait) -> Nanos {
        self.mean_prices.get(wait.flow.index()).copied().unwrap_or_default()
    }

    pub fn mean_price(&self) -> Nanos {
        let waits = self.waits[0].items();
        Nanos(
            (waits.iter().map(|wait| self.price(wait).as_f64()).sum::<f64>()
                / waits.len().max(1) as f64) as u64,
        )
    }

    /// The tasks by the longest way that is still to go from each, in mean times.
    pub fn by_rank(&self, is_backward: bool) -> Vec<TaskId> {
        let (problem, waits) = (self.search.problem, &self.waits[usize::from(is_backward)]);
        let time = |task: TaskId| match problem.demand.times(task) {
            &[time] => time.as_f64(),
            _ => {
                let usable = problem
                    .device_classes
                    .iter()
                    .filter(|alike| problem.demand.allows(task, alike[0]));
                let times = usable.map(|alike| {
                    (problem.demand.time(task, alike[0]).as_f64(), alike.len() as f64)
                });
                let (sum, count) =
                    times.fold((0.0, 0.0), |(sum, count), (time, n)| (sum + time * n, count + n));
                sum / count
            }
        };
        let in_turn =
            |at: usize| TaskId::new(if is_backward { problem.len() - 1 - at } else { at });
        let mut rank = Table::filled(problem.len(), 0f64);
        for task in (0..problem.len()).rev().map(in_turn) {
            rank[task] += time(task);
            for wait in &waits[task] {
                rank[wait.task] = rank[wait.task].max(rank[task] + self.price(wait).as_f64());
            }
        }
        // Positive floats are in the order of their bits.
        greatest_first((0..problem.len()).map(in_turn), |task| rank[task].to_bits())
    }

    /// Schedules the tasks in turn. No device gets more resident bytes than its `room`, if another
    /// has space. Transfers are taken to last `transfer_weight` times as long as they do. `None` if the search is stopped.
    pub fn schedule(
        &self,
        is_backward: bool,
        sequence: Vec<TaskId>,
        bias: Bias,
        transfer_weight: u64,
        room: &PerDevice<Bytes>,
    ) -> Option<Schedule> {
        let problem = self.search.problem;
        let needs_choices = self.groups.is_some() || problem.inputs().next().is_some();
        let mut draft = Draft {
            is_backward,
            transfer_weight,
            bookings: Table::filled(problem.len(), Booking::default()),
            chosen: Table::filled(if needs_choices { problem.len() } else { 0 }, None),
            timelines: problem.cluster.per_device(Timeline::new(self.shortest)),
            residency: Residency::new(problem),
            ports: matches!(bias, Bias::Priced(_))
                .then(|| Ports::new(problem, Nanos(self.mean_price().0 / 2))),
            ready: problem.cluster.per_device(Nanos::ZERO),
            extra: problem.cluster.per_device(Nanos::ZERO),
        };
        let mut length = Nanos::ZERO;
        let mut coming = (0..).map(|step| &sequence[step..]);
        for block in sequence.chunks(BLOCK) {
            self.search.control.check().ok()?;
            for (&task, coming) in block.iter().zip(&mut coming) {
                if let Some(coming) = coming.first_chunk().filter(|_| !problem.fits_cache()) {
                    self.look_ahead(&draft, coming);
                }
                self.find_ready(&mut draft, task);
                let first = self.find_extra(&mut draft, task, bias, room);
                let (device, start) = self.choose(&mut draft, task, first);
                draft.timelines[device].occupy(start, start + problem.demand.time(task, device));
                let finish = start + problem.duration(task, device);
                (draft.bookings[task], length) = (Booking { finish, device }, length.max(finish));
                let is_new =
                    !needs_choices || draft.chosen[problem.leader[task]].replace(device).is_none();
                if is_new && problem.memory_may_bind {
                    self.group(&task)
                        .iter()
                        .for_each(|&member| draft.residency.add(member, device));
                }
            }
        }
        let is_exact = !is_backward
            && transfer_weight == 1
            && draft.ports.is_none()
            && problem.inputs().next().is_none();
        Some(Schedule { is_backward, is_exact, length, bookings: draft.bookings, sequence })
    }

    #[inline(always)]
    fn look_ahead(&self, draft: &Draft, coming: &[TaskId; 19]) {
        let (waits, demand) =
            (&self.waits[usize::from(draft.is_backward)], &self.search.problem.demand);
        waits.prefetch_span(coming[18]);
        waits.prefetch_items(coming[12]);
        prefetch(&demand.time, coming[12].index() * demand.classes);
        draft.bookings.prefetch(coming[12]);
        for wait in &waits[coming[6]] {
            draft.bookings.prefetch(wait.task);
            prefetch(&self.mean_prices, wait.flow.index());
        }
    }

    fn group<'b>(&'b self, task: &'b TaskId) -> &'b [TaskId] {
        let leader = self.search.problem.leader[*task];
        self.groups.as_ref().map_or(std::slice::from_ref(task), |(members, _)| &members[leader])
    }

    #[inline]
    fn find_ready(&self, draft: &mut Draft, task: TaskId) {
        let problem = self.search.problem;
        if let Some(ports) = &mut draft.ports {
            let home = |input: FlowId| {
                let source = draft.chosen[problem.leader[problem.flows[input].source]]?;
                Some(problem.home_beside(input, source))
            };
            ports.turn_to(task, &draft.bookings, home);
            for device in problem.cluster.ids() {
                (draft.ready[device], draft.extra[device]) = ports.at_best(device);
            }
            return;
        }
        let waits = &self.waits[usize::from(draft.is_backward)][task];
        self.arrivals(waits, &draft.bookings, draft.transfer_weight, &mut draft.ready);
        if draft.is_backward || draft.chosen.is_empty() {
            return;
        }
        for &input in problem.reads[task].iter().take_while(|&&flow| problem.is_input(flow)) {
            // An input whose first reader has no device yet is hoped to be wherever it is needed.
            let source = draft.chosen[problem.leader[problem.flows[input].source]];
            for (device, ready) in problem.cluster.ids().zip(draft.ready.iter_mut()) {
                let home = problem.home_beside(input, source.unwrap_or(device));
                *ready = problem.price(input, home, device).max(*ready);
            }
        }
    }

    /// When all that is waited for would have reached each device.
    #[inline]
    fn arrivals(
        &self,
        waits: &[Wait],
        bookings: &PerTask<Booking>,
        transfer_weight: u64,
        times: &mut PerDevice<Nanos>,
    ) {
        let problem = self.search.problem;
        if problem.cluster.links.len() > 1 {
            times.fill(Nanos::ZERO);
            for wait in waits {
                let Booking { finish, device: from } = bookings[wait.task];
                for (to, time) in problem.cluster.ids().zip(times.iter_mut()) {
                    let price = if wait.flow == NO_FLOW {
                        Nanos::ZERO
                    } else {
                        problem.price(wait.flow, from, to)
                    };
                    *time = (finish + price * transfer_weight).max(*time);
                }
            }
            return;
        }
        // With one kind of link, only the device of the last to arrive can have it all any sooner.
        let arrival = |wait: &Wait| {
            (
                bookings[wait.task].finish + Nanos(self.price(wait).0 * transfer_weight),
                bookings[wait.task].device,
            )
        };
        let (anywhere, near) = waits.iter().map(arrival).max().unwrap_or_default();
        times.fill(anywhere);
        let nearby = waits.iter().map(|wait| {
            let Booking { finish, device } = bookings[wait.task];
            if device == near {
                finish
            } else {
                finish + Nanos(self.price(wait).0 * transfer_weight)
            }
        });
        times[near] = nearby.max().unwrap_or_default();
    }

    /// Sets the bias of each device, which is `Nanos::MAX` for one that is ruled out. Returns the
    /// device that wins a tie.
    #[inline]
    fn find_extra(
        &self,
        draft: &mut Draft,
        task: TaskId,
        bias: Bias,
        room: &PerDevice<Bytes>,
    ) -> DeviceId {
        let (problem, extra) = (self.search.problem, &mut draft.extra);
        let mut first = DeviceId(0);
        match bias {
            Bias::None => extra.fill(Nanos::ZERO),
            Bias::Lookahead(tails) => {
                for (device, extra) in problem.cluster.ids().zip(extra.iter_mut()) {
                    let tail = tails.get(task, problem.device_class_of[device]);
                    *extra = tail.saturating_sub(problem.demand.time(task, device));
                }
            }
            Bias::Priced(TransferPricing { price, devices, homes }) => {
                let results = problem.makes(task).map(|flow| self.mean_prices[flow.index()]);
                let toll = homes.map_or(Nanos::ZERO, |_| results.sum());
                first = homes.map_or(first, |homes| homes[task]);
                for (device, extra) in problem.cluster.ids().zip(extra.iter_mut()) {
                    let copying = if device == first { *extra } else { *extra + toll };
                    let charge =
                        if device.index() < devices { copying.as_f64() * price } else { f64::MAX };
                    // A task is booked for its share of a machine, but it lasts longer.
                    let rest = problem.duration(task, device) - problem.demand.time(task, device);
                    *extra = Nanos((charge as u64).min(LIMIT / 2)) + rest;
                }
            }
            Bias::Toll(earlier, toll) => {
                first = earlier.bookings[task].device;
                extra.fill(toll);
                extra[first] = Nanos::ZERO;
            }
            Bias::Rest(earlier, share) => {
                first = earlier.bookings[task].device;
                self.arrivals(
                    &self.waits[usize::from(earlier.is_backward)][task],
                    &earlier.bookings,
                    draft.transfer_weight,
                    extra,
                );
                if share != 1.0 {
                    let least = extra.iter().copied().min().unwrap_or_default();
                    extra.iter_mut().for_each(|time| {
                        time.0 = ((*time - least).0 as i64 as f32 * share) as i64 as u64
                    });
                }
            }
        }
        if self.groups.is_some()
            || problem.memory_may_bind
            || problem.demand.allowed[task] != SetId::ALL
        {
            self.rule_out(draft, task, room);
        }
        first
    }

    /// The first task of a group decides for all of it, among the devices that it overflows least.
    fn rule_out(&self, draft: &mut Draft, task: TaskId, room: &PerDevice<Bytes>) {
        let (problem, leader) = (self.search.problem, self.search.problem.leader[task]);
        let fixed = draft.chosen.get(leader.index()).copied().flatten();
        let overflow = |device: DeviceId| match fixed {
            Some(fixed) => (fixed == device).then_some(Bytes::ZERO),
            None if !problem.demand.allows(task, device) => None,
            None if !problem.memory_may_bind => Some(Bytes::ZERO),
            None => {
                Some(draft.residency.with(self.group(&task), device).saturating_sub(room[device]))
            }
        };
        let overflows = problem.cluster.ids().map(overflow).collect_vec();
        let least = overflows.iter().flatten().min().copied();
        for (device, overflow) in problem.cluster.ids().zip(overflows) {
            let others = self.groups.as_ref().map_or(Nanos::ZERO, |(_, demand)| {
                demand.time(leader, device) - problem.demand.time(task, device)
            });
            let extra = &mut draft.extra[device];
            *extra = if overflow == least {
                (*extra).min(Nanos(LIMIT / 2)) + others
            } else {
                Nanos::MAX
            };
        }
    }

    /// The task's device and start.
    #[inline]
    fn choose(&self, draft: &mut Draft, task: TaskId, first: DeviceId) -> (DeviceId, Nanos) {
        let demand = &self.search.problem.demand;
        let (times, count) = (demand.times(task), draft.ready.len() as u32);
        let (mut least, mut choice) = (Nanos::MAX, (first, Nanos::ZERO));
        let mut consider = |device: DeviceId| {
            let time = times[demand.class_of[device]];
            let (ready, after) = (draft.ready[device], draft.extra[device].saturating_add(time));
            if ready.saturating_add(after) < least {
                let ready = draft.ports.as_mut().map_or(ready, |ports| ports.ready(device, false));
                let start = draft.timelines[device].earliest(ready, time);
                if start.saturating_add(after) < least {
                    (least, choice) = (start.saturating_add(after), (device, start));
                }
            }
        };
        (first.0..count).map(DeviceId).for_each(&mut consider);
        (0..first.0).map(DeviceId).for_each(consider);
        draft.ports.iter_mut().for_each(|ports| _ = ports.ready(choice.0, true));
        choice
    }

    /// As [`Best::offer`].
    pub fn offer(&self, best: &mut Best, schedule: &Schedule) -> bool {
        best.offer_timed(self.placement(schedule), schedule.is_exact.then_some(schedule.length))
    }

    pub fn placement(&self, schedule: &Schedule) -> Placement {
        let (problem, devices) =
            (self.search.problem, schedule.bookings.map(|booking| booking.device));
        let finish = |task: TaskId| {
            let Booking { finish, device } = schedule.bookings[task];
            match schedule.is_backward {
                true => schedule.length - finish + problem.duration(task, device),
                false => finish,
            }
        };
        Placement { order: estimate::order_by_start(problem, &devices, finish), devices }
    }
}

impl Schedule {
    /// The sequence for a pass in the opposite direction: what finished last comes first.
    pub fn turned(&self) -> Vec<TaskId> {
        greatest_first(self.sequence.iter().rev().copied(), |task| self.bookings[task].finish.0)
    }
}

/// A stable sort, so that ties stay in topological order.
fn greatest_first(
    tasks: impl Iterator<Item = TaskId> + Clone,
    key: impl Fn(TaskId) -> u64,
) -> Vec<TaskId> {
    sorted_by_key(tasks, |task| !key(task))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::Control;
    use crate::model::MemoryPolicy;
    use crate::search::Budget;
    use crate::testing::for_cases;

    #[test]
    fn a_list_schedule_of_either_direction_runs_no_later_than_it_was_drafted() {
        let control = Control::default();
        for_cases(500, 30, |_, problem, _| {
            // A draft hopes that an input is wherever it is needed.
            let is_moved = |i| problem.readers[i].len() > 1 || problem.origin[i] != SetId::ALL;
            if problem.inputs().any(is_moved) {
                return;
            }
            let (search, room) = (Search::new(problem, &control, Budget::USUAL), &problem.capacity);
            let (lister, tails) = (Lister::new(&search, true), Tails::new(problem));
            let first = lister
                .schedule(false, lister.by_rank(false), Bias::Lookahead(&tails), 1, room)
                .unwrap();
            let second =
                lister.schedule(true, first.turned(), Bias::Rest(&first, 0.5), 3, room).unwrap();
            let third = lister
                .schedule(false, second.turned(), Bias::Toll(&second, Nanos(3)), 1, room)
                .unwrap();
            for schedule in [first, second, third] {
                let run = problem.follow(
                    &lister.placement(&schedule),
                    &MemoryPolicy::default(),
                    |_, _| (),
                );
                assert!(run.latency <= schedule.length);
                assert!(run.latency == schedule.length || !schedule.is_exact);
            }
        });
    }
}
