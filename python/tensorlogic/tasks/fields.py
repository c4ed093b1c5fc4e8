"""From the attributes of a task graph's nodes and edges to its times and sizes.

An attribute is read if it is the only one with a usual name, or if `fields` names it. A time is
never assumed while a number that could be the time is left unread.
"""

import inspect
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, lru_cache
from itertools import compress
from numbers import Number, Real
from typing import Any

import numpy as np

from tensorlogic import _core
from tensorlogic._numbers import IntArray, amount
from tensorlogic.errors import GraphError
from tensorlogic.graph import Graph
from tensorlogic.graph._edges import unpadded

Fields = Mapping[str, str | None]
# By attribute, a value for each node or for each edge.
Columns = Mapping[str, Sequence[Any]]
# The value where a node or an edge lacks the attribute.
ABSENT: Any = object()

TIMES, _SIZES = {"cost", "duration", "weight", "time", "runtime"}, {"nbytes", "bytes"}
_USUAL_NAMES = {
    "name": set[str](),
    "cost": TIMES,
    "nbytes": _SIZES,
    "edge_cost": TIMES | {"edge_cost"},
    "edge_bytes": _SIZES | {"edge_bytes"},
}
USUAL = {"name", "size"}.union(*_USUAL_NAMES.values())
# These attributes may hold numbers, but never a duration.
_IDENTIFIERS = {"id", "index", "key", "name", "label"}
# Formats such as DOT have only text. `PT5M` is five minutes in ISO 8601.
_NUMERIC_TEXT = re.compile(r"\s*([-+]?\.?|PT)\d")
# The objects of these modules are values, not records of a task.
_VALUE_MODULES = {"builtins", "collections", "datetime", "numpy", "pandas", "pathlib", "uuid"}


def checked_fields(fields: Fields | None) -> Fields:
    if not isinstance(fields, Mapping | None):
        raise GraphError(f"fields is a dict, as in {{'cost': 'duration'}}, not {fields!r}.")
    known = [*_USUAL_NAMES, "after", "src", "dst"]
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
    # networkx drops a GraphML default that is declared `for="all"`.
    is_graphml: bool = False
    # Whether numbers are written as text, as in a table.
    is_text: bool = False
    is_directed: bool = True

    def key(self, node: int) -> Any:
        return node if self.keys is None else self.keys[node]

    def columns(self, field: str) -> Columns:
        return self.edges if field.startswith("edge_") else self.nodes

    def replace(self, field: str, attribute: str, values: Sequence[Any]) -> None:
        if field.startswith("edge_"):
            self.edges = {**self.edges, attribute: values}
        else:
            self.nodes = {**self.nodes, attribute: values}

    def place(self, field: str, at: int) -> str:
        if field.startswith("edge_"):
            return f"the edge from '{self.key(self.src[at])}' to '{self.key(self.dst[at])}'"
        return f"'{self.key(at)}'"


def task_graph(source: AttributedGraph, fields: Fields, time_unit: str | None) -> Graph:
    return assemble(source, choose_attributes(source, fields), fields, time_unit)


def assemble(
    source: AttributedGraph, chosen: Fields, fields: Fields, time_unit: str | None
) -> Graph:
    if (attribute := chosen["name"]) is not None:
        source.keys = _values(source, "name", attribute, ABSENT)
    if not source.is_directed:
        return _undirected(source, chosen, fields, time_unit)
    nbytes, edge_bytes = (_sizes(source, f, chosen[f]) for f in ("nbytes", "edge_bytes"))
    if chosen["cost"] is None and "cost" not in fields and chosen["edge_cost"] is not None:
        default = _default("edge_cost", chosen, fields)
        times = _times(source, "edge_cost", chosen["edge_cost"], default, time_unit)
        return _with_tasks_on_edges(source, times, nbytes, edge_bytes, time_unit)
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
        cost=_costs(source, chosen, fields, time_unit),
        nbytes=nbytes,
        edge_cost=edge_cost or None,
        edge_bytes=edge_bytes,
        names=source.keys,
        time_unit=time_unit,
    )


