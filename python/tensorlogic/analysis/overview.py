"""`analyze`: memory, parallelism and advice in one report."""

from collections import Counter
from dataclasses import dataclass, field
from heapq import nlargest
from math import prod
from typing import Any

import numpy as np

from tensorlogic import _text as text
from tensorlogic._files import StrPath
from tensorlogic.analysis.advice import Recommendation, recommend
from tensorlogic.analysis.memory import MemoryAnalysis
from tensorlogic.analysis.parallelism import ParallelOpportunity, opportunities, speedup
from tensorlogic.analysis.timing import analyze_timing
from tensorlogic.devices import Device, Devices
from tensorlogic.errors import EmptyGraphError
from tensorlogic.graph import Graph, require_graph
from tensorlogic.report.analyses import recommendations
from tensorlogic.report.analysis_page import analysis_page
from tensorlogic.report.caveats import caveats
from tensorlogic.report.views import AnalysisView

MOST_OPPORTUNITIES = 3


@dataclass(frozen=True, slots=True, repr=False)
class AnalysisReport:
    """Memory figures leave out the tensors in `unknown`, and are `None` if no size is known."""

    peak_bytes: int | None
    potential_memory_savings: int | None
    memory_intensive_ops: list[int]
    parallel_opportunities: list[ParallelOpportunity]
    recommendations: list[Recommendation]
    unknown: list[str]
    _findings: AnalysisView | None = field(default=None, compare=False)

    def has_critical_recommendations(self) -> bool:
        return any(advice.priority >= 8 for advice in self.recommendations)

    def high_priority_recommendations(self) -> list[Recommendation]:
        return [advice for advice in self.recommendations if advice.priority >= 7]

    def estimated_total_speedup(self) -> float:
        """The product of the improvements. It is optimistic, as the gains overlap."""
        return prod((advice.estimated_improvement for advice in self.recommendations), start=1.0)

    def write_report(self, path: StrPath) -> None:
        """Writes one HTML file that works offline, with a timeline, memory and the advice."""
        analysis_page(self._view()).write(path)

    def _view(self) -> AnalysisView:
        if self._findings is None:
            raise EmptyGraphError("The graph has no nodes, so there is nothing to show.")
        return self._findings

    def _repr_html_(self) -> str:
        return text.preformatted(str(self))

    def __str__(self) -> str:
        at_least = "at least " if self.unknown else ""
        memory = {
            "Peak memory": self.peak_bytes,
            "Potential savings": self.potential_memory_savings,
        }
        lines = [
            f"{label}: {'unknown' if nbytes is None else f'{at_least}{nbytes / 2**20:.2f} MiB'}"
            for label, nbytes in memory.items()
        ]
        levels = self.parallel_opportunities
        best = nlargest(MOST_OPPORTUNITIES, levels, key=lambda level: level.estimated_speedup)
        cut = f" (the best of {len(levels):,})" if len(levels) > len(best) else ""
        if best:
            lines.append(f"Parallel opportunities{cut}")
        lines += [
            f"  {i}. {x.description} ({x.estimated_speedup:.2f}x)" for i, x in enumerate(best, 1)
        ]
        if self.recommendations:
            lines += recommendations(self.recommendations)
            gain = self.estimated_total_speedup()
            lines.append(f"Total speed-up: {gain:.2f}x (optimistic, as gains overlap)")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<AnalysisReport with {text.plural(len(self.recommendations), 'recommendation')}>"


def analyze(graph: Graph, *, device: Device | Devices | None = None) -> AnalysisReport:
    """Peak memory, parallel levels and advice. Costs are abstract, or times on `device`.

    >>> analyze(Graph.from_edges([0, 0], [1, 2], nbytes=[8, 4, 4])).peak_bytes
    12
    """
    if not require_graph(graph).num_nodes:
        return AnalysisReport(0, 0, [], [], [], [])
    timing, memory = analyze_timing(graph, device=device), MemoryAnalysis(graph, None)
    label = None
    if device is not None:
        label = str(device) if isinstance(device, str | Device) else "the device"
    unknown = graph._native.unknown()
    peak = _known_peak(memory, unknown)
    advice = recommend(graph, timing, memory)
    return AnalysisReport(
        peak,
        None if peak is None else memory.total_bytes - peak,
        memory.peak_nodes().tolist() if peak else [],
        opportunities(timing),
        advice,
        unknown,
        AnalysisView(graph._snapshot(), timing, memory, label, peak, speedup(timing), advice),
    )


def quick_analyze(graph: Graph) -> tuple[int | None, int]:
    """The report's `peak_bytes` and its number of opportunities, without the advice.

    >>> quick_analyze(Graph.from_edges([0, 0], [1, 2], nbytes=[8, 4, 4]))
    (12, 1)
    """
    if not require_graph(graph).num_nodes:
        return 0, 0
    peak = _known_peak(MemoryAnalysis(graph, None), graph._native.unknown())
    return peak, int(np.count_nonzero(analyze_timing(graph).level_widths() > 1))


def figures(report: AnalysisReport) -> dict[str, Any]:
    """Everything, for programs."""
    found = report._view()
    graph, timing, memory = found.graph, found.timing, found.memory
    modules, total = found.heaviest_modules(graph.num_nodes), float(timing.cost.sum(dtype=float))
    arrays = ("order", "cost", "level", "asap", "alap", "slack")
    return {
        "num_nodes": graph.num_nodes,
        "weight_bytes": graph.weight_bytes,
        "flops": graph.flops,
        "work_is_at_least": graph._omits_work,
        "open_dims": graph._setting.open_dims,
        "uncounted_operators": Counter(graph._native.uncounted()),
        "critical_path_cost": timing.critical_path_cost,
        "critical_path": timing.critical_path().tolist(),
        "critical_path_names": [graph.node(at).name for at in timing.critical_path().tolist()],
        "total_cost": total,
        "device": found.device,
        "num_levels": len(timing.level_widths()),
        "parallelism": found.parallelism,
        "level_widths": timing.level_widths().tolist(),
        **{name: getattr(timing, name).tolist() for name in arrays},
        **{name: getattr(report, name) for name in report.__slots__ if name[0] != "_"},
        "activation_bytes": memory.activation_bytes,
        "activation_and_input_bytes": memory.activation_bytes + memory.input_bytes,
        "live_bytes": memory.live_bytes.tolist(),
        "modules": [{"name": m.name, "cost": m.cost, "nodes": m.nodes} for m in modules],
        "module_shares": [m.cost / (total or 1) for m in modules],
        "notes": caveats(graph),
    }


def _known_peak(memory: MemoryAnalysis, unknown: list[str]) -> int | None:
    return None if unknown and not memory.total_bytes else memory.peak_bytes
