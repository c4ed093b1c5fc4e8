"""A model's generation as a workload: its phases for any request, recorded once for any cluster."""

import copy
from functools import cache
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from tensorlogic import _core
from tensorlogic.errors import GraphError
from tensorlogic.llm import models
from tensorlogic.llm.graphs import PhaseGraph
from tensorlogic.llm.weights import weight_sizes
from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.importer.convert import identity
from tensorlogic.pytorch.importer.work import Work
from tensorlogic.pytorch.layers import LayerStructure
from tensorlogic.pytorch.meta_execution import MOST_ELEMENTS
from tensorlogic.pytorch.phases import END, START, Phase, record_generate

Built = TypeVar("Built", bound=PhaseGraph)


class RequestShape(NamedTuple):
    batch: int
    prompt: int
    generate: int

    def can_be_recorded(self) -> bool:
        """A recording keeps the values of only so many tokens."""
        return self.batch * (self.prompt + self.generate) <= MOST_ELEMENTS


class Phases(NamedTuple):
    prefill: Phase
    first_step: Phase
    # The last decode step, and the one before it.
    last_step: Phase
    before_last: Phase


class BlockSizes(NamedTuple):
    """Bytes by block, as recorded. The KV cache and activations have a row for each phase."""

    weights: NDArray[np.int64]
    kv_cache: NDArray[np.int64]
    activations: NDArray[np.int64]

    def native(self) -> _core.BlockMemory:
        return _core.BlockMemory(*(sizes.tolist() for sizes in self))


class GenerationWorkload:
    """`cache_scale` is the size of the KV cache's type over that of the model's."""

    def __init__(
        self, model: Any, runtime: str, quantization: str | None, cache_scale: float, on_cpu: bool
    ) -> None:
        self.model, self.runtime, self.cache_scale = model, runtime, cache_scale
        self.quantization, self._on_cpu = quantization, on_cpu
        self.layout = LayerStructure(model)
        self.sizes = weight_sizes(model, self.layout.layers, quantization)
        self.phases = cache(self._record)
        self._works: dict[str, Work] = {}
        self._find_blocks()

    def quantized(self, quantization: str) -> Self:
        """With other sizes of weights, and the same recordings."""
        other = copy.copy(self)
        other.quantization = quantization
        other.sizes = weight_sizes(self.model, self.layout.layers, quantization)
        return other

    def _find_blocks(self) -> None:
        """Places that share a weight form one block. Any other is a block alone."""
        layers, late = self.layout.layers, self._read_only_at_the_end()
        # The model's own code may combine the other modules' results, so they stay together.
        self.place_of_module = {
            path: END if any(f"{name}.".startswith(f"{path}.") for name in late) else START
            for path in self.layout.others
        }
        self.place_of_module |= {layer: layer for layer in layers}
        self.place_of_weight: dict[str, str] = {}
        self.owners: dict[Any, str] = {}
        leader = {place: place for place in (START, *layers, END)}
        for name, tensor in tensors_in(self.model).items():
            parts = name.split(".")
            path = next(
                path
                for at in range(len(parts))
                if (path := ".".join(parts[: at + 1])) in self.place_of_module
            )
            self.place_of_weight[name] = self.place_of_module[path]
            owner = self.owners.setdefault(identity(tensor), name)
            kept, dropped = leader[self.place_of_weight[owner]], leader[self.place_of_weight[name]]
            if kept != dropped:
                leader = {
                    place: kept if first == dropped else first for place, first in leader.items()
                }
        numbers = {first: at for at, first in enumerate(dict.fromkeys(leader.values()))}
        self.block_of = {place: numbers[first] for place, first in leader.items()}

    def _read_only_at_the_end(self) -> set[str]:
        [phase] = record_generate(self.layout, models.example(self.model, 1, 2), 1, self._on_cpu)
        read = {START: set[int](), END: set[int]()}
        for visit in phase.visits:
            read.get(visit.place, set()).update(o.storage for s in visit.steps for o in s.operands)
        return {name for number, name in phase.weights.items() if number in read[END] - read[START]}

    def _record(self, shape: RequestShape) -> Phases:
        is_paired = self.model.config.is_encoder_decoder
        reads_tokens = self.model.main_input_name == "input_ids"

        def run(further: int, passes: int) -> list[Phase]:
            """As if `further` tokens had been generated already."""
            tokens = max(1, shape.prompt + (0 if is_paired and reads_tokens else further))
            inputs = models.example(self.model, shape.batch, tokens)
            if is_paired:
                decoded = max(1, 1 + further) if reads_tokens else tokens
                inputs["decoder_input_ids"] = torch.ones(
                    shape.batch, decoded, dtype=torch.long, device="meta"
                )
            return record_generate(self.layout, inputs, passes, self._on_cpu)

        _, before_last, last_step = run(shape.generate - 2 - (is_paired and reads_tokens), 3)
        prefill, first_step = run(0, 2)
        return Phases(prefill, first_step, last_step, before_last)

    def block_sizes(self, shape: RequestShape) -> BlockSizes:
        if shape.batch > 1 and not shape.can_be_recorded():
            weights, kv_cache, activations = self.block_sizes(shape._replace(batch=1))
            return BlockSizes(weights, kv_cache * shape.batch, activations * shape.batch)
        weights = np.zeros(max(self.block_of.values()) + 1, np.int64)
        for name in self.owners.values():
            weights[self.block_of[self.place_of_weight[name]]] += self.sizes[name]
        # Row 0 is the part of the prefill before there is any KV cache, such as an encoder.
        kv_cache, activations = np.zeros((2, 4, len(weights)), np.int64)
        phases = self.phases(shape)
        for row, phase in enumerate(phases[:3], start=1):
            for place, nbytes in phase.held.items():
                kv_cache[row, self.block_of[place]] += round(nbytes * self.cache_scale)
            has_cache = phase is not phases.prefill
            for visit in phase.visits:
                has_cache = has_cache or phase.held[visit.place] > 0
                at = (row if has_cache else 0, self.block_of[visit.place])
                activations[at] = max(activations[at], visit.working_bytes)
        return BlockSizes(weights, kv_cache, activations)

    def graphs(self, shape: RequestShape, kind: type[Built]) -> list[Built]:
        """Of the prefill, the first decode step and the last."""
        if not shape.can_be_recorded():
            raise GraphError(
                f"At most {MOST_ELEMENTS:,} tokens can be planned. Give a smaller batch."
            )
        prefill, first_step, last_step, before_last = self.phases(shape)
        setting = (self.model, self.sizes, self.cache_scale, self.runtime, self._works)
        pairs = ((prefill, Phase()), (first_step, prefill), (last_step, before_last))
        return [kind(phase, before.cache_storages, *setting) for phase, before in pairs]

    def added(self, shape: RequestShape) -> int:
        """The tokens that follow the prompt in its sequence. A decoder of text starts another."""
        has_own = self.model.config.is_encoder_decoder and self.model.main_input_name == "input_ids"
        return 0 if has_own else shape.generate

    def probe(self, given: RequestShape, shape: RequestShape) -> BlockSizes | None:
        """`None` for a prompt that is too long to record, as when the model loops over it."""
        if shape.prompt > 2 * given.prompt:
            phases = self.phases(given if given.can_be_recorded() else given._replace(batch=1))
            whole, one = (sum(len(visit.steps) for visit in phase.visits) for phase in phases[:2])
            if whole > 2 * one or not shape._replace(batch=1).can_be_recorded():
                return None
        try:
            return self.block_sizes(shape)
        except GraphError:
            return None
