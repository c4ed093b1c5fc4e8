//! Copies of a stage. The program runs on the first, so each other must be able to take its place.

use itertools::Itertools;

use super::Checker;
use crate::Result;
use crate::constraints::{Requirements, Subject};
use crate::model::DeviceId;

impl Checker<'_> {
    /// The device whose work this one does, and how many take turns at that.
    pub(super) fn turns(&self, device: DeviceId) -> (DeviceId, u64) {
        let group = self.plan.replicas.iter().find(|group| group.contains(&device));
        group.map_or((device, 1), |group| (group[0], group.len() as u64))
    }

    pub(super) fn check_replicas(&self, needs: &Requirements) -> Result<()> {
        let Self { graph, cluster, plan, meter, .. } = self;
        if plan.replicas.is_empty() {
            return Ok(());
        }
        require!(graph.states().is_empty(), "A graph with state cannot be replicated.");
        let homes = plan.input_homes.iter().map(|home| home.1);
        let used = plan.assignment.iter().copied().chain(homes).unique().collect_vec();
        let all =
            cluster.ids().filter(|&device| used.contains(&self.turns(device).0)).collect_vec();
        let link = |a, b| cluster.links[cluster.link(a, b)];
        for &copy in &all {
            let (first, name) = (self.turns(copy).0, &cluster.devices[copy]);
            let traits = |d: DeviceId| {
                let own = &cluster.devices[d];
                (
                    &meter.timers[d],
                    own.overlaps_transfers,
                    own.dispatch_ns,
                    own.is_host(),
                    &own.unsupported,
                )
            };
            require!(copy == first || !used.contains(&copy), "{name} has work of its own.");
            require!(
                traits(copy) == traits(first),
                "{name} is not like the device that it copies."
            );
            let mut others = all.iter().map(|&d| (d, self.turns(d).0)).filter(|d| d.1 != first);
            require!(
                others.all(|(other, its)| link(copy, other) == link(first, its)),
                "{name} has other links than the device that it copies."
            );
            for (pin, subjects) in needs.constraints.pins.iter().zip(&needs.pinned) {
                let is_there = |subject: &Subject| self.place(*subject) == Some(first);
                let is_barred =
                    !pin.devices.contains(copy.index()) && subjects.iter().any(is_there);
                require!(
                    !is_barred,
                    "{name} copies what is pinned to {}.",
                    cluster.names(&pin.devices)
                );
            }
        }
        Ok(())
    }
}
