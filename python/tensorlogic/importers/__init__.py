"""Models and other files, as graphs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Union, cast

from tensorlogic._extras import needing
from tensorlogic._files import StrPath, accessing
from tensorlogic._numbers import amount, extents
from tensorlogic.errors import FormatError, ShapeError
from tensorlogic.formats.profile import Profile
from tensorlogic.graph import Graph
from tensorlogic.graph._edges import scale_of
from tensorlogic.importers.json_files import Loaded, load_json
from tensorlogic.onnx.hub import local_path
from tensorlogic.tasks.dask import from_collection, is_collection
from tensorlogic.tasks.fields import Fields, checked_fields
from tensorlogic.tasks.files import PARSERS, load_tasks
from tensorlogic.tasks.libraries import from_library, from_npz
from tensorlogic.tasks.workload import load_workload

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

__all__ = ["LoadOptions", "Model", "load", "load_with_devices", "load_workload"]

Model = Union[StrPath, "ModelProto"]
Profiles = Profile | StrPath | Iterable[Profile | StrPath]
_OPTION_HINTS = {
    "profile": "A profile goes with an ONNX model or a Dask collection.",
    "values": "Only the inputs of an ONNX model can be fixed.",
    "dims": "It has no named dimensions. Give whole shapes instead, if it has tensors.",
    "shapes": "It has only sizes.",
    "time_unit": "That is for the costs of a task graph.",
    "fields": "That is for the attributes of a task graph.",
}
_SAVE_AS_CSV = "Save it as CSV."
_CONVERSION_HINTS = {
    ".gml": "Load networkx.read_gml(path) in Python.",
    ".gexf": "Load networkx.read_gexf(path) in Python.",
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".parquet"), _SAVE_AS_CSV),
}
# An ONNX model may have any name, and starts with the tag of its IR version.
_ONNX_START = b"\x08"


def load(
    source: Model | ExportedProgram | Any,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Iterable[int]] | None = None,
    profile: Profiles = (),
    values: Mapping[str, Any] | None = None,
    time_unit: str | None = None,
    fields: Fields | None = None,
) -> Graph:
    """Reads a model or a task graph.

    A model is `.onnx`, `.pt2`, `hf://owner/repo/file`, a `ModelProto` or an `ExportedProgram`.
    `dims` gives values to its symbolic and data-dependent dimensions, and `shapes` gives whole
    shapes by tensor name. `profile` is a `Profile`, its file or a list of them: it gives observed
    shapes and measured times. `values` fixes inputs, which opens an `If` on them to one branch.
    External weight data is not read or downloaded, unless a shape depends on it.

    A task graph is a table (CSV or TSV), a file of DOT, GraphML, DAX, Matrix Market, STG, METIS,
    JSON or `.npz`, a networkx or rustworkx graph, or a sparse matrix. Times that have no unit of
    their own are whole nanoseconds, unless `time_unit` is `d`, `h`, `min`, `s`, `ms` or `us`.
    `fields` says which attribute or column is which, as in `{"cost": "minutes"}`.
    `None` reads none.

    A Dask array, bag or delayed value takes its times and sizes from its `profile`.
    """
    profiles = profile or ()
    profiles = [profiles] if isinstance(profiles, Profile | str | os.PathLike) else profiles
    options = LoadOptions(dims or {}, shapes or {}, profiles, values or {}, time_unit, fields)
    return load_with_devices(cast(Model, source), options)[0]


class LoadOptions(NamedTuple):
    """The arguments of `load`."""

    dims: Mapping[str, int]
    shapes: Mapping[str, Iterable[int]]
    profiles: Iterable[Profile | StrPath]
    values: Mapping[str, Any]
    time_unit: str | None
    fields: Fields | None


def load_with_devices(source: Model, options: LoadOptions) -> Loaded:
    dims, shapes, profiles, values, time_unit, _ = options
    fields = checked_fields(options.fields)
    scale_of(time_unit)
    sizes = {name: amount(size, f"Dimension '{name}'", ShapeError) for name, size in dims.items()}
    known = {name: extents(shape, name) for name, shape in shapes.items()}
    taken = [p if isinstance(p, Profile) else Profile.load(p) for p in profiles]
    path = source if isinstance(source, str | os.PathLike) else None
    suffix = path and Path(path).suffix.lower()

    def refuse(what: str, **options: object) -> None:
        for name in (name for name, value in options.items() if value):
            error = ShapeError if name in ("dims", "shapes") else FormatError
            raise error(f"{what} takes no {name}. {_OPTION_HINTS[name]}")

    if is_collection(source):
        unused = {"values": values, "dims": sizes, "shapes": known}
        refuse("A Dask collection", time_unit=time_unit, fields=fields, **unused)
        return from_collection(source, taken), None, None
    if path is not None and suffix == ".json":
        refuse(f"'{path}'", profile=taken, values=values, dims=sizes)
        return load_json(local_path(path), known, fields, time_unit)
    if path is not None and suffix == ".npz":
        tasks: Graph | None = from_npz(local_path(path), fields, time_unit)
    elif path is not None and suffix in PARSERS:
        tasks = load_tasks(local_path(path), PARSERS[suffix], fields, time_unit)
    else:
        tasks = from_library(source, fields, time_unit)
    if tasks is not None:
        refuse("A task graph", profile=taken, values=values, dims=sizes, shapes=known)
        return tasks, None, None
    if type(source).__name__ == "DataFrame":
        raise FormatError(f"A DataFrame is not read directly. {_SAVE_AS_CSV} Or use from_edges.")
    if path is not None and suffix not in (".onnx", ".pt2"):
        _refuse_unknown_kind(path, str(suffix))
    refuse("A model", time_unit=time_unit, fields=fields)
    if suffix == ".pt2" or type(source).__module__.startswith("torch.export"):
        if sizes or known or taken or values:
            raise ShapeError(
                "An exported program has the shapes of its example. Export it again for others."
            )
        with needing("torch"):
            from tensorlogic.pytorch.importer import load_program

        return load_program(source if path is None else local_path(path)), None, None  # type: ignore[arg-type]
    with needing("onnx"):
        from tensorlogic.onnx.importer import load_onnx
        from tensorlogic.onnx.importer.profiled import load_profiled

    if taken:
        return load_profiled(source, sizes, known, values, taken), None, None
    return load_onnx(source, sizes, known, values), None, None


def _refuse_unknown_kind(path: StrPath, suffix: str) -> None:
    if not os.path.isfile(path):  # noqa: PTH113
        return
    with accessing(path), Path(path).open("rb") as file:
        if file.read(1) == _ONNX_START:
            return
    hint = _CONVERSION_HINTS.get(suffix, "Convert it, or correct its file extension.")
    raise FormatError(
        f"'{path}' is of an unknown kind. {hint} Models are read from .onnx and .pt2, and task "
        f"graphs from .json, .npz, {', '.join(PARSERS)}."
    )
