"""What the readers share: from a file's names and text to a graph, with errors by line."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

import numpy as np

from tensorlogic import _core
from tensorlogic._numbers import IntArray
from tensorlogic.errors import FormatError, GraphError
from tensorlogic.graph import Graph
from tensorlogic.tasks.fields import (
    ABSENT,
    AttributedGraph,
    Fields,
    assemble,
    choose_attributes,
)
from tensorlogic.tasks.files.quantities import Column, read_sizes, read_times

# The line of the file on which the entry at a position stands.
Lines = Callable[[int], int]
MOST_NAMED = 12


def build(
    source: AttributedGraph,
    fields: Fields,
    time_unit: str | None,
    edge_lines: Lines | None = None,
    column_of: Callable[[str, str], Column] | None = None,
) -> Graph:
    """A table passes `column_of`, which gives a field's cells with the unit from their header."""
    if not source.num_nodes:
        raise FormatError("The file has no tasks.")
    chosen = choose_attributes(source, fields)
    time_unit, shown = _read_text(source, chosen, time_unit, column_of)
    graph = assemble(source, chosen, fields, time_unit)
    graph._note(time_unit=shown)
    try:
        graph._native.order()
    except GraphError:
        _refuse_cycle(source, edge_lines)
        raise
    return graph


def _read_text(
    source: AttributedGraph,
    chosen: Fields,
    time_unit: str | None,
    column_of: Callable[[str, str], Column] | None,
) -> tuple[str | None, str | None]:
    """Parses the chosen columns in place. Returns their unit of time, and the unit for reports."""
    read = {field: name for field, name in chosen.items() if name and field != "name"}
    if not any(isinstance(v, str) for f, name in read.items() for v in source.columns(f)[name]):
        return time_unit, time_unit

    def plain(field: str, name: str) -> Column:
        cells = [own if own is ABSENT else str(own) for own in source.columns(field)[name]]
        return Column(cells, "", ".", lambda at: f"in the {name} of {source.place(field, at)}")

    shown = dict[str, str | None]()
    for field, name in read.items():
        column = (column_of or plain)(field, name)
        if field.endswith("cost"):
            label = name if field == "cost" else f"edges' {name}"
            values, shown[label] = read_times(column, time_unit)
        else:
            values = read_sizes(column)
        source.replace(field, name, values)
    if None in shown.values() and any(shown.values()):
        raise FormatError(f"Only one of the {' and the '.join(shown)} has a unit. Give both one.")
    unit = next(iter(shown.values()), time_unit)
    return "ns" if shown and unit else time_unit, unit


def _refuse_cycle(source: AttributedGraph, edge_lines: Lines | None) -> None:
    edges = dict[tuple[int, int], int]()
    sorter = TopologicalSorter[int]()
    for at, (a, b) in enumerate(zip(source.src.tolist(), source.dst.tolist(), strict=True)):
        edges.setdefault((a, b), at)
        sorter.add(b, a)
    try:
        sorter.prepare()
    except CycleError as error:
        nodes = error.args[1][1:]
        first = nodes.index(min(nodes))
        cycle = nodes[first:] + nodes[: first + 1]
        steps = [
            f" -> '{source.key(b)}'" + (f" (line {edge_lines(edges[a, b])})" if edge_lines else "")
            for a, b in pairwise(cycle[: MOST_NAMED + 1])
        ]
        rest = f" and {len(cycle) - 1 - MOST_NAMED:,} more" if len(cycle) > MOST_NAMED + 1 else ""
        raise GraphError(
            f"The tasks form a cycle: '{source.key(cycle[0])}'{''.join(steps)}{rest}. Remove one "
            "of these dependencies."
        ) from None


def unknown_task(name: object, place: str, known: Sequence[Any]) -> GraphError:
    hint = _core.suggest(str(name), [*map(str, known[:100_000])])
    return GraphError(f"There is no task '{name}' {place}.{hint or ' Add it, or mend the name.'}")


def positions_of(keys: Sequence[Hashable], lines: Lines | None = None) -> dict[Any, int]:
    """Each key's position. Duplicate keys are refused."""
    numbers = dict[Any, int]()
    for at, key in enumerate(keys):
        if (first := numbers.setdefault(key, at)) != at:
            where = f", on lines {lines(first)} and {lines(at)}" if lines else ""
            raise GraphError(f"Two tasks are called '{key}'{where}. Rename one, or merge them.")
    return numbers


def edge_ends(
    pairs: Sequence[tuple[Any, Any]], numbers: Mapping[Any, int], lines: Lines | None = None
) -> tuple[IntArray, IntArray]:
    ends = np.array([numbers.get(end, -1) for pair in pairs for end in pair], np.int64)
    if (ends < 0).any():
        at, side = divmod(int(ends.argmin()), 2)
        place = f"for the edge on line {lines(at)}" if lines else f"for edge {at + 1}"
        raise unknown_task(pairs[at][side], place, [*numbers])
    return ends[::2].copy(), ends[1::2].copy()


def unique_names(labels: Sequence[str], ids: Sequence[Any]) -> list[str]:
    """The labels as names. One that is blank, or that several tasks share, takes its task's id."""
    counts = Counter(labels)
    return [
        label if label and counts[label] == 1 else f"{label} #{key}" if label else str(key)
        for label, key in zip(labels, ids, strict=True)
    ]
