//! Names and types. Planning needs to know only which values are functions or references, so this
//! infers types and leaves it to unification to find functions of the wrong shape.

use rustc_hash::FxHashMap;

use crate::print::brief;
use crate::program::{ExprId, PerExpr, Program};
use crate::{Expr, Form, Type, TypeForm, format_type};
use tensorlogic_base::{Result, bail, suggest};

pub struct Typing {
    pub types: PerExpr<Type>,
    /// The value of each let variable, and the function of each global.
    pub definitions: PerExpr<Option<ExprId>>,
}

impl Typing {
    pub fn new(program: &Program) -> Result<Self> {
        let (definitions, tensor) = (resolve(program)?, Type::tensor());
        // A recursive use sees these: what is declared, with an undeclared result as a tensor.
        let declared = |expr: &Expr| match expr.form() {
            Form::Var { declared, .. } | Form::Op { declared, .. } => declared.clone(),
            Form::Global { declared: Some(declared), .. } => declared.clone(),
            Form::Function { declared, .. } => {
                signature(expr, declared.as_ref().unwrap_or(&tensor))
            }
            _ => tensor.clone(),
        };
        let mut typing = Self { types: program.exprs.iter().map(declared).collect(), definitions };
        for id in program.ids() {
            typing.types[id] = typing.defined_type(id);
        }

        let mut is_seen = PerExpr::filled(program.exprs.len(), false);
        for root in program.ids() {
            let mut pending = vec![(root, false)];
            while let Some((id, parts_are_done)) = pending.pop() {
                if parts_are_done {
                    typing.types[id] = typing.infer(program, id)?;
                } else if !std::mem::replace(&mut is_seen[id], true) {
                    pending.push((id, true));
                    let needs = program.parts[id].iter().chain(&typing.definitions[id]);
                    pending.extend(needs.rev().map(|&part| (part, false)));
                }
            }
        }
        Ok(typing)
    }

    /// A name has the type of its definition, unless another was declared.
    fn defined_type(&self, id: ExprId) -> Type {
        let definition =
            self.definitions[id].filter(|_| *self.types[id].form() == TypeForm::Tensor);
        self.types[definition.unwrap_or(id)].clone()
    }

    fn infer(&self, program: &Program, id: ExprId) -> Result<Type> {
        let (expr, parts) = (&program.exprs[id], &program.parts[id]);
        let part = |index: usize| &self.types[parts[index]];
        let all = || parts.iter().map(|&part| self.types[part].clone());
        let wrong = |index: usize, wanted: &str| {
            let (what, found) = (brief(&expr.parts()[index]), format_type(part(index)));
            bail!(Type, "In {}, {what} is a {found}, but must be {wanted}.", brief(expr))
        };
        let first_function =
            |from: usize| (from..parts.len()).find(|&index| part(index).is_function());
        Ok(match expr.form() {
            Form::Var { declared, .. } if *declared.form() == TypeForm::Tensor => {
                self.types[self.definitions[id].unwrap_or(id)].clone()
            }
            Form::Global { declared: None, .. } => {
                self.types[self.definitions[id].unwrap_or(id)].clone()
            }
            Form::Op { .. }
            | Form::ShapeOf
            | Form::Reshape
            | Form::AllocStorage(_)
            | Form::AllocTensor => {
                return first_function(0)
                    .map_or(Ok(self.types[id].clone()), |index| wrong(index, "data"));
            }
            Form::InvokeOp => {
                return first_function(1).map_or(Ok(Type::tensor()), |i| wrong(i, "data"));
            }
            Form::DeviceCopy { .. } if !part(0).can_be_copied() => {
                return wrong(0, "data: functions and references are never copied");
            }
            Form::OnDevice { .. } | Form::DeviceCopy { .. } => part(0).clone(),
            Form::Function { declared: None, is_primitive: false, .. } => {
                signature(expr, part(parts.len() - 1))
            }
            Form::Call | Form::CallLowered => match part(0).parts() {
                [parameters @ .., result]
                    if part(0).is_function() && parameters.len() + 1 == parts.len() =>
                {
                    result.clone()
                }
                _ => return wrong(0, &format!("a function of {} parameters", parts.len() - 1)),
            },
            Form::If | Form::Match if part(0).is_function() => return wrong(0, "data"),
            Form::Let | Form::If | Form::Match => part(2).clone(),
            Form::Tuple => Type::new(TypeForm::Tuple, all().collect()),
            Form::Field(index) => match (part(0).form(), part(0).parts().get(*index)) {
                (TypeForm::Tuple, Some(field)) => field.clone(),
                // An operator with several results need not declare them.
                (TypeForm::Tensor, _) => part(0).clone(),
                _ => return wrong(0, &format!("a tuple with a field {index}")),
            },
            Form::Construct(name) => Type::new(TypeForm::Data(name.clone()), Vec::new()),
            Form::Ref => Type::new(TypeForm::Ref, all().collect()),
            Form::Read | Form::Write if *part(0).form() != TypeForm::Ref => {
                return wrong(0, "a reference");
            }
            Form::Read => part(0).parts()[0].clone(),
            Form::Write => Type::new(TypeForm::Tuple, Vec::new()),
            _ => self.types[id].clone(),
        })
    }
}

fn signature(function: &Expr, result: &Type) -> Type {
    let parameters = function.parts().iter().take(function.parts().len() - 1);
    let declared = parameters.filter_map(|parameter| match parameter.form() {
        Form::Var { declared, .. } => Some(declared),
        _ => None,
    });
    Type::new(TypeForm::Function, declared.chain([result]).cloned().collect())
}

/// Finds each name's definition, and checks that every variable is bound.
fn resolve(program: &Program) -> Result<PerExpr<Option<ExprId>>> {
    let functions: FxHashMap<&str, ExprId> =
        program.functions.iter().map(|(name, id)| (&**name, *id)).collect();
    let (mut definitions, mut binders) = (PerExpr::filled(program.exprs.len(), None), Vec::new());
    for id in program.ids() {
        match (program.form(id), &program.parts[id]) {
            (Form::Global { name, .. }, _) => {
                definitions[id] = functions.get(&**name).copied();
                if definitions[id].is_none() {
                    let hint = suggest(name, program.functions.iter().map(|(name, _)| name));
                    bail!(Graph, "The module has no function named '{name}'.{hint}");
                }
            }
            (Form::Let, &[variable, value, _]) => {
                definitions[variable] = Some(value);
                binders.push(variable);
            }
            (Form::Function { .. }, [parameters @ .., _]) => binders.extend(parameters),
            (Form::Match, [_, clauses @ ..]) => binders.extend(clauses.iter().step_by(2)),
            _ => {}
        }
    }
    let mut is_bound = PerExpr::filled(program.exprs.len(), false);
    while let Some(id) = binders.pop() {
        if !matches!(program.form(id), Form::Var { .. } | Form::Construct(_) | Form::Tuple) {
            bail!(
                Type,
                "{} is not a pattern. Use variables, constructors and tuples.",
                brief(&program.exprs[id])
            );
        }
        if !std::mem::replace(&mut is_bound[id], true) {
            binders.extend(&program.parts[id]);
        }
    }
    for id in program.ids().filter(|&id| !is_bound[id]) {
        if let Form::Var { name, .. } = program.form(id) {
            bail!(
                Graph,
                "The variable '{name}' is not bound. Make it a parameter, or bind it with let."
            );
        }
    }
    Ok(definitions)
}
