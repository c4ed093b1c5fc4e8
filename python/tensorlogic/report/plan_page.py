"""A plan's HTML report."""

import numpy as np

from tensorlogic import _text as text
from tensorlogic._numbers import IntArray
from tensorlogic.report import page, plans, sharding
from tensorlogic.report.caveats import caveats
from tensorlogic.report.modules import module_groups
from tensorlogic.report.page import Lane, Page, Table, Tile
from tensorlogic.report.routes import Route, links, routes
from tensorlogic.report.views import Advice, PlanView
from tensorlogic.report.why import bottleneck

MOST_DEVICES, MOST_LINKS, MOST_ROWS = 12, 6, 30


def plan_page(plan: PlanView, curves: list[IntArray], advice: Advice) -> Page:
    """`curves` has each device's memory in each of `page.BINS` parts of the latency."""
    specs, span = plan.specs, plan.latency_ns
    used = np.flatnonzero(plan.usage.peak_bytes + plan.usage.load_ns)
    shown = np.sort(
        used[np.argsort(-plan.usage.load_ns[used], kind="stable")[:MOST_DEVICES]]
    ).tolist()
    labels = {i: text.name(plan.label(i), 24) for i in shown}
    busiest = sorted((own for own in routes(plan) if own.time_ns), key=lambda own: -own.time_ns)

    def when(share: float) -> str:
        return f"at {plan.spell(share * span)}"

    hidden = [(len(used) - len(shown), "device"), (len(busiest) - MOST_LINKS, plan.wire)]
    left_out = "".join(
        f" Not shown: {text.plural(n, f'quieter {noun}')}." for n, noun in hidden if n > 0
    )
    cuts = sorted(links(plan), key=lambda route: -route.time_ns)
    is_pipeline = plan.objective == "throughput"
    overlap = " In a pipeline, further batches fill the idle time." if is_pipeline else ""
    return Page(
        title=plans.title(plan),
        tiles=_tiles(plan),
        verdicts=[plans.verdict(plan), bottleneck(plan)],
        timeline_note=f"One batch.{overlap}{left_out}",
        lanes=[
            *_device_lanes(plan, labels),
            *_collective_lanes(plan),
            *(_link_lane(plan, route) for route in busiest[:MOST_LINKS]),
        ],
        timeline=page.axis("time", span, plan.spell),
        memory_note="Each device's memory during one batch.",
        curves=[
            page.curve(
                labels[i],
                curves[i],
                int(plan.usage.resident_bytes[i]),
                specs[i].capacity_bytes,
                when,
            )
            for i in shown
            if plan.usage.peak_bytes.any()
        ],
        memory_axis=page.axis("time", span, plan.spell),
        tables=[
            *([sharding.table(plan.sharding)] if plan.sharding else []),
            *_modules(plan),
            *([] if plan.has_free_transfers else [_cuts(plan, cuts)]),
            page.advice_table(advice),
        ],
        notes=plans.notes(plan) + caveats(plan.graph),
    )


def _tiles(plan: PlanView) -> list[Tile]:
    at_least, is_latency = "≥ " if plan.omits_work else "", plan.objective == "latency"
    latency, period = (at_least + plan.spell(ns) for ns in (plan.latency_ns, plan.period_ns))
    time = Tile("Predicted latency", latency, "for one batch")
    if not is_latency:
        time = Tile("Predicted period", period, f"between batches; one takes {latency}")
    gain = Tile("Gain over one device", "n/a", "no one device can run it all")
    if (alone := plans.baselines(plan)) and (
        own := plan.latency_ns if is_latency else plan.period_ns
    ):
        device = text.name(str(plan.devices[alone[0]]))
        gain = Tile(
            gain.label, f"{alone[1] / own:.2f}×", f"{device} alone takes {plan.spell(alone[1])}"
        )
    gap = "Optimal" if plan.gap == 0 else f"{plan.gap:.2%}" if plan.has_useful_bound else "Unknown"
    measure = "volume" if plan.objective == "min-transfer" else "time"
    capacities = np.array([spec.capacity_bytes or np.inf for spec in plan.specs])
    fullest = float((plan.usage.peak_bytes / capacities).max())
    room = f"the fullest device is at {at_least}{fullest:.0%}" if fullest else "memory is no limit"
    return [
        time,
        *([gain] if len(plan.devices) > 1 else []),
        Tile(
            "Gap to the lower bound",
            gap,
            f"no plan's {measure} is below {plans.measure(plan, plan.claims.lower_bound)}",
        ),
        Tile("Fits in memory", {True: "Yes", False: "No", None: "Unknown"}[plan.fits], room),
    ]


