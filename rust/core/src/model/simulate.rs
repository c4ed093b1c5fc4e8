//! Running a program on paper: each action starts as early as it can. O(1) for each buffer it names.

use std::convert::Infallible;

use super::*;
use crate::graph::PerNode;
use crate::tables::Table;
use crate::units::{Bytes, Nanos};

/// The memory of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub resident: Bytes,
    /// The most that its buffers take at once.
    pub activations: Bytes,
}

impl Footprint {
    pub fn peak(self) -> Bytes {
        self.resident + self.activations
    }
}

pub struct Simulation {
    pub latency: Nanos,
    pub footprints: PerDevice<Footprint>,
}

/// What is known of a live buffer.
#[derive(Clone, Default, PartialEq)]
struct Live {
    device: DeviceId,
    bytes: Bytes,
    written: Nanos,
}

struct Simulator {
    free_at: PerDevice<Nanos>,
    finish: PerNode<Nanos>,
    buffers: Table<BufferId, Live>,
    used: PerDevice<Bytes>,
    result: Simulation,
}

impl Simulator {
    /// Returns the action's start.
    fn run(&mut self, action: &Action) -> Nanos {
        let resources = action.resources.iter().map(|&Resource::Device(d)| self.free_at[d]);
        let nodes = action.after.iter().map(|&node| self.finish[node]);
        let operands = action.reads.iter().map(|&buffer| self.buffers[buffer].written);
        let start = resources.chain(nodes).chain(operands).fold(Nanos::ZERO, Nanos::max);
        let finish = start + action.time;

        action.resources.iter().for_each(|&Resource::Device(d)| self.free_at[d] = finish);
        if let Work::Compute(node, _) = action.work {
            self.finish[node] = finish;
        }
        self.result.latency = self.result.latency.max(finish);
        for &Buffer { id, device, bytes, .. } in &action.makes {
            self.buffers.put(id, Live { device, bytes, written: Nanos::ZERO });
            self.used[device] += bytes;
            let peak = &mut self.result.footprints[device].activations;
            *peak = self.used[device].max(*peak);
        }
        action.writes.iter().for_each(|&buffer| self.buffers[buffer].written = finish);
        for &buffer in &action.frees {
            self.used[self.buffers[buffer].device] -= self.buffers[buffer].bytes;
        }
        start
    }
}

impl Problem<'_> {
    /// Calls `visit` with each action of the placement's program and its start, until it fails.
    pub fn try_simulate<E>(
        &self,
        placement: &Placement,
        mut visit: impl FnMut(&Action, Nanos) -> Result<(), E>,
    ) -> Result<Simulation, E> {
        let footprint = |&resident: &Bytes| Footprint { resident, activations: Bytes::ZERO };
        let footprints = self.resident(&placement.devices).map(footprint);
        let mut simulator = Simulator {
            free_at: self.cluster.per_device(Nanos::ZERO),
            finish: Table::filled(self.len(), Nanos::ZERO),
            buffers: Table::default(),
            used: self.cluster.per_device(Bytes::ZERO),
            result: Simulation { latency: Nanos::ZERO, footprints },
        };
        self.lower(placement, |action| visit(action, simulator.run(action)))?;
        Ok(simulator.result)
    }

    /// As [`Self::try_simulate`], for a visitor that cannot fail.
    pub fn follow(
        &self,
        placement: &Placement,
        mut visit: impl FnMut(&Action, Nanos),
    ) -> Simulation {
        let Ok(simulation) = self.try_simulate::<Infallible>(placement, |action, start| {
            visit(action, start);
            Ok(())
        });
        simulation
    }

    pub fn simulate(&self, placement: &Placement) -> Simulation {
        self.follow(placement, |_, _| ())
    }
}
