//! An order of the nodes with a low peak of memory, and a bound on every order's.
//!
//! Two heuristics give a start. Then a target is chosen by bisection, and each stretch of the order
//! that exceeds it is searched again, in windows that grow up to the whole graph. A search of the
//! whole graph that never had to drop a state is a proof.

mod beam;
mod pebbles;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;

use super::Liveness;
use crate::Result;
use crate::control::Control;
use crate::graph::{NodeId, Snapshot, on_demand};
use crate::units::Bytes;
use beam::{Outcome, Window};
use pebbles::Pebbles;

/// The steps of a search at effort 1.
pub const STEPS: usize = 150_000_000;

pub struct Frugal {
    pub order: Vec<NodeId>,
    pub peak_bytes: Bytes,
    pub lower_bound: Bytes,
}

/// Never worse than the canonical order, which it keeps on a tie.
pub fn search(graph: &Snapshot, steps: usize, control: &Control) -> Result<Frugal> {
    let liveness = Liveness::new(graph, graph.order())?;
    let pebbles = Pebbles::new(graph, &liveness);
    let starts =
        [(0..pebbles.len() as u32).collect(), greedy(&pebbles), on_demand(&pebbles.before)];
    let scored = starts.into_iter().map(|order| (pebbles.curve(&order), order));
    let (curve, order) = scored.min_by_key(|(curve, _)| peak(curve)).unwrap_or_default();
    let bound = pebbles.bound(&order, &curve, steps / 8);
    let mut search = Search { pebbles: &pebbles, control, order, curve, bound, steps };
    search.descend();
    control.check()?;
    let always = liveness.weight_bytes + liveness.input_bytes;
    Ok(Frugal {
        order: search.order.iter().map(|&step| graph.order()[step as usize]).collect(),
        peak_bytes: always + peak(&search.curve),
        lower_bound: always + search.bound,
    })
}

fn peak(curve: &[Bytes]) -> Bytes {
    curve.iter().copied().max().unwrap_or_default()
}

/// The canonical order, but with each node that frees as much as it takes run as soon as it can.
fn greedy(pebbles: &Pebbles) -> Vec<u32> {
    let mut waiting = pebbles.after.occurrences(pebbles.len());
    let mut users: Vec<u32> = pebbles.users.iter().map(|users| users.len() as u32).collect();
    let entry = |users: &[u32], node: u32| {
        let last = pebbles.uses[node].iter().filter(|&&buffer| users[buffer as usize] == 1);
        let freed: Bytes = last.map(|&buffer| pebbles.freed[buffer as usize]).sum();
        (freed >= pebbles.takes[node as usize], Reverse(node))
    };
    let sources = (0..pebbles.len() as u32).filter(|&node| waiting[node] == 0);
    let mut ready: BinaryHeap<_> = sources.map(|node| entry(&users, node)).collect();
    let (mut order, mut is_done) = (Vec::new(), vec![false; pebbles.len()]);
    while let Some((_, Reverse(node))) = ready.pop() {
        if std::mem::replace(&mut is_done[node as usize], true) {
            continue;
        }
        order.push(node);
        for &buffer in &pebbles.uses[node] {
            users[buffer as usize] -= 1;
            if users[buffer as usize] == 1 {
                let last = pebbles.users[buffer].iter().find(|&&user| !is_done[user as usize]);
                let is_worth_a_look =
                    |&&user: &&u32| waiting[user] == 0 && pebbles.uses[user].len() < 64;
                ready.extend(last.filter(is_worth_a_look).map(|&user| entry(&users, user)));
            }
        }
        for &next in &pebbles.after[node] {
            waiting[next] -= 1;
            ready.extend((waiting[next] == 0).then(|| entry(&users, next)));
        }
    }
    order
}

struct Search<'a> {
    pebbles: &'a Pebbles,
    control: &'a Control,
    order: Vec<u32>,
    curve: Vec<Bytes>,
    bound: Bytes,
    /// Those that are left.
    steps: usize,
}

