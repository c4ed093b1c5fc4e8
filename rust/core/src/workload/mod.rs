//! A workload: phases that share stored tensors, such as a prefill and the decode steps after it.
//!
//! Weights and the KV cache must lie in the same place in every phase, so the phases are placed
//! together. Each is then an ordinary plan, which the one model scores and the one checker replays.

mod blocks;
pub mod training;

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;

pub use blocks::{BlockMemory, Offload, Shortfall};

use crate::Result;
use crate::control::Control;
use crate::graph::{Layout, PerNode, Split, TensorId};
use crate::job::Job;
use crate::model::{DeviceId, Group, PerDevice, Placement, Problem};
use crate::plan::{Claims, Objective, Plan};
use crate::search::shard::{self, Sharder};
use crate::search::{Budget, Search, TIE_MARGIN, quick_bound};
use crate::units::Bytes;

/// The steps of simulation that the search for a better placement of blocks may take.
const JUDGING_STEPS: usize = 2_000_000;

pub struct Phase<'a> {
    /// All phases have one cluster. They name the stored tensors that they share alike.
    pub job: Job<'a>,
    /// How often it runs. A phase may stand for a share of many that are like it.
    pub repeats: f64,
    /// Each node's block, such as a layer. A block is on the same devices in every phase.
    pub blocks: PerNode<usize>,
}

/// It has at least one phase, and the last holds the most state.
pub struct Workload<'a>(pub Vec<Phase<'a>>);

/// A device's memory by role. The parts add up to its peak over all phases.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryUse {
    pub weights: Bytes,
    pub kv_cache: Bytes,
    pub activations: Bytes,
    pub gradients: Bytes,
    pub optimizer: Bytes,
}

impl MemoryUse {
    pub fn peak(self) -> Bytes {
        let roles = [self.weights, self.kv_cache, self.activations, self.gradients, self.optimizer];
        roles.into_iter().fold(Bytes::ZERO, Bytes::saturating_add)
    }
}

pub struct WorkloadPlan {
    /// Of each phase. All have been checked to fit.
    pub plans: Vec<Plan>,
    /// The time of all phases, with their repeats.
    pub total_ns: f64,
    pub memory: PerDevice<MemoryUse>,
    /// Each block's device, unless the blocks are sharded.
    pub devices: Option<Vec<DeviceId>>,
}

