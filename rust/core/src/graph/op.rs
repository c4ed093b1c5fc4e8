//! What a node does.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{DType, is_default};
use crate::einsum::Spec;
use crate::named;
use crate::units::Bytes;

named! {
    UnaryOp, "unary operation", Graph:
    Relu = "relu",
    Sigmoid = "sigmoid",
    OneMinus = "one_minus" | "oneminus",
    Tanh = "tanh",
    Exp = "exp",
    Log = "log",
    Sqrt = "sqrt",
    Abs = "abs",
    Negate = "negate",
    Floor = "floor",
    Ceil = "ceil",
    Round = "round",
    Sin = "sin",
    Cos = "cos",
    Tan = "tan",
}

named! {
    BinaryOp, "binary operation", Graph:
    Add = "add",
    Subtract = "subtract" | "sub",
    Multiply = "multiply" | "mul",
    Divide = "divide" | "div",
    Min = "min",
    Max = "max",
    Power = "power",
    Eq = "eq" | "equal",
    Lt = "lt" | "lessthan" | "less_than",
    Gt = "gt" | "greaterthan" | "greater_than",
    Lte = "lte" | "lessthanorequal" | "less_than_equal",
    Gte = "gte" | "greaterthanorequal",
    OrMax = "or_max" | "ormax",
    OrProbSum = "or_prob_sum" | "orprobsum" | "or_probabilistic",
    Nand = "nand",
    Nor = "nor",
    Xor = "xor",
}

named! {
    ReduceOp, "reduction", Graph:
    Sum = "sum",
    Max = "max",
    Min = "min",
    Mean = "mean",
    Product = "product" | "prod",
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    /// A task, or an imported operator that its [`Detail`] describes.
    #[default]
    Opaque,
    Copy,
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// The axes are as the caller wrote them; negative ones count from the end.
    Reduce(ReduceOp, Arc<Vec<i64>>),
    Einsum(Arc<Spec>),
    /// Its elementwise members, and then perhaps this reduction. A file stores only the members.
    #[serde(skip)]
    Fused(Option<Arc<Op>>),
}

named! {
    /// What fusion may take a node for.
    Role, "role", Graph:
    Elementwise = "elementwise",
    Reduction = "reduction",
    Einsum = "einsum",
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Op::Opaque => "task",
            Op::Copy => "copy",
            Op::Unary(op) => op.name(),
            Op::Binary(op) => op.name(),
            Op::Reduce(op, _) => op.name(),
            Op::Einsum(_) => "einsum",
            Op::Fused(None) => "fused_elementwise",
            Op::Fused(Some(_)) => "fused_map_reduce",
        }
    }

    /// How many operands it takes, if that is fixed.
    pub fn arity(&self) -> Option<usize> {
        match self {
            Op::Opaque | Op::Fused(_) => None,
            Op::Copy | Op::Unary(_) | Op::Reduce(..) => Some(1),
            Op::Binary(_) => Some(2),
            Op::Einsum(spec) => Some(spec.arity()),
        }
    }
}

/// What importers know about a node beyond its operands.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Detail {
    /// The operator's name in its framework, such as `MatMul`.
    pub operator: Option<String>,
    pub role: Option<Role>,
    /// A dotted path, such as `encoder.layer.0`.
    pub module: Option<String>,
    /// `None` if there is no rule for the operator, which is then costed by its traffic.
    pub flops: Option<u64>,
    /// Bytes read and written, when that is not the whole of every operand and result.
    pub traffic_bytes: Option<Bytes>,
    /// The type the arithmetic runs in, when that is not the result's.
    pub dtype: Option<DType>,
    /// Memory held on the node's device for the whole run.
    pub resident_bytes: Bytes,
    pub backward: bool,
    /// Whether it writes its results over their bases, and so is no mere view.
    pub in_place: bool,
    /// The nodes inside a control-flow operator or a function call, at any depth.
    pub body: Vec<Inner>,
    /// What had to be assumed to cost the node, such as a loop's trip count.
    pub caveat: Option<String>,
    pub kernel: Option<super::Kernel>,
    /// What ONNX Runtime keeps for it on a processor: its share of the session, and any weights that
    /// are widened to `float32`.
    #[serde(rename = "widened_bytes")]
    pub session_bytes: Bytes,
    /// How its work can be divided among devices.
    pub factors: Vec<super::Factor>,
    /// Stored graphs may have this key, which nothing reads.
    #[serde(skip_serializing)]
    #[serde_with(skip_apply)]
    pub uncorrected: serde::de::IgnoredAny,
}

/// A node of a body. It runs wherever the node that holds the body runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inner {
    pub name: String,
    pub operator: String,
}
