//! Expressions and types: immutable, shared, and compared by identity.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::VirtualDevice;

/// A form applied to parts. Dropping one does not recurse, however deep it is.
pub struct Term<F>(Arc<Node<F>>);

struct Node<F> {
    form: F,
    parts: Vec<Term<F>>,
}

impl<F> Term<F> {
    pub fn new(form: F, parts: Vec<Self>) -> Self {
        Self(Arc::new(Node { form, parts }))
    }

    pub fn form(&self) -> &F {
        &self.0.form
    }

    pub fn parts(&self) -> &[Self] {
        &self.0.parts
    }

    /// Unique among the terms that are alive.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl<F> Clone for Term<F> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<F> PartialEq for Term<F> {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl<F> Eq for Term<F> {}

impl<F> Hash for Term<F> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl<F> Drop for Node<F> {
    fn drop(&mut self) {
        while let Some(part) = self.parts.pop() {
            if let Some(mut node) = Arc::into_inner(part.0) {
                self.parts.append(&mut node.parts);
            }
        }
    }
}

#[derive(Clone, PartialEq)]
pub enum TypeForm {
    Tensor,
    Tuple,
    Ref,
    Data(Arc<str>),
    /// The parameters, then the result.
    Function,
}

pub type Type = Term<TypeForm>;

impl Type {
    pub fn tensor() -> Self {
        Self::new(TypeForm::Tensor, Vec::new())
    }

    pub fn is_function(&self) -> bool {
        *self.form() == TypeForm::Function
    }

    pub fn can_be_copied(&self) -> bool {
        !matches!(self.form(), TypeForm::Function | TypeForm::Ref)
    }
}

/// Each comment lists the expression's parts.
#[derive(Clone, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Form {
    Var {
        name: Arc<str>,
        declared: Type,
        device: VirtualDevice,
    },
    Constant {
        text: Arc<str>,
        device: VirtualDevice,
    },
    Global {
        name: Arc<str>,
        declared: Option<Type>,
        device: VirtualDevice,
    },
    /// Operands.
    Op {
        name: Arc<str>,
        declared: Type,
    },
    /// Body.
    OnDevice {
        device: VirtualDevice,
        binds_body: bool,
        binds_result: bool,
    },
    /// Value.
    DeviceCopy {
        source: VirtualDevice,
        destination: VirtualDevice,
    },
    /// Tensor.
    ShapeOf,
    /// Data, shape.
    #[strum(serialize = "reshape_tensor")]
    Reshape,
    /// Size, alignment.
    AllocStorage(VirtualDevice),
    /// Storage, offset, shape.
    AllocTensor,
    /// Function, inputs, outputs.
    InvokeOp,
    /// Parameters, body. The result is declared with a type and a device.
    Function {
        declared: Option<Type>,
        device: VirtualDevice,
        is_primitive: bool,
    },
    /// Callee, arguments.
    Call,
    /// Kernel, arguments.
    CallLowered,
    /// Variable, value, body.
    Let,
    /// Condition, then, else.
    If,
    /// Fields.
    Tuple,
    /// Tuple.
    Field(usize),
    /// Arguments.
    Construct(Arc<str>),
    /// Subject, then a pattern and an arm for each clause.
    Match,
    /// Value.
    Ref,
    /// Reference.
    Read,
    /// Reference, value.
    Write,
}

pub type Expr = Term<Form>;

/// Named functions, in definition order.
pub type Module = Vec<(Arc<str>, Expr)>;

impl Expr {
    /// The parts that planning looks into.
    pub fn visible_parts(&self) -> &[Self] {
        if let Form::Function { is_primitive: true, .. } = self.form() { &[] } else { self.parts() }
    }

    /// The same form over other visible parts; the expression itself if they are the same.
    pub fn with_parts(&self, parts: Vec<Self>) -> Self {
        if parts == self.visible_parts() {
            self.clone()
        } else {
            Self::new(self.form().clone(), parts)
        }
    }

    pub fn annotated(self, device: VirtualDevice, binds_body: bool, binds_result: bool) -> Self {
        Self::new(Form::OnDevice { device, binds_body, binds_result }, vec![self])
    }
}
