"""Matching the rows of a pandas Series or DataFrame by its index. pandas is never imported."""

from typing import Any

import numpy as np

from tensorlogic import _core
from tensorlogic._edges import unpadded
from tensorlogic.errors import GraphError


def _index(values: Any) -> Any:
    return values.index if hasattr(values, "iloc") else None


def _is_numbered(index: Any) -> bool:
    """Whether it may be the row numbers of a table, which sorting or filtering has disturbed."""
    return getattr(index.dtype, "kind", "O") in "iu"


def with_isolated_nodes(labels: list[str], *per_node: Any) -> list[str]:
    """The names that the edges mention, and then those that only an index has."""
    indexes = [i for i in map(_index, per_node) if i is not None]
    indexed = [[*map(unpadded, index)] for index in indexes]
    covering = (names for names in indexed if set(names).issuperset(labels))
    return [*dict.fromkeys([*labels, *(name for names in covering for name in names)])]


def by_node(values: Any, what: str, labels: list[str] | None, names: Any) -> Any:
    """A row for each node, in the nodes' order. `names` is that argument of `from_edges`."""
    if (index := _index(values)) is None:
        return values
    if _index(names) is not None and _is_numbered(index) and _is_numbered(names.index):
        return _like(values, names)
    if labels is None:
        if not _is_numbered(index) or not np.array_equal(np.sort(index), np.arange(len(index))):
            raise GraphError(
                f"The nodes are numbered from 0, but {what} has the index {[*index[:3]]}... "
                f"Give the edges by those names, or give {what}.to_numpy() to match by position."
            )
        return values.sort_index()
    rows = {unpadded(key): at for at, key in enumerate(index)}
    if names is not None and _is_numbered(index) and np.array_equal(index, np.arange(len(index))):
        return values
    if missing := [label for label in labels if label not in rows]:
        hint = _core.suggest(missing[0], [*rows][:100_000])
        raise GraphError(
            f"{what} is matched by its index, which lacks '{missing[0]}'.{hint} Index it by the "
            "tasks' names, or give its table's column of names as names=."
        )
    if len(rows) < len(index):
        raise GraphError(f"The index of {what} has a name twice. Keep one row for each task.")
    return values.iloc[[rows[label] for label in labels]]


def by_edge(values: Any, what: str, src: Any, dst: Any) -> Any:
    """A row for each edge: by its two ends if those are the index, or else as `src` is indexed."""
    if (index := _index(values)) is None:
        return values
    if index.nlevels != 2 or (_index(src) is not None and index.equals(src.index)):
        return _like(values, src)
    rows = {(unpadded(a), unpadded(b)): at for at, (a, b) in enumerate(index)}
    if len(rows) < len(index):
        raise GraphError(f"The index of {what} has an edge twice. Keep one row for each edge.")
    try:
        return values.iloc[[rows[unpadded(a), unpadded(b)] for a, b in zip(src, dst, strict=False)]]
    except KeyError as error:
        raise GraphError(f"{what} is matched by its index, which lacks the edge {error}.") from None


def _like(values: Any, column: Any) -> Any:
    """In the order of another column, if both have the same rows."""
    own, other = values.index, _index(column)
    if other is None or own.equals(other) or not (own.is_unique and other.is_unique):
        return values
    return values.loc[other] if other.isin(own).all() else values
