//! The graph as a pebble game: a node takes its results' bytes, and a buffer's last user frees it.

use itertools::Itertools;

use crate::graph::Snapshot;
use crate::memory::Liveness;
use crate::tables::{Lists, Table};
use crate::units::Bytes;

/// Nodes are steps of the canonical order. What is always live is left out.
pub struct Pebbles {
    pub before: Lists<u32, u32>,
    pub after: Lists<u32, u32>,
    /// Per node, the bytes that it allocates, and the buffers that it makes, reads or views.
    pub takes: Vec<Bytes>,
    pub uses: Lists<u32, u32>,
    /// Per buffer: its users, producer first; its size; and that again, or 0 for an output's.
    pub users: Lists<u32, u32>,
    pub bytes: Vec<Bytes>,
    pub freed: Vec<Bytes>,
}

impl Pebbles {
    pub fn new(graph: &Snapshot, liveness: &Liveness) -> Self {
        let (mut buffer_of, owners) =
            (Table::filled(graph.num_tensors(), None), graph.storage_owners());
        let (mut takes, mut uses, mut bytes) = (Vec::new(), Lists::default(), Vec::new());
        let mut used = Vec::new();
        for node in graph.walk() {
            let first = bytes.len();
            for &tensor in graph.results(node) {
                if !liveness.nbytes[tensor].is_zero() && !graph.is_static(tensor) {
                    buffer_of[tensor] = Some(bytes.len() as u32);
                    bytes.push(liveness.nbytes[tensor]);
                }
            }
            takes.push(bytes[first..].iter().copied().sum());
            used.extend(
                graph.operands(node).iter().filter_map(|&tensor| buffer_of[owners[tensor]]),
            );
            used.sort_unstable();
            uses.push(used.drain(..).dedup().chain(first as u32..bytes.len() as u32));
        }
        let mut freed = bytes.clone();
        let kept = graph.outputs().filter_map(|tensor| buffer_of[owners[tensor]]);
        kept.for_each(|buffer| freed[buffer as usize] = Bytes::ZERO);
        let before = graph.earlier();
        let (after, users) = (before.transpose(takes.len()), uses.transpose(bytes.len()));
        Self { before, after, takes, uses, users, bytes, freed }
    }

    pub fn len(&self) -> usize {
        self.takes.len()
    }

    /// The bytes that are live at each step of the order.
    pub fn curve(&self, order: &[u32]) -> Vec<Bytes> {
        let (mut users, mut live) = (self.uses.occurrences(self.bytes.len()), Bytes::ZERO);
        let step = |&node: &u32| {
            let during = live + self.takes[node as usize];
            live = during;
            for &buffer in &self.uses[node] {
                users[buffer] -= 1;
                live -= if users[buffer] == 0 { self.freed[buffer as usize] } else { Bytes::ZERO };
            }
            during
        };
        order.iter().map(step).collect()
    }
}
