"""Tells the JSON formats apart: our own graphs, compiled logic graphs, and task graphs."""

from collections.abc import Mapping

import msgspec

from tensorlogic import _core, _files
from tensorlogic._files import StrPath
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster
from tensorlogic.errors import FormatError, ShapeError, TensorLogicError
from tensorlogic.graph import Graph, match_names
from tensorlogic.graph.handles import Tensor
from tensorlogic.importers.logic import parse_logic_graph
from tensorlogic.tasks.fields import Fields
from tensorlogic.tasks.files import load_tasks
from tensorlogic.tasks.files.records import parse_dagbench, parse_node_link
from tensorlogic.tasks.workflow import parse_workflow
from tensorlogic.tasks.workload import parse_workload

# The graph, and the devices and constraints if the file is a workload that brings them.
Loaded = tuple[Graph, Cluster | None, Constraints | None]


class _Kind(_files.Envelope):
    maxFPGAs: object = None
    model_type: object = None
    directed: object = None
    links: msgspec.Raw = msgspec.Raw()
    task_graph: msgspec.Raw = msgspec.Raw()
    workflow: msgspec.Raw = msgspec.Raw()
    graph: msgspec.Raw = msgspec.Raw()


def load_json(
    path: StrPath, shapes: Mapping[str, list[int]], fields: Fields, time_unit: str | None
) -> Loaded:
    graph, cluster, constraints = _parse(_files.read_text(path), path, fields, time_unit)
    return _with_shapes(graph, shapes) if shapes else graph, cluster, constraints


def _parse(text: str, path: StrPath, fields: Fields, time_unit: str | None) -> Loaded:
    kind = _files.decode(text, _Kind, path, "graph file")
    if kind.directed is not None or kind.links or kind.task_graph:
        parse = parse_dagbench if kind.task_graph else parse_node_link
        return load_tasks(path, parse, fields, time_unit), None, None
    if time_unit not in (None, "s" if kind.workflow else None):
        raise FormatError(f"'{path}' has its own unit of time. Leave time_unit out.")
    if kind.workflow:
        return parse_workflow(text, path, fields), None, None
    if fields:
        raise FormatError(f"'{path}' names its own fields. Leave fields out.")
    if kind.model_type is not None and not kind.graph and kind.format is None:
        raise FormatError(f"'{path}' is a Transformers config. Give its folder to plan.")
    if kind.maxFPGAs is not None:
        return parse_workload(text, path)
    is_foreign = kind.format is None or bool(kind.graph)
    if not is_foreign:
        kind.require("tensorlogic-graph", 1, path)
    try:
        graph = (
            parse_logic_graph(text, path)
            if is_foreign
            else Graph._wrap(_core.Graph.from_json(text))
        )
    except TensorLogicError as error:
        message = str(error) if str(error).startswith(f"'{path}'") else f"'{path}': {error}"
        raise type(error)(message) from None
    return graph, None, None


def _with_shapes(graph: Graph, shapes: Mapping[str, list[int]]) -> Graph:
    tensors = [Tensor(graph, index) for index in range(graph._native.num_tensors())]
    given = match_names([t for t in tensors if t.kind != "constant"], shapes, ShapeError)
    for tensor, shape in given.items():
        if tensor.shape not in (None, tuple(shape)):
            raise ShapeError(f"'{tensor.name}' already has the shape {tensor.shape}.")
    return Graph._wrap(graph._native.with_shapes([(t.index, s) for t, s in given.items()]))
