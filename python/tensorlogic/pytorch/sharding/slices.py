"""An operator on one rank's slices. Most need no change; these name sizes or positions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from tensorlogic._core import Layout
from tensorlogic._layouts import local_shape, run_of
from tensorlogic.pytorch.importer.axes import RESHAPES, SLICES, SPLITS, Call, slice_start
from tensorlogic.pytorch.importer.work import arguments, operands, operator_name, tensors_of
from tensorlogic.pytorch.strides import for_any_strides


def on_slices(node: Node, layouts: list[Layout], rank: int) -> Callable[..., Any]:
    """What to call with the node's arguments, if its operands and results have these layouts."""
    name, operator = operator_name(node), node.target
    assert callable(operator)
    if all(layout.axis is None for layout in layouts):
        return for_any_strides(node) or operator
    inputs = [read.meta["val"] for read in operands(node)]
    given = arguments(operator, node.args, node.kwargs)
    call, first = Call(name, given, inputs, tensors_of(node.meta["val"])), layouts[0]
    shapes = [local_shape(t.shape, own, rank) for t, own in zip(call.tensors, layouts, strict=True)]
    if name in RESHAPES:
        return lambda x, *_args, **_kwargs: x.reshape(shapes[-1])
    if name == "expand":
        return lambda x, *_args, **_kwargs: x.expand(shapes[-1])
    if name in SPLITS:
        axis = call.axis()
        return lambda x, *_args, **_kwargs: x.split([shape[axis] for shape in shapes[1:]], axis)
    if name in SLICES and first.axis == (axis := call.axis()):
        start = slice_start(call) * shapes[0][axis] // inputs[0].shape[axis]
        return lambda x, *_args, **_kwargs: x.narrow(axis, start, shapes[-1][axis])
    if name == "mean" and layouts[-1].is_partial:
        return lambda x, *args, **kwargs: (
            operator(x, *args, **kwargs) * (x.numel() / inputs[0].numel())
        )
    if name == "embedding" and layouts[-1].is_partial:
        return _look_up(len(inputs[0]), first, rank)
    return operator


def _look_up(vocabulary: int, layout: Layout, rank: int) -> Callable[..., torch.Tensor]:
    """A token that another rank holds gives zeros."""
    block, run = vocabulary // layout.outer, run_of(vocabulary, layout, rank)

    def look_up(
        table: torch.Tensor, tokens: torch.Tensor, *_args: Any, **_kwargs: Any
    ) -> torch.Tensor:
        within = tokens % block
        is_own = (within >= run.start) & (within < run.stop)
        rows = tokens // block * (run.stop - run.start) + within - run.start
        found = torch.embedding(table, rows.masked_fill(~is_own, 0))
        return found.masked_fill(~is_own.unsqueeze(-1), 0)

    return look_up
