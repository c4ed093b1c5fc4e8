"""A sharded plan in the model's own terms: what is cut and how, and what the devices exchange."""

import re
from collections import Counter

from tensorlogic import _text as text
from tensorlogic.graph import Graph
from tensorlogic.report.page import Table
from tensorlogic.report.views import ShardingView

MOST_LINES = 12
_LAYER = re.compile(r"(?<![^.])\d+(?=\.|$)")


def pattern_of(path: str) -> str:
    """The path with a star for the number of its layer."""
    return _LAYER.sub("*", path, count=1)


def _label(graph: Graph, index: int) -> str:
    """A product is known by the module of its weight, if it has one."""
    node = graph.node(index)
    if "scaled_dot_product" in node.operator:
        return "attention"
    if node.operator.startswith("grouped_mm"):
        return "each expert"
    weights = [tensor.name for tensor in node.inputs if tensor.kind == "weight"]
    named = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
    path = named[0] if named else node.module or node.name
    return text.name(".".join(pattern_of(path).split(".")[-2:]))


def cuts(view: ShardingView) -> list[str]:
    """Such as "attention cut by heads, 11/11/10"."""
    alike: dict[tuple[str, tuple[int, ...]], dict[str, None]] = {}
    major = [division for division in view.divisions if division.is_major]
    for division in major or view.divisions:
        labels = alike.setdefault((division.factor, tuple(division.shares)), {})
        labels[_label(view.graph, division.node).removeprefix("*.")] = None
    lines = []
    for (factor, shares), labels in alike.items():
        is_even = len(set(shares)) == 1 and len(shares) > 2
        how = f"{shares[0]} each" if is_even else "/".join(map(str, shares))
        lines.append(f"{text.some([*labels], 4)} cut by {text.name(factor)}, {how}")
    hidden = len(lines) - MOST_LINES
    return lines[:MOST_LINES] + ([f"and {hidden:,} more cuts"] if hidden > 0 else [])


def exchanges(view: ShardingView) -> str:
    """Such as "2 all-reduces a layer, and 1 all-gather"."""
    graph = view.graph
    modules = {graph.node(node).module or "" for node in range(graph.num_nodes)}
    layers = len({module[: found.end()] for module in modules if (found := _LAYER.search(module))})
    parts = []
    for kind, count in Counter(c.kind for c in view.collectives).most_common():
        name = kind.replace("_", "-")
        each, rest = divmod(count, layers) if layers > 1 else (0, count)
        if each and rest <= 2:
            parts.append(
                f"{text.plural(each, name)} a layer" + (f" and {rest} more" if rest else "")
            )
        else:
            parts.append(text.plural(count, name))
    return ", ".join(parts) or "no collectives"


def describe(view: ShardingView) -> list[str]:
    size = text.size(sum(collective.nbytes for collective in view.collectives))
    lines = [*cuts(view), f"{exchanges(view)}: {size} in all"]
    return [line for said in lines for line in text.paragraph(f"  {said}", indent=4)]


def cost(view: ShardingView, latency_ns: int) -> str:
    time = sum(collective.time_ns for collective in view.collectives)
    share = time / max(latency_ns, 1)
    return f"Collectives take {text.duration(time)}, or {share:.0%} of the latency."


def note(view: ShardingView) -> str:
    if view.is_exact:
        return "No other layouts are faster for these groups and shares."
    return (
        "These layouts are good, but not proved the best: the graph is too wide to solve exactly, "
        "or memory binds."
    )


def table(view: ShardingView) -> Table:
    rows = [(line,) for line in cuts(view)]
    return Table("Sharding", ("What is cut",), rows, f"With {exchanges(view)}.")
