//! Near ties. Where times are estimates, a plan that is a little slower may be as good, and is
//! better if it is simpler, sends less or has more room. Other plans are found by searching again
//! with less memory, with none on some devices, or for the least transfer volume.

use itertools::Itertools;

use super::descent::Descent;
use super::explore::explore;
use super::pipeline::Supernodes;
use super::{Best, Budget, Search, Strategy, TIE_MARGIN, budgets, fit, tied_with, well_ordered};
use crate::Result;
use crate::model::{DeviceId, PerDevice, Placement};
use crate::plan::Objective;
use crate::units::Bytes;

/// A device that is fuller than this has little left for what a plan does not count.
pub const MAX_UTILIZATION: f64 = 0.9;

/// Lower is better, field by field.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Rank {
    is_out: bool,
    is_nearly_full: bool,
    devices: usize,
    /// The transfer volume, if transfers go through ports: those cost real workers time even when
    /// they overlap work.
    volume: u64,
    stages: usize,
    /// The share of its capacity that the fullest device uses, in whole percent: finer
    /// differences are not worth any time.
    fullest: u64,
    value: u64,
}

struct Ties<'a, 'b> {
    best: &'b Best<'a>,
    strategy: &'b Strategy,
    limit: u64,
    choice: (Rank, Placement),
    /// How many more searches can be afforded.
    searches: usize,
}

/// Replaces the best placement by the one that is preferred among those tied with it.
pub fn settle(best: &mut Best, strategy: &Strategy, supernodes: Option<&Supernodes>) -> Result<()> {
    let (search, problem) = (best.search, best.search.problem);
    let applies = !problem.times_are_given
        && best.objective != Objective::MinTransfer
        && problem.cluster.len() > 1;
    let Some((value, placement)) = best.found.clone().filter(|_| applies) else { return Ok(()) };
    search.control.enter("settling near ties")?;
    let limit = tied_with(problem, value);
    let choice = (rank(best, limit, &placement), placement);
    let searches = search.steps(budgets::TIES) / (problem.size() + 200);
    let mut ties = Ties { best, strategy, limit, choice, searches };

    ties.try_single_devices();
    if *strategy == Strategy::Latency && ties.choice.0.volume > 0 {
        ties.try_least_volume()?;
    }
    if ties.choice.0.is_nearly_full {
        ties.try_within(MAX_UTILIZATION, |_| true)?;
    }
    ties.drop_devices()?;
    if ties.choice.0.stages > 1 {
        ties.level()?;
        let descent = Descent::new(search, supernodes, best.objective == Objective::Latency);
        let (lower, _) =
            descent.run(ties.choice.1.clone(), |placement| rank(best, limit, placement));
        ties.consider(lower);
    }
    ties.use_in_cluster_order();
    let (Rank { value, .. }, placement) = ties.choice;
    best.found = Some((value, placement));
    search.control.check()
}

fn rank(best: &Best, limit: u64, placement: &Placement) -> Rank {
    let problem = best.search.problem;
    let (run, stages) = (problem.simulate(placement), problem.cut(placement).1);
    let value = problem.value_of(best.objective, placement, &run);
    let shares = run.footprints.iter().zip(&problem.capacity);
    let fullest =
        shares.map(|(f, room)| f.peak().as_f64() / room.as_f64().max(1.0)).fold(0.0, f64::max);
    let has_too_many = problem.max_stages.is_some_and(|most| stages.len() > most);
    let volume = || problem.value_of(Objective::MinTransfer, placement, &run);
    Rank {
        is_out: value > limit || has_too_many || !problem.excess(&run.footprints).is_zero(),
        is_nearly_full: fullest > MAX_UTILIZATION,
        devices: stages.iter().map(|stage| stage.device).unique().count(),
        volume: if problem.runtime.has_ports() { volume() } else { 0 },
        stages: stages.len(),
        fullest: (fullest * 100.0) as u64,
        value,
    }
}

impl Ties<'_, '_> {
    fn consider(&mut self, placement: Placement) -> bool {
        let rank = rank(self.best, self.limit, &placement);
        let is_better = rank < self.choice.0;
        if is_better {
            self.choice = (rank, placement);
        }
        is_better
    }

    fn try_single_devices(&mut self) {
        let problem = self.best.search.problem;
        for alike in &problem.device_classes {
            let is_allowed = problem.tasks().all(|task| problem.demand.allows(task, alike[0]));
            let devices = problem.tasks().map(|_| alike[0]).collect();
            if is_allowed && problem.busy(&devices)[alike[0]].0 <= self.limit {
                self.consider(problem.arranged(Placement::in_canonical_order(devices)));
            }
        }
    }

