"""This machine's cards, as NVIDIA's management library reports them."""

import os
import re
import warnings
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from msgspec.structs import replace

from tensorlogic.devices import presets
from tensorlogic.devices.presets import Preset

# Words that make a card another product than the one whose name it otherwise has.
_VARIANTS = {"PCIE", "NVL", "TI", "SUPER", "LAPTOP", "MAX", "ADA", "D"}
# Per lane, in the third generation. Each later one doubles it.
_LANE_GB = 1.0


@dataclass
class Card:
    name: str
    uuid: str
    # Its own preset, or one that is made up for it and has no name.
    preset: Preset
    free_bytes: int = 0
    bus_gb: float = 0
    nvlinks: int = 0
    # The UUIDs of the cards that NVLink joins it to.
    peers: set[str] = field(default_factory=set)
    # Why it cannot be planned for.
    obstacle: str | None = None


def find_cards() -> list[Card]:
    """In the order of the bus, whether or not CUDA may use them."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            warnings.warn(f"No card is used, as NVIDIA's driver fails: {error}.", RuntimeWarning, 2)
        return []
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
    # An idle card lowers the generation of its link, but keeps its width.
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
    """From its cores, clocks and memory bus, and else as a modest card."""
    modest, capability = presets.find("T4"), _ask("CudaComputeCapability", handle) or (7, 0)
    cores, megahertz = _ask("NumGpuCores", handle), _ask("MaxClockInfo", handle, _CORE_CLOCK)
    bits, memory_megahertz = (
        _ask("MemoryBusWidth", handle),
        _ask("MaxClockInfo", handle, _MEMORY_CLOCK),
    )
    single = 2 * cores * megahertz / 1e6 if cores and megahertz else modest.tflops["float32"]
    # Tensor cores at least double the rate.
    halves = ["float16"] * (capability[0] >= 7) + ["bfloat16"] * (capability[0] >= 8)
    return replace(
        modest,
        name="",
        like="A40",
        tflops={"float32": single} | dict.fromkeys(halves, 2 * single),
        bandwidth=2 * bits / 8 * memory_megahertz / 1e3
        if bits and memory_megahertz
        else modest.bandwidth,
    )
