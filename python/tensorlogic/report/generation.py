"""The answer for a model that generates, as a summary and as a page."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorlogic import _text as text
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.report import sharding
from tensorlogic.report.page import Page, Plot, Table, Tile
from tensorlogic.report.views import ShardingView

_HEADER = ("device", "weights", "KV cache", "activations", "peak", "capacity")


class GenerationView(NamedTuple):
    name: str
    # The batch, the prompt and the tokens generated.
    load: tuple[int, int, int]
    runtime: str
    figures: dict[str, Any]
    # Each with its weights, cache and activations.
    devices: list[tuple[DeviceSpec, int, int, int]]
    is_at_limit: bool
    is_quantized: bool
    time_source: str
    time_error: float
    loading: list[str]
    may_shard: bool
    sharding: ShardingView | None


class Point(NamedTuple):
    batch: int
    length: int
    tokens_per_second: float
    peak_bytes: int


def _title(view: GenerationView) -> str:
    batch, prompt, generate = view.load
    load = f"{text.plural(batch, 'sequence')} of {prompt:,} + {generate:,} tokens"
    used = text.plural(sum(any(memory) for _, *memory in view.devices), "device")
    return f"It fits: {text.name(view.name, 60)} on {used}, for {load}"


def _tiles(view: GenerationView) -> list[Tile]:
    figures = view.figures
    return [
        Tile(
            "tokens per second",
            f"{figures['tokens_per_second']:,.1f}",
            f"{text.duration(figures['token_ns'])} a step (TPOT)",
        ),
        Tile("first token", text.duration(figures["first_token_ns"]), "TTFT"),
        Tile("largest batch", f"{figures['max_batch']:,}", "at this length"),
        Tile(
            "largest length",
            f"{figures['max_length']:,}",
            "the model's limit" if view.is_at_limit else "at this batch",
        ),
    ]


def _rows(view: GenerationView) -> list[tuple[str, ...]]:
    return [
        (
            f"{spec.name} {spec.preset or ''}".strip(),
            *map(text.size, [*memory, sum(memory), spec.capacity_bytes]),
        )
        for spec, *memory in view.devices
    ]


def _notes(view: GenerationView) -> list[str]:
    error = f" Expect an error of about {view.time_error:.0%}." if view.time_error else ""
    notes = [
        f"Times are predicted for the {view.runtime} runtime, from {view.time_source} rates.{error}"
    ]
    if view.may_shard and view.sharding is None:
        notes.insert(0, "Do not shard: no sharded plan was found that ends sooner.")
    if view.runtime == "eager":
        notes.append(
            "A small batch mostly waits for Python. "
            "For a serving engine or CUDA graphs, plan for the compiled runtime."
        )
    if view.is_quantized:
        notes.append(
            "The times assume kernels that read quantized weights directly. Others are much slower."
        )
    return notes


def summarize(view: GenerationView) -> str:
    return text.sections(
        [
            *text.paragraph(_title(view)),
            *text.table([(label, value, note) for label, value, note in _tiles(view)], "<><"),
        ],
        text.table([_HEADER, *_rows(view)], "<>>>>>"),
        ["Sharding, in each step", *sharding.describe(view.sharding)] if view.sharding else [],
        ["Load it with:", *(f"  {text.printable(line)}" for line in view.loading)],
        text.paragraphs(_notes(view)),
    )


def page(view: GenerationView, by_batch: list[Point], by_length: list[Point]) -> Page:
    plots = []
    for what, points in (("batch", by_batch), ("length", by_length)):
        sizes = [getattr(point, what) for point in points]
        plots.append(
            _plot(
                f"Tokens per second, by {what}",
                sizes,
                [p.tokens_per_second for p in points],
                lambda rate: f"{rate:,.1f}",
            )
        )
        plots.append(
            _plot(
                f"Memory in all, by {what}",
                sizes,
                [p.peak_bytes for p in points],
                lambda size: text.size(int(size)),
            )
        )
    tables = [
        Table("Memory", _HEADER, _rows(view), numeric=range(1, 6)),
        Table("Load it with", ("Call",), [(line,) for line in view.loading]),
    ]
    if view.sharding:
        rows, note = sharding.cuts(view.sharding), f"With {sharding.exchanges(view.sharding)}."
        tables.append(Table("Sharding", ("What is cut",), [(row,) for row in rows], note))
    return Page(
        title=_title(view), tiles=_tiles(view), tables=tables, notes=_notes(view), plots=plots
    )


def _plot(
    title: str, sizes: Sequence[int], values: Sequence[float], spell: Callable[[float], str]
) -> Plot:
    """Sizes are on a logarithmic axis, and values on one from zero."""
    logs = np.log(sizes)
    across = (logs - logs[0]) / max(logs[-1] - logs[0], 1e-9)
    points = [
        (float(x), value / max(*values, 1e-9), f"{size:,}", spell(value))
        for x, size, value in zip(across, sizes, values, strict=True)
    ]
    return Plot(title, points)
