"""vLLM: what it loads on these cards, how it spends their memory, and the command that starts it.

Its KV cache gets what is left of a share of each card's memory. The command allows no more
sequences than that pool holds at their full length, so further users wait and none is preempted.
"""

import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from math import floor
from typing import Any, NamedTuple

import torch

from tensorlogic import _core
from tensorlogic._numbers import bisected
from tensorlogic.devices import Cluster
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.devices.presets import GIB
from tensorlogic.llm import models, quantization
from tensorlogic.llm.batching.architecture import Architecture
from tensorlogic.llm.batching.paging import Paging
from tensorlogic.llm.batching.parallel import Parallelism
from tensorlogic.llm.batching.step_times import StepTimes, step_times
from tensorlogic.llm.batching.steps import Kernels, Overheads
from tensorlogic.llm.engines import MemoryUse, cards
from tensorlogic.llm.engines.vllm_models import UNPREDICTED_MEMORY, habits_for
from tensorlogic.llm.request import CACHE_BITS, Request
from tensorlogic.llm.weights import Packed, described

VERSION = "0.36"
# Fitted to published runs by benches/fit_serving.py. docs/accuracy.md has the errors.
OVERHEADS = Overheads(
    kernel_ns=2730,
    ungraphed_kernel_ns=32_500,
    expert_padding=55,
    routing=0.79,
    cache_traffic=1.41,
    narrow_flops=1.4,
    request_ns=18.6e6,
)
# The median errors with each model left out of that fit.
_DENSE_ERROR, _MIXTURE_ERROR, _TTFT_ERROR = 0.05, 0.18, 0.21

# Read from vLLM's logs: the sampler's bytes for each logit, what libraries take on one card and
# in a group, and the CUDA graphs of a model and of each layer.
_SAMPLER_BYTES, _LIBRARY_BYTES, _GROUP_BYTES = 15.3, GIB // 4, round(2.1 * GIB)
_GRAPH_BYTES, _LAYER_GRAPH_BYTES = GIB // 4, GIB // 50
# The share by which loaded weights are larger than their tensors.
_PADDING = 0.005
_UTILIZATION = 0.95

# The least compute capability for each method of quantization, and for each format.
_METHODS = (
    "awq",
    "gptq",
    "auto-round",
    "fp8",
    "mxfp8",
    "fbgemm_fp8",
    "mxfp4",
    "compressed-tensors",
    "modelopt",
)
_NEEDS_AMPERE = ("mxfp4", "mxfp8", "fbgemm_fp8")
# The type in which each format is multiplied, if the card has a rate for it.
_COMPUTE = {"fp8": "float8", "nvfp4": "float4", "w8a8": "int8"}
_CHECKPOINTS = {
    "fp8": "an FP8 checkpoint, or an unquantized one",
    "int8": "a W8A8 or 8-bit GPTQ checkpoint",
    "int4": "an AWQ or GPTQ checkpoint",
    "nf4": "an AWQ or GPTQ checkpoint, as it has no nf4",
    "nvfp4": "an NVFP4 checkpoint, such as ModelOpt makes",
}


