"""Task graphs from networkx, rustworkx, SciPy and `.npz` files. None of them is imported here."""

import inspect
from collections.abc import Mapping, Sequence
from itertools import chain, compress
from numbers import Number
from typing import Any

import numpy as np

from tensorlogic import _core
from tensorlogic._files import StrPath, read_arrays
from tensorlogic.errors import FormatError, GraphError
from tensorlogic.graph import Graph
from tensorlogic.tasks.fields import (
    ABSENT,
    USUAL,
    AttributedGraph,
    Columns,
    Fields,
    bare,
    has_attributes,
    spelled,
    task_graph,
)

# An `.npz` file holds the arguments of `Graph.from_edges`.
_KEYS = tuple(inspect.signature(Graph.from_edges).parameters)


def from_library(source: object, fields: Fields, time_unit: str | None) -> Graph | None:
    """`None` if the object is of none of these libraries."""
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if "networkx" in packages:
        return task_graph(from_networkx(source), fields, time_unit)
    if "rustworkx" in packages or type(source).__name__ in ("PyDiGraph", "PyGraph"):
        return task_graph(_from_rustworkx(source), fields, time_unit)
    if "scipy" in packages and hasattr(source, "tocoo"):
        graph = task_graph(from_matrix(source, fields), fields, time_unit)
        graph._native.name_by_number()
        return graph
    return None


def from_networkx(source: Any) -> AttributedGraph:
    keys, on_nodes = list(source), [own for _, own in source.nodes(data=True)]
    numbers, successors = dict(zip(keys, range(len(keys)), strict=True)), dict(source.adjacency())
    lists = [successors[key] for key in keys]
    src = np.repeat(np.arange(len(keys)), np.fromiter(map(len, lists), np.int64, len(keys)))
    dst = np.fromiter(map(numbers.__getitem__, chain.from_iterable(lists)), np.int64, len(src))
    on_edges = [*chain.from_iterable(own.values() for own in lists)]
    if source.is_multigraph():
        counts = [*map(len, on_edges)]
        src, dst = np.repeat(src, counts), np.repeat(dst, counts)
        on_edges = [own for parallel in on_edges for own in parallel.values()]
    if not (is_directed := source.is_directed()):
        # Each edge is listed from both ends.
        is_first = src < dst
        src, dst, on_edges = src[is_first], dst[is_first], [*compress(on_edges, is_first.tolist())]
    # GraphML's defaults are kept beside the graph.
    on_keys = {f"node.{name}": values for name, values in _payload_columns(keys).items()}
    nodes = _merge_spellings({**columns_of(on_nodes, source.graph.get("node_default")), **on_keys})
    edges = columns_of(on_edges, source.graph.get("edge_default"))
    is_graphml = "node_default" in source.graph
    return AttributedGraph(
        src, dst, len(keys), keys, nodes, edges, is_graphml, is_directed=is_directed
    )


def _from_rustworkx(source: Any) -> AttributedGraph:
    """A node's key is its payload, or the `name` in that, or else its index."""
    indices, payloads = np.asarray(source.node_indices(), np.int64), source.nodes()
    nodes = _payload_columns([{"payload": p} if isinstance(p, float) else p for p in payloads])
    keys = [own if isinstance(own, str | int | tuple) else ABSENT for own in payloads]
    keys = next(([*own] for name, own in nodes.items() if bare(name) == "name"), keys)
    keys = [at if key is ABSENT else key for at, key in zip(indices.tolist(), keys, strict=True)]
    keys = keys if len({*map(str, keys)}) == len(keys) else indices.tolist()
    # Removing a node leaves a gap among the indices.
    src, dst = np.searchsorted(indices, np.asarray(source.edge_list(), np.int64).reshape(-1, 2)).T
    weighted = [{"weight": own} if isinstance(own, Number) else own for own in source.edges()]
    edges, is_directed = _payload_columns(weighted), hasattr(source, "in_degree")
    return AttributedGraph(src, dst, len(keys), keys, nodes, edges, is_directed=is_directed)


def columns_of(rows: Sequence[Mapping[Any, Any]], defaults: Any = None) -> Columns:
    """The attributes of an object that is itself an attribute count too, as `owner.name`."""
    defaults = defaults if isinstance(defaults, Mapping) and rows else {}
    columns: dict[str, Sequence[Any]] = {}
    for name in dict.fromkeys(chain(chain.from_iterable(filter(None, rows)), defaults)):
        default = defaults.get(name, ABSENT)
        columns[str(name)] = [row.get(name, default) for row in rows]
    for owner, values in list(columns.items()):
        columns |= {f"{owner}.{n}": own for n, own in _payload_columns(values, nested=True).items()}
    return _merge_spellings(columns)


def _payload_columns(payloads: Sequence[Any], nested: bool = False) -> Columns:
    """The keys of those that are dicts, and the attributes of those that are objects."""
    kinds = {*map(type, payloads)}
    records = {kind for kind in kinds if issubclass(kind, Mapping) or has_attributes(kind)}
    if not records:
        return {}
    names = {kind: _declared(kind) for kind in records}

    def attributes(payload: Any) -> Mapping[Any, Any]:
        if type(payload) not in records:
            return {}
        if isinstance(payload, Mapping):
            return payload
        own = chain(getattr(payload, "__dict__", ()), names[type(payload)])
        return {name: getattr(payload, name, ABSENT) for name in own if not name.startswith("_")}

    rows = [*map(attributes, payloads)]
    if nested:
        # Objects may refer to each other without end, so only their plain values are read.
        rows = [{k: v for k, v in row.items() if isinstance(v, Number | str)} for row in rows]
        return columns_of(rows)
    # The payloads themselves are searched for numbers that none of their attributes shows.
    return {"payload": [p if type(p) in records else ABSENT for p in payloads], **columns_of(rows)}


