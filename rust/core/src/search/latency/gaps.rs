//! A device's idle time, indexed so that the first gap that fits is found in O(log gaps).
//!
//! The gaps form a B-tree in time order, and each entry knows the longest gap below it.

use crate::units::Nanos;

const MOST_CHILDREN: usize = 24;

/// A gap, or with children, a summary of them.
#[derive(Clone)]
struct Entry {
    end: Nanos,
    longest: Nanos,
    children: Vec<Entry>,
}

impl Entry {
    fn gap(start: Nanos, end: Nanos) -> Self {
        Self { end, longest: end - start, children: Vec::new() }
    }

    fn over(children: Vec<Self>) -> Option<Self> {
        let longest = children.iter().map(|child| child.longest).max()?;
        Some(Self { end: children[children.len() - 1].end, longest, children })
    }
}

#[derive(Clone)]
pub struct Timeline {
    gaps: Vec<Entry>,
    /// The device is idle for good from here.
    tail: Nanos,
    /// No gap ends later.
    last_gap: Nanos,
    /// No task is shorter, so shorter gaps are dropped.
    shortest: Nanos,
}

impl Timeline {
    pub fn new(shortest: Nanos) -> Self {
        Self { gaps: Vec::new(), tail: Nanos::ZERO, last_gap: Nanos::ZERO, shortest }
    }

    pub fn tail(&self) -> Nanos {
        self.tail
    }

    /// The earliest start, from `ready` on, of a task that takes `time`.
    #[inline]
    pub fn earliest(&self, ready: Nanos, time: Nanos) -> Nanos {
        let may_fit = ready + time <= self.last_gap && ready < self.tail;
        may_fit.then(|| find(&self.gaps, ready, time)).flatten().unwrap_or(self.tail.max(ready))
    }

    /// Books a time that [`Self::earliest`] gave.
    #[inline]
    pub fn occupy(&mut self, start: Nanos, finish: Nanos) {
        if start < self.tail {
            carve(&mut self.gaps, start, finish, self.shortest);
            self.last_gap = self.gaps.last().map_or(Nanos::ZERO, |gap| gap.end);
        } else {
            if start - self.tail >= self.shortest {
                append(&mut self.gaps, Entry::gap(self.tail, start));
                self.last_gap = start;
            }
            self.tail = finish;
        }
        if self.gaps.len() > MOST_CHILDREN {
            let later = self.gaps.split_off(MOST_CHILDREN / 2);
            self.gaps = [std::mem::take(&mut self.gaps), later]
                .into_iter()
                .filter_map(Entry::over)
                .collect();
        }
    }
}

fn find(entries: &[Entry], ready: Nanos, time: Nanos) -> Option<Nanos> {
    // Tasks are mostly ready near the end, so look from there.
    let late = entries.iter().rev().take_while(|entry| entry.end >= ready + time).count();
    entries[entries.len() - late..].iter().filter(|entry| entry.longest >= time).find_map(|entry| {
        if entry.children.is_empty() {
            return Some(ready.max(entry.end - entry.longest));
        }
        find(&entry.children, ready, time)
    })
}

/// Refreshes the summary at `at` after its children changed, splitting or removing it as needed.
fn refresh(entries: &mut Vec<Entry>, at: usize) {
    let mut children = std::mem::take(&mut entries[at].children);
    let later = if children.len() > MOST_CHILDREN {
        children.split_off(MOST_CHILDREN / 2)
    } else {
        Vec::new()
    };
    match Entry::over(children) {
        Some(entry) => entries[at] = entry,
        None => _ = entries.remove(at),
    }
    if let Some(later) = Entry::over(later) {
        entries.insert(at + 1, later);
    }
}

fn append(entries: &mut Vec<Entry>, gap: Entry) {
    match entries.last_mut().filter(|last| !last.children.is_empty()) {
        None => entries.push(gap),
        Some(last) => {
            append(&mut last.children, gap);
            refresh(entries, entries.len() - 1);
        }
    }
}

fn carve(entries: &mut Vec<Entry>, start: Nanos, finish: Nanos, shortest: Nanos) {
    let at = entries.partition_point(|entry| entry.end < finish);
    let entry = &mut entries[at];
    if !entry.children.is_empty() {
        carve(&mut entry.children, start, finish, shortest);
        return refresh(entries, at);
    }
    let (opens, closes) = (entry.end - entry.longest, entry.end);
    if finish > opens && start < closes {
        let pieces = [Entry::gap(opens, start), Entry::gap(finish, closes)];
        entries.splice(at..=at, pieces.into_iter().filter(|gap| gap.longest >= shortest));
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_index_finds_the_same_start_as_a_scan_of_the_bookings() {
        for shortest in [0, 1, 3] {
            let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(shortest);
            let (mut timeline, mut booked) =
                (Timeline::new(Nanos(shortest)), Vec::<(u64, u64)>::new());
            for _ in 0..3000 {
                let (ready, time) = (rng.random_range(0..20_000), rng.random_range(shortest..12));
                let mut expected = ready;
                for &(start, finish) in &booked {
                    if start < expected + time && expected < finish {
                        expected = finish;
                    }
                }
                assert_eq!(timeline.earliest(Nanos(ready), Nanos(time)), Nanos(expected));
                timeline.occupy(Nanos(expected), Nanos(expected + time));
                booked.push((expected, expected + time));
                booked.sort();
            }
        }
    }
}
