"""Reading users' files, and writing ours whole or not at all."""

import math
import os
import platform
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeVar

import msgspec
import numpy as np

from tensorlogic.errors import FormatError

StrPath = str | os.PathLike[str]
T = TypeVar("T")
# What reading an archive and its arrays can raise.
_DAMAGED = (
    zipfile.BadZipFile,
    zlib.error,
    ValueError,
    EOFError,
    NotImplementedError,
    RuntimeError,
    TokenError,
)


@contextmanager
def accessing(path: StrPath, verb: str = "read") -> Iterator[None]:
    if "\0" in str(path):
        raise FormatError(f"Cannot {verb} {str(path)!r}: a path cannot hold a null character.")
    try:
        yield
    except OSError as error:
        raise FormatError(f"Cannot {verb} '{path}': {error.strerror or error}.") from error


def read_text(path: StrPath) -> str:
    try:
        with accessing(path):
            text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(
            f"'{path}' is not UTF-8 text. If it is the right file, save it as UTF-8."
        ) from error
    if not text.strip():
        raise FormatError(f"'{path}' is empty.")
    return text


def read_arrays(path: StrPath, most_rows: int | None = None) -> dict[str, Any]:
    """An `.npz` file. Nothing in it is ever unpickled, and no array is read before all headers."""
    try:
        with accessing(path), zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                _check_header(archive, entry, most_rows, path)
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(
                    archive.open(name), allow_pickle=False
                )
                for name in archive.namelist()
            }
    except MemoryError:
        raise FormatError(f"The arrays in '{path}' need more memory than there is.") from None
    except _DAMAGED as error:
        raise FormatError(
            f"'{path}' is not an .npz file of plain arrays ({error}). Pickles are never loaded: "
            "save numbers or strings with numpy.savez."
        ) from error


def _check_header(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, most_rows: int | None, path: StrPath
) -> None:
    npy, name = np.lib.format, entry.filename.removesuffix(".npy")
    with archive.open(entry) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    if most_rows is not None and max(shape, default=0) > most_rows:
        raise FormatError(
            f"In '{path}', '{name}' has {max(shape):,} entries, past the limit of {most_rows:,}."
        )
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > entry.file_size:
        raise FormatError(f"'{path}' is cut off: '{name}' is too short for its shape {shape}.")


def decode(text: str, schema: type[T], path: StrPath, what: str) -> T:
    try:
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, RecursionError, FormatError) as error:
        raise FormatError(f"'{path}' is not a valid {what}: {str(error).rstrip('.')}.") from error


class Envelope(msgspec.Struct):
    """The keys that every file of ours has."""

    format: object = None
    version: object = None

    def require(self, format: str, version: int, path: StrPath) -> None:
        if self.format != format:
            found = f"a {self.format} file" if isinstance(self.format, str) else "something else"
            raise FormatError(f"'{path}' should be a {format} file, but is {found}.")
        if type(self.version) not in (int, float):
            raise FormatError(f"In '{path}', the version must be a number, not {self.version!r}.")
        if self.version != version:
            raise FormatError(
                f"'{path}' has format version {self.version}, and this release reads version "
                f"{version}. Open it with the release that wrote it, or a later one."
            )


def decode_ours(text: str, schema: type[T], format: str, version: int, path: StrPath) -> T:
    decode(text, Envelope, path, f"{format} file").require(format, version, path)
    return decode(text, schema, path, f"{format} file")


def draft_beside(target: Path, suffix: str) -> Path:
    """A hidden name to write under. It first removes those that a killed process here has left."""
    import psutil

    machine = f".tensorlogic-{zlib.crc32(platform.node().encode()):08x}"
    for old in target.parent.glob(f"{machine}-*-*.*"):
        owner = old.name.split("-")[2]
        if owner.isdecimal() and len(owner) < 10 and not psutil.pid_exists(int(owner)):
            with suppress(OSError):
                shutil.rmtree(old) if old.is_dir() else old.unlink()
    return target.with_name(f"{machine}-{os.getpid()}-{os.urandom(4).hex()}.{suffix}")


def write_whole(path: StrPath, data: bytes) -> None:
    with accessing(path, "write"):
        given = Path(path)
        if given.exists() and not given.is_file():
            # A pipe or a terminal cannot be replaced, and a folder refuses.
            given.write_bytes(data)
            return
        target = given.resolve()
        draft = draft_beside(target, "tmp")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
