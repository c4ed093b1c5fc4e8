//! The search beside enumeration.

use std::sync::Arc;

use itertools::Itertools;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::eliminate::{Term, minimize};
use super::{bound, even_choices, fitting};
use crate::control::Control;
use crate::graph::{
    BinaryOp, DType, Graph, NewNode, NewTensor, Op, Snapshot, TensorKind, TensorType, UnaryOp,
};
use crate::job::Job;
use crate::model::{Cluster, DeviceId, Group, Groups, Link, Placement, Roofline};
use crate::plan::{Objective, Plan};
use crate::runtime::Runtime;
use crate::search::{Budget, Rng, Search};
use crate::testing::{Case, device};
use crate::units::{Bytes, Nanos};

/// Square matrices, so that any two can meet. In a chain, each node multiplies by a new weight.
pub fn square_graph(rng: &mut Rng, nodes: usize, is_chain: bool) -> Snapshot {
    let mut graph = Graph::default();
    let source = |graph: &mut Graph, kind| {
        let tensor_type = Some(TensorType { dtype: DType::Float32, shape: Some(vec![12, 12]) });
        graph.add_tensor(NewTensor { kind, tensor_type, ..NewTensor::default() }).unwrap()
    };
    let mut made = vec![source(&mut graph, TensorKind::Input)];
    for _ in 0..nodes {
        let (last, other) = (made[made.len() - 1], *made.choose(rng).unwrap());
        let product = Op::Einsum(Arc::new("ij,jk->ik".parse().unwrap()));
        let (op, operands) = match if is_chain { 4 } else { rng.random_range(0..5) } {
            0 => (Op::Unary(UnaryOp::Relu), vec![last]),
            1 => (Op::Binary(BinaryOp::Add), vec![last, other]),
            2 => (product, vec![last, other]),
            _ => (product, vec![last, source(&mut graph, TensorKind::Weight)]),
        };
        made.push(graph.apply(NewNode { op, operands, ..NewNode::default() }).unwrap());
    }
    graph.add_outputs(&made[nodes..]).unwrap();
    Snapshot::new(Arc::new(graph)).unwrap()
}

pub fn random_case(rng: &mut Rng, nodes: usize, capacity: Option<Bytes>) -> Case {
    let graph = square_graph(rng, nodes, false);
    let (launch_ns, flops_by_dtype, efficiency) = Default::default();
    let (flops, bytes_per_second) = (rng.random_range(1e8..1e9), rng.random_range(1e8..1e9));
    let roofline =
        Some(Roofline { launch_ns, flops_by_dtype, flops, bytes_per_second, efficiency });
    let devices = (0..2).map(|id| crate::model::Device {
        roofline: roofline.clone(),
        ..device(id, capacity, true)
    });
    let link =
        Link { latency_ns: Nanos(rng.random_range(0..900)), bytes_per_second: 1e9, ..Link::FREE };
    let cluster = Cluster::new(devices.collect(), vec![link], vec![0; 4]).unwrap();
    Case { graph, cluster, constraints: Default::default(), runtime: Runtime::DATAFLOW }
}

fn plan_of(case: &Case, group: Group) -> Plan {
    let on = case.graph.nodes().map(|_| DeviceId(0)).collect();
    case.evaluate(on, Groups(vec![group]), Objective::Latency).unwrap()
}

/// Random costs give odd plans, with every kind of collective.
pub fn odd_plan(case: &Case, rng: &mut Rng) -> Plan {
    let mut choices = case.job().even_choices().unwrap();
    let costs = choices.terms.iter_mut().flat_map(|term| &mut term.costs);
    costs.filter(|cost| cost.is_finite()).for_each(|cost| *cost = rng.random());
    let odd = minimize(&choices.sizes, choices.terms.clone(), usize::MAX, &Control::default());
    plan_of(case, choices.group(&odd.choices))
}

#[test]
fn elimination_equals_enumeration() {
    for seed in 0..300 {
        let rng = &mut Rng::seed_from_u64(seed);
        let sizes = (0..6).map(|_| rng.random_range(1..4)).collect_vec();
        let mut term = |_| {
            let variables = (0..3).map(|_| rng.random_range(0..6)).unique().collect_vec();
            let count = variables.iter().map(|&v| sizes[v]).product();
            Term { costs: (0..count).map(|_| rng.random_range(0..20).into()).collect(), variables }
        };
        let terms = (0..7).map(&mut term).collect_vec();
        let cost = |choices: &[usize]| terms.iter().map(|t| t.at(&sizes, choices)).sum::<f64>();
        let all = sizes.iter().map(|&size| 0..size).multi_cartesian_product();
        let least = all.map(|choices| cost(&choices)).fold(f64::MAX, f64::min);
        let found = minimize(&sizes, terms.clone(), usize::MAX, &Control::default());
        assert_eq!((cost(&found.choices), found.is_exact), (least, true));
    }
}

#[test]
fn the_search_equals_enumeration_with_the_checker_as_judge() {
    let mut proved_under_memory = 0;
    for seed in 0..40 {
        let rng = &mut Rng::seed_from_u64(seed);
        let capacity = (seed % 2 == 1).then(|| Bytes(rng.random_range(2200..3200)));
        let case = random_case(rng, 2 + usize::from(seed % 8 < 2), capacity);
        let (job, control) =
            (Job { runtime: case.runtime.sharded(), ..case.job() }, Control::default());
        let problem = job.problem().unwrap();
        let choices = even_choices(&problem).unwrap();
        let latency = |group: Group| {
            let plan = plan_of(&case, group);
            assert!(bound(&problem, Objective::Throughput).unwrap() <= plan.figures.period_ns.0);
            plan.is_within(&case.cluster).then_some(plan.figures.latency_ns)
        };
        let all = choices.sizes.iter().map(|&size| 0..size).multi_cartesian_product();
        let sound = all.filter(|all| choices.time(all).is_finite());
        let least = sound.filter_map(|all| latency(choices.group(&all))).min();
        let search = Search::new(&problem, &control, Budget::USUAL);
        let placement =
            Placement::in_canonical_order(problem.tasks().map(|_| DeviceId(0)).collect());
        let found = fitting::fastest(&search, &choices, &placement).unwrap();
        proved_under_memory +=
            usize::from(capacity.is_some() && found.as_ref().is_some_and(|f| f.is_exact));
        if capacity.is_none() || found.as_ref().is_some_and(|found| found.is_exact) {
            assert_eq!(found.and_then(latency), least, "seed {seed}");
        }
    }
    assert!(proved_under_memory > 5);
}
