"""Workflows, and WfFormat, the JSON of WfCommons. Up to version 1.4 it lists each task just once.

A file is a tensor, so one that several tasks read is sent to each device once. Files are on disk,
and a task takes its own memory and cores while it runs.
"""

import math
import re
import warnings
from collections.abc import Mapping, Set
from typing import Annotated, Any

import msgspec

from tensorlogic import _core, _files
from tensorlogic._records import Cost, Detail, Execution, Workflow
from tensorlogic.errors import FormatError
from tensorlogic.graph import Graph
from tensorlogic.graph._edges import unpadded
from tensorlogic.tasks.fields import Fields, spelled

Seconds = Annotated[float, msgspec.Meta(ge=0, le=9e9)]
Bytes = Annotated[float, msgspec.Meta(ge=0, le=9e18)]
Cores = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
_SIZE_UNITS = {"bytes": 1, "kb": 1000}
# Keys of WfFormat that may mention a task or a file without depending on it.
_DESCRIPTIVE = {"arguments", "category", "command", "machine", "machines", "type"}


class _File(msgspec.Struct, rename="camel"):
    id: str | None = None
    name: str = ""
    size_in_bytes: Bytes | None = None
    link: str | None = None
    # Before version 1.4. The schema says KB, but many files have bytes.
    size: Bytes | None = None


class Task(msgspec.Struct, rename="camel"):
    id: str | None = None
    name: str = ""
    parents: list[str] = []
    children: list[str] = []
    input_files: list[str] = []
    output_files: list[str] = []
    files: list[_File] = []
    runtime_in_seconds: Seconds | None = None
    runtime: Seconds | None = None
    memory_in_bytes: Bytes = 0
    core_count: Cores = 1
    # In version 1.4.
    cores: Cores = 1


class _Part(msgspec.Struct):
    tasks: list[Task] = []
    files: list[_File] = []


class _Workflow(msgspec.Struct):
    specification: _Part | None = None
    execution: _Part = msgspec.field(default_factory=_Part)
    tasks: list[Task] = []
    # Before version 1.3.
    jobs: list[Task] = []


class _Instance(msgspec.Struct):
    workflow: _Workflow


def parse_workflow(text: str, path: _files.StrPath, fields: Fields) -> Graph:
    workflow = _files.decode(text, _Instance, path, "WfFormat workflow").workflow
    tasks, files = _tasks(workflow, path)
    sizes = _sizes(files, fields.get("nbytes"), path)
    if not tasks:
        raise FormatError(f"'{path}' has no tasks, under workflow.specification or workflow.")
    written_as = _files.decode(text, dict[str, Any], path, "WfFormat workflow")["workflow"]
    _refuse_unread_keys(written_as, workflow, tasks.keys() | sizes.keys(), path)
    try:
        return assemble(tasks, sizes, {k: name for k, name in fields.items() if k != "nbytes"})
    except FormatError as error:
        raise FormatError(f"'{path}': {error}") from None


def assemble(tasks: dict[str, Task], sizes: Mapping[str, float | None], fields: Fields) -> Graph:
    """A size of `None` is unknown."""
    if fields not in ({}, {"cost": None}):
        raise FormatError(f"A workflow names its own fields, but for {spelled('cost', None)}.")
    untimed = [name for name, t in tasks.items() if t.runtime is t.runtime_in_seconds is None]
    if untimed and not fields:
        raise FormatError(
            f"{len(untimed):,} of {len(tasks):,} tasks have no runtime in seconds, such as "
            f"'{untimed[0]}'. Add it, or give {spelled('cost', None)} for a second each."
        )
    graph, numbers = Graph(), {name: at for at, name in enumerate(tasks)}
    native, tensors = graph._native, dict[str, int]()
    written = {file for task in tasks.values() for file in task.output_files}
    for name, task in tasks.items():
        for other in (other for other in task.parents + task.children if other not in tasks):
            hint = _core.suggest(other, [*tasks])
            raise FormatError(f"'{name}' names the task '{other}', which is missing.{hint}")
        for file in (file for file in task.input_files + task.output_files if file not in tensors):
            if file not in sizes:
                raise FormatError(f"'{name}' names the file '{file}', which is missing.")
            kind = "activation" if file in written else "input"
            nbytes = None if (size := sizes[file]) is None else round(size)
            tensors[file] = native.add_tensor(file, kind, nbytes=nbytes)
    # A file that several tasks write, such as a log, is made by the first of them.
    makers = {file: name for name, task in reversed(tasks.items()) for file in task.output_files}
    for name, task in tasks.items():
        seconds = task.runtime if task.runtime_in_seconds is None else task.runtime_in_seconds
        native.add_task(
            name,
            [tensors[file] for file in task.input_files if makers.get(file) != name],
            Detail(),
            results=[
                tensors[file] for file in dict.fromkeys(task.output_files) if makers[file] == name
            ],
            costs=[Cost(round(1e9 * (1 if fields or seconds is None else seconds)))],
        )
    pairs = {(parent, name): None for name, task in tasks.items() for parent in task.parents}
    pairs |= {(name, child): None for name, task in tasks.items() for child in task.children}
    carried = {
        (makers.get(file), name) for name, task in tasks.items() for file in task.input_files
    }
    for before, after in (pair for pair in pairs if pair not in carried):
        native.add_dependencies([numbers[before]], [numbers[after]])
    memory = [round(task.memory_in_bytes) for task in tasks.values()]
    cores = [math.ceil(max(1, task.core_count, task.cores)) for task in tasks.values()]
    native.set_execution(Execution("dataflow", workflow=Workflow(memory, cores)))
    graph._note(time_unit="s")
    return graph


