//! The enums that cross the boundary. Each variant has the name that users and files spell it by.

use pyo3::prelude::*;
use pyo3::types::PyType;
use tensorlogic_core::{self as core, error};

use crate::error::Result;

macro_rules! named {
    ($name:ident, $what:literal: $($variant:ident = $text:literal),* $(,)?) => {
        #[pyclass(frozen, eq, hash, from_py_object, module = "tensorlogic._core")]
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub enum $name {
            $($variant),*
        }

        #[pymethods]
        impl $name {
            #[classmethod]
            fn parse(_class: &Bound<PyType>, text: &str) -> Result<Self> {
                $(if text.eq_ignore_ascii_case($text) {
                    return Ok(Self::$variant);
                })*
                let known = [$($text),*].join(", ");
                Err(error!(Placement, "Unknown {} '{text}'. Use one of: {known}.", $what).into())
            }

            #[getter]
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant => $text),*
                }
            }
        }
    };
}

/// As `named!`, for an enum that the core has too.
macro_rules! mirror {
    ($core:ty as $name:ident, $what:literal: $($variant:ident = $text:literal),* $(,)?) => {
        named!($name, $what: $($variant = $text),*);

        impl From<$core> for $name {
            fn from(value: $core) -> Self {
                type Core = $core;
                match value {
                    $(Core::$variant => Self::$variant),*
                }
            }
        }

        impl From<$name> for $core {
            fn from(value: $name) -> Self {
                match value {
                    $($name::$variant => Self::$variant),*
                }
            }
        }
    };
}

/// The names of the runtimes.
#[pyfunction]
pub fn runtimes() -> Vec<&'static str> {
    core::runtime::Runtime::ALL.iter().map(|runtime| runtime.name).collect()
}

named!(Strategy, "strategy":
    Single = "single",
    RoundRobin = "round-robin",
    CostBased = "cost-based",
    MinTransfer = "min-transfer",
    Latency = "latency",
    Throughput = "throughput",
);
mirror!(core::plan::Objective as Objective, "objective":
    Latency = "latency",
    Throughput = "throughput",
    MinTransfer = "min-transfer",
);
mirror!(core::Stop as Stop, "reason for stopping":
    Proved = "proved",
    Budget = "budget",
    Stalled = "stalled",
);
mirror!(core::model::VolumeUnit as VolumeUnit, "unit":
    Bytes = "bytes",
    Nanos = "ns",
    Transfers = "transfers",
);
mirror!(core::fusion::Pass as Pass, "fusion pass":
    Elementwise = "elementwise",
    MapReduce = "map-reduce",
    Einsum = "einsum",
);
mirror!(core::model::TimeSource as TimeSource, "source of times":
    Given = "given",
    Measured = "measured",
    Fitted = "fitted",
    Inferred = "inferred",
);
mirror!(core::model::Collective as Collective, "collective":
    AllReduce = "all_reduce",
    AllGather = "all_gather",
    ReduceScatter = "reduce_scatter",
    AllToAll = "all_to_all",
);
