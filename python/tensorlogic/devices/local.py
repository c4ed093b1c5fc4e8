"""`local`: this machine's processor, and the cards that CUDA lets this process use."""

import os
import warnings
from dataclasses import replace
from typing import Any

from tensorlogic.devices import host, presets
from tensorlogic.devices.device import Hardware, Link
from tensorlogic.devices.file import read_device
from tensorlogic.devices.nvml import Card, find_cards

# GB/s one way, for each NVLink of a card whose preset does not say.
_NVLINK_GB = 25
_WAY_OUT = "To use it, describe it in a device file."


def local() -> Hardware:
    cards = {}
    hides_all = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    for id, card in enumerate([] if hides_all else _visible(find_cards())):
        if card.obstacle:
            _warn(f"gpu:{id} ({card.name}) is left out: {card.obstacle}. {_WAY_OUT}")
            continue
        cards[id] = card
        if not card.preset.name:
            _warn(
                f"gpu:{id} ({card.name}) has no preset, so its speed is estimated. "
                "`tensorlogic calibrate` measures it."
            )
    specs = [replace(read_device(_entry(card)), id=id) for id, card in cards.items()]
    ends = [*cards.values(), None]
    return Hardware.joined(
        [*specs, read_device(host.entry())], lambda i, j: _link([*cards.values()][i], ends[j])
    )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _visible(cards: list[Card]) -> list[Card]:
    """As CUDA numbers them."""
    by_bus = cards
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        cards = sorted(cards, key=lambda card: -card.preset.tflops["float32"])
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cards)))))
    chosen: list[Card] = []
    for name in (name.strip() for name in names.split(",")):
        if name.startswith("MIG-"):
            _warn(f"{name} is left out: MIG divides its card. {_WAY_OUT}")
        by_uuid = [card for card in cards if name.startswith("GPU-") and card.uuid.startswith(name)]
        named = cards[int(name) :][:1] if name.isdecimal() else by_uuid
        # CUDA reads no further than the first entry that names no card.
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    if chosen and cards != by_bus and "GPU-" not in names:
        _warn(
            "The cards differ, and are taken to be numbered fastest first, as CUDA guesses. "
            "To be sure, set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return chosen


def _entry(card: Card) -> dict[str, Any]:
    preset = card.preset
    rates = (
        {"preset": preset.name}
        if preset.name
        else preset.entry() | {"efficiency": preset.efficiency()}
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
