//! The graph, with the snapshot that analyses share until it next changes.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyBytes;
use tensorlogic_core::einsum::Spec;
use tensorlogic_core::graph::{self, *};
use tensorlogic_core::model::DeviceId;
use tensorlogic_core::transfers;
use tensorlogic_core::units::{Bytes, Nanos};

use crate::convert::{Column, Ints, column, deserialize, ids, indices};
use crate::error::Result;
use crate::records::{Cost, Detail, Execution, NodeInfo, TensorInfo};

#[derive(Clone, Default)]
struct State {
    graph: Arc<graph::Graph>,
    /// Made at first use, and dropped when the graph changes.
    snapshot: Arc<OnceLock<Arc<Snapshot>>>,
    /// Brought up to date when a name is looked up.
    names: Arc<NameIndex>,
}

/// The lock is only ever held with the interpreter attached, so a fork cannot catch it locked.
#[pyclass(frozen, module = "tensorlogic._core")]
#[derive(Default)]
pub struct Graph(Mutex<State>);

impl From<Arc<graph::Graph>> for Graph {
    fn from(graph: Arc<graph::Graph>) -> Self {
        Self(Mutex::new(State { graph, ..State::default() }))
    }
}

impl From<Arc<Snapshot>> for Graph {
    fn from(snapshot: Arc<Snapshot>) -> Self {
        let graph = Arc::clone(snapshot.graph());
        Self(Mutex::new(State { graph, snapshot: Arc::new(snapshot.into()), ..State::default() }))
    }
}

/// A tensor that no node makes.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Source {
    index: u32,
    is_used: bool,
    value: Option<Py<PyBytes>>,
}

fn tensors(indices: Vec<u32>) -> Vec<TensorId> {
    indices.into_iter().map(TensorId).collect()
}

