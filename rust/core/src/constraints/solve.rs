//! Requirements as a unification problem whose values are sets of devices that intersect.
//!
//! Each node and each constrained input is a first-order domain. A body is a higher-order domain
//! over its nodes, collapsed onto the node that holds it.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Requirements, Subject};
use crate::Result;
use crate::graph::{CostKey, NodeId, PerNode, Snapshot, TensorId};
use crate::model::Timer;
use crate::model::{Cluster, DeviceId, DeviceSet};
use crate::tables::{BLOCK, id};
use crate::unify::{Domain, Lattice, Unifier};

id!(
    /// An interned, non-empty [`DeviceSet`].
    SetId
);

impl SetId {
    pub const ALL: Self = Self(0);
}

#[derive(Clone, Debug)]
pub struct Sets(IndexSet<DeviceSet, FxBuildHasher>);

impl Sets {
    pub fn new(cluster: &Cluster) -> Self {
        Self([cluster.subset(|_| true)].into_iter().collect())
    }

    /// `None` for the empty set.
    pub fn intern(&mut self, set: DeviceSet) -> Option<SetId> {
        (!set.is_clear()).then(|| SetId::new(self.0.insert_full(set).0))
    }

    pub fn get(&self, id: SetId) -> &DeviceSet {
        &self.0[id.index()]
    }

    /// Whether the only set is that of all devices.
    pub fn is_trivial(&self) -> bool {
        self.0.len() == 1
    }

    pub fn iter(&self) -> impl Iterator<Item = &DeviceSet> {
        self.0.iter()
    }

    #[inline]
    pub fn contains(&self, id: SetId, device: DeviceId) -> bool {
        id == SetId::ALL || self.get(id).contains(device.index())
    }

    /// `preferred` if it is in the set, and otherwise the set's first device.
    #[inline]
    pub fn nearest(&self, id: SetId, preferred: DeviceId) -> DeviceId {
        if self.contains(id, preferred) {
            return preferred;
        }
        self.get(id).minimum().map_or(preferred, DeviceId::new)
    }
}

impl Lattice for Sets {
    type Value = SetId;

    fn merge(&mut self, a: SetId, b: SetId) -> Option<SetId> {
        if a == b || a.min(b) == SetId::ALL {
            return Some(a.max(b));
        }
        self.intern(self.get(a) & self.get(b))
    }
}

/// Solved constraints. Any assignment within them keeps every requirement.
pub struct Rules {
    pub sets: Sets,
    /// A label shared by exactly the nodes that must share a device.
    pub group: PerNode<u32>,
    /// Where each node's group may run.
    pub allowed: PerNode<SetId>,
    /// Where each constrained input may live, and a node of its group if that has one.
    pub inputs: FxHashMap<TensorId, (SetId, Option<NodeId>)>,
}

#[derive(Clone, Copy)]
pub(super) enum Cause {
    Pin(usize),
    Unsupported,
    NoCost,
    TooFewCores,
}

/// A limit on where one subject may be.
pub(super) struct Restriction {
    pub subject: Subject,
    /// `None` if no device will do.
    pub devices: Option<SetId>,
    pub cause: Cause,
}

pub(super) struct Solver<'a> {
    pub graph: &'a Snapshot,
    pub cluster: &'a Cluster,
    pub requirements: &'a Requirements<'a>,
    /// The groups, in which an input brings along the node that it lives with.
    pub groups: Vec<Vec<Subject>>,
    pub unifier: Unifier<Sets>,
    /// The domain of each body's first node; its other nodes follow.
    pub bodies: Vec<(NodeId, Domain)>,
    inputs: FxHashMap<TensorId, Domain>,
}

