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
from tensorlogic.pytorch.generation import models, placing
from tensorlogic.pytorch.generation.serving import Load, Serving
from tensorlogic.pytorch.generation.weights import weight_sizes
from tensorlogic.pytorch.weightless import MOST_ELEMENTS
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
) -> "Generation":
    """Whether a Transformers model fits, how fast it generates, and how to load it.

    `model` is `hf://owner/repo`, a folder, a config or a model. Only the config is read. `batch`
    sequences each have `prompt` tokens, and get `generate` more. `quantization` is `int8`, `fp8`,
    `int4` or `nf4`; it and `dtype` are by default as the config says. `runtime` is `eager` for
    `generate()`, or `compiled` for CUDA graphs or a serving engine.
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
    if (places := serving.place(load)) is None:
        raise DoesNotFitError(_why_not(serving, load))
    if not load.can_be_rehearsed():
        raise GraphError(f"At most {MOST_ELEMENTS:,} tokens can be planned. Give a smaller batch.")
    return Generation(serving, load, places, quantization and quantization.lower())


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
        if batch := serving.max_batch(load):
            ways.append(f"a batch of {batch:,}")
        if length := serving.max_length(load):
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
        self, serving: Serving, load: Load, places: list[int], quantization: str | None
    ) -> None:
        self._serving, self._load, self._quantization = serving, load, quantization
        needs, devices = serving.needs(load), serving.cluster.devices
        self._memory = [needs.on(np.equal(places, at)) for at in range(len(devices))]
        self.weight_bytes = int(needs.weights.sum())
        # Of all sequences, at their full length.
        self.cache_bytes = round(
            serving.phases(load).last_step.cached.total() * serving.cache_scale
        )
        # Per device, over the whole of `generate()`.
        self.peak_bytes = frozen(np.sum(self._memory, axis=1))
        # `decode` is the last step, with the cache at its largest.
        prefill, first_step, last_step = serving.plans(load, places)
        self.prefill, self.decode = prefill, last_step
        self.first_token_ns = self.prefill.latency_ns
        self.token_ns = (first_step.latency_ns + self.decode.latency_ns) // 2
        self.tokens_per_second = load.batch * 1e9 / max(self.token_ns, 1)
        names = [
            device.id if device.type == "gpu" else "cpu" if device.type == "cpu" else str(device)
            for device in devices
        ]
        mapping = {
            unit: names[places[serving.group_of[place]]]
            for unit, place in serving.place_of_unit.items()
        }
        self.device_map = mapping if len(set(mapping.values())) > 1 else {"": names[places[0]]}

    @cached_property
    def max_batch(self) -> int:
        """The most sequences of this length that fit."""
        return self._serving.max_batch(self._load)

    @cached_property
    def max_length(self) -> int:
        """The most tokens in a sequence that fit, by a longer prompt, up to the model's limit."""
        return self._serving.max_length(self._load)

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
        if (
            not load.can_be_rehearsed()
            or serving.probe(self._load, load) is None
            or (places := serving.place(load)) is None
        ):
            return None
        other = Generation(serving, load, places, None)
        return report.Point(
            load.batch,
            load.prompt + load.generate,
            other.tokens_per_second,
            int(other.peak_bytes.sum()),
        )

    def _view(self) -> report.GenerationView:
        model, specs = self._serving.model, self._serving.cluster._hardware.devices
        name = model.config.name_or_path
        options = [repr(name) if name else "name", f"dtype={model.dtype}"]
        if self._quantization:
            options.append(f"quantization_config={_LOADERS[self._quantization]}")
        options.append(f"device_map={self.device_map!r}")
        sources = [plan.time_source for plan in (self.prefill, self.decode)]
        return report.GenerationView(
            name=name or type(model).__name__,
            load=self._load,
            runtime=self._serving.runtime,
            figures=self._figures(),
            devices=[(spec, *memory) for spec, memory in zip(specs, self._memory, strict=True)],
            is_at_limit=self.max_length - self._load.generate + self._serving.added(self._load)
            == models.length_limit(model),
            is_quantized=bool(
                self._quantization or getattr(model.config, "quantization_config", None)
            ),
            time_source="inferred" if "inferred" in sources else sources[1],
            time_error=max(self.prefill.time_error, self.decode.time_error),
            loading=f"{type(model).__name__}.from_pretrained({', '.join(options)})",
        )

    def _figures(self) -> dict[str, Any]:
        names = "weight_bytes cache_bytes first_token_ns token_ns tokens_per_second"
        names += " max_batch max_length device_map"
        return {name: getattr(self, name) for name in names.split()} | {
            "peak_bytes": self.peak_bytes.tolist()
        }

    def __repr__(self) -> str:
        return f"<Generation: {self.tokens_per_second:,.1f} tokens/s>"


def _spread(least: int, most: int) -> list[int]:
    return sorted({*np.geomspace(min(least, most), most, 5).round().astype(int).tolist()})
