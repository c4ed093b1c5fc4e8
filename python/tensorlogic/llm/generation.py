"""`plan_generation`, and its answer."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from tensorlogic._files import StrPath
from tensorlogic._numbers import frozen, per_second
from tensorlogic.devices import Cluster, Devices
from tensorlogic.errors import GraphError, PlacementError
from tensorlogic.llm import models
from tensorlogic.llm.checkpoint import Checkpoint
from tensorlogic.llm.engines import Deployment, Engine
from tensorlogic.llm.engines.transformers import Transformers
from tensorlogic.llm.engines.vllm_batch import VLLM
from tensorlogic.llm.misfit import misfit
from tensorlogic.llm.request import (
    GENERATE,
    PROMPT,
    Request,
    RequestShape,
    checked_shape,
    checked_types,
)
from tensorlogic.report import generation as report
from tensorlogic.report.figures import device_figures, sharding_lines

_ENGINES: dict[str, type[Engine]] = {"eager": Transformers, "compiled": VLLM}


def plan_generation(
    model: Any,
    *,
    devices: Devices = "local",
    batch: int = 1,
    prompt: int = PROMPT,
    generate: int = GENERATE,
    dtype: str | torch.dtype | None = None,
    quantization: str | None = None,
    cache_dtype: str | torch.dtype | None = None,
    runtime: str = "eager",
    shard: bool = False,
) -> "Generation":
    """Whether a Transformers model fits, how fast it generates, and how to launch it.

    `model` is a name on the hub, a folder, a config or a model. No weights are read. `batch`
    sequences each have `prompt` tokens, and get `generate` more: 1,024 and 256, unless the model
    is too short for that. `quantization` is `int8`, `fp8`, `int4`, `nf4` or `nvfp4`; it and `dtype`
    are by default as stored. `runtime` is `eager` for Transformers' `generate()`, or `compiled` for
    vLLM. With `shard`, the cards may be tensor parallel, if that ends sooner or nothing else fits.
    """
    if (engine_class := _ENGINES.get(str(runtime).strip().lower())) is None:
        raise PlacementError(f"The runtime of generation is eager or compiled, not {runtime!r}.")
    types, cluster = checked_types(dtype, quantization, cache_dtype), Cluster(devices)
    checkpoint = generating(model)
    shape = checked_shape(checkpoint.model(checkpoint.dtype), batch, prompt, generate)
    request = Request(checkpoint, cluster, shape, shard=bool(shard), **types)
    engine = engine_class(request)
    if (deployment := engine.deploy(shape)) is None:
        raise misfit(engine, request)
    return Generation(request, engine, deployment)


def generating(model: Any) -> Checkpoint:
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
    if not checkpoint.model_class.can_generate():
        raise GraphError(
            f"{checkpoint.model_class.__name__} does not generate. "
            "Plan one pass with pytorch.device_map."
        )
    return checkpoint


class Generation:
    """What `plan_generation` predicts. Times are nanoseconds and sizes are bytes."""

    def __init__(self, request: Request, engine: Engine, deployment: Deployment) -> None:
        self._request, self._engine, self._deployment = request, engine, deployment
        # The weights as the engine holds them, and the KV cache of all sequences at full length.
        self.weight_bytes, self.cache_bytes = deployment.weight_bytes, deployment.cache_bytes
        # Per device, over the whole of generation: bytes by role, and their sum.
        self.memory = [own._asdict() for own in deployment.memory]
        self.peak_bytes = frozen(np.sum(deployment.memory, axis=1))
        self.prefill, self.decode = deployment.prefill, deployment.decode
        # TTFT and TPOT.
        self.first_token_ns, self.token_ns = deployment.first_token_ns, deployment.token_ns
        self.tokens_per_second = request.shape.batch * per_second(self.token_ns)
        self.device_map, self.launch = deployment.device_map, deployment.launch

    @cached_property
    def max_batch(self) -> int:
        """The most sequences of this length that fit, if they are planned for."""
        return self._engine.largest("batch")

    @cached_property
    def max_length(self) -> int:
        """The most tokens in a sequence that fit, by a longer prompt, up to the model's limit."""
        return self._engine.largest("prompt") + self._request.shape.generate

    def summary(self) -> str:
        return report.summarize(self._view)

    def write_report(self, path: StrPath) -> None:
        """An offline page, with speed and memory against batch and length."""
        shape = self._request.shape
        batches = [shape._replace(batch=size) for size in _spread(1, self.max_batch, shape.batch)]
        lengths = _spread(shape.generate + 1, self.max_length, shape.prompt + shape.generate)
        prompts = [shape._replace(prompt=length - shape.generate) for length in lengths]
        by_batch, by_length = (
            [point for other in shapes if (point := self._point(other))]
            for shapes in (batches, prompts)
        )
        report.page(self._view, by_batch, by_length).write(path)

    def _point(self, shape: RequestShape) -> report.Point | None:
        if (found := self._engine.deploy(shape)) is None:
            return None
        rate, peak = (
            shape.batch * per_second(found.token_ns),
            sum(sum(own) - own.reserved for own in found.memory),
        )
        return report.Point(shape.batch, shape.prompt + shape.generate, rate, peak)

    @cached_property
    def _view(self) -> report.GenerationView:
        checkpoint, shape, own = self._request.checkpoint, self._request.shape, self._deployment
        model, prompt = (
            checkpoint.model(checkpoint.dtype),
            self._engine.largest_as_deployed("prompt"),
        )
        added = 0 if models.encodes_prompt(model) else shape.generate
        return report.GenerationView(
            name=checkpoint.name or checkpoint.model_class.__name__,
            load=shape,
            dtype=own.dtype,
            first_token_ns=own.first_token_ns,
            token_ns=own.token_ns,
            largest_batch=self._engine.largest_as_deployed("batch"),
            largest_length=prompt + shape.generate,
            is_at_limit=prompt + added == models.length_limit(model),
            devices=[*zip(self._request.cluster._hardware.devices, own.memory, strict=True)],
            launch=own.launch,
            notes=[*own.notes, *checkpoint.notes()],
            sharding=self.decode._sharding,
        )

    def _figures(self) -> dict[str, Any]:
        view = self._view
        return {
            "model": view.name,
            "dtype": view.dtype,
            **self._request.shape._asdict(),
            "devices": device_figures(spec for spec, _ in view.devices),
            "weight_bytes": self.weight_bytes,
            "cache_bytes": self.cache_bytes,
            "first_token_ns": self.first_token_ns,
            "token_ns": self.token_ns,
            "tokens_per_second": self.tokens_per_second,
            "max_batch": self.max_batch,
            "max_length": self.max_length,
            "tokens_per_second_per_user": per_second(self.token_ns),
            "max_batch_as_placed": view.largest_batch,
            "max_length_as_placed": view.largest_length,
            "device_map": self.device_map,
            "peak_bytes": self.peak_bytes.tolist(),
            "memory": self.memory,
            "launch": self.launch,
            "sharding": sharding_lines(view.sharding),
            "notes": view.notes,
        }

    def __repr__(self) -> str:
        return f"<Generation: {self.tokens_per_second:,.1f} tokens/s>"


def _spread(least: int, most: int, given: int) -> list[int]:
    return sorted({*np.geomspace(min(least, most), most, 5).round().astype(int).tolist(), given})
