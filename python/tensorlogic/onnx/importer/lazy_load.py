"""A model's file without its large weights, which are left where they lie, as external data.

Protobuf copies all that it parses, and a plan needs only the weights' shapes. So the fields that
lead to a weight's bytes are walked here, and all others are handed on as they are.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

_LARGE = 2**14
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
# Protobuf's wire types, other than those of a fixed width.
_VARINT, _DELIMITED, _WIDTHS = 0, 2, {1: 8, 5: 4}


def load_without_weights(path: Path) -> onnx.ModelProto:
    if path.stat().st_size < _LARGE:
        return onnx.ModelProto.FromString(path.read_bytes())
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        rest, graphs = _without(data, range(len(data)), _GRAPH)
        model = onnx.ModelProto.FromString(rest)
        for graph in graphs:
            rest, weights = _without(data, graph, _INITIALIZER)
            model.graph.MergeFromString(rest)
            for weight in weights:
                _add_weight(model.graph.initializer.add(), data, weight, path.name)
    return model


def _add_weight(tensor: onnx.TensorProto, data: mmap.mmap, span: range, location: str) -> None:
    rest, raw = _without(data, span, _RAW_DATA) if len(span) >= _LARGE else (b"", [])
    tensor.MergeFromString(rest if raw else data[span.start : span.stop])
    if raw:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
        tensor.external_data.add(key="offset", value=str(raw[-1].start))


def _without(data: mmap.mmap, message: range, number: int) -> tuple[bytes, list[range]]:
    """The message less the fields of this number, and where the contents of those lie."""
    kept, found, start = [], [], message.start
    for tag, first, contents in _fields(data, message):
        if tag == number << 3 | _DELIMITED:
            kept.append(data[start:first])
            found.append(contents)
            start = contents.stop
    return b"".join([*kept, data[start : message.stop]]), found


def _fields(data: mmap.mmap, message: range) -> Iterator[tuple[int, int, range]]:
    """Each one's tag, start and contents."""
    at = message.start
    while at < message.stop:
        tag, after = _varint(data, at)
        if tag & 7 in _WIDTHS:
            contents = range(after, after + _WIDTHS[tag & 7])
        else:
            value, after = _varint(data, after)
            contents = range(after, after + (value if tag & 7 == _DELIMITED else 0))
        if contents.stop > message.stop or tag & 7 not in (_VARINT, _DELIMITED, *_WIDTHS):
            raise DecodeError
        yield tag, at, contents
        at = contents.stop


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise DecodeError
