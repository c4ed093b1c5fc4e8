//! Between cutting and copying. Equal devices are put in groups that take turns at batches, and the
//! search for a pipeline sees each group as one faster device.
//!
//! Each grouping gets a quick search, the fewest groups first, and the most promising a full one.

use itertools::Itertools;

use super::bounds::{Speeds, quick_bound, round_bound, with_contention};
use super::{Budget, Search, Strategy, budgets, tied_with};
use crate::Result;
use crate::model::{DeviceId, Placement, Problem};
use crate::plan::Objective;

pub type Replicas = Vec<Vec<DeviceId>>;

pub struct Replicated {
    pub period: u64,
    pub placement: Placement,
    pub replicas: Replicas,
    /// How many devices it uses, and how many stages it has.
    pub size: (usize, usize),
}

/// No plan has a lower period, however it is copied: the work is at best divided by speed.
pub fn bound(problem: &Problem) -> u64 {
    let level = round_bound(Speeds::new(problem, &problem.demand).level()).0;
    // Batches can always run one after another, with no core beside another.
    let in_turn = quick_bound(problem, Objective::Latency);
    with_contention(problem, level).min(in_turn).max(level)
}

/// The best plan that has copies, if there is one.
pub fn search(search: &Search, strategy: &Strategy) -> Result<Option<Replicated>> {
    let (problem, mut best) = (search.problem, None::<(Replicated, Replicas)>);
    if !problem.graph.states().is_empty() {
        return Ok(None);
    }
    let good_enough = tied_with(problem, bound(problem));
    let most = (search.steps(budgets::REPLICAS) / problem.size()).clamp(2, budgets::GROUPINGS);
    for grouping in groupings(problem).into_iter().take(most) {
        let found = attempt(search, strategy, &grouping, 0.0)?;
        // A later one has more groups, and so must gain more than a tie.
        let gains = |new: &Replicated| {
            best.as_ref().is_none_or(|old| tied_with(problem, new.period) < old.0.period)
        };
        if let Some(found) = found.filter(gains) {
            let is_done = found.period <= good_enough;
            best = Some((found, grouping));
            if is_done {
                break;
            }
        }
    }
    let Some((quick, grouping)) = best else { return Ok(None) };
    let full = attempt(search, strategy, &grouping, search.budget.effort)?;
    Ok(Some(full.filter(|full| full.period < quick.period).unwrap_or(quick)))
}

fn attempt(
    search: &Search,
    strategy: &Strategy,
    grouping: &Replicas,
    effort: f64,
) -> Result<Option<Replicated>> {
    let (problem, cluster) = (search.problem, search.problem.cluster);
    let Some(merged) = problem.merging(grouping) else { return Ok(None) };
    let inner = Search::new(&merged, search.control, Budget { effort, ..search.budget });
    let Ok((placement, _)) = super::run(&inner, strategy)? else { return Ok(None) };
    let homes = problem.inputs().map(|input| problem.home(input, &placement.devices));
    let used = placement.devices.iter().copied().chain(homes).unique().collect_vec();
    let group_of = |first: &DeviceId| {
        grouping.iter().find(|g| g[0] == *first).cloned().unwrap_or(vec![*first])
    };
    let groups = used.iter().map(group_of).sorted().collect_vec();
    let link = |a: &DeviceId, b: &DeviceId| cluster.links[cluster.link(*a, *b)];
    let is_even = |(a, b): (&Vec<_>, &Vec<_>)| {
        a.iter().cartesian_product(b).map(|(a, b)| link(a, b)).all_equal()
    };
    let replicas = groups.iter().filter(|group| group.len() > 1).cloned().collect_vec();
    if replicas.is_empty()
        || !groups.iter().flatten().all_unique()
        || !groups.iter().tuple_combinations().all(is_even)
    {
        return Ok(None);
    }
    let exact = problem.clone().with_replicas(&replicas);
    let size = (groups.iter().flatten().count(), exact.cut(&placement).1.len());
    let score = exact.score(Objective::Throughput, &placement, u64::MAX);
    let period = score.filter(|(_, overflow)| overflow.is_zero()).map(|(period, _)| period);
    Ok(period.map(|period| Replicated { period, placement, replicas, size }))
}

/// Ways of grouping the devices that only their links tell apart. Groups of one are not listed.
fn groupings(problem: &Problem) -> Vec<Replicas> {
    let traits = |&id: &DeviceId| {
        let device = &problem.cluster.devices[id];
        let allowed = problem.demand.sets.iter().map(|set| set.contains(id.index())).collect_vec();
        let pace = (device.overlaps_transfers, device.dispatch_ns, device.is_host());
        (problem.demand.class_of[id], problem.capacity[id], pace, &device.unsupported, allowed)
    };
    let kinds = problem.cluster.ids().into_group_map_by(traits).into_values().sorted();
    let mut groupings: Vec<Replicas> = vec![Vec::new()];
    for alike in kinds {
        let grouped = |sizes: Vec<usize>| {
            let mut rest = alike.iter().copied();
            sizes.iter().map(|&size| rest.by_ref().take(size).collect_vec()).collect_vec()
        };
        let own = partitions(alike.len()).into_iter().map(grouped).collect_vec();
        let joined = groupings.iter().cartesian_product(&own).map(|(a, b)| [&a[..], b].concat());
        groupings = joined.sorted_by_key(Vec::len).take(budgets::GROUPINGS).collect();
    }
    groupings.iter_mut().for_each(|grouping| grouping.retain(|group| group.len() > 1));
    groupings.into_iter().filter(|grouping| !grouping.is_empty()).collect()
}

/// Lists of sizes that add up to `count`. For a few devices they are all there are. For more, they
/// are equal sizes, and one large group beside a few single devices.
fn partitions(count: usize) -> Vec<Vec<usize>> {
    const FEW: usize = 8;
    if count <= FEW {
        let lists =
            (1..=count).flat_map(|n| (1..=count + 1 - n).rev().combinations_with_replacement(n));
        return lists.filter(|sizes| sizes.iter().sum::<usize>() == count).collect();
    }
    let equal = (1..=count)
        .map(|groups| (0..groups).map(|at| (count + groups - 1 - at) / groups).collect());
    let lopsided = (1..FEW).map(|singles| [vec![count - singles], vec![1; singles]].concat());
    equal.take(2 * FEW).chain(lopsided).collect()
}
