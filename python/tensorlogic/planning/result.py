"""The plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic._files import StrPath, read_text, write_whole
from tensorlogic._job import Job
from tensorlogic._numbers import IntArray, amount, frozen
from tensorlogic.analysis.memory import Arena
from tensorlogic.analysis.overview import analyze
from tensorlogic.devices import Cluster, Device
from tensorlogic.errors import InvalidPlanError, PlacementError, ShapeError
from tensorlogic.formats import plan as plan_file
from tensorlogic.graph import Graph
from tensorlogic.graph.handles import Node, Tensor
from tensorlogic.planning.opening import open_plan
from tensorlogic.report import page, plan_page, plans, trace
from tensorlogic.report.figures import plan_figures
from tensorlogic.report.views import PlanView, ShardingView


class Transfer(NamedTuple):
    """A tensor's trip from the device where it lives to one that reads it."""

    tensor: Tensor
    source: Device
    destination: Device


class Collective(NamedTuple):
    """An exchange of a tensor among the devices of a group. `nbytes` is the whole tensor's size."""

    # One of `all_reduce`, `all_gather`, `reduce_scatter` and `all_to_all`.
    kind: str
    tensor: Tensor
    devices: list[Device]
    nbytes: int


class Stage(NamedTuple):
    """A stretch of a plan that runs in one go: its nodes in running order, and where they run."""

    nodes: list[int]
    devices: list[Device]


