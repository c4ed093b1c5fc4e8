"""The six kinds of recommendation. Each names its nodes, and has a figure from this graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice

import numpy as np

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic._job import Numbering
from tensorlogic.analysis.memory import MemoryAnalysis
from tensorlogic.analysis.parallelism import speedup
from tensorlogic.analysis.timing import Timing
from tensorlogic.fusion import fuse_all
from tensorlogic.graph import Graph

LARGE_PEAK_BYTES, TILING_BYTES, LAYOUT_SHARE = 100_000_000, 500_000_000, 0.05


class RecommendationCategory(StrEnum):
    """What a recommendation is about."""

    FUSION = "FUSION"
    MEMORY = "MEMORY"
    PARALLELIZATION = "PARALLELIZATION"
    LAYOUT = "LAYOUT"
    NUMERICAL = "NUMERICAL"
    GENERAL = "GENERAL"


@dataclass(frozen=True, slots=True)
class Recommendation:
    """`estimated_improvement` is a speed-up in the cost model, or 1.0 where that has none."""

    priority: int
    category: RecommendationCategory
    description: str
    nodes: list[int] = field(repr=False)
    estimated_improvement: float = 1.0


def recommend(graph: Graph, timing: Timing, memory: MemoryAnalysis) -> list[Recommendation]:
    """By falling priority."""
    return [
        *_fusion(graph),
        *_memory(graph, memory),
        *_parallelization(graph, timing),
        *_layout(graph),
        *_numerical(graph),
        *_tiling(graph, memory),
    ]


def _names(graph: Graph, nodes: list[int]) -> str:
    more = f" and {len(nodes) - 2:,} more" if len(nodes) > 2 else ""
    return ", ".join(text.name(graph.node(node).name, 27) for node in nodes[:2]) + more


def _fusion(graph: Graph) -> Iterator[Recommendation]:
    fused, stats = fuse_all(graph)
    gain = stats.estimated_speedup
    if gain is None or gain > 1:
        holders = Numbering(fused).holders[Numbering(graph).roots]
        nodes = np.flatnonzero(np.bincount(holders)[holders] > 1).tolist()
        effect = "" if gain is None else f", which cuts traffic by {1 - 1 / gain:.0%}"
        groups = text.plural(stats.fusion_groups, "node")
        description = f"Fuse {_names(graph, nodes)} into {groups}{effect}."
        if graph._native.is_imported():
            description += " Runtimes do some of these fusions themselves."
        yield Recommendation(9, RecommendationCategory.FUSION, description, nodes, gain or 1.0)


def _memory(graph: Graph, memory: MemoryAnalysis) -> Iterator[Recommendation]:
    if memory.peak_bytes > LARGE_PEAK_BYTES:
        reuse = memory.total_bytes - memory.peak_bytes
        reorder = memory.peak_bytes - _core.memory_order(graph._native, 0.25).peak_bytes
        if reuse or reorder:
            nodes = memory.peak_nodes().tolist()
            description = (
                f"Memory peaks at {_names(graph, nodes)}. Reusing buffers (allocate) saves "
                f"{reuse:,} bytes, and reordering (memory_order) {reorder:,} more."
            )
            yield Recommendation(8, RecommendationCategory.MEMORY, description, nodes)


def _parallelization(graph: Graph, timing: Timing) -> Iterator[Recommendation]:
    widths = timing.level_widths()
    if nodes := np.flatnonzero(widths[timing.level] > 1).tolist():
        # The level that has the most to gain, and its costliest nodes.
        largest = np.zeros(len(widths), np.int64)
        np.maximum.at(largest, timing.level, timing.cost)
        gains = np.where(widths > 1, np.bincount(timing.level, timing.cost) - largest, -1)
        level = np.flatnonzero(timing.level == gains.argmax())
        best = level[np.argsort(-timing.cost[level], kind="stable")[:2]].tolist()
        description = f"Run independent nodes side by side, such as {_names(graph, best)}."
        category = RecommendationCategory.PARALLELIZATION
        yield Recommendation(7, category, description, nodes, speedup(timing))


def _layout(graph: Graph) -> Iterator[Recommendation]:
    nodes, share = _core.layout_changes(graph._native)
    if share > LAYOUT_SHARE:
        description = (
            f"Transposes ({_names(graph, nodes)}) are {share:.0%} of the traffic. Produce each "
            "tensor in the layout that its readers want."
        )
        # With no other traffic, there is no ratio to give.
        gain = 1 / (1 - share) if share < 1 else 1.0
        yield Recommendation(6, RecommendationCategory.LAYOUT, description, nodes, gain)


def _numerical(graph: Graph) -> Iterator[Recommendation]:
    exponentials, sums, terms = _core.numerical_risks(graph._native)
    if exponentials:
        description = (
            f"A sum of exponentials can overflow ({_names(graph, exponentials)}). Subtract the "
            "maximum before exp."
        )
        yield Recommendation(6, RecommendationCategory.NUMERICAL, description, exponentials)
    if sums:
        description = (
            f"Up to {terms:,} 16-bit floats are summed ({_names(graph, sums)}). Accumulate in "
            "float32."
        )
        yield Recommendation(6, RecommendationCategory.NUMERICAL, description, sums)


def _tiling(graph: Graph, memory: MemoryAnalysis) -> Iterator[Recommendation]:
    if (peak := memory.peak_bytes - memory.weight_bytes) > TILING_BYTES:
        live = (graph.tensor(int(index)) for index in memory.live_at_peak())
        moving = (tensor for tensor in live if tensor.kind in ("input", "activation"))
        largest = list(islice(moving, 2))
        listed = " and ".join(f"{text.name(t.name, 27)} ({text.size(t.nbytes)})" for t in largest)
        nodes = {
            *memory.peak_nodes()[:1].tolist(),
            *(t.producer.index for t in largest if t.producer),
        }
        description = (
            f"Activations peak at {text.size(peak)}. Tile {listed}, or use a smaller batch."
        )
        yield Recommendation(5, RecommendationCategory.GENERAL, description, sorted(nodes))
