"""What `tensorlogic analyze` prints."""

from tensorlogic import _text as text
from tensorlogic.report.caveats import caveats
from tensorlogic.report.views import Advice, AnalysisView

MOST_MODULES = 4


def describe(found: AnalysisView) -> str:
    graph, device, widths = found.graph, found.device, found.level_widths
    at_least = "at least " if found.gaps.omit_work else ""
    # With no FLOPs, every cost was given as a time.
    are_times = bool(device) or not graph.flops
    cost = text.duration if are_times else "{:,.0f}".format
    total = found.cost.sum(dtype=float)
    unit = f"on {text.name(device)}" if device else "as given" if are_times else "in abstract cost"
    levels, path = text.plural(len(widths), "level"), len(found.critical_path)
    held = "unknown"
    if found.peak_bytes is not None:
        moving = text.size(found.peak_bytes - found.weight_bytes)
        held = f"{text.size(found.peak_bytes)}, with {moving} of activations"
        held = f"at least {held}" if found.gaps.unknown else held
    flops = text.scaled(graph.flops, "FLOP")
    figures = [
        ("nodes", f"{graph.num_nodes:,} in {levels}, up to {widths.max():,} wide"),
        ("weights", text.size(graph.weight_bytes)),
        ("FLOPs", ("at least " if found.gaps.uncounted else at_least) + flops),
        ("total work", f"{at_least}{cost(total)} {unit}"),
        ("critical path", f"{at_least}{cost(found.critical_path_cost)}, {path:,} nodes long"),
        ("parallelism", f"{found.parallelism:.2f}x: the most that more devices can cut latency"),
        ("peak memory", held),
    ]
    modules = [
        (text.name(m.name, 51), text.plural(m.nodes, "node"), f"{m.cost / (total or 1):.1%}")
        for m in found.modules[:MOST_MODULES]
    ]
    return text.sections(
        text.table(figures, "<<"),
        ["Heaviest modules", *text.table(modules, "<>>")],
        recommendations(found.advice),
        text.paragraphs(caveats(found.gaps)),
    )


def recommendations(advice: list[Advice]) -> list[str]:
    lines = ["Recommendations"] if advice else []
    for number, (category, gain, description) in enumerate(advice, start=1):
        lines += text.paragraph(f"  {number}. {category} ({gain:.2f}x) {description}", indent=5)
    return lines
