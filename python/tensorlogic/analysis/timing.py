"""Timing analysis: when each node could run if devices were unlimited and transfers free."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorlogic import _core
from tensorlogic._numbers import IntArray, frozen
from tensorlogic.devices import Cluster, Device, Devices
from tensorlogic.errors import PlacementError
from tensorlogic.graph import Graph, require_graph
from tensorlogic.graph.handles import Node


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """One node's row of a `Timing`."""

    level: int
    asap: int
    alap: int
    slack: int

    @property
    def on_critical_path(self) -> bool:
        return self.slack == 0

    def mobility(self) -> int:
        """The scheduling literature's name for slack."""
        return self.slack


class Timing:
    """The result of `analyze_timing`. Arrays other than `order` are indexed by node."""

    def __init__(self, native: _core.Timing) -> None:
        self._native = native
        self.critical_path_cost = native.critical_path_cost()

    @cached_property
    def order(self) -> IntArray:
        """The canonical order: always the lowest-numbered node whose producers are done."""
        return frozen(self._native.order())

    @cached_property
    def cost(self) -> IntArray:
        return frozen(self._native.cost())

    @cached_property
    def level(self) -> IntArray:
        """0 without predecessors, else one more than their greatest level."""
        return frozen(self._native.level())

    @cached_property
    def asap(self) -> IntArray:
        """The earliest start."""
        return frozen(self._native.asap())

    @cached_property
    def alap(self) -> IntArray:
        """The latest start that does not delay the end."""
        return frozen(self._native.alap())

    @cached_property
    def slack(self) -> IntArray:
        return frozen(self.alap - self.asap)

    @property
    def critical_path_edges(self) -> int:
        return len(self.critical_path()) - 1

    def critical_path(self) -> IntArray:
        """One costliest chain. Ties go to the most nodes, then to the smallest indices."""
        return self._native.critical_path()

    def critical_path_nodes(self) -> IntArray:
        """Every node without slack, in `order`. They may form several paths."""
        return np.compress(self.slack[self.order] == 0, self.order)

    def priority_order(self) -> IntArray:
        """`order` by rising slack. It ranks ready nodes, and is not itself an execution order."""
        return self.order[np.argsort(self.slack[self.order], kind="stable")]

    def max_level(self) -> int:
        return len(self.level_widths()) - 1

    def level_widths(self) -> IntArray:
        return self._native.level_widths()

    def node_info(self, node: int | Node) -> NodeInfo | None:
        """`None` if there is no such node."""
        index = int(node)
        if not 0 <= index < len(self.level):
            return None
        columns = (self.level, self.asap, self.alap, self.slack)
        return NodeInfo(*(int(column[index]) for column in columns))

    def __repr__(self) -> str:
        return f"<Timing with a critical path of {self.critical_path_cost:,}>"


def analyze_timing(graph: Graph, *, device: Device | Devices | None = None) -> Timing:
    """Levels, earliest and latest starts and the critical path.

    Costs are abstract, or nanoseconds on `device`, such as `"T4"`.

    >>> g = Graph.from_edges([0, 0, 2, 1, 3], [1, 2, 3, 4, 4], cost=[2, 5, 1, 1, 3])
    >>> timing = analyze_timing(g)
    >>> timing.critical_path_cost, timing.critical_path().tolist(), timing.slack.tolist()
    (10, [0, 1, 4], [0, 0, 3, 3, 0])
    """
    require_graph(graph)._require_directed()
    if device is None:
        return Timing(_core.Timing(graph._native, None))
    cluster = Cluster([device] if isinstance(device, Device) else device)
    if len(cluster.devices) > 1:
        raise PlacementError(f"Timing is for one device, but {device!r} names several.")
    return Timing(_core.Timing(graph._native, cluster._native))
