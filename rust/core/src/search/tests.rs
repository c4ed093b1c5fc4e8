//! The planner and the checker must mean the same by a constraint and by a pipeline.

use itertools::Itertools;

use super::{Budget, Strategy};
use crate::control::Control;
use crate::plan::{Claims, Plan};
use crate::testing::for_runs;
use crate::{ErrorKind, Stop};

/// Tries every assignment, with the checker as the judge of which ones keep the plan's promises.
fn assert_bounds_hold(strategy: Strategy) {
    let (control, mut proofs) = (Control::default(), 0);
    let budget = Budget { effort: 0.02, threads: Some(1), ..Budget::USUAL };
    let contiguous = strategy == Strategy::Throughput { contiguous: true };
    for_runs(800, 4, |case, _, _| {
        let job = case.job();
        let claims = match job.plan(&strategy, Default::default(), budget, &control) {
            Ok(plan) => plan.claims,
            Err(error) if error.kind == ErrorKind::InvalidPlan => panic!("{error}"),
            Err(error) if error.message.contains("balanced") => return,
            Err(error) if error.kind == ErrorKind::DoesNotFit(Stop::Proved) => {
                Claims { lower_bound: u64::MAX, fits: true, contiguous, ..Claims::NONE }
            }
            Err(_) => return,
        };
        proofs += usize::from(claims.stopped == Stop::Proved);
        let choices = case.graph.nodes().map(|_| case.cluster.ids());
        for on in choices.multi_cartesian_product() {
            let rival = case.evaluate(on.into(), Default::default(), strategy.objective());
            if let Some(rival) = rival.ok().filter(|rival| rival.figures.value < claims.lower_bound)
            {
                let rival = Plan { claims: Claims { lower_bound: 0, ..claims }, ..rival };
                assert!(job.check(&rival, &control).is_err(), "the bound misses {rival:?}");
            }
        }
    });
    assert!(proofs > 240, "{proofs} proofs test little");
}

#[test]
fn no_valid_schedule_is_below_the_bound() {
    assert_bounds_hold(Strategy::Latency);
}

#[test]
fn no_valid_pipeline_is_below_the_bound() {
    assert_bounds_hold(Strategy::Throughput { contiguous: true });
}

#[test]
fn no_valid_period_is_below_the_bound() {
    assert_bounds_hold(Strategy::Throughput { contiguous: false });
}

#[test]
fn no_valid_partition_is_below_the_bound() {
    assert_bounds_hold(Strategy::MinTransfer { imbalance: None });
}

#[test]
fn no_valid_balanced_partition_is_below_the_bound() {
    assert_bounds_hold(Strategy::MinTransfer { imbalance: Some(0.2) });
}
