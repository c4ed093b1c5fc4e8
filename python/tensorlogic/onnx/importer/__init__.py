"""ONNX models as graphs: one node per ONNX node, in file order, with no weight data decoded."""

import copy
import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tensorlogic import _hub
from tensorlogic._files import StrPath, accessing
from tensorlogic._records import Execution, Setting
from tensorlogic.errors import FormatError
from tensorlogic.graph import Graph
from tensorlogic.onnx.hub import local_path
from tensorlogic.onnx.importer.branches import fix_inputs
from tensorlogic.onnx.importer.convert import Converter
from tensorlogic.onnx.importer.external import ExternalData
from tensorlogic.onnx.importer.lazy_load import load_without_weights
from tensorlogic.onnx.importer.quantized import qdq_pairs
from tensorlogic.onnx.importer.runtime_memory import estimated_arena_factor
from tensorlogic.onnx.importer.shapes import resolve_shapes
from tensorlogic.onnx.importer.structure import check_calls, sort_nodes


class Opened(NamedTuple):
    proto: onnx.ModelProto
    model: ir.Model
    data: ExternalData
    # The values of the inputs that were fixed.
    fixed: dict[str, Any]


def load_onnx(
    source: StrPath | onnx.ModelProto,
    dims: dict[str, int],
    shapes: dict[str, list[int]],
    values: Mapping[str, Any],
) -> Graph:
    with _collecting_later():
        _, model, _, fixed = read_model(source, values, with_weights=False)
        nodes = list(model.graph)
        sort_nodes(model)
        open_dims = resolve_shapes(model, dims, shapes)
        graph = Converter(model).convert(nodes)
    as_json = [(name, msgspec.json.encode(value).decode()) for name, value in fixed.items()]
    given = sorted(dims.items()), sorted(shapes.items())
    arena_factor = estimated_arena_factor(graph, nodes)
    graph._native.set_setting(Setting(*given, open_dims, as_json, arena_factor))
    numbers = {node: at for at, node in enumerate(nodes)}
    pairs = [
        (numbers[a], numbers[b])
        for a, b in qdq_pairs(model.graph)
        if graph.node(numbers[a]).outputs[0].kind == "activation"
    ]
    graph._native.set_execution(Execution("stages", qdq_groups=pairs))
    return graph


@contextmanager
def _collecting_later() -> Iterator[None]:
    """A model is many objects that all stay alive, so looking for garbage only takes time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_model(
    source: StrPath | onnx.ModelProto, values: Mapping[str, Any], with_weights: bool = True
) -> Opened:
    """The model in both forms, without its external data. It can run only `with_weights`."""
    if isinstance(source, onnx.ModelProto):
        proto, name, data = source, "The model", ExternalData(Path("model"))
    elif isinstance(source, str | os.PathLike):
        path = Path(local_path(source))
        address = _hub.parse(source)
        proto, name, data = _parse(path, with_weights), f"'{source}'", ExternalData(path, address)
    else:
        raise FormatError(
            f"Cannot load a {type(source).__name__}. Give a path, a networkx or rustworkx digraph "
            "or a sparse matrix. For a PyTorch module, use tensorlogic.pytorch."
        )
    if not proto.HasField("graph") or not proto.opset_import:
        raise FormatError(f"{name} is empty, cut off or not ONNX: it lacks a graph or an opset.")
    if proto.graph.sparse_initializer:
        raise FormatError(f"{name} has sparse weights, which cannot be read. Export them dense.")
    try:
        model = ir.serde.deserialize_model(_without_maps(proto))
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise FormatError(f"{name} is not a valid ONNX model: {cause}") from error
    check_calls(model)
    fixed = fix_inputs(model, values) if values else {}
    if fixed and with_weights:
        proto = ir.serde.serialize_model(model)
    data.attach(model)
    return Opened(proto, model, data, fixed)


def _without_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Classifiers end in a list of maps, for which onnx-ir has no type. Its size is unknown."""

    def maps(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
        values = (*graph.output, *graph.value_info)
        return [v for v in values if v.type.sequence_type.elem_type.HasField("map_type")]

    if not maps(proto.graph):
        return proto
    plain = copy.deepcopy(proto)
    for value in maps(plain.graph):
        value.ClearField("type")
    return plain


def _parse(path: Path, with_weights: bool) -> onnx.ModelProto:
    try:
        with accessing(path):
            if path.stat().st_size >= 2**31:
                raise FormatError(
                    f"'{path}' is over 2 GiB, which no ONNX model file can be. If it holds "
                    "external data, give the .onnx file beside it."
                )
            if with_weights:
                return onnx.ModelProto.FromString(path.read_bytes())
            return load_without_weights(path)
    except DecodeError as error:
        raise FormatError(
            f"'{path}' is cut off, or is not an ONNX model. A .json graph or a .pt2 program can be "
            "analysed and planned too, but only ONNX is profiled and split here. For PyTorch, see "
            "tensorlogic.pytorch."
        ) from error
