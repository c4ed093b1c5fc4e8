"""Writing a device file that reads back as the same cluster."""

from collections import Counter, defaultdict
from dataclasses import replace
from decimal import Decimal
from itertools import combinations, groupby
from typing import Any

import msgspec

from tensorlogic.devices.device import DeviceSpec, Hardware, Link
from tensorlogic.errors import FormatError


def encode(hardware: Hardware) -> bytes:
    counts = Counter[str]()
    for spec in hardware.devices:
        if spec.bandwidth is None:
            raise FormatError(f"{spec.name} is bare, and a device file needs rates. Use a preset.")
        if spec.id != counts[spec.type]:
            raise FormatError(
                f"A device file numbers its devices from 0, so it cannot hold {spec.name}. "
                "Hide the cards that were left out with CUDA_VISIBLE_DEVICES."
            )
        counts[spec.type] += 1
    runs = groupby(replace(spec, id=0) for spec in hardware.devices)
    tables = {
        "device": [_device(spec, len(list(run))) for spec, run in runs],
        "link": _links(hardware),
    }
    return msgspec.toml.encode({key: entries for key, entries in tables.items() if entries})


def _scaled(number: float, power: int, unit: str) -> str:
    return f"{Decimal(repr(number)).scaleb(-power).normalize():f} {unit}"


def _size(nbytes: int) -> str | int:
    return nbytes if nbytes % 2**20 else f"{nbytes // 2**20} MiB"


def _device(spec: DeviceSpec, count: int) -> dict[str, Any]:
    entry = {
        "type": spec.type,
        "count": count,
        "preset": spec.preset,
        "machine": spec.machine or None,
        "cores": spec.cores or None,
        "capability": ".".join(map(str, spec.capability or ())) or None,
        "memory": "unlimited" if spec.memory_bytes is None else _size(spec.memory_bytes),
        "headroom": _size(spec.headroom_bytes),
        "bandwidth": _scaled(spec.bandwidth or 0, 9, "GB/s"),
        "launch": _scaled(spec.launch_ns, 3, "us"),
        "dispatch": None if spec.dispatch_ns is msgspec.UNSET else _scaled(spec.host_ns, 3, "us"),
        "overlaps_transfers": spec.overlaps_transfers,
        "unsupported": list(spec.unsupported) or None,
        "flops": {dtype: _scaled(rate, 12, "TFLOP/s") for dtype, rate in spec.flops.items()},
        "efficiency": spec.constants or None,
    }
    return {key: value for key, value in entry.items() if value is not None}


def _links(hardware: Hardware) -> list[dict[str, Any]]:
    """The commonest link between two types, and then each pair that has another."""
    pairs = defaultdict[tuple[str, ...], list[tuple[Link, str, str]]](list)
    for (i, a), (j, b) in combinations(enumerate(hardware.devices), 2):
        pairs[tuple(sorted([a.type, b.type]))].append((hardware.link(i, j), a.name, b.name))
    entries = []
    for types, links in pairs.items():
        [(usual, _)] = Counter(link for link, _, _ in links).most_common(1)
        entries.append(_link(usual, *types))
        entries += [_link(link, a, b) for link, a, b in links if link != usual]
    return entries


def _link(link: Link, *ends: str) -> dict[str, Any]:
    rates = {
        "bandwidth": _scaled(link.rate, 9, "GB/s"),
        "latency": _scaled(link.latency_ns, 3, "us"),
    }
    others = {"bus": link.bus, "pipelined": link.pipelined}
    given = {key: value for key, value in others.items() if value is not msgspec.UNSET}
    return {"between": list(ends), **rates, **given}
