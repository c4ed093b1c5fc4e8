//! An immutable graph known to be acyclic, with its canonical order.
//!
//! The canonical order always takes the lowest-numbered node whose producers are done, so a list
//! that is already sorted keeps its order. A *step* is a position in it. Passes over the whole graph
//! work in steps, which keeps them in cache however the caller numbered the nodes.

use std::sync::{Arc, OnceLock};

use itertools::Itertools;

use super::{Graph, NO_NODE, NodeId, PerNode, Sorted, TensorId};
use crate::tables::{BLOCK, Key, Lists, SparseLists, Table, inverse};
use crate::{Error, Result, error};

#[derive(Debug, derive_more::Deref)]
pub struct Snapshot {
    #[deref(forward)]
    graph: Arc<Graph>,
    /// `None` if the ids are in topological order.
    sorted: Option<Sorted>,
    order: OnceLock<Vec<NodeId>>,
    ordered_after: SparseLists<NodeId, NodeId>,
    /// Whether some tensor has no producer.
    has_sources: bool,
}

impl Snapshot {
    pub fn new(graph: Arc<Graph>) -> Result<Self> {
        let ordered_after = SparseLists::group(graph.dependencies().iter().map(|&(a, b)| (b, a)));
        let (has_sources, order) = (graph.producers.contains(&NO_NODE), OnceLock::new());
        let mut snapshot = Self { graph, sorted: None, order, ordered_after, has_sources };
        if !snapshot.has_ids_in_order() {
            let sorted = Sorted::new(&snapshot.predecessor_lists());
            snapshot.sorted = Some(sorted.map_err(|done| cycle(&snapshot, &done))?);
        }
        Ok(snapshot)
    }

    fn has_ids_in_order(&self) -> bool {
        fn go_up<K: Key, T: Key>(before: &Lists<K, T>) -> bool {
            before.iter().enumerate().all(|(node, own)| own.iter().all(|other| other.at() < node))
        }
        self.operands_as_nodes().map_or_else(|| go_up(&self.predecessor_lists()), go_up)
    }

    /// The operands, if they are the predecessors too: node `i` makes tensor `i`, and there are no
    /// order-only edges.
    pub fn operands_as_nodes(&self) -> Option<&Lists<NodeId, TensorId>> {
        let differences =
            self.producers.iter().zip(0..).fold(0, |bits, (own, at)| bits | (own.0 ^ at));
        (differences == 0 && self.dependencies.is_empty()).then_some(&self.operands)
    }

    /// Each node's predecessors, repeats included.
    pub fn predecessor_lists(&self) -> Lists<u32, u32> {
        if self.dependencies.is_empty() && !self.has_sources {
            return self.operands.map(|&tensor| self.producers[tensor].0).by_position();
        }
        let mut lists = Lists::with_capacity(self.num_nodes(), self.num_reads());
        self.nodes().for_each(|node| lists.push(self.predecessors(node).map(|before| before.0)));
        lists
    }

    pub fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    /// Some topological order, unless that of the ids is one. It is quicker to find than the
    /// canonical order, for passes whose result is the same in any.
    pub fn sorted(&self) -> Option<&Sorted> {
        self.sorted.as_ref()
    }

    pub fn order(&self) -> &[NodeId] {
        let by_id = || self.nodes().collect();
        self.order.get_or_init(|| self.sorted().map_or_else(by_id, Sorted::lowest_first))
    }

    /// The order, with each block of nodes brought into the cache before it is visited.
    pub fn walk(&self) -> impl Iterator<Item = NodeId> {
        self.order().chunks(BLOCK).flat_map(|block| {
            self.warm_operands(block);
            self.warm_results(block);
            block.iter().copied()
        })
    }

    /// Per step of the order, the earlier steps that it waits for, repeats included.
    pub fn earlier(&self) -> Lists<u32, u32> {
        let mut earlier = Lists::with_capacity(self.num_nodes(), self.num_reads());
        self.walk().for_each(|node| earlier.push(self.predecessors(node).map(|before| before.0)));
        earlier.rename(&Vec::from(inverse(self.order())).into());
        earlier
    }

    pub fn per_step<Step: Key, T: Copy>(&self, per_node: &PerNode<T>) -> Table<Step, T> {
        self.order().iter().map(|&node| per_node[node]).collect()
    }

    /// The sources of the node's order-only edges.
    pub fn ordered_after(&self, node: NodeId) -> &[NodeId] {
        &self.ordered_after[node]
    }

    /// The nodes that must finish before this one starts, repeats included.
    pub fn predecessors(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        let producers = self.operands(node).iter().filter_map(|&tensor| self.producer(tensor));
        producers.chain(self.ordered_after(node).iter().copied())
    }

    /// Each input in use, with its first reader in canonical order: the node that it lives with
    /// unless pinned. A node that reads only the shape counts only if no other reads it.
    pub fn inputs(&self) -> Vec<(TensorId, Option<NodeId>)> {
        if !self.has_sources {
            return Vec::new();
        }
        let mut first = Table::filled(self.num_tensors(), None);
        for folded in [false, true] {
            for &node in self.order().iter().filter(|&&node| self.is_folded(node) == folded) {
                for &tensor in self.operands(node) {
                    first[tensor].get_or_insert(node);
                }
            }
        }
        self.tensors()
            .filter(|&t| self.is_input(t) && (first[t].is_some() || self.is_output(t)))
            .map(|tensor| (tensor, first[tensor]))
            .collect()
    }
}

/// Every node that is not `sorted` has a successor that is not, so walking on must loop.
fn cycle(graph: &Graph, sorted: &[u32]) -> Error {
    let mut stuck = Table::filled(graph.num_nodes(), true);
    sorted.iter().for_each(|&node| stuck[NodeId(node)] = false);
    let mut next = Table::filled(graph.num_nodes(), None);
    for (before, after) in graph.edges().filter(|&(_, after)| stuck[after]) {
        next[before].get_or_insert(after);
    }
    let mut seen_at = Table::filled(graph.num_nodes(), None);
    let mut walk = Vec::new();
    for node in std::iter::successors(graph.nodes().find(|&node| stuck[node]), |&node| next[node]) {
        if let Some(start) = seen_at[node].replace(walk.len()) {
            walk.drain(..start);
            break;
        }
        walk.push(node);
    }
    let lowest = walk.iter().position_min().unwrap_or(0);
    walk.rotate_left(lowest);
    const SHOWN: usize = 12;
    let mut names: Vec<_> = walk.iter().take(SHOWN).map(|&n| graph.node_name(n)).collect();
    if walk.len() > SHOWN {
        names.push(format!("({} more)", walk.len() - SHOWN).into());
    }
    names.push(graph.node_name(walk[0]));
    error!(Graph, "The graph has a cycle: {}. Remove one of its edges.", names.join(" -> "))
}
