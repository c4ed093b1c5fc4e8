//! Training as a workload: forward and backward passes over micro-batches, and then one update.
//!
//! A step is made of *blocks*: each layer, and the code before, between and after the layers.
//! `recording` has what each block holds, `parallel` what DDP and FSDP add to that, and
//! `checkpoints` chooses the layers to recompute. The choice is lowered to ordinary phases, whose
//! checked plans give the step's time and its peak.

mod checkpoints;
mod parallel;
mod recording;

use std::sync::Arc;

use itertools::Itertools;

pub use parallel::{Parallelism, Weight};
pub use recording::{Allocation, Block, Recording, Update};

use super::{MemoryUse, Phase, Workload};
use crate::Result;
use crate::constraints::Constraints;
use crate::control::Control;
use crate::graph::{
    CostKey, EagerPass, Execution, Graph, Hold, NewNode, NewTensor, PerNode, Snapshot, TensorKind,
};
use crate::job::Job;
use crate::model::{Cluster, DeviceId, Groups, Mapping};
use crate::plan::Objective;
use crate::runtime::Runtime;
use crate::units::{Bytes, Nanos};
use parallel::{BlockCost, Ranks, Transient};

/// The allocator's margin, as a share of the memory that a step takes and frees again. Weights and
/// optimizer state are allocated once, and leave no gaps.
pub const MARGIN: f64 = 0.15;

fn margin(transient: Bytes) -> Bytes {
    Bytes((transient.as_f64() * MARGIN) as u64)
}

/// Indices into whatever a block has for each pass.
const FORWARD: usize = 0;
const BACKWARD: usize = 1;

/// A recipe whose checkpoints are still open. Every rank does the same.
pub struct Training<'a> {
    pub cluster: &'a Cluster,
    pub devices: Vec<DeviceId>,
    pub parallelism: Parallelism,
    /// The micro-batches in a step.
    pub accumulation: u64,
    pub weights: &'a [Weight],
    pub update: Update,
}

/// A block in one pass, or the update, with its memory when that is greatest.
#[derive(Clone, Copy)]
pub struct Span {
    /// `None` is the update.
    pub block: Option<usize>,
    pub is_backward: bool,
    /// The recorded call at which the memory is greatest.
    pub call: usize,
    pub time: Nanos,
    pub memory: MemoryUse,
}

pub struct TrainingPlan {
    pub checkpointed: Vec<usize>,
    pub step_ns: f64,
    /// The last micro-batch, and then the update.
    pub spans: Vec<Span>,
    /// The span with the most memory.
    pub peak: usize,
    pub peak_bytes: Bytes,
    pub margin: Bytes,
    pub fits: bool,
}

/// A micro-batch, recorded with no layer checkpointed and with all of them.
#[derive(Clone, Copy)]
pub struct Recordings<'a> {
    pub plain: &'a Recording,
    pub checkpointed: &'a Recording,
}

