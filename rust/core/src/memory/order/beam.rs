//! Whether a stretch of an order can be rearranged to stay within a target.
//!
//! A state is the set of nodes that are done, which alone decides what is live. The search goes
//! through the sets by size, and is exact until they outnumber the beam. A ready node that frees as
//! much as it takes is run at once: that raises no later step, and leaves few real choices.

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64;

use super::pebbles::Pebbles;
use crate::control::Control;
use crate::units::Bytes;

#[derive(PartialEq)]
pub enum Outcome {
    /// Each node, and the bytes that are live while it runs.
    Found(Vec<(u32, Bytes)>),
    None,
    Unknown,
}

pub struct Window<'a> {
    pub pebbles: &'a Pebbles,
    pub nodes: &'a [u32],
    /// Of every node, in the whole order. The window begins at `start`, with `live` bytes.
    pub positions: &'a [u32],
    pub start: usize,
    pub live: Bytes,
}

/// Nodes are numbered within the window.
#[derive(Clone)]
struct State {
    done: FixedBitSet,
    ready: Vec<u32>,
    live: Bytes,
    hash: u64,
    /// The sum of the nodes' old positions. It breaks ties towards the order that there was.
    lateness: u64,
}

/// Sorts by the bytes left live.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Move {
    live: Bytes,
    lateness: u64,
    hash: u64,
    from: u32,
    node: u32,
}

impl Window<'_> {
    fn is_done(&self, done: &FixedBitSet, node: u32) -> bool {
        let position = self.positions[node as usize] as usize;
        position.checked_sub(self.start).is_none_or(|within| done.contains(within))
    }

    /// Counts in `work` the neighbours that it looks at.
    fn freed_by(&self, done: &FixedBitSet, node: u32, work: &mut usize) -> Bytes {
        let is_last = |&&buffer: &&u32| {
            let mut users = self.pebbles.users[buffer].iter().rev().inspect(|_| *work += 1);
            users.all(|&user| user == node || self.is_done(done, user))
        };
        self.pebbles.uses[node]
            .iter()
            .filter(is_last)
            .map(|&b| self.pebbles.freed[b as usize])
            .sum()
    }

    fn is_ready(&self, done: &FixedBitSet, node: u32) -> bool {
        self.pebbles.before[node].iter().rev().all(|&before| self.is_done(done, before))
    }

    fn advance(&self, mut state: State, step: &Move) -> State {
        state.done.insert(step.node as usize);
        state.ready.retain(|&node| node != step.node);
        for &next in &self.pebbles.after[self.nodes[step.node as usize]] {
            let within = self.positions[next as usize] - self.start as u32;
            if (within as usize) < self.nodes.len()
                && state.ready.last() != Some(&within)
                && self.is_ready(&state.done, next)
            {
                state.ready.push(within);
            }
        }
        State { live: step.live, hash: step.hash, lateness: step.lateness, ..state }
    }

    pub fn search(
        &self,
        target: Bytes,
        width: usize,
        steps: &mut usize,
        control: &Control,
    ) -> Outcome {
        let (count, done) = (self.nodes.len(), FixedBitSet::with_capacity(self.nodes.len()));
        let ready = (0..count as u32).filter(|&at| self.is_ready(&done, self.nodes[at as usize]));
        let mut beam =
            vec![State { ready: ready.collect(), done, live: self.live, hash: 0, lateness: 0 }];
        let (mut history, mut is_exact) = (Vec::<Vec<_>>::new(), true);
        let (mut moves, mut seen) = (Vec::new(), FxHashSet::default());
        for _ in 0..count {
            let mut work = 10;
            for (state, from) in beam.iter().zip(0..) {
                let first = moves.len();
                for &at in &state.ready {
                    let node = self.nodes[at as usize];
                    let during = state.live + self.pebbles.takes[node as usize];
                    work += 4;
                    if during > target {
                        continue;
                    }
                    let live = during - self.freed_by(&state.done, node, &mut work);
                    let hash = state.hash ^ xxh3_64(&at.to_le_bytes());
                    if live <= state.live {
                        moves.truncate(first);
                    }
                    moves.push(Move {
                        live,
                        lateness: state.lateness + u64::from(at),
                        hash,
                        from,
                        node: at,
                    });
                    if live <= state.live {
                        break;
                    }
                }
            }
            seen.clear();
            moves.retain(|step| seen.insert(step.hash));
            if moves.len() > width {
                moves.select_nth_unstable(width);
                moves.truncate(width);
                is_exact = false;
            }
            *steps = steps.saturating_sub(work + moves.len() * (30 + count / 256));
            if moves.is_empty() {
                return if is_exact { Outcome::None } else { Outcome::Unknown };
            } else if *steps == 0 || control.is_stopped() {
                return Outcome::Unknown;
            }
            history.push(
                moves
                    .iter()
                    .map(|step| (step.from, step.node, beam[step.from as usize].live))
                    .collect(),
            );
            beam = moves
                .drain(..)
                .map(|step| self.advance(beam[step.from as usize].clone(), &step))
                .collect();
        }
        let mut state = 0;
        let back = history.iter().rev().map(|layer| {
            let (from, at, live) = layer[state];
            state = from as usize;
            let node = self.nodes[at as usize];
            (node, live + self.pebbles.takes[node as usize])
        });
        let mut found: Vec<_> = back.collect();
        found.reverse();
        Outcome::Found(found)
    }
}
