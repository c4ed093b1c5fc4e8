"""Making a model ready for full fine-tuning, LoRA or QLoRA.

The planner does this to a copy without weights, and `Recipe.apply` to the real model.
"""

import warnings
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic._extras import needing
from tensorlogic.errors import GraphError
from tensorlogic.llm.models import type_name
from tensorlogic.training.layers import batch_norms, transformers_model

_TASK_SUFFIXES = ("Classification", "QuestionAnswering", "MultipleChoice")
_PLAIN_LINEAR = ("Linear", "Conv1D")
_NF4: dict[str, Any] = {"quant_type": "nf4", "compress_statistics": True}


class Method(NamedTuple):
    """The fine-tuning method and its dtypes, which decide what is stored and trained."""

    # `full`, `lora` or `qlora`. The rank and the targets are LoRA's.
    name: str
    rank: int
    targets: tuple[str, ...] | None
    # Of the weights. `None` leaves them as they are.
    dtype: torch.dtype | None
    autocast: torch.dtype | None


def has_adapters(model: torch.nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def is_quantized(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "quant_state", None) is not None


def dtype_of(model: torch.nn.Module) -> torch.dtype:
    """The dtype of the model's largest unquantized weight."""
    plain = (own for own in model.parameters() if own.is_floating_point() and not is_quantized(own))
    return max(plain, key=torch.numel, default=torch.zeros(())).dtype


def adapt(model: torch.nn.Module, method: Method, device: torch.device) -> torch.nn.Module:
    """Changes the model in place. Weights are quantized on `device`, but stay where they are."""
    if not (transformers_model(model) or model).training:
        # A model already in train mode is left alone, as the user may have frozen its norms.
        model.train()
    if has_adapters(model):
        return model
    _cast(model, dtype_of(model), method.dtype or dtype_of(model))
    if method.name == "full":
        return model
    with needing("peft"):
        import peft
    config = _lora_config(peft, model, method)
    if method.name == "qlora":
        dtype = dtype_of(model)
        _quantize(model, method.autocast or dtype, device)
        if method.autocast:
            # As `prepare_model_for_kbit_training` does. The hidden states are then float32 too.
            _cast(model, dtype, torch.float32)
    try:
        # Adapters for a model without weights need none either.
        with device if device.type == "meta" else nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            adapted: torch.nn.Module = peft.get_peft_model(model, config)
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise GraphError(
            f"PEFT cannot add LoRA to these targets. {_advice(model)}\n{cause}"
        ) from error
    for parameter in adapted.parameters():
        if method.autocast and parameter.requires_grad:
            # GradScaler takes no float16 gradients. PEFT upcasts the adapters, but no task head.
            parameter.data = parameter.data.float()
    return adapted


def _cast(model: torch.nn.Module, old: torch.dtype, new: torch.dtype) -> None:
    """Casts parameters and batch norm statistics. Other buffers, such as RoPE's, need precision."""
    if new == old:
        return
    statistics = (own for norm in batch_norms(model) for own in norm.buffers())
    for tensor in chain(model.parameters(), statistics):
        if tensor.dtype == old and not is_quantized(tensor):
            tensor.data = tensor.data.to(new)


def _linear_layers(model: torch.nn.Module) -> dict[str, Any]:
    """The linear layers by path, without a Transformers model's heads."""
    inner = transformers_model(model)
    heads = (inner.get_output_embeddings(), *_task_heads(model).values()) if inner else ()
    in_heads = {module for head in heads if head is not None for module in head.modules()}
    return {
        path: module
        for path, module in model.named_modules()
        if type(module).__name__ in (*_PLAIN_LINEAR, "Linear4bit")
        and module not in in_heads
        and path
    }


def _task_heads(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Classification and similar heads. They are not pretrained, so LoRA trains them in full."""
    inner = transformers_model(model)
    if inner is None or not type(inner).__name__.endswith(_TASK_SUFFIXES):
        return {}
    body = {*inner.base_model.parameters()}
    return {name: own for name, own in inner.named_children() if {*own.parameters()} - body}


def _linear_names(model: torch.nn.Module) -> list[str]:
    """The last part of each path, or the whole of it if that is only an index."""
    names = ((path, path.rpartition(".")[2]) for path in _linear_layers(model))
    return [*dict.fromkeys(path if last.isdecimal() else last for path, last in names)]


def _advice(model: torch.nn.Module) -> str:
    names = [text.name(name) for name in _linear_names(model)]
    if not names:
        return "The model has no linear layers. Name other modules, or train it in full."
    return f"Give targets among its linear layers: {text.some(names, 12)}."


def _lora_config(peft: Any, model: torch.nn.Module, method: Method) -> Any:
    """By default, PEFT's usual targets for this type of model, or else every linear layer."""
    inner, targets = transformers_model(model), method.targets
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    paths = [f".{path}" for path, _ in model.named_modules()]

    def matches(target: str) -> bool:
        return any(path.endswith(f".{target}") for path in paths)

    if targets is None:
        defaults = usual.get(inner.config.model_type, ()) if inner else ()
        targets = tuple(filter(matches, defaults))
    if targets in ((), ("all-linear",)):
        targets = tuple(_linear_names(model)) or ("all-linear",)
    for target in (target for target in targets if not matches(target)):
        hint = _core.suggest(target, _linear_names(model))
        raise GraphError(f"The LoRA target {target!r} matches no module.{hint} {_advice(model)}")
    task = None
    if inner and inner.can_generate() and inner.main_input_name == "input_ids":
        task = "SEQ_2_SEQ_LM" if inner.config.is_encoder_decoder else "CAUSAL_LM"
    return peft.LoraConfig(
        r=method.rank,
        target_modules=[*targets],
        modules_to_save=[*_task_heads(model)] or None,
        task_type=task,
    )


class _Dequantized(torch.nn.Module):
    def __init__(self, quant_state: Any) -> None:
        super().__init__()
        self.quant_state = quant_state

    def forward(self, packed: torch.Tensor) -> Any:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(packed, self.quant_state)


def _quantize(model: torch.nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """To NF4 with double quantization. That includes stacked experts, which Transformers leaves.

    The packed bits are stored as `dtype`, as FSDP shards only floating-point parameters.
    """
    with needing("peft"):
        import bitsandbytes as bnb

    # bitsandbytes keeps its table of codes on the first device that it meets, which may be meta.
    bnb.functional.quantize_blockwise(torch.ones(64, device="cpu"))

    def packed(weight: torch.Tensor) -> Any:
        whole = weight.detach().to(device, dtype).contiguous()
        bits, state = bnb.functional.quantize_4bit(whole, quant_storage=dtype, **_NF4)
        return bnb.nn.Params4bit(
            bits.to(weight.device), False, state, quant_storage=dtype, bnb_quantized=True, **_NF4
        )

    for path in [*_linear_layers(model)]:
        old: Any = model.get_submodule(path)
        weight = old.weight if isinstance(old, torch.nn.Linear) else old.weight.T
        if weight.shape[1] % 4 == 0 and not is_quantized(weight):
            new = bnb.nn.Linear4bit(
                *reversed(weight.shape), False, dtype, quant_storage=dtype, device="meta", **_NF4
            )
            new.weight, new.bias = packed(weight), old.bias
            new.quant_state = new.weight.quant_state
            model.set_submodule(path, new)
    for path, module in [*model.named_modules()]:
        for name, weight in [*module.named_parameters(recurse=False)]:
            if weight.ndim == 3 and "expert" in path.rpartition(".")[2]:
                setattr(module, name, new := packed(weight))
                unpack = _Dequantized(new.quant_state)
                parametrize.register_parametrization(module, name, unpack, unsafe=True)
    # PEFT reads this to choose its layers.
    vars(model)["is_loaded_in_4bit"] = True
    if (inner := transformers_model(model)) and not hasattr(inner.config, "quantization_config"):
        # So that the model can be loaded again, if it is merged with its adapters and saved.
        plain = (path for path, own in model.named_modules() if type(own).__name__ in _PLAIN_LINEAR)
        inner.config.quantization_config = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": type_name(dtype),
            "bnb_4bit_quant_storage": type_name(dtype),
            "llm_int8_skip_modules": [*plain],
        }
