"""The device file: `[[device]]` and `[[link]]` tables in TOML."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from msgspec import UNSET, UnsetType

from tensorlogic import _core
from tensorlogic._files import StrPath, read_text
from tensorlogic.devices import efficiency, presets, units
from tensorlogic.devices.device import (
    MAX_CORES,
    DeviceSpec,
    DeviceType,
    Hardware,
    Link,
    parse_selector,
)
from tensorlogic.errors import FormatError, PlacementError, TensorLogicError

Table = Mapping[str, Any]

_REQUIRED = ["type", "memory", "flops", "bandwidth"]
_OPTIONAL = [
    "count",
    "preset",
    "launch",
    "dispatch",
    "headroom",
    "overlaps_transfers",
    "unsupported",
    "efficiency",
    "machine",
    "cores",
    "capability",
]


def read_file(path: StrPath) -> Hardware:
    text = read_text(path)
    with _within(f"'{path}'"):
        try:
            return read_description(tomllib.loads(text))
        except (ValueError, RecursionError) as error:
            raise FormatError(
                f'not valid TOML: {error}. Text needs straight quotes, as in memory = "24 GiB".'
            ) from error


def read_description(description: Table) -> Hardware:
    _check_keys(description, ["device"], ["link"])
    counts: Counter[str] = Counter()
    devices: list[DeviceSpec] = []
    for number, entry in enumerate(_tables(description, "device"), start=1):
        with _within(f"[[device]] {number}"):
            spec, count = read_device(entry), _whole(entry, "count", 1)
            check_count(len(devices) + count)
        devices += [replace(spec, id=counts[spec.type] + i) for i in range(count)]
        counts[spec.type] += count
    check_count(len(devices))
    return _connect(devices, _tables(description, "link"))


def check_count(count: int) -> int:
    if not 1 <= count <= _core.MAX_DEVICES:
        raise PlacementError(f"A cluster needs 1 to {_core.MAX_DEVICES} devices, not {count}.")
    return count


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except TensorLogicError as error:
        raise FormatError(f"{place}: {error}") from None


def _check_keys(table: Table, required: list[str], optional: list[str]) -> None:
    known = required + optional
    for key in table:
        if key not in known:
            hint = _core.suggest(str(key), known) or f" The keys are {', '.join(known)}."
            raise FormatError(f"Unknown key '{key}'.{hint}")
    for key in required:
        if key not in table:
            way_out = ", or name a preset" if "preset" in optional else ""
            raise FormatError(f"'{key}' is missing. Add it{way_out}.")


def _tables(description: Table, key: str) -> list[Table]:
    tables = description.get(key, [])
    if not isinstance(tables, list) or not all(isinstance(table, Mapping) for table in tables):
        raise FormatError(f"Each {key} must be a table headed [[{key}]], with double brackets.")
    return tables


def _whole(table: Table, key: str, least: int) -> int:
    value = table.get(key, least)
    if type(value) is not int or value < least or (value >= 2**32 and key != "count"):
        raise FormatError(f"{key} = {value!r} must be a whole number, {least} or more, unquoted.")
    return value


def read_device(given: Table) -> DeviceSpec:
    preset = presets.find(str(given["preset"])) if "preset" in given else None
    entry = {**(preset.entry() if preset else {}), **given}
    if "memory" in given and "headroom" not in given:
        # A preset's headroom belongs to the preset's memory.
        entry.pop("headroom", None)
    _check_keys(entry, _REQUIRED, _OPTIONAL)
    kind = str(DeviceType(str(entry["type"])))
    memory = None if entry["memory"] == "unlimited" else units.size(entry["memory"], "memory")
    overlaps = entry.get("overlaps_transfers", kind == "cpu")
    if not isinstance(overlaps, bool):
        raise FormatError(f"overlaps_transfers = {overlaps!r} must be true or false, unquoted.")
    unsupported = entry.get("unsupported", [])
    if not isinstance(unsupported, list) or not all(isinstance(name, str) for name in unsupported):
        raise FormatError(f'unsupported = {unsupported!r} must be a list, as in ["STFT"].')
    if not isinstance(given.get("efficiency", {}), Mapping):
        raise FormatError("efficiency must be a table, as in { wide = 0.8, bandwidth = 0.85 }.")
    _check_keys(given.get("efficiency", {}), [], efficiency.KEYS)
    return DeviceSpec(
        type=kind,
        id=0,
        overlaps_transfers=overlaps,
        preset=preset.name if preset else None,
        memory_bytes=memory,
        headroom_bytes=units.size(entry.get("headroom", 0), "headroom"),
        flops=_flops(entry["flops"]),
        bandwidth=units.bandwidth(entry["bandwidth"], "bandwidth"),
        launch_ns=units.time(entry.get("launch", 0), "launch"),
        unsupported=tuple(name.strip() for name in unsupported),
        dispatch_ns=units.time(entry["dispatch"], "dispatch") if "dispatch" in entry else UNSET,
        efficiency=efficiency.resolve(preset, given) or UNSET,
        capability=_capability(entry["capability"]) if "capability" in entry else UNSET,
        machine=_whole(entry, "machine", 0) or UNSET,
        cores=_cores(entry),
    )


def _cores(entry: Table) -> int | UnsetType:
    if (cores := _whole(entry, "cores", 1)) > MAX_CORES:
        raise FormatError(f"cores = {cores} is past the limit of {MAX_CORES:,} for one machine.")
    return UNSET if cores == 1 else cores


def _capability(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]|1[0-9])(?:\.([0-9]))?", str(value).strip())
    if match is None:
        raise FormatError(f'capability = {value!r} must be a compute capability, such as "8.9".')
    return int(match[1]), int(match[2] or 0)


def _flops(value: object) -> dict[str, float]:
    """A dtype that a table leaves out runs at its `default` or `float32` rate, else its lowest."""
    if not isinstance(value, Mapping) or not value:
        return {"default": units.flops(value, "flops")}
    rates = {}
    for name, rate in value.items():
        dtype = name if name == "default" else _core.Cluster.dtype(str(name))
        rates[dtype] = units.flops(rate, f"flops.{name}")
    if len(rates) < len(value):
        raise FormatError(f"flops gives one dtype under two names: {', '.join(value)}.")
    return {"default": rates.get("float32", min(rates.values())), **rates}


def _connect(devices: list[DeviceSpec], entries: list[Table]) -> Hardware:
    Selector = tuple[str, int | None]
    names = [device.name for device in devices]
    machines = [device.machine_number for device in devices]
    known = {(device.type, id) for device in devices for id in (None, device.id)}
    given: dict[frozenset[Selector], Link] = {}
    for number, entry in enumerate(entries, start=1):
        with _within(f"[[link]] {number}"):
            _check_keys(entry, ["between", "bandwidth"], ["latency", "bus", "pipelined"])
            ends = entry["between"]
            if not isinstance(ends, list) or len(ends) != 2:
                raise FormatError(f'between = {ends!r} must name two ends, as in ["gpu", "cpu"].')
            for end in ends:
                if parse_selector(end) not in known:
                    raise FormatError(f"There is no {end} among {', '.join(names[:8])}.")
            latency = units.time(entry.get("latency", 0), "latency")
            bus = _whole(entry, "bus", 0) if "bus" in entry else UNSET
            if not isinstance(pipelined := entry.get("pipelined", False), bool):
                raise FormatError(f"pipelined = {pipelined!r} must be true or false.")
            bandwidth = units.bandwidth(entry["bandwidth"], "bandwidth")
            link = Link(latency, bandwidth, bus, pipelined or UNSET)
            if given.setdefault(frozenset(map(parse_selector, ends)), link) != link:
                raise FormatError(f"An earlier link joins {ends[0]} and {ends[1]}. Keep one.")

    def between(i: int, j: int) -> Link:
        a, b, pair = devices[i], devices[j], f"{names[i]} and {names[j]}"
        for level in ([(a.id, b.id)], [(a.id, None), (None, b.id)], [(None, None)]):
            keys = (frozenset([(a.type, x), (b.type, y)]) for x, y in level)
            found = {given[key] for key in keys if key in given}
            if len(found) > 1:
                raise FormatError(f"Two links are equally specific for {pair}. Add one for them.")
            if found:
                return found.pop()
        if a.preset and b.preset:
            return presets.find(a.preset).link_to(
                presets.find(b.preset), (machines[i], machines[j])
            )
        raise FormatError(
            f'No link joins {pair}. Add a [[link]] with between = ["{a.type}", "{b.type}"].'
        )

    # Devices that no link names singly are alike if their type, preset and machine are.
    named = {end for ends in given for end in ends}
    kinds = [
        (d.type, d.preset, machine, (d.type, d.id) in named and d.id + 1)
        for d, machine in zip(devices, machines, strict=True)
    ]
    known_links: dict[object, Link] = {}

    def remembered(i: int, j: int) -> Link:
        if (kinds[i], kinds[j]) not in known_links:
            known_links[kinds[i], kinds[j]] = between(i, j)
        return known_links[kinds[i], kinds[j]]

    return Hardware.joined(devices, remembered)
