//! The figures of a placement, from its program and its loads.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::*;
use crate::Result;
use crate::graph::TensorId;
use crate::memory::arena;
use crate::plan::{Claims, Figures, Objective, Plan, Transfer, Usage};
use crate::tables::sort_by_key;
use crate::units::{Bytes, Nanos};

/// A collective that a plan runs.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub kind: Collective,
    pub tensor: TensorId,
    pub leader: DeviceId,
    pub start_ns: Nanos,
    pub time_ns: Nanos,
}

impl Problem<'_> {
    /// In nanoseconds, or for a volume, in the graph's [`VolumeUnit`].
    pub fn value(&self, objective: Objective, placement: &Placement) -> u64 {
        match objective {
            Objective::Latency => self.simulate(placement).latency.0,
            Objective::Throughput => {
                self.period(&self.loads(placement), || self.simulate(placement).latency).0
            }
            Objective::MinTransfer => self.volume(&placement.devices),
        }
    }

    /// The greatest load. But for `dataflow`, batches can always run one after another instead.
    fn period(
        &self,
        Loads { devices, link, .. }: &Loads,
        latency: impl FnOnce() -> Nanos,
    ) -> Nanos {
        let load = devices.iter().copied().fold(*link, Nanos::max);
        if self.runtime.is_dataflow() { load } else { load.min(latency()) }
    }

    /// The value of a placement that has been simulated.
    pub fn value_of(&self, objective: Objective, placement: &Placement, run: &Simulation) -> u64 {
        match objective {
            Objective::Latency => run.latency.0,
            Objective::Throughput => self.period(&self.loads(placement), || run.latency).0,
            Objective::MinTransfer => self.volume(&placement.devices),
        }
    }

    /// The bytes by which the placement exceeds the devices' capacities, in all.
    pub fn overflow(&self, placement: &Placement) -> Bytes {
        if self.memory_may_bind { self.excess(&self.needs(placement)) } else { Bytes::ZERO }
    }

    /// The value and the overflow, if the value is below `limit`.
    pub fn score(
        &self,
        objective: Objective,
        placement: &Placement,
        limit: u64,
    ) -> Option<(u64, Bytes)> {
        if objective == Objective::Latency && self.runtime.has_ports() && !self.memory_may_bind {
            let latency = self.timetable(placement, None).latency.0;
            return (latency < limit).then_some((latency, Bytes::ZERO));
        }
        if objective == Objective::Latency || !self.runtime.is_dataflow() {
            let run = self.simulate(placement);
            let value = self.value_of(objective, placement, &run);
            return (value < limit).then(|| (value, self.excess(&run.footprints)));
        }
        let value = self.value(objective, placement);
        (value < limit).then(|| (value, self.overflow(placement)))
    }

    pub fn excess(&self, footprints: &PerDevice<Footprint>) -> Bytes {
        let excess = |device| footprints[device].peak().saturating_sub(self.capacity[device]);
        self.cluster.ids().map(excess).fold(Bytes::ZERO, Bytes::saturating_add)
    }

    /// Each device's memory over the placement's own timeline.
    pub fn ledgers(&self, placement: &Placement) -> PerDevice<Ledger> {
        self.follow(
            placement,
            &MemoryPolicy { records: true, ..self.memory_policy(placement) },
            |_, _| (),
        )
        .ledgers
    }

    /// The buffers that take memory on each device, by ascending tensor. Their spans count the
    /// changes of that device's timeline.
    pub fn lifetimes(&self, placement: &Placement) -> PerDevice<Vec<(TensorId, arena::Buffer)>> {
        let lifetimes = |ledger: &mut Ledger| {
            let (mut spans, changes) = (FxHashMap::default(), ledger.timeline());
            for (at, change) in (0..).zip(changes) {
                let Some(tensor) = change.tensor else { continue };
                let (stop, nbytes) = (changes.len() as i64, Bytes(change.bytes.unsigned_abs()));
                let span = arena::Buffer { start: at, stop, nbytes };
                spans
                    .entry(tensor)
                    .and_modify(|span: &mut arena::Buffer| span.stop = at)
                    .or_insert(span);
            }
            let mut held = spans.into_iter().collect_vec();
            sort_by_key(&mut held, |(tensor, _)| tensor.0);
            held
        };
        self.ledgers(placement).iter_mut().map(lifetimes).collect()
    }

    /// The weakest source of the placement's node times, and their expected relative error, in which
    /// each node counts as much as it takes time.
    pub fn accuracy(&self, devices: &PerTask<DeviceId>) -> (TimeSource, f64) {
        let (mut weakest, mut mean, mut total) = (TimeSource::Given, 0.0, 0.0);
        for (task, &device) in devices.entries().filter(|_| !self.times_are_given) {
            let (source, error) =
                self.cost_model.timers[device].source(self.graph, self.node(task));
            let time = self.demand.time(task, device).as_f64();
            (weakest, total) = (weakest.max(source), total + time);
            mean += (error - mean) * (time / total.max(1.0));
        }
        (weakest, mean)
    }

    /// The placement in the caller's ids, as a plan that has no figures yet.
    pub fn draft(
        &self,
        objective: Objective,
        placement: &Placement,
        policy: &MemoryPolicy,
        claims: Claims,
    ) -> Plan {
        let home = |input: FlowId| (self.flows[input].tensor, self.home(input, &placement.devices));
        Plan {
            objective,
            claims,
            mapping: self.mapping(placement),
            input_homes: self.inputs().map(home).sorted_unstable().collect(),
            peaks_in_time: policy.peaks_in_time,
            figures: Figures::default(),
        }
    }

    /// All the figures, from one simulation whose blocks go to `pass_on`.
    pub fn figures(
        &self,
        objective: Objective,
        placement: &Placement,
        policy: &MemoryPolicy,
        loads: Loads,
        pass_on: &mut (dyn FnMut(&Block) -> Result<()> + Send),
    ) -> Result<Figures> {
        let run = self.try_simulate(placement, policy, pass_on)?;
        let time = |&task: &TaskId| self.duration(task, placement.devices[task]);
        let starts =
            run.finish.iter().zip(&self.task_of).map(|(&finish, task)| finish - time(task));
        let start_ns = starts.collect();
        let busy = self.busy(&placement.devices);
        let period_ns = self.period(&loads, || run.latency);
        let usage = |device| {
            let Role { leader, original, data_parallel } = self.groups.role(device);
            Usage {
                busy_ns: Nanos(busy[leader].0.div_ceil(data_parallel)),
                load_ns: loads.devices[original],
                resident_bytes: run.footprints[original].resident,
                peak_bytes: run.footprints[original].peak(),
            }
        };
        let value = match objective {
            Objective::Latency => run.latency.0,
            Objective::Throughput => period_ns.0,
            Objective::MinTransfer => loads.volume,
        };
        let (latency_ns, usage) = (run.latency, self.cluster.ids().map(usage).collect());
        let (finish_ns, transfer_bytes) = (run.finish, loads.bytes_sent);
        Ok(Figures { value, latency_ns, period_ns, transfer_bytes, start_ns, finish_ns, usage })
    }

    /// The collectives in running order, and the transfers by tensor and then destination.
    pub fn traffic(&self, placement: &Placement) -> (Vec<Exchange>, Vec<Transfer>) {
        let (mut exchanges, mut transfers) = (Vec::new(), Vec::new());
        self.follow(placement, &self.memory_policy(placement), |action, start_ns| {
            let time_ns = action.time;
            match action.work {
                Work::Collective(kind, tensor, leader) => {
                    exchanges.push(Exchange { kind, tensor, leader, start_ns, time_ns });
                }
                Work::Send { tensor, source, destination } => {
                    let hops = hops(self.groups.ranks(&source), self.groups.ranks(&destination));
                    transfers.extend(hops.map(|(source, destination)| Transfer {
                        tensor,
                        destination,
                        source,
                        start_ns,
                        time_ns,
                    }));
                }
                _ => {}
            }
        });
        sort_by_key(&mut transfers, |transfer| transfer.tensor.0);
        transfers.chunk_by_mut(|a, b| a.tensor == b.tensor).for_each(<[_]>::sort_unstable);
        (exchanges, transfers)
    }
}
