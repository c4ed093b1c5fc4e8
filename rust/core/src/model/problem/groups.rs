//! A problem in which some devices stand for groups: exactly, or as a picture for the searches.

use itertools::Itertools;

use super::*;
use crate::Result;
use crate::unify::Lattice;
use crate::units::narrow;

impl Problem<'_> {
    /// The problem for one placement with these groups. A leader's times become its group's.
    pub fn with_groups(mut self, groups: Groups, devices: &PerTask<DeviceId>) -> Result<Self> {
        for group in &groups.0 {
            group.ranks().iter().for_each(|&rank| self.copies[rank] = group.replicas.len() as u64);
        }
        if groups.is_sharded() {
            // Which tasks are passive must not change.
            self.skeleton();
            let class = self.demand.speed_up(groups.0[0].leader(), 1);
            for (task, &device) in devices.entries() {
                let Some(group) = groups.sharded_at(device) else { continue };
                let (node, at) = (self.node(task), task.index() * self.demand.classes + class);
                let layouts = group.layouts(self.graph, node);
                self.demand.time[at] =
                    self.cost_model.shared_time(node, &layouts, group.ranks())?;
                self.demand.class_of[device] = class;
            }
            self.check_group_totals(&groups, devices)?;
        }
        Ok(Self { groups, ..self })
    }

    /// At worst, each tensor of each node is all-reduced with padding, and sent to every device.
    fn check_group_totals(&self, groups: &Groups, devices: &PerTask<DeviceId>) -> Result<u64> {
        let (cluster, count) = (self.cluster, self.cluster.len() as u64);
        let largest = self.flows.iter().map(|flow| flow.bytes.0).max().unwrap_or(0);
        let padded = Bytes(largest.saturating_mul(count));
        let reduce =
            |own: &Group| cluster.collective_time(Collective::AllReduce, own.ranks(), padded);
        let collective = groups.0.iter().map(reduce).max().map_or(0, u128::from);
        let send = self.prices.iter().max().map_or(0, |&price| u128::from(price));
        let issue = cluster.devices.iter().map(|d| u128::from(d.dispatch_ns)).max().unwrap_or(0);
        let time = |(task, &device): (TaskId, &DeviceId)| {
            let tensors = self.graph.tensors_of(self.node(task)).count() as u128 + 1;
            let issue = issue * u128::from(self.cost_model.dispatches(self.node(task)));
            u128::from(self.demand.time(task, device))
                + tensors * (collective + issue + send * u128::from(count))
        };
        narrow(devices.entries().map(time).sum(), "The plan's time")
    }

    /// The host's time to issue the task to the device, or to the group that it leads.
    pub fn issue(&self, task: TaskId, device: DeviceId) -> Nanos {
        let (time, ranks) = (self.demand.time(task, device), self.groups.ranks(&device));
        self.cost_model.shared_issue(time, ranks) * self.cost_model.dispatches(self.node(task))
    }

    /// Whether the inputs reach every group without being sent, as each rank is called with them.
    pub fn is_given_to_all(&self, flow: FlowId) -> bool {
        self.is_input(flow) && self.groups.is_sharded()
    }

    /// How long the flow takes from one device, or group, to another.
    #[inline]
    pub fn send_time(&self, flow: FlowId, from: DeviceId, to: DeviceId) -> Nanos {
        if !self.groups.is_sharded() {
            return self.price(flow, from, to);
        }
        let (senders, receivers) = (self.groups.ranks(&from), self.groups.ranks(&to));
        self.cluster.handover_time(senders, receivers, |a, b| self.price(flow, a, b))
    }

    /// The links and buses that such a send occupies.
    pub fn wires(&self, from: DeviceId, to: DeviceId, mut visit: impl FnMut(Resource)) {
        if !self.groups.is_sharded() {
            return visit(Resource::link(self.cluster, from, to));
        }
        let hops = hops(self.groups.ranks(&from), self.groups.ranks(&to));
        hops.map(|(a, b)| Resource::link(self.cluster, a, b)).unique().for_each(visit);
    }

    /// A picture for the searches, in which only the leaders of `groups` are left. Each is as fast
    /// as all its devices together, and has the memory of one replica. `None` if that leaves a task
    /// with no device.
    pub fn merging(&self, groups: &[Group]) -> Option<Self> {
        // Which tasks are passive must not change.
        let mut problem = Self { skeleton: self.skeleton().clone().into(), ..self.clone() };
        let demand = &mut problem.demand;
        let leads = |device| groups.iter().any(|group| group.leader() == device);
        let leaders = demand.sets.intern(self.cluster.subset(leads))?;
        for task in self.tasks() {
            demand.allowed[task] = demand.sets.merge(demand.allowed[task], leaders)?;
        }
        let mut classes: Vec<(_, usize)> = Vec::new();
        for group in groups.iter().filter(|group| group.devices().count() > 1) {
            let (leader, size) = (group.leader(), group.devices().count() as u64);
            let key = (demand.class_of[leader], size);
            match classes.iter().find(|(other, _)| *other == key) {
                Some(&(_, class)) => demand.class_of[leader] = class,
                None => classes.push((key, demand.speed_up(leader, size))),
            }
            let capacities = group.ranks().iter().map(|&rank| self.capacity[rank]);
            problem.capacity[leader] = capacities.fold(Bytes::ZERO, Bytes::saturating_add);
        }
        problem.find_device_classes();
        Some(problem)
    }
}
