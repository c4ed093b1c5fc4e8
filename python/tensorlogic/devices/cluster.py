"""The cluster, from any of the ways to name one."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from operator import length_hint
from typing import Any, SupportsIndex, Union

import numpy as np

from tensorlogic import _core
from tensorlogic._files import StrPath, write_whole
from tensorlogic.devices import dask, naming, writing
from tensorlogic.devices.cores import one_device_per_core
from tensorlogic.devices.device import Device, Hardware, parse_selector
from tensorlogic.devices.file import check_count, read_description, read_file
from tensorlogic.devices.presets import meant_by
from tensorlogic.errors import PlacementError

Devices = Union["Cluster", StrPath, int, Mapping[str, Any], Iterable[str | Device]]


class Cluster:
    """Devices and the links between them.

    `devices` is the path of a device file, a mapping shaped like one, a Dask client, or presets
    such as `"2xT4+cpu"`. A list such as `["cpu:0", "gpu:0"]` or a count of GPUs gives bare
    devices, with unlimited memory, a node's abstract cost as its time, and transfers free unless
    explicit.

    >>> Cluster("2xT4+cpu")
    <Cluster: gpu:0, gpu:1, cpu:0>
    """

    # Only for `local`: the entries of CUDA_VISIBLE_DEVICES, by which its cards are numbered.
    _visible: Sequence[str] | None = None
    # Only for a Dask client: the address of each device's worker.
    _addresses: Sequence[str] | None = None

    def __init__(self, devices: Devices) -> None:
        if dask.is_client(devices):
            workers = dask.workers_of(devices)
            self._adopt(dask.hardware(devices, workers))
            self._addresses = [*workers]
            return
        self._adopt(_resolve(devices))
        if isinstance(devices, Cluster):
            self._visible, self._addresses = devices._visible, devices._addresses
        elif isinstance(devices, str) and devices.strip().lower() == "local":
            self._visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()

    def save(self, path: StrPath) -> None:
        """Writes a device file, with every figure spelt out."""
        write_whole(path, writing.encode(self._hardware))

    @classmethod
    def _of(cls, hardware: Hardware) -> Cluster:
        cluster = cls.__new__(cls)
        cluster._adopt(hardware)
        return cluster

    def _adopt(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.devices = tuple(Device(spec.type, spec.id) for spec in hardware.devices)
        for device, count in Counter(self.devices).items():
            if count > 1:
                raise PlacementError(f"{device} is listed {count} times. List each device once.")
        link_of = np.array(hardware.link_of, np.int64)
        self._native = _core.Cluster(hardware.devices, hardware.links, link_of)

    def _by_core(self) -> Cluster:
        has_cores = any(spec.cores for spec in self._hardware.devices)
        return Cluster._of(one_device_per_core(self._hardware)) if has_cores else self

    def _select(self, name: str | Device) -> list[int]:
        """The positions of a device, or of all devices of a type."""
        kind, id = parse_selector(name)
        found = [i for i, d in enumerate(self.devices) if d.type == kind and id in (None, d.id)]
        if not found:
            is_preset = kind != "cpu" and meant_by(kind)
            hint = " Name a device or a type, not a preset." if is_preset else ""
            raise PlacementError(f"There is no {name} among the devices: {self._names()}.{hint}")
        return found

    def _position(self, device: object) -> int:
        """The position of a device given by position, by name or as a `Device`."""
        if isinstance(device, str | Device) and len(found := self._select(device)) == 1:
            return found[0]
        is_index = isinstance(device, SupportsIndex) and not isinstance(device, bool)
        if is_index and device in range(len(self.devices)):
            return range(len(self.devices)).index(device)  # type: ignore[arg-type]
        raise PlacementError(f"{device!r} is not one of the devices: {self._names()}.")

    def _names(self) -> str:
        return ", ".join(map(str, self.devices[:8])) + (", ..." if len(self.devices) > 8 else "")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cluster) and self._hardware == other._hardware

    def __hash__(self) -> int:
        return hash(self.devices)

    def __repr__(self) -> str:
        return f"<Cluster: {self._names()}>"

    def __reduce__(self) -> tuple[Callable[[Hardware], Cluster], tuple[Hardware]]:
        return Cluster._of, (self._hardware,)


def _resolve(devices: Devices) -> Hardware:
    if isinstance(devices, Cluster):
        return devices._hardware
    if isinstance(devices, str):
        return naming.parse(devices.strip())
    if isinstance(devices, os.PathLike):
        return read_file(devices)
    if isinstance(devices, Mapping):
        return read_description(devices)
    if isinstance(devices, Iterable):
        check_count(max(1, length_hint(devices)))
        names = islice(devices, _core.MAX_DEVICES + 1)
        # A `torch.device` has a type too, and prints as we name devices.
        return naming.bare([str(name) if hasattr(name, "type") else name for name in names])
    if isinstance(devices, SupportsIndex) and not isinstance(devices, bool):
        return naming.parse(str(int(devices)))
    raise PlacementError(f"{devices!r} does not describe devices. Try '2xT4+cpu', or a count.")
