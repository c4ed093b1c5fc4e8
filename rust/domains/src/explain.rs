//! Explains a clash: the two demands for a device, and the chain of rules that joins them.

use itertools::Itertools;

use crate::Form;
use crate::print::brief;
use crate::program::ExprId;
use crate::solve::Solver;
use tensorlogic_base::unify::{Chains, Domain, format_chain};
use tensorlogic_base::{Error, error};

fn rule(form: &Form) -> &'static str {
    match form {
        Form::Op { .. } => "an operator runs where its operands are",
        Form::Call | Form::CallLowered => "all calls of a function share one signature",
        Form::Function { .. } => "a function has one signature",
        Form::Global { .. } => "a global is its definition",
        Form::Let => "a variable is where its value is",
        Form::If => "a condition and both branches share a device",
        Form::Match => "a subject, its patterns and the arms share a device",
        Form::Tuple | Form::Field(_) | Form::Construct(_) => "a structure is where its fields are",
        Form::Ref | Form::Read | Form::Write => "a reference is where its value is",
        Form::OnDevice { .. } => "a fixed annotation allows no copy",
        _ => "its value is where its data is",
    }
}

impl Solver<'_> {
    pub fn explain(&mut self, a: Domain, b: Domain) -> Error {
        let held = [a, b].map(|domain| self.domains.result_ref(domain));
        let (domains, exprs) = (&self.domains, &self.program.exprs);
        let (count, equalities) = (domains.unifier.count(), domains.unifier.equalities());
        let demands: rustc_hash::FxHashMap<_, _> =
            self.demands.iter().map(|d| (d.0, (d.1, d.2))).collect();
        // The nearest demand on one side that the other side cannot meet, and the rules on the way.
        let trace = |start: Domain, rival| {
            let chains = Chains::search(count, equalities, start);
            let mut met =
                chains.reached.iter().filter_map(|domain| Some((*domain, *demands.get(domain)?)));
            let (end, (device, by)) = met
                .find(|&(_, (own, _))| domains.device(own).join(domains.device(rival)).is_none())?;
            let steps =
                chains.to(end).into_iter().rev().skip(1).map(|equality| self.reasons[equality]);
            Some((device, by, steps.collect::<Vec<ExprId>>()))
        };
        let first = trace(a, held[1]).unwrap_or((held[0], self.current, Vec::new()));
        let second = trace(b, first.0).unwrap_or((held[1], self.current, Vec::new()));

        let [here, there] = [first.0, second.0].map(|device| domains.device(device));
        let [here, there] = match here.to_string() == there.to_string() {
            true => [format!("{here:#}"), format!("{there:#}")],
            false => [here.to_string(), there.to_string()],
        };
        let middle = (!demands.contains_key(&b)).then_some(self.current);
        let steps = first.2.iter().chain(&middle).chain(second.2.iter().rev());
        let steps = steps.dedup().map(|id| id.index()).collect_vec();
        let chain = format_chain(&steps, |id| {
            format!("{}: {}", brief(&exprs[ExprId::new(id)]), rule(exprs[ExprId::new(id)].form()))
        });
        let joined =
            if steps.is_empty() { "." } else { ", and they must be one device because of:" };
        error!(
            Conflict,
            "{} needs {here}, but {} needs {there}{joined}{chain}\n\
             Drop one of the two, or allow a copy between them with on_device.",
            brief(&exprs[first.1]),
            brief(&exprs[second.1])
        )
    }
}