def _costs(source: AttributedGraph, chosen: Fields, fields: Fields, time_unit: str | None) -> Any:
    if (attribute := chosen["cost"]) is not None:
        return _times(source, "cost", attribute, _default("cost", chosen, fields), time_unit)
    return None if time_unit is None else np.ones(source.num_nodes, np.int64)


def _undirected(
    source: AttributedGraph, chosen: Fields, fields: Fields, time_unit: str | None
) -> Graph:
    """Each edge is a tensor of its weight, from its lower end, so that the volume is the cut."""
    weights = _sizes(source, "edge_bytes", chosen["edge_bytes"], 1) or [1] * len(source.src)
    is_edge = source.src != source.dst
    graph = Graph.from_edges(
        np.minimum(source.src, source.dst)[is_edge],
        np.maximum(source.src, source.dst)[is_edge],
        num_nodes=source.num_nodes,
        cost=_costs(source, chosen, fields, time_unit),
        edge_bytes=[*compress(weights, is_edge.tolist())],
        names=source.keys,
        time_unit=time_unit,
    )
    graph._note(is_undirected=True)
    return graph


def choose_attributes(source: AttributedGraph, fields: Fields) -> dict[str, str | None]:
    """The attribute that is read for each field."""
    for field in fields.keys() - _USUAL_NAMES:
        raise GraphError(f"A graph has its own edges, so leave '{field}' out of fields.")
    if not source.is_directed:
        weight = _choose(source, "edge_bytes", fields, TIMES | _USUAL_NAMES["edge_bytes"])
        fields = {**fields, "nbytes": None, "edge_cost": None, "edge_bytes": weight}
    chosen = {field: _choose(source, field, fields, own) for field, own in _USUAL_NAMES.items()}
    has_times = any(chosen[field] or field in fields for field in ("cost", "edge_cost"))
    if has_times and not any(chosen[f] or f in fields for f in ("nbytes", "edge_bytes")):
        # If no attribute gives the time, `size` could mean work as well as bytes.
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
    for field in ("cost", "edge_cost"):
        default = _default(field, chosen, fields)
        if (name := chosen[field]) and field not in fields and default is not ABSENT:
            _refuse_doubtful_gaps(source, field, name, chosen, default)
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
    if (name := _unread(source, field, chosen)) is None:
        return
    holders, on_edges = "edges" if field == "edge_cost" else "nodes", chosen["edge_cost"]
    if source.is_text or any(isinstance(value, Real) for value in source.columns(field)[name]):
        found = f"have numbers in '{name}'. If those are the times, give {spelled(field, name)}"
    else:
        found = f"may have times in '{name}'. If so, give each a plain number called 'duration'"
    if on_edges:
        found += f". If the times are on the edges alone, give {spelled('edge_cost', on_edges)}"
    raise GraphError(f"The {holders} {found}. For a cost of 1 each, give {spelled('cost', None)}.")


def _refuse_doubtful_gaps(
    source: AttributedGraph, field: str, name: str, chosen: Fields, default: int
) -> None:
    """A missing time takes its default only if it cannot be somewhere else."""
    gaps = [at for at, value in enumerate(source.columns(field)[name]) if value is ABSENT]
    if gaps and source.is_graphml:
        at, doubt = gaps[0], 'networkx drops a GraphML default that is for="all"'
    elif other := _unread(source, field, chosen, gaps):
        at = next(at for at in gaps if _unread(source, field, chosen, [at]) == other)
        doubt = f"its '{other}' may be the time"
    else:
        return
    raise GraphError(
        f"There is no '{name}' for {source.place(field, at)}, and {doubt}. Give it one, or give "
        f"{spelled(field, name)} to count {default} where it is missing."
    )


def _unread(
    source: AttributedGraph, field: str, chosen: Fields, rows: Sequence[int] | None = None
) -> str | None:
    """An attribute that is not read and may hold a time, in these rows or in any."""
    columns = source.columns(field)
    others = [n for f, n in chosen.items() if n and f != field and source.columns(f) is columns]
    known = _IDENTIFIERS | {*map(bare, others)}
    # An object's attributes come after the object, and make the clearer message.
    for name in reversed([*columns]):
        values = columns[name] if rows is None else [columns[name][at] for at in rows]
        if bare(name) not in known and _hold_a_number(values, known):
            return name
    return None


