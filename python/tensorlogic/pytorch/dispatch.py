"""`device_map`, for accelerate's `dispatch_model` and Transformers' `device_map=`."""

import warnings
from collections import Counter
from dataclasses import replace

import torch

from tensorlogic import _text as text
from tensorlogic.constraints import Constraints, Target, Where
from tensorlogic.devices import Cluster, Device, Devices
from tensorlogic.devices.device import Hardware, Link
from tensorlogic.errors import DoesNotFitError
from tensorlogic.graph import Graph
from tensorlogic.planning import PlacementStrategy, Plan, plan
from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.blocks import START, Blocks, tensors_in
from tensorlogic.pytorch.importer.convert import Converter, identity
from tensorlogic.pytorch.tracing import Args, Kwargs, convert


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
    for a KV cache of that many tokens. A CPU among the devices is used only if the GPUs
    are too small, and the disk never.
    """
    cluster = Cluster(devices)
    traced = convert(model, args, kwargs, cache_length, Backend.of(cluster._hardware.devices))
    return map_traced(model, traced, cluster, strategy)


def map_traced(
    model: torch.nn.Module, traced: Converter, cluster: Cluster, strategy: str
) -> DeviceMap:
    is_mixed = len({device.type == "cpu" for device in cluster.devices}) > 1
    choices = [Blocks(model, traced)]
    try:
        return _place(model, traced, choices[0], cluster, strategy, offload=False)
    except DoesNotFitError as error:
        failure = error
    if (opened := Blocks(model, traced, open_large=True)).names != choices[0].names:
        choices.append(opened)
    attempts = [(blocks, False) for blocks in choices[1:]]
    if is_mixed:
        attempts += [(blocks, True) for blocks in choices]
    for blocks, offload in attempts:
        try:
            return _place(model, traced, blocks, cluster, strategy, offload)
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
    blocks: Blocks,
    cluster: Cluster,
    strategy: str,
    offload: bool,
) -> DeviceMap:
    graph, (homes, ties) = traced.graph._snapshot(), blocks.homes()
    read = {tensor for reads in traced.reads for tensor in reads}
    sizes, unread = Counter[str](), Counter[str]()
    for name, tensor in {identity(t): (n, t) for n, t in tensors_in(model).items()}.values():
        sizes[blocks.of_weight[name]] += tensor.nbytes
        if traced.weights.get(name) not in read:
            unread[blocks.of_weight[name]] += tensor.nbytes
    # Constraints name each block by one of its nodes. A block with weights that these inputs leave
    # unread gets a new node, which holds them.
    anchors = {home: node for node, home in enumerate(homes) if not unread[home]}
    for name in (name for name in [START, *blocks.names] if name not in anchors):
        anchors[name] = graph.task(name or "inputs", cost=0, resident_bytes=unread[name]).index
    together = [[anchors[home], node] for node, home in enumerate(homes)]
    together += [[anchors[a], anchors[b]] for a, b in ties]

    # accelerate sends the inputs to the first accelerator, and runs offloaded modules there too.
    main = [device for device in cluster.devices if device.type != "cpu"] or list(cluster.devices)
    given = cluster
    if offload:
        cluster = _offloading_to(min(main), given)
        for name, first in _first_nodes(blocks).items():
            weights = [*tensors_in(model.get_submodule(name)).values()]
            copy = _add_weight_copy(graph, name, weights, min(main), given)
            graph.add_dependency(copy, first)
            together.append([anchors[name], copy])
    pins: dict[Target, Where] = {} if offload else dict.fromkeys(anchors.values(), main)
    if offload or any(START in tie for tie in ties):
        pins[anchors[START]] = min(main)
    if offload:
        alone = plan(traced.graph, 1, "single")._native.usage()
        activations = int(alone.peak_bytes[0] - alone.resident_bytes[0])
        working = max(sizes.values()) + traced.cache_bytes + activations
        room = graph.task("room for offloaded modules", cost=0, resident_bytes=working)
        pins[room.index] = min(main)
    constraints = Constraints(pins=pins, together=together)
    # Tied weights may lead back to a device, which a pipeline would not allow.
    best = plan(graph, cluster, strategy, constraints=constraints, contiguous=False)

    places = {name: _spelled(best.device_of(anchors[name])) for name in blocks.names}
    if offload and set(places.values()) == {"cpu"}:
        # With nothing on a GPU, accelerate runs the model on the CPU.
        on_host = Constraints(pins=[("*", "cpu")])
        best = plan(traced.graph, given, strategy, constraints=on_host, contiguous=False)
    elif offload and "cpu" in places.values():
        warnings.warn(
            "The model does not fit on the accelerators, so some modules are offloaded to the CPU. "
            "accelerate copies their weights back for every batch, which is slow.",
            RuntimeWarning,
            stacklevel=4,
        )
    used = set(places.values()) or {_spelled(main[0])}
    result = DeviceMap(places if len(used) > 1 else {"": used.pop()})
    result.plan = best
    return result


def _offloading_to(card: Device, cluster: Cluster) -> Cluster:
    """An offloaded module keeps its weights in the host's memory, but computes on the card."""
    hardware, main = cluster._hardware, cluster.devices.index(card)
    speed = hardware.devices[main]
    rates = ("flops", "bandwidth", "launch_ns", "dispatch_ns", "efficiency")
    borrowed = {name: getattr(speed, name) for name in rates}
    specs = [replace(s, **borrowed) if s.type == "cpu" else s for s in hardware.devices]

    def link(i: int, j: int) -> Link:
        i, j = (main if specs[at].type == "cpu" else at for at in (i, j))
        return Link() if i == j else hardware.link(i, j)

    return Cluster._of(Hardware.joined(specs, link))


def _first_nodes(blocks: Blocks) -> dict[str, int]:
    return {block: node for node, block in reversed([*enumerate(blocks.of_node)]) if block}


def _add_weight_copy(
    graph: Graph, block: str, weights: list[torch.Tensor], card: Device, cluster: Cluster
) -> int:
    """A node that takes time only if the block is offloaded."""
    hardware, main = cluster._hardware, cluster.devices.index(card)
    costs = dict.fromkeys(cluster.devices, 0)
    for at, host in enumerate(cluster.devices):
        if host.type == "cpu":
            costs[host] = hardware.streaming_ns(at, main, [tensor.nbytes for tensor in weights])
    return graph.task(f"{block}.copy_weights", cost=costs, module=block).index


def _spelled(device: Device) -> int | str:
    return device.id if device.type == "gpu" else "cpu" if device.type == "cpu" else str(device)
