"""vLLM's paged KV cache: how many blocks a card's free bytes make, and how many a sequence takes.

Layers that keep the same tokens form groups of about equal size, and a block holds one page for
each layer of one group. All pages have one size, so a layer with less to cache has more tokens in
its page, and a recurrent state is padded to a page.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from tensorlogic.llm.batching.architecture import Architecture

_BLOCK_TOKENS = 64
# With prefix caching, a sequence may keep earlier states of a recurrent layer beside its own.
_STATE_BLOCKS = 3


class Retention(NamedTuple):
    """Which tokens a layer keeps."""

    window: int | None = None
    is_chunked: bool = False
    is_state: bool = False


_STATE = Retention(is_state=True)
# By retention and layer: the bytes of a token, or of a whole state.
Sizes = Mapping[Retention, dict[int, float]]


class Group(NamedTuple):
    retention: Retention
    block_tokens: int
    # The bytes of the page of each of its layers, by the layer's index.
    pages: dict[int, float]

    def blocks(self, length: int, in_flight: int) -> int:
        """For one sequence. A window's blocks are freed only after the tokens `in_flight`."""
        window, is_chunked, is_state = self.retention
        if is_state:
            return _STATE_BLOCKS
        if window is None:
            return ceil(length / self.block_tokens)
        if is_chunked:
            return ceil(min(window + in_flight, length) / self.block_tokens)
        # A window seldom starts where a block does.
        return ceil(min(window - 1 + in_flight, length) / self.block_tokens) + 1


def _grouped(sizes: Sizes, block_tokens: int) -> list[Group]:
    widest = {kept: max(layers.values()) for kept, layers in sizes.items()}
    state, token = widest.pop(_STATE, 0), max(widest.values(), default=0)
    if len(sizes) == 1 and token:
        # In a single group the pages may differ.
        [(kept, layers)] = sizes.items()
        return [Group(kept, block_tokens, {at: block_tokens * layers[at] for at in layers})]
    least = block_tokens * token
    page = least * max(1, ceil(state / least)) if token else state
    counts = [len(layers) for layers in sizes.values()] or [1]
    group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    groups = []
    for kept, layers in sizes.items():
        tokens, count = 0, ceil(len(layers) / group_size)
        if not kept.is_state:
            tokens = round(page / (token if token % widest[kept] else widest[kept]))
        groups += [
            Group(kept, tokens, dict.fromkeys([*layers][at::count], page)) for at in range(count)
        ]
    return groups


class Paging:
    """On each of so many tensor-parallel `cards`, with `itemsize` bytes for a cached number."""

    def __init__(self, model: Architecture, cards: int, itemsize: float) -> None:
        self._sizes = sizes = defaultdict[Retention, dict[int, float]](dict)
        block_tokens = _BLOCK_TOKENS
        for at, layer in enumerate(model.layers):
            if (own := layer.attention) and own.owns_cache:
                sizes[Retention(own.window, own.is_chunked)][at] = own.token_bytes(itemsize, cards)
                if own.index_bytes and not own.latent:
                    # Sparse attention over ordinary keys chooses among longer blocks.
                    block_tokens = 2 * _BLOCK_TOKENS
            if layer.recurrence:
                sizes[_STATE][at] = layer.recurrence.state_bytes / cards
        self.groups = _grouped(sizes, block_tokens)

    def block_bytes(self, stage: range) -> float:
        """On a card that has these layers."""
        pages = ([size for at, size in group.pages.items() if at in stage] for group in self.groups)
        return max(map(sum, pages), default=0)

    def blocks(self, length: int, in_flight: int) -> int:
        return max(1, sum(group.blocks(length, in_flight) for group in self.groups))

    def sequences(self, blocks: int, length: int, in_flight: int) -> int:
        """How many a pool holds at once. The tokens in flight are those of all together."""
        passing = self.blocks(length + in_flight, in_flight) - self.blocks(length + in_flight, 0)
        # One block is never handed out.
        return max(
            (blocks - 1 - passing) // self.blocks(length, 0),
            (blocks - 1) // self.blocks(length, in_flight),
        )

    def used_bytes(self, stages: Sequence[range], length: int) -> list[int]:
        """What one sequence keeps on a card of each stage, without padding."""
        kept = [
            (at, size * (1 if retention.is_state else min(length, retention.window or length)))
            for retention, own in self._sizes.items()
            for at, size in own.items()
        ]
        return [round(sum(size for at, size in kept if at in stage)) for stage in stages]
