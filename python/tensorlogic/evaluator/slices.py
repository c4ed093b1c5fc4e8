"""A sharded plan, slice by slice: each rank works with only its own part of every tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tensorlogic._core import Layout
from tensorlogic._layouts import WHOLE, join, take
from tensorlogic.evaluator.contraction import contract
from tensorlogic.evaluator.nodes import Array, evaluate, numpy_dtype
from tensorlogic.planning import Plan

if TYPE_CHECKING:
    from tensorlogic.evaluator.running import Run


def _converted(parts: list[Array], held: Layout, need: Layout) -> list[Array]:
    """As the collective between the two layouts would leave them."""
    if held == need:
        return parts
    whole = parts[0]
    if held.is_partial:
        whole = np.asarray(sum(parts[1:], whole))
    elif held.axis is not None:
        whole = join(parts, held, np.concatenate)
    if need.is_partial:
        return [whole, *[np.zeros_like(whole)] * (len(parts) - 1)]
    return [take(whole, need, rank) for rank in range(len(parts))]


def _own_result(run: Run, node: int, operands: list[Array]) -> Array:
    recipe, reads = run.recipes[node], run.reads[node]
    by_tensor = dict(zip(reads, operands, strict=True))
    if len(by_tensor) < len(reads) and len(recipe) == 1 and recipe[0].kind == "einsum":
        # An einsum may read one tensor in two layouts, so its operands go by position.
        dtype = numpy_dtype(recipe[0].dtype)
        return contract(recipe[0].op, [operand.astype(dtype) for operand in operands])
    return evaluate(recipe, by_tensor, run.scalars, run.threads)


def run_sharded(plan: Plan, run: Run) -> None:
    """Adds to `run.values` what each group leaves whole for the later ones, and the outputs."""
    native, values, unread = plan._native, run.values, run.unread
    for stage, (_, nodes) in enumerate(native.stages()):
        ranks = native.groups()[stage][0]
        parts: dict[int, list[Array]] = {}
        for node in nodes.tolist():
            recipe, reads = run.recipes[node], run.reads[node]
            *needed, made = native.layouts(stage, node)
            for tensor in set(reads) - parts.keys():
                parts[tensor] = _converted(
                    [values[tensor]] * len(ranks), WHOLE, native.held(stage, tensor)
                )
            operands = [
                _converted(parts[tensor], native.held(stage, tensor), need)
                for tensor, need in zip(reads, needed, strict=True)
            ]
            results = [_own_result(run, node, [*own]) for own in zip(*operands, strict=True)]
            if recipe[-1].op == "mean" and made.is_partial and needed[0].axis is not None:
                size = sum(part.size for part in operands[0])
                results = [
                    r * (own.size / size) for r, own in zip(results, operands[0], strict=True)
                ]
            result = recipe[-1].result
            parts[result] = _converted(results, made, native.held(stage, result))
            unread.subtract(reads)
            for tensor in (tensor for tensor in {*reads, result} if not unread[tensor]):
                del parts[tensor]
        values |= {t: own[0] for t, own in parts.items() if t not in values}
