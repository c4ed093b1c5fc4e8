"""A Dask client's workers, as machines."""

from typing import Any

from tensorlogic.devices.device import Hardware
from tensorlogic.devices.file import read_description
from tensorlogic.errors import PlacementError

# About what one worker's request to another takes on a local network.
_LATENCY = "1 ms"


def is_client(devices: object) -> bool:
    return any(
        own.__module__ == "distributed.client" and own.__name__ == "Client"
        for own in type(devices).__mro__
    )


def workers_of(client: Any) -> dict[str, dict[str, int]]:
    """The threads and the memory of each, by address in ascending order."""

    def describe(dask_scheduler: Any) -> dict[str, dict[str, int]]:
        return {
            address: {"cores": worker.nthreads, "memory": worker.memory_limit}
            for address, worker in dask_scheduler.workers.items()
        }

    if not (workers := client.run_on_scheduler(describe)):
        raise PlacementError("The client has no workers. Start some, or call wait_for_workers.")
    return dict(sorted(workers.items()))


def hardware(client: Any, workers: dict[str, dict[str, int]]) -> Hardware:
    """The bandwidth is the scheduler's estimate, which follows the transfers that it has seen."""
    bandwidth = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.bandwidth)
    devices = [
        {"preset": "core", "cores": own["cores"], "memory": own["memory"] or "unlimited"}
        for own in workers.values()
    ]
    link = {"between": ["cpu", "cpu"], "bandwidth": float(bandwidth), "latency": _LATENCY}
    return read_description({"device": devices, "link": [link]})
