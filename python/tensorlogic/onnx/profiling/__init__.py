"""Measuring ONNX models, and this machine. What needs extras is imported on first use."""

from collections.abc import Mapping
from typing import Any

from tensorlogic._extras import needing
from tensorlogic._files import StrPath
from tensorlogic.formats.profile import Profile
from tensorlogic.importers import Model
from tensorlogic.onnx.profiling.calibration import calibrate

__all__ = ["calibrate", "profile"]


def profile(
    model: Model,
    inputs: Mapping[str, Any] | StrPath,
    *,
    device: str | None = None,
    values: Mapping[str, Any] | None = None,
) -> Profile:
    """Runs an ONNX model on one batch under ONNX Runtime, and records shapes, times and memory.

    `inputs` is a dict of arrays or an `.npz` file. `device` is `core` (one thread), `cpu` (all of
    them), `gpu`, one GPU, or a GPU's preset; by default, both `core` and `cpu` are timed. A
    machine that is too noisy gives a `RuntimeWarning`. `values` is as for `load`.
    """
    with needing("onnx"):
        from tensorlogic.onnx.profiling.measuring import measure
    return measure(model, inputs, device, values or {})