impl Search<'_> {
    fn descend(&mut self) {
        for width in [1, 16, 256, 4096, 65_536] {
            // The bound is often the answer, and any gain at all shows whether to go on.
            let mut out_of_reach = self.bound;
            let mut targets = [Some(self.bound), peak(&self.curve).0.checked_sub(1).map(Bytes)]
                .into_iter()
                .flatten();
            while out_of_reach < peak(&self.curve) && self.steps > 0 && !self.control.is_stopped() {
                let highest = peak(&self.curve) - Bytes(1);
                let target = targets
                    .next()
                    .unwrap_or(Bytes(out_of_reach.0.midpoint(highest.0)))
                    .min(highest);
                if !self.reach(target, width) {
                    out_of_reach = target + Bytes(1);
                }
            }
        }
    }

    /// Tries to bring every step down to `target`. Whatever it achieves on the way is kept.
    fn reach(&mut self, target: Bytes, width: usize) -> bool {
        const MOST_NODES: usize = 32_768;
        let count = self.order.len();
        let mut positions = crate::tables::inverse(&self.order);
        self.steps = self.steps.saturating_sub(4 * count);
        for at in 0..count {
            let mut radius = 16;
            while self.curve[at] > target {
                if radius > MOST_NODES / 2 || self.steps == 0 {
                    return false;
                }
                // A window must end on a step that is within the target.
                let start = at.saturating_sub(radius);
                let fits =
                    self.curve[at..].iter().take(MOST_NODES).position(|&bytes| bytes <= target);
                let end = count.min(at + fits.unwrap_or(MOST_NODES) + radius);
                let live = self.curve[start] - self.pebbles.takes[self.order[start] as usize];
                let nodes = &self.order[start..end];
                let window =
                    Window { pebbles: self.pebbles, nodes, positions: &positions, start, live };
                match window.search(target, width, &mut self.steps, self.control) {
                    Outcome::Found(steps) => {
                        for (at, (node, bytes)) in (start..).zip(steps) {
                            (self.order[at], self.curve[at]) = (node, bytes);
                            positions[node] = at as u32;
                        }
                    }
                    outcome if end - start == count => {
                        self.bound = self.bound.max(if outcome == Outcome::None {
                            target + Bytes(1)
                        } else {
                            Bytes::ZERO
                        });
                        return false;
                    }
                    _ => radius *= 4,
                }
            }
        }
        true
    }
}

impl Pebbles {
    /// The most that must be live at one node, whatever the order. Nodes near the peak go first.
    fn bound(&self, order: &[u32], curve: &[Bytes], steps: usize) -> Bytes {
        let own = |uses: &[u32]| uses.iter().map(|&buffer| self.bytes[buffer as usize]).sum();
        let kept = self.bytes.iter().zip(&self.freed).map(|(&bytes, &freed)| bytes - freed).sum();
        let mut bound = self.uses.iter().map(own).fold(kept, Bytes::max);
        let affordable = 1 + steps / (4 * (self.len() + self.before.items().len()) + 1);
        for (&live, &node) in curve.iter().zip(order).k_largest(affordable) {
            if live <= bound {
                break;
            }
            bound = bound.max(self.unavoidable(node as usize));
        }
        bound
    }

    /// The buffers that an ancestor of the node makes, and that a descendant uses or that are kept.
    fn unavoidable(&self, node: usize) -> Bytes {
        let (mut is_above, mut is_below) = (vec![false; self.len()], vec![false; self.len()]);
        (is_above[node], is_below[node]) = (true, true);
        for earlier in (0..node).rev() {
            is_above[earlier] = self.after[earlier].iter().any(|&next| is_above[next as usize]);
        }
        for later in node + 1..self.len() {
            is_below[later] = self.before[later].iter().any(|&prior| is_below[prior as usize]);
        }
        let spans = |&(buffer, users): &(usize, &[u32])| {
            is_above[users[0] as usize]
                && (self.freed[buffer].is_zero()
                    || users.iter().any(|&user| is_below[user as usize]))
        };
        self.users.iter().enumerate().filter(spans).map(|(buffer, _)| self.bytes[buffer]).sum()
    }
}
