"""One node's value: by the native kernels if it is all `float32` or `float64`, else by NumPy."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorlogic import _core
from tensorlogic.errors import GraphError
from tensorlogic.evaluator.contraction import contract

Array = NDArray[Any]
Instruction = _core.Instruction


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "lt": np.less,
    "gt": np.greater,
    "lte": np.less_equal,
    "gte": np.greater_equal,
}
_MAPS: dict[str, Callable[..., Any]] = _COMPARISONS | {
    "copy": np.copy,
    "relu": lambda a: np.maximum(a, 0),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "one_minus": lambda a: 1 - a,
    "negate": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "eq": lambda a, b: abs(a - b) < np.float64(1e-10),
    "or_max": np.maximum,
    "or_prob_sum": lambda a, b: a + b - a * b,
    "nand": lambda a, b: 1 - a * b,
    "nor": lambda a, b: 1 - np.maximum(a, b),
    "xor": lambda a, b: a + b - 2 * a * b,
}
# The most axes that an array may have on its way to the kernels.
_MOST_AXES = 32


def numpy_dtype(name: str | None) -> np.dtype[Any]:
    try:
        return np.dtype(name or "unknown")
    except TypeError:
        raise GraphError(f"NumPy has no dtype {name}, so the graph cannot run.") from None


def evaluate(
    recipe: list[Instruction], operands: dict[int, Array], scalars: set[int], threads: int | None
) -> Array:
    """The last instruction's result, in storage of its own."""
    dtype = numpy_dtype(recipe[-1].dtype)
    if (
        dtype in (np.float32, np.float64)
        and all(s.dtype == dtype and s.kind != "einsum" and s.op != "copy" for s in recipe)
        and all(
            a.dtype == dtype or (t in scalars and a.dtype.kind != "c") for t, a in operands.items()
        )
        and all(a.ndim <= _MOST_AXES for a in operands.values())
    ):
        return _by_kernel(
            recipe, {t: a.astype(dtype, copy=False) for t, a in operands.items()}, threads
        )
    values, last_reads = dict(operands), {t: step for step in recipe for t in step.operands}
    for step in recipe:
        try:
            values[step.result] = _by_numpy(step, [values[t] for t in step.operands], scalars)
        except (ValueError, OverflowError, TypeError) as error:
            raise GraphError(f"'{step.op}' cannot run on {step.dtype}: {error}") from error
        for tensor in {t for t in step.operands if last_reads[t] is step}:
            del values[tensor]
    result = values[recipe[-1].result]
    is_borrowed = any(np.may_share_memory(result, operand) for operand in operands.values())
    return result.copy() if is_borrowed or not result.flags.writeable else result


def _by_numpy(step: Instruction, operands: list[Array], scalars: set[int]) -> Array:
    dtype = numpy_dtype(step.dtype)
    if step.kind == "einsum":
        result = contract(step.op, [operand.astype(dtype, copy=False) for operand in operands])
        given, _, made = step.op.partition("->")
        has_new_axes = any(label.isalpha() and label not in given for label in made)
        return np.broadcast_to(result, tuple(step.shape or ())) if has_new_axes else result
    if step.kind == "reduce":
        reduce = getattr(np, "prod" if step.op == "product" else step.op)
        return np.asarray(reduce(operands[0], axis=tuple(step.axes)), dtype)
    if step.op == "abs" and operands[0].dtype.kind == "c":
        return np.asarray(np.abs(operands[0]), dtype)
    if dtype.kind in "biu" and step.op in _COMPARISONS:
        # Whole numbers compare exactly, whatever their types.
        return np.asarray(_COMPARISONS[step.op](*operands), dtype)
    # Booleans have no arithmetic of their own, and a scalar that does not fit must not wrap.
    working = np.dtype(np.int8) if dtype.kind == "b" else dtype
    pairs = zip(step.operands, operands, strict=True)
    cast = [np.asarray(a.item() if t in scalars else a, working) for t, a in pairs]
    function = _MAPS.get(step.op) or getattr(np, step.op)
    is_whole = dtype.kind in "biu" and step.op in ("floor", "ceil", "round")
    return np.asarray(cast[0] if is_whole else function(*cast), dtype)


def _by_kernel(recipe: list[Instruction], operands: dict[int, Array], threads: int | None) -> Array:
    arrays, last = list(operands.values()), recipe[-1]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    # The axes in the order of the largest operand's memory.
    strides = np.broadcast_to(max(arrays, key=np.size), shape).strides
    axes = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]) or -np.inf)
    if 0 in (stride for stride, extent in zip(strides, shape, strict=True) if extent > 1):
        axes.sort()
    reduced = {axis % len(shape) for axis in last.axes}
    kept = [axis for axis in axes if axis not in reduced]
    reduction = None
    if reduced:
        # Kept axes that lie inside every reduced one stay there, so that reads remain contiguous.
        inner = axes[max(map(axes.index, reduced)) + 1 :]
        rows = [axis for axis in axes if axis in reduced]
        axes = kept[: len(kept) - len(inner)] + rows + inner
        reduction = (last.op, prod(shape[a] for a in rows), prod(shape[a] for a in inner))
    out = np.empty([shape[axis] for axis in kept], arrays[0].dtype)
    views = [np.broadcast_to(array, shape).transpose(axes) for array in arrays]
    _core.run_kernel(_program(recipe, list(operands)), views, reduction, out, threads)
    return out if kept == sorted(kept) else out.transpose(np.argsort(kept))


def _program(recipe: list[Instruction], operands: list[int]) -> list[tuple[str, tuple[int, ...]]]:
    """Operands are loaded as late as can be, and an operation that is repeated runs once."""
    steps: dict[tuple[str, tuple[int, ...]], int] = {}
    positions, made = {tensor: i for i, tensor in enumerate(operands)}, dict[int, int]()

    def add(op: str, *reads: int) -> int:
        return steps.setdefault((op, reads), len(steps))

    for step in recipe:
        reads = [made[t] if t in made else add("load", positions[t]) for t in step.operands]
        if step.kind == "map":
            made[step.result] = add(step.op, *reads)
    return list(steps)
