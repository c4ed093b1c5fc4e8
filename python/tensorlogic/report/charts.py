"""Line charts with labelled axes. Places on a chart are shares of its width and its height."""

from collections.abc import Callable, Sequence
from math import ceil, floor, log10
from typing import NamedTuple

from tensorlogic import _text as text


class Limit(NamedTuple):
    """A dashed line across a chart."""

    value: float
    label: str


class Axis(NamedTuple):
    label: str
    # If not, it starts at zero.
    is_logarithmic: bool = False
    limit: Limit | None = None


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
    limit: Limit | None


class Plot(NamedTuple):
    title: str
    across: Scale
    up: Scale
    series: list[Series]
    # Whether each series is filled down to the axis, and so shows above those before it.
    is_stacked: bool


def memory_axis(peak: int, capacity: int | None) -> tuple[Axis, int]:
    """With the bytes in its unit. A capacity far above the peak would flatten the chart."""
    power = min(max(peak.bit_length() - 1, 0) // 10, 4)
    unit, scale = ("B", "KiB", "MiB", "GiB", "TiB")[power], 1024**power
    if capacity is not None and capacity <= 10 * peak:
        return Axis(unit, limit=Limit(capacity / scale, f"capacity, {text.size(capacity)}")), scale
    return Axis(unit if capacity is None else f"{unit}, of {text.size(capacity)}"), scale


def plot(
    title: str, across: Axis, up: Axis, series: Sequence[Series], is_stacked: bool = False
) -> Plot:
    dots = [dot for own in series for dot in own.dots]
    (x_scale, x), (y_scale, y) = (
        _scale(across, [d.x for d in dots]),
        _scale(up, [d.y for d in dots]),
    )
    placed = [
        Series(own.name, [d._replace(x=x(d.x), y=y(d.y)) for d in own.dots]) for own in series
    ]
    return Plot(title, x_scale, y_scale, placed, is_stacked)


def _scale(axis: Axis, values: list[float]) -> tuple[Scale, Callable[[float], float]]:
    """With ticks at round numbers, and the function that gives a value's place."""
    values = [*values, axis.limit.value] if axis.limit else values
    values = [max(value, 1e-9) for value in values or [1]]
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
    limit = axis.limit and axis.limit._replace(value=place(axis.limit.value))
    return Scale(axis.label, labelled, limit), place
