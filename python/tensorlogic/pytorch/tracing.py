"""`torch.export`, with errors that say what to change."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from tensorlogic._numbers import amount
from tensorlogic.errors import GraphError
from tensorlogic.graph import Graph
from tensorlogic.importers.torch.convert import Converter
from tensorlogic.importers.torch.work import tensors_of
from tensorlogic.pytorch.generation.rehearsal import real_caches
from tensorlogic.pytorch.generation.weights import widening
from tensorlogic.pytorch.lifetimes import record
from tensorlogic.pytorch.watching import watch

Args = tuple[Any, ...] | list[Any] | torch.Tensor
Kwargs = Mapping[str, Any] | None

_ADVICE = {
    "data-dependent": "It branches on a tensor's value. Use torch.where or torch.cond instead.",
    "cache": "Pass use_cache=False, or wrap the model so that its cache is plain tensors.",
    "device": "Put the model and its example inputs on one device, which may be meta.",
}


def from_module(
    model: torch.nn.Module, args: Args, kwargs: Kwargs = None, *, cache_length: int | None = None
) -> Graph:
    """The graph of `model(*args, **kwargs)`. Tied weights are one tensor, and views take no memory.

    The model is also run once without its weights, to see how long Python holds each tensor. With
    `cache_length`, the model keeps its cache for that many tokens, and reads it.
    """
    return convert(model, args, kwargs, cache_length).graph


def convert(
    model: torch.nn.Module,
    args: Args,
    kwargs: Kwargs,
    cache_length: int | None,
    on_cpu: bool | None = None,
) -> Converter:
    """The trace, with the memory of an eager pass: on a CPU, or by default where the model is."""
    length = amount(cache_length or 0, "cache_length")
    program = export(model, args, kwargs)
    _warn_of_what_is_left_out(model, kwargs)
    caches = real_caches(model, as_tuple(args), kwargs or {}, length) if length else None
    traced = Converter(program, length, caches, widening(model))
    if on_cpu is None:
        on_cpu = all(t.is_cpu for t in [*model.parameters(), *tensors_of((args, kwargs))])
    return watched(model, args, kwargs, traced, on_cpu)


def _warn_of_what_is_left_out(model: torch.nn.Module, kwargs: Kwargs) -> None:
    if model.training and (kwargs or {}).get("labels") is not None:
        message = (
            "This plans the forward pass alone. Gradients and optimiser state are not counted."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    has_scheme = getattr(getattr(model, "config", None), "quantization_config", None)
    if has_scheme and not getattr(model, "is_quantized", False):
        warnings.warn(
            "The config is quantized, but this model's weights are not, and count in full. "
            "plan_generation sizes them as they would be loaded.",
            RuntimeWarning,
            stacklevel=4,
        )


def watched(
    model: torch.nn.Module, args: Args, kwargs: Kwargs, traced: Converter, on_cpu: bool
) -> Converter:
    try:
        with _without_cache(model):
            calls, allocations = watch(model, as_tuple(args), dict(kwargs or {}), on_cpu)
    except Exception as error:
        # It passes on whatever the model's own code raises.
        warnings.warn(
            "The model cannot run without its weights, so each tensor is taken to be freed at its "
            f"last use. Eager PyTorch may hold several times as much. {_cause(error)}",
            RuntimeWarning,
            stacklevel=4,
        )
    else:
        if traced.sources:
            record(model, traced, calls, allocations)
    return traced


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"


def as_tuple(args: Args) -> tuple[Any, ...]:
    if isinstance(args, Mapping):
        raise GraphError("args holds the positional inputs. Pass named ones as (), kwargs.")
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def export(model: torch.nn.Module, args: Args, kwargs: Kwargs) -> ExportedProgram:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise GraphError(f"kwargs holds the model's named inputs. Did you mean devices={kwargs!r}?")
    given = as_tuple(args)
    try:
        with _without_cache(model):
            return torch.export.export(model, given, dict(kwargs or {}))
    except Exception as error:
        # It passes on whatever the model's own code raises.
        cause = _cause(error)
        hints = (advice for sign, advice in _ADVICE.items() if sign in cause.lower())
        advice = next(hints, "Check that model(*args, **kwargs) runs, and returns only tensors.")
        raise GraphError(f"torch.export cannot trace the model. {advice}\n{cause}") from error


@contextmanager
def _without_cache(model: torch.nn.Module) -> Iterator[None]:
    """A Transformers model returns its cache by default, and that cannot be exported."""
    configs = (getattr(module, "config", None) for module in model.modules())
    caching: list[Any] = [config for config in configs if getattr(config, "use_cache", False)]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        for config in caching:
            config.use_cache = True
