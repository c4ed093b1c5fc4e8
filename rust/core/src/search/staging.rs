//! Fitting a plan to its runtime. The other searches think in `dataflow`, where a stage is free and
//! the host is never late. Here they run again on a *sketch* that makes up for some of that, and
//! then the best placements descend under the real rules.

use itertools::Itertools;
use rayon::prelude::*;

use super::descent::Descent;
use super::explore::explore;
use super::pipeline::Supernodes;
use super::{Best, Budget, Search, Strategy, budgets};
use crate::Result;
use crate::model::{DeviceId, PerTask, Placement, Problem};
use crate::plan::Objective;
use crate::runtime::Runtime;
use crate::units::Nanos;

pub fn search(best: &mut Best, strategy: &Strategy, supernodes: Option<&Supernodes>) -> Result<()> {
    let (search, problem, objective) = (best.search, best.search.problem, best.objective);
    let is_held = is_held_by_a_port(best);
    let is_plain = problem.runtime.is_dataflow() && problem.max_stages.is_none() && !is_held;
    if is_plain || best.is_settled() || (best.found.is_some() && !search.is_thorough()) {
        return Ok(());
    }
    search.control.enter("choosing stages")?;
    if try_everything(best, supernodes) {
        return Ok(());
    }
    let mut starts = Vec::from_iter(best.placement().cloned());
    starts.extend(best.longest.take().map(|(_, placement)| placement));
    if is_held || (objective != Objective::MinTransfer && !problem.runtime.is_dataflow()) {
        // If devices pay for their transfers, a search spares their ports.
        let mut cluster = problem.cluster.clone();
        cluster.devices.iter_mut().for_each(|device| device.overlaps_transfers &= !is_held);
        let (mut sketch, budget) = (sketch(problem), search.budget);
        sketch.cluster = &cluster;
        let budget = Budget { effort: budget.effort / 4.0, ..budget };
        let search = Search::new(&sketch, search.control, budget);
        let mut sketched = Best::new(&search, objective);
        explore(&mut sketched, strategy)?;
        starts.extend(sketched.found.map(|(_, placement)| placement));
    }

    let can_overlap = objective == Objective::Latency && problem.runtime.runs_stages();
    let load_cap = best.load_cap.unwrap_or(Nanos::MAX);
    let rank = |placement: &Placement| {
        let run = problem.simulate(placement);
        let is_over = problem.busy(&placement.devices).iter().any(|&busy| busy > load_cap);
        // Several devices may share the greatest load, so a gain on one of them counts too.
        let spread = (objective == Objective::Throughput).then(|| {
            problem.loads(placement).devices.iter().map(|load| load.as_f64().powi(2)).sum::<f64>()
        });
        let value = problem.value_of(objective, placement, &run);
        (is_over, problem.excess(&run.footprints), search.excess_stages(placement), value, spread)
    };
    let descend = |(start, is_prompt): (Placement, bool)| {
        let descent = Descent::new(search, supernodes, is_prompt);
        descent.run(descent.arranged(start), rank)
    };
    let modes = if can_overlap { &[false, true][..] } else { &[false] };
    let jobs = starts.into_iter().cartesian_product(modes.iter().copied()).collect_vec();
    for (placement, is_cut_short) in jobs.into_par_iter().map(descend).collect::<Vec<_>>() {
        best.offer_as_it_is(placement);
        best.is_cut_short |= is_cut_short;
    }
    search.control.check()
}

/// Whether the best period so far is that of a port or a bus, which the other searches do not see.
pub fn is_held_by_a_port(best: &Best) -> bool {
    let problem = best.search.problem;
    let is_held = |placement| problem.loads(placement).link.0 >= best.value();
    problem.runtime.has_ports()
        && best.objective == Objective::Throughput
        && best.placement().is_some_and(is_held)
}

/// In program order only the devices are open, so trying all of them is a proof.
fn try_everything(best: &mut Best, supernodes: Option<&Supernodes>) -> bool {
    let (search, problem) = (best.search, best.search.problem);
    let most = search.steps(budgets::DESCENT) / (problem.size() + 200);
    let leaders = || problem.tasks().filter(|&task| problem.leader[task] == task);
    let within = |count: usize, task| {
        Some(count * problem.demand.devices(task).count()).filter(|&n| n <= most.max(1))
    };
    if !problem.runtime.keeps_program_order() || leaders().try_fold(1, within).is_none() {
        return false;
    }
    let mut devices = PerTask::filled(problem.len(), DeviceId(0));
    for choice in
        leaders().map(|task| problem.demand.devices(task).collect_vec()).multi_cartesian_product()
    {
        leaders().zip(choice).for_each(|(task, device)| devices[task] = device);
        let devices = problem.leader.map(|&leader| devices[leader]);
        let shaped = supernodes.map_or(Some(devices.clone()), |supernodes| {
            supernodes.as_pipeline(&supernodes.devices_of(&devices))
        });
        shaped.into_iter().for_each(|devices| _ = best.offer_devices(devices));
    }
    best.bound = best.value();
    true
}

/// As `dataflow`, but each transfer starts a stage, and no kernel is quicker than its issue.
fn sketch<'a>(problem: &Problem<'a>) -> Problem<'a> {
    let mut sketch = problem.clone();
    sketch.runtime = Runtime::DATAFLOW;
    sketch.max_stages = None;
    let (cost_model, devices) =
        (&problem.cost_model, || problem.device_classes.iter().map(|alike| alike[0]));
    sketch.add_to_prices(|flow| {
        let each_end =
            devices().map(|d| cost_model.overhead(d) + cost_model.handover(flow.tensor, d));
        each_end.min().unwrap_or_default() * 2
    });
    for (at, time) in sketch.demand.time.iter_mut().enumerate() {
        let class = at % problem.demand.classes;
        let device = problem.cluster.ids().find(|&d| problem.demand.class_of[d] == class);
        *time = device.map_or(*time, |device| problem.cost_model.issue(*time, device).max(*time));
    }
    sketch
}
