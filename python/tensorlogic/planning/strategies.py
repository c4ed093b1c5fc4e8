"""The strategies, and `plan`."""

from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum

import numpy as np

from tensorlogic._job import Job
from tensorlogic._numbers import IntArray
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Device, Devices
from tensorlogic.errors import PlacementError
from tensorlogic.graph import Graph
from tensorlogic.planning.options import Options
from tensorlogic.planning.result import Plan

Custom = Callable[[Graph, int, list[Device]], Device | str]


class PlacementStrategy(StrEnum):
    """The first three follow a rule; the others search."""

    SINGLE = "single"
    ROUND_ROBIN = "round-robin"
    COST_BASED = "cost-based"
    MIN_TRANSFER = "min-transfer"
    LATENCY = "latency"
    THROUGHPUT = "throughput"


def plan(
    graph: Graph,
    devices: Devices,
    strategy: PlacementStrategy | str | Custom = "latency",
    *,
    constraints: Constraints | None = None,
    contiguous: bool = True,
    imbalance: float | None = 0.03,
    effort: float = 1.0,
    seed: int = 0,
    threads: int | None = None,
    progress: Callable[[str], object] | None = None,
    runtime: str | None = None,
    max_stages: int | None = None,
    shard: bool = False,
    replicate: bool = False,
) -> Plan:
    """Places every node within the constraints and the devices' memory, and checks the result.

    `runtime` is what will execute the plan: `dataflow`, `workers`, `stages`, `eager` or `compiled`.
    By default it is `stages` for ONNX and `eager` for PyTorch. For the rest it is `workers` if a
    machine has several cores or any transfer's time comes from a link's bandwidth, and otherwise
    `dataflow`. `max_stages` limits the stages on all devices together.

    With `shard` (tensor parallel), a group of devices may divide each operation among them, if
    that is better than placing whole operations. With `replicate` (data parallel, for
    `throughput`), a stage may have several copies that take turns at batches.

    `contiguous` makes each device one pipeline stage, and is read by `throughput` only.
    `imbalance` caps each device's time above its fair share, and is read by `min-transfer` only;
    `None` lifts the cap. `effort` scales a count of steps, and 0 means no search. The plan does
    not depend on `threads`. `progress` is called with the search's phase while it runs.

    A callable strategy gets the graph, a node's index and the devices that the node may use, and
    returns one of them. It is not asked about a pinned node, and only once about a group.

    >>> fork = Graph.from_edges([0, 0], [1, 2], cost=[1, 5, 5])
    >>> best = plan(fork, 2)
    >>> best.latency_ns, best.gap
    (6, 0.0)
    """
    job = Job(graph, devices, constraints, runtime=runtime, max_stages=max_stages)
    options = Options(contiguous, imbalance, effort, seed, threads, shard, replicate)
    return search(job, strategy, options, progress)


def search(
    job: Job, strategy: str | Custom, options: Options, progress: Callable[[str], object] | None
) -> Plan:
    name, options = "custom" if callable(strategy) else _strategy(strategy), options.checked()
    if name in ("latency", "throughput"):
        job.graph._require_directed()
    method = _ask(strategy, job) if callable(strategy) else name
    return Plan(job, job.native.plan(method, options, progress), name, options.shard)


def _strategy(name: object) -> str:
    try:
        return PlacementStrategy(str(name).lower().replace("_", "-")).value
    except ValueError:
        known = ", ".join(PlacementStrategy)
        raise PlacementError(f"Unknown strategy {name!r}. Use one of: {known}.") from None


def _ask(choose: Custom, job: Job) -> IntArray:
    choices = job.native.resolve()
    groups, allowed, sets = choices.groups, choices.allowed, choices.sets
    graph, devices = job.graph._snapshot(), job.cluster.devices
    chosen: dict[int, int] = {}
    for node, group in enumerate(groups.tolist()):
        if group in chosen:
            continue
        positions = sets[allowed[node]]
        if len(positions) == 1 < len(devices):
            chosen[group] = positions[0]
            continue
        answer = choose(graph, node, [devices[position] for position in positions])
        if isinstance(answer, str | Device):
            with suppress(PlacementError):
                chosen[group] = job.cluster._position(answer)
        if chosen.get(group) not in positions:
            offered = ", ".join(str(devices[position]) for position in positions)
            raise PlacementError(
                f"The strategy answered {answer!r} for '{graph.node(node).name}'. "
                f"It must return one of the devices offered: {offered}."
            )
    return np.array([chosen[group] for group in groups.tolist()], np.int64)
