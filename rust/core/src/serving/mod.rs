//! Continuous batching: what users wait for when an engine serves many requests at once.
//!
//! Each step decodes one token for every running request, and fills the rest of a budget of tokens
//! with chunks of prompts. The cost model has priced sample steps, and [`StepTimes`] interpolates
//! between them. [`Engine::estimate`] is a formula for the steady state, which is cheap enough to
//! search with. [`Engine::simulate`] follows vLLM's scheduler step by step. Times are nanoseconds.

mod scheduler;

use serde::Deserialize;

pub use scheduler::Answer;

/// Points with ascending `x`, joined by straight lines. The lines at either end go on for ever.
#[derive(Clone, Deserialize)]
pub struct Curve(pub Vec<(f64, f64)>);

impl Curve {
    pub fn at(&self, x: f64) -> f64 {
        let [_, _, ..] = self.0[..] else { return self.0.first().map_or(0.0, |only| only.1) };
        let next = self.0.partition_point(|point| point.0 < x).clamp(1, self.0.len() - 1);
        let ((x0, y0), (x1, y1)) = (self.0[next - 1], self.0[next]);
        y0 + (y1 - y0) * (x - x0) / (x1 - x0)
    }
}

/// The parts of a step's time, through all the layers.
#[derive(Clone, Deserialize)]
pub struct StepTimes {
    /// Matmuls and collectives, by the tokens in the step.
    pub by_tokens: Curve,
    /// The head and the sampler, by the sequences in the step.
    pub by_sequences: Curve,
    /// Attention for one new token, by the length of its sequence.
    pub decode: Curve,
    /// Attention for a whole prompt, by its length. A chunk takes the difference between its ends.
    pub prefill: Curve,
}

impl StepTimes {
    /// For `new` tokens of a sequence that has so many `cached`.
    fn attention(&self, new: u64, cached: u64) -> f64 {
        let (start, end) = (cached as f64, (cached + new) as f64);
        let reading = self.decode.at(end);
        if new == 1 { reading } else { reading.max(self.prefill.at(end) - self.prefill.at(start)) }
    }

    /// All but attention.
    fn shared(&self, tokens: f64, sequences: f64) -> f64 {
        self.by_tokens.at(tokens) + self.by_sequences.at(sequences)
    }
}

/// Each user sends another request as soon as one is answered. None of the counts is zero.
#[derive(Clone, Copy)]
pub struct Load {
    pub users: u64,
    pub prompt: u64,
    pub generate: u64,
}

/// The KV cache holds `max_sequences` requests at their full length, so none is ever preempted.
#[derive(Clone)]
pub struct Engine {
    pub times: StepTimes,
    pub max_sequences: u64,
    /// The most tokens in one step. It is at least `max_sequences`.
    pub token_budget: u64,
    /// Of the pipeline. Each takes an equal share of a step's time.
    pub stages: usize,
}

impl Engine {
    /// TTFT and TPOT in the steady state. While one request decodes, each of the others brings one
    /// prompt, which lengthens the steps that carry its chunks. A search prunes with this, so it
    /// errs low: prompts are taken to come together, as many as one step can carry.
    pub fn estimate(&self, load: Load) -> (f64, f64) {
        let (times, stages) = (&self.times, self.stages as f64);
        let (prompt, generate) = (load.prompt as f64, load.generate as f64);
        let budget = self.token_budget as f64;
        // No more can be decoding than the steps of one answer can prefill.
        let admitted = (stages * generate * budget / prompt).max(1.0);
        let running = (load.users.min(self.max_sequences) as f64).min(admitted);
        let batch = (running / stages).max(1.0);
        let step = times.shared(batch, batch) + batch * times.decode.at(prompt + generate / 2.0);
        let (chunks, together) = ((prompt / budget).ceil(), (budget / prompt).clamp(1.0, running));
        let added =
            times.by_tokens.at(batch + together * prompt / chunks) - times.by_tokens.at(batch);
        let prefill = chunks * added.max(0.0) / together + times.attention(load.prompt, 0);
        let longest_step = step + together * prefill / chunks;
        let tpot = (step + (running - together) * prefill / stages / generate).min(longest_step);
        let ttft = (prefill / chunks + step) * (1.0 + (chunks - 1.0) / stages);
        // By Little's law, each user beyond the running ones adds the time between two answers.
        let waiting = load.users as f64 - running;
        (ttft + waiting * (ttft + (generate - 1.0) * tpot) / running, tpot)
    }
}
