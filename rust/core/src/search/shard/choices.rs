//! One group's decisions as variables and tables of cost: a way for each node, and a held layout for
//! each tensor. The sum of the tables is the group's time in the simulation.

use std::ops::Range;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::candidates::{Axes, Candidates};
use super::eliminate::Term;
use crate::Result;
use crate::graph::{Layout, NodeId, TensorId};
use crate::model::{Collective, DeviceId, Group, OpSharding, Problem};
use crate::units::{Bytes, Nanos};

pub struct Choices {
    group: Group,
    /// The first variables. A node's first choice is to run whole.
    nodes: Vec<(NodeId, Vec<OpSharding>)>,
    tensors: Vec<(TensorId, Vec<Layout>)>,
    pub sizes: Vec<usize>,
    pub terms: Vec<Term>,
    /// For each variable that decides some, the resident bytes of all devices under each choice.
    pub storage: Vec<Term>,
}

/// Prices collectives, of which a model has few distinct ones.
struct Prices<'a> {
    problem: &'a Problem<'a>,
    devices: &'a [DeviceId],
    known: FxHashMap<(Collective, Bytes), Nanos>,
    /// Breaks ties, and all together is less than a nanosecond.
    nudge: f64,
}

impl Prices<'_> {
    fn of(&mut self, tensor: TensorId, from: &Layout, to: &Layout) -> f64 {
        let Problem { graph, cost_model, cluster, .. } = self.problem;
        let Some((kind, left)) = Collective::between(from, to) else { return 0.0 };
        if graph.is_stored(tensor) || cost_model.is_within_kernel(tensor) {
            return f64::INFINITY;
        }
        let nbytes = cost_model.padded(tensor, [from, &left], self.devices.len());
        let time = match self.known.get(&(kind, nbytes)) {
            Some(&time) => time,
            None => cluster.collective_time(kind, self.devices, nbytes),
        };
        self.known.insert((kind, nbytes), time);
        (time + cost_model.shared_issue(time, self.devices)).as_f64() + self.nudge
    }

    /// A result is held as it is made, or as one collective leaves it.
    fn of_holding(&mut self, tensor: TensorId, made: &Layout, held: &Layout) -> f64 {
        let left = Collective::between(made, held).map_or(made.clone(), |(_, left)| left);
        if left == *held { self.of(tensor, made, held) } else { f64::INFINITY }
    }
}

impl Choices {
    pub fn new(
        problem: &Problem,
        (axes, candidates): (&Axes, &Candidates),
        devices: &[DeviceId],
        steps: Range<usize>,
        given: &[(TensorId, Layout)],
    ) -> Result<Self> {
        let graph = problem.graph;
        // Outputs, and what a later group reads, must end up replicated.
        let later = graph.order()[steps.end..].iter().flat_map(|&node| graph.data_operands(node));
        let outlasting: FxHashSet<_> = later.copied().chain(graph.outputs()).collect();
        let order = &graph.order()[steps.clone()];
        let given: FxHashMap<_, _> = given.iter().cloned().collect();
        let layouts = |tensor: TensorId| {
            let step = graph.producer(tensor).map(|node| problem.task_of[node].index());
            let is_free = match graph.is_stored(tensor) {
                true => !graph.is_output(tensor),
                false => {
                    step.is_some_and(|step| steps.contains(&step)) && !outlasting.contains(&tensor)
                }
            };
            let may_be = |layout: &&Layout| {
                is_free && (**layout != Layout::Partial || !graph.is_stored(tensor))
            };
            let others = candidates.layouts[tensor].iter().filter(may_be).cloned();
            let all = || [Layout::Replicate].into_iter().chain(others).collect();
            (tensor, given.get(&tensor).map_or_else(all, |layout| vec![layout.clone()]))
        };
        let nodes = order.iter().map(|&node| (node, candidates.ways[node].clone())).collect_vec();
        let tensors = order.iter().flat_map(|&node| graph.tensors_of(node)).unique();
        let tensors = tensors.map(layouts).collect_vec();
        let sizes = nodes.iter().map(|n| n.1.len() + 1).chain(tensors.iter().map(|t| t.1.len()));
        let (sizes, (terms, storage)) = (sizes.collect(), Default::default());
        let group = Group::new(vec![devices.to_vec()]);
        let mut choices = Self { group, nodes, tensors, sizes, terms, storage };
        choices.add_terms(problem, axes)?;
        Ok(choices)
    }

