"""Devices as people name them: `2xT4+cpu`, `2x8xH100`, `local`, or a list of bare ones."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorlogic.devices import host, presets
from tensorlogic.devices.device import Device, DeviceSpec, Hardware, parse_selector
from tensorlogic.devices.file import check_count, read_description, read_file
from tensorlogic.devices.local import local
from tensorlogic.errors import FormatError, PlacementError

_TIMES = r"\s*([0-9]{1,18})\s*[xX×*]"


def parse(text: str) -> Hardware:
    if re.fullmatch(r"-?[0-9]{1,18}", text) and not presets.meant_by(text):
        return bare(["gpu"] * check_count(int(text)))
    if text.lower().endswith(".toml") or "/" in text or "\\" in text:
        return read_file(text)
    if text.lower() == "local":
        return local()
    if re.search(f"(^|,){_TIMES}", text) and "," in text:
        raise PlacementError(f"Join presets with +, as in '{text.replace(',', '+')}'.")
    if ":" in text or "," in text or not text:
        check_count(max(1, text.count(",")))
        names = [name for name in text.split(",") if name.strip()]
        _refuse_counts(names)
        return bare(names)
    try:
        entries = _expand(text)
    except FormatError:
        if len(text) < 250 and Path(text).is_file():
            return read_file(text)
        raise
    return read_description({"device": entries})


def _expand(text: str) -> list[dict[str, Any]]:
    """The entries of a device file. Terms that give no count of machines are on the first."""
    entries: list[dict[str, Any]] = []
    used = total = 0
    check_count(1 + text.count("+"))
    for term in text.split("+"):
        match = re.fullmatch(f"(?:{_TIMES})??(?:{_TIMES})?(?!{_TIMES})(.*)", term, re.DOTALL)
        machines, count, name = (
            (match[1], int(match[2] or 1), match[4]) if match else (None, 1, term)
        )
        entry = {"preset": _find(name.strip()), "count": count}
        if machines is not None and entry["preset"] == "core" and count:
            entry |= {"count": 1, "cores": count, "memory": host.memory()}
            count = 1
        total += int(machines or 1) * count
        check_count(total)
        if machines is None:
            entries.append(entry)
            continue
        check_count(int(machines) * count)
        entries += [entry | {"machine": used + machine} for machine in range(int(machines))]
        used += int(machines)
    cores = [entry for entry in entries if entry["preset"] == "core" and "cores" not in entry]
    for entry in cores:
        entry["memory"] = host.memory() // max(1, sum(core["count"] for core in cores))
    return entries


def _find(name: str) -> str:
    if name.lower() == "gpu":
        raise FormatError(
            "'gpu' is no preset. For bare devices give just their number, as in '2'. For real "
            "cards name them, as in '2xT4', or write 'local'."
        )
    after = re.fullmatch(r"(.+?)\s*[xX×*]\s*([0-9]{1,4})", name)
    if after and not presets.meant_by(name) and (meant := presets.meant_by(after[1])):
        raise FormatError(f"The count goes first. Write {_spellings(int(after[2]), meant)}.")
    return presets.find(name).name


def _spellings(count: int, meant: list[str]) -> str:
    return " or ".join(f"'{count}x{name}'" if count > 1 else f"'{name}'" for name in meant)


def _cards_meant_by(kind: str) -> list[str]:
    return [] if kind == "cpu" else presets.meant_by(kind)


def _refuse_counts(names: list[str]) -> None:
    """`A100:8` and `A100,A100` count real cards, so the error can give the right spelling."""
    selectors = [parse_selector(name) for name in names]
    for kind, count in Counter(kind for kind, _ in selectors).items():
        ids = [id for other, id in selectors if other == kind]
        if meant := _cards_meant_by(kind):
            raise PlacementError(
                f"'{','.join(names)}' would be bare devices, with unlimited memory. For real cards "
                f"write {_spellings(count if count > 1 else ids[0] or 1, meant)}. "
                "Join presets with +, as in '2xT4+cpu'."
            )


def bare(names: Sequence[str | Device]) -> Hardware:
    check_count(len(names))
    counts: Counter[str] = Counter()
    specs = []
    for name in names:
        kind, id = parse_selector(name)
        if meant := _cards_meant_by(kind):
            raise PlacementError(
                f"'{name}' would be a bare device, with unlimited memory. For the real card write "
                f"{_spellings(1, meant)}. Join presets with +, as in '2xT4+cpu'."
            )
        specs.append(DeviceSpec(kind, counts[kind] if id is None else id, kind == "cpu"))
        counts[kind] += 1
    return Hardware.bare(specs)
