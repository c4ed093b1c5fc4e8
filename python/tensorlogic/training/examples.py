"""A micro-batch of any size, and the loss that a model gives for it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from tensorlogic.errors import GraphError
from tensorlogic.llm import models
from tensorlogic.pytorch.importer.work import tensors_of

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class UserExample(NamedTuple):
    """A user's example. Its samples lie along the first axis of its first tensor."""

    inputs: Inputs

    @property
    def samples(self) -> int:
        return next((len(own) for own in tensors_of(self.inputs) if own.ndim), 1)

    @property
    def length(self) -> int | None:
        args, kwargs = self.inputs
        ids = kwargs.get("input_ids", next(iter(tensors_of(args)), None))
        if isinstance(ids, torch.Tensor) and ids.ndim == 2 and ids.dtype == torch.long:
            return ids.shape[1]
        return None

    def batch(self, samples: int, length: int | None) -> Inputs:
        def resized(tensor: torch.Tensor) -> torch.Tensor:
            # Each input is a tensor of its own, and only integer values can decide a shape.
            tensor = tensor.detach().to("meta") if tensor.is_floating_point() else tensor
            if tensor.ndim == 0 or len(tensor) != self.samples:
                return tensor
            if tensor.is_meta:
                return tensor.new_empty(samples, *tensor.shape[1:])
            return tensor.cpu()[torch.arange(samples) % len(tensor)]

        return tree_map_only(torch.Tensor, resized, self.inputs)  # type: ignore[no-any-return]


class SyntheticExample(NamedTuple):
    """Inputs and labels for a Transformers model, from its config."""

    model: Any
    padded: bool
    # Whether attention takes less memory with a padding mask than without. A micro-batch that
    # happens to have no padding is then the worst case, and is the one that is planned.
    is_mask_cheaper: bool

    def batch(self, samples: int, length: int | None) -> Inputs:
        inputs, kind = models.example(self.model, samples, length or 1), type(self.model).__name__
        if "input_ids" in inputs:
            inputs["attention_mask"] = torch.ones(samples, length or 1, dtype=torch.long)
            if self.padded and not self.is_mask_cheaper and length != 1:
                inputs["attention_mask"][0, -1] = 0

        def labels(*shape: int) -> torch.Tensor:
            return torch.ones(samples, *shape, dtype=torch.long, device="meta")

        if kind.endswith("ForQuestionAnswering"):
            return (), inputs | {"start_positions": labels(), "end_positions": labels()}
        is_per_sample = kind.endswith("Classification") and "Token" not in kind
        return (), inputs | {"labels": labels() if is_per_sample else labels(length or 1)}


def loss_of(outputs: Any, loss: Callable[[Any], torch.Tensor] | None) -> torch.Tensor:
    found: object
    if loss is not None:
        found = loss(outputs)
    elif isinstance(outputs, Mapping):
        found = outputs.get("loss")
    elif isinstance(outputs, tuple | list) and not hasattr(outputs, "loss"):
        found = next(iter(outputs), None)
    else:
        found = getattr(outputs, "loss", outputs)
    if not isinstance(found, torch.Tensor) or found.numel() != 1:
        if loss is not None:
            raise GraphError("loss(outputs) must return a tensor of one element. Take its mean().")
        raise GraphError(
            "The model returns no loss. Put labels in the example, use a class with a head such "
            "as ...ForCausalLM, or give loss=, a function from the outputs to a scalar."
        )
    if not found.requires_grad:
        raise GraphError(
            "The loss depends on no parameter that requires a gradient. Unfreeze some, or use LoRA."
        )
    return found
