"""A model's matrices, and the tensors of a checkpoint that hold each of them."""

import re
from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tensorlogic.llm.models import type_name
from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.pretrained import widening

if TYPE_CHECKING:
    from tensorlogic.llm.repository import StoredTensor

# What follows a module's path in the names of the tensors that make up its quantized weight.
_PARTS = re.compile(
    r"\.(qweight|qzeros|scales?|g_idx|SCB|weight(_packed|_scale\w*|_zero_point|_g_idx|"
    r"_global_scale|\.(nested_)?absmax))$"
)
# The same for experts that are stacked in one tensor.
_STACKED_PARTS = re.compile(r"(?<=proj)_(blocks|scales|scale_inv|weight_scale\w*)$")
_EXPERT = re.compile(r"(?<=experts\.)\d+")
_LAYER = re.compile(r"\.\d+\.")
_TOWERS = re.compile(r"(^|\.)(visual|vision|audio|mm_projector|multi_modal|embed_vision)")


class Matrix(NamedTuple):
    """A weight that a format may quantize."""

    name: str
    # Its module's path in the model, and those that it may have in a checkpoint.
    paths: set[str]
    outputs: int
    inputs: int
    # How many are stacked in the tensor. It is 0 for a linear layer.
    experts: int
    in_layer: bool
    is_head: bool
    is_text: bool

    @property
    def is_router(self) -> bool:
        return self.name.endswith((".gate.weight", ".router.weight", "_expert_gate.weight"))


class Packed(NamedTuple):
    """A quantized weight, with its scales."""

    nbytes: int
    format: str
    # The outputs and inputs that share a scale, which no cut may part. 0 is all of them.
    group: tuple[int, int] = (1, 0)


def described(dtype: object, packed: Mapping[str, Packed]) -> str:
    """Such as `bfloat16 with fp8 weights`."""
    formats = " and ".join(sorted({own.format for own in packed.values()}))
    return type_name(dtype) + (f" with {formats} weights" if formats else "")


def plain_sizes(model: Any) -> dict[str, int]:
    """The bytes of each parameter and buffer as `from_pretrained` leaves it, if unquantized."""
    widened = widening(model)
    return {name: own.nbytes + widened.get(name, 0) for name, own in tensors_in(model).items()}


def matrices(model: Any, renames: bool) -> list[Matrix]:
    """With `renames`, each has its path in the checkpoint too, by which configs list modules."""
    head, found = model.get_output_embeddings(), []
    steps = [step.reverse_transform() for step in reversed(_conversions(model))] if renames else []
    seen = {id(model.get_input_embeddings().weight)} if head is not None else set()
    for path, module in model.named_modules():
        kind = type(module).__name__
        for own, weight in module.named_parameters(recurse=False):
            is_stacked = weight.ndim == 3 and "expert" in path.rpartition(".")[2]
            is_linear = own == "weight" and (
                isinstance(module, torch.nn.Linear) or kind == "Conv1D"
            )
            if not (is_stacked or is_linear) or id(weight) in seen:
                continue
            seen.add(id(weight))
            name = f"{path}.{own}"
            outputs, inputs = weight.shape[-2:]
            if kind == "Conv1D" or getattr(module, "is_transposed", False):
                outputs, inputs = inputs, outputs
            found.append(
                Matrix(
                    name,
                    _stored_paths(name, steps),
                    outputs,
                    inputs,
                    experts=prod(weight.shape[:-2]) if is_stacked else 0,
                    in_layer=bool(_LAYER.search(name)),
                    is_head=module is head,
                    is_text=is_text(name),
                )
            )
    return found


def is_text(path: str) -> bool:
    """Whether it belongs to the text model, and not to a tower for images or sound."""
    return not _TOWERS.search(path)


def first_expert(path: str) -> str:
    """The first expert of a layer stands for all, as they are quantized alike."""
    return _EXPERT.sub("0", path)


def has_quantized(tensors: Mapping[str, "StoredTensor"]) -> bool:
    return any(
        tensor.dtype.startswith("F8") or name.endswith(("qweight", "weight_packed", "proj_blocks"))
        for name, tensor in tensors.items()
    )


def stored_sizes(model: Any, tensors: Mapping[str, "StoredTensor"]) -> dict[str, int | None]:
    """By the model's name for it, a weight's stored bytes if it is quantized, and else `None`."""
    from transformers.core_model_loading import WeightConverter, rename_source_key

    if not tensors:
        return {}
    sizes, quantized = Counter[str](), set[str]()
    for name, tensor in tensors.items():
        owner = first_expert(_STACKED_PARTS.sub("", _PARTS.sub(".weight", name)))
        sizes[owner] += tensor.nbytes
        if tensor.dtype not in ("F64", "F32", "F16", "BF16") or owner != first_expert(name):
            quantized.add(owner)
    steps, known, found = _conversions(model), model.state_dict(), dict[str, int | None]()
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    renamings = [step for step in steps if not isinstance(step, WeightConverter)]
    for owner, nbytes in sizes.items():
        name, _ = rename_source_key(owner, renamings, converters, model.base_model_prefix, known)
        found[name] = (found.get(name) or 0) + nbytes if owner in quantized else found.get(name)
    return found


def _conversions(model: Any) -> list[Any]:
    """The steps by which Transformers turns a checkpoint's names into the model's."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, add_legacy=False)


def _stored_paths(name: str, reverse_steps: list[Any]) -> set[str]:
    """Each step may be taken or not: in reverse, some match more than they were meant for."""
    names = {name}
    for step in reverse_steps:
        names |= {step.rename_source_key(own)[0] for own in names}
    return {own.replace("*", "0").removesuffix(".weight") for own in names}
