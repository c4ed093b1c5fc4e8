//! Groups of devices. The program names only a group's leader, so each other device must be allowed
//! to do the same work, and each replica must be able to take the place of the first.

use itertools::Itertools;

use super::{Checker, check_order};
use crate::Result;
use crate::constraints::{Requirements, Subject};
use crate::graph::{Layout, Snapshot, Split};
use crate::model::{Cluster, Collective, DeviceId, Group, Mapping};
use crate::units::Bytes;

/// What must hold before a mapping can be lowered.
pub fn check_mapping(graph: &Snapshot, cluster: &Cluster, mapping: &Mapping) -> Result<()> {
    let Mapping { assignment, order, groups } = mapping;
    check_order(graph, cluster, assignment, order)?;
    let devices = || groups.0.iter().flat_map(Group::devices);
    require!(
        devices().all(|device| device.index() < cluster.len()) && devices().all_unique(),
        "Each group needs devices of the cluster, and none of another group's."
    );
    if groups.is_sharded() {
        let leaders = mapping.stretches().map(|(leader, _)| groups.sharded_at(leader));
        require!(
            leaders.eq(groups.0.iter().map(Some)) && order == graph.order(),
            "The groups of a sharded plan do not run the nodes in turn, each one stretch."
        );
    }
    groups.0.iter().try_for_each(|group| check_splits(graph, group))
}

fn check_splits(graph: &Snapshot, group: &Group) -> Result<()> {
    let fits = |split: &Split, extent: u64| {
        split.ends.len() == group.ranks().len()
            && [0].iter().chain(&*split.ends).is_sorted_by(|a, b| a < b)
            && split.divides(extent)
    };
    for (&node, way) in &group.ops {
        graph.check_node(node)?;
        let is_sound = graph.factors(node).get(way.factor).is_some_and(|factor| match &way.split {
            Some(split) => !factor.is_linearity() && fits(split, factor.extent),
            None => factor.is_linearity(),
        });
        require!(is_sound, "'{}' cannot be divided in that way.", graph.node_name(node));
    }
    for (&tensor, layout) in &group.held {
        graph.check_tensors(&[tensor])?;
        let is_sound = match layout {
            Layout::Shard(axis, split) => {
                let extent = graph.shape(tensor).and_then(|shape| shape.get(*axis as usize));
                extent.is_some_and(|&extent| fits(split, extent))
            }
            Layout::Partial => !graph.is_stored(tensor),
            Layout::Replicate => true,
        };
        require!(is_sound, "'{}' cannot be held in that layout.", graph.tensor_name(tensor));
    }
    Ok(())
}

impl Checker<'_> {
    pub(super) fn check_groups(&self, needs: &Requirements) -> Result<()> {
        let Self { graph, cluster, plan, groups, .. } = self;
        if groups.0.is_empty() {
            return Ok(());
        }
        let homes = plan.input_homes.iter().map(|home| home.1);
        let leaders = plan.mapping.assignment.iter().copied().chain(homes).unique().collect_vec();
        for &device in &leaders {
            let name = &cluster.devices[device];
            require!(groups.role(device).leader == device, "{name} has work outside its group.");
        }
        for (pin, subjects) in needs.constraints.pins.iter().zip(&needs.pinned) {
            // Every group of a sharded plan is given the inputs that it reads.
            let readers = |subject: &Subject| match *subject {
                Subject::Input(input) if self.is_sharded => {
                    let readers = graph.nodes().filter(|&n| graph.operands(n).contains(&input));
                    readers.map(|node| plan.mapping.assignment[node]).collect()
                }
                _ => Vec::from_iter(self.place(*subject)),
            };
            for device in subjects.iter().flat_map(readers).unique().flat_map(|d| groups.members(d))
            {
                require!(
                    pin.devices.contains(device.index()),
                    "{} shares or copies what is pinned to {}.",
                    cluster.devices[device],
                    cluster.names(&pin.devices)
                );
            }
        }
        let copied = groups.0.iter().filter(|group| group.replicas.len() > 1);
        copied.into_iter().try_for_each(|group| self.check_replicas(group, &leaders))
    }

    fn check_replicas(&self, group: &Group, leaders: &[DeviceId]) -> Result<()> {
        let Self { graph, cluster, groups, cost_model, .. } = self;
        require!(graph.states().is_empty(), "A graph with state cannot be replicated.");
        let link = |a, b| cluster.links[cluster.link(a, b)];
        let traits = |id: DeviceId| {
            let own = &cluster.devices[id];
            (
                &cost_model.timers[id],
                own.overlaps_transfers,
                own.cores,
                own.dispatch_ns,
                own.is_host(),
                &own.unsupported,
            )
        };
        let others = leaders.iter().filter(|&&leader| leader != group.leader());
        let others = others.flat_map(|&leader| groups.members(leader)).collect_vec();
        for copy in group.devices() {
            let (original, name) = (groups.role(copy).original, &cluster.devices[copy]);
            require!(
                traits(copy) == traits(original),
                "{name} is not like the device that it copies."
            );
            require!(
                others.iter().all(|&d| link(copy, d) == link(original, groups.role(d).original)),
                "{name} has other links than the device that it copies."
            );
        }
        // One size shows the links' latency, and the other their bandwidth.
        let times = |ranks: &Vec<DeviceId>| {
            [0, 1 << 30]
                .map(|size| cluster.collective_time(Collective::AllReduce, ranks, Bytes(size)))
        };
        require!(
            group.replicas.iter().map(times).all_equal(),
            "The replicas of {}'s group have unequal links.",
            cluster.devices[group.leader()]
        );
        Ok(())
    }
}
