"""From an exported program to a graph: a node for each operator that gives a tensor."""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tensorlogic._records import Detail, Execution, Kernel
from tensorlogic.errors import GraphError
from tensorlogic.graph import Graph
from tensorlogic.pytorch.importer.cache import cache_bytes
from tensorlogic.pytorch.importer.rules import OperatorRules
from tensorlogic.pytorch.importer.work import (
    Work,
    concrete,
    is_mutable,
    measure_node,
    operands,
    operator_name,
    storage_id,
    tensors_of,
)

# These only switch a mode around their body, which is the last argument before its operands.
_WRAPPERS = {"wrap_with_set_grad_enabled", "wrap_with_autocast"}


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tied weights."""
    return storage_id(tensor), tensor.storage_offset(), tensor.shape


def exact_identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal only if the elements are too, unlike those of a square weight and its transpose."""
    return *identity(tensor), tensor.stride(), tensor.dtype, tensor.is_conj()


class RecordedProgram(NamedTuple):
    """The parts of an `ExportedProgram` that are converted, for a model that cannot be exported."""

    graph: torch.fx.Graph
    graph_signature: ExportGraphSignature
    state_dict: dict[str, torch.Tensor]
    constants: dict[str, torch.Tensor]


Program = ExportedProgram | RecordedProgram


def without_vmap(program: Program) -> Program:
    """Within `torch.vmap` a trace has batched tensors, whose shapes lack the mapped axes."""
    is_mapped = any("vmap_increment_nesting" in operator_name(node) for node in program.graph.nodes)
    if not (is_mapped and isinstance(program, ExportedProgram)):
        return program
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            lowered: ExportedProgram = program.run_decompositions({})
    except RuntimeError as error:
        raise GraphError(
            "PyTorch cannot trace this program again without its vmap. Give the module itself to "
            "pytorch.from_module."
        ) from error
    return lowered


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name.startswith("float8"):
        return "float8"
    is_usual = dtype.itemsize > 1 or name in ("bool", "int8", "uint8")
    return name if is_usual and name != "complex32" else f"uint{8 * dtype.itemsize}"


