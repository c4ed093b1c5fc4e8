"""A Dask collection as a task graph, and its times and sizes as one run saw them."""

import gc
import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tensorlogic._extras import needing
from tensorlogic.devices.dask import is_client, workers_of
from tensorlogic.errors import FormatError, GraphError, PlacementError
from tensorlogic.formats.profile import Profile
from tensorlogic.graph import Graph
from tensorlogic.tasks.task_stream import task_times_ns

# What a profile calls the device on which it timed the tasks.
_WORKER = "worker"
_RELEASE_SECONDS = 2
_UNPROFILED_NS = 1_000_000
# Of a profiled collection's predicted time, as docs/accuracy.md states it.
_TIME_ERROR = 0.2


class Tasks(NamedTuple):
    """What `compute()` would submit. The tasks are in Dask's own order, which numbers the nodes."""

    tasks: dict[Any, Any]
    # The keys of the results, in nested lists, and what makes one value of those.
    outputs: Any
    finalize: Callable[[Any], Any]

    @property
    def fingerprint(self) -> str:
        """A key holds a hash of its task's function and arguments."""
        return hashlib.sha256("\n".join(map(str, self.tasks)).encode()).hexdigest()[:32]


def is_collection(source: object) -> bool:
    return not isinstance(source, type) and callable(getattr(source, "__dask_keys__", None))


def tasks_of(collection: Any) -> Tasks:
    with needing("dask"):
        import dask
        from dask.order import order

    for layer in getattr(collection.__dask_graph__(), "layers", {}).values():
        if layer.annotations:
            raise GraphError(
                f"Some tasks are annotated with {', '.join(layer.annotations)}, which a plan would "
                "drop. Build the collection without dask.annotate. To retry every task, put "
                "dask.annotate(retries=...) around tl.profile and tl.run."
            )
    [optimized] = dask.optimize(collection)  # type: ignore[attr-defined, no-untyped-call]
    tasks = dict(optimized.__dask_graph__())
    ranks = order(tasks)
    finalize, arguments = optimized.__dask_postcompute__()
    return Tasks(
        {key: tasks[key] for key in sorted(tasks, key=lambda key: (ranks[key], str(key)))},
        optimized.__dask_keys__(),
        lambda results: finalize(results, *arguments),
    )


def from_collection(collection: Any, profiles: list[Profile]) -> Graph:
    own = tasks_of(collection)
    from dask.core import flatten, get_dependencies

    numbers = {key: at for at, key in enumerate(own.tasks)}
    outputs = [*flatten(own.outputs)]  # type: ignore[no-untyped-call]
    if not numbers.keys() >= {*outputs}:
        raise GraphError(
            "The cluster holds this collection's result already, so there is nothing to plan. "
            "Load the collection as it was before persist()."
        )
    reads = [get_dependencies(own.tasks, key) for key in numbers]
    if any(getattr(task, "dependencies", set()) - numbers.keys() for task in own.tasks.values()):
        raise GraphError(
            "Some tasks read persisted or scattered data, whose place, memory and transfers a plan "
            "would leave out. Build the collection without persist() or scatter()."
        )
    edges = [
        (before, at)
        for at, keys in enumerate(reads)
        for before in sorted(numbers[key] for key in keys if key in numbers)
    ]
    src, dst = np.array(edges, np.int64).reshape(-1, 2).T
    cost, nbytes = _measured(own, profiles) if profiles else (None, None)
    cost = np.full(len(numbers), _UNPROFILED_NS) if cost is None else cost
    graph = Graph.from_edges(src, dst, cost=cost, nbytes=nbytes, names=[*map(str, numbers)])
    graph.output(*(graph.tensor(numbers[key]) for key in outputs))
    graph._dask = own
    if profiles:
        graph._note(cost_error=_TIME_ERROR)
    return graph


def _measured(own: Tasks, profiles: list[Profile]) -> tuple[Any, Any]:
    """The median of the profiles, for each task."""
    for profile in profiles:
        columns = (profile.times_ns.get(_WORKER, ()), profile.nbytes or ())
        if profile.fingerprint != own.fingerprint or {*map(len, columns)} != {len(own.tasks)}:
            raise FormatError(
                "The profile is of another computation. Make one with "
                "tl.profile(collection, client=client), and load that same collection."
            )
    runs = np.array([(profile.times_ns[_WORKER], profile.nbytes) for profile in profiles])
    cost, nbytes = np.median(runs, axis=0).astype(np.int64)
    return cost, nbytes


def require_client(client: object, call: str) -> None:
    if not is_client(client):
        raise PlacementError(f"A Dask collection runs on a distributed.Client. Write {call}.")


def await_release(own: Tasks, client: Any) -> bool:
    """Waits a little for the scheduler to forget an earlier run of these tasks, whose results and
    placement it would use again. Returns whether it has."""
    from dask.core import flatten, istask

    keys = [*flatten(own.outputs)]  # type: ignore[no-untyped-call]
    keys += [key for key, task in own.tasks.items() if istask(task)]  # type: ignore[no-untyped-call]
    deadline = time.monotonic() + _RELEASE_SECONDS
    while client.run_on_scheduler(
        lambda dask_scheduler: any(k in dask_scheduler.tasks for k in keys)
    ):
        if time.monotonic() > deadline:
            return False
        # Only the collector frees the futures of a `compute()`.
        gc.collect()
        time.sleep(0.02)
    return True


@contextmanager
def submitted(own: Tasks, client: Any) -> Iterator[tuple[Any, list[Any]]]:
    """The futures of the outputs, nested as those are and in one list."""
    from distributed import futures_of

    nested = client.get(own.tasks, own.outputs, sync=False)
    futures = futures_of(nested)  # type: ignore[no-untyped-call]
    try:
        with client.as_current():
            yield nested, futures
    finally:
        for future in futures:
            future.release()


def profile_collection(collection: Any, client: Any) -> Profile:
    require_client(client, "tl.profile(collection, client=client)")
    workers_of(client)
    own = tasks_of(collection)
    import dask
    from dask.core import get_dependencies
    from distributed import get_task_stream, wait

    setting = "distributed.scheduler.dashboard.tasks.task-stream-length"
    if len(own.tasks) > (most := client.run_on_scheduler(dask.config.get, setting)):
        raise GraphError(
            f"The collection has {len(own.tasks):,} tasks, and the scheduler keeps the times of "
            f"{most:,}. Use larger chunks, or raise {setting} there."
        )
    if not await_release(own, client):
        raise GraphError(
            "The cluster holds results of this collection already, so not all would run. Release "
            "their futures, or profile the collection as it was before persist()."
        )
    with get_task_stream(client) as stream, submitted(own, client) as (_, futures):
        wait(futures)  # type: ignore[no-untyped-call]
        for future in (future for future in futures if future.status != "finished"):
            future.result()
    # What was in the workers' memory already did not run.
    sizes = client.nbytes(summary=False) | {run["key"]: run["nbytes"] for run in stream.data}
    operands = {key: get_dependencies(own.tasks, key) for key in own.tasks}
    times_ns = task_times_ns(stream.data, operands)
    return Profile(
        fingerprint=own.fingerprint,
        inputs={},
        shapes={},
        times_ns={_WORKER: [times_ns.get(key, 0) for key in own.tasks]},
        noise={},
        nbytes=[int(sizes.get(key) or 0) for key in own.tasks],
    )
