"""The PyTorch recorder: a model's operator calls, their modules, and each storage's lifetime.

The model runs without its weights. The record keeps no tensor alive, so storages are released when
they would be in a real run. The caller chooses what runs, and in which grad mode: one forward pass,
`generate()`, or a training step.
"""

import gc
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.importer.work import storage_id, tensors_of
from tensorlogic.pytorch.meta_execution import (
    ConcreteValues,
    KeepingLiterals,
    map_arguments,
    without_weights,
)

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(frozen=True)
class Operand:
    """A tensor's description. Views share a `storage` number. The repr has what decides cost."""

    storage: int = field(repr=False)
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # Of the whole storage.
    elements: int = field(repr=False)
    offset: int = field(repr=False)
    is_conj: bool = field(repr=False)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class ModuleCall(NamedTuple):
    path: str
    module: torch.nn.Module
    # The number of operator calls before it, which tells two calls of one module apart.
    start: int


@dataclass
class Call:
    """An operator that the model's code called. An `Operand` stands for each tensor."""

    operator: Any
    # Outermost first.
    modules: tuple[ModuleCall, ...]
    # The most that was allocated while it ran.
    peak_bytes: int
    # `(args, kwargs)`, or empty if the operator raised.
    arguments: tuple[Any, ...] = ()
    # What it returned, and the tensors in that.
    returned: Any = None
    results: list[Operand] = field(default_factory=list)
    is_unmasked_attention: bool = False
    is_causal: bool = False
    # The temporaries of attention that has no fused kernel.
    unfused_bytes: int = 0

    @cached_property
    def key(self) -> str:
        """Equal for calls that do the same work."""
        return repr((self.operator, self.arguments))

    @cached_property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Operand)]


@dataclass
class Allocation:
    """Made in call `first`, and released after call `last`: `None` if it outlives the recording."""

    nbytes: int
    first: int
    last: int | None = None


class Recorder(TorchDispatchMode):
    """`values` makes the stand-ins and runs the kernels. Pass a subclass to change either."""

    def __init__(
        self, model: torch.nn.Module, backend: Backend, values: ConcreteValues | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        # The number of each live storage, and the allocations by those numbers.
        self.storages = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self.allocations: dict[int, Allocation] = {}
        self.live_bytes = self._allocated_bytes = self._depth = 0
        self._model, self._backend, self._values = model, backend, values or ConcreteValues()
        self._paths = {module: path for path, module in model.named_modules()}
        self._modules: tuple[ModuleCall, ...] = (ModuleCall("", model, 0),)
        self._numbers, self._is_finished = count(), False

    @contextmanager
    def recording(self, inputs: Any) -> Iterator[Any]:
        """Takes the model's weights away, and yields `inputs` with a stand-in for each tensor.

        Under `torch.inference_mode` an operator such as `linear` is one call, as in an exported
        program. In other grad modes autograd splits it first, and the parts are recorded.
        """
        with self._single_threaded_without_gc(), ExitStack() as stack:
            stack.enter_context(without_weights(self._model, self._values))
            stand_ins = tree_map_only(torch.Tensor, self._values.stand_in, inputs)
            stack.enter_context(register_module_forward_pre_hook(self._enter))
            stack.enter_context(register_module_forward_hook(self._leave, always_call=True))
            with KeepingLiterals(), self:
                yield stand_ins
            self._is_finished = True

    @contextmanager
    def _single_threaded_without_gc(self) -> Iterator[None]:
        with ExitStack() as stack:
            if gc.isenabled():
                # A real run cannot count on the garbage collector to free tensors in cycles.
                gc.disable()
                stack.callback(gc.enable)
            # The few real kernels are small, and idle threads would spin between them.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            yield

    def operand(self, tensor: torch.Tensor) -> Operand:
        storage = tensor.untyped_storage()
        if (number := self.storages.get(storage)) is None:
            number = self.storages[storage] = next(self._numbers)
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        elements = storage.nbytes() // tensor.element_size()
        return Operand(number, *layout, elements, int(tensor.storage_offset()), tensor.is_conj())

    def _describe(self, value: Any) -> Any:
        return self.operand(value) if isinstance(value, torch.Tensor) else value

    def _enter(self, module: torch.nn.Module, _args: Any) -> None:
        if module in self._paths:
            self._modules += (ModuleCall(self._paths[module], module, len(self.calls)),)

    def _leave(self, module: torch.nn.Module, _args: Any, _result: Any) -> None:
        if module in self._paths:
            self._modules = self._modules[:-1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._depth == 0:
            self.calls.append(Call(func, self._modules, self.live_bytes))
        self._depth += 1
        try:
            result = self._run(func, args, kwargs or {})
        finally:
            self._depth -= 1
        if self._depth == 0:
            call = self.calls[-1]
            call.arguments = map_arguments(self._describe, (tuple(args), kwargs or {}))
            if isinstance(result, torch.Tensor):
                call.returned = self.operand(result)
                call.results = [call.returned]
            elif tensors := tensors_of(result):
                call.returned = map_arguments(self._describe, list(result))
                call.results = [*map(self.operand, tensors)]
        return result

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is ATTENTION:
            with self:
                return self._attend(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
            # Running its parts reveals the temporaries that it allocates.
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        return self._run_kernel(operator, args, kwargs)

    def _run_kernel(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = self._values.run(operator, args, kwargs)
        if operator.is_view or operator._schema.is_mutable:
            return result
        seen = {storage_id(tensor) for tensor in tensors_of((args, kwargs))}
        for tensor in tensors_of(result):
            if storage_id(tensor) not in seen:
                seen.add(storage_id(tensor))
                self._allocate(tensor.untyped_storage())
        return result

    def _attend(self, *args: Any, **kwargs: Any) -> Any:
        """Allocates as a fused kernel does. The meta kernel would allocate the attention scores."""
        query, key, value = args[:3]
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        self.calls[-1].is_unmasked_attention = mask is None
        self.calls[-1].is_causal = args[5] if len(args) > 5 else kwargs.get("is_causal", False)
        has_dense_rows = all(
            t.stride(-1) == 1 or t.shape[-1] == 1 for t in tensors_of((args, mask))
        )
        if not (has_dense_rows and self._backend.fuses(query, key, value)):
            before = self._allocated_bytes
            result = ATTENTION._op_dk(_COMPOSITE, *args, **kwargs)
            self.calls[-1].unfused_bytes = self._allocated_bytes - before
            return result
        # The kernel keeps a log-sum-exp for each query, and converts a boolean mask to floats.
        workspace = [query.new_empty(query.shape[:-1], dtype=torch.float32)]
        if mask is not None and mask.dtype == torch.bool:
            workspace.append(query.new_empty(mask.shape))
        if query.shape[-1] == value.shape[-1]:
            return torch.empty_like(query)
        return query.new_empty(*query.shape[:-1], value.shape[-1])

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        allocation = Allocation(storage.nbytes(), len(self.calls) - 1)
        self.storages[storage] = number = next(self._numbers)
        self.allocations[number] = allocation
        self.live_bytes += allocation.nbytes
        self._allocated_bytes += allocation.nbytes
        self.calls[-1].peak_bytes = max(self.calls[-1].peak_bytes, self.live_bytes)
        weakref.finalize(storage, self._free, allocation)

    def _free(self, allocation: Allocation) -> None:
        self.live_bytes -= allocation.nbytes
        if not self._is_finished:
            allocation.last = len(self.calls) - 1
