"""Parallel sizes as vLLM has them: which of them a model can take, and each card's weights."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil, prod
from typing import NamedTuple

from tensorlogic.llm.batching.architecture import Architecture, Layer, Matmul


class Parallelism(NamedTuple):
    """Each of `data` engines has `pipeline` stages of `tensor` cards.

    The engines of a mixture share its experts between all their cards, and so step together. With
    `expert`, each card has some experts whole. Otherwise it has a slice of every expert.
    """

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    expert: bool = False

    @property
    def cards(self) -> int:
        return self.tensor * self.pipeline * self.data

    def __str__(self) -> str:
        sizes = zip(("TP", "PP", "DP"), self, strict=False)
        named = [f"{name} {size}" for name, size in sizes if size > 1]
        return ", ".join([*named, "EP"] if self.expert else named) or "one card"

    def divides(self, model: Architecture) -> bool:
        if self.expert and (not model.experts or self.tensor * self.data == 1):
            return False
        habits = model.habits
        if (self.tensor > 1 and not habits.cuts_matrices) or (
            self.pipeline > 1 and not habits.cuts_stages
        ):
            return False
        fits_layers = self.pipeline <= len(model.layers) and model.vocabulary % self.tensor == 0
        return fits_layers and all(self._divides_layer(model, own) for own in model.kinds)

    def _divides_layer(self, model: Architecture, layer: Layer) -> bool:
        counts = [*layer.recurrence.heads] if layer.recurrence else []
        if own := layer.attention:
            counts += [own.heads, own.kv_heads_on(self.tensor)]
            if own.kv_heads_on(self.tensor) % own.kv_heads:
                return False
        divides_heads = not any(count % self.tensor for count in counts)
        return divides_heads and all(self._divides_matmul(model, own) for own in layer.matmuls)

    def _divides_matmul(self, model: Architecture, matmul: Matmul) -> bool:
        cards = self.tensor * (self.data if matmul.experts else 1)
        if cards == 1 or matmul.cut is None or matmul.kv_outputs:
            return True
        if matmul.experts and self.expert:
            return matmul.experts >= cards
        is_free = matmul.experts and model.habits.parts_expert_groups
        rows, columns = (1 if is_free else max(1, span) for span in matmul.weight.group)
        if matmul.cut == "inputs":
            return matmul.inputs % (cards * columns) == 0
        return not any(part % (cards * rows) for part in matmul.parts)

    def outputs(self, matmul: Matmul, layer: Layer) -> int:
        """On all of an engine's cards together, so with any copies of KV heads."""
        if layer.recurrence and matmul.name.endswith("in_proj"):
            return sum(matmul.parts) + layer.recurrence.shared_outputs * (self.tensor - 1)
        own = layer.attention
        copies = own.kv_heads_on(self.tensor) // own.kv_heads if own else 1
        return sum(matmul.parts) + matmul.kv_outputs * (copies - 1)

    def group_bytes(self, model: Architecture, matmul: Matmul, layer: Layer) -> float:
        """What the tensor-parallel cards share, or what each holds if it is not cut."""
        if not matmul.experts:
            return matmul.weight.nbytes * self.outputs(matmul, layer) / sum(matmul.parts)
        cards = self.tensor * self.data
        experts, slices = (
            (ceil(matmul.experts / cards), 1) if self.expert else (matmul.experts, cards)
        )
        width, hidden = matmul.parts[0], matmul.inputs
        if matmul.cut == "inputs":
            width, hidden = hidden, width
        tiles = dict(model.habits.expert_tiles).get(matmul.weight.format, (1, 1))
        padded = (
            ceil(size / tile) * tile
            for size, tile in zip((width / slices, hidden), tiles, strict=True)
        )
        return (
            matmul.weight.nbytes
            * self.tensor
            * experts
            * prod(padded)
            / (matmul.experts * width * hidden)
        )

    def layer_bytes(self, model: Architecture, layer: Layer) -> int:
        """On each card."""
        # With all three, the cards divide a mixture's tokens, and each has whole shared experts.
        divides_tokens, nbytes = self.expert and self.tensor > 1 and self.data > 1, 0.0
        for own in layer.matmuls:
            is_whole = own.cut is None or (divides_tokens and "shared_expert" in own.name)
            nbytes += self.group_bytes(model, own, layer) / (1 if is_whole else self.tensor)
        return round(nbytes) + layer.small_bytes

    def weight_bytes(self, model: Architecture, stages: Sequence[range]) -> list[int]:
        """On a card of each stage."""
        each = [self.layer_bytes(model, kind) for kind in model.kinds]
        sizes = [
            model.shared_bytes
            + model.rotary_bytes(own)
            + sum(each[model.kind_of[at]] for at in own)
            for own in stages
        ]
        last = len(stages) - 1
        for at in range(len(stages)):
            has_table = at == 0 or model.habits.has_ends_on_every_stage
            has_head = at == last or model.habits.has_ends_on_every_stage
            sizes[at] += model.embedding_bytes // self.tensor if has_table else 0
            if has_head and not (has_table and model.is_tied):
                sizes[at] += model.head.nbytes // self.tensor
        return sizes

    def stages(self, model: Architecture, rooms: Sequence[float]) -> list[range]:
        """Each stage's layers, so that its weights are in proportion to its room."""
        each = [self.layer_bytes(model, kind) for kind in model.kinds]
        first, last = model.embedding_bytes / self.tensor, model.head.nbytes / self.tensor
        before = [*accumulate((each[kind] for kind in model.kind_of), initial=first)]
        starts, count = [0], len(model.layers)
        for stage, room in enumerate(accumulate(rooms[:-1]), start=1):
            target = (before[-1] + last) * room / sum(rooms)
            choices = range(starts[-1] + 1, count - (len(rooms) - stage) + 1)
            starts.append(min(choices, key=lambda start: abs(before[start] - target)))
        return [range(*ends) for ends in pairwise([*starts, count])]
