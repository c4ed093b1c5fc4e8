//! What every search is given: the strategy, its effort, its randomness, and the margin of a tie.

use std::sync::OnceLock;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::orders;
use crate::control::Control;
use crate::graph::PerNode;
use crate::memory::order;
use crate::model::{DeviceId, Placement, Problem, TaskId};
use crate::plan::Objective;

/// Plans within this share of the best value are tied.
pub const TIE_MARGIN: f64 = 0.02;

/// The value up to which a simpler plan is preferred to one of this value.
pub fn tied_with(problem: &Problem, value: u64) -> u64 {
    value + if problem.times_are_given { 0 } else { (value as f64 * TIE_MARGIN) as u64 }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Strategy {
    Single,
    RoundRobin,
    CostBased,
    /// A device for each node, chosen by the caller.
    Given(PerNode<DeviceId>),
    /// With no imbalance, there is no cap on a device's time.
    MinTransfer {
        imbalance: Option<f64>,
    },
    Latency,
    Throughput {
        contiguous: bool,
    },
}

impl Strategy {
    pub fn objective(&self) -> Objective {
        match self {
            Self::MinTransfer { .. } => Objective::MinTransfer,
            Self::Throughput { .. } => Objective::Throughput,
            _ => Objective::Latency,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// Scales the number of steps that searches take.
    pub effort: f64,
    pub seed: u64,
    /// By default, one per core.
    pub threads: Option<usize>,
}

impl Budget {
    pub const USUAL: Self = Self { effort: 1.0, seed: 0, threads: None };
}

pub type Rng = ChaCha8Rng;

/// No search has more jobs to run at once.
pub const MOST_THREADS: usize = 16;

pub struct Search<'a> {
    pub problem: &'a Problem<'a>,
    pub control: &'a Control,
    pub budget: Budget,
    orders: OnceLock<Vec<Vec<TaskId>>>,
    frugal: OnceLock<Option<Vec<TaskId>>>,
}

impl<'a> Search<'a> {
    pub fn new(problem: &'a Problem, control: &'a Control, budget: Budget) -> Self {
        Self { problem, control, budget, orders: OnceLock::new(), frugal: OnceLock::new() }
    }

    /// A budget, given what it is at effort 1. Budgets count steps, never time.
    pub fn steps(&self, usual: usize) -> usize {
        (usual as f64 * self.budget.effort) as usize
    }

    /// Whether more was asked for than a first answer.
    pub fn is_thorough(&self) -> bool {
        self.budget.effort > 0.0
    }

    /// How many stages the placement has beyond those that are allowed.
    pub fn excess_stages(&self, placement: &Placement) -> usize {
        let beyond = |most| self.problem.cut(placement).1.len().saturating_sub(most);
        self.problem.max_stages.map_or(0, beyond)
    }

    /// Each job draws from a stream of its own, so no result depends on which thread runs it.
    pub fn rng(&self, job: usize) -> Rng {
        let mut rng = Rng::seed_from_u64(self.budget.seed);
        rng.set_stream(job as u64);
        rng
    }

    pub fn orders(&self) -> &[Vec<TaskId>] {
        self.orders.get_or_init(|| orders::candidates(self.problem))
    }

    /// For when memory is tight: the usual orders, and then one that is searched for on demand.
    pub fn tight_orders(&self) -> impl Iterator<Item = &Vec<TaskId>> {
        let search = || {
            if self.problem.is_in_program_order() {
                return None;
            }
            let steps = self.steps(order::STEPS / 8).max(order::STEPS / 100);
            let found = order::search(self.problem.graph, steps, self.control).ok()?;
            let order = found.order.iter().map(|&node| self.problem.task_of[node]).collect();
            Some(order).filter(|order| !self.orders().contains(order))
        };
        self.orders()
            .iter()
            .chain(std::iter::once_with(move || self.frugal.get_or_init(search)).flatten())
    }
}
