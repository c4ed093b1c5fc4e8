"""What the columns of a table mean."""

import re
from functools import lru_cache
from typing import NamedTuple

from tensorlogic import _core
from tensorlogic.errors import FormatError
from tensorlogic.graph._edges import unpadded
from tensorlogic.tasks.fields import TIMES, USUAL, Fields, spelled
from tensorlogic.tasks.files.quantities import TIME_UNITS

# The usual headers for each role, without their spaces.
_ROLES = {
    "name": "name taskname activityname jobname task tasks activity job step node label",
    "id": "id taskid activityid jobid nodeid key no number #",
    "after": "predecessor predecessors immediatepredecessor immediatepredecessors pred preds "
    "otherpredecessors dependson depends dependency dependencies deps after prerequisite "
    "prerequisites requires needs upstream blockedby parent parents",
    "unit": "unit units durationunit durationunits timeunit",
    "successors": "successor successors children downstream",
    "src": "src source from tail u parent predecessor before upstream",
    "dst": "dst dest destination target to head v child successor after downstream",
}
_BRACKETED = re.compile(r"(.*?)[(\[]\s*(?:in )?([^()\[\]]*?)\s*[)\]]")
_SIZE_UNIT = re.compile("[kmgt]i?b", re.IGNORECASE)
# Units of time that have no fixed length are known, so that they can be refused.
_UNIT_WORDS = TIME_UNITS.keys() | {"month", "months", "year", "years"}
_NOT_DURATIONS = re.compile("start|finish|end$|due|deadline|slack|float|lag")
_MOST_CHARACTERS = 200


class Heading(NamedTuple):
    """`Run time (min)` has the word `runtime`, and the unit `min`."""

    word: str
    unit: str


@lru_cache
def heading(cell: str) -> Heading:
    text, unit = unpadded(cell)[:_MOST_CHARACTERS], ""
    if match := _BRACKETED.fullmatch(text):
        text, unit = match.groups()
    words = re.findall(r"[^\W_]+", text) or text.split()
    # One letter alone is more likely a task's name than a unit.
    if not unit and len("".join(words)) > 1:
        for word in reversed(words):
            if word.casefold() in _UNIT_WORDS or _SIZE_UNIT.fullmatch(word):
                words, unit = [other for other in words if other not in (word, "in")], word
                break
    return Heading("".join(words).casefold(), unit)


class Header:
    def __init__(self, cells: list[str], fields: Fields) -> None:
        self.cells, self._fields = [*map(unpadded, cells)], fields
        self.headings = [*map(heading, cells)]

    def named(self, name: str) -> list[int]:
        """The columns that a value of `fields` means."""
        exact = [at for at, cell in enumerate(self.cells) if cell.casefold() == name.casefold()]
        word = heading(name).word
        return exact or [at for at, own in enumerate(self.headings) if word and own.word == word]

    def is_given(self, role: str) -> bool:
        return role in self._fields

    def find(self, role: str) -> list[int]:
        """The columns with this role, the likeliest first."""
        if self.is_given(role):
            name = self._fields[role]
            return [] if name is None else self.named(name)
        taken = {at for name in self._fields.values() if name for at in self.named(name)}
        # Predecessors may fill several numbered columns.
        digits = "0123456789" if role == "after" else ""
        words = [own.word.rstrip(digits) for own in self.headings]
        usual = _ROLES[role].split()
        found = [at for at, word in enumerate(words) if word in usual and at not in taken]
        if role == "after":
            # If there is a column of predecessors too, `parent` only groups the tasks.
            found = [at for at in found if not words[at].startswith("parent")] or found
        return sorted(found, key=lambda at: usual.index(words[at]))

    @property
    def key_columns(self) -> list[int]:
        """The columns that may identify a task: its names, and then its ids."""
        return self.find("name") + self.find("id")

    @property
    def dependency_columns(self) -> list[int]:
        return self.find("after") + self.find("successors")

    @property
    def lists_tasks(self) -> bool:
        has_links = self.dependency_columns or self.is_given("after")
        has_edge_fields = self._fields.get("src") or self._fields.get("dst")
        return bool(has_links and self.key_columns and not has_edge_fields)

    @property
    def lists_edges(self) -> bool:
        return bool(self.find("src") and self.find("dst"))

    def score(self) -> int:
        """How much this row looks like the header."""
        if self.lists_tasks or self.lists_edges:
            return 3
        attributes = sum(own.word in USUAL for own in self.headings)
        roles = sum(bool(self.find(role)) for role in _ROLES)
        return min(attributes + roles, 2) if len(self.cells) > 1 else 0

    def attributes(self, others: set[int]) -> dict[str, int]:
        """The columns that are not among `others`, by the name under which they are chosen."""
        words = {at: own.word for at, own in enumerate(self.headings) if at not in others}
        if (time := self._time_column(words)) is not None:
            words = {at: f"{word} column" if word in TIMES else word for at, word in words.items()}
            words[time] = "duration"
        found = dict[str, int]()
        for at, word in words.items():
            if self.cells[at]:
                word = word or "size"
                found[f"column {at + 1}.{word}" if word in found else word] = at
        return found

    def _time_column(self, words: dict[int, str]) -> int | None:
        """The column of durations. If any has a unit of time, `cost` and `weight` are not times."""
        if any(self.is_given(field) for field in ("cost", "edge_cost")):
            return None
        timed = [
            at
            for at, word in words.items()
            if self.headings[at].unit.casefold() in _UNIT_WORDS and not _NOT_DURATIONS.search(word)
        ]
        usual = TIMES - {"cost", "weight"} if timed else TIMES
        found = [
            at for at, word in words.items() if at in timed or word in usual or "duration" in word
        ]
        if len(found) > 1:
            names = [self.cells[at] for at in found]
            raise FormatError(
                f"The table has {' and '.join(map(repr, names))}, any of which may be the time. "
                f"Make them one column, or say which, as in {spelled('cost', names[0])}."
            )
        return found[0] if found else None

    def unknown(self, name: str) -> FormatError:
        hint = _core.suggest(name, self.cells) or f" It has: {', '.join(self.cells[:12])}."
        return FormatError(f"The table has no column '{name}'.{hint}")
