//! The shortest schedule when transfers compete.
//!
//! No one method suits all graphs. Priced list schedules suit those whose transfers are cheap,
//! partitions by bands suit regular ones, and few machines suit the rest. Each start is given a good
//! order and simulated. The best get more orders, and a small one a local search.

mod bands;
mod order;
mod walk;

use std::sync::OnceLock;

use itertools::Itertools;
use rayon::prelude::*;

use super::bounds::{self, Tails};
use super::hypergraph::{Clustering, Hypergraph};
use super::latency::{self, Bias, Lister, TransferPricing};
use super::{Best, Search, budgets, estimate};
use crate::Result;
use crate::model::{DeviceId, PerTask, Placement, TaskId};
pub use order::well_ordered;
use order::{RULES, Trial};

/// Plans within one part in this many of the best latency are tied, and the least traffic wins.
const TIED: u64 = 200;
/// The rules by which every start is dispatched.
const FIRST_RULES: usize = 2;

#[derive(Clone, Copy)]
enum Start {
    /// A list schedule with this price, on one part in so many of the devices.
    Listed(f64, usize),
    /// A partition that is balanced in each of so many bands.
    Bands(usize),
    /// A list schedule with this price, which keeps near the partition of this rank so far.
    Guided(f64, usize),
}

/// Those of a round run side by side. The most often useful come first, as a large graph can afford
/// only a few.
const ROUNDS: [[Start; 2]; 9] = {
    use Start::*;
    [
        [Listed(16.0, 1), Listed(4.0, 1)],
        [Bands(8), Bands(1)],
        [Listed(1.0, 1), Listed(16.0, 4)],
        [Guided(4.0, 0), Guided(32.0, 0)],
        [Bands(24), Bands(8)],
        [Listed(0.0, 1), Listed(64.0, 1)],
        [Bands(3), Bands(1)],
        [Guided(4.0, 1), Guided(32.0, 1)],
        [Guided(8.0, 0), Listed(16.0, 2)],
    ]
};

/// Partitions differ much from run to run, so further rounds repeat those that did well.
const MOST_REPEATS: usize = 5;

/// Once a plan is as fast as can be, these may be as fast and send less.
const FRUGAL: [Start; 2] = [Start::Listed(32.0, 1), Start::Listed(64.0, 1)];

struct Portfolio<'a> {
    search: &'a Search<'a>,
    lister: Lister<'a>,
    by_rank: Vec<TaskId>,
    hypergraph: OnceLock<(Clustering<TaskId>, Hypergraph<'a>)>,
    /// The quickest first. A partition has its number of bands.
    trials: Vec<(Trial, Option<usize>)>,
    spent: usize,
}

pub fn search(best: &mut Best) -> Result<()> {
    let (search, problem) = (best.search, best.search.problem);
    search.control.enter("list scheduling")?;
    let tails = Tails::new(problem);
    best.raise_bound(
        bounds::latency(problem, &tails).max(bounds::latency_by_ports(problem, &tails)).0,
    );
    let lister = Lister::new(search, false);
    let (by_rank, (hypergraph, trials, spent)) = (lister.by_rank(false), Default::default());
    let mut portfolio = Portfolio { search, lister, by_rank, hypergraph, trials, spent };
    let budget = search.steps(budgets::STARTS);
    for round in 0..ROUNDS.len() + MOST_REPEATS {
        let Some(starts) = ROUNDS.get(round).copied().or_else(|| portfolio.worth_repeating())
        else {
            break;
        };
        portfolio.try_starts(&starts[..if search.is_thorough() { 2 } else { 1 }], round);
        search.control.enter("trying other starts")?;
        if portfolio.spent >= budget {
            break;
        }
        if portfolio.is_near(best.bound) {
            portfolio.try_starts(&FRUGAL, round);
            break;
        }
    }
    portfolio.offer(best);
    best.offer_single_devices();
    if portfolio.needs_dataflow_search(best) {
        latency::search(best)?;
    }
    best.is_cut_short |= portfolio.spent >= budget;
    portfolio.add(best.placement().map(|placement| Trial::new(problem, placement.clone())));
    if search.is_thorough() && !portfolio.is_near(best.bound) {
        search.control.enter("ordering the tasks")?;
        portfolio.reorder();
    }
    portfolio.add(walk::improve(search, &portfolio.trials[0].0, best.bound));
    portfolio.offer(best);
    portfolio.settle_ties(best);
    search.control.check()
}