    fn add_terms(&mut self, problem: &Problem, axes: &Axes) -> Result<()> {
        let Self { group, nodes, tensors, terms, storage, .. } = self;
        let (graph, devices) = (problem.graph, group.ranks());
        let nudge = 0.1 / (nodes.len() + tensors.len()) as f64;
        let mut prices = Prices { problem, devices, known: FxHashMap::default(), nudge };
        let variables: FxHashMap<_, _> =
            tensors.iter().zip(nodes.len()..).map(|((t, all), at)| (*t, (at, all))).collect();
        let copies = |is_cut: bool| if is_cut { 1.0 } else { devices.len() as f64 };
        for (own, (node, ways)) in nodes.iter().enumerate() {
            let whole = graph.tensors_of(*node).map(|_| Layout::Replicate).collect_vec();
            let of_way =
                |way: &OpSharding| axes.factors[*node][way.factor].layouts(way.split.as_ref());
            let options = [whole].into_iter().chain(ways.iter().map(of_way)).collect_vec();
            let is_cut =
                |layouts: &[Layout]| layouts.iter().any(|l| matches!(l, Layout::Shard(..)));
            // A sum is reduced as early as it can be at no cost.
            let time = |layouts: &Vec<Layout>| {
                let passes_sum = !is_cut(layouts) && layouts.contains(&Layout::Partial);
                let time = problem.cost_model.shared_time(*node, layouts, devices)?;
                Ok(time.as_f64() + if passes_sum { nudge } else { 0.0 })
            };
            let costs = options.iter().map(time).collect::<Result<_>>()?;
            terms.push(Term { variables: vec![own], costs });
            let kept = graph.resident_bytes(*node).as_f64();
            if kept > 0.0 {
                let costs = options.iter().map(|layouts| kept * copies(is_cut(layouts))).collect();
                storage.push(Term { variables: vec![own], costs });
            }
            for (at, tensor) in graph.tensors_of(*node).enumerate() {
                let ((other, held), is_read) =
                    (variables[&tensor], at < graph.operands(*node).len());
                let cost = |(option, held): (&Vec<Layout>, &Layout)| match is_read {
                    true if graph.is_folded(*node) && !graph.is_stored(tensor) => 0.0,
                    true => prices.of(tensor, held, &option[at]),
                    false => prices.of_holding(tensor, &option[at], held),
                };
                let costs = options.iter().cartesian_product(held).map(cost).collect();
                terms.push(Term { variables: vec![own, other], costs });
            }
        }
        for (own, (tensor, held)) in (nodes.len()..).zip(tensors.iter()) {
            if graph.is_stored(*tensor) && graph.base(*tensor).is_none() && held.len() > 1 {
                let nbytes = graph.known_bytes(*tensor).as_f64();
                let costs = held.iter().map(|layout| nbytes * copies(*layout != Layout::Replicate));
                storage.push(Term { variables: vec![own], costs: costs.collect() });
            }
        }
        // What is written into a state must lie as the state does.
        for (state, result) in &graph.execution().writes {
            let (Some(&(a, old)), Some(&(b, new))) = (variables.get(state), variables.get(result))
            else {
                continue;
            };
            let is_alike = graph.shape(*state) == graph.shape(*result);
            let cost = |(old, new): (&Layout, &Layout)| {
                if old == new && (is_alike || *old == Layout::Replicate) {
                    0.0
                } else {
                    f64::INFINITY
                }
            };
            let costs = old.iter().cartesian_product(new).map(cost).collect();
            terms.push(Term { variables: vec![a, b], costs });
        }
        Ok(())
    }

    pub fn time(&self, choices: &[usize]) -> f64 {
        self.terms.iter().map(|term| term.at(&self.sizes, choices)).sum()
    }

    pub fn group(&self, choices: &[usize]) -> Group {
        let ways = self.nodes.iter().zip(choices).filter(|(_, choice)| **choice > 0);
        let held = self.tensors.iter().zip(&choices[self.nodes.len()..]);
        let held = held.map(|((tensor, layouts), &choice)| (*tensor, layouts[choice].clone()));
        Group {
            ops: ways.map(|((node, ways), choice)| (*node, ways[choice - 1].clone())).collect(),
            held: held.filter(|(_, layout)| *layout != Layout::Replicate).collect(),
            ..self.group.clone()
        }
    }
}
