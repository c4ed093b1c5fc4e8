//! The way in: search, lower, simulate, check. No plan leaves here unchecked.

use itertools::Itertools;

use crate::check::{Checker, check_arenas, check_order};
use crate::constraints::{Constraints, Requirements};
use crate::control::{Control, with_threads};
use crate::graph::{NodeId, PerNode, Snapshot, TensorId};
use crate::memory::arena::{self, Arena};
use crate::model::{Cluster, DeviceId, Lifetime, PerDevice, Problem, Revision, weight_holders};
use crate::plan::{Claims, Objective, Plan};
use crate::search::{self, Budget, Search, Strategy};
use crate::units::Bytes;
use crate::{Result, Stop, bail, explain};

/// What is to be placed, where, and under which constraints.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub graph: &'a Snapshot,
    pub cluster: &'a Cluster,
    pub constraints: &'a Constraints,
    pub revision: Revision,
}

impl<'a> Job<'a> {
    /// The best plan that the strategy finds. It keeps every constraint and memory limit.
    pub fn plan(self, strategy: &Strategy, budget: Budget, control: &Control) -> Result<Plan> {
        control.enter("reading the graph")?;
        if let Strategy::Given(assignment) = strategy {
            check_order(self.graph, self.cluster, assignment, self.graph.order())?;
        }
        let (needs, problem) = self.prepare()?;
        let search = Search::new(&problem, control, budget.effort, budget.seed);
        let find = || search::run(&search, strategy)?.map_err(|failure| explain::misfit(*failure));
        let (placement, claims) = with_threads(budget.threads, search::MOST_THREADS, find)??;
        drop(search);
        control.enter("checking the plan")?;
        let plan = problem.plan(strategy.objective(), &placement, claims, control)?;
        drop(placement);
        self.replay(&problem, &plan, control)?.finish(&needs)?;
        Ok(plan)
    }

    /// Scores a placement made elsewhere, whether or not it fits.
    pub fn evaluate(
        self,
        assignment: &PerNode<DeviceId>,
        order: Option<&[NodeId]>,
        objective: Objective,
        control: &Control,
    ) -> Result<Plan> {
        let order = order.unwrap_or(self.graph.order());
        check_order(self.graph, self.cluster, assignment, order)?;
        let (needs, problem) = self.prepare()?;
        let placement = problem.placement(assignment, order);
        let lower_bound = search::quick_bound(&problem, objective);
        let mut plan =
            problem.plan(objective, &placement, Claims { lower_bound, ..Claims::NONE }, control)?;
        if plan.value == lower_bound {
            plan.claims.stopped = Stop::Proved;
        }
        self.replay(&problem, &plan, control)?.finish(&needs)?;
        Ok(plan)
    }

    pub fn check(self, plan: &Plan, control: &Control) -> Result<()> {
        let (needs, problem) = self.prepare()?;
        self.replay(&problem, plan, control)?.finish(&needs)
    }

    /// The activations that each device holds under the plan, and their offsets in one arena.
    pub fn arenas(
        self,
        plan: &Plan,
        alignment: Bytes,
        control: &Control,
    ) -> Result<PerDevice<(Vec<TensorId>, Arena)>> {
        let problem = self.problem()?;
        let placement = problem.placement(&plan.assignment, &plan.order);
        let pack = |held: &Vec<Lifetime>| {
            let (tensors, spans): (_, Vec<_>) = held.iter().map(|l| (l.tensor, l.span)).unzip();
            Ok((tensors, arena::allocate(&spans, None, alignment, control)?))
        };
        let arenas = problem.lifetimes(&placement).iter().map(pack).collect::<Result<_>>()?;
        let mut checker = Checker::new(self, plan)?.recording();
        problem.try_simulate(&placement, |action, start| checker.replay(action, start))?;
        check_arenas(checker, &arenas)?;
        Ok(arenas)
    }

    /// The devices that hold the storage of a weight or a constant, ascending.
    pub fn holders(self, plan: &Plan, weight: TensorId) -> Vec<DeviceId> {
        let owner = self.graph.storage_owners()[weight];
        let holders = weight_holders(self.graph, self.revision).into_iter();
        let own = holders.filter(|&(held, _)| held == owner);
        own.map(|(_, node)| plan.assignment[node]).sorted().dedup().collect()
    }

    pub(crate) fn problem(self) -> Result<Problem<'a>> {
        Ok(self.prepare()?.1)
    }

    fn prepare(self) -> Result<(Requirements<'a>, Problem<'a>)> {
        let Self { graph, cluster, constraints, revision } = self;
        if graph.num_nodes() == 0 {
            bail!(EmptyGraph, "The graph has no nodes, so there is nothing to place.");
        }
        let needs = constraints.match_to(graph)?;
        let problem = Problem::new(graph, cluster, needs.solve(graph, cluster, false)?, revision)?;
        Ok((needs, problem))
    }

    /// Lowers the plan's decisions again, and takes a checker through the program.
    fn replay<'b>(self, problem: &Problem, plan: &'b Plan, control: &Control) -> Result<Checker<'b>>
    where
        'a: 'b,
    {
        let mut checker = Checker::new(self, plan)?;
        let placement = problem.placement(&plan.assignment, &plan.order);
        problem.try_simulate(&placement, |action, start| {
            checker.replay(action, start).and_then(|()| control.check())
        })?;
        Ok(checker)
    }
}
