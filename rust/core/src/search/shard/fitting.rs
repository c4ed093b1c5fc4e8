//! The fastest layouts of one group that fit in its memory.
//!
//! If the fastest of all do not, resident bytes get a price, and the least price that fits is found
//! by bisection. Equal layers all change at the same price, so it is then charged for only as many
//! weights as it must be. On a small graph, branch and bound over the weights' layouts follows.

use super::choices::Choices;
use super::eliminate::{Term, minimize};
use crate::Result;
use crate::model::{Group, Groups, Placement};
use crate::search::{Search, budgets};

/// In nanoseconds a byte: so little that no time is given for memory, and so much that any is.
const PRICES: (f64, f64) = (1e-7, 1e7);

struct Fitting<'a> {
    search: &'a Search<'a>,
    choices: &'a Choices,
    placement: &'a Placement,
    /// A price at which all the bytes together are worth less than a nanosecond.
    token_price: f64,
    best: Option<(f64, Group)>,
    is_exact: bool,
    branches: usize,
    /// Of the latest choices.
    weights_fit: bool,
}

/// The `placement` has the other groups too.
pub fn fastest(search: &Search, choices: &Choices, placement: &Placement) -> Result<Option<Group>> {
    let bytes: f64 = choices.storage.iter().map(|term| term.costs[0]).sum();
    let (token_price, branches) =
        (0.1 / bytes.max(1.0), search.steps(budgets::STORAGE_PROOF) / choices.sizes.len());
    let mut fitting = Fitting {
        search,
        choices,
        placement,
        token_price,
        best: None,
        is_exact: true,
        branches,
        weights_fit: true,
    };
    if !fitting.priced(|_| token_price)? && fitting.priced(|_| PRICES.1)? {
        fitting.bisect()?;
        // Without a few branches for each weight, there is no hope of a proof.
        let has_hope = branches > 16 * choices.storage.len();
        fitting.is_exact &= has_hope;
        if has_hope {
            fitting.branch(&mut Vec::new())?;
        }
    }
    Ok(fitting.best.map(|(_, group)| Group { is_exact: fitting.is_exact, ..group }))
}

impl Fitting<'_> {
    /// The time of the best choices with these terms in the place of those for storage, and whether
    /// they fit. It keeps them if they are the best so far.
    fn solve(&mut self, storage: impl Iterator<Item = Term>) -> Result<(f64, bool)> {
        let Self { search, choices, .. } = *self;
        let terms = choices.terms.iter().cloned().chain(storage).collect();
        let steps = search.steps(budgets::ELIMINATION).max(budgets::WIDEST_TABLE);
        let solution = minimize(&choices.sizes, terms, steps, search.control);
        search.control.check()?;
        self.is_exact &= solution.is_exact;
        let (time, group) = (choices.time(&solution.choices), choices.group(&solution.choices));
        let fits = time.is_finite() && self.fits(&group)?;
        if fits && self.best.as_ref().is_none_or(|(best, _)| time < *best) {
            self.best = Some((time, group));
        }
        Ok((time, fits))
    }

    fn fits(&mut self, group: &Group) -> Result<bool> {
        let (whole, groups) = (self.search.problem.clone(), Groups(vec![group.clone()]));
        let problem = whole.with_groups(groups, &self.placement.devices)?;
        let footprints = problem.needs(self.placement);
        let has_room = |&device: &_| footprints[device].resident < problem.capacity[device];
        self.weights_fit = group.ranks().iter().all(has_room);
        Ok(group
            .ranks()
            .iter()
            .all(|&device| footprints[device].peak() <= problem.capacity[device]))
    }

    /// Whether the best choices fit when each weight's bytes have this price.
    fn priced(&mut self, price: impl Fn(usize) -> f64) -> Result<bool> {
        let priced = self.choices.storage.iter().enumerate().map(|(at, term)| Term {
            variables: term.variables.clone(),
            costs: term.costs.iter().map(|bytes| bytes * price(at)).collect(),
        });
        Ok(self.solve(priced)?.1)
    }

    fn bisect(&mut self) -> Result<()> {
        let (mut low, mut high) = PRICES;
        for _ in 0..budgets::PRICES {
            let middle = (low * high).sqrt();
            (low, high) = if self.priced(|_| middle)? { (low, middle) } else { (middle, high) };
        }
        let (mut few, mut enough) = (0, self.choices.storage.len());
        while enough > few + 1 {
            let count = few.midpoint(enough);
            let fits = self.priced(|at| if at < count { high } else { low })?;
            (few, enough) = if fits { (few, count) } else { (count, enough) };
        }
        Ok(())
    }

    /// Tries every way to go on, given whether each of the first weights must be cut.
    fn branch(&mut self, cuts: &mut Vec<bool>) -> Result<()> {
        if self.branches == 0 {
            self.is_exact = false;
            return Ok(());
        }
        self.branches -= 1;
        let (storage, price) = (&self.choices.storage, self.token_price);
        let forced = storage.iter().enumerate().map(|(at, term)| {
            let cost = |&bytes: &f64| match cuts.get(at) {
                Some(&is_cut) if is_cut != (bytes < term.costs[0]) => 1e30,
                _ => bytes * price,
            };
            Term { variables: term.variables.clone(), costs: term.costs.iter().map(cost).collect() }
        });
        let (time, fits) = self.solve(forced)?;
        if fits || self.best.as_ref().is_some_and(|(best, _)| time >= *best) {
            return Ok(());
        }
        if cuts.len() == storage.len() {
            // If it is the activations that do not fit, slower layouts of those might.
            self.is_exact &= !self.weights_fit;
            return Ok(());
        }
        for is_cut in [true, false] {
            cuts.push(is_cut);
            self.branch(cuts)?;
            cuts.pop();
        }
        Ok(())
    }
}
