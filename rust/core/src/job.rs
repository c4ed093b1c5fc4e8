//! The way in: search, lower, simulate, check. No plan leaves here unchecked.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::check::{Checker, check_arenas, check_order, check_stages};
use crate::constraints::{Constraints, Requirements};
use crate::control::{Control, with_threads};
use crate::graph::{Graph, NodeId, PerNode, Snapshot, TensorId};
use crate::memory::arena::{self, Arena};
use crate::model::{
    Cluster, DeviceId, Exchange, Group, Lifetime, Pace, PerDevice, Placement, Problem, Sharding,
    TimeSource, weight_holders,
};
use crate::plan::{Claims, Objective, Plan, Transfer};
use crate::runtime::Runtime;
use crate::search::{self, Budget, Search, Strategy};
use crate::units::Bytes;
use crate::{ErrorKind, Result, Stop, bail, explain};

/// What is to be placed, where, under which constraints, and for which runtime.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub graph: &'a Snapshot,
    pub cluster: &'a Cluster,
    pub constraints: &'a Constraints,
    pub runtime: Runtime,
}

impl<'a> Job<'a> {
    /// The best plan that the strategy finds. It keeps every constraint and memory limit.
    pub fn plan(self, strategy: &Strategy, budget: Budget, control: &Control) -> Result<Plan> {
        control.enter("reading the graph")?;
        if let Strategy::Given(assignment) = strategy {
            check_order(self.graph, self.cluster, assignment, self.graph.order())?;
        }
        let is_given = matches!(strategy, Strategy::Given(_));
        let Some(constraints) = &self.with_units()?.filter(|_| !is_given) else {
            return self.search(strategy, budget, control);
        };
        // Keeping quantized kernels whole is a preference of ours, not a constraint of the user's.
        // So it gives way to fitting in memory, and the bound comes from a search without it.
        let preferred = (Job { constraints, ..self }).search(strategy, budget, control);
        match (preferred, self.search(strategy, budget, control)) {
            (Err(error), free) if matches!(error.kind, ErrorKind::DoesNotFit(_)) => free,
            (Err(error), _) => Err(error),
            (_, Err(error)) if !matches!(error.kind, ErrorKind::DoesNotFit(_)) => Err(error),
            (Ok(plan), Ok(free)) if free.claims.load_cap_ns == plan.claims.load_cap_ns => {
                Ok(plan.bounded_by(free.claims.lower_bound))
            }
            (Ok(plan), _) => {
                Ok(plan.bounded_by(search::quick_bound(&self.problem()?, strategy.objective())))
            }
        }
    }

    /// The constraints that also keep the graph's units whole, if it has some and they allow it.
    pub(crate) fn with_units(self) -> Result<Option<Constraints>> {
        let (graph, units) = (self.graph, &self.graph.execution().units);
        if units.is_empty() {
            return Ok(None);
        }
        let mut joined = self.constraints.clone();
        joined.paired.extend(units.iter().flat_map(|&(a, b)| [graph.holder(a), graph.holder(b)]));
        let is_allowed = joined.match_to(graph)?.solve(graph, self.cluster, false).is_ok();
        Ok(is_allowed.then_some(joined))
    }

    fn search(self, strategy: &Strategy, budget: Budget, control: &Control) -> Result<Plan> {
        let (needs, problem) = self.prepare()?;
        let search = Search::new(&problem, control, budget);
        let find = || match search::run(&search, strategy)? {
            Ok(found) => Ok(found),
            Err(failure) => Err(explain::misfit(*failure, strategy)),
        };
        let (placement, claims) = with_threads(budget.threads, search::MOST_THREADS, find)??;
        drop(search);
        control.enter("checking the plan")?;
        self.checked(&needs, &problem, &placement, strategy.objective(), claims, control)
    }

    /// Scores a placement made elsewhere, whether or not it fits. Without an order, it takes the
    /// one that the runtime would.
    pub fn evaluate(
        self,
        assignment: &PerNode<DeviceId>,
        order: Option<&[NodeId]>,
        objective: Objective,
        control: &Control,
    ) -> Result<Plan> {
        let steps = order.unwrap_or(self.graph.order());
        check_order(self.graph, self.cluster, assignment, steps)?;
        if self.runtime.keeps_program_order() && steps != self.graph.order() {
            bail!(
                InvalidPlan,
                "The {} runtime keeps program order, so it cannot follow this one. Leave the order \
                 out, or use the dataflow runtime.",
                self.runtime.name
            );
        }
        let (needs, problem) = self.prepare()?;
        let placement = problem.placement(assignment, steps);
        let placement = if order.is_some() { placement } else { problem.arranged(placement) };
        let claims =
            Claims { lower_bound: search::quick_bound(&problem, objective), ..Claims::NONE };
        let mut plan = self.checked(&needs, &problem, &placement, objective, claims, control)?;
        if plan.figures.value == claims.lower_bound {
            plan.claims.stopped = Stop::Proved;
        }
        Ok(plan)
    }

