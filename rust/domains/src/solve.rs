//! The rule of each construct as equalities between domains, and defaults for what stays open.

use crate::print::brief;
use crate::program::{ExprId, PerExpr, Program};
use crate::table::DeviceRef;
use crate::types::Typing;
use crate::{Config, DeviceDomains, Form, VirtualDevice};
use tensorlogic_base::unify::{Domain, Failure, Outcome};
use tensorlogic_base::{Result, bail};

pub struct Solution {
    pub domains: DeviceDomains,
    /// Per expression.
    pub domain: PerExpr<Domain>,
    /// Per expression, its final device.
    pub devices: PerExpr<DeviceRef>,
}

pub struct Solver<'a> {
    pub program: &'a Program,
    typing: Typing,
    pub domains: DeviceDomains,
    domain: PerExpr<Domain>,
    /// The expression whose rule is being applied.
    pub current: ExprId,
    /// For each equality that the unifier recorded, the expression whose rule made it.
    pub reasons: Vec<ExprId>,
    /// The domains that were made with a device, and the expression that asked for each.
    pub demands: Vec<(Domain, DeviceRef, ExprId)>,
}

impl Solution {
    pub fn new(program: &Program, config: &Config, copy_on_conflict: bool) -> Result<Self> {
        let (typing, domains) = (Typing::new(program)?, DeviceDomains::new(config.clone()));
        let (domain, current, reasons, demands) = Default::default();
        let mut solver = Solver { program, typing, domains, domain, current, reasons, demands };
        for id in program.ids() {
            solver.current = id;
            let domain = solver.apply_rule(id)?;
            solver.domain.push(domain);
        }
        for id in program.ids().filter(|&id| matches!(program.form(id), Form::Global { .. })) {
            solver.current = id;
            solver.equate(
                solver.domain[id],
                solver.domain[solver.typing.definitions[id].unwrap_or(id)],
            )?;
        }
        for id in program.ids().filter(|&id| matches!(program.form(id), Form::Op { .. })) {
            solver.current = id;
            for &operand in &program.parts[id] {
                match solver.domains.unifier.unify(solver.domain[operand], solver.domain[id]) {
                    Err(Failure::Clash(..)) if copy_on_conflict => {}
                    outcome => solver.settle(outcome)?,
                }
            }
        }
        for id in program.ids() {
            if let Form::OnDevice { binds_body: false, binds_result: false, .. } = program.form(id)
            {
                _ = solver
                    .domains
                    .unifier
                    .unify(solver.domain[id], solver.domain[program.parts[id][0]]);
            }
        }
        // A scope can reach a value after its neighbours were defaulted. Repeating until nothing
        // changes gives an answer that planning again would not alter.
        while solver.apply_defaults() && solver.domains.has_scopes() {}

        let Solver { mut domains, domain, .. } = solver;
        let devices = domain.iter().map(|&domain| domains.result_ref(domain)).collect();
        Ok(Self { domains, domain, devices })
    }
}

