"""Machines with cores, for the runtimes that place work on each core."""

from collections import Counter
from dataclasses import replace

from msgspec import UNSET

from tensorlogic.devices import presets
from tensorlogic.devices.device import DeviceSpec, Hardware, Link
from tensorlogic.devices.file import check_count


def one_device_per_core(hardware: Hardware) -> Hardware:
    """Each core gets its machine's links, and an equal share of its memory."""
    check_count(sum(spec.core_count for spec in hardware.devices))
    owners = [at for at, spec in enumerate(hardware.devices) for _ in range(spec.core_count)]
    counts, cores = Counter[str](), []
    for spec in (hardware.devices[owner] for owner in owners):
        memory = spec.memory_bytes and spec.memory_bytes // spec.core_count
        headroom, id = spec.headroom_bytes // spec.core_count, counts[spec.type]
        cores.append(
            replace(spec, id=id, cores=UNSET, memory_bytes=memory, headroom_bytes=headroom)
        )
        counts[spec.type] += 1
    inner = [_link_between_cores(spec) for spec in hardware.devices]

    def between(i: int, j: int) -> Link:
        a, b = owners[i], owners[j]
        return inner[a] if a == b else hardware.link(a, b)

    return Hardware.joined(cores, between)


def _link_between_cores(machine: DeviceSpec) -> Link:
    if machine.preset is None:
        return Link(0, machine.bandwidth)
    preset = presets.find(machine.preset)
    return preset.link_to(preset, (0, 0))
