"""The answer for training a model, as a summary and as a page."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate, groupby
from typing import NamedTuple

from tensorlogic import _text as text
from tensorlogic._numbers import per_second
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.report import charts
from tensorlogic.report.generation import as_text, launch_lines
from tensorlogic.report.page import Page, Table, Tile

LOSS = "the loss"
_ROLES = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "activations": "activations",
}
_METHODS = {
    "full": "in full",
    "lora": "with LoRA",
    "qlora": "with QLoRA",
    "adapters": "with its adapters",
}


class Row(NamedTuple):
    parallelism: str
    ranks: int
    micro_batch: int
    accumulation: int
    checkpointed: tuple[int, ...]
    layers: int
    step_ns: int
    peak_bytes: int


class Span(NamedTuple):
    """A part of a step, with its bytes when they are greatest."""

    when: str
    time_ns: int
    weights: int
    activations: int
    gradients: int
    optimizer: int


class Peak(NamedTuple):
    when: str
    # Of the activations, the loss's logits and their copies.
    logits_bytes: int


class TrainingView(NamedTuple):
    name: str
    method: str
    dtype: str
    autocast: str | None
    optimizer: str
    batch: int
    length: int | None
    max_length: int | None
    is_at_limit: bool
    # The number of trained parameters.
    trained: int
    devices: list[DeviceSpec]
    # The recipe, and then the best with each other parallelism.
    rows: list[Row]
    memory: Mapping[str, int]
    peak: Peak
    spans: list[Span]
    launch: str
    notes: list[str]


def _layout(row: Row) -> str:
    return "one device" if row.ranks == 1 else f"{row.parallelism.upper()} on {row.ranks}"


def _layers(row: Row) -> str:
    """Such as `0-21 of 32`."""
    if len(row.checkpointed) in (0, row.layers):
        return f"all {row.layers}" if row.checkpointed else "none"
    runs = ([*run] for _, run in groupby(enumerate(row.checkpointed), lambda own: own[1] - own[0]))
    ranges = [f"{run[0][1]}" + (f"-{run[-1][1]}" if run[1:] else "") for run in runs]
    return f"{','.join(ranges)} of {row.layers}"


def choices(row: Row) -> str:
    layers = f"{len(row.checkpointed)} of {text.plural(row.layers, 'layer')} checkpointed"
    layout = f"{_layout(row)}, " if row.ranks > 1 else ""
    return f"{layout}a micro-batch of {row.micro_batch:,} and {layers}"


def describe_memory(peak: Peak, memory: Mapping[str, int]) -> str:
    """What fills a device, and when."""
    parts = [f"{text.size(memory[key])} of {name}" for key, name in _ROLES.items() if memory[key]]
    margin = f"a margin of {text.size(memory['reserved'])}"
    return f"That is {', '.join(parts)} and {margin}.\n{_when(peak)}"


def _when(peak: Peak) -> str:
    if peak.when != LOSS:
        return f"The peak is in {peak.when}."
    return (
        f"The peak is in the loss, where the logits and their copies take "
        f"{text.size(peak.logits_bytes)} of the activations. Checkpointing does not reduce those."
    )


def _title(view: TrainingView) -> str:
    counts = Counter(text.name(spec.preset or spec.type) for spec in view.devices)
    cards = "+".join(f"{count}x{name}" for name, count in counts.items())
    load = text.plural(view.batch, "sample") + (
        f" of {view.length:,} tokens" if view.length else ""
    )
    what = f"{text.name(view.name, 60)} {_METHODS[view.method]}"
    return f"It fits: train {what} on {cards}, for steps of {load}"


def _count(parameters: int) -> str:
    """As models are named: 6.816M, or 8.03B."""
    return text.scaled(parameters, "").replace(" ", "").replace("G", "B")


def _tiles(view: TrainingView) -> list[Tile]:
    best = view.rows[0]
    rate, unit = view.batch * per_second(best.step_ns), "tokens" if view.length else "samples"
    types = "nf4 and " if view.method == "qlora" else ""
    types += view.dtype + (f", autocast in {view.autocast}" if view.autocast else "")
    tiles = [
        Tile("one step", text.duration(best.step_ns), f"with {view.optimizer}"),
        Tile(f"{unit} per second", f"{rate * (view.length or 1):,.0f}", "in all"),
        Tile("trained parameters", _count(view.trained), f"the model is in {types}"),
    ]
    if view.max_length is not None:
        why = "the model's limit" if view.is_at_limit else "with the leanest recipe"
        tiles.append(Tile("largest length", f"{view.max_length:,}", why))
    return tiles


def _recipes(view: TrainingView) -> Table:
    header = ("parallelism", "micro-batch", "accumulation", "checkpointed", "step", "peak")
    rows = [
        (
            _layout(own),
            f"{own.micro_batch:,}",
            f"{own.accumulation:,}",
            _layers(own),
            text.duration(own.step_ns),
            text.size(own.peak_bytes),
        )
        for own in view.rows
    ]
    title = "The recipe, and the best with each other parallelism" if rows[1:] else "The recipe"
    return Table(title, header, rows, numeric=range(1, len(header)))


def _capacity(view: TrainingView) -> int | None:
    sizes = (spec.capacity_bytes for spec in view.devices)
    return min((size for size in sizes if size is not None), default=None)


def _memory(view: TrainingView) -> Table:
    sizes = [
        *(view.memory[key] for key in _ROLES),
        view.rows[0].peak_bytes,
        view.memory["reserved"],
    ]
    header = (*_ROLES, "peak", "margin", "capacity")
    row = (*map(text.size, sizes), text.size(_capacity(view)))
    note = _when(view.peak)
    return Table("Memory of each device, at its peak", header, [row], note, range(len(header)))


def summarize(view: TrainingView) -> str:
    recipes, memory = _recipes(view), _memory(view)
    return text.sections(
        [*text.paragraph(_title(view)), *text.table(_tiles(view), "<><")],
        [recipes.title, *as_text(recipes)],
        [memory.title, *as_text(memory), *text.paragraph(memory.note)],
        launch_lines(view.launch, "Run it with:"),
        text.paragraphs(map(text.printable, view.notes)),
    )


def page(view: TrainingView) -> Page:
    ends = [*accumulate(own.time_ns / 1e6 for own in view.spans)]
    (up, scale), series = charts.memory_axis(view.rows[0].peak_bytes, _capacity(view)), []
    for count, name in enumerate(_ROLES.values(), 1):
        dots = []
        for span, start, end in zip(view.spans, [0, *ends], ends, strict=False):
            sizes = [getattr(span, key) for key in _ROLES]
            parts = (
                f"{text.size(size)} of {own}"
                for size, own in zip(sizes, _ROLES.values(), strict=True)
            )
            tip = "\n".join([f"{text.size(sum(sizes))} in {span.when}", *parts])
            dots += [charts.Dot(x, sum(sizes[:count]) / scale, tip) for x in (start, end)]
        series.append(charts.Series(name, dots))
    plot = charts.plot(
        "Memory through one step", charts.Axis("time in ms"), up, series, is_stacked=True
    )
    passes = "the last micro-batch's" if view.rows[0].accumulation > 1 else "the"
    return Page(
        title=_title(view),
        tiles=_tiles(view),
        launch=view.launch,
        plots=[plot],
        plots_note=f"It shows {passes} two passes and the update, with each layer at its own peak.",
        tables=[_recipes(view), _memory(view)],
        notes=view.notes,
    )
