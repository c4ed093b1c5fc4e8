"""Scoring a placement that was made elsewhere."""

from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from tensorlogic import _core
from tensorlogic._job import Job
from tensorlogic._numbers import amount, integers
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Device, Devices
from tensorlogic.errors import PlacementError
from tensorlogic.graph import Graph
from tensorlogic.graph.handles import Tensor
from tensorlogic.planning.result import Plan


def evaluate(
    graph: Graph,
    devices: Devices,
    assignment: ArrayLike | Sequence[Device | str],
    *,
    order: ArrayLike | None = None,
    objective: str = "latency",
    constraints: Constraints | None = None,
    runtime: str | None = None,
) -> Plan:
    """The plan that runs each node on its device, in `order` or else as its runtime would.

    `runtime` has the default that it has for `plan`. `eager` and `compiled` follow only program
    order.

    `objective` is `latency`, `throughput` or `min-transfer`. A placement that does not fit is
    scored all the same; one that breaks a dependency or a constraint raises `InvalidPlanError`.

    >>> fork = Graph.from_edges([0, 0], [1, 2], cost=[1, 5, 5])
    >>> evaluate(fork, 2, [0, 0, 0]).latency_ns
    11
    """
    job = Job(graph, devices, constraints, runtime=runtime)
    steps = None if order is None else integers(order, "The order", PlacementError)
    if isinstance(assignment, Sequence) and assignment and isinstance(assignment[0], Device | str):
        positions = {device: job.cluster._position(device) for device in dict.fromkeys(assignment)}
        assignment = [positions[device] for device in assignment]
    native = job.native.evaluate(
        integers(assignment, "The assignment", PlacementError),  # type: ignore[arg-type]
        steps,
        str(objective),
    )
    return Plan(job, native, "given")


def count_transfers(
    graph: Graph,
    assignment: ArrayLike,
    *,
    inputs: int | Sequence[int] | Mapping[str, int] | Mapping[Tensor, int] | None = None,
) -> int:
    """The number of (tensor, destination) pairs where a reader is away from the tensor.

    An input starts with its first reader, unless `inputs` says where: one device index for all, a
    list in the order of `graph.inputs`, or a mapping by name.

    >>> count_transfers(Graph.from_edges([0, 0], [1, 2]), [0, 1, 1])
    1
    """
    starts: dict[int, object] = {}
    if inputs is not None:
        known = graph.inputs
        if isinstance(inputs, Mapping):
            for key, device in inputs.items():
                named = [tensor.index for tensor in known if key in (tensor, tensor.name)]
                if not named:
                    raise PlacementError(f"{key!r} is not one of the graph's inputs.")
                starts |= dict.fromkeys(named, device)
        else:
            places = integers(inputs, "inputs", PlacementError, (0, 1))
            if places.ndim and len(places) != len(known):
                raise PlacementError(f"inputs has {len(places)} entries for {len(known)} inputs.")
            starts = {
                t.index: int(places[i] if places.ndim else places) for i, t in enumerate(known)
            }
    homes = {i: amount(device, "An input's device", PlacementError) for i, device in starts.items()}
    if max(homes.values(), default=0) >= _core.MAX_DEVICES:
        raise PlacementError(f"An input's device must be below {_core.MAX_DEVICES}.")
    devices = integers(assignment, "The assignment", PlacementError)
    return graph._native.count_transfers(devices, homes)
