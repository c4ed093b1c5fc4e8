"""The answer for serving a model, as a summary and as a page."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple, Protocol

from tensorlogic import _text as text
from tensorlogic._numbers import per_second
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.report import charts
from tensorlogic.report.generation import DeviceMemory, as_text, launch_lines, memory_table
from tensorlogic.report.page import Page, Table, Tile


class Row(NamedTuple):
    cards: str
    layout: str
    first_token_ns: int
    token_ns: int
    tokens_per_second: float
    price: float | None


class ServingView(NamedTuple):
    name: str
    # The users, the prompt and the tokens generated.
    load: tuple[int, int, int]
    dtype: str
    # For TTFT and TPOT. One that was not given is infinite.
    targets: tuple[float, float]
    # The best layout, and then its alternatives.
    rows: list[Row]
    max_users: int
    # How many requests run at once.
    running: int
    devices: list[DeviceMemory]
    launch: str | None
    notes: list[str]


class Point(NamedTuple):
    users: int
    first_token_ns: float
    token_ns: float
    tokens_per_card: float


class _Sizes(Protocol):
    @property
    def cards(self) -> int: ...


def cards_of(specs: Sequence[DeviceSpec], sizes: _Sizes) -> str:
    """Such as `2xH100`. The `specs` may be those of one of several like engines."""
    counts, copies = Counter(spec.preset or spec.type for spec in specs), sizes.cards // len(specs)
    return "+".join(f"{count * copies}x{text.name(name)}" for name, count in counts.items())


def named(specs: Sequence[DeviceSpec], sizes: _Sizes) -> str:
    return cards_of(specs, sizes) + (f" ({sizes})" if sizes.cards > 1 else "")


def _title(view: ServingView) -> str:
    (users, prompt, generate), best = view.load, view.rows[0]
    verb = "Serve" if view.launch else "If vLLM could load it, serve"
    load = f"{text.plural(users, 'user')} of {prompt:,} + {generate:,} tokens"
    return f"{verb} {text.name(view.name, 60)} in {view.dtype} on {best.cards}, for {load}"


def _tiles(view: ServingView) -> list[Tile]:
    best = view.rows[0]
    ttft, tpot = ("" if own == inf else f", target {text.duration(own)}" for own in view.targets)
    tiles = [
        Tile("first token", text.duration(best.first_token_ns), f"mean TTFT{ttft}"),
        Tile("each later token", text.duration(best.token_ns), f"mean TPOT{tpot}"),
        Tile(
            "tokens per second",
            f"{best.tokens_per_second:,.0f}",
            f"in all, and {per_second(best.token_ns):,.1f} for each user",
        ),
        Tile(
            "most users",
            f"{view.max_users:,}",
            "within the targets" if ttft or tpot else "with none waiting",
        ),
    ]
    return tiles if best.price is None else [*tiles, Tile("price", f"{best.price:,.2f}", "an hour")]


def _layouts(view: ServingView) -> Table:
    has_prices = view.rows[0].price is not None
    header = ["cards", "layout", "TTFT", "TPOT", "tokens/s", *(["price"] if has_prices else [])]
    rows = [
        (
            own.cards,
            own.layout,
            text.duration(own.first_token_ns),
            text.duration(own.token_ns),
            f"{own.tokens_per_second:,.0f}",
            *([f"{own.price:,.2f}"] if has_prices else []),
        )
        for own in view.rows
    ]
    note = "TP, PP, DP and EP are tensor, pipeline, data and expert parallel."
    return Table("The best layout and its alternatives", header, rows, note, range(2, len(header)))


def _memory(view: ServingView) -> Table:
    """Cards that hold the same share a row."""
    first = {
        (spec.preset, tuple(memory)): (spec, memory) for spec, memory in reversed(view.devices)
    }
    counts = Counter((spec.preset, tuple(memory)) for spec, memory in view.devices)
    table = memory_table([first[key] for key in counts])
    rows = [
        (row[0] + (f" and {count - 1} more" if count > 1 else ""), *row[1:])
        for row, count in zip(table.rows, counts.values(), strict=True)
    ]
    return table._replace(rows=rows)


def notes(view: ServingView) -> list[str]:
    if view.running >= view.load[0]:
        return view.notes
    waiting = (
        f"Only {text.plural(view.running, 'request')} can run at once. "
        "The other users wait, and TTFT counts that."
    )
    return [waiting, *view.notes]


def summarize(view: ServingView) -> str:
    layouts = _layouts(view)
    return text.sections(
        [*text.paragraph(_title(view)), *text.table(_tiles(view), "<><")],
        [*as_text(layouts), f"  {layouts.note}"],
        as_text(_memory(view)),
        launch_lines(view.launch, "Start it with:"),
        text.paragraphs(map(text.printable, notes(view))),
    )


def page(view: ServingView, sweeps: list[list[Point]]) -> Page:
    """Each layout's sweep has a point for the planned number of users."""

    def series(row: Row, sweep: list[Point], across: Callable[[Point], float]) -> charts.Series:
        name = f"{row.cards}, {row.layout}"
        dots = [
            charts.Dot(
                across(own),
                own.tokens_per_card,
                f"{name}\n{text.plural(own.users, 'user')}: "
                f"TTFT {text.duration(own.first_token_ns)}, TPOT {text.duration(own.token_ns)}",
                own.users == view.load[0],
            )
            for own in sweep
        ]
        return charts.Series(name, dots)

    pairs, (ttft, tpot) = [*zip(view.rows, sweeps, strict=True)], view.targets
    throughput = charts.Axis("tokens per second for each card")
    plots = [
        charts.plot(
            "Speed for each user, against throughput for each card",
            charts.Axis(
                "tokens per second for each user",
                limit=None if tpot == inf else charts.Limit(1e9 / tpot, "target"),
            ),
            throughput,
            [series(*pair, lambda own: per_second(own.token_ns)) for pair in pairs],
        ),
        charts.plot(
            "TTFT, against throughput for each card",
            charts.Axis(
                "TTFT in ms",
                is_logarithmic=True,
                limit=None if ttft == inf else charts.Limit(ttft / 1e6, "target"),
            ),
            throughput,
            [series(*pair, lambda own: own.first_token_ns / 1e6) for pair in pairs],
        ),
    ]
    return Page(
        title=_title(view),
        tiles=_tiles(view),
        launch=view.launch,
        plots=plots,
        plots_note=f"Lines are layouts with ever more users. Large dots are for {view.load[0]:,}.",
        tables=[_layouts(view), _memory(view)],
        notes=notes(view),
    )
