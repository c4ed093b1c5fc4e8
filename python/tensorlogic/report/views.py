"""What reports read of a plan or an analysis."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic._numbers import IntArray
from tensorlogic.graph import Graph

if TYPE_CHECKING:
    from tensorlogic.analysis.advice import Recommendation
    from tensorlogic.analysis.memory import MemoryAnalysis
    from tensorlogic.analysis.timing import Timing
    from tensorlogic.planning import Plan

Advice = list["Recommendation"]


class ShardingView(NamedTuple):
    graph: Graph
    divisions: list[_core.Division]
    collectives: list[_core.Exchange]
    # Whether no other layouts are faster for these groups.
    is_exact: bool


class PlanView:
    """Arrays by node are for `placed`, which is the caller's `graph` unless that was fused."""

    def __init__(self, plan: Plan) -> None:
        job, native = plan._job, plan._native
        self.graph, self.placed = job.graph, job.placed
        self.unknown = plan.unknown
        self.time_unit = job.graph._setting.time_unit
        self.max_stages = job.max_stages
        self.strategy = plan.strategy
        self.objective = plan.objective
        self.runtime = plan.runtime
        self.stages = len(native.stages())
        self.accuracy = plan._accuracy
        self.volume_unit = native.volume_unit()
        self.value = plan.value
        self.gap = plan.gap
        # A greater gap says more about the bound than about the plan.
        self.has_useful_bound = plan.gap <= 3
        self.claims = native.claims()
        self.latency_ns, self.period_ns = native.latency_ns(), native.period_ns()
        self.fits = plan.fits

        self.assignment = native.assignment()
        self.order = native.order()
        self.start_ns, self.finish_ns = native.start_ns(), native.finish_ns()
        self.transfers = native.transfers()
        self.may_shard, self.sharding = plan._may_shard, plan._sharding
        self.bottleneck = None if self.sharding else native.bottleneck()
        # The positions of each tensor- or data-parallel group's devices, keyed by the first.
        self.groups = plan._groups
        # For each group, the devices of each data-parallel replica by tensor-parallel rank.
        self.replicas = native.groups()
        # Each module, and the positions of its devices.
        self.modules = _core.module_devices(self.graph._native, plan.assignment)

        self.devices, self.specs = plan.cluster.devices, plan.cluster._hardware.devices
        self.devices_used = len(plan.devices())
        self.usage = native.usage()
        # Per device: what the whole graph does there alone, whether its times were measured, and
        # how many of the caller's nodes it runs.
        self.alone = native.alone()
        self.is_measured = native.is_measured()
        self.node_counts = np.bincount(plan.assignment, minlength=len(self.devices))
        for first, group in self.groups.items():
            self.node_counts[group] = self.node_counts[first]
        is_all_measured = all(self.is_measured[at] for at in np.flatnonzero(self.node_counts))
        # Whether the times are only lower bounds.
        self.omits_work = bool(self.unknown) or (self.graph._omits_work and not is_all_measured)

    def spell(self, nanoseconds: float) -> str:
        return text.duration(nanoseconds, self.time_unit)

    @property
    def has_free_transfers(self) -> bool:
        """Whether there are some, but none has a size or takes any time."""
        sent = self.transfers
        is_known = len(sent.tensors) > 0 and not self.unknown
        return is_known and not (sent.nbytes.any() or sent.time_ns.any())

    @property
    def wire(self) -> str:
        """What transfers compete for."""
        return "port" if self.runtime == "workers" else "link"

    def label(self, device: int) -> str:
        return f"{self.devices[device]} {self.specs[device].preset or ''}".strip()

    def group(self, first: int) -> list[int]:
        return self.groups.get(first, [first])

    @property
    def critical_path(self) -> IntArray:
        """The devices of a group go in step, so each of its nodes holds up the next."""
        return self.order if self.bottleneck is None else self.bottleneck.critical_path


class AnalysisView(NamedTuple):
    """Without a `device`, costs are abstract."""

    graph: Graph
    timing: Timing
    memory: MemoryAnalysis
    device: str | None
    # `None` if no size is known.
    peak_bytes: int | None
    parallelism: float
    advice: Advice

    @property
    def is_task_graph(self) -> bool:
        """Whether every cost was given as a time."""
        return not (self.graph.flops or self.graph._native.is_imported())

    def spell(self, cost: float) -> str:
        if self.device or not self.graph.flops:
            return text.duration(cost, self.graph._setting.time_unit)
        return f"{cost:,.0f}"

    @property
    def cost_unit(self) -> str:
        if self.device:
            return f"on {text.name(self.device)}"
        return "in abstract cost" if self.graph.flops else "as given"

    def notable_modules(self, most: int) -> list[_core.Module]:
        """None for tasks that have no modules, which would all be one."""
        found = self.heaviest_modules(most)
        return [] if [own.name for own in found] == ["task"] else found

    def heaviest_modules(self, most: int) -> list[_core.Module]:
        return _core.heaviest_modules(self.graph._native, self.timing.cost, most)
