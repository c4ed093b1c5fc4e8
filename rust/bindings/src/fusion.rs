//! Fusion, and the way back from a fused graph.

use pyo3::prelude::*;
use tensorlogic_core::fusion;
use tensorlogic_core::graph::{NodeId, Op};

use crate::convert::{Column, column, indices};
use crate::error::Result;
use crate::graph::Graph;
use crate::job::Job;
use crate::watch::watch_if_large;

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Fused {
    graph: Py<Graph>,
    ops_fused: usize,
    fusion_groups: usize,
    estimated_speedup: Option<f64>,
}

#[pyfunction]
pub fn fuse(
    py: Python,
    graph: &Graph,
    passes: Vec<String>,
    job: Option<&Job>,
    pins_only: bool,
) -> Result<Fused> {
    let graph = graph.snapshot(py)?;
    let passes = passes.iter().map(|name| Ok(name.parse()?)).collect::<Result<Vec<_>>>()?;
    let (fused, stats) = watch_if_large(py, &graph, |control| {
        fusion::fuse(&graph, &passes, job.map(|job| job.rules(pins_only)).transpose()?, control)
    })?;
    let fusion::Stats { ops_fused, fusion_groups, estimated_speedup } = stats;
    Ok(Fused {
        graph: Py::new(py, Graph::from(fused))?,
        ops_fused,
        fusion_groups,
        estimated_speedup,
    })
}

#[pyfunction]
pub fn fusion_groups(graph: &Graph) -> Vec<Vec<u32>> {
    graph.get().fusion_groups().iter().map(|group| indices(group)).collect()
}

/// The unfused graph, contracted by these groups.
#[pyfunction]
pub fn regroup(graph: &Graph, groups: Vec<Vec<u32>>) -> Result<Graph> {
    let groups: Vec<_> =
        groups.into_iter().map(|group| group.into_iter().map(NodeId).collect()).collect();
    Ok(graph.get().regrouped(&groups)?.into())
}

/// Per unfused node, the node that holds it; and the unfused nodes with producers first in each.
#[pyfunction]
pub fn fusion_map(py: Python, graph: &Graph) -> [Column; 2] {
    let graph = graph.get();
    let holders = graph.unfused().nodes().map(|member| graph.holder(member)).collect();
    let members = graph.nodes().flat_map(|node| graph.members(node)).collect();
    [holders, members].map(|nodes: Vec<_>| column(py, &nodes, |node| node.0))
}

/// One step of a node: an `einsum` with its spec, or a `map` or a `reduce` with its operation.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Instruction {
    kind: &'static str,
    op: String,
    axes: Vec<i64>,
    operands: Vec<u32>,
    result: u32,
    dtype: Option<&'static str>,
    shape: Option<Vec<u64>>,
}

#[pyfunction]
pub fn recipes(graph: &Graph) -> Result<Vec<Vec<Instruction>>> {
    let graph = graph.get();
    let row = |fusion::Instruction { op, operands, result }| {
        let (kind, text, axes) = match &op {
            Op::Einsum(spec) => ("einsum", spec.to_string(), Vec::new()),
            Op::Reduce(_, axes) => ("reduce", op.name().into(), axes.to_vec()),
            _ => ("map", op.name().into(), Vec::new()),
        };
        let (dtype, shape) =
            (graph.dtype(result).map(|d| d.name()), graph.shape(result).map(Vec::from));
        let operands = indices(&operands);
        Instruction { kind, op: text, axes, operands, result: result.0, dtype, shape }
    };
    let recipe = |node| Ok(fusion::recipe(&graph, node)?.into_iter().map(row).collect());
    graph.nodes().map(recipe).collect()
}
