"""Common devices: their published figures, and the constants that were fitted to measurements."""

import re
from importlib.resources import files
from typing import Any, TypeVar

import msgspec

from tensorlogic import _core
from tensorlogic.devices.device import Link
from tensorlogic.errors import FormatError

T = TypeVar("T")
GIB = 2**30
# Assumed: what the driver's context, the libraries' workspaces and the allocator's waste take.
HEADROOM = GIB
# Assumed: a generic processor says little about any real one.
_CPU_ERROR = 0.5


class FittedLink(msgspec.Struct):
    latency_ns: int
    # The fraction of the nominal bandwidth that transfers attain.
    share: float


class Fitted(msgspec.Struct):
    """What `benches/fit_hardware.py` writes."""

    launch_ns: int
    dispatch_ns: int
    fitted_error: float
    inferred_error: float
    # Keys of a device's `efficiency`: those of all cards, and those of each card that was measured.
    shared: dict[str, float]
    cards: dict[str, dict[str, float]]
    # By kind, or by kind and card, as in "nvlink H100".
    links: dict[str, FittedLink]


class Preset(msgspec.Struct, forbid_unknown_fields=True):
    """`presets.toml` explains the fields."""

    memory: float
    tflops: dict[str, float]
    bandwidth: float
    bus: float
    name: str = ""
    type: str = "gpu"
    capability: str | None = None
    tf32: float | None = None
    nvlink: float | None = None
    bridge: float | None = None
    network: float = 12.5
    per_machine: int = 8
    like: str | None = None
    driver: str | None = None
    aliases: list[str] = []
    sources: list[str] = []
    assumed: list[str] = []

    def entry(self) -> dict[str, Any]:
        """As a device file would give it, but for its efficiency."""
        entry = {
            "type": self.type,
            "memory": round(self.memory * GIB),
            "flops": {dtype: f"{rate} TFLOP/s" for dtype, rate in self.tflops.items()},
            "bandwidth": f"{self.bandwidth} GB/s",
        }
        if self.type == "cpu":
            return entry | {"launch": "1 us"}
        times = {"launch": f"{FITTED.launch_ns} ns", "dispatch": f"{FITTED.dispatch_ns} ns"}
        capability = {"capability": self.capability} if self.capability else {}
        return entry | times | capability | {"headroom": HEADROOM}

    def efficiency(self) -> dict[str, float]:
        if self.type == "cpu":
            return {"error": _CPU_ERROR}
        own = FITTED.cards.get(self.name, {})
        errors = {f"{key}_error": FITTED.fitted_error for key in ("wide", "narrow") if key in own}
        tf32 = {"tf32": self.tf32 / self.tflops["float32"]} if self.tf32 else {}
        return FITTED.shared | self._attained() | tf32 | errors | {"error": FITTED.inferred_error}

    def _attained(self) -> dict[str, float]:
        """What was not measured is as on a similar card, or else as for the other width."""
        borrowed = find(self.like)._attained() if self.like else {}
        shares = borrowed | FITTED.cards.get(self.name, {})
        other = shares.get("wide", shares.get("narrow", 1.0))
        return {"wide": other, "narrow": other} | shares

    def link(self, kind: str, nominal_gb: float, bus: int | None = None) -> Link:
        """A link of this card, at the speed that it attains."""
        names = (f"{kind} {self.name}", f"{kind} {self.like}", kind)
        fitted = next(FITTED.links[name] for name in names if name in FITTED.links)
        rate = float(round(fitted.share * nominal_gb * 1e9))
        return Link(fitted.latency_ns, rate, msgspec.UNSET if bus is None else bus, True)

    def link_to(self, other: "Preset", machines: tuple[int, int] = (0, 0)) -> Link:
        if machines[0] != machines[1]:
            slower = min(self, other, key=lambda preset: (preset.network, preset.name))
            return slower.link("network", slower.network)
        if self.type == other.type == "cpu":
            return Link(10_000, (self.bandwidth if other is self else self.bus) * 1e9)
        if other is self and self.nvlink:
            return self.link("nvlink", self.nvlink)
        return self.link("pcie", min(self.bus, other.bus), bus=machines[0])


def _read(name: str, schema: type[T]) -> T:
    return msgspec.toml.decode(files(__package__).joinpath(name).read_bytes(), type=schema)


def preset_key(name: str) -> str:
    return re.sub(r"^(nvidia|tesla|geforce)+", "", re.sub(r"[\s_-]", "", name.lower()))


FITTED = _read("fitted.toml", Fitted)
ALL = [
    msgspec.structs.replace(preset, name=name)
    for name, preset in _read("presets.toml", dict[str, Preset]).items()
]
PRESETS = {preset_key(name): preset for preset in ALL for name in (preset.name, *preset.aliases)}


def meant_by(name: str) -> list[str]:
    """The presets that a card's name may stand for, as `a100` does for four."""
    key = preset_key(name)
    if key in PRESETS:
        return [PRESETS[key].name]
    exact = [p.name for p in ALL if preset_key(p.name) == f"rtx{key}"]
    return exact or [p.name for p in ALL if preset_key(p.name.split("-")[0]) in (key, f"rtx{key}")]


def find(name: str) -> Preset:
    if preset_key(name) in PRESETS:
        return PRESETS[preset_key(name)]
    if meant := meant_by(name):
        raise FormatError(f"'{name}' is not a preset. Write {' or '.join(meant)}.")
    names = [preset.name for preset in ALL]
    raise FormatError(
        f"'{name}' is not a preset.{_core.suggest(name, names)} The presets are "
        f"{', '.join(names)}. For other devices, give the path of a device file."
    )
