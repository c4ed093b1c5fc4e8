//! The pieces that a pipeline cannot cut, and the order between them.
//!
//! Every step here shrinks the problem without changing its optimum: zero-cost tasks are bypassed,
//! groups are contracted along with the cycles that makes, and free leaves join their neighbour.

use crate::model::{DeviceId, PerTask, Problem, TaskId};
use crate::tables::{Key, Lists, Table};
use itertools::Itertools;
use petgraph::graph::DiGraph;

use crate::graph::lowest_first;
use crate::search::hypergraph::{Clustering, Hypergraph, NetId, PerVertex, Vertex};
use crate::{Result, error};

pub struct Supernodes<'a> {
    problem: &'a Problem<'a>,
    /// Each task's supernode. Bypassed tasks ride in some supernode until [`Self::assign`].
    pub tasks: Clustering<TaskId>,
    /// Supernodes are numbered so that every edge goes up.
    pub graph: Hypergraph<'a>,
    pub edges: Vec<(Vertex, Vertex)>,
    is_bypassed: PerTask<bool>,
    /// How many tasks joined a group because they lie between its members.
    pub absorbed: usize,
}

/// The edges that a pipeline must respect, with zero-cost tasks spliced out, and those tasks.
fn forward_edges(problem: &Problem) -> (Vec<(TaskId, TaskId)>, PerTask<bool>) {
    /// Splicing multiplies edges, so a task that waits for more than this stays.
    const MOST_ANCESTORS: usize = 16;
    let is_backward = |task| problem.graph.is_backward(problem.node(task));
    let mut has_forward = Table::filled(problem.len(), false);
    problem.tasks().for_each(|task| has_forward[problem.leader[task]] |= !is_backward(task));

    let mut is_bypassed = problem.zero_cost();
    // Something must remain to make a stage of.
    is_bypassed[TaskId::new(problem.len() - 1)] &= problem.zero_cost().contains(&false);
    let (mut edges, mut ancestors, mut before) = (Vec::new(), Lists::default(), Vec::new());
    for task in problem.tasks() {
        before.clear();
        for (other, _) in problem.predecessors(task) {
            match (is_backward(other), is_backward(task)) {
                (false, false) if is_bypassed[other] => before.extend_from_slice(&ancestors[other]),
                (false, false) => before.push(other),
                // A group with no forward node takes its place from its backward edges, reversed.
                (true, true)
                    if !has_forward[problem.leader[other]]
                        || !has_forward[problem.leader[task]] =>
                {
                    edges.push((task, other));
                }
                _ => {}
            }
        }
        before.sort_unstable();
        before.dedup();
        is_bypassed[task] &= before.len() <= MOST_ANCESTORS && !is_backward(task);
        ancestors.push(before.iter().copied().filter(|_| is_bypassed[task]));
        edges.extend(before.iter().filter(|_| !is_bypassed[task]).map(|&other| (other, task)));
    }
    if problem.is_in_program_order() {
        let computes =
            |&task: &TaskId| !is_backward(task) && !problem.graph.is_folded(problem.node(task));
        edges.extend(problem.tasks().filter(computes).tuple_windows::<(_, _)>());
    }
    (edges, is_bypassed)
}

fn contract_edges<T: Key>(edges: &[(T, T)], by: &Clustering<T>) -> Vec<(Vertex, Vertex)> {
    let mapped = edges.iter().map(|&(a, b)| (by.of[a], by.of[b]));
    mapped.filter(|(a, b)| a != b).sorted_unstable().dedup().collect()
}

/// Contracts the cycles, and numbers what remains so that every edge goes up.
fn condense(count: usize, edges: &[(Vertex, Vertex)]) -> Clustering {
    if edges.iter().all(|(a, b)| a < b) {
        return Clustering { of: Vertex::range(count).collect(), count };
    }
    let mut graph = DiGraph::<(), ()>::with_capacity(count, edges.len());
    (0..count).for_each(|_| _ = graph.add_node(()));
    graph.extend_with_edges(edges.iter().map(|(a, b)| (a.0, b.0)));
    let mut labels = vec![0; count];
    for (label, component) in petgraph::algo::kosaraju_scc(&graph).iter().enumerate() {
        component.iter().for_each(|vertex| labels[vertex.index()] = label);
    }
    let components: Clustering = Clustering::by_label(labels.into_iter(), count);
    let edges = contract_edges(edges, &components);
    let order = lowest_first(components.count, edges.iter().map(|(a, b)| (a.0, b.0)));
    let mut position = Table::filled(components.count, Vertex(0));
    order.iter().zip(0..).for_each(|(&component, at)| position[Vertex(component)] = Vertex(at));
    Clustering { of: components.expand(&position), count: components.count }
}

