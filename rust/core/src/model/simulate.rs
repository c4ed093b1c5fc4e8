//! Simulating a program: each action starts as early as it can. O(1) for each buffer it names.
//!
//! Under `dataflow` a producer can run far ahead of its readers. If the results would then not fit,
//! the program is run again, and each action also waits for room for what it makes. The other
//! runtimes give out memory in program order, or to each stage apart, so their steps tell it all.

use std::convert::Infallible;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::*;
use crate::Result;
use crate::control::pipe;
use crate::graph::{PerNode, TensorId};
use crate::tables::{Column, Table};
use crate::units::{Bytes, Nanos};

pub struct Simulation {
    pub latency: Nanos,
    pub finish: PerNode<Nanos>,
    pub footprints: PerDevice<Footprint>,
    pub ledgers: PerDevice<Ledger>,
}

/// How a placement's timeline treats memory, and under `workers` the times that follow.
#[derive(Clone, Default)]
pub struct MemoryPolicy {
    /// If producers must wait, the room that each device has for activations.
    pub room: Option<PerDevice<Bytes>>,
    /// Whether peaks are those of the timeline, and not of the steps.
    pub peaks_in_time: bool,
    /// Whether the ledgers must have the timeline, even if peaks do not need it.
    pub records: bool,
    /// Without one, transfers do not compete and each device has one core.
    pub timetable: Option<Arc<Timetable>>,
}

/// What is known of a live buffer.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Live {
    tensor: TensorId,
    device: DeviceId,
    bytes: Bytes,
    written: Nanos,
    last_use: Nanos,
}

struct Simulator {
    devices: PerDevice<Nanos>,
    /// When the links and the host are free.
    others: FxHashMap<Resource, Nanos>,
    finish: PerNode<Nanos>,
    buffers: Table<BufferId, Live>,
    within: Column<BufferId, Option<BufferId>>,
    ledgers: PerDevice<Ledger>,
    timetable: Option<Arc<Timetable>>,
    has_stage: PerDevice<bool>,
    latency: Nanos,
}

impl Simulator {
    fn new(problem: &Problem, policy: &MemoryPolicy) -> Self {
        let ledger = |device| match policy.records || policy.peaks_in_time {
            true => Ledger::recording(policy.room.as_ref().map(|room| room[device])),
            false => Ledger::default(),
        };
        Self {
            devices: problem.cluster.per_device(Nanos::ZERO),
            others: FxHashMap::default(),
            finish: Table::filled(problem.len(), Nanos::ZERO),
            buffers: Table::with_capacity(problem.flows.len() / 3),
            within: Column::default(),
            ledgers: problem.cluster.ids().map(ledger).collect(),
            timetable: policy.timetable.clone(),
            has_stage: problem.cluster.per_device(false),
            latency: Nanos::ZERO,
        }
    }

    fn finish(
        self,
        problem: &Problem,
        policy: &MemoryPolicy,
        resident: &PerDevice<Bytes>,
    ) -> Simulation {
        let Self { mut ledgers, has_stage, latency, finish, .. } = self;
        let copies = &problem.copies;
        let staged = has_stage.iter().zip(copies).map(|(&has, &count)| u64::from(has) * count);
        let batches = batches_in_flight(staged.sum::<u64>() as usize);
        let footprint = |device: DeviceId| {
            let ledger = &mut ledgers[device];
            let slack = problem.cost_model.arena_slack(ledger.peak, device);
            ledger.queue(batches.div_ceil(copies[device]) - 1, slack);
            let activations =
                if policy.peaks_in_time { ledger.peak_in_time() } else { ledger.peak };
            Footprint { resident: resident[device], activations }
        };
        let footprints = problem.cluster.ids().map(footprint).collect();
        Simulation { latency, finish, footprints, ledgers }
    }

    #[inline]
    fn free_at(&mut self, resource: Resource) -> &mut Nanos {
        match resource {
            Resource::Device(device) => &mut self.devices[device],
            _ => self.others.entry(resource).or_default(),
        }
    }

    /// Gives each action of the block its start.
    fn run_block(&mut self, block: &mut Block) {
        let mut starts = std::mem::take(&mut block.starts);
        block.for_each(
            #[inline(always)]
            |action, at| {
                block.look_ahead(at, |id| self.buffers.prefetch(id));
                starts.push(self.run(action));
            },
        );
        block.starts = starts;
    }

    /// Returns the action's start.
    #[inline(always)]
    fn run(&mut self, action: Action) -> Nanos {
        let nodes = action.after.iter().map(|&node| self.finish[node]);
        let operands = action.reads.iter().map(|&buffer| self.buffers[buffer].written);
        let mut start = nodes.chain(operands).fold(Nanos::ZERO, Nanos::max);
        if !action.issue.is_zero() {
            *self.free_at(Resource::Host) += action.issue;
            start = start.max(*self.free_at(Resource::Host));
        }
        action.resources.iter().for_each(|&resource| start = start.max(*self.free_at(resource)));
        action.makes.iter().for_each(|b| start = start.max(self.ledgers[b.device].ask(b.bytes)));
        action.takes.iter().for_each(|&(d, bytes)| start = start.max(self.ledgers[d].ask(bytes)));
        if let (Work::Compute(node, _), Some(timetable)) = (action.work, &self.timetable) {
            start = timetable.starts[node];
        }
        let finish = start + action.time;

        action.resources.iter().for_each(|&resource| *self.free_at(resource) = finish);
        self.latency = self.latency.max(finish);
        match action.work {
            Work::Compute(node, _) => self.finish[node] = finish,
            Work::Open(device) => self.has_stage[device] = true,
            Work::Close(device) => self.ledgers[device].retain(finish),
            Work::Start | Work::Send { .. } | Work::Collective(..) => {}
        }
        self.account(action, start, finish);
        start
    }

