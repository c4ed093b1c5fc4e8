//! First fit: each item in turn takes the lowest offset that is free for its whole life.
//!
//! A segment tree over the sections holds the occupied offsets as merged ranges, so an item meets
//! O(log sections) lists, and skips a solid stack of buffers in one step.

use super::Item;
use crate::control::Control;

/// Disjoint ranges that do not touch, ascending.
#[derive(Clone, Default)]
struct Ranges(Vec<(u64, u64)>);

impl Ranges {
    /// Returns false if the range was there already.
    fn insert(&mut self, low: u64, high: u64) -> bool {
        let first = self.0.partition_point(|range| range.1 < low);
        let touching = self.0[first..].iter().take_while(|range| range.0 <= high).count();
        if touching == 0 {
            self.0.insert(first, (low, high));
            return true;
        }
        let merged = (low.min(self.0[first].0), high.max(self.0[first + touching - 1].1));
        self.0.drain(first + 1..first + touching);
        std::mem::replace(&mut self.0[first], merged) != merged
    }
}

/// The offset of each item, or `None` if it was stopped. It adds its work to `steps`.
pub fn place(
    items: &[Item],
    sections: usize,
    order: impl Iterator<Item = usize>,
    steps: &mut usize,
    control: &Control,
) -> Option<Vec<u64>> {
    let leaves = sections.next_power_of_two();
    // Per tree node, what is occupied throughout it, and what is occupied at some time in it.
    let (mut throughout, mut within) =
        (vec![Ranges::default(); 2 * leaves], vec![Ranges::default(); 2 * leaves]);
    let (mut offsets, mut parts) = (vec![0; items.len()], Vec::new());
    for index in order {
        let Item { first, end, size } = items[index];
        let (mut left, mut right) = (first + leaves, end + leaves);
        parts.clear();
        while left < right {
            parts.extend((left % 2 == 1).then_some(left));
            parts.extend((right % 2 == 1).then_some(right - 1));
            (left, right) = (left.div_ceil(2), right / 2);
        }
        // Whatever covers a part's ancestor also covers the item's first or last section.
        let above = (1..=leaves.ilog2()).flat_map(|up| {
            let (a, b) = ((first + leaves) >> up, (end - 1 + leaves) >> up);
            [a].into_iter().chain((b != a).then_some(b))
        });
        let lists =
            parts.iter().map(|&part| &within[part]).chain(above.map(|node| &throughout[node]));
        let mut lists: Vec<&[_]> =
            lists.map(|list| &list.0[..]).filter(|list| !list.is_empty()).collect();
        let (mut offset, mut clear) = (0, 0);
        for turn in (0..lists.len()).cycle() {
            let list = &mut lists[turn];
            clear += 1;
            while let Some(&(_, high)) = list.first().filter(|range| range.0 < offset + size) {
                if high > offset {
                    (offset, clear) = (high, 1);
                }
                *list = &list[1..];
                *steps += 1;
            }
            *steps += 1;
            if clear == lists.len() {
                break;
            }
        }
        offsets[index] = offset;
        for &part in &parts {
            throughout[part].insert(offset, offset + size);
            let mut node = part;
            while node > 0 && within[node].insert(offset, offset + size) {
                node /= 2;
                *steps += 8;
            }
        }
        if control.is_stopped() {
            return None;
        }
    }
    Some(offsets)
}
