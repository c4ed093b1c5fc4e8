//! Random jobs for the tests, valid by construction, with every feature that a rule must honour.

use std::sync::Arc;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::Result;
use crate::constraints::{Constraints, Pin, Target};
use crate::control::Control;
use crate::graph::PerNode;
use crate::graph::{
    CostKey, Detail, EagerPass, Execution, Graph, Hold, NewNode, NewTensor, NodeId, Snapshot,
    TensorId, TensorKind,
};
use crate::job::Job;
use crate::model::{
    Cluster, Device, DeviceId, Efficiency, Link, Placement, Problem, Roofline, TaskId,
};
use crate::model::{Groups, Mapping};
use crate::plan::{Objective, Plan};
use crate::runtime::Runtime;
use crate::search::Rng;
use crate::tables::Lists;
use crate::units::{Bytes, Nanos};

pub struct Case {
    pub graph: Snapshot,
    pub cluster: Cluster,
    pub constraints: Constraints,
    pub runtime: Runtime,
}

pub fn device(id: u32, capacity: Option<Bytes>, overlaps_transfers: bool) -> Device {
    let (preset, roofline, unsupported, dispatch_ns) = Default::default();
    Device {
        kind: "gpu".into(),
        id,
        preset,
        roofline,
        capacity,
        overlaps_transfers,
        cores: 1,
        machine: 0,
        dispatch_ns,
        unsupported,
    }
}

fn random_graph(rng: &mut Rng, nodes: usize, devices: u32) -> Graph {
    let mut graph = Graph::default();
    let tensor = |graph: &mut Graph, rng: &mut Rng, kind, view_of| {
        let name = Some(format!("t{}", graph.num_tensors()).into());
        let nbytes = Some(Bytes(rng.random_range(0..9)));
        graph.add_tensor(NewTensor { name, kind, nbytes, view_of, ..NewTensor::default() }).unwrap()
    };
    for kind in [TensorKind::Input, TensorKind::Input, TensorKind::Input, TensorKind::Weight] {
        tensor(&mut graph, rng, kind, None);
    }
    let (is_alike, backward) = (rng.random_bool(0.5), *[0.0, 0.0, 0.3, 0.9].choose(rng).unwrap());
    for _ in 0..nodes {
        let pool = 0..graph.num_tensors();
        let operands: Vec<_> = (0..rng.random_range(0..3))
            .map(|_| TensorId::new(rng.random_range(pool.clone())))
            .collect();
        let results = match rng.random_range(0..8) {
            0 => vec![tensor(&mut graph, rng, TensorKind::Activation, operands.first().copied())],
            1 => vec![tensor(&mut graph, rng, TensorKind::Constant, None)],
            2 => (0..2).map(|_| tensor(&mut graph, rng, TensorKind::Activation, None)).collect(),
            _ => vec![tensor(&mut graph, rng, TensorKind::Activation, None)],
        };
        let time = |rng: &mut Rng| Nanos(rng.random_range(0..20u64).saturating_sub(3));
        let costs = match is_alike {
            true => vec![(CostKey::Any, time(rng))],
            false => {
                (0..devices).map(|id| (CostKey::Device("gpu".into(), id), time(rng))).collect()
            }
        };
        let detail =
            Some(Arc::new(Detail { backward: rng.random_bool(backward), ..Detail::default() }));
        graph.add_node(NewNode { operands, results, costs, detail, ..NewNode::default() }).unwrap();
    }
    let outputs: Vec<_> = graph.tensors().filter(|_| rng.random_bool(0.15)).collect();
    graph.add_outputs(&outputs).unwrap();
    let later = rng.random_range(1..nodes);
    graph
        .add_dependencies(&[NodeId::new(rng.random_range(0..later))], &[NodeId::new(later)])
        .unwrap();
    graph
}

impl Case {
    /// The plan with these devices, in the order that the runtime would take.
    pub fn evaluate(
        &self,
        assignment: PerNode<DeviceId>,
        groups: Groups,
        objective: Objective,
    ) -> Result<Plan> {
        let mapping = Mapping { assignment, order: self.graph.order().into(), groups };
        self.job().evaluate(&mapping, true, objective, &Control::default())
    }

    /// Up to `most_nodes` on two or three devices. Its constraints may conflict.
    pub fn random(rng: &mut Rng, most_nodes: usize) -> Self {
        let (nodes, count) = (rng.random_range(2..=most_nodes), rng.random_range(2..=3));
        let graph = Snapshot::new(Arc::new(random_graph(rng, nodes, count))).unwrap();
        let capacity = rng.random_bool(0.4).then(|| Bytes(rng.random_range(15..45)));
        let devices = (0..count).map(|id| device(id, capacity, rng.random_bool(0.2))).collect();
        let links = [3, 7].map(|ns| Link {
            latency_ns: Nanos(ns),
            bytes_per_second: 1e9,
            bus: (ns == 7).then_some(0),
            is_pipelined: false,
        });
        let kinds = rng.random_range(1..=2);
        let link_of = (0..count * count).map(|at| (at / count + at % count) % kinds).collect();
        let cluster = Cluster::new(devices, links[..kinds as usize].to_vec(), link_of).unwrap();

        let target = |rng: &mut Rng| match rng.random_bool(0.6) {
            true => Target::Index(rng.random_range(0..nodes as i64)),
            false => Target::Pattern(format!("t{}", rng.random_range(0..4))),
        };
        let mut constraints = Constraints::default();
        for _ in 0..rng.random_range(0..3) {
            constraints.groups.push(vec![target(rng), target(rng)]);
        }
        if rng.random_bool(0.4) {
            let barred = rng.random_range(0..count);
            let devices = cluster.subset(|device| device.0 != barred);
            constraints.pins.push(Pin { target: target(rng), devices });
        }
        Self { graph, cluster, constraints, runtime: Runtime::DATAFLOW }
    }

