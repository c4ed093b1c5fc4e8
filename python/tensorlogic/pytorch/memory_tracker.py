"""Watching an eager pass: the operators that it calls, what each allocates, and for how long."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tensorlogic.pytorch.importer.work import name_of, storage_id, tensors_of
from tensorlogic.pytorch.meta_execution import KeepingLiterals, Shadows, without_weights

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass
class Call:
    """An operator that the model's code called, and the most that was live while it ran."""

    module: torch.nn.Module
    name: str
    shape: tuple[int, ...] | None = None
    peak_bytes: int = 0
    is_unmasked_attention: bool = False
    is_causal: bool = False


@dataclass
class Allocation:
    """Made in one call. It is freed after another, or else outlives the pass."""

    nbytes: int
    first: int
    last: int | None = None


def watch(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], on_cpu: bool
) -> tuple[list[Call], list[Allocation]]:
    """Raises whatever the model does when it is run without weights."""
    watcher = Watcher(model, on_cpu)
    with watcher.watching(args, kwargs) as (args, kwargs):
        outputs = model(*args, **kwargs)
        allocations = [Allocation(a.nbytes, a.first, a.last) for a in watcher.allocations]
        del outputs
    return watcher.calls, allocations


class Watcher(TorchDispatchMode):
    def __init__(self, model: torch.nn.Module, on_cpu: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shadows, self._on_cpu = Shadows(), on_cpu
        self.calls: list[Call] = []
        self.allocations: list[Allocation] = []
        self._known, self._modules = set(model.modules()), [model]
        self._live = self._depth = 0

    @contextmanager
    def watching(self, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
        """Takes the model's weights away, and gives the stand-ins for its arguments."""
        with ExitStack() as stack:
            if gc.isenabled():
                # What only the collector would free may stay for the whole pass.
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(without_weights(self._modules[0], self.shadows))
            stand_ins = tree_map_only(torch.Tensor, self.shadows.stand_in, (args, kwargs))
            stack.enter_context(register_module_forward_pre_hook(self.enter))
            stack.enter_context(register_module_forward_hook(self.leave, always_call=True))
            # In this mode an operator such as `linear` arrives whole, as it stands in the trace.
            with torch.inference_mode(), KeepingLiterals(), self:
                yield stand_ins

    def enter(self, module: torch.nn.Module, _args: Any) -> None:
        if module in self._known:
            self._modules.append(module)

    def leave(self, module: torch.nn.Module, _args: Any, _result: Any) -> None:
        if module in self._known:
            self._modules.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._depth == 0:
            name = name_of(func)
            self.calls.append(Call(self._modules[-1], name, peak_bytes=self._live))
        self._depth += 1
        try:
            result = self._run(func, args, kwargs or {})
        finally:
            self._depth -= 1
        if self._depth == 0:
            self.calls[-1].shape = next((tuple(t.shape) for t in tensors_of(result)), None)
        return result

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is ATTENTION:
            with self:
                return self._attend(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
            # Its parts show what it allocates on the way.
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        result = self.shadows.run(operator, args, kwargs)
        seen = {storage_id(tensor) for tensor in tensors_of((args, kwargs))}
        for tensor in () if operator.is_view or operator._schema.is_mutable else tensors_of(result):
            if storage_id(tensor) not in seen:
                seen.add(storage_id(tensor))
                self._allocate(tensor.untyped_storage())
        return result

    def _attend(self, *args: Any, **kwargs: Any) -> Any:
        """The meta device always writes out the scores, but a fused kernel never does."""
        query, _, value = args[:3]
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        self.calls[-1].is_unmasked_attention = mask is None
        self.calls[-1].is_causal = args[5] if len(args) > 5 else kwargs.get("is_causal", False)
        is_usual = query.shape[-1] == value.shape[-1]
        has_dense_rows = all(
            t.stride(-1) == 1 or t.shape[-1] == 1 for t in tensors_of((args, mask))
        )
        if query.ndim != 4 or not has_dense_rows or (self._on_cpu and not is_usual):
            return ATTENTION._op_dk(_COMPOSITE, *args, **kwargs)
        # The kernel adds its mask to the scores, and notes a sum for each row of them.
        workspace = [query.new_empty(query.shape[:-1], dtype=torch.float32)]
        if mask is not None and mask.dtype == torch.bool:
            workspace.append(query.new_empty(mask.shape))
        if is_usual:
            return torch.empty_like(query)
        return query.new_empty(*query.shape[:-1], value.shape[-1])

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        allocation = Allocation(storage.nbytes(), len(self.calls) - 1)
        self.allocations.append(allocation)
        self._live += allocation.nbytes
        self.calls[-1].peak_bytes = max(self.calls[-1].peak_bytes, self._live)
        weakref.finalize(storage, self._free, allocation)

    def _free(self, allocation: Allocation) -> None:
        self._live -= allocation.nbytes
        allocation.last = len(self.calls) - 1
