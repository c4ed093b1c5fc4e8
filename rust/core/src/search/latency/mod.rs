//! The shortest schedule: list schedulers and pipelines for a start, local search to improve it,
//! and branch and bound to prove it on small graphs.

mod exact;
mod gaps;
mod improve;
mod list;
mod passes;
mod ports;

use crate::search::budgets;
use crate::units::Nanos;
use rayon::prelude::*;

use super::bounds::{self, Tails};
use super::fit;
use super::pipeline::{self, Supernodes};
use crate::Result;
use crate::plan::Objective;
use crate::search::Best;
use list::Schedule;
pub use list::{Bias, Lister};
pub use ports::TransferPricing;

pub fn search(best: &mut Best) -> Result<()> {
    let (search, problem) = (best.search, best.search.problem);
    search.control.enter("list scheduling")?;
    let bound = || {
        let tails = Tails::new(problem);
        (bounds::latency(problem, &tails), search.is_thorough().then_some(tails))
    };
    let list = || {
        let lister = Lister::new(search, search.is_thorough());
        (lister.schedule(false, lister.by_rank(false), Bias::None, 1, &problem.capacity), lister)
    };
    let ((bound, tails), (heft, lister)) = rayon::join(bound, list);
    best.raise_bound(bound.0);
    let first = |is_backward, bias, room: &_| {
        lister.schedule(is_backward, lister.by_rank(is_backward), bias, 1, room)
    };
    let offer = |best: &mut Best, schedule: &Schedule, bias| {
        if !lister.offer(best, schedule) {
            best.offer_within_room(budgets::ROOM_TRIES, |room| {
                lister.placement(
                    &first(schedule.is_backward, bias, room).unwrap_or_else(|| schedule.clone()),
                )
            });
        }
    };
    let Some(heft) = heft else {
        return search.control.check();
    };
    offer(best, &heft, Bias::None);
    let mut firsts = vec![heft];
    if let Some(tails) = tails.as_ref().filter(|_| !best.is_settled()) {
        let others = [(true, Bias::None), (false, Bias::Lookahead(tails))];
        let others = &others[..if problem.device_classes.len() > 1 { 2 } else { 1 }];
        let schedule =
            |&(is_backward, bias)| Some((first(is_backward, bias, &problem.capacity)?, bias));
        let (schedules, bound) = rayon::join(
            || others.par_iter().filter_map(schedule).collect::<Vec<_>>(),
            || bounds::latency_by_windows(problem, tails),
        );
        best.raise_bound(bound.0);
        for (schedule, bias) in schedules {
            if schedule.length.0 < best.value() {
                offer(best, &schedule, bias);
            }
            firsts.push(schedule);
        }
    }
    if search.is_thorough() && !best.is_settled() {
        search.control.enter("scheduling forwards and backwards")?;
        let room = best.room();
        passes::race(best, &lister, firsts, &room);
    }
    drop(lister);
    best.offer_single_devices();
    if problem.memory_may_bind {
        best.offer_in_turn();
    }
    // A greedy scheduler never moves to a faster device for a later gain, or plans its memory.
    let needs_foresight =
        search.is_thorough() && (problem.memory_may_bind || problem.device_classes.len() > 1);
    if !best.is_settled() && (needs_foresight || best.found.is_none()) {
        offer_pipelines(best)?;
    }
    fit::repair(best);
    let Some(tails) = tails else {
        best.is_cut_short = true;
        return search.control.check();
    };

    search.control.enter("improving the critical path")?;
    exact::search(best, &tails, search.steps(budgets::QUICK_PROOF));
    if problem.runtime.is_dataflow() {
        improve_critical_path(best);
    }
    search.control.enter("proving the schedule")?;
    exact::search(best, &tails, search.steps(budgets::PROOF));
    search.control.check()
}

/// Whenever the throughput strategy finds a pipeline that fits, so does this.
fn offer_pipelines(best: &mut Best) -> Result<()> {
    let Ok(supernodes) = Supernodes::new(best.search.problem) else { return Ok(()) };
    pipeline::search(best, &supernodes, false)?;
    if best.found.is_none() {
        let mut by_period = Best::new(best.search, Objective::Throughput);
        super::throughput::contiguous(&mut by_period)?;
        by_period.found.into_iter().for_each(|(_, placement)| _ = best.offer(placement));
    }
    Ok(())
}

fn improve_critical_path(best: &mut Best) {
    const RUNS: usize = 4;
    let (search, problem, bound) = (best.search, best.search.problem, Nanos(best.bound));
    // Passes serve equal devices well, and on a large graph a few thousand trials add nothing.
    let is_plain = problem.device_classes.len() == 1 && !problem.memory_may_bind;
    if is_plain && problem.len() > search.steps(budgets::MOST_ANNEALED) {
        return;
    }
    let trials = search.steps(
        (budgets::SCHEDULE_WALK / problem.size()).min(budgets::TRIALS_PER_TASK * problem.len()),
    );
    best.is_cut_short = trials < budgets::FEWEST_TRIALS;
    for round in 0..3 {
        let Some(start) =
            best.placement().filter(|_| trials >= budgets::FEWEST_TRIALS && !best.is_settled())
        else {
            return;
        };
        let run =
            |job| improve::anneal(search, start, bound, trials, search.rng(round * RUNS + job));
        let before = best.value();
        for placement in (0..RUNS).into_par_iter().map(run).collect::<Vec<_>>() {
            best.offer(placement);
        }
        best.is_cut_short = best.value() < before;
        // On a small graph a round is cheap, and another seed often finds what one has missed.
        if !best.is_cut_short && (round > 0 || problem.len() > budgets::MOST_ANNEALED) {
            return;
        }
    }
}