class Setup:
    """The model as vLLM holds it on cards of which this is the least capable."""

    def __init__(self, request: Request, card: DeviceSpec) -> None:
        checkpoint, is_old = request.checkpoint, card.is_older_than(8, 0)
        self.request, self.flags = request, dict[str, object]()
        # Why it needs another checkpoint or KV cache. It is then sized as if it had those.
        self.obstacle: str | None = None
        # vLLM serves a float32 checkpoint in 16 bits.
        dtype = request.dtype or (
            checkpoint.dtype if checkpoint.dtype.itemsize == 2 else torch.bfloat16
        )
        if request.dtype is None and dtype == torch.bfloat16 and is_old:
            dtype = models.without_bfloat16(checkpoint.model(checkpoint.dtype))
        self.flags["dtype"] = models.type_name(dtype)
        packed = self._packed()
        self.types = described(dtype, packed)
        built, stored = checkpoint.model(dtype), checkpoint.quantization
        habits = habits_for(built, card, stored and stored.method)
        if (key := (dtype, request.quantization, habits)) not in checkpoint.architectures:
            checkpoint.architectures[key] = Architecture(built, checkpoint.matrices, packed, habits)
        self.model = checkpoint.architectures[key]

        self.cache_dtype = request.cache_dtype or checkpoint.cache_dtype or self.model.dtype
        if request.cache_dtype is None and is_old:
            self.cache_dtype = self.model.dtype
        if self.cache_dtype == "fp8" or checkpoint.cache_dtype:
            self.flags["kv-cache-dtype"] = self.cache_dtype
        if self.cache_dtype not in ("fp8", self.model.dtype):
            self.obstacle = (
                f"vLLM has no {self.cache_dtype} KV cache for a {self.model.dtype} model. Use fp8."
            )
        rates = {name: own for name, own in _COMPUTE.items() if own in card.flops}
        rates |= {"mxfp4": "float8"} if "float4" in card.flops else {}
        formats = {own.format for own in packed.values()}
        compute = tuple((name, own) for name, own in rates.items() if name in formats)
        self.kernels = Kernels(compute, CACHE_BITS[self.cache_dtype] / 8, OVERHEADS)
        # Why it cannot run on this card at all.
        self.refusal = self._refusal(card, formats)

    def _packed(self) -> dict[str, Packed]:
        checkpoint, asked = self.request.checkpoint, self.request.quantization
        stored = checkpoint.quantization
        if asked is None or asked in {own.format for own in checkpoint.packed.values()}:
            if stored and stored.method not in _METHODS:
                self.obstacle = (
                    f"vLLM cannot load weights quantized by {stored.method}. "
                    "Use an AWQ, GPTQ or FP8 checkpoint."
                )
            return checkpoint.packed
        packing = quantization.BY_NAME[asked]
        if asked == "fp8" and stored is None:
            self.flags["quantization"], packing = "fp8_per_tensor", packing._replace(group=(0, 0))
        else:
            self.obstacle = (
                f"vLLM cannot make {asked} of this checkpoint. It needs {_CHECKPOINTS[asked]}."
            )
        in_layers = (own for own in checkpoint.matrices if own.in_layer and not own.is_router)
        return quantization.pack(in_layers, lambda _: packing)

    def _refusal(self, card: DeviceSpec, formats: set[str]) -> str | None:
        checkpoint, model = self.request.checkpoint, self.model
        is_recurrent = any(layer.recurrence for layer in model.kinds)
        if not model.habits.runs or (is_recurrent and not model.habits.runs_recurrences):
            return (
                f"vLLM {VERSION} cannot run {checkpoint.model_class.__name__}. "
                "Plan its generation with the eager runtime."
            )
        if checkpoint.config.model_type.removesuffix("_text") in UNPREDICTED_MEMORY:
            return (
                f"The memory that vLLM takes for {checkpoint.model_class.__name__} cannot be "
                "predicted yet. Plan its generation with the eager runtime."
            )
        if (
            model.dtype == "float16"
            and (kind := checkpoint.config.model_type) in models.OVERFLOW_FLOAT16
        ):
            return f"vLLM refuses float16 for {kind}, which overflows it. Give another dtype."
        if model.dtype == "float32" and formats:
            return "vLLM runs quantized weights only in 16 bits. Give such a dtype."
        method = checkpoint.quantization.method if checkpoint.quantization else None
        attentions = [layer.attention for layer in model.kinds if layer.attention]
        needs = [
            ("a model", (7, 5), True),
            ("bfloat16", (8, 0), model.dtype == "bfloat16"),
            ("an fp8 KV cache", (8, 0), self.cache_dtype == "fp8"),
            (f"this {method} checkpoint", (8, 0), method in _NEEDS_AMPERE or "mxfp4" in formats),
            ("ModelOpt's FP8", (8, 0), method == "modelopt" and "fp8" in formats),
            ("latent attention", (8, 0), any(own.latent for own in attentions)),
            (
                "an fp8 latent cache",
                (8, 9),
                self.cache_dtype == "fp8" and any(own.latent for own in attentions),
            ),
            ("sparse attention", (9, 0), any(own.top_k for own in attentions)),
        ]
        if card.type != "gpu":
            return "vLLM is planned for GPUs, and the devices have none. Name some, such as H100."
        for what, (major, minor), is_needed in needs:
            if is_needed and card.is_older_than(major, minor):
                return (
                    f"To run {what}, vLLM needs a card of compute capability {major}.{minor}, "
                    f"which {card.preset or card.name} is not. Give other devices, such as H100."
                )
        return None


