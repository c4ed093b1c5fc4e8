"""Fusion: rewrites that merge producers into their readers, so that less memory is streamed."""

from dataclasses import dataclass

from tensorlogic import _core
from tensorlogic._job import Job
from tensorlogic.constraints import Constraints
from tensorlogic.graph import Graph, require_graph

ALL_PASSES = ["elementwise", "map-reduce", "einsum"]


@dataclass(frozen=True, slots=True)
class FusionStats:
    """`ops_fused` nodes became `fusion_groups` nodes.

    `estimated_speedup` is the graph's traffic before over its traffic after, or `None` if shapes
    are unknown. It is a figure of the cost model, not a timing.
    """

    ops_fused: int = 0
    fusion_groups: int = 0
    estimated_speedup: float | None = 1.0


def fuse_all(graph: Graph, *, constraints: Constraints | None = None) -> tuple[Graph, FusionStats]:
    """A new graph, after the three passes have run in turn until nothing changes.

    Outputs and shared values survive, with their names and indices. No pass merges a node that
    has an order-only edge or an explicit cost, or nodes that `constraints` keep apart.

    >>> g = Graph()
    >>> x = g.input("x", (100,))
    >>> g.output(g.reduce("sum", g.unary("relu", g.binary("mul", x, x)), [0]))
    >>> fused, stats = fuse_all(g)
    >>> fused.node(0).members, round(stats.estimated_speedup, 2)
    ([0, 1, 2], 4.96)
    """
    return _fuse(graph, ALL_PASSES, constraints)


def fuse_elementwise(
    graph: Graph, *, constraints: Constraints | None = None
) -> tuple[Graph, FusionStats]:
    """Merges chains, trees and diamonds of elementwise nodes."""
    return _fuse(graph, ["elementwise"], constraints)


def fuse_map_reduce(
    graph: Graph, *, constraints: Constraints | None = None
) -> tuple[Graph, FusionStats]:
    """Merges into each reduction the elementwise node that only it reads."""
    return _fuse(graph, ["map-reduce"], constraints)


def fuse_einsum(
    graph: Graph, *, constraints: Constraints | None = None
) -> tuple[Graph, FusionStats]:
    """Merges into each einsum those that only it reads. The result never costs more FLOPs."""
    return _fuse(graph, ["einsum"], constraints)


def _fuse(
    graph: Graph, passes: list[str], constraints: Constraints | None
) -> tuple[Graph, FusionStats]:
    job = None
    if constraints is not None:
        named = constraints._devices() if isinstance(constraints, Constraints) else 1
        job = Job(graph, named, constraints).native
    fused = _core.fuse(require_graph(graph)._native, passes, job, pins_only=True)
    stats = FusionStats(fused.ops_fused, fused.fusion_groups, fused.estimated_speedup)
    return Graph._wrap(fused.graph), stats


def fused_job(job: Job) -> Job:
    """The same job, with whatever its devices and constraints let fuse."""
    native = _core.fuse(job.graph._native, ALL_PASSES, job.native, pins_only=False).graph
    return Job(
        job.graph,
        job.cluster,
        job.constraints,
        Graph._wrap(native),
        runtime=job.runtime,
        max_stages=job.max_stages,
    )
