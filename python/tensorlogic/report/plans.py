"""A plan's summary: the answer, its baselines, each device's share, and what crosses."""

import numpy as np

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.report import sharding
from tensorlogic.report.caveats import caveats
from tensorlogic.report.modules import placement_by_module
from tensorlogic.report.views import PlanView
from tensorlogic.report.why import bottleneck

# Data-parallel replicas are simpler to run, so a split must beat them by this fraction.
WORTHWHILE = _core.TIE_MARGIN
MOST_DEVICES, MOST_TRANSFERS = 32, 5
_SOURCES = {
    "measured": "Tasks' times are measured. Those of transfers are estimated.",
    "fitted": "Times are predicted, with constants fitted to measurements of such devices.",
    "inferred": "Times are predicted, with constants inferred from similar devices.",
}


def summarize(plan: PlanView) -> str:
    if plan.graph._setting.is_undirected:
        return _partition(plan)
    return text.sections(
        [title(plan), *_answer(plan)],
        text.paragraphs([verdict(plan), bottleneck(plan)]),
        _devices(plan),
        ["Sharding", *sharding.describe(plan.sharding)] if plan.sharding else [],
        placement_by_module(plan),
        [] if plan.sharding and plan.stages == 1 else _transfers(plan),
        text.paragraphs(notes(plan) + caveats(plan.graph)),
    )


def _partition(plan: PlanView) -> str:
    """An undirected graph has no times, only weights."""
    rows = [("cut weight", f"{int(plan.transfers.nbytes.sum()):,}")]
    if plan.objective == "min-transfer":
        rows.append(("lower bound", f"{plan.claims.lower_bound:,}"))
    parts = [
        (text.name(str(device), 19), f"{nodes:,}", f"{load / (plan.usage.load_ns.sum() or 1):.1%}")
        for device, nodes, load in zip(
            plan.devices, plan.node_counts, plan.usage.load_ns, strict=True
        )
    ]
    return text.sections(
        [title(plan), *text.table(rows, "<>")],
        text.table([("device", "nodes", "load"), *text.shortened(parts)], "<>>"),
    )


def title(plan: PlanView) -> str:
    used, devices = plan.devices_used, text.plural(len(plan.devices), "device")
    nodes = text.plural(plan.graph.num_nodes, "node")
    return f"Plan: {nodes} on {used} of {devices} ({text.name(plan.strategy, 12)})"


def measure(plan: PlanView, value: int) -> str:
    """In the unit of the plan's objective."""
    unit = plan.volume_unit if plan.objective == "min-transfer" else "ns"
    if unit == "transfers":
        return text.plural(value, "transfer")
    return text.size(value) if unit == "bytes" else plan.spell(value)


def baselines(plan: PlanView) -> tuple[int, int, float, int] | None:
    """The best single device and its latency or period, as the plan is judged; and the period of
    whole replicas and their number."""
    times = [own.time_ns if plan.objective == "latency" else own.period_ns for own in plan.alone]
    alone = [(time, at) for at, time in enumerate(times) if time is not None]
    if not alone:
        return None
    time, device = min(alone)
    rates = (1 / own.beside_replicas_ns for own in plan.alone if own.beside_replicas_ns)
    return device, time, 1 / sum(rates) if time else 0, len(alone)


def _answer(plan: PlanView) -> list[str]:
    at_least = "at least " if plan.omits_work else ""
    gap = "the plan is optimal" if plan.gap == 0 else f"gap {plan.gap:.2%}"
    gap = gap if plan.has_useful_bound else "too weak to judge the plan by"
    rows = [
        ("latency", at_least + plan.spell(plan.latency_ns), "for one batch"),
        ("period", at_least + plan.spell(plan.period_ns), "between batches"),
    ]
    if plan.objective == "min-transfer":
        rows.insert(0, ("transfer volume", at_least + measure(plan, plan.value), ""))
    elif plan.objective == "throughput":
        rows.reverse()
    rows.insert(1, ("lower bound", measure(plan, plan.claims.lower_bound), gap))
    if plan.runtime not in ("dataflow", "workers"):
        rows.append(("stages", f"{plan.stages:,}", f"for the {plan.runtime} runtime"))
    if len(plan.devices) > 1 and (alone := baselines(plan)):
        device, time, period, replicas = alone
        where, copies = text.name(str(plan.devices[device]), 24), text.plural(replicas, "device")
        rows.append(("best single device", at_least + plan.spell(time), f"on {where}"))
        rows.append(
            (
                "whole replicas",
                at_least + plan.spell(period),
                f"period on {copies}",
            )
        )
    return text.table(rows, "<><")


