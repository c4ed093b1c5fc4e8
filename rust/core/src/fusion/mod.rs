//! Fusion: rewrites that merge producers into their readers. A pass is O(nodes + edges).
//!
//! A pass only says which node joins which. The graph is then contracted from the unfused one, so
//! fusing in one call or in several gives the same nodes.

mod passes;
mod recipe;

use std::sync::Arc;

use crate::Result;
use crate::constraints::{Rules, SetId, Sets};
use crate::control::Control;
use crate::graph::{NodeId, Snapshot};
use crate::tables::{Lists, Table};
use crate::unify::{Domain, Unifier};
pub use recipe::{Instruction, recipe};

crate::named! {
    Pass, "fusion pass", Placement:
    Elementwise = "elementwise",
    MapReduce = "map-reduce",
    Einsum = "einsum",
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stats {
    /// The nodes that were merged, and the nodes that they became.
    pub ops_fused: usize,
    pub fusion_groups: usize,
    /// Traffic before over traffic after; `None` if some is unknown.
    pub estimated_speedup: Option<f64>,
}

/// Where the nodes may run. Merging two nodes unifies them, and so whatever each is kept with.
struct Places(Option<Unifier<Sets>>);

impl Places {
    fn new(rules: Option<Rules>) -> Self {
        Self(rules.map(|Rules { sets, group, allowed, .. }| {
            let mut unifier = Unifier::new(sets, group.len(), SetId::ALL);
            for (node, (&group, &allowed)) in (0..).zip(group.iter().zip(&allowed)) {
                unifier.assign(Domain(node), allowed);
                _ = unifier.unify(Domain(node), Domain(group));
            }
            unifier
        }))
    }

    fn join(&mut self, a: NodeId, b: NodeId) -> bool {
        self.0.as_mut().is_none_or(|unifier| unifier.unify(Domain(a.0), Domain(b.0)).is_ok())
    }
}

/// Runs the passes in turn until nothing changes. No node is made that `rules` leave no device for.
pub fn fuse(
    given: &Arc<Snapshot>,
    passes: &[Pass],
    rules: Option<Rules>,
    control: &Control,
) -> Result<(Arc<Snapshot>, Stats)> {
    let (mut graph, mut places) = (Arc::clone(given), Places::new(rules));
    loop {
        control.check()?;
        // A node of the current graph, as the node of the given one that its result comes from.
        let as_given = |node| given.holder(graph.root(node));
        let join = &mut |a, b| places.join(as_given(a), as_given(b));
        let Some(roots) = passes::run(&graph, passes, join) else { break };
        let held = |&node: &NodeId| graph.members(node).zip(std::iter::repeat(roots[node]));
        let pairs = graph.order().iter().flat_map(held).map(|(member, root)| (root, member));
        let contracted = graph.graph().contract(&Lists::group(graph.num_nodes(), pairs))?;
        graph = Arc::new(Snapshot::new(Arc::new(contracted))?);
    }
    let stats = compare(given, &graph)?;
    Ok((graph, stats))
}

fn compare(before: &Snapshot, after: &Snapshot) -> Result<Stats> {
    let mut held = Table::filled(after.num_nodes(), 0);
    before.nodes().for_each(|node| held[after.holder(before.root(node))] += 1);
    let fusion_groups = held.iter().filter(|&&count| count > 1).count();
    let estimated_speedup = match fusion_groups {
        0 => Some(1.0),
        _ if !before.unknown_tensors().is_empty() => None,
        _ => {
            match (before.traffic_elements(before.nodes())?, after.traffic_elements(after.nodes())?)
            {
                (_, 0) => Some(1.0),
                (before, after) => Some(before as f64 / after as f64),
            }
        }
    };
    let ops_fused = before.num_nodes() - after.num_nodes() + fusion_groups;
    Ok(Stats { ops_fused, fusion_groups, estimated_speedup })
}
