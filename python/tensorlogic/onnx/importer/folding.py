"""The values of small tensors that follow from constants and shapes alone, such as a padding."""

import warnings
from math import prod
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.convenience import get_const_tensor

from tensorlogic.onnx.importer.structure import bodies, is_random, known_shape

_MOST_ELEMENTS = 1024
# These operators' results may be far larger than their operands.
_GROWING = {"ConstantOfShape", "Expand", "OneHot", "Pad", "Range", "Resize", "Tile"}
# Marks a value that cannot be worked out, until shapes are next inferred afresh.
UNKNOWABLE = "tensorlogic.unknowable"


def value_of(wanted: ir.Value, opsets: dict[str, int]) -> NDArray[Any] | None:
    """What is worked out on the way is kept as each tensor's `const_value`."""
    pending = [wanted]
    while pending and UNKNOWABLE not in wanted.meta:
        if get_const_tensor(value := pending[-1]) is not None:
            pending.pop()
            continue
        node = value.producer()
        reads_shape = node is not None and node.op_type in ("Shape", "Size")
        operands = [] if node is None or reads_shape else [*filter(None, node.inputs)]
        may_follow = (
            node is not None and _is_plain(node) and all(map(_is_small, [value, *operands]))
        )
        if may_follow and not any(UNKNOWABLE in operand.meta for operand in operands):
            if missing := [operand for operand in operands if get_const_tensor(operand) is None]:
                pending.append(missing[0])
                continue
            if node is not None and _evaluate(node, reads_shape, opsets):
                continue
        for dependent in pending:
            dependent.meta[UNKNOWABLE] = True
    stored = get_const_tensor(wanted)
    return None if stored is None else stored.numpy()


def _is_plain(node: ir.Node) -> bool:
    has_references = any(attribute.is_ref() for attribute in node.attributes.values())
    return not (node.domain or has_references or is_random(node) or bodies(node))


def _is_small(value: ir.Value) -> bool:
    """One with no shape yet may be, as its operands are."""
    return prod(known_shape(value) or ()) <= _MOST_ELEMENTS


def _evaluate(node: ir.Node, reads_shape: bool, opsets: dict[str, int]) -> bool:
    from onnx.reference import ReferenceEvaluator

    feed = {}
    for operand in filter(None, node.inputs):
        if not reads_shape and (stored := get_const_tensor(operand)) is not None:
            feed[operand.name] = stored.numpy()
        elif (shape := known_shape(operand)) is not None:
            feed[operand.name] = np.broadcast_to(False, shape)
        else:
            return False
    if node.op_type in _GROWING and any(known_shape(value) is None for value in node.outputs):
        return False
    proto, made = ir.serde.serialize_node(node), [value for value in node.outputs if value.name]
    ports = [
        [onnx.ValueInfoProto(name=name) for name in names]
        for names in (feed, [v.name for v in made])
    ]
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = onnx.helper.make_graph([proto], "node", ports[0], ports[1])
            results = ReferenceEvaluator(graph, opsets=opsets).run(None, feed)  # type: ignore[arg-type]
            tensors = [ir.tensor(np.asarray(result)) for result in results]
    except Exception:
        # The evaluator raises whatever NumPy does, and lacks some operators.
        return False
    for value, tensor in zip(made, tensors, strict=True):
        value.const_value = tensor
    return True
