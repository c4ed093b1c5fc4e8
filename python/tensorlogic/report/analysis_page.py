"""An analysis as an HTML report."""

import numpy as np

from tensorlogic import _text as text
from tensorlogic._numbers import IntArray
from tensorlogic.report import page
from tensorlogic.report.caveats import caveats
from tensorlogic.report.page import Lane, Page, Table, Tile
from tensorlogic.report.views import AnalysisView

MOST_MODULES = 12


def analysis_page(found: AnalysisView) -> Page:
    graph, timing, memory = found.graph, found.timing, found.memory
    at_least, span = "≥ " if graph._omits_work else "", timing.critical_path_cost
    is_time = found.device or not graph.flops
    spell = found.spell if is_time else lambda cost: text.scaled(cost, "").replace(" ", "")
    total = float(timing.cost.sum(dtype=float))

    def lane(label: str, nodes: IntArray, style: str) -> Lane:
        def describe(at: int) -> str:
            node = graph.node(int(nodes[at]))
            return f"{text.name(node.name, 90)} ({text.name(node.operator)})"

        start = timing.asap[nodes]
        return Lane(
            label, page.marks(start, start + timing.cost[nodes], span, style, describe, spell)
        )

    def node_at(share: float) -> str:
        node = graph.node(int(memory.order[int(share * graph.num_nodes)]))
        return f"near {text.name(node.name, 70)}"

    path = timing.critical_path()
    firsts = np.unique(np.linspace(0, graph.num_nodes, page.BINS, endpoint=False).astype(int))
    live = np.maximum.reduceat(memory.live_bytes, firsts)
    modules = [
        (text.name(m.name, 90), f"{m.nodes:,}", spell(m.cost), f"{m.cost / (total or 1):.1%}")
        for m in found.notable_modules(MOST_MODULES)
    ]
    peak = "Unknown"
    if found.peak_bytes is not None:
        peak = ("≥ " if graph._native.unknown() else "") + text.size(found.peak_bytes)
    weights = f"of which weights are {text.size(memory.weight_bytes)}"
    has_memory = bool(found.peak_bytes) or not found.is_task_graph
    work = spell(total) if found.is_task_graph else text.scaled(graph.flops, "FLOP")
    heaviest = Table(
        "Heaviest modules", ("Module", "Nodes", "Cost", "Share"), modules, "", (1, 2, 3)
    )
    return Page(
        title=f"Analysis: {text.plural(graph.num_nodes, 'node')}",
        tiles=[
            Tile(
                "Critical path",
                at_least + spell(span),
                found.cost_unit,
            ),
            Tile(
                "Parallelism",
                f"{found.parallelism:.2f}×",
                "the most that more devices can cut latency",
            ),
            *([Tile("Peak memory", peak, weights)] if has_memory else []),
            Tile("Work", at_least + work, "in all"),
        ],
        timeline_note="Each node as early as it could run, with unlimited devices and free links.",
        lanes=[
            lane("Critical path", path, "critical"),
            lane("Other nodes", np.delete(np.arange(graph.num_nodes), path), "node"),
        ],
        timeline=page.axis("time" if is_time else "abstract cost", span, spell),
        memory_note="On one device, node by node in the graph's own order.",
        curves=[page.curve("One device", live, memory.weight_bytes, None, node_at)] * has_memory,
        memory_axis=page.axis("nodes that have run", graph.num_nodes, "{:,.0f}".format),
        tables=[
            *([heaviest] if modules else []),
            page.advice_table(found.advice),
        ],
        notes=caveats(graph),
    )
