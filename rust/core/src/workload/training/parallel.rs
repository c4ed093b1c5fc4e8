//! What gradient accumulation, DDP and FSDP add to each block's memory and time.
//!
//! DDP keeps buckets as large as the gradients, and all-reduces them in the last micro-batch.
//!
//! FSDP is PyTorch's `fully_shard`, with a unit for each layer and the root unit for the rest. A
//! unit is all-gathered into a buffer and copied out of it. In the forward pass that buffer lives
//! until the next unit's has arrived, and the root stays gathered. In the backward pass the
//! preceding layer's buffer is prefetched. A unit's gradients are copied into one buffer and
//! reduce-scattered, and that buffer lives until the next unit has its own gradients.
//!
//! Collectives run beside a block's kernels, so the block takes the longer of the two.

use itertools::{Itertools, izip};

use super::checkpoints::Choice;
use super::recording::{BlockUsage, LiveBytes, Recording};
use super::{BACKWARD, FORWARD, Recordings, Training};
use crate::model::Collective;
use crate::units::{Bytes, Nanos};
use crate::workload::MemoryUse;
use crate::{Result, bail};

crate::named! {
    Parallelism, "parallelism", Placement:
    None = "none",
    Ddp = "ddp",
    Fsdp = "fsdp",
}

/// A parameter or a buffer.
pub struct Weight {
    pub nbytes: Bytes,
    /// The length of its first axis, along which FSDP shards it. `None` for a buffer.
    pub rows: Option<u64>,
    pub layer: Option<usize>,
    pub is_trained: bool,
}

/// What is live beside the stored tensors, during one call.
#[derive(Clone, Copy, Default)]
pub(super) struct Transient {
    pub call: usize,
    pub activations: i64,
    gradients: i64,
    gathered: i64,
}

impl Transient {
    pub fn nbytes(self) -> Bytes {
        self.on_top_of(MemoryUse::default()).peak()
    }

    fn total(&self) -> i64 {
        self.activations + self.gradients + self.gathered
    }

    pub fn on_top_of(self, stored: MemoryUse) -> MemoryUse {
        let bytes = |signed: i64| Bytes(signed.max(0) as u64);
        let weights = stored.weights + bytes(self.gathered);
        let (gradients, activations) = (bytes(self.gradients), bytes(self.activations));
        MemoryUse { weights, gradients, activations, ..stored }
    }
}

#[derive(Clone, Copy)]
pub(super) struct BlockCost {
    /// For each pass of a step's last micro-batch.
    pub times: [Nanos; 2],
    /// The backward pass of any other micro-batch.
    pub unsynced: Nanos,
    /// For each pass, without what earlier blocks keep.
    pub peaks: [Transient; 2],
    pub kept: [i64; 2],
}

/// The bytes of an FSDP unit when it is gathered, and of its gradients.
#[derive(Clone, Copy, Default)]
struct Unit {
    weights: i64,
    gradients: i64,
}

/// What has happened around a block by the time that its backward pass runs.
#[derive(Clone, Copy, Default)]
struct Surroundings {
    /// The layer before it.
    previous: Option<Unit>,
    /// The gradients of later layers, and of later code outside the layers.
    of_layers: i64,
    of_root: i64,
    /// The gradients of the block after it, and of the nearest later layer that has any.
    of_next: i64,
    reducing: i64,
}

pub(super) struct Ranks<'a> {
    training: &'a Training<'a>,
    /// Into how many parts the weights are sharded.
    shards: i64,
    layers: Vec<Unit>,
    root: Unit,
    buffers: i64,
}

impl<'a> Ranks<'a> {
    pub fn new(training: &'a Training<'a>) -> Self {
        let is_sharded = training.parallelism == Parallelism::Fsdp;
        let shards = if is_sharded { training.devices.len() as u64 } else { 1 };
        let count = training.weights.iter().filter_map(|own| own.layer).max().map_or(0, |n| n + 1);
        let (mut layers, mut root, mut buffers) =
            (vec![Unit::default(); count], Unit::default(), 0);
        for weight in training.weights {
            let Some(rows) = weight.rows.filter(|&rows| rows > 0) else {
                buffers += weight.nbytes.0 as i64;
                continue;
            };
            let padded = (weight.nbytes.0 / rows * rows.next_multiple_of(shards)) as i64;
            let unit = weight.layer.map_or(&mut root, |layer| &mut layers[layer]);
            unit.weights += padded;
            unit.gradients += if weight.is_trained { padded } else { 0 };
        }
        Self { training, shards: shards as i64, layers, root, buffers }
    }