    /// A partition whose loads are even enough that it may be tied.
    fn try_least_volume(&mut self) -> Result<()> {
        if self.searches == 0 {
            return Ok(());
        }
        let search = self.best.search;
        let mut best = Best::new(search, Objective::MinTransfer);
        explore(&mut best, &Strategy::MinTransfer { imbalance: Some(TIE_MARGIN / 2.0) })?;
        if let Some((_, placement)) = best.found {
            self.consider(well_ordered(search.problem, placement, search.budget.effort));
        }
        Ok(())
    }

    /// Searches with this share of the memory of the devices that are kept, and none of the rest.
    fn try_within(&mut self, share: f64, is_kept: impl Fn(DeviceId) -> bool) -> Result<bool> {
        let (search, problem) = (self.best.search, self.best.search.problem);
        let capacity = |(device, &bytes): (DeviceId, &Bytes)| match bytes {
            _ if !is_kept(device) => Bytes::ZERO,
            Bytes::MAX => bytes,
            _ => Bytes((bytes.as_f64() * share) as u64),
        };
        if self.searches == 0 {
            return Ok(false);
        }
        self.searches -= 1;
        let smaller = problem.with_capacity(problem.capacity.entries().map(capacity).collect());
        if fit::obstacle(&smaller).is_some() {
            return Ok(false);
        }
        let search = Search::new(&smaller, search.control, Budget { effort: 0.0, ..search.budget });
        let mut best = Best::new(&search, self.best.objective);
        // It is hard to better for a chain of layers, and unlike a schedule it has few stages.
        if *self.strategy == Strategy::Latency {
            best.offer_in_turn();
            if best.found.take().is_some_and(|(_, placement)| self.consider(placement)) {
                return Ok(true);
            }
        }
        explore(&mut best, self.strategy)?;
        Ok(best.found.is_some_and(|(_, placement)| self.consider(placement)))
    }

    /// Each device's node time, if it has a stage.
    fn used(&self) -> PerDevice<Option<u64>> {
        let (problem, placement) = (self.best.search.problem, &self.choice.1);
        let (busy, mut used) = (problem.busy(&placement.devices), problem.cluster.per_device(None));
        problem
            .cut(placement)
            .1
            .iter()
            .for_each(|stage| used[stage.device] = Some(busy[stage.device].0));
        used
    }

    /// Does without the device that does least, for as long as that is tied.
    fn drop_devices(&mut self) -> Result<()> {
        while self.choice.0.devices > 2 {
            let (used, count) = (self.used(), self.choice.0.devices);
            let idlest = used.ids().filter(|&d| used[d].is_some()).min_by_key(|&d| used[d]);
            let share = if self.choice.0.is_nearly_full { 1.0 } else { MAX_UTILIZATION };
            self.try_within(share, |device| used[device].is_some() && Some(device) != idlest)?;
            if self.choice.0.devices >= count {
                break;
            }
        }
        Ok(())
    }

    /// Bisects for the least share of their memory with which the devices in use can do as well.
    fn level(&mut self) -> Result<()> {
        let (used, problem) = (self.used(), self.best.search.problem);
        let capacity: f64 = used
            .entries()
            .filter(|(_, busy)| busy.is_some())
            .map(|(d, _)| problem.capacity[d].as_f64())
            .sum();
        let mut too_little = problem.total_resident.as_f64() / capacity.max(1.0);
        let mut enough = self.choice.0.fullest as f64 / 100.0;
        while enough - too_little > 0.01 {
            let share = too_little.midpoint(enough);
            match self.try_within(share, |device| used[device].is_some())? {
                true => enough = share.min(self.choice.0.fullest as f64 / 100.0),
                false => too_little = share,
            }
        }
        Ok(())
    }

    /// Renames equal devices, so that they are first used in the order of the cluster.
    fn use_in_cluster_order(&mut self) {
        let (problem, (rank_before, placement)) = (self.best.search.problem, &self.choice);
        let stages = problem.cut(placement).1.into_iter().map(|stage| stage.device);
        let (mut names, mut taken) =
            (problem.cluster.per_device(DeviceId(0)), vec![0; problem.device_classes.len()]);
        for device in stages.chain(problem.cluster.ids()).unique() {
            let alike = problem.device_class_of[device];
            names[device] = problem.device_classes[alike][taken[alike]];
            taken[alike] += 1;
        }
        let renamed = Placement {
            devices: placement.devices.map(|&d| names[d]),
            order: placement.order.clone(),
        };
        // A pinned input may start on the first of them, and so tell them apart after all.
        let rank = rank(self.best, self.limit, &renamed);
        if rank <= *rank_before {
            self.choice = (rank, renamed);
        }
    }
}
