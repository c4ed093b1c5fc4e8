"""One stage: a list of operator calls, and the weights that they read.

It holds names and plain values, not a traced graph, so it pickles and follows `.to(device)`.
"""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from tensorlogic.pytorch.strides import for_any_strides


class Name(str):
    """An argument that is the value of this name."""

    __slots__ = ()


class _Call(NamedTuple):
    result: str
    # A name within `torch.ops`, or a plain function.
    target: str | Callable[..., Any]
    args: Any
    kwargs: Any
    # The values that nothing reads afterwards.
    dead: list[str]


@cache
def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _plain(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return [*map(_plain, arg)]
    return Name(arg.name) if isinstance(arg, Node) else arg


def _target(node: Node) -> Any:
    if (replacement := for_any_strides(node)) is not None:
        return replacement
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return f"higher_order.{node.target.__name__}"
    return str(node.target) if isinstance(node.target, torch._ops.OpOverload) else node.target


class Stage(torch.nn.Module):
    """Takes the values named in `inputs` from any device, and returns those named in `outputs`.

    What it hands to a later stage is contiguous, and so fit to be sent.
    """

    def __init__(
        self,
        nodes: list[Node],
        inputs: list[str],
        outputs: dict[str, bool],
        held: dict[str, Any],
        device: torch.device,
    ) -> None:
        """`outputs` says of each whether a later stage reads it."""
        super().__init__()
        self.inputs, self.outputs, self._held = inputs, list(outputs), list(held)
        self._sent = [name for name, is_sent in outputs.items() if is_sent]
        self.register_buffer("_place", torch.empty(0, device=device), persistent=False)
        for name, value in held.items():
            if isinstance(value, GraphModule):
                setattr(self, name, Body(value, device))
            elif isinstance(value, torch.nn.Parameter):
                setattr(self, name, value)
            else:
                self.register_buffer(name, value)
        last = {read.name: node for node in nodes for read in node.all_input_nodes}
        self._calls = [
            _Call(
                node.name,
                _target(node),
                _plain(node.args),
                {key: _plain(arg) for key, arg in node.kwargs.items()},
                [
                    r.name
                    for r in node.all_input_nodes
                    if last[r.name] is node and r.name not in outputs
                ],
            )
            for node in nodes
        ]

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_place").device

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        device = self.device
        values = {name: getattr(self, name) for name in self._held}
        values.update(zip(self.inputs, inputs, strict=True))
        away = {name for name in self.inputs if isinstance(values[name], torch.Tensor)}

        def resolve(arg: Any) -> Any:
            if not isinstance(arg, Name):
                # The trace hard-codes the device that it was recorded on.
                return device if isinstance(arg, torch.device) else arg
            if arg in away:
                away.remove(arg)
                values[arg] = values[arg].to(device)
            return values[arg]

        for result, target, args, kwargs, dead in self._calls:
            function = _operator(target) if isinstance(target, str) else target
            values[result] = function(
                *map_aggregate(args, resolve), **map_aggregate(kwargs, resolve)
            )
            for name in dead:
                del values[name]
        for name in (name for name in self._sent if isinstance(values[name], torch.Tensor)):
            values[name] = values[name].contiguous()
        return tuple(values[name] for name in self.outputs)

    def extra_repr(self) -> str:
        return f"{len(self._calls)} operations on {self.device}"


class Body(Stage):
    """A branch of `torch.cond`, or another operator's body. It follows its holder's device."""

    def __init__(self, traced: GraphModule, device: torch.device) -> None:
        graph = traced.graph
        self._results = _plain(graph.output_node().args[0])
        super().__init__(
            [node for node in graph.nodes if node.op == "call_function"],
            [node.name for node in graph.find_nodes(op="placeholder")],
            {node.name: False for node in graph.output_node().all_input_nodes},
            {node.name: getattr(traced, node.target) for node in graph.find_nodes(op="get_attr")},
            device,
        )

    def forward(self, *inputs: Any) -> Any:
        values = dict(zip(self.outputs, super().forward(*inputs), strict=True))
        results = map_aggregate(self._results, lambda r: values[r] if isinstance(r, Name) else r)
        return tuple(results) if isinstance(results, list) else results