    #[inline(always)]
    fn account(&mut self, action: Action, start: Nanos, finish: Nanos) {
        let Self { buffers, within, ledgers, .. } = self;
        for &Buffer { id, tensor, device, bytes, within: base } in action.makes {
            buffers.put(id, Live { tensor, device, bytes, written: Nanos::ZERO, last_use: finish });
            within.set(id, base);
            ledgers[device].given(start, bytes, Some(tensor));
        }
        action.takes.iter().for_each(|&(device, bytes)| ledgers[device].given(start, bytes, None));
        action.writes.iter().for_each(|&id| buffers[id].written = finish);
        for &id in action.reads.iter().chain(action.keeps) {
            buffers[id].last_use = buffers[id].last_use.max(finish);
        }
        for &id in action.frees {
            let Live { tensor, device, bytes, last_use, .. } = buffers[id];
            if let Some(base) = within[id] {
                buffers[base].last_use = buffers[base].last_use.max(last_use);
            }
            ledgers[device].release(last_use, bytes, Some(tensor));
        }
        action
            .returns
            .iter()
            .for_each(|&(device, bytes)| ledgers[device].release(finish, bytes, None));
    }
}

impl Problem<'_> {
    /// Calls `pass_on` with each block of the placement's program once it has its starts, until that
    /// fails. A large program is lowered on another thread, if there is one.
    pub fn try_simulate(
        &self,
        placement: &Placement,
        policy: &MemoryPolicy,
        pass_on: &mut (dyn FnMut(&Block) -> Result<()> + Send),
    ) -> Result<Simulation> {
        let mut simulator = Simulator::new(self, policy);
        let run = |block: &mut Block| {
            simulator.run_block(block);
            pass_on(block)
        };
        pipe(
            !self.fits_cache(),
            |emit| self.lower(placement, policy.timetable.as_deref(), emit),
            run,
        )?;
        Ok(simulator.finish(self, policy, &self.resident(placement)))
    }

    /// Calls `visit` with each action of the placement's program and its start.
    pub fn follow(
        &self,
        placement: &Placement,
        policy: &MemoryPolicy,
        mut visit: impl FnMut(Action, Nanos),
    ) -> Simulation {
        let mut simulator = Simulator::new(self, policy);
        // One copy of the lowering serves every caller.
        let emit: &mut dyn FnMut(&mut Block) -> std::result::Result<(), Infallible> = &mut |block| {
            simulator.run_block(block);
            block.for_each(|action, at| visit(action, block.starts[at]));
            Ok(())
        };
        let Ok(()) = self.lower(placement, policy.timetable.as_deref(), emit);
        simulator.finish(self, policy, &self.resident(placement))
    }

    /// The least memory in which the placement can run, however long its producers wait.
    pub fn needs(&self, placement: &Placement) -> PerDevice<Footprint> {
        self.follow(placement, &MemoryPolicy::default(), |_, _| ()).footprints
    }

    /// Under `dataflow`, where times are given and memory does not bind, peaks are by step, as in the literature.
    pub fn memory_policy(&self, placement: &Placement) -> MemoryPolicy {
        self.policy_and_run(placement).0
    }

    pub fn simulate(&self, placement: &Placement) -> Simulation {
        let (policy, simulation) = self.policy_and_run(placement);
        simulation.unwrap_or_else(|| self.follow(placement, &policy, |_, _| ()))
    }

    /// The policy, and the simulation under it if finding it has made one.
    fn policy_and_run(&self, placement: &Placement) -> (MemoryPolicy, Option<Simulation>) {
        let can_run_ahead = self.runtime.is_dataflow();
        let has_ports = self.runtime.has_ports();
        let timetable = |room| has_ports.then(|| Arc::new(self.timetable(placement, room)));
        let policy = MemoryPolicy {
            peaks_in_time: has_ports || (can_run_ahead && !self.times_are_given),
            timetable: timetable(None),
            ..MemoryPolicy::default()
        };
        if !can_run_ahead || !self.memory_may_bind {
            return (policy, None);
        }
        let mut free =
            self.follow(placement, &MemoryPolicy { records: true, ..policy.clone() }, |_, _| ());
        // A placement that cannot fit is shown in the least memory that it needs.
        let room = |device: DeviceId| {
            let left = self.capacity[device].saturating_sub(free.footprints[device].resident);
            left.max(free.ledgers[device].peak)
        };
        let room: PerDevice<Bytes> = self.cluster.ids().map(room).collect();
        if free.ledgers.iter_mut().zip(&room).all(|(ledger, &room)| ledger.peak_in_time() <= room) {
            return (policy, Some(free));
        }
        let (timetable, room) = (timetable(Some(&room)), (!has_ports).then(|| room.clone()));
        (MemoryPolicy { room, peaks_in_time: true, records: true, timetable }, None)
    }
}
