"""Operators whose results depend on how their operand lies in memory.

A tensor that has crossed a cut or been gathered from other ranks has the same elements as in the
trace, but perhaps other strides. So such an operator first gets its operand laid out as traced.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tensorlogic.errors import GraphError
from tensorlogic.pytorch.importer.work import arguments, concrete, operator_name

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_STRIDE_READERS = {"as_strided", "as_strided_copy", "as_strided_scatter", "reshape_alias"}
# These raise unless their operand's last axis is dense.
_NEED_DENSE_ROWS = (torch.ops.aten.view.dtype, torch.ops.aten.view_as_complex.default)


class Strides(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Strides":
        shape, strides = tuple(tensor.shape), tensor.stride()
        return cls(shape, strides, int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        """One past the position of the last element."""
        spans = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset if 0 in self.shape else self.offset + sum(spans) + 1

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same elements, in a storage of their own with this layout."""
        storage = tensor.new_zeros(self.end)
        # An expanded tensor repeats its elements, so one of each is written.
        once = tuple(slice(None if stride else 1) for stride in self.strides)
        storage.as_strided(*self)[once].copy_(tensor[once])
        return storage.as_strided(*self)


@dataclass
class _AsTraced:
    """An operator, by its name within `torch.ops`, and the layout of its first operand."""

    operator: str
    layout: Strides

    def __call__(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if Strides.of(tensor) != self.layout:
            tensor = self.layout.copy_of(tensor)
        return attrgetter(self.operator)(torch.ops)(tensor, *args, **kwargs)


def reads_strides(node: Node) -> bool:
    return node.op == "call_function" and operator_name(node) in _STRIDE_READERS


def for_any_strides(node: Node) -> Callable[..., Any] | None:
    """What to call in place of the node's operator, if that needs the strides of the trace."""
    if node.target in _VIEWS:
        return torch.reshape
    if not reads_strides(node) and node.target not in _NEED_DENSE_ROWS:
        return None
    operand = node.all_input_nodes[0].meta["val"]
    if concrete((*operand.shape, *operand.stride())) is None:
        return None
    return _AsTraced(str(node.target), Strides.of(operand))


def require_within_operand(node: Node) -> None:
    """The rest of the operand's storage does not travel with it, so it must not be read."""
    operand, given = (
        node.all_input_nodes[0].meta["val"],
        arguments(node.target, node.args, node.kwargs),
    )
    start = given.get("storage_offset")
    figures = [*given["size"], *given["stride"], *operand.shape, *operand.stride(), start or 0]
    if all(isinstance(figure, int) for figure in figures):
        own = Strides.of(operand)
        read = Strides(
            (*given["size"],), (*given["stride"],), own.offset if start is None else start
        )
        is_own = torch.zeros(max(own.end, read.end), dtype=torch.bool, device="cpu")
        is_own.as_strided(*own).fill_(True)
        if is_own.as_strided(*read).all():
            return
    raise GraphError(
        f"'{node.name}' may read memory outside its operand, which does not survive a cut. Call "
        "as_strided on the whole tensor and not on a slice of it, with sizes that are fixed."
    )
