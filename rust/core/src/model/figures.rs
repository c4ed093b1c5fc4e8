//! The figures of a placement, from its program and its loads.

use super::*;
use crate::Result;
use crate::control::Control;
use crate::graph::TensorId;
use crate::memory::arena;
use crate::plan::{Claims, Objective, Plan, Transfer, Usage};
use crate::tables::{Table, sort_by_key};
use crate::units::{Bytes, Nanos};

/// A tensor's buffer on one device, over the steps of the order.
#[derive(Clone, Copy)]
pub struct Lifetime {
    pub tensor: TensorId,
    pub span: arena::Buffer,
}

impl Problem<'_> {
    /// In nanoseconds, or for a volume, in the graph's [`VolumeUnit`].
    pub fn value(&self, objective: Objective, placement: &Placement) -> u64 {
        match objective {
            Objective::Latency => self.simulate(placement).latency.0,
            Objective::Throughput => self.period(&placement.devices).0,
            Objective::MinTransfer => self.volume(&placement.devices),
        }
    }

    fn period(&self, devices: &PerTask<DeviceId>) -> Nanos {
        self.loads(devices).iter().copied().fold(Nanos::ZERO, Nanos::max)
    }

    /// The bytes by which the placement exceeds the devices' capacities, in all.
    pub fn overflow(&self, placement: &Placement) -> Bytes {
        if !self.memory_may_bind {
            return Bytes::ZERO;
        }
        self.excess(&self.simulate(placement).footprints)
    }

    /// The value and the overflow, from at most one simulation, if the value is below `limit`.
    pub fn score(
        &self,
        objective: Objective,
        placement: &Placement,
        limit: u64,
    ) -> Option<(u64, Bytes)> {
        if objective == Objective::Latency {
            let Simulation { latency, footprints } = self.simulate(placement);
            return (latency.0 < limit).then(|| (latency.0, self.excess(&footprints)));
        }
        let value = self.value(objective, placement);
        (value < limit).then(|| (value, self.overflow(placement)))
    }

    fn excess(&self, footprints: &PerDevice<Footprint>) -> Bytes {
        let excess = |device| footprints[device].peak().saturating_sub(self.capacity[device]);
        self.cluster.ids().map(excess).fold(Bytes::ZERO, Bytes::saturating_add)
    }

    /// The buffers that take memory on each device, by ascending tensor.
    pub fn lifetimes(&self, placement: &Placement) -> PerDevice<Vec<Lifetime>> {
        let mut lifetimes = self.cluster.per_device(Vec::<Lifetime>::new());
        let (mut live, mut step) = (Table::default(), 0);
        self.follow(placement, |action, _| {
            for &Buffer { id, tensor, device, bytes, .. } in &action.makes {
                live.put(id, (device, lifetimes[device].len()));
                let span = arena::Buffer { start: step, stop: self.len() as i64, nbytes: bytes };
                lifetimes[device].push(Lifetime { tensor, span });
            }
            step += i64::from(matches!(action.work, Work::Compute(..)));
            for (device, at) in action.frees.iter().map(|&buffer| live[buffer]) {
                lifetimes[device][at].span.stop = step;
            }
        });
        for held in lifetimes.iter_mut() {
            held.retain(|lifetime| !lifetime.span.nbytes.is_zero());
            sort_by_key(held, |lifetime| lifetime.tensor.0);
        }
        lifetimes
    }

    /// The time of the whole graph on each device, if it may all run there and fits.
    fn times_alone(&self) -> PerDevice<Option<Nanos>> {
        let alone = |device: DeviceId| {
            let is_allowed = self.tasks().all(|task| self.demand.allows(task, device));
            let placement = Placement::in_canonical_order(Table::filled(self.len(), device));
            let fits = || {
                self.total_resident <= self.capacity[device] && self.overflow(&placement).is_zero()
            };
            (is_allowed && fits()).then(|| self.busy(&placement.devices)[device])
        };
        let by_twins: Vec<_> = self.twins.iter().map(|twins| alone(twins[0])).collect();
        self.twins_of.map(|&twins| by_twins[twins])
    }

    /// The placement with all its figures, in the caller's ids.
    pub fn plan(
        &self,
        objective: Objective,
        placement: &Placement,
        claims: Claims,
        control: &Control,
    ) -> Result<Plan> {
        let devices = &placement.devices;
        let mut start_ns = Table::filled(self.len(), Nanos::ZERO);
        let (mut finish_ns, mut transfers) = (start_ns.clone(), Vec::new());
        let simulation = self.try_simulate(placement, |action, start| {
            match action.work {
                Work::Start => {}
                Work::Compute(node, _) => {
                    (start_ns[node], finish_ns[node]) = (start, start + action.time);
                }
                Work::Send { tensor, source, destination } => transfers.push(Transfer {
                    tensor,
                    destination,
                    source,
                    start_ns: start,
                    time_ns: action.time,
                }),
            }
            control.check()
        })?;
        sort_by_key(&mut transfers, |transfer| transfer.tensor.0);
        transfers.chunk_by_mut(|a, b| a.tensor == b.tensor).for_each(<[_]>::sort_unstable);

        let (busy, loads) = (self.busy(devices), self.loads(devices));
        let usage = |device| Usage {
            busy_ns: busy[device],
            load_ns: loads[device],
            resident_bytes: simulation.footprints[device].resident,
            peak_bytes: simulation.footprints[device].peak(),
        };
        let period_ns = loads.iter().copied().fold(Nanos::ZERO, Nanos::max);
        let home = |input: FlowId| (self.flows[input].tensor, self.home(input, devices));
        Ok(Plan {
            objective,
            value: match objective {
                Objective::Latency => simulation.latency.0,
                Objective::Throughput => period_ns.0,
                Objective::MinTransfer => self.volume(devices),
            },
            claims,
            latency_ns: simulation.latency,
            period_ns,
            assignment: self.task_of.map(|&task| devices[task]),
            order: placement.order.iter().map(|&task| self.node(task)).collect(),
            start_ns,
            finish_ns,
            input_homes: self.inputs().map(home).collect(),
            transfers,
            usage: self.cluster.ids().map(usage).collect(),
            alone_ns: self.times_alone(),
        })
    }
}
