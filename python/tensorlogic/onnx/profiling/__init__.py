"""Measuring ONNX models, and this machine. What needs extras is imported on first use."""

from collections.abc import Mapping
from typing import Any

from tensorlogic._extras import needing
from tensorlogic._files import StrPath
from tensorlogic.errors import GraphError
from tensorlogic.formats.profile import Profile
from tensorlogic.importers import Model
from tensorlogic.onnx.profiling.calibration import calibrate
from tensorlogic.tasks.dask import is_collection, profile_collection

__all__ = ["calibrate", "profile"]


def profile(
    model: Model | Any,
    inputs: Mapping[str, Any] | StrPath | None = None,
    *,
    device: str | None = None,
    values: Mapping[str, Any] | None = None,
    client: Any = None,
) -> Profile:
    """Runs an ONNX model on one batch under ONNX Runtime, and records shapes, times and memory.

    `inputs` is a dict of arrays or an `.npz` file. `device` is `core` (one thread), `cpu` (all of
    them), `gpu`, one GPU, or a GPU's preset; by default, both `core` and `cpu` are timed. A
    machine that is too noisy gives a `RuntimeWarning`. `values` is as for `load`.

    A Dask collection is computed once on the `client`, for each task's time and size.
    """
    if is_collection(model):
        if inputs is not None or device is not None or values:
            raise GraphError("A Dask collection is profiled with a client, and nothing else.")
        return profile_collection(model, client)
    if inputs is None or client is not None:
        raise GraphError(
            "Give an ONNX model with its inputs, or one Dask array, bag or delayed value with a "
            "client."
        )
    with needing("onnx"):
        from tensorlogic.onnx.profiling.measuring import measure
    return measure(model, inputs, device, values or {})