    pub fn check(self, plan: &Plan, control: &Control) -> Result<()> {
        if let Some(sharding) = &plan.sharding {
            return self.check_sharded(plan, sharding);
        }
        let (needs, problem) = self.prepare()?;
        let (problem, checker) = (problem.with_replicas(&plan.replicas), Checker::new(self, plan)?);
        let placement = problem.placement(&plan.assignment, &plan.order);
        self.check_stage_limit(&problem, &placement, plan)?;
        replay(checker, &problem, &placement, &problem.pace(&placement), control)?
            .finish(&needs, &plan.figures)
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
        let pack = |held: &Vec<Lifetime>| {
            let (tensors, spans): (_, Vec<_>) = held.iter().map(|l| (l.tensor, l.span)).unzip();
            Ok((tensors, arena::allocate(&spans, None, alignment, control)?))
        };
        let arenas = problem.lifetimes(&placement).iter().map(pack).collect::<Result<_>>()?;
        let (checker, pace) = (Checker::new(self, plan)?.recording(), problem.pace(&placement));
        check_arenas(replay(checker, &problem, &placement, &pace, control)?, &arenas)?;
        Ok(arenas)
    }

    /// The devices and the nodes of each of the plan's stages, in running order.
    pub fn stages(self, plan: &Plan) -> Result<Vec<(Vec<DeviceId>, Vec<NodeId>)>> {
        if let Some(Sharding { groups, .. }) = &plan.sharding {
            let stage =
                |group: &Group| (group.devices.clone(), plan.order[group.steps.clone()].into());
            return Ok(groups.iter().map(stage).collect());
        }
        let (problem, placement) = self.placed(plan)?;
        let group =
            |first| plan.replicas.iter().find(|g| g[0] == first).cloned().unwrap_or(vec![first]);
        let stages = stage_nodes(&problem, &placement).into_iter();
        Ok(stages.map(|(device, nodes)| (group(device), nodes)).collect())
    }

    /// Sorted by tensor, then destination.
    pub fn transfers(self, plan: &Plan) -> Result<Vec<Transfer>> {
        let (problem, placement) = self.placed(plan)?;
        match &plan.sharding {
            Some(sharding) => Ok(problem.traffic(&sharding.groups)?.1),
            None => Ok(problem.transfers(&placement)),
        }
    }

    /// In running order.
    pub fn collectives(self, plan: &Plan) -> Result<Vec<Exchange>> {
        let Some(sharding) = &plan.sharding else { return Ok(Vec::new()) };
        Ok(self.problem()?.traffic(&sharding.groups)?.0)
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
        for (weight, device) in holders.map(|(weight, node)| (weight, plan.assignment[node])) {
            firsts.entry(weight).and_modify(|first| *first = device.min(*first)).or_insert(device);
        }
        let owners = self.graph.storage_owners();
        self.graph.statics().filter_map(|t| Some((t, *firsts.get(&owners[t])?))).collect()
    }

    pub(crate) fn problem(self) -> Result<Problem<'a>> {
        Ok(self.prepare()?.1)
    }

    pub(crate) fn placed(self, plan: &Plan) -> Result<(Problem<'a>, Placement)> {
        let problem = self.problem()?.with_replicas(&plan.replicas);
        let placement = problem.placement(&plan.assignment, &plan.order);
        Ok((problem, placement))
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
        let pace = problem.pace(placement);
        let draft = problem.draft(objective, placement, &pace, claims);
        self.check_draft(needs, problem, (placement, &pace), draft, control)
    }

    pub(crate) fn check_draft(
        self,
        needs: &Requirements,
        problem: &Problem,
        (placement, pace): (&Placement, &Pace),
        draft: Plan,
        control: &Control,
    ) -> Result<Plan> {
        let mut checker = Checker::new(self, &draft)?;
        let mut figures = problem.figures(draft.objective, placement, pace, |action, start| {
            checker.replay(action, start).and_then(|()| control.check())
        })?;
        for group in &draft.replicas {
            group.iter().for_each(|&copy| figures.usage[copy] = figures.usage[group[0]]);
        }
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
        check_stages(self.graph, &plan.assignment, &stage_nodes(problem, placement), most)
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
    pace: &Pace,
    control: &Control,
) -> Result<Checker<'a>> {
    // The checker keeps a timeline of its own, so the simulation needs one only to wait for room.
    let pace = if pace.room.is_some() { pace } else { &Pace::default() };
    problem.try_simulate(placement, pace, |action, start| {
        checker.replay(action, start).and_then(|()| control.check())
    })?;
    Ok(checker)
}
