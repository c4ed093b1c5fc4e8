"""A table of tasks and their predecessors, or a table of edges."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, count

import numpy as np

from tensorlogic._numbers import IntArray
from tensorlogic.errors import FormatError, GraphError
from tensorlogic.graph import Graph
from tensorlogic.graph._edges import all_unpadded, unpadded
from tensorlogic.tasks.fields import ABSENT, AttributedGraph, Fields, spelled
from tensorlogic.tasks.files.building import build, positions_of, unique_names, unknown_task
from tensorlogic.tasks.files.doubts import refuse_unread_meaning
from tensorlogic.tasks.files.headers import Header
from tensorlogic.tasks.files.quantities import Column
from tensorlogic.tasks.files.sheet import Sheet

_STRUCTURE_FIELDS = ("name", "after", "src", "dst")
_NO_DEPENDENCIES = {"", "-", "--", "\u2013", "\u2014", "none", "null", "n/a", "na", "nan"}
_TOTAL = re.compile(r"(grand |sub)?totals?\b.*|sum:?", re.IGNORECASE)
# A source, a destination, and the row that says so.
_Edge = tuple[int, int, int]


def parse_table(text: str, fields: Fields, time_unit: str | None) -> Graph:
    sheet = Sheet(text, lambda row: Header(row, fields).score())
    header = Header(sheet.header, fields)
    for name in (own for key, own in fields.items() if key in _STRUCTURE_FIELDS and own):
        if not header.named(name):
            raise header.unknown(name)
    if not header.lists_tasks and not header.lists_edges:
        raise FormatError(
            f"The header ({', '.join(header.cells[:8])[:200]}) should have the columns 'task' and "
            "'predecessors', or 'src' and 'dst'. Add or rename them, or say which they are, as in "
            "--field name=Step --field after=Follows. If no task waits for another, give "
            f"{spelled('after', None)}."
        )
    table = _Table(sheet, header)
    if not table.columns[0]:
        raise FormatError("The table has a header, but no rows.")
    refuse_unread_meaning(sheet, header, table.columns)
    source, rows, used = table.tasks() if header.lists_tasks else table.edges()
    positions = header.attributes({*used, *header.find("unit")})
    attributes = {name: table.columns[at] for name, at in positions.items()}
    if header.lists_tasks:
        source.nodes = attributes
    else:
        source.edges = attributes

    def column_of(field: str, name: str) -> Column:
        return table.quantities(positions[name], is_time=field.endswith("cost"))

    own = _by_attribute(fields, header, positions)
    return build(source, own, time_unit, lambda edge: sheet.line(int(rows[edge])), column_of)


def _by_attribute(fields: Fields, header: Header, positions: dict[str, int]) -> Fields:
    """The fields for times and sizes. In a table of edges, they are those of the edges."""
    names, own = {at: name for name, at in positions.items()}, dict[str, str | None]()
    on_edges = {} if header.lists_tasks else {"cost": "edge_cost", "nbytes": "edge_bytes"}
    for field, name in fields.items():
        if field in _STRUCTURE_FIELDS:
            continue
        if name is not None and name not in positions:
            found = [names[at] for at in header.named(name) if at in names]
            if not found:
                raise header.unknown(name)
            name = found[0]
        own[on_edges.get(field, field)] = name
    return own


class _Table:
    """`tasks` and `edges` give the graph, each edge's row, and the columns that they have read."""

    def __init__(self, sheet: Sheet, header: Header) -> None:
        self._sheet, self._header, self.columns = sheet, header, sheet.columns()

    def quantities(self, at: int, is_time: bool) -> Column:
        cells = self.columns[at]
        if not all(cells):
            if is_time:
                raise self._blank(cells.index(""), at)
            cells = [cell or ABSENT for cell in cells]
        if is_time and (unit_columns := self._header.find("unit")):
            units = self.columns[unit_columns[0]]
            cells = [" ".join(pair) for pair in zip(cells, units, strict=True)]
        mark, unit = "," if self._sheet.delimiter == ";" else ".", self._header.headings[at].unit
        return Column(cells, unit, mark, lambda row: self._sheet.place(row, at))

    def edges(self) -> tuple[AttributedGraph, IntArray, set[int]]:
        first, second = self._only("src"), self._only("dst")
        pairs = zip(self.columns[first], self.columns[second], strict=True)
        written = defaultdict[str, int](count().__next__)
        ends = np.fromiter(map(written.__getitem__, chain.from_iterable(pairs)), np.int64)
        names = all_unpadded(written)
        if names != [*written]:
            trimmed = defaultdict[str, int](count().__next__)
            ends, names = np.array([trimmed[name] for name in names])[ends], [*trimmed]
            written = trimmed
        if "" in written:
            row, side = divmod(int((ends == written[""]).argmax()), 2)
            raise self._blank(row, (first, second)[side])
        self._refuse_near_duplicates(names, ends, (first, second))
        src, dst = ends[::2].copy(), ends[1::2].copy()
        a, b = (written.get(self._header.cells[at], -1) for at in (first, second))
        for row in np.flatnonzero((src == a) & (dst == b)).tolist():
            raise FormatError(f"Line {self._sheet.line(row)} repeats the header. Remove it.")
        source = AttributedGraph(src, dst, len(names), names, {}, {}, is_text=True)
        kinds = ({*map(str.lower, self.columns[at])} for at in self._header.named("type"))
        source.is_directed = not any("undirected" in own for own in kinds)
        return source, np.arange(len(src)), {first, second}

    def tasks(self) -> tuple[AttributedGraph, IntArray, set[int]]:
        """Predecessors are given by name or by id, whichever column knows them all."""
        header = self._header
        naming = header.key_columns
        keys = {at: all_unpadded(self.columns[at]) for at in naming}
        readings, errors = dict[int, list[_Edge]](), list[FormatError | GraphError]()
        for at in naming:
            try:
                readings[at] = self._dependencies(keys[at], at)
            except (FormatError, GraphError) as error:
                errors.append(error)
        if not readings:
            raise errors[self._likeliest([*keys.values()])]
        (key, edges), *others = readings.items()
        for other in (at for at, own in others if own != edges):
            raise FormatError(
                f"The predecessors could be given by '{header.cells[key]}' or by "
                f"'{header.cells[other]}'. Remove or rename one of those columns."
            )
        names = unique_names(keys[naming[0]], keys[key])
        src, dst, rows = np.array(edges, np.int64).reshape(-1, 3).T.copy()
        last = len(names) - 1
        if last and _TOTAL.fullmatch(names[last]) and last not in src and last not in dst:
            raise FormatError(
                f"'{names[last]}' on line {self._sheet.line(last)} could be a task or the sum of "
                "the others. Remove that row, or rename the task."
            )
        used = {*naming, *header.dependency_columns}
        return AttributedGraph(src, dst, len(names), names, {}, {}, is_text=True), rows, used

    def _dependencies(self, keys: list[str], key_column: int) -> list[_Edge]:
        if not all(keys):
            raise self._blank(keys.index(""), key_column)
        numbers, edges = positions_of(keys, self._sheet.line), list[_Edge]()
        for role in ("after", "successors"):
            for at in self._header.find(role):
                for row, cell in enumerate(self.columns[at]):
                    try:
                        listed = _listed(cell, numbers)
                    except KeyError as error:
                        raise unknown_task(
                            error.args[0], self._sheet.place(row, at), keys
                        ) from None
                    except ValueError as error:
                        raise FormatError(
                            f"'{error}' {self._sheet.place(row, at)} could be one task or several. "
                            "Rename the task that is called so."
                        ) from None
                    edges += [(n, row, row) if role == "after" else (row, n, row) for n in listed]
        return edges

    def _likeliest(self, candidates: list[list[str]]) -> int:
        """Which of these columns has the most of the names that are listed as dependencies."""
        cells = (cell for at in self._header.dependency_columns for cell in self.columns[at])
        listed = {part.strip() for cell in cells for part in re.split("[,;]", cell)}
        return int(np.argmax([len(listed.intersection(keys)) for keys in candidates]))

    def _refuse_near_duplicates(
        self, names: list[str], ends: IntArray, columns: tuple[int, int]
    ) -> None:
        """Nothing else declares the tasks of an edge list, so a typo would make a new one."""
        plain = unicodedata.normalize("NFKC", "\0".join(names) + "\0").casefold()
        folded, first = plain.replace(".\0", "\0").split("\0")[:-1], dict[str, int]()
        if self._header.is_given("src") or len({*folded}) >= len(names) or len(folded) > len(names):
            return
        for at, name in enumerate(folded):
            if (other := first.setdefault(name, at)) != at:
                row, side = divmod(int((ends == at).argmax()), 2)
                raise FormatError(
                    f"'{names[at]}' {self._sheet.place(row, columns[side])} may be the task "
                    f"'{names[other]}'. Spell them alike. If they differ, give "
                    f"{spelled('src', self._header.cells[columns[0]])} to take names as they are."
                )

    def _only(self, role: str) -> int:
        first, *others = self._header.find(role)
        if others:
            a, b = self._header.cells[first], self._header.cells[others[0]]
            raise FormatError(
                f"Both '{a}' and '{b}' could be the {role}. Say which, as in {spelled(role, a)}."
            )
        return first

    def _blank(self, row: int, column: int) -> FormatError:
        place = self._sheet.place(row, column)
        return FormatError(f"The cell {place} is empty. Fill it in, or remove the row.")


def _listed(cell: str, numbers: Mapping[str, int], separators: str = ";|\n") -> list[int]:
    """The tasks in a cell. A name may itself hold a separator, so the weaker ones are tried later.

    It raises `KeyError` with an unknown name, and `ValueError` with an ambiguous one.
    """
    text = unpadded(cell)
    if text in numbers:
        parts = re.split(r"[,;|\s]+", text)
        if len(parts) > 1 and all(part in numbers for part in parts):
            raise ValueError(text)
        return [numbers[text]]
    if text.lower() in _NO_DEPENDENCIES:
        return []
    if separators and text[0] + text[-1] in ("[]", "()"):
        # pandas writes a list as Python does.
        return _listed(re.sub("['\"]", "", text[1:-1]), numbers, separators)
    if separators:
        weaker = "," if separators != "," else ""
        return [
            n for part in re.split(f"[{separators}]", text) for n in _listed(part, numbers, weaker)
        ]
    # pandas writes a column of ids with gaps as floats.
    words = [w if w in numbers else re.sub(r"^([0-9]+)\.0$", r"\1", w) for w in text.split()]
    if unknown := [word for word in words if word not in numbers]:
        raise KeyError(text if len(unknown) == len(words) else unknown[0])
    return [numbers[word] for word in words]
