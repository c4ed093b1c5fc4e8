"""Running a model's own code without its weights, and without computing anything large.

Tensors are on the meta device, so they have shapes and no elements. But model code also looks at
values, as Transformers does to see whether it needs a mask. So a small tensor that follows from
integer inputs alone also has *concrete values*: CPU storage, on which its operators run again.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tensorlogic.pytorch.importer.work import arguments, description, name_of, tensors_of

META, CPU = torch.device("meta"), torch.device("cpu")
# Enough for the positions and the padding of any batch, and still quick to compute.
MOST_ELEMENTS = 2**22


class ConcreteValues:
    """Recordings of one model may share the `results` that meta kernels have given."""

    def __init__(self, results: dict[tuple[Any, str], Any] | None = None) -> None:
        self._real = WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()
        self._stand_ins = WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()
        self._results = {} if results is None else results

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A meta tensor like this one. Integers that are on meta already are taken to be ones."""
        if tensor.is_meta and tensor.is_floating_point() and tensor.numel() > 1:
            return tensor
        storage = tensor.untyped_storage()
        if storage not in self._stand_ins:
            self._stand_ins[storage] = _zeros(storage.nbytes(), META)
        meta = _laid_out_like(tensor, self._stand_ins[storage])
        if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.numel() == 1:
            self.remember(meta, torch.ones((), device=CPU) if tensor.is_meta else tensor)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(meta, tensor.requires_grad)
        return meta

    def remember(self, meta: torch.Tensor, value: torch.Tensor) -> None:
        storage = meta.untyped_storage()
        if storage.nbytes() <= MOST_ELEMENTS * meta.element_size():
            if (real := self._real.get(storage)) is None:
                real = self._real[storage] = _zeros(storage.nbytes(), CPU)
            # An expanded tensor repeats its elements, so one of each is written.
            once = tuple(slice(None if stride else 1) for stride in meta.stride())
            _laid_out_like(meta, real)[once].copy_(value.detach().expand(meta.shape)[once])

    def knows(self, tensor: torch.Tensor) -> bool:
        return self.value(tensor) is not None

    def value(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not tensor.is_meta:
            return tensor
        real = self._real.get(tensor.untyped_storage())
        return None if real is None else _laid_out_like(tensor, real)

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Runs a non-composite operator on meta tensors, and on their values if all are known."""
        given = tensors_of((args, kwargs))
        is_known = all(t.numel() <= MOST_ELEMENTS and self.value(t) is not None for t in given)

        def run_on_cpu() -> Any:
            real = tree_map_only(torch.Tensor, self.value, (args, kwargs))
            real_args, real_kwargs = tree_map_only(torch.device, lambda _: CPU, real)
            return operator(*real_args, **real_kwargs)

        # A processor has no histogram of integers, which models take on any other device.
        is_known &= operator is not torch.ops.aten.histc.default
        if is_known and _depends_on_values(operator):
            return tree_map_only(torch.Tensor, self._with_value, run_on_cpu())
        if operator is torch.ops.aten.index.Tensor and not is_known:
            # A mask that is known sizes the result, even if the tensor's own values are not.
            args = (args[0], [part for index in args[1] for part in self._positions(index)])
        meta_args, meta_kwargs = map_arguments(self._on_meta, (args, kwargs))
        if not given and "device" in (argument.name for argument in operator._schema.arguments):
            meta_kwargs["device"] = META
        result = self._shapes_of(operator, meta_args, meta_kwargs)

        made = tensors_of(result)
        is_known &= all(tensor.numel() <= MOST_ELEMENTS for tensor in made)
        wanted = kwargs.get("device") or (META if any(t.is_meta for t in given) else CPU)
        if is_known and wanted == CPU:
            return run_on_cpu()
        if operator.is_view:
            return result
        if is_known:
            for meta, value in zip(made, tensors_of(run_on_cpu()), strict=True):
                self.remember(meta, value)
        else:
            for meta in made:
                self._real.pop(meta.untyped_storage(), None)
        return result

    def _positions(self, index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        is_mask = index is not None and index.dtype == torch.bool and index.ndim > 0
        mask = self.value(index) if index is not None and is_mask else None
        return (index,) if mask is None else mask.nonzero(as_tuple=True)

    def _on_meta(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_meta:
            return self.stand_in(value)
        return META if isinstance(value, torch.device) else value

    def _shapes_of(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """The result on the meta device. It is memoized, as meta kernels are slow."""
        if operator.__name__.startswith("_grouped_mm") and args[0].ndim == 2:
            # Its meta kernel accepts only bfloat16. Two matrices give the experts' gradient.
            offsets = arguments(operator, args, kwargs)["offs"]
            experts = [len(offsets)] if args[1].ndim == 2 else []
            return args[0].new_empty(*experts, len(args[0]), args[1].shape[-1])
        if operator.is_view or operator._schema.is_mutable:
            return operator(*args, **kwargs)
        key = (operator, repr(map_arguments(description, (args, kwargs))))
        if key in self._results:
            shape, strides, dtype = self._results[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device=META)
        result = operator(*args, **kwargs)
        given = [tensor.untyped_storage() for tensor in tensors_of((args, kwargs))]
        if isinstance(result, torch.Tensor) and not any(
            result.untyped_storage() is s for s in given
        ):
            self._results[key] = description(result)
        return result

    def _with_value(self, value: torch.Tensor) -> torch.Tensor:
        meta = torch.empty_like(value, device=META)
        self.remember(meta, value)
        return meta


class WithoutOverflow(ConcreteValues):
    """Models in float16 ask whether their activations have overflowed, and are told no."""

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = super().run(operator, args, kwargs)
        if name_of(operator) in ("any", "all") and result.ndim == 0 and not self.knows(result):
            self.remember(result, torch.tensor(name_of(operator) == "all"))
        return result


@cache
def _depends_on_values(operator: Any) -> bool:
    return any(
        tag.name in ("data_dependent_output", "dynamic_output_shape") for tag in operator.tags
    )


def map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    """As `tree_map`, which is several times slower, for the arguments of an operator."""
    if (kind := type(value)) is tuple or kind is list:
        return kind([map_arguments(change, member) for member in value])
    if isinstance(value, dict):
        return {name: map_arguments(change, member) for name, member in value.items()}
    return change(value)


class KeepingLiterals(TorchFunctionMode):
    """Makes tensors from Python literals on the CPU, as the meta device would lose the values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            args = (
                args[0],
                tuple(torch.tensor(i, device=CPU) if _is_literal(i) else i for i in args[1]),
            )
        elif func in (torch.tensor, torch.as_tensor) and not tensors_of(args):
            return func(*args, **kwargs | {"device": CPU}).to(kwargs.get("device") or CPU)
        return func(*args, **kwargs)


def _is_literal(index: Any) -> bool:
    return isinstance(index, list) and len(index) > 0 and all(isinstance(i, int) for i in index)


def _zeros(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    return torch.zeros(nbytes, dtype=torch.uint8, device=device).untyped_storage()


def _laid_out_like(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    empty = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def without_weights(model: torch.nn.Module, values: ConcreteValues) -> Iterator[None]:
    """Afterwards the model is as it was, whatever a pass has cached on its modules."""

    def emptied(value: Any) -> Any:
        return values.stand_in(value) if isinstance(value, torch.Tensor) else value

    saved = {module: vars(module) for module in model.modules()}
    try:
        for module, attributes in saved.items():
            # A pass then changes only copies of the tables of parameters, buffers and caches.
            own = {k: copy.copy(v) if type(v) in (dict, list) else v for k, v in attributes.items()}
            for table in (own, own["_parameters"], own["_buffers"]):
                table.update({name: emptied(value) for name, value in table.items()})
            object.__setattr__(module, "__dict__", own)
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, attributes in saved.items():
            object.__setattr__(module, "__dict__", attributes)
