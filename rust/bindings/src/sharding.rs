//! A sharded plan's layouts and collectives, for what runs it and for reports.

use pyo3::prelude::*;
use tensorlogic_core::graph::{self, Graph, NodeId};
use tensorlogic_core::model::Group;

/// Replicated, a partial sum, or sharded along `axis`. That is seen as `outer` × units × the rest, and each
/// rank's run of the units stops at its entry of `ends`.
#[pyclass(frozen, eq, get_all, module = "tensorlogic._core")]
#[derive(PartialEq)]
pub struct Layout {
    is_partial: bool,
    axis: Option<u32>,
    outer: u64,
    ends: Vec<u64>,
}

#[pymethods]
impl Layout {
    /// A replicated tensor.
    #[new]
    pub fn new() -> Self {
        Self::from(&graph::Layout::Replicate)
    }
}

impl From<&graph::Layout> for Layout {
    fn from(layout: &graph::Layout) -> Self {
        match layout {
            graph::Layout::Shard(axis, split) => Self {
                is_partial: false,
                axis: Some(*axis),
                outer: split.outer,
                ends: split.ends.to_vec(),
            },
            _ => Self {
                is_partial: *layout == graph::Layout::Partial,
                axis: None,
                outer: 1,
                ends: Vec::new(),
            },
        }
    }
}

/// A node that is cut: the name of the factor, and how much of that each rank takes.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Division {
    node: u32,
    factor: String,
    shares: Vec<u64>,
    /// Whether it is a product, or reads a matrix of weights.
    is_major: bool,
}

impl Division {
    pub fn all(graph: &Graph, group: &Group) -> Vec<Self> {
        let division = |(&node, way): (&NodeId, &tensorlogic_core::model::OpSharding)| {
            let (split, factor) =
                (way.split.as_ref()?, graph.factors(node).swap_remove(way.factor));
            let share = |rank| (split.share(rank) * factor.extent as f64).round() as u64;
            let shares = (0..split.ends.len()).map(share).collect();
            let is_major = !graph.is_free(node)
                && (graph.kernel(node).kind.is_product() || graph.operator(node) == "embedding");
            Some(Self { node: node.0, factor: factor.name, shares, is_major })
        };
        group.ops.iter().filter_map(division).collect()
    }
}

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Exchange {
    pub kind: &'static str,
    pub tensor: u32,
    /// A position among the plan's stages.
    pub stage: usize,
    pub nbytes: u64,
    pub start_ns: u64,
    pub time_ns: u64,
}

/// A cost for each combination of these variables' choices. The last counts fastest.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct LayoutTerm {
    pub variables: Vec<usize>,
    pub costs: Vec<f64>,
}
