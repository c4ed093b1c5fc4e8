//! The checker must refuse a program, or a plan, in which any one thing is wrong.

use std::sync::Arc;

use itertools::Itertools;
use rand::SeedableRng;
use rand::seq::IteratorRandom;

use super::Checker;
use crate::constraints::{Constraints, Pin, Target};
use crate::control::Control;
use crate::graph::{EdgeData, EdgeList, Graph, NodeId, Snapshot};
use crate::graph::{Layout, Split, TensorId};
use crate::model::{BufferId, Collective, Group, Groups, OpSharding};
use crate::model::{Cluster, Device, DeviceId, Draft, Link, Work};
use crate::plan::{Claims, Objective, Plan};
use crate::runtime::Runtime;
use crate::search::shard::tests::{odd_plan, random_case, square_graph};
use crate::testing::{Case, device, for_runs, random_placement};
use crate::units::{Bytes, Nanos};
use crate::{ErrorKind, Result};

type Program = Vec<(Draft, Nanos)>;

struct Run {
    case: Case,
    plan: Plan,
    program: Program,
}

fn program_of(case: &Case, plan: &Plan) -> Program {
    let ((problem, placement), mut program) = (case.job().placed(plan).unwrap(), Vec::new());
    problem.follow(&placement, &problem.memory_policy(&placement), |action, start| {
        program.push((Draft::of(action), start))
    });
    program
}

fn replay(case: &Case, plan: &Plan, program: &Program) -> Result<()> {
    let mut checker = Checker::new(case.job(), plan)?;
    program.iter().try_for_each(|(action, start)| checker.replay(&action.starting_at(*start)))?;
    checker.finish(&case.constraints.match_to(&case.graph)?, &plan.figures)
}

/// A diamond of 10 ns nodes and 8-byte tensors. Node 1 is on the second device, 5 ns away.
///
/// Under `dataflow` the program is: start, node 0, its send, node 1, its send, node 2, node 3.
fn diamond(runtime: Runtime) -> Run {
    let edges = EdgeList {
        src: &[0, 0, 1, 2],
        dst: &[1, 2, 3, 3],
        num_nodes: None,
        cost: Some((&[10; 4], None)),
        data: EdgeData::NodeBytes(&[8; 4]),
    };
    let graph = Snapshot::new(Arc::new(Graph::from_edges(&edges).unwrap())).unwrap();
    let capacity = (runtime.is_dataflow()).then_some(Bytes(24));
    let devices =
        (0..3).map(|id| Device { dispatch_ns: Nanos(2), ..device(id, capacity, false) }).collect();
    let link = Link { latency_ns: Nanos(5), ..Link::FREE };
    let cluster = Cluster::new(devices, vec![link], vec![0; 9]).unwrap();
    let case = Case { graph, cluster, constraints: Constraints::default(), runtime };
    let on = [0, 1, 0, 0].into_iter().map(DeviceId).collect();
    let mut plan = case.evaluate(on, Default::default(), Objective::Latency).unwrap();
    let starts = match runtime {
        Runtime::DATAFLOW => [0, 15, 10, 30],
        // Nodes 0 and 2 are one stage.
        Runtime::STAGES => [0, 25, 10, 40],
        // The first waits to be issued, and the first copy holds up node 2.
        Runtime::EAGER => [2, 17, 17, 32],
        _ => [0, 15, 15, 30],
    };
    assert_eq!(plan.figures.start_ns.as_slice(), starts.map(Nanos));
    plan.claims.fits = true;
    Run { program: program_of(&case, &plan), case, plan }
}

type Damage = fn(&mut Run);

fn assert_refused(runtime: Runtime, cases: &[(&str, Damage)]) {
    assert_each_refused(|| diamond(runtime), cases);
}

