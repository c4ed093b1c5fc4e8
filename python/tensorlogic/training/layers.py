"""A model's layers: the units that are checkpointed, and that FSDP shards one at a time."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)


def transformers_model(model: torch.nn.Module) -> Any:
    """The Transformers model that this is, or that its adapters wrap. Otherwise `None`."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    library = sys.modules.get("transformers")
    return model if library and isinstance(model, library.PreTrainedModel) else None


def _checkpoints_itself(module: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_layers")
    return library is not None and isinstance(module, library.GradientCheckpointingLayer)


def layers_of(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By path: the layers that Transformers checkpoints, or else the outermost lists' modules."""
    found: dict[str, torch.nn.Module] = {}
    for path, module in model.named_modules():
        if _checkpoints_itself(module) and not path.startswith(f"{next(reversed(found), ' ')}."):
            found[path] = module
    return found or {path: layer for layer, path in dict(_listed("", model)).items()}


def _listed(prefix: str, module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str]]:
    children = {
        name: own for name, own in module.named_children() if any(True for _ in own.parameters())
    }
    for name, child in children.items():
        is_callable = not isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
        if isinstance(module, _LISTS) and len(children) > 1 and is_callable:
            yield child, prefix + name
        else:
            yield from _listed(f"{prefix}{name}.", child)


def batch_norms(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def set_checkpoints(model: torch.nn.Module, chosen: Collection[int], is_enabled: bool) -> None:
    """The `chosen` layers recompute their activations in the backward pass; the others keep them.

    `is_enabled` turns on Transformers' checkpointing, which makes the embeddings' output need a
    gradient even if no layer is chosen.
    """
    options = {"use_reentrant": False, "context_fn": partial(_contexts, batch_norms(model))}
    layers, inner = [*layers_of(model).values()], transformers_model(model)
    has_own_checkpointing = (
        inner and inner.supports_gradient_checkpointing and any(map(_checkpoints_itself, layers))
    )
    if inner:
        inner.config.use_cache = inner.config.get_text_config(decoder=True).use_cache = False
    if has_own_checkpointing:
        inner.activation_checkpointing_disable()
        inner.disable_input_require_grads()
        if is_enabled:
            inner.activation_checkpointing_enable(options)
        if is_enabled and inner is not model and inner.main_input_name != "input_ids":
            # As PEFT does, for any kind of input.
            inner.enable_input_require_grads()
    for index, layer in enumerate(layers):
        if has_own_checkpointing:
            vars(layer)["gradient_checkpointing"] = index in chosen
            continue
        forward = layer.forward
        if isinstance(forward, partial) and forward.func is _checkpointed:
            forward = layer.forward = forward.args[0]
        if index in chosen:
            layer.forward = partial(_checkpointed, forward, options)


def _checkpointed(forward: Any, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, **options)


def _contexts(norms: list[Any]) -> tuple[Any, Any]:
    return nullcontext(), _frozen_statistics(norms)


@contextmanager
def _frozen_statistics(norms: list[Any]) -> Iterator[None]:
    """A batch norm that is recomputed would otherwise count its batch twice."""
    saved = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, None
    try:
        yield
    finally:
        for norm, own in zip(norms, saved, strict=True):
            norm.momentum, norm.num_batches_tracked = own
