"""Weights that lie in files: beside the model, on the hub, or within the model's own file."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir

from tensorlogic._files import accessing
from tensorlogic._hub import HubName
from tensorlogic.errors import FormatError
from tensorlogic.onnx.hub import download_beside


class ExternalData:
    """`address` is where the model at `path` came from, if that is the hub."""

    def __init__(self, path: Path, address: HubName | None = None) -> None:
        self._path, self._address, self._found = path.absolute(), address, dict[str, Path]()

    def find(self, location: str) -> Path:
        """The real path of a file that the model names, which is fetched if it must be."""
        if location not in self._found:
            self._found[location] = self._find(location)
        return self._found[location]

    def _find(self, location: str) -> Path:
        is_absolute = PurePosixPath(location).is_absolute() or Path(location).is_absolute()
        if is_absolute or ".." in Path(location).parts or "\0" in location:
            raise FormatError(f"The external data '{location}' is outside the model's folder.")
        path = self._path.parent / location
        if self._address is not None and not path.exists():
            download_beside(self._address, self._path, location)
        if not any(map(path.resolve().is_relative_to, self._homes())):
            raise FormatError(f"The external data '{location}' links outside the model's folder.")
        if not path.is_file():
            raise FormatError(f"The external data '{path}' is missing.")
        return path.resolve()

    def _homes(self) -> Iterator[Path]:
        """The hub's cache links each file into its repository's blobs, or into those of all."""
        yield self._path.parent.resolve()
        yield self._path.resolve().parent
        for folder in self._path.parents:
            if folder.name == "snapshots" and "--" in folder.parent.name:
                yield from ((own / "blobs").resolve() for own in folder.parents[:2])

    def chunks(self, location: str, offset: int, nbytes: int, name: str) -> Iterator[bytes]:
        """A tensor's bytes, a few megabytes at a time."""
        with accessing(path := self.find(location)), path.open("rb") as file:
            file.seek(offset)
            while nbytes and (chunk := file.read(min(nbytes, 2**24))):
                nbytes -= len(chunk)
                yield chunk
        if nbytes:
            raise FormatError(f"'{path}' is cut off: it lacks {nbytes:,} bytes of '{name}'.")

    def attach(self, model: ir.Model) -> None:
        """Lets the model's external weights be read, if a shape turns out to depend on one."""
        for graph in (model.graph, *model.graph.subgraphs()):
            for value in graph.initializers.values():
                if isinstance(stored := value.const_value, ir.ExternalTensor):
                    read = partial(self._read, stored)
                    value.const_value = ir.LazyTensor(
                        read, stored.dtype, stored.shape, cache=True, name=stored.name
                    )

    def _read(self, stored: ir.ExternalTensor) -> ir.TensorProtocol:
        where = (str(stored.location), stored.offset or 0, stored.nbytes, stored.name or "")
        tensor = onnx.TensorProto(data_type=stored.dtype, dims=stored.shape.numpy())
        tensor.raw_data = b"".join(self.chunks(*where))
        return ir.serde.deserialize_tensor(tensor)