fn assert_each_refused(good: impl Fn() -> Run, cases: &[(&str, Damage)]) {
    for &(expected, damage) in cases {
        let mut run = good();
        replay(&run.case, &run.plan, &run.program).unwrap();
        damage(&mut run);
        let error = replay(&run.case, &run.plan, &run.program).expect_err(expected);
        assert_eq!(error.kind, ErrorKind::InvalidPlan);
        assert!(error.message.contains(expected), "{error} should mention {expected:?}");
    }
}

#[test]
fn a_damaged_program_is_refused_by_name() {
    assert_refused(
        Runtime::DATAFLOW,
        &[
            // A dropped send.
            ("on gpu:1, which it never reached", |run| _ = run.program.remove(2)),
            // A send to the wrong device, with and without a buffer there.
            ("read on gpu:1, but is on gpu:2", |run| {
                run.program[1].0.makes[1].device = DeviceId(2);
                redirect(&mut run.program[2].0, DeviceId(2));
            }),
            ("not between buffers for it", |run| redirect(&mut run.program[2].0, DeviceId(2))),
            // A read before the write.
            ("read at 14 ns, but is ready at 15 ns", |run| run.program[3].1 = Nanos(14)),
            ("read at 9 ns, but is ready at 10 ns", |run| run.program[2].1 = Nanos(9)),
            ("which it never reached", |run| run.program.swap(2, 3)),
            // A buffer freed early.
            ("has been freed", |run| {
                let first = run.program[1].0.writes[0];
                run.program[2].0.frees.push(first);
            }),
            // Two tasks at once on one resource.
            ("busy device", |run| {
                run.plan.mapping.assignment.fill(DeviceId(0));
                run.program = program_of(&run.case, &run.plan);
                run.plan.figures.start_ns[NodeId(1)] = Nanos(10);
                run.plan.figures.finish_ns[NodeId(1)] = Nanos(20);
                run.program[3].1 = Nanos(15);
            }),
            ("does not get", |run| _ = run.program[6].0.reads.pop()),
            ("does not write just its results", |run| run.program[5].0.writes.clear()),
            ("which has it", |run| run.program.insert(2, run.program[2].clone())),
            ("does not fill its buffer", |run| run.program[1].0.makes[0].bytes = Bytes(7)),
            ("does not last the 10 ns", |run| run.program[6].0.time = Nanos(9)),
            ("takes 5 ns, not 4 ns", |run| run.program[2].0.time = Nanos(4)),
            ("does not run every node", |run| _ = run.program.pop()),
        ],
    );
}

#[test]
fn a_program_that_outruns_its_runtime_is_refused_by_name() {
    // Start; open, nodes 0 and 2, close, send; open, node 1, close, send; open, node 3, close.
    assert_refused(
        Runtime::STAGES,
        &[
            ("read at 10 ns, but is ready at 20 ns", |run| run.program[5].1 = Nanos(10)),
            ("before all its inputs are there", |run| run.program[6].1 = Nanos(24)),
            ("in the middle of a stage", |run| run.program.swap(4, 5)),
            ("outside any stage", |run| _ = run.program.remove(1)),
            ("peak of gpu:1", |run| run.plan.figures.usage[DeviceId(1)].peak_bytes = Bytes(16)),
        ],
    );
    // Start, node 0, its send, nodes 1 and 2, the send of node 1, node 3.
    assert_refused(
        Runtime::EAGER,
        &[
            ("before it is issued", |run| run.program[1].1 = Nanos(1)),
            ("busy device", |run| run.program[4].1 = Nanos(16)),
        ],
    );
    assert_refused(
        Runtime::COMPILED,
        &[("an end is busy", |run| {
            (run.plan.figures.start_ns[NodeId(2)], run.plan.figures.finish_ns[NodeId(2)]) =
                (Nanos(16), Nanos(26));
            run.program[4].1 = Nanos(16);
        })],
    );
}

