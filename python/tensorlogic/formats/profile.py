"""The profile, and its file."""

from typing import Any, Self

import msgspec

from tensorlogic import _files
from tensorlogic._numbers import Amount, Contention

FORMAT, VERSION = "tensorlogic-profile", 1


class Memory(msgspec.Struct, frozen=True):
    """What a session added to its process: once it was loaded, and once it had run."""

    loaded: Amount
    running: Amount


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    """What `profile` saw of one model on one batch. Give it to `load`."""

    format: str = FORMAT
    version: int = VERSION
    fingerprint: str
    # Shapes by tensor name.
    inputs: dict[str, list[Amount]]
    shapes: dict[str, list[Amount]]
    # By device: each node's time, and the runs' interquartile range over their median.
    times_ns: dict[str, list[Amount]]
    noise: dict[str, float]
    # By device, for a processor.
    memory_bytes: dict[str, Memory] | msgspec.UnsetType = msgspec.UNSET
    contention: dict[str, Contention] | msgspec.UnsetType = msgspec.UNSET
    # Of a Dask collection: the size of each task's result.
    nbytes: list[Amount] | msgspec.UnsetType = msgspec.UNSET
    # The inputs that were fixed.
    values: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET

    def save(self, path: _files.StrPath) -> None:
        _files.write_whole(path, msgspec.json.encode(self) + b"\n")

    @classmethod
    def load(cls, path: _files.StrPath) -> Self:
        return _files.decode_ours(_files.read_text(path), cls, FORMAT, VERSION, path)

    def __repr__(self) -> str:
        return f"<Profile on {', '.join(self.times_ns)}>"
