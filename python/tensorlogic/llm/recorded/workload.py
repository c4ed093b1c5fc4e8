"""Generation as a workload: a recording's phases, with its tensors as an engine sizes them."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorlogic._records import Cost
from tensorlogic.errors import GraphError
from tensorlogic.llm.recorded.graphs import PhaseGraph
from tensorlogic.llm.recorded.holding import Holding
from tensorlogic.llm.recorded.recording import Recording
from tensorlogic.llm.request import RequestShape
from tensorlogic.pytorch.phases import Phase

Built = TypeVar("Built", bound=PhaseGraph)


class BlockSizes(NamedTuple):
    """Bytes by block, as recorded. The KV cache and activations have a row for each phase."""

    weights: NDArray[np.int64]
    kv_cache: NDArray[np.int64]
    activations: NDArray[np.int64]

    def weights_only(self) -> "BlockSizes":
        return BlockSizes(
            self.weights, np.zeros_like(self.kv_cache), np.zeros_like(self.activations)
        )


class GenerationWorkload(NamedTuple):
    """A recording, with the weights and the KV cache as an engine holds them."""

    recording: Recording
    holding: Holding

    def weights_by_block(self) -> list[list[str]]:
        own = self.recording
        names: list[list[str]] = [[] for _ in range(max(own.block_of.values()) + 1)]
        for name in own.owners.values():
            names[own.block_of[own.place_of_weight[name]]].append(name)
        return names

    def block_sizes(self, shape: RequestShape) -> BlockSizes:
        if shape.batch > 1 and not self.recording.can_record(shape):
            weights, kv_cache, activations = self.block_sizes(shape._replace(batch=1))
            return BlockSizes(weights, kv_cache * shape.batch, activations * shape.batch)
        sizes, block_of = self.holding.sizes, self.recording.block_of
        weights = np.array([sum(sizes[name] for name in own) for own in self.weights_by_block()])
        # Row 0 is the part of the prefill before there is any KV cache, such as an encoder.
        kv_cache, activations = np.zeros((2, 4, len(weights)), np.int64)
        phases, scale = self.recording.phases(shape), self.holding.cache.scale(shape)
        for row, phase in enumerate(phases[:3], start=1):
            for place, nbytes in phase.held.items():
                kv_cache[row, block_of[place]] += round(nbytes * scale)
            has_cache, workspace = phase is not phases.prefill, self.holding.workspace(phase)
            for visit in phase.visits:
                has_cache = has_cache or phase.held[visit.place] > 0
                at = (row if has_cache else 0, block_of[visit.place])
                activations[at] = max(activations[at], visit.working_bytes + workspace[visit.place])
        return BlockSizes(weights, kv_cache, activations)

    def graphs(
        self, shape: RequestShape, kind: type[Built], offloaded: Mapping[str, list[Cost]]
    ) -> list[Built]:
        """Of the prefill, the first decode step and the last."""
        prefill, first_step, last_step, before_last = self.recording.phases(shape)
        pairs = ((prefill, Phase()), (first_step, prefill), (last_step, before_last))
        return [kind(*pair, self.recording, self.holding, shape, offloaded) for pair in pairs]

    def probe(self, given: RequestShape, shape: RequestShape) -> BlockSizes | None:
        """`None` for a prompt that is too long to record, as when the model loops over it."""
        if shape.prompt > 2 * given.prompt:
            phases = self.recording.phases(given)
            whole, one = (sum(len(visit.steps) for visit in phase.visits) for phase in phases[:2])
            if whole > 2 * one or not self.recording.can_record(shape._replace(batch=1)):
                return None
        try:
            return self.block_sizes(shape)
        except GraphError:
            return None