/// Nodes 0 and 1 start at once on the two cores of a machine, and each sends 100 bytes to node 2.
///
/// The program is: start, node 0, its send, node 1, its send, node 2.
fn two_sends_through_one_port() -> Run {
    let edges = EdgeList {
        src: &[0, 1],
        dst: &[2, 2],
        num_nodes: None,
        cost: Some((&[10; 3], None)),
        data: EdgeData::NodeBytes(&[100; 3]),
    };
    let graph = Snapshot::new(Arc::new(Graph::from_edges(&edges).unwrap())).unwrap();
    let devices = (0..2).map(|id| Device { cores: 2, ..device(id, None, true) }).collect();
    let link = Link { latency_ns: Nanos(5), bytes_per_second: 1e9, ..Link::FREE };
    let cluster = Cluster::new(devices, vec![link], vec![0; 4]).unwrap();
    let case =
        Case { graph, cluster, constraints: Constraints::default(), runtime: Runtime::WORKERS };
    let on = [0, 0, 1].into_iter().map(DeviceId).collect();
    let plan = case.evaluate(on, Default::default(), Objective::Latency).unwrap();
    assert_eq!(plan.figures.start_ns.as_slice(), [0, 0, 215].map(Nanos));
    Run { program: program_of(&case, &plan), case, plan }
}

#[test]
fn a_program_that_overloads_a_port_or_the_cores_is_refused_by_name() {
    assert_each_refused(
        two_sends_through_one_port,
        &[
            ("cannot carry all that is said to arrive by 214 ns", |run| {
                [2, 4].into_iter().for_each(|at| run.program[at].0.time = Nanos(204))
            }),
            ("takes 105 ns, not 104 ns", |run| run.program[2].0.time = Nanos(104)),
            ("busy device", |run| run.case.cluster.devices[DeviceId(0)].cores = 1),
            ("out of turn", |run| {
                run.program[1].1 = Nanos(1);
                (run.program[2].1, run.program[2].0.time) = (Nanos(11), Nanos(204));
            }),
        ],
    );
}

fn redirect(send: &mut Draft, to: DeviceId) {
    if let Work::Send { destination, .. } = &mut send.work {
        *destination = to;
    }
}

#[test]
fn a_plan_that_misstates_its_program_is_refused_by_name() {
    assert_refused(
        Runtime::DATAFLOW,
        &[
            ("3 entries", |run| run.plan.mapping.assignment = vec![DeviceId(0); 3].into()),
            ("device 3", |run| run.plan.mapping.assignment[NodeId(0)] = DeviceId(3)),
            ("twice", |run| run.plan.mapping.order[1] = NodeId(0)),
            ("depends on", |run| run.plan.mapping.order.swap(2, 3)),
            ("in its turn", |run| run.plan.mapping.order.swap(1, 2)),
            ("every node", |run| run.plan.figures.finish_ns = Vec::new().into()),
            ("from 30 ns to 40 ns", |run| run.plan.figures.finish_ns[NodeId(3)] = Nanos(39)),
            ("sends 16 bytes", |run| run.plan.figures.transfer_bytes = 8),
            ("load of gpu:1", |run| run.plan.figures.usage[DeviceId(1)].load_ns -= Nanos(1)),
            ("peak of gpu:0", |run| run.plan.figures.usage[DeviceId(0)].peak_bytes -= Bytes(1)),
            ("latency is 40 ns", |run| run.plan.figures.latency_ns = Nanos(39)),
            ("value is 40", |run| run.plan.figures.value = 39),
            ("lower bound", |run| run.plan.claims.lower_bound = 41),
            ("over the cap", |run| run.plan.claims.load_cap_ns = Some(Nanos(29))),
            ("not a pipeline", |run| run.plan.claims.contiguous = true),
            ("needs 24 bytes", |run| {
                run.case.cluster.devices[DeviceId(0)].capacity = Some(Bytes(23))
            }),
            ("not support", |run| {
                run.case.cluster.devices[DeviceId(1)].unsupported.push("task".into())
            }),
            ("together", |run| run.case.constraints.paired = vec![NodeId(0), NodeId(1)]),
            ("pinned", |run| {
                let devices = run.case.cluster.subset(|device| device.0 == 0);
                run.case.constraints.pins.push(Pin { target: Target::Index(1), devices });
            }),
        ],
    );
}

