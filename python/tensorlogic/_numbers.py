"""Checks on the numbers that callers pass, before they cross into the core."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorlogic.errors import GraphError, PlacementError, ShapeError, TensorLogicError

IntArray = NDArray[np.int64]
LIMIT = 2**63 - 1
# A size, a time or a count in a file, whose range msgspec checks.
Amount = Annotated[int, msgspec.Meta(ge=0, le=LIMIT)]
# How many cores were busy at once, and how many times as long a run then took.
Contention = tuple[
    Annotated[int, msgspec.Meta(ge=2, le=2**16)], Annotated[float, msgspec.Meta(gt=0)]
]


def amount(value: object, what: str, error: type[TensorLogicError] = GraphError) -> int:
    """A size, a time or a count: a whole number, not negative, within 63 bits."""
    is_whole = isinstance(value, int | Integral) or (isinstance(value, Real) and value % 1 == 0)
    whole = int(value) if is_whole and not isinstance(value, bool) else -1  # type: ignore[call-overload]
    if whole < 0:
        raise error(f"{what} must be a whole number, 0 or more, not {value!r}.")
    if whole > LIMIT:
        raise OverflowError(f"{what} exceeds 2^63 - 1.")
    return whole


def thread_count(threads: int | None) -> int | None:
    if threads is not None and amount(threads, "threads", PlacementError) == 0:
        raise PlacementError("threads must be 1 or more, or None for one per core.")
    return None if threads is None else int(threads)


def extents(shape: Iterable[int], name: str) -> list[int]:
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        raise ShapeError(f"The shape of '{name}' must be a tuple such as (2, 3), not {shape!r}.")
    return [amount(extent, f"Each extent of '{name}'", ShapeError) for extent in shape]


def integers(
    values: ArrayLike,
    what: str,
    error: type[TensorLogicError] = GraphError,
    ranks: tuple[int, ...] = (1,),
) -> IntArray:
    """A contiguous `int64` array. Floats are refused, as rounding them would be a guess."""
    try:
        array = np.asarray(values)
    except ValueError as cause:
        raise error(f"{what} must be a rectangular array of integers.") from cause
    if array.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise error(f"{what} must be an array of rank {wanted}, but has shape {array.shape}.")
    if array.size and array.dtype.kind != "i":
        # NumPy turns a list with an integer beyond 63 bits into floats or objects.
        items = np.asarray(values, dtype=object).flat if isinstance(values, list) else array.flat
        if array.dtype.kind != "u" and not all(type(item) is int for item in items):
            raise error(f"{what} must hold integers, not {array.dtype}. Convert it with astype.")
        if array.dtype.kind != "O" and array.max() >= 2**63:
            raise OverflowError(f"An entry of {what} exceeds 2^63 - 1.")
    return np.require(array, np.int64, ["C", "A"])


def frozen(array: IntArray) -> IntArray:
    """Results are cached and shared, so they must not be written to."""
    array.flags.writeable = False
    return array


def bisected(fits: Callable[[int], bool], low: int, high: int) -> int:
    """The largest size below `high` that fits, given that `low` does."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def per_second(time_ns: float) -> float:
    """How many fit in a second, if each takes so long."""
    return 1e9 / max(time_ns, 1)
