"""Columns that are not read, but would change what a table means."""

import re

from tensorlogic.errors import FormatError
from tensorlogic.tasks.files.headers import Header
from tensorlogic.tasks.files.sheet import Sheet

_ONLY_FINISH_TO_START = "A task starts when its predecessors finish, with no lag or overlap."
# By its header: a cell that is refused, and why.
_UNREAD = {
    "": (r".*\S.*", "has no header. Give its column one, or clear it."),
    "outlinelevel": (r"[2-9]", "puts a task under another. Keep only the tasks that do the work."),
    "(dependency|link|relation(ship)?)?type": (
        r"SS|FF|SF|start.to.(start|finish)|finish.to.finish",
        f"is not planned. {_ONLY_FINISH_TO_START}",
    ),
    "lag": (r".*[1-9].*", f"is not planned. {_ONLY_FINISH_TO_START} Make the wait a task."),
}
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[./]\d\d?[./]\d{4}.*|\d\d?:\d\d(:\d\d)?")


def refuse_unread_meaning(sheet: Sheet, header: Header, columns: list[list[str]]) -> None:
    def refuse(row: int, column: int, problem: str) -> FormatError:
        return FormatError(f"{columns[column][row][:60]!r} {sheet.place(row, column)} {problem}")

    # pandas writes its index first, under no header.
    for at in range(0 if header.cells[0] else 1, len(columns)):
        word = header.headings[at].word or header.cells[at]
        for cell, problem in (own for name, own in _UNREAD.items() if re.fullmatch(name, word)):
            for text in dict.fromkeys(columns[at]):
                if re.fullmatch(cell, text.strip(), re.IGNORECASE):
                    raise refuse(columns[at].index(text), at, problem)
    if not header.lists_tasks:
        first = header.find("src")[0]
        if header.find("name") and _DATE.fullmatch(columns[first][0].strip()):
            raise refuse(0, first, "is a date, not a task. Add a column of predecessors.")
        return
    keys = header.key_columns
    read = {*keys, *header.dependency_columns, *header.named("parent")}
    for at in (at + 1 for at in header.find("after") if at + 1 in range(len(columns))):
        names = set() if at in read else {name.strip() for key in keys for name in columns[key]}
        for row, cell in enumerate(map(str.strip, columns[at])):
            before = columns[at - 1][row].strip()
            if cell and before and {cell, before} <= names and not cell.isdecimal():
                raise refuse(row, at, "may be a predecessor. If so, put quotes around the list.")
