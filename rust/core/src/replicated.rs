//! The way in for plans whose stages may have copies.

use itertools::Itertools;

use crate::control::{Control, with_threads};
use crate::job::Job;
use crate::plan::{Claims, Objective, Plan};
use crate::search::{self, Budget, Search, Strategy, replicas};
use crate::{ErrorKind, Result, bail};

impl Job<'_> {
    /// The better of the best plan with copies and the best without. Its bound holds for both.
    pub fn plan_or_replicate(
        self,
        strategy: &Strategy,
        budget: Budget,
        control: &Control,
    ) -> Result<Plan> {
        let &Strategy::Throughput { contiguous } = strategy else {
            bail!(
                Placement,
                "Replicas add only throughput. Use the throughput strategy with them."
            );
        };
        let mut plan = self.plan(strategy, budget, control)?;
        control.enter("trying replicas")?;
        let joined = self.with_units()?;
        let job = Job { constraints: joined.as_ref().unwrap_or(self.constraints), ..self };
        let (needs, problem) = job.prepare()?;
        let search = Search::new(&problem, control, budget);
        let found = with_threads(budget.threads, search::MOST_THREADS, || {
            replicas::search(&search, strategy)
        })??;
        let lower_bound = replicas::bound(&self.problem()?).min(plan.claims.lower_bound);
        let stages = self.stages(&plan)?;
        let size = (stages.iter().map(|(devices, _)| devices).unique().count(), stages.len());
        let is_better = |found: &replicas::Replicated| match found.size < size {
            true => found.period <= search::tied_with(&problem, plan.figures.value),
            false => search::tied_with(&problem, found.period) < plan.figures.value,
        };
        if let Some(found) = found.filter(is_better) {
            let claims =
                Claims { fits: true, contiguous, absorbed: plan.claims.absorbed, ..Claims::NONE };
            let problem = problem.clone().with_replicas(&found.replicas);
            let pace = problem.pace(&found.placement);
            let draft = problem.draft(Objective::Throughput, &found.placement, &pace, claims);
            plan = job.check_draft(
                &needs,
                &problem,
                (&found.placement, &pace),
                Plan { replicas: found.replicas, ..draft },
                control,
            )?;
        }
        Ok(plan.bounded_by(lower_bound))
    }

    /// A plan is sharded or has copies, but not both. This gives the better.
    pub fn shard_or_replicate(
        self,
        strategy: &Strategy,
        budget: Budget,
        control: &Control,
    ) -> Result<Plan> {
        let sharded = self.plan_or_shard(strategy, budget, control)?;
        let copied = match self.plan_or_replicate(strategy, budget, control) {
            Err(error) if matches!(error.kind, ErrorKind::DoesNotFit(_)) => return Ok(sharded),
            outcome => outcome?,
        };
        let lower_bound = sharded.claims.lower_bound.min(copied.claims.lower_bound);
        let best = if copied.figures.value <= sharded.figures.value { copied } else { sharded };
        Ok(best.bounded_by(lower_bound))
    }

    /// The same placement with these replicas, which may come from a file.
    pub fn replicate(
        self,
        plan: &Plan,
        replicas: replicas::Replicas,
        control: &Control,
    ) -> Result<Plan> {
        let devices = || replicas.iter().flatten();
        let is_sound = devices().all(|device| device.index() < self.cluster.len())
            && devices().all_unique()
            && replicas.iter().all(|group| group.len() > 1);
        if !is_sound || plan.sharding.is_some() || plan.objective != Objective::Throughput {
            bail!(
                InvalidPlan,
                "Replicas are lists of two or more devices, in a plan for throughput."
            );
        }
        let (needs, problem) = self.prepare()?;
        let problem = problem.with_replicas(&replicas);
        let placement = problem.placement(&plan.assignment, &plan.order);
        let claims = Claims { lower_bound: replicas::bound(&problem), ..Claims::NONE };
        self.check_draft(
            &needs,
            &problem,
            (&placement, &problem.pace(&placement)),
            Plan { replicas, claims, ..plan.clone() },
            control,
        )
    }
}
