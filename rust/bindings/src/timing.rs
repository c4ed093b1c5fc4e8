//! Timing analysis. Its tables become arrays only when they are asked for.

use numpy::PyArray1;
use pyo3::prelude::*;
use tensorlogic_core::tables::Table;
use tensorlogic_core::{model, timing};

use crate::cluster::Cluster;
use crate::convert::{Column, column};
use crate::error::Result;
use crate::graph::Graph;

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Timing(timing::Timing);

impl Timing {
    fn per_node<T: Into<u64>>(&self, py: Python, of_step: impl Fn(u32) -> T) -> Column {
        let mut slots = Table::filled(self.0.cost.len(), 0);
        self.0.cost.ids().for_each(|step| slots[self.0.node(step)] = of_step(step).into() as i64);
        PyArray1::from_vec(py, slots.into()).unbind()
    }
}

#[pymethods]
impl Timing {
    #[new]
    fn new(py: Python, graph: &Graph, cluster: Option<&Cluster>) -> Result<Self> {
        let (graph, cluster) = (graph.snapshot(py)?, cluster.map(|cluster| &cluster.0));
        let times = py.detach(|| model::node_times(&graph, cluster))?;
        Ok(Self(py.detach(|| timing::Timing::new(graph, times))?))
    }

    fn critical_path_cost(&self) -> u64 {
        self.0.critical_path_cost.0
    }

    fn order(&self, py: Python) -> Column {
        column(py, py.detach(|| self.0.graph.order()), |node| node.0)
    }

    fn level(&self, py: Python) -> Column {
        self.per_node(py, |step| self.0.level[step])
    }

    fn level_widths(&self, py: Python) -> Column {
        column(py, &self.0.level_widths(), |&width| width)
    }

    fn cost(&self, py: Python) -> Column {
        self.per_node(py, |step| self.0.cost[step])
    }

    fn asap(&self, py: Python) -> Column {
        self.per_node(py, |step| self.0.asap(step))
    }

    fn alap(&self, py: Python) -> Column {
        self.per_node(py, |step| self.0.alap(step))
    }

    fn critical_path(&self, py: Python) -> Column {
        column(py, &py.detach(|| self.0.critical_path()), |node| node.0)
    }
}
