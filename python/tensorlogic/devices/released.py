"""The devices in a plan of the first cost model, which stored presets with all their defaults.

What equals such a default is taken to be one, and gives way to today's. The rest was written.
"""

from dataclasses import replace
from functools import cache
from typing import Any

from tensorlogic.devices.device import DeviceSpec, Hardware, Link
from tensorlogic.devices.file import read_device
from tensorlogic.devices.presets import GIB, find

# The presets of that time, with the GiB that their names promise.
MEMORY_GIB = {
    "T4": 16, "L4": 24, "A10G": 24, "V100": 16, "A100-40GB": 40, "A100-80GB": 80, "H100": 80,
    "RTX3090": 24, "RTX4090": 24, "cpu": 64, "core": 4,
}  # fmt: skip


def corrected(hardware: Hardware) -> Hardware:
    specs = hardware.devices
    if not any(spec.preset in MEMORY_GIB for spec in specs):
        return hardware

    def between(i: int, j: int) -> Link:
        return _link(specs[i].preset, specs[j].preset, hardware.link(i, j))

    return Hardware.joined([_device(spec) for spec in specs], between)


def _device(spec: DeviceSpec) -> DeviceSpec:
    if spec.preset not in MEMORY_GIB:
        return spec
    entry: dict[str, Any] = {"preset": spec.preset}
    usual = read_device(entry)
    written = [key for key in ("flops", "bandwidth") if getattr(spec, key) != getattr(usual, key)]
    today = read_device(entry | {key: getattr(spec, key) for key in written})
    spec = replace(spec, efficiency=today.efficiency, dispatch_ns=today.dispatch_ns)
    if spec.launch_ns == 5_000 and usual.type == "gpu" and not written:
        spec = replace(spec, launch_ns=usual.launch_ns)
    if (spec.memory_bytes, spec.headroom_bytes) == (MEMORY_GIB[str(spec.preset)] * GIB, GIB):
        spec = replace(spec, memory_bytes=usual.memory_bytes)
    return spec


@cache
def _link(first: str | None, second: str | None, stored: Link) -> Link:
    if first not in MEMORY_GIB or second not in MEMORY_GIB:
        return stored
    a, b = find(str(first)), find(str(second))
    nominal = a.nvlink if a is b and a.nvlink else min(a.bus, b.bus)
    return a.link_to(b) if stored == Link(10_000, nominal * 1e9) else stored
