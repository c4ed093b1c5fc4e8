"""An ONNX model that is to run, and so needs its external data."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx.external_data_helper import uses_external_data

from tensorlogic.formats.stages import Port
from tensorlogic.importers import Model
from tensorlogic.onnx.importer import read_model


class Source:
    def __init__(self, model: Model, values: Mapping[str, Any]) -> None:
        self.origin = model
        self.proto, self.model, self._data, self.fixed = read_model(model, values)
        for tensor in external_tensors(self.proto):
            self._data.find(_entries(tensor).get("location", ""))

    def ports(self) -> list[Port]:
        ports = [_port(value) for value in self.model.graph.inputs if value.const_value is None]
        return ports + [Port(name, None, None, value) for name, value in self.fixed.items()]

    def runnable(self) -> tuple[onnx.ModelProto, Path | None]:
        """A copy of the model, and the folder of its external data.

        ONNX Runtime follows no link out of that folder, so the copy names the files themselves.
        """
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        entries = [
            e for t in external_tensors(model) for e in t.external_data if e.key == "location"
        ]
        paths = [self._data.find(entry.value) for entry in entries]
        folder = Path(os.path.commonpath([path.parent for path in paths])) if paths else None
        for entry, path in zip(entries, paths, strict=True):
            entry.value = Path(os.path.relpath(path, folder)).as_posix()
        return model, folder

    def chunks(self, tensor: onnx.TensorProto) -> Iterator[bytes]:
        """An external tensor's bytes, a few megabytes at a time."""
        entries, nbytes = _entries(tensor), ir.serde.deserialize_tensor(tensor).nbytes
        return self._data.chunks(
            entries["location"], int(entries.get("offset", 0)), nbytes, tensor.name
        )


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _port(value: ir.Value) -> Port:
    if not isinstance(value.type, ir.TensorType):
        return Port(value.name or "", None, None)
    extents = [
        (dim if dim >= 0 else None) if isinstance(dim, int) else dim.value
        for dim in value.shape or ()
    ]
    return Port(
        value.name or "", value.type.dtype.numpy().name, None if value.shape is None else extents
    )


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of the graph, its bodies and its functions."""
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in pending:
        yield node
        pending += [inner for graph in _graphs(node) for inner in graph.node]


def _graphs(node: onnx.NodeProto) -> Iterable[onnx.GraphProto]:
    return (graph for attribute in node.attribute for graph in (attribute.g, *attribute.graphs))


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from filter(uses_external_data, model.graph.initializer)
    for node in all_nodes(model):
        held = [t for attribute in node.attribute for t in (attribute.t, *attribute.tensors)]
        held += [tensor for graph in _graphs(node) for tensor in graph.initializer]
        yield from filter(uses_external_data, held)
