"""Engines: what loads a checkpoint and generates with it.

An engine takes a `Request`. It decides the types, the sizes of the weights as it holds them and
the layouts that it can run, has the core plan those, and writes what launches the result.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tensorlogic import _text as text
from tensorlogic.llm.request import Request, RequestShape
from tensorlogic.planning import Plan


class MemoryUse(NamedTuple):
    """A device's bytes by role. They add up to its peak."""

    weights: int
    kv_cache: int
    activations: int
    # What an engine sets aside. The headroom of a device is already left out of its capacity.
    reserved: int = 0

    def spelled(self) -> str:
        roles = ("of weights", "of KV cache", "of activations", "reserved")
        parts = [f"{text.size(size)} {role}" for size, role in zip(self, roles, strict=True)]
        parts = parts if self.reserved else parts[:-1]
        return f"{', '.join(parts[:-1])} and {parts[-1]}"


class Deployment(NamedTuple):
    """One way to run a request, as the core has checked it."""

    prefill: Plan
    # The last step, with the KV cache at its largest.
    decode: Plan
    # TTFT and TPOT.
    first_token_ns: int
    token_ns: int
    memory: list[MemoryUse]
    weight_bytes: int
    cache_bytes: int
    dtype: str
    device_map: dict[str, int | str] | None
    # `None` if the engine cannot load it so. The first note then says why.
    launch: str | None
    notes: Sequence[str]


class Shortfall(NamedTuple):
    """Why a request does not fit. Devices are positions in the cluster."""

    # The device that is short, what it would need to hold, and what it has.
    device: int
    needs: MemoryUse
    capacity_bytes: int | None
    # A device of which so many more may do.
    roomiest: int
    more_devices: int | None
    # Whether there is room for the weights, so that a smaller load may fit.
    weights_fit: bool
    notes: Sequence[str]


class Engine(Protocol):
    # What it can quantize to as it loads, the mildest first.
    QUANTIZATIONS: Sequence[str]

    def __init__(self, request: Request) -> None: ...

    def deploy(self, shape: RequestShape) -> Deployment | None:
        """The fastest that fits."""

    def largest(self, field: str) -> int:
        """The largest `batch` or `prompt` that has a deployment, with the rest as requested."""

    def largest_as_deployed(self, field: str) -> int:
        """The same for the request's own deployment, unchanged."""

    def shortfall(self) -> Shortfall: ...
