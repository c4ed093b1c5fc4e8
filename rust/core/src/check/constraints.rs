//! Pins, groups and the shape of a pipeline, each tested on the plan as the manual words it.

use itertools::Itertools;
use petgraph::graph::DiGraph;
use petgraph::unionfind::UnionFind;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Checker;
use crate::Result;
use crate::constraints::{Requirements, Subject};
use crate::graph::{NodeId, Snapshot, TensorId};
use crate::model::{DeviceId, DeviceSet};

/// The nodes and inputs that groups join, directly or through what they have in common.
struct Joined {
    sets: UnionFind<usize>,
    nodes: usize,
}

impl Joined {
    fn new(graph: &Snapshot, needs: &Requirements, readers: &FxHashMap<TensorId, NodeId>) -> Self {
        let (nodes, pairs) = (graph.num_nodes(), needs.constraints.pairs());
        let is_empty = needs.groups.is_empty() && pairs.is_empty();
        let count = if is_empty { 0 } else { nodes + graph.num_tensors() };
        let mut joined = Self { sets: UnionFind::new(count), nodes };
        pairs.iter().for_each(|&[a, b]| joined.join(Subject::Node(a), Subject::Node(b)));
        for group in &needs.groups {
            for &subject in group {
                joined.join(group[0], subject);
                if let Subject::Input(input) = subject
                    && let Some(&reader) = readers.get(&input)
                {
                    joined.join(subject, Subject::Node(reader));
                }
            }
        }
        joined
    }

    fn index(&self, subject: Subject) -> usize {
        match subject {
            Subject::Node(node) | Subject::Inner(node, _) | Subject::Reader(node, _) => {
                node.index()
            }
            Subject::Input(input) => self.nodes + input.index(),
        }
    }

    fn join(&mut self, a: Subject, b: Subject) {
        self.sets.union(self.index(a), self.index(b));
    }

    fn label(&self, subject: Subject) -> usize {
        self.sets.try_find(self.index(subject)).unwrap_or(self.index(subject))
    }
}

/// Each input's first reader in canonical order. One of its elements goes before one of its shape.
fn first_readers(graph: &Snapshot) -> FxHashMap<TensorId, NodeId> {
    let mut readers = FxHashMap::default();
    if graph.tensors().any(|tensor| graph.is_input(tensor)) {
        for &node in graph.order().iter().sorted_by_key(|&&node| graph.is_folded(node)) {
            for &input in graph.operands(node).iter().filter(|&&tensor| graph.is_input(tensor)) {
                readers.entry(input).or_insert(node);
            }
        }
    }
    readers
}

