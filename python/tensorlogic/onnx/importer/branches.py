"""Fixing inputs, and opening each `If` that they decide to its one branch."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorlogic import _core
from tensorlogic.errors import GraphError
from tensorlogic.onnx.importer.folding import value_of

_MOST_ELEMENTS = 1024


def fix_inputs(model: ir.Model, values: Mapping[str, Any]) -> dict[str, Any]:
    """Each becomes a weight. Returns them as plain numbers and lists, in the inputs' own shapes."""
    if not isinstance(values, Mapping):
        raise GraphError(f"values maps inputs to values, as in {{'flag': True}}, not {values!r}.")
    graph, fixed = model.graph, {}
    inputs = {value.name or "": value for value in graph.inputs if _may_be_fixed(value)}
    offered = ", ".join(
        f"{name} ({value.dtype.numpy()})" for name, value in inputs.items() if value.dtype
    )
    way_out = (
        f"These inputs could be fixed: {offered}." if inputs else "It has no input that could be."
    )
    for name, given in sorted(values.items()):
        if name not in inputs:
            hint = _core.suggest(str(name), [*inputs])
            raise GraphError(f"'{name}' is not an input that can be fixed.{hint} {way_out}")
        value = inputs[name]
        if (array := _as_input(given, value)) is None:
            raise GraphError(
                f"'{name}' is {value.dtype} of shape {value.shape}, so it cannot be {given!r}. "
                + way_out
            )
        graph.inputs.remove(value)
        value.const_value, value.shape = ir.tensor(array, name=name), ir.Shape(array.shape)
        graph.register_initializer(value)
        fixed[name] = array.tolist()
    results = (value for node in graph for value in node.outputs)
    value_names = _Names([*graph.inputs, *graph.initializers.values(), *results])
    node_names = _Names(graph)
    # The nodes of a branch are put after their `If`, and so are visited too.
    for node in graph:
        if (node.domain, node.op_type) == ("", "If") and node.inputs[0] is not None:
            condition = value_of(node.inputs[0], dict(model.opset_imports))
            if condition is not None and condition.size == 1:
                taken = "then_branch" if condition.item() else "else_branch"
                _open(graph, node, taken, value_names, node_names)
    for name, weight in list(graph.initializers.items()):
        if not (weight.uses() or weight.is_graph_output() or weight.is_graph_input()):
            del graph.initializers[name]
    return fixed


def _may_be_fixed(value: ir.Value) -> bool:
    """Flags and counts may be, and other tensors of a small, known size."""
    if value.const_value is not None or not isinstance(value.type, ir.TensorType):
        return False
    extents = [dim if isinstance(dim, int) else 1 for dim in value.shape or ()]
    is_open = any(not isinstance(dim, int) for dim in value.shape or ())
    is_small = np.prod(extents) <= _MOST_ELEMENTS and not (is_open and len(extents) > 1)
    return bool(is_small) and value.type.dtype.numpy().kind in "biuf"


def _as_input(given: Any, value: ir.Value) -> NDArray[Any] | None:
    dtype = (value.dtype or ir.DataType.FLOAT).numpy()
    try:
        array = np.asarray(given)
    except ValueError:
        return None
    kinds = {"b": "b", "f": "iuf"}.get(dtype.kind, "iu")
    if array.dtype.kind not in kinds or not np.isfinite(array).all():
        return None
    if dtype.kind != "f" and not np.array_equal(array, array.astype(dtype)):
        return None
    if value.shape is None:
        return array.astype(dtype)
    # Accept a scalar where the input has one element.
    array = array.reshape([1] * len(value.shape)) if array.size == 1 else array
    pairs = zip(value.shape, array.shape, strict=False)
    fits = len(value.shape) == array.ndim and all(a == b for a, b in pairs if isinstance(a, int))
    return array.astype(dtype) if fits else None


def _open(
    graph: ir.Graph, node: ir.Node, taken: str, value_names: "_Names", node_names: "_Names"
) -> None:
    branches = {name: attribute.as_graph() for name, attribute in node.attributes.items()}
    branch = branches.pop(taken)
    for other in branches.values():
        for dropped in ir.traversal.RecursiveGraphIterator(other):
            for at in range(len(dropped.inputs)):
                dropped.replace_input_with(at, None)
        other.outputs.clear()
    nodes, weights, results = list(branch), list(branch.initializers.values()), list(branch.outputs)
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    value_names.admit([*weights, *(value for inner in nodes for value in inner.outputs)])
    node_names.admit(nodes)
    for weight in weights:
        graph.register_initializer(weight)
    own = {value for inner in nodes for value in inner.outputs}
    for outer, inner in zip(node.outputs, results, strict=True):
        if inner not in own:
            nodes.append(ir.node("Identity", [inner]))
            inner = nodes[-1].outputs[0]
        own.discard(inner)
        value_names.used.discard(inner.name)
        inner.name, inner.type, inner.shape = outer.name, outer.type or inner.type, outer.shape
        outer.replace_all_uses_with(inner, replace_graph_outputs=True)
    graph.insert_after(node, nodes)
    graph.remove(node, safe=True)
    node_names.used.discard(node.name)


class _Names:
    """The names in use in the model's own scope. A branch has its own, and so may reuse them."""

    def __init__(self, holders: Iterable[ir.Value | ir.Node]) -> None:
        self.used = {holder.name for holder in holders}
        self._suffixes = Counter[str]()

    def admit(self, newcomers: Iterable[ir.Value | ir.Node]) -> None:
        for newcomer in newcomers:
            name = stem = newcomer.name or ""
            while name and name in self.used:
                self._suffixes[stem] += 1
                name = f"{stem}_{self._suffixes[stem]}"
            newcomer.name = name or newcomer.name
            self.used.add(name)
