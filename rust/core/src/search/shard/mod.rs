//! Tensor parallelism: which devices form groups, and how each group divides its nodes.
//!
//! `groups` lists the groups and the lines of groups to try. For each, `candidates` finds the ways
//! of every node, `choices` prices them, and `fitting` has `eliminate` find the best that fit.

mod candidates;
mod choices;
mod eliminate;
mod fitting;
mod groups;
#[cfg(test)]
mod tests;

use std::ops::Range;

use itertools::Itertools;
use rayon::prelude::*;

use self::candidates::{Axes, Candidates};
pub use self::choices::Choices;
use super::bounds::round_bound;
use super::{Search, tied_with};
use crate::Result;
use crate::graph::{Layout, TensorId};
use crate::model::{DeviceId, Group, PerDevice, Portion, Problem, Sharding};
use crate::plan::Objective;
use crate::units::Bytes;

pub struct Sharder<'a> {
    search: &'a Search<'a>,
    objective: Objective,
    /// What must be left free on each device.
    reserve: Bytes,
    axes: Axes,
    speeds: PerDevice<f64>,
}

impl<'a> Sharder<'a> {
    pub fn new(search: &'a Search, objective: Objective, reserve: Bytes) -> Result<Self> {
        let (axes, speeds) = (Axes::new(search.problem), groups::speeds(search.problem)?);
        Ok(Self { search, objective, reserve, axes, speeds })
    }

    /// The best sharding that fits, and its value. Of those that are tied, it has the
    /// fewest devices, but groups of a power of two go first: serving engines run no others.
    pub fn best(&self) -> Result<Option<(u64, Sharding)>> {
        let problem = self.search.problem;
        let usable = groups::usable(problem);
        let alone = groups::groups(problem, &usable, &self.speeds).into_iter().map(|g| vec![g]);
        let lines = alone.chain(groups::lines(problem, &usable)).collect_vec();
        let found: Vec<_> = lines.par_iter().map(|l| self.along(l)).collect::<Result<_>>()?;
        let found = found.into_iter().flatten().collect_vec();
        let limit = found.iter().map(|(value, _)| tied_with(problem, *value)).min();
        let devices = |s: &Sharding| s.groups.iter().map(|g| g.devices.len()).sum::<usize>();
        let is_odd = |s: &Sharding| !s.groups[0].devices.len().is_power_of_two();
        let tied = found.into_iter().filter(|(value, _)| Some(*value) <= limit);
        Ok(tied.min_by_key(|(value, sharding)| {
            (is_odd(sharding), devices(sharding), sharding.groups.len(), *value)
        }))
    }

    /// A pipeline takes the whole line. For latency, a further group only adds memory.
    fn along(&self, line: &[Vec<DeviceId>]) -> Result<Option<(u64, Sharding)>> {
        let problem = self.search.problem;
        let most = self.search.problem.max_stages.map_or(line.len(), |most| most.min(line.len()));
        let is_latency = self.objective == Objective::Latency;
        for line in (if is_latency { 1 } else { most }..=most).map(|count| &line[..count]) {
            let room = |group: &Vec<DeviceId>| -> f64 {
                group.iter().map(|&device| problem.capacity[device].as_f64()).sum()
            };
            let speed = |group: &Vec<DeviceId>| group.iter().map(|&d| self.speeds[d]).sum();
            let (amounts, means): (Vec<f64>, Vec<f64>) = match is_latency {
                true => (
                    problem.demand.bytes.iter().map(|b| b.as_f64() + 1.0).collect(),
                    line.iter().map(room).collect(),
                ),
                false => {
                    let times =
                        problem.tasks().map(|task| problem.demand.least_time(task).as_f64());
                    (times.collect(), line.iter().map(speed).collect())
                }
            };
            if line.iter().map(room).sum::<f64>() >= problem.total_resident.as_f64()
                && let Some(ranges) = groups::ranges(problem, &amounts, &means)
                && let Some(found) =
                    self.laid_out(line.iter().zip(ranges).map(|(d, s)| (&d[..], s, &[][..])))?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The best layouts for groups that have their devices, their steps, and any given layouts.
    pub fn laid_out<'b>(
        &self,
        line: impl Iterator<Item = (&'b [DeviceId], Range<usize>, &'b [(TensorId, Layout)])>,
    ) -> Result<Option<(u64, Sharding)>> {
        let mut sharding = Sharding { groups: Vec::new(), is_exact: true };
        for (devices, steps, given) in line {
            let Some((group, is_exact)) = self.group(devices, steps, given)? else {
                return Ok(None);
            };
            sharding.groups.push(group);
            sharding.is_exact &= is_exact;
        }
        let problem = self.search.problem;
        let figures = problem.sharded_figures(self.objective, &sharding.groups, |_, _| Ok(()))?;
        Ok(Some((figures.value, sharding)))
    }

    /// Shares go by speed. If that does not fit, they move by steps towards going by memory.
    fn group(
        &self,
        devices: &[DeviceId],
        steps: Range<usize>,
        given: &[(TensorId, Layout)],
    ) -> Result<Option<(Group, bool)>> {
        let problem = self.search.problem;
        let parts = |of: &dyn Fn(DeviceId) -> f64| {
            let total: f64 = devices.iter().map(|&device| of(device)).sum();
            devices.iter().map(|&device| of(device) / total).collect_vec()
        };
        let by_speed = parts(&|device| self.speeds[device]);
        let by_memory = parts(&|device| problem.capacity[device].as_f64().max(1.0));
        let differ = by_speed.iter().zip(&by_memory).any(|(a, b)| (a - b).abs() > 1e-3);
        for way in [0.0, 0.25, 0.5, 0.75, 1.0].into_iter().take(if differ { 5 } else { 1 }) {
            let blend = by_speed.iter().zip(&by_memory).map(|(a, b)| a + (b - a) * way);
            let candidates =
                Candidates::new(problem.graph, &self.axes, &blend.collect_vec(), given);
            let choices =
                Choices::new(problem, (&self.axes, &candidates), devices, steps.clone(), given)?;
            if let Some(found) = fitting::fastest(self.search, &choices, self.reserve)? {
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
        for twins in &problem.twins {
            let fixed = problem.meter.time_of(node, twins[0], Portion::NOTHING)?;
            let roofline = problem.cluster.devices[twins[0]].roofline.as_ref();
            // Times and parts of them are rounded, by up to a nanosecond, a byte and a FLOP.
            let whole = problem.demand.time(task, twins[0]).saturating_sub(fixed).as_f64();
            let rounding = roofline.map_or(0.0, |own| 1e9 / own.bytes_per_second.min(own.flops));
            let slack = (1.0 + rounding) * problem.cluster.len() as f64;
            let time =
                (whole - slack).max(0.0) / roofline.map_or(1.0, |r| r.greatest_gain(graph, node));
            (launch, least) = (launch.min(fixed.as_f64()), least.min(time));
            speed += twins.len() as f64 / time;
        }
        let count = problem.cluster.len() as f64;
        total += match objective {
            Objective::Latency => launch + 1.0 / speed,
            _ => (2.0 * launch + least) / count,
        };
    }
    Ok(round_bound(total).0)
}