impl Solver<'_> {
    fn settle(&mut self, outcome: Outcome) -> Result<()> {
        self.reasons.resize(self.domains.unifier.equalities().len(), self.current);
        match outcome {
            Ok(()) => Ok(()),
            Err(Failure::Clash(a, b)) => Err(self.explain(a, b)),
            Err(Failure::Shape) => bail!(
                Type,
                "In {}, a function meets a value of another type. Declare the types of variables \
                 and recursive results that are not tensors.",
                brief(&self.program.exprs[self.current])
            ),
        }
    }

    fn equate(&mut self, a: Domain, b: Domain) -> Result<()> {
        let outcome = self.domains.unifier.unify_in_place(a, b);
        self.settle(outcome)
    }

    fn collapse(&mut self, value: Domain, domain: Domain) -> Result<()> {
        let outcome = self.domains.unifier.collapse_in_place(value, domain);
        self.settle(outcome)
    }

    /// Puts the domain's innermost result on `device`.
    fn place(&mut self, domain: Domain, device: &VirtualDevice) -> Result<Domain> {
        if !device.is_open() {
            let demand = self.domains.first_order(device)?;
            self.demands.push((demand, self.domains.result_ref(demand), self.current));
            self.equate(self.domains.result(domain), demand)?;
        }
        Ok(domain)
    }

    fn place_on_host(&mut self, domains: &[Domain]) -> Result<()> {
        let host = self.domains.config.host.clone();
        domains.iter().try_for_each(|&domain| self.place(domain, &host).map(drop))
    }

    /// The expression's domain, given those of its parts. Ordinary operators are left for later.
    fn apply_rule(&mut self, id: ExprId) -> Result<Domain> {
        let program = self.program;
        let parts: Vec<Domain> = program.parts[id].iter().map(|&part| self.domain[part]).collect();
        // Reusing the domains of parts keeps nested functions from costing their depth each.
        let own = match (program.form(id), &parts[..]) {
            (Form::Function { declared: None, .. }, [parameters @ .., body]) => {
                self.domains.higher_order(parameters, *body)
            }
            (Form::Call | Form::CallLowered, _) => {
                self.domains.unifier.parts(parts[0]).last().copied().unwrap_or(parts[0])
            }
            (Form::Let | Form::If | Form::Match, _) => parts[2],
            (Form::OnDevice { .. }, _) if !self.typing.types[id].can_be_copied() => parts[0],
            _ => self.domains.free(&self.typing.types[id]),
        };
        match program.form(id) {
            Form::Var { device, .. }
            | Form::Constant { device, .. }
            | Form::Global { device, .. } => {
                self.place(own, device)?;
            }
            Form::Op { .. } => {}
            Form::OnDevice { device, binds_body, binds_result } => {
                for (domain, _) in
                    [(parts[0], binds_body), (own, binds_result)].into_iter().filter(|side| *side.1)
                {
                    self.place(domain, device)?;
                }
                if *binds_body && *binds_result {
                    self.equate(parts[0], own)?;
                }
            }
            Form::DeviceCopy { source, destination } => {
                self.place(parts[0], source)?;
                self.place(own, destination)?;
            }
            Form::ShapeOf => self.place_on_host(&[own])?,
            Form::Reshape | Form::AllocTensor => {
                self.equate(parts[0], own)?;
                self.place_on_host(&parts[1..])?;
            }
            Form::AllocStorage(device) => {
                self.place_on_host(&parts)?;
                self.place(own, device)?;
            }
            Form::InvokeOp => parts[1..].iter().try_for_each(|&part| self.equate(part, own))?,
            Form::Function { device, .. } => {
                let signature = self.domains.unifier.parts(own).to_vec();
                signature
                    .iter()
                    .zip(&parts)
                    .try_for_each(|(&slot, &part)| self.equate(part, slot))?;
                let written = program.exprs[id].parts().iter().take(signature.len() - 1);
                for (&slot, parameter) in signature.iter().zip(written).filter(|_| parts.is_empty())
                {
                    if let Form::Var { device, .. } = parameter.form() {
                        self.place(slot, device)?;
                    }
                }
                self.place(own, device)?;
            }
            Form::Call | Form::CallLowered => {
                let signature = self.domains.higher_order(&parts[1..], own);
                self.equate(signature, parts[0])?;
            }
            Form::Let => self.equate(parts[0], parts[1])?,
            Form::If => {
                self.equate(parts[1], own)?;
                self.collapse(parts[0], own)?;
            }
            Form::Match => {
                for clause in parts[1..].chunks(2) {
                    self.collapse(parts[0], clause[0])?;
                    self.equate(clause[1], own)?;
                }
                self.collapse(parts[0], own)?;
            }
            Form::Field(_) | Form::Read => self.collapse(parts[0], own)?,
            Form::Tuple | Form::Construct(_) | Form::Ref | Form::Write => {
                parts.iter().try_for_each(|&part| self.collapse(own, part))?;
            }
        }
        Ok(own)
    }

    /// Outermost first, a value takes the default device and what it is made from follows it.
    /// Returns whether anything changed.
    fn apply_defaults(&mut self) -> bool {
        let Self { program, domains, domain, .. } = self;
        let (default, mut has_changed) = (domains.intern(domains.config.default.clone()), false);
        for &id in &program.outermost_first {
            let followers = match program.form(id) {
                Form::Let => &program.parts[id][..1],
                Form::Function { .. } => &[],
                Form::Var { .. } | Form::Constant { .. } | Form::Global { .. } => continue,
                Form::If | Form::Match | Form::Tuple | Form::Field(_) => continue,
                Form::Ref | Form::Read | Form::Write => continue,
                _ => &program.parts[id],
            };
            has_changed |= domains.fill(domains.result(domain[id]), default);
            let device = domains.result_ref(domain[id]);
            for &follower in followers.iter().chain([&id]) {
                has_changed |= domains.fill(domain[follower], device);
            }
        }
        has_changed
    }
}
