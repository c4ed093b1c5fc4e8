"""One micro-batch's forward and backward pass, cut into blocks; and the optimizer's step.

A block is one call of a layer, or the code between two. A layer that is just like an earlier one,
its template, is skipped: it returns its input, and the core takes it to cost what the template did.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from tensorlogic._records import Execution
from tensorlogic.devices import Cluster
from tensorlogic.graph import Graph
from tensorlogic.planning import evaluate
from tensorlogic.pytorch.importer.convert import dtype_name
from tensorlogic.pytorch.importer.work import is_mutable, tensors_of
from tensorlogic.pytorch.meta_execution import map_arguments
from tensorlogic.pytorch.pricing import Pricer
from tensorlogic.pytorch.recorder import Call
from tensorlogic.training.weightless import ACCUMULATING, AutogradRecorder

# CUDA's caching allocator rounds each size up to this.
_GPU_ALIGNMENT = 512


class Allocation(NamedTuple):
    """`rust/core/src/workload/training/recording.rs` describes the fields."""

    nbytes: int
    first: int
    last: int | None
    owner: int | None
    is_shared: bool
    accumulated_by: int | None


@dataclass
class Block:
    layer: int | None
    template: int
    # The first call of its forward pass, and the first autograd node that this made.
    start: int
    first_node: int
    # A storage is given by its allocation's number in the recorder.
    argument_storages: set[int | None] = field(default_factory=set)
    # The storage of its result, if the result is a view.
    view_storage: int | None = None
    # The block of the first layer in the same list of modules.
    first_of_list: int = 0
    forward: range = range(0)
    backward: range = range(0)


class Layer(NamedTuple):
    path: str
    module: torch.nn.Module
    # Equal for layers that are alike. `None` for one that must run, and is no other's template.
    kind: object | None


class BlockReader:
    """Watches the layers during a pass, and skips those that have a template."""

    def __init__(self, recorder: AutogradRecorder, layers: Sequence[Layer]) -> None:
        self._recorder, self._layers, self._depth = recorder, layers, 0
        self.blocks: list[Block] = []
        # By kind and arguments: the block that ran, and which arguments it returned.
        self._templates: dict[object, tuple[int, list[object] | None]] = {}
        self._first_of_list: dict[str, int] = {}
        self._begin(None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        forwards = [layer.module.forward for layer in self._layers]
        for index, (layer, forward) in enumerate(zip(self._layers, forwards, strict=True)):
            layer.module.forward = partial(self._run_layer, index, forward)
        try:
            yield
        finally:
            for layer, forward in zip(self._layers, forwards, strict=True):
                layer.module.forward = forward

    def _begin(self, layer: int | None) -> Block:
        node = torch._C._autograd._get_sequence_nr()
        self.blocks.append(Block(layer, len(self.blocks), len(self._recorder.calls), node))
        return self.blocks[-1]

    def _run_layer(self, index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth:
            return forward(*args, **kwargs)
        given = dict[object, Any]([*enumerate(args), *kwargs.items()])
        hidden, block = next(iter(given.values()), None), self._begin(index)
        key = self._layers[index].kind, repr(map_arguments(_described, (args, kwargs)))
        parent = self._layers[index].path.rpartition(".")[0]
        block.first_of_list = self._first_of_list.setdefault(parent, block.template)
        self._depth += 1
        try:
            if key in self._templates:
                block.template, others = self._templates[key]
                block.argument_storages = {
                    *map(self._recorder.storage_of, tensors_of([*given.values()][1:]))
                }
                return hidden if others is None else (hidden, *map(given.get, others))
            block.argument_storages = {*map(self._recorder.storage_of, tensors_of(given))}
            result = forward(*args, **kwargs)
            first, *rest = result if type(result) is tuple and result else [result]
            if isinstance(first, torch.Tensor) and first._is_view():
                block.view_storage = self._recorder.storage_of(first)
            places = {id(value): name for name, value in given.items()} | {id(None): None}
            is_alike = isinstance(first, torch.Tensor) and _described(first) == _described(hidden)
            if key[0] is not None and is_alike and all(id(value) in places for value in rest):
                others = None if first is result else [places[id(value)] for value in rest]
                self._templates[key] = block.template, others
            return result
        finally:
            self._depth -= 1
            self._begin(None)

    def finish(self, backward_start: int) -> None:
        """The backward pass began at call `backward_start`. Autograd runs the latest node first."""
        nodes, at, forward_end = self._recorder.nodes, backward_start, backward_start
        for block in reversed(self.blocks):
            block.forward, forward_end, start = range(block.start, forward_end), block.start, at
            is_first = block is self.blocks[0]
            while at < len(nodes) and (is_first or nodes[at] >= block.first_node):
                at += 1
            block.backward = range(start, at)


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.requires_grad
    return value if isinstance(value, bool | int | float | str | None) else type(value)


def writes_to_view(calls: Sequence[Call], blocks: Sequence[Block]) -> bool:
    """Whether a view that a layer returned is changed in place before the next layer has run."""
    for at, block in enumerate(blocks):
        later = (calls[call] for own in blocks[at + 1 : at + 3] for call in own.forward)
        written = (call.operands[0].storage for call in later if is_mutable(call.operator))
        if block.view_storage is not None and block.view_storage in written:
            return True
    return False


def allocations_of(
    recorder: AutogradRecorder, blocks: Sequence[Block], gradients: Mapping[int | None, int]
) -> dict[int, Allocation]:
    """`gradients` maps each gradient's storage to the number of calls before it was accumulated."""
    producer = {call: at for at, own in enumerate(blocks) for call in own.forward}
    readers = defaultdict[int | None, list[int]](list)
    for at, block in enumerate(blocks):
        for number in block.argument_storages:
            readers[number].append(at)
    alignment, found = 1 if recorder._backend.is_cpu else _GPU_ALIGNMENT, {}
    for number, own in recorder.allocations.items():
        owner, is_shared = producer.get(own.first), len(readers[number]) > 1
        if readers[number]:
            owner = blocks[readers[number][0]].first_of_list if is_shared else readers[number][0]
        accumulated_by = gradients.get(number)
        if accumulated_by is not None and recorder.nodes[own.first] == ACCUMULATING:
            # It is a copy, made to give the gradient its parameter's layout.
            accumulated_by = own.first
        nbytes = -(-own.nbytes // alignment) * alignment
        found[number] = Allocation(nbytes, own.first, own.last, owner, is_shared, accumulated_by)
    return found


class Kernels:
    """Consecutive calls as a graph, which the core times on any device."""

    def __init__(self, calls: Sequence[Call], pricer: Pricer) -> None:
        self._graph = Graph()
        native = self._graph._native
        for call in calls:
            if (detail := pricer.detail(call)) is not None:
                first = (call.results or call.operands)[0]
                dtype = dtype_name(first.dtype)
                made = native.add_tensor(None, "activation", dtype=dtype, shape=[*first.shape])
                native.add_task(None, [], detail._replace(dtype=dtype), results=[made])
        native.set_execution(Execution("eager"))

    def time_ns(self, cluster: Cluster, device: int) -> int:
        count = self._graph.num_nodes
        return evaluate(self._graph, cluster, [device] * count).latency_ns if count else 0
