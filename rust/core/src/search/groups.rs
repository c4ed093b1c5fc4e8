//! What the searches for tensor-parallel and data-parallel groups share: which devices to draw on,
//! which can replace each other, and which of the plans that they find is preferred.

use itertools::Itertools;

use super::tied_with;
use crate::Result;
use crate::model::{DeviceId, Group, Groups, Link, Mapping, Placement, Problem};
use crate::plan::Objective;

/// A mapping that fits, as the model scores it.
pub struct Candidate {
    pub simplicity: Simplicity,
    pub value: u64,
    pub mapping: Mapping,
}

/// Among plans that are tied, lower is preferred, field by field.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Simplicity {
    is_sharded: bool,
    /// Serving engines run only tensor-parallel groups of a power of two.
    has_non_power_of_two_group: bool,
    devices: usize,
    stages: usize,
    has_replicas: bool,
}

impl Simplicity {
    pub fn of(problem: &Problem, placement: &Placement, groups: &Groups) -> Self {
        let stages = problem.cut(placement).1;
        let leaders = stages.iter().map(|stage| stage.device).unique();
        Self {
            is_sharded: groups.is_sharded(),
            has_non_power_of_two_group: groups
                .0
                .iter()
                .any(|group| !group.ranks().len().is_power_of_two()),
            devices: leaders.map(|leader| groups.members(leader).len()).sum(),
            stages: stages.len(),
            has_replicas: groups.has_replicas(),
        }
    }
}

impl Candidate {
    /// `None` if the placement does not fit.
    pub fn judge(
        problem: &Problem,
        objective: Objective,
        placement: &Placement,
        groups: Groups,
    ) -> Result<Option<Self>> {
        let simplicity = Simplicity::of(problem, placement, &groups);
        let problem = problem.clone().with_groups(groups, &placement.devices)?;
        let score = problem.score(objective, placement, u64::MAX);
        let value = score.filter(|(_, overflow)| overflow.is_zero()).map(|(value, _)| value);
        Ok(value.map(|value| Self { simplicity, value, mapping: problem.mapping(placement) }))
    }

    /// The simplest of those that are tied with the best.
    pub fn preferred(problem: &Problem, candidates: Vec<Self>) -> Option<Self> {
        let limit = tied_with(problem, candidates.iter().map(|own| own.value).min()?);
        let tied = candidates.into_iter().filter(|own| own.value <= limit);
        tied.min_by_key(|own| (own.simplicity, own.value))
    }
}

/// These devices in sets that only their links tell apart.
pub fn kinds(problem: &Problem, devices: impl Iterator<Item = DeviceId>) -> Vec<Vec<DeviceId>> {
    let traits = |&id: &DeviceId| {
        let device = &problem.cluster.devices[id];
        let allowed = problem.demand.sets.iter().map(|set| set.contains(id.index())).collect_vec();
        let pace = (device.overlaps_transfers, device.dispatch_ns, device.is_host());
        (problem.demand.class_of[id], problem.capacity[id], pace, &device.unsupported, allowed)
    };
    devices.into_group_map_by(traits).into_values().sorted().collect()
}

/// The links within a replica, apart from which buses they are on.
pub fn inner_links(problem: &Problem, ranks: &[DeviceId]) -> Vec<(u64, u64, bool, Option<usize>)> {
    let pairs = ranks.iter().tuple_combinations();
    let links =
        pairs.map(|(&a, &b)| problem.cluster.links[problem.cluster.link(a, b)]).collect_vec();
    let shape = |link: &Link| {
        let first_on_bus = link.bus.and_then(|_| links.iter().position(|own| own.bus == link.bus));
        (link.latency_ns.0, link.bytes_per_second.to_bits(), link.is_pipelined, first_on_bus)
    };
    links.iter().map(shape).collect()
}

/// Whether any replica of one group can hand over to any replica of another, at the same cost.
pub fn are_evenly_linked(problem: &Problem, groups: &[Group]) -> bool {
    let link = |(a, b)| problem.cluster.links[problem.cluster.link(a, b)];
    let is_even =
        |(a, b): (&Group, &Group)| a.devices().cartesian_product(b.devices()).map(link).all_equal();
    groups.iter().tuple_combinations().all(is_even)
}
