"""QDQ groups: nodes that ONNX Runtime fuses into one integer kernel, if they share a stage."""

from collections.abc import Iterator

import onnx_ir as ir

# These may stand between a group's operator and its quantizer.
_CLAMPS = {"Relu", "Clip"}


def qdq_pairs(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Pairs of nodes within one QDQ group.

    A dequantizer that several operators read is in none. Each of their stages gets a copy of it.
    """
    for node in graph:
        if node.op_type == "DequantizeLinear" and (reader := _only_reader(node)) is not None:
            # A dequantizer that feeds a quantizer would merge two groups.
            if reader.op_type != "QuantizeLinear":
                yield node, reader
        elif node.op_type == "QuantizeLinear":
            yield from _behind(node)
        elif node.op_type in ("MatMulInteger", "ConvInteger"):
            yield from _dynamic(node)


def _only_reader(node: ir.Node) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    return readers[0] if len(readers) == 1 else None


def _makers(node: ir.Node) -> list[ir.Node]:
    return [maker for value in node.inputs if value and (maker := value.producer())]


def _behind(quantizer: ir.Node) -> list[tuple[ir.Node, ir.Node]]:
    pairs, node = [], quantizer
    while node.inputs[0] and (maker := node.inputs[0].producer()) and _only_reader(maker) is node:
        pairs.append((maker, node))
        if any(other.op_type == "DequantizeLinear" for other in _makers(maker)):
            return pairs
        if maker.op_type not in _CLAMPS:
            break
        node = maker
    return []


def _dynamic(product: ir.Node) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Its operand is quantized as it runs, and its result is cast and then scaled."""
    yield from ((m, product) for m in _makers(product) if m.op_type == "DynamicQuantizeLinear")
    cast = _only_reader(product)
    scaling = _only_reader(cast) if cast and cast.op_type == "Cast" else None
    if cast and scaling and scaling.op_type == "Mul":
        yield product, cast
        yield from ((maker, scaling) for maker in _makers(scaling))