impl Graph {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self) -> Arc<graph::Graph> {
        Arc::clone(&self.state().graph)
    }

    fn change<T>(
        &self,
        change: impl FnOnce(&mut graph::Graph) -> tensorlogic_core::Result<T>,
    ) -> Result<T> {
        let mut state = self.state();
        state.snapshot = Arc::default();
        Ok(change(Arc::make_mut(&mut state.graph))?)
    }

    pub fn snapshot(&self, py: Python) -> Result<Arc<Snapshot>> {
        let State { graph, snapshot, .. } = self.state().clone();
        if let Some(snapshot) = snapshot.get() {
            return Ok(Arc::clone(snapshot));
        }
        let made = Arc::new(py.detach(|| Snapshot::new(graph))?);
        Ok(Arc::clone(snapshot.get_or_init(|| made)))
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Shares all its storage until either graph changes.
    fn copy(&self) -> Self {
        Self(Mutex::new(self.state().clone()))
    }

    #[staticmethod]
    fn from_edges(
        src: Ints,
        dst: Ints,
        num_nodes: Option<usize>,
        cost: Option<Ints>,
        nbytes: Option<Ints>,
        per_edge: [Option<Ints>; 2],
        names: Option<Vec<PyBackedStr>>,
    ) -> Result<Self> {
        use numpy::PyUntypedArrayMethods;
        let [costs, sizes] =
            per_edge.each_ref().map(|own| own.as_ref().map(|a| a.as_slice()).transpose());
        let data = match (&nbytes, costs?, sizes?) {
            (Some(sizes), ..) => EdgeData::NodeBytes(sizes.as_slice()?),
            (None, None, None) => EdgeData::Nothing,
            (None, costs, sizes) => EdgeData::PerEdge { costs, sizes },
        };
        let cost = match &cost {
            Some(cost) => Some((cost.as_slice()?, cost.shape().get(1).copied())),
            None => None,
        };
        let edges = EdgeList { src: src.as_slice()?, dst: dst.as_slice()?, num_nodes, cost, data };
        let mut graph = graph::Graph::from_edges(&edges)?;
        if let Some(names) = names {
            graph.name_nodes(names.iter().map(|name| &**name))?;
        }
        Ok(Arc::new(graph).into())
    }

    /// Each pair of nodes that an edge joins, once, in ascending order.
    fn edges(&self, py: Python) -> (Column, Column) {
        let graph = self.get();
        let edges = py.detach(|| graph.distinct_edges());
        (column(py, &edges, |edge| edge.0.0), column(py, &edges, |edge| edge.1.0))
    }

    fn name_by_number(&self) -> Result<()> {
        self.change(|graph| {
            Arc::make_mut(&mut graph.setting).is_named_by_number = true;
            Ok(())
        })
    }

    fn node_names(&self) -> Vec<String> {
        let graph = self.get();
        graph.nodes().map(|node| graph.node_name(node).into()).collect()
    }

    /// Per node, its abstract cost, and the size of its results if that is known.
    fn node_amounts(&self) -> Result<Vec<(u64, Option<u64>)>> {
        let graph = self.get();
        let size = |node| {
            graph.results(node).iter().try_fold(0u64, |sum, &t| sum.checked_add(graph.nbytes(t)?.0))
        };
        graph.nodes().map(|node| Ok((graph.abstract_cost(node)?.0, size(node)))).collect()
    }

    #[staticmethod]
    fn from_json(py: Python, json: &str) -> Result<Self> {
        Ok(py.detach(|| graph::Graph::from_json(json))?.into())
    }

    fn to_json<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        let graph = self.get();
        PyBytes::new(py, &py.detach(|| graph.to_json()))
    }

    #[pyo3(signature = (name, kind, *, dtype=None, shape=None, nbytes=None, view_of=None, transfer_ns=None, value=None))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn add_tensor(
        &self,
        name: Option<&str>,
        kind: &str,
        dtype: Option<&str>,
        shape: Option<Vec<u64>>,
        nbytes: Option<u64>,
        view_of: Option<u32>,
        transfer_ns: Option<u64>,
        value: Option<&[u8]>,
    ) -> Result<u32> {
        let new = NewTensor {
            name: name.map(Arc::from),
            kind: kind.parse()?,
            tensor_type: dtype
                .map(str::parse)
                .transpose()?
                .map(|dtype| TensorType { dtype, shape }),
            nbytes: nbytes.map(Bytes),
            view_of: view_of.map(TensorId),
            transfer_ns: transfer_ns.map(Nanos),
            value: value.map(Arc::from),
        };
        self.change(|graph| Ok(graph.add_tensor(new)?.0))
    }

    /// Adds an opaque node that makes the tensors `results`, and a new one of each of `sizes`.
    #[pyo3(signature = (name, operands, detail, *, results=vec![], sizes=vec![], costs=vec![]))]
    fn add_task(
        &self,
        name: Option<&str>,
        operands: Vec<u32>,
        mut detail: Detail,
        results: Vec<u32>,
        sizes: Vec<Option<u64>>,
        costs: Vec<Cost>,
    ) -> Result<u32> {
        let einsum = detail.einsum.take();
        let sizes: Vec<_> = sizes.into_iter().map(|size| size.map(Bytes)).collect();
        let mut new = NewNode {
            name: name.map(Arc::from),
            op: Op::Opaque,
            operands: tensors(operands),
            results: tensors(results),
            costs: costs.into_iter().map(Cost::into).collect(),
            detail: detail.convert()?,
        };
        self.change(|graph| {
            if let Some(op) =
                einsum.and_then(|spec| spec.parse().ok()).map(Arc::new).map(Op::Einsum)
            {
                new.op = graph.if_implied(op, &new);
            }
            Ok(graph.add_task(new, &sizes)?.0)
        })
    }

    /// Adds an einsum, unary, binary or reduce node, and returns its result. With a `result` that
    /// exists already, an einsum may broadcast, and `with_shapes` must follow.
    fn apply(
        &self,
        kind: &str,
        op: &str,
        operands: Vec<u32>,
        axes: Vec<i64>,
        name: Option<&str>,
        result: Option<u32>,
    ) -> Result<u32> {
        let op = match kind {
            "einsum" if result.is_some() => Op::Einsum(Arc::new(Spec::broadcasting(op)?)),
            "einsum" => Op::Einsum(Arc::new(op.parse()?)),
            "unary" => Op::Unary(op.parse()?),
            "binary" => Op::Binary(op.parse()?),
            _ => Op::Reduce(op.parse()?, Arc::new(axes)),
        };
        let new = NewNode {
            name: name.map(Arc::from),
            op,
            operands: tensors(operands),
            results: tensors(result.into_iter().collect()),
            ..NewNode::default()
        };
        self.change(|graph| match result {
            Some(result) => graph.add_node(new).map(|_| result),
            None => Ok(graph.apply(new)?.0),
        })
    }

    fn with_shapes(&self, py: Python, shapes: Vec<(u32, Vec<u64>)>) -> Result<Self> {
        let given = shapes.into_iter().map(|(tensor, shape)| (TensorId(tensor), shape)).collect();
        Ok(self.snapshot(py)?.with_shapes(&given)?.into())
    }

    fn add_dependencies(&self, before: Vec<u32>, after: Vec<u32>) -> Result<()> {
        let [before, after] =
            [before, after].map(|nodes| nodes.into_iter().map(NodeId).collect::<Vec<_>>());
        self.change(|graph| graph.add_dependencies(&before, &after))
    }

    fn add_outputs(&self, outputs: Vec<u32>) -> Result<()> {
        self.change(|graph| graph.add_outputs(&tensors(outputs)))
    }

    /// Takes a `tensorlogic._records.Setting`, and keeps the fields that it does not have.
    fn set_setting(&self, setting: &Bound<PyAny>) -> Result<()> {
        let new: Setting = deserialize(setting)?;
        self.change(|graph| {
            let Setting { is_named_by_number, execution, .. } = Setting::clone(&graph.setting);
            graph.set_setting(Arc::new(Setting { is_named_by_number, execution, ..new }));
            Ok(())
        })
    }

    /// The keywords of a `tensorlogic._records.Setting`.
    fn setting<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let mut setting = Setting::clone(&self.get().setting);
        (setting.is_named_by_number, setting.execution) = Default::default();
        Ok(pythonize::pythonize(py, &setting)?)
    }

    fn set_execution(&self, execution: Execution) -> Result<()> {
        self.change(|graph| graph.set_execution(execution.convert(graph.num_nodes())?))
    }

    fn num_nodes(&self) -> usize {
        self.get().num_nodes()
    }

    fn num_tensors(&self) -> usize {
        self.get().num_tensors()
    }

    fn weight_bytes(&self) -> Result<u64> {
        Ok(self.get().weight_bytes()?.0)
    }

    fn flops(&self, py: Python) -> Result<u64> {
        let graph = self.get();
        Ok(py.detach(|| graph.total_flops())?)
    }

    fn fingerprint(&self, py: Python) -> String {
        let graph = self.get();
        py.detach(|| graph.fingerprint())
    }

    fn dimensions(&self, py: Python) -> String {
        let graph = self.get();
        py.detach(|| graph.dimensions())
    }

    fn inputs(&self) -> Vec<u32> {
        let (graph, touched) = (self.get(), self.get().touched());
        let is_listed =
            |&t: &TensorId| graph.is_input(t) && (touched[t] || graph.kind(t) == TensorKind::Input);
        graph.tensors().filter(is_listed).map(|tensor| tensor.0).collect()
    }

    fn sources(&self, py: Python) -> Vec<Source> {
        let (graph, touched) = (self.get(), self.get().touched());
        let source = |tensor: TensorId| {
            let value = graph.value(tensor).map(|value| PyBytes::new(py, value).unbind());
            Source { index: tensor.0, is_used: touched[tensor], value }
        };
        graph.tensors().filter(|&t| graph.unfused().producer(t).is_none()).map(source).collect()
    }

    fn order(&self, py: Python) -> Result<Vec<u32>> {
        Ok(indices(self.snapshot(py)?.order()))
    }

    /// Per node, the nodes that must finish first.
    fn predecessors(&self, py: Python) -> Result<Vec<Vec<u32>>> {
        let graph = self.snapshot(py)?;
        Ok(graph.nodes().map(|node| graph.predecessors(node).map(|n| n.0).collect()).collect())
    }

    fn outputs(&self) -> Vec<u32> {
        self.get().outputs().map(|tensor| tensor.0).collect()
    }

    fn tensor(&self, index: u32) -> Result<TensorInfo> {
        self.get().unfused().check_tensors(&[TensorId(index)])?;
        Ok(TensorInfo::new(&self.get(), TensorId(index)))
    }

    fn node(&self, index: u32) -> Result<NodeInfo> {
        self.get().check_node(NodeId(index))?;
        Ok(NodeInfo::new(&self.get(), NodeId(index)))
    }

    fn node_flops(&self, index: u32) -> Result<Option<u64>> {
        self.get().check_node(NodeId(index))?;
        Ok(self.get().work(NodeId(index))?.flops)
    }

    /// The nodes and the tensors that have this name, at least one in all.
    fn find(&self, name: &str) -> Result<(Vec<u32>, Vec<u32>)> {
        let State { graph, names, .. } = &mut *self.state();
        if !names.covers(graph) {
            Arc::make_mut(names).update(graph);
        }
        let (nodes, tensors) = names.find(graph, name)?;
        Ok((indices(&nodes), indices(&tensors)))
    }

    /// The names of the tensors whose size is not known.
    fn unknown(&self) -> Vec<String> {
        let graph = self.get();
        graph.unknown_tensors().into_iter().map(|tensor| graph.tensor_name(tensor).into()).collect()
    }

    fn is_imported(&self) -> bool {
        self.get().is_imported()
    }

    fn has_quantized_kernels(&self) -> bool {
        !self.get().execution().qdq_groups.is_empty()
    }

    /// The operator of each node that has no FLOP rule.
    fn uncounted(&self) -> Vec<String> {
        let graph = self.get();
        graph.uncounted_nodes().map(|node| graph.operator(node).into()).collect()
    }

    /// The name of each node whose cost rests on an assumption, and the assumption.
    fn caveats(&self) -> Vec<(String, String)> {
        let graph = self.get();
        let caveat = |node| Some((graph.detail(node)?.caveat.clone()?, node));
        graph
            .nodes()
            .filter_map(caveat)
            .map(|(caveat, node)| (graph.node_name(node).into(), caveat))
            .collect()
    }

    fn count_transfers(
        &self,
        py: Python,
        assignment: Ints,
        inputs: std::collections::HashMap<u32, u32>,
    ) -> Result<usize> {
        let (graph, assignment) =
            (self.snapshot(py)?, ids(&assignment, "the assignment", DeviceId)?.into());
        let start = |input: TensorId| inputs.get(&input.0).copied().map(DeviceId);
        Ok(py.detach(|| transfers::count_transfers(&graph, &assignment, start))?)
    }
}
