"""A cluster's cards as an engine's process sees them. Devices are known by their positions."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorlogic.devices import Cluster, presets
from tensorlogic.devices.device import DeviceSpec, Hardware

# What stands for the memory of a device that has no limit.
_UNLIMITED = 2**55


def runs_fp8(spec: DeviceSpec) -> bool:
    """A card with no compute capability is judged by whether it has a rate for FP8."""
    return not spec.is_older_than(8, 9) if spec.capability else "float8" in spec.flops


def usable(every: Sequence[DeviceSpec]) -> dict[int, DeviceSpec]:
    """The cards, or the processors if there is no card."""
    return {at: spec for at, spec in enumerate(every) if spec.type != "cpu"} or dict(
        enumerate(every)
    )


def by_machine(every: Sequence[DeviceSpec]) -> list[dict[int, DeviceSpec]]:
    """The usable devices of each machine."""
    found = defaultdict[int, dict[int, DeviceSpec]](dict)
    for at, spec in usable(every).items():
        found[spec.machine_number][at] = spec
    return [*found.values()]


def machines(every: Sequence[DeviceSpec]) -> list[dict[int, DeviceSpec]]:
    """Of those, each that differs from the ones before it."""
    kinds = {str([*map(kind_of, own.values())]): own for own in reversed(by_machine(every))}
    return [*reversed(kinds.values())]


def kind_of(spec: DeviceSpec) -> str:
    """Equal for devices that differ only in where they are."""
    return repr(replace(spec, id=0, machine=0))


def host_beside(every: Sequence[DeviceSpec], card: DeviceSpec) -> int | None:
    """The processor of the card's machine, if that is among the devices."""
    hosts = (
        at for at, spec in enumerate(every) if spec.type == "cpu" and spec.machine == card.machine
    )
    return None if card.type == "cpu" else next(hosts, None)


def capacity(every: Sequence[DeviceSpec], positions: Sequence[int]) -> float:
    sizes = (every[at].capacity_bytes for at in positions)
    return sum(float("inf") if size is None else size for size in sizes)


def best_groups(specs: Mapping[int, DeviceSpec], count: int) -> list[list[int]]:
    """The fastest so many, and the roomiest if those are others."""
    speed = {at: spec.bandwidth or 0 for at, spec in specs.items()}
    room = {at: capacity([spec], [0]) for at, spec in specs.items()}
    fastest = sorted(sorted(specs, key=lambda at: (-speed[at], -room[at]))[:count])
    roomiest = sorted(sorted(specs, key=lambda at: (-room[at], -speed[at]))[:count])
    return [fastest] if fastest == roomiest else [fastest, roomiest]


def is_even_share(share: int, count: int, *units: int) -> bool:
    """Whether machines can each have that many of the cards, and part groups only evenly."""
    return count % share == 0 and all(share % unit == 0 or unit % share == 0 for unit in units)


def choices(every: Sequence[DeviceSpec], count: int, *units: int) -> list[list[int]]:
    """Ways to take so many cards: the fastest, the roomiest, and those of each kind alone."""
    everywhere = by_machine(every)
    kinds = {(spec.preset, spec.capability): None for own in everywhere for spec in own.values()}
    pools = [everywhere]
    for kind in kinds if len(kinds) > 1 else ():
        alike = (
            {at: s for at, s in own.items() if (s.preset, s.capability) == kind}
            for own in everywhere
        )
        pools.append([own for own in alike if own])
    ways = (way for pool in pools for way in _spread(every, pool, count, units))
    return [*{tuple(way): way for way in ways}.values()]


def _spread(
    every: Sequence[DeviceSpec], pool: list[dict[int, DeviceSpec]], count: int, units: Sequence[int]
) -> list[list[int]]:
    """Evenly over as few of these machines as will do."""
    for share in range(min(count, max(map(len, pool))), 0, -1):
        large = [own for own in pool if len(own) >= share]
        if len(large) * share < count or not is_even_share(share, count, *units):
            continue
        groups = [best_groups(own, share) for own in large]
        fastest = sorted(
            (own[0] for own in groups), key=lambda own: -min(every[at].bandwidth or 0 for at in own)
        )
        roomiest = sorted(
            (own[-1] for own in groups), key=lambda own: -min(capacity(every, [at]) for at in own)
        )
        return [[at for own in way for at in own][:count] for way in (fastest, roomiest)]
    return []


def index_on_machine(every: Sequence[DeviceSpec], card: DeviceSpec) -> int:
    """Ids run through the whole cluster, but CUDA numbers each machine's cards from 0."""
    elsewhere = (spec for spec in every if spec.type == card.type and spec.machine != card.machine)
    return card.id - sum(spec.id < card.id for spec in elsewhere)


def torch_name(every: Sequence[DeviceSpec], device: DeviceSpec) -> int | str:
    """As a `device_map` spells it."""
    if device.type == "cpu":
        return "cpu"
    index = index_on_machine(every, device)
    return index if device.type == "gpu" else f"{device.type}:{index}"


def selection(cluster: Cluster, used: Sequence[DeviceSpec]) -> str:
    """What goes before a command, so that it takes these cards of one machine."""
    every = cluster._hardware.devices
    if used[0].type == "cpu":
        return "CUDA_VISIBLE_DEVICES= "
    indices = [index_on_machine(every, card) for card in used]
    names = [cluster._visible[index] if cluster._visible else str(index) for index in indices]
    neighbours = {
        spec.preset for spec in every if spec.type == "gpu" and spec.machine == used[0].machine
    }
    # By default CUDA puts the fastest cards first.
    order = "CUDA_DEVICE_ORDER=PCI_BUS_ID " if len(neighbours) > 1 else ""
    return f"{order}CUDA_VISIBLE_DEVICES={shlex.quote(','.join(names))} "


def total_bytes(cluster: Cluster, card: DeviceSpec) -> int:
    """All its memory. That of a `local` card is only what was free."""
    known = presets.find(card.preset).memory if card.preset and cluster._visible is not None else 0
    return max(round(known * presets.GIB), card.memory_bytes or _UNLIMITED)


def alone(cluster: Cluster, positions: Sequence[int]) -> Cluster:
    """These devices with their links, but with no limit on memory."""
    hardware = cluster._hardware
    specs = [replace(hardware.devices[at], memory_bytes=None) for at in positions]
    return Cluster._of(
        Hardware.joined(specs, lambda i, j: hardware.link(positions[i], positions[j]))
    )


def with_copies(cluster: Cluster, specs: Sequence[DeviceSpec], like: int, count: int) -> Cluster:
    """These devices and so many more like one of the cluster's, with links that cost nothing."""
    card, first = cluster._hardware.devices[like], 1 + max(spec.id for spec in specs)
    return Cluster._of(
        Hardware.bare([*specs, *(replace(card, id=first + at) for at in range(count))])
    )