def _declared(kind: type) -> list[str]:
    """A class's slots, tuple fields and constants, and those properties that may be a field."""
    members = inspect.getmembers_static(kind, lambda member: not inspect.isroutine(member))
    return [n for n, member in members if not isinstance(member, property) or n.lower() in USUAL]


def _merge_spellings(columns: dict[str, Sequence[Any]]) -> Columns:
    """`Cost` on some nodes and `cost` on the others are one attribute, as are two copies."""
    first_spelling: dict[str, str] = {}
    for name in list(columns):
        first = first_spelling.setdefault(bare(name), name)
        pairs = [*zip(columns[first], columns[name], strict=True)] if first != name else []
        if pairs and all(a is ABSENT or b is ABSENT or _is_copy(a, b) for a, b in pairs):
            columns[first] = [b if a is ABSENT else a for a, b in pairs]
            del columns[name]
    return columns


def _is_copy(a: Any, b: Any) -> bool:
    return isinstance(a, Number | str) and isinstance(b, Number | str) and a == b


def from_matrix(matrix: Any, fields: Fields) -> AttributedGraph:
    """Every stored entry is an edge. The entries' values are the edges' attribute `data`."""
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
        raise GraphError(
            f"The matrix has shape {matrix.shape}, but must be square: a row and a column for "
            "each node."
        )
    count = matrix.shape[0]
    if count > _core.MAX_NODES or matrix.nnz > _core.MAX_EDGES:
        raise GraphError(
            f"The matrix has {count:,} rows and {matrix.nnz:,} entries, past the limits of "
            f"{_core.MAX_NODES:,} nodes and {_core.MAX_EDGES:,} edges."
        )
    src, dst, values = _entries(matrix)
    # Entries that are all ones, negative or complex cannot be meant as times.
    may_be_times = values.dtype.kind in "iuf" and len(values) > 0
    may_be_times = may_be_times and values.min() >= 0 and not (values == 1).all()
    is_read = "data" in fields.values() or (may_be_times and "cost" not in fields)
    return AttributedGraph(src, dst, count, None, {}, {"data": values.tolist()} if is_read else {})


def _entries(matrix: Any) -> tuple[Any, Any, Any]:
    """The row, the column and the value of each stored entry."""
    if matrix.format in ("csr", "csc"):
        # An entry's row is the number of rows that end before it. `tocoo` takes thrice as long.
        ends = np.bincount(matrix.indptr[1:], minlength=1)[:-1]
        outer, inner = np.cumsum(ends, out=ends), matrix.indices[: len(ends)]
        values = matrix.data[: len(ends)]
        return (outer, inner, values) if matrix.format == "csr" else (inner, outer, values)
    entries = matrix.tocoo(copy=matrix.format == "bsr")
    if matrix.format == "bsr":
        # BSR pads its blocks with explicit zeros, which are not edges.
        entries.eliminate_zeros()
    return entries.row, entries.col, entries.data


def from_npz(path: StrPath, fields: Fields, time_unit: str | None) -> Graph:
    arrays: dict[str, Any] = read_arrays(path, most_rows=_core.MAX_EDGES)
    if "format" in arrays and "shape" in arrays:
        raise FormatError(
            f"'{path}' holds a sparse matrix. Give scipy.sparse.load_npz(path) to load."
        )
    for name in (name for name in fields.values() if name is not None and name not in arrays):
        raise FormatError(f"'{path}' has no array '{name}'. It has: {', '.join(arrays)}.")
    keys = {"names" if field == "name" else field: name for field, name in fields.items()}
    renamed = {key: arrays[name] for key, name in keys.items() if name is not None}
    arrays = {n: x for n, x in arrays.items() if n not in keys and n not in keys.values()} | renamed
    if fields.get("cost", "") is None:
        arrays = {key: array for key, array in arrays.items() if key in _KEYS}
    for key in (key for key in arrays if key not in _KEYS):
        raise FormatError(
            f"'{path}' has an array '{key}', which is none of: {', '.join(_KEYS)}. Say which it "
            f"is, as in {spelled('cost', key)}, or leave it out. For a cost of 1 each, give "
            f"{spelled('cost', None)}."
        )
    for key in (key for key in ("src", "dst") if key not in arrays):
        raise FormatError(
            f"'{path}' lacks '{key}'. Save it as numpy.savez(path, src=..., dst=...)."
        )
    for key in arrays.keys() & {"num_nodes", "time_unit"}:
        if arrays[key].size != 1:
            raise FormatError(f"In '{path}', {key} must be one value, not {arrays[key].size}.")
        arrays[key] = arrays[key].item()
    if arrays.setdefault("time_unit", time_unit) != (time_unit or arrays["time_unit"]):
        raise FormatError(f"'{path}' gives its times in {arrays['time_unit']}, not in {time_unit}.")
    try:
        return Graph.from_edges(**arrays)
    except GraphError as error:
        raise GraphError(f"'{path}': {error}") from None
