"""Lists of edges as people hold them: with names for nodes, and times in any unit."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from tensorlogic import _core
from tensorlogic._numbers import LIMIT, IntArray, integers
from tensorlogic.errors import GraphError

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "µs": 10**3, "ns": 1}


def scale_of(time_unit: str | None) -> int | None:
    """The nanoseconds in the unit."""
    if time_unit is not None and str(time_unit) not in _NANOSECONDS:
        raise GraphError(f"time_unit must be 's', 'ms', 'us' or 'ns', not {time_unit!r}.")
    return None if time_unit is None else _NANOSECONDS[time_unit]


def _are_names(ends: Any) -> bool:
    if getattr(getattr(ends, "dtype", None), "kind", "O") not in "OUST":
        return False
    return not isinstance(next(iter(ends), 0), Real | list)


def _listed(keys: Any) -> list[Any]:
    """Arrays of bytes are how NumPy stores ASCII text."""
    if isinstance(keys, np.ndarray) and keys.dtype.kind == "S":
        keys = np.char.decode(keys, errors="backslashreplace")
    return keys.tolist() if hasattr(keys, "tolist") else list(keys)


def numbered(
    src: Any, dst: Any, names: Iterable[Hashable] | None
) -> tuple[IntArray, IntArray, list[str] | None]:
    """The edges by number, and the nodes' names. Integers are always numbers."""
    for what, own in {"src": src, "dst": dst, "names": () if names is None else names}.items():
        if isinstance(own, str) or not np.iterable(own):
            raise GraphError(f"{what} must be a list or an array, not {own!r}. Put it in brackets.")
    src, dst = (list(ends) if hasattr(ends, "__next__") else ends for ends in (src, dst))
    labels = None if names is None else [*map(str, _listed(names))]
    if labels is not None and len(set(labels)) < len(labels):
        raise GraphError(
            f"Two nodes are named '{Counter(labels).most_common(1)[0][0]}'. Rename one."
        )
    if not (_are_names(src) or _are_names(dst)):
        first, second = integers(src, "src"), integers(dst, "dst")
        if labels and (most := max(first.max(initial=0), second.max(initial=0))) >= len(labels):
            raise GraphError(
                f"An edge has the node {most}, but there are {len(labels)} names. An integer is a "
                "position among them. To mean a name, convert it to str."
            )
        return first, second, labels
    src, dst = _listed(src), _listed(dst)
    for what, ends in {"src": src, "dst": dst}.items():
        for at in (at for at, end in enumerate(ends) if end is None or isinstance(end, float)):
            raise GraphError(f"Entry {at} of {what} is {ends[at]}, which is not a name.")
    sources, targets = [*map(str, src)], [*map(str, dst)]
    if len(sources) != len(targets):
        raise GraphError(f"src has {len(sources)} entries and dst {len(targets)}; they must match.")
    if labels is None:
        labels = [
            *dict.fromkeys(end for edge in zip(sources, targets, strict=True) for end in edge)
        ]
    numbers = {label: at for at, label in enumerate(labels)}
    try:
        first, second = (
            np.fromiter(map(numbers.__getitem__, own), np.int64) for own in (sources, targets)
        )
    except KeyError as error:
        [name] = error.args
        at = (sources if name in sources else targets).index(name)
        hint = _core.suggest(name, labels[:100_000])
        raise GraphError(f"Edge {at} names '{name}', which is not among the names.{hint}") from None
    return first, second, labels


def nanoseconds(
    values: Any,
    what: str,
    scale: int | None,
    names: Sequence[str] | None = None,
    ranks: tuple[int, ...] = (1,),
) -> IntArray:
    """Times in the unit of this `scale`, to the nearest nanosecond. With none, they are whole."""
    if isinstance(values, Mapping):
        raise GraphError(
            f"{what} must be a list or an array, not a dict. List its values in order."
        )
    try:
        array = np.asarray(values)
    except ValueError:
        return integers(values, what, ranks=ranks)
    if array.ndim not in ranks or (scale is None and array.dtype.kind in "iu" and names is None):
        return integers(values, what, ranks=ranks)

    def refuse(flat: int, problem: str) -> GraphError:
        row, value = flat // (array.size // len(array)), np.asarray(values, object).flat[flat]
        place = f"'{names[row]}'" if names and row < len(names) else f"entry {row}"
        return GraphError(f"{what} must {problem}, but {place} has {value!r}.")

    if array.dtype.kind in "mM":
        raise GraphError(f"{what} must hold numbers, not {array.dtype}. Divide it by a time_unit.")
    if array.dtype.kind not in "iuf":
        for at, value in enumerate(np.asarray(values, object).flat):
            if isinstance(value, bool | np.timedelta64) or not isinstance(value, Real):
                raise refuse(at, "hold integers" if scale is None else "hold numbers")
        array = array if all(isinstance(v, Integral) for v in array.flat) else array.astype(float)
    if not (is_sound := np.asarray(array >= 0) & np.asarray(array != np.inf)).all():
        raise refuse(int(is_sound.argmin()), "not be negative, infinite or NaN")
    if scale is None and array.dtype.kind == "f" and array.size and array.max() < 2**63:
        raise refuse(
            int((array % 1).argmax()), "hold integers (nanoseconds) unless a time_unit is given"
        )
    if scale is None:
        return integers(values, what, ranks=ranks)
    if array.size and int(array.max()) * scale > LIMIT - scale:
        raise OverflowError(f"An entry of {what} exceeds 2^63 - 1 nanoseconds.")
    if array.dtype.kind == "f":
        return np.ascontiguousarray(np.rint(array.astype(float) * scale), np.int64)
    return np.ascontiguousarray(array, np.int64) * scale
