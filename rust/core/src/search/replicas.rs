//! Between cutting and copying. Equal devices are put in groups that take turns at batches, and the
//! search for a pipeline sees each group as one faster device.
//!
//! Each grouping gets a quick search, the fewest groups first, and the most promising a full one.

use itertools::Itertools;

use super::bounds::{Speeds, quick_bound, round_bound, with_contention};
use super::groups::{Candidate, are_evenly_linked, kinds};
use super::{Budget, Search, Strategy, budgets, tied_with};
use crate::Result;
use crate::model::{DeviceId, Group, Groups, Problem};
use crate::plan::Objective;

/// No plan has a lower period, however it is copied: the work is at best divided by speed.
pub fn bound(problem: &Problem) -> u64 {
    let level = round_bound(Speeds::new(problem, &problem.demand).level()).0;
    // Batches can always run one after another, with no core beside another.
    let in_turn = quick_bound(problem, Objective::Latency);
    with_contention(problem, level).min(in_turn).max(level)
}

/// The best plan that has replicas, if there is one.
pub fn search(search: &Search, strategy: &Strategy) -> Result<Option<Candidate>> {
    let (problem, mut best) = (search.problem, None::<(Candidate, Vec<Group>)>);
    if !problem.graph.states().is_empty() {
        return Ok(None);
    }
    let good_enough = tied_with(problem, bound(problem));
    let most = (search.steps(budgets::REPLICAS) / problem.size()).clamp(2, budgets::GROUPINGS);
    // Each kind is also tried alone, so that adding devices of another never makes a plan worse.
    let kinds = kinds(problem, problem.cluster.ids());
    let pools = [&kinds[..]].into_iter().chain(kinds.chunks(1).filter(|_| kinds.len() > 1));
    for grouping in pools.flat_map(|pool| groupings(pool).into_iter().take(most)) {
        let found = attempt(search, strategy, &grouping, 0.0)?;
        // A later one has more groups, and so must gain more than a tie.
        let gains = |new: &Candidate| {
            best.as_ref().is_none_or(|old| tied_with(problem, new.value) < old.0.value)
        };
        if let Some(found) = found.filter(gains) {
            let is_done = found.value <= good_enough;
            best = Some((found, grouping));
            if is_done {
                break;
            }
        }
    }
    let Some((quick, grouping)) = best else { return Ok(None) };
    let full = attempt(search, strategy, &grouping, search.budget.effort)?;
    Ok(Some(full.filter(|full| full.value < quick.value).unwrap_or(quick)))
}

fn attempt(
    search: &Search,
    strategy: &Strategy,
    grouping: &[Group],
    effort: f64,
) -> Result<Option<Candidate>> {
    let problem = search.problem;
    let Some(merged) = problem.merging(grouping) else { return Ok(None) };
    let inner = Search::new(&merged, search.control, Budget { effort, ..search.budget });
    let Ok((placement, _)) = super::run(&inner, strategy)? else { return Ok(None) };
    let homes = problem.inputs().map(|input| problem.home(input, &placement.devices));
    let group_of = |leader: DeviceId| {
        let found = grouping.iter().find(|group| group.leader() == leader);
        found.cloned().unwrap_or(Group::new(vec![vec![leader]]))
    };
    let leaders = placement.devices.iter().copied().chain(homes).unique().sorted();
    let mut groups = leaders.map(group_of).collect_vec();
    let is_sound =
        groups.iter().flat_map(Group::devices).all_unique() && are_evenly_linked(problem, &groups);
    groups.retain(|group| group.replicas.len() > 1);
    if groups.is_empty() || !is_sound {
        return Ok(None);
    }
    Candidate::judge(problem, Objective::Throughput, &placement, Groups(groups))
}

/// Ways of grouping each kind of device into replicas, the fewest groups first.
fn groupings(kinds: &[Vec<DeviceId>]) -> Vec<Vec<Group>> {
    let mut groupings: Vec<Vec<Group>> = vec![Vec::new()];
    for alike in kinds {
        let grouped = |sizes: Vec<usize>| {
            let mut rest = alike.iter().map(|&device| vec![device]);
            sizes.iter().map(|&size| Group::new(rest.by_ref().take(size).collect())).collect_vec()
        };
        let own = partitions(alike.len()).into_iter().map(grouped).collect_vec();
        let joined = groupings.iter().cartesian_product(&own).map(|(a, b)| [&a[..], b].concat());
        groupings = joined.sorted_by_key(Vec::len).take(budgets::GROUPINGS).collect();
    }
    groupings.retain(|grouping| grouping.iter().any(|group| group.replicas.len() > 1));
    groupings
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
