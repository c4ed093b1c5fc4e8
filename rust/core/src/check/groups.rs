//! The decisions of a sharded plan, before it is lowered: its groups, its splits and the constraints.

use itertools::Itertools;

use crate::Result;
use crate::constraints::{Requirements, Subject};
use crate::graph::{Layout, NodeId, PerNode, Snapshot, Split};
use crate::model::{Cluster, Group};
use crate::tables::Table;

/// Returns each node's position among the groups.
pub fn check_groups(
    graph: &Snapshot,
    cluster: &Cluster,
    needs: &Requirements,
    groups: &[Group],
) -> Result<PerNode<usize>> {
    let devices = || groups.iter().flat_map(|group| &group.devices);
    require!(
        devices().all(|device| device.index() < cluster.len())
            && devices().all_unique()
            && groups.iter().all(|group| group.devices.len() > 1),
        "Each group needs two or more of the cluster's devices, and none of another group's."
    );
    let ends = groups.iter().map(|group| group.steps.end);
    let starts = groups.iter().map(|group| group.steps.start).chain([graph.num_nodes()]);
    require!(
        [0].into_iter().chain(ends).eq(starts) && groups.iter().all(|g| !g.steps.is_empty()),
        "The groups do not run the nodes in turn, each node once."
    );
    let (count, most) = (groups.len(), needs.constraints.max_stages.unwrap_or(usize::MAX));
    require!(count <= most, "The plan has {count} stages, but max_stages is {most}.");
    let mut group_of = Table::filled(graph.num_nodes(), 0);
    for (at, group) in groups.iter().enumerate() {
        graph.order()[group.steps.clone()].iter().for_each(|&node| group_of[node] = at);
        check_splits(graph, group)?;
    }
    let supports = |node: NodeId| {
        let inner = graph.body(node).iter().map(|inner| inner.operator.as_str());
        let devices = &groups[group_of[node]].devices;
        let mut pairs = inner.chain(graph.operators(node)).cartesian_product(devices);
        graph.is_folded(node) || pairs.all(|(name, &device)| cluster.devices[device].supports(name))
    };
    require!(graph.nodes().all(supports), "A device shares a node that it does not support.");
    for (pin, subjects) in needs.constraints.pins.iter().zip(&needs.pinned) {
        let nodes = subjects.iter().flat_map(|&subject| match subject {
            Subject::Input(t) => {
                graph.nodes().filter(|&n| graph.operands(n).contains(&t)).collect()
            }
            _ => Vec::from_iter(subject.node()),
        });
        for node in nodes {
            require!(
                groups[group_of[node]].devices.iter().all(|d| pin.devices.contains(d.index())),
                "'{}' is shared beyond {}, to which it is pinned.",
                graph.node_name(node),
                cluster.names(&pin.devices)
            );
        }
    }
    let listed = needs.groups.iter().map(|all| all.iter().filter_map(|s| s.node()).collect_vec());
    for nodes in listed.chain(needs.constraints.pairs().iter().map(Vec::from)) {
        let is_together = nodes.iter().map(|&node| group_of[node]).all_equal();
        require!(is_together, "'{}' is parted from its fellows.", graph.node_name(nodes[0]));
    }
    Ok(group_of)
}

fn check_splits(graph: &Snapshot, group: &Group) -> Result<()> {
    let fits = |split: &Split, extent: u64| {
        split.ends.len() == group.devices.len()
            && [0].iter().chain(&*split.ends).is_sorted_by(|a, b| a < b)
            && split.divides(extent)
    };
    for (&node, way) in &group.ways {
        graph.check_node(node)?;
        let is_sound = graph.factors(node).get(way.factor).is_some_and(|factor| match &way.split {
            Some(split) => !factor.is_linearity() && fits(split, factor.extent),
            None => factor.is_linearity(),
        });
        require!(is_sound, "'{}' cannot be divided in that way.", graph.node_name(node));
    }
    for (&tensor, layout) in &group.held {
        graph.check_tensors(&[tensor])?;
        let is_sound = match layout {
            Layout::Cut(axis, split) => {
                let extent = graph.shape(tensor).and_then(|shape| shape.get(*axis as usize));
                extent.is_some_and(|&extent| fits(split, extent))
            }
            _ => !graph.is_stored(tensor),
        };
        require!(is_sound, "'{}' cannot be held in that layout.", graph.tensor_name(tensor));
    }
    Ok(())
}
