"""`plan_generation`, and its answer."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from tensorlogic import _text as text
from tensorlogic._files import StrPath
from tensorlogic._numbers import amount, frozen
from tensorlogic.devices import Cluster, Devices
from tensorlogic.errors import DoesNotFitError, GraphError, PlacementError
from tensorlogic.llm import exports, models, placing
from tensorlogic.llm.sharded import sharded
from tensorlogic.llm.weights import weight_sizes
from tensorlogic.llm.workload import Candidate, GenerationWorkload, RequestShape
from tensorlogic.planning.view import sharding_of
from tensorlogic.report import generation as report

_CACHE_BITS = {"int8": 8, "fp8": 8, "float8": 8, "int4": 4}
# As for any plan, a gain of less than this is no reason for a harder one.
_TIED = 1.02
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
    load = RequestShape(*(amount(count, name) for name, count in counts.items()))
    if 0 in load:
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
        built, cluster, runtime.lower(), quantization, bits / _bits(built.dtype) if bits else 1
    )
    _check_length(workload, load)
    candidate = workload.by_layers(load)
    if shard and (divided := sharded(workload, load)):
        is_sooner = candidate is None or divided.total_ns(load) * _TIED < candidate.total_ns(load)
        candidate = divided if is_sooner else candidate
    if candidate is None:
        raise DoesNotFitError(_why_not(workload, load))
    return Generation(workload, load, candidate, quantization and quantization.lower(), bool(shard))


def _bits(dtype: object) -> int:
    try:
        return 8 * models.float_type(dtype).itemsize
    except GraphError:
        raise GraphError(
            f"cache_dtype must be float32, float16, bfloat16, fp8, int8 or int4, not {dtype!r}."
        ) from None


def _check_length(workload: GenerationWorkload, load: RequestShape) -> None:
    limit, length = (
        models.length_limit(workload.model),
        max(load.prompt + workload.added(load), load.generate),
    )
    if limit and length > limit:
        raise GraphError(
            f"A prompt of {load.prompt:,} tokens and {load.generate:,} more go past the model's "
            f"limit of {limit:,}. Give a shorter prompt, or generate fewer."
        )


def _why_not(workload: GenerationWorkload, load: RequestShape) -> str:
    """What fills the devices, and each least change that would fit."""
    needs, ways = workload.needs(load), []
    if workload.fits(needs._replace(caches=0 * needs.caches, working=0 * needs.working)):
        if batch := workload.max_batch(load, workload.fits):
            ways.append(f"a batch of {batch:,}")
        if length := workload.max_length(load, workload.fits):
            ways.append(
                f"a length of {length:,} tokens, which is a prompt of {length - load.generate:,}"
            )
    for name in ("int8", "int4"):
        sizes = weight_sizes(workload.model, workload.layout.layers, name)
        if workload.fits(needs._replace(weights=workload.weights(sizes))):
            ways.append(f"quantization to {name}")
            break
    roomiest = workload.cluster._hardware.devices[workload.line[int(np.argmax(workload.rooms))]]
    if places := placing.fill(needs, workload.rooms + [max(workload.rooms)] * len(needs.weights)):
        ways.append(
            f"{max(1, places[-1] + 1 - len(workload.rooms))} more "
            f"{roomiest.preset or roomiest.type}"
        )
    weights, cache, activations = map(text.size, needs.on(slice(None)))
    return "\n".join(
        [
            f"It does not fit. It needs {weights} of weights, {cache} of cache and {activations} "
            f"of activations, and the devices offer {text.size(int(sum(workload.rooms)))}.",
            "Any one of these would fit:"
            if ways
            else "No single change would fit: use larger devices.",
            *(f"  {way}" for way in ways),
        ]
    )


class Generation:
    """What `plan_generation` predicts. Times are nanoseconds and sizes are bytes."""

    def __init__(
        self,
        workload: GenerationWorkload,
        load: RequestShape,
        candidate: Candidate,
        quantization: str | None,
        may_shard: bool,
    ) -> None:
        self._workload, self._load, self._candidate = workload, load, candidate
        self._quantization, self._may_shard = quantization, may_shard
        self.weight_bytes = int(workload.needs(load).weights.sum())
        # Of all sequences, at their full length.
        self.cache_bytes = round(
            workload.phases(load).last_step.cached.total() * workload.cache_scale
        )
        # Per device, over the whole of `generate()`.
        self.peak_bytes = frozen(np.sum(candidate.memory, axis=1))
        # `decode` is the last step, with the cache at its largest.
        self.prefill, self.decode = candidate.plans[0], candidate.plans[-1]
        self.first_token_ns, self.token_ns = self.prefill.latency_ns, candidate.token_ns
        self.tokens_per_second = load.batch * 1e9 / max(self.token_ns, 1)
        self.device_map = (
            None if candidate.places is None else _device_map(workload, candidate.places)
        )

    @cached_property
    def max_batch(self) -> int:
        """The most sequences of this length that fit."""
        return self._workload.max_batch(self._load, self._candidate.fits)

    @cached_property
    def max_length(self) -> int:
        """The most tokens in a sequence that fit, by a longer prompt, up to the model's limit."""
        return self._workload.max_length(self._load, self._candidate.fits)

    def summary(self) -> str:
        return report.summarize(self._view())

    def write_report(self, path: StrPath) -> None:
        """An offline page, with speed and memory against batch and length."""
        load = self._load
        batches = [load._replace(batch=size) for size in _spread(1, self.max_batch)]
        lengths = _spread(load.generate + 1, self.max_length)
        prompts = [load._replace(prompt=length - load.generate) for length in lengths]
        by_batch, by_length = (
            [point for other in loads if (point := self._point(other))]
            for loads in (batches, prompts)
        )
        report.page(self._view(), by_batch, by_length).write(path)

    def _point(self, load: RequestShape) -> report.Point | None:
        workload = self._workload
        if not load.can_be_recorded() or workload.probe(self._load, load) is None:
            return None
        candidate = sharded(workload, load) if self.device_map is None else workload.by_layers(load)
        if candidate is None:
            return None
        rate, peak = load.batch * 1e9 / max(candidate.token_ns, 1), int(np.sum(candidate.memory))
        return report.Point(load.batch, load.prompt + load.generate, rate, peak)

    def _view(self) -> report.GenerationView:
        model, specs = self._workload.model, self._workload.cluster._hardware.devices
        name = model.config.name_or_path
        options = [repr(name) if name else "name", f"dtype={model.dtype}"]
        if self._quantization:
            options.append(f"quantization_config={_LOADERS[self._quantization]}")
        call = f"from_pretrained({', '.join(options)}, device_map={self.device_map!r})"
        loading = [f"{type(model).__name__}.{call}"]
        if self.device_map is None:
            loading = exports.loading(model, self.decode, options)
        sources = [plan.time_source for plan in (self.prefill, self.decode)]
        return report.GenerationView(
            name=name or type(model).__name__,
            load=self._load,
            runtime=self._workload.runtime,
            figures=self._figures(),
            devices=[
                (spec, *memory) for spec, memory in zip(specs, self._candidate.memory, strict=True)
            ],
            is_at_limit=self.max_length - self._load.generate + self._workload.added(self._load)
            == models.length_limit(model),
            is_quantized=bool(
                self._quantization or getattr(model.config, "quantization_config", None)
            ),
            time_source="inferred" if "inferred" in sources else sources[1],
            time_error=max(self.prefill.time_error, self.decode.time_error),
            loading=loading,
            may_shard=self._may_shard,
            sharding=sharding_of(self.decode),
        )

    def _figures(self) -> dict[str, Any]:
        names = "weight_bytes cache_bytes first_token_ns token_ns tokens_per_second"
        names += " max_batch max_length device_map"
        return {name: getattr(self, name) for name in names.split()} | {
            "peak_bytes": self.peak_bytes.tolist()
        }

    def __repr__(self) -> str:
        return f"<Generation: {self.tokens_per_second:,.1f} tokens/s>"


def _device_map(workload: GenerationWorkload, places: list[int]) -> dict[str, int | str]:
    names: list[int | str] = [
        device.id if device.type == "gpu" else "cpu" if device.type == "cpu" else str(device)
        for device in workload.cluster.devices
    ]
    units = workload.place_of_unit.items()
    mapping = {unit: names[places[workload.group_of[place]]] for unit, place in units}
    return mapping if len(set(mapping.values())) > 1 else {"": names[places[0]]}


def _spread(least: int, most: int) -> list[int]:
    return sorted({*np.geomspace(min(least, most), most, 5).round().astype(int).tolist()})
