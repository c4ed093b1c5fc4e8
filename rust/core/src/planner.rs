//! The one way in to planning. It runs the searches that the caller allows, and picks one plan.

use crate::check::check_order;
use crate::constraints::Constraints;
use crate::control::{Control, with_threads};
use crate::job::Job;
use crate::model::Mapping;
use crate::plan::{Claims, Objective, Plan};
use crate::search::groups::{Candidate, Simplicity};
use crate::search::shard::{self, Sharder};
use crate::search::{self, Budget, Search, Strategy, replicas, tied_with};
use crate::{ErrorKind, Result, Stop, bail, explain};

/// Which groups of devices a plan may have.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parallelism {
    /// Whether devices may share nodes.
    pub tensor: bool,
    /// Whether devices may take turns at batches.
    pub data: bool,
}

impl Job<'_> {
    /// The best plan that is found. It keeps every constraint and memory limit, and its bound holds
    /// for every kind of plan that is allowed.
    pub fn plan(
        self,
        strategy: &Strategy,
        parallelism: Parallelism,
        budget: Budget,
        control: &Control,
    ) -> Result<Plan> {
        control.enter("reading the graph")?;
        if parallelism == Parallelism::default() {
            return self.plan_whole(strategy, budget, control);
        }
        let objective = strategy.objective();
        if parallelism.tensor
            && !matches!(strategy, Strategy::Latency | Strategy::Throughput { .. })
        {
            bail!(Placement, "Only the latency and throughput strategies shard. Use one of those.");
        }
        if parallelism.data && objective != Objective::Throughput {
            bail!(
                Placement,
                "Replicas add only throughput. Use the throughput strategy with them."
            );
        }
        let problem = self.problem()?;
        let (mut candidates, mut bound) = (Vec::new(), u64::MAX);
        let mut may_shard = false;
        if parallelism.tensor {
            candidates = self.shardings(objective, parallelism.data, budget, control)?;
            may_shard = self.cluster.len() > 1 && self.is_divisible();
        }
        if may_shard {
            bound = shard::bound(&self.sharded().problem()?, objective)?;
        }

        let quick = search::quick_bound(&problem, objective);
        let is_beaten = |own: &Candidate| tied_with(&problem, own.value) < quick;
        let mut whole = None;
        if parallelism.data || !candidates.iter().any(is_beaten) {
            match self.plan_whole(strategy, budget, control) {
                Ok(plan) => whole = Some(plan),
                Err(error) if !matches!(error.kind, ErrorKind::DoesNotFit(_)) => return Err(error),
                Err(mut error) if candidates.is_empty() => {
                    if may_shard {
                        error.message += " No sharded plan was found to fit either.";
                        error.kind = ErrorKind::DoesNotFit(Stop::Stalled);
                    }
                    return Err(error);
                }
                Err(_) => {}
            }
        }
        bound = bound.min(whole.as_ref().map_or(quick, |plan| plan.claims.lower_bound));
        if parallelism.data {
            bound = bound.min(replicas::bound(&problem));
        }
        if let Some(plan) = &whole {
            let placement = problem.placement(&plan.mapping);
            let simplicity = Simplicity::of(&problem, &placement, &plan.mapping.groups);
            let (value, mapping) = (plan.figures.value, plan.mapping.clone());
            candidates.push(Candidate { simplicity, value, mapping });
            if parallelism.data {
                candidates.extend(self.replication(strategy, budget, control)?);
            }
        }

        let Some(Candidate { mapping, .. }) = Candidate::preferred(&problem, candidates) else {
            bail!(Placement, "No plan was found.");
        };
        let plan = match whole {
            Some(plan) if mapping.groups.0.is_empty() => plan,
            Some(Plan { claims: Claims { contiguous, absorbed, .. }, .. })
                if !mapping.groups.is_sharded() =>
            {
                let claims = Claims { contiguous, absorbed, ..Claims::NONE };
                self.adopt(&mapping, objective, claims, control)?
            }
            _ => self.adopt(&mapping, objective, Claims::NONE, control)?,
        };
        Ok(plan.bounded_by(bound))
    }

    /// The plan of a mapping that a search has found to fit, once the checker agrees.
    pub(crate) fn adopt(
        self,
        mapping: &Mapping,
        objective: Objective,
        mut claims: Claims,
        control: &Control,
    ) -> Result<Plan> {
        control.enter("checking the plan")?;
        claims.fits = true;
        if mapping.groups.is_sharded() && !mapping.groups.is_exact() {
            claims.stopped = Stop::Budget;
        }
        let (needs, problem) = self.for_groups(&mapping.groups).prepare()?;
        let placement = problem.placement(mapping);
        let problem = problem.with_groups(mapping.groups.clone(), &placement.devices)?;
        self.checked(&needs, &problem, &placement, objective, claims, control)
    }

    /// The best plan in which each device stands alone.
    fn plan_whole(self, strategy: &Strategy, budget: Budget, control: &Control) -> Result<Plan> {
        if let Strategy::Given(assignment) = strategy {
            check_order(self.graph, self.cluster, assignment, self.graph.order())?;
        }
        let is_given = matches!(strategy, Strategy::Given(_));
        let Some(constraints) = &self.with_qdq_groups()?.filter(|_| !is_given) else {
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

    /// The constraints that also keep the graph's QDQ groups whole, if it has some and they allow it.
    fn with_qdq_groups(self) -> Result<Option<Constraints>> {
        let (graph, qdq_groups) = (self.graph, &self.graph.execution().qdq_groups);
        if qdq_groups.is_empty() {
            return Ok(None);
        }
        let mut joined = self.constraints.clone();
        joined
            .paired
            .extend(qdq_groups.iter().flat_map(|&(a, b)| [graph.holder(a), graph.holder(b)]));
        let is_allowed = joined.match_to(graph)?.solve(graph, self.cluster, false).is_ok();
        Ok(is_allowed.then_some(joined))
    }

    fn search(self, strategy: &Strategy, budget: Budget, control: &Control) -> Result<Plan> {
        with_threads(budget.threads, search::MOST_THREADS, || {
            let (needs, problem) = self.prepare()?;
            let (placement, claims) =
                search::run(&Search::new(&problem, control, budget), strategy)?
                    .map_err(|failure| explain::misfit(*failure, strategy))?;
            control.enter("checking the plan")?;
            self.checked(&needs, &problem, &placement, strategy.objective(), claims, control)
        })?
    }

    /// The best mapping whose stages have replicas, if there is one.
    fn replication(
        self,
        strategy: &Strategy,
        budget: Budget,
        control: &Control,
    ) -> Result<Option<Candidate>> {
        control.enter("trying replicas")?;
        let joined = self.with_qdq_groups()?;
        let job = Job { constraints: joined.as_ref().unwrap_or(self.constraints), ..self };
        let problem = job.problem()?;
        let search = Search::new(&problem, control, budget);
        with_threads(budget.threads, search::MOST_THREADS, || replicas::search(&search, strategy))?
    }

    pub(crate) fn sharded(self) -> Self {
        Self { runtime: self.runtime.sharded(), ..self }
    }

    fn is_divisible(self) -> bool {
        self.graph.nodes().any(|node| !self.graph.factors(node).is_empty())
    }

    /// The sharded mappings that were found to fit.
    fn shardings(
        self,
        objective: Objective,
        replicates: bool,
        budget: Budget,
        control: &Control,
    ) -> Result<Vec<Candidate>> {
        if self.runtime.runs_stages() || self.graph.execution().runtime.runs_stages() {
            bail!(
                Placement,
                "ONNX models and the stages runtime cannot be sharded: ONNX Runtime has no \
                 collectives between its sessions. Leave shard out, or shard the PyTorch model."
            );
        }
        if !self.is_divisible() {
            return Ok(Vec::new());
        }
        control.enter("sharding")?;
        let problem = self.sharded().problem()?;
        let search = Search::new(&problem, control, budget);
        let find = || Sharder::new(&search, objective)?.candidates(replicates);
        with_threads(budget.threads, search::MOST_THREADS, find)?
    }

    /// See [`shard::even_choices`].
    pub fn even_choices(self) -> Result<shard::Choices> {
        shard::even_choices(&self.sharded().problem()?)
    }
}
