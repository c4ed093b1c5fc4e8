//! Continuous batching.

use pyo3::prelude::*;
use tensorlogic_core::error;
use tensorlogic_core::serving::{self, Load, StepTimes};

use crate::convert::deserialize;
use crate::error::Result;
use crate::watch::watch;

/// The users, the prompt and the tokens to generate.
type Shape = (u64, u64, u64);
/// When a request was made, when its first and its last token came, and its tokens.
type Answer = (f64, f64, f64, u64);

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Scheduler(serving::Engine);

fn load((users, prompt, generate): Shape) -> Result<Load> {
    if [users, prompt, generate].contains(&0) {
        return Err(error!(Graph, "users, prompt and generate must each be 1 or more.").into());
    }
    Ok(Load { users, prompt, generate })
}

#[pymethods]
impl Scheduler {
    #[new]
    fn new(
        times: &Bound<PyAny>,
        max_sequences: u64,
        token_budget: u64,
        stages: usize,
    ) -> PyResult<Self> {
        let times: StepTimes = deserialize(times)?;
        let (max_sequences, stages) = (max_sequences.max(1), stages.max(1));
        let token_budget = token_budget.max(max_sequences);
        Ok(Self(serving::Engine { times, max_sequences, token_budget, stages }))
    }

    fn estimate(&self, shape: Shape) -> Result<(f64, f64)> {
        Ok(self.0.estimate(load(shape)?))
    }

    fn simulate(
        &self,
        py: Python,
        shape: Shape,
        requests: usize,
        spread: f64,
    ) -> Result<Vec<Answer>> {
        let load = load(shape)?;
        let answers = watch(py, None, |control| self.0.simulate(load, requests, spread, control))?;
        Ok(answers.iter().map(|a| (a.asked, a.first_token, a.last_token, a.tokens)).collect())
    }
}
