"""ONNX models as graphs: one node per ONNX node, in file order, with no weight data decoded."""

import copy
import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tensorlogic import _core
from tensorlogic._files import StrPath, accessing
from tensorlogic._records import Execution, Setting
from tensorlogic.errors import FormatError
from tensorlogic.graph import Graph
from tensorlogic.importers.onnx.convert import Converter
from tensorlogic.importers.onnx.shapes import resolve_shapes
from tensorlogic.importers.onnx.structure import check_calls, sort_nodes


def load_onnx(
    source: StrPath | onnx.ModelProto, dims: dict[str, int], shapes: dict[str, list[int]]
) -> Graph:
    model = read_model(source)[1]
    nodes = list(model.graph)
    sort_nodes(model)
    open_dims = resolve_shapes(model, dims, shapes)
    graph = Converter(model).convert(nodes)
    graph._native.set_setting(
        Setting(sorted(dims.items()), sorted(shapes.items()), open_dims, [], [])
    )
    graph._native.set_execution(Execution(_core.Runtime.Stages))
    return graph


def read_model(source: StrPath | onnx.ModelProto) -> tuple[onnx.ModelProto, ir.Model]:
    """The model in both forms, without its external data."""
    if isinstance(source, onnx.ModelProto):
        proto, name = source, "The model"
    elif isinstance(source, str | os.PathLike):
        proto, name = _parse(source), f"'{source}'"
    else:
        raise FormatError(
            f"Cannot load a {type(source).__name__}. Give a path, or use tensorlogic.pytorch."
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
    if not isinstance(source, onnx.ModelProto):
        ir.external_data.set_base_dir(model.graph, Path(source).absolute().parent)
    return proto, model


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


def _parse(path: StrPath) -> onnx.ModelProto:
    try:
        with accessing(path):
            if Path(path).stat().st_size >= 2**31:
                raise FormatError(
                    f"'{path}' is over 2 GiB, which no ONNX model file can be. If it holds "
                    "external data, give the .onnx file beside it."
                )
            return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise FormatError(
            f"'{path}' is cut off, or is not an ONNX model. A .json graph or a .pt2 program can be "
            "analysed and planned too, but only ONNX is profiled and split here. For PyTorch, see "
            "tensorlogic.pytorch."
        ) from error
