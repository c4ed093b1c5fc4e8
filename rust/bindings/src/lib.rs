//! The native module `tensorlogic._core`: conversions and errors, and nothing else.

mod advice;
mod cluster;
mod convert;
mod domains;
mod error;
mod evaluate;
mod fusion;
mod graph;
mod job;
mod language;
mod memory;
mod plan;
mod records;
mod serving;
mod sharding;
mod timing;
mod training;
mod watch;
mod workload;

use pyo3::prelude::*;

/// One pass over a large graph frees its tables for the next. The system's allocator gives such
/// blocks back at once, and faulting them in again costs as much as the pass.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
mod _core {
    use super::*;

    #[pymodule_export]
    const MAX_DEVICES: usize = tensorlogic_core::limits::MAX_DEVICES;
    #[pymodule_export]
    const COST_MODEL: u32 = tensorlogic_core::model::COST_MODEL;
    #[pymodule_export]
    const MAX_ARENA_FACTOR: f64 = tensorlogic_core::model::MAX_ARENA_FACTOR;
    #[pymodule_export]
    const TIE_MARGIN: f64 = tensorlogic_core::search::TIE_MARGIN;
    #[pymodule_export]
    const ALLOCATOR_MARGIN: f64 = tensorlogic_core::workload::training::MARGIN;
    #[pymodule_export]
    const MAX_NODES: usize = tensorlogic_core::limits::MAX_NODES;
    #[pymodule_export]
    const MAX_EDGES: usize = tensorlogic_core::limits::MAX_EDGES;

    #[pymodule_export]
    use crate::{
        advice::{Module, heaviest_modules, layout_changes, module_devices, numerical_risks},
        cluster::{Cluster, Constraints},
        convert::{format_bytes, suggest},
        domains::{Config, DeviceDomains, Planned, default_device, join_devices},
        evaluate::{einsum_flops, einsum_path, run_kernel},
        fusion::{Fused, Instruction, fuse, fusion_groups, fusion_map, recipes, regroup},
        graph::{Graph, Source},
        job::{Choices, Job, runtime_for, runtimes},
        language::{Expr, Type},
        memory::{Arena, Frugal, Liveness, allocate, memory_order},
        plan::{
            Accuracy, Bottleneck, Claims, NetworkLoad, Plan, SingleDeviceBaseline, Transfers,
            Usage, batches_in_flight,
        },
        records::{NodeInfo, TensorInfo},
        serving::Scheduler,
        sharding::{Division, Exchange, Layout, LayoutTerm},
        timing::Timing,
        training::{MicroBatch, Span, Training, TrainingPlan},
        workload::{BlockMemory, WorkloadPlan, place_workload, shard_workload},
    };

    /// The module is private, and its stub would have to repeat the list.
    #[pymodule_init]
    fn drop_export_list(module: &Bound<PyModule>) -> PyResult<()> {
        module.delattr("__all__")
    }
}
