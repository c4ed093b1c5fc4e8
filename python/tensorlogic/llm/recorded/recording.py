"""A model's `generate()`, recorded once for each shape of request, for any cluster."""

from functools import cache
from typing import Any, NamedTuple

import torch

from tensorlogic.llm import models
from tensorlogic.llm.request import RequestShape
from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.importer.convert import identity
from tensorlogic.pytorch.importer.work import Work
from tensorlogic.pytorch.layers import LayerStructure
from tensorlogic.pytorch.meta_execution import MOST_ELEMENTS
from tensorlogic.pytorch.phases import END, START, Phase, record_generate

# A recording keeps the values of only so many tokens.
MOST_TOKENS = MOST_ELEMENTS


class Phases(NamedTuple):
    prefill: Phase
    first_step: Phase
    # The last decode step, and the one before it.
    last_step: Phase
    before_last: Phase


class Recording:
    """What `generate()` does, whatever the weights' formats. Each prompt has so many `beams`."""

    def __init__(self, model: Any, backend: Backend, beams: int) -> None:
        self.model, self.beams, self._backend = model, beams, backend
        self.layout, self.tensors = LayerStructure(model), tensors_in(model)
        self.phases = cache(self._record)
        self.works: dict[str, Work] = {}
        # Padding needs a mask, which usually takes more memory than none. But only without a mask
        # does Transformers pass grouped queries on, for which there may be no fused kernel.
        heads, kv_heads = models.head_counts(models.layer_configs(model)[0])
        self._pads = heads == kv_heads or backend.fuses_grouped_queries(model.dtype)
        self._find_blocks()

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
        for name, tensor in self.tensors.items():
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
        [phase] = record_generate(self.layout, models.example(self.model, 1, 2), 1, self._backend)
        read = {START: set[int](), END: set[int]()}
        for visit in phase.visits:
            read.get(visit.place, set()).update(o.storage for s in visit.steps for o in s.operands)
        return {name for number, name in phase.weights.items() if number in read[END] - read[START]}

    def can_record(self, shape: RequestShape) -> bool:
        return shape.batch * self.beams * (shape.prompt + shape.generate) <= MOST_TOKENS

    def _record(self, shape: RequestShape) -> Phases:
        is_paired, is_apart = (
            self.model.config.is_encoder_decoder,
            models.encodes_prompt(self.model),
        )

        def run(further: int, passes: int) -> list[Phase]:
            """As if `further` tokens had been generated already."""
            tokens = max(1, shape.prompt + (0 if is_apart else further))
            inputs = models.example(self.model, shape.batch, tokens)
            if self._pads and min(shape.batch, tokens) > 1 and "input_ids" in inputs:
                inputs["attention_mask"] = torch.ones(shape.batch, tokens, dtype=torch.long)
                inputs["attention_mask"][0, -1 if is_apart else 0] = 0
            if is_paired:
                decoded = max(1, 1 + further) if is_apart else tokens
                inputs["decoder_input_ids"] = torch.ones(
                    shape.batch, decoded, dtype=torch.long, device="meta"
                )
            return record_generate(self.layout, inputs, passes, self._backend, self.beams)

        _, before_last, last_step = run(shape.generate - 2 - is_apart, 3)
        prefill, first_step = run(0, 2)
        return Phases(prefill, first_step, last_step, before_last)
