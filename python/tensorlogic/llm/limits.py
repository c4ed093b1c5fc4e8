"""The largest batch or length that fits. Memory is nearly linear in each, so few tries find it."""

from collections.abc import Callable

import numpy as np

from tensorlogic.llm.placing import Needs

_MOST_RECORDINGS = 8


def largest(
    needs_at: Callable[[int], Needs | None],
    fits: Callable[[Needs], bool],
    given: int,
    least: int,
    most: int,
) -> int:
    """From `least` to `most`, or 0 if none fits. `needs_at` is `None` if it cannot tell."""
    known = {
        size: needs
        for size in {given, least if given * 2 > most else given * 2}
        if (needs := needs_at(size))
    }
    for _ in range(_MOST_RECORDINGS):
        low = max((size for size, needs in known.items() if fits(needs)), default=least - 1)
        high = min((size for size in known if size > low), default=most + 1)
        if high == low + 1:
            break
        guess = _guess(known, fits, low, high)
        if (needs := needs_at(max(guess, low + 1))) is None:
            return guess if guess >= least else 0
        known[max(guess, low + 1)] = needs
    return max((size for size, needs in known.items() if fits(needs)), default=0)


def _guess(known: dict[int, Needs], fits: Callable[[Needs], bool], low: int, high: int) -> int:
    """Bisects along the line through the last two recordings."""
    if len(known) < 2:
        return low
    (a, first), (b, second) = list(known.items())[-2:]
    while high - low > 1:
        middle = (low + high) // 2
        along = (
            np.ceil(x + (y - x) * ((middle - a) / (b - a))).astype(np.int64)
            for x, y in zip(first, second, strict=True)
        )
        low, high = (middle, high) if fits(Needs(*along)) else (low, middle)
    return low
