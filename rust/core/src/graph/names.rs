//! Finding nodes and tensors by name, without storing the names that are made on demand.

use xxhash_rust::xxh3::xxh3_64;

use super::*;
use crate::tables::{Key, sort_by_key};
use crate::{Result, bail, suggest};

/// The hashes of the names of a graph that only grows.
#[derive(Clone, Default)]
pub struct NameIndex {
    members: Runs<NodeId>,
    tensors: Runs<TensorId>,
}

/// Sorted runs, the oldest first, each more than twice as long as the next.
#[derive(Clone, Default)]
struct Runs<Id>(Vec<Vec<(u32, Id)>>);

fn hash(name: &str) -> u32 {
    xxh3_64(name.as_bytes()) as u32
}

impl<Id: Key> Runs<Id> {
    fn len(&self) -> usize {
        self.0.iter().map(Vec::len).sum()
    }

    /// Takes in the ids up to `count`. An entry is sorted again O(log n) times in all.
    fn grow(&mut self, count: usize, hash_of: impl Fn(Id) -> u32) {
        let mut run =
            (self.len()..count).map(Id::from_index).map(|id| (hash_of(id), id)).collect_vec();
        while let Some(mut older) = self.0.pop_if(|older| older.len() <= 2 * run.len()) {
            older.append(&mut run);
            run = older;
        }
        sort_by_key(&mut run, |entry| entry.0);
        self.0.extend((!run.is_empty()).then_some(run));
    }

    fn candidates(&self, name: &str) -> impl Iterator<Item = Id> {
        let wanted = hash(name);
        self.0.iter().flat_map(move |run| {
            let rest = &run[run.partition_point(|entry| entry.0 < wanted)..];
            rest.iter().take_while(move |entry| entry.0 == wanted).map(|entry| entry.1)
        })
    }
}

impl NameIndex {
    pub fn covers(&self, graph: &Graph) -> bool {
        (self.members.len(), self.tensors.len())
            == (graph.unfused().num_nodes(), graph.num_tensors())
    }

    /// Takes in what the graph has gained.
    pub fn update(&mut self, graph: &Graph) {
        let source = graph.unfused();
        self.members.grow(source.num_nodes(), |node| hash(&source.node_name(node)));
        self.tensors.grow(graph.num_tensors(), |tensor| hash(&graph.tensor_name(tensor)));
    }

    /// The nodes and the tensors that have this name, at least one in all. A fused node has the
    /// names of its members, and of the tensors within it.
    pub fn find(&self, graph: &Graph, name: &str) -> Result<(Vec<NodeId>, Vec<TensorId>)> {
        let source = graph.unfused();
        let (gone, tensors): (Vec<_>, Vec<_>) = self
            .tensors
            .candidates(name)
            .filter(|&tensor| graph.tensor_name(tensor) == name)
            .partition(|&tensor| graph.is_fused_away(tensor));
        let nodes = self
            .members
            .candidates(name)
            .filter(|&member| source.node_name(member) == name)
            .chain(gone.into_iter().filter_map(|tensor| source.producer(tensor)))
            .map(|member| graph.holder(member))
            .collect_vec();
        if nodes.is_empty() && tensors.is_empty() {
            let of_nodes = graph.nodes().map(|node| graph.node_name(node));
            let names = of_nodes.chain(graph.tensors().map(|tensor| graph.tensor_name(tensor)));
            let hint = suggest(name, names.take(100_000));
            bail!(Graph, "No node or tensor is named '{name}'.{hint}");
        }
        Ok((nodes, tensors))
    }
}
