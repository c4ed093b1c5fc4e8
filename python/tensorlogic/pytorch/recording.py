"""A program for a model that `torch.export` cannot trace, from one pass without its weights.

Vision-language models size their tensors by the values of integer inputs, such as an image's grid.
The pass keeps those values, so its operators are those that this example really calls. That serves
for planning, but not for running on other inputs.
"""

from operator import getitem
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import keystr, tree_flatten_with_path

from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.importer.convert import exact_identity
from tensorlogic.pytorch.importer.work import name_of, tensors_of
from tensorlogic.pytorch.memory_tracker import Watcher
from tensorlogic.pytorch.meta_execution import map_arguments


class RecordedProgram(NamedTuple):
    graph: Graph
    graph_signature: ExportGraphSignature
    state_dict: dict[str, torch.Tensor]
    constants: dict[str, torch.Tensor]


def record_program(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], on_cpu: bool
) -> RecordedProgram:
    """Raises whatever the model does when it is run without weights."""
    recorder = _Recorder(model, on_cpu)
    with recorder.watching(args, kwargs) as (args, kwargs):
        for name, tensor in tensors_in(model).items():
            recorder.add_source(name, InputKind.PARAMETER, tensor)
        for path, leaf in tree_flatten_with_path({"args": args, **kwargs})[0]:
            if isinstance(leaf, torch.Tensor):
                recorder.add_source(keystr(path), InputKind.USER_INPUT, leaf)
        outputs = tensors_of(model(*args, **kwargs))
        recorder.graph.output([*map(recorder.node_of, outputs)])
    return RecordedProgram(
        recorder.graph, ExportGraphSignature(recorder.specs, []), tensors_in(model), {}
    )


class _Recorder(Watcher):
    def __init__(self, model: torch.nn.Module, on_cpu: bool) -> None:
        super().__init__(model, on_cpu)
        self.graph, self.specs = Graph(), list[InputSpec]()
        self._paths = {module: path for path, module in model.named_modules()}
        self._stack: list[tuple[str, tuple[str, type]]] = []
        # By storage, the node that last gave each view of it. No tensor is kept alive.
        self._nodes = WeakKeyDictionary[torch.UntypedStorage, dict[Any, Node]]()

    def enter(self, module: torch.nn.Module, args: Any) -> None:
        super().enter(module, args)
        if module in self._known:
            path = self._paths[module]
            self._stack.append((f"{path}@{len(self.calls)}", (path, type(module))))

    def leave(self, module: torch.nn.Module, args: Any, result: Any) -> None:
        super().leave(module, args, result)
        if module in self._known:
            self._stack.pop()

    def add_source(self, name: str, kind: InputKind, tensor: torch.Tensor) -> Node:
        node = self.graph.create_node("placeholder", "source", name=name.strip("[']"))
        self.specs.append(InputSpec(kind, TensorArgument(node.name), name))
        self._gives(node, tensor)
        return node

    def node_of(self, tensor: torch.Tensor) -> Node:
        views = self._nodes.get(tensor.untyped_storage())
        if not views:
            return self.add_source("constant", InputKind.CONSTANT_TENSOR, tensor)
        return views.get(exact_identity(tensor)) or next(reversed(views.values()))

    def _gives(self, node: Node, tensor: torch.Tensor) -> None:
        with _disable_current_modes():  # type: ignore[no-untyped-call]
            node.meta["val"] = _likeness(tensor)
        self._nodes.setdefault(tensor.untyped_storage(), {})[exact_identity(tensor)] = node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self._depth == 0 and tensors_of(result):
            reads, named = map_arguments(
                lambda value: self.node_of(value) if isinstance(value, torch.Tensor) else value,
                (tuple(args), kwargs or {}),
            )
            node = self.graph.create_node("call_function", func, reads, named, name=name_of(func))
            node.meta["nn_module_stack"] = dict(self._stack)
            if isinstance(result, torch.Tensor):
                self._gives(node, result)
                return result
            node.meta["val"] = map_arguments(_likeness, list(result))
            for at, item in enumerate(result):
                if isinstance(item, torch.Tensor):
                    self._gives(self.graph.call_function(getitem, (node, at)), item)
        return result


def _likeness(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
