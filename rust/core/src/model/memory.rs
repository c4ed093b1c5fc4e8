//! A device's memory, as a program takes and releases it: by step, and on the timeline.
//!
//! Its allocator serves the program in order, so nothing is released before all that was asked for
//! earlier has been given. The timeline therefore never holds less than the steps do.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::graph::TensorId;
use crate::tables::sort_by_key;
use crate::units::{Bytes, Nanos};

/// The memory of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub resident: Bytes,
    /// The most that its buffers take at once, those of other batches in flight included.
    pub activations: Bytes,
}

impl Footprint {
    pub fn peak(self) -> Bytes {
        self.resident + self.activations
    }
}

/// Memory that is taken, or with a negative size released.
#[derive(Clone, Copy)]
pub struct Change {
    pub time: Nanos,
    pub bytes: i64,
    pub tensor: Option<TensorId>,
}

#[derive(Clone, Default)]
pub struct Ledger {
    /// By step. What is `retained` is among what is used.
    used: Bytes,
    retained: Bytes,
    pub(super) peak: Bytes,
    latest: Nanos,
    /// If they are being recorded, in the order of the program.
    changes: Option<Vec<Change>>,
    room: Option<Room>,
}

/// A limit that makes producers wait.
#[derive(Clone, Default)]
struct Room {
    limit: Bytes,
    /// What the program has freed, but may not have been released yet, and when it will be.
    draining: BinaryHeap<Reverse<(Nanos, Bytes)>>,
    undrained: Bytes,
    /// Memory that was released at this time has been given out again.
    reused_at: Nanos,
}

impl Ledger {
    pub(super) fn recording(limit: Option<Bytes>) -> Self {
        let room = limit.map(|limit| Room { limit, ..Room::default() });
        Self { changes: Some(Vec::new()), room, ..Self::default() }
    }

    /// Asks for memory, and returns when there is room for it. [`Self::given`] must follow.
    #[inline]
    pub(super) fn ask(&mut self, bytes: Bytes) -> Nanos {
        self.used += bytes;
        self.peak = self.peak.max(self.used);
        let Some(room) = self.room.as_mut().filter(|_| !bytes.is_zero()) else {
            return Nanos::ZERO;
        };
        while self.used + room.undrained > room.limit
            && let Some(Reverse((time, freed))) = room.draining.pop()
        {
            (room.reused_at, room.undrained) = (room.reused_at.max(time), room.undrained - freed);
        }
        room.reused_at
    }

    #[inline]
    pub(super) fn given(&mut self, time: Nanos, bytes: Bytes, tensor: Option<TensorId>) {
        if let Some(changes) = self.changes.as_mut().filter(|_| !bytes.is_zero()) {
            self.latest = self.latest.max(time);
            changes.push(Change { time, bytes: bytes.0 as i64, tensor });
        }
    }

    #[inline]
    pub(super) fn release(&mut self, last_use: Nanos, bytes: Bytes, tensor: Option<TensorId>) {
        self.used -= bytes;
        if let Some(changes) = self.changes.as_mut().filter(|_| !bytes.is_zero()) {
            let time = last_use.max(self.latest);
            changes.push(Change { time, bytes: -(bytes.0 as i64), tensor });
            if let Some(room) = &mut self.room {
                room.draining.push(Reverse((time, bytes)));
                room.undrained += bytes;
            }
        }
    }

    /// A stage has ended. It keeps, for its next batch, all the memory that it ever took.
    pub(super) fn retain(&mut self, time: Nanos) {
        let idle = self.peak - self.used;
        (self.used, self.retained) = (self.peak, self.retained + idle);
        self.given(time, idle, None);
    }

    /// The program has ended. What is left of this batch is held for `others` too, and the runtime
    /// holds some `slack` throughout.
    pub(super) fn queue(&mut self, others: u64, slack: Bytes) {
        let queued = (self.used - self.retained) * others + slack;
        self.peak += queued;
        if let Some(changes) = &mut self.changes {
            changes.insert(0, Change { time: Nanos::ZERO, bytes: queued.0 as i64, tensor: None });
        }
    }

    /// What was recorded, by time. Ties stay in the order of the program.
    pub fn timeline(&mut self) -> &[Change] {
        let changes = self.changes.get_or_insert_default();
        sort_by_key(changes, |change| change.time.0);
        changes
    }

    pub(super) fn peak_in_time(&mut self) -> Bytes {
        let levels = self.timeline().iter().scan(0, |live, change| {
            *live += change.bytes;
            Some(*live)
        });
        Bytes(levels.max().unwrap_or(0) as u64)
    }
}
