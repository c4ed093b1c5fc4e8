//! The limits on input. Each is far above real use, and is checked before anything is allocated.

use crate::units::Bytes;

/// The most nodes, and the most tensors, that a graph may have.
pub const MAX_NODES: usize = 100_000_000;
/// The most operands and order-only edges, over all nodes.
pub const MAX_EDGES: usize = 1_000_000_000;
pub const MAX_DEVICES: usize = 1024;
/// The most devices and types of device that a graph's explicit costs may name.
pub const MAX_COST_KEYS: usize = 2 * MAX_DEVICES;
/// NumPy's limits on the axes of an array, and on the operands of an einsum.
pub const MAX_RANK: usize = 64;
pub const MAX_OPERANDS: usize = 64;

/// The size, if the system would not give this process that much more memory.
///
/// A failed allocation aborts, so work whose tables can dwarf its input asks first. The pages are
/// never touched, so asking is quick.
pub fn unaffordable(bytes: usize) -> Option<Bytes> {
    let mut probe = Vec::<u8>::new();
    let is_refused = probe.try_reserve_exact(bytes).is_err();
    std::hint::black_box(probe);
    is_refused.then_some(Bytes(bytes as u64))
}
