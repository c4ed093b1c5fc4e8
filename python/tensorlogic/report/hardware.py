"""The presets, and a cluster as the planner understood it."""

from collections import defaultdict
from itertools import combinations, groupby

from tensorlogic import _text as text
from tensorlogic.devices.device import DeviceSpec, Hardware
from tensorlogic.devices.presets import ALL

_LISTED_FIGURES = {"memory", "tflops", "bandwidth"}


def list_presets() -> str:
    rows = [("preset", "capability", "GiB", "fp32", "fp16", "GB/s", "fitted for", "assumed")]
    for preset in ALL:
        single = preset.tflops["float32"]
        figures = (preset.memory, single, preset.tflops.get("float16", single), preset.bandwidth)
        assumed = {name.split(".")[0] for name in preset.assumed} & _LISTED_FIGURES
        facts = (_fitted_for(preset.efficiency()), ", ".join(sorted(assumed)))
        numbers = (f"{figure:g}" for figure in figures)
        rows.append((preset.name, preset.capability or "", *numbers, *facts))  # type: ignore[arg-type]
    usage = (
        "Memory is what CUDA offers, and rates are peak TFLOP/s. What kernels attain of them is "
        "fitted to published measurements, or else inferred from a similar card. Combine presets "
        "as in '2xT4+cpu' or, for two machines, '2x8xH100'. Use 'local' for this machine, "
        "or give the path of a device file."
    )
    return text.sections(text.table(rows, "<>>>>><<"), text.paragraph(usage))


def _fitted_for(constants: dict[str, float]) -> str:
    widths = {"wide_error": "fp32", "narrow_error": "fp16"}
    return ", ".join(name for key, name in widths.items() if key in constants)


def _trust(spec: DeviceSpec) -> str:
    constants, parts = spec.constants, []
    if widths := _fitted_for(constants):
        error = max(constants.get(key, 0) for key in ("wide_error", "narrow_error"))
        parts.append(f"fitted for {widths} (error {error:.0%})")
    if "error" in constants and "," not in widths:
        parts.append(f"inferred (error {constants['error']:.0%})")
    return f"times are {', else '.join(parts)}" if parts else ""


def describe_cluster(hardware: Hardware) -> str:
    names = [spec.name for spec in hardware.devices]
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
        overlap = "overlaps transfers" if spec.overlaps_transfers else ""
        capability = "capability {}.{}".format(*spec.capability) if spec.capability else ""
        cores = f"{spec.cores} cores" if spec.cores else ""
        facts = [cores, capability, ", ".join(rates), overlap, _trust(spec)]
        facts += [f"cannot run {text.name(operator)}" for operator in spec.unsupported]
        notes.append((name, "; ".join(filter(None, facts))))
    details = text.paragraphs(
        f"{text.some([name for name, _ in alike])}: {facts}"
        for facts, alike in groupby(notes, key=lambda note: note[1])
        if facts
    )

    pairs = defaultdict(list)
    for i, j in combinations(range(len(names)), 2):
        pairs[hardware.link_of[i][j]].append(f"{names[i]}-{names[j]}")
    links = [("links", "bandwidth", "latency", "")]
    for index, ends in pairs.items():
        link = hardware.links[index]
        speed_of = "free" if link.bandwidth is None else text.scaled(link.bandwidth, "B/s")
        bus = "" if link.shared is None else f"on bus {link.shared}"
        links.append((text.some(ends), speed_of, text.duration(link.latency_ns), bus))
    return text.sections(
        text.table(rows, "<>>>>>"), details, text.table(links, "<>><") if pairs else []
    )
