"""What fusion may take an operator for."""

import onnx_ir as ir

from tensorlogic._kernel_math import matmul_spec
from tensorlogic.onnx.importer.structure import known_shape

# The operators that take one FLOP for each element of their result.
POINTWISE = (
    "Add Sub Mul Div Pow Mod Neg Abs Sign Sqrt Reciprocal Exp Log Erf Floor Ceil Round Sin Cos Tan "
    "Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Relu LeakyRelu PRelu Elu Selu Celu Sigmoid "
    "ThresholdedRelu HardSigmoid HardSwish Swish Mish Softplus Softsign Shrink Clip Equal Less "
    "LessOrEqual Greater GreaterOrEqual And Or Xor Not Where IsNaN IsInf BitShift BitwiseAnd "
    "BitwiseOr BitwiseXor BitwiseNot QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu "
    "QLinearWhere BiasAdd"
)
_OTHER_MAPS = (
    "Sum Mean Max Min Cast Gelu FastGelu BiasGelu QuickGelu QuantizeLinear DequantizeLinear"
)
_ELEMENTWISE = set(f"{POINTWISE} {_OTHER_MAPS}".split())
_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"}


def role(node: ir.Node) -> str | None:
    if node.domain not in ("", "com.microsoft"):
        return None
    if node.op_type in _ELEMENTWISE:
        return "elementwise"
    return "reduction" if node.op_type.startswith("Reduce") or node.op_type in _POOLS else None


def einsum_spec(node: ir.Node) -> str | None:
    if node.domain:
        return None
    if node.op_type == "Einsum":
        return node.attributes.get_string("equation", "")
    ranks = [len(known_shape(value) or ()) for value in node.inputs]
    is_product = node.op_type == "MatMul" and len(ranks) == 2 and 0 not in ranks
    return matmul_spec(*ranks) if is_product else None
