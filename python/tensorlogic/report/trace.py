"""A plan as Chrome trace JSON, which Perfetto opens."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from tensorlogic.report.routes import routes
from tensorlogic.report.views import PlanView

DEVICES, LINKS, MOST_NAMES = 1, 2, 20
Event = dict[str, Any]


def encode(plan: PlanView) -> bytes:
    names = [(DEVICES, "Devices"), (LINKS, f"{plan.wire.title()}s")]
    titles = [_title("process", pid, 0, name) for pid, name in names]
    return msgspec.json.encode(
        {"displayTimeUnit": "ns", "traceEvents": [*titles, *_nodes(plan), *_transfers(plan)]}
    )


def _title(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _slice(pid: int, tid: int, name: str, start_ns: int, finish_ns: int, args: Event) -> Event:
    """The format counts microseconds. Rounding must not carry a slice past its end."""
    start, length = start_ns / 1e3, (finish_ns - start_ns) / 1e3
    if start + length > finish_ns / 1e3:
        length = max(0, length - math.ulp(finish_ns / 1e3))
    return {
        "ph": "X",
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": start,
        "dur": length,
        "args": args,
    }


def _nodes(plan: PlanView) -> Iterator[Event]:
    yield from (_title("thread", DEVICES, i + 1, str(d)) for i, d in enumerate(plan.devices))
    critical, order = set(plan.critical_path.tolist()), plan.order
    cores = [[0] for _ in plan.devices]
    columns = (plan.assignment, plan.start_ns, plan.finish_ns)
    for node, device, start, finish in zip(
        order.tolist(), *(c[order].tolist() for c in columns), strict=True
    ):
        own = plan.placed.node(node)
        args = {"operator": own.operator, "module": own.module, "critical": node in critical}
        # Slices of one track may not overlap, so each core that is in use has its own.
        ends = cores[device]
        core = next((at for at, end in enumerate(ends) if end <= start), len(ends))
        tracks = [(core * len(plan.devices) + d + 1, d) for d in plan.group(device)]
        if core == len(ends):
            ends.append(0)
            yield from (
                _title("thread", DEVICES, t, f"{plan.devices[d]} core {core}") for t, d in tracks
            )
        ends[core] = finish
        yield from (_slice(DEVICES, track, own.name, start, finish, args) for track, _ in tracks)
    groups = list(plan.groups.values())
    for c in plan.sharding.collectives if plan.sharding else ():
        what = {"tensor": plan.placed.tensor(c.tensor).name, "bytes": c.nbytes}
        for device in groups[c.stage]:
            yield _slice(DEVICES, device + 1, c.kind, c.start_ns, c.start_ns + c.time_ns, what)


def _transfers(plan: PlanView) -> Iterator[Event]:
    """Transfers that overlap on one link or port share one slice."""
    graph = plan.placed
    first_track = len(plan.devices) * max(spec.core_count for spec in plan.specs) + 1
    for tid, route in enumerate(routes(plan), start=first_track):
        yield _title("thread", LINKS, tid, route.name)
        # A transfer passes two ports, and counts as "bytes" at the first.
        size = "bytes_received" if route.name.endswith(", in") else "bytes"
        reach = np.maximum.accumulate(route.finish_ns)
        firsts = np.flatnonzero(np.append(True, route.start_ns[1:] >= reach[:-1])).tolist()
        for first, end in zip(firsts, [*firsts[1:], len(reach)], strict=True):
            names = [graph.tensor(t).name for t in route.tensors[first:end][:MOST_NAMES].tolist()]
            name = names[0] if end - first == 1 else f"{end - first:,} transfers"
            args = {"tensors": names, size: int(route.nbytes[first:end].sum())}
            yield _slice(LINKS, tid, name, int(route.start_ns[first]), int(reach[end - 1]), args)
