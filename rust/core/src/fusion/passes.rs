//! The three passes. No pass needs the nodes of an earlier one merged, only marked, so they share
//! one table of which node joins which.

use rustc_hash::FxHashMap;

use super::Pass;
use crate::einsum::Merged;
use crate::graph::{NodeId, Op, PerNode, PerTensor, Role, Snapshot, TensorId};
use crate::tables::Table;

/// Merges two nodes' constraints, or returns false and changes nothing.
type Join<'a> = &'a mut dyn FnMut(NodeId, NodeId) -> bool;

struct Merger<'a> {
    graph: &'a Snapshot,
    join: Join<'a>,
    /// `None` for a node that no pass may merge.
    roles: PerNode<Option<Role>>,
    reads: PerTensor<u32>,
    /// The reader that each node joins, or itself.
    into: PerNode<NodeId>,
}

/// Runs each pass once. Per node, the last node of the group that it joins; `None` if none joins.
pub(super) fn run(graph: &Snapshot, passes: &[Pass], join: Join) -> Option<PerNode<NodeId>> {
    let is_ordered = graph.ordered_nodes();
    let roles = graph.nodes().map(|node| graph.role(node).filter(|_| !is_ordered[node])).collect();
    let mut merger =
        Merger { graph, join, roles, reads: graph.read_counts(), into: graph.nodes().collect() };
    for pass in passes {
        match pass {
            Pass::Elementwise => merger.elementwise(),
            Pass::MapReduce => merger.map_reduce(),
            Pass::Einsum => merger.einsum(),
        }
    }
    let mut roots = merger.into;
    if roots.iter().copied().eq(graph.nodes()) {
        return None;
    }
    for &node in graph.order().iter().rev() {
        roots[node] = roots[roots[node]];
    }
    Some(roots)
}

impl Merger<'_> {
    fn merge(&mut self, node: NodeId, reader: NodeId) -> bool {
        let merges = self.graph.is_backward(node) == self.graph.is_backward(reader)
            && (self.join)(node, reader);
        if merges {
            self.into[node] = reader;
        }
        merges
    }

    /// A node joins the group that alone reads its result, which takes in chains, trees and diamonds.
    fn elementwise(&mut self) {
        #[derive(Clone, Copy, PartialEq)]
        enum Readers {
            None,
            Group(NodeId),
            Others,
        }
        let graph = self.graph;
        let mut readers = Table::filled(graph.num_tensors(), Readers::None);
        graph.outputs().for_each(|tensor| readers[tensor] = Readers::Others);
        for &node in graph.order().iter().rev() {
            let mut own = Readers::Others;
            if self.roles[node] == Some(Role::Elementwise) {
                let result = graph.results(node)[0];
                if let Readers::Group(root) = readers[result]
                    && !self.would_repeat(result, graph.results(root)[0])
                {
                    self.merge(node, root);
                }
                own = Readers::Group(self.into[node]);
            }
            for &tensor in graph.operands(node) {
                let is_alone = readers[tensor] == Readers::None || readers[tensor] == own;
                readers[tensor] = if is_alone { own } else { Readers::Others };
            }
        }
    }

    /// Whether each element of `tensor` would be computed again for several of `result`.
    fn would_repeat(&self, tensor: TensorId, result: TensorId) -> bool {
        self.graph.elements(tensor) < self.graph.elements(result)
            && self.graph.shape(tensor).is_some_and(|shape| !shape.is_empty())
    }

    /// The node of this role whose result is `tensor`, if nothing needs that but one read.
    fn private_producer(&self, tensor: TensorId, role: Role) -> Option<NodeId> {
        self.graph
            .producer(tensor)
            .filter(|&node| self.reads[tensor] == 1 && self.roles[node] == Some(role))
    }

    fn map_reduce(&mut self) {
        let graph = self.graph;
        for node in graph.nodes() {
            let reduces = match (self.roles[node], graph.op(node)) {
                (Some(Role::Einsum), Op::Einsum(spec)) => spec.summed_axes().is_some(),
                (role, _) => role == Some(Role::Reduction),
            };
            if reduces
                && let Some(&operand) = graph.operands(node).first()
                && let Some(map) = self.private_producer(operand, Role::Elementwise)
                && self.merge(map, node)
            {
                self.roles[node] = None;
            }
        }
    }

    fn einsum(&mut self) {
        let graph = self.graph;
        let written = |node: NodeId| match graph.op(node) {
            Op::Einsum(spec) => Merged::new(spec, graph.operands(node)),
            _ => None,
        };
        let mut grown: FxHashMap<NodeId, Merged> = FxHashMap::default();
        for &node in graph.order() {
            let candidate = |this: &Self, tensor: TensorId| {
                // A narrower intermediate rounds or wraps, which one einsum would not.
                let producer = this.private_producer(tensor, Role::Einsum);
                producer.filter(|_| graph.dtype(tensor) == graph.dtype(graph.results(node)[0]))
            };
            let has_work = self.roles[node] == Some(Role::Einsum)
                && graph.operands(node).iter().any(|&tensor| candidate(self, tensor).is_some());
            let Some(mut merged) = has_work.then(|| written(node)).flatten() else { continue };
            let mut position = 0;
            while let Some(&tensor) = merged.operands.get(position) {
                if let Some(producer) = candidate(self, tensor)
                    && let Some(inner) = grown.get(&producer).cloned().or_else(|| written(producer))
                    // An extent of 1 broadcasts between operands, but not along a diagonal.
                    && !(inner.operands.iter().any(|&t| graph.shape(t).is_some_and(|s| s.contains(&1)))
                        && merged.takes_diagonal_of(position))
                    && let Some(larger) = merged.absorbing(position, &inner)
                    && larger.is_within_limits()
                    && self.merge(producer, node)
                {
                    grown.remove(&producer);
                    merged = larger;
                } else {
                    position += 1;
                }
            }
            grown.insert(node, merged);
        }
    }
}