#[test]
fn no_send_of_a_random_program_can_be_dropped_and_no_read_outlives_its_buffer() {
    let mut damaged = 0;
    for_runs(600, 12, |case, problem, rng| {
        let (placement, control) = (random_placement(problem, rng), Control::default());
        let needs = case.constraints.match_to(&case.graph).unwrap();
        let plan = case
            .job()
            .checked(&needs, problem, &placement, Objective::Latency, Claims::NONE, &control)
            .unwrap();
        let program = program_of(case, &plan);
        replay(case, &plan, &program).unwrap();

        let sends =
            (0..program.len()).filter(|&at| matches!(program[at].0.work, Work::Send { .. }));
        let is_stage = |at: usize| matches!(program[at].0.work, Work::Open(_) | Work::Close(_));
        let readers = (1..program.len())
            .filter(|&at| !program[at].0.reads.is_empty() && !is_stage(at) && !is_stage(at - 1));
        let (Some(send), Some(reader)) = (sends.choose(rng), readers.choose(rng)) else { return };
        let (mut dropped, mut freed) = (program.clone(), program.clone());
        dropped.remove(send);
        freed[reader - 1].0.frees.push(program[reader].0.reads[0]);
        assert!(replay(case, &plan, &dropped).is_err() && replay(case, &plan, &freed).is_err());
        damaged += 1;
    });
    assert!(damaged > 150);
}

/// Four products in a chain, on two groups of two devices that each have a replica. In each group
/// the first product is sharded by columns and the second by rows, and the sum is all-reduced.
///
/// The program is: start; nodes 0 and 1, their all-reduce; a send; nodes 2 and 3, their all-reduce.
fn two_sharded_stages() -> Run {
    let graph = square_graph(&mut crate::search::Rng::seed_from_u64(0), 4, true);
    let mut case = random_case(&mut crate::search::Rng::seed_from_u64(0), 1, None);
    let card = &case.cluster.devices[DeviceId(0)];
    let cards = (0..9).map(|id| Device { id, dispatch_ns: Nanos(2), ..card.clone() }).collect();
    let link = Link { latency_ns: Nanos(50), bytes_per_second: 1e9, bus: Some(0), ..Link::FREE };
    case.cluster = Cluster::new(cards, vec![link], vec![0; 81]).unwrap();
    (case.graph, case.runtime) = (graph, Runtime::EAGER);
    let (graph, halves) = (&case.graph, Split { outer: 1, ends: [1, 2].into() });
    let group = |first: u32| {
        let replica = |at: u32| vec![DeviceId(at), DeviceId(at + 1)];
        let mut group = Group::new(vec![replica(first), replica(first + 4)]);
        for (node, name) in [(NodeId(first), "'k'"), (NodeId(first + 1), "'j'")] {
            let factor = graph.factors(node).iter().position(|own| own.name == name).unwrap();
            group.ops.insert(node, OpSharding { factor, split: Some(halves.clone()) });
            let layouts = graph.tensors_of(node).zip(group.layouts(graph, node));
            group.held.extend(layouts.filter(|(_, layout)| matches!(layout, Layout::Shard(..))));
        }
        group
    };
    let on = [0, 0, 2, 2].into_iter().map(DeviceId).collect();
    let groups = Groups(vec![group(0), group(2)]);
    let mut plan = case.evaluate(on, groups, Objective::Throughput).unwrap();
    plan.claims.fits = true;
    Run { program: program_of(&case, &plan), case, plan }
}

impl Run {
    fn group(&mut self, at: usize) -> &mut Group {
        &mut self.plan.mapping.groups.0[at]
    }

