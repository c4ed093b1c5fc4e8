"""Quantized tensors cross a cut between processors as `uint8`.

On x86, ONNX Runtime's integer kernels take unsigned activations. It converts an `int8` one only if
it sees both the quantizer and the dequantizer, so at a cut it would fall back to floats on both
sides. Adding 128 to the zero point of each changes no result.
"""

import numpy as np
import onnx
import onnx_ir as ir

from tensorlogic.onnx.stages.parts import Part


def make_unsigned(parts: list[Part]) -> dict[ir.Node, onnx.TensorProto]:
    """Changes those tensors' types, and gives the new zero point of each node at their ends."""
    shifted: dict[ir.Node, onnx.TensorProto] = {}
    for value in (value for part in parts for value in part.outputs):
        if value.dtype != ir.DataType.INT8 or value.is_graph_output():
            continue
        zeros = [_zero_point(value.producer(), "QuantizeLinear")]
        zeros += [None if at else _zero_point(n, "DequantizeLinear") for n, at in value.uses()]
        if all(zeros) and all(node.graph is value.graph for node in value.consumers()):
            value.type = ir.TensorType(ir.DataType.UINT8)
            shifted.update(filter(None, zeros))
    return shifted


def _zero_point(node: ir.Node | None, operator: str) -> tuple[ir.Node, onnx.TensorProto] | None:
    """`None` unless the node is this operator, and has a constant one."""
    if node is None or node.op_type != operator or "output_dtype" in node.attributes:
        return None
    zero = node.inputs[2] if len(node.inputs) > 2 else None
    if zero is None or zero.const_value is None:
        return None
    unsigned = (zero.const_value.numpy().astype(np.int16) + 128).astype(np.uint8)
    return node, onnx.numpy_helper.from_array(np.asarray(unsigned), f"{zero.name}.unsigned")
