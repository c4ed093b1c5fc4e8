"""Predicted eager activations, beside those of a real pass with real weights."""

import weakref

import pytest

import tensorlogic as tl

torch = pytest.importorskip("torch")
pytest.importorskip("timm")
pytest.importorskip("diffusers")

from architectures import ARCHITECTURES  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from tensorlogic import pytorch  # noqa: E402


class Storages(TorchDispatchMode):
    """The most bytes that the results of real kernels hold at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tree, is_new in (((args, kwargs), False), (result, True)):
            for storage in (t.untyped_storage() for t in tree_leaves(tree) if torch.is_tensor(t)):
                self.sizes.setdefault(storage, storage.nbytes() * is_new)
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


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
