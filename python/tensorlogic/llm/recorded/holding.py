"""How Transformers holds a model's weights and KV cache, and what that costs beyond a recording."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from tensorlogic.llm.request import RequestShape
from tensorlogic.pytorch.phases import Phase
from tensorlogic.pytorch.recorder import Call


class QuantizedMatmul(NamedTuple):
    """What a matmul with a quantized weight costs beyond reading that weight."""

    # The host's time, in further dispatches.
    dispatches: int = 0
    # Further traffic, as a multiple of the plain weight's bytes.
    unpacking: float = 0.15
    # The same with several rows, if the kernel then writes out the whole plain weight first.
    dequantizing: float | None = None
    # Whether the result is first accumulated in 32 bits.
    has_wide_result: bool = False

    def dequantizes(self, step: Call) -> bool:
        return self.dequantizing is not None and prod(step.results[0].shape[:-1]) > 1

    def traffic(self, step: Call) -> float:
        return self.dequantizing or 0 if self.dequantizes(step) else self.unpacking


class CacheFormat(NamedTuple):
    """The KV cache, in multiples of its size in the model's own type."""

    size: float = 1
    # So many of the newest tokens stay in the model's type.
    unquantized_tokens: int = 0
    # What each step reads and writes to keep it up, and the temporaries that one layer then needs.
    traffic: float = 0
    workspace: float = 0

    def scale(self, shape: RequestShape) -> float:
        recent = min(self.unquantized_tokens, shape.generate) / (shape.prompt + shape.generate)
        return self.size + recent * (1 - self.size)


class Holding(NamedTuple):
    # The bytes of each parameter and buffer, and the plain bytes of those that are quantized.
    sizes: Mapping[str, int]
    packed: Mapping[str, int]
    matmul: QuantizedMatmul
    cache: CacheFormat

    def packed_weight(self, phase: Phase, step: Call) -> str | None:
        """The quantized weight that the step multiplies by, if it has one."""
        names = (phase.weights.get(operand.storage) for operand in step.operands)
        made = [result for result in step.results if result.storage not in phase.weights]
        return next((name for name in names if name in self.packed), None) if made else None

    def workspace(self, phase: Phase) -> Counter[str]:
        """By place, the temporaries of quantized matmuls and of the KV cache's upkeep."""
        workspace = Counter[str]()
        has_temporaries = self.matmul.dequantizing or self.matmul.has_wide_result
        for visit in phase.visits if has_temporaries else ():
            for step in visit.steps:
                if name := self.packed_weight(phase, step):
                    own = self.packed[name] if self.matmul.dequantizes(step) else 0
                    own += 4 * step.results[0].elements if self.matmul.has_wide_result else 0
                    workspace[visit.place] = max(workspace[visit.place], own)
        workspace.update({place: workspace[like] for place, like in phase.templates.items()})
        workspace.update(
            {at: round(size * self.cache.workspace) for at, size in phase.held.items()}
        )
        return workspace
