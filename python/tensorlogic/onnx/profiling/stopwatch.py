"""Timing a call that may take nanoseconds or a large part of a second."""

import time
from collections.abc import Callable
from statistics import median

_SECONDS, _FEWEST_RUNS = 0.4, 5


def seconds(call: Callable[[], object]) -> float:
    """The median, after a first call that warms up. `call` must wait for its own work."""
    call()
    times, began = list[float](), time.perf_counter()
    while len(times) < _FEWEST_RUNS or time.perf_counter() - began < _SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)
