//! What Python says about a node that it adds, and is told about the parts of a graph.

use std::sync::Arc;

use pyo3::prelude::*;
use tensorlogic_core::graph::{self, CostKey, DType, Inner, NodeId, Op, TensorId};
use tensorlogic_core::units::{Bytes, Nanos};

use crate::convert::{deserialize, indices};
use crate::error::Result;

/// A `tensorlogic._records.Cost`.
#[derive(FromPyObject)]
pub struct Cost {
    time_ns: u64,
    #[pyo3(attribute("type"))]
    kind: Option<String>,
    id: Option<u32>,
}

impl From<Cost> for (CostKey, Nanos) {
    fn from(Cost { time_ns, kind, id }: Cost) -> Self {
        let key = match (kind, id) {
            (Some(kind), Some(id)) => CostKey::Device(kind, id),
            (Some(kind), None) => CostKey::Type(kind),
            (None, _) => CostKey::Any,
        };
        (key, Nanos(time_ns))
    }
}

/// A `tensorlogic._records.Detail`.
#[derive(FromPyObject)]
pub struct Detail {
    operator: Option<String>,
    module: Option<String>,
    flops: Option<u64>,
    traffic_bytes: Option<u64>,
    dtype: Option<String>,
    resident_bytes: u64,
    backward: bool,
    body: Vec<(String, String)>,
    caveat: Option<String>,
    role: Option<String>,
    in_place: bool,
    pub einsum: Option<String>,
    #[pyo3(from_py_with = deserialize)]
    kernel: Option<graph::Kernel>,
    factors: Vec<Factor>,
    session_bytes: u64,
}

/// A `tensorlogic._records.Factor`.
#[derive(FromPyObject)]
struct Factor {
    name: String,
    extent: u64,
    places: Vec<Option<Place>>,
}

#[derive(FromPyObject)]
enum Place {
    At(u32, u64),
    Summed(#[expect(dead_code, reason = "any text marks a sum")] String),
}

impl From<Factor> for graph::Factor {
    fn from(Factor { name, extent, places }: Factor) -> Self {
        let place = |place| match place {
            None => graph::Place::Absent,
            Some(Place::Summed(_)) => graph::Place::Summed,
            Some(Place::At(axis, outer)) => graph::Place::At(axis, outer),
        };
        Self { name, extent, places: places.into_iter().map(place).collect() }
    }
}

impl Detail {
    /// `None` if it says nothing.
    pub fn convert(self) -> Result<Option<Arc<graph::Detail>>> {
        let detail = graph::Detail {
            operator: self.operator,
            module: self.module,
            flops: self.flops,
            traffic_bytes: self.traffic_bytes.map(Bytes),
            dtype: self.dtype.as_deref().map(str::parse).transpose()?,
            resident_bytes: Bytes(self.resident_bytes),
            backward: self.backward,
            body: self.body.into_iter().map(|(name, operator)| Inner { name, operator }).collect(),
            caveat: self.caveat,
            in_place: self.in_place,
            session_bytes: Bytes(self.session_bytes),
            factors: self.factors.into_iter().map(Factor::into).collect(),
            kernel: self.kernel,
            role: self.role.as_deref().map(str::parse).transpose()?,
            ..graph::Detail::default()
        };
        Ok((detail != graph::Detail::default()).then(|| Arc::new(detail)))
    }
}

/// A `tensorlogic._records.Execution`.
#[derive(FromPyObject)]
pub struct Execution {
    runtime: String,
    writes: Vec<(u32, u32)>,
    holds: Option<Vec<Hold>>,
    skipped: Vec<u32>,
    holds_are_total: bool,
    qdq_groups: Vec<(u32, u32)>,
    workflow: Option<Workflow>,
}

#[derive(FromPyObject)]
struct Workflow {
    memory_bytes: Vec<u64>,
    cores: Vec<u32>,
}

impl Workflow {
    fn convert(self) -> graph::Workflow {
        let held = self.memory_bytes.into_iter().zip(0..).filter(|&(nbytes, _)| nbytes > 0);
        let hold = |(nbytes, at)| graph::Hold {
            node: NodeId(at),
            nbytes: Bytes(nbytes),
            until: Some(NodeId(at)),
        };
        graph::Workflow { holds: held.map(hold).collect(), cores: self.cores }
    }
}

#[derive(FromPyObject)]
struct Hold {
    node: u32,
    nbytes: u64,
    until: Option<u32>,
}

impl Execution {
    /// For a graph of this many nodes.
    pub fn convert(self, nodes: usize) -> tensorlogic_core::Result<graph::Execution> {
        let hold = |Hold { node, nbytes, until }| graph::Hold {
            node: NodeId(node),
            nbytes: Bytes(nbytes),
            until: until.map(NodeId),
        };
        Ok(graph::Execution {
            workflow: self.workflow.map(Workflow::convert),
            runtime: self.runtime.parse()?,
            writes: self.writes.into_iter().map(|(a, b)| (TensorId(a), TensorId(b))).collect(),
            qdq_groups: self.qdq_groups.into_iter().map(|(a, b)| (NodeId(a), NodeId(b))).collect(),
            pass: self.holds.map(|holds| graph::EagerPass {
                nodes: nodes as u32,
                is_total: self.holds_are_total,
                holds: holds.into_iter().map(hold).collect(),
                skipped: self.skipped.into_iter().map(NodeId).collect(),
            }),
        })
    }
}

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct TensorInfo {
    name: String,
    kind: &'static str,
    dtype: Option<&'static str>,
    shape: Option<Vec<u64>>,
    nbytes: Option<u64>,
    producer: Option<u32>,
}

impl TensorInfo {
    pub fn new(graph: &graph::Graph, tensor: TensorId) -> Self {
        Self {
            name: graph.tensor_name(tensor).into(),
            kind: graph.public_kind(tensor).name(),
            dtype: graph.dtype(tensor).map(DType::name),
            shape: graph.shape(tensor).map(Vec::from),
            nbytes: graph.nbytes(tensor).map(u64::from),
            producer: graph.producer(tensor).map(|node| node.0),
        }
    }
}

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct NodeInfo {
    name: String,
    operator: String,
    module: Option<String>,
    operands: Vec<u32>,
    results: Vec<u32>,
    members: Vec<u32>,
    spec: Option<String>,
}

impl NodeInfo {
    pub fn new(graph: &graph::Graph, node: NodeId) -> Self {
        Self {
            name: graph.node_name(node).into(),
            operator: graph.operator(node).into(),
            module: graph.module(node).map(String::from),
            operands: indices(graph.operands(node)),
            results: indices(graph.results(node)),
            members: graph.members(node).map(|member| member.0).collect(),
            spec: if let Op::Einsum(spec) = graph.op(node) { Some(spec.to_string()) } else { None },
        }
    }
}