impl Workload<'_> {
    /// The fastest placement with each block on one device, if one fits. The first that `memory`
    /// suggests is the simplest, so another must gain more than a tie.
    ///
    /// The weights of so many blocks after the first are `offloaded`. A node whose block is past
    /// the last holds those weights, on the host.
    pub fn place(
        &self,
        memory: &BlockMemory,
        offloaded: usize,
        control: &Control,
    ) -> Result<Option<WorkloadPlan>> {
        let (memory, host) =
            (memory.offloading(offloaded), memory.offload.as_ref().map(|own| own.host));
        let problems: Vec<Problem> =
            self.0.iter().map(|phase| phase.job.problem()).try_collect()?;
        let phases = || self.0.iter().zip(&problems);
        let placement = |phase: &Phase, devices: &[DeviceId]| {
            let assignment: PerNode<_> = phase
                .blocks
                .map(|&block| devices.get(block).copied().or(host).unwrap_or(devices[0]));
            Placement::in_canonical_order(phase.job.graph.per_step(&assignment))
        };
        let judge = |devices: &[DeviceId]| -> Option<f64> {
            let time = |(phase, problem): (&Phase, &Problem)| {
                let (value, overflow) =
                    problem.score(Objective::Latency, &placement(phase, devices), u64::MAX)?;
                overflow.is_zero().then_some(phase.repeats * value as f64)
            };
            phases().map(time).sum()
        };
        // Each block's time on each device, which is a lower bound as one runs at a time.
        let cluster = problems[0].cluster;
        let mut times = vec![cluster.per_device(0.0); memory.weights.len() + 1];
        for (phase, problem) in phases() {
            for (task, device) in problem.tasks().cartesian_product(cluster.ids().collect_vec()) {
                let time = problem.demand.time(task, device).as_f64();
                times[phase.blocks[problem.node(task)]][device] += phase.repeats * time;
            }
        }

        let most = JUDGING_STEPS / problems.iter().map(Problem::size).sum::<usize>();
        let (mut to_beat, mut best) = (f64::INFINITY, None);
        for devices in memory.placements(cluster, &times).take(most.max(8)) {
            control.check()?;
            let busy: f64 = times.iter().zip(&devices).map(|(own, &device)| own[device]).sum();
            if let Some(time) = (busy < to_beat).then(|| judge(&devices)).flatten()
                && time < to_beat
            {
                to_beat = if best.is_none() { time / (1.0 + TIE_MARGIN) } else { time };
                best = Some(devices);
            }
        }
        let Some(mut devices) = best else { return Ok(None) };
        let adopt = |(phase, problem): (&Phase, &Problem)| {
            let mapping = problem.mapping(&placement(phase, &devices));
            let plan = phase.job.adopt(&mapping, Objective::Latency, Claims::NONE, control)?;
            Ok(plan.bounded_by(quick_bound(problem, Objective::Latency)))
        };
        let plans = phases().map(adopt).collect::<Result<_>>()?;
        if let Some(host) = host {
            devices[1..=offloaded].fill(host);
        }
        Ok(Some(self.summed(plans, Some(devices))))
    }

    /// The plan in which each block runs on its tensor-parallel group, if that fits. An engine's
    /// rules say which weights are cut: `cuts` has the number of runs into which each falls, and the
    /// ranks share every run equally. The last phase chooses the layouts of the KV cache.
    pub fn shard(
        &self,
        groups: &[Group],
        cuts: &FxHashMap<String, u64>,
        control: &Control,
    ) -> Result<Option<WorkloadPlan>> {
        let (mut states, mut plans) = (FxHashMap::<String, Layout>::default(), Vec::new());
        for phase in self.0.iter().rev() {
            let graph = phase.job.graph;
            let sources =
                || graph.tensors().filter(|&t| graph.is_stored(t) && graph.producer(t).is_none());
            let given = |group: &Group| {
                let ends: Arc<[u64]> = (1..=group.ranks().len() as u64).collect();
                let layout = |tensor| match cuts.get(&*graph.tensor_name(tensor)) {
                    Some(&outer) => Some(Layout::Shard(0, Split { outer, ends: ends.clone() })),
                    None if graph.is_state(tensor) => {
                        states.get(&*graph.tensor_name(tensor)).cloned()
                    }
                    None => Some(Layout::Replicate),
                };
                sources().filter_map(|tensor| Some((tensor, layout(tensor)?))).collect_vec()
            };
            let given = groups.iter().map(given).collect_vec();
            let Some(plan) = phase.sharded(groups, &given, control)? else { return Ok(None) };
            for (state, home) in plan.input_homes.iter().filter(|home| graph.is_state(home.0)) {
                let group = plan.mapping.groups.led_by(*home);
                let layout = group.map_or(Layout::Replicate, |own| own.held(*state).clone());
                states.insert(graph.tensor_name(*state).to_string(), layout);
            }
            plans.insert(0, plan);
        }
        Ok(Some(self.summed(plans, None)))
    }

    fn summed(&self, plans: Vec<Plan>, devices: Option<Vec<DeviceId>>) -> WorkloadPlan {
        let cluster = self.0[0].job.cluster;
        let (mut memory, mut peaks) =
            (cluster.per_device(MemoryUse::default()), cluster.per_device(Bytes::ZERO));
        let mut total_ns = 0.0;
        for (phase, plan) in self.0.iter().zip(&plans) {
            total_ns += phase.repeats * plan.figures.latency_ns.as_f64();
            let states = phase.states(plan);
            for (device, usage) in plan.figures.usage.entries() {
                let own = &mut memory[device];
                own.weights = own.weights.max(usage.resident_bytes.saturating_sub(states[device]));
                own.kv_cache = own.kv_cache.max(states[device]);
                peaks[device] = peaks[device].max(usage.peak_bytes);
            }
        }
        for (own, peak) in memory.iter_mut().zip(&peaks) {
            own.activations = peak.saturating_sub(own.weights + own.kv_cache);
        }
        WorkloadPlan { plans, total_ns, memory, devices }
    }
}

impl Phase<'_> {
    /// The bytes of state that each device holds.
    fn states(&self, plan: &Plan) -> PerDevice<Bytes> {
        let (graph, groups) = (self.job.graph, &plan.mapping.groups);
        let mut states = self.job.cluster.per_device(Bytes::ZERO);
        for (state, home) in plan.input_homes.iter().filter(|home| graph.is_state(home.0)) {
            let layout = groups.led_by(*home).map_or(&Layout::Replicate, |own| own.held(*state));
            for (rank, &device) in groups.ranks(home).iter().enumerate() {
                states[device] += layout.part_of(graph.known_bytes(*state), rank);
            }
        }
        states
    }

    /// The fastest plan that fits, with a group for each block and the `given` layouts for each.
    fn sharded(
        &self,
        groups: &[Group],
        given: &[Vec<(TensorId, Layout)>],
        control: &Control,
    ) -> Result<Option<Plan>> {
        let (objective, problem) = (Objective::Latency, self.job.sharded().problem()?);
        let start =
            |block| self.job.graph.order().partition_point(|&node| self.blocks[node] < block);
        let line = groups.iter().enumerate().map(|(at, group)| (group, start(at)..start(at + 1)));
        let search = Search::new(&problem, control, Budget::USUAL);
        let found = Sharder::new(&search, objective)?.laid_out(&line.collect_vec(), given)?;
        let Some(found) = found else { return Ok(None) };
        let bound = shard::bound(&problem, objective)?.min(quick_bound(&problem, objective));
        Ok(Some(
            self.job.adopt(&found.mapping, objective, Claims::NONE, control)?.bounded_by(bound),
        ))
    }
}
