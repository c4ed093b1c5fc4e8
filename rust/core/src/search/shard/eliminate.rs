//! The least sum of tables over discrete variables, by variable elimination.
//!
//! The variable whose neighbourhood has the fewest combinations goes first, and the tables that
//! mention it become one table over its neighbours. That is exact, and linear in the length of a
//! chain of layers. Where a table would be too large, they are reduced in several batches instead,
//! as in Dechter's mini-buckets, and the answer may not be the best.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;

use crate::control::Control;
use crate::search::budgets;

/// A cost for each combination of its variables' choices. The last variable counts fastest.
#[derive(Clone)]
pub struct Term {
    pub variables: Vec<usize>,
    pub costs: Vec<f64>,
}

impl Term {
    pub fn at(&self, sizes: &[usize], choices: &[usize]) -> f64 {
        self.costs[self.variables.iter().fold(0, |at, &v| at * sizes[v] + choices[v])]
    }
}

pub struct Solution {
    pub choices: Vec<usize>,
    pub is_exact: bool,
}

/// A variable in more tables than this goes last, so that its neighbourhood is seldom listed.
const CROWDED: usize = 64;

struct Elimination<'a> {
    sizes: &'a [usize],
    terms: Vec<Term>,
    is_spent: Vec<bool>,
    /// Per variable, the terms that mention it, and how many of those are not spent.
    mentions: Vec<Vec<usize>>,
    live: Vec<usize>,
}

/// Each variable has `sizes` choices. Tables of `steps` entries in all may be made exactly.
pub fn minimize(
    sizes: &[usize],
    terms: Vec<Term>,
    mut steps: usize,
    control: &Control,
) -> Solution {
    let (mentions, live) = (vec![Vec::new(); sizes.len()], vec![0; sizes.len()]);
    let mut state = Elimination { sizes, terms: Vec::new(), is_spent: Vec::new(), mentions, live };
    terms.into_iter().for_each(|term| state.add(term));
    let mut keys = (0..sizes.len()).map(|variable| Some(state.key(variable))).collect_vec();
    let mut queue: BinaryHeap<_> = keys.iter().copied().zip(0..).map(Reverse).collect();
    let (mut order, mut is_exact) = (Vec::new(), true);
    while let Some(Reverse((key, variable))) = queue.pop().filter(|_| !control.is_stopped()) {
        if keys[variable].take_if(|own| Some(*own) == key).is_none() {
            continue;
        }
        let bucket = state.unspent(variable).to_vec();
        let scope = state.scope(&bucket);
        let size = state.combinations(&scope);
        let is_affordable = size <= steps.clamp(budgets::NARROW_TABLE, budgets::WIDEST_TABLE);
        steps = steps.saturating_sub(if is_affordable { size } else { 0 });
        is_exact &= is_affordable;
        for batch in if is_affordable { vec![bucket] } else { state.batches(bucket) } {
            state.reduce(variable, &batch);
        }
        for neighbour in scope.into_iter().filter(|&other| other != variable) {
            keys[neighbour] = Some(state.key(neighbour));
            queue.push(Reverse((keys[neighbour], neighbour)));
        }
        order.push(variable);
    }
    let mut choices = vec![0; sizes.len()];
    for &variable in order.iter().rev() {
        let costs = (0..sizes[variable]).map(|choice| {
            choices[variable] = choice;
            let bucket = state.mentions[variable].iter();
            bucket.map(|&term| state.terms[term].at(sizes, &choices)).sum::<f64>()
        });
        choices[variable] = costs.position_min_by(f64::total_cmp).unwrap_or(0);
    }
    Solution { choices, is_exact }
}

impl Elimination<'_> {
    fn add(&mut self, mut term: Term) {
        term.variables.retain(|&variable| self.sizes[variable] > 1);
        for &variable in &term.variables {
            self.mentions[variable].push(self.terms.len());
            self.live[variable] += 1;
        }
        self.terms.push(term);
        self.is_spent.push(false);
    }

    fn unspent(&mut self, variable: usize) -> &[usize] {
        self.mentions[variable].retain(|&term| !self.is_spent[term]);
        &self.mentions[variable]
    }

    fn scope(&self, terms: &[usize]) -> Vec<usize> {
        let variables = terms.iter().flat_map(|&term| &self.terms[term].variables);
        variables.copied().sorted_unstable().dedup().collect()
    }

    fn combinations(&self, scope: &[usize]) -> usize {
        scope.iter().fold(1, |count, &variable| count.saturating_mul(self.sizes[variable]))
    }

    /// The size of the table that eliminating the variable would leave.
    fn key(&mut self, variable: usize) -> usize {
        if self.live[variable] > CROWDED {
            return usize::MAX;
        }
        self.unspent(variable);
        self.combinations(&self.scope(&self.mentions[variable])) / self.sizes[variable]
    }

    fn batches(&self, bucket: Vec<usize>) -> Vec<Vec<usize>> {
        let (mut batches, mut scope): (Vec<Vec<usize>>, Vec<usize>) = Default::default();
        for term in bucket {
            let own = &self.terms[term].variables;
            scope = scope.iter().chain(own).copied().unique().collect();
            match batches.last_mut() {
                Some(last) if self.combinations(&scope) <= budgets::NARROW_TABLE => last.push(term),
                _ => {
                    batches.push(vec![term]);
                    scope.clone_from(own);
                }
            }
        }
        batches
    }

    /// Replaces the terms by the least of their sum over the variable's choices.
    fn reduce(&mut self, variable: usize, batch: &[usize]) {
        let mut variables = self.scope(batch);
        variables.retain(|&other| other != variable);
        let (sizes, all) = (self.sizes, [&variables[..], &[variable]].concat());
        let (mut sums, mut offsets) = (vec![0.0; self.combinations(&all)], Vec::new());
        for &at in batch {
            let term = &self.terms[at];
            // Where in the term each combination lies, built up one variable at a time.
            offsets.clear();
            offsets.push(0);
            for &other in all.iter().rev() {
                let later = term.variables.iter().position(|&v| v == other).map(|at| at + 1);
                let stride = later.map_or(0, |at| self.combinations(&term.variables[at..]));
                let count = offsets.len();
                for at in 0..count * (sizes[other] - 1) {
                    offsets.push(offsets[at] + stride);
                }
            }
            sums.iter_mut().zip(&offsets).for_each(|(sum, &offset)| *sum += term.costs[offset]);
            term.variables.iter().for_each(|&other| self.live[other] -= 1);
            self.is_spent[at] = true;
        }
        let least = |row: &[f64]| row.iter().copied().fold(f64::INFINITY, f64::min);
        self.add(Term { variables, costs: sums.chunks(sizes[variable]).map(least).collect() });
    }
}
