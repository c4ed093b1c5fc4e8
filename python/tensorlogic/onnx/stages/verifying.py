"""Comparing what the stages give with what the whole model gives."""

from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorlogic.errors import InvalidPlanError
from tensorlogic.formats.stages import Stage
from tensorlogic.onnx.importer.structure import inner_nodes, is_random
from tensorlogic.onnx.inference.batches import Batch
from tensorlogic.onnx.inference.sessions import Session, Site
from tensorlogic.onnx.inference.source import Source
from tensorlogic.onnx.stages.parts import Part, Stager


def verify(
    source: Source,
    stager: Stager,
    parts: list[Part],
    stages: list[Stage],
    folder: Path,
    batch: Batch,
) -> tuple[list[str], list[str], list[str]]:
    """The outputs that are the same, those that are near, and the random nodes."""
    site = Site("cpu:0")
    model, data = source.runnable()
    whole = model.SerializeToString()
    expected = Session("The model", whole, site, optimize=False, data_folder=data).run(batch)[0]
    values = dict(batch)
    for stage in stages:
        values |= Session(stage.name, folder / stage.files[0], site, optimize=False).run(values)[0]

    random_nodes, tainted = [], set[ir.Value]()
    for node in stager.order:
        if is_chance := any(map(is_random, [node, *inner_nodes(node, source.model)])):
            random_nodes.append(node.name or node.op_type)
        if is_chance or tainted.intersection(stager.reads[node]):
            tainted.update(node.outputs)
    names = [value.name or "" for value in source.model.graph.outputs if value not in tainted]
    different = [name for name in names if not _is_same(values[name], expected[name])]
    # On a CPU, ONNX Runtime keeps float32 between float16 nodes, and a cut rounds that.
    rounds = any(v.dtype == ir.DataType.FLOAT16 for part in parts for v in part.inputs)
    for name in different:
        got, wanted = values[name], expected[name]
        if not (rounds and np.shape(got) == np.shape(wanted) and _is_near(got, wanted)):
            raise InvalidPlanError(
                f"The stages give another '{name}' than the whole model does. Check that the "
                "model repeats its own results, or split it without inputs."
            )
    return [*filterfalse({*different}.__contains__, names)], different, random_nodes


def _is_near(a: Any, b: Any) -> bool:
    scale = np.abs(b, dtype=float).max(initial=0, where=np.isfinite(b))
    return bool(np.allclose(a, b, rtol=0, atol=0.01 * scale, equal_nan=True))


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, np.ndarray) and a.dtype != object:
        return bool((a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()))
    return bool(np.array_equal(a, b))
