//! The one graph type: tensors and nodes in flat arrays, addressed in the order added.
//!
//! Every id stored is in range and a tensor has at most one producer. Cycles are found later, by
//! [`Snapshot::new`], so adding an edge never searches. Attributes that a graph does not use
//! (names, shapes, views) take no memory.

mod axes;
mod build;
mod bulk;
mod costs;
mod dtype;
mod execution;
mod file;
mod infer;
mod kernel;
mod names;
mod op;
mod order;
mod origin;
mod snapshot;
mod work;

use std::borrow::Cow;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

pub use axes::{Factor, Layout, Place, Split};
pub use build::{NewNode, NewTensor};
pub use bulk::{EdgeData, EdgeList};
pub use costs::{CostKey, Costs};
pub use dtype::DType;
pub use execution::{EagerPass, Execution, Hold, Workflow};
pub use kernel::{Kernel, KernelKind};
pub use names::NameIndex;
pub use op::{BinaryOp, Detail, Inner, Op, ReduceOp, Role, UnaryOp};
pub use order::{Sorted, depths, lowest_first, on_demand};
pub use snapshot::Snapshot;
pub use work::Work;

use crate::named;
use crate::tables::{Column, Lists, Table, id, prefetch, warm};
use crate::units::{Bytes, Nanos};

id!(
    #[derive(Serialize, Deserialize)]
    NodeId
);
id!(
    #[derive(Serialize, Deserialize)]
    TensorId
);
pub type PerNode<T> = Table<NodeId, T>;
pub type PerTensor<T> = Table<TensorId, T>;

const NO_NODE: NodeId = NodeId(u32::MAX);
const UNKNOWN: Bytes = Bytes::MAX;

named! {
    /// Weights and constants are *static*: resident wherever they are read, and never sent.
    /// *State* is a weight that a run changes and keeps, such as a cache. It has one home.
    #[derive(Default)]
    TensorKind, "tensor kind", Graph:
    #[default]
    Activation = "activation",
    Input = "input",
    Weight = "weight",
    Constant = "constant",
    State = "state",
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Option<Vec<u64>>,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    operands: Lists<NodeId, TensorId>,
    results: Lists<NodeId, TensorId>,
    ops: Column<NodeId, Op>,
    node_names: Column<NodeId, Option<Arc<str>>>,
    details: Column<NodeId, Option<Arc<Detail>>>,
    costs: Costs,
    dependencies: Vec<(NodeId, NodeId)>,

    producers: PerTensor<NodeId>,
    sizes: Column<TensorId, Bytes>,
    kinds: Column<TensorId, TensorKind>,
    type_ids: Column<TensorId, Option<u32>>,
    /// The distinct types, each with its number of elements.
    types: IndexMap<TensorType, Option<u64>, FxBuildHasher>,
    tensor_names: Column<TensorId, Option<Arc<str>>>,
    bases: Column<TensorId, Option<TensorId>>,
    transfer_costs: Column<TensorId, Option<Nanos>>,
    values: FxHashMap<TensorId, Arc<[u8]>>,
    outputs: IndexSet<TensorId, FxBuildHasher>,
    origin: Option<origin::Origin>,

    pub setting: Arc<Setting>,
}

