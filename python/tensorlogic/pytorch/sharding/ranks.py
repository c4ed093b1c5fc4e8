"""What passes between ranks: the collectives of a group, and whole tensors between groups."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist

from tensorlogic._core import Layout
from tensorlogic._layouts import WHOLE, join, local_shape, take


class Group:
    """Every rank of the job must make every group, in the same order."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = list(ranks)
        # This process's place in the group, if it has one.
        self.rank = self.ranks.index(dist.get_rank()) if dist.get_rank() in ranks else -1
        self._handle = (
            dist.new_group(self.ranks) if 1 < len(ranks) < dist.get_world_size() else None
        )

    def convert(self, own: Any, shape: Sequence[int], held: Layout, need: Layout) -> Any:
        """This rank's part of a tensor of that whole shape, in another layout."""
        if held == need:
            return own
        ranks = range(len(self.ranks))
        if held != WHOLE and need.axis is not None and need.axis != held.axis:
            # In a reduce-scatter or an all-to-all, a rank gets its slice of what each other has.
            shapes = [local_shape(local_shape(shape, held, r), need, self.rank) for r in ranks]
            parts = self._trade([take(own, need, rank) for rank in ranks], shapes)
            return sum(parts[1:], parts[0]) if held.is_partial else join(parts, held, torch.cat)
        if held.is_partial:
            own = own.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(own, group=self._handle)
        elif held.axis is not None:
            parts = self._gather(own, [local_shape(shape, held, rank) for rank in ranks])
            own = join(parts, held, torch.cat)
        if need.is_partial and self.rank > 0:
            return own.new_zeros(()).expand(own.shape)
        return take(own, need, self.rank)

    def _trade(self, sent: list[torch.Tensor], shapes: list[list[int]]) -> list[torch.Tensor]:
        sizes = [prod(shape) for shape in shapes]
        flat, received = torch.cat([part.flatten() for part in sent]), sent[0].new_empty(sum(sizes))
        dist.all_to_all_single(received, flat, sizes, [p.numel() for p in sent], self._handle)
        return [
            p.view(shape) for p, shape in zip(torch.split(received, sizes), shapes, strict=True)
        ]

    def _gather(self, own: torch.Tensor, shapes: list[list[int]]) -> list[torch.Tensor]:
        """A gather takes parts of one size."""
        padded = own.new_empty(max(map(prod, shapes)))
        padded[: own.numel()] = own.flatten()
        parts = [torch.empty_like(padded) for _ in shapes]
        dist.all_gather(parts, padded, self._handle)
        return [p[: prod(shape)].view(shape) for p, shape in zip(parts, shapes, strict=True)]


def send(value: Any, shape: Sequence[int] | None, rank: int) -> None:
    """What has no known shape is pickled."""
    if shape is None:
        dist.send_object_list([value], rank)
    else:
        dist.send(value.contiguous(), rank)


def receive(like: Any, shape: Sequence[int] | None, rank: int, device: torch.device) -> Any:
    if shape is None:
        box: list[Any] = [None]
        dist.recv_object_list(box, rank)
        return box[0].to(device) if isinstance(box[0], torch.Tensor) else box[0]
    tensor = torch.empty(shape, dtype=like.dtype, device=device)
    dist.recv(tensor, rank)
    return tensor
