"""Batches of named arrays: checking them against a model's inputs, and their `.npz` files."""

import io
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorlogic import _core
from tensorlogic._files import StrPath, read_arrays, write_whole
from tensorlogic.errors import GraphError, ShapeError
from tensorlogic.formats.stages import Port

Batch = dict[str, Any]


def write_batch(path: StrPath, batch: Batch) -> None:
    """A sequence is saved as `name[0]`, `name[1]` and so on. An empty optional is left out."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, value in batch.items():
            is_sequence = isinstance(value, list)
            items = (
                {f"{name}[{i}]": item for i, item in enumerate(value)}
                if is_sequence
                else {name: value}
            )
            for key, array in (
                (key, np.asarray(item)) for key, item in items.items() if item is not None
            ):
                with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(
                        entry, array.astype(str) if array.dtype == object else array
                    )
    write_whole(path, data.getvalue())


def check_batch(batch: Mapping[str, Any] | StrPath, ports: list[Port]) -> Batch:
    given = read_arrays(batch) if isinstance(batch, str | os.PathLike) else batch
    names = dict.fromkeys(port.name for port in ports)
    if not isinstance(given, Mapping):
        raise GraphError(f"A batch is a dict of arrays by name, not a {type(given).__name__}.")
    for name in (name for name in given if name not in names):
        hint = _core.suggest(str(name), [*names]) or f" It has: {', '.join(names)}."
        raise GraphError(f"The model has no input named '{name}'.{hint}")
    for port in (port for port in ports if port.value is not None and port.name in given):
        asked, fixed = (
            np.array(x, object).ravel().tolist() for x in (given[port.name], port.value)
        )
        if asked != fixed:
            raise GraphError(
                f"'{port.name}' is fixed to {port.value}, but the batch has {asked}. Leave it out, "
                "or profile, plan and split the model with that value."
            )
    ports = [port for port in ports if port.value is None]
    # An input that is not a tensor may be optional.
    for port in (port for port in ports if port.name not in given and port.dtype is not None):
        raise GraphError(f"The input '{port.name}' is missing.")
    return {port.name: _check(given.get(port.name), port) for port in ports}


def _check(value: Any, port: Port) -> Any:
    if port.dtype is None:
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise GraphError(f"The input '{port.name}' is not a rectangular array.") from error
    # Plain Python numbers have no width of their own.
    is_loose = not hasattr(value, "dtype") and array.dtype.kind in "bif" and port.dtype != "object"
    if is_loose and np.can_cast(array.dtype, port.dtype, "same_kind"):
        array = array.astype(port.dtype)
    if array.dtype.name != port.dtype and (port.dtype, array.dtype.kind) != ("object", "U"):
        raise GraphError(f"The input '{port.name}' is {array.dtype}, but must be {port.dtype}.")
    if port.shape is not None and (
        array.ndim != len(port.shape)
        or any(
            isinstance(n, int) and n != extent
            for n, extent in zip(port.shape, array.shape, strict=True)
        )
    ):
        raise ShapeError(
            f"The input '{port.name}' has shape {array.shape}, not {tuple(port.shape)}."
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)
