"""Timings and schedules as tables, with a row for each node, in the user's unit of time."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorlogic._files import StrPath, write_whole
from tensorlogic._numbers import IntArray
from tensorlogic.graph import Graph
from tensorlogic.graph._edges import NANOSECONDS
from tensorlogic.report.views import AnalysisView

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet takes a cell that starts so for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")
Table = Mapping[str, Sequence[object]]


def is_table(path: StrPath) -> bool:
    return Path(path).suffix.lower() in _DELIMITERS


def timing_table(found: AnalysisView) -> Table:
    graph, timing = found.graph, found.timing
    unit = graph._setting.time_unit or ("ns" if found.device else None)
    times = {
        "duration": timing.cost,
        "earliest start": timing.asap,
        "latest start": timing.alap,
        "slack": timing.slack,
    }
    critical = ["no" if slack else "yes" for slack in timing.slack.tolist()]
    return {"task": _as_text(graph._native.node_names()), **_in(unit, times), "critical": critical}


def schedule_table(graph: Graph, devices: list[str], start: IntArray, finish: IntArray) -> Table:
    table = {"task": _as_text(graph._native.node_names()), "device": _as_text(devices)}
    if graph._setting.is_undirected:
        return table
    unit = graph._setting.time_unit or ("ns" if graph._native.is_imported() else None)
    return {**table, **_in(unit, {"start": start, "finish": finish})}


def write_table(path: StrPath, table: Table) -> None:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=_DELIMITERS[Path(path).suffix.lower()])
    writer.writerow(table)
    writer.writerows(zip(*table.values(), strict=True))
    written = text.getvalue()
    # Excel reads UTF-8 only after a byte order mark.
    write_whole(path, written.encode("ascii" if written.isascii() else "utf-8-sig"))


def _as_text(names: list[str]) -> list[str]:
    return [f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name for name in names]


def _in(unit: str | None, times: Mapping[str, IntArray]) -> Table:
    scale = NANOSECONDS.get(unit or "ns", 1)
    return {
        f"{name} ({unit})" if unit else name: [
            f"{time / scale:.15g}" if time % scale else time // scale for time in own.tolist()
        ]
        for name, own in times.items()
    }
