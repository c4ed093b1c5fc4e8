"""Figures, names and tables as plain text."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

from tensorlogic import _core

WIDTH = 80
Row = TypeVar("Row", bound=Sequence[str])


def size(nbytes: int | None) -> str:
    return "unlimited" if nbytes is None else _core.format_bytes(int(nbytes))


def duration(nanoseconds: float, time_unit: str | None = None) -> str:
    """In minutes, hours or days if the user's times are, and otherwise in the unit that fits."""
    if seconds := {"min": 60, "h": 3_600, "d": 86_400}.get(time_unit or ""):
        return f"{nanoseconds / 1e9 / seconds:,.2f} {time_unit}"
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if nanoseconds >= scale:
            return f"{nanoseconds / scale:,.2f} {unit}"
    return f"{nanoseconds:.4g} ns"


def scaled(value: float, unit: str) -> str:
    """With a decimal prefix, as in `8.1 TFLOP/s`."""
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{value / scale:.4g} {prefix}{unit}"
    return f"{value:.4g} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def name(text: str, width: int = 44) -> str:
    """A user's name, cut in the middle if it is long."""
    text, half = printable(text), (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def some(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def table(rows: Iterable[Sequence[str]], align: str) -> list[str]:
    """`align` has a `<` or a `>` for each column."""
    rows = list(rows)
    widths = [max(map(_columns, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, side: str, width: int) -> str:
        return f"{cell:{side}{width + len(cell) - _columns(cell)}}"

    return ["  " + "  ".join(map(padded, row, align, widths)).rstrip() for row in rows]


def _columns(text: str) -> int:
    """On a terminal, where a Chinese character takes two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def shortened(rows: list[Row], most: int = 20) -> list[Row]:
    """The first rows, and one that counts the rest."""
    if len(rows) <= most + 1:
        return rows
    return [*rows[:most], cast(Row, (f"{len(rows) - most:,} more", *[""] * (len(rows[0]) - 1)))]


def paragraph(text: str, indent: int = 0) -> list[str]:
    return textwrap.wrap(
        text, WIDTH, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )


def paragraphs(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in paragraph(text)]


def sections(*parts: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def preformatted(text: str) -> str:
    """As a notebook shows it."""
    return f'<pre style="line-height: 1.3">{html.escape(text)}</pre>'
