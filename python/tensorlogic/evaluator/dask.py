"""Running a plan on a Dask cluster, through its worker restrictions and priorities.

The restrictions are strict, or idle workers would steal the tasks. When a worker is lost they are
loosened, so that Dask may place its tasks elsewhere.
"""

import time
from collections.abc import Hashable
from typing import Any

from tensorlogic._text import plural
from tensorlogic.devices.dask import workers_of
from tensorlogic.errors import GraphError, PlacementError
from tensorlogic.planning import Plan
from tensorlogic.tasks.dask import await_release, require_client, submitted

_SECONDS_BETWEEN_LOOKS = 0.5


def run_on_dask(plan: object, client: Any) -> Any:
    own = plan.graph._dask if isinstance(plan, Plan) else None
    if not isinstance(plan, Plan) or own is None or len(own.tasks) != plan.graph.num_nodes:
        raise GraphError(
            "Only the plan of a Dask collection runs on a client. Make one with "
            "tl.plan(tl.load(collection, profile=...), client). A saved, pickled or copied graph "
            "does not hold the tasks."
        )
    require_client(client, "tl.run(plan, client=client)")
    addresses, keys = _addresses(plan, client), [*own.tasks]
    import dask
    from distributed import wait

    workers = {key: [addresses[at]] for key, at in zip(keys, plan.assignment.tolist(), strict=True)}
    priorities = {keys[node]: -step for step, node in enumerate(plan.order.tolist())}
    await_release(own, client)
    annotated = dask.annotate(workers=workers.get, priority=priorities.get)  # type: ignore[attr-defined]
    with annotated, submitted(own, client) as (outputs, futures):
        while not all(future.done() for future in futures):
            try:
                wait(futures, _SECONDS_BETWEEN_LOOKS)  # type: ignore[no-untyped-call]
            except TimeoutError:
                if any(future.status == "error" for future in futures):
                    break
                if set(addresses) - client.nthreads().keys():
                    _loosen(client, keys)
        results = client.gather(outputs)
    return own.finalize(results)


def _addresses(plan: Plan, client: Any) -> list[str]:
    """The worker of each device. A plan for other machines needs workers with the same cores."""
    workers, planned = workers_of(client), plan.cluster._addresses
    threads = [worker["cores"] for worker in workers.values()]
    cores = [spec.core_count for spec in plan.cluster._hardware.devices]
    if planned is not None and (changed := workers.keys() ^ planned):
        raise PlacementError(
            f"The client's workers are not those of the plan: {min(changed)} has "
            f"{'joined' if min(changed) in workers else 'left'}. Plan again for this client."
        )
    if threads != cores:
        raise PlacementError(
            f"The plan is for {plural(len(cores), 'machine')} with {plural(sum(cores), 'core')}, "
            f"but the client has {plural(len(threads), 'worker')} with "
            f"{plural(sum(threads), 'thread')}. Plan again, with the client as the devices."
        )
    return [*workers]


def _loosen(client: Any, keys: list[Hashable]) -> None:
    # It is sent by value, so the scheduler need not have this package.
    def loosen(dask_scheduler: Any) -> None:
        tasks = [dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks]
        for task in tasks:
            task.loose_restrictions = True
        stranded = {task.key: "processing" for task in tasks if task.state == "no-worker"}
        if dask_scheduler.running:
            dask_scheduler.transitions(stranded, f"loosen-{time.time()}")

    client.run_on_scheduler(loosen)
