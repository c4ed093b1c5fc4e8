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
from tensorlogic.llm.workload import Load, Served, Serving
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
    load = Load(*(amount(count, name) for name, count in counts.items()))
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
    serving = Serving(
        built, cluster, runtime.lower(), quantization, bits / _bits(built.dtype) if bits else 1
    )
    _check_length(serving, load)
    served = serving.by_layers(load)
    if shard and (divided := sharded(serving, load)):
        is_sooner = served is None or divided.total_ns(load) * _TIED < served.total_ns(load)
        served = divided if is_sooner else served
    if served is None:
        raise DoesNotFitError(_why_not(serving, load))
    return Generation(serving, load, served, quantization and quantization.lower(), bool(shard))


def _bits(dtype: object) -> int:
    try:
        return 8 * models.float_type(dtype).itemsize
    except GraphError:
        raise GraphError(
            f"cache_dtype must be float32, float16, bfloat16, fp8, int8 or int4, not {dtype!r}."
        ) from None


def _check_length(serving: Serving, load: Load) -> None:
    limit, length = (
        models.length_limit(serving.model),
        max(load.prompt + serving.added(load), load.generate),
    )
    if limit and length > limit:
        raise GraphError(
            f"A prompt of {load.prompt:,} tokens and {load.generate:,} more go past the model's "
            f"limit of {limit:,}. Give a shorter prompt, or generate fewer."
        )


def _why_not(serving: Serving, load: Load) -> str:
    """What fills the devices, and each least change that would fit."""
    needs, ways = serving.needs(load), []
    if serving.fits(needs._replace(caches=0 * needs.caches, working=0 * needs.working)):
        if batch := serving.max_batch(load, serving.fits):
            ways.append(f"a batch of {batch:,}")
        if length := serving.max_length(load, serving.fits):
            ways.append(
                f"a length of {length:,} tokens, which is a prompt of {length - load.generate:,}"
            )
    for name in ("int8", "int4"):
        sizes = weight_sizes(serving.model, serving.layout.layers, name)
        if serving.fits(needs._replace(weights=serving.weights(sizes))):
            ways.append(f"quantization to {name}")
            break
    roomiest = serving.cluster._hardware.devices[serving.line[int(np.argmax(serving.rooms))]]
    if places := placing.fill(needs, serving.rooms + [max(serving.rooms)] * len(needs.weights)):
        ways.append(
            f"{max(1, places[-1] + 1 - len(serving.rooms))} more {roomiest.preset or roomiest.type}"
        )
    weights, cache, activations = map(text.size, needs.on(slice(None)))
    return "\n".join(
        [
            f"It does not fit. It needs {weights} of weights, {cache} of cache and {activations} "
            f"of activations, and the devices offer {text.size(int(sum(serving.rooms)))}.",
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
        serving: Serving,
        load: Load,
        served: Served,
        quantization: str | None,
        may_shard: bool,
    ) -> None:
        self._serving, self._load, self._served = serving, load, served
        self._quantization, self._may_shard = quantization, may_shard
        self.weight_bytes = int(serving.needs(load).weights.sum())
        # Of all sequences, at their full length.
        self.cache_bytes = round(
            serving.phases(load).last_step.cached.total() * serving.cache_scale
        )
        # Per device, over the whole of `generate()`.
        self.peak_bytes = frozen(np.sum(served.memory, axis=1))
        # `decode` is the last step, with the cache at its largest.
        self.prefill, self.decode = served.plans[0], served.plans[-1]
        self.first_token_ns, self.token_ns = self.prefill.latency_ns, served.token_ns
        self.tokens_per_second = load.batch * 1e9 / max(self.token_ns, 1)
        self.device_map = None if served.places is None else _device_map(serving, served.places)

    @cached_property
    def max_batch(self) -> int:
        """The most sequences of this length that fit."""
        return self._serving.max_batch(self._load, self._served.fits)

    @cached_property
    def max_length(self) -> int:
        """The most tokens in a sequence that fit, by a longer prompt, up to the model's limit."""
        return self._serving.max_length(self._load, self._served.fits)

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

    def _point(self, load: Load) -> report.Point | None:
        serving = self._serving
        if not load.can_be_rehearsed() or serving.probe(self._load, load) is None:
            return None
        served = sharded(serving, load) if self.device_map is None else serving.by_layers(load)
        if served is None:
            return None
        rate, peak = load.batch * 1e9 / max(served.token_ns, 1), int(np.sum(served.memory))
        return report.Point(load.batch, load.prompt + load.generate, rate, peak)

    def _view(self) -> report.GenerationView:
        model, specs = self._serving.model, self._serving.cluster._hardware.devices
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
            runtime=self._serving.runtime,
            figures=self._figures(),
            devices=[
                (spec, *memory) for spec, memory in zip(specs, self._served.memory, strict=True)
            ],
            is_at_limit=self.max_length - self._load.generate + self._serving.added(self._load)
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


def _device_map(serving: Serving, places: list[int]) -> dict[str, int | str]:
    names: list[int | str] = [
        device.id if device.type == "gpu" else "cpu" if device.type == "cpu" else str(device)
        for device in serving.cluster.devices
    ]
    units = serving.place_of_unit.items()
    mapping = {unit: names[places[serving.group_of[place]]] for unit, place in units}
    return mapping if len(set(mapping.values())) > 1 else {"": names[places[0]]}


def _spread(least: int, most: int) -> list[int]:
    return sorted({*np.geomspace(min(least, most), most, 5).round().astype(int).tolist()})