def _tasks(workflow: _Workflow, path: _files.StrPath) -> tuple[dict[str, Task], list[_File]]:
    """Each task by its key, with its time and the names of its files; and the files."""
    listed, tasks = workflow.specification, dict[str, Task]()
    for task in listed.tasks if listed else workflow.tasks + workflow.jobs:
        key = (task.id if listed else None) or task.name or task.id or ""
        if not key or key != unpadded(key):
            raise FormatError(
                f"In '{path}', task {len(tasks)} is called {key!r}. Give it an id or a name, with "
                "no spaces around it."
            )
        if tasks.setdefault(key, task) is not task:
            raise FormatError(f"'{path}' has two tasks called '{key}'.")
        task.input_files += [file.name for file in task.files if file.link == "input"]
        task.output_files += [file.name for file in task.files if file.link == "output"]
    runs = dict[str, Task]()
    for run in workflow.execution.tasks:
        if run.id not in tasks:
            raise FormatError(
                f"In '{path}', the execution names the task '{run.id}', which is missing."
            )
        if runs.setdefault(run.id, run) is not run:
            raise FormatError(f"In '{path}', the execution lists '{run.id}' twice. Keep one entry.")
        task = tasks[run.id]
        task.runtime_in_seconds = run.runtime_in_seconds
        task.memory_in_bytes = max(task.memory_in_bytes, run.memory_in_bytes)
        task.core_count = max(task.core_count, run.core_count, run.cores)
    return tasks, listed.files if listed else [f for task in tasks.values() for f in task.files]


def _sizes(files: list[_File], unit: str | None, path: _files.StrPath) -> dict[str, float | None]:
    """A `size` stays unknown unless the user says which unit it is in."""
    if unit is not None and unit.lower() not in _SIZE_UNITS:
        raise FormatError("In a workflow, the field nbytes is the unit of 'size': bytes or KB.")

    def size(file: _File) -> float | None:
        if file.size_in_bytes is not None or not file.size:
            return file.size_in_bytes or 0
        return None if unit is None else min(file.size * _SIZE_UNITS[unit.lower()], 9e18)

    sizes = {file.id or file.name: size(file) for file in files}
    if None in sizes.values():
        warnings.warn(
            f"'{path}' does not say whether its sizes are bytes or KB, so they count as unknown. "
            f"Give {spelled('nbytes', 'bytes')}, or KB.",
            stacklevel=6,
        )
    return sizes


def _refuse_unread_keys(written: Any, read: Any, names: Set[str], path: _files.StrPath) -> None:
    """A key outside the format is ignored only if it cannot be a dependency, a time or a size."""
    if isinstance(read, list):
        for entry, decoded in zip(written, read, strict=False):
            _refuse_unread_keys(entry, decoded, names, path)
    if not isinstance(read, msgspec.Struct):
        return
    known = dict(zip(read.__struct_encode_fields__, read.__struct_fields__, strict=True))
    own = {getattr(read, "id", None), getattr(read, "name", None)}
    for key, value in written.items():
        if key in known:
            _refuse_unread_keys(value, getattr(read, known[key]), names, path)
        elif key not in _DESCRIPTIVE:
            is_respelled = re.sub("[-_ ]", "", key).lower() in map(str.lower, known)
            is_unsized = isinstance(read, _File) and read.size is read.size_in_bytes is None
            mentioned = re.findall(r'"((?:[^"\\]|\\.)*)"', msgspec.json.encode(value).decode())
            if (
                is_respelled
                or (is_unsized and isinstance(value, int | float))
                or any(name in names and name not in own for name in mentioned)
            ):
                raise FormatError(
                    f"In '{path}', '{key}' may hold a dependency, a time or a size, but WfFormat "
                    f"has no such key there. Remove it, or rename it to one of: {', '.join(known)}."
                )
