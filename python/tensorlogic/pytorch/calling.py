"""An exported program, as what runs it sees it: what it stores, and how it is called."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from tensorlogic.errors import GraphError, ShapeError
from tensorlogic.pytorch.importer.work import storage_id, tensors_of
from tensorlogic.pytorch.stage import Name
from tensorlogic.pytorch.strides import Strides

KEY_ORDER = "the order of its inputs' keys"
IDENTITY = "which inputs are the same tensor"
STRIDES = "its inputs' strides"
GRADIENTS = "grad mode and which inputs require grad"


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


class Arguments:
    """One call's arguments, with each leaf under its path, such as `batch['ids']`."""

    def __init__(
        self, parameters: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.parameters, self.args, self.kwargs = parameters, args, kwargs
        positional = [name for name in self.parameters if not name.startswith("*")]
        names = [*positional, *(f"args[{at}]" for at in range(len(args)))]
        values = dict([*zip(names, args, strict=False), *kwargs.items()])
        paths = {
            name: {name + keystr(path): leaf for path, leaf in tree_flatten_with_path(value)[0]}
            for name, value in values.items()
        }
        self.containers = {c for name, value in values.items() for c in _containers(name, value)}
        self.leaves = {path: leaf for own in paths.values() for path, leaf in own.items()}
        # The model can see the order within containers and **kwargs, but not of named parameters.
        named = [name for name in (name.lstrip("*") for name in self.parameters) if name in paths]
        self.order = [path for name in dict.fromkeys([*named, *paths]) for path in paths[name]]
        self.tensors = {p: leaf for p, leaf in self.leaves.items() if torch.is_tensor(leaf)}
        self.grad_enabled = torch.is_grad_enabled()

    def traits(self) -> dict[str, Any]:
        """What Python code can branch on beside shapes and values, in the words of an error."""
        paths = sorted(self.tensors)
        first = {id(self.tensors[path]): path for path in reversed(paths)}
        return {
            KEY_ORDER: self.order,
            IDENTITY: {p: same for p in paths if (same := first[id(self.tensors[p])]) != p},
            STRIDES: {path: self.tensors[path].stride() for path in paths},
            GRADIENTS: {
                "grad_enabled": self.grad_enabled,
                "requires_grad": [path for path in paths if self.tensors[path].requires_grad],
            },
        }


def _containers(path: str, tree: Any) -> Iterator[str]:
    """The path and type of each container, even an empty one."""
    children = tree_flatten_with_path(tree, is_leaf=lambda value: value is not tree)[0]
    if all(key for key, _ in children):
        yield f"{path}: {type(tree).__name__}"
        for key, child in children:
            yield from _containers(path + keystr(key), child)


def parameters_of(model: torch.nn.Module) -> list[str]:
    """Their names, with a star before those that take only a keyword."""
    parameters = inspect.signature(model.forward).parameters.values()
    return [
        f"*{p.name}" if p.kind == p.KEYWORD_ONLY else p.name
        for p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


class Signature:
    """Takes arguments as the model does, and gives results in the model's structure."""

    def __init__(
        self,
        program: ExportedProgram,
        example: Arguments,
        depends_on: list[str],
        layouts: dict[str, Strides],
    ) -> None:
        """`layouts` has those that inputs must have, by path. An offset of -1 stands for any."""
        self._parameters, self._containers = example.parameters, example.containers
        self._traits = {name: example.traits()[name] for name in depends_on}
        self._forms = {path: _form(leaf) for path, leaf in example.leaves.items()}
        self._layouts = layouts
        signature = program.graph_signature
        inputs = [s.arg.name for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        self._placeholders = dict(zip(example.leaves, inputs, strict=True))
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

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Each input by its placeholder, if the trace holds for them."""
        given = Arguments(self._parameters, args, kwargs)
        if given.leaves.keys() != self._forms.keys():
            raise GraphError(
                f"The model was split for the inputs {_listed(self._forms)}, not "
                f"{_listed(given.leaves)}."
            )
        if given.containers != self._containers:
            raise GraphError(
                f"The model was split for the containers {_listed(sorted(self._containers))}, not "
                f"{_listed(sorted(given.containers))}. Give the same ones, or split it again."
            )
        for path, leaf in given.leaves.items():
            if _form(leaf) != self._forms[path]:
                raise ShapeError(
                    f"The model was split for {path} = {self._forms[path]}, not {_form(leaf)}. "
                    "Split it again."
                )
        for name in KEY_ORDER, IDENTITY, STRIDES:
            self.require_trait(name, args, kwargs)
        for path, traced in self._layouts.items():
            own = Strides.of(given.leaves[path])
            if own.strides != traced.strides or traced.offset not in (-1, own.offset):
                raise ShapeError(
                    f"The model reads strides, and {path} lies in memory unlike its example. "
                    "Give both as .clone(memory_format=torch.contiguous_format)."
                )
        if self.updates:
            self._require_unshared(given.tensors)
        return {self._placeholders[path]: leaf for path, leaf in given.leaves.items()}

    def require_trait(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in self._traits:
            given = Arguments(self._parameters, args, kwargs).traits()[name]
            if given != self._traits[name]:
                raise GraphError(
                    f"The model's code depends on {name}. It was split for {self._traits[name]}, "
                    f"not {given}. Call it as the example was given, or split it for this call."
                )

    def _require_unshared(self, tensors: dict[str, torch.Tensor]) -> None:
        """The trace does not pass a change of one input on to another that shares its memory."""
        for changed in (path for path in tensors if self._placeholders[path] in self.updates):
            for other in (path for path in tensors if path != changed):
                if _overlap(tensors[changed], tensors[other]):
                    raise GraphError(
                        f"The model changes {changed} in place, which shares memory with {other}. "
                        "Pass a clone of one of them."
                    )

    def finish(self, values: dict[str, Any], copies: dict[str, list[Any]]) -> Any:
        """Writes each update into its `copies`, and gives the outputs in the model's structure."""
        changed = {storage_id(tensor) for tensor in tensors_of(copies)}

        def preserved(name: str) -> Any:
            """A result may be a view of what is about to be overwritten."""
            is_at_risk = any(storage_id(tensor) in changed for tensor in tensors_of(values[name]))
            return values[name].clone() if is_at_risk else values[name]

        leaves = [preserved(leaf) if isinstance(leaf, Name) else leaf for leaf in self.outputs]
        updated = {name: preserved(self.updates[name]) for name in copies}
        with torch.no_grad():
            for name, new in updated.items():
                for old in tensors_of(copies[name]):
                    old.copy_(new)
        return tree_unflatten(leaves, self._structure)


def _form(leaf: Any) -> str:
    """What the trace depends on."""
    return f"{tuple(leaf.shape)} of {leaf.dtype}" if torch.is_tensor(leaf) else repr(leaf)


def _listed(paths: Iterable[str]) -> str:
    return f"({', '.join(paths)})"


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = (
        (t.storage_offset() * t.itemsize, Strides.of(t).end * t.itemsize) for t in (a, b)
    )
    return storage_id(a) == storage_id(b) and a_start < b_end and b_start < a_end


class TracedModule(torch.nn.Module):
    """Dropout and batch norm are part of the trace, so its mode cannot change."""

    _signature: Signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Only here is the caller's grad mode known, since `forward` may turn gradients off.
        self._signature.require_trait(GRADIENTS, args, kwargs)
        return super().__call__(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if mode != self.training:
            call = "train" if mode else "eval"
            raise GraphError(
                f"{call}() cannot change a trace, whose dropout and batch norm stay as they were. "
                f"Call {call}() on the model, and then split or shard it."
            )
        return self
