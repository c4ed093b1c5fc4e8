"""Task graphs from networkx, rustworkx, SciPy and `.npz` files. None of them is imported here."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from numbers import Real
from typing import Any

import numpy as np

from tensorlogic._files import StrPath, read_arrays
from tensorlogic._numbers import amount
from tensorlogic.errors import FormatError, GraphError
from tensorlogic.graph import Graph

_KEYS = (
    "src",
    "dst",
    "num_nodes",
    "cost",
    "nbytes",
    "edge_cost",
    "edge_bytes",
    "names",
    "time_unit",
)


def from_library(source: object, time_unit: str | None) -> Graph | None:
    """`None` if the object is of none of these libraries."""
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if "networkx" in packages:
        return _from_networkx(source, time_unit)
    if "rustworkx" in packages or type(source).__name__ in ("PyDiGraph", "PyGraph"):
        return _from_rustworkx(source, time_unit)
    if "scipy" in packages and hasattr(source, "tocoo"):
        return _from_matrix(source, time_unit)
    return None


def _require_directed(is_directed: bool, source: object, instead: str) -> None:
    if not is_directed:
        raise GraphError(
            f"The {type(source).__name__} is undirected, so it does not say which task goes first. "
            f"Give a {instead}."
        )


def _from_networkx(source: Any, time_unit: str | None) -> Graph:
    _require_directed(source.is_directed(), source, "DiGraph")
    keys, attributes = list(source), [own for _, own in source.nodes(data=True)]
    numbers, successors = dict(zip(keys, range(len(keys)), strict=True)), dict(source.adjacency())
    lists = [successors[key] for key in keys]
    for key, _, own in islice(source.edges(data=True), 1):
        if "nbytes" in own:
            message = (
                f"The edge from '{key}' has nbytes, which is read only from nodes. For a size "
            )
            warnings.warn(f"{message}on each edge, use Graph.from_edges.", RuntimeWarning, 4)
    src = np.repeat(np.arange(len(keys)), np.fromiter(map(len, lists), np.int64, len(keys)))
    dst = np.fromiter(map(numbers.__getitem__, chain.from_iterable(lists)), np.int64, len(src))
    return _with_attributes(src, dst, keys, attributes, time_unit)


def _from_rustworkx(source: Any, time_unit: str | None) -> Graph:
    """A node's key is its payload, or the `name` in that, or else its index."""
    _require_directed(hasattr(source, "in_degree"), source, "PyDiGraph")
    indices, payloads = np.asarray(source.node_indices(), np.int64), source.nodes()
    attributes = [own if isinstance(own, Mapping) else {} for own in payloads]
    keys = [
        own.get("name", index)
        if isinstance(own, Mapping)
        else own
        if isinstance(own, str | int | tuple)
        else index
        for index, own in zip(indices.tolist(), payloads, strict=True)
    ]
    keys = keys if len({*map(str, keys)}) == len(keys) else indices.tolist()
    # Removing a node leaves a gap among the indices.
    src, dst = np.searchsorted(indices, np.asarray(source.edge_list(), np.int64).reshape(-1, 2)).T
    return _with_attributes(src, dst, keys, attributes, time_unit)


def _with_attributes(
    src: Any,
    dst: Any,
    keys: list[Any],
    attributes: Sequence[Mapping[str, Any]],
    time_unit: str | None,
) -> Graph:
    costs = [own.get("cost", 1) for own in attributes]
    if time_unit is None and not all(type(cost) is int for cost in costs):
        # Files such as GraphML give whole numbers as floats.
        costs = [int(c) if isinstance(c, float) and c.is_integer() else c for c in costs]
    for key, cost in zip(keys, costs, strict=True):
        if type(cost) not in (int, float) and (
            isinstance(cost, bool | np.timedelta64) or not isinstance(cost, Real)
        ):
            raise GraphError(f"The cost of '{key}' must be a number, not {cost!r}.")
    sizes = [own.get("nbytes", 0) for own in attributes]
    if not all(type(size) is int and size >= 0 for size in sizes):
        sizes = [
            amount(size, f"The nbytes of '{key}'") for key, size in zip(keys, sizes, strict=True)
        ]
    return Graph.from_edges(src, dst, cost=costs, nbytes=sizes, names=keys, time_unit=time_unit)


def _from_matrix(matrix: Any, time_unit: str | None) -> Graph:
    """Every stored entry is an edge, whatever its value."""
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
        raise GraphError(
            f"The matrix has shape {matrix.shape}, but must be square: a row and a column for "
            "each node."
        )
    count = matrix.shape[0]
    cost = None if time_unit is None else np.ones(count, np.int64)
    graph = Graph.from_edges(*_entries(matrix), num_nodes=count, cost=cost, time_unit=time_unit)
    graph._native.name_by_number()
    return graph


def _entries(matrix: Any) -> tuple[Any, Any]:
    """The row and the column of each stored entry."""
    if matrix.format in ("csr", "csc"):
        # An entry's row is the number of rows that end before it. `tocoo` takes thrice as long.
        ends = np.bincount(matrix.indptr[1:], minlength=1)[:-1]
        outer, inner = np.cumsum(ends, out=ends), matrix.indices[: len(ends)]
        return (outer, inner) if matrix.format == "csr" else (inner, outer)
    entries = matrix.tocoo(copy=matrix.format == "bsr")
    if matrix.format == "bsr":
        # Its blocks are padded with them.
        entries.eliminate_zeros()
    return entries.row, entries.col


def from_npz(path: StrPath, time_unit: str | None) -> Graph:
    arrays: dict[str, Any] = read_arrays(path)
    if "format" in arrays and "shape" in arrays:
        raise FormatError(
            f"'{path}' holds a sparse matrix. Give scipy.sparse.load_npz(path) to load."
        )
    for key in (key for key in arrays if key not in _KEYS):
        raise FormatError(f"'{path}' has an array '{key}', which is none of: {', '.join(_KEYS)}.")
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
