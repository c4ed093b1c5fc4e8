//! What a plan costs. Each rule lives here once.
//!
//! | Rule | Module |
//! | --- | --- |
//! | How long a node takes on a device, and a tensor on a link | `times` |
//! | What a kernel attains of a device's rates | `roofline` |
//! | How long a group takes to exchange a tensor | `collectives` |
//! | What a runtime changes about one node, tensor or stage | `cost_model` |
//! | Where a tensor lives, what is sent, and a device's load | `sends` |
//! | What a weight occupies | `weights` |
//! | Where stages begin and end | `stages` |
//! | What waits for what, and how long a tensor lives | `lower` |
//! | When each action starts | `simulate` |
//! | How transfers share ports, and the times that follow under `workers` | `network`, `timetable` |
//! | What a device's memory holds, and when there is room | `memory`, `room` |
//! | Which devices form a group, and the layouts of its tensors | `mapping` |
//!
//! A [`Problem`] holds a graph, a cluster and solved constraints as flat tables. A [`Placement`] is
//! the decisions about it, which are lowered to a program of [`Action`]s and simulated.

mod block;
mod collectives;
mod cost_model;
mod demand;
mod figures;
mod hardware;
mod lower;
mod mapping;
mod memory;
mod network;
mod problem;
mod program;
mod roofline;
mod room;
mod sends;
mod simulate;
mod stages;
mod times;
mod timetable;
mod weights;

pub use block::{Block, Draft};
pub use collectives::{Collective, hops};
pub use cost_model::{CostModel, MAX_ARENA_FACTOR};
pub use demand::Demand;
pub use figures::Exchange;
pub use hardware::{Cluster, Device, DeviceId, DeviceSet, Link, PerDevice};
pub use mapping::{Group, Groups, Mapping, OpSharding, Role};
pub use memory::{Footprint, Ledger};
pub use network::Network;
pub use problem::{Flow, FlowId, PerFlow, PerTask, Placement, Problem, TaskId};
pub use program::{Action, Buffer, BufferId, Resource, Work};
pub use roofline::{Efficiency, Portion, Roofline};
pub use sends::Loads;
pub use simulate::{MemoryPolicy, Simulation};
pub use stages::{Stage, batches_in_flight};
pub use times::{TimeSource, Timer, VolumeUnit, node_times, transfer_time};
pub use timetable::{Dispatcher, State, Timetable};
pub use weights::{Residency, weight_holders};

/// The revision of these rules, which a plan file records. Raise it when a figure or a bound changes.
pub const COST_MODEL: u32 = 3;
