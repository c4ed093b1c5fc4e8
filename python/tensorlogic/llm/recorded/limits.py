"""The largest batch or prompt that fits.

Memory is nearly linear in the batch and quadratic in the prompt, so a few recordings give a good
guess. The planner then confirms it: the answer has a plan, and one more has none.
"""

from collections.abc import Callable
from functools import cache
from math import prod

import numpy as np

from tensorlogic._numbers import bisected
from tensorlogic.llm import models
from tensorlogic.llm.recorded.planner import Candidate, Planner
from tensorlogic.llm.recorded.workload import BlockSizes
from tensorlogic.llm.request import RequestShape

_MOST_RECORDINGS = 12
# Within this share of a recording, an interpolation is as good as another recording.
_NEAR = 0.01
# The search goes no further, if the model sets no limit.
_MOST = 2**24


class Limits:
    """Of `field`, which is `batch` or `prompt`, with the rest as `given`; 0 if none fits."""

    def __init__(self, planner: Planner, given: RequestShape, field: str) -> None:
        self._planner, self._given, self._field, self._most = planner, given, field, _MOST
        self._cluster, model = planner.cluster._native, planner.workload.recording.model
        if field == "prompt":
            added = 0 if models.encodes_prompt(model) else given.generate
            self._most = (models.length_limit(model) or _MOST) - added
        self._sizes_at = cache(lambda size: planner.workload.probe(given, self._shape(size)))

    def _shape(self, size: int) -> RequestShape:
        return self._given._replace(**{self._field: size})

    def _guess(
        self, fits: Callable[[BlockSizes], bool], start: int | None = None, is_exact: bool = True
    ) -> int:
        start = start or getattr(self._given, self._field)
        return _extrapolated(
            self._sizes_at, fits, start, self._most, is_exact, 2 if self._field == "batch" else 3
        )

    def _can_be_planned(self, size: int) -> bool:
        recording = self._planner.workload.recording
        return recording.can_record(self._shape(size)) and self._sizes_at(size) is not None

    def as_placed(self, found: Candidate) -> int:
        """With the weights where they are in this plan for the given request."""
        planner, devices = self._planner, found.devices
        if devices is None:
            sizes = planner.workload.block_sizes(self._given)
            return self._guess(_fits_like(planner, found, sizes), is_exact=False)
        return self._guess(
            lambda sizes: planner.memory(sizes).holds(self._cluster, devices, found.offloaded),
            is_exact=False,
        )

    def by_layers(self) -> int:
        planner = self._planner
        size = self._guess(
            lambda own: planner.memory(own).fewest_offloaded(self._cluster) is not None
        )
        if size and self._can_be_planned(size) and not planner.by_layers(self._shape(size)):
            # A weight that several devices need is more than the guess allows for.
            return bisected(lambda own: planner.by_layers(self._shape(own)) is not None, 0, size)
        return size

    def largest(self) -> int:
        planner, low = self._planner, self.by_layers()
        if planner.sharding is None or low == self._most:
            return low
        # Each sharded plan says how far its own group would go. Another may go further.
        high = self._guess(lambda sizes: planner.memory(sizes).fits_in_total(self._cluster)) + 1
        edge = low
        size, is_edge = max(low + 1, min(getattr(self._given, self._field), high - 1)), True
        while high > low + 1:
            if not self._can_be_planned(size):
                return max(low, min(edge, size - 1))
            if (
                found := next(planner.sharded(self._shape(size), largest_first=True), None)
            ) is None:
                high, size = size, size - 1 if is_edge else (low + size) // 2
                is_edge = False
                continue
            sizes = planner.workload.block_sizes(self._shape(size))
            low, edge = size, self._guess(_fits_like(planner, found, sizes), size)
            is_edge = size <= edge < high and not (is_edge and size == edge)
            size = min(edge + 1, high - 1) if is_edge else (low + high + 1) // 2
        return low


def _fits_like(
    planner: Planner, found: Candidate, sizes: BlockSizes
) -> Callable[[BlockSizes], bool]:
    """A guess at whether other sizes would fit in the same layouts."""
    capacities = [spec.capacity_bytes or np.inf for spec in planner.cluster._hardware.devices]

    def fits(other: BlockSizes) -> bool:
        cache = other.kv_cache.sum(1).max() / max(1, sizes.kv_cache.sum(1).max())
        activations = other.activations.max() / max(1, sizes.activations.max())
        return bool((np.array(found.memory) @ [1, cache, activations, 1] <= capacities).all())

    return fits


def _extrapolated(
    sizes_at: Callable[[int], BlockSizes | None],
    fits: Callable[[BlockSizes], bool],
    given: int,
    most: int,
    is_exact: bool,
    terms: int,
) -> int:
    """From 1 to `most`, or 0 if none fits. `sizes_at` is `None` for what cannot be recorded.

    If it `is_exact`, it has been seen to fit and one more not to. Otherwise it may be interpolated
    from a recording that is very near. Memory is taken for a polynomial of so many `terms`.
    """
    if (first := sizes_at(given)) is None:
        return 0
    known = {0: first.weights_only(), given: first}

    def predicted(size: int) -> BlockSizes:
        points = [*known][-terms:]
        shares = [prod((size - b) / (a - b) for b in points if b != a) for a in points]
        rows = zip(*(known[at] for at in points), strict=True)
        sums = (np.tensordot(shares, own, 1) for own in rows)
        return BlockSizes(*(np.rint(own).clip(0, 2**55).astype(np.int64) for own in sums))

    for _ in range(_MOST_RECORDINGS):
        low = max((size for size, sizes in known.items() if fits(sizes)), default=0)
        high = min((size for size in known if size > low), default=most + 1)
        guess = bisected(lambda size: fits(predicted(size)), low, high)
        if high == low + 1:
            break
        if not is_exact and len(known) > 2 and abs(guess - [*known][-1]) <= 1 + _NEAR * guess:
            return guess
        if (sizes := sizes_at(max(guess, low + 1))) is None:
            return guess
        known[max(guess, low + 1)] = sizes
    return max((size for size, sizes in known.items() if fits(sizes)), default=0)
