"""Transformers' `from_pretrained` and `generate()`: what they hold on these cards, and the code.

The rules are those of Transformers' quantizers, caches and tensor-parallel plans. Weights are
sized as they are after the first `generate()`.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from tensorlogic import _text as text
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.errors import GraphError
from tensorlogic.llm import models, quantization, weights
from tensorlogic.llm.engines import Deployment, MemoryUse, Shortfall, cards, tp_plans
from tensorlogic.llm.recorded.holding import CacheFormat, Holding, QuantizedMatmul
from tensorlogic.llm.recorded.limits import Limits
from tensorlogic.llm.recorded.planner import Candidate, Planner
from tensorlogic.llm.recorded.recording import MOST_TOKENS, Recording
from tensorlogic.llm.recorded.workload import GenerationWorkload
from tensorlogic.llm.request import CACHE_BITS, Request, RequestShape
from tensorlogic.llm.weights import Matrix, Packed
from tensorlogic.pytorch.attention import Backend

# Fitted to published runs, which docs/accuracy.md lists with the errors.
_NF4 = QuantizedMatmul(dispatches=3, dequantizing=2.8)
_INT8 = QuantizedMatmul(dispatches=25, has_wide_result=True)
_GPTQ = QuantizedMatmul(dispatches=2)
_FP8 = QuantizedMatmul(dispatches=12)
_ERROR, _QUANTIZED_ERROR, _OTHER_HOST_ERROR = "4%", "7% to 19%", "86%"
_USE_VLLM = "Plan it for vLLM, with the compiled runtime."
# The capabilities at which a card gains MXFP4, bfloat16, FP8 and FBGEMM's kernels.
_GAINS = [(7, 5), (8, 0), (8, 9), (9, 0)]


class Loader(NamedTuple):
    """What `from_pretrained` makes of the quantized weights."""

    packed: Mapping[str, Packed] = {}
    matmul: QuantizedMatmul = QuantizedMatmul()
    # The code of its `quantization_config`, and what must be installed for it.
    config: str | None = None
    packages: Sequence[str] = ()
    # The type that it insists on.
    dtype: torch.dtype | None = None
    note: str | None = None
    # Why it cannot load them. The weights are then sized as a checkpoint would store them.
    obstacle: str | None = None


def _stored(request: Request, specs: list[DeviceSpec]) -> Loader:
    checkpoint = request.checkpoint
    if checkpoint.quantization is None:
        return Loader()
    method, packed = checkpoint.quantization.method, checkpoint.packed
    experts = {matrix.name for matrix in checkpoint.matrices if matrix.experts} & packed.keys()
    is_cpu = Backend.of(specs).is_cpu

    def unpacking(config_class: str, why: str) -> Loader:
        note = f"Transformers unpacks this checkpoint's weights, as {why}."
        packages = ["compressed-tensors"] if method == "compressed-tensors" else []
        return Loader(config=f"{config_class}(dequantize=True)", packages=packages, note=note)

    if method == "bitsandbytes":
        is_4bit = checkpoint.quantization.config.get("load_in_4bit")
        return Loader(packed, _NF4 if is_4bit else _INT8, packages=["bitsandbytes"])
    if method in ("fp8", "mxfp8") and "quantized_layers" not in checkpoint.quantization.config:
        if all(map(cards.runs_fp8, specs)):
            return Loader(packed, _FP8, packages=["kernels"])
        return unpacking("FineGrainedFP8Config", "it needs compute capability 8.9 for FP8")
    if method == "mxfp4":
        if is_cpu or any(spec.is_older_than(7, 5) for spec in specs):
            return unpacking("Mxfp4Config", "it needs a card of compute capability 7.5 for MXFP4")
        return Loader(packed, _GPTQ, packages=["kernels", "triton"])
    if method == "compressed-tensors":
        linear = {name: own for name, own in packed.items() if name not in experts}
        if {own.format for own in linear.values()} == {"fp8"} and all(map(cards.runs_fp8, specs)):
            config = "CompressedTensorsConfig(use_optimized_inference=True)"
            return Loader(linear, _GPTQ, config, ["compressed-tensors"])
        return unpacking("CompressedTensorsConfig", "it has no kernels for them here")
    if method == "fbgemm_fp8" and not is_cpu and not any(s.is_older_than(9, 0) for s in specs):
        return Loader(packed, _GPTQ, packages=["fbgemm-gpu-genai"], dtype=torch.bfloat16)
    if method in ("awq", "gptq") and not experts:
        # AWQ's kernels for cards take only float16.
        dtype = torch.float16 if method == "awq" and not is_cpu else None
        return Loader(packed, _GPTQ, packages=["gptqmodel", "optimum"], dtype=dtype)
    what = "experts" if method in ("awq", "gptq") else "weights"
    obstacle = f"Transformers is not known to load {what} quantized by {method} on these devices."
    return Loader(packed, obstacle=f"{obstacle} {_USE_VLLM}")


def _asked(request: Request, specs: list[DeviceSpec], dtype: torch.dtype) -> Loader:
    name, checkpoint = request.quantization or "", request.checkpoint
    packing, matrices = quantization.BY_NAME[name], checkpoint.matrices
    kept = checkpoint.model(dtype)._keep_in_fp32_modules

    def is_spared(matrix: Matrix) -> bool:
        return matrix.is_head or any(f".{own}." in f".{matrix.name}" for own in kept or ())

    if checkpoint.quantization is not None:
        obstacle = "Transformers cannot quantize a quantized checkpoint. Give the unquantized one."
    elif name in ("int8", "nf4"):
        config = "load_in_8bit=True"
        if name == "nf4":
            config = f"load_in_4bit=True, bnb_4bit_quant_type='nf4', bnb_4bit_compute_dtype={dtype}"
        linear = [matrix for matrix in matrices if not (matrix.experts or is_spared(matrix))]
        has_experts = any(matrix.experts for matrix in matrices)
        return Loader(
            quantization.pack(linear, lambda _: packing),
            _NF4 if name == "nf4" else _INT8,
            f"BitsAndBytesConfig({config})",
            ["bitsandbytes"],
            note="bitsandbytes leaves the experts unquantized." if has_experts else None,
        )
    elif name == "fp8" and all(map(cards.runs_fp8, specs)):
        whole = [m for m in matrices if m.outputs % 128 == m.inputs % 128 == 0 and not is_spared(m)]
        packed = quantization.pack(whole, lambda _: packing)
        return Loader(packed, _FP8, "FineGrainedFP8Config()", ["kernels"])
    else:
        obstacle = {
            "fp8": f"Transformers needs compute capability 8.9 for FP8. Use int8, or an FP8 "
            f"checkpoint with vLLM. {_USE_VLLM}",
            "int4": "Transformers cannot make int4 as it loads. Use an AWQ or GPTQ checkpoint, "
            "or the quantization nf4.",
            "nvfp4": f"This needs an NVFP4 checkpoint, such as ModelOpt makes. {_USE_VLLM}",
        }[name]
    in_layers = [matrix for matrix in matrices if matrix.in_layer]
    return Loader(quantization.pack(in_layers, lambda _: packing), obstacle=obstacle)


class Cache(NamedTuple):
    format: CacheFormat = CacheFormat()
    # The `cache_config` of a quantized one.
    config: dict[str, Any] | None = None
    obstacle: str | None = None


def _cache(model: Any, asked: str | None) -> Cache:
    """A quantized cache is unpacked for each layer in every step, by way of float32."""
    own = models.type_name(model.dtype)
    if asked in (None, own):
        return Cache()
    bits, config = CACHE_BITS[asked or own], model.config.get_text_config(decoder=True)
    ideal = CacheFormat(bits / CACHE_BITS[own])
    kinds = set(getattr(config, "layer_types", None) or ["full_attention"])
    if getattr(config, "layer_types", None) is None and getattr(config, "sliding_window", None):
        kinds = {"sliding_attention"}
    is_plain = kinds == {"full_attention"} and model._supports_default_dynamic_cache()
    if bits > 8 or model.config.is_encoder_decoder or not is_plain:
        return Cache(
            ideal, obstacle=f"Transformers has no {asked} KV cache for this model. {_USE_VLLM}"
        )
    widening = 32 / CACHE_BITS[own]
    quantized = ideal._replace(traffic=4 * widening, workspace=0.5 + widening)
    if asked != "fp8":
        # Each group of 64 has a scale and a zero point.
        sized = quantized._replace(size=ideal.size + 2 / 64, unquantized_tokens=128)
        return Cache(sized, {"backend": "hqq", "nbits": bits})
    return Cache(quantized, {"backend": "fp8"})


class Setup:
    """The engine on some cards of one machine, of which the least capable decides."""

    def __init__(self, request: Request, positions: list[int]) -> None:
        checkpoint, every = request.checkpoint, request.cluster._hardware.devices
        self.request, specs = request, [every[at] for at in positions]
        dtype, backend = request.dtype or checkpoint.dtype, Backend.of(specs)
        if request.dtype is None and dtype == torch.bfloat16 and backend.is_before_ampere:
            dtype = models.without_bfloat16(checkpoint.model(dtype))
        is_as_stored = {own.format for own in checkpoint.packed.values()} == {request.quantization}
        self.loader = _stored(request, specs)
        if request.quantization and not is_as_stored:
            self.loader = _asked(request, specs, dtype)
        self.model = model = checkpoint.model(self.loader.dtype or dtype)
        self.cache, self.beams = _cache(model, request.cache_dtype), checkpoint.sequences_per_prompt
        self.obstacle = self.loader.obstacle or self.cache.obstacle

        format, plain = self.cache.format, weights.plain_sizes(model)
        # Beam search copies the KV cache in every step, to reorder it.
        format = format._replace(traffic=format.traffic + (2 if self.beams > 1 else 0))
        sizes = plain | {name: own.nbytes for name, own in self.loader.packed.items()}
        packed = {name: plain[name] for name in self.loader.packed}
        if (key := (model.dtype, backend)) not in request.recordings:
            request.recordings[key] = Recording(model, backend, self.beams)
        workload = GenerationWorkload(
            request.recordings[key], Holding(sizes, packed, self.loader.matmul, format)
        )
        # Quantized weights are neither offloaded nor cut.
        is_plain = not packed or self.obstacle is not None
        host = cards.host_beside(every, specs[0]) if not packed else None
        may_shard = request.shard and is_plain
        sharding = (
            tp_plans.sharding(model, dict(zip(positions, specs, strict=True)))
            if may_shard
            else None
        )
        self.planner = Planner(workload, request.cluster, positions, host, sharding)

    def traits(self) -> tuple[object, ...]:
        """Setups with equal traits differ only in their cards."""
        return self.planner.workload.recording, self.loader.config, self.obstacle

    def deployment(self, shape: RequestShape, found: Candidate) -> Deployment:
        workload, (prefill, first_step, last_step) = self.planner.workload, found.plans
        cached = workload.recording.phases(shape).last_step.cached.total()
        device_map = None if found.devices is None else self._device_map(found.devices)
        return Deployment(
            prefill,
            last_step,
            first_token_ns=prefill.latency_ns,
            token_ns=(first_step.latency_ns + last_step.latency_ns) // 2,
            memory=found.memory,
            weight_bytes=int(workload.block_sizes(shape).weights.sum()),
            cache_bytes=round(cached * workload.holding.cache.scale(shape)),
            dtype=weights.described(self.model.dtype, self.loader.packed),
            device_map=device_map,
            launch=None if self.obstacle else self._launch(found, device_map),
            notes=[note for note in self._notes(found) if note],
        )

    def _device_map(self, devices: list[int]) -> dict[str, int | str]:
        recording, every = self.planner.workload.recording, self.request.cluster._hardware.devices
        names = {at: cards.torch_name(every, every[at]) for at in devices}
        places = recording.place_of_module.items()
        mapping = {path: names[devices[recording.block_of[place]]] for path, place in places}
        return mapping if len(set(mapping.values())) > 1 else {"": names[devices[0]]}

    def _notes(self, found: Candidate) -> Iterator[str | None]:
        request, dtype = self.request, self.model.dtype
        yield self.obstacle
        yield self.loader.note
        if dtype != (request.dtype or request.checkpoint.dtype):
            yield (
                f"It runs in {models.type_name(dtype)}, "
                "as these cards or kernels lack the checkpoint's type."
            )
        if found.offloaded:
            nbytes = self.planner.workload.block_sizes(request.shape).weights[1:][: found.offloaded]
            yield (
                f"{text.size(nbytes.sum())} of weights do not fit on the cards. They are offloaded "
                "to the CPU, and the times include copying them back for every token."
            )
        if models.reads_images(self.model):
            yield (
                "Only text was planned. The vision tower's weights count, "
                "but images take more time and memory."
            )
        if self.beams > 1:
            yield (
                f"Each prompt has {self.beams} sequences, "
                "as the checkpoint's num_beams or num_return_sequences asks."
            )
        if found.devices is None and tp_plans.shares_experts(self.model):
            yield "Each card holds some of the experts whole. They are timed as slices of them all."
        if request.shard and found.devices is not None:
            yield "Do not shard: Transformers has no tensor-parallel plan here that ends sooner."
        error = _QUANTIZED_ERROR if self.loader.packed else _ERROR
        yield (
            f"Times are predicted for Transformers' generate(). The median error is {error} on "
            f"the published runs that they were fitted to, but {_OTHER_HOST_ERROR} on a faster "
            "host, as a small batch mostly waits for Python. "
            "For vLLM, plan for the compiled runtime."
        )

    def _launch(self, found: Candidate, device_map: dict[str, int | str] | None) -> str:
        checkpoint, loader, every = (
            self.request.checkpoint,
            self.loader,
            self.request.cluster._hardware.devices,
        )
        used = [every[at] for at, own in enumerate(found.memory) if any(own)]
        packages = [*loader.packages, *(["hqq"] if (self.cache.config or {}).get("nbits") else [])]
        names, lines, header = [checkpoint.model_class.__name__], [], []
        arguments = [repr(checkpoint.name or "path/to/model")]
        if not checkpoint.model_class.__module__.startswith("transformers."):
            names, arguments = ["AutoModelForCausalLM"], [*arguments, "trust_remote_code=True"]
        arguments += [f"revision={checkpoint.revision!r}"] if checkpoint.revision else []
        arguments.append(f"dtype={self.model.dtype}")
        loading = f"{names[0]}.from_pretrained"
        if loader.config:
            names.append(loader.config.partition("(")[0])
            lines.append(f"quantization = {loader.config}")
            arguments.append("quantization_config=quantization")
        imports = ["import torch", f"from transformers import {', '.join(sorted(names))}"]
        if "triton" in packages:
            # Without these, Transformers would quietly unpack the weights.
            imports[:0] = ["import kernels", "import triton"]
        if device_map is None:
            selection = cards.selection(self.request.cluster, used)
            header.append(f"# Run with: {selection}torchrun --nproc-per-node {len(used)} script.py")
            imports.append("from transformers.distributed import DistributedConfig")
            experts = f", ep_size={len(used)}" if tp_plans.shares_experts(self.model) else ""
            config = f"DistributedConfig(tp_size={len(used)}, tp_plan='auto'{experts})"
            call = f"(\n    {loading}({', '.join(arguments)}, distributed_config={config})\n)"
        else:
            first = next(iter(device_map.values()))
            # Quantizers ask the current card what it can run.
            lines[:0] = (
                [f"torch.cuda.set_device({first})"] if isinstance(first, int) and first else []
            )
            lines += _assignments(device_map)
            call = f"{loading}({', '.join(arguments)}, device_map=device_map)"
        header.insert(0, f"# pip install {' '.join(['accelerate', *packages])}")
        settings = [
            f"model.generation_config.{key} = {own!r}" for key, own in self._settings().items()
        ]
        return "\n".join([*header, *imports, "", *lines, f"model = {call}", *settings])

    def _settings(self) -> dict[str, Any]:
        """Those of `generate()` on which the plan rests, where the checkpoint may have others."""
        stored, settings = self.request.checkpoint.generation, dict[str, Any]()
        text_config = self.model.config.get_text_config(decoder=True)
        if False in (stored.get("use_cache"), getattr(text_config, "use_cache", None)):
            settings["use_cache"] = True
        if (stored.get("num_beams") or 1) > 1:
            settings["num_beams"] = stored["num_beams"]
        if self.cache.config:
            return settings | {
                "cache_implementation": "quantized",
                "cache_config": self.cache.config,
            }
        return settings | (
            {"cache_implementation": None} if stored.get("cache_implementation") else {}
        )


def _assignments(device_map: Mapping[str, int | str]) -> list[str]:
    """Code that makes the map, with a line for each run of layers on one device."""
    parted = [(*path.rpartition(".")[::2], device) for path, device in device_map.items()]
    others = {
        path: device
        for path, device in device_map.items()
        if not path.rpartition(".")[2].isdecimal()
    }
    lines = [f"device_map = {others!r}"]
    layers = [layer for layer in parted if layer[1].isdecimal()]
    for (prefix, device), run in groupby(layers, key=lambda layer: layer[::2]):
        numbers = [int(layer[1]) for layer in run]
        key = f"{prefix + '.'!r} + str(i)"
        lines.append(
            f"device_map |= {{{key}: {device!r} for i in range({numbers[0]}, {numbers[-1] + 1})}}"
        )
    return lines


class Transformers:
    """One process, or one for each card under `torchrun`, on one machine."""

    QUANTIZATIONS: Sequence[str] = ("int8", "nf4")

    def __init__(self, request: Request) -> None:
        self._request, self._setups = request, list[Setup]()
        batch, prompt, generate = request.shape
        tokens = batch * request.checkpoint.sequences_per_prompt * (prompt + generate)
        if tokens > MOST_TOKENS:
            raise GraphError(
                f"That is {tokens:,} tokens in all, and the limit is {MOST_TOKENS:,}. "
                "Give a smaller batch or a shorter prompt."
            )
        for machine in cards.machines(request.cluster._hardware.devices):
            # Leaving out the older cards may gain a type or a kernel.
            ages = {
                at: sum(spec.is_older_than(*gain) for gain in _GAINS)
                for at, spec in machine.items()
            }
            setups = [
                Setup(request, [at for at in machine if ages[at] <= age])
                for age in sorted({*ages.values()})
            ]
            self._setups += {setup.traits(): setup for setup in setups}.values()
        self._setups = [own for own in self._setups if not own.obstacle] or self._setups
        self._found: dict[RequestShape, tuple[Setup, Candidate] | None] = {}

    def _best(self, shape: RequestShape) -> tuple[Setup, Candidate] | None:
        if shape not in self._found:
            best = None
            for setup in self._setups:
                if setup.planner.workload.probe(self._request.shape, shape) is None:
                    continue
                found = setup.planner.best(shape)
                best = (setup, found) if found and (best is None or found.beats(best[1])) else best
            self._found[shape] = best
        return self._found[shape]

    def deploy(self, shape: RequestShape) -> Deployment | None:
        recording = self._setups[0].planner.workload.recording
        if shape == self._request.shape:
            # If the model cannot be recorded, this says why.
            recording.phases(shape)
        best = self._best(shape) if recording.can_record(shape) else None
        return best and best[0].deployment(shape, best[1])

    def largest(self, field: str) -> int:
        return max(
            Limits(own.planner, self._request.shape, field).largest() for own in self._setups
        )

    def largest_as_deployed(self, field: str) -> int:
        best = self._best(self._request.shape)
        return Limits(best[0].planner, self._request.shape, field).as_placed(best[1]) if best else 0

    def shortfall(self) -> Shortfall:
        request, every = self._request, self._request.cluster._hardware.devices
        setup = max(self._setups, key=lambda own: cards.capacity(every, own.planner.devices))
        planner, cluster = setup.planner, request.cluster._native
        sizes = planner.workload.block_sizes(request.shape)
        memory = planner.memory(sizes)
        short, needs, roomiest, more = memory.shortfall(cluster)
        notes = [setup.loader.note] if setup.loader.note else []
        if needs != memory.total():
            total = MemoryUse(*memory.total()).spelled()
            notes.insert(
                0, f"That is with the other devices filled first. In all it takes {total}."
            )
        if request.shard:
            notes.append("No tensor-parallel plan of Transformers fits either.")
        if setup.loader.packed and cards.host_beside(every, every[short]) is not None:
            notes.append("Quantized weights are not offloaded to the CPU.")
        if any(spec.machine for spec in every):
            notes.append(f"Transformers is planned on one machine only. {_USE_VLLM}")
        alone = planner.memory(sizes.weights_only())
        weights_fit = alone.fits_in_total(cluster) or alone.fewest_offloaded(cluster) is not None
        capacity = every[short].capacity_bytes
        return Shortfall(short, MemoryUse(*needs), capacity, roomiest, more, weights_fit, notes)
