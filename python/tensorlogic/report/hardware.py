"""The presets, and a cluster as the planner understood it."""

from collections import defaultdict
from itertools import combinations, groupby

from tensorlogic import _text as text
from tensorlogic.devices.device import Hardware
from tensorlogic.devices.presets import PRESETS


def list_presets() -> str:
    rows = [("preset", "GiB", "fp32", "fp16", "GB/s", "source")]
    for preset in PRESETS.values():
        single = preset.tflops["float32"]
        figures = (preset.memory_gib, single, preset.tflops.get("float16", single))
        cells = (f"{figure:g}" for figure in (*figures, preset.bandwidth_gb))
        rows.append((preset.name, *cells, preset.source))  # type: ignore[arg-type]
    usage = (
        "Rates are peak TFLOP/s. Combine presets as in '2xT4+cpu', use 'local' for this machine, "
        "or give the path of a device file."
    )
    return text.sections(text.table(rows, "<>>>><"), text.paragraph(usage))


def describe_cluster(hardware: Hardware) -> str:
    names = [f"{spec.type}:{spec.id}" for spec in hardware.devices]
    rows = [("device", "memory", "headroom", "speed", "bandwidth", "launch")]
    notes = []
    for name, spec in zip(names, hardware.devices, strict=True):
        speed = ("bare", "", "")
        if spec.bandwidth is not None:
            flops = text.scaled(spec.flops["default"], "FLOP/s")
            speed = (flops, text.scaled(spec.bandwidth, "B/s"), text.duration(spec.launch_ns))
        memory = (text.size(spec.memory_bytes), text.size(spec.headroom_bytes))
        rows.append((f"{name} {spec.preset or ''}", *memory, *speed))
        rates = [f"{d} {text.scaled(r, 'FLOP/s')}" for d, r in spec.flops.items() if d != "default"]
        facts = [", ".join(rates), "overlaps transfers" * spec.overlaps_transfers]
        facts += [f"cannot run {text.name(operator)}" for operator in spec.unsupported]
        notes.append((name, "; ".join(filter(None, facts))))
    details = [
        line
        for facts, alike in groupby(notes, key=lambda note: note[1])
        for line in text.paragraph(facts and f"{text.some([n for n, _ in alike])}: {facts}")
    ]

    pairs = defaultdict(list)
    for i, j in combinations(range(len(names)), 2):
        pairs[hardware.link_of[i][j]].append(f"{names[i]}-{names[j]}")
    links = [("links", "bandwidth", "latency")]
    for index, ends in pairs.items():
        link = hardware.links[index]
        speed_of = "free" if link.bandwidth is None else text.scaled(link.bandwidth, "B/s")
        links.append((text.some(ends), speed_of, text.duration(link.latency_ns)))
    return text.sections(
        text.table(rows, "<>>>>>"), details, text.table(links, "<>>") * bool(pairs)
    )