    fn set_collective(&mut self, kind: Collective, tensor: u32, leader: u32) {
        self.program[3].0.work = Work::Collective(kind, TensorId(tensor), DeviceId(leader));
    }
}

#[test]
fn a_damaged_sharded_program_is_refused_by_name() {
    assert_each_refused(
        two_sharded_stages,
        &[
            // A dropped all-reduce, whose readers get the partial sum.
            ("is a partial sum, but is read as replicated", |run| {
                let sum = run.program.remove(3).0.reads[0];
                let send = &mut run.program[3].0;
                send.makes[0].id = BufferId(3);
                (send.reads, send.writes) = (vec![sum], vec![BufferId(3)]);
            }),
            ("still in use", |run| _ = run.program.remove(3)),
            ("has been freed", |run| _ = run.program.remove(4)),
            ("has been freed", |run| {
                let shard = run.program[1].0.writes[0];
                run.program[1].0.frees.push(shard);
            }),
            ("AllGather does not leave", |run| run.set_collective(Collective::AllGather, 4, 0)),
            ("not between buffers for it", |run| run.set_collective(Collective::AllReduce, 2, 0)),
            ("needs a group", |run| run.set_collective(Collective::AllReduce, 4, 8)),
            ("is read on gpu:2", |run| run.set_collective(Collective::AllReduce, 4, 2)),
            ("AllReduce does not leave a partial sum", |run| {
                let id = run.program[3].0.writes[0];
                run.program[3].0.layouts.push((id, Layout::Partial));
            }),
            ("its buffer says that it is replicated", |run| run.program[2].0.layouts.clear()),
            ("does not fill its buffer", |run| run.program[1].0.layouts.clear()),
            ("does not fill its buffer", |run| run.program[1].0.makes[0].bytes -= Bytes(1)),
            ("its buffer says that it is a partial sum", |run| {
                let id = run.program[4].0.writes[0];
                run.program[4].0.layouts.push((id, Layout::Partial));
            }),
            ("its buffer says that it is a partial sum", |run| {
                let id = run.program[0].0.writes[0];
                run.program[0].0.layouts.push((id, Layout::Partial));
            }),
            ("collective does not last", |run| run.program[3].0.time -= Nanos(1)),
            ("does not last", |run| run.program[2].0.time -= Nanos(1)),
            // Both ranks' copies cross the one bus.
            ("Sending", |run| run.program[4].0.time.0 /= 2),
            ("but is ready at", |run| run.program[3].1 -= Nanos(1)),
            ("but is ready at", |run| run.program[4].1 -= Nanos(1)),
            ("before it is issued", |run| run.program[1].1 -= Nanos(1)),
            ("does not get", |run| run.program[5].0.reads.clear()),
            ("does not run every node", |run| run.program.truncate(6)),
            // The output is left as a partial sum.
            ("is a partial sum, but is read as replicated", |run| _ = run.program.pop()),
        ],
    );
}

