//! What limits a plan: the chain of actions that wait for each other, and what more speed would give.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::Result;
use crate::graph::NodeId;
use crate::job::Job;
use crate::model::{DeviceId, Placement, Problem, Resource, Work};
use crate::plan::{Objective, Plan, Transfer};
use crate::tables::Table;
use crate::units::Nanos;

/// The two ends of a link, the lower first.
pub type Pair = (DeviceId, DeviceId);

/// The times are the latency if that is the plan's objective, and otherwise the period.
pub struct Bottleneck {
    /// Each node waited for the one before it: for its data, or for its device.
    pub critical_path: Vec<NodeId>,
    /// The device that counts most, and the time if its nodes took half as long.
    pub device: (DeviceId, Nanos),
    /// The link that counts most, and the time if its transfers took half as long.
    pub link: Option<(Pair, Nanos)>,
    /// In its place under `workers`.
    pub network: Option<NetworkLoad>,
}

/// The busiest port or bus, its load, and the time if all transfers took half as long.
pub struct NetworkLoad {
    pub busiest: Resource,
    pub load: Nanos,
    pub with_faster_links: Nanos,
}

fn pair(a: DeviceId, b: DeviceId) -> Pair {
    (a.min(b), a.max(b))
}

/// The key with the greatest total. Ties go to the lowest.
fn heaviest<K: Ord>(amounts: impl Iterator<Item = (K, Nanos)>) -> Option<K> {
    let mut totals = BTreeMap::<K, Nanos>::new();
    amounts
        .filter(|(_, time)| !time.is_zero())
        .for_each(|(key, time)| *totals.entry(key).or_default() += time);
    totals.into_iter().rev().max_by_key(|&(_, total)| total).map(|(key, _)| key)
}

/// An action that has run, and the one that it waited for.
struct Done {
    work: Work,
    time: Nanos,
    finish: Nanos,
    cause: Option<u32>,
}

/// The work and the time of each action on one chain from the start to the last finish.
fn critical_actions(problem: &Problem, placement: &Placement) -> Vec<(Work, Nanos)> {
    let mut done = Table::<u32, Done>::default();
    let (mut writers, mut users) = (Table::default(), FxHashMap::default());
    let mut computed = Table::filled(problem.len(), 0);
    // The host is no action of its own, so what waited for it follows what was issued before it.
    let mut issued = None;
    problem.follow(placement, &problem.memory_policy(placement), |action, start| {
        let operands = action.reads.iter().map(|&buffer| writers[buffer]);
        let nodes = action.after.iter().map(|&node| computed[node]);
        let resources = action.resources.iter().filter_map(|resource| users.get(resource).copied());
        let mut causes = operands.chain(nodes).chain(resources);
        let cause = causes.clone().find(|&at| done[at].finish == start);
        // Or else it waited for the host, or for room.
        let cause =
            cause.or(issued.filter(|_| !action.issue.is_zero())).or_else(|| causes.next_back());
        let (work, time) = (action.work, action.time);
        let at = done.push(Done { work, time, finish: start + time, cause });
        issued = if action.issue.is_zero() { issued } else { Some(at) };
        action.makes.iter().for_each(|buffer| writers.put(buffer.id, at));
        action.writes.iter().for_each(|&buffer| writers[buffer] = at);
        users.extend(action.resources.iter().map(|&resource| (resource, at)));
        if let Work::Compute(node, _) = work {
            computed[node] = at;
        }
    });
    let last = done.ids().max_by_key(|&at| done[at].finish);
    let chain = std::iter::successors(last, |&at| done[at].cause);
    let mut path: Vec<_> = chain.map(|at| (done[at].work, done[at].time)).collect();
    path.reverse();
    path
}

impl Job<'_> {
    /// The placement and the order stay as they are; planning again might gain more.
    pub fn bottleneck(self, plan: &Plan, transfers: &[Transfer]) -> Result<Bottleneck> {
        let (mut problem, placement) = self.placed(plan)?;
        let (mut critical_path, mut computing, mut sending) = (Vec::new(), Vec::new(), Vec::new());
        for (work, time) in critical_actions(&problem, &placement) {
            match work {
                Work::Start | Work::Open(_) | Work::Close(_) | Work::Collective(..) => {}
                Work::Compute(node, device) => {
                    critical_path.push(node);
                    computing.push((device, time));
                }
                Work::Send { source, destination, .. } => {
                    sending.push((pair(source, destination), time));
                }
            }
        }
        let sends = || transfers.iter().map(|t| (pair(t.source, t.destination), t.time_ns));
        let first = plan.mapping.assignment[NodeId(0)];
        let (objective, device, link) = if plan.objective == Objective::Latency {
            let device = heaviest(computing.into_iter()).unwrap_or(first);
            (Objective::Latency, device, heaviest(sending.into_iter()))
        } else {
            let loads = plan.figures.usage.entries().map(|(device, usage)| (device, usage.load_ns));
            let device = heaviest(loads).unwrap_or(first);
            let own = sends().filter(|&((a, b), _)| a == device || b == device);
            (Objective::Throughput, device, heaviest(own))
        };
        let loads = problem.loads(&placement);
        problem.halve_times(device);
        let device = (device, Nanos(problem.value(objective, &placement)));
        if let Some(busiest) = loads.busiest.filter(|_| problem.runtime.has_ports()) {
            let mut problem = self.placed(plan)?.0;
            (0..self.cluster.links.len()).for_each(|link| problem.halve_prices(link));
            let with_faster_links = Nanos(problem.value(objective, &placement));
            let network = Some(NetworkLoad { busiest, load: loads.link, with_faster_links });
            return Ok(Bottleneck { critical_path, device, link: None, network });
        }
        let with_faster = |(a, b): Pair| {
            let cluster = &self.cluster.with_own_link(a, b);
            let mut problem = Job { cluster, ..self }.placed(plan)?.0;
            problem.halve_prices(cluster.link(a, b));
            Ok(((a, b), Nanos(problem.value(objective, &placement))))
        };
        let link = link.or_else(|| heaviest(sends())).map(with_faster).transpose()?;
        Ok(Bottleneck { critical_path, device, link, network: None })
    }
}
