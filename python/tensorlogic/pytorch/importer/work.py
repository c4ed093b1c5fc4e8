"""What one operator does, found by running it on meta tensors: schemas overstate aliasing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from tensorlogic._kernel_math import matmul_spec
from tensorlogic._records import Factor, Kernel
from tensorlogic.pytorch.importer import axes, kernels

# FLOPs per element of the result, where PyTorch counts none.
_PER_RESULT = {
    0: "alias arange bernoulli cat chunk clone constant_pad_nd contiguous copy detach dropout "
    "embedding empty empty_like expand flatten flip full full_like gather index index_put "
    "index_select lift_fresh_copy new_empty new_full new_ones new_zeros ones ones_like pad repeat "
    "repeat_interleave reshape roll scalar_tensor scatter select_scatter slice_scatter split stack "
    "to to_copy tril triu type_as zeros zeros_like",
    1: "cumsum diff and or rsub where",
    2: "batch_norm native_batch_norm_legit_no_training",
    4: "rms_norm upsample_bilinear2d upsample_nearest2d",
    5: "softmax log_softmax safe_softmax",
    7: "layer_norm native_layer_norm group_norm instance_norm",
}
_FACTORS = {name: count for count, names in _PER_RESULT.items() for name in names.split()}
_MAPS = {"to", "to_copy", "type_as", "and", "or", "rsub", "where"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "prod", "any", "all", "var", "std", "logsumexp"}


@dataclass(frozen=True)
class Work:
    flops: int | None
    # Per result, which of `operands(node)` it shares storage with.
    bases: tuple[int | None, ...] = ()
    role: str | None = None
    einsum: str | None = None
    kernel: Kernel | None = None
    factors: Sequence[Factor] = ()


def operator_name(node: Node) -> str:
    return name_of(node.target)


def name_of(operator: Any) -> str:
    """`add` for `aten.add_.Tensor`."""
    return str(getattr(operator, "__name__", operator)).split(".")[0].strip("_")


def tensors_of(value: object) -> list[torch.Tensor]:
    """An operator's arguments are plain tuples and lists, which are quicker to walk by hand."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in (tuple, list, dict):
        members: Any = value.values() if isinstance(value, dict) else value
        return [tensor for member in members for tensor in tensors_of(member)]
    if value is None or isinstance(value, int | float | str):
        return []
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return [read for read in found if isinstance(read.meta.get("val"), torch.Tensor)]


def concrete(extents: Any) -> tuple[int, ...] | None:
    """A dynamic extent is as in the example, and one that depends on the data is unknown."""
    known = [extent.node.hint if isinstance(extent, torch.SymInt) else extent for extent in extents]
    return None if None in known else tuple(map(int, known))


def description(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


def measure_node(node: Node, known: dict[str, Work]) -> Work:
    """Models repeat their layers, so each distinct call runs once and is kept in `known`."""
    given = node.args, node.kwargs
    key = repr((node.target, map_arg(given, lambda read: description(read.meta.get("val")))))
    if key not in known:
        try:
            known[key] = measure_call(node.target, *map_arg(given, _stand_in))
        except TypeError:
            # A size depends on the data.
            known[key] = Work(None)
    return known[key]


def _stand_in(read: Node) -> Any:
    value = read.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return value.node.hint if isinstance(value, torch.SymInt) else value
    shape, strides = concrete(value.shape), concrete(value.stride())
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")  # type: ignore[arg-type]


def measure_call(operator: Any, args: Any, kwargs: Any) -> Work:
    """Its tensors are on the meta device, and each has a storage of its own."""
    inputs, name = tensors_of((args, kwargs)), name_of(operator)
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), (args, kwargs))
    try:
        with FlopCounterMode(display=False) as counter, kernels.Copies() as copies:
            results = tensors_of(operator(*args, **kwargs))
    except Exception:
        # It depends on the data, has a body, or has no meta kernel for these types.
        return Work(None, factors=axes.of_experts(inputs) if is_grouped_product(name) else ())
    storages = [storage_id(tensor) for tensor in inputs]
    bases = tuple(storages.index(s) if (s := storage_id(r)) in storages else None for r in results)
    if counted := counter.get_total_flops():
        kernel = kernels.product(name, inputs, results[0], copies.nbytes)
        work = Work(counted, bases, None, _einsum(name, args, [t.ndim for t in inputs]), kernel)
    elif results:
        work = _uncounted(operator, inputs, results[0].numel(), bases)
        work = replace(work, kernel=kernels.streaming(name, work.role, inputs, results[0]))
    else:
        return _uncounted(operator, inputs, 0, bases)
    if is_grouped_product(name):
        return replace(work, factors=axes.of_experts(inputs))
    if getattr(operator, "namespace", None) != "aten":
        return work
    call = axes.Call(name, arguments(operator, args, kwargs), inputs, results)
    return replace(work, factors=axes.factors_of(call, work.role == "elementwise"))


def _uncounted(
    operator: Any, inputs: list[torch.Tensor], elements: int, bases: tuple[int | None, ...]
) -> Work:
    """An operator for which PyTorch counts no FLOPs."""
    name, tags = name_of(operator), {tag.name for tag in getattr(operator, "tags", ())}
    if "reduction" in tags or name in _REDUCTIONS or "pool" in name:
        return Work(inputs[0].numel(), bases, None if "pool" in name else "reduction")
    if name in _FACTORS:
        return Work(_FACTORS[name] * elements, bases, "elementwise" if name in _MAPS else None)
    plain = getattr(torch.ops.aten, name, None) if is_mutable(operator) else None
    overloads = [getattr(plain, overload) for overload in plain.overloads()] if plain else []
    if "pointwise" in tags or any(torch.Tag.pointwise in overload.tags for overload in overloads):
        return Work(elements, bases, "elementwise")
    return Work(None, bases)


def is_grouped_product(name: str) -> bool:
    return name.startswith("grouped_mm")


def is_mutable(operator: Any) -> bool:
    return bool(getattr(getattr(operator, "_schema", None), "is_mutable", False))


def arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments that were given, by name."""
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike `data_ptr`, this tells meta tensors apart."""
    return int(tensor.untyped_storage()._cdata)


def _einsum(name: str, args: Any, ranks: list[int]) -> str | None:
    if name in ("mm", "bmm", "matmul"):
        return matmul_spec(*ranks)
    if name == "linear" and len(ranks) == 2:
        return matmul_spec(*ranks).replace(",jk", ",kj")
    return str(args[0]) if name == "einsum" else None
