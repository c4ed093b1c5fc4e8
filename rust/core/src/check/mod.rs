//! The checker: replays a plan's program against the graph, and follows each value through it.
//!
//! The idea is that of regalloc2's checker. It knows which tensor each buffer holds, and since when,
//! so a node that reads what never reached its device is caught, whichever rule lost it. On the way
//! it adds up every figure afresh.
//!
//! In a sharded plan it also follows each buffer's layout, so a partial sum or a shard that is read
//! as anything else is caught.
//!
//! It reads the graph and the user's constraints, not the planner's tables or the unifier's answer.
//! All that it takes on trust is the cost of one node, tensor, collective or stage, a sharded node's layouts, and which nodes a name matches.

use crate::graph::{NodeId, PerNode, PerTensor, Snapshot};
use crate::model::{Cluster, DeviceId};
use crate::tables::Table;
use crate::{Result, bail};

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!(InvalidPlan, $($message)*);
        }
    };
}

mod arenas;
mod constraints;
mod figures;
mod groups;
mod layouts;
mod memory;
mod ports;
mod replay;
mod resources;
#[cfg(test)]
mod tests;

pub use arenas::{check_arena, check_arenas};
pub use groups::check_mapping;
pub use replay::Checker;

/// As [`check_steps`], and that every node has a device.
pub fn check_order(
    graph: &Snapshot,
    cluster: &Cluster,
    assignment: &PerNode<DeviceId>,
    order: &[NodeId],
) -> Result<()> {
    let (nodes, devices) = (graph.num_nodes(), cluster.len());
    let given = assignment.len();
    require!(
        given == nodes,
        "The assignment has {given} entries, but the graph has {nodes} nodes."
    );
    if let Some((node, device)) = assignment.entries().find(|(_, d)| d.index() >= devices) {
        let name = graph.node_name(node);
        bail!(
            InvalidPlan,
            "'{name}' is assigned to device {device}, but the cluster has {devices} devices."
        );
    }
    check_steps(graph, order)
}

/// Checks that the order lists every node once, after its predecessors.
pub fn check_steps(graph: &Snapshot, order: &[NodeId]) -> Result<()> {
    let (nodes, given) = (graph.num_nodes(), order.len());
    require!(given == nodes, "The order has {given} entries, but the graph has {nodes} nodes.");
    let mut step = Table::filled(nodes, u32::MAX);
    for (at, &node) in order.iter().enumerate() {
        require!(node.index() < nodes, "The order names node {node}, but the graph has {nodes}.");
        require!(step[node] == u32::MAX, "The order lists '{}' twice.", graph.node_name(node));
        step[node] = at as u32;
    }
    // One flat pass settles the usual case. Each step counts from 1 here, and 0 is for no producer.
    let made: PerTensor<u32> =
        graph.producers().map(|own| own.map_or(0, |n| step[n] + 1)).collect();
    let mut are_made = true;
    graph.each_read(&step, |tensor, step| are_made &= made[tensor] <= step);
    if are_made && graph.dependencies().is_empty() {
        return Ok(());
    }
    graph.edges().try_for_each(|(before, after)| {
        require!(
            step[before] < step[after],
            "The order runs '{}' before '{}', which it depends on.",
            graph.node_name(after),
            graph.node_name(before)
        );
        Ok(())
    })
}

/// Checks that these stages can run one after another, each on one device, and are few enough.
pub fn check_stages(
    graph: &Snapshot,
    assignment: &PerNode<DeviceId>,
    stages: &[(DeviceId, Vec<NodeId>)],
    max_stages: usize,
) -> Result<()> {
    let order: Vec<_> = stages.iter().flat_map(|(_, nodes)| nodes).copied().collect();
    check_steps(graph, &order)?;
    for (device, nodes) in stages {
        // Constants and arithmetic on shapes need no device.
        for &node in nodes.iter().filter(|&&node| !graph.is_folded(node)) {
            let name = || graph.node_name(node);
            require!(assignment[node] == *device, "'{}' is not on its stage's device.", name());
        }
    }
    let count = stages.len();
    require!(count <= max_stages, "The plan has {count} stages, but max_stages is {max_stages}.");
    Ok(())
}
