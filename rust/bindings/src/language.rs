//! The expressions and types of `tensorlogic.domains`.

use std::sync::Arc;

use pyo3::prelude::*;
use tensorlogic_core::error;
use tensorlogic_domains::{self as domains, Form, TypeForm, VirtualDevice};

use crate::error::Result;

/// Type, id, target and memory scope.
pub type Fields = (Option<String>, Option<u32>, Option<String>, Option<String>);

pub fn device((kind, id, target, scope): Fields) -> VirtualDevice {
    VirtualDevice {
        kind: kind.map(Arc::from),
        id,
        target: target.map(Arc::from),
        scope: scope.map(Arc::from),
    }
}

pub fn fields(device: &VirtualDevice) -> Fields {
    let text = |field: &Option<Arc<str>>| field.as_deref().map(String::from);
    (text(&device.kind), device.id, text(&device.target), text(&device.scope))
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Type(pub domains::Type);

#[pymethods]
impl Type {
    /// Any form but the built-in ones names a data type.
    #[new]
    fn new(form: &str, name: &str, parts: Vec<PyRef<Self>>) -> Self {
        let form = match (form, parts.len()) {
            ("tensor", 0) => TypeForm::Tensor,
            ("tuple", _) => TypeForm::Tuple,
            ("ref", 1) => TypeForm::Ref,
            ("function", 1..) => TypeForm::Function,
            _ => TypeForm::Data(name.into()),
        };
        Self(domains::Type::new(form, parts.iter().map(|part| part.0.clone()).collect()))
    }

    fn __repr__(&self) -> String {
        domains::format_type(&self.0)
    }
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Expr(pub domains::Expr);

#[pymethods]
impl Expr {
    #[new]
    #[pyo3(signature = (form, parts, *, name="", declared=None, devices=vec![], flags=(false, false), index=0))]
    fn new(
        form: &str,
        parts: Vec<PyRef<Self>>,
        name: &str,
        declared: Option<&Type>,
        devices: Vec<Fields>,
        flags: (bool, bool),
        index: usize,
    ) -> Result<Self> {
        let mut devices = devices.into_iter().map(device);
        let (name, declared) = (Arc::from(name), declared.map(|declared| declared.0.clone()));
        let device = devices.next().unwrap_or_default();
        let form = match (form, parts.len()) {
            ("var", 0) => {
                Form::Var { name, declared: declared.unwrap_or_else(domains::Type::tensor), device }
            }
            ("constant", 0) => Form::Constant { text: name, device },
            ("global", 0) => Form::Global { name, declared, device },
            ("op", _) => {
                Form::Op { name, declared: declared.unwrap_or_else(domains::Type::tensor) }
            }
            ("on_device", 1) => {
                Form::OnDevice { device, binds_body: flags.0, binds_result: flags.1 }
            }
            ("device_copy", 1) => {
                Form::DeviceCopy { source: device, destination: devices.next().unwrap_or_default() }
            }
            ("shape_of", 1) => Form::ShapeOf,
            ("reshape_tensor", 2) => Form::Reshape,
            ("alloc_storage", 2) => Form::AllocStorage(device),
            ("alloc_tensor", 3) => Form::AllocTensor,
            ("invoke_op", 3) => Form::InvokeOp,
            ("function", 1..) => Form::Function { declared, device, is_primitive: flags.0 },
            ("call", 1..) => Form::Call,
            ("call_lowered", 1..) => Form::CallLowered,
            ("let", 3) => Form::Let,
            ("if", 3) => Form::If,
            ("tuple", _) => Form::Tuple,
            ("field", 1) => Form::Field(index),
            ("construct", _) => Form::Construct(name),
            ("match", count @ 3..) if count % 2 == 1 => Form::Match,
            ("ref", 1) => Form::Ref,
            ("read", 1) => Form::Read,
            ("write", 2) => Form::Write,
            (_, count) => return Err(error!(Type, "'{form}' cannot have {count} parts.").into()),
        };
        Ok(Self(domains::Expr::new(form, parts.iter().map(|part| part.0.clone()).collect())))
    }

    fn identity(&self) -> usize {
        self.0.identity()
    }

    fn parts(&self) -> Vec<Self> {
        self.0.parts().iter().cloned().map(Self).collect()
    }

    /// The form's name, as the constructor takes it.
    fn form(&self) -> &'static str {
        self.0.form().into()
    }

    fn name(&self) -> Option<String> {
        match self.0.form() {
            Form::Var { name, .. } | Form::Global { name, .. } | Form::Op { name, .. } => {
                Some(name.to_string())
            }
            Form::Constant { text: name, .. } | Form::Construct(name) => Some(name.to_string()),
            Form::Field(index) => Some(index.to_string()),
            _ => None,
        }
    }

    fn __repr__(&self, py: Python) -> String {
        py.detach(|| domains::format_expr(&self.0))
    }
}
