"""`device_map`, for accelerate's `dispatch_model` and Transformers' `device_map=`."""

import warnings
from collections import Counter

import torch

from tensorlogic import _text as text
from tensorlogic.constraints import Constraints, Target, Where
from tensorlogic.devices import Cluster, Device, Devices
from tensorlogic.errors import DoesNotFitError
from tensorlogic.importers.torch.convert import Converter, identity
from tensorlogic.planning import PlacementStrategy, Plan, plan
from tensorlogic.pytorch.tracing import Args, Kwargs, convert
from tensorlogic.pytorch.units import START, Units, tensors_in


class DeviceMap(dict[str, int | str]):
    """Module names to devices, as accelerate takes them. `plan` is what was predicted for it."""

    plan: Plan


def device_map(
    model: torch.nn.Module,
    args: Args,
    kwargs: Kwargs = None,
    *,
    devices: Devices = "local",
    strategy: PlacementStrategy | str = "latency",
    cache_length: int | None = None,
) -> DeviceMap:
    """Places every parameter and buffer, with room for the activations of these inputs.

    It cuts only where dispatch can, and keeps tied weights together. `cache_length` leaves room
    for a key-value cache of that many tokens. A CPU among the devices is used only if the GPUs
    are too small, and the disk never.
    """
    cluster = Cluster(devices)
    on_cpu = all(device.type == "cpu" for device in cluster.devices)
    return map_traced(model, convert(model, args, kwargs, cache_length, on_cpu), cluster, strategy)


def map_traced(
    model: torch.nn.Module, traced: Converter, cluster: Cluster, strategy: str
) -> DeviceMap:
    is_mixed = len({device.type == "cpu" for device in cluster.devices}) > 1
    choices = [Units(model, traced)]
    try:
        return _place(model, traced, choices[0], cluster, strategy, offload=False)
    except DoesNotFitError as error:
        failure = error
    if (opened := Units(model, traced, open_large=True)).names != choices[0].names:
        choices.append(opened)
    attempts = [(units, False) for units in choices[1:]] + [(u, True) for u in choices if is_mixed]
    for units, offload in attempts:
        try:
            return _place(model, traced, units, cluster, strategy, offload)
        except DoesNotFitError as error:
            failure = error
    if traced.cache_bytes:
        cause, _, rest = str(failure).partition("\n")
        share = f"Of what is resident, {text.size(traced.cache_bytes)} is the cache."
        failure.args = (f"{cause} {share}\n{rest}", *failure.args[1:])
    raise failure


def _place(
    model: torch.nn.Module,
    traced: Converter,
    units: Units,
    cluster: Cluster,
    strategy: str,
    offload: bool,
) -> DeviceMap:
    graph, (homes, ties) = traced.graph._snapshot(), units.homes()
    read = {tensor for reads in traced.reads for tensor in reads}
    sizes, unread = Counter[str](), Counter[str]()
    for name, tensor in {identity(t): (n, t) for n, t in tensors_in(model).items()}.values():
        sizes[units.of_weight[name]] += tensor.nbytes
        unread[units.of_weight[name]] += tensor.nbytes * (traced.weights.get(name) not in read)
    # A node stands for each unit. One is added to hold any weights that these inputs leave unread.
    anchors = {home: node for node, home in enumerate(homes) if not unread[home]}
    for name in (name for name in [START, *units.names] if name not in anchors):
        anchors[name] = graph.task(name or "inputs", cost=0, resident_bytes=unread[name]).index
    together = [[anchors[home], node] for node, home in enumerate(homes)]
    together += [[anchors[a], anchors[b]] for a, b in ties]

    # Dispatch sends the inputs to the first accelerator, and runs offloaded modules there too.
    main = [device for device in cluster.devices if device.type != "cpu"] or list(cluster.devices)
    pins: dict[Target, Where] = {} if offload else dict.fromkeys(anchors.values(), main)
    if offload or any(START in tie for tie in ties):
        pins[anchors[START]] = min(main)
    if offload:
        alone = plan(traced.graph, 1, "single")._native.usage()
        activations = int(alone.peak_bytes[0] - alone.resident_bytes[0])
        working = max(sizes.values()) + traced.cache_bytes + activations
        pins[graph.task("room for offloaded modules", cost=0, resident_bytes=working).index] = min(
            main
        )
    constraints = Constraints(pins=pins, together=together)
    # Tied weights may lead back to a device, which a pipeline would not allow.
    best = plan(graph, cluster, strategy, constraints=constraints, contiguous=False)

    places = {name: _spelled(best.device_of(anchors[name])) for name in units.names}
    if offload and "cpu" in places.values() and len(set(places.values())) > 1:
        warnings.warn(
            "The model does not fit on the accelerators, so some modules are offloaded to the CPU. "
            "accelerate copies their weights back for every batch, which the plan leaves out.",
            RuntimeWarning,
            stacklevel=4,
        )
    used = set(places.values()) or {_spelled(main[0])}
    result = DeviceMap(places if len(used) > 1 else {"": used.pop()})
    result.plan = best
    return result


def _spelled(device: Device) -> int | str:
    return device.id if device.type == "gpu" else "cpu" if device.type == "cpu" else str(device)