def verdict(plan: PlanView) -> str:
    if len(plan.devices) == 1:
        return "With one device there is nothing to split."
    if plan.may_shard and plan.sharding is None:
        return f"Do not shard: no sharded plan was found that is better. {_payoff(plan)}"
    return _payoff(plan)


def _payoff(plan: PlanView) -> str:
    """Splitting pays only if its gain is more than the error of the times."""
    alone = baselines(plan)
    if alone is None and not all(own.is_known for own in plan.alone):
        return "No order was found in which one device holds the whole graph, though one may exist."
    if alone is None:
        return (
            "No single device can hold and run the whole graph, so neither one device nor whole "
            "replicas are an option."
        )
    position, time, period, replicas = alone
    are_alike = len({own.time_ns for own in plan.alone} - {None}) == 1
    if plan.groups and not plan.sharding and plan.stages == 1:
        copies = len(plan.group(int(plan.assignment[0])))
        return f"Copying pays: {copies} whole replicas take turns. " + (
            "No better cut was found." if copies == replicas else "Only equal devices can do that."
        )
    action = "Sharding" if plan.sharding else "Splitting"
    device, error = plan.devices[position], max(plan.accuracy.error, plan.alone[position].error)
    own = plan.latency_ns if plan.objective == "latency" else plan.period_ns
    if plan.objective != "latency" and replicas > 1 and period <= own * (1 + WORTHWHILE):
        can_replicate = plan.runtime == "stages" and are_alike and not plan.groups
        hint = " To run those, replicate." if can_replicate and not _slowdown(plan) else ""
        return (
            f"{action} does not pay: {replicas} whole replicas, each with its own batches, give "
            f"about the same throughput or more.{hint}"
        )
    if time <= own * (1 + min(error, WORTHWHILE)):
        return f"{action} does not pay: {device} alone is about as fast or faster."
    gain = f"{time / own:.2f}x" if own else "immeasurably"
    gain = "less than 1%" if gain == "1.00x" else gain
    if time <= own * (1 + error):
        return (
            f"{action} may not pay: it is {gain} faster than {device} alone, which is within the "
            f"{error:.0%} error of these times."
        )
    return f"{action} pays: {gain} faster than {device} alone."


def _devices(plan: PlanView) -> list[str]:
    specs = plan.specs
    nodes = plan.node_counts
    peak = "peak (at least)" if plan.unknown else "peak memory"
    rows = [("device", "nodes", "load", "resident", peak, "capacity")]
    shown = np.sort(np.argsort(-plan.usage.load_ns, kind="stable")[:MOST_DEVICES])
    for i in shown.tolist():
        label = text.name(plan.label(i), 19)
        memory = (plan.usage.resident_bytes[i], plan.usage.peak_bytes[i], specs[i].capacity_bytes)
        load = plan.spell(plan.usage.load_ns[i])
        rows.append((label, f"{nodes[i]:,}", load, *map(text.size, memory)))  # type: ignore[arg-type]
    hidden = len(specs) - len(shown)
    return text.table(rows, "<>>>>>") + ([f"  and {hidden:,} with less load"] if hidden else [])


def largest_transfers(plan: PlanView) -> list[int]:
    order = np.lexsort((-plan.transfers.time_ns, -plan.transfers.nbytes))
    return [*map(int, order[:MOST_TRANSFERS])]


def _transfers(plan: PlanView) -> list[str]:
    sent = plan.transfers
    tensors, sizes, times = sent.tensors, sent.nbytes, sent.time_ns
    sources, destinations = sent.sources, sent.destinations
    if not len(tensors):
        return ["Transfers: none"]
    if plan.has_free_transfers:
        return [f"Transfers: {len(tensors):,}, which have no size and take no time"]
    graph, devices, rows = plan.placed, plan.devices, []
    for i in largest_transfers(plan):
        tensor = graph.tensor(int(tensors[i]))
        route = f"{devices[sources[i]]} -> {devices[destinations[i]]}"
        size = "unknown" if tensor.nbytes is None else text.size(tensor.nbytes)
        rows.append(
            (
                text.name(tensor.name, 31),
                text.name(route, 19),
                size,
                plan.spell(times[i]),
            )
        )
    total = f"{'at least ' if plan.unknown else ''}{text.size(int(sizes.sum()))}"
    largest = "; the largest:" if len(tensors) > MOST_TRANSFERS else ""
    return [f"Transfers: {len(tensors):,}, {total} in all{largest}", *text.table(rows, "<<>>")]


