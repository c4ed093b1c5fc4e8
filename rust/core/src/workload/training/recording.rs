//! One recorded micro-batch, reduced to what each block holds.
//!
//! A block's memory is measured apart from what earlier blocks keep for their backward passes. So
//! blocks of different recordings can be put together, and one that ran can stand for others that
//! are like it. Sizes are signed, as they are differences.

use std::ops::Range;

use itertools::Itertools;

use super::{BACKWARD, FORWARD};
use crate::units::{Bytes, Nanos};
use crate::{Result, bail};

pub struct Block {
    /// `None` for code outside the layers.
    pub layer: Option<usize>,
    /// The block that ran in its place, which may be itself.
    pub template: usize,
    /// For each pass.
    pub calls: [Range<usize>; 2],
    pub times: [Nanos; 2],
}

/// Made in call `first`, and freed after call `last`, if ever.
pub struct Allocation {
    pub nbytes: Bytes,
    pub first: usize,
    pub last: Option<usize>,
    /// The block that decides how long it lives. `None` if the backward pass made it.
    pub owner: Option<usize>,
    /// Whether several layers take it, as a mask. Its owner is then the first layer of their list.
    pub is_shared: bool,
    /// For a parameter's gradient: the first call after autograd has accumulated it.
    pub accumulated_by: Option<usize>,
}

impl Allocation {
    fn is_live_before(&self, call: usize) -> bool {
        self.first < call && self.last.is_none_or(|last| last >= call)
    }
}

/// What is live during one call of a block.
#[derive(Clone, Copy)]
pub(super) struct LiveBytes {
    pub call: usize,
    pub activations: i64,
    /// The gradients that the block has computed so far, and those of them that it has accumulated.
    pub computed: i64,
    pub accumulated: i64,
}

#[derive(Clone)]
pub(super) struct BlockUsage {
    pub layer: Option<usize>,
    pub times: [Nanos; 2],
    /// For each pass: on entry, during each call, and on leaving.
    pub levels: [Vec<LiveBytes>; 2],
    /// What it keeps while later blocks run their forward passes, and their backward passes.
    pub kept: [i64; 2],
    pub gradients: i64,
}

pub struct Recording {
    pub(super) blocks: Vec<BlockUsage>,
    /// By owner, what several layers take and is still live when the backward pass starts.
    pub(super) shared: Vec<i64>,
}

impl Recording {
    /// The blocks are in forward order. Their calls follow each other, and then in reverse.
    pub fn new(blocks: &[Block], allocations: &[Allocation]) -> Result<Self> {
        let calls = blocks.first().map_or(0, |first| first.calls[BACKWARD].end);
        let is_sound_block = |own: &Block| {
            own.template < blocks.len()
                && own.calls.iter().all(|range| range.start <= range.end && range.end <= calls)
        };
        let is_sound = |own: &Allocation| {
            own.first.max(own.last.unwrap_or(0)) < calls
                && own.owner.is_none_or(|block| block < blocks.len())
        };
        if calls == 0 || !blocks.iter().all(is_sound_block) || !allocations.iter().all(is_sound) {
            bail!(Graph, "The recording of a training step names calls or blocks that it lacks.");
        }
        Bytes::checked_sum(allocations.iter().map(|own| own.nbytes * 1024), "A step's memory")?;
        let (gradients, activations): (Vec<_>, Vec<_>) =
            allocations.iter().partition(|own| own.accumulated_by.is_some());

        let last_layer = blocks.iter().rfind(|own| own.layer.is_some());
        let boundaries = [
            last_layer.map_or(0, |own| own.calls[FORWARD].start),
            blocks[blocks.len() - 1].calls[BACKWARD].start,
        ];
        let (mut kept, mut shared) = (vec![[0; 2]; blocks.len()], vec![0; blocks.len()]);
        for (own, pass) in activations.iter().cartesian_product([FORWARD, BACKWARD]) {
            if let Some(block) = own.owner.filter(|_| own.is_live_before(boundaries[pass])) {
                kept[block][pass] += own.nbytes.0 as i64;
                if own.is_shared && pass == BACKWARD {
                    shared[block] += own.nbytes.0 as i64;
                }
            }
        }

        let (before, during) = levels(activations, calls);
        let (mut earlier, mut usages) = ([0; 2], Vec::new());
        for (block, kept) in blocks.iter().zip(kept) {
            let is_own = |own: &&&Allocation| block.calls[BACKWARD].contains(&own.first);
            let own = gradients.iter().filter(is_own).collect_vec();
            let sum = |is_counted: &dyn Fn(&Allocation) -> bool| -> i64 {
                own.iter().filter(|own| is_counted(own)).map(|own| own.nbytes.0 as i64).sum()
            };
            let levels = [FORWARD, BACKWARD].map(|pass| {
                let Range { start, end } = block.calls[pass];
                let level = |call: usize, made: usize, live: i64| LiveBytes {
                    call,
                    activations: live - earlier[pass],
                    computed: sum(&|own| own.first < made),
                    accumulated: sum(&|own| own.accumulated_by <= Some(call)),
                };
                let calls = (start..end).map(|call| level(call, call + 1, during[call]));
                let [entry, exit] = [start, end].map(|call| level(call, call, before[call]));
                [entry].into_iter().chain(calls).chain([exit]).collect()
            });
            let (layer, times) = (block.layer, block.times);
            usages.push(BlockUsage { layer, times, levels, kept, gradients: sum(&|_| true) });
            earlier = [FORWARD, BACKWARD].map(|pass| earlier[pass] + kept[pass]);
        }
        let copy = |own: &Block| BlockUsage { layer: own.layer, ..usages[own.template].clone() };
        Ok(Self { blocks: blocks.iter().map(copy).collect(), shared })
    }

    pub(super) fn gradients(&self) -> i64 {
        self.blocks.iter().map(|block| block.gradients).sum()
    }
}

/// The optimizer's step on one rank.
#[derive(Clone, Copy)]
pub struct Update {
    pub time: Nanos,
    pub(super) state: Bytes,
    pub(super) temporaries: Bytes,
}

impl Update {
    /// Its state is whatever it never frees.
    pub fn new(allocations: &[Allocation], time: Nanos) -> Self {
        let (state, temporaries): (Vec<_>, Vec<_>) =
            allocations.iter().partition(|own| own.last.is_none());
        let calls = temporaries.iter().filter_map(|own| own.last.max(Some(own.first))).max();
        let (_, during) = levels(temporaries, calls.map_or(0, |last| last + 1));
        Self {
            time,
            state: state.iter().map(|own| own.nbytes).sum(),
            temporaries: Bytes(during.into_iter().max().unwrap_or(0) as u64),
        }
    }
}

/// The bytes that are live before each call and after the last, and during each call.
fn levels(allocations: Vec<&Allocation>, calls: usize) -> (Vec<i64>, Vec<i64>) {
    let (mut made, mut freed) = (vec![0; calls], vec![0; calls]);
    for own in allocations {
        made[own.first] += own.nbytes.0 as i64;
        own.last.into_iter().for_each(|last| freed[last] += own.nbytes.0 as i64);
    }
    let (mut before, mut during) = (vec![0], Vec::new());
    for call in 0..calls {
        during.push(before[call] + made[call]);
        before.push(during[call] - freed[call]);
    }
    (before, during)
}
