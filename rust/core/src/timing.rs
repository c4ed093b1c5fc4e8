//! The critical-path method: when each node could run if devices were unlimited and transfers free.
//!
//! One pass forward and one back over a topological order, O(nodes + edges).

use std::cmp::Reverse;
use std::sync::Arc;

use crate::graph::{NodeId, PerNode, Snapshot, Sorted};
use crate::tables::{Key, Lists, Table};
use crate::units::{LIMIT, Nanos};
use crate::{Result, bail};

/// Tables indexed by step. [`Self::node`] tells which node that is.
pub struct Timing {
    pub graph: Arc<Snapshot>,
    pub cost: Table<u32, Nanos>,
    pub level: Table<u32, u32>,
    earliest_finish: Table<u32, Nanos>,
    /// The longest chain that follows each step.
    rest: Table<u32, Nanos>,
    pub critical_path_cost: Nanos,
}

impl Timing {
    pub fn new(graph: Arc<Snapshot>, costs: PerNode<Nanos>) -> Result<Self> {
        if graph.num_nodes() == 0 {
            bail!(EmptyGraph, "The graph has no nodes, so it has no timing. Add a node first.");
        }
        let shared = Arc::clone(&graph);
        if let Some(Sorted { nodes, earlier }) = graph.sorted() {
            return Self::by_step(shared, nodes.iter().map(|&node| costs[node]).collect(), earlier);
        }
        let costs = Vec::from(costs).into();
        match graph.operands_as_nodes() {
            Some(operands) => Self::by_step(shared, costs, operands),
            None => Self::by_step(shared, costs, &graph.predecessor_lists()),
        }
    }

    /// `earlier` lists, for each step, the steps that it waits for.
    fn by_step(
        graph: Arc<Snapshot>,
        cost: Table<u32, Nanos>,
        earlier: &Lists<impl Key, impl Key>,
    ) -> Result<Self> {
        let earlier = || earlier.iter().map(|own| own.iter().map(|before| before.at() as u32));
        let mut finish = Table::filled(cost.len(), Nanos::ZERO);
        let (mut level, mut critical_path_cost) = (Table::filled(cost.len(), 0), Nanos::ZERO);
        for (step, earlier) in cost.ids().zip(earlier()) {
            let (start, depth) = earlier.fold((Nanos::ZERO, 0), |(start, depth), before| {
                (start.max(finish[before]), depth.max(level[before] + 1))
            });
            (finish[step], level[step]) = (start + cost[step], depth);
            critical_path_cost = critical_path_cost.max(finish[step]);
            if critical_path_cost.0 > LIMIT {
                Nanos::narrow(critical_path_cost.into(), "The critical path's cost")?;
            }
        }
        let mut rest = Table::filled(cost.len(), Nanos::ZERO);
        for (step, earlier) in cost.ids().zip(earlier()).rev() {
            let onward = rest[step] + cost[step];
            earlier.for_each(|before| rest[before] = onward.max(rest[before]));
        }
        Ok(Self { graph, cost, level, earliest_finish: finish, rest, critical_path_cost })
    }

    pub fn node(&self, step: u32) -> NodeId {
        self.graph.sorted().map_or(NodeId(step), |sorted| sorted.nodes[step as usize])
    }

    /// The earliest start.
    pub fn asap(&self, step: u32) -> Nanos {
        self.earliest_finish[step] - self.cost[step]
    }

    /// The latest start that does not delay the end.
    pub fn alap(&self, step: u32) -> Nanos {
        self.critical_path_cost - self.rest[step] - self.cost[step]
    }

    pub fn level_widths(&self) -> Vec<u32> {
        let mut widths = vec![0; self.level.iter().max().map_or(0, |&last| last as usize + 1)];
        self.level.iter().for_each(|&level| widths[level as usize] += 1);
        widths
    }

    /// One costliest chain. Ties go to the most nodes, then to the smallest sequence of ids.
    pub fn critical_path(&self) -> Vec<NodeId> {
        // The best chain after each step: its length, its first node and that node's step.
        let mut onward: Table<u32, Option<(u32, Reverse<NodeId>, u32)>> = self.cost.map(|_| None);
        let mut best = None;
        for step in self.cost.ids().rev().filter(|&step| self.asap(step) == self.alap(step)) {
            let length = onward[step].map_or(0, |(length, ..)| length) + 1;
            let chain = Some((length, Reverse(self.node(step)), step));
            let offer = |before: u32| {
                if self.earliest_finish[before] == self.asap(step) {
                    onward[before] = onward[before].max(chain);
                }
            };
            match self.graph.sorted() {
                Some(sorted) => sorted.earlier[step].iter().copied().for_each(offer),
                None => self.graph.predecessors(NodeId(step)).map(|node| node.0).for_each(offer),
            }
            if self.asap(step).is_zero() {
                best = best.max(chain);
            }
        }
        let links = std::iter::successors(best, |&(.., step)| onward[step]);
        links.map(|(_, node, _)| node.0).collect()
    }
}