def _slowdown(plan: PlanView) -> float | None:
    """Of cores that were busy together in a profile, if it leaves little to gain from a second."""
    factors = (factor for _, (_, factor) in plan.graph._setting.contention if factor > 1.5)
    return max(factors, default=None) if sum(plan.is_measured) > 1 else None


def _is_only_inferred(spec: DeviceSpec) -> bool:
    return {key for key in spec.constants if key.endswith("error")} == {"error"}


def notes(plan: PlanView) -> list[str]:
    specs, native, notes = plan.specs, plan.placed._native, []
    load_cap_ns, absorbed = plan.claims.load_cap_ns, plan.claims.absorbed
    for device, spec, peak in zip(plan.devices, specs, plan.usage.peak_bytes, strict=True):
        if spec.capacity_bytes is not None and peak > spec.capacity_bytes:
            notes.append(f"Does not fit: {device} is over by {peak - spec.capacity_bytes:,} bytes.")
    if plan.sharding:
        notes.append(sharding.note(plan.sharding))
    for replicas in (own for own in plan.replicas if len(own) > 1):
        names = ["+".join(str(plan.devices[at]) for at in ranks) for ranks in replicas]
        notes.append(f"{text.some(names, 4)} hold the same stages, and take turns at batches.")
        if plan.sharding:
            sizes = f"Tensor parallel size {len(replicas[0])}, data parallel size {len(replicas)}."
            notes[-1] += f" {sizes}"
    if slowdown := _slowdown(plan):
        notes.append(
            f"In the profile, busy cores slowed each other {slowdown:.1f}x, so more of them add "
            "little. If the machine had other work, profile again when it is idle."
        )
    if plan.fits is None:
        notes.append("Whether the plan fits is not known.")
    if plan.claims.contiguous and plan.gap > 0:
        hope = "; more effort may improve it" if plan.claims.stopped == "budget" else ""
        notes.append(f"This pipeline is not proved to be the best{hope}.")
    if native.has_quantized_kernels() and plan.gap > 0 and plan.strategy != "given":
        notes.append(
            "Where they fit, quantized operators stay with their quantizers, so that ONNX Runtime "
            "can fuse them. The lower bound also covers plans that separate them."
        )
    if plan.runtime == "workers" and len(plan.transfers.tensors):
        notes.append("The plan is for the workers runtime, in which transfers compete.")
    if plan.max_stages is not None:
        notes.append(f"The plan and its lower bound are for max_stages={plan.max_stages}.")
    if absorbed:
        notes.append(
            f"Groups absorbed {text.plural(absorbed, 'node')} lying between their members, so "
            "that each device is one stage."
        )
    if (placed := plan.placed.num_nodes) < (nodes := plan.graph.num_nodes):
        notes.append(f"The {nodes:,} nodes were fused into {placed:,} before placing.")
    if native.is_imported() and _core.fusion_groups(native):
        notes.append("The figures assume a runtime that fuses as much. split writes nodes unfused.")
    if load_cap_ns is not None:
        notes.append(f"Each device's node time is capped at {plan.spell(load_cap_ns)}.")
    if unknown := [spec.name for spec in specs if not spec.preset and _is_only_inferred(spec)]:
        notes.append(f"There is no preset for {text.some(unknown)}, whose speed is estimated.")
    pairs = list(zip(plan.devices, plan.is_measured, strict=True))
    measured, others = (
        [str(d) for d, is_it in pairs if is_it == wanted] for wanted in (True, False)
    )
    if not measured and (profiled := [name for name, _ in plan.graph._setting.measured]):
        notes.append(f"The profile timed {text.some(profiled)}, which none of the devices is.")
    if measured:
        rest = f"Those on {text.some(others)} and of transfers" if others else "Those of transfers"
        notes.append(f"Times on {text.some(measured)} are measured. {rest} are estimated.")
    elif any(spec.bandwidth is not None for spec in specs):
        notes.append(
            _SOURCES.get(plan.accuracy.source, "Times follow from the given costs and rates.")
        )
    else:
        unlimited = "unlimited memory and " if all(s.memory_bytes is None for s in specs) else ""
        costs = "measured" if plan.accuracy.source == "measured" else "given"
        notes.append(
            f"The devices are bare: they have {unlimited}no speeds of their own. Times are the "
            f"{costs} costs, or else a nanosecond for each FLOP, and other transfers are free."
        )
    if plan.accuracy.source != "given":
        notes[-1] += f" Expect an error of about {plan.accuracy.error:.0%}."
    return notes
