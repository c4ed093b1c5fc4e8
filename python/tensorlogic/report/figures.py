"""What summaries say, as data for `--json`."""

from collections.abc import Iterable
from typing import Any

from tensorlogic.devices.device import DeviceSpec
from tensorlogic.report import plans, sharding
from tensorlogic.report.caveats import caveats
from tensorlogic.report.modules import module_groups
from tensorlogic.report.views import PlanView, ShardingView
from tensorlogic.report.why import bottleneck


def device_figures(specs: Iterable[DeviceSpec]) -> list[dict[str, Any]]:
    return [
        {"name": spec.name, "preset": spec.preset, "capacity_bytes": spec.capacity_bytes}
        for spec in specs
    ]


def sharding_lines(view: ShardingView | None) -> list[str]:
    return [line.strip() for line in sharding.describe(view)] if view else []


def plan_figures(plan: PlanView) -> dict[str, Any]:
    """Beyond what the plan file has in any case."""
    usage, sent = plan.usage, plan.transfers
    shares = zip(plan.node_counts, usage.load_ns, usage.resident_bytes, strict=True)
    devices = [
        own | {"nodes": int(nodes), "load_ns": int(load), "resident_bytes": int(resident)}
        for own, (nodes, load, resident) in zip(device_figures(plan.specs), shares, strict=True)
    ]
    figures = {"num_nodes": plan.graph.num_nodes, "devices": devices}
    if plan.graph._setting.is_undirected:
        return figures
    if alone := plans.baselines(plan):
        device, time, period, replicas = alone
        figures["best_single_device"] = {"name": str(plan.devices[device]), "time_ns": time}
        figures["whole_replicas"] = {"count": replicas, "period_ns": period}
    largest = [
        {
            "tensor": plan.placed.tensor(int(sent.tensors[at])).name,
            "source": str(plan.devices[sent.sources[at]]),
            "destination": str(plan.devices[sent.destinations[at]]),
            "nbytes": int(sent.nbytes[at]),
            "time_ns": int(sent.time_ns[at]),
        }
        for at in plans.largest_transfers(plan)
    ]
    return figures | {
        "gap": plan.gap,
        "stages": plan.stages,
        "verdict": plans.verdict(plan),
        "bottleneck": bottleneck(plan),
        "modules": [{"devices": on, "names": names} for on, names in module_groups(plan)],
        "sharding": sharding_lines(plan.sharding),
        "transfers": {"count": len(sent.tensors), "largest": largest},
        "notes": plans.notes(plan) + caveats(plan.graph),
    }
