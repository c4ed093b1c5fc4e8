"""The types in which a model is trained, where the user leaves them open."""

from typing import Any

import torch

from tensorlogic.errors import GraphError
from tensorlogic.llm import models
from tensorlogic.pytorch.attention import Backend
from tensorlogic.training import adapters
from tensorlogic.training.adapters import Method


def with_default_dtypes(method: Method, model: Any, backend: Backend) -> Method:
    """A Transformers model keeps its type, unless the GPUs lack it or it is unsafe to train."""
    if method.dtype is not None or adapters.has_adapters(model):
        return method
    dtype, autocast = adapters.dtype_of(model), method.autocast
    if dtype == torch.bfloat16 and backend.is_before_ampere:
        dtype = models.without_bfloat16(model)
    if dtype == torch.float16 and not backend.is_before_ampere and autocast != torch.float16:
        dtype = torch.bfloat16 if method.name == "full" or autocast else dtype
    if dtype == torch.float16:
        # Gradients underflow in float16 unless the loss is scaled, which autocast brings.
        autocast = autocast or dtype
        if method.name == "full":
            dtype = torch.float32
    return method._replace(dtype=dtype, autocast=autocast)


def check_dtypes(model: torch.nn.Module, method: Method, backend: Backend) -> None:
    stored, is_adapted = adapters.dtype_of(model), adapters.has_adapters(model)
    dtype = method.dtype or stored
    needs_quantizing = method.name == "qlora" and not any(
        map(adapters.is_quantized, model.parameters())
    )
    if is_adapted and (dtype != stored or needs_quantizing):
        raise GraphError(
            "A model with adapters is taken as it is. For another dtype or for QLoRA, give the "
            "model without them."
        )
    if backend.is_before_ampere and torch.bfloat16 in (dtype, method.autocast):
        raise GraphError(
            "These cards have no bfloat16. Give the dtype float32, with autocast in float16."
        )
    is_full = method.name == "full" and not is_adapted
    if is_full and method.autocast == torch.float16 and dtype != torch.float32:
        raise GraphError(
            "Autocast in float16 scales the loss, which needs the trained weights in float32. "
            "Give the dtype float32."
        )
