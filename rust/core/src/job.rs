//! A job, and what can be asked of its plans. Every plan is lowered, simulated and checked here.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::check::{Checker, check_arenas, check_mapping, check_stages};
use crate::constraints::{Constraints, Requirements};
use crate::control::{Control, join};
use crate::graph::{Graph, NodeId, Snapshot, TensorId};
use crate::memory::arena::{self, Arena};
use crate::model::{
    Block, Cluster, DeviceId, Exchange, Groups, Mapping, MemoryPolicy, PerDevice, Placement,
    Problem, TimeSource, weight_holders,
};
use crate::plan::{Claims, Objective, Plan, Transfer};
use crate::runtime::Runtime;
use crate::units::Bytes;
use crate::{Result, bail, search};

/// What is to be placed, where, under which constraints, and for which runtime.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub graph: &'a Snapshot,
    pub cluster: &'a Cluster,
    pub constraints: &'a Constraints,
    pub runtime: Runtime,
}

impl<'a> Job<'a> {
    /// What the graph's importer names. For a plain graph that is `workers` if a machine has cores,
    /// or some transfer's time would come from a link's bandwidth.
    pub fn default_runtime(graph: &Graph, cluster: &Cluster) -> Runtime {
        let has_bandwidth =
            cluster.len() > 1 && cluster.links.iter().any(|link| link.bytes_per_second.is_finite());
        let takes_bandwidth = |tensor| {
            !graph.is_static(tensor)
                && !graph.known_bytes(tensor).is_zero()
                && graph.transfer_cost(tensor).is_none()
        };
        let has_network = has_bandwidth && graph.tensors().any(takes_bandwidth);
        match graph.execution().runtime {
            Runtime::DATAFLOW if has_network || cluster.has_cores() => Runtime::WORKERS,
            runtime => runtime,
        }
    }

    /// Scores a mapping made elsewhere, whether or not it fits. With `arranges`, its order gives
    /// way to the one that the runtime would take.
    pub fn evaluate(
        self,
        mapping: &Mapping,
        arranges: bool,
        objective: Objective,
        control: &Control,
    ) -> Result<Plan> {
        check_mapping(self.graph, self.cluster, mapping)?;
        let runtime = self.for_groups(&mapping.groups).runtime;
        if runtime.keeps_program_order() && mapping.order != self.graph.order() {
            bail!(
                InvalidPlan,
                "The {} runtime keeps program order, so it cannot follow this one. Leave the order \
                 out, or use the dataflow runtime.",
                runtime.name
            );
        }
        let (needs, whole) = self.for_groups(&mapping.groups).prepare()?;
        let has_replicas = mapping.groups.has_replicas();
        if has_replicas && objective != Objective::Throughput {
            bail!(InvalidPlan, "Only a plan for throughput can have replicas.");
        }
        let mut bound = search::quick_bound(&whole, objective);
        if has_replicas {
            bound = search::replicas::bound(&whole);
        }
        if mapping.groups.is_sharded() {
            bound = bound.min(search::shard::bound(&whole, objective)?);
        }
        let placement = whole.placement(mapping);
        let problem = whole.with_groups(mapping.groups.clone(), &placement.devices)?;
        let placement = match arranges {
            true if runtime.has_ports() => search::well_ordered(&problem, placement, 1.0),
            true => problem.arranged(placement),
            false => placement,
        };
        let plan = self.checked(&needs, &problem, &placement, objective, Claims::NONE, control)?;
        Ok(plan.bounded_by(bound))
    }

    pub fn check(self, plan: &Plan, control: &Control) -> Result<()> {
        let (checker, (problem, placement)) = (Checker::new(self, plan)?, self.placed(plan)?);
        self.check_stage_limit(&problem, &placement, plan)?;
        replay(checker, &problem, &placement, &problem.memory_policy(&placement), control)?
            .finish(&self.constraints.match_to(self.graph)?, &plan.figures)
    }

    /// The activations that each device holds under the plan, and their offsets in one arena.
    pub fn arenas(
        self,
        plan: &Plan,
        alignment: Bytes,
        control: &Control,
    ) -> Result<PerDevice<(Vec<TensorId>, Arena)>> {
        if self.graph.execution().pass.as_ref().is_some_and(|pass| !pass.holds.is_empty()) {
            // An arena takes the place of PyTorch's allocator, and so of what that was seen to hold.
            let (mut graph, mut execution) =
                (Graph::clone(self.graph), self.graph.execution().clone());
            execution.pass.iter_mut().for_each(|pass| pass.holds.clear());
            graph.set_execution(execution)?;
            return Job { graph: &Snapshot::new(Arc::new(graph))?, ..self }
                .arenas(plan, alignment, control);
        }
        let (problem, placement) = self.placed(plan)?;
        let pack = |held: &Vec<(TensorId, arena::Buffer)>| {
            let (tensors, spans): (_, Vec<_>) = held.iter().copied().unzip();
            Ok((tensors, arena::allocate(&spans, None, alignment, control)?))
        };
        let arenas = problem.lifetimes(&placement).iter().map(pack).collect::<Result<_>>()?;
        let (checker, policy) =
            (Checker::new(self, plan)?.recording(), problem.memory_policy(&placement));
        check_arenas(replay(checker, &problem, &placement, &policy, control)?, &arenas)?;
        Ok(arenas)
    }

