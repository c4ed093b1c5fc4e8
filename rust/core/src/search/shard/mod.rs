//! Tensor parallelism: which devices form groups, and how each group divides its nodes.
//!
//! `lines` lists the groups and the lines of groups to try. For each, `candidates` finds the ways
//! of every node, `choices` prices them, and `fitting` has `eliminate` find the best that fit.

mod candidates;
mod choices;
mod eliminate;
mod fitting;
mod lines;
#[cfg(test)]
pub(crate) mod tests;

use std::ops::Range;

use itertools::Itertools;
use rayon::prelude::*;

use self::candidates::{Axes, Candidates};
pub use self::choices::Choices;
use super::bounds::round_bound;
use super::groups::Candidate;
use super::{Budget, Search, Strategy, tied_with};
use crate::Result;
use crate::graph::{Layout, TensorId};
use crate::model::{DeviceId, Group, Groups, PerDevice, Placement, Portion, Problem, Stage};
use crate::plan::Objective;

pub struct Sharder<'a> {
    search: &'a Search<'a>,
    objective: Objective,
    axes: Axes,
    speeds: PerDevice<f64>,
    /// As [`lines::crossing`].
    crossing: Vec<Option<i128>>,
}

impl<'a> Sharder<'a> {
    pub fn new(search: &'a Search, objective: Objective) -> Result<Self> {
        let (axes, speeds) = (Axes::new(search.problem), lines::speeds(search.problem)?);
        Ok(Self { search, objective, axes, speeds, crossing: lines::crossing(search.problem) })
    }

