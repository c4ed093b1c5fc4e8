"""`plan_generation`, and its answer."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from tensorlogic._files import StrPath
from tensorlogic._numbers import amount, frozen
from tensorlogic.devices import Cluster, Devices
from tensorlogic.errors import GraphError, PlacementError
from tensorlogic.llm import exports, limits, models
from tensorlogic.llm.misfit import misfit
from tensorlogic.llm.planner import Candidate, Planner
from tensorlogic.llm.workload import GenerationWorkload, RequestShape
from tensorlogic.report import generation as report

_CACHE_BITS = {"int8": 8, "fp8": 8, "float8": 8, "int4": 4}
_LOADERS = {
    "int8": "BitsAndBytesConfig(load_in_8bit=True)",
    "nf4": 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")',
    "fp8": "FineGrainedFP8Config()",
    "int4": "TorchAoConfig(Int4WeightOnlyConfig(group_size=128))",
}


def plan_generation(
    model: Any,
    *,
    devices: Devices = "local",
    batch: int = 1,
    prompt: int = 1024,
    generate: int = 256,
    dtype: str | torch.dtype | None = None,
    quantization: str | None = None,
    cache_dtype: str | torch.dtype | None = None,
    runtime: str = "eager",
    shard: bool = False,
) -> "Generation":
    """Whether a Transformers model fits, how fast it generates, and how to load it.

    `model` is `hf://owner/repo`, a folder, a config or a model. Only the config is read. `batch`
    sequences each have `prompt` tokens, and get `generate` more. `quantization` is `int8`, `fp8`,
    `int4` or `nf4`; it and `dtype` are by default as the config says. `runtime` is `eager` for
    `generate()`, or `compiled` for CUDA graphs or a serving engine. With `shard`, the cards may
    divide each layer among them, if that ends sooner or if nothing else fits.
    """
    counts = {"batch": batch, "prompt": prompt, "generate": generate}
    shape = RequestShape(*(amount(count, name) for name, count in counts.items()))
    if 0 in shape:
        raise GraphError("batch, prompt and generate must each be 1 or more.")
    if str(runtime).lower() not in ("eager", "compiled"):
        raise PlacementError(f"The runtime of generation is eager or compiled, not {runtime!r}.")
    cluster, built = Cluster(devices), models.build(model, dtype)
    if not built.can_generate():
        raise GraphError(
            f"{type(built).__name__} does not generate. Plan one pass with pytorch.device_map."
        )
    bits = cache_dtype and (
        _CACHE_BITS.get(str(cache_dtype).lower().removeprefix("torch.").split("_")[0])
        or _bits(cache_dtype)
    )
    workload = GenerationWorkload(
        built,
        runtime.lower(),
        quantization and quantization.lower(),
        cache_scale=bits / _bits(built.dtype) if bits else 1,
        on_cpu=all(device.type == "cpu" for device in cluster.devices),
    )
    _check_length(workload, shape)
    planner = Planner(workload, cluster, bool(shard))
    if (best := planner.best(shape)) is None:
        raise misfit(planner, shape)
    return Generation(planner, shape, best)


def _bits(dtype: object) -> int:
    try:
        return 8 * models.float_type(dtype).itemsize
    except GraphError:
        raise GraphError(
            f"cache_dtype must be float32, float16, bfloat16, fp8, int8 or int4, not {dtype!r}."
        ) from None


def _check_length(workload: GenerationWorkload, shape: RequestShape) -> None:
    limit, length = (
        models.length_limit(workload.model),
        max(shape.prompt + workload.added(shape), shape.generate),
    )
    if limit and length > limit:
        raise GraphError(
            f"A prompt of {shape.prompt:,} tokens and {shape.generate:,} more go past the model's "
            f"limit of {limit:,}. Give a shorter prompt, or generate fewer."
        )


class Generation:
    """What `plan_generation` predicts. Times are nanoseconds and sizes are bytes."""

    def __init__(self, planner: Planner, shape: RequestShape, best: Candidate) -> None:
        self._planner, self._shape, self._best = planner, shape, best
        workload = planner.workload
        self.weight_bytes = int(workload.block_sizes(shape).weights.sum())
        # The KV cache of all sequences, at their full length.
        cached = workload.phases(shape).last_step.cached.total()
        self.cache_bytes = round(cached * workload.cache_scale)
        # Per device, over the whole of `generate()`: bytes by role, and their sum.
        self.memory = [own._asdict() for own in best.memory]
        self.peak_bytes = frozen(np.sum(best.memory, axis=1))
        # `decode` is the last step, with the KV cache at its largest.
        self.prefill, self.decode = best.plans[0], best.plans[-1]
        # TTFT and TPOT.
        self.first_token_ns, self.token_ns = self.prefill.latency_ns, best.token_ns
        self.tokens_per_second = shape.batch * 1e9 / max(self.token_ns, 1)
        self.device_map = None if best.devices is None else _device_map(planner, best.devices)

    @cached_property
    def max_batch(self) -> int:
        """The most sequences of this length that fit."""
        return limits.largest(self._planner, self._shape, "batch")

    @cached_property
    def max_length(self) -> int:
        """The most tokens in a sequence that fit, by a longer prompt, up to the model's limit."""
        return limits.largest(self._planner, self._shape, "prompt") + self._shape.generate

    def summary(self) -> str:
        return report.summarize(self._view())

    def write_report(self, path: StrPath) -> None:
        """An offline page, with speed and memory against batch and length."""
        shape = self._shape
        batches = [shape._replace(batch=size) for size in _spread(1, self.max_batch)]
        lengths = _spread(shape.generate + 1, self.max_length)
        prompts = [shape._replace(prompt=length - shape.generate) for length in lengths]
        by_batch, by_length = (
            [point for other in shapes if (point := self._point(other))]
            for shapes in (batches, prompts)
        )
        report.page(self._view(), by_batch, by_length).write(path)

    def _point(self, shape: RequestShape) -> report.Point | None:
        planner = self._planner
        if not shape.can_be_recorded() or planner.workload.probe(self._shape, shape) is None:
            return None
        if (found := planner.best(shape)) is None:
            return None
        rate, peak = shape.batch * 1e9 / max(found.token_ns, 1), int(np.sum(found.memory))
        return report.Point(shape.batch, shape.prompt + shape.generate, rate, peak)

    def _view(self) -> report.GenerationView:
        workload, cluster, may_shard = self._planner
        model, name = workload.model, workload.model.config.name_or_path
        options = [repr(name) if name else "name", f"dtype={model.dtype}"]
        if workload.quantization:
            options.append(f"quantization_config={_LOADERS[workload.quantization]}")
        call = f"from_pretrained({', '.join(options)}, device_map={self.device_map!r})"
        loading = [f"{type(model).__name__}.{call}"]
        if self.device_map is None:
            loading = exports.loading(model, self.decode, options)
        sources = [plan.time_source for plan in (self.prefill, self.decode)]
        longest = self.max_length - self._shape.generate + workload.added(self._shape)
        memory = zip(cluster._hardware.devices, self._best.memory, strict=True)
        return report.GenerationView(
            name=name or type(model).__name__,
            load=self._shape,
            runtime=workload.runtime,
            figures=self._figures(),
            devices=[(spec, own.weights, own.kv_cache, own.activations) for spec, own in memory],
            is_at_limit=longest == models.length_limit(model),
            is_quantized=bool(
                workload.quantization or getattr(model.config, "quantization_config", None)
            ),
            time_source="inferred" if "inferred" in sources else sources[1],
            time_error=max(self.prefill.time_error, self.decode.time_error),
            loading=loading,
            may_shard=may_shard,
            sharding=self.decode._sharding,
        )

    def _figures(self) -> dict[str, Any]:
        return {
            "weight_bytes": self.weight_bytes,
            "cache_bytes": self.cache_bytes,
            "first_token_ns": self.first_token_ns,
            "token_ns": self.token_ns,
            "tokens_per_second": self.tokens_per_second,
            "max_batch": self.max_batch,
            "max_length": self.max_length,
            "device_map": self.device_map,
            "peak_bytes": self.peak_bytes.tolist(),
            "memory": self.memory,
        }

    def __repr__(self) -> str:
        return f"<Generation: {self.tokens_per_second:,.1f} tokens/s>"


def _device_map(planner: Planner, devices: list[int]) -> dict[str, int | str]:
    names: list[int | str] = [
        device.id if device.type == "gpu" else "cpu" if device.type == "cpu" else str(device)
        for device in planner.cluster.devices
    ]
    modules, block_of = planner.workload.place_of_module.items(), planner.workload.block_of
    mapping = {path: names[devices[block_of[place]]] for path, place in modules}
    return mapping if len(set(mapping.values())) > 1 else {"": names[devices[0]]}


def _spread(least: int, most: int) -> list[int]:
    return sorted({*np.geomspace(min(least, most), most, 5).round().astype(int).tolist()})
