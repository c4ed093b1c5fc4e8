"""One rank's steps under a plan. Every rank walks the whole program, and keeps what is its own.

A plan of whole operations is the case in which each group has one rank. All ranks meet each
exchange at the same point of the walk, so none waits for another that is waiting too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from tensorlogic._core import Layout
from tensorlogic._layouts import WHOLE
from tensorlogic.planning import Plan
from tensorlogic.pytorch.calling import needed_calls, stored_in
from tensorlogic.pytorch.importer.convert import Converter
from tensorlogic.pytorch.importer.work import concrete
from tensorlogic.pytorch.sharding import ranks
from tensorlogic.pytorch.sharding.slices import on_slices


@dataclass
class _Read:
    """An argument that is looked up, and brought into the layout that its reader needs."""

    name: str
    convert: Callable[[Any], Any] = lambda value: value


class Step(NamedTuple):
    result: str
    reads: list[str]
    function: Callable[..., Any]
    args: Any = ()
    kwargs: Any = None

    def run(self, values: dict[str, Any], device: torch.device) -> Any:
        def resolve(arg: Any) -> Any:
            if isinstance(arg, _Read):
                return arg.convert(values[arg.name])
            # The trace hard-codes the device that it was recorded on.
            return device if isinstance(arg, torch.device) else arg

        args, kwargs = map_aggregate((self.args, self.kwargs or {}), resolve)
        return self.function(*args, **kwargs)


class Stored(NamedTuple):
    """A weight, a constant or a body, and this rank's part of it."""

    value: Any
    layout: Layout
    rank: int


def _shape(node: Node) -> tuple[int, ...] | None:
    value = node.meta.get("val")
    return concrete(value.shape) if isinstance(value, torch.Tensor) else None


class Script:
    def __init__(
        self,
        program: ExportedProgram,
        traced: Converter,
        plan: Plan,
        positions: Sequence[int],
        device: torch.device,
    ) -> None:
        """`positions` has each rank's place in the plan's cluster."""
        self.steps: list[Step] = []
        self.stored: dict[str, Stored] = {}
        self._plan, self._traced, self._device = plan._native, traced, device
        self._weights, self._me = stored_in(program, "shard"), dist.get_rank()
        self._index = {node: at for at, node in enumerate(traced.sources)}
        stages = self._plan.stages()
        members = [tuple(map(positions.index, devices)) for devices, _ in stages]
        groups = {own: ranks.Group(own) for own in dict.fromkeys(members)}
        self._groups = [groups[own] for own in members]
        stage_of = {node: at for at, (_, nodes) in enumerate(stages) for node in nodes.tolist()}
        # The ranks that have each value, and the stage that made it.
        self._holders: dict[Node, set[int]] = {}
        self._makers: dict[Node, int] = {}
        for node in needed_calls(program):
            at = self._index.get(node.all_input_nodes[0] if node.target is getitem else node)
            if at is not None and traced.graph.node(at).outputs[0].kind == "activation":
                self._makers[node] = stage_of[at]
                self._call(node, stage_of[at])
        self._finish(program)

    def _finish(self, program: ExportedProgram) -> None:
        """Every rank gets the outputs. A changed buffer goes to the ranks that hold it."""
        signature, everyone = program.graph_signature, range(dist.get_world_size())
        inputs = zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
        buffers = {spec.target: node for spec, node in inputs if spec.target}
        outputs: Any = program.graph.output_node().args[0]
        for spec, node in zip(signature.output_specs, outputs, strict=True):
            if not isinstance(node, Node) or self._is_input(node):
                continue
            stage = self._makers.get(node, len(self._groups) - 1)
            self._bring(node, stage)
            state = buffers.get(spec.target or "")
            self._send(node, stage, sorted(self._holders.get(state, ())) if state else everyone)

    def _is_input(self, node: Node) -> bool:
        return node.op == "placeholder" and node not in self._weights

    def _held(self, node: Node, stage: int) -> Layout:
        tensor = self._traced.values.get(node)
        return self._plan.held(stage, tensor) if isinstance(tensor, int) else WHOLE

    def _bring(self, node: Node, stage: int) -> None:
        """Views of weights and plain numbers are worked out wherever they are needed."""
        group = self._groups[stage]
        if self._is_input(node) or self._holders.get(node, set()).issuperset(group.ranks):
            return
        if node in self._makers:
            self._send(node, self._makers[node], group.ranks)
        elif node not in self._weights:
            self._call(node, stage)
        else:
            self._holders.setdefault(node, set()).update(group.ranks)
            if group.rank >= 0:
                held = self._held(node, stage)
                self.stored[node.name] = Stored(self._weights[node], held, group.rank)

    def _send(self, node: Node, stage: int, wanted: Sequence[int]) -> None:
        senders, name, shape = self._groups[stage].ranks, node.name, _shape(node)
        for at, rank in enumerate(r for r in wanted if r not in self._holders[node]):
            source = senders[at % len(senders)]
            if self._me == source:
                send = partial(ranks.send, shape=shape, rank=rank)
                self.steps.append(Step("", [name], send, (_Read(name),)))
            elif self._me == rank:
                receive = partial(ranks.receive, node.meta.get("val"), shape, source, self._device)
                self.steps.append(Step(name, [], receive))
        self._holders[node].update(wanted)

    def _call(self, node: Node, stage: int) -> None:
        group = self._groups[stage]
        for read in node.all_input_nodes:
            self._bring(read, stage)
        self._holders.setdefault(node, set()).update(group.ranks)
        if group.rank < 0:
            return
        layouts = self._plan.layouts(stage, self._index[node]) if node in self._index else []
        needs = iter(layouts)

        def converter(value: Node, held: Layout, need: Layout) -> Callable[[Any], Any]:
            return partial(group.convert, shape=_shape(value) or (), held=held, need=need)

        def argument(read: Node) -> Any:
            is_tensor = isinstance(read.meta.get("val"), torch.Tensor)
            need, held = next(needs, WHOLE) if is_tensor else WHOLE, self._held(read, stage)
            return _Read(read.name, converter(read, held, need))

        args, kwargs = map_arg((node.args, node.kwargs), argument)
        name, reads = node.name, [read.name for read in node.all_input_nodes]
        self.steps.append(Step(name, reads, on_slices(node, layouts, group.rank), args, kwargs))
        made, held = self._made(node, stage), self._held(node, stage)
        if made != held:
            self.steps.append(Step(name, [name], converter(node, made, held), (_Read(name),)))

    def _made(self, node: Node, stage: int) -> Layout:
        """An operator that gives several tensors leaves them as they are until each is picked."""
        tensor = self._traced.values.get(node)
        if (
            not isinstance(tensor, int)
            or (maker := self._traced.graph._native.tensor(tensor).producer) is None
        ):
            return WHOLE
        own = self._traced.graph._native.node(maker)
        return self._plan.layouts(stage, maker)[len(own.operands) + own.results.index(tensor)]