    /// The leader and the nodes of each of the plan's stages, in running order.
    pub fn stages(self, plan: &Plan) -> Result<Vec<(DeviceId, Vec<NodeId>)>> {
        if plan.mapping.groups.is_sharded() {
            return Ok(plan.mapping.stretches().map(|(at, nodes)| (at, nodes.into())).collect());
        }
        let (problem, placement) = self.placed(plan)?;
        Ok(stage_nodes(&problem, &placement))
    }

    /// The collectives in running order, and the transfers by tensor and then destination.
    pub fn traffic(self, plan: &Plan) -> Result<(Vec<Exchange>, Vec<Transfer>)> {
        let (problem, placement) = self.placed(plan)?;
        Ok(problem.traffic(&placement))
    }

    /// The weakest source of the plan's times, and their expected relative error.
    pub fn accuracy(self, plan: &Plan) -> Result<(TimeSource, f64)> {
        let (problem, placement) = self.placed(plan)?;
        Ok(problem.accuracy(&placement.devices))
    }

    /// The first device that holds each weight or constant.
    pub fn holders(self, plan: &Plan) -> FxHashMap<TensorId, DeviceId> {
        let holders = weight_holders(self.graph).into_iter();
        let mut firsts = FxHashMap::default();
        for (weight, device) in
            holders.map(|(weight, node)| (weight, plan.mapping.assignment[node]))
        {
            firsts.entry(weight).and_modify(|first| *first = device.min(*first)).or_insert(device);
        }
        let owners = self.graph.storage_owners();
        self.graph.statics().filter_map(|t| Some((t, *firsts.get(&owners[t])?))).collect()
    }

    pub(crate) fn problem(self) -> Result<Problem<'a>> {
        Ok(self.prepare()?.1)
    }

    /// The job with the runtime that runs these groups.
    pub(crate) fn for_groups(self, groups: &Groups) -> Self {
        if groups.is_sharded() { self.sharded() } else { self }
    }

    pub(crate) fn placed(self, plan: &Plan) -> Result<(Problem<'a>, Placement)> {
        let problem = self.for_groups(&plan.mapping.groups).problem()?;
        let placement = problem.placement(&plan.mapping);
        Ok((problem.with_groups(plan.mapping.groups.clone(), &placement.devices)?, placement))
    }

    pub(crate) fn prepare(self) -> Result<(Requirements<'a>, Problem<'a>)> {
        let Self { graph, cluster, constraints, runtime } = self;
        if graph.num_nodes() == 0 {
            bail!(EmptyGraph, "The graph has no nodes, so there is nothing to place.");
        }
        let needs = constraints.match_to(graph)?;
        let rules = needs.solve(graph, cluster, false)?;
        Ok((needs, Problem::new(graph, cluster, rules, runtime, constraints.max_stages)?))
    }

    /// The placement with all its figures, once the checker has agreed with them.
    pub(crate) fn checked(
        self,
        needs: &Requirements,
        problem: &Problem,
        placement: &Placement,
        objective: Objective,
        claims: Claims,
        control: &Control,
    ) -> Result<Plan> {
        let policy = problem.memory_policy(placement);
        let draft = problem.draft(objective, placement, &policy, claims);
        let (checker, loads) = join(|| Checker::new(self, &draft), || problem.loads(placement));
        let mut checker = checker?;
        let replay = &mut |block: &Block| checker.replay(block).and_then(|()| control.check());
        let figures = problem.figures(objective, placement, &policy, loads, replay)?;
        checker.finish(needs, &figures)?;
        self.check_stage_limit(problem, placement, &draft)?;
        Ok(Plan { figures, ..draft })
    }

    fn check_stage_limit(
        self,
        problem: &Problem,
        placement: &Placement,
        plan: &Plan,
    ) -> Result<()> {
        let Some(most) = self.constraints.max_stages else { return Ok(()) };
        check_stages(self.graph, &plan.mapping.assignment, &stage_nodes(problem, placement), most)
    }
}

/// The device and the nodes of each stage, in running order.
fn stage_nodes(problem: &Problem, placement: &Placement) -> Vec<(DeviceId, Vec<NodeId>)> {
    let (placement, stages) = problem.cut(placement);
    let nodes = |steps: Range<usize>| {
        placement.order[steps].iter().map(|&task| problem.node(task)).collect()
    };
    stages.into_iter().map(|stage| (stage.device, nodes(stage.steps))).collect()
}

/// Lowers the decisions again, and takes the checker through the program.
fn replay<'a>(
    mut checker: Checker<'a>,
    problem: &Problem,
    placement: &Placement,
    policy: &MemoryPolicy,
    control: &Control,
) -> Result<Checker<'a>> {
    // The checker keeps a timeline of its own, so the simulation needs one only to wait for room.
    let plain = MemoryPolicy { timetable: policy.timetable.clone(), ..MemoryPolicy::default() };
    let policy = if policy.room.is_some() { policy } else { &plain };
    let pass_on = &mut |block: &Block| checker.replay(block).and_then(|()| control.check());
    problem.try_simulate(placement, policy, pass_on)?;
    Ok(checker)
}
