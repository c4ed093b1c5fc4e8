"""The processor and the memory that this process may use."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorlogic.devices.presets import find

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _settings(*names: str) -> Iterator[list[int]]:
    """The numbers in these files, in each control group of this process that sets a limit."""
    folders = {CGROUPS, CGROUPS / "memory", CGROUPS / "cpu"}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            folders |= {CGROUPS / controllers / group for group in (own, *own.parents)}
    for folder in folders:
        # No limit is `max`, or -1.
        with suppress(OSError, ValueError):
            numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def cores() -> int:
    import psutil

    process = psutil.Process()
    physical = psutil.cpu_count(logical=False) or 1
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else physical
    quotas = [*_settings("cpu.max"), *_settings("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min(physical, usable, *(math.ceil(quota / period) for quota, period in quotas))


def memory() -> int:
    import psutil

    limits = [*_settings("memory.max"), *_settings("memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def entry() -> dict[str, Any]:
    """As a device file would give it: so many generic cores."""
    core, cpu, count = find("core"), find("cpu"), cores()
    return {
        "preset": "cpu",
        "memory": memory(),
        "flops": {dtype: count * rate * 1e12 for dtype, rate in core.tflops.items()},
        "bandwidth": min(count * core.bandwidth, cpu.bandwidth) * 1e9,
        "efficiency": cpu.efficiency(),
    }
