"""The cells of a CSV or TSV file, under a header that may follow a title."""

import csv
import io
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from tensorlogic.errors import FormatError

_DELIMITERS = ",;\t|"
# The header is among the rows of this much text.
_MOST_TITLE_ROWS, _MOST_TITLE_CHARACTERS = 50, 100_000


@contextmanager
def _long_cells() -> Iterator[None]:
    """One cell may list every task."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _reader(text: str, delimiter: str, strict: bool = False) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


class Sheet:
    """The header is the first row that `score` rates highest. Empty rows are left out."""

    def __init__(self, text: str, score: Callable[[list[str]], int]) -> None:
        self._text = unicodedata.normalize("NFC", text)
        top = self._text[:_MOST_TITLE_CHARACTERS]
        candidates = [
            ((score(row), -at, len(row)), delimiter, row)
            for delimiter in _DELIMITERS
            for at, row in enumerate(islice(filter(any, _reader(top, delimiter)), _MOST_TITLE_ROWS))
        ]
        if not candidates:
            raise FormatError("The table has no header.")
        (_, negated_row, _), self.delimiter, header = max(candidates, key=lambda own: own[0])
        while header and not header[-1].strip():
            header.pop()
        self.header, self._first_row = header, 1 - negated_row

    def columns(self) -> list[list[str]]:
        reader, width = _reader(self._text, self.delimiter), len(self.header)
        cells: list[str] = []
        with _long_cells():
            for row in islice(filter(any, reader), self._first_row, None):
                cells += row if len(row) == width else self._fitted(row, reader.line_num)
            if '"' in self._text:
                self._refuse_open_quotes()
        return [cells[at::width] for at in range(width)]

    def line(self, row: int) -> int:
        """A row's line in the file. Only errors need it, so it is found by reading again."""
        reader = _reader(self._text, self.delimiter)
        with _long_cells():
            next(islice(filter(any, reader), self._first_row + row, None))
        return int(reader.line_num)

    def place(self, row: int, column: int) -> str:
        name = self.header[column].strip()
        return f"on line {self.line(row)}, column {repr(name) if name else column + 1}"

    def _fitted(self, row: list[str], line: int) -> list[str]:
        width = len(self.header)
        if extra := next((cell for cell in row[width:] if cell.strip()), None):
            raise FormatError(
                f"Line {line} has {extra[:60]!r} past the header's {width} columns. Put quotes "
                f"around a cell that holds {self.delimiter!r}, or give the column a header."
            )
        return (row + [""] * width)[:width]

    def _refuse_open_quotes(self) -> None:
        """A quote that is never closed would take the rows below into one cell."""
        lines, reader, start = self._text.split("\n"), _reader(self._text, self.delimiter), 0
        for _ in reader:
            if reader.line_num > start + 1:
                try:
                    next(_reader("\n".join(lines[start : reader.line_num]), self.delimiter, True))
                except csv.Error:
                    raise FormatError(
                        f"A quote on line {start + 1} is not closed. Close it, or remove it."
                    ) from None
            start = reader.line_num
