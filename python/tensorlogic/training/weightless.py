"""Recording under autograd, on tensors that say they are on the CPU but have no elements.

Autocast, the choice of an attention kernel and Transformers' masks all treat the meta device
differently from a real one. A `Weightless` tensor wraps a meta tensor and passes for a CPU tensor,
so that code runs as it really would. The recorder unwraps it below autograd.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.importer.work import name_of, tensors_of
from tensorlogic.pytorch.meta_execution import CPU, META, WithoutOverflow, map_arguments
from tensorlogic.pytorch.pricing import is_multi_tensor
from tensorlogic.pytorch.recorder import Recorder

aten = torch.ops.aten
# The sequence number of autograd's AccumulateGrad nodes, and ours for a call outside autograd. Both
# are above any other.
ACCUMULATING, _OUTSIDE_AUTOGRAD = 2**64 - 1, 2**64


class TrainingValues(WithoutOverflow):
    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is aten._local_scalar_dense.default and self._is_unknown_float(args[0]):
            # A loss or a norm, on which no size depends.
            return 1.0
        if operator is aten.mkldnn_rnn_layer.default:
            return _with_workspace(operator, args)
        is_update = operator._schema.is_mutable and is_multi_tensor(name_of(operator))
        if is_update and not self.knows(args[0][0]):
            return None
        result = super().run(operator, args, kwargs)
        if operator is aten.rand.default and result.ndim == 0:
            # LayerDrop keeps a layer whose draw is high enough. The peak is when it keeps all.
            self.remember(result, torch.ones(()))
        return result

    def _is_unknown_float(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() and not self.knows(tensor)

    def weightless(self, tensor: torch.Tensor) -> "Weightless":
        """A stand-in, which keeps the values of a small integer tensor."""
        return Weightless(self.stand_in(tensor.detach()), self)


class Weightless(torch.Tensor):
    meta: torch.Tensor
    known: TrainingValues
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: torch.Tensor, known: TrainingValues) -> Self:
        self = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=CPU
        )
        self.meta, self.known = meta, known
        return self

    def __init__(self, meta: torch.Tensor, known: TrainingValues) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} was called outside a recording.")

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Any) -> None:
        torch.Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.meta = new.meta

    def tolist(self) -> Any:
        with _disable_current_modes():
            if (value := self.known.value(self.meta)) is None:
                raise RuntimeError("tolist() reads values that depend on the weights.")
            return value.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Weightless({tuple(self.shape)}, {self.dtype})"

    def as_parameter(self, requires_grad: bool) -> Self:
        self._is_param = True
        self.requires_grad_(requires_grad)
        return self


class AutogradRecorder(Recorder):  # type: ignore[no-untyped-call]
    """Records the kernels that autograd has split operators into, in both passes."""

    _values: TrainingValues

    def __init__(self, backend: Backend, values: TrainingValues) -> None:
        super().__init__(torch.nn.Module(), backend, values)
        # For each call, the sequence number of the autograd node that made it.
        self.nodes: list[int] = []

    @contextmanager
    def training(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._single_threaded_without_gc())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if not self._backend.is_cpu:
                mkldnn: Any = torch.backends.mkldnn
                stack.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
                mkldnn.enabled = False
            with self:
                yield
            self._is_finished = True

    def storage_of(self, tensor: torch.Tensor) -> int | None:
        """The number of its allocation, if this recording made it."""
        if not isinstance(tensor, Weightless):
            return None
        number = self.storages.get(tensor.meta.untyped_storage())
        return number if number in self.allocations else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tensors_of((args, kwargs))
        if func is aten.lift_fresh.default and args[0].ndim > 0:
            return self._values.weightless(args[0])
        wrappers = {id(t.meta): t for t in given if isinstance(t, Weightless)}
        if given and not wrappers:
            # Such as an optimizer's counters, which stay on the host.
            return func(*args, **kwargs or {})
        node = torch._C._current_autograd_node()
        self.nodes.append(node._sequence_nr() if node else _OUTSIDE_AUTOGRAD)
        args, kwargs = map_arguments(_unwrapped, (args, kwargs or {}))
        if not given and "device" in (argument.name for argument in func._schema.arguments):
            kwargs["device"] = META

        def wrapped(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if not (func._schema.is_mutable and id(value) in wrappers):
                return Weightless(value, self._values)
            if torch.Tag.inplace_view in func.tags:
                with no_dispatch():
                    wrappers[id(value)].as_strided_(value.shape, value.stride())
            return wrappers[id(value)]

        return map_arguments(wrapped, super().__torch_dispatch__(func, types, args, kwargs))

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return self._run_kernel(operator, args, kwargs)


def _with_workspace(operator: Any, args: Any) -> Any:
    """Only oneDNN knows how much an LSTM keeps for its backward pass, so it is run on zeros."""

    def on(device: torch.device) -> Any:
        return partial(tree_map_only, torch.Tensor, partial(torch.zeros_like, device=device))

    with torch.enable_grad():
        return on(META)(operator(*on(CPU)(args)))


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Weightless):
        return value.meta
    return META if isinstance(value, torch.device) else value