    fn is_sharded(&self) -> bool {
        self.training.parallelism == Parallelism::Fsdp
    }

    fn units(&self) -> impl Iterator<Item = &Unit> {
        self.layers.iter().chain([&self.root])
    }

    fn unit(&self, layer: usize) -> Unit {
        self.layers.get(layer).copied().unwrap_or_default()
    }

    /// One rank's share of the trained parameters.
    fn trained(&self) -> i64 {
        self.units().map(|unit| unit.gradients).sum::<i64>() / self.shards
    }

    fn buckets(&self) -> i64 {
        if self.training.parallelism == Parallelism::Ddp { self.trained() } else { 0 }
    }

    /// What one rank holds throughout.
    pub fn stored(&self) -> MemoryUse {
        let parameters = self.units().map(|unit| unit.weights).sum::<i64>() / self.shards;
        let weights = Bytes((parameters + self.buffers) as u64);
        MemoryUse { weights, optimizer: self.training.update.state, ..MemoryUse::default() }
    }

    /// The gradients that one rank holds after a backward pass.
    fn gradients(&self, recording: &Recording) -> i64 {
        if self.is_sharded() { self.trained() } else { recording.gradients() }
    }

    pub fn updating(&self, recording: &Recording) -> Transient {
        let activations = self.training.update.temporaries.0 as i64;
        let gradients = self.gradients(recording) + self.buckets();
        Transient { activations, gradients, ..Transient::default() }
    }

    pub fn costs(&self, Recordings { plain, checkpointed }: Recordings) -> Result<Vec<Choice>> {
        let layers = |own: &Recording| own.blocks.iter().map(|block| block.layer).collect_vec();
        if layers(plain) != layers(checkpointed) {
            bail!(Graph, "The model calls other layers when they are checkpointed.");
        }
        let shared = plain.shared.iter().zip(&checkpointed.shared).map(|(a, b)| (b - a).max(0));
        let blocks =
            izip!(layers(plain), self.block_costs(plain), self.block_costs(checkpointed), shared);
        let last = plain.blocks.len() - 1;
        let choice = |(at, (layer, plain, checkpointed, shared))| Choice {
            layer,
            plain,
            checkpointed,
            shared,
            has_loss: at == last,
        };
        Ok(blocks.enumerate().map(choice).collect())
    }

    fn block_costs(&self, recording: &Recording) -> Vec<BlockCost> {
        let blocks = &recording.blocks;
        let accumulated = (self.training.accumulation > 1).then(|| self.gradients(recording));
        let (mut around, mut costs) = (Surroundings::default(), Vec::new());
        for (at, block) in blocks.iter().enumerate().rev() {
            around.previous = blocks[..at].iter().rev().find_map(|b| b.layer).map(|l| self.unit(l));
            let moments = |pass| match self.is_sharded() {
                true => self.sharded_moments(block, pass, around, accumulated, at == 0),
                false => self.moments(block, pass, around, accumulated),
            };
            let peak = |pass| moments(pass).into_iter().rev().max_by_key(Transient::total);
            let peaks = [FORWARD, BACKWARD].map(|pass| peak(pass).unwrap_or_default());
            let (times, unsynced) = self.times(block, around, at == 0);
            costs.push(BlockCost { times, unsynced, peaks, kept: block.kept });

            around.of_next = block.gradients;
            match block.layer.map(|layer| self.unit(layer).gradients) {
                None => around.of_root += block.gradients,
                Some(padded) if self.is_sharded() && block.gradients > 0 => {
                    (around.of_layers, around.reducing) = (around.of_layers + padded, padded);
                }
                Some(_) => around.of_layers += block.gradients,
            }
        }
        costs.reverse();
        costs
    }

    /// If earlier micro-batches have `accumulated` gradients, a new one is added in and freed.
    fn moments(
        &self,
        block: &BlockUsage,
        pass: usize,
        around: Surroundings,
        accumulated: Option<i64>,
    ) -> Vec<Transient> {
        let moment = |level: &LiveBytes| {
            let gradients = match accumulated {
                Some(all) => all + level.computed - level.accumulated,
                None if pass == FORWARD => 0,
                None => around.of_layers + around.of_root + level.computed,
            };
            let LiveBytes { call, activations, .. } = *level;
            Transient { call, activations, gradients: gradients + self.buckets(), gathered: 0 }
        };
        block.levels[pass].iter().map(moment).collect()
    }

