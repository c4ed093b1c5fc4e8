"""The largest batch or prompt that fits.

Memory is nearly linear in each, so a few recordings give a good guess. The planner then confirms
it: the answer has a plan, and one more has none.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from tensorlogic.llm import models
from tensorlogic.llm.planner import Candidate, Planner
from tensorlogic.llm.workload import BlockSizes, RequestShape

_MOST_RECORDINGS = 8
# The search goes no further, if the model sets no limit.
_MOST = 2**24


def largest(planner: Planner, given: RequestShape, field: str) -> int:
    """The largest value of `field`, which is `batch` or `prompt`. It is 0 if none fits."""
    workload, cluster, most = planner.workload, planner.cluster._native, _MOST
    if field == "prompt":
        most = (models.length_limit(workload.model) or _MOST) - workload.added(given)

    def shape(size: int) -> RequestShape:
        return given._replace(**{field: size})

    sizes_at = cache(lambda size: workload.probe(given, shape(size)))

    def guess(fits: Callable[[BlockSizes], bool], start: int = getattr(given, field)) -> int:
        return _extrapolated(sizes_at, fits, start, most)

    def can_be_planned(size: int) -> bool:
        return shape(size).can_be_recorded() and sizes_at(size) is not None

    low = guess(lambda sizes: sizes.native().fits(cluster))
    if low and can_be_planned(low) and not planner.by_layers(shape(low)):
        # A weight that several devices need is more than the guess allows for.
        low = _bisected(lambda size: planner.by_layers(shape(size)) is not None, 0, low)
    if not planner.may_shard or low == most:
        return low

    # Each sharded plan says how far its own layouts would go. Others may go further.
    high = guess(lambda sizes: sizes.native().fits_in_total(cluster)) + 1
    edge = low
    size, is_edge = max(low + 1, min(getattr(given, field), high - 1)), True
    while high > low + 1:
        if not can_be_planned(size):
            return max(low, min(edge, size - 1))
        if (found := planner.sharded(shape(size))) is None:
            high, size = size, size - 1 if is_edge else (low + size) // 2
            is_edge = False
            continue
        low, edge = size, guess(_fits_like(planner, found, workload.block_sizes(shape(size))), size)
        is_edge = size <= edge < high and not (is_edge and size == edge)
        size = min(edge + 1, high - 1) if is_edge else (low + high + 1) // 2
    return low


def _bisected(fits: Callable[[int], bool], low: int, high: int) -> int:
    """The largest size below `high` that fits, given that `low` does."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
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
) -> int:
    """From 1 to `most`, or 0 if none fits. `sizes_at` is `None` for what cannot be recorded."""
    known = {
        size: sizes
        for size in {given, 1 if given * 2 > most else given * 2}
        if (sizes := sizes_at(size))
    }

    def fits_along_line(size: int) -> bool:
        """Along the line through the last two recordings."""
        (a, first), (b, second) = list(known.items())[-2:]
        along = (x + (y - x) * ((size - a) / (b - a)) for x, y in zip(first, second, strict=True))
        return fits(BlockSizes(*(np.ceil(own).clip(0, 2**55).astype(np.int64) for own in along)))

    for _ in range(_MOST_RECORDINGS):
        low = max((size for size, sizes in known.items() if fits(sizes)), default=0)
        high = min((size for size in known if size > low), default=most + 1)
        if high == low + 1:
            break
        guess = _bisected(fits_along_line, low, high) if len(known) > 1 else low
        if (sizes := sizes_at(max(guess, low + 1))) is None:
            return guess
        known[max(guess, low + 1)] = sizes
    return max((size for size, sizes in known.items() if fits(sizes)), default=0)
