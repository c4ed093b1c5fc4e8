"""Putting a model on its rank's device, under DDP or FSDP.

The model stays the same object either way, so that it serves a plain loop and Trainer alike.
"""

import os
import warnings
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tensorlogic.errors import PlacementError
from tensorlogic.training.layers import layers_of, transformers_model


def rank_device(is_cpu: bool, index: int) -> torch.device:
    """This process's device: the GPU at `LOCAL_RANK` under torchrun, or else the one at `index`."""
    if is_cpu or not torch.cuda.is_available():
        if not is_cpu:
            warnings.warn("There is no GPU, so the model stays on the CPU.", RuntimeWarning, 3)
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", index if index < torch.cuda.device_count() else 0))
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def join_process_group(ranks: int, device: torch.device) -> None:
    """Initializes it unless the caller has, and checks its world size."""
    if not dist.is_initialized() and "RANK" in os.environ:
        dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    if (running := dist.get_world_size() if dist.is_initialized() else 1) != ranks:
        raise PlacementError(
            f"The recipe is for {ranks} ranks, but this job has {running}. "
            f"Start it with: torchrun --nproc-per-node {ranks} train.py"
        )


def replicate(model: torch.nn.Module, has_unused_parameters: bool) -> None:
    forward = _LazyDDP(model, has_unused_parameters)
    vars(model).update(forward=forward, no_sync=forward.no_sync)


class _WithoutHooks(torch.nn.Module):
    """What DDP wraps: the model's own `forward`, without running its hooks a second time."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.forward = vars(model).get("forward") or partial(type(model).forward, model)


class _LazyDDP:
    """A `forward` that starts DDP at the first training pass, unless Trainer's DDP is around it."""

    def __init__(self, model: torch.nn.Module, has_unused_parameters: bool) -> None:
        self._inner, self._has_unused_parameters = _WithoutHooks(model), has_unused_parameters
        # Trainer reads the signature.
        self.__wrapped__ = self._inner.forward

    @cached_property
    def _ddp(self) -> DistributedDataParallel:
        return DistributedDataParallel(
            self._inner, find_unused_parameters=self._has_unused_parameters
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_wrapped = DistributedDataParallel._get_active_ddp_module() is not None  # type: ignore[no-untyped-call]
        skips_ddp = is_wrapped or not (torch.is_grad_enabled() and dist.is_initialized())
        if skips_ddp or not any(own.requires_grad for own in self._inner.parameters()):
            return self._inner(*args, **kwargs)
        return self._ddp(*args, **kwargs)

    def no_sync(self) -> Any:
        return self._ddp.no_sync()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model starts a DDP of its own."""
        return {name: value for name, value in vars(self).items() if name != "_ddp"}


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
    for module in (*layers_of(model).values(), model):
        fully_shard(module, mesh=mesh)
    # Trainer then leaves placing and wrapping to the model, and gathers the weights to save them.
    flag = "is_distributed_loading_by_transformers"
    if inner := transformers_model(model):
        from transformers.distributed.configuration_utils import DistributedConfig

        vars(inner)[f"_{flag}"] = True
        inner.config.distributed_config = DistributedConfig(fsdp_size=dist.get_world_size())
    else:
        vars(model)[flag] = True
