//! Which layers to checkpoint: the least time that fits, by dynamic programming over the blocks.
//!
//! A block's peak depends on earlier blocks only through the bytes that they keep. So of two
//! choices for those blocks, one that is no slower and keeps no more is as good, and the search
//! carries only the Pareto front. With `n` layers that are alike, that has `n + 1` members.
//! It is exact, unless the model calls a layer more than once.

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::parallel::{BlockCost, Transient};
use super::{BACKWARD, FORWARD};
use crate::Result;
use crate::control::Control;

/// A block's cost either way. Code outside the layers goes as the layer before it does.
pub(super) struct Choice {
    pub layer: Option<usize>,
    pub plain: BlockCost,
    pub checkpointed: BlockCost,
    /// For the first layer of a list: what its layers share, such as a mask, that is kept for the
    /// backward pass only if one of them is checkpointed.
    pub shared: i64,
    pub has_loss: bool,
}

/// The choices for the blocks so far.
#[derive(Clone, Default)]
struct Prefix {
    time: u128,
    kept: [i64; 2],
    checkpointed: FixedBitSet,
    is_last_checkpointed: bool,
    /// Shared bytes that a checkpoint keeps, and those that the next checkpoint would.
    pinned: i64,
    unpinned: i64,
}

impl Prefix {
    /// Adds a block, and returns its cost with all that the earlier ones keep.
    fn push(&mut self, choice: &Choice, is_checkpointed: bool) -> BlockCost {
        if let Some(layer) = choice.layer {
            self.is_last_checkpointed = is_checkpointed;
            self.checkpointed.extend(is_checkpointed.then_some(layer));
        }
        let mut cost = if self.is_last_checkpointed { choice.checkpointed } else { choice.plain };
        if is_checkpointed && choice.layer.is_some() {
            // A first layer's own cost counts what it shares.
            let adopted = if choice.shared > 0 { 0 } else { self.unpinned };
            self.kept[BACKWARD] += adopted;
            (self.pinned, self.unpinned) = (self.pinned + adopted + choice.shared, 0);
        } else if choice.shared > 0 {
            self.unpinned = choice.shared;
        }
        if choice.has_loss && !self.is_last_checkpointed {
            // The code around the layers has returned by then, and would have freed them.
            cost.peaks[FORWARD].activations += self.pinned;
        }
        for pass in [FORWARD, BACKWARD] {
            cost.peaks[pass].activations += self.kept[pass];
            self.kept[pass] += cost.kept[pass];
        }
        cost
    }

    /// Whether it leaves at least as much room for the later blocks.
    fn keeps_no_more_than(&self, other: &Self) -> bool {
        let sizes = |own: &Self| {
            let [forward, backward] = own.kept;
            let in_loss = forward + own.pinned;
            [forward, in_loss, backward, in_loss + own.unpinned, backward + own.unpinned]
        };
        sizes(self).into_iter().zip(sizes(other)).all(|(own, other)| own <= other)
    }
}

pub(super) fn as_chosen(choices: &[Choice], checkpointed: &[usize]) -> Vec<BlockCost> {
    let is_chosen = |own: &Choice| own.layer.is_some_and(|layer| checkpointed.contains(&layer));
    let mut prefix = Prefix::default();
    choices.iter().map(|own| prefix.push(own, is_chosen(own))).collect()
}

/// Among equals it takes the fewest layers, and then the earliest, which have the lowest peak.
pub(super) fn fastest(
    choices: &[Choice],
    accumulation: u64,
    fits: impl Fn(Transient) -> bool,
    control: &Control,
) -> Result<Option<Vec<usize>>> {
    let (mut front, mut seen) = (vec![Prefix::default()], FixedBitSet::new());
    for group in choices.chunk_by(|_, next| next.layer.is_none()) {
        control.check()?;
        let extend = |prefix: &Prefix, is_checkpointed: bool| {
            let mut longer = prefix.clone();
            for choice in group {
                let BlockCost { times, unsynced, peaks, .. } = longer.push(choice, is_checkpointed);
                let others = u128::from(times[FORWARD] + unsynced) * u128::from(accumulation - 1);
                longer.time += others + u128::from(times[FORWARD] + times[BACKWARD]);
                peaks.into_iter().all(&fits).then_some(())?;
            }
            Some(longer)
        };
        let options = |prefix: &Prefix| match group[0].layer {
            None => vec![false],
            Some(layer) if seen.contains(layer) => vec![prefix.checkpointed.contains(layer)],
            Some(_) => vec![true, false],
        };
        let longer = front.iter().flat_map(|prefix| {
            options(prefix).into_iter().filter_map(|option| extend(prefix, option))
        });
        front = pareto_front(longer.collect());
        seen.extend(group[0].layer);
    }
    Ok(front.first().map(|best| best.checkpointed.ones().collect()))
}

/// The fastest first.
fn pareto_front(mut prefixes: Vec<Prefix>) -> Vec<Prefix> {
    prefixes.sort_by_cached_key(|own| {
        let layers = own.checkpointed.ones().collect_vec();
        (own.time, layers.len(), layers)
    });
    // Of those that are kept, only the ones that keep least need to be compared with.
    let (mut front, mut leanest) = (Vec::<Prefix>::new(), Vec::<usize>::new());
    for prefix in prefixes {
        if !leanest.iter().any(|&at| front[at].keeps_no_more_than(&prefix)) {
            leanest.retain(|&at| !prefix.keeps_no_more_than(&front[at]));
            leanest.push(front.len());
            front.push(prefix);
        }
    }
    front
}
