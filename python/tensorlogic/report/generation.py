"""The answer for a model that generates, as a summary and as a page."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorlogic import _text as text
from tensorlogic._numbers import per_second
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.report import charts, sharding
from tensorlogic.report.page import Page, Table, Tile
from tensorlogic.report.views import ShardingView

_ROLES = ("weights", "KV cache", "activations", "reserved")
# A device, with its bytes in each of those roles.
DeviceMemory = tuple[DeviceSpec, Sequence[int]]


class GenerationView(NamedTuple):
    name: str
    # The batch, the prompt and the tokens generated.
    load: tuple[int, int, int]
    dtype: str
    first_token_ns: int
    token_ns: int
    # What `launch` has room for.
    largest_batch: int
    largest_length: int
    is_at_limit: bool
    devices: list[DeviceMemory]
    launch: str | None
    notes: list[str]
    sharding: ShardingView | None


class Point(NamedTuple):
    batch: int
    length: int
    tokens_per_second: float
    peak_bytes: int


def _title(view: GenerationView) -> str:
    batch, prompt, generate = view.load
    load = f"{text.plural(batch, 'sequence')} of {prompt:,} + {generate:,} tokens"
    used = text.plural(sum(any(memory) for _, memory in view.devices), "device")
    verdict = "It fits" if view.launch else "It would fit, but cannot be loaded this way"
    return f"{verdict}: {text.name(view.name, 60)} in {view.dtype} on {used}, for {load}"


def _tiles(view: GenerationView) -> list[Tile]:
    rate, tpot = per_second(view.token_ns), text.duration(view.token_ns)
    longest = "the model's limit" if view.is_at_limit else "at this batch and placement"
    return [
        Tile("tokens per second", f"{view.load[0] * rate:,.1f}", "in all"),
        Tile("for each user", f"{rate:,.1f}", f"{tpot} a token (TPOT)"),
        Tile("first token", text.duration(view.first_token_ns), "TTFT"),
        Tile("largest batch", f"{view.largest_batch:,}", "at this length and placement"),
        Tile("largest length", f"{view.largest_length:,}", longest),
    ]


def memory_table(devices: list[DeviceMemory]) -> Table:
    """It has a column for reserved memory only if an engine reserves any."""
    roles = len(_ROLES) if any(memory[-1] for _, memory in devices) else len(_ROLES) - 1
    rows = [
        (
            f"{spec.name} {spec.preset or ''}".strip(),
            *map(text.size, [*memory[:roles], sum(memory), spec.capacity_bytes]),
        )
        for spec, memory in devices
    ]
    header = ("device", *_ROLES[:roles], "peak", "capacity")
    return Table("Memory", header, rows, numeric=range(1, len(header)))


def as_text(table: Table) -> list[str]:
    align = "".join(">" if at in table.numeric else "<" for at in range(len(table.header)))
    return text.table([table.header, *text.shortened([*table.rows])], align)


def launch_lines(launch: str | None, heading: str) -> list[str]:
    lines = (f"  {text.printable(line)}".rstrip() for line in (launch or "").split("\n"))
    return [heading, *lines] if launch else []


def summarize(view: GenerationView) -> str:
    return text.sections(
        [*text.paragraph(_title(view)), *text.table(_tiles(view), "<><")],
        as_text(memory_table(view.devices)),
        ["Sharding, in each step", *sharding.describe(view.sharding)] if view.sharding else [],
        launch_lines(view.launch, "Load it with:"),
        text.paragraphs(map(text.printable, view.notes)),
    )


def page(view: GenerationView, by_batch: list[Point], by_length: list[Point]) -> Page:
    plots, capacities = [], [spec.capacity_bytes for spec, _ in view.devices]
    capacity = None if None in capacities else sum(filter(None, capacities))
    peak = max((point.peak_bytes for point in by_batch + by_length), default=0)
    memory, scale = charts.memory_axis(peak, capacity)
    planned = view.load[0], sum(view.load[1:])
    for what, points in (("batch", by_batch), ("length", by_length)):
        across = charts.Axis(
            "sequences" if what == "batch" else "tokens in each sequence", is_logarithmic=True
        )
        speeds, sizes = [], []
        for point in points:
            x, rate = getattr(point, what), point.tokens_per_second
            tip = f"{x:,} {across.label}\n{rate:,.1f} tokens/s, in {text.size(point.peak_bytes)}"
            speeds.append(charts.Dot(x, rate, tip, point[:2] == planned))
            sizes.append(speeds[-1]._replace(y=point.peak_bytes / scale))
        speed = charts.Axis("tokens per second")
        plots += [
            charts.plot(f"Speed, by {what}", across, speed, [charts.Series("", speeds)]),
            charts.plot(f"Memory in all, by {what}", across, memory, [charts.Series("", sizes)]),
        ]
    tables = [memory_table(view.devices)]
    if view.sharding:
        tables.append(sharding.table(view.sharding))
    return Page(
        title=_title(view),
        tiles=_tiles(view),
        tables=tables,
        notes=view.notes,
        plots=plots,
        plots_note="Each dot is planned afresh. The large ones are the load that you gave.",
        launch=view.launch,
    )
