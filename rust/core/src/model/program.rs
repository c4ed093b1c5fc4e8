//! A *program*: all that really runs under a plan, as a stream of actions.
//!
//! Nothing is left implicit. An action names the resources that it occupies and the buffers that it
//! makes, reads, writes and frees, so the simulator needs to know nothing about graphs or runtimes,
//! and the checker can follow each value from where it is made to where it is read.
//!
//! The stream is in an order that can run: whatever an action waits for comes before it. It is made
//! a [`Block`](super::Block) at a time and never stored, and a freed buffer's id is used again, so a
//! pass over it keeps only what is live.

use super::{Cluster, Collective, DeviceId};
use crate::graph::{Layout, NodeId, TensorId};
use crate::tables::id;
use crate::units::{Bytes, Nanos};

id!(BufferId);

/// A place for one tensor on one device. In a tensor-parallel group it is the leader's part, and
/// the other ranks take theirs through [`Action::takes`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    pub id: BufferId,
    pub tensor: TensorId,
    pub device: DeviceId,
    pub bytes: Bytes,
    /// A view lies within another buffer, and has no bytes of its own.
    pub within: Option<BufferId>,
}

/// A device here stands for its whole group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Work {
    /// The batch arrives: this writes the inputs.
    #[default]
    Start,
    /// Under the `stages` runtime: a stage takes its inputs, and later hands over its outputs.
    Open(DeviceId),
    Close(DeviceId),
    Compute(NodeId, DeviceId),
    Collective(Collective, TensorId, DeviceId),
    Send {
        tensor: TensorId,
        source: DeviceId,
        destination: DeviceId,
    },
}

/// What actions compete for. Ports and buses are shared under `workers`. Otherwise each does one
/// thing at a time, in the order of the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Device(DeviceId),
    /// The link between two devices, the lower first.
    Link(DeviceId, DeviceId),
    /// What several links share.
    Bus(u32),
    /// The two directions of a device's port.
    Out(DeviceId),
    In(DeviceId),
    /// The thread that issues eager kernels.
    Host,
}

impl Resource {
    /// What a transfer between the two devices occupies.
    pub fn link(cluster: &Cluster, a: DeviceId, b: DeviceId) -> Self {
        cluster.links[cluster.link(a, b)].bus.map_or(Self::Link(a.min(b), a.max(b)), Self::Bus)
    }
}

/// It starts once it is issued, its resources are free, its `reads` are written, and the nodes `after` are done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Action<'a> {
    pub work: Work,
    pub time: Nanos,
    /// The host's time to issue it. The host then goes on to the next action without waiting.
    pub issue: Nanos,
    pub resources: &'a [Resource],
    pub after: &'a [NodeId],
    /// Allocated as it starts.
    pub makes: &'a [Buffer],
    /// The layouts of those that are not replicated.
    pub layouts: &'a [(BufferId, Layout)],
    pub reads: &'a [BufferId],
    pub writes: &'a [BufferId],
    /// Not read, but kept until it ends.
    pub keeps: &'a [BufferId],
    /// Released as it ends.
    pub frees: &'a [BufferId],
    /// Memory that no one tensor stands for: taken as it starts, and given back as it ends.
    pub takes: &'a [(DeviceId, Bytes)],
    pub returns: &'a [(DeviceId, Bytes)],
}