impl<'a> Supernodes<'a> {
    /// Fails if a group would have to absorb a task that cannot share its device.
    pub fn new(problem: &'a Problem) -> Result<Self> {
        let (edges, is_bypassed) = forward_edges(problem);
        let carrier = problem.tasks().find(|&task| !is_bypassed[task]).unwrap_or_default();
        let label =
            |task: TaskId| problem.leader[if is_bypassed[task] { carrier } else { task }].index();
        let groups = Clustering::by_label(problem.tasks().map(label), problem.len());
        let tasks = groups.then(&condense(groups.count, &contract_edges(&edges, &groups)));
        let graph = Hypergraph::of_tasks(problem, &tasks).map_err(|task| {
            let clashes = |&other: &TaskId| {
                tasks.of[other] == tasks.of[task]
                    && problem.demand.allowed[other] != problem.demand.allowed[task]
                    && problem.demand.devices(other).count() < problem.cluster.len()
            };
            let [a, b] =
                [TaskId::range(task.index()).find(clashes).unwrap_or(task), task].map(|task| {
                    let devices = problem
                        .cluster
                        .names(problem.demand.sets.get(problem.demand.allowed[task]));
                    format!("'{}' (on {devices})", problem.graph.node_name(problem.node(task)))
                });
            error!(
                Conflict,
                "In a pipeline a group absorbs all that lies between its members, which puts {a} \
                 and {b} in one stage. Drop a constraint, or turn contiguity off."
            )
        })?;
        let absorbed = count_absorbed(&groups, &tasks, &is_bypassed);
        let edges = contract_edges(&edges, &tasks);
        let mut supernodes = Self { problem, tasks, graph, edges, is_bypassed, absorbed };
        for _ in 0..8 {
            if !supernodes.merge_free_leaves() {
                break;
            }
        }
        Ok(supernodes)
    }

    /// Moving a leaf that takes no time to its only neighbour adds to no device's load.
    fn merge_free_leaves(&mut self) -> bool {
        let (problem, graph, demand) = (self.problem, &self.graph, &self.graph.demand);
        let mut neighbours = Table::filled(graph.len(), (0, Vertex(0)));
        for (vertex, other) in self.edges.iter().flat_map(|&(a, b)| [(a, b), (b, a)]) {
            neighbours[vertex] = (neighbours[vertex].0 + 1, other);
        }
        let has_room = problem.capacity.iter().all(|&bytes| bytes >= problem.total_resident);
        // Where activations may not fit, a leaf's own could be what decides.
        let mut makes_bytes = Table::filled(graph.len(), false);
        for flow in
            problem.flows.iter().filter(|flow| !flow.bytes.is_zero() && problem.memory_may_bind)
        {
            makes_bytes[self.tasks.of[flow.source]] = true;
        }
        let mut labels: PerVertex<Vertex> = graph.vertices().collect();
        for (leaf, &(count, host)) in graph.vertices().zip(&neighbours) {
            let is_shared = |&net: &NetId| {
                !graph.nets.is_anchored(net) && graph.incident[host].binary_search(&net).is_ok()
            };
            let is_free = count == 1
                && labels[host] == host
                && demand.times(leaf).iter().all(|time| time.is_zero())
                && (has_room || demand.bytes[leaf].is_zero())
                && !makes_bytes[leaf]
                && demand
                    .sets
                    .get(demand.allowed[host])
                    .is_subset(demand.sets.get(demand.allowed[leaf]))
                && graph.incident[leaf].iter().all(is_shared);
            if is_free {
                labels[leaf] = host;
            }
        }
        // Hosts keep their relative order, so edges still go up.
        let hosts = graph.vertices().filter(|&vertex| labels[vertex] == vertex).collect_vec();
        if hosts.len() == graph.len() {
            return false;
        }
        let of = labels.iter().map(|label| Vertex::new(hosts.partition_point(|host| host < label)));
        let merged: Clustering = Clustering { of: of.collect(), count: hosts.len() };
        self.graph = self.graph.contract(&merged, true);
        self.edges = contract_edges(&self.edges, &merged);
        self.tasks = self.tasks.then(&merged);
        true
    }

