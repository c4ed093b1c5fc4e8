"""An ONNX model that is to run, and so needs its external data."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir
from onnx.external_data_helper import uses_external_data

from tensorlogic._files import accessing
from tensorlogic.errors import FormatError
from tensorlogic.importers import Model, local_path
from tensorlogic.importers.onnx import read_model
from tensorlogic.inference.batches import Port


class Source:
    def __init__(self, model: Model) -> None:
        self.origin = local_path(model)
        self.proto, self.model = read_model(self.origin)
        self._path = (
            Path("model") if isinstance(self.origin, onnx.ModelProto) else Path(self.origin)
        )
        self.folder = self._path.absolute().parent
        for location in {
            _entries(tensor).get("location", "") for tensor in external_tensors(self.proto)
        }:
            if PurePosixPath(location).is_absolute() or ".." in Path(location).parts:
                raise FormatError(f"The external data '{location}' is outside the model's folder.")
            if isinstance(model, str) and model.startswith("hf://"):
                local_path(f"{model.rpartition('/')[0]}/{location}")
            # A model hub's cache links both the model and its data into one other folder.
            real = (self.folder / location).resolve()
            if not any(
                map(real.is_relative_to, (self.folder.resolve(), self._path.resolve().parent))
            ):
                raise FormatError(
                    f"The external data '{location}' links outside the model's folder."
                )
            if not real.is_file():
                raise FormatError(f"The external data '{self.folder / location}' is missing.")

    def ports(self) -> list[Port]:
        return [_port(value) for value in self.model.graph.inputs if value.const_value is None]

    def chunks(self, tensor: onnx.TensorProto) -> Iterator[bytes]:
        """An external tensor's bytes, a few megabytes at a time."""
        entries = _entries(tensor)
        path, offset = self.folder / entries["location"], entries.get("offset", "0")
        left = ir.serde.deserialize_tensor(tensor).nbytes
        with accessing(path), path.open("rb") as file:
            file.seek(int(offset))
            while left and (chunk := file.read(min(left, 2**24))):
                left -= len(chunk)
                yield chunk
        if left:
            raise FormatError(f"'{path}' is cut off: it lacks {left:,} bytes of '{tensor.name}'.")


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
