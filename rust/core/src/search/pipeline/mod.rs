//! Pipelines: each device is one stage, and every forward edge goes along the line of stages.
//!
//! What a prefix of the stages holds is a predecessor-closed set of supernodes: a *cut*. The best chain
//! of cuts comes from a dynamic program (after Tarnawski et al., NeurIPS 2020). It runs first over
//! the prefixes of one order, from a few cuts to all of them, each answer pruning the next; then
//! over every cut, if they are not too many, which proves the result.

mod chain;
mod cuts;
mod lines;
mod occupancy;
mod plain;
mod supernodes;

use crate::model::{DeviceId, FlowId, PerDevice, Placement, TaskId};
use crate::search::budgets;
use crate::units::{Bytes, Nanos};
use itertools::Itertools;
use rayon::prelude::*;

use super::bounds::{self, Speeds};
use super::hypergraph::{Hypergraph, PerVertex, Vertex};
use crate::Result;
use crate::plan::Objective;
use crate::search::{Best, Search};
use chain::{Chain, Measure, Outcome, StageFits};
use cuts::Cuts;
use lines::Lines;
use occupancy::Occupancy;
use plain::Plain;
pub use supernodes::Supernodes;

/// Offers the best pipeline that can be found. With `prove`, it is the bound for `best` too.
pub fn search(best: &mut Best, supernodes: &Supernodes, prove: bool) -> Result<()> {
    let (search, problem) = (best.search, best.search.problem);
    let measure =
        if best.objective == Objective::Latency { Measure::Latency } else { Measure::Period };
    let mut pipeline = Pipeline::new(search, supernodes, measure, &problem.capacity);

    search.control.enter("cutting one order")?;
    let count = if search.is_thorough() { search.orders().len() } else { 1 };
    let orders: Vec<_> =
        search.orders()[..count].par_iter().map(|tasks| Order::new(supernodes, tasks)).collect();
    if measure == Measure::Period {
        pipeline.cut_plainly(best, &orders);
    }
    pipeline.cut_order(best, &orders[0], false);
    let mut is_proved = false;
    if measure == Measure::Period && search.is_thorough() {
        search.control.enter("trying every cut")?;
        let bound = pipeline.cut_anywhere(best, false);
        best.is_cut_short |= prove && bound.is_none();
        if let Some(bound) = bound {
            is_proved = best.value() <= bounds::under_runtime(problem, best.objective, bound);
            best.raise_bound(if prove { bound } else { 0 });
        }
    }
    if !is_proved && (search.is_thorough() || best.found.is_none()) {
        search.control.enter("cutting other orders")?;
        let rest = search.orders()[count..].iter().map(|tasks| Order::new(supernodes, tasks));
        for order in orders.into_iter().skip(1).chain(rest) {
            pipeline.cut_order(best, &order, false);
        }
    }
    if !is_proved && pipeline.overflowed {
        search.control.enter("making room for activations")?;
        pipeline.spent = 0;
        for tasks in search.tight_orders() {
            pipeline.cut_order(best, &Order::new(supernodes, tasks), true);
        }
        if measure == Measure::Period && search.is_thorough() {
            pipeline.cut_anywhere(best, true);
        }
    }
    search.control.check()
}

/// Offers pipelines for ever more memory, so that a failure can show how near it came.
pub fn near_miss(best: &mut Best, supernodes: &Supernodes) {
    for percent in [105, 125, 200, 1000, u64::MAX] {
        let stretch = |bytes: &Bytes| Bytes(bytes.0 / 100 + 1) * percent;
        let room = best.search.problem.capacity.map(stretch);
        if best.found.is_none() && best.nearest.is_none() {
            let mut pipeline = Pipeline::new(best.search, supernodes, Measure::Period, &room);
            pipeline.cut_order(best, &Order::new(supernodes, &best.search.orders()[0]), false);
            if best.nearest.is_none() {
                pipeline.cut_anywhere(best, false);
            }
        }
    }
}

