"""Benchmark formats whose tasks are numbers: Matrix Market, Standard Task Graph and METIS."""

import io
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tensorlogic._extras import needing
from tensorlogic.errors import FormatError
from tensorlogic.graph import Graph
from tensorlogic.tasks.fields import AttributedGraph, Fields
from tensorlogic.tasks.files.building import build, edge_ends, positions_of
from tensorlogic.tasks.libraries import from_matrix

# Each row becomes a named task, so a tiny file must not declare a hundred million of them.
MOST_EMPTY_ROWS = 1_000_000


def parse_matrix_market(text: str, fields: Fields, time_unit: str | None) -> Graph:
    """The diagonal is no dependency, and a symmetric matrix is an undirected graph."""
    with needing("scipy"):
        from scipy import sparse
        from scipy.io import mminfo, mmread

    data = f"{text}\n".encode()
    try:
        rows, _, entries, _, _, symmetry = mminfo(io.BytesIO(data))
        if entries > len(data) or rows > 2 * entries + MOST_EMPTY_ROWS:
            raise ValueError(f"it is too short for {rows:,} rows and {entries:,} entries")
        matrix = sparse.coo_array(mmread(io.BytesIO(data)))
    except (ValueError, OverflowError) as error:
        raise FormatError(f"This is not a valid Matrix Market file: {error}") from None
    keep = matrix.row != matrix.col if symmetry == "general" else matrix.row < matrix.col
    edges = (matrix.data[keep], (matrix.row[keep], matrix.col[keep]))
    source = from_matrix(sparse.coo_array(edges, matrix.shape), fields)
    source.keys, source.is_directed = range(1, rows + 1), symmetry == "general"
    return build(source, fields, time_unit)


def _rows(text: str, comment: str) -> Iterator[tuple[int, list[int]]]:
    """The numbers of each line that is not a comment."""
    for line, written in enumerate(text.split("\n"), start=1):
        words = written.partition(comment)[0].split()
        for word in (word for word in words if not word.isdecimal() or len(word) > 18):
            raise FormatError(f"{word[:40]!r} on line {line} is not a whole number, 0 or more.")
        if words or comment not in written:
            yield line, [*map(int, words)]


def parse_stg(text: str, fields: Fields, time_unit: str | None) -> Graph:
    """A line has a task, its time, and the number of its predecessors. Those follow, on that line,
    or each with a transfer time."""
    rows = ((line, row) for line, row in _rows(text, "#") if row)
    _, first = next(rows, (1, []))
    if len(first) != 1:
        raise FormatError("A Standard Task Graph file starts with the number of tasks alone.")
    ids, costs, task_lines, pairs, transfers, lines = [], [], [], [], [], []
    for line, row in rows:
        task, cost, count, *listed = row if len(row) >= 3 else [0, 0, -1]
        if not listed and 0 < count <= first[0] + 1:
            listed = [n for _ in range(count) for n in next(rows, (0, []))[1]]
        elif len(listed) == count:
            listed = [n for before in listed for n in (before, 0)]
        if len(listed) != 2 * count:
            raise FormatError(
                f"Line {line} should have a task, its time, the number of its predecessors, and "
                "so many predecessors."
            )
        ids.append(task)
        costs.append(cost)
        task_lines.append(line)
        pairs += [(before, task) for before in listed[::2]]
        transfers += listed[1::2]
        lines += [line] * count
    if len(ids) != first[0] + 2:
        raise FormatError(
            f"It promises {first[0]:,} tasks, an entry and an exit, but lists {len(ids):,} in all."
        )
    src, dst = edge_ends(pairs, positions_of(ids, task_lines.__getitem__), lines.__getitem__)
    on_edges = {"edge_cost": transfers} if any(transfers) else {}
    source = AttributedGraph(src, dst, len(ids), ids, {"cost": costs}, on_edges)
    return build(source, fields, time_unit, lines.__getitem__)


def parse_metis(text: str, fields: Fields, time_unit: str | None) -> Graph:
    """After the header, each line lists a vertex's neighbours. An empty line is a vertex too."""
    rows = _rows(text, "%")
    header = next((row for _, row in rows if row), [])
    count, num_edges, flags, weights = [*header, 0, 0, 0, 0][:4]
    if not 2 <= len(header) <= 4 or set(str(flags)) - {"0", "1"} or flags > 111 or weights > 1:
        raise FormatError(
            "A METIS file starts with its numbers of vertices and edges, and perhaps a format such "
            "as 011. Each vertex may have one weight."
        )
    has_size, has_weight, has_edge_weights = map(int, f"{flags:03}")
    costs, listed, lines = list[int](), Counter[tuple[int, int, int]](), list[int]()
    for line, row in rows:
        if len(lines) == count and not row:
            continue
        lines.append(line)
        own, rest = row[: has_size + has_weight], row[has_size + has_weight :]
        if len(own) < has_size + has_weight or (has_edge_weights and len(rest) % 2):
            raise FormatError(f"Line {line} lacks a weight that the format {flags:03} promises.")
        costs.append(own[-1] if has_weight else 1)
        sizes = rest[1::2] if has_edge_weights else [1] * len(rest)
        neighbours = zip(rest[:: 1 + has_edge_weights], sizes, strict=True)
        listed.update((len(lines), other, size) for other, size in neighbours)
    for a, b, _ in (edge for edge in listed if listed[edge] != listed[edge[1], edge[0], edge[2]]):
        raise FormatError(
            f"Line {lines[a - 1]} joins the vertices {a} and {b}, but there is no line for {b} "
            f"that lists {a} with the same weight."
        )
    edges = np.array([e for e in listed.elements() if e[0] < e[1]], np.int64).reshape(-1, 3)
    if (len(lines), len(edges)) != (count, num_edges):
        raise FormatError(
            f"It promises {count:,} vertices and {num_edges:,} edges, but lists {len(lines):,} "
            f"and {len(edges):,}."
        )
    on_nodes, on_edges = {"weight": costs}, {"weight": edges[:, 2].tolist()}
    keys, src, dst = range(1, count + 1), edges[:, 0] - 1, edges[:, 1] - 1
    source = AttributedGraph(src, dst, count, keys, on_nodes, on_edges, is_directed=False)
    return build(source, fields, time_unit)