/// What an imported model was loaded with, beyond its structure.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Setting {
    /// The values of symbolic dimensions, and whole shapes by tensor name.
    pub dims: Vec<(String, u64)>,
    pub shapes: Vec<(String, Vec<u64>)>,
    /// The symbolic dimensions that still have no value.
    pub open_dims: Vec<String>,
    /// A device, a preset or a type, and the time that each unfused node took there.
    pub measured: Vec<(String, Vec<Nanos>)>,
    /// How much those measurements varied: the interquartile range of the runs over their median.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub noise: Vec<(String, f64)>,
    /// If the explicit costs were measured, the relative error to expect of a plan's time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_error: Option<f64>,
    /// What the runtime was seen to keep for each of those nodes, beyond its weights and results.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept: Vec<(String, Vec<Bytes>)>,
    /// ONNX Runtime's memory for a stage's activations, as a multiple of their peak: as the importer
    /// estimates it, and as it was measured on each device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arena_factor: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub arena_factors: Vec<(String, f64)>,
    /// How many cores were kept busy at once, and how many times as long a run then took.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub contention: Vec<(String, (u32, f64))>,
    /// The inputs that were fixed, each with its value as JSON.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<(String, String)>,
    /// Whether a task with no name is called by its bare index, as a row of a matrix is.
    #[serde(skip_serializing_if = "is_default")]
    pub is_named_by_number: bool,
    /// The unit in which the user gave the times, and gets them back in tables.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_unit: Option<String>,
    /// Whether the edges' directions are arbitrary, so that only a partition means anything.
    #[serde(skip_serializing_if = "is_default")]
    pub is_undirected: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub execution: Execution,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Graph {
    pub fn num_nodes(&self) -> usize {
        self.operands.len()
    }

    /// The operands of all nodes together.
    pub fn num_reads(&self) -> usize {
        self.operands.items().len()
    }

    pub fn num_tensors(&self) -> usize {
        self.producers.len()
    }

    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = NodeId> + Clone + use<> {
        NodeId::range(self.num_nodes())
    }

    pub fn tensors(&self) -> impl DoubleEndedIterator<Item = TensorId> + Clone + use<> {
        TensorId::range(self.num_tensors())
    }

    pub fn outputs(&self) -> impl Iterator<Item = TensorId> {
        self.outputs.iter().copied()
    }

    pub fn is_output(&self, tensor: TensorId) -> bool {
        self.outputs.contains(&tensor)
    }

    pub fn operands(&self, node: NodeId) -> &[TensorId] {
        &self.operands[node]
    }

    pub fn results(&self, node: NodeId) -> &[TensorId] {
        &self.results[node]
    }

    /// For a pass that is at the first of these nodes: the nearer one is, the more of its operands,
    /// its results and their sizes is brought into the cache.
    #[inline(always)]
    pub fn look_ahead(&self, coming: &[NodeId; 13]) {
        for lists in [&self.operands, &self.results] {
            lists.prefetch_span(coming[12]);
            lists.prefetch_items(coming[8]);
        }
        self.results(coming[4]).iter().for_each(|t| prefetch(self.sizes.stored(), t.index()));
    }

    /// Brings the nodes' operands into the cache.
    pub fn warm_operands(&self, nodes: &[NodeId]) {
        nodes.iter().for_each(|&node| self.operands.warm(node));
    }

    /// Brings each node's first result, and its size, into the cache.
    pub fn warm_results(&self, nodes: &[NodeId]) {
        nodes.iter().for_each(|&node| self.results.warm(node));
        warm(nodes.iter().map(|&node| self.results(node).first().map(|&t| self.sizes[t])));
    }

    pub fn op(&self, node: NodeId) -> &Op {
        &self.ops[node]
    }

    pub fn detail(&self, node: NodeId) -> Option<&Detail> {
        self.details[node].as_deref()
    }

    pub fn costs(&self) -> &Costs {
        &self.costs
    }

    /// Order-only edges, as (before, after).
    pub fn dependencies(&self) -> &[(NodeId, NodeId)] {
        &self.dependencies
    }

    pub fn operator(&self, node: NodeId) -> &str {
        self.detail(node).and_then(|d| d.operator.as_deref()).unwrap_or(self.op(node).name())
    }

    /// The operators of its members.
    pub fn operators(&self, node: NodeId) -> impl Iterator<Item = &str> {
        self.members(node).map(|member| self.unfused().operator(member))
    }

    /// `None` if the node cannot fuse: it is opaque, is worked out ahead, or has an explicit cost.
    pub fn role(&self, node: NodeId) -> Option<Role> {
        let role = match self.op(node) {
            Op::Unary(_) | Op::Binary(_) | Op::Fused(None) => Role::Elementwise,
            Op::Reduce(..) => Role::Reduction,
            Op::Einsum(_) => Role::Einsum,
            Op::Opaque => self.detail(node).filter(|d| d.body.is_empty() && !d.in_place)?.role?,
            Op::Copy | Op::Fused(_) => return None,
        };
        let is_plain = self.results(node).len() == 1 && self.resident_bytes(node).is_zero();
        (is_plain && !self.is_free(node) && self.costs.least(node).is_none()).then_some(role)
    }

    /// Which nodes have an order-only edge.
    pub fn ordered_nodes(&self) -> PerNode<bool> {
        let mut is_ordered = Table::filled(self.num_nodes(), false);
        self.dependencies.iter().for_each(|&(a, b)| (is_ordered[a], is_ordered[b]) = (true, true));
        is_ordered
    }

    /// How often each tensor is read. Being an output counts as two, so a count of one is private.
    pub fn read_counts(&self) -> PerTensor<u32> {
        let mut counts = self.operands.occurrences(self.num_tensors());
        self.outputs().for_each(|tensor| counts[tensor] += 2);
        counts
    }

    pub fn module(&self, node: NodeId) -> Option<&str> {
        self.detail(node)?.module.as_deref()
    }

    pub fn body(&self, node: NodeId) -> &[Inner] {
        self.detail(node).map_or(&[], |detail| &detail.body)
    }

    pub fn resident_bytes(&self, node: NodeId) -> Bytes {
        self.detail(node).map_or(Bytes::ZERO, |detail| detail.resident_bytes)
    }

    pub fn is_backward(&self, node: NodeId) -> bool {
        self.detail(node).is_some_and(|detail| detail.backward)
    }

    pub fn given_name(&self, node: NodeId) -> Option<&str> {
        self.unfused().node_names[self.root(node)].as_deref()
    }

    /// The name given, or one made from the operator and the index before any fusion.
    pub fn node_name(&self, node: NodeId) -> Cow<'_, str> {
        let root = self.root(node);
        let made = || match self.setting.is_named_by_number
            && self.unfused().detail(root).is_none()
            && *self.unfused().op(root) == Op::Opaque
        {
            true => root.to_string().into(),
            false => format!("{}_{root}", self.unfused().operator(root)).into(),
        };
        self.given_name(node).map_or_else(made, Cow::Borrowed)
    }

    /// The name given, or one made from the producer's.
    pub fn tensor_name(&self, tensor: TensorId) -> Cow<'_, str> {
        if let Some(origin) = &self.origin {
            return origin.graph.tensor_name(tensor);
        }
        match (&self.tensor_names[tensor], self.producer(tensor)) {
            (Some(name), _) => Cow::Borrowed(name),
            (None, None) => format!("{}_{tensor}", self.kind(tensor).name()).into(),
            (None, Some(node)) if self.results(node).len() == 1 => self.node_name(node),
            (None, Some(node)) => {
                // Results are stored in ascending order.
                let position = self.results(node).partition_point(|&other| other < tensor);
                format!("{}:{position}", self.node_name(node)).into()
            }
        }
    }

    pub fn producer(&self, tensor: TensorId) -> Option<NodeId> {
        Some(self.producers[tensor]).filter(|&node| node != NO_NODE)
    }

    /// Each tensor's producer.
    pub fn producers(&self) -> impl Iterator<Item = Option<NodeId>> {
        self.producers.iter().map(|&node| (node != NO_NODE).then_some(node))
    }

    /// The weights and constants.
    pub fn statics(&self) -> impl Iterator<Item = TensorId> {
        let count = if self.kinds.is_blank() { 0 } else { self.num_tensors() };
        TensorId::range(count).filter(|&tensor| self.is_static(tensor))
    }

    pub fn kind(&self, tensor: TensorId) -> TensorKind {
        self.kinds[tensor]
    }

    pub fn is_static(&self, tensor: TensorId) -> bool {
        matches!(self.kinds[tensor], TensorKind::Weight | TensorKind::Constant)
    }

    pub fn is_state(&self, tensor: TensorId) -> bool {
        self.kinds[tensor] == TensorKind::State
    }

    /// The kind that users see, for whom state is among the weights.
    pub fn public_kind(&self, tensor: TensorId) -> TensorKind {
        if self.is_state(tensor) { TensorKind::Weight } else { self.kind(tensor) }
    }

    /// Whether the tensor arrives from outside with each batch.
    pub fn is_input(&self, tensor: TensorId) -> bool {
        self.unfused().producer(tensor).is_none()
            && !self.is_static(tensor)
            && !self.is_state(tensor)
    }

    /// Whether the node's results are all static: it computes constants, or shapes.
    ///
    /// Such a node costs nothing, holds nothing, and reads no more than its operands' shapes.
    pub fn is_folded(&self, node: NodeId) -> bool {
        !self.kinds.is_blank()
            && !self.results(node).is_empty()
            && self.results(node).iter().all(|&tensor| self.is_static(tensor))
    }

    /// The operands whose elements the node needs on its device.
    pub fn data_operands(&self, node: NodeId) -> &[TensorId] {
        if self.is_folded(node) { &[] } else { self.operands(node) }
    }

    /// Calls `visit` with every operand, and the label of the node that reads it.
    pub fn each_read<L: Copy>(&self, labels: &PerNode<L>, visit: impl FnMut(TensorId, L)) {
        self.operands.each_labelled(labels, visit);
    }

    /// As [`Self::each_read`], for the data operands.
    pub fn each_data_read<L: Copy>(&self, labels: &PerNode<L>, mut visit: impl FnMut(TensorId, L)) {
        if self.kinds.is_blank() {
            return self.each_read(labels, visit);
        }
        for (node, &label) in self.nodes().zip(labels) {
            self.data_operands(node).iter().for_each(|&tensor| visit(tensor, label));
        }
    }

    /// `None` if the size is unknown.
    pub fn nbytes(&self, tensor: TensorId) -> Option<Bytes> {
        Some(self.sizes[tensor]).filter(|&size| size != UNKNOWN)
    }

    /// The size, counting an unknown one as nothing. Figures built on it are "at least".
    pub fn known_bytes(&self, tensor: TensorId) -> Bytes {
        self.nbytes(tensor).unwrap_or_default()
    }

    pub fn tensor_type(&self, tensor: TensorId) -> Option<&TensorType> {
        Some(self.types.get_index(self.type_ids[tensor]? as usize)?.0)
    }

    pub fn dtype(&self, tensor: TensorId) -> Option<DType> {
        Some(self.tensor_type(tensor)?.dtype)
    }

    pub fn shape(&self, tensor: TensorId) -> Option<&[u64]> {
        self.tensor_type(tensor)?.shape.as_deref()
    }

    pub fn elements(&self, tensor: TensorId) -> Option<u64> {
        self.types[self.type_ids[tensor]? as usize]
    }

    /// The tensor whose storage this one shares, if it is a view. That is an operand of its producer.
    pub fn base(&self, tensor: TensorId) -> Option<TensorId> {
        self.bases[tensor]
    }

    /// For each tensor, the tensor that owns its storage: itself, unless it is a view.
    pub fn storage_owners(&self) -> PerTensor<TensorId> {
        let mut owners = PerTensor::<TensorId>::with_capacity(self.num_tensors());
        for tensor in self.tensors() {
            // A view is always added after its base.
            owners.push(self.base(tensor).map_or(tensor, |base| owners[base]));
        }
        owners
    }

    pub fn transfer_cost(&self, tensor: TensorId) -> Option<Nanos> {
        self.transfer_costs[tensor]
    }

    /// A constant's elements, little-endian in row-major order.
    pub fn value(&self, tensor: TensorId) -> Option<&[u8]> {
        self.values.get(&tensor).map(|value| &**value)
    }

    /// Which tensors are read, produced or listed as outputs. Analyses ignore the others.
    pub fn touched(&self) -> PerTensor<bool> {
        let mut touched = self.producers.map(|&node| node != NO_NODE);
        for tensor in self.operands.items().iter().copied().chain(self.outputs()) {
            touched[tensor] = true;
        }
        touched
    }

    /// The tensors in use whose size is not known.
    pub fn unknown_tensors(&self) -> Vec<TensorId> {
        let touched = self.touched();
        self.tensors().filter(|&t| touched[t] && self.nbytes(t).is_none()).collect()
    }

    /// Every (producer, reader) and order-only edge, repeats included.
    pub fn edges(&self) -> impl Iterator<Item = (NodeId, NodeId)> + Clone {
        let data = self.nodes().flat_map(move |node| {
            self.operands(node).iter().filter_map(move |&t| Some((self.producer(t)?, node)))
        });
        data.chain(self.dependencies.iter().copied())
    }
}
