//! vLLM's scheduler, on a virtual clock.
//!
//! Running requests are served first, oldest first, and then waiting ones are admitted. On one
//! stage, the next step is chosen while the last still runs (asynchronous scheduling). In a
//! pipeline each stage works on a step, and a request waits for its last token to come out.

use std::collections::VecDeque;

use super::{Engine, Load};
use crate::Result;
use crate::control::Control;

/// Its multiples are spread evenly over the unit interval, however many are taken.
const INVERSE_GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

/// The course of one request.
#[derive(Clone, Copy, Default)]
pub struct Answer {
    pub asked: f64,
    pub first_token: f64,
    pub last_token: f64,
    pub tokens: u64,
}

struct Request {
    /// Its place among the answers.
    number: usize,
    /// The tokens that steps have been given, and all that it needs computed.
    scheduled: u64,
    needed: u64,
    /// When the last step that it was in ends.
    free_at: f64,
}

struct Scheduler<'a> {
    engine: &'a Engine,
    prompt: u64,
    answers: Vec<Answer>,
    running: Vec<Request>,
    waiting: VecDeque<Request>,
    /// When each stage is done with the steps that it has been given.
    stages: Vec<f64>,
    now: f64,
}

impl Engine {
    /// The users start together, and make so many `requests` between them, which are returned in
    /// that order. The lengths of answers vary evenly about their mean, by up to the share `spread`.
    pub fn simulate(
        &self,
        load: Load,
        requests: usize,
        spread: f64,
        control: &Control,
    ) -> Result<Vec<Answer>> {
        let length = |number: usize| {
            let offset = 2.0 * (0.5 + number as f64 * INVERSE_GOLDEN_RATIO).fract() - 1.0;
            ((load.generate as f64 * (1.0 + spread * offset)).round() as u64).max(1)
        };
        let mut scheduler = Scheduler {
            engine: self,
            prompt: load.prompt,
            answers: Vec::new(),
            running: Vec::new(),
            waiting: VecDeque::new(),
            stages: vec![0.0; self.stages],
            now: 0.0,
        };
        let (mut idle_users, mut in_flight) = (load.users as usize, VecDeque::new());
        loop {
            control.check()?;
            let asked = scheduler.answers.len();
            (asked..requests).take(idle_users).for_each(|number| scheduler.ask(length(number)));
            idle_users = 0;
            let end = scheduler.skip_ahead().or_else(|| scheduler.schedule());
            in_flight.extend(end);
            if end.is_some() && in_flight.len() < self.stages.max(2) {
                continue;
            }
            let Some(end) = in_flight.pop_front() else { return Ok(scheduler.answers) };
            idle_users = scheduler.wait_until(end);
        }
    }
}

impl Scheduler<'_> {
    fn ask(&mut self, tokens: u64) {
        let (number, needed) = (self.answers.len(), self.prompt + tokens - 1);
        self.waiting.push_back(Request { number, scheduled: 0, needed, free_at: 0.0 });
        self.answers.push(Answer { asked: self.now, tokens, ..Answer::default() });
    }

    /// If every request only decodes for a while, takes those steps as one, and returns their end.
    /// Their mean time is that of the middle step, as attention is linear in the length.
    fn skip_ahead(&mut self) -> Option<f64> {
        let Engine { times, max_sequences, stages, .. } = self.engine;
        let count = self.running.len() as u64;
        if *stages > 1 || (!self.waiting.is_empty() && count < *max_sequences) {
            return None;
        }
        let left = |own: &Request| {
            if own.scheduled < self.prompt { 0 } else { own.needed - own.scheduled }
        };
        let steps =
            self.running.iter().map(left).min()?.checked_sub(2).filter(|&steps| steps > 1)?;
        let middle =
            |own: &Request| times.decode.at(own.scheduled as f64 + (steps + 1) as f64 / 2.0);
        let time =
            times.shared(count as f64, count as f64) + self.running.iter().map(middle).sum::<f64>();
        self.running.iter_mut().for_each(|own| own.scheduled += steps);
        self.stages[0] = self.stages[0].max(self.now) + steps as f64 * time;
        Some(self.stages[0])
    }

    /// Starts a step and returns when it will end, if there is any work to give.
    fn schedule(&mut self) -> Option<f64> {
        let Engine { ref times, max_sequences, token_budget, stages } = *self.engine;
        let (mut budget, mut attention, mut members) = (token_budget, 0.0, Vec::new());
        for at in 0..max_sequences as usize {
            if budget > 0 && at == self.running.len() {
                self.running.extend(self.waiting.pop_front());
            }
            let Some(request) = self.running.get_mut(at).filter(|_| budget > 0) else { break };
            let lacks_last_token = stages > 1 && request.free_at > self.now;
            let new = match self.prompt.saturating_sub(request.scheduled) {
                0 if lacks_last_token || request.scheduled == request.needed => continue,
                0 => 1,
                rest_of_prompt => rest_of_prompt.min(budget),
            };
            attention += times.attention(new, request.scheduled);
            request.scheduled += new;
            budget -= new;
            members.push(at);
        }
        if members.is_empty() {
            return None;
        }
        let time = times.shared((token_budget - budget) as f64, members.len() as f64) + attention;
        let end = self.stages.iter_mut().fold(self.now, |ready, free_at| {
            *free_at = free_at.max(ready) + time / stages as f64;
            *free_at
        });
        for at in members {
            let request = &mut self.running[at];
            let answer = &mut self.answers[request.number];
            (request.free_at, answer.last_token) = (end, end);
            if request.scheduled == self.prompt {
                answer.first_token = end;
            }
        }
        Some(end)
    }

    /// Returns how many requests were answered by then.
    fn wait_until(&mut self, end: f64) -> usize {
        let before = self.running.len();
        self.now = self.now.max(end);
        self.running.retain(|own| own.scheduled < own.needed || own.free_at > end);
        before - self.running.len()
    }
}