def setup_for(request: Request, specs: Sequence[DeviceSpec]) -> Setup:
    card = min(specs, key=lambda spec: spec.capability or (99, 0))
    key = ("vllm", request.quantization, card.preset or card.name, card.capability)
    if key not in request.recordings:
        request.recordings[key] = Setup(request, card)
    return request.recordings[key]  # type: ignore[no-any-return]


class Settings(NamedTuple):
    """The longest sequence allowed, the lengths of a usual one, and any given share of memory."""

    max_model_len: int
    prompt: int
    generate: int
    utilization: float | None = None
    # For a fixed batch: its size, which may be more than vLLM allows by default.
    sequences: int = 0


class Server:
    """One `vllm serve`. Its `positions` are by engine, then stage, then tensor-parallel rank."""

    def __init__(
        self,
        setup: Setup,
        cluster: Cluster,
        positions: list[int],
        parallelism: Parallelism,
        settings: Settings,
    ) -> None:
        self.setup, self.cluster, self.positions = setup, cluster, positions
        self.parallelism, self.settings, model = parallelism, settings, setup.model
        self.specs = specs = [cluster._hardware.devices[at] for at in positions]
        totals = [cards.total_bytes(cluster, spec) for spec in specs]
        # vLLM will not start unless its share is free, and the driver needs some memory too.
        free = min(
            (spec.capacity_bytes or own) / own for spec, own in zip(specs, totals, strict=True)
        )
        self.utilization = settings.utilization or max(
            0.01, min(_UTILIZATION, floor(100 * free) / 100)
        )
        self._stage_of = [
            at // parallelism.tensor % parallelism.pipeline for at in range(len(specs))
        ]
        shares = [
            min(int(self.utilization * own), spec.capacity_bytes or own)
            for spec, own in zip(specs, totals, strict=True)
        ]
        self.budgets = [
            min(shares[at] for at in self._ranks(own)) for own in range(parallelism.pipeline)
        ]
        self.stages = parallelism.stages(model, self.budgets)
        self._weights = parallelism.weight_bytes(model, self.stages)
        self._graph_bytes = [_GRAPH_BYTES + _LAYER_GRAPH_BYTES * len(own) for own in self.stages]
        self.paging = Paging(model, parallelism.tensor, setup.kernels.cache_itemsize)
        self._block_bytes = [self.paging.block_bytes(stage) for stage in self.stages]

        # These are vLLM's own defaults for a server.
        is_large = min(totals) >= 70 * GIB and not any(spec.is_older_than(8, 9) for spec in specs)
        self._usual_budget = (16_384 if min(totals) >= 160 * GIB else 8192) if is_large else 2048
        most = max(1024 if is_large else 256, settings.sequences)
        is_allowed = self.holds if settings.sequences else self._has_room_for
        self.max_sequences = most if is_allowed(most) else bisected(is_allowed, 0, most)
        self.token_budget = self._budget(self.max_sequences)

    def _budget(self, sequences: int) -> int:
        """The most tokens in one step."""
        return max(self._usual_budget, sequences)

    def _longest_blocks(self, sequences: int) -> int:
        return self.paging.blocks(self.settings.max_model_len, self._in_flight(sequences))

    def _in_flight(self, sequences: int) -> int:
        return (self.parallelism.pipeline + 1) * self._budget(sequences)

    def _ranks(self, stage: int) -> list[int]:
        return [at for at, own in enumerate(self._stage_of) if own == stage]

    def _fixed(self, sequences: int) -> list[MemoryUse]:
        """By stage, all but the KV cache. A trial step of the full budget sets activations."""
        model, parallelism = self.setup.model, self.parallelism
        widest = max(
            sum(own.parts) * (model.top_k * parallelism.data if own.experts else 1)
            for layer in model.kinds
            for own in layer.matmuls
        )
        # The MLP's two products and their result, beside the hidden states and the residual.
        layer = (
            self._budget(sequences)
            * (1.5 * widest / parallelism.tensor + 4 * model.hidden)
            * model.itemsize
        )
        activations = round(max(layer, _SAMPLER_BYTES * model.vocabulary * sequences))
        libraries = (
            _GROUP_BYTES if parallelism.tensor > 1 or self.shares_experts else _LIBRARY_BYTES
        )
        return [
            MemoryUse(weights, 0, activations, libraries + graphs + round(_PADDING * weights))
            for weights, graphs in zip(self._weights, self._graph_bytes, strict=True)
        ]

    @property
    def shares_experts(self) -> bool:
        return self.setup.model.experts > 0 and self.parallelism.data > 1

    def _blocks(self, sequences: int) -> int:
        """Every stage has the same number, so the one with the least room decides."""
        rooms = (
            budget - sum(own)
            for budget, own in zip(self.budgets, self._fixed(sequences), strict=True)
        )
        return max(
            0,
            min(
                int(room // max(size, 1))
                for room, size in zip(rooms, self._block_bytes, strict=True)
            ),
        )

    def _has_room_for(self, sequences: int) -> bool:
        """vLLM does not start unless one sequence of the longest length fits."""
        blocks, length = self._blocks(sequences), self.settings.prompt + self.settings.generate
        held = self.paging.sequences(blocks, length, self._in_flight(sequences))
        return held >= sequences and blocks > self._longest_blocks(sequences)

    def holds(self, batch: int) -> bool:
        """Whether vLLM would log room for so many of the longest sequences, if allowed them."""
        return self._blocks(batch) > batch * self._longest_blocks(batch)

    @property
    def max_concurrency(self) -> float:
        """As vLLM logs it."""
        return self._blocks(self.max_sequences) / self._longest_blocks(self.max_sequences)

    def memory(self) -> list[MemoryUse]:
        """For each device of the cluster, with the whole pool as its KV cache."""
        blocks, fixed = self._blocks(self.max_sequences), self._fixed(self.max_sequences)
        memory = [MemoryUse(0, 0, 0)] * len(self.cluster.devices)
        for at, stage in zip(self.positions, self._stage_of, strict=True):
            memory[at] = fixed[stage]._replace(kv_cache=round(blocks * self._block_bytes[stage]))
        return memory

    def needs(self, sequences: int) -> tuple[int, MemoryUse, int]:
        """For so many of the longest sequences: the device most short, its needs and its share."""
        blocks = 1 + sequences * self._longest_blocks(sequences)
        fixed = zip(self._fixed(sequences), self._block_bytes, strict=True)
        needs = [own._replace(kv_cache=round(blocks * size)) for own, size in fixed]
        stage = max(range(len(needs)), key=lambda at: sum(needs[at]) - self.budgets[at])
        rank = min(
            self._ranks(stage), key=lambda at: cards.total_bytes(self.cluster, self.specs[at])
        )
        return self.positions[rank], needs[stage], self.budgets[stage]

    @cached_property
    def times(self) -> StepTimes:
        """Of one engine. A pipeline goes at the pace of its slowest cards."""
        model, (tensor, stages, data, _), hardware = (
            self.setup.model,
            self.parallelism,
            self.cluster._hardware,
        )
        slowest = min(range(len(self.specs)), key=lambda at: self.specs[at].bandwidth or 0)
        ranks = self._ranks(self._stage_of[slowest])
        ranks = (
            ranks
            if self.shares_experts
            else [at for at in ranks if at // tensor == slowest // tensor]
        )
        stage = cards.alone(self.cluster, [self.positions[at] for at in ranks])
        parallelism = self.parallelism._replace(pipeline=1, data=data if self.shares_experts else 1)
        prompt, longest = self.settings.prompt, self.settings.prompt + self.settings.generate
        times = step_times(model, parallelism, self.setup.kernels, stage, prompt, longest)
        for at in range(1, stages):
            # The hidden states and the residual go on to the next stage.
            link = hardware.link(self.positions[at * tensor - 1], self.positions[at * tensor])
            token_ns = 1e9 * 2 * model.hidden * model.itemsize / link.rate
            times = times._replace(
                by_tokens=[(x, y + link.latency_ns + x * token_ns) for x, y in times.by_tokens]
            )
        return times

    @cached_property
    def scheduler(self) -> _core.Scheduler:
        stages = self.parallelism.pipeline
        return _core.Scheduler(self.times, self.max_sequences, self.token_budget, stages)

    @property
    def launch(self) -> str | None:
        """One line for each machine."""
        if self.setup.obstacle or self.setup.refusal:
            return None
        machines = [[*own] for _, own in groupby(self.specs, key=lambda spec: spec.machine)]
        lines = []
        for rank, used in enumerate(machines):
            words = [cards.selection(self.cluster, used) + self._command()]
            if len(machines) > 1:
                words.append(
                    f'--nnodes {len(machines)} --node-rank {rank} --master-addr "$MASTER_ADDR"'
                )
                words += ["--headless"] if rank else []
            lines.append(" ".join(words))
        return "\n".join(lines)

    def _command(self) -> str:
        checkpoint, (tensor, pipeline, data, expert) = (
            self.setup.request.checkpoint,
            self.parallelism,
        )
        flags: dict[str, Any] = {
            "revision": checkpoint.revision,
            "trust-remote-code": checkpoint.has_own_config,
            "language-model-only": models.reads_images(checkpoint.model(checkpoint.dtype)),
            **self.setup.flags,
            "tensor-parallel-size": tensor,
            "pipeline-parallel-size": pipeline > 1 and pipeline,
            "data-parallel-size": data > 1 and data,
            "enable-expert-parallel": expert,
            "max-model-len": self.settings.max_model_len,
            "max-num-seqs": self.max_sequences,
            "max-num-batched-tokens": self.token_budget,
            "gpu-memory-utilization": self.utilization,
        }
        name = checkpoint.name or "path/to/model"
        words = ["vllm", "serve", f"./{name}" if name.startswith("-") else name]
        for flag, value in flags.items():
            words += (
                [] if not value else [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
            )
        layers = ",".join(str(len(stage)) for stage in self.stages)
        return (f"VLLM_PP_LAYER_PARTITION={layers} " if pipeline > 1 else "") + shlex.join(words)

    def notes(self) -> Iterator[str]:
        setup, checkpoint, longest = (
            self.setup,
            self.setup.request.checkpoint,
            self.settings.max_model_len,
        )
        if obstacle := setup.refusal or setup.obstacle:
            yield obstacle
        else:
            yield (
                f"The command is for vLLM {VERSION}, which should log a KV cache of about "
                f"{round(self.max_concurrency * longest):,} tokens, and a maximum concurrency of "
                f"{self.max_concurrency:,.2f}x for {longest:,} tokens."
            )
        if (count := len({spec.machine for spec in self.specs})) > 1:
            yield (
                f"Run one line on each of the {count} machines, "
                "with MASTER_ADDR set to the first one's address."
            )
        if models.reads_images(checkpoint.model(checkpoint.dtype)):
            yield (
                "Only text was planned. To serve images too, drop --language-model-only. "
                "That leaves less room for the KV cache."
            )
        stored = models.type_name(checkpoint.dtype)
        if setup.request.dtype is None and setup.model.dtype != stored:
            yield f"It runs in {setup.model.dtype}, though the checkpoint is {stored}."
        if not all(spec.capability for spec in self.specs):
            yield "vLLM's times and formats were checked only for NVIDIA's cards."
        kind, error = (
            ("mixtures of experts", _MIXTURE_ERROR)
            if setup.model.experts
            else ("dense models", _DENSE_ERROR)
        )
        yield (
            f"Times are predicted. Against published runs of large {kind} on H100s and newer "
            f"cards, the median error is {error:.0%} for TPOT and {_TTFT_ERROR:.0%} for TTFT."
        )


def servers(request: Request, parallelism: Parallelism, settings: Settings) -> list[Server]:
    """On the fastest cards of the cluster and on the roomiest, if the model can be divided so."""
    every, (tensor, pipeline, _, _) = request.cluster._hardware.devices, parallelism
    found = []
    for positions in cards.choices(every, parallelism.cards, tensor, tensor * pipeline):
        setup = setup_for(request, [every[at] for at in positions])
        if parallelism.divides(setup.model):
            found.append(Server(setup, request.cluster, positions, parallelism, settings))
    return found
