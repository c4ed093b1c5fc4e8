"""How much slower a core runs a model while the other cores run it too.

Cores share caches and memory bandwidth, and two of them may be threads of one physical core. The
machine's own speed drifts, so runs alone and runs beside the others take turns.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median

import psutil

from tensorlogic.devices import host
from tensorlogic.formats.profile import Memory
from tensorlogic.onnx.inference.batches import Batch
from tensorlogic.onnx.inference.sessions import Session

_MOST_CORES, _FEWEST_ROUNDS, _MOST_ROUNDS = 16, 3, 25
# Each round times runs for at least this long, and rounds go on for so many seconds in all.
_ROUND_NS, _SECONDS = 100_000_000, 6


def contention(session: Session, batch: Batch, memory: Memory | None) -> tuple[int, float] | None:
    """How many cores were busy, and how many times as long a run took. `None` on a single core."""
    per_run = max(1, 0 if memory is None else memory.running - memory.loaded)
    cores = min(host.cores(), _MOST_CORES, psutil.virtual_memory().available // (2 * per_run))
    if cores < 2:
        return None
    run_ns = max(1, session.run(batch)[1])
    runs = min(50, max(1, _ROUND_NS // run_ns))

    def mean_ns() -> float:
        return mean(session.run(batch)[1] for _ in range(runs))

    def slowest_ns(pool: ThreadPoolExecutor) -> float:
        """A pipeline goes at the pace of its slowest core. They start at different times."""
        times: list[list[int]] = [[] for _ in range(cores)]
        apart, done = run_ns / 1e9 / cores, threading.Event()

        def work(core: int) -> None:
            time.sleep(core * apart)
            try:
                while not done.is_set() and min(map(len, times)) < runs:
                    times[core].append(session.run(batch)[1])
            finally:
                done.set()

        list(pool.map(work, range(cores)))
        return max(mean(own[:runs]) for own in times)

    with ThreadPoolExecutor(cores) as pool:
        # The arena grows to serve several runs at once, which this first round pays for.
        slowest_ns(pool)
        ratios, before, end = list[float](), mean_ns(), time.monotonic() + _SECONDS
        while len(ratios) < _FEWEST_ROUNDS or (
            time.monotonic() < end and len(ratios) < _MOST_ROUNDS
        ):
            beside, after = slowest_ns(pool), mean_ns()
            ratios.append(2 * beside / (before + after))
            before = after
    return cores, round(max(1.0, median(ratios)), 3)
