//! Workloads of several phases.

use pyo3::prelude::*;
use tensorlogic_core::error;
use tensorlogic_core::units::Bytes;
use tensorlogic_core::workload::{self, Phase, Workload};

use crate::cluster::Cluster;
use crate::error::Result;
use crate::job::Job;
use crate::plan::Plan;
use crate::watch::watch;

/// Weights, KV cache and activations.
type MemoryUse = (u64, u64, u64);
/// Each with its repeats, and the block of each node.
type Phases = Vec<(Py<Job>, f64, Vec<usize>)>;

fn plain(memory: &workload::MemoryUse) -> MemoryUse {
    (memory.weights.0, memory.kv_cache.0, memory.activations.0)
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct BlockMemory(workload::BlockMemory);

#[pymethods]
impl BlockMemory {
    #[new]
    fn new(weights: Vec<u64>, kv_cache: Vec<Vec<u64>>, activations: Vec<Vec<u64>>) -> Result<Self> {
        if weights.is_empty()
            || kv_cache.iter().chain(&activations).any(|row| row.len() != weights.len())
        {
            return Err(error!(Graph, "Every row needs a size for each block.").into());
        }
        Ok(Self(workload::BlockMemory { weights, kv_cache, activations }))
    }

    fn total(&self) -> MemoryUse {
        plain(&self.0.of(0..self.0.weights.len()))
    }

    fn fits(&self, cluster: &Cluster) -> bool {
        self.0.fits(&cluster.0)
    }

    fn fits_in_total(&self, cluster: &Cluster) -> bool {
        self.0.fits_in_total(&cluster.0)
    }

    /// The device that is short and its needs; the roomiest, and how many more of it would do.
    fn shortfall(&self, cluster: &Cluster) -> (u32, MemoryUse, u32, Option<usize>) {
        let found = self.0.shortfall(&cluster.0);
        (found.device.0, plain(&found.needs), found.roomiest.0, found.more_devices)
    }
}

#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct WorkloadPlan {
    plans: Vec<Py<Plan>>,
    total_ns: f64,
    memory: Vec<MemoryUse>,
    devices: Option<Vec<u32>>,
}

/// With each block on one device, or else sharded. `None` if nothing is found to fit.
#[pyfunction]
pub fn plan_workload(
    py: Python,
    phases: Phases,
    memory: &BlockMemory,
    shard: bool,
) -> Result<Option<WorkloadPlan>> {
    let workload = phases.iter().map(|(job, repeats, blocks)| Phase {
        job: job.get().get(),
        repeats: *repeats,
        blocks: blocks.clone().into(),
    });
    let (workload, memory) = (Workload(workload.collect()), &memory.0);
    let found = watch(py, None, |control| match shard {
        true => {
            let activations = memory.activations.iter().flatten().max();
            workload.shard(Bytes(activations.copied().unwrap_or(0)), control)
        }
        false => workload.place(memory, control),
    })?;
    let Some(found) = found else { return Ok(None) };
    let plans = phases.iter().zip(found.plans);
    let plans = plans.map(|(phase, plan)| Py::new(py, Plan::new(phase.0.clone_ref(py), plan)));
    Ok(Some(WorkloadPlan {
        plans: plans.collect::<PyResult<_>>()?,
        total_ns: found.total_ns,
        memory: found.memory.iter().map(plain).collect(),
        devices: found.devices.map(|devices| devices.iter().map(|device| device.0).collect()),
    }))
}
