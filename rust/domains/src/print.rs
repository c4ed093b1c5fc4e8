//! Programs as text. A shared expression is labelled where it first appears: `%0 = exp(p)`.

use std::borrow::Cow;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Expr, Form, Module, Type, TypeForm, VirtualDevice};

/// Deeper blocks are not indented further, so that the text stays linear in the program.
const DEEPEST: usize = 16;

enum Piece<'a> {
    Text(Cow<'a, str>),
    Expr(&'a Expr),
    /// Changes the depth, and starts a line.
    Line(isize),
}

use Piece::Line;

fn text<'a>(text: impl Into<Cow<'a, str>>) -> Piece<'a> {
    Piece::Text(text.into())
}

fn at(mark: &str, device: &VirtualDevice) -> String {
    if device.is_open() { String::new() } else { format!("{mark}{device}") }
}

fn separated<'a>(items: impl Iterator<Item = Vec<Piece<'a>>>) -> impl Iterator<Item = Piece<'a>> {
    items.flat_map(|item| [text(", ")].into_iter().chain(item)).skip(1)
}

fn applied<'a>(head: Piece<'a>, parts: &'a [Expr], rest: String) -> Vec<Piece<'a>> {
    let parts = separated(parts.iter().map(|part| vec![Piece::Expr(part)]));
    [head, text("(")].into_iter().chain(parts).chain([text(rest + ")")]).collect()
}

fn binder(variable: &Expr) -> Vec<Piece<'_>> {
    let Form::Var { declared, device, .. } = variable.form() else {
        return vec![Piece::Expr(variable)];
    };
    let is_tensor = *declared.form() == TypeForm::Tensor;
    let declared = if is_tensor { String::new() } else { format!(": {}", format_type(declared)) };
    vec![Piece::Expr(variable), text(at("@", device) + &declared)]
}

fn block(body: &Expr) -> [Piece<'_>; 5] {
    [text(" {"), Line(1), Piece::Expr(body), Line(-1), text("}")]
}

/// One expression's own text around its parts. `name` is that of a module's function.
fn layout<'a>(expr: &'a Expr, name: Option<&str>) -> Vec<Piece<'a>> {
    let parts = expr.parts();
    let (part, plain) = (
        |index: usize| Piece::Expr(&parts[index]),
        |head| applied(text(head), parts, String::new()),
    );
    match expr.form() {
        Form::Var { name, .. } => vec![text(&**name)],
        Form::Constant { text: value, device } => vec![text(format!("{value}{}", at("@", device)))],
        Form::Global { name, device, .. } => vec![text(format!("@{name}{}", at("@", device)))],
        Form::Op { name, .. } | Form::Construct(name) => plain(&**name),
        Form::OnDevice { device, binds_body, binds_result } => {
            let rest = match (binds_body, binds_result) {
                (true, false) => format!(", {device}"),
                (true, true) => format!(", {device}, fixed"),
                (false, true) => format!(", {device}, result"),
                (false, false) => ", free".into(),
            };
            applied(text("on_device"), parts, rest)
        }
        Form::DeviceCopy { source, destination } => {
            applied(text("device_copy"), parts, format!(", {source}, {destination}"))
        }
        Form::AllocStorage(device) => applied(text("alloc_storage"), parts, format!(", {device}")),
        Form::Call => applied(part(0), &parts[1..], String::new()),
        Form::Field(index) => vec![part(0), text(format!(".{index}"))],
        Form::Function { device, is_primitive, .. } => {
            let keyword = name.map_or("fn".into(), |name| format!("def @{name}"));
            let head = text(format!("{}{keyword}(", if *is_primitive { "primitive " } else { "" }));
            let (parameters, body) = parts.split_at(parts.len() - 1);
            let signature = separated(parameters.iter().map(binder))
                .chain([text(")"), text(at(" -> ", device))]);
            [head].into_iter().chain(signature).chain(block(&body[0])).collect()
        }
        Form::Let => {
            let rest = [text(" = "), part(1), text(";"), Line(0), part(2)];
            [text("let ")].into_iter().chain(binder(&parts[0])).chain(rest).collect()
        }
        Form::If => {
            let otherwise = [text(" else")].into_iter().chain(block(&parts[2]));
            [text("if "), part(0)].into_iter().chain(block(&parts[1])).chain(otherwise).collect()
        }
        Form::Match => {
            let clause = |at: usize| {
                [Line(isize::from(at == 1)), part(at), text(" => "), part(at + 1), text(",")]
            };
            let clauses = (1..parts.len()).step_by(2).flat_map(clause);
            [text("match "), part(0), text(" {")]
                .into_iter()
                .chain(clauses)
                .chain([Line(-1), text("}")])
                .collect()
        }
        form => plain(form.into()),
    }
}

