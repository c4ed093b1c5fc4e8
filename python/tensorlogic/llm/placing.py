"""Giving layers to devices. One layer runs at a time, so the fastest devices are filled first."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# As for any plan, no device should be fuller than this if it can be helped.
_COMFORTABLE = 0.9


class Needs(NamedTuple):
    """In bytes. `caches` and `working` have a row for each phase, and a column for each group."""

    weights: NDArray[np.int64]
    caches: NDArray[np.int64]
    working: NDArray[np.int64]

    def on(self, groups: slice | NDArray[np.bool_]) -> tuple[int, int, int]:
        """The weights, cache and activations of these groups, which add up to their peak."""
        caches, working = self.caches[:, groups].sum(1), self.working[:, groups].max(1, initial=0)
        cache, peak = int(caches.max()), int((caches + working).max())
        return int(self.weights[groups].sum()), cache, peak - cache


def fill(needs: Needs, rooms: Sequence[float]) -> list[int] | None:
    """Each group's place in the line of `rooms`, if each takes as many as it can hold."""
    places: list[int] = []
    for at, room in enumerate(rooms):
        rest = slice(len(places), None)
        caches, working = (
            needs.caches[:, rest].cumsum(1),
            np.maximum.accumulate(needs.working[:, rest], 1),
        )
        peaks = needs.weights[rest].cumsum() + (caches + working).max(0)
        places += [at] * int((peaks <= room).sum())
    return places if len(places) == len(needs.weights) else None


def place(needs: Needs, rooms: Sequence[float], speeds: Sequence[object]) -> list[int] | None:
    """As `fill`, for rooms listed fastest first, on the fewest of them that are comfortable.

    The equal devices that the layers end on get about equal room.
    """
    if (tight := fill(needs, rooms)) is None:
        return None
    # Comfort is worth another device only if that is as fast.
    runs = [[at for at, _ in run] for _, run in groupby(enumerate(speeds), lambda pair: pair[1])]
    last = next(run for run in runs if tight[-1] in run)

    def within(share: float, count: int) -> list[int] | None:
        return fill(
            needs, [room * (share if at in last else 1) for at, room in enumerate(rooms[:count])]
        )

    count = (within(_COMFORTABLE, last[-1] + 1) or tight)[-1] + 1
    low, high, best = 0.0, 1.0, tight
    for _ in range(12):
        middle = (low + high) / 2
        levelled = within(middle, count)
        low, high, best = (low, middle, levelled) if levelled else (middle, high, best)
    return best
