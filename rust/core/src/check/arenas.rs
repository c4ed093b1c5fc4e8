//! Proving that an arena's live buffers do not overlap.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Checker;
use crate::Result;
use crate::graph::TensorId;
use crate::memory::arena::{Arena, Buffer};
use crate::model::PerDevice;

pub fn check_arena(buffers: &[Buffer], arena: &Arena) -> Result<()> {
    require!(arena.offsets.len() == buffers.len(), "The arena does not place every buffer.");
    require!(arena.lower_bound <= arena.arena_bytes, "The arena is smaller than its lower bound.");
    let real = buffers.iter().enumerate().filter(|(_, b)| b.start < b.stop && !b.nbytes.is_zero());
    let events = real.flat_map(|(index, b)| [(b.stop, false, index), (b.start, true, index)]);
    // The buffers that are live, by offset.
    let mut live = BTreeMap::new();
    for (_, starts, index) in events.sorted_unstable() {
        let low = arena.offsets[index];
        let high = low.saturating_add(buffers[index].nbytes);
        if !starts {
            live.remove(&low);
            continue;
        }
        require!(high <= arena.arena_bytes, "Buffer {index} ends past the arena, at {high}.");
        if let Some((_, &(end, other))) = live.range(..high).next_back() {
            require!(end <= low, "Buffers {other} and {index} overlap while both are live.");
        }
        live.insert(low, (high, index));
    }
    Ok(())
}

/// Checks that each device's arena holds, for the tensors listed with it, every buffer that a
/// recording checker has seen.
pub fn check_arenas(
    mut checker: Checker,
    arenas: &PerDevice<(Vec<TensorId>, Arena)>,
) -> Result<()> {
    let left = std::mem::take(&mut checker.buffers);
    left.iter().flatten().for_each(|&held| checker.record(held));
    let needed = checker.freed.unwrap_or_default();
    require!(arenas.len() == needed.len(), "The plan does not have an arena for every device.");
    for (needed, (tensors, arena)) in needed.iter().zip(arenas) {
        let needed = needed.iter().sorted_by_key(|lifetime| lifetime.tensor);
        let (expected, buffers): (Vec<_>, Vec<_>) = needed.map(|l| (l.tensor, l.span)).unzip();
        require!(*tensors == expected, "An arena does not list the tensors that its device holds.");
        check_arena(&buffers, arena)?;
    }
    Ok(())
}
