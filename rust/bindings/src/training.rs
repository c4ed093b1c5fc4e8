//! Recipes for training.

use pyo3::prelude::*;
use tensorlogic_core::error;
use tensorlogic_core::model::DeviceId;
use tensorlogic_core::units::{Bytes, Nanos};
use tensorlogic_core::workload::training::{self, Parallelism, Recordings, Update};

use crate::cluster::Cluster;
use crate::error::Result;
use crate::watch::watch;

/// Each has the fields of the core's type, in order.
type Allocation = (u64, usize, Option<usize>, Option<usize>, bool, Option<usize>);
type Block = (Option<usize>, usize, [(usize, usize); 2], [u64; 2]);
type Weight = (u64, Option<u64>, Option<usize>, bool);

fn allocations(given: Vec<Allocation>) -> Vec<training::Allocation> {
    let convert = |(nbytes, first, last, owner, is_shared, accumulated_by): Allocation| {
        training::Allocation {
            nbytes: Bytes(nbytes),
            first,
            last,
            owner,
            is_shared,
            accumulated_by,
        }
    };
    given.into_iter().map(convert).collect()
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct MicroBatch(training::Recording);

#[pymethods]
impl MicroBatch {
    #[new]
    fn new(blocks: Vec<Block>, allocations: Vec<Allocation>) -> Result<Self> {
        let convert = |(layer, template, calls, times): Block| training::Block {
            layer,
            template,
            calls: calls.map(|(start, end)| start..end),
            times: times.map(Nanos),
        };
        let blocks: Vec<_> = blocks.into_iter().map(convert).collect();
        Ok(Self(training::Recording::new(&blocks, &self::allocations(allocations))?))
    }
}

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
#[derive(Clone)]
pub struct Span {
    block: Option<usize>,
    is_backward: bool,
    call: usize,
    time_ns: u64,
    weights: u64,
    activations: u64,
    gradients: u64,
    optimizer: u64,
}

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct TrainingPlan {
    checkpointed: Vec<usize>,
    step_ns: f64,
    spans: Vec<Span>,
    peak: Span,
    peak_bytes: u64,
    margin_bytes: u64,
    fits: bool,
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Training {
    cluster: Py<Cluster>,
    devices: Vec<DeviceId>,
    parallelism: Parallelism,
    weights: Vec<training::Weight>,
    update: Update,
}

#[pymethods]
impl Training {
    #[new]
    fn new(
        cluster: Py<Cluster>,
        devices: Vec<u32>,
        parallelism: &str,
        weights: Vec<Weight>,
        update: Vec<Allocation>,
        update_ns: u64,
    ) -> Result<Self> {
        if devices.is_empty() || devices.iter().any(|&at| at as usize >= cluster.get().0.len()) {
            return Err(error!(Placement, "Each rank needs a device of the cluster.").into());
        }
        let convert = |(nbytes, rows, layer, is_trained): Weight| training::Weight {
            nbytes: Bytes(nbytes),
            rows,
            layer,
            is_trained,
        };
        Ok(Self {
            cluster,
            devices: devices.into_iter().map(DeviceId).collect(),
            parallelism: parallelism.parse()?,
            weights: weights.into_iter().map(convert).collect(),
            update: Update::new(&allocations(update), Nanos(update_ns)),
        })
    }

    /// With these `layers` checkpointed. If they are `None`, the fastest choice that fits, if any.
    fn plan(
        &self,
        py: Python,
        plain: &MicroBatch,
        checkpointed: &MicroBatch,
        accumulation: u64,
        layers: Option<Vec<usize>>,
    ) -> Result<Option<TrainingPlan>> {
        let recordings = Recordings { plain: &plain.0, checkpointed: &checkpointed.0 };
        let training = training::Training {
            cluster: &self.cluster.get().0,
            devices: self.devices.clone(),
            parallelism: self.parallelism,
            accumulation: accumulation.max(1),
            weights: &self.weights,
            update: self.update,
        };
        let found = watch(py, None, |control| {
            let layers = match &layers {
                Some(given) => Some(given.clone()),
                None => training.best_checkpoints(recordings, control)?,
            };
            layers.map(|layers| training.evaluate(recordings, layers, control)).transpose()
        })?;
        let span = |own: &training::Span| Span {
            block: own.block,
            is_backward: own.is_backward,
            call: own.call,
            time_ns: own.time.0,
            weights: own.memory.weights.0,
            activations: own.memory.activations.0,
            gradients: own.memory.gradients.0,
            optimizer: own.memory.optimizer.0,
        };
        Ok(found.map(|plan| TrainingPlan {
            spans: plan.spans.iter().map(span).collect(),
            checkpointed: plan.checkpointed,
            step_ns: plan.step_ns,
            peak: span(&plan.spans[plan.peak]),
            peak_bytes: plan.peak_bytes.0,
            margin_bytes: plan.margin.0,
            fits: plan.fits,
        }))
    }
}
