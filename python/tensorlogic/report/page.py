"""The parts of an HTML report, and its rendering. Users' text reaches the page only escaped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorlogic import _text as text
from tensorlogic._files import StrPath, write_whole
from tensorlogic._numbers import IntArray
from tensorlogic.report.charts import Plot, Scale
from tensorlogic.report.views import Advice

# Charts are this many columns wide. A lane with more marks shows how busy each column is.
BINS, MOST_MARKS = 500, 1200
Format = Callable[[float], str]


class Tile(NamedTuple):
    label: str
    value: str
    note: str = ""


class Mark(NamedTuple):
    """Its place is in thousandths of the lane."""

    x: float
    width: float
    height: float
    style: str
    tip: str


class Lane(NamedTuple):
    label: str
    marks: list[Mark]


class Curve(NamedTuple):
    """Heights are in hundredths of the chart."""

    label: str
    note: str
    # The size at the top of the chart.
    top: str
    points: str
    resident: float
    capacity: float | None
    columns: list[Mark]


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    # The columns that hold figures.
    numeric: Sequence[int] = ()


@dataclass(kw_only=True)
class Page:
    title: str
    tiles: list[Tile]
    tables: list[Table]
    notes: list[str]
    verdicts: Sequence[str] = ()
    # The code or the command that runs what was planned.
    launch: str | None = None
    # A page shows either plots, or a timeline and memory curves.
    plots: Sequence[Plot] = ()
    plots_note: str = ""
    timeline_note: str = ""
    lanes: Sequence[Lane] = ()
    timeline: Scale | None = None
    memory_note: str = ""
    curves: Sequence[Curve] = ()
    memory_axis: Scale | None = None

    def write(self, path: StrPath) -> None:
        from jinja2 import Environment, PackageLoader, StrictUndefined

        templates = Environment(
            loader=PackageLoader("tensorlogic.report", ""),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        write_whole(path, templates.get_template("page.html").render(vars(self)).encode())


def axis(label: str, span: int, spell: Format) -> Scale:
    ticks = [(share, spell(span * share) if share else "0") for share in (0, 0.25, 0.5, 0.75, 1)]
    return Scale(label, ticks, None)


def marks(
    start: IntArray,
    finish: IntArray,
    span: int,
    style: str,
    describe: Callable[[int], str],
    spell: Format,
) -> list[Mark]:
    """A bar for each interval, which `describe` names by index; or for many, a bar per column."""
    lasting, scale = np.flatnonzero(finish > start), 1000 / max(span, 1)
    if len(lasting) <= MOST_MARKS:
        rows = zip(lasting.tolist(), start[lasting].tolist(), finish[lasting].tolist(), strict=True)
        return [
            Mark(
                a * scale,
                (b - a) * scale,
                1,
                style,
                f"{describe(i)}\n{spell(b - a)}, from {spell(a)}",
            )
            for i, a, b in rows
        ]
    edges = np.linspace(0, span, BINS + 1)
    begun, ended = (_elapsed(times[lasting], edges) for times in (start, finish))
    depths, starts = np.diff(begun - ended) / (span / BINS), np.histogram(start[lasting], edges)[0]
    return [
        Mark(
            1000 * at / BINS,
            1000 / BINS,
            min(depth, 1),
            f"{style} column",
            f"From {spell(edges[at])}: {starts[at]:,} start\n{depth:.2f} run on average",
        )
        for at, depth in enumerate(depths.tolist())
        if depth > 1e-3
    ]


def _elapsed(
    times: IntArray, moments: np.typing.NDArray[np.float64]
) -> np.typing.NDArray[np.float64]:
    """At each moment, the sum over the earlier times of how long ago they were."""
    ordered = np.sort(times).astype(float)
    counts = np.searchsorted(ordered, moments)
    return np.asarray(counts * moments - np.append(0, ordered.cumsum())[counts], float)


def curve(
    label: str, live: IntArray, resident: int, capacity: int | None, where: Callable[[float], str]
) -> Curve:
    """`where` describes a place, given as a share of the width."""
    peak = int(live.max())
    # Far below the capacity, a curve drawn to that scale would be a flat line.
    is_zoomed = capacity is not None and peak < capacity / 10
    top = peak if capacity is None or is_zoomed else max(peak, capacity)
    scale, width = 100 / max(top, 1), 1000 / len(live)
    changes = np.flatnonzero(np.diff(live, prepend=-1)).tolist()
    runs = [
        (a * width, b * width, int(live[a]))
        for a, b in zip(changes, [*changes[1:], len(live)], strict=True)
    ]
    points = " ".join(f"{x:.1f},{100 - n * scale:.1f}" for a, b, n in runs for x in (a, b))
    columns = [
        Mark(
            a,
            b - a,
            1,
            "",
            f"{text.size(n)} {where(a / 1000)}\n{text.size(n - resident)} of activations",
        )
        for a, b, n in runs
    ]
    share = f" of {text.size(capacity)} ({peak / capacity:.0%})" if capacity else ""
    limit = None if capacity is None or is_zoomed else capacity * scale
    zoom = ", zoomed in" if is_zoomed else ""
    return Curve(
        label,
        f"peak {text.size(peak)}{share}{zoom}",
        text.size(top),
        points,
        resident * scale,
        limit,
        columns,
    )


def advice_table(advice: Advice) -> Table:
    rows = [
        (
            r.category.capitalize(),
            f"{r.estimated_improvement:.2f}×" if r.estimated_improvement > 1 else "",
            r.description,
        )
        for r in advice
    ]
    note = "Gains are figures of the cost model for the graph on its own, and they overlap."
    return Table(
        "Recommendations", ("Kind", "Gain", "What to do"), rows, note if rows else "None.", (1,)
    )
