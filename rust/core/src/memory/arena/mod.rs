//! Offsets in one arena, such that buffers that are live together do not overlap.
//!
//! First fit, largest first, usually ends near the live peak. While a gap remains, it is tried
//! with more and more weight on lifetimes, and then a small problem gets a complete search.

mod first_fit;
mod skyline;

use std::cmp::Reverse;

use itertools::Itertools;

use crate::control::Control;
use crate::units::{Bytes, checked_sum};
use crate::{Result, Stop, bail};
use skyline::{Outcome, Skyline};

/// Live from `start` up to, but not including, `stop`.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub start: i64,
    pub stop: i64,
    pub nbytes: Bytes,
}

#[derive(Clone, Debug)]
pub struct Arena {
    pub offsets: Vec<Bytes>,
    pub arena_bytes: Bytes,
    pub lower_bound: Bytes,
}

/// A buffer's padded size, over the sections of time in which it is live.
#[derive(Clone, Copy)]
struct Item {
    first: usize,
    end: usize,
    size: u64,
}

/// Only the moments at which no more can become live matter, so each of those is a section.
fn sections(buffers: &[Buffer], alignment: u64) -> (Vec<Item>, usize) {
    let item = |b: &Buffer| Item { first: 0, end: 0, size: b.nbytes.0.next_multiple_of(alignment) };
    let mut items = buffers.iter().map(item).collect_vec();
    let events =
        buffers.iter().zip(0..).flat_map(|(b, i)| [(b.stop, false, i), (b.start, true, i)]);
    let (mut count, mut is_rising) = (0, false);
    for (_, starts, index) in events.sorted_unstable() {
        count += usize::from(is_rising && !starts);
        is_rising = starts;
        let item: &mut Item = &mut items[index];
        *(if starts { &mut item.first } else { &mut item.end }) = count;
    }
    (items, count)
}

/// Per section, the sizes of the items that are live in it.
fn loads(items: impl Iterator<Item = Item>, sections: usize) -> Vec<u64> {
    let mut loads: Vec<u64> = vec![0; sections + 1];
    for Item { first, end, size } in items {
        (loads[first], loads[end]) =
            (loads[first].wrapping_add(size), loads[end].wrapping_sub(size));
    }
    (1..sections).for_each(|at| loads[at] = loads[at].wrapping_add(loads[at - 1]));
    loads.truncate(sections);
    loads
}

/// The least arena that is found. With a `capacity`, the search ends as soon as that is met.
pub fn allocate(
    buffers: &[Buffer],
    capacity: Option<Bytes>,
    Bytes(alignment): Bytes,
    control: &Control,
) -> Result<Arena> {
    // Packing knows only sizes and offsets, so it works on plain numbers.
    let capacity = capacity.map(u64::from);
    if let Some((index, buffer)) = buffers.iter().find_position(|b| b.stop < b.start) {
        let Buffer { start, stop, .. } = buffer;
        bail!(Graph, "Buffer {index} stops at {stop}, before it starts at {start}. Swap the two.");
    } else if alignment == 0 {
        bail!(Graph, "The alignment must be 1 or more.");
    }
    checked_sum(
        buffers.iter().flat_map(|b| [b.nbytes.0, alignment - 1]),
        "The buffers' total size",
    )?;
    let is_real = |buffer: &Buffer| buffer.start < buffer.stop && buffer.nbytes.0 > 0;
    let real = buffers.iter().copied().filter(is_real).collect_vec();
    let (items, count) = sections(&real, alignment);
    let peak =
        |items: &mut dyn Iterator<Item = Item>| loads(items, count).into_iter().max().unwrap_or(0);
    let padded_peak = peak(&mut items.iter().copied());
    let live_peak =
        peak(&mut items.iter().zip(&real).map(|(&item, b)| Item { size: b.nbytes.0, ..item }));
    if let Some(capacity) = capacity.filter(|&capacity| capacity < live_peak) {
        bail!(
            DoesNotFit(Stop::Proved),
            "{live_peak} bytes ({}) are live at once, which is {} bytes over the capacity of {capacity}.",
            Bytes(live_peak),
            live_peak - capacity
        );
    }

    let mut packer = Packer {
        buffers: &real,
        items: &items,
        sections: count,
        control,
        best: (u64::MAX, vec![]),
    };
    let goal = capacity.unwrap_or(padded_peak);
    packer.pack_greedily(goal);
    let impossible = packer.search(padded_peak, capacity);
    packer.put_padding_on_top(capacity.unwrap_or(live_peak));
    control.check()?;
    // The buffer on top needs no padding.
    let padding =
        items.iter().zip(&real).map(|(item, b)| item.size - b.nbytes.0).max().unwrap_or(0);
    let lower_bound = live_peak.max(impossible.max(padded_peak).saturating_sub(padding));
    let (arena_bytes, placed) = packer.best;
    if let Some(capacity) = capacity.filter(|&capacity| capacity < arena_bytes) {
        let (stop, verdict) = if lower_bound > capacity {
            (Stop::Proved, "and that is proved")
        } else {
            (Stop::Budget, "though one may exist")
        };
        bail!(
            DoesNotFit(stop),
            "No layout within {capacity} bytes was found, {verdict}. The best takes {} bytes more.",
            arena_bytes - capacity
        );
    }
    let mut placed = placed.into_iter();
    let offset = |buffer| is_real(buffer).then(|| placed.next()).flatten().unwrap_or(0);
    let offsets = buffers.iter().map(offset).map(Bytes).collect();
    Ok(Arena { offsets, arena_bytes: Bytes(arena_bytes), lower_bound: Bytes(lower_bound) })
}

