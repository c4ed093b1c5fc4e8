"""Predicted eager activations, beside those of a real pass with real weights."""

import runpy
from pathlib import Path

import pytest

import tensorlogic as tl

torch = pytest.importorskip("torch")
pytest.importorskip("timm")
pytest.importorskip("diffusers")

from architectures import ARCHITECTURES  # noqa: E402

from tensorlogic import pytorch  # noqa: E402

Storages = runpy.run_path(str(Path(__file__).parents[1] / "tests/storages.py"))["Storages"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_activations(row, name):
    model, inputs = ARCHITECTURES[name]()
    for config in (getattr(module, "config", None) for module in model.eval().modules()):
        if getattr(config, "use_cache", False):
            config.use_cache = False
    with torch.no_grad(), Storages() as real:
        model(**inputs)
    graph = pytorch.from_module(model, (), inputs)
    given = sum(tensor.nbytes for tensor in graph.inputs)
    usages = (tl.plan(graph, "cpu", runtime=r)._native.usage() for r in ("eager", "dataflow"))
    eager, at_last_use = (int(u.peak_bytes[0] - u.resident_bytes[0]) - given for u in usages)
    row(
        {
            "Architecture": name,
            "Real peak": f"{real.peak / 2**20:.1f} MiB",
            "Predicted ÷ real": f"{eager / real.peak:.3f}",
            "If freed at last use": f"{at_last_use / real.peak:.2f}",
        }
    )
