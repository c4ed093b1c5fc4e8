//! Explains a conflict: the requirements that clash and the chain of equalities that joins them.
//!
//! Solving records nothing. The chain is found afterwards, by a search that only failures pay for.

use itertools::Itertools;

use super::solve::{Cause, Restriction, Solver};
use super::{Subject, Target};
use crate::model::DeviceSet;
use crate::unify::{Chains, format_chain};
use crate::{Error, error};

impl Solver<'_> {
    fn name(&self, subject: Subject) -> String {
        match subject {
            Subject::Node(node) | Subject::Reader(node, _) => self.graph.node_name(node).into(),
            Subject::Inner(node, position) => self.graph.body(node)[position as usize].name.clone(),
            Subject::Input(input) => self.graph.tensor_name(input).into(),
        }
    }

    fn describe(&self, restriction: &Restriction) -> String {
        let name = self.name(restriction.subject);
        let devices =
            restriction.devices.map(|id| self.cluster.names(self.unifier.lattice.get(id)));
        let only =
            devices.as_ref().map_or("no device here".into(), |names| format!("only {names}"));
        let devices = devices.unwrap_or("no device".into());
        match (restriction.cause, restriction.subject) {
            (Cause::Pin(_), Subject::Reader(_, weight)) => {
                let weight = self.graph.tensor_name(weight);
                format!("'{name}' reads '{weight}', which is pinned to {devices}")
            }
            (Cause::Pin(pin), _) => match &self.requirements.constraints.pins[pin].target {
                Target::Pattern(pattern) if *pattern != name => {
                    format!("'{name}' is pinned to {devices} by '{pattern}'")
                }
                _ => format!("'{name}' is pinned to {devices}"),
            },
            (Cause::Unsupported, subject) => {
                let operator = match subject {
                    Subject::Inner(node, at) => &self.graph.body(node)[at as usize].operator,
                    _ => (subject.node().into_iter().flat_map(|node| self.graph.operators(node)))
                        .find(|name| !self.cluster.devices.iter().all(|d| d.supports(name)))
                        .unwrap_or_default(),
                };
                format!("'{name}' uses {operator}, which {only} supports")
            }
            (Cause::TooFewCores, subject) => {
                let cores = subject.node().map_or(1, |node| self.graph.cores(node));
                format!("'{name}' takes {cores} cores, which {only} has")
            }
            (Cause::NoCost, _) => format!("'{name}' has a cost for {only}"),
        }
    }

    fn equalities(&self) -> Vec<(Subject, Subject)> {
        let bodies = self.bodies.iter().flat_map(|&(node, _)| {
            let positions = 0..self.graph.body(node).len() as u32;
            positions.map(move |position| (Subject::Inner(node, position), Subject::Node(node)))
        });
        let pairs = self.requirements.constraints.pairs().iter();
        let pairs = pairs.map(|&[a, b]| (Subject::Node(a), Subject::Node(b)));
        let groups = self.groups.iter();
        let groups = groups.flat_map(|group| group.iter().skip(1).map(|&other| (group[0], other)));
        bodies.chain(pairs).chain(groups).collect()
    }

    fn describe_equality(&self, a: Subject, b: Subject) -> String {
        let mention = |subject| match subject {
            Subject::Reader(_, tensor) => {
                format!(
                    "'{}' (which reads '{}')",
                    self.name(subject),
                    self.graph.tensor_name(tensor)
                )
            }
            _ => format!("'{}'", self.name(subject)),
        };
        match (a, b) {
            (Subject::Inner(holder, _), Subject::Node(node)) if holder == node => {
                format!("{} is inside {}", mention(a), mention(b))
            }
            _ => format!("{} and {} are kept together", mention(a), mention(b)),
        }
    }

    /// `last` left no device for its class, which the `earlier` restrictions had narrowed.
    pub(super) fn explain(&self, earlier: &[Restriction], last: &Restriction) -> Error {
        let sets = &self.unifier.lattice;
        let Some(wanted) = last.devices.map(|id| sets.get(id)) else {
            return error!(Conflict, "{}. Add a device that can run it.", self.describe(last));
        };
        let equalities = self.equalities();
        let domains: Vec<_> =
            equalities.iter().map(|&(a, b)| (self.domain(a), self.domain(b))).collect();
        let chains = Chains::search(self.unifier.count(), &domains, self.domain(last.subject));

        // Usually one rival leaves nothing. With lists of devices it can take several.
        let mut rivals: Vec<_> = (earlier.iter())
            .filter(|other| chains.reaches(self.domain(other.subject)))
            .unique_by(|other| other.devices)
            .collect();
        let left = |rivals: &[&Restriction]| -> DeviceSet {
            let limits = rivals.iter().filter_map(|rival| rival.devices);
            limits.fold(wanted.clone(), |left, limit| &left & sets.get(limit))
        };
        if let Some(&rival) = rivals.iter().find(|&&rival| left(&[rival]).is_clear()) {
            rivals = vec![rival];
        }
        for index in (0..rivals.len()).rev() {
            let rival = rivals.remove(index);
            if !left(&rivals).is_clear() {
                rivals.insert(index, rival);
            }
        }

        let paths = rivals.iter().map(|rival| chains.to(self.domain(rival.subject)));
        let chain: Vec<_> = paths.flat_map(|path| path.into_iter().rev()).unique().collect();
        let clash = rivals.iter().chain([&last]).map(|r| self.describe(r)).join(", but ");
        if chain.is_empty() {
            return error!(Conflict, "{clash}. Drop or widen one of these.");
        }
        let steps =
            format_chain(&chain, |i| self.describe_equality(equalities[i].0, equalities[i].1));
        error!(
            Conflict,
            "{clash}. They must share a device, because:{steps}\n\
             Drop or widen one of these requirements, or let them run apart."
        )
    }
}
