//! The planner and the checker must mean the same by a constraint and by a pipeline.

use itertools::Itertools;

use super::{Budget, Strategy};
use crate::control::Control;
use crate::plan::{Claims, Plan};
use crate::testing::for_runs;
use crate::{ErrorKind, Stop};

/// Tries every assignment, with the checker as the judge of which ones keep the plan's promises.
#[test]
fn no_placement_that_the_checker_accepts_is_below_a_bound() {
    let (control, mut proofs) = (Control::default(), 0);
    let strategies = [
        Strategy::Latency,
        Strategy::Throughput { contiguous: true },
        Strategy::Throughput { contiguous: false },
        Strategy::MinTransfer { imbalance: None },
        Strategy::MinTransfer { imbalance: Some(0.2) },
    ];
    for_runs(800, 4, |case, _, _| {
        for strategy in &strategies {
            let (job, budget) =
                (case.job(), Budget { effort: 0.02, threads: Some(1), ..Budget::USUAL });
            let contiguous = *strategy == Strategy::Throughput { contiguous: true };
            let claims = match job.plan(strategy, Default::default(), budget, &control) {
                Ok(plan) => plan.claims,
                Err(error) if error.kind == ErrorKind::InvalidPlan => panic!("{error}"),
                Err(error) if error.message.contains("balanced") => continue,
                Err(error) if error.kind == ErrorKind::DoesNotFit(Stop::Proved) => {
                    Claims { lower_bound: u64::MAX, fits: true, contiguous, ..Claims::NONE }
                }
                Err(_) => continue,
            };
            proofs += usize::from(claims.stopped == Stop::Proved);
            let choices = case.graph.nodes().map(|_| case.cluster.ids());
            for on in choices.multi_cartesian_product() {
                let rival = case.evaluate(on.into(), Default::default(), strategy.objective());
                if let Some(rival) =
                    rival.ok().filter(|rival| rival.figures.value < claims.lower_bound)
                {
                    let rival = Plan { claims: Claims { lower_bound: 0, ..claims }, ..rival };
                    assert!(job.check(&rival, &control).is_err(), "{strategy:?} misses {rival:?}");
                }
            }
        }
    });
    assert!(proofs > 1_200, "{proofs} proofs test little");
}