def _device_lanes(plan: PlanView, labels: dict[int, str]) -> list[Lane]:
    graph = plan.placed
    on, start, finish = plan.assignment, plan.start_ns, plan.finish_ns
    is_critical = np.zeros(len(on), bool)
    is_critical[plan.critical_path] = True

    def marks(nodes: IntArray, style: str) -> list[page.Mark]:
        def describe(at: int) -> str:
            node = graph.node(int(nodes[at]))
            return f"{text.name(node.name, 90)} ({text.name(node.operator)})"

        return page.marks(start[nodes], finish[nodes], plan.latency_ns, style, describe, plan.spell)

    firsts = {device: first for first, group in plan.groups.items() for device in group}
    own = {label: on == firsts.get(i, i) for i, label in labels.items()}
    return [
        Lane(
            label,
            marks(np.flatnonzero(is_own), "node")
            + marks(np.flatnonzero(is_own & is_critical), "critical"),
        )
        for label, is_own in own.items()
    ]


def _collective_lanes(plan: PlanView) -> list[Lane]:
    if not (collectives := plan.sharding.collectives if plan.sharding else []):
        return []
    start, time = np.array([(c.start_ns, c.time_ns) for c in collectives]).T

    def describe(at: int) -> str:
        return f"{collectives[at].kind} of {_tensor(plan, collectives[at].tensor)}"

    marks = page.marks(start, start + time, plan.latency_ns, "transfer", describe, plan.spell)
    return [Lane("collectives", marks)]


def _link_lane(plan: PlanView, route: Route) -> Lane:
    def describe(at: int) -> str:
        return _tensor(plan, int(route.tensors[at]))

    marks = page.marks(
        route.start_ns, route.finish_ns, plan.latency_ns, "transfer", describe, plan.spell
    )
    return Lane(text.name(route.name, 24), marks)


def _tensor(plan: PlanView, index: int) -> str:
    tensor = plan.placed.tensor(index)
    size = "unknown size" if tensor.nbytes is None else text.size(tensor.nbytes)
    return f"{text.name(tensor.name, 70)} ({size})"


def _modules(plan: PlanView) -> list[Table]:
    groups = module_groups(plan)
    rows = [
        (text.printable(", ".join(devices)), text.some(names, 12))
        for devices, names in groups[:MOST_ROWS]
    ]
    more = f"And {len(groups) - len(rows):,} more groups." if len(groups) > len(rows) else ""
    return [Table("Placement by module", ("Devices", "Modules"), rows, more)] if rows else []


def _cuts(plan: PlanView, busiest: list[Route]) -> Table:
    def row(route: Route) -> tuple[str, ...]:
        largest = route.tensors[np.argsort(-route.nbytes, kind="stable")[:3]].tolist()
        names = "\n".join(_tensor(plan, tensor) for tensor in largest)
        figures = (
            f"{len(route.tensors):,}",
            text.size(int(route.nbytes.sum())),
            plan.spell(route.time_ns),
        )
        return text.name(route.name), *figures, names

    more = f"And {len(busiest) - MOST_ROWS:,} quieter cuts." if len(busiest) > MOST_ROWS else ""
    header = ("Cut", "Tensors", "Size", "Time", "The largest")
    rows = [*map(row, busiest[:MOST_ROWS])]
    return Table(
        "What crosses each cut", header, rows, more if busiest else "Nothing crosses.", (1, 2, 3)
    )