    /// The mappings that fit, one for each line of groups that has one.
    pub fn candidates(&self, replicates: bool) -> Result<Vec<Candidate>> {
        let problem = self.search.problem;
        let usable = lines::usable(problem);
        let mut lines = lines::lines(problem, &usable, &self.speeds);
        if replicates && problem.graph.states().is_empty() {
            lines.extend(lines::replicated(problem, &usable));
        }
        let found: Vec<_> = lines.par_iter().map(|line| self.along(line)).collect::<Result<_>>()?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Tries the first so many groups of the line. For latency, a further group only adds memory,
    /// so the fewest that fit are best. For throughput, fewer are tried while they could be faster.
    fn along(&self, line: &[Group]) -> Result<Vec<Candidate>> {
        let (problem, mut found) = (self.search.problem, Vec::<Candidate>::new());
        let most = problem.max_stages.map_or(line.len(), |most| most.min(line.len()));
        if self.objective == Objective::Latency {
            let tries = (1..=most).map(|count| self.cut_by_memory(&line[..count]));
            return tries.flatten_ok().take(1).collect();
        }
        // A single group without replicas is a line of its own.
        let fewest = if line[0].replicas.len() > 1 { 1 } else { most.min(2) };
        for line in (fewest..=most).rev().map(|count| &line[..count]) {
            let speed: f64 = line.iter().flat_map(Group::devices).map(|d| self.speeds[d]).sum();
            if found.iter().any(|other| tied_with(problem, other.value) < (1.0 / speed) as u64) {
                break;
            }
            found.extend(match self.cut_by_time(line)? {
                None => self.cut_by_memory(line)?,
                pipeline => pipeline,
            });
        }
        Ok(found)
    }

    /// Has the search for pipelines cut the graph, with each group as one fast and large device.
    fn cut_by_time(&self, line: &[Group]) -> Result<Option<Candidate>> {
        let Search { problem, control, budget, .. } = *self.search;
        let merged = if line.len() > 1 { problem.merging(line) } else { None };
        let Some(mut merged) = merged else { return Ok(None) };
        for (before, task) in problem.tasks().tuple_windows() {
            if self.crossing[task.index()].is_none() {
                merged.leader[task] = merged.leader[before];
            }
        }
        let search = Search::new(&merged, control, Budget { effort: 0.0, ..budget });
        let Ok((placement, _)) = super::run(&search, &Strategy::Throughput { contiguous: true })?
        else {
            return Ok(None);
        };
        let stages = merged.stages(&placement);
        let is_line = stages.iter().map(|stage| stage.device).all_unique()
            && stages.iter().all(|stage| self.crossing[stage.steps.start].is_some());
        let group_of = |stage: Stage| {
            Some((line.iter().find(|group| group.leader() == stage.device)?, stage.steps))
        };
        match stages.into_iter().map(group_of).collect::<Option<Vec<_>>>() {
            Some(stages) if is_line => self.laid_out(&stages, &[]),
            _ => Ok(None),
        }
    }

    /// Gives each group a part of the weights in proportion to its memory.
    fn cut_by_memory(&self, line: &[Group]) -> Result<Option<Candidate>> {
        let problem = self.search.problem;
        let room = |group: &Group| -> f64 {
            group.ranks().iter().map(|&device| problem.capacity[device].as_f64()).sum()
        };
        let rooms = line.iter().map(room).collect_vec();
        let has_room = rooms.iter().sum::<f64>() >= problem.total_resident.as_f64();
        match lines::ranges(problem, &self.crossing, &rooms).filter(|_| has_room) {
            Some(ranges) => self.laid_out(&line.iter().zip(ranges).collect_vec(), &[]),
            None => Ok(None),
        }
    }

    /// The best layouts for groups that have their steps. If a group is `given` the layouts of its
    /// stored tensors, only the cuts that follow from those are tried.
    pub fn laid_out(
        &self,
        line: &[(&Group, Range<usize>)],
        given: &[Vec<(TensorId, Layout)>],
    ) -> Result<Option<Candidate>> {
        let leaders = line.iter().flat_map(|(group, steps)| steps.clone().map(|_| group.leader()));
        let (placement, mut groups) =
            (Placement::in_canonical_order(leaders.collect()), Vec::new());
        for (at, (group, steps)) in line.iter().enumerate() {
            let given = given.get(at).map_or(&[][..], Vec::as_slice);
            match self.group(group.ranks(), steps.clone(), &placement, given)? {
                Some(found) => groups.push(Group { replicas: group.replicas.clone(), ..found }),
                None => return Ok(None),
            }
        }
        Candidate::judge(self.search.problem, self.objective, &placement, Groups(groups))
    }

    /// Shares go by speed. If that does not fit, they move by steps towards going by memory.
    fn group(
        &self,
        devices: &[DeviceId],
        steps: Range<usize>,
        placement: &Placement,
        given: &[(TensorId, Layout)],
    ) -> Result<Option<Group>> {
        let problem = self.search.problem;
        let parts = |of: &dyn Fn(DeviceId) -> f64| {
            let total: f64 = devices.iter().map(|&device| of(device)).sum();
            devices.iter().map(|&device| of(device) / total).collect_vec()
        };
        let by_speed = parts(&|device| self.speeds[device]);
        let by_memory = parts(&|device| problem.capacity[device].as_f64().max(1.0));
        let differ = by_speed.iter().zip(&by_memory).any(|(a, b)| (a - b).abs() > 1e-3);
        let (by_speed, differ) =
            if given.is_empty() { (by_speed, differ) } else { (vec![], false) };
        for way in [0.0, 0.25, 0.5, 0.75, 1.0].into_iter().take(if differ { 5 } else { 1 }) {
            let blend = by_speed.iter().zip(&by_memory).map(|(a, b)| a + (b - a) * way);
            let candidates =
                Candidates::new(problem.graph, &self.axes, &blend.collect_vec(), given);
            let choices =
                Choices::new(problem, (&self.axes, &candidates), devices, steps.clone(), given)?;
            if let Some(found) = fitting::fastest(self.search, &choices, placement)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

/// What the search minimises for equal shares on all the devices. Tests give it to other solvers.
pub fn even_choices(problem: &Problem) -> Result<Choices> {
    let (axes, devices) = (Axes::new(problem), problem.cluster.ids().collect_vec());
    let candidates = Candidates::new(problem.graph, &axes, &vec![1.0; devices.len()], &[]);
    Choices::new(problem, (&axes, &candidates), &devices, 0..problem.len(), &[])
}

/// No sharded plan has a lower value. Its nodes run one after another, each with a launch, and at
/// best all devices share each node with no collectives.
pub fn bound(problem: &Problem, objective: Objective) -> Result<u64> {
    let (graph, mut total) = (problem.graph, 0.0);
    for task in problem.tasks() {
        let (node, mut launch, mut speed, mut least) =
            (problem.node(task), f64::MAX, 0.0, f64::MAX);
        for alike in &problem.device_classes {
            let fixed = problem.cost_model.time_of(node, alike[0], Portion::NOTHING)?;
            let roofline = problem.cluster.devices[alike[0]].roofline.as_ref();
            // Times and parts of them are rounded, by up to a nanosecond, a byte and a FLOP.
            let whole = problem.demand.time(task, alike[0]).saturating_sub(fixed).as_f64();
            let rounding = roofline.map_or(0.0, |own| 1e9 / own.bytes_per_second.min(own.flops));
            let slack = (1.0 + rounding) * problem.cluster.len() as f64;
            let time =
                (whole - slack).max(0.0) / roofline.map_or(1.0, |r| r.greatest_gain(graph, node));
            (launch, least) = (launch.min(fixed.as_f64()), least.min(time));
            speed += alike.len() as f64 / time;
        }
        let count = problem.cluster.len() as f64;
        total += match objective {
            Objective::Latency => launch + 1.0 / speed,
            _ => (2.0 * launch + least) / count,
        };
    }
    Ok(round_bound(total).0)
}
