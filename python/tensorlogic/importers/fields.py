"""From the attributes of a task graph's nodes and edges to its times and sizes.

An attribute is read if it is the only one with a usual name, or if `fields` names it. A time is
never assumed while a number that could be the time is left unread.
"""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from numbers import Number, Real
from typing import Any

import numpy as np

from tensorlogic import _core
from tensorlogic._edges import unpadded
from tensorlogic._numbers import IntArray, amount
from tensorlogic.errors import GraphError
from tensorlogic.graph import Graph

Fields = Mapping[str, str | None]
# By attribute, a value for each node or for each edge.
Columns = Mapping[str, Sequence[Any]]
# The value where a node or an edge lacks the attribute.
ABSENT: Any = object()

_TIMES, _SIZES = {"cost", "duration", "weight", "time", "runtime"}, {"nbytes", "bytes"}
_USUAL_NAMES = {
    "name": set[str](),
    "cost": _TIMES,
    "nbytes": _SIZES,
    "edge_cost": _TIMES | {"edge_cost"},
    "edge_bytes": _SIZES | {"edge_bytes"},
}
USUAL = {"name", "size"}.union(*_USUAL_NAMES.values())
# These may hold numbers, but no one means a time by them.
_IDENTIFIERS = {"id", "index", "key", "name", "label"}


def checked_fields(fields: Fields | None) -> Fields:
    if not isinstance(fields, Mapping | None):
        raise GraphError(f"fields is a dict, as in {{'cost': 'duration'}}, not {fields!r}.")
    known = [*_USUAL_NAMES, "src", "dst"]
    for field, attribute in (fields or {}).items():
        if field not in known:
            hint = _core.suggest(str(field), known) or f" They are {', '.join(known)}."
            raise GraphError(f"{field!r} is not a field.{hint}")
        if not isinstance(attribute, str | None):
            raise GraphError(f"The field '{field}' takes an attribute's name, not {attribute!r}.")
    return fields or {}


def spelled(field: str, attribute: str | None) -> str:
    """How to give a field in Python, and on the command line."""
    flag = shlex.quote(f"{field}={'none' if attribute is None else attribute}")
    return f"fields={{{field!r}: {attribute!r}}} (--field {flag})"


def bare(attribute: str) -> str:
    """An attribute's name without its letter case or its owner: `time` for `gpu.Time`."""
    return unpadded(attribute).rpartition(".")[2].lower()


@dataclass
class AttributedGraph:
    """A graph as its source has it. Nodes with no `keys` are known by their numbers."""

    src: IntArray
    dst: IntArray
    num_nodes: int
    keys: Sequence[Any] | None
    nodes: Columns
    edges: Columns

    def key(self, node: int) -> Any:
        return node if self.keys is None else self.keys[node]

    def columns(self, field: str) -> Columns:
        return self.edges if field.startswith("edge_") else self.nodes

    def place(self, field: str, at: int) -> str:
        if field.startswith("edge_"):
            return f"the edge from '{self.key(self.src[at])}' to '{self.key(self.dst[at])}'"
        return f"'{self.key(at)}'"


def task_graph(source: AttributedGraph, fields: Fields, time_unit: str | None) -> Graph:
    for field in fields.keys() - _USUAL_NAMES:
        raise GraphError(f"A graph has its own edges, so leave '{field}' out of fields.")
    chosen = _choose_all(source, fields)
    if (attribute := chosen["name"]) is not None:
        source.keys = _values(source, "name", attribute, ABSENT)
    nbytes, edge_bytes = (_sizes(source, f, chosen[f]) for f in ("nbytes", "edge_bytes"))
    if chosen["cost"] is None and "cost" not in fields and chosen["edge_cost"] is not None:
        # As in networkx, an edge with no weight has a weight of 1.
        default = 1 if chosen["edge_cost"] == "weight" else ABSENT
        times = _times(source, "edge_cost", chosen["edge_cost"], default, time_unit)
        return _with_tasks_on_edges(source, times, nbytes, edge_bytes, time_unit)
    cost: Any = None if time_unit is None else np.ones(source.num_nodes, np.int64)
    if chosen["cost"] is not None:
        default = 1 if chosen["cost"] == "cost" else ABSENT
        cost = _times(source, "cost", chosen["cost"], default, time_unit)
    edge_cost = chosen["edge_cost"] and _times(
        source, "edge_cost", chosen["edge_cost"], 0, time_unit
    )
    if nbytes is not None and edge_cost:
        raise GraphError(
            f"The nodes' '{chosen['nbytes']}' and the edges' '{chosen['edge_cost']}' both say how "
            f"long a transfer takes. Give {spelled('edge_cost', None)}, or "
            f"{spelled('nbytes', None)}."
        )
    return Graph.from_edges(
        source.src,
        source.dst,
        num_nodes=source.num_nodes,
        cost=cost,
        nbytes=nbytes,
        edge_cost=edge_cost or None,
        edge_bytes=edge_bytes,
        names=source.keys,
        time_unit=time_unit,
    )


