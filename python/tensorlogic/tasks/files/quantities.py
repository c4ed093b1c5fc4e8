"""A column of times or sizes as people type them. What could be read in two ways is refused."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from tensorlogic.devices import units
from tensorlogic.errors import FormatError
from tensorlogic.graph._edges import NANOSECONDS, UNIT_HINT
from tensorlogic.tasks.fields import ABSENT

_SPELLINGS = {
    "ns": "ns nanosecond nanoseconds",
    "us": "us μs microsecond microseconds",
    "ms": "ms msec millisecond milliseconds",
    "s": "s sec secs second seconds",
    "min": "min mins minute minutes",
    "h": "h hr hrs hour hours",
    "d": "d day days",
    "weeks": "wk wks week weeks",
}
TIME_UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in words.split()}
_SCALES = NANOSECONDS | {"weeks": 7 * NANOSECONDS["d"]}

_QUANTITY = re.compile(r"\+?([0-9.,]{1,40})([eE][+-]?[0-9]{1,3})?\s*([^\W\d_]*)[.?]?")
_CLOCK = re.compile(r"(?:(\d{1,9}) days?,? )?(\d{1,9}):([0-5]\d):([0-5]\d(?:\.\d{1,9})?)", re.A)
_THOUSANDS_GAP = re.compile(r"(?<=[0-9])[\s'\u2019](?=[0-9]{3}(?![0-9]))")
# By its decimal mark, a numeral that may group thousands with the other mark.
_NUMERALS = {
    mark: re.compile(
        rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    )
    for mark, other in (".,", ",.")
}


class Column(NamedTuple):
    """Cells are text, or `ABSENT`."""

    cells: Sequence[Any]
    # What the header gives as the unit, if anything.
    unit: str
    # The decimal mark that the kind of file suggests.
    decimal_mark: str
    # Where the cell at a position is, for a message.
    place: Callable[[int], str]

    def refuse(self, cell: str, problem: str) -> FormatError:
        return FormatError(f"{cell[:60]!r} {self.place(self.cells.index(cell))} {problem}")


def read_times(column: Column, time_unit: str | None) -> tuple[list[Any], str | None]:
    """The times in nanoseconds, and the unit for reports. Times with no unit stay as they are."""
    stated = TIME_UNITS.get(column.unit.casefold())
    if column.unit and not stated:
        raise FormatError(
            f"The header's '{column.unit}' is not a unit of time. Write one of "
            f"{', '.join(_SPELLINGS)} there, or name another column with --field cost=..."
        )
    if stated and time_unit and _SCALES[stated] != _SCALES[time_unit]:
        raise FormatError(f"The header gives times in {stated}. Leave time_unit (--time-unit) out.")
    default = stated or time_unit
    if (whole := _whole_numbers(column)) is not None:
        scale = _SCALES[default or "ns"]
        return [value * scale for value in whole], "d" if default == "weeks" else default
    quantities, times = _quantities(column), {ABSENT: ABSENT}
    written = Counter(TIME_UNITS.get(unit.casefold()) for _, unit in quantities.values() if unit)
    for cell, (number, word) in quantities.items():
        unit = TIME_UNITS.get(word.casefold()) if word else default
        if word and not unit:
            raise column.refuse(cell, f"has an unknown unit. Use one of: {', '.join(_SPELLINGS)}.")
        if not unit and number and written:
            raise column.refuse(cell, f"has no unit, but others have. Add one, or {UNIT_HINT}.")
        if not unit and number != number.to_integral_value():
            raise column.refuse(cell, f"is a fraction with no unit. Give {UNIT_HINT}.")
        times[cell] = round(number * _SCALES[unit or "ns"])
    shown = default or max(written, key=written.__getitem__, default=None)
    return [*map(times.__getitem__, column.cells)], "d" if shown == "weeks" else shown


def read_sizes(column: Column) -> list[Any]:
    """Bytes."""
    if (whole := _whole_numbers(column)) is not None:
        scale = units.size(f"1 {column.unit}", "The header's unit")
        return whole if scale == 1 else [value * scale for value in whole]
    sizes = {ABSENT: ABSENT}
    for cell, (number, unit) in _quantities(column).items():
        try:
            sizes[cell] = units.size(f"{number} {unit or column.unit}".strip(), "size")
        except FormatError as error:
            raise column.refuse(cell, f"is no size: {error}") from None
    return [*map(sizes.__getitem__, column.cells)]


def _whole_numbers(column: Column) -> list[int] | None:
    """The usual case, which needs no parsing cell by cell."""
    try:
        is_plain = "".join(column.cells).isdecimal()
        return [*map(int, column.cells)] if is_plain else None
    except (TypeError, ValueError):
        return None


def _quantities(column: Column) -> dict[str, tuple[Decimal, str]]:
    """The number and the unit of each distinct cell. One decimal mark must fit them all."""
    parts, marks = dict[str, tuple[str, str, str]](), {".", ","}
    clocks = dict[str, Decimal]()
    for cell in (cell for cell in dict.fromkeys(column.cells) if cell is not ABSENT):
        text = _THOUSANDS_GAP.sub("", cell.strip())
        if clock := _CLOCK.fullmatch(text):
            days, hours, minutes, seconds = map(Decimal, clock.groups("0"))
            clocks[cell] = ((24 * days + hours) * 60 + minutes) * 60 + seconds
            continue
        match = _QUANTITY.fullmatch(text)
        fitting = {mark for mark, form in _NUMERALS.items() if match and form.fullmatch(match[1])}
        if not match or not fitting:
            raise column.refuse(cell, "is not a number, 0 or more, as in 2.5, 2.5 h or 1:30:00.")
        if not (marks := marks & fitting):
            raise column.refuse(cell, "has another decimal mark than those above. Use one for all.")
        parts[cell] = match[1], match[2] or "", match[3]
    mark = column.decimal_mark if len(marks) > 1 else min(marks)
    other = "," if mark == "." else "."
    for cell in (cell for cell, own in parts.items() if len(marks) > 1 and other in own[0]):
        raise column.refuse(
            cell, f"is ambiguous: '{other}' can mark decimals or thousands. Write it without."
        )
    return {cell: (seconds, "s") for cell, seconds in clocks.items()} | {
        cell: (Decimal(digits.replace(other, "").replace(",", ".") + exponent), unit)
        for cell, (digits, exponent, unit) in parts.items()
    }
