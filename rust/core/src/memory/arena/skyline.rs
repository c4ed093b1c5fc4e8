//! A complete search that fills the arena from the bottom up.
//!
//! Each section has a floor. At the bottom of some valley, one section is chosen, and either one of
//! the items that fit the valley rests there or the floor rises. A branch fails once a section's
//! floor and its remaining items exceed the capacity. Stretches that no remaining item joins are
//! solved apart. Sections that fail are preferred from then on (after Boussemart et al., 2004), and
//! the search restarts with ever more patience.

use std::cmp::Reverse;
use std::ops::Range;

use itertools::Itertools;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Item, loads};
use crate::control::Control;
use crate::tables::Lists;

/// Keeps the recursion within any thread's stack.
const DEEPEST: usize = 3_000;
const PLACED: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Found,
    None,
    Unknown,
}

enum Undo {
    Floor(usize, u64),
    Lowest(usize, u64),
    Placed(usize),
}

pub struct Skyline<'a> {
    items: &'a [Item],
    control: &'a Control,
    /// Per section, its items.
    live: Lists<usize, usize>,
    pub offsets: Vec<u64>,
    capacity: u64,
    /// Per section: its floor, its unplaced bytes, and the unplaced items that go on to the next.
    floor: Vec<u64>,
    remaining: Vec<u64>,
    links: Vec<u32>,
    /// Per item, the highest floor under it.
    lowest: Vec<u64>,
    trail: Vec<Undo>,
    failures: Vec<f32>,
    /// Per item. The greatest is tried first.
    rank: Vec<u64>,
    steps: usize,
    /// The failures left before a restart.
    patience: usize,
}

impl<'a> Skyline<'a> {
    pub fn new(items: &'a [Item], sections: usize, control: &'a Control) -> Self {
        let pins = items
            .iter()
            .enumerate()
            .flat_map(|(i, item)| (item.first..item.end).zip(std::iter::repeat(i)));
        let mut links = vec![0; sections];
        items
            .iter()
            .flat_map(|item| item.first..item.end - 1)
            .for_each(|section| links[section] += 1);
        Self {
            items,
            control,
            live: Lists::group(sections, pins),
            offsets: vec![0; items.len()],
            capacity: 0,
            floor: vec![0; sections],
            remaining: loads(items.iter().copied(), sections),
            links,
            lowest: vec![0; items.len()],
            trail: Vec::new(),
            failures: vec![1.0; sections],
            rank: Vec::new(),
            steps: 0,
            patience: 0,
        }
    }

    pub fn solve(&mut self, capacity: u64, steps: usize) -> Outcome {
        if self.remaining.iter().any(|&load| load > capacity) {
            return Outcome::None;
        }
        (self.capacity, self.steps) = (capacity, steps);
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        // Luby's sequence, by Knuth's recurrence.
        let (mut cycle, mut length) = (1usize, 1);
        for restart in 0usize.. {
            let rank = |item: &Item| {
                let (width, size) = ((item.end - item.first) as f64, item.size as f64);
                let key = [width, width * size, size][restart % 3];
                (key * rng.random_range(1.0..1.3)).to_bits()
            };
            self.rank = self.items.iter().map(rank).collect();
            self.failures.iter_mut().for_each(|count| *count = 1.0 + (*count - 1.0) * 0.9);
            self.patience = 50 * length;
            let outcome = self.fill(0..self.floor.len(), 0);
            self.undo(0);
            if outcome != Outcome::Unknown || self.steps == 0 || self.control.is_stopped() {
                return outcome;
            }
            (cycle, length) = if cycle & cycle.wrapping_neg() == length {
                (cycle + 1, 1)
            } else {
                (cycle, 2 * length)
            };
        }
        Outcome::Unknown
    }

    fn undo(&mut self, mark: usize) {
        for change in self.trail.drain(mark..).rev() {
            match change {
                Undo::Floor(section, floor) => self.floor[section] = floor,
                Undo::Lowest(item, lowest) => self.lowest[item] = lowest,
                Undo::Placed(item) => {
                    let Item { first, end, size } = self.items[item];
                    self.remaining[first..end].iter_mut().for_each(|load| *load += size);
                    self.links[first..end - 1].iter_mut().for_each(|links| *links += 1);
                    self.lowest[item] = self.offsets[item];
                }
            }
        }
    }

    /// Places every item of these sections, one independent stretch after another.
    fn fill(&mut self, sections: Range<usize>, depth: usize) -> Outcome {
        let (mut stretches, mut first) = (Vec::new(), sections.start);
        for section in sections {
            if self.links[section] == 0 {
                stretches.extend((self.remaining[section] > 0).then_some(first..section + 1));
                first = section + 1;
            }
        }
        let trouble = |stretch: &Range<usize>| {
            self.failures[stretch.clone()].iter().map(|f| f.to_bits()).max()
        };
        stretches.sort_by_cached_key(|stretch| Reverse(trouble(stretch)));
        let mut outcomes = stretches.into_iter().map(|stretch| self.branch(stretch, depth + 1));
        outcomes.find(|&outcome| outcome != Outcome::Found).unwrap_or(Outcome::Found)
    }

