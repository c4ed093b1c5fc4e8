//! Proving that an arena's live buffers do not overlap.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Checker;
use super::replay::Life;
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
/// recording checker has seen: both by step and on the timeline.
pub fn check_arenas(checker: Checker, arenas: &PerDevice<(Vec<TensorId>, Arena)>) -> Result<()> {
    let (mut lives, _) = checker.lives.unwrap_or_default();
    lives.retain(|life| !life.buffer.bytes.is_zero());
    lives.sort_by_key(|life| life.buffer.tensor);
    require!(
        arenas.len() == checker.cluster.len(),
        "The plan does not have an arena for every device."
    );
    for (device, (tensors, arena)) in arenas.entries() {
        let here = || lives.iter().filter(|life| life.buffer.device == device);
        require!(
            here().map(|life| &life.buffer.tensor).eq(tensors),
            "An arena does not list the tensors that its device holds."
        );
        let span = |life: &Life, start, stop| Buffer { start, stop, nbytes: life.buffer.bytes };
        let by_step = here().map(|life| span(life, life.steps.0 as i64, life.steps.1 as i64));
        let in_time = here().map(|life| span(life, life.times.0.0 as i64, life.times.1.0 as i64));
        check_arena(&by_step.collect_vec(), arena)?;
        check_arena(&in_time.collect_vec(), arena)?;
    }
    Ok(())
}
