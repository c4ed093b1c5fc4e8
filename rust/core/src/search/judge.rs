//! The judge of what the searches find.

use super::{Search, bounds, budgets, estimate, simple};
use crate::Stop;
use crate::model::{DeviceId, PerDevice, PerTask, Placement};
use crate::plan::Objective;
use crate::units::{Bytes, Nanos};

/// The best placement offered so far, and what is proved about the best possible.
pub struct Best<'a> {
    pub search: &'a Search<'a>,
    pub objective: Objective,
    pub load_cap: Option<Nanos>,
    pub found: Option<(u64, Placement)>,
    /// While nothing fits, the placement that overflows least.
    pub nearest: Option<(Bytes, Placement)>,
    /// While nothing is found, the placement that fits with the fewest stages too many.
    pub longest: Option<(usize, Placement)>,
    /// No placement has a lower value. `u64::MAX` proves that none exists.
    pub bound: u64,
    /// Whether some search ran out of steps while it had more to try.
    pub is_cut_short: bool,
}

impl<'a> Best<'a> {
    pub fn new(search: &'a Search, objective: Objective) -> Self {
        Self {
            search,
            objective,
            load_cap: None,
            found: None,
            nearest: None,
            longest: None,
            bound: 0,
            is_cut_short: false,
        }
    }

    pub fn value(&self) -> u64 {
        self.found.as_ref().map_or(u64::MAX, |(value, _)| *value)
    }

    pub fn placement(&self) -> Option<&Placement> {
        self.found.as_ref().map(|(_, placement)| placement)
    }

    /// Takes a bound under the rules of `dataflow`, which relax those of the other runtimes.
    pub fn raise_bound(&mut self, bound: u64) {
        self.bound =
            self.bound.max(bounds::under_runtime(self.search.problem, self.objective, bound));
    }

    pub fn is_settled(&self) -> bool {
        self.value() <= self.bound
    }

    pub fn stop(&self) -> Stop {
        match (self.is_settled(), self.is_cut_short) {
            (true, _) => Stop::Proved,
            (false, true) => Stop::Budget,
            (false, false) => Stop::Stalled,
        }
    }

    /// Keeps the placement, in an order that suits the runtime, if it is better. Returns false if
    /// it would be, but does not fit.
    pub fn offer(&mut self, placement: Placement) -> bool {
        self.offer_timed(placement, None)
    }

    /// As [`Self::offer`], from a search that may know the [`estimate`] of its latency already.
    pub fn offer_timed(&mut self, placement: Placement, latency: Option<Nanos>) -> bool {
        self.judge(self.search.problem.arranged(placement), latency)
    }

    /// For a placement whose order suits the runtime already.
    pub fn offer_as_it_is(&mut self, placement: Placement) -> bool {
        self.judge(placement, None)
    }

    fn judge(&mut self, placement: Placement, latency: Option<Nanos>) -> bool {
        let problem = self.search.problem;
        let exceeds = |cap| problem.busy(&placement.devices).iter().any(|&busy| busy > cap);
        if self.load_cap.is_some_and(exceeds) {
            return true;
        }
        let is_estimable = self.objective == Objective::Latency
            && problem.runtime.is_dataflow()
            && !problem.has_cores();
        let estimate = || estimate::latest(&estimate::finishes(problem, &placement));
        let estimate = is_estimable.then(|| latency.unwrap_or_else(estimate).0);
        let score = match estimate {
            Some(value) if value >= self.value() => None,
            Some(value) if estimate::is_exact(problem) => Some((value, Bytes::ZERO)),
            _ => problem.score(self.objective, &placement, self.value()),
        };
        let Some((value, overflow)) = score else { return true };
        if overflow.is_zero() {
            match self.search.excess_stages(&placement) {
                0 => self.found = Some((value, placement)),
                spare if self.longest.as_ref().is_none_or(|(least, _)| spare < *least) => {
                    self.longest = Some((spare, placement));
                }
                _ => {}
            }
        } else if self.nearest.as_ref().is_none_or(|(least, _)| overflow < *least) {
            self.nearest = Some((overflow, placement));
        }
        overflow.is_zero()
    }