    fn branch(&mut self, stretch: Range<usize>, depth: usize) -> Outcome {
        if self.patience == 0 || self.steps == 0 || depth > DEEPEST {
            return Outcome::Unknown;
        }
        let section = self.choose(stretch.clone());
        let (floor, mark) = (self.floor[section], self.trail.len());
        let fitting = self.live[section].iter().copied().filter(|&item| self.lowest[item] == floor);
        let shape =
            |&item: &usize| (self.items[item].first, self.items[item].end, self.items[item].size);
        let choices = fitting.sorted_by_key(|&item| Reverse(self.rank[item])).unique_by(shape);
        for choice in choices.map(Some).chain([None]).collect_vec() {
            let holds = match choice {
                Some(item) => self.place(item),
                None => self.skip(section),
            };
            match if holds { self.fill(stretch.clone(), depth) } else { Outcome::None } {
                Outcome::None => self.undo(mark),
                outcome => return outcome,
            }
        }
        self.patience = self.patience.saturating_sub(1);
        Outcome::None
    }

    /// The section at the bottom of a valley that has the fewest choices for its failures.
    fn choose(&mut self, stretch: Range<usize>) -> usize {
        let (mut best, mut first) = ((f32::INFINITY, 0, 0), stretch.start);
        for level in self.floor[stretch.clone()].chunk_by(|a, b| a == b) {
            let (end, floor) = (first + level.len(), level[0]);
            let is_valley = (first == stretch.start || self.floor[first - 1] > floor)
                && (end == stretch.end || self.floor[end] > floor);
            for section in (first..end).filter(|_| is_valley) {
                let items = &self.live[section];
                let slack = self.capacity - floor - self.remaining[section];
                let choices = items.iter().filter(|&&item| self.lowest[item] == floor).count();
                let score = (choices + 2 * usize::from(slack > 0)) as f32 / self.failures[section];
                self.steps = self.steps.saturating_sub(items.len());
                if (score, slack) < (best.0, best.1) {
                    best = (score, slack, section);
                }
            }
            first = end;
        }
        best.2
    }

    fn place(&mut self, item: usize) -> bool {
        let Item { first, end, size } = self.items[item];
        self.offsets[item] = std::mem::replace(&mut self.lowest[item], PLACED);
        self.remaining[first..end].iter_mut().for_each(|load| *load -= size);
        self.links[first..end - 1].iter_mut().for_each(|links| *links -= 1);
        self.trail.push(Undo::Placed(item));
        self.raise(first..end, self.offsets[item] + size)
    }

    /// Leaves the section's floor bare. Its next item then rests on a wall, or on an item nearby.
    fn skip(&mut self, section: usize) -> bool {
        let floor = self.floor[section];
        let unplaced = self.live[section].iter().filter(|&&item| self.lowest[item] != PLACED);
        let (mut reach, mut next) = (section..section + 1, PLACED);
        for &item in unplaced {
            if self.lowest[item] > floor {
                next = next.min(self.lowest[item]);
            } else {
                reach =
                    reach.start.min(self.items[item].first)..reach.end.max(self.items[item].end);
            }
        }
        for other in reach {
            for &item in self.live[other].iter().filter(|&&item| self.lowest[item] != PLACED) {
                if !(self.items[item].first..self.items[item].end).contains(&section) {
                    next = next.min(self.lowest[item] + self.items[item].size);
                }
            }
            self.steps = self.steps.saturating_sub(self.live[other].len());
        }
        next != PLACED && self.raise(section..section + 1, next)
    }

    /// Lifts these sections' items to `height`, and then every floor to its lowest item.
    fn raise(&mut self, sections: Range<usize>, height: u64) -> bool {
        let mut affected = sections.clone();
        for section in sections {
            for &item in &self.live[section] {
                if self.lowest[item] < height {
                    self.trail.push(Undo::Lowest(
                        item,
                        std::mem::replace(&mut self.lowest[item], height),
                    ));
                    let Item { first, end, .. } = self.items[item];
                    affected = affected.start.min(first)..affected.end.max(end);
                }
            }
        }
        for section in affected.filter(|&section| self.remaining[section] > 0) {
            let items = &self.live[section];
            self.steps = self.steps.saturating_sub(items.len() + 4);
            let floor = items.iter().map(|&item| self.lowest[item]).min().unwrap_or(0);
            if floor > self.capacity - self.remaining[section] {
                self.failures[section] += 1.0;
                return false;
            } else if floor != self.floor[section] {
                self.trail
                    .push(Undo::Floor(section, std::mem::replace(&mut self.floor[section], floor)));
            }
        }
        true
    }
}
