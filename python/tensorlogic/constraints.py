"""What the user knows about where nodes must run."""

from collections.abc import Iterable, Mapping
from typing import SupportsIndex

import numpy as np
from numpy.typing import NDArray

from tensorlogic import _core
from tensorlogic._numbers import IntArray, frozen, integers
from tensorlogic.devices import Cluster, Device
from tensorlogic.devices.device import parse_selector
from tensorlogic.errors import PlacementError
from tensorlogic.graph.handles import Node, Tensor

Target = int | str | Node | Tensor
Where = str | Device | Iterable[str | Device]


class Constraints:
    """Pins, and groups that must share a device. Every strategy keeps them.

    A target is a node's index, or a name, module path or glob that matches nodes, inputs and
    weights. `pins` maps targets to a device, a type or a list of them; as a list of pairs it may
    pin one target twice. `together` lists groups of targets, or is an (m, 2) array of indices.

    >>> Constraints(pins={"embed*": "cpu", 17: "gpu:1"}, together=[["head", "embed"]])
    <Constraints: 2 pins, 1 group>
    """

    def __init__(
        self,
        *,
        pins: Mapping[Target, Where] | Iterable[tuple[Target, Where]] | None = None,
        together: Iterable[Iterable[Target]] | NDArray[np.integer] | None = None,
    ) -> None:
        pinned = pins.items() if isinstance(pins, Mapping) else pins or ()
        self._pins = [_pin(pair) for pair in pinned]
        self._groups: list[list[int | str]] = []
        self._pairs = np.empty((0, 2), np.int64)
        if isinstance(together, np.ndarray):
            self._pairs = frozen(integers(together, "together", PlacementError, (2,)).copy())
            if self._pairs.shape[1] != 2:
                raise PlacementError(f"together must have shape (m, 2), not {together.shape}.")
        elif together is not None:
            self._groups = [_group(group) for group in together]

    def _devices(self) -> list[Device]:
        """Enough devices to tell the pins apart: those named, and one more of each type."""
        named = {parse_selector(place) for _, places in self._pins for place in places}
        spare = max((id or 0 for _, id in named), default=0) + 1
        devices = {Device(kind, spare if id is None else id) for kind, id in named}
        return sorted(devices) or [Device.cpu()]

    def _renumbered(self, table: IntArray) -> "Constraints":
        """With each node's index replaced by its entry. One that is out of range stays."""

        def moved(target: int | str) -> int | str:
            if isinstance(target, int) and 0 <= target < len(table):
                return int(table[target])
            return target

        result = Constraints(
            pins=[(moved(target), places) for target, places in self._pins],
            together=[map(moved, group) for group in self._groups],
        )
        result._pairs = np.where(
            self._pairs < len(table), table.take(self._pairs, mode="clip"), self._pairs
        )
        return result

    def _bind(self, cluster: Cluster, max_stages: int | None) -> _core.Constraints:
        select = {place: cluster._select(place) for _, places in self._pins for place in places}
        pins = [(target, [i for p in places for i in select[p]]) for target, places in self._pins]
        return _core.Constraints(cluster._native, pins, self._groups, self._pairs, max_stages)

    def __repr__(self) -> str:
        pins, groups = len(self._pins), len(self._groups) + len(self._pairs)
        pin, group = ("pin" if pins == 1 else "pins"), ("group" if groups == 1 else "groups")
        return f"<Constraints: {pins} {pin}, {groups} {group}>"


def _target(target: object) -> int | str:
    if isinstance(target, Tensor):
        return target.name if target.producer is None else target.producer.index
    if isinstance(target, str):
        return str(target)
    if (
        isinstance(target, SupportsIndex)
        and not isinstance(target, bool)
        and abs(int(target)) < 2**63
    ):
        return int(target)
    raise PlacementError(f"{target!r} is not a node's index, a name or a glob.")


def _group(group: object) -> list[int | str]:
    if isinstance(group, str) or not isinstance(group, Iterable):
        raise PlacementError(f"together takes a list of groups. Write [[{group!r}, ...]].")
    return [_target(target) for target in group]


def _pin(pair: tuple[Target, Where]) -> tuple[int | str, list[str]]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise PlacementError(f"pins maps targets to devices. Write {{{pair!r}: 'gpu:0'}}.")
    target, where = pair
    is_list = isinstance(where, Iterable) and not isinstance(where, str)
    places = [str(place) for place in where] if is_list else [str(where)]  # type: ignore[union-attr]
    if not places:
        raise PlacementError(f"{target!r} is pinned to an empty list. Name a device or a type.")
    return _target(target), places