    /// Offers the devices in canonical order and, if that does not fit, in the other orders.
    pub fn offer_devices(&mut self, devices: PerTask<DeviceId>) -> bool {
        let search = self.search;
        self.offer(Placement::in_canonical_order(devices.clone()))
            || search.tight_orders().skip(1).any(|order| {
                self.offer(Placement { devices: devices.clone(), order: order.clone() })
            })
    }

    /// Offers the whole graph on one device of each kind, as far as the constraints let it.
    /// Being simpler, that wins a tie.
    pub fn offer_single_devices(&mut self) {
        let problem = self.search.problem;
        let mut single = Self { load_cap: self.load_cap, ..Self::new(self.search, self.objective) };
        for alike in &problem.device_classes {
            let devices: PerTask<_> =
                problem.tasks().map(|task| problem.demand.nearest(task, alike[0])).collect();
            let is_too_slow = problem.busy(&devices).iter().any(|busy| busy.0 > self.value());
            if self.objective == Objective::MinTransfer || !is_too_slow {
                single.offer_devices(devices);
            }
        }
        if single.value() <= self.value() {
            self.found = single.found;
        }
        let misses = [self.nearest.take(), single.nearest].into_iter().flatten();
        self.nearest = misses.min_by_key(|(overflow, _)| *overflow);
        self.longest = self.longest.take().or(single.longest);
    }

    /// Offers the devices filled one after another.
    pub fn offer_in_turn(&mut self) {
        let problem = self.search.problem;
        self.offer_within_room(budgets::ROOM_TRIES, |room| {
            Placement::in_canonical_order(simple::in_turn(problem, room))
        });
    }

    /// Moves the tasks that weigh nothing next to a task that waits for them, or to the device of their stage, if that is no worse.
    /// Searches scatter them, which changes no figure but makes a plan hard to read.
    pub fn gather_zero_cost(&mut self) {
        let (problem, value) = (self.search.problem, self.value());
        let zero_cost = problem.zero_cost();
        let Some(mut gathered) = self.placement().filter(|_| zero_cost.contains(&true)).cloned()
        else {
            return;
        };
        if problem.runtime.is_dataflow() {
            for &task in gathered.order.iter().rev() {
                for &before in problem.after[task].iter().filter(|&&before| zero_cost[before]) {
                    gathered.devices[before] = gathered.devices[task];
                }
            }
        } else {
            for stage in problem.stages(&gathered) {
                gathered.order[stage.steps]
                    .iter()
                    .for_each(|&task| gathered.devices[task] = stage.device);
            }
        }
        if problem.value(self.objective, &gathered) == value
            && self.search.excess_stages(&gathered) == 0
        {
            self.found = Some((value, gathered));
        }
    }

    /// The resident bytes that each device has room for, if activations peak as in the best so far.
    pub fn room(&self) -> PerDevice<Bytes> {
        let problem = self.search.problem;
        let mut room = problem.capacity.clone();
        if let Some(placement) = self.placement().filter(|_| problem.memory_may_bind) {
            for (room, footprint) in room.iter_mut().zip(&problem.needs(placement)) {
                *room -= footprint.activations;
            }
        }
        room
    }

    /// Offers the result of a search that counts only resident bytes against some room. While the
    /// activations do not fit beside them, it takes what they need out of the room and tries again.
    pub fn offer_within_room(
        &mut self,
        tries: usize,
        search: impl Fn(&PerDevice<Bytes>) -> Placement,
    ) {
        let problem = self.search.problem;
        let mut room = problem.capacity.clone();
        for _ in 0..tries {
            let placement = search(&room);
            if self.search.control.is_stopped() || self.offer(placement.clone()) {
                return;
            }
            let before = room.clone();
            for (device, footprint) in problem.needs(&problem.arranged(placement)).entries() {
                let left = problem.capacity[device].saturating_sub(footprint.activations);
                room[device] = room[device].min(left);
            }
            if room == before {
                return;
            }
        }
    }
}