struct Packer<'a> {
    buffers: &'a [Buffer],
    items: &'a [Item],
    sections: usize,
    control: &'a Control,
    best: (u64, Vec<u64>),
}

impl Packer<'_> {
    fn offer(&mut self, offsets: &[u64]) {
        let tops =
            offsets.iter().zip(self.buffers).map(|(offset, buffer)| offset + buffer.nbytes.0);
        let top = tops.max().unwrap_or(0);
        if top < self.best.0 {
            self.best = (top, offsets.to_vec());
        }
    }

    fn pack_greedily(&mut self, goal: u64) {
        let Self { buffers, items, sections, control, .. } = *self;
        let mut steps = 0;
        for round in 0..32u32 {
            // Size times a root of the lifetime: none at first, then 1/4, 1/8, 3/8, 1/16, ...
            let roots = round.reverse_bits() >> 27;
            let key = |&at: &usize| {
                let (mut root, mut rank) =
                    (buffers[at].stop.abs_diff(buffers[at].start) as f64, items[at].size as f64);
                for bit in (0..6).rev() {
                    root = root.sqrt();
                    rank *= if roots >> bit & 1 == 1 { root } else { 1.0 };
                }
                // Equal sizes must go by start, or a real model's arena grows by a third.
                (Reverse(rank.to_bits()), buffers[at].start, at)
            };
            let order = (0..items.len()).sorted_by_cached_key(key);
            let Some(offsets) = first_fit::place(items, sections, order, &mut steps, control)
            else {
                return;
            };
            self.offer(&offsets);
            if self.best.0 <= goal || steps > 70_000_000 {
                return;
            }
        }
    }

    /// The buffer on top needs no padding, so those that have most are tried there.
    fn put_padding_on_top(&mut self, goal: u64) {
        const TRIES: usize = 8;
        let Self { buffers, items, sections, control, .. } = *self;
        let padding = |at: usize| items[at].size - buffers[at].nbytes.0;
        let (offsets, mut steps) = (self.best.1.clone(), 0);
        let upwards = (0..offsets.len()).sorted_by_key(|&at| offsets[at]).collect_vec();
        let padded = upwards.iter().copied().filter(|&at| padding(at) > 0);
        let lifted = padded
            .sorted_by_key(|&at| Reverse(padding(at)))
            .take(TRIES)
            .map(|top| upwards.iter().copied().sorted_by_key(|&at| at == top).collect_vec());
        let by_padding = upwards.iter().copied().sorted_by_key(|&at| padding(at)).collect_vec();
        for order in [by_padding].into_iter().chain(lifted) {
            if self.best.0 <= goal || steps > 5_000_000 || order.iter().all(|&at| padding(at) == 0)
            {
                return;
            }
            let placed = first_fit::place(items, sections, order.into_iter(), &mut steps, control);
            placed.into_iter().for_each(|offsets| self.offer(&offsets));
        }
    }

    /// Returns a size below which no padded layout exists.
    fn search(&mut self, mut impossible: u64, capacity: Option<u64>) -> u64 {
        const STEPS: usize = 1_000_000_000;
        let pins: usize = self.items.iter().map(|item| item.end - item.first).sum();
        if self.best.0 <= capacity.unwrap_or(impossible)
            || self.items.len() > 2_000
            || pins > 400_000
        {
            return impossible;
        }
        let mut skyline = Skyline::new(self.items, self.sections, self.control);
        let (mut lowest, mut target) = (impossible, capacity.unwrap_or(impossible));
        let budgets = if capacity.is_some() {
            vec![8 * STEPS]
        } else {
            [STEPS].into_iter().chain([STEPS / 12; 6]).collect()
        };
        for steps in budgets {
            match skyline.solve(target, steps) {
                Outcome::Found => self.offer(&skyline.offsets),
                Outcome::None => (impossible, lowest) = (target + 1, target + 1),
                Outcome::Unknown => lowest = target + 1,
            }
            if self.best.0 <= lowest {
                break;
            }
            target = lowest.midpoint(self.best.0 - 1);
        }
        impossible
    }
}