/// The cuts of `order` with the least transfer volume that keep each device's time within `cap`.
pub fn least_volume(
    search: &Search,
    graph: &Hypergraph,
    order: &[Vertex],
    cap: Nanos,
    room: &PerDevice<Bytes>,
) -> Option<PerVertex<DeviceId>> {
    let problem = search.problem;
    let (speeds, measure) = (Speeds::new(problem, &graph.demand), Measure::Volume { cap });
    // A large graph is refined afterwards, so its cuts need not be placed finely.
    let each = if graph.size() < 10_000 { 128 } else { 40 };
    let cuts =
        Cuts::prefixes(problem, graph, &speeds, order, measure, each * problem.cluster.len());
    let lines = Lines::any_order(search, graph).unwrap_or_else(|| Lines::fixed(search).remove(0));
    let chain = Chain { search, graph, speeds: &speeds, cuts: &cuts, lines: &lines, measure, room };
    let stages = chain.solve(u64::MAX, 20 * graph.size() + budgets::CHAIN / 100, None).stages?;
    Some(cuts.stage_of(&stages).map(|&stage| stages[stage].1))
}

/// An order of the tasks, and the one of the supernodes that is most like it.
struct Order<'a> {
    tasks: &'a [TaskId],
    supernodes: Vec<Vertex>,
}

impl<'a> Order<'a> {
    fn new(supernodes: &Supernodes, tasks: &'a [TaskId]) -> Self {
        Self { tasks, supernodes: supernodes.order_like(tasks) }
    }
}

struct Pipeline<'a> {
    search: &'a Search<'a>,
    supernodes: &'a Supernodes<'a>,
    measure: Measure,
    room: &'a PerDevice<Bytes>,
    speeds: Speeds<Vertex>,
    /// Devices in any order, each priced at its fastest link: a relaxation. Then fixed lines,
    /// unless the relaxation is exact.
    lines: Vec<Lines>,
    has_relaxation: bool,
    /// Whether a better pipeline was lost because its activations did not fit.
    overflowed: bool,
    /// The steps taken on single orders, which share one budget.
    spent: usize,
}

impl<'a> Pipeline<'a> {
    fn new(
        search: &'a Search,
        supernodes: &'a Supernodes,
        measure: Measure,
        room: &'a PerDevice<Bytes>,
    ) -> Self {
        let problem = search.problem;
        let mut lines = Vec::from_iter(Lines::any_order(search, &supernodes.graph));
        let has_relaxation = !lines.is_empty();
        if !has_relaxation || problem.cluster.links.len() > 1 {
            lines.extend(Lines::fixed(search));
        }
        let speeds = Speeds::new(problem, &supernodes.graph.demand);
        Self {
            search,
            supernodes,
            measure,
            room,
            speeds,
            lines,
            has_relaxation,
            overflowed: false,
            spent: 0,
        }
    }

    /// Offers equal cuts and the best greedy ones, of each order and for each line of devices.
    fn cut_plainly(&mut self, best: &mut Best, orders: &[Order]) {
        let Self { search, supernodes, room, .. } = *self;
        let (problem, graph, lines) = (search.problem, &supernodes.graph, Lines::orders(search));
        let jobs = orders.iter().cartesian_product(lines).collect_vec();
        let everything = graph
            .vertices()
            .map(|v| graph.demand.times(v).iter().copied().max().unwrap_or_default())
            .sum::<Nanos>();
        let least = bounds::round_bound(self.speeds.level());
        for is_greedy in [false, true] {
            let most = Nanos(best.value()).min(everything * 4 + Nanos(1));
            let cut = |(order, line): &(&Order, Vec<DeviceId>)| {
                let plain = Plain { problem, graph, order: &order.supernodes, line, room };
                let rounds = if search.control.is_stopped() { 0 } else { budgets::BISECTIONS };
                let places = if is_greedy {
                    plain.bisect(least, most, rounds)
                } else {
                    plain.equal_cuts(&self.speeds)
                }?;
                let used = places.iter().max().map_or(0, |last| last + 1);
                let stages = line[..used].iter().map(|&device| (0, device)).collect_vec();
                Some(Placement {
                    devices: supernodes.assign(places, &stages),
                    order: order.tasks.to_vec(),
                })
            };
            for placement in jobs.par_iter().filter_map(cut).collect::<Vec<_>>() {
                self.overflowed |= !best.offer(placement);
            }
        }
    }