    /// The case under a random runtime, on devices whose stages and kernels have a cost, with a
    /// state that some nodes write and with the memory of an eager pass.
    pub fn under_any_runtime(mut self, rng: &mut Rng) -> Self {
        let (mut graph, mut execution) = (Graph::clone(&self.graph), Execution::default());
        let nodes = graph.num_nodes() as u32;
        let hold = |rng: &mut Rng| {
            let node = rng.random_range(0..nodes);
            let until = rng.random_bool(0.8).then(|| NodeId(rng.random_range(node..nodes)));
            Hold { node: NodeId(node), nbytes: Bytes(rng.random_range(0..9)), until }
        };
        let holds = (0..nodes).map(|_| hold(rng)).collect();
        execution.pass = rng.random_bool(0.5).then_some(EagerPass {
            is_total: false,
            nodes,
            holds,
            skipped: Vec::new(),
        });
        let new = |kind, view_of| NewTensor {
            kind,
            view_of,
            nbytes: Some(Bytes(5)),
            ..NewTensor::default()
        };
        let state = graph.add_tensor(new(TensorKind::State, None)).unwrap();
        let mut latest = state;
        for _ in 0..rng.random_range(0..3) {
            let operands = vec![latest, TensorId::new(rng.random_range(0..state.index()))];
            latest = graph.add_tensor(new(TensorKind::Activation, Some(latest))).unwrap();
            let detail = Some(Arc::new(Detail { in_place: true, ..Detail::default() }));
            graph
                .add_node(NewNode { operands, results: vec![latest], detail, ..NewNode::default() })
                .unwrap();
            execution.writes.push((state, latest));
        }
        graph.set_execution(execution).unwrap();
        self.graph = Snapshot::new(Arc::new(graph)).unwrap();
        let (is_real, is_given) = (rng.random_bool(0.5), rng.random_bool(0.5));
        for device in self.cluster.devices.iter_mut() {
            let (launch_ns, flops_by_dtype) = Default::default();
            let efficiency =
                Efficiency { error: (!is_given).then_some(0.25), ..Efficiency::default() };
            let roofline = Roofline {
                launch_ns,
                flops_by_dtype,
                flops: 1e9,
                bytes_per_second: 1e9,
                efficiency,
            };
            device.roofline = is_real.then_some(roofline);
            device.dispatch_ns = Nanos(rng.random_range(0..3) * 4);
            device.capacity = device.capacity.map(|bytes| bytes * 2);
        }
        let runtime = *Runtime::ALL.choose(rng).unwrap();
        for device in self.cluster.devices.iter_mut().filter(|_| runtime.has_ports()) {
            device.cores = rng.random_range(1..=2);
        }
        Self { runtime, ..self }
    }

    pub fn job(&self) -> Job<'_> {
        let Self { graph, cluster, constraints, runtime } = self;
        Job { graph, cluster, constraints, runtime: *runtime }
    }
}

/// Calls `test` with `count` seeded cases and their problems.
pub fn for_cases(count: u64, most_nodes: usize, mut test: impl FnMut(&Case, &Problem, &mut Rng)) {
    for seed in 0..count {
        let mut rng = Rng::seed_from_u64(seed);
        let case = Case::random(&mut rng, most_nodes);
        // This shows only if the test fails.
        println!("seed {seed}");
        test(&case, &case.job().problem().unwrap(), &mut rng);
    }
}

/// As [`for_cases`], under every runtime.
pub fn for_runs(count: u64, most_nodes: usize, mut test: impl FnMut(&Case, &Problem, &mut Rng)) {
    for seed in 0..count {
        let mut rng = Rng::seed_from_u64(seed);
        let case = Case::random(&mut rng, most_nodes).under_any_runtime(&mut rng);
        println!("seed {seed}, {:?}", case.runtime);
        test(&case, &case.job().problem().unwrap(), &mut rng);
    }
}

/// Random devices within the constraints, in a random order that the runtime can follow.
pub fn random_placement(problem: &Problem, rng: &mut Rng) -> Placement {
    let choose = |task| *problem.demand.devices(task).collect::<Vec<_>>().choose(rng).unwrap();
    let chosen: Vec<DeviceId> = problem.tasks().map(choose).collect();
    let successors = Lists::group(problem.len(), problem.edges());
    let mut waiting = successors.occurrences(problem.len());
    let mut ready: Vec<TaskId> = problem.tasks().filter(|&task| waiting[task] == 0).collect();
    let mut order = Vec::new();
    while !ready.is_empty() {
        let task = ready.swap_remove(rng.random_range(0..ready.len()));
        order.push(task);
        for &after in &successors[task] {
            waiting[after] -= 1;
            ready.extend((waiting[after] == 0).then_some(after));
        }
    }
    if problem.runtime.keeps_program_order() {
        order.sort_unstable();
    }
    Placement { devices: problem.leader.map(|leader| chosen[leader.index()]), order }
}