impl Solver<'_> {
    pub fn domain(&self, subject: Subject) -> Domain {
        match subject {
            Subject::Node(node) | Subject::Reader(node, _) => Domain(node.0),
            Subject::Inner(node, position) => {
                let body = self.bodies.partition_point(|&(holder, _)| holder < node);
                Domain(self.bodies[body].1.0 + position)
            }
            Subject::Input(input) => self.inputs[&input],
        }
    }

    /// Every domain is still open here, so none of these unifications can fail.
    fn join_equals(&mut self) {
        let Requirements { constraints, pinned, groups } = self.requirements;
        for subject in pinned.iter().chain(groups).flatten() {
            if let Subject::Input(input) = *subject {
                self.inputs.entry(input).or_insert_with(|| self.unifier.first_order(SetId::ALL));
            }
        }
        for node in self.graph.nodes().filter(|&node| !self.graph.body(node).is_empty()) {
            let body = self.graph.body(node).iter();
            let parts: Vec<_> = body.map(|_| self.unifier.first_order(SetId::ALL)).collect();
            self.bodies.push((node, parts[0]));
            let body = self.unifier.higher_order(parts);
            _ = self.unifier.collapse(Domain(node.0), body);
        }
        for block in constraints.pairs().chunks(BLOCK) {
            block.as_flattened().iter().for_each(|node| self.unifier.warm(Domain(node.0)));
            for &[a, b] in block {
                _ = self.unifier.unify(Domain(a.0), Domain(b.0));
            }
        }
        for pair in self.groups.iter().flat_map(|group| group.windows(2)) {
            _ = self.unifier.unify(self.domain(pair[0]), self.domain(pair[1]));
        }
    }

    fn pins(&mut self) -> Vec<Restriction> {
        let (mut all, sets) = (Vec::new(), &mut self.unifier.lattice);
        let pins = self.requirements.constraints.pins.iter().zip(&self.requirements.pinned);
        for (index, (pin, subjects)) in pins.enumerate() {
            let (devices, cause) = (sets.intern(pin.devices.clone()), Cause::Pin(index));
            all.extend(subjects.iter().map(|&subject| Restriction { subject, devices, cause }));
        }
        all
    }

    /// What the devices cannot run.
    fn abilities(&mut self) -> Result<Vec<Restriction>> {
        let (graph, cluster, sets) = (self.graph, self.cluster, &mut self.unifier.lattice);
        let mut all = Vec::new();
        if cluster.devices.iter().any(|device| !device.unsupported.is_empty()) {
            let mut support = FxHashMap::default();
            // Folded nodes are worked out ahead of time or by the host, so they need no kernel.
            for node in graph.nodes().filter(|&node| !graph.is_folded(node)) {
                let body = graph.body(node).iter().zip(0..);
                let inner =
                    body.map(|(inner, i)| (Subject::Inner(node, i), inner.operator.as_str()));
                for (subject, operator) in
                    inner.chain(graph.operators(node).map(|name| (Subject::Node(node), name)))
                {
                    let devices = *support.entry(operator).or_insert_with(|| {
                        sets.intern(cluster.subset(|d| cluster.devices[d].supports(operator)))
                    });
                    all.push(Restriction { subject, devices, cause: Cause::Unsupported });
                }
            }
        }
        let timers = Timer::all(graph, cluster)?;
        if graph
            .costs()
            .keys()
            .iter()
            .any(|key| matches!(key, CostKey::Type(_) | CostKey::Device(..)))
        {
            for node in graph.nodes() {
                let devices = sets.intern(cluster.subset(|d| timers[d].can_run(graph, node)));
                all.push(Restriction {
                    subject: Subject::Node(node),
                    devices,
                    cause: Cause::NoCost,
                });
            }
        }
        for node in graph.nodes().take_while(|_| graph.workflow().is_some() && cluster.has_cores())
        {
            let has_enough =
                |d| cluster.devices[d].cores == 1 || cluster.devices[d].cores >= graph.cores(node);
            let (subject, devices) = (Subject::Node(node), sets.intern(cluster.subset(has_enough)));
            all.push(Restriction { subject, devices, cause: Cause::TooFewCores });
        }
        all.retain(|restriction| restriction.devices != Some(SetId::ALL));
        Ok(all)
    }
}

impl Requirements<'_> {
    fn groups_with_hosts(&self, graph: &Snapshot) -> Vec<Vec<Subject>> {
        let has_inputs = self.groups.iter().flatten().any(|subject| subject.node().is_none());
        let inputs = if has_inputs { graph.inputs() } else { Vec::new() };
        let first_readers: FxHashMap<_, _> = inputs.into_iter().collect();
        let host = |subject: &Subject| match *subject {
            Subject::Input(input) => Some(Subject::Reader((*first_readers.get(&input)?)?, input)),
            _ => None,
        };
        let with_hosts =
            |group: &Vec<_>| group.iter().copied().chain(group.iter().filter_map(host)).collect();
        self.groups.iter().map(with_hosts).collect()
    }

    /// With `pins_only`, the devices are mere names, and any of them can run anything.
    pub fn solve(&self, graph: &Snapshot, cluster: &Cluster, pins_only: bool) -> Result<Rules> {
        let unifier = Unifier::new(Sets::new(cluster), graph.num_nodes(), SetId::ALL);
        let (bodies, inputs) = Default::default();
        let groups = self.groups_with_hosts(graph);
        let mut solver =
            Solver { graph, cluster, requirements: self, groups, unifier, bodies, inputs };
        solver.join_equals();

        let mut restrictions = solver.pins();
        if !pins_only {
            restrictions.extend(solver.abilities()?);
        }
        for (index, restriction) in restrictions.iter().enumerate() {
            let limit = restriction.devices.map(|devices| solver.unifier.first_order(devices));
            let subject = solver.domain(restriction.subject);
            if limit.is_none_or(|limit| solver.unifier.unify(subject, limit).is_err()) {
                return Err(solver.explain(&restrictions[..index], restriction));
            }
        }

        let Solver { mut unifier, inputs, groups, .. } = solver;
        let group: PerNode<u32> =
            graph.nodes().map(|node| unifier.find(Domain(node.0)).0).collect();
        let mut allowed_in = |domain| unifier.value(domain).unwrap_or(SetId::ALL);
        let allowed = group.iter().map(|&root| allowed_in(Domain(root))).collect();
        let grouped = groups.iter().flatten().filter(|_| !inputs.is_empty());
        let members: FxHashMap<_, _> =
            grouped.filter_map(|subject| subject.node()).map(|node| (group[node], node)).collect();
        let resolve = |(input, domain)| {
            let member = members.get(&unifier.find(domain).0).copied();
            (input, (unifier.value(domain).unwrap_or(SetId::ALL), member))
        };
        let inputs = inputs.into_iter().map(resolve).collect();
        Ok(Rules { sets: unifier.lattice, group, allowed, inputs })
    }
}
