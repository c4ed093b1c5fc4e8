"""A device's name, and what the cost model knows about a device or a link."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Annotated, ClassVar, Self

import msgspec

from tensorlogic._numbers import Amount
from tensorlogic.errors import FormatError, PlacementError

_SELECTOR = re.compile(r"\s*([^\W\d][\w.-]*)\s*(?::\s*([0-9]{1,9})\s*)?")
# Typical of eager PyTorch, with the Python code around each operator. A card's preset has its own.
DISPATCH_NS = 30_000
MAX_CORES = 1_000_000
# FLOPs or bytes per second in a file, whose range msgspec checks.
Rate = Annotated[float, msgspec.Meta(gt=0)]


class DeviceType(str):
    """`cpu`, `gpu`, `tpu` or any other name. Case is ignored, and `cuda` means `gpu`."""

    __slots__ = ()
    CPU: ClassVar[DeviceType]
    GPU: ClassVar[DeviceType]
    TPU: ClassVar[DeviceType]

    def __new__(cls, name: str) -> Self:
        match = _SELECTOR.fullmatch(name)
        if match is None or match[2] is not None:
            raise PlacementError(f"{name!r} is not a device type. Use one word, such as 'gpu'.")
        lower = match[1].lower()
        return super().__new__(cls, "gpu" if lower == "cuda" else lower)


DeviceType.CPU, DeviceType.GPU, DeviceType.TPU = map(DeviceType, ["cpu", "gpu", "tpu"])


@dataclass(frozen=True, order=True, slots=True)
class Device:
    """A device's name.

    >>> print(Device("CUDA", 1))
    gpu:1
    """

    type: str
    id: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", DeviceType(self.type))
        if self.id not in range(10**9):
            raise PlacementError(f"A device's id must be a whole number, not {self.id!r}.")
        object.__setattr__(self, "id", int(self.id))

    @classmethod
    def cpu(cls, id: int = 0) -> Self:
        return cls(DeviceType.CPU, id)

    @classmethod
    def gpu(cls, id: int = 0) -> Self:
        return cls(DeviceType.GPU, id)

    def __str__(self) -> str:
        return f"{self.type}:{self.id}"


def parse_selector(name: object) -> tuple[str, int | None]:
    """The type and the id in `gpu:1`; the id is `None` for a whole type."""
    match = _SELECTOR.fullmatch(str(name)) if isinstance(name, str | Device) else None
    if match is None:
        raise PlacementError(f"{name!r} is not a device. Write a type and an id, such as 'gpu:0'.")
    return str(DeviceType(match[1])), None if match[2] is None else int(match[2])


@dataclass(frozen=True)
class DeviceSpec:
    """Without `flops` and `bandwidth` a device is bare: a node takes its abstract cost."""

    type: str
    id: Amount
    overlaps_transfers: bool
    preset: str | None = None
    memory_bytes: Amount | None = None
    headroom_bytes: Amount = 0
    # FLOPs per second by dtype, with `default` for the others.
    flops: dict[str, Rate] = field(default_factory=dict)
    bandwidth: Rate | None = None
    launch_ns: Amount = 0
    unsupported: tuple[str, ...] = ()
    # Files leave out what is unset.
    dispatch_ns: Amount | msgspec.UnsetType = msgspec.UNSET
    # The fractions of the peak rates that kernels attain. If unset, kernels run at the peak.
    efficiency: dict[str, Annotated[float, msgspec.Meta(ge=0)]] | msgspec.UnsetType = msgspec.UNSET
    # CUDA's compute capability, as its major and minor number.
    capability: tuple[Amount, Amount] | msgspec.UnsetType = msgspec.UNSET
    # Unset on the first machine.
    machine: Amount | msgspec.UnsetType = msgspec.UNSET
    # How many tasks it runs at once, each at the rates above. Unset for one.
    cores: Annotated[int, msgspec.Meta(ge=2, le=MAX_CORES)] | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        if self.memory_bytes is not None and self.headroom_bytes > self.memory_bytes:
            raise FormatError("headroom is more than the device's memory.")
        if ("default" in self.flops) != (self.bandwidth is not None):
            raise FormatError("A device needs both a default rate and a bandwidth, or neither.")

    @property
    def name(self) -> str:
        return f"{self.type}:{self.id}"

    @property
    def core_count(self) -> int:
        return self.cores or 1

    @property
    def machine_number(self) -> int:
        return self.machine or 0

    @property
    def host_ns(self) -> int:
        """The host's time to issue a kernel. A bare device's times are abstract, so it has none."""
        usual = 0 if self.bandwidth is None else DISPATCH_NS
        return usual if self.dispatch_ns is msgspec.UNSET else self.dispatch_ns

    def is_older_than(self, major: int, minor: int) -> bool:
        """False if it has no compute capability."""
        return self.capability is not msgspec.UNSET and self.capability < (major, minor)

    @property
    def constants(self) -> dict[str, float]:
        return self.efficiency or {}

    @property
    def capacity_bytes(self) -> int | None:
        return None if self.memory_bytes is None else self.memory_bytes - self.headroom_bytes


@dataclass(frozen=True)
class Link:
    latency_ns: Amount = 0
    # Bytes per second; `None` is free.
    bandwidth: Rate | None = None
    # Links with the same number carry one transfer at a time between them.
    bus: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | msgspec.UnsetType = msgspec.UNSET
    # Whether the steps of a collective overlap, as they were measured to on a preset's links.
    pipelined: bool | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_pipelined(self) -> bool:
        return self.pipelined is True

    @property
    def shared(self) -> int | None:
        return None if self.bus is msgspec.UNSET else self.bus

    @property
    def rate(self) -> float:
        return math.inf if self.bandwidth is None else self.bandwidth


@dataclass(frozen=True)
class Hardware:
    """Devices and links with nothing left to look up. A plan file stores this."""

    devices: list[DeviceSpec]
    links: list[Link]
    # For each pair of devices, an index into `links`.
    link_of: list[list[Amount]]

    @classmethod
    def joined(cls, devices: list[DeviceSpec], between: Callable[[int, int], Link]) -> Self:
        """`between` gives the link of two positions, the lower first."""
        links: dict[Link, int] = {}
        link_of = [[0] * len(devices) for _ in devices]
        for i, j in combinations(range(len(devices)), 2):
            link_of[i][j] = link_of[j][i] = links.setdefault(between(i, j), len(links))
        return cls(devices, list(links), link_of)

    def link(self, i: int, j: int) -> Link:
        return self.links[self.link_of[i][j]]

    def streaming_ns(self, host: int, card: int, sizes: list[int]) -> int:
        """The time to bring offloaded weights to a card. The host issues and frees each copy."""
        link = self.link(host, card)
        each_ns = link.latency_ns + 2 * self.devices[card].host_ns
        return sum(each_ns + round(1e9 * nbytes / link.rate) for nbytes in sizes)

    @classmethod
    def bare(cls, devices: list[DeviceSpec]) -> Self:
        return cls(devices, [Link()], [[0] * len(devices)] * len(devices))
