"""`split_spec`, for `torch.distributed.pipelining`."""

import warnings
from bisect import bisect
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster, Device, Devices
from tensorlogic.planning import PlacementStrategy, Plan, plan
from tensorlogic.pytorch.blocks import Blocks
from tensorlogic.pytorch.importer.convert import Converter
from tensorlogic.pytorch.importer.work import operator_name
from tensorlogic.pytorch.tracing import Args, Kwargs, export

_PACKED = WeakIdKeyDictionary()


class SplitSpec(dict[str, Any]):
    """The modules at whose beginning a stage starts. `devices` has each stage's, in order."""

    devices: list[Device]
    plan: Plan


def split_spec(
    model: torch.nn.Module,
    args: Args,
    kwargs: Kwargs = None,
    *,
    devices: Devices = "local",
    strategy: PlacementStrategy | str = "throughput",
) -> SplitSpec:
    """Split points for `pipeline(model, args, split_spec=...)`, given one micro-batch.

    Each is a module that is called once, and never lies inside a residual block. Only contiguous
    tensors cross it. A device that would not help gets no stage, so start one process for each of
    the result's `devices`.

    Where modules take tensors that are not contiguous, they get a hook that makes them so. It acts
    only while the model is traced, so give `pipeline` this same model.
    """
    from torch.distributed.pipelining import SplitPoint

    # The stages run as traced graphs, which free each tensor at its last use.
    cluster, traced = Cluster(devices), Converter(export(model, args, kwargs))
    points = _points(model, traced)
    if barred := _strided_at(traced, list(points)):
        for module in (model.get_submodule(block) for block in points.values()):
            if _make_contiguous not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_make_contiguous, with_kwargs=True)
        traced = Converter(export(model, args, kwargs))
        points = _points(model, traced)
        barred = _strided_at(traced, list(points))

    # The stages are stretches of the program, in its own order.
    bounds = [0, *(node for node in points if node not in barred), traced.graph.num_nodes]
    stretches = [range(a, b) for a, b in pairwise(bounds)]
    best = plan(traced.graph, cluster, strategy, constraints=Constraints(together=stretches))
    cuts = [node for node in points if best.assignment[node] != best.assignment[node - 1]]
    if barred and len(cuts) + 1 < len(cluster.devices):
        name = traced.graph.tensor(next(iter(barred.values()))).name
        warnings.warn(
            f"{len(barred)} of {len(points)} split points are left out, as a tensor that is not "
            f"contiguous, such as '{name}', cannot be sent. Make it contiguous in the model, or "
            "use pytorch.split.",
            RuntimeWarning,
            stacklevel=2,
        )
    result = SplitSpec({points[node]: SplitPoint.BEGINNING for node in cuts})
    result.devices, result.plan = [best.device_of(node) for node in [0, *cuts]], best
    return result


def _points(model: torch.nn.Module, traced: Converter) -> dict[int, str]:
    """The modules that could begin a stage, by the node at which that would."""
    starts, calls = dict[str, int](), defaultdict[str, set[str]](set)
    for node, block in enumerate(Blocks(model, traced, open_large=True).of_node):
        # A hook runs before the split that its module begins with.
        if block is not None and operator_name(traced.sources[node]) != "contiguous":
            starts.setdefault(block, node)
            calls[block].update(call for call, path in traced.calls[node].items() if path == block)
    # Only the first stage is given the model's inputs.
    inputs = {tensor.index for tensor in traced.graph.inputs}
    fed = max((n for n, reads in enumerate(traced.reads) if inputs.intersection(reads)), default=0)
    later = list(starts.items())[1:]
    return {node: block for block, node in later if len(calls[block]) == 1 and node > fed}


def _make_contiguous(_module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """Each tensor is copied once, so that later modules do not ask for the original."""

    def packed(tensor: torch.Tensor) -> Any:
        if not tensor.is_contiguous() and tensor not in _PACKED:
            _PACKED[tensor] = tensor.contiguous()
        return _PACKED.get(tensor, tensor)  # type: ignore[no-untyped-call]

    is_traced = torch.compiler.is_exporting()
    return tree_map_only(torch.Tensor, packed, (args, kwargs)) if is_traced else None


def _strided_at(traced: Converter, points: list[int]) -> dict[int, int]:
    """The points that a strided tensor would cross, each with one such tensor."""
    last_reader = {tensor: node for node, reads in enumerate(traced.reads) for tensor in reads}
    barred = dict[int, int]()
    for tensor in sorted(traced.strided & last_reader.keys()):
        if (maker := traced.makers[tensor]) is not None:
            crossed = points[bisect(points, maker) : bisect(points, last_reader[tensor])]
            barred |= dict.fromkeys(crossed, tensor)
    return barred
