//! The critical-path method: when each node could run if devices were unlimited and transfers free.
//!
//! One pass forward and one back over the canonical order, O(nodes + edges).

use std::cmp::Reverse;
use std::sync::Arc;

use crate::graph::{NodeId, PerNode, Snapshot};
use crate::tables::Table;
use crate::units::{LIMIT, Nanos};
use crate::{Result, bail};

/// Tables indexed by step of the canonical order.
pub struct Timing {
    pub graph: Arc<Snapshot>,
    pub cost: Table<u32, Nanos>,
    pub level: Table<u32, u32>,
    pub asap: Table<u32, Nanos>,
    pub alap: Table<u32, Nanos>,
    pub critical_path_cost: Nanos,
}

impl Timing {
    pub fn new(graph: Arc<Snapshot>, node_costs: PerNode<Nanos>) -> Result<Self> {
        let (steps, cost) = (graph.num_nodes(), graph.per_step::<u32, _>(&node_costs));
        if steps == 0 {
            bail!(EmptyGraph, "The graph has no nodes, so it has no timing. Add a node first.");
        }
        // Every entry is written before it is read, so the costs' memory can be used again.
        let (mut asap, mut level) = (Table::from(Vec::from(node_costs)), Table::filled(steps, 0));
        let mut critical_path_cost = Nanos::ZERO;
        for (step, earlier) in cost.ids().zip(graph.earlier().iter()) {
            let (mut start, mut depth) = (Nanos::ZERO, 0);
            for &before in earlier {
                start = start.max(asap[before] + cost[before]);
                depth = depth.max(level[before] + 1);
            }
            (asap[step], level[step]) = (start, depth);
            critical_path_cost = critical_path_cost.max(start + cost[step]);
            if critical_path_cost.0 > LIMIT {
                Nanos::narrow(critical_path_cost.into(), "The critical path's cost")?;
            }
        }
        let mut alap = Table::filled(steps, critical_path_cost);
        for (step, earlier) in cost.ids().zip(graph.earlier().iter()).rev() {
            let start = alap[step] - cost[step];
            alap[step] = start;
            for &before in earlier {
                alap[before] = alap[before].min(start);
            }
        }
        Ok(Self { graph, cost, level, asap, alap, critical_path_cost })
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
        for step in self.cost.ids().rev().filter(|&step| self.asap[step] == self.alap[step]) {
            let length = onward[step].map_or(0, |(length, ..)| length) + 1;
            let chain = Some((length, Reverse(self.graph.order()[step as usize]), step));
            for &before in &self.graph.earlier()[step] {
                if self.asap[before] + self.cost[before] == self.asap[step] {
                    onward[before] = onward[before].max(chain);
                }
            }
            if self.asap[step].is_zero() {
                best = best.max(chain);
            }
        }
        let links = std::iter::successors(best, |&(.., step)| onward[step]);
        links.map(|(_, node, _)| node.0).collect()
    }
}
