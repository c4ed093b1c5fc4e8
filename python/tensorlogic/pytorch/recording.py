"""A program for a model that `torch.export` cannot trace, from one pass without its weights.

Vision-language models size their tensors by the values of integer inputs, such as an image's grid.
The pass keeps those values, so its operators are those that this example really calls. That serves
for planning, but not for running on other inputs.
"""

from operator import getitem
from typing import Any

import torch
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument
from torch.fx import Graph, Node
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.importer.convert import RecordedProgram
from tensorlogic.pytorch.importer.work import name_of, tensors_of
from tensorlogic.pytorch.meta_execution import map_arguments
from tensorlogic.pytorch.recorder import Call, Operand, Recorder


def record_program(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], backend: Backend
) -> RecordedProgram:
    """Raises whatever the model does when it is run without weights."""
    recorder = Recorder(model, backend)
    with recorder.recording((args, kwargs)) as (args, kwargs), torch.inference_mode():
        weights = {name: recorder.operand(tensor) for name, tensor in tensors_in(model).items()}
        leaves = tree_flatten_with_path({"args": args, **kwargs})[0]
        inputs = {
            keystr(at): recorder.operand(v) for at, v in leaves if isinstance(v, torch.Tensor)
        }
        outputs = [*map(recorder.operand, tensors_of(model(*args, **kwargs)))]
    builder = _GraphBuilder()
    for kind, sources in (InputKind.PARAMETER, weights), (InputKind.USER_INPUT, inputs):
        for name, operand in sources.items():
            builder.add_source(name, kind, operand)
    for call in recorder.calls:
        if call.results:
            builder.add_call(call)
    builder.graph.output([*map(builder.node_of, outputs)])
    signature = ExportGraphSignature(builder.specs, [])
    return RecordedProgram(builder.graph, signature, tensors_in(model), {})


class _GraphBuilder:
    def __init__(self) -> None:
        self.graph, self.specs = Graph(), list[InputSpec]()
        # By storage, the node that last produced each view of it.
        self._nodes: dict[int, dict[Operand, Node]] = {}

    def add_source(self, name: str, kind: InputKind, operand: Operand) -> Node:
        node = self.graph.create_node("placeholder", "source", name=name.strip("[']"))
        self.specs.append(InputSpec(kind, TensorArgument(node.name), name))
        self._set_result(node, operand)
        return node

    def add_call(self, call: Call) -> None:
        args, kwargs = map_arguments(self.node_of, call.arguments)
        name = name_of(call.operator)
        node = self.graph.create_node("call_function", call.operator, args, kwargs, name=name)
        node.meta["nn_module_stack"] = {
            f"{path}@{start}": (path, type(module)) for path, module, start in call.modules
        }
        if isinstance(call.returned, Operand):
            self._set_result(node, call.returned)
            return
        node.meta["val"] = tree_map_only(Operand, Operand.empty, call.returned)
        for at, item in enumerate(call.returned):
            if isinstance(item, Operand):
                self._set_result(self.graph.call_function(getitem, (node, at)), item)

    def node_of(self, value: Any) -> Any:
        """The node that produced an operand. Any other argument is returned as it is."""
        if not isinstance(value, Operand):
            return value
        if not (views := self._nodes.get(value.storage)):
            return self.add_source("constant", InputKind.CONSTANT_TENSOR, value)
        return views.get(value) or next(reversed(views.values()))

    def _set_result(self, node: Node, operand: Operand) -> None:
        node.meta["val"] = operand.empty()
        self._nodes.setdefault(operand.storage, {})[operand] = node
