//! The way in for sharded plans: as [`crate::job`], with groups of devices in the place of single ones.

use crate::check::{LayoutChecker, check_groups};
use crate::constraints::Requirements;
use crate::control::{Control, with_threads};
use crate::graph::{Layout, TensorId};
use crate::job::Job;
use crate::model::{Problem, Sharding};
use crate::plan::{Claims, Objective, Plan};
use crate::search::shard::{self, Sharder};
use crate::search::{self, Budget, Search, Strategy};
use crate::units::Bytes;
use crate::{ErrorKind, Result, Stop, bail};

impl Job<'_> {
    /// The better of the best sharded plan and the best plan of whole operations. Its bound holds
    /// for both kinds.
    pub fn plan_or_shard(
        self,
        strategy: &Strategy,
        budget: Budget,
        control: &Control,
    ) -> Result<Plan> {
        if !matches!(strategy, Strategy::Latency | Strategy::Throughput { .. }) {
            bail!(Placement, "Only the latency and throughput strategies shard. Use one of those.");
        }
        let objective = strategy.objective();
        let sharded = self.shard(objective, budget, Bytes::ZERO, control)?;
        let problem = self.problem()?;
        if self.graph.nodes().all(|node| self.graph.factors(node).is_empty()) {
            return self.plan(strategy, budget, control);
        }
        let (bound, quick) =
            (shard::bound(&problem, objective)?, search::quick_bound(&problem, objective));
        let limit = sharded
            .as_ref()
            .map_or(u64::MAX, |plan| search::tied_with(&problem, plan.figures.value));
        let whole = (quick <= limit).then(|| self.plan(strategy, budget, control));
        let plan = match (whole, sharded) {
            (Some(Ok(whole)), _) if whole.figures.value <= limit => whole,
            (Some(Err(error)), _) if !matches!(error.kind, ErrorKind::DoesNotFit(_)) => {
                return Err(error);
            }
            (_, Some(sharded)) => sharded,
            (whole, None) => whole
                .unwrap_or_else(|| self.plan(strategy, budget, control))
                .map_err(|mut error| {
                    error.message += " No sharded plan was found to fit either.";
                    error.kind = ErrorKind::DoesNotFit(Stop::Stalled);
                    error
                })?,
        };
        let own = plan.claims.lower_bound;
        Ok(plan.bounded_by(if self.cluster.len() > 1 { own.min(bound) } else { own }))
    }

    /// The best sharded plan that leaves `reserve` free on each device, if one does.
    pub fn shard(
        self,
        objective: Objective,
        budget: Budget,
        reserve: Bytes,
        control: &Control,
    ) -> Result<Option<Plan>> {
        if self.runtime.runs_stages() || self.graph.execution().runtime.runs_stages() {
            bail!(
                Placement,
                "ONNX models and the stages runtime cannot be sharded: ONNX Runtime has no \
                 collectives between its sessions. Leave shard out, or shard the PyTorch model."
            );
        }
        control.enter("sharding")?;
        let (needs, problem) = self.prepare()?;
        let search = Search::new(&problem, control, budget);
        let find = || Sharder::new(&search, objective, reserve)?.best();
        let found = with_threads(budget.threads, search::MOST_THREADS, find)??;
        found
            .map(|(_, found)| self.checked_sharding(&needs, &problem, found, objective, true))
            .transpose()
    }

    /// The fastest plan that fits with the groups of another graph's plan, which here start at the
    /// steps `starts`. Each pair of `twins` is a tensor of this graph and the one that it lies as.
    pub fn shard_like(
        self,
        other: &Sharding,
        starts: &[usize],
        twins: &[(TensorId, TensorId)],
        control: &Control,
    ) -> Result<Option<Plan>> {
        let (needs, problem) = self.prepare()?;
        let search = Search::new(&problem, control, Budget::USUAL);
        let given: Vec<Vec<(TensorId, Layout)>> = (other.groups.iter())
            .map(|group| twins.iter().map(|&(own, twin)| (own, group.held(twin).clone())).collect())
            .collect();
        let ends = starts.iter().copied().skip(1).chain([problem.len()]);
        let line = itertools::izip!(&other.groups, starts, ends, &given)
            .map(|(group, &start, end, given)| (&group.devices[..], start..end, &given[..]));
        let found = Sharder::new(&search, Objective::Latency, Bytes::ZERO)?.laid_out(line)?;
        found
            .map(|(_, found)| {
                self.checked_sharding(&needs, &problem, found, Objective::Latency, true)
            })
            .transpose()
    }

    /// See [`shard::even_choices`].
    pub fn even_choices(self) -> Result<shard::Choices> {
        shard::even_choices(&self.problem()?)
    }

    /// Scores a sharding that may come from a file, whether or not it fits.
    pub fn evaluate_sharding(self, sharding: Sharding, objective: Objective) -> Result<Plan> {
        let (needs, problem) = self.prepare()?;
        self.checked_sharding(&needs, &problem, sharding, objective, false)
    }

    pub(crate) fn check_sharded(self, plan: &Plan, sharding: &Sharding) -> Result<()> {
        let (needs, problem) = self.prepare()?;
        let group_of = check_groups(self.graph, self.cluster, &needs, &sharding.groups)?;
        let mut checker = LayoutChecker::new(self, &sharding.groups, group_of)?;
        problem.sharded_figures(plan.objective, &sharding.groups, |a, at| checker.replay(a, at))?;
        checker.finish(plan.objective, &plan.claims, &plan.figures)
    }

    fn checked_sharding(
        self,
        needs: &Requirements,
        problem: &Problem,
        sharding: Sharding,
        objective: Objective,
        fits: bool,
    ) -> Result<Plan> {
        let groups = &sharding.groups;
        let group_of = check_groups(self.graph, self.cluster, needs, groups)?;
        let assignment = group_of.map(|&at| groups[at].devices[0]);
        let mut checker = LayoutChecker::new(self, groups, group_of)?;
        let figures = problem.sharded_figures(objective, groups, |a, at| checker.replay(a, at))?;
        let lower_bound =
            shard::bound(problem, objective)?.min(search::quick_bound(problem, objective));
        let stopped = match (figures.value == lower_bound, sharding.is_exact) {
            (true, _) => Stop::Proved,
            (false, true) => Stop::Stalled,
            (false, false) => Stop::Budget,
        };
        let claims = Claims { lower_bound, stopped, fits, ..Claims::NONE };
        checker.finish(objective, &claims, &figures)?;
        let placement = problem.placement(&assignment, self.graph.order());
        let draft = problem.draft(objective, &placement, &Default::default(), claims);
        Ok(Plan { sharding: Some(sharding), figures, ..draft })
    }
}
