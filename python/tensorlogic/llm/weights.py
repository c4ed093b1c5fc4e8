"""The bytes of each weight once the model is loaded: quantized, kept in float32, or as it is."""

import re
from collections.abc import Callable, Mapping
from math import ceil, prod
from typing import Any, NamedTuple

import torch

from tensorlogic.errors import GraphError
from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.pretrained import is_listed, widening


class Packing(NamedTuple):
    """How a matrix is stored."""

    bits: int
    # The bytes of the scale and zero point of each group.
    group_bytes: float
    # The outputs and inputs that a group spans. 0 is all of them.
    group: tuple[int, int] = (1, 0)
    # Extra bytes for each input column, such as GPTQ's group index.
    column_bytes: int = 0

    def nbytes(self, outputs: int, inputs: int) -> int:
        groups = prod(
            ceil(size / (span or size))
            for size, span in zip((outputs, inputs), self.group, strict=True)
        )
        return (
            ceil(outputs * inputs * self.bits / 8 + groups * self.group_bytes)
            + inputs * self.column_bytes
        )


BY_NAME = {
    "int8": Packing(8, 2),
    "fp8": Packing(8, 2),
    "int4": Packing(4, 2, (1, 128)),
    "nf4": Packing(4, 4, (1, 64)),
}


class Matrix(NamedTuple):
    """A weight's module path, and the traits by which a format decides whether to quantize it."""

    path: str
    is_linear: bool
    is_expert: bool
    in_layer: bool
    is_head: bool


Scheme = Callable[[Matrix], Packing | None]


def weight_sizes(model: Any, layers: list[str], quantization: str | None) -> dict[str, int]:
    """By the name of each parameter and buffer."""
    widened, head = widening(model), model.get_output_embeddings()
    sizes = {
        name: tensor.nbytes + widened.get(name, 0) for name, tensor in tensors_in(model).items()
    }
    try:
        scheme = _scheme(getattr(model.config, "quantization_config", None), quantization)
        prefixes = tuple(f"{layer}." for layer in layers)
        for name, weight in model.named_parameters() if scheme else ():
            path = name.rpartition(".")[0]
            module, is_expert = model.get_submodule(path), weight.ndim == 3 and "expert" in name
            is_matrix = (
                weight.ndim == 2
                and "bias" not in name
                and not isinstance(module, torch.nn.Embedding)
            )
            if not scheme or not (is_matrix or is_expert) or name in widened:
                continue
            is_turned = type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False)
            is_linear = isinstance(module, torch.nn.Linear) or (is_turned and not is_expert)
            if packing := scheme(
                Matrix(path, is_linear, is_expert, name.startswith(prefixes), module is head)
            ):
                outputs, inputs = weight.shape[-2:][:: -1 if is_turned else 1]
                sizes[name] = prod(weight.shape[:-2]) * packing.nbytes(outputs, inputs)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise GraphError(
            f"The quantization_config is incomplete or malformed: {error!r}. {_WAY_OUT}"
        ) from error
    return sizes


_WAY_OUT = f"To size the weights anyway, give a quantization: {', '.join(BY_NAME)}."


def _scheme(stored: Any, asked: str | None) -> Scheme | None:
    if asked is not None:
        if (packing := BY_NAME.get(str(asked).lower())) is None:
            raise GraphError(f"Unknown quantization {asked!r}. Use one of: {', '.join(BY_NAME)}.")
        return lambda matrix: packing if matrix.in_layer else None
    if not stored:
        return None
    config = stored if isinstance(stored, Mapping) else stored.to_dict()
    is_bnb = config.get("load_in_4bit") or config.get("load_in_8bit")
    method = (
        "bitsandbytes"
        if is_bnb
        else getattr(config.get("quant_method"), "value", config.get("quant_method"))
    )
    if method not in _FORMATS:
        raise GraphError(
            f"The config's quantization, {method!r}, is not one of {', '.join(_FORMATS)}. "
            + _WAY_OUT
        )
    keys = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers")
    spared = [pattern for key in keys for pattern in config.get(key) or ()]
    return lambda matrix: (
        _FORMATS[method](config, matrix)
        if (matrix.is_linear or matrix.is_expert) and not is_listed(matrix.path, spared)
        else None
    )


def _awq(config: Mapping[str, Any], matrix: Matrix) -> Packing | None:
    bits = config.get("bits", 4)
    zero = bits / 8 if config.get("zero_point", True) else 0
    return (
        Packing(bits, 2 + zero, (1, max(0, config.get("group_size", 128))))
        if matrix.in_layer
        else None
    )


def _gptq(config: Mapping[str, Any], matrix: Matrix) -> Packing | None:
    packing = Packing(
        config["bits"], 2 + config["bits"] / 8, (1, max(0, config.get("group_size", 128))), 4
    )
    return packing if matrix.in_layer or (matrix.is_head and config.get("lm_head")) else None


def _bitsandbytes(config: Mapping[str, Any], matrix: Matrix) -> Packing | None:
    """It replaces only linear layers, so experts that are stacked in a tensor are spared."""
    if matrix.is_head or not matrix.is_linear:
        return None
    if not config.get("load_in_4bit"):
        return Packing(8, 4)
    # Double quantization stores each scale in a byte, and a scale for each 256 of those.
    return Packing(4, 1 + 4 / 256 if config.get("bnb_4bit_use_double_quant") else 4, (1, 64))


def _fp8(config: Mapping[str, Any], matrix: Matrix) -> Packing | None:
    rows, columns = config.get("weight_block_size") or (int(config["quant_method"] != "fp8"), 0)
    return None if matrix.is_head else Packing(8, 4, (rows, columns))


def _mxfp4(_config: Mapping[str, Any], matrix: Matrix) -> Packing | None:
    return Packing(4, 1, (1, 32)) if matrix.is_expert else None


def _compressed_tensors(config: Mapping[str, Any], matrix: Matrix) -> Packing | None:
    for group in (config.get("config_groups") or {}).values():
        how, targets = group.get("weights"), group.get("targets") or ["Linear"]
        if how and ("Linear" in targets or is_listed(matrix.path, targets)):
            bits, size = how.get("num_bits", 8), max(0, how.get("group_size") or 0)
            # Four-bit floats have scales of one byte.
            scale = 1 if (how.get("type"), bits) == ("float", 4) else 2
            rows, columns = how.get("block_structure") or (
                int(how.get("strategy") != "tensor"),
                size,
            )
            zero = 0 if how.get("symmetric", True) else bits / 8
            return Packing(
                bits, scale + zero, (rows, columns), 4 if how.get("actorder") == "group" else 0
            )
    return None


_FORMATS = {
    "awq": _awq,
    "gptq": _gptq,
    "bitsandbytes": _bitsandbytes,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
