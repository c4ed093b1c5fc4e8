"""An einsum as the core's cheapest sequence of steps, each product a call of BLAS."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorlogic import _core


class _Value(NamedTuple):
    array: NDArray[Any]
    labels: list[int]

    def arranged(self, labels: list[int]) -> NDArray[Any]:
        """With these axes: a diagonal where one repeats, and a sum where one is left out."""
        if labels == self.labels:
            return self.array
        # NumPy takes only small numbers as labels.
        own, wanted = ([*map(self.labels.index, term)] for term in (self.labels, labels))
        return np.asarray(np.einsum(self.array, own, wanted))

    def extents(self, labels: list[int]) -> list[int]:
        return [self.array.shape[self.labels.index(label)] for label in labels]


def contract(spec: str, operands: list[NDArray[Any]]) -> NDArray[Any]:
    """The operands share a dtype. A label that only the result has gets an extent of 1."""
    terms, steps, result = _core.einsum_path(spec, [operand.shape for operand in operands])
    if any(operand.size == 0 for operand in operands):
        # The sums are empty. Contracting pair by pair could multiply zero by an infinity.
        operands = [np.zeros_like(operand) for operand in operands]
    values = {}
    for index, (operand, term) in enumerate(zip(operands, terms, strict=True)):
        broadcast = tuple(axis for axis, label in enumerate(term) if label is None)
        values[index] = _Value(operand.squeeze(broadcast), [x for x in term if x is not None])
    for index, (first, second, kept) in enumerate(steps, start=len(operands)):
        if second is None:
            labels = [label for label in dict.fromkeys(values[first].labels) if kept >> label & 1]
            values[index] = _Value(values.pop(first).arranged(labels), labels)
        else:
            values[index] = _product(values.pop(first), values.pop(second), kept)
    [value] = values.values()
    new = [axis for axis, label in enumerate(result) if label not in value.labels]
    return np.expand_dims(value.arranged([x for x in result if x in value.labels]), new)


def _product(a: _Value, b: _Value, kept: int) -> _Value:
    shared = [label for label in dict.fromkeys(a.labels) if label in b.labels]
    batch, summed = ([x for x in shared if (kept >> x & 1) == is_kept] for is_kept in (1, 0))
    rows, columns = (
        [x for x in dict.fromkeys(side.labels) if x not in shared and kept >> x & 1]
        for side in (a, b)
    )

    def stacked(value: _Value, first: list[int], second: list[int]) -> NDArray[Any]:
        shape = [*value.extents(batch), prod(value.extents(first)), prod(value.extents(second))]
        return value.arranged(batch + first + second).reshape(shape)

    multiply = np.matmul if summed else np.multiply
    product = multiply(stacked(a, rows, summed), stacked(b, summed, columns))
    shape = a.extents(batch + rows) + b.extents(columns)
    return _Value(product.reshape(shape), batch + rows + columns)
