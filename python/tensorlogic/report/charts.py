"""Line charts with labelled axes. Places on a chart are shares of its width and its height."""

from collections.abc import Callable, Sequence
from math import ceil, floor, log10
from typing import NamedTuple


class Axis(NamedTuple):
    label: str
    # If not, it starts at zero.
    is_logarithmic: bool = False
    # Where to draw a dashed line.
    target: float | None = None


class Dot(NamedTuple):
    x: float
    y: float
    tip: str
    is_large: bool = False


class Series(NamedTuple):
    name: str
    dots: list[Dot]


class Scale(NamedTuple):
    label: str
    ticks: list[tuple[float, str]]
    target: float | None


class Plot(NamedTuple):
    title: str
    across: Scale
    up: Scale
    series: list[Series]


def plot(title: str, across: Axis, up: Axis, series: Sequence[Series]) -> Plot:
    dots = [dot for own in series for dot in own.dots]
    (x_scale, x), (y_scale, y) = (
        _scale(across, [d.x for d in dots]),
        _scale(up, [d.y for d in dots]),
    )
    placed = [
        Series(own.name, [d._replace(x=x(d.x), y=y(d.y)) for d in own.dots]) for own in series
    ]
    return Plot(title, x_scale, y_scale, placed)


def _scale(axis: Axis, values: list[float]) -> tuple[Scale, Callable[[float], float]]:
    """With ticks at round numbers, and the function that gives a value's place."""
    values = [max(value, 1e-9) for value in [*values, *([axis.target] if axis.target else [])]] or [
        1
    ]
    if axis.is_logarithmic:
        low = floor(log10(min(values)))
        ticks = [10.0**power for power in range(low, max(low + 1, ceil(log10(max(values)))) + 1)]
    else:
        unit = 10.0 ** floor(log10(max(values) / 5))
        step = next(unit * times for times in (1, 2, 5, 10) if 5 * unit * times >= max(values))
        ticks = [step * at for at in range(ceil(max(values) / step) + 1)]

    def place(value: float) -> float:
        if axis.is_logarithmic:
            return log10(max(value, 1e-9) / ticks[0]) / log10(ticks[-1] / ticks[0])
        return value / ticks[-1]

    labelled = [(place(tick), f"{tick:,.10g}") for tick in ticks]
    return Scale(axis.label, labelled, axis.target and place(axis.target)), place
