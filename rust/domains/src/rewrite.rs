//! Writes the solution into the program: annotations go, copies come, and binders record devices.

use indexmap::IndexMap;
use rustc_hash::FxHashSet;

use crate::normalise::normalise;
use crate::program::{ExprId, PerExpr, Program};
use crate::solve::Solution;
use crate::table::DeviceRef;
use crate::{Config, Expr, Form};
use tensorlogic_base::Result;

pub struct Rewritten {
    /// What each expression became.
    pub exprs: PerExpr<Expr>,
    /// Each value that is copied, with its destination.
    pub copies: Vec<(ExprId, DeviceRef)>,
}

/// The expressions in `pins` keep a fixed annotation.
pub fn rewrite(program: &Program, solution: &Solution, pins: &FxHashSet<ExprId>) -> Rewritten {
    let device = |device: DeviceRef| solution.domains.device(device).clone();
    let mut exprs = PerExpr::<Expr>::with_capacity(program.exprs.len());
    // For an annotation or a copy that vanished, the expression that stands in its place.
    let mut values: PerExpr<ExprId> = program.ids().collect();
    let mut copies = IndexMap::new();
    for id in program.ids() {
        let (expr, parts, here) = (&program.exprs[id], &program.parts[id], solution.devices[id]);
        let kept = || parts.iter().map(|&part| exprs[part].clone()).collect();
        let mut brought_here = |part: ExprId| {
            let (value, there) = (values[part], solution.devices[part]);
            let copy = || {
                let form = Form::DeviceCopy { source: device(there), destination: device(here) };
                (Expr::new(form, vec![exprs[part].clone()]), id)
            };
            if there == here {
                (exprs[part].clone(), value)
            } else {
                copies.entry((value, here)).or_insert_with(copy).clone()
            }
        };
        let rewritten = match expr.form() {
            Form::OnDevice { .. } | Form::DeviceCopy { .. } => {
                let (rewritten, value) = brought_here(parts[0]);
                values[id] = value;
                rewritten
            }
            Form::Op { .. } => {
                expr.with_parts(parts.iter().map(|&part| brought_here(part).0).collect())
            }
            Form::Var { name, declared, .. } => {
                let form = Form::Var {
                    name: name.clone(),
                    declared: declared.clone(),
                    device: device(here),
                };
                Expr::new(form, Vec::new())
            }
            Form::Function { declared, is_primitive: false, .. } => {
                let form = Form::Function {
                    declared: declared.clone(),
                    device: device(here),
                    is_primitive: false,
                };
                Expr::new(form, kept())
            }
            _ => expr.with_parts(kept()),
        };
        exprs.push(if pins.contains(&id) {
            rewritten.annotated(device(here), true, true)
        } else {
            rewritten
        });
    }
    Rewritten { exprs, copies: copies.into_keys().collect() }
}

/// Plans the rewritten program again, and returns the outermost expression of each class that
/// defaulting would now send to another device.
pub fn drifting(
    program: &Program,
    solution: &Solution,
    rewritten: &Rewritten,
    config: &Config,
) -> Result<Vec<ExprId>> {
    let output = Program::new(&program.module_of(&rewritten.exprs));
    let normal_forms = normalise(&output);
    let again = Program::new(&output.module_of(&normal_forms));
    let Solution { mut domains, domain, devices } = Solution::new(&again, config, false)?;

    let mut classes = FxHashSet::default();
    let has_drifted = |&id: &ExprId| {
        let again = output.id(&rewritten.exprs[id]).and_then(|id| again.id(&normal_forms[id]));
        let can_be_pinned = !matches!(
            program.form(id),
            Form::Var { .. } | Form::OnDevice { .. } | Form::DeviceCopy { .. }
        );
        again.is_some_and(|again| {
            can_be_pinned
                && domains.device(devices[again]) != solution.domains.device(solution.devices[id])
                && classes.insert(domains.lookup(domains.result(domain[again])))
        })
    };
    Ok(program.outermost_first.iter().copied().filter(has_drifted).collect())
}
