"""`local`: this machine's processor, and the cards that CUDA lets this process use."""

import os
import platform
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorlogic.devices import host, presets
from tensorlogic.devices.device import Hardware, Link
from tensorlogic.devices.file import read_device
from tensorlogic.devices.nvml import Card, cannot_describe, find_cards
from tensorlogic.errors import PlacementError

# GB/s one way, for each NVLink of a card whose preset does not say.
_NVLINK_GB = 25
# The relative error that is assumed of the times on a card with no preset.
_ESTIMATE_ERROR = 0.5
# The device file of AMD's compute driver.
AMD_DRIVER = Path("/dev/kfd")


def local() -> Hardware:
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    hides_all = names is not None and names.strip() in ("", "-1")
    visible = [] if hides_all else _visible(find_cards(), names)
    if not visible and not hides_all and (other := _other_accelerator()):
        raise cannot_describe(f"it has {other}, and only NVIDIA's cards can be read")
    cards = {id: card for id, card in enumerate(visible) if not card.obstacle}
    for id, card in enumerate(visible):
        name = f"gpu:{id} ({card.name})"
        if card.obstacle and not cards:
            raise cannot_describe(f"{name} cannot be planned for, as {card.obstacle}")
        if card.obstacle:
            _warn(f"{name} is left out: {card.obstacle}. To use it, describe it in a device file.")
        elif not card.preset.name:
            _warn(
                f"{name} has no preset, so its speed is estimated. "
                "`tensorlogic calibrate` measures it."
            )
    specs = [replace(read_device(_entry(card)), id=id) for id, card in cards.items()]
    ends = [*cards.values(), None]
    return Hardware.joined(
        [*specs, read_device(host.entry())], lambda i, j: _link([*cards.values()][i], ends[j])
    )


def _other_accelerator() -> str | None:
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "an Apple GPU"
    # On Windows only PyTorch's build tells.
    is_rocm = getattr(sys.modules.get("torch.version"), "hip", None)
    return "an AMD GPU" if is_rocm or AMD_DRIVER.exists() else None


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _visible(cards: list[Card], names: str | None) -> list[Card]:
    """As CUDA numbers them, given `CUDA_VISIBLE_DEVICES`."""
    entries = [*map(str, range(len(cards)))] if names is None else names.split(",")
    is_order_known = (
        os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({c.name for c in cards}) < 2
    )
    chosen: list[Card] = []
    for name in (name.strip() for name in entries):
        if name.startswith("MIG-"):
            raise cannot_describe(f"{name} is a part of a card that MIG divides")
        if name.isdecimal() and not is_order_known:
            raise PlacementError(
                "This machine's cards differ, and CUDA does not say how it numbers such cards, so "
                "a plan might name the wrong ones. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, here and "
                "wherever the plan runs."
            )
        by_uuid = [card for card in cards if name.startswith("GPU-") and card.uuid.startswith(name)]
        named = cards[int(name) :][:1] if name.isdecimal() else by_uuid
        # CUDA reads no further than the first entry that names no card.
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return chosen


def _entry(card: Card) -> dict[str, Any]:
    preset = card.preset
    rates = (
        {"preset": preset.name}
        if preset.name
        else preset.entry() | {"efficiency": preset.efficiency() | {"error": _ESTIMATE_ERROR}}
    )
    return rates | {"memory": card.free_bytes, "headroom": min(card.free_bytes, presets.HEADROOM)}


def _link(card: Card, other: Card | None) -> Link:
    """`None` is the host."""
    if other and other.uuid in card.peers:
        rates = (
            c.preset.nvlink or c.preset.bridge or _NVLINK_GB * c.nvlinks for c in (card, other)
        )
        return card.preset.link("nvlink", min(rates))
    return card.preset.link("pcie", min(card.bus_gb, (other or card).bus_gb), bus=0)
