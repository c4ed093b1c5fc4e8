"""What a plan is made for."""

from numbers import Integral

import numpy as np

from tensorlogic import _core
from tensorlogic._numbers import IntArray
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster, Devices
from tensorlogic.errors import PlacementError
from tensorlogic.graph import Graph, require_graph


class Numbering:
    """Translates between the nodes of a graph and those that it had before any fusion."""

    def __init__(self, graph: Graph) -> None:
        self.holders, self._members = _core.fusion_map(graph._native)
        # Per fused node, the original node that makes its result.
        self.roots = self._members[np.cumsum(np.bincount(self.holders)) - 1]

    def unfused_order(self, order: IntArray) -> IntArray:
        steps = np.argsort(order)[self.holders[self._members]]
        return self._members[np.argsort(steps, kind="stable")]


class Job:
    """A snapshot of a graph, with its devices, constraints and runtime.

    With `fused`, that form of the graph is `placed`, but callers still see their own nodes.
    """

    def __init__(
        self,
        graph: Graph,
        devices: Devices,
        constraints: Constraints | None,
        fused: Graph | None = None,
        *,
        runtime: str | None = None,
        max_stages: int | None = None,
    ) -> None:
        if not isinstance(constraints, Constraints | None):
            raise PlacementError("constraints must be a Constraints, as in Constraints(pins=...).")
        self.graph = require_graph(graph)._snapshot()
        self.placed = fused or self.graph
        cluster = devices if isinstance(devices, Cluster) else Cluster(devices)
        name = None if runtime is None else str(runtime).strip()
        self.runtime = _core.runtime_for(self.placed._native, cluster._native, name)
        self.cluster = cluster if self.runtime == "workers" else cluster._by_core()
        self.constraints = constraints = constraints or Constraints()
        if self.cluster is not cluster and len(cluster.devices) > 1:
            _refuse_pins_to_machines(constraints, self.runtime)
        # Per node of `graph`, the fused node of `placed` that holds it. `None` without fusion.
        self.holders = None
        if fused is not None:
            self.holders = Numbering(fused).holders[Numbering(graph).roots]
            constraints = constraints._renumbered(self.holders)
        self.max_stages = None if max_stages is None else _stage_count(max_stages)
        bound = constraints._bind(self.cluster, self.max_stages)
        self.native = _core.Job(self.placed._native, self.cluster._native, bound, self.runtime)

    def per_node(self, values: IntArray) -> IntArray:
        """The values of the nodes that were placed, for the caller's nodes."""
        return values if self.holders is None else values[self.holders]

    def expand_order(self, order: IntArray) -> IntArray:
        if self.holders is None:
            return order
        canonical = np.array(self.graph._native.order())
        return canonical[np.argsort(np.argsort(order)[self.holders[canonical]], kind="stable")]


def _refuse_pins_to_machines(constraints: Constraints, runtime: str) -> None:
    for place in (place for _, places in constraints._pins for place in places if ":" in place):
        raise PlacementError(
            f"Under {runtime} each core is a device, so a pin to {place} could mean a core or a "
            "machine. Use the workers runtime, or list the cores as devices."
        )


def _stage_count(value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise PlacementError(f"max_stages must be a whole number, 1 or more, not {value!r}.")
    return min(int(value), 2**32)