    /// Cuts the supernodes as `order` lists them, with more and more places to choose from.
    fn cut_order(&mut self, best: &mut Best, order: &Order, exact_memory: bool) {
        let (problem, graph) = (self.search.problem, &self.supernodes.graph);
        let mut limits = vec![u64::MAX; self.lines.len()];
        let mut count = 8 * problem.cluster.len().max(8);
        loop {
            let cuts = Cuts::prefixes(
                problem,
                graph,
                &self.speeds,
                &order.supernodes,
                self.measure,
                count,
            );
            let outcomes = self.solve(best, &cuts, order.tasks, exact_memory, &mut limits);
            let steps = outcomes.iter().map(|outcome| outcome.steps).sum::<usize>();
            // The next level has about 16 times the pairs of cuts, which a better limit prunes.
            self.spent += steps + 50 * graph.size();
            let is_affordable = 8 * steps + 50 * graph.size() + 2 * self.spent < self.budget(best);
            if cuts.is_complete
                || cuts.len() < count / 2
                || !is_affordable
                || self.search.control.is_stopped()
            {
                return;
            }
            count *= 4;
        }
    }

    /// Tries every cut. Returns a bound on all pipelines, unless the cuts were too many.
    fn cut_anywhere(&mut self, best: &mut Best, exact_memory: bool) -> Option<u64> {
        let most = self.search.steps(if exact_memory { budgets::FEW_CUTS } else { budgets::CUTS });
        let most = most.clamp(budgets::FEW_CUTS, budgets::MOST_CUTS);
        let cuts = Cuts::all(self.search, self.supernodes, &self.speeds, most)?;
        let (limit, order) = (best.value(), &self.search.orders()[0]);
        let mut limits = vec![limit; self.lines.len()];
        let outcomes = self.solve(best, &cuts, order, exact_memory, &mut limits);
        (self.has_relaxation && outcomes[0].is_complete).then_some(limits[0])
    }

    /// Finding some plan is worth the usual effort, even when none was asked for.
    fn budget(&self, best: &Best) -> usize {
        let usual =
            if self.measure == Measure::Period { budgets::CHAIN } else { budgets::CHAIN / 8 };
        self.search.steps(usual).max(if best.found.is_none() {
            budgets::CHAIN
        } else {
            budgets::CHAIN / 16
        })
    }

    /// Runs the program for each line, looking below its limit, which it then lowers.
    fn solve(
        &mut self,
        best: &mut Best,
        cuts: &Cuts,
        order: &[TaskId],
        exact_memory: bool,
        limits: &mut [u64],
    ) -> Vec<Outcome> {
        let Self { search, supernodes, measure, room, .. } = *self;
        let (problem, graph) = (search.problem, &supernodes.graph);
        let mut occupancy =
            exact_memory.then(|| (Occupancy::new(problem, order), supernodes.members()));
        let ceiling = occupancy.as_ref().map_or(Bytes::ZERO, |(occupancy, _)| occupancy.ceiling());
        let mut outcomes = Vec::new();
        for (lines, limit) in self.lines.iter().zip(limits) {
            let mut fits = |from: usize, to: usize, device: DeviceId, resident: Bytes| {
                let needs_measuring = resident + ceiling > room[device];
                let Some((occupancy, members)) = occupancy.as_mut().filter(|_| needs_measuring)
                else {
                    return (true, 1);
                };
                let tasks =
                    cuts.between(from, to).flat_map(|supernode| &members[supernode]).copied();
                let tasks = tasks.sorted_unstable().collect_vec();
                let is_home = |input: FlowId| {
                    let (flow, sets) = (&problem.flows[input], &problem.demand.sets);
                    let supernode = supernodes.tasks.of[flow.source];
                    let is_here = cuts.contains(to, supernode) && !cuts.contains(from, supernode);
                    let is_only_home = sets.get(problem.origin[input]).count_ones(..) == 1;
                    sets.contains(problem.origin[input], device) && (is_here || is_only_home)
                };
                (occupancy.stage(&tasks, is_home) <= room[device], 30 * tasks.len())
            };
            let chain = Chain { search, graph, speeds: &self.speeds, cuts, lines, measure, room };
            let below = if measure == Measure::Period { best.value().min(*limit) } else { *limit };
            let fits = exact_memory.then_some(&mut fits as &mut StageFits);
            let outcome = chain.solve(below, self.budget(best), fits);
            *limit = outcome.value;
            if let Some(stages) = &outcome.stages {
                let devices = supernodes.assign(cuts.stage_of(stages), stages);
                let placement = Placement { devices, order: order.to_vec() };
                self.overflowed |=
                    !(best.offer(placement.clone()) || best.offer_devices(placement.devices));
            }
            outcomes.push(outcome);
        }
        outcomes
    }
}
