"""What a user asks of a language model."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tensorlogic._numbers import amount
from tensorlogic.devices import Cluster
from tensorlogic.errors import GraphError
from tensorlogic.llm import models
from tensorlogic.llm.checkpoint import Checkpoint
from tensorlogic.llm.quantization import BY_NAME

CACHE_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "fp8": 8, "int8": 8, "int4": 4}


class Default(int):
    """A size that was not given, so the model's limit or the example may override it."""


PROMPT, GENERATE = Default(1024), Default(256)


class RequestShape(NamedTuple):
    batch: int
    prompt: int
    generate: int


@dataclass(frozen=True)
class Request:
    """What is `None` is as the checkpoint and the engine would have it."""

    checkpoint: Checkpoint
    cluster: Cluster
    shape: RequestShape
    dtype: torch.dtype | None = None
    quantization: str | None = None
    cache_dtype: str | None = None
    shard: bool = False
    # Recordings of the model. Changed copies of a request share them.
    recordings: dict[Any, Any] = field(default_factory=dict, compare=False)


def checked_types(dtype: object, quantization: object, cache_dtype: object) -> dict[str, Any]:
    """As `Request` takes them."""
    format = None if quantization is None else str(quantization).strip().lower()
    if format is not None and format not in BY_NAME:
        raise GraphError(
            f"Unknown quantization {quantization!r}. Use one of: {', '.join(BY_NAME)}."
        )
    return {
        "dtype": None if dtype is None else models.float_type(dtype),
        "quantization": format,
        "cache_dtype": None if cache_dtype is None else _cache_type(cache_dtype),
    }


def _cache_type(dtype: object) -> str:
    name = models.type_name(dtype).split("_")[0].replace("float8", "fp8")
    if name not in CACHE_BITS:
        raise GraphError(f"cache_dtype must be one of {', '.join(CACHE_BITS)}, not {dtype!r}.")
    return name


def checked_shape(model: Any, batch: int, prompt: int | None, generate: int | None) -> RequestShape:
    """A length that is not given is the usual one, or as much as a short model has room for."""
    given = {"batch": batch, "prompt": prompt, "generate": generate}
    counts = {
        name: amount(count, name)
        for name, count in given.items()
        if not isinstance(count, Default | None)
    }
    if 0 in counts.values() or batch is None:
        raise GraphError(f"{', '.join(given)} must each be 1 or more.")
    limit, is_apart = models.length_limit(model) or 2**63, models.encodes_prompt(model)
    room = limit if is_apart else limit - counts.get("prompt", 3 * limit // 4)
    new = counts.get("generate", max(1, min(int(GENERATE), room)))
    added = 0 if is_apart else new
    shape = RequestShape(
        counts["batch"], counts.get("prompt", max(1, min(int(PROMPT), limit - added))), new
    )
    if max(shape.prompt + added, new) > limit:
        raise GraphError(
            f"A prompt of {shape.prompt:,} tokens and {new:,} more go past the model's "
            f"limit of {limit:,}. Give a shorter prompt, or generate fewer."
        )
    return shape
