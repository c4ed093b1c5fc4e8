//! A workload: phases that share stored tensors, such as a prefill and the decode steps after it.
//!
//! Weights and the KV cache must lie in the same place in every phase, so the phases are placed
//! together. Each is then an ordinary plan, which the one model scores and the one checker replays.

mod blocks;

use itertools::Itertools;
use rustc_hash::FxHashMap;

pub use blocks::{BlockMemory, Shortfall};

use crate::Result;
use crate::control::Control;
use crate::graph::{Layout, PerNode};
use crate::job::Job;
use crate::model::{DeviceId, Group, PerDevice, Placement, Problem};
use crate::plan::{Claims, Objective, Plan};
use crate::search::groups::Candidate;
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
}

impl MemoryUse {
    pub fn peak(self) -> Bytes {
        self.weights.saturating_add(self.kv_cache).saturating_add(self.activations)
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
    pub fn place(&self, memory: &BlockMemory, control: &Control) -> Result<Option<WorkloadPlan>> {
        let problems: Vec<Problem> =
            self.0.iter().map(|phase| phase.job.problem()).try_collect()?;
        let phases = || self.0.iter().zip(&problems);
        let placement = |phase: &Phase, devices: &[DeviceId]| {
            let assignment: PerNode<_> = phase.blocks.map(|&block| devices[block]);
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
        let mut times = vec![cluster.per_device(0.0); memory.weights.len()];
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
        let Some(devices) = best else { return Ok(None) };
        let adopt = |(phase, problem): (&Phase, &Problem)| {
            let mapping = problem.mapping(&placement(phase, &devices));
            let plan = phase.job.adopt(&mapping, Objective::Latency, Claims::NONE, control)?;
            Ok(plan.bounded_by(quick_bound(problem, Objective::Latency)))
        };
        let plans = phases().map(adopt).collect::<Result<_>>()?;
        Ok(Some(self.summed(plans, Some(devices))))
    }

    /// The sharded plan that fits, if one is found. The last phase chooses the groups and the
    /// layouts of the stored tensors, and the others get the best plans that keep those.
    ///
    /// The last phase must leave room for the others' activations. How much of the unsharded
    /// `activations` a device holds is known only once they are planned, so all is tried first.
    pub fn shard(&self, activations: Bytes, control: &Control) -> Result<Option<WorkloadPlan>> {
        let Some((last, earlier)) = self.0.split_last() else { return Ok(None) };
        let problem = last.job.sharded().problem()?;
        for share in [1.0, 0.75, 0.5, 0.25, 0.125, 0.0] {
            let spare = Bytes((activations.as_f64() * share) as u64);
            let found =
                last.job.shardings(Objective::Latency, false, spare, Budget::USUAL, control)?;
            let Some(chosen) = Candidate::preferred(&problem, found) else { continue };
            let mut plans = Vec::new();
            for phase in earlier {
                let Some(found) = phase.sharded_like(last, &chosen, control)? else {
                    return Ok(None);
                };
                plans.push(phase.adopt(&found, control)?);
            }
            plans.push(last.adopt(&chosen, control)?);
            return Ok(Some(self.summed(plans, None)));
        }
        Ok(None)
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

    /// The fastest layouts that fit, with the groups and stored tensors that `other` has `chosen`.
    fn sharded_like(
        &self,
        other: &Phase,
        chosen: &Candidate,
        control: &Control,
    ) -> Result<Option<Candidate>> {
        let (graph, theirs, groups) = (self.job.graph, other.job.graph, &chosen.mapping.groups.0);
        let sources =
            theirs.tensors().filter(|&t| theirs.is_stored(t) && theirs.producer(t).is_none());
        let by_name: FxHashMap<_, _> =
            sources.map(|tensor| (theirs.tensor_name(tensor), tensor)).collect();
        let given = |group: &Group| {
            let stored =
                graph.tensors().filter(|&t| graph.is_stored(t) && graph.producer(t).is_none());
            let layout =
                |own| Some((own, group.held(*by_name.get(&graph.tensor_name(own))?).clone()));
            stored.filter_map(layout).collect_vec()
        };
        // Each later group starts with the same block in both phases.
        let start = |(_, nodes): (DeviceId, &[_])| {
            graph.order().iter().position(|&node| self.blocks[node] == other.blocks[nodes[0]])
        };
        let later = chosen.mapping.stretches().skip(1).map(start);
        let starts = [Some(0)].into_iter().chain(later).chain([Some(graph.num_nodes())]);
        let Some(starts) =
            starts.collect::<Option<Vec<_>>>().filter(|s| s.is_sorted_by(|a, b| a < b))
        else {
            return Ok(None);
        };
        let line = groups.iter().zip(starts.windows(2).map(|pair| pair[0]..pair[1])).collect_vec();
        let problem = self.job.sharded().problem()?;
        let search = Search::new(&problem, control, Budget::USUAL);
        let sharder = Sharder::new(&search, Objective::Latency, Bytes::ZERO)?;
        sharder.laid_out(&line, &groups.iter().map(given).collect_vec())
    }

    fn adopt(&self, found: &Candidate, control: &Control) -> Result<Plan> {
        let (objective, problem) = (Objective::Latency, self.job.sharded().problem()?);
        let bound = shard::bound(&problem, objective)?.min(quick_bound(&problem, objective));
        Ok(self.job.adopt(&found.mapping, objective, Claims::NONE, control)?.bounded_by(bound))
    }
}
