"""`torch.export`, with errors that say what to change."""

import io
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch.export import ExportedProgram

from tensorlogic._numbers import amount
from tensorlogic.errors import GraphError
from tensorlogic.graph import Graph
from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.importer.convert import Converter, Program, without_vmap
from tensorlogic.pytorch.importer.work import tensors_of
from tensorlogic.pytorch.lifetimes import hold_as_recorded, hold_until_modules_return
from tensorlogic.pytorch.phases import real_caches
from tensorlogic.pytorch.pretrained import widening
from tensorlogic.pytorch.recorder import Recorder
from tensorlogic.pytorch.recording import record_program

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
    `cache_length`, the model keeps a KV cache for that many tokens, and reads it.
    """
    return convert(model, args, kwargs, cache_length).graph


def convert(
    model: torch.nn.Module,
    args: Args,
    kwargs: Kwargs,
    cache_length: int | None,
    backend: Backend | None = None,
) -> Converter:
    """The trace, with the memory of an eager pass: on a CPU, or by default where the model is."""
    length = amount(cache_length or 0, "cache_length")
    args, kwargs = checked_call(model, args, kwargs)
    _require_inference(model, kwargs)
    if backend is None:
        backend = Backend(all(t.is_cpu for t in [*model.parameters(), *tensors_of((args, kwargs))]))
    program = _export_or_record(model, args, kwargs, backend)
    _warn_if_not_quantized(model)
    caches = real_caches(model, args, kwargs, length) if length else None
    traced = Converter(program, length, caches, widening(model))
    return with_eager_memory(traced, model, args, kwargs, backend)


def with_eager_memory(
    traced: Converter,
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    backend: Backend,
) -> Converter:
    if not traced.sources:
        return traced
    recorder = Recorder(model, backend)
    try:
        with (
            _without_cache(model),
            recorder.recording((args, kwargs)) as (args, kwargs),
            torch.inference_mode(),
        ):
            # The outputs must outlive the recording.
            _outputs = model(*args, **kwargs)
    except Exception:
        # The model's own code may raise anything, as when it needs a tensor's values.
        hold_until_modules_return(traced)
    else:
        hold_as_recorded(model, traced, recorder)
    return traced


def _export_or_record(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], backend: Backend
) -> Program:
    try:
        return without_vmap(export(model, args, kwargs))
    except GraphError as error:
        if kwargs.get("use_cache"):
            raise
        try:
            with _without_cache(model):
                return record_program(model, args, kwargs, backend)
        except Exception as second:
            advice = ""
            if any(t.is_meta and not t.is_floating_point() for t in tensors_of((args, kwargs))):
                advice = " If it needs the values of integer inputs, give those on the CPU."
            raise GraphError(
                f"{error}\nNor does it run without its weights.{advice}\n{cause_of(second)}"
            ) from error.__cause__


def _require_inference(model: torch.nn.Module, kwargs: dict[str, Any]) -> None:
    if model.training and kwargs.get("labels") is not None:
        raise GraphError(
            "The model is in training mode and has labels, but a plan counts no gradients and no "
            "optimizer state. Use plan_training, or for the forward pass call model.eval() first."
        )


def _warn_if_not_quantized(model: torch.nn.Module) -> None:
    has_scheme = getattr(getattr(model, "config", None), "quantization_config", None)
    if has_scheme and not getattr(model, "is_quantized", False):
        warnings.warn(
            "The config is quantized, but this model's weights are not, and count in full. "
            "plan_generation sizes them as they would be loaded.",
            RuntimeWarning,
            stacklevel=4,
        )


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"


def checked_call(
    model: torch.nn.Module, args: Args, kwargs: Kwargs
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise GraphError(f"kwargs holds the model's named inputs. Did you mean devices={kwargs!r}?")
    if isinstance(args, Mapping):
        raise GraphError("args holds the positional inputs. Pass named ones as (), kwargs.")
    return tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})


def export(model: torch.nn.Module, args: Args, kwargs: Kwargs) -> ExportedProgram:
    call = checked_call(model, args, kwargs)
    try:
        # When export fails, it prints the whole trace so far.
        with _without_cache(model), redirect_stderr(io.StringIO()) as printed:
            program = torch.export.export(model, *call)
    except Exception as error:
        # The model's own code may raise anything.
        cause = cause_of(error)
        hints = (advice for sign, advice in _ADVICE.items() if sign in cause.lower())
        advice = next(hints, "Check that model(*args, **kwargs) runs, and returns only tensors.")
        raise GraphError(f"torch.export cannot trace the model. {advice}\n{cause}") from error
    print(printed.getvalue(), end="", file=sys.stderr)
    return program


@contextmanager
def _without_cache(model: torch.nn.Module) -> Iterator[None]:
    """A Transformers model returns its KV cache by default, and that cannot be exported."""
    configs = (getattr(module, "config", None) for module in model.modules())
    caching: list[Any] = [config for config in configs if getattr(config, "use_cache", False)]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        for config in caching:
            config.use_cache = True
