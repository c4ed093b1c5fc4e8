"""Lists of edges as people hold them: with names for nodes, and times in any unit."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from operator import length_hint
from typing import Any

import numpy as np

from tensorlogic import _core
from tensorlogic._numbers import LIMIT, IntArray, integers
from tensorlogic.errors import GraphError

NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9}
NANOSECONDS |= {"min": 60 * 10**9, "h": 3_600 * 10**9, "d": 86_400 * 10**9}
TIME_UNITS = ["d", "h", "min", "s", "ms", "us", "ns"]
UNIT_HINT = "time_unit='s' (--time-unit s), or d, h, min, ms or us"
# A byte order mark and a zero-width space, which `str.strip` leaves.
_INVISIBLE = "\ufeff\u200b"


def scale_of(time_unit: str | None) -> int | None:
    """The nanoseconds in the unit."""
    if time_unit is not None and str(time_unit) not in NANOSECONDS:
        raise GraphError(f"time_unit must be one of {', '.join(TIME_UNITS)}, not {time_unit!r}.")
    return None if time_unit is None else NANOSECONDS[time_unit]


def require_within_limits(**arrays: Any) -> None:
    """A range or a broadcast array takes no memory until it is converted, so count first."""
    for what, values in arrays.items():
        most = _core.MAX_EDGES if what in ("src", "dst") else _core.MAX_NODES
        if (count := length_hint(values)) > most:
            raise GraphError(f"{what} has {count:,} entries, past the limit of {most:,}.")


def _are_names(ends: Any) -> bool:
    if getattr(getattr(ends, "dtype", None), "kind", "O") not in "OUST":
        return False
    first = next((end for end in ends if not _is_blank(end)), None)
    return len(ends) > 0 and not isinstance(first, Real | list)


def _listed(keys: Any) -> list[Any]:
    """Arrays of bytes are how NumPy stores ASCII text."""
    if isinstance(keys, np.ndarray) and keys.dtype.kind == "S":
        keys = np.char.decode(keys, errors="backslashreplace")
    if not hasattr(keys, "tolist"):
        return list(keys)
    listed: list[Any] = keys.tolist()
    if any(key == "nan" for key in listed if isinstance(key, str)):
        raise GraphError(
            "An array of names has 'nan', which is how an empty cell turns into text. Fill it in, "
            "or drop that row. If a task has that name, give a list."
        )
    return listed


def _is_blank(key: Any) -> bool:
    """Whether it is how Python, NumPy or pandas shows an empty cell."""
    if isinstance(key, str):
        return not unpadded(key)
    is_nan = isinstance(key, float | np.floating) and key != key
    return key is None or is_nan or type(key).__name__ in ("NAType", "NaTType")


def unpadded(key: object) -> str:
    return str(key).strip().strip(_INVISIBLE).strip()


def all_unpadded(keys: Collection[str]) -> list[str]:
    return [*map(str.strip if all(map(str.isascii, keys)) else unpadded, keys)]


def _names(keys: list[Any], what: str) -> list[str]:
    """Without the spaces that typing leaves around a name."""
    kinds = {*map(type, keys)}
    if kinds == {str}:
        names = all_unpadded(keys)
    elif kinds <= {str, int, tuple}:
        names = [*map(unpadded, keys)]
    else:
        names = ["" if _is_blank(key) else unpadded(key) for key in keys]
    if not all(names):
        at = names.index("")
        raise GraphError(
            f"Entry {at} of {what} is {keys[at]!r}, which is not a name. Fill it in, or drop that "
            "row. A task with no edges goes in names."
        )
    return names


def _refuse_lookalikes(labels: list[str]) -> None:
    """Names that differ only in Unicode's normal form, or in the kind of a space."""
    first: dict[str, str] = {}
    for label in () if all(map(str.isascii, labels)) else labels:
        plain = re.sub(r"\s", " ", re.sub(f"[{_INVISIBLE}]", "", label))
        if (other := first.setdefault(unicodedata.normalize("NFC", plain), label)) != label:
            raise GraphError(
                f"The names {other!a} and {label!a} look the same. Spell them alike if they are "
                "one task, or rename one."
            )


def numbered(
    src: Any, dst: Any, names: Iterable[Hashable] | None
) -> tuple[IntArray, IntArray, list[str] | None]:
    """The edges by number, and the nodes' names. Integers are always numbers."""
    for what, own in {"src": src, "dst": dst, "names": () if names is None else names}.items():
        if isinstance(own, str) or not np.iterable(own):
            raise GraphError(f"{what} must be a list or an array, not {own!r}. Put it in brackets.")
    src, dst = (list(ends) if hasattr(ends, "__next__") else ends for ends in (src, dst))
    labels = None if names is None else _names(_listed(names), "names")
    if labels is not None and len(set(labels)) < len(labels):
        raise GraphError(
            f"Two nodes are named '{Counter(labels).most_common(1)[0][0]}', but for any spaces "
            "around the name. Rename one, or merge them."
        )
    _refuse_lookalikes(labels or [])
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
        for at in (at for at, end in enumerate(ends) if isinstance(end, float)):
            raise GraphError(f"Entry {at} of {what} is {ends[at]}, which is not a name.")
    sources, targets = _names(src, "src"), _names(dst, "dst")
    if len(sources) != len(targets):
        raise GraphError(f"src has {len(sources)} entries and dst {len(targets)}; they must match.")
    if labels is None:
        labels = [
            *dict.fromkeys(end for edge in zip(sources, targets, strict=True) for end in edge)
        ]
        _refuse_lookalikes(labels)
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
            int((array % 1).argmax()),
            "hold integers (nanoseconds) unless a time_unit (--time-unit s) is given",
        )
    if array.size and int(array.max()) * (scale or 1) > LIMIT - (scale or 0):
        raise OverflowError(*refuse(int(array.argmax()), "not exceed 2^63 - 1 nanoseconds").args)
    if scale is None:
        return integers(values, what, ranks=ranks)
    if array.dtype.kind == "f":
        return np.ascontiguousarray(np.rint(array.astype(float) * scale), np.int64)
    return np.ascontiguousarray(array, np.int64) * scale
