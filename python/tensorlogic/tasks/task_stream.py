"""How long each task held its thread, read from the records of Dask's task stream."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import pairwise
from statistics import fmean, median_low
from typing import Any, NamedTuple

Operands = Mapping[Hashable, Iterable[Hashable]]
# A delay of more than this many medians is no overhead, but a wait, as for work to steal.
_MOST_MEDIANS = 10


class _Run(NamedTuple):
    worker: str
    thread: int
    start_s: float
    stop_s: float


def task_times_ns(records: Iterable[Mapping[str, Any]], operands: Operands) -> dict[Hashable, int]:
    """Each task's own time plus Dask's mean overhead. `operands` has the tasks to time."""
    runs = {
        record["key"]: _Run(record["worker"], record["thread"], span["start"], span["stop"])
        for record in records
        for span in record["startstops"]
        if span["action"] == "compute"
    }
    overhead_s = _mean_overhead_s(runs, operands)
    return {
        key: round(1e9 * (max(0, run.stop_s - run.start_s) + overhead_s))
        for key, run in runs.items()
        if key in operands
    }


def _mean_overhead_s(runs: Mapping[Hashable, _Run], operands: Operands) -> float:
    """How long a thread stood idle before a task that could have started.

    A task that reads from another worker is no sample: it may have waited for the network, which a
    plan counts apart.
    """
    delays = []
    for (_, before), (key, run) in pairwise(sorted(runs.items(), key=lambda item: item[1])):
        if key not in operands:
            continue
        producers = [runs[operand] for operand in operands[key] if operand in runs]
        is_local = all(producer.worker == run.worker for producer in producers)
        if is_local and (before.worker, before.thread) == (run.worker, run.thread):
            ready_s = max(earlier.stop_s for earlier in (before, *producers))
            delays.append(max(0, run.start_s - ready_s))
    if not delays:
        return 0
    longest_s = _MOST_MEDIANS * median_low(delays)
    return fmean(delay for delay in delays if delay <= longest_s)
