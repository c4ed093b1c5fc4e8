"""This machine's cards, as NVIDIA's management library reports them."""

import os
import re
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from msgspec.structs import replace

from tensorlogic.devices import presets
from tensorlogic.devices.presets import Preset
from tensorlogic.errors import PlacementError

# Words in a GPU's name that mark a different product from the preset that it otherwise matches.
_VARIANTS = {"PCIE", "NVL", "TI", "SUPER", "LAPTOP", "MAX", "ADA", "D"}
# The bandwidth of one PCIe 3.0 lane. Each later generation doubles it.
_LANE_GB = 1.0
# A card of each generation, by the compute capability at which that begins.
_GENERATIONS = {
    (0, 0): "P100-PCIe",
    (7, 0): "V100",
    (7, 5): "T4",
    (8, 0): "A100-80GB",
    (8, 6): "RTX3090",
    (8, 9): "RTX4090",
    (9, 0): "H100",
    (10, 0): "B200",
    (12, 0): "RTX5090",
}


@dataclass
class Card:
    name: str
    uuid: str
    # The GPU's preset, or an unnamed one estimated from what the driver reports.
    preset: Preset
    free_bytes: int = 0
    bus_gb: float = 0
    nvlinks: int = 0
    # The UUIDs of the cards that NVLink joins it to.
    peers: set[str] = field(default_factory=set)
    # Why the GPU cannot be planned for, if it cannot.
    obstacle: str | None = None


def cannot_describe(cause: str) -> PlacementError:
    return PlacementError(
        f"'local' cannot describe this machine: {cause}. Name the devices by their presets or in a "
        "device file. For the processor alone, give 'cpu'."
    )


def find_cards() -> list[Card]:
    """In the order of the bus, whether or not CUDA may use them."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        # An image that was built for CUDA has the library even on a machine with no card.
        if error.value in (
            pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        ):
            return []
        raise cannot_describe(f"NVIDIA's driver fails with '{error}'") from None
    try:
        count = _ask("Count") or 0
        handles = [_ask("HandleByIndex", index) for index in range(count)]
        cards = [_read(handle, index) for index, handle in enumerate(handles)]
        for (a, first), (b, second) in combinations(zip(cards, handles, strict=True), 2):
            # A driver that cannot tell which cards are joined is taken to join all that have links.
            if a.nvlinks and b.nvlinks and not _ask("P2PStatus", first, second, _NVLINK):
                a.peers.add(b.uuid)
                b.peers.add(a.uuid)
        return cards
    finally:
        pynvml.nvmlShutdown()


# The library's numbers for the clocks, and for the capability of NVLink. A status of 0 means yes.
_CORE_CLOCK, _MEMORY_CLOCK, _NVLINK = 1, 2, 2
_MOST_NVLINKS = 18


def _ask(what: str, *args: object) -> Any:
    """`None` if the card, the driver or the binding cannot tell."""
    import pynvml

    try:
        return getattr(pynvml, f"nvmlDeviceGet{what}")(*args)
    except (pynvml.NVMLError, AttributeError):
        return None


def _read(handle: object, index: int) -> Card:
    name = None if handle is None else _ask("Name", handle)
    if name is None:
        return Card(f"card {index}", "", presets.find("T4"), obstacle="the driver cannot reach it")
    card = Card(name, _ask("UUID", handle) or str(index), _recognise(name) or _estimate(handle))
    memory = _ask("MemoryInfo", handle)
    if (_ask("MigMode", handle) or [0])[0]:
        card.obstacle = "MIG divides it"
    elif memory is None:
        card.obstacle = "it reports no memory of its own, as when it shares the host's"
    else:
        # What this process holds is most likely the model that is being planned.
        users = _ask("ComputeRunningProcesses", handle) or []
        ours = sum(user.usedGpuMemory or 0 for user in users if user.pid == os.getpid())
        card.free_bytes = int(memory.free + ours)
    # An idle GPU lowers its PCIe generation, but keeps its lanes.
    generation, lanes = _ask("MaxPcieLinkGeneration", handle), _ask("CurrPcieLinkWidth", handle)
    card.bus_gb = (
        lanes * _LANE_GB * 2 ** (generation - 3) if generation and lanes else card.preset.bus
    )
    card.nvlinks = sum(bool(_ask("NvLinkState", handle, link)) for link in range(_MOST_NVLINKS))
    return card


def _recognise(name: str) -> Preset | None:
    """The preset that accounts for the most words of the name, and for all that mark a variant."""
    words = set(re.split(r"[\s-]+", name.upper()))
    known = {preset.name: set(preset.driver.split()) for preset in presets.ALL if preset.driver}
    matches = [key for key, own in known.items() if words & _VARIANTS <= own <= words]
    return presets.find(max(matches, key=lambda key: len(known[key]))) if matches else None


def _estimate(handle: object) -> Preset:
    """A card of its generation, scaled by its own cores, clocks and memory bus."""
    capability = tuple(_ask("CudaComputeCapability", handle) or (7, 5))
    like = presets.find(_GENERATIONS[max(first for first in _GENERATIONS if first <= capability)])
    cores, megahertz = _ask("NumGpuCores", handle), _ask("MaxClockInfo", handle, _CORE_CLOCK)
    bits = _ask("MemoryBusWidth", handle)
    memory_megahertz = _ask("MaxClockInfo", handle, _MEMORY_CLOCK)
    float32_tflops = 2 * cores * megahertz / 1e6 if cores and megahertz else like.tflops["float32"]
    scale = float32_tflops / like.tflops["float32"]
    bandwidth = like.bandwidth
    if bits and memory_megahertz:
        bandwidth = 2 * bits / 8 * memory_megahertz / 1e3
    return replace(
        like,
        name="",
        like=like.name,
        capability=".".join(map(str, capability)),
        tflops={dtype: round(scale * rate, 3) for dtype, rate in like.tflops.items()},
        tf32=like.tf32 and scale * like.tf32,
        bandwidth=bandwidth,
    )
