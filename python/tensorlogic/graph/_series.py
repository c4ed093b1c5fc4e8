"""Matching the rows of a pandas Series or DataFrame by its index. pandas is never imported."""

from typing import Any

import numpy as np

from tensorlogic import _core
from tensorlogic.errors import GraphError
from tensorlogic.graph._edges import unpadded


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
    if labels is None:
        if not _is_numbered(index) or not np.array_equal(np.sort(index), np.arange(len(index))):
            raise GraphError(
                f"The nodes are numbered from 0, but {what} has the index {[*index[:3]]}... "
                f"Give the edges by those names, or give {what}.to_numpy() to match by position."
            )
        return values.sort_index()
    rows = {unpadded(key): at for at, key in enumerate(index)}
    missing = [label for label in labels if label not in rows]
    if names is not None and (same := _same_rows(index, names)) is not None:
        if not missing and _is_numbered(index) and [rows[name] for name in labels] != [*same]:
            raise GraphError(
                f"The index of {what} may hold the tasks' names or row numbers, which disagree. "
                f"Give {what}.rename(str) to match by name, or {what}.to_numpy() by position."
            )
        if missing or _is_numbered(index):
            return values.iloc[same]
    if missing:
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
    if (same := _same_rows(index, dst if _index(src) is None else src)) is not None:
        return values.iloc[same]
    if index.nlevels != 2:
        raise GraphError(
            f"The index of {what}, {[*index[:3]]}..., does not match the rows of the edges. Take "
            f"src, dst and {what} from one table, or give {what}.to_numpy() to match by position."
        )
    rows = {(unpadded(a), unpadded(b)): at for at, (a, b) in enumerate(index)}
    if len(rows) < len(index):
        raise GraphError(f"The index of {what} has an edge twice. Keep one row for each edge.")
    try:
        return values.iloc[[rows[unpadded(a), unpadded(b)] for a, b in zip(src, dst, strict=False)]]
    except KeyError as error:
        raise GraphError(f"{what} is matched by its index, which lacks the edge {error}.") from None


def _same_rows(index: Any, column: Any) -> Any:
    """Where each row of a column is in the index, or `None`. A list's rows are 0, 1, 2..."""
    in_order, other = np.arange(len(index)), _index(column)
    if other is None:
        return in_order if _is_numbered(index) and np.array_equal(index, in_order) else None
    if index.equals(other):
        return in_order
    if not (index.is_unique and other.is_unique and index.nlevels == other.nlevels == 1):
        return None
    found = index.get_indexer(other)
    return found if (found >= 0).all() else None
