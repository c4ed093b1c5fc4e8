//! The figures of a sharded plan, from its program.

use super::*;
use crate::model::simulate::Simulator;
use crate::model::{Action, Pace, PerDevice, Problem, Resource, Simulation, Work};
use crate::plan::{Figures, Objective, Transfer, Usage};
use crate::tables::Table;

/// A collective that a plan runs.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub kind: Collective,
    pub tensor: TensorId,
    /// A position among the plan's groups.
    pub group: usize,
    pub start_ns: Nanos,
    pub time_ns: Nanos,
}

impl Problem<'_> {
    /// What each device keeps of the weights and the state, and of what its nodes keep.
    fn shared_resident(&self, groups: &[Group]) -> PerDevice<Bytes> {
        let (graph, owners) = (self.graph, self.graph.storage_owners());
        let mut resident = self.cluster.per_device(Bytes::ZERO);
        for group in groups {
            let nodes = graph.order()[group.steps.clone()].iter().copied();
            let reads = nodes.clone().flat_map(|node| graph.data_operands(node));
            let stored = reads.filter(|&&t| graph.is_stored(t)).map(|&t| owners[t]).unique();
            let stored = stored.map(|t| (graph.known_bytes(t), group.held(t).clone()));
            let kept = nodes.map(|node| {
                let split = group.ways.get(&node).and_then(|way| way.split.clone());
                (graph.resident_bytes(node), split.map_or(Layout::Whole, |s| Layout::Cut(0, s)))
            });
            for (nbytes, layout) in stored.chain(kept) {
                for (rank, &device) in group.devices.iter().enumerate() {
                    resident[device] += layout.part_of(nbytes, rank);
                }
            }
        }
        resident
    }

    /// Calls `visit` with each action of the groups' program and its start, until it fails.
    pub fn simulate_sharded(
        &self,
        groups: &[Group],
        pace: &Pace,
        mut visit: impl FnMut(&Action, Nanos) -> Result<()>,
    ) -> Result<Simulation> {
        let (mut simulator, mut total) = (Simulator::new(self, pace), Nanos::ZERO);
        self.lower_sharded(groups, |action| {
            total = Nanos::checked_sum([total, action.time, action.issue], "The plan's time")?;
            visit(action, simulator.run(action))
        })?;
        Ok(simulator.finish(self, pace, &self.shared_resident(groups)))
    }

    /// All the figures, from one simulation that `watch` sees too.
    pub fn sharded_figures(
        &self,
        objective: Objective,
        groups: &[Group],
        mut watch: impl FnMut(&Action, Nanos) -> Result<()>,
    ) -> Result<Figures> {
        let mut start_ns = Table::filled(self.len(), Nanos::ZERO);
        let (mut finish_ns, mut transfer_bytes) = (start_ns.clone(), 0);
        let mut usage = self.cluster.per_device(Usage::default());
        let mut issuing = self.cluster.per_device(Nanos::ZERO);
        let run = self.simulate_sharded(groups, &Pace::default(), |action, start| {
            let mut busy = Nanos::ZERO;
            match action.work {
                Work::Compute(node, _) => {
                    (start_ns[node], finish_ns[node], busy) =
                        (start, start + action.time, action.time);
                }
                Work::Send { tensor, .. } | Work::Collective(_, tensor) => {
                    transfer_bytes += u128::from(self.graph.known_bytes(tensor));
                }
                Work::Start | Work::Open(_) | Work::Close(_) => {}
            }
            for &resource in &action.resources {
                if let Resource::Device(device) = resource {
                    usage[device].busy_ns += busy;
                    usage[device].load_ns += action.time;
                    issuing[device] += action.issue;
                }
            }
            watch(action, start)
        })?;
        for (id, device) in self.cluster.devices.entries() {
            let (own, host, footprint) = (usage[id].load_ns, issuing[id], run.footprints[id]);
            usage[id].load_ns = if device.is_host() { own + host } else { own.max(host) };
            (usage[id].resident_bytes, usage[id].peak_bytes) =
                (footprint.resident, footprint.peak());
        }
        let latency_ns = run.latency;
        let period_ns =
            usage.iter().map(|own| own.load_ns).max().unwrap_or_default().min(latency_ns);
        let value = if objective == Objective::Latency { latency_ns.0 } else { period_ns.0 };
        Ok(Figures { value, latency_ns, period_ns, transfer_bytes, start_ns, finish_ns, usage })
    }

    /// The collectives in running order, and the sends between groups by tensor and destination.
    pub fn traffic(&self, groups: &[Group]) -> Result<(Vec<Exchange>, Vec<Transfer>)> {
        let (mut exchanges, mut transfers) = (Vec::new(), Vec::new());
        self.simulate_sharded(groups, &Pace::default(), |action, start_ns| {
            let time_ns = action.time;
            match action.work {
                Work::Collective(kind, tensor) => {
                    let is_it = |group: &Group| group.devices[0] == action.makes[0].device;
                    let group = groups.iter().position(is_it).unwrap_or(0);
                    exchanges.push(Exchange { kind, tensor, group, start_ns, time_ns });
                }
                Work::Send { tensor, source, destination } => {
                    transfers.push(Transfer { tensor, destination, source, start_ns, time_ns });
                }
                _ => {}
            }
            Ok(())
        })?;
        transfers.sort_unstable();
        Ok((exchanges, transfers))
    }
}
