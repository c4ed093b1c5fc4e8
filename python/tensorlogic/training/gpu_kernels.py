"""What a GPU runs differently from the CPU that a recording pretends to be on.

The kernels are registered with PyTorch's dispatcher while a recording lasts, so they also apply
inside other operators, and when a checkpoint recomputes. Real tensors are left as they were.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.meta_execution import map_arguments
from tensorlogic.training.weightless import Weightless

aten = torch.ops.aten
# Autocast runs these in float32 on a GPU, but not on the CPU.
_IN_FLOAT32 = [
    aten.cumsum.default,
    aten.exp.default,
    aten.group_norm.default,
    aten.layer_norm.default,
    aten.log.default,
    aten.log_softmax.int,
    aten.pow.Tensor_Scalar,
    aten.rsqrt.default,
    aten.softmax.int,
    aten.softplus.default,
    aten.sum.default,
    aten.sum.dim_IntList,
]


@contextmanager
def gpu_kernels(backend: Backend) -> Iterator[None]:
    if backend.is_cpu:
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        composites: dict[Any, Callable[..., Any]] = {
            aten.scaled_dot_product_attention.default: partial(_attention, backend),
            aten.dropout.default: _dropout,
        }
        for operator, kernel in composites.items():
            library.impl(operator, partial(_if_weightless, operator, kernel), "AutogradCPU")
        for operator in _IN_FLOAT32:
            library.impl(operator, partial(_in_float32, operator), "AutocastCPU")
        yield


def _if_weightless(operator: Any, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (kernel if isinstance(args[0], Weightless) else operator.decompose)(*args, **kwargs)


def _in_float32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, Weightless) and value.dtype in (torch.half, torch.bfloat16)
        return value.float() if is_narrow else value

    with torch.autocast("cpu", enabled=False):
        return operator(*map_arguments(widened, args), **kwargs)


def _dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Its mask has one byte for each element. On the CPU it has the input's type."""
    return torch.native_dropout(input, p, True)[0] if train and p else input


def _attention(
    backend: Backend,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """FlashAttention or the memory-efficient kernel, which both allow dropout; or else neither."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype)
    operands, is_fused = (query, key, value), backend.fuses(query, key, value)
    has_flash = backend.fuses_grouped_queries(query.dtype) and query.shape[-1] == value.shape[-1]
    if is_fused and has_flash and mask is None and query.shape[-1] <= 256:
        return aten._scaled_dot_product_flash_attention(*operands, dropout, is_causal)[0]
    if is_fused and query.shape[1] == key.shape[1]:
        bias = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(*operands, bias, True, dropout, is_causal)[0]
    unfused = aten._scaled_dot_product_attention_math
    return unfused(*operands, mask, dropout, is_causal, enable_gqa=enable_gqa)[0]


@contextmanager
def autocasting(backend: Backend, dtype: torch.dtype | None) -> Iterator[None]:
    """Code that asks whether autocast is on, as PEFT's does, asks about the GPU's."""
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", dtype is not None and not backend.is_cpu)
    try:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            yield
    finally:
        torch.set_autocast_enabled("cuda", before)
