"""The slices of a sharded tensor, for NumPy's arrays and PyTorch's alike."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorlogic._core import Layout

WHOLE = Layout()


def run_of(extent: int, layout: Layout, rank: int) -> slice:
    """What a rank has of each of the `outer` blocks of a cut axis of this extent."""
    unit, starts = extent // layout.outer // layout.ends[-1], [0, *layout.ends]
    return slice(starts[rank] * unit, starts[rank + 1] * unit)


def local_shape(shape: Sequence[int], layout: Layout, rank: int) -> list[int]:
    own = list(shape)
    if layout.axis is not None:
        run = run_of(own[layout.axis], layout, rank)
        own[layout.axis] = layout.outer * (run.stop - run.start)
    return own


def _in_blocks(array: Any, axis: int, outer: int) -> Any:
    shape = array.shape
    return array.reshape(*shape[:axis], outer, shape[axis] // outer, *shape[axis + 1 :])


def take(array: Any, layout: Layout, rank: int) -> Any:
    """A rank's slice of an array that is whole in the axis of the cut."""
    if (axis := layout.axis) is None:
        return array
    index = (*[slice(None)] * (axis + 1), run_of(array.shape[axis], layout, rank))
    own = _in_blocks(array, axis, layout.outer)[index]
    return own.reshape(local_shape(array.shape, layout, rank))


def join(parts: Sequence[Any], layout: Layout, concatenate: Callable[[list[Any], int], Any]) -> Any:
    """The array of which these are the ranks' slices."""
    axis, shape = layout.axis or 0, list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    blocks = [_in_blocks(part, axis, layout.outer) for part in parts]
    return concatenate(blocks, axis + 1).reshape(shape)
