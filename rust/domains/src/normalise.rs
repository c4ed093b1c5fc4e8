//! Moves and fixes annotations so that no more is copied than has to be.

use crate::program::{PerExpr, Program};
use crate::{Expr, Form, VirtualDevice};

/// The body and the device of an annotation with the default flags.
fn as_plain(expr: &Expr) -> Option<(Expr, VirtualDevice)> {
    match expr.form() {
        Form::OnDevice { device, binds_body: true, binds_result: false } => {
            Some((expr.parts()[0].clone(), device.clone()))
        }
        _ => None,
    }
}

fn fix(expr: &mut Expr) {
    if let Some((body, device)) = as_plain(expr) {
        *expr = body.annotated(device, true, true);
    }
}

fn free(expr: Expr) -> Expr {
    expr.annotated(VirtualDevice::default(), false, false)
}

/// The normal form of each expression.
pub fn normalise(program: &Program) -> PerExpr<Expr> {
    let mut normal = PerExpr::<Expr>::with_capacity(program.exprs.len());
    for (expr, parts) in program.exprs.iter().zip(program.parts.iter()) {
        let mut parts: Vec<Expr> = parts.iter().map(|&part| normal[part].clone()).collect();
        match expr.form() {
            Form::Let => fix(&mut parts[1]),
            Form::Function { .. } | Form::ShapeOf => parts.last_mut().into_iter().for_each(fix),
            Form::CallLowered => {
                parts[1..].iter_mut().for_each(|argument| *argument = free(argument.clone()))
            }
            _ => {}
        }
        normal.push(match (expr.form(), parts.first().and_then(as_plain)) {
            (Form::Field(_), Some((tuple, device))) => {
                expr.with_parts(vec![tuple]).annotated(device, true, false)
            }
            (Form::CallLowered, _) => free(expr.with_parts(parts)),
            _ => expr.with_parts(parts),
        });
    }
    normal
}
