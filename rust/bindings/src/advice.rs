//! The patterns behind the advice, and totals by module.

use pyo3::prelude::*;
use tensorlogic_core::explain::advice;
use tensorlogic_core::model::DeviceId;
use tensorlogic_core::units::Nanos;

use crate::convert::{Ints, ids, indices};
use crate::error::Result;
use crate::graph::Graph;

#[pyfunction]
pub fn layout_changes(py: Python, graph: &Graph) -> Result<(Vec<u32>, f64)> {
    let graph = graph.get();
    let (nodes, share) = py.detach(|| advice::layout_changes(&graph))?;
    Ok((indices(&nodes), share))
}

/// The nodes of unstable exponentials; those of long 16-bit sums, and the most terms in one.
#[pyfunction]
pub fn numerical_risks(py: Python, graph: &Graph) -> (Vec<u32>, Vec<u32>, u64) {
    let graph = graph.get();
    py.detach(|| {
        let (sums, terms) = advice::long_half_sums(&graph);
        (indices(&advice::unstable_exponentials(&graph)), indices(&sums), terms)
    })
}

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Module {
    name: String,
    cost: u128,
    nodes: usize,
}

#[pyfunction]
pub fn heaviest_modules(graph: &Graph, costs: Ints, most: usize) -> Result<Vec<Module>> {
    let costs: Vec<_> = costs.as_slice()?.iter().map(|&cost| Nanos(cost as u64)).collect();
    let modules = advice::heaviest_modules(&graph.get(), &costs, most).into_iter();
    Ok(modules.map(|(name, cost, nodes)| Module { name, cost, nodes }).collect())
}

#[pyfunction]
pub fn module_devices(graph: &Graph, assignment: Ints) -> Result<Vec<(String, Vec<u32>)>> {
    let modules =
        advice::module_devices(&graph.get(), &ids(&assignment, "the assignment", DeviceId)?.into());
    Ok(modules.into_iter().map(|(module, devices)| (module, Vec::from_iter(devices))).collect())
}