#[derive(Default)]
struct Printer<'a> {
    text: String,
    shared: FxHashSet<&'a Expr>,
    /// What stands for each variable, module function and shared expression met so far.
    labels: FxHashMap<&'a Expr, String>,
    uses_of_name: FxHashMap<&'a str, usize>,
}

impl<'a> Printer<'a> {
    fn new(roots: impl Iterator<Item = &'a Expr>) -> Self {
        let (mut printer, mut seen, mut pending) =
            (Self::default(), FxHashSet::default(), Vec::from_iter(roots));
        while let Some(expr) = pending.pop() {
            if seen.insert(expr) {
                pending.extend(expr.parts());
            } else if !expr.parts().is_empty() {
                printer.shared.insert(expr);
            }
        }
        printer
    }

    /// Stops soon after `limit` bytes.
    fn print(&mut self, mut pending: Vec<Piece<'a>>, limit: usize) {
        let mut depth = 0usize;
        pending.reverse();
        while let Some(piece) = pending.pop().filter(|_| self.text.len() <= limit) {
            match piece {
                Piece::Text(text) => self.text += &text,
                Line(change) => {
                    depth = depth.saturating_add_signed(change);
                    self.text += &format!("\n{:1$}", "", 2 * depth.min(DEEPEST));
                }
                Piece::Expr(expr) => {
                    if let (Form::Var { name, .. }, false) =
                        (expr.form(), self.labels.contains_key(expr))
                    {
                        let uses = *self
                            .uses_of_name
                            .entry(name)
                            .and_modify(|uses| *uses += 1)
                            .or_insert(1);
                        self.labels.insert(
                            expr,
                            if uses > 1 { format!("{name}#{uses}") } else { name.to_string() },
                        );
                    }
                    if let Some(label) = self.labels.get(expr) {
                        self.text += label;
                        continue;
                    }
                    if self.shared.contains(expr) {
                        let uses = self.uses_of_name.entry("%").or_default();
                        self.text += &format!("(%{uses} = ");
                        self.labels.insert(expr, format!("%{uses}"));
                        *uses += 1;
                        pending.push(text(")"));
                    }
                    pending.extend(layout(expr, None).into_iter().rev());
                }
            }
        }
    }
}

pub fn format_expr(expr: &Expr) -> String {
    let mut printer = Printer::new([expr].into_iter());
    printer.print(vec![Piece::Expr(expr)], usize::MAX);
    printer.text
}

pub fn format_module(module: &Module) -> String {
    let mut printer = Printer::new(module.iter().map(|(_, function)| function));
    printer
        .labels
        .extend(module.iter().rev().map(|(name, function)| (function, format!("@{name}"))));
    for (name, function) in module {
        printer.text += if printer.text.is_empty() { "" } else { "\n\n" };
        printer.print(layout(function, Some(name)), usize::MAX);
    }
    printer.text
}

/// The start of an expression on one line, in backticks, for messages.
pub fn brief(expr: &Expr) -> String {
    const MOST: usize = 60;
    let mut printer = Printer::default();
    printer.print(vec![Piece::Expr(expr)], 4 * MOST);
    let line = printer.text.split_whitespace().collect::<Vec<_>>().join(" ");
    match line.char_indices().nth(MOST) {
        Some((end, _)) => format!("`{}...`", &line[..end]),
        None => format!("`{line}`"),
    }
}

pub fn format_type(root: &Type) -> String {
    let (mut text, mut pending) = (String::new(), vec![("", Some(root))]);
    while let Some((before, shape)) = pending.pop() {
        text += before;
        let Some(shape) = shape else { continue };
        text += match shape.form() {
            TypeForm::Tensor => "tensor",
            TypeForm::Data(name) => name,
            TypeForm::Tuple => "tuple(",
            TypeForm::Ref => "ref(",
            TypeForm::Function => "fn(",
        };
        pending
            .extend(matches!(shape.form(), TypeForm::Tuple | TypeForm::Ref).then_some((")", None)));
        for (at, part) in shape.parts().iter().enumerate().rev() {
            let is_result = shape.is_function() && at + 1 == shape.parts().len();
            pending.push((
                if is_result {
                    ") -> "
                } else if at > 0 {
                    ", "
                } else {
                    ""
                },
                Some(part),
            ));
        }
    }
    text
}
