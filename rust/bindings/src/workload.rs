//! Workloads of several phases.

use std::collections::HashMap;

use pyo3::prelude::*;
use tensorlogic_core::control::Control;
use tensorlogic_core::error;
use tensorlogic_core::model::{DeviceId, Group};
use tensorlogic_core::workload::{self, Offload, Phase, Workload};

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

fn device_ids(positions: Vec<u32>) -> Vec<DeviceId> {
    positions.into_iter().map(DeviceId).collect()
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct BlockMemory(workload::BlockMemory);

#[pymethods]
impl BlockMemory {
    #[new]
    fn new(
        weights: Vec<u64>,
        kv_cache: Vec<Vec<u64>>,
        activations: Vec<Vec<u64>>,
        devices: Vec<u32>,
        offload: Option<(u32, Vec<u64>)>,
    ) -> Result<Self> {
        let mut rows = kv_cache.iter().chain(&activations).chain(offload.iter().map(|own| &own.1));
        if weights.is_empty() || devices.is_empty() || rows.any(|row| row.len() != weights.len()) {
            return Err(error!(Graph, "There must be a device, and a size for each block.").into());
        }
        let offload = offload.map(|(host, staging)| Offload { host: DeviceId(host), staging });
        Ok(Self(workload::BlockMemory {
            weights,
            kv_cache,
            activations,
            devices: device_ids(devices),
            offload,
        }))
    }

    fn total(&self) -> MemoryUse {
        plain(&self.0.of(0..self.0.weights.len()))
    }

    fn fewest_offloaded(&self, cluster: &Cluster) -> Option<usize> {
        self.0.fewest_offloaded(&cluster.0)
    }

    fn holds(&self, cluster: &Cluster, devices: Vec<u32>, offloaded: usize) -> bool {
        self.0.holds(&cluster.0, &device_ids(devices), offloaded)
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

/// With each block on one device. `None` if nothing is found to fit.
#[pyfunction]
pub fn place_workload(
    py: Python,
    phases: Phases,
    memory: &BlockMemory,
    offloaded: usize,
) -> Result<Option<WorkloadPlan>> {
    planned(py, &phases, |workload, control| workload.place(&memory.0, offloaded, control))
}

/// With each block on one of the tensor-parallel `groups`. `None` if that does not fit.
#[pyfunction]
pub fn shard_workload(
    py: Python,
    phases: Phases,
    groups: Vec<Vec<u32>>,
    cuts: HashMap<String, u64>,
) -> Result<Option<WorkloadPlan>> {
    let groups: Vec<_> =
        groups.into_iter().map(|ranks| Group::new(vec![device_ids(ranks)])).collect();
    let cuts = cuts.into_iter().collect();
    planned(py, &phases, |workload, control| workload.shard(&groups, &cuts, control))
}

fn planned(
    py: Python,
    phases: &Phases,
    plan: impl Fn(&Workload, &Control) -> tensorlogic_core::Result<Option<workload::WorkloadPlan>>
    + Sync,
) -> Result<Option<WorkloadPlan>> {
    let workload = phases.iter().map(|(job, repeats, blocks)| Phase {
        job: job.get().get(),
        repeats: *repeats,
        blocks: blocks.clone().into(),
    });
    let workload = Workload(workload.collect());
    let found = watch(py, None, |control| plan(&workload, control))?;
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