impl Checker<'_> {
    pub(super) fn check_constraints(&self, needs: &Requirements) -> Result<()> {
        let readers = first_readers(self.graph);
        let joined = Joined::new(self.graph, needs, &readers);
        self.check_pins_and_groups(needs, &joined, &readers)?;
        self.check_inputs(needs, &readers)?;
        for (state, node) in self.graph.states() {
            let (is_home, name) = (
                self.home(state) == Some(self.plan.mapping.assignment[node]),
                self.graph.tensor_name(state),
            );
            require!(is_home, "The state '{name}' is not with its first writer.");
        }
        self.check_support()?;
        if self.plan.claims.contiguous { self.check_contiguity(&joined) } else { Ok(()) }
    }

    /// `None` for an input that nothing uses.
    pub(super) fn place(&self, subject: Subject) -> Option<DeviceId> {
        match subject {
            Subject::Input(input) => self.home(input),
            _ => subject.node().map(|node| self.plan.mapping.assignment[node]),
        }
    }

    fn say(&self, subject: Subject, device: DeviceId) -> String {
        let name = match subject {
            Subject::Input(input) => self.graph.tensor_name(input),
            _ => subject.node().map(|node| self.graph.node_name(node)).unwrap_or_default(),
        };
        format!("'{name}' is on {}", self.cluster.devices[device])
    }

    fn check_pins_and_groups(
        &self,
        needs: &Requirements,
        joined: &Joined,
        readers: &FxHashMap<TensorId, NodeId>,
    ) -> Result<()> {
        let paired = needs.constraints.paired.iter().copied().map(Subject::Node);
        let hosts = readers.values().sorted().copied().map(Subject::Node);
        let mut places = FxHashMap::default();
        for subject in paired.chain(needs.groups.iter().flatten().copied()).chain(hosts) {
            let Some(device) = self.place(subject) else { continue };
            let (first, there) = *places.entry(joined.label(subject)).or_insert((subject, device));
            require!(
                device == there,
                "{} and {}, but they must be together.",
                self.say(first, there),
                self.say(subject, device)
            );
        }
        for (pin, subjects) in needs.constraints.pins.iter().zip(&needs.pinned) {
            for &subject in subjects {
                // An input that nothing uses is wherever its group is.
                let with_group = || Some(places.get(&joined.label(subject))?.1);
                let Some(device) = self.place(subject).or_else(with_group) else { continue };
                require!(
                    pin.devices.contains(device.index()),
                    "{}, but is pinned to {}.",
                    self.say(subject, device),
                    self.cluster.names(&pin.devices)
                );
            }
        }
        Ok(())
    }

    /// An input outside all groups is with its first reader, or on the first device it may use.
    fn check_inputs(
        &self,
        needs: &Requirements,
        readers: &FxHashMap<TensorId, NodeId>,
    ) -> Result<()> {
        let Self { graph, plan, .. } = self;
        let grouped: FxHashSet<_> = needs.groups.iter().flatten().collect();
        let mut allowed = FxHashMap::<Subject, DeviceSet>::default();
        for (pin, subjects) in needs.constraints.pins.iter().zip(&needs.pinned) {
            for &subject in subjects.iter().filter(|subject| subject.node().is_none()) {
                *allowed.entry(subject).or_insert_with(|| pin.devices.clone()) &= &pin.devices;
            }
        }
        let passing = graph.outputs().filter(|&tensor| graph.is_input(tensor));
        for input in readers.keys().copied().chain(passing) {
            let usual =
                readers.get(&input).map_or(DeviceId(0), |&node| plan.mapping.assignment[node]);
            let barred =
                allowed.get(&Subject::Input(input)).filter(|set| !set.contains(usual.index()));
            let expected = barred.and_then(DeviceSet::minimum).map_or(usual, DeviceId::new);
            let is_right = |home| home == expected || grouped.contains(&Subject::Input(input));
            require!(
                self.home(input).is_some_and(is_right),
                "Input '{}' is not with its first reader.",
                graph.tensor_name(input)
            );
        }
        Ok(())
    }

    fn check_support(&self) -> Result<()> {
        let Self { graph, cluster, plan, .. } = self;
        let nodes = plan.mapping.assignment.entries();
        for (node, device) in
            nodes.flat_map(|(n, at)| self.groups.ranks(at).iter().map(move |&d| (n, d)))
        {
            if cluster.devices[device].unsupported.is_empty() || graph.is_folded(node) {
                continue;
            }
            let inner = graph.body(node).iter().map(|inner| inner.operator.as_str());
            for operator in inner.chain(graph.operators(node)) {
                require!(
                    cluster.devices[device].supports(operator),
                    "{}, which does not support {operator}.",
                    self.say(Subject::Node(node), device)
                );
            }
        }
        Ok(())
    }

    /// The devices must form a line along which every forward edge goes. An edge between backward
    /// nodes goes against it, unless both follow forward nodes of their groups. Where program order
    /// is kept, the forward nodes that compute must follow the line too.
    fn check_contiguity(&self, joined: &Joined) -> Result<()> {
        let Self { graph, plan, .. } = self;
        let label = |node| joined.label(Subject::Node(node));
        let mut has_forward = vec![false; graph.num_nodes() + graph.num_tensors()];
        graph.nodes().for_each(|node| has_forward[label(node)] |= !graph.is_backward(node));
        let along = |(a, b): (NodeId, NodeId)| match (graph.is_backward(a), graph.is_backward(b)) {
            (false, false) => Some((a, b)),
            (true, true) if !has_forward[label(a)] || !has_forward[label(b)] => Some((b, a)),
            _ => None,
        };
        let program = graph.order().iter().copied().filter(|_| self.runtime.keeps_program_order());
        let turns =
            program.filter(|&n| !graph.is_backward(n) && !graph.is_folded(n)).tuple_windows();
        let hops = (graph.edges().filter_map(along).chain(turns))
            .map(|(a, b)| (plan.mapping.assignment[a].0, plan.mapping.assignment[b].0))
            .filter(|(from, to)| from != to);
        let devices = DiGraph::<(), ()>::from_edges(hops.unique());
        let is_line = petgraph::algo::toposort(&devices, None).is_ok();
        require!(is_line, "The plan is not a pipeline: data returns to a device that it left.");
        Ok(())
    }
}
