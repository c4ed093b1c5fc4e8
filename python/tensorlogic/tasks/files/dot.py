"""Graphviz DOT, through Graphviz's own parser."""

import os
import re
import tempfile
import threading
from typing import Any

from tensorlogic._extras import needing
from tensorlogic.errors import FormatError
from tensorlogic.graph import Graph
from tensorlogic.tasks.fields import ABSENT, AttributedGraph, Fields, spelled
from tensorlogic.tasks.files.building import build, edge_ends, positions_of, unique_names

# Attributes that say how to draw, and so are never times or sizes.
_DRAWING = re.compile(
    r"_.*|.*(color|url|href|tooltip|port|_lp)|(font|label|arrow).+|(pen)?width|height|pos|x?lp"
    r"|margin|peripheries|sides|skew|distortion|orientation|(min)?len|rects|group|colorscheme",
    re.IGNORECASE,
)
_OPENING = re.compile(r"^[ \t]*(?:strict )?(?:di)?graph\b[^\[\n{]*\{", re.IGNORECASE | re.MULTILINE)
# The parser keeps its state in globals.
_PARSING = threading.Lock()


def parse_dot(text: str, fields: Fields, time_unit: str | None) -> Graph:
    graph = _parsed(text)
    nodes = graph.nodes()
    edges = [edge for edge in graph.edges() if "invis" not in (edge.attr["style"] or "")]
    arrows = [edge[::-1] if edge.attr["dir"] == "back" else edge for edge in edges]
    ids, on_nodes = [*map(str, nodes)], _columns(nodes, graph.node_attr)
    labels = [_label(node.attr["label"] or "", key) for node, key in zip(nodes, ids, strict=True)]
    src, dst = edge_ends([(str(a), str(b)) for a, b in arrows], positions_of(ids))
    if graph.name == "mygraph" and all(key.startswith(("//", "@")) for key in ids):
        # Bazel points from a target to what it needs.
        src, dst = dst, src
    if on_nodes.keys() == {"size", "alpha"}:
        # daggen gives a task's work as its size, and its serial share as alpha.
        fields = {"cost": "size", **fields}
    on_edges, names = _columns(edges, graph.edge_attr), unique_names(labels, ids)
    is_named = "edge_cost" in fields or "weight" in fields.values()
    if graph.directed and ABSENT in on_edges.get("weight", ()) and not is_named:
        raise FormatError(
            f"Some edges have a weight, which may be a time or only guide the layout. Give "
            f"{spelled('edge_cost', 'weight')}, or {spelled('edge_cost', None)}."
        )
    if "edge_cost" in fields and "weight" not in fields.values() and graph.directed:
        on_edges.pop("weight", None)
    source = AttributedGraph(src, dst, len(ids), names, on_nodes, on_edges)
    source.is_text, source.is_directed = True, bool(graph.directed)
    return build(source, fields, time_unit)


def _parsed(text: str) -> Any:
    """Graphviz reports faults only on the process's stderr, and may go on with part of a graph."""
    with needing("dot"):
        import pygraphviz

    if len(_OPENING.findall(text)) > 1:
        raise FormatError("The file has several graphs. Keep one in each file.")
    with _PARSING, tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            graph = pygraphviz.AGraph(string=text)
        except (ValueError, LookupError):
            graph = None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        fault = re.search("^(?:Error|Warning): (.*)", log.read().decode(errors="replace"), re.M)
    if fault or graph is None:
        cause = fault[1] if fault else "it has no graph in UTF-8"
        raise FormatError(f"This is not valid DOT: {cause}. Check it with Graphviz's dot.")
    return graph


def _columns(items: list[Any], declared: Any) -> dict[str, list[Any]]:
    names = [name for name in declared if not _DRAWING.fullmatch(name)]
    columns = {name: [item.attr[name] or ABSENT for item in items] for name in names}
    return {name: own for name, own in columns.items() if any(v is not ABSENT for v in own)}


def _label(label: str, key: str) -> str:
    """On one line. `\\N` stands for the node's id."""
    return " ".join(re.sub(r"\\[nlr]", " ", (label or key).replace("\\N", key)).split())
