"""A device's `efficiency`: the preset's constants for its own rates, and then the user's."""

from collections.abc import Mapping
from typing import Any

from tensorlogic.devices.presets import Preset
from tensorlogic.errors import FormatError

_OF_FLOPS = [
    "wide",
    "narrow",
    "tf32",
    "convolution",
    "attention",
    "depthwise",
    "elementwise",
    "fill",
]
_OF_BANDWIDTH = ["bandwidth", "strided", "reduction", "copies", "relayout", "cache"]
_OF_BOTH = ["overlap", "wide_error", "narrow_error"]
# A preset's constants hold only for the preset's own rates.
_FITTED_TO = {"flops": _OF_FLOPS + _OF_BOTH, "bandwidth": _OF_BANDWIDTH + _OF_BOTH}
KEYS = [*_OF_FLOPS, *_OF_BANDWIDTH, *_OF_BOTH, "eager", "error"]
_AMOUNTS = ("fill", "cache")
_MAY_BE_ZERO = (*_AMOUNTS, *_OF_BOTH, "copies", "relayout", "error")


def resolve(preset: Preset | None, given: Mapping[str, Any]) -> dict[str, float]:
    """`given` is what the user wrote for the device."""
    dropped = [key for rate, keys in _FITTED_TO.items() if rate in given for key in keys]
    usual = preset.efficiency() if preset else {}
    kept = {key: value for key, value in usual.items() if key not in dropped}
    if dropped and set(kept) == {"error"}:
        kept = {}
    return kept | {key: _constant(key, value) for key, value in given.get("efficiency", {}).items()}


def _constant(key: str, value: object) -> float:
    least, most = 0 if key in _MAY_BE_ZERO else 1e-4, 1e12 if key in _AMOUNTS else 20
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise FormatError(
            f"efficiency.{key} = {value!r} must be a number from {least:g} to {most:g}, unquoted. "
            "For 80% write 0.8."
        )
    return float(value)