    fn sharded_moments(
        &self,
        block: &BlockUsage,
        pass: usize,
        around: Surroundings,
        accumulated: Option<i64>,
        is_first: bool,
    ) -> Vec<Transient> {
        let (levels, root) = (&block.levels[pass], self.root);
        let (entry, exit) = (&levels[0], &levels[levels.len() - 1]);
        let own = block.layer.map(|layer| self.unit(layer)).unwrap_or_default();
        let at = |level: &LiveBytes, gathered, gradients| {
            let LiveBytes { call, activations, .. } = *level;
            Transient { call, activations, gradients, gathered }
        };
        if pass == FORWARD {
            let (gradients, buffer) = (accumulated.unwrap_or(0), around.previous.unwrap_or(root));
            let running = if block.layer.is_some() { 2 * own.weights } else { buffer.weights };
            let arriving = at(entry, root.weights + buffer.weights + own.weights, gradients);
            let running = levels.iter().map(|level| at(level, root.weights + running, gradients));
            return running.chain([arriving]).collect();
        }
        let held = accumulated.unwrap_or(around.of_layers / self.shards) + around.of_root;
        let ahead = root.weights + around.previous.map_or(0, |unit| unit.weights);
        let computing = |level: &LiveBytes| {
            at(level, ahead + own.weights, held + around.reducing + level.computed)
        };
        let mut moments = levels.iter().map(computing).collect_vec();
        moments.push(at(entry, root.weights + 2 * own.weights, held + around.reducing));
        moments.push(at(exit, ahead, held + exit.computed + own.gradients));
        moments.extend(is_first.then(|| at(exit, 0, held + exit.computed + root.gradients)));
        moments
    }

    /// Of each pass in a step's last micro-batch, and of the backward pass in any other.
    fn times(
        &self,
        block: &BlockUsage,
        around: Surroundings,
        is_first: bool,
    ) -> ([Nanos; 2], Nanos) {
        let [forward, backward] = block.times;
        let adding = |nbytes: i64| match self.training.accumulation {
            1 => Nanos::ZERO,
            _ => self.traffic(3 * nbytes),
        };
        match self.training.parallelism {
            Parallelism::None => {
                let backward = backward + adding(block.gradients);
                ([forward, backward], backward)
            }
            Parallelism::Ddp => {
                let backward = backward + adding(block.gradients);
                let reduce = |nbytes| self.collective(Collective::AllReduce, nbytes);
                // Gradients are copied into their buckets and out again. Nothing hides the last.
                let synced =
                    (backward + self.traffic(4 * block.gradients)).max(reduce(around.of_next));
                let last = if is_first { reduce(block.gradients) } else { Nanos::ZERO };
                ([forward, synced + last], backward)
            }
            Parallelism::Fsdp => {
                let gather = |unit: Unit| self.collective(Collective::AllGather, unit.weights);
                let scatter =
                    |unit: Unit| self.collective(Collective::ReduceScatter, unit.gradients);
                let copy_out = |unit: Unit| self.traffic(2 * unit.weights);
                let copy_in = |unit: Unit| {
                    self.traffic(2 * unit.gradients) + adding(unit.gradients / self.shards)
                };
                let times = match block.layer.map(|layer| self.unit(layer)) {
                    Some(own) => [
                        (forward + copy_out(own)).max(gather(own)),
                        (backward + copy_out(own) + copy_in(own)).max(gather(own) + scatter(own)),
                    ],
                    None if is_first => [
                        forward + gather(self.root) + copy_out(self.root),
                        backward + copy_in(self.root) + scatter(self.root),
                    ],
                    None => block.times,
                };
                (times, times[BACKWARD])
            }
        }
    }

    fn collective(&self, kind: Collective, nbytes: i64) -> Nanos {
        let Training { cluster, devices, .. } = self.training;
        match nbytes {
            0 => Nanos::ZERO,
            _ => cluster.collective_time(kind, devices, Bytes(nbytes as u64)),
        }
    }

    /// The slowest rank's time to read and write so many bytes.
    fn traffic(&self, nbytes: i64) -> Nanos {
        let Training { cluster, devices, .. } = self.training;
        let rooflines = devices.iter().filter_map(|&at| cluster.devices[at].roofline.as_ref());
        rooflines.map(|own| own.streaming_time(Bytes(nbytes as u64))).max().unwrap_or_default()
    }
}
