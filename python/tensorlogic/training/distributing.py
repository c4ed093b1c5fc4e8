"""Putting a model on its rank's device, under DDP or FSDP.

The model stays the same object either way, so that it serves a plain loop and Trainer alike.
"""

import os
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tensorlogic.errors import PlacementError
from tensorlogic.training.layers import layers_of, transformers_model


def rank_device(is_cpu: bool, index: int) -> torch.device:
    """`index` is the planned card's, which counts unless the launcher has chosen cards."""
    if is_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", index if index < torch.cuda.device_count() else 0))
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def join(ranks: int, device: torch.device) -> None:
    """Joins the process group, unless the caller has."""
    if not dist.is_initialized() and "RANK" in os.environ:
        dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    if (running := dist.get_world_size() if dist.is_initialized() else 1) != ranks:
        raise PlacementError(
            f"The recipe is for {ranks} ranks, but this job has {running}. "
            f"Start it with: torchrun --nproc-per-node {ranks} train.py"
        )


def replicate(model: torch.nn.Module, has_unused_parameters: bool) -> None:
    """DDP starts at the first training pass, unless Trainer has wrapped the model in its own."""
    forward: Callable[..., Any] = model.forward

    @cache
    def wrapper() -> DistributedDataParallel:
        return DistributedDataParallel(model, find_unused_parameters=has_unused_parameters)

    @wraps(forward)
    def synchronized(*args: Any, **kwargs: Any) -> Any:
        is_wrapped = DistributedDataParallel._get_active_ddp_module() is not None  # type: ignore[no-untyped-call]
        return (forward if is_wrapped or not torch.is_grad_enabled() else wrapper())(
            *args, **kwargs
        )

    vars(model).update(forward=synchronized, no_sync=lambda: wrapper().no_sync())


def shard(model: torch.nn.Module, device: torch.device) -> None:
    """Each layer goes to the device as it is sharded, so the whole model is never there."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for parameter in (own for own in model.parameters() if own.requires_grad):
        # New adapters and heads are random, and FSDP does not make the ranks agree as DDP does.
        first = parameter.detach().to(device).contiguous()
        dist.broadcast(first, 0)
        parameter.data.copy_(first)
    for unit in (*layers_of(model).values(), model):
        fully_shard(unit, mesh=mesh)
    # Trainer then leaves placing and wrapping to the model, and gathers the weights to save them.
    flag = "is_distributed_loading_by_transformers"
    if inner := transformers_model(model):
        from transformers.distributed.configuration_utils import DistributedConfig

        vars(inner)[f"_{flag}"] = True
        inner.config.distributed_config = DistributedConfig(fsdp_size=dist.get_world_size())
    else:
        vars(model)[flag] = True
