"""The memory of a real eager pass."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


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