def _choose_all(source: AttributedGraph, fields: Fields) -> dict[str, str | None]:
    """The attribute that is read for each field."""
    chosen = {field: _choose(source, field, fields, own) for field, own in _USUAL_NAMES.items()}
    has_times = any(chosen[field] or field in fields for field in ("cost", "edge_cost"))
    if has_times and not any(chosen[f] or f in fields for f in ("nbytes", "edge_bytes")):
        # Until the time is known, `size` may as well be the amount of work.
        for field in ("nbytes", "edge_bytes"):
            chosen[field] = _choose(source, field, fields, {"size"})
    if chosen["nbytes"] and chosen["edge_bytes"]:
        raise GraphError(
            f"Both the nodes' '{chosen['nbytes']}' and the edges' '{chosen['edge_bytes']}' may be "
            f"what is sent. Give {spelled('edge_bytes', None)} or {spelled('nbytes', None)}."
        )
    if chosen["cost"] is None and "cost" not in fields and not fields.get("edge_cost"):
        _refuse_unread_numbers(source, "cost", chosen)
        if chosen["edge_cost"] is None and "edge_cost" not in fields:
            _refuse_unread_numbers(source, "edge_cost", chosen)
    return chosen


def _choose(source: AttributedGraph, field: str, fields: Fields, names: set[str]) -> str | None:
    columns, holders = source.columns(field), "edges" if field.startswith("edge_") else "nodes"
    if field not in fields:
        taken = {n.lower() for f, n in fields.items() if n and source.columns(f) is columns}
        usual = [n for n in columns if bare(n) in names and not taken & {n.lower(), bare(n)}]
    elif (attribute := fields[field]) is None or attribute in columns:
        return attribute
    elif not (usual := [n for n in columns if attribute.lower() in (n.lower(), bare(n))]):
        hint = _core.suggest(attribute, [*columns]) or f" They have: {[*columns][:8]}."
        raise GraphError(f"The {holders} have no attribute '{attribute}' for '{field}'.{hint}")
    if len(usual) > 1:
        raise GraphError(
            f"The {holders} have {' and '.join(map(repr, usual))}, any of which may be the "
            f"{field}. Say which, as in {spelled(field, usual[0])}."
        )
    return usual[0] if usual else None


def _refuse_unread_numbers(source: AttributedGraph, field: str, chosen: Fields) -> None:
    columns = source.columns(field)
    read = {name for other, name in chosen.items() if source.columns(other) is columns}
    for name, values in columns.items():
        if name not in read and bare(name) not in _IDENTIFIERS and any(map(_is_number, values)):
            holders = "edges" if field == "edge_cost" else "nodes"
            on_edges = chosen["edge_cost"]
            otherwise = (
                f"If the times are on the edges alone, give {spelled('edge_cost', on_edges)}. "
                if on_edges
                else ""
            )
            raise GraphError(
                f"The {holders} have numbers in '{name}'. If those are the times, give "
                f"{spelled(field, name)}. {otherwise}For a cost of 1 each, give "
                f"{spelled('cost', None)}."
            )


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        # Formats such as DOT have only text.
        return value.strip()[:1].isdigit()
    return isinstance(value, Number | timedelta) and not isinstance(value, bool)


def _values(source: AttributedGraph, field: str, attribute: str, default: Any) -> list[Any]:
    values = [default if v is ABSENT else v for v in source.columns(field)[attribute]]
    for at in (at for at, value in enumerate(values) if value is ABSENT):
        raise GraphError(f"There is no '{attribute}' for {source.place(field, at)}. Give it one.")
    return values


def _times(
    source: AttributedGraph, field: str, attribute: str, default: Any, time_unit: str | None
) -> list[Any]:
    times = _values(source, field, attribute, default)
    if {*map(type, times)} <= {int} and min(times, default=0) >= 0:
        return times
    for at, time in enumerate(times):
        if isinstance(time, bool | np.timedelta64) or not isinstance(time, float | Real):
            place = source.place(field, at)
            raise GraphError(f"The {attribute} of {place} must be a number, not {time!r}.")
        if not 0 <= float(time) < np.inf:
            problem = "not be negative, infinite or NaN"
        elif time_unit is None and time % 1:
            problem = "hold integers (nanoseconds) unless a time_unit is given"
        else:
            continue
        raise GraphError(f"{attribute} must {problem}, but {source.place(field, at)} has {time}.")
    # Files such as GraphML give whole numbers as floats.
    return times if time_unit else [*map(int, times)]


def _sizes(source: AttributedGraph, field: str, attribute: str | None) -> list[int] | None:
    if attribute is None:
        return None
    sizes = _values(source, field, attribute, 0)
    if {*map(type, sizes)} <= {int} and min(sizes, default=0) >= 0:
        return sizes
    try:
        return [
            amount(size, f"The {attribute} of {source.place(field, at)}")
            for at, size in enumerate(sizes)
        ]
    except GraphError as error:
        raise GraphError(
            f"{error} If it is no size in bytes, give {spelled(field, None)}."
        ) from None


def _with_tasks_on_edges(
    source: AttributedGraph,
    times: list[Any],
    nbytes: list[int] | None,
    edge_bytes: list[int] | None,
    time_unit: str | None,
) -> Graph:
    """Where only edges take time, each is a task, and the nodes are the events between them."""
    names, seen = [str(source.key(node)) for node in range(source.num_nodes)], Counter[str]()
    for a, b in zip(source.src.tolist(), source.dst.tolist(), strict=True):
        seen[name := f"{names[a]} -> {names[b]}"] += 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    tasks = np.arange(source.num_nodes, len(names))
    return Graph.from_edges(
        np.concatenate([source.src, tasks]),
        np.concatenate([tasks, source.dst]),
        cost=[0] * source.num_nodes + times,
        nbytes=(nbytes or [0] * source.num_nodes) + (edge_bytes or [0] * len(times)),
        names=names,
        time_unit=time_unit,
    )
