"""All that reports are told about a plan or an analysis, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorlogic import _core
from tensorlogic._numbers import IntArray
from tensorlogic._records import UNKNOWN_TRIPS
from tensorlogic.devices import Device
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.graph import Graph


class Gaps(NamedTuple):
    """What a graph's figures leave out."""

    # The tensors whose size is not known, and the dimensions that would give it.
    unknown: list[str]
    open_dims: list[str]
    # The operator of each node that has no FLOP rule.
    uncounted: list[str]
    # Each node whose cost rests on an assumption, and the assumption.
    assumed: list[tuple[str, str]]

    @property
    def omit_work(self) -> bool:
        """Whether estimated times and FLOPs are only lower bounds."""
        return bool(self.unknown) or any(caveat == UNKNOWN_TRIPS for _, caveat in self.assumed)


class Advice(NamedTuple):
    category: str
    gain: float
    description: str


class ShardingView(NamedTuple):
    graph: Graph
    divisions: list[_core.Division]
    collectives: list[_core.Exchange]
    # Whether no other layouts are faster for these groups.
    is_exact: bool


@dataclass(frozen=True, kw_only=True)
class PlanView:
    """Arrays by node are for `placed`, which is the caller's graph unless that was fused."""

    placed: Graph
    gaps: Gaps
    # Whether the figures assume fusions that the model's own runtime may not make.
    assumes_fusion: bool
    # Whether the times are only lower bounds.
    omits_work: bool
    has_quantized_kernels: bool
    max_stages: int | None
    strategy: str
    objective: str
    runtime: str
    stages: int
    accuracy: _core.Accuracy
    volume_unit: str
    value: int
    gap: float
    claims: _core.Claims
    latency_ns: int
    period_ns: int
    fits: bool | None

    devices: Sequence[Device]
    devices_used: int
    specs: Sequence[DeviceSpec]
    usage: _core.Usage
    nodes: int
    # Per device: how many of the caller's nodes it runs, what the whole graph does there
    # alone, and whether its times were measured.
    node_counts: IntArray
    alone: list[_core.SingleDeviceBaseline]
    is_measured: list[bool]
    # The names of the devices that the graph's profile timed.
    profiled: list[str]

    assignment: IntArray
    order: IntArray
    start_ns: IntArray
    finish_ns: IntArray
    transfers: _core.Transfers
    bottleneck: _core.Bottleneck | None
    # The positions of each tensor- or data-parallel group's devices, keyed by the first.
    groups: dict[int, list[int]]
    # For each group, the devices of each data-parallel replica by tensor-parallel rank.
    replicas: list[list[list[int]]]
    may_shard: bool
    sharding: ShardingView | None
    # Each module, and the positions of its devices.
    modules: list[tuple[str, list[int]]]

    def group(self, first: int) -> list[int]:
        return self.groups.get(first, [first])

    @property
    def critical_path(self) -> IntArray:
        """The devices of a group go in step, so each of its nodes holds up the next."""
        return self.order if self.bottleneck is None else self.bottleneck.critical_path


@dataclass(frozen=True, kw_only=True)
class AnalysisView:
    """Without a `device`, costs are abstract."""

    graph: Graph
    gaps: Gaps
    device: str | None
    advice: list[Advice]

    # Per node.
    cost: IntArray
    asap: IntArray
    critical_path: IntArray
    critical_path_cost: int
    level_widths: IntArray
    parallelism: float
    # The costliest first.
    modules: list[_core.Module]

    # Per step.
    order: IntArray
    live_bytes: IntArray
    weight_bytes: int
    # `None` if no size is known.
    peak_bytes: int | None
