//! The one plan type: where and when each node runs, and what that costs.

use crate::Stop;
use crate::graph::{PerNode, TensorId};
use crate::model::{Cluster, DeviceId, Mapping, PerDevice};
use crate::units::{Bytes, Nanos};

crate::named! {
    Objective, "objective", Placement:
    Latency = "latency",
    Throughput = "throughput",
    MinTransfer = "min-transfer",
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Transfer {
    pub tensor: TensorId,
    pub destination: DeviceId,
    pub source: DeviceId,
    pub start_ns: Nanos,
    pub time_ns: Nanos,
}

/// What a plan asks of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The time of its nodes.
    pub busy_ns: Nanos,
    /// That, plus the transfers it cannot overlap.
    pub load_ns: Nanos,
    pub resident_bytes: Bytes,
    pub peak_bytes: Bytes,
}

/// What a search says of its plan, beyond its being valid. The checker holds it to the promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claims {
    /// No plan that keeps the same constraints and promises has a lower value.
    pub lower_bound: u64,
    pub stopped: Stop,
    /// A promise that every device stays within its memory.
    pub fits: bool,
    /// A promise that the plan is a pipeline.
    pub contiguous: bool,
    /// A promise that no device's node time exceeds this.
    pub load_cap_ns: Option<Nanos>,
    /// How many nodes had to join a group because they lie between its members.
    pub absorbed: usize,
}

impl Claims {
    /// What can be said of any placement.
    pub const NONE: Self = Self {
        lower_bound: 0,
        stopped: Stop::Stalled,
        fits: false,
        contiguous: false,
        load_cap_ns: None,
        absorbed: 0,
    };
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub objective: Objective,
    pub claims: Claims,
    pub mapping: Mapping,
    /// Where each input and state in use lives, by ascending tensor.
    pub input_homes: Vec<(TensorId, DeviceId)>,
    /// Whether the peaks are those of the timeline, and not of the order's steps.
    pub peaks_in_time: bool,
    pub figures: Figures,
}

/// What follows from a plan's decisions. Its transfers may be many, and are listed on demand.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    /// In nanoseconds, or for a volume, in the graph's [`crate::model::VolumeUnit`].
    pub value: u64,
    pub latency_ns: Nanos,
    pub period_ns: Nanos,
    pub transfer_bytes: u128,
    pub start_ns: PerNode<Nanos>,
    pub finish_ns: PerNode<Nanos>,
    pub usage: PerDevice<Usage>,
}

impl Plan {
    /// With a bound that covers more kinds of plan than its own search tried.
    pub fn bounded_by(mut self, lower_bound: u64) -> Self {
        self.claims.lower_bound = lower_bound;
        self.claims.stopped = match self.claims.stopped {
            _ if self.figures.value == lower_bound => Stop::Proved,
            Stop::Proved => Stop::Stalled,
            other => other,
        };
        self
    }

    /// Whether the memory that is known stays within every device's capacity.
    pub fn is_within(&self, cluster: &Cluster) -> bool {
        let mut devices = self.figures.usage.iter().zip(&cluster.devices);
        devices.all(|(usage, device)| device.capacity.is_none_or(|bytes| usage.peak_bytes <= bytes))
    }
}