def _hold_a_number(values: Iterable[Any], known: set[str]) -> bool:
    """Whether there may be a number or a time at any depth, other than under a `known` name."""
    pending, seen = [*values], dict[int, Any]()
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            if _NUMERIC_TEXT.match(value):
                return True
        elif isinstance(value, bool | Enum) or id(value) in seen:
            continue
        elif isinstance(value, Number | timedelta | date | property | cached_property):
            return True
        elif hasattr(value, "shape") and not isinstance(value, type):
            if getattr(getattr(value, "dtype", None), "kind", "O") not in "bSU":
                return True
        else:
            seen[id(value)] = value
            pending += [v for name, v in _contents(value) if bare(str(name)) not in known]
    return False


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    """What a container or an object holds, by name. No property is run."""
    if isinstance(value, Mapping):
        return value.items()
    kind: type = type(value)
    if has_attributes(kind):
        members = _members(kind)
        stored = {
            n: getattr(value, n, None)
            for n, m in members
            if inspect.isdatadescriptor(m) and not isinstance(m, property)
        }
        return (dict(members) | stored | getattr(value, "__dict__", {})).items()
    return enumerate(value) if isinstance(value, list | tuple | set | frozenset) else ()


@lru_cache
def _members(kind: type) -> list[tuple[str, Any]]:
    """A class's slots, constants and properties. A method named as a time counts as a property."""
    return [
        (name, property(member) if inspect.isfunction(member) else member)
        for name, member in inspect.getmembers_static(kind)
        if not name.startswith("__") and (name.lower() in TIMES or not inspect.isfunction(member))
    ]


def has_attributes(kind: type) -> bool:
    is_record = hasattr(kind, "_fields") or not issubclass(kind, Number | str | tuple | Enum)
    return is_record and kind.__module__.partition(".")[0] not in _VALUE_MODULES


def _default(field: str, chosen: Fields, fields: Fields) -> Any:
    """The time of a node or an edge that has none. As in networkx, a missing weight is 1."""
    if field == "edge_cost" and (chosen["cost"] is not None or "cost" in fields):
        return 0
    return 1 if chosen[field] == ("cost" if field == "cost" else "weight") else ABSENT


def _values(source: AttributedGraph, field: str, attribute: str, default: Any) -> list[Any]:
    values = [default if v is ABSENT else v for v in source.columns(field)[attribute]]
    for at in (
        at for at, value in enumerate(values if default is ABSENT else ()) if value is ABSENT
    ):
        raise GraphError(f"There is no '{attribute}' for {source.place(field, at)}. Give it one.")
    return values


def _times(
    source: AttributedGraph, field: str, attribute: str, default: Any, time_unit: str | None
) -> list[Any]:
    times = _values(source, field, attribute, default)
    if {*map(type, times)} <= {int} and min(times, default=0) >= 0:
        return times
    way_out = f"If it is no time, give {spelled(field, None)}."
    for at, time in enumerate(times):
        if isinstance(time, bool | np.timedelta64) or not isinstance(time, float | Real):
            place = source.place(field, at)
            raise GraphError(
                f"The {attribute} of {place} must be a number, not {time!r}. {way_out}"
            )
        if not 0 <= float(time) < np.inf:
            problem = "not be negative, infinite or NaN"
        elif time_unit is None and time % 1:
            problem = "hold integers (nanoseconds) unless a time_unit (--time-unit s) is given"
        else:
            continue
        place = source.place(field, at)
        raise GraphError(f"{attribute} must {problem}, but {place} has {time}. {way_out}")
    # Files such as GraphML give whole numbers as floats.
    return times if time_unit else [*map(int, times)]


def _sizes(
    source: AttributedGraph, field: str, attribute: str | None, default: int = 0
) -> list[int] | None:
    if attribute is None:
        return None
    sizes = _values(source, field, attribute, default)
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