impl Training<'_> {
    /// The plan that checkpoints these layers, whether or not it fits.
    pub fn evaluate(
        &self,
        recordings: Recordings,
        checkpointed: Vec<usize>,
        control: &Control,
    ) -> Result<TrainingPlan> {
        let ranks = Ranks::new(self);
        let costs = ranks.costs(recordings)?;
        let chosen = checkpoints::as_chosen(&costs, &checkpointed);
        let stored = ranks.stored();
        let span = |block, pass: usize, own: &BlockCost| {
            let memory = own.peaks[pass].on_top_of(stored);
            let (call, time) = (own.peaks[pass].call, own.times[pass]);
            Span { block: Some(block), is_backward: pass == BACKWARD, call, time, memory }
        };
        let pass = |pass| chosen.iter().enumerate().map(move |(at, own)| span(at, pass, own));
        let (forward, backward) = (pass(FORWARD).collect_vec(), pass(BACKWARD).rev().collect_vec());
        let unsynced = backward.iter().zip(chosen.iter().rev());
        let unsynced = unsynced.map(|(&span, own)| Span { time: own.unsynced, ..span });
        let update = vec![Span {
            block: None,
            is_backward: false,
            call: 0,
            time: self.update.time,
            memory: ranks.updating(recordings.plain).on_top_of(stored),
        }];

        let phases = [
            (&forward, self.accumulation),
            (&unsynced.collect(), self.accumulation - 1),
            (&backward, 1),
            (&update, 1),
        ];
        let (step_ns, peak_bytes) = self.simulate(&phases, stored, control)?;
        let spans = [forward, backward, update].concat();
        let peak = spans.iter().position_min_by_key(|own| std::cmp::Reverse(own.memory.peak()));
        let transient = peak_bytes.saturating_sub(stored.peak());
        Ok(TrainingPlan {
            checkpointed,
            step_ns,
            spans,
            peak: peak.unwrap_or(0),
            peak_bytes,
            margin: margin(transient),
            fits: self.has_room(stored, transient),
        })
    }

    /// The layers to checkpoint for the least time that fits, if any choice does.
    pub fn best_checkpoints(
        &self,
        recordings: Recordings,
        control: &Control,
    ) -> Result<Option<Vec<usize>>> {
        let ranks = Ranks::new(self);
        let stored = ranks.stored();
        let fits = |moment: Transient| self.has_room(stored, moment.nbytes());
        if !fits(ranks.updating(recordings.plain)) {
            return Ok(None);
        }
        checkpoints::fastest(&ranks.costs(recordings)?, self.accumulation, fits, control)
    }

    fn has_room(&self, stored: MemoryUse, transient: Bytes) -> bool {
        let needs = stored.peak() + transient + margin(transient);
        let capacity = |&device: &DeviceId| self.cluster.devices[device].capacity;
        self.devices.iter().filter_map(capacity).all(|capacity| needs <= capacity)
    }

    /// The time and the peak of these phases, each with its repeats, on one rank.
    fn simulate(
        &self,
        phases: &[(&Vec<Span>, u64)],
        stored: MemoryUse,
        control: &Control,
    ) -> Result<(f64, Bytes)> {
        let graphs: Vec<_> = phases.iter().map(|own| graph_of(own.0, stored)).try_collect()?;
        let (constraints, device) = (Constraints::default(), self.devices[0]);
        let (mut workload, mut plans) = (Workload(Vec::new()), Vec::new());
        for (graph, &(spans, repeats)) in graphs.iter().zip(phases) {
            let (cluster, runtime) = (self.cluster, Runtime::DATAFLOW);
            let job = Job { graph, cluster, constraints: &constraints, runtime };
            let mapping = Mapping {
                assignment: PerNode::filled(spans.len(), device),
                order: graph.order().to_vec(),
                groups: Groups::default(),
            };
            plans.push(job.evaluate(&mapping, false, Objective::Latency, control)?);
            let blocks = PerNode::filled(spans.len(), 0);
            workload.0.push(Phase { job, repeats: repeats as f64, blocks });
        }
        let whole = workload.summed(plans, None);
        Ok((whole.total_ns, whole.memory[device].peak()))
    }
}

/// A node for each span. It reads the stored tensors, and holds the rest of the span's memory.
fn graph_of(spans: &[Span], stored: MemoryUse) -> Result<Snapshot> {
    let mut graph = Graph::default();
    let mut add = |kind, nbytes| {
        graph.add_tensor(NewTensor { kind, nbytes: Some(nbytes), ..NewTensor::default() })
    };
    let operands =
        vec![add(TensorKind::Weight, stored.weights)?, add(TensorKind::State, stored.optimizer)?];
    let mut holds = Vec::new();
    for span in spans {
        let (operands, costs) = (operands.clone(), vec![(CostKey::Any, span.time)]);
        let node = graph.add_task(NewNode { operands, costs, ..NewNode::default() }, &[])?;
        let nbytes = span.memory.peak().saturating_sub(stored.peak());
        holds.push(Hold { node, nbytes, until: Some(node) });
    }
    let pass = EagerPass { nodes: spans.len() as u32, holds, skipped: Vec::new(), is_total: true };
    graph.set_execution(Execution { pass: Some(pass), ..Execution::default() })?;
    Snapshot::new(Arc::new(graph))
}
