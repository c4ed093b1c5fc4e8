//! The dtype and shape of a result, by NumPy's rules.

use itertools::EitherOrBoth;

use super::*;
use crate::einsum::Spec;
use crate::units::format_shape;
use crate::{Error, Result, bail};

fn broadcast(a: &[u64], b: &[u64]) -> Option<Vec<u64>> {
    let extents = a.iter().rev().zip_longest(b.iter().rev()).map(|pair| match pair {
        EitherOrBoth::Both(&a, &b) if a == b || b == 1 => Some(a),
        EitherOrBoth::Both(&a, &b) => (a == 1).then_some(b),
        EitherOrBoth::Left(&extent) | EitherOrBoth::Right(&extent) => Some(extent),
    });
    extents.rev().collect()
}

impl Graph {
    /// The shape that is `declared` gives the extents that the operands leave open.
    pub(super) fn result_type(
        &self,
        op: &Op,
        operands: &[TensorId],
        declared: Option<&[u64]>,
    ) -> Result<TensorType> {
        let types: Vec<_> = operands.iter().map(|&t| self.typed(t)).try_collect()?;
        let shapes: Option<Vec<&[u64]>> = types.iter().map(|t| t.shape.as_deref()).collect();
        let shape = match (op, shapes) {
            (Op::Reduce(_, axes), None) if !axes.iter().all_unique() => {
                bail!(Shape, "The axes {axes:?} repeat an axis. List each once.")
            }
            (_, None) => None,
            (Op::Einsum(spec), Some(shapes)) => Some(self.einsum_shape(spec, &shapes, declared)?),
            (Op::Reduce(op, axes), Some(_)) => Some(self.reduced_shape(*op, axes, operands[0])?),
            (Op::Binary(op), Some(shapes)) => match broadcast(shapes[0], shapes[1]) {
                None => bail!(
                    Shape,
                    "'{}' cannot broadcast {} with {}.",
                    op.name(),
                    self.with_shape(operands[0]),
                    self.with_shape(operands[1])
                ),
                shape => shape,
            },
            (_, Some(shapes)) => shapes.first().map(|shape| shape.to_vec()),
        };
        Ok(TensorType { dtype: self.result_dtype(op, operands, &types), shape })
    }

    /// `op`, if it gives the node's one result from its operands. Otherwise the node stays opaque.
    pub fn if_implied(&self, op: Op, node: &NewNode) -> Op {
        let is_implied = op.arity() == Some(node.operands.len())
            && self.check_tensors(&[&node.operands[..], &node.results].concat()).is_ok()
            && self.result_type(&op, &node.operands, None).is_ok_and(|implied| {
                implied.shape.is_some()
                    && node.results.iter().map(|&t| self.tensor_type(t)).eq([Some(&implied)])
            });
        if is_implied { op } else { Op::Opaque }
    }

    fn einsum_shape(
        &self,
        spec: &Spec,
        shapes: &[&[u64]],
        declared: Option<&[u64]>,
    ) -> Result<Vec<u64>> {
        let mut shape = spec.bind(shapes)?.result_shape();
        for (from_end, label) in spec.broadcast_axes() {
            let axis = shape.len().saturating_sub(from_end + 1);
            // An input named `edge[ab]` gives the extents of `a` and `b`.
            let named = |input: TensorId| {
                let name = self.tensor_name(input);
                self.shape(input)?.get(name.split_once('[')?.1.chars().position(|c| c == label)?)
            };
            let inputs = || self.tensors().filter(|&tensor| self.is_input(tensor)).find_map(named);
            let Some(&extent) = declared.and_then(|shape| shape.get(axis)).or_else(inputs) else {
                bail!(
                    Shape,
                    "Nothing gives the extent of '{label}' in '{spec}'. Give its result's shape."
                );
            };
            shape[axis] = extent;
        }
        Ok(shape)
    }

    fn with_shape(&self, tensor: TensorId) -> String {
        let shape = format_shape(self.shape(tensor).unwrap_or_default());
        format!("'{}' of shape {shape}", self.tensor_name(tensor))
    }

