//! Runtimes: what executes a plan. The same placement costs differently under each.
//!
//! A runtime is plain data, which the cost model, the lowering and the checker read. To add one,
//! write a constant here and list it in [`Runtime::ALL`].

use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::units::Nanos;
use crate::{Error, Result, error};

/// When nodes start, and what a transfer occupies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    /// A node starts when its operands arrive, and links are not contended.
    Dataflow,
    /// As `Dataflow`, but transfers share the ports of their two ends, and their bus.
    Workers,
    /// A stage starts when all its inputs are there, and hands over its outputs when it ends.
    /// Each stage is a model of its own, with its own weights and arena.
    Stages,
    /// Kernels run in the order of the program, and a copy holds up both of its ends.
    ProgramOrder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Runtime {
    /// What users and files call it.
    pub name: &'static str,
    pub schedule: Schedule,
    /// Whether Python issues each kernel from the host.
    pub is_eager: bool,
    /// Whether tensors live for as long as the model's own code was seen to hold them.
    pub has_python_lifetimes: bool,
    /// Whether elementwise nodes are fused with each other and into reductions.
    pub fuses: bool,
    /// The longest that a fused kernel's launch takes, whatever the device.
    pub max_launch: Nanos,
    /// What each stage adds on a real device.
    pub stage_overhead: Nanos,
}

impl Runtime {
    pub const ALL: &[Self] =
        &[Self::DATAFLOW, Self::WORKERS, Self::STAGES, Self::EAGER, Self::COMPILED];

    /// The model of the scheduling literature.
    pub const DATAFLOW: Self = Self {
        name: "dataflow",
        schedule: Schedule::Dataflow,
        is_eager: false,
        has_python_lifetimes: false,
        fuses: false,
        max_launch: Nanos::MAX,
        stage_overhead: Nanos::ZERO,
    };

    /// Dask, Ray and workflow engines.
    pub const WORKERS: Self =
        Self { name: "workers", schedule: Schedule::Workers, ..Self::DATAFLOW };

    /// ONNX Runtime sessions. A stage wakes a thread, calls in from Python, and has cold caches.
    pub const STAGES: Self = Self {
        name: "stages",
        schedule: Schedule::Stages,
        stage_overhead: Nanos(250_000),
        ..Self::DATAFLOW
    };

    /// PyTorch, one operator at a time.
    pub const EAGER: Self = Self {
        name: "eager",
        schedule: Schedule::ProgramOrder,
        is_eager: true,
        has_python_lifetimes: true,
        ..Self::DATAFLOW
    };

    /// `torch.compile` with CUDA graphs. The launch is the gap between two kernels of a graph, as
    /// NVIDIA's "Getting Started with CUDA Graphs" measures it, rounded up.
    pub const COMPILED: Self = Self {
        name: "compiled",
        schedule: Schedule::ProgramOrder,
        fuses: true,
        max_launch: Nanos(1_000),
        ..Self::DATAFLOW
    };

    /// The runtime of a sharded plan. Each rank runs a script in program order, which frees every
    /// tensor at its last use.
    pub fn sharded(self) -> Self {
        Self { schedule: Schedule::ProgramOrder, has_python_lifetimes: false, ..self }
    }

    /// Whether a node starts when its operands arrive, and a tensor leaves when it is made.
    pub fn is_dataflow(&self) -> bool {
        matches!(self.schedule, Schedule::Dataflow | Schedule::Workers)
    }

    pub fn has_ports(&self) -> bool {
        self.schedule == Schedule::Workers
    }

    pub fn runs_stages(&self) -> bool {
        self.schedule == Schedule::Stages
    }

    pub fn keeps_program_order(&self) -> bool {
        self.schedule == Schedule::ProgramOrder
    }
}

impl Default for Runtime {
    fn default() -> Self {
        Self::DATAFLOW
    }
}

impl FromStr for Runtime {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|runtime| text.eq_ignore_ascii_case(runtime.name));
        found.copied().ok_or_else(|| {
            let known = Self::ALL.iter().map(|runtime| runtime.name).join(", ");
            error!(Placement, "Unknown runtime '{text}'. Use one of: {known}.")
        })
    }
}

impl Serialize for Runtime {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for Runtime {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