    pub fn members(&self) -> Lists<Vertex, TaskId> {
        let kept = self.problem.tasks().filter(|&task| !self.is_bypassed[task]);
        Lists::group(self.tasks.count, kept.map(|task| (self.tasks.of[task], task)))
    }

    /// A topological order of the supernodes that follows `order` as closely as it can.
    pub fn order_like(&self, order: &[TaskId]) -> Vec<Vertex> {
        let kept = || {
            order.iter().filter(|&&task| !self.is_bypassed[task]).map(|&task| self.tasks.of[task])
        };
        let ranks: Clustering<usize> =
            Clustering::by_label(kept().map(Vertex::index), self.tasks.count);
        let (mut rank, mut unit_at) =
            (Table::filled(ranks.count, 0), Table::filled(ranks.count, Vertex(0)));
        for (supernode, &at) in kept().zip(&ranks.of) {
            (rank[supernode], unit_at[at]) = (at.0, supernode);
        }
        let order = lowest_first(ranks.count, self.edges.iter().map(|&(a, b)| (rank[a], rank[b])));
        order.into_iter().map(|at| unit_at[Vertex(at)]).collect()
    }

    /// Each task's device. A bypassed task joins the first stage that needs it.
    pub fn assign(
        &self,
        stage_of_supernode: PerVertex<usize>,
        stages: &[(usize, DeviceId)],
    ) -> PerTask<DeviceId> {
        let mut stage = self.tasks.expand(&stage_of_supernode);
        self.problem
            .tasks()
            .filter(|&t| self.is_bypassed[t])
            .for_each(|t| stage[t] = stages.len() - 1);
        let forward =
            self.problem.tasks().filter(|&t| !self.problem.graph.is_backward(self.problem.node(t)));
        for task in forward.rev() {
            for &before in
                self.problem.after[task].iter().filter(|&&before| self.is_bypassed[before])
            {
                stage[before] = stage[before].min(stage[task]);
            }
        }
        stage.map(|&stage| stages[stage].1)
    }

    /// Each supernode's device, given those of a pipeline's tasks.
    pub fn devices_of(&self, devices: &PerTask<DeviceId>) -> PerVertex<DeviceId> {
        let mut own = Table::filled(self.tasks.count, DeviceId(0));
        let kept = self.problem.tasks().filter(|&task| !self.is_bypassed[task]);
        kept.for_each(|task| own[self.tasks.of[task]] = devices[task]);
        own
    }

    /// The devices of each supernode's tasks, if those of the supernodes form a pipeline.
    pub fn as_pipeline(&self, devices: &PerVertex<DeviceId>) -> Option<PerTask<DeviceId>> {
        if devices
            .entries()
            .any(|(supernode, &device)| !self.graph.demand.allows(supernode, device))
        {
            return None;
        }
        let count = self.problem.cluster.len();
        let hops =
            self.edges.iter().map(|&(a, b)| (devices[a].0, devices[b].0)).filter(|(a, b)| a != b);
        let line = lowest_first(count, hops);
        let used =
            line.iter().map(|&device| DeviceId(device)).filter(|device| devices.contains(device));
        let stages = used.map(|device| (0, device)).collect_vec();
        let stage_of =
            devices.iter().map(|device| stages.iter().position(|stage| stage.1 == *device));
        Some(self.assign(stage_of.collect::<Option<_>>()?, &stages))
    }
}

/// The tasks of each supernode beyond those of its largest group.
fn count_absorbed(
    groups: &Clustering<TaskId>,
    supernodes: &Clustering<TaskId>,
    is_bypassed: &PerTask<bool>,
) -> usize {
    let kept = || is_bypassed.ids().filter(|&task| !is_bypassed[task]);
    let (mut sizes, mut largest) =
        (Table::filled(groups.count, 0), Table::filled(supernodes.count, 0));
    for task in kept() {
        sizes[groups.of[task]] += 1;
        largest[supernodes.of[task]] = sizes[groups.of[task]].max(largest[supernodes.of[task]]);
    }
    kept().count() - largest.iter().sum::<usize>()
}
