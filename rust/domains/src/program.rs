//! A module flattened into tables, each distinct expression once and after its parts.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Expr, Form, Module};
use tensorlogic_base::tables::{Lists, Table, id};

id!(ExprId);
pub type PerExpr<T> = Table<ExprId, T>;

#[derive(Default)]
pub struct Program {
    /// In post-order: functions in definition order, parts left to right.
    pub exprs: PerExpr<Expr>,
    pub parts: Lists<ExprId, ExprId>,
    /// The same expressions, each before its parts.
    pub outermost_first: Vec<ExprId>,
    pub functions: Vec<(Arc<str>, ExprId)>,
    ids: FxHashMap<usize, ExprId>,
}

impl Program {
    pub fn new(module: &Module) -> Self {
        let mut program = Self::default();
        for (name, function) in module {
            let mut pending = vec![(function, None)];
            while let Some((expr, entered_at)) = pending.pop() {
                if let Some(at) = entered_at {
                    let id = ExprId::new(program.exprs.len());
                    program.parts.push(
                        expr.visible_parts().iter().map(|part| program.ids[&part.identity()]),
                    );
                    program.exprs.push(expr.clone());
                    program.ids.insert(expr.identity(), id);
                    program.outermost_first[at] = id;
                } else if program.id(expr).is_none() {
                    pending.push((expr, Some(program.outermost_first.len())));
                    program.outermost_first.push(ExprId(0));
                    pending.extend(expr.visible_parts().iter().rev().map(|part| (part, None)));
                }
            }
            program.functions.push((name.clone(), program.ids[&function.identity()]));
        }
        program
    }

    pub fn ids(&self) -> impl Iterator<Item = ExprId> + Clone + use<> {
        ExprId::range(self.exprs.len())
    }

    pub fn id(&self, expr: &Expr) -> Option<ExprId> {
        self.ids.get(&expr.identity()).copied()
    }

    pub fn form(&self, id: ExprId) -> &Form {
        self.exprs[id].form()
    }

    /// The module in which each expression is replaced by its entry in `exprs`.
    pub fn module_of(&self, exprs: &PerExpr<Expr>) -> Module {
        self.functions.iter().map(|(name, id)| (name.clone(), exprs[*id].clone())).collect()
    }
}