class Converter:
    """With a `cache_length`, each attention node keeps a KV cache for that many tokens.

    `caches` has the KV cache's recorded bytes by module, if they are known. `widened` has the
    bytes that loading adds to a parameter, by name. Weights that are equal by `tied_by` are one.
    """

    def __init__(
        self,
        program: Program,
        cache_length: int = 0,
        caches: Mapping[str, int] | None = None,
        widened: Mapping[str, int] | None = None,
        tied_by: Callable[[torch.Tensor], Hashable] = identity,
    ) -> None:
        program, self._tied_by = without_vmap(program), tied_by
        self._caches, self._widened = caches, widened or {}
        self._rules = OperatorRules(counts_expert_offsets=False)
        self._keepers: dict[str, Node] = {}
        self._program, self._works, self._cache_length = program, dict[str, Work](), cache_length
        self._causal: set[int] = set()
        self._convert(program, set())
        # Only a first conversion shows which weights are state, and which nodes keep a KV cache.
        if self.execution.writes or caches:
            self.convert_again(set())
        self.graph._native.set_execution(self.execution)
        if cache_length and not self.cache_bytes:
            raise GraphError(
                "No attention was found, so there is no cache. Leave cache_length out."
            )

    def convert_again(self, causal: set[int]) -> None:
        """These attention nodes are `causal`, though the trace gives them a mask instead."""
        self._causal = causal
        self._convert(self._program, {state for state, _ in self.execution.writes})

    def _convert(self, program: Program, states: set[int]) -> None:
        self.graph = Graph()
        # Per node of the graph: where it came from, its operands, and the module calls around it.
        self.sources: list[Node] = []
        self.reads: list[list[int]] = []
        self.calls: list[dict[str, str]] = []
        # The tensor of each parameter and buffer, by name. Per tensor, its node if it has one.
        self.weights: dict[str, int] = {}
        self.makers: list[int | None] = []
        # The tensors whose elements do not lie in one block.
        self.strided: set[int] = set()
        self.cache_bytes = 0
        self._kept = {node: (self._caches or {})[path] for path, node in self._keepers.items()}
        # What each of the program's nodes holds: a tensor, a list of them, or nothing.
        self.values: dict[Node, Any] = {}
        # Per tensor, the one whose storage it uses, and its size.
        self.owners: list[int] = []
        self.sizes: list[int | None] = []
        # Per storage, the result of its last change, and the nodes that have read it since.
        self._changed: dict[int, int] = {}
        self._readers: defaultdict[int, list[int]] = defaultdict(list)
        self._writes: list[tuple[int, int]] = []

        self._add_sources(program, states)
        self._unwidened = {
            self.weights[n]: more for n, more in self._widened.items() if n in self.weights
        }
        results = tree_leaves(self._add_body(program.graph, {}))
        self.graph._native.add_outputs([tensor for tensor in results if tensor is not None])
        # A program without mutation gives the new value of a buffer as an output.
        for spec, result in zip(program.graph_signature.output_specs, results, strict=False):
            is_made = result is not None and self.owners[result] not in self.weights.values()
            if spec.target in self.weights and is_made and self.makers[result] is not None:
                self._writes.append((self.weights[spec.target], result))
        self.execution = Execution("eager", self._writes)

    def _add_sources(self, program: Program, states: set[int]) -> None:
        stored, tied = {**program.constants, **program.state_dict}, dict[Any, int]()
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            value = node.meta.get("val")
            if not isinstance(value, torch.Tensor):
                continue
            if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER) and spec.target:
                key = self._tied_by(stored[spec.target])
                if key not in tied:
                    kind = "state" if len(self.makers) in states else "weight"
                    tied[key] = self._add_tensor(spec.target, kind, value)
                self.values[node] = self.weights[spec.target] = tied[key]
            else:
                kind = "input" if spec.kind == InputKind.USER_INPUT else "constant"
                self.values[node] = self._add_tensor(node.name, kind, value)

    def _add_tensor(
        self, name: str | None, kind: str, value: torch.Tensor, base: int | None = None
    ) -> int:
        shape = concrete(value.shape)
        size = None if shape is None else prod(shape) * value.element_size()
        if base is not None and size is not None:
            # An expanded view streams no more than its base.
            size = min(size, self.sizes[base] or size)
        tensor = self.graph._native.add_tensor(
            name, kind, dtype=dtype_name(value.dtype), shape=shape, nbytes=size, view_of=base
        )
        self.owners.append(tensor if base is None else self.owners[base])
        self.sizes.append(size)
        if shape is not None and not value.is_contiguous():
            self.strided.add(tensor)
        self.makers.append(len(self.sources) if kind == "activation" else None)
        return tensor

    def _add_body(self, body: torch.fx.Graph, around: dict[str, str]) -> Any:
        for node in body.nodes:
            if node.op == "output":
                return map_arg(node.args[0], self.values.get)
            if node.op != "call_function":
                continue
            stack = node.meta.get("nn_module_stack") or {}
            calls = around | {call: path for call, (path, _) in stack.items() if path}
            if node.target is operator.getitem:
                listed = self.values.get(node.args[0])
                self.values[node] = listed[node.args[1]] if listed else None
            elif operator_name(node) in _WRAPPERS:
                inner, *given = (arg for arg in node.args if isinstance(arg, Node))
                wrapped = getattr(body.owning_module, str(inner.target)).graph
                params = wrapped.find_nodes(op="placeholder")
                self.values.update(zip(params, map(self.values.get, given), strict=True))
                self.values[node] = self._add_body(wrapped, calls)
            elif tensors_of(node.meta.get("val")):
                self._add_node(node, calls)
        return None

    def _cache_kept(self, node: Node, calls: dict[str, str], kernel: Kernel | None) -> int:
        """The bytes of KV cache that the node keeps and reads."""
        estimate = cache_bytes(node, self._cache_length) if self._cache_length else 0
        if self._caches is None:
            return estimate
        # A module's KV cache goes with its attention, or else with its first matmul.
        for path in self._caches.keys() & calls.values():
            if estimate or (path not in self._keepers and kernel and kernel.kind == "product"):
                self._keepers[path] = node
        return self._kept.get(node, 0)

    def _add_node(self, node: Node, calls: dict[str, str]) -> None:
        work, name, value = measure_node(node, self._works), operator_name(node), node.meta["val"]
        direct = [self.values[read] for read in operands(node)]
        # A change made through one view of a storage is data for the readers of the others.
        newer = (self._changed.get(self.owners[tensor], tensor) for tensor in direct)
        reads = direct + [last for last, tensor in zip(newer, direct, strict=True) if last > tensor]
        bases = [None if at is None else direct[at] for at in work.bases]
        made = tensors_of(value)
        bases += [None] * (len(made) - len(bases))
        results = [
            self._add_tensor(None, "activation", *pair) for pair in zip(made, bases, strict=False)
        ]
        is_in_place = is_mutable(node.target) and any(base is not None for base in bases)

        price = self._rules.price(
            node.target,
            (node.args, node.kwargs),
            work,
            shapes=[concrete(read.meta["val"].shape) for read in operands(node)[:2]],
            read_bytes=[self.sizes[tensor] or 0 for tensor in direct],
            written_bytes=sum(self.sizes[tensor] or 0 for tensor in results),
            in_place=is_in_place,
            is_causal=len(self.sources) in self._causal,
        )
        cache = self._cache_kept(node, calls, price.kernel)
        traffic = sum(map(round, price.read_bytes)) + price.written_bytes + cache
        detail = Detail(
            operator=name,
            module=next(reversed(calls.values()), None),
            flops=price.flops,
            traffic_bytes=traffic if price.is_sparse or cache else None,
            resident_bytes=cache + sum(self._unwidened.pop(tensor, 0) for tensor in direct),
            role=work.role,
            einsum=work.einsum,
            in_place=is_in_place,
            kernel=price.kernel,
            factors=work.factors if reads == direct else (),
        )
        index = self.graph._native.add_task(node.name, reads, detail, results=results)
        for result, base in zip(results, bases, strict=False):
            if is_in_place and base is not None:
                earlier = self._readers.pop(self.owners[base], [])
                self.graph._native.add_dependencies(
                    [n for n in earlier if n != self.makers[base]], [index]
                )
                self._changed[self.owners[base]] = result
                if self.owners[base] in self.weights.values():
                    self._writes.append((self.owners[base], result))
        for tensor in reads if None in bases else ():
            self._readers[self.owners[tensor]].append(index)
        self.cache_bytes += cache
        self.sources.append(node)
        self.reads.append(reads)
        self.calls.append(calls)
        ids = iter(results)
        listed = [value] if isinstance(value, torch.Tensor) else value
        held = [next(ids) if isinstance(item, torch.Tensor) else None for item in listed]
        self.values[node] = held[0] if isinstance(value, torch.Tensor) else held
