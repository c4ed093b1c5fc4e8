"""Memory on one device: what is live when, an order that needs less, and offsets in an arena."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic._numbers import IntArray, amount, frozen, integers
from tensorlogic.errors import GraphError, ShapeError
from tensorlogic.graph import Graph, require_graph


class MemoryAnalysis:
    """The result of `analyze_memory`. A step is a position in `order`."""

    def __init__(self, graph: Graph, order: IntArray | None) -> None:
        self._graph = graph._snapshot()
        native = _core.Liveness(graph._native, order)
        # Weights (with constants and resident bytes) and inputs are live throughout.
        self.weight_bytes, self.input_bytes = native.weight_bytes, native.input_bytes
        self.peak_bytes, self.total_bytes = native.peak_bytes, native.total_bytes
        # The peak of everything else, which is what a run allocates.
        self.activation_bytes = self.peak_bytes - self.weight_bytes - self.input_bytes
        # Per step.
        self.order, self.live_bytes = frozen(native.order), frozen(native.live_bytes)
        # Per tensor. A view adds no bytes, and keeps its base alive. Both steps are inclusive.
        self.nbytes = frozen(native.nbytes)
        self.first_step, self.last_step = frozen(native.first_step), frozen(native.last_step)

    @cached_property
    def lower_bound(self) -> int:
        """No order has a lower peak. Reading this runs the search of `memory_order`."""
        return _core.memory_order(self._graph._native, 1.0).lower_bound

    def peak_nodes(self) -> IntArray:
        """The nodes at which the peak is reached, in order."""
        return np.compress(self.live_bytes == self.peak_bytes, self.order)

    def live_at_peak(self) -> IntArray:
        """The indices of the tensors that take memory at the first such node, largest first."""
        step = self.live_bytes.argmax() if len(self.order) else 0
        live = np.flatnonzero(
            (self.first_step <= step) & (step <= self.last_step) & (self.nbytes > 0)
        )
        return live[np.argsort(-self.nbytes[live], kind="stable")]

    def __repr__(self) -> str:
        return f"<MemoryAnalysis with a peak of {text.size(self.peak_bytes)}>"


def analyze_memory(graph: Graph, *, order: ArrayLike | None = None) -> MemoryAnalysis:
    """Live ranges and the peak, stepping through `order` or else the canonical order.

    >>> chain = Graph.from_edges([0, 1], [1, 2], nbytes=[10, 20, 5])
    >>> analyze_memory(chain).live_bytes.tolist()
    [10, 30, 25]
    """
    return MemoryAnalysis(_sized(graph), None if order is None else integers(order, "The order"))


def memory_order(graph: Graph) -> IntArray:
    """An order with a low peak: never above the canonical one, and optimal on narrow graphs.

    >>> two_chains = Graph.from_edges([0, 1], [2, 3], nbytes=[8, 8, 1, 1])
    >>> memory_order(two_chains).tolist()
    [0, 2, 1, 3]
    """
    return _core.memory_order(_sized(graph)._native, 1.0).order


def _sized(graph: Graph) -> Graph:
    if unknown := require_graph(graph)._native.unknown():
        names = text.some([f"'{name}'" for name in unknown[:3]] + unknown[3:])
        raise ShapeError(f"The size of {names} is unknown. Give the shapes or dimensions.")
    return graph


@dataclass(frozen=True, slots=True, eq=False)
class Allocation:
    """An offset for each buffer. No layout has an arena below `lower_bound`."""

    offsets: IntArray
    arena_bytes: int
    lower_bound: int


@dataclass(frozen=True, slots=True, eq=False)
class Arena(Allocation):
    """One device's activations under a plan. `offsets` go with the tensor indices in `tensors`."""

    tensors: IntArray


def allocate(
    start: ArrayLike,
    stop: ArrayLike,
    nbytes: ArrayLike,
    *,
    capacity: int | None = None,
    alignment: int = 1,
) -> Allocation:
    """Offsets in one arena for buffers that are live from `start` up to, not including, `stop`.

    With a `capacity`, the search ends as soon as the arena fits, or raises `DoesNotFitError`.

    >>> allocate([0, 1, 2], [2, 3, 4], [8, 4, 8]).offsets.tolist()
    [0, 8, 0]
    """
    columns = [integers(start, "start"), integers(stop, "stop"), integers(nbytes, "nbytes")]
    if len({*map(len, columns)}) > 1:
        raise GraphError(f"start, stop and nbytes must match in length: {[*map(len, columns)]}.")
    limit = None if capacity is None else amount(capacity, "The capacity")
    arena = _core.allocate(columns, limit, amount(alignment, "The alignment"))
    return Allocation(arena.offsets, arena.arena_bytes, arena.lower_bound)