impl Portfolio<'_> {
    fn add(&mut self, trials: impl IntoIterator<Item = Trial>) {
        self.trials.extend(trials.into_iter().map(|trial| (trial, None)));
        self.trials.sort_by_key(|(trial, _)| (trial.latency, trial.traffic));
    }

    fn is_near(&self, bound: u64) -> bool {
        is_tied(self.trials[0].0.latency.0, bound)
    }

    fn worth_repeating(&self) -> Option<[Start; 2]> {
        let least = self.trials[0].0.latency.as_f64();
        let close =
            self.trials.iter().take_while(|(trial, _)| trial.latency.as_f64() <= 1.2 * least);
        let mut bands = close.filter_map(|&(_, bands)| bands).unique();
        let first = bands.next()?;
        Some([first, bands.next().unwrap_or(first)].map(Start::Bands))
    }

    fn try_starts(&mut self, starts: &[Start], round: usize) {
        let (search, problem) = (self.search, self.search.problem);
        if starts.iter().any(|start| matches!(start, Start::Bands(_))) {
            self.hypergraph.get_or_init(|| Hypergraph::of_groups(problem));
        }
        let try_out = |(at, &start): (usize, &Start)| {
            let (placement, steps) = self.place(start, 2 * round + at)?;
            let rules = &RULES[..if search.is_thorough() { FIRST_RULES } else { 1 }];
            let bands = if let Start::Bands(bands) = start { Some(bands) } else { None };
            let trial = Trial::best_of(problem, &placement, rules);
            Some((steps + rules.len() * trial.steps, (trial, bands)))
        };
        let (steps, trials): (Vec<_>, Vec<_>) =
            starts.par_iter().enumerate().filter_map(try_out).unzip();
        self.spent += steps.into_iter().sum::<usize>();
        self.trials.extend(trials);
        self.add(None);
    }

    /// The placement and the steps that it took, unless the search has been stopped.
    fn place(&self, start: Start, job: usize) -> Option<(Placement, usize)> {
        let (search, count) = (self.search, self.search.problem.cluster.len());
        match start {
            Start::Listed(price, part) => self.list(price, count.div_ceil(part).max(2), None),
            Start::Guided(price, rank) => {
                let (partition, _) =
                    self.trials.iter().filter(|trial| trial.1.is_some()).nth(rank)?;
                self.list(price, count, Some(&partition.placement.devices))
            }
            Start::Bands(bands) => {
                let (devices, steps) =
                    bands::partition(search, self.hypergraph.get()?, bands, &mut search.rng(job));
                Some((Placement::in_canonical_order(devices), steps))
            }
        }
    }

    fn list(
        &self,
        price: f64,
        devices: usize,
        homes: Option<&PerTask<DeviceId>>,
    ) -> Option<(Placement, usize)> {
        let (problem, bias) =
            (self.search.problem, Bias::Priced(TransferPricing { price, devices, homes }));
        let schedule =
            self.lister.schedule(false, self.by_rank.clone(), bias, 1, &problem.capacity)?;
        Some((self.lister.placement(&schedule), problem.size() * (8 + problem.cluster.len())))
    }

    /// The searches for `dataflow` know more of memory and of unequal devices, and prove small
    /// cases. On a large graph they help only if transfers seldom meet.
    fn needs_dataflow_search(&self, best: &Best) -> bool {
        let problem = self.search.problem;
        let Some(placement) = best.placement() else { return true };
        let seldom_meet = || {
            let unhindered = estimate::latest(&estimate::finishes(problem, placement));
            unhindered.as_f64() >= 0.97 * best.value() as f64
        };
        let is_small = problem.len() <= budgets::MOST_ANNEALED;
        let is_near = is_tied(best.value(), best.bound);
        let may_gain = self.search.is_thorough() && !is_near && seldom_meet();
        !problem.has_cores() && !best.is_settled() && (is_small || may_gain)
    }

    /// The best few are dispatched by the other rules too.
    fn reorder(&mut self) {
        let (search, problem) = (self.search, self.search.problem);
        let each = self.trials[0].0.steps;
        let trials = self.trials.iter().take(4).map(|(trial, _)| trial);
        let jobs = trials.cartesian_product(&RULES[FIRST_RULES..]);
        let jobs = jobs.take(search.steps(budgets::ORDERS) / each).collect_vec();
        let dispatch = |&(trial, &rule): &(&Trial, _)| {
            (!search.control.is_stopped())
                .then(|| Trial::dispatched(problem, &trial.placement, rule))
        };
        self.add(jobs.par_iter().filter_map(dispatch).collect::<Vec<_>>());
    }

    /// Waiting for memory may slow a trial, so they are offered until none could be better.
    fn offer(&self, best: &mut Best) {
        for (trial, _) in self.trials.iter().take(budgets::MOST_JUDGED) {
            if trial.latency.0 < best.value() && !self.search.control.is_stopped() {
                best.offer(trial.placement.clone());
            }
        }
    }

    /// A plan that is proved the best gives way only to one that is as fast.
    fn settle_ties(&self, best: &mut Best) {
        let Some((value, placement)) = best.found.clone() else { return };
        let limit = if best.is_settled() { value } else { value + value / TIED };
        let traffic = Trial::new(self.search.problem, placement).traffic;
        let trials = self.trials.iter().map(|(trial, _)| trial);
        let tied = trials.filter(|trial| trial.latency.0 <= limit && trial.traffic < traffic);
        for trial in tied.sorted_by_key(|trial| trial.traffic).take(budgets::MOST_JUDGED) {
            let mut judge = Best::new(self.search, best.objective);
            judge.offer(trial.placement.clone());
            if judge.value() <= limit {
                return best.found = judge.found;
            }
        }
    }
}

fn is_tied(latency: u64, bound: u64) -> bool {
    latency <= bound.saturating_add(bound / TIED)
}