class Plan:
    """Where and when each node runs, and what that costs. `plan` and `evaluate` make one.

    Times are nanoseconds and sizes are bytes. While `unknown` lists tensors, every figure covers
    only the known part.

    >>> from tensorlogic import plan
    >>> chain = Graph.from_edges([0], [1], cost=[4, 4], nbytes=[64, 8])
    >>> pipeline = plan(chain, 2, "throughput")
    >>> pipeline.period_ns, pipeline.transfer_bytes, str(pipeline.device_of(1))
    (4, 64, 'gpu:1')
    """

    def __init__(self, job: Job, native: _core.Plan, strategy: str, shard: bool = False) -> None:
        self._job, self._native, self._may_shard = job, native, shard
        self.strategy, self.runtime = strategy, job.runtime
        # One of `latency`, `throughput` and `min-transfer`: what `value` measures.
        self.objective = native.objective()
        self.value = native.value()
        self.lower_bound = native.claims().lower_bound
        # Why the search ended: `proved`, `budget` if more effort may help, or `stalled`.
        self.stopped = native.claims().stopped
        # Per device.
        usage = native.usage()
        self.load_ns, self.peak_bytes = frozen(usage.load_ns), frozen(usage.peak_bytes)

    @property
    def graph(self) -> Graph:
        """The graph as it was when planned."""
        return self._job.graph._snapshot()

    @property
    def cluster(self) -> Cluster:
        return self._job.cluster

    @cached_property
    def assignment(self) -> IntArray:
        """Per node, an index into `cluster.devices`: of the first, if several share it."""
        return frozen(self._job.per_node(self._native.assignment()))

    @cached_property
    def order(self) -> IntArray:
        """All nodes, in an order that each device follows."""
        return frozen(self._job.expand_order(self._native.order()))

    @cached_property
    def _timed(self) -> _core.Plan:
        """The native plan, if its times mean anything."""
        self._job.graph._require_directed()
        return self._native

    @cached_property
    def start_ns(self) -> IntArray:
        return frozen(self._job.per_node(self._timed.start_ns()))

    @cached_property
    def finish_ns(self) -> IntArray:
        return frozen(self._job.per_node(self._timed.finish_ns()))

    @property
    def gap(self) -> float:
        """`value / lower_bound - 1`. At 0 the plan is proved optimal."""
        if self.value == self.lower_bound:
            return 0.0
        return self.value / self.lower_bound - 1 if self.lower_bound else math.inf

    @property
    def latency_ns(self) -> int:
        return self._timed.latency_ns()

    @property
    def period_ns(self) -> int:
        """The time between batches: the greatest load of a device or a link."""
        return self._timed.period_ns()

    @property
    def time_source(self) -> str:
        """The weakest source of the nodes' times: `given`, `measured`, `fitted` or `inferred`."""
        return self._accuracy.source

    @property
    def time_error(self) -> float:
        """The expected relative error of the times."""
        return self._accuracy.error

    @cached_property
    def _accuracy(self) -> _core.Accuracy:
        return self._native.accuracy()

    @property
    def transfer_bytes(self) -> int:
        return self._native.transfer_bytes()

    @cached_property
    def unknown(self) -> list[str]:
        """The names of the tensors whose size is not known."""
        return self._job.graph._native.unknown()

    @property
    def fits(self) -> bool | None:
        """Whether every device stays within its memory; `None` if unknown sizes leave that open."""
        if not self._native.is_within_memory():
            return False
        return None if self.unknown else True

    def transfers(self) -> list[Transfer]:
        """Each tensor that travels, once per destination."""
        graph, devices = self._job.graph, self.cluster.devices
        sent = self._native.transfers()
        rows = zip(
            sent.tensors.tolist(), sent.sources.tolist(), sent.destinations.tolist(), strict=True
        )
        return [Transfer(Tensor(graph, t), devices[a], devices[b]) for t, a, b in rows]

    def collectives(self) -> list[Collective]:
        """In running order. There are none unless the plan is sharded.

        Where a group has replicas, these are the collectives of the first.
        """
        groups = [[self.cluster.devices[at] for at in own[0]] for own in self._native.groups()]
        return [
            Collective(c.kind, Tensor(self._job.graph, c.tensor), [*groups[c.stage]], c.nbytes)
            for c in self._native.collectives()
        ]

    @cached_property
    def _groups(self) -> dict[int, list[int]]:
        """The positions of the devices that share stages, by the first of them."""
        return {replicas[0][0]: [*chain(*replicas)] for replicas in self._native.groups()}

    @property
    def _is_sharded(self) -> bool:
        return self._native.has_best_layouts() is not None

    def group_of(self, key: str | int | Node | Tensor) -> list[Device]:
        """The devices that share or copy a node or a tensor, which is named as for `device_of`."""
        first = self.cluster.devices.index(self.device_of(key))
        return [self.cluster.devices[at] for at in self._groups.get(first, [first])]

    def _refuse_if_sharded(self, what: str) -> None:
        if self._is_sharded:
            raise PlacementError(f"A sharded plan has no {what}. Plan again without shard.")

    def stages(self) -> list[Stage]:
        """The stages in running order. Each reads only inputs, and what earlier ones give."""
        stages = self._native.stages()
        order = np.concatenate([nodes for _, nodes in stages])
        numbers = np.repeat(np.arange(len(stages)), [len(nodes) for _, nodes in stages])
        sizes = np.bincount(self._job.per_node(numbers[np.argsort(order)]))
        parts = np.split(self._job.expand_order(order), np.cumsum(sizes)[:-1])
        return [
            Stage(nodes.tolist(), [self.cluster.devices[at] for at in group])
            for (group, _), nodes in zip(stages, parts, strict=True)
        ]

    def devices(self) -> list[Device]:
        """The devices in use, including any that only hold an input."""
        used = np.bincount(self.assignment, minlength=len(self.cluster.devices)) > 0
        used[[*self._native.input_homes().values()]] = True
        used[[at for group in self._groups.values() for at in group]] = True
        return [self.cluster.devices[position] for position in np.flatnonzero(used)]

    def device_of(self, key: str | int | Node | Tensor) -> Device:
        """The device of a node, by index or name, or of a tensor.

        A weight is on every device that reads it; this gives the first.
        """
        graph = self._job.graph
        if isinstance(key, str):
            nodes, tensors = graph._native.find(key)
            found = {self.device_of(node) for node in nodes}
            found = found or {self.device_of(Tensor(graph, tensor)) for tensor in tensors}
            if len(found) > 1:
                raise PlacementError(f"'{key}' names several things on different devices.")
            return found.pop()
        if isinstance(key, Tensor):
            index = graph.tensor(graph._own(key)).index
            if index in self._homes or key.producer is None:
                return self.cluster.devices[self._homes.get(index, 0)]
        return self.cluster.devices[int(self.assignment[graph._node_index(key)])]

    @cached_property
    def _homes(self) -> dict[int, int]:
        """The first device of each input, state, weight and constant in use."""
        return self._native.input_homes() | self._native.holders()

    def with_copies(self) -> Graph:
        """The graph with a copy node for each transfer, appended in the order of `transfers()`."""
        self._refuse_if_sharded("graph with copies")
        return Graph._wrap(self._native.with_copies())

    def arenas(self, *, alignment: int = 1) -> list[Arena]:
        """Per device, offsets for its activations. The checker proves that no live ones overlap."""
        self._refuse_if_sharded("arenas")
        if self.unknown:
            raise ShapeError(
                f"The size of '{self.unknown[0]}' is unknown, so it cannot be given an offset."
            )
        arenas = self._native.arenas(amount(alignment, "The alignment"))
        for first, group in self._groups.items():
            for copy in group:
                arenas[copy] = arenas[first]
        return [Arena(a.offsets, a.arena_bytes, a.lower_bound, tensors) for tensors, a in arenas]

    def check(self) -> None:
        """Replays the plan with the independent checker. Raises `InvalidPlanError` on a fault."""
        fresh = Plan(self._job, self._native, self.strategy)
        figures = ["value", "lower_bound", "assignment", "order"]
        figures += [] if self._job.graph._setting.is_undirected else ["start_ns", "finish_ns"]
        if not all(np.array_equal(getattr(self, name), getattr(fresh, name)) for name in figures):
            raise InvalidPlanError("The plan was altered. Score a new placement with evaluate.")
        self._native.check()

    def summary(self) -> str:
        """The value beside its bound and its baselines, each device's share, and what crosses."""
        return plans.summarize(self._view)

    @cached_property
    def _view(self) -> PlanView:
        return PlanView(self)

    @property
    def _sharding(self) -> ShardingView | None:
        native = self._native
        if (is_exact := native.has_best_layouts()) is None:
            return None
        return ShardingView(self._job.placed, native.divisions(), native.collectives(), is_exact)

    def write_report(self, path: StrPath) -> None:
        """Writes one HTML file that works offline, with a timeline, memory, cuts and advice."""
        curves = self._native.memory_curves(page.BINS)
        advice = analyze(self._job.placed).recommendations
        plan_page.plan_page(self._view, curves, advice).write(path)

    def write_trace(self, path: StrPath) -> None:
        """Writes Chrome trace JSON for Perfetto, with a track for each device and link."""
        self._job.graph._require_directed()
        write_whole(path, trace.encode(self._view))

    def _repr_html_(self) -> str:
        return text.preformatted(self.summary())

    def save(self, path: StrPath) -> None:
        """Writes the plan as JSON, which `Plan.load` and `split` read."""
        write_whole(path, self._encode())

    def _encode(self, is_explained: bool = False) -> bytes:
        summary = plan_figures(self._view) if is_explained else None
        return plan_file.encode(
            self._job, self._native, self.strategy, self._may_shard, self.fits, summary
        )

    @classmethod
    def load(cls, path: StrPath, graph: Graph) -> Plan:
        """Reads a plan that was made for `graph`, and checks it again."""
        return cls._decode(read_text(path), graph, path)

    @classmethod
    def _decode(cls, text: str, graph: Graph, path: StrPath = "the pickled plan") -> Plan:
        return cls(*open_plan(text, graph, path))

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<Plan: {self.objective} {self.value:,}, lower bound {self.lower_bound:,}>"

    def __reduce__(self) -> tuple[Callable[[str, Graph], Plan], tuple[str, Graph]]:
        return Plan._decode, (self._encode().decode(), self.graph)
