//! Local search on stages, judged by the model itself: give a stage to another device, or move the
//! border between two. Each trial takes a simulation, so this is for the few moves that are left
//! once a faster search, which knows less, has done its part.

use std::ops::Range;

use itertools::Itertools;

use super::pipeline::Supernodes;
use super::{Search, budgets};
use crate::model::{DeviceId, PerTask, Placement, TaskId};
use crate::tables::Lists;
use crate::units::Nanos;

pub struct Descent<'a> {
    search: &'a Search<'a>,
    /// The placement must stay a pipeline of these.
    supernodes: Option<&'a Supernodes<'a>>,
    /// The tasks that move together.
    bundle_of: PerTask<usize>,
    bundles: Lists<usize, TaskId>,
    /// Whether stages hand over at once, so that branches run side by side, or are few.
    is_prompt: bool,
}

impl<'a> Descent<'a> {
    pub fn new(search: &'a Search, supernodes: Option<&'a Supernodes>, is_prompt: bool) -> Self {
        let problem = search.problem;
        let bundle =
            |task| supernodes.map_or(problem.leader[task].index(), |u| u.tasks.of[task].index());
        let bundle_of: PerTask<usize> = problem.tasks().map(bundle).collect();
        let bundles = Lists::group(problem.len(), bundle_of.entries().map(|(task, &b)| (b, task)));
        Self { search, supernodes, bundle_of, bundles, is_prompt }
    }

    /// Lowers the rank from `start` until no move does. Also says whether the steps ran out first.
    pub fn run<K: PartialOrd>(
        &self,
        start: Placement,
        rank: impl Fn(&Placement) -> K,
    ) -> (Placement, bool) {
        let mut trials = self.search.steps(budgets::DESCENT) / (self.search.problem.size() + 200);
        let (mut least, mut current) = (rank(&start), start);
        loop {
            let (mut has_gained, (cut, moves)) = (false, self.moves(&current));
            for (steps, device) in moves {
                if trials == 0 || self.search.control.is_stopped() {
                    return (current, true);
                }
                let Some(next) = self.moved(&current, &cut.order[steps], device) else { continue };
                trials -= 1;
                let next_rank = rank(&next);
                if next_rank < least {
                    (least, current, has_gained) = (next_rank, next, true);
                }
            }
            if !has_gained {
                return (current, false);
            }
        }
    }

    /// Stretches of the order, each with a device to try: whole stages, the briefest first, and
    /// then ever smaller parts of them beside each border.
    fn moves(&self, placement: &Placement) -> (Placement, Vec<(Range<usize>, DeviceId)>) {
        let problem = self.search.problem;
        let (cut, stages) = problem.cut(placement);
        let time = |&at: &usize| -> Nanos {
            let tasks = cut.order[stages[at].steps.clone()].iter();
            tasks.map(|&task| problem.demand.time(task, stages[at].device)).sum()
        };
        let is_idle = |device: &&DeviceId| stages.iter().all(|stage| stage.device != **device);
        let spare = problem
            .device_classes
            .iter()
            .filter_map(|alike| alike.iter().find(is_idle))
            .copied()
            .collect_vec();
        let mut moves = Vec::new();
        for at in (0..stages.len()).sorted_by_cached_key(time) {
            let near = stages[at.saturating_sub(2)..stages.len().min(at + 3)].iter();
            let targets = near.map(|stage| stage.device).chain(spare.iter().copied()).unique();
            moves.extend(targets.map(|device| (stages[at].steps.clone(), device)));
        }
        for length in (0..=problem.len().ilog2()).rev().map(|power| 1 << power) {
            for (left, right) in stages.iter().tuple_windows() {
                let border = left.steps.end;
                if length < left.steps.len() {
                    moves.push((border - length..border, right.device));
                }
                if length < right.steps.len() {
                    moves.push((border..border + length, left.device));
                }
            }
        }
        (cut, moves)
    }

    /// `None` if nothing can move, or the result is not a pipeline.
    fn moved(&self, from: &Placement, tasks: &[TaskId], device: DeviceId) -> Option<Placement> {
        let (problem, mut devices, mut has_moved) =
            (self.search.problem, from.devices.clone(), false);
        for &task in tasks.iter().filter(|&&task| !problem.skeleton().is_passive[task]) {
            let bundle = &self.bundles[self.bundle_of[task]];
            if devices[task] != device && bundle.iter().all(|&t| problem.demand.allows(t, device)) {
                bundle.iter().for_each(|&member| devices[member] = device);
                has_moved = true;
            }
        }
        let devices = match self.supernodes.filter(|_| has_moved) {
            Some(supernodes) => supernodes.as_pipeline(&supernodes.devices_of(&devices))?,
            None => has_moved.then_some(devices)?,
        };
        Some(self.arranged(Placement { devices, order: from.order.clone() }))
    }

    pub fn arranged(&self, placement: Placement) -> Placement {
        let problem = self.search.problem;
        if self.is_prompt && problem.runtime.runs_stages() {
            return problem.in_prompt_stages(placement);
        }
        problem.arranged(placement)
    }
}
