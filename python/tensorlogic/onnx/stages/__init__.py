"""Cutting a plan of an ONNX model into stages. The writer needs extras, so it is imported late."""

from collections.abc import Mapping
from typing import Any

from tensorlogic._extras import needing
from tensorlogic._files import StrPath
from tensorlogic.formats.stages import Split
from tensorlogic.importers import Model
from tensorlogic.planning import Plan

__all__ = ["Split", "split"]


def split(
    model: Model,
    plan: Plan | StrPath,
    folder: StrPath,
    *,
    inputs: Mapping[str, Any] | StrPath | None = None,
) -> Split:
    """Writes a plan of an ONNX model, or its file, as self-contained stages for `Pipeline`.

    With `inputs`, the stages must give the whole model's outputs bit for bit. The folder appears
    whole or not at all. It may replace an earlier split, but nothing else.
    """
    with needing("onnx"):
        from tensorlogic.onnx.stages.writing import write_stages
    return write_stages(model, plan, folder, inputs)