    fn result_dtype(&self, op: &Op, operands: &[TensorId], types: &[&TensorType]) -> DType {
        let is_scalar = |t| self.kind(t) == TensorKind::Constant && self.shape(t) == Some(&[]);
        let dtype = match (op, operands) {
            (Op::Binary(_), &[a, b]) if is_scalar(a) != is_scalar(b) => {
                let (array, scalar) = if is_scalar(b) { (0, 1) } else { (1, 0) };
                types[array].dtype.promote_scalar(types[scalar].dtype)
            }
            _ => types.iter().fold(DType::Bool, |dtype, operand| dtype.promote(operand.dtype)),
        };
        use UnaryOp::*;
        match op {
            Op::Unary(Sigmoid | Tanh | Exp | Log | Sqrt | Sin | Cos | Tan) => dtype.inexact(),
            Op::Unary(Abs) if dtype == DType::Complex64 => DType::Float32,
            Op::Unary(Abs) if dtype == DType::Complex128 => DType::Float64,
            Op::Binary(BinaryOp::Divide) | Op::Reduce(ReduceOp::Mean, _) if !dtype.is_inexact() => {
                DType::Float64
            }
            Op::Reduce(ReduceOp::Sum | ReduceOp::Product, _) => dtype.accumulator(),
            _ => dtype,
        }
    }

    fn reduced_shape(&self, op: ReduceOp, axes: &[i64], operand: TensorId) -> Result<Vec<u64>> {
        let shape = self.shape(operand).unwrap_or_default();
        let rank = shape.len() as i64;
        let mut kept = vec![true; shape.len()];
        for &axis in axes {
            if !(-rank..rank).contains(&axis) {
                bail!(Shape, "Axis {axis} is out of range for {}.", self.with_shape(operand));
            }
            let position = axis.rem_euclid(rank) as usize;
            if !std::mem::replace(&mut kept[position], false) {
                bail!(Shape, "The axes {axes:?} repeat axis {position}. List each once.");
            }
            if shape[position] == 0 && matches!(op, ReduceOp::Max | ReduceOp::Min) {
                let operand = self.with_shape(operand);
                bail!(
                    Shape,
                    "'{}' has no value over the empty axis {axis} of {operand}.",
                    op.name()
                );
            }
        }
        Ok(shape.iter().zip(kept).filter_map(|(&extent, kept)| kept.then_some(extent)).collect())
    }
}

impl Snapshot {
    /// The graph with these shapes, and all that follow from them. A constant that is given a shape
    /// becomes an input.
    pub fn with_shapes(&self, given: &FxHashMap<TensorId, Vec<u64>>) -> Result<Arc<Graph>> {
        let mut graph = self.unfused().clone();
        for (&tensor, shape) in given.iter().sorted() {
            graph.check_tensors(&[tensor])?;
            let dtype = graph.typed(tensor)?.dtype;
            graph.retype(tensor, TensorType { dtype, shape: Some(shape.clone()) })?;
            if graph.values.remove(&tensor).is_some() {
                graph.kinds.set(tensor, TensorKind::Input);
            }
        }
        for node in self.order().iter().flat_map(|&node| self.members(node)) {
            let (op, operands) = (graph.op(node), graph.operands(node));
            if *op != Op::Opaque && operands.iter().all(|&t| graph.tensor_type(t).is_some()) {
                let result = graph.results(node)[0];
                let declared = graph.shape(result);
                let implied = graph.result_type(op, operands, declared).map_err(|cause| Error {
                    message: format!("At '{}': {cause}", graph.node_name(node)),
                    ..cause
                })?;
                match (&implied.shape, declared) {
                    (Some(shape), Some(declared)) if shape != declared => bail!(
                        Shape,
                        "{} was expected, but its operands give {}.",
                        graph.with_shape(result),
                        format_shape(shape)
                    ),
                    (None, Some(_)) => {}
                    _ => graph.retype(result, implied)?,
                }
            }
        }
        Arc::new(graph).regrouped(&self.fusion_groups())
    }
}
