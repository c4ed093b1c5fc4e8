"""An exported program, as what runs it sees it: what it stores, and how it is called."""

import inspect
import warnings
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_unflatten

from tensorlogic.errors import GraphError, ShapeError
from tensorlogic.pytorch.stage import Name
from tensorlogic.pytorch.tracing import Args, Kwargs, as_tuple, export


def functional(model: torch.nn.Module, args: Args, kwargs: Kwargs) -> ExportedProgram:
    """Without mutation, a tensor can be copied at a cut and its views need not follow."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program: ExportedProgram = export(model, args, kwargs).run_decompositions({})
    return program


def stored_in(program: ExportedProgram, function: str) -> dict[Node, Any]:
    """The weights, constants and bodies, by the node that names them."""
    values = {**program.constants, **program.state_dict}
    specs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    stored: dict[Node, Any] = {
        n: values[s.target] for n, s in specs if s.kind != InputKind.USER_INPUT and s.target
    }
    if any(value.is_meta for value in stored.values()):
        raise GraphError(
            f"{function} needs real weights. For a meta model, use device_map or split_spec."
        )
    bodies = program.graph.find_nodes(op="get_attr")
    return stored | {node: getattr(program.graph_module, node.target) for node in bodies}


def needed_calls(program: ExportedProgram) -> list[Node]:
    """Those on which the outputs depend, in order."""
    needed = {program.graph.output_node()}
    for node in reversed(program.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    return [node for node in program.graph.nodes if node in needed and node.op == "call_function"]


class Signature:
    """Takes arguments as the model does, and gives results in the model's structure."""

    def __init__(
        self, program: ExportedProgram, model: torch.nn.Module, args: Args, kwargs: Kwargs
    ) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        example = self._by_name(as_tuple(args), dict(kwargs or {}))
        self._keys, self._example = list(example), [*map(_form, tree_leaves([*example.values()]))]
        signature = program.graph_signature
        self._inputs = [s.arg.name for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        placeholders = {
            spec.target or spec.arg.name: spec.arg.name for spec in signature.input_specs
        }
        # `updates` has the name of the new value of each buffer or input that is changed.
        self.outputs, self.updates, self._structure = [], {}, program.call_spec.out_spec
        for spec, value in zip(
            signature.output_specs, program.graph.output_node().args[0], strict=True
        ):
            if spec.kind == OutputKind.USER_OUTPUT:
                self.outputs.append(Name(value.name) if isinstance(value, Node) else value)
            elif spec.target in placeholders:
                self.updates[placeholders[spec.target]] = value.name

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        keys = [*self._positional, *range(len(args))]
        return dict(zip(keys, args, strict=False)) | kwargs

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = self._by_name(args, kwargs)
        if given.keys() != set(self._keys):
            raise GraphError(f"The model was split for the arguments {self._keys}, not {[*given]}.")
        leaves = tree_leaves([given[key] for key in self._keys])
        if (forms := [*map(_form, leaves)]) != self._example:
            raise ShapeError(
                f"The model was split for {self._example}, not {forms}. Split it again."
            )
        return dict(zip(self._inputs, leaves, strict=True))

    def results(self, values: dict[str, Any]) -> Any:
        leaves = [values[output] if isinstance(output, Name) else output for output in self.outputs]
        return tree_unflatten(leaves, self._structure)


def _form(leaf: Any) -> Any:
    """What the trace depends on."""
    return (tuple(leaf.shape), leaf.dtype) if hasattr(leaf, "shape") else leaf
