"""What `tensorlogic analyze` prints."""

from tensorlogic import _text as text
from tensorlogic.report.caveats import caveats
from tensorlogic.report.views import Advice, AnalysisView

MOST_MODULES = 4
MOST_TASKS = 10


def describe(found: AnalysisView) -> str:
    graph, timing = found.graph, found.timing
    widths = timing.level_widths()
    at_least = "at least " if graph._omits_work else ""
    cost, total, unit = found.spell, timing.cost.sum(dtype=float), found.cost_unit
    levels, path = text.plural(len(widths), "level"), len(timing.critical_path())
    held = "unknown"
    if found.peak_bytes is not None:
        moving = text.size(found.peak_bytes - found.memory.weight_bytes)
        held = f"{text.size(found.peak_bytes)}, with {moving} of activations"
        held = f"at least {held}" if graph._native.unknown() else held
    flops = text.scaled(graph.flops, "FLOP")
    figures = [
        ("nodes", f"{graph.num_nodes:,} in {levels}, up to {widths.max():,} wide"),
        ("weights", text.size(graph.weight_bytes)),
        ("FLOPs", ("at least " if graph._native.uncounted() else at_least) + flops),
        ("total work", f"{at_least}{cost(total)} {unit}"),
        ("critical path", f"{at_least}{cost(timing.critical_path_cost)}, {path:,} nodes long"),
        ("parallelism", f"{found.parallelism:.2f}x: the most that more devices can cut latency"),
        ("peak memory", held),
    ]
    if found.is_task_graph:
        is_empty = {
            "weights": not graph.weight_bytes,
            "FLOPs": True,
            "peak memory": not found.peak_bytes,
        }
        figures = [row for row in figures if not is_empty.get(row[0])]
    modules = [
        (text.name(m.name, 51), text.plural(m.nodes, "node"), f"{m.cost / (total or 1):.1%}")
        for m in found.notable_modules(MOST_MODULES)
    ]
    return text.sections(
        text.table(figures, "<<"),
        _critical_tasks(found) if found.is_task_graph else [],
        ["Heaviest modules", *text.table(modules, "<>>")] if modules else [],
        recommendations(found.advice),
        text.paragraphs(caveats(graph)),
    )


def _critical_tasks(found: AnalysisView) -> list[str]:
    path = found.timing.critical_path().tolist()
    names = [text.name(found.graph.node(at).name, 24) for at in path[:MOST_TASKS]]
    rest = f", and {len(path) - MOST_TASKS:,} more" if len(path) > MOST_TASKS else ""
    return text.paragraph(f"Critical path: {' -> '.join(names)}{rest}", indent=2)


def recommendations(advice: Advice) -> list[str]:
    lines = ["Recommendations"] if advice else []
    for number, item in enumerate(advice, start=1):
        heading = f"{number}. {item.category} ({item.estimated_improvement:.2f}x)"
        lines += text.paragraph(f"  {heading} {item.description}", indent=5)
    return lines