#[test]
fn a_sharded_plan_that_misstates_its_program_is_refused_by_name() {
    assert_each_refused(
        two_sharded_stages,
        &[
            ("none of another group's", |run| run.group(1).replicas[1][0] = DeviceId(1)),
            ("devices of the cluster", |run| run.group(1).replicas[1][0] = DeviceId(9)),
            ("in turn", |run| run.plan.mapping.groups.0.swap(0, 1)),
            ("in turn", |run| run.plan.mapping.assignment[NodeId(1)] = DeviceId(1)),
            ("cannot be divided", |run| run.group(0).ops.get_mut(&NodeId(0)).unwrap().factor = 9),
            ("cannot be divided", |run| {
                let fifths = Split { outer: 1, ends: [2, 5].into() };
                run.group(0).ops.get_mut(&NodeId(0)).unwrap().split = Some(fifths);
            }),
            ("cannot be held", |run| _ = run.group(0).held.insert(TensorId(1), Layout::Partial)),
            // A weight that is held by rows is read by columns.
            ("is sharded in axis 0", |run| {
                let rows = run.group(0).held[&TensorId(3)].clone();
                run.group(0).held.insert(TensorId(1), rows);
            }),
            ("peak of gpu:0", |run| _ = run.group(0).held.remove(&TensorId(1))),
            ("peak of gpu:1", |run| run.plan.figures.usage[DeviceId(1)].peak_bytes -= Bytes(1)),
            ("peak of gpu:7", |run| run.plan.figures.usage[DeviceId(7)].resident_bytes -= Bytes(1)),
            ("load of gpu:3", |run| run.plan.figures.usage[DeviceId(3)].load_ns -= Nanos(1)),
            ("load of gpu:5", |run| run.plan.figures.usage[DeviceId(5)].busy_ns -= Nanos(1)),
            ("sends", |run| run.plan.figures.transfer_bytes -= 1),
            ("period", |run| run.plan.figures.period_ns -= Nanos(1)),
            ("lower bound", |run| run.plan.claims.lower_bound = run.plan.figures.value + 1),
            ("gpu:7 needs", |run| run.case.cluster.devices[DeviceId(7)].capacity = Some(Bytes(9))),
            ("not like the device", |run| {
                run.case.cluster.devices[DeviceId(5)].dispatch_ns = Nanos(3)
            }),
            ("not support", |run| {
                run.case.cluster.devices[DeviceId(3)].unsupported.push("einsum".into())
            }),
            ("together", |run| run.case.constraints.paired = vec![NodeId(1), NodeId(2)]),
            ("gpu:1 shares or copies what is pinned", |run| {
                let devices = run.case.cluster.subset(|device| device.0 != 1);
                run.case.constraints.pins.push(Pin { target: Target::Index(0), devices });
            }),
        ],
    );
}

#[test]
fn the_bus_carries_the_collectives_of_every_replica() {
    let Run { plan, program, .. } = two_sharded_stages();
    let on_bus: Nanos = [3, 4, 7].into_iter().map(|at| program[at].0.time).sum();
    // Each replica's share is rounded up.
    assert!(on_bus.min(plan.figures.latency_ns) <= plan.figures.period_ns);
}

#[test]
fn no_collective_of_a_random_sharded_program_can_be_dropped() {
    let mut caught = Vec::new();
    for seed in 0..60 {
        let rng = &mut crate::search::Rng::seed_from_u64(seed);
        let case = random_case(rng, 5, None);
        let plan = odd_plan(&case, rng);
        let program = program_of(&case, &plan);
        for (at, (dropped, _)) in program.iter().enumerate() {
            let Work::Collective(kind, ..) = dropped.work else { continue };
            // Its first reader gets what the collective has read.
            let mut damaged = program.clone();
            let is_reader = |own: &&mut (Draft, Nanos)| own.0.reads.contains(&dropped.writes[0]);
            let Some((reader, _)) = damaged[at + 1..].iter_mut().find(is_reader) else { continue };
            let reads = reader.reads.iter_mut().filter(|id| **id == dropped.writes[0]);
            reads.for_each(|id| *id = dropped.reads[0]);
            damaged[at].0.frees.clear();
            match replay(&case, &plan, &damaged) {
                Err(error) => caught.push((kind, error.message)),
                // A result may be converted for a later reader, and an operand may be given twice.
                Ok(()) => {
                    let is_result = program[at - 1].0.writes.contains(&dropped.reads[0]);
                    let repeats = |node| !case.graph.operands(node).iter().all_unique();
                    assert!(is_result || case.graph.nodes().any(repeats), "seed {seed}");
                }
            }
        }
    }
    let has =
        |kind, words: &str| caught.iter().any(|(own, said)| *own == kind && said.contains(words));
    assert!(has(Collective::AllReduce, "is a partial sum, but is read as"), "{caught:?}");
    assert!(has(Collective::AllGather, "is sharded in axis"), "{caught:?}");
}
