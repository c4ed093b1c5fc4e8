//! Memory analysis, ordering and allocation.

use pyo3::prelude::*;
use tensorlogic_core::graph::NodeId;
use tensorlogic_core::memory::arena::{self, Buffer};
use tensorlogic_core::memory::{self, order};
use tensorlogic_core::{check, error, units::Bytes};

use crate::convert::{Column, Ints, column, ids};
use crate::error::Result;
use crate::graph::Graph;
use crate::watch::watch;

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Liveness {
    peak_bytes: u64,
    total_bytes: u64,
    weight_bytes: u64,
    input_bytes: u64,
    /// Per step.
    order: Column,
    live_bytes: Column,
    /// Per tensor.
    nbytes: Column,
    first_step: Column,
    last_step: Column,
}

#[pymethods]
impl Liveness {
    #[new]
    fn new(py: Python, graph: &Graph, order: Option<Ints>) -> Result<Self> {
        let graph = graph.snapshot(py)?;
        let given = order.map(|order| ids(&order, "the order", NodeId)).transpose()?;
        let order = given.as_deref().unwrap_or(graph.order());
        let found = py.detach(|| {
            given.as_ref().map(|order| check::check_steps(&graph, order)).transpose()?;
            memory::Liveness::new(&graph, order)
        })?;
        Ok(Self {
            peak_bytes: found.peak_bytes().0,
            total_bytes: found.total_bytes.0,
            weight_bytes: found.weight_bytes.0,
            input_bytes: found.input_bytes.0,
            order: column(py, order, |node| node.0),
            live_bytes: column(py, &found.live_bytes, |&bytes| bytes),
            nbytes: column(py, &found.nbytes, |&bytes| bytes),
            first_step: column(py, &found.spans, |span| span.0),
            last_step: column(py, &found.spans, |span| span.1),
        })
    }
}

/// An order, its peak, and a bound on every order's.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Frugal {
    order: Column,
    peak_bytes: u64,
    lower_bound: u64,
}

#[pyfunction]
pub fn memory_order(py: Python, graph: &Graph, effort: f64) -> Result<Frugal> {
    let (graph, steps) = (graph.snapshot(py)?, (order::STEPS as f64 * effort) as usize);
    let found = watch(py, None, |control| order::search(&graph, steps, control))?;
    let order = column(py, &found.order, |node| node.0);
    Ok(Frugal { order, peak_bytes: found.peak_bytes.0, lower_bound: found.lower_bound.0 })
}

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Arena {
    offsets: Column,
    arena_bytes: u64,
    lower_bound: u64,
}

impl Arena {
    pub fn new(py: Python, arena: &arena::Arena) -> Self {
        let offsets = column(py, &arena.offsets, |&offset| offset);
        Self { offsets, arena_bytes: arena.arena_bytes.0, lower_bound: arena.lower_bound.0 }
    }
}

#[pyfunction]
pub fn allocate<'py>(
    py: Python<'py>,
    columns: [Ints<'py>; 3],
    capacity: Option<u64>,
    alignment: u64,
) -> Result<Arena> {
    let [start, stop, nbytes] =
        [columns[0].as_slice()?, columns[1].as_slice()?, columns[2].as_slice()?];
    let buffer = |((&start, &stop), &nbytes): ((&i64, &i64), &i64)| {
        let nbytes = nbytes
            .try_into()
            .map_err(|_| error!(Graph, "nbytes must not be negative, but holds {nbytes}."))?;
        Ok(Buffer { start, stop, nbytes: Bytes(nbytes) })
    };
    let buffers: Vec<_> = start.iter().zip(stop).zip(nbytes).map(buffer).collect::<Result<_>>()?;
    let (capacity, alignment) = (capacity.map(Bytes), Bytes(alignment));
    let arena = watch(py, None, |control| arena::allocate(&buffers, capacity, alignment, control))?;
    py.detach(|| check::check_arena(&buffers, &arena))?;
    Ok(Arena::new(py, &arena))
}
