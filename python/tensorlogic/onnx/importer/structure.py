"""How a model's nodes nest and connect, whatever their shapes."""

import graphlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from tensorlogic.errors import FormatError, GraphError

MOST_NESTED_CALLS, MOST_CALLED_NODES = 64, 1_000_000
# The domains of ONNX Runtime's own operators, and of those on its blocked layout of channels.
MICROSOFT, BLOCKED = "com.microsoft", "com.microsoft.nchwc"
_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_QUOTED = re.compile(r"'([^']*)'")


def known_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if value is None or value.shape is None or type(value.type) is not ir.TensorType:
        return None
    extents: tuple[Any, ...] = value.shape.dims
    for extent in extents:
        if type(extent) is not int or extent < 0:
            return None
    return extents


def has_channels_last(node: ir.Node) -> bool:
    return "Nhwc" in node.op_type or node.attributes.get_int("channels_last", 0) != 0


def bodies(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type in _GRAPHS and not attribute.is_ref():
            is_one = attribute.type == ir.AttributeType.GRAPH
            found += [attribute.as_graph()] if is_one else attribute.as_graphs()
    return found


def inner_nodes(node: ir.Node, model: ir.Model) -> Iterator[ir.Node]:
    """The nodes of the node's bodies and of the function that it calls, at any depth."""
    function = model.functions.get(node.op_identifier())
    for graph in [*bodies(node), *([function] if function else [])]:
        for inner in graph:
            yield inner
            yield from inner_nodes(inner, model)


def check_calls(model: ir.Model) -> None:
    """Counts without expanding, as a small file can double its nodes with each level of calls."""
    if not model.functions:
        return

    def callees(graph: ir.Graph | ir.Function) -> list[ir.OperatorIdentifier]:
        return [node.op_identifier() for node in ir.traversal.RecursiveGraphIterator(graph)]

    calls = {name: callees(function) for name, function in model.functions.items()}
    try:
        callees_first = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        name = error.args[1][0][1]
        raise FormatError(f"Function {name} calls itself, which ONNX does not allow.") from None
    sizes, depths = Counter[ir.OperatorIdentifier](), Counter[ir.OperatorIdentifier]()
    for name in filter(calls.__contains__, callees_first):
        sizes[name] = sum(1 + sizes[callee] for callee in calls[name])
        depths[name] = 1 + max((depths[callee] for callee in calls[name]), default=0)
    if max(depths.values()) > MOST_NESTED_CALLS:
        raise FormatError(f"The model's functions nest over {MOST_NESTED_CALLS} deep. Inline some.")
    if sum(sizes[callee] for callee in callees(model.graph)) > MOST_CALLED_NODES:
        raise FormatError(
            f"The model's calls expand to over {MOST_CALLED_NODES:,} nodes. Export repeated calls "
            "as a Loop."
        )


def captured(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's bodies read."""
    found: dict[ir.Value, None] = {}
    for body in bodies(node):
        own = {*body.inputs, *body.initializers.values(), *(v for n in body for v in n.outputs)}
        reads = [value for inner in body for value in (*inner.inputs, *captured(inner))]
        found |= dict.fromkeys(v for v in (*reads, *body.outputs) if v is not None and v not in own)
    return list(found)


def is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) > 2 and (training := node.inputs[2]):
        mode = ir.convenience.get_const_tensor(training)
        return (
            mode is None
            or isinstance(mode, ir.ExternalTensor | ir.LazyTensor)
            or bool(mode.numpy().any())
        )
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def module_path(node: ir.Node) -> str | None:
    """As PyTorch's exporter notes it, or `encoder.layer.0` for `/encoder/layer.0/MatMul`."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        # A list, as Python prints it: the modules from the outermost in, and then the node itself.
        modules = _QUOTED.findall(scopes)[:-1]
        return (modules[-1] or None) if modules else None
    return ".".join(filter(None, (node.name or "").split("/")[:-1])) or None


def sort_nodes(model: ir.Model) -> None:
    """Puts producers first, and checks that every value has a source."""
    graph = model.graph
    sources, early = {None, *graph.inputs, *graph.initializers.values()}, list[Any]()
    for node in graph:
        early += [value for value in (*node.inputs, *captured(node)) if value not in sources]
        sources.update(node.outputs)
    for value in (value for value in (*graph.outputs, *early) if value not in sources):
        raise FormatError(
            f"The model reads '{value.name}', which is no input, weight or node's output."
        )
    try:
        if early:
            graph.sort()
        for body in (body for node in graph for body in bodies(node)):
            body.sort()
    except ValueError as error:
        raise GraphError(f"The model has a cycle: {_cycle(graph)}.") from error


def _cycle(graph: ir.Graph) -> str:
    try:
        graphlib.TopologicalSorter({node: node.predecessors() for node in graph}).prepare()
    except graphlib.CycleError as error:
        return " -> ".join(node.name or node.op_type for node in error.args[1][:13])
    return "it passes through a subgraph"
