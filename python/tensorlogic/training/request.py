"""What a user asks of `plan_training`, checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from tensorlogic import _core
from tensorlogic._numbers import amount
from tensorlogic.devices import Cluster
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.errors import GraphError
from tensorlogic.llm import models
from tensorlogic.llm.checkpoint import Checkpoint
from tensorlogic.llm.engines import cards
from tensorlogic.llm.request import Default
from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.pretrained import widening
from tensorlogic.training import adapters, precision
from tensorlogic.training.adapters import Method
from tensorlogic.training.examples import SyntheticExample, UserExample
from tensorlogic.training.layers import layers_of, transformers_model
from tensorlogic.training.optimizers import OPTIMIZERS
from tensorlogic.training.workload import TrainingWorkload

BATCH, LENGTH = Default(1), Default(1024)
METHODS, PARALLELISMS = ("full", "lora", "qlora"), ("none", "ddp", "fsdp")
MOST_SAMPLES, MOST_TOKENS, MOST_RANK = 2**24, 2**22, 2**14


@dataclass(frozen=True)
class Request:
    """Where `micro_batch`, `checkpointed` or `parallelism` is `None`, the planner chooses it."""

    model: torch.nn.Module
    # Where the model comes from, unless the user gave a module.
    checkpoint: Checkpoint | None
    example: UserExample | SyntheticExample
    loss: Callable[[Any], torch.Tensor] | None
    cluster: Cluster
    method: Method
    optimizer: str
    batch: int
    # `None` if the samples are not text.
    length: int | None
    micro_batch: int | None
    checkpointed: tuple[int, ...] | None
    parallelism: str | None
    # The arguments of `plan_training`, and a cache of recordings that `changed` copies share.
    arguments: Mapping[str, Any]
    workloads: dict[Method, TrainingWorkload]

    def changed(self, changes: Mapping[str, Any]) -> "Request":
        """As if the user had given these arguments too, for the same kind of card."""
        return checked_request({**self.arguments, **changes}, self.workloads)

    @property
    def specs(self) -> Sequence[DeviceSpec]:
        """Every device of the cluster, by position."""
        return self.cluster._hardware.devices

    @property
    def workload(self) -> TrainingWorkload:
        if self.method not in self.workloads:
            backend = _backend(self.cluster)
            made = TrainingWorkload(self.model, self.method, self.example, self.loss, backend)
            self.workloads[self.method] = made
        return self.workloads[self.method]

    @property
    def length_limit(self) -> int | None:
        """The longest that the planner may try, if it can change the length."""
        if self.length is None or isinstance(self.example, UserExample):
            return None
        limit = models.length_limit(self.example.model) or MOST_TOKENS
        return max(self.length, min(limit, MOST_TOKENS))


def _backend(cluster: Cluster) -> Backend:
    return Backend.of([*cards.usable(cluster._hardware.devices).values()])


def checked_request(
    given: Mapping[str, Any], workloads: dict[Method, TrainingWorkload] | None = None
) -> Request:
    """`given` has the arguments of `plan_training`."""
    model, cluster = given["model"], Cluster(given["devices"])._by_core()
    method, optimizer = _method(given), _one_of(given["optimizer"], "optimizer", OPTIMIZERS)
    parallelism, micro_batch = given["parallelism"], given["micro_batch"]
    if parallelism is not None:
        parallelism = _one_of(parallelism, "parallelism", PARALLELISMS)
    if micro_batch is not None:
        micro_batch = _count(given, "micro_batch", MOST_SAMPLES)
    batch, length = _count(given, "batch", MOST_SAMPLES), _count(given, "length", MOST_TOKENS)
    if given["loss"] is not None and not callable(given["loss"]):
        raise GraphError("loss must be a function from the model's outputs to a scalar.")

    checkpoint, backend = None, _backend(cluster)
    if not isinstance(model, torch.nn.Module):
        checkpoint = _trainable(model if isinstance(model, Checkpoint) else Checkpoint(model))
        _check_quantization(checkpoint, method)
        model = checkpoint.model(method.dtype or checkpoint.dtype)
    if transformers_model(model):
        method = precision.with_default_dtypes(method, model, backend)
    if checkpoint:
        model = _as_loaded(checkpoint, method.dtype or checkpoint.dtype)
    precision.check_dtypes(model, method, backend)

    example = _example(model, given, method, backend)
    if isinstance(example, SyntheticExample):
        tokens = _length(example.model, given["length"])
        default_batch = 1 if parallelism == "none" else len(cards.usable(cluster._hardware.devices))
        default_batch *= micro_batch or 1
    elif isinstance(given["length"], Default) or length == example.length:
        tokens, default_batch = example.length, example.samples
    else:
        raise GraphError("The example sets the length. Leave length out, or the example.")
    return Request(
        model=model,
        checkpoint=checkpoint,
        example=example,
        loss=given["loss"],
        cluster=cluster,
        method=method,
        optimizer=optimizer,
        batch=default_batch if isinstance(given["batch"], Default) else batch,
        length=tokens,
        micro_batch=micro_batch,
        checkpointed=_layers(given["checkpointed"], len(layers_of(model))),
        parallelism=parallelism,
        arguments={**given, "model": checkpoint or model, "devices": cluster},
        workloads={} if workloads is None else workloads,
    )


def _example(
    model: torch.nn.Module, given: Mapping[str, Any], method: Method, backend: Backend
) -> UserExample | SyntheticExample:
    if given["args"] is not None or given["kwargs"] is not None:
        return _user_example(given["args"], given["kwargs"])
    if (inner := transformers_model(model)) is None:
        raise GraphError(
            f"Give one example batch for {type(model).__name__}, as in "
            "plan_training(model, (inputs,), loss=...)."
        )
    if given["padded"] not in (True, False):
        raise GraphError(f"padded must be True or False, not {given['padded']!r}.")
    # Without a mask, Transformers asks SDPA for grouped-query attention, which may not be fused.
    heads, kv_heads = models.head_counts(models.layer_configs(inner)[0])
    dtype = method.autocast or method.dtype or adapters.dtype_of(model)
    is_unfused = heads != kv_heads and not backend.fuses_grouped_queries(dtype)
    return SyntheticExample(inner, bool(given["padded"]), is_unfused)


def _one_of(value: object, what: str, names: Iterable[str]) -> str:
    if (name := str(value).strip().lower().replace("_", "-")) not in names:
        hint = _core.suggest(name, [*names])
        raise GraphError(f"Unknown {what} {value!r}.{hint} Use one of: {', '.join(names)}.")
    return name


def _count(given: Mapping[str, Any], name: str, most: int) -> int:
    with suppress(GraphError):
        if 1 <= (count := amount(given[name], name)) <= most:
            return count
    raise GraphError(f"{name} must be a whole number from 1 to {most:,}, not {given[name]!r}.")


def _method(given: Mapping[str, Any]) -> Method:
    name, targets = _one_of(given["method"], "method", METHODS), given["targets"]
    targets = targets.replace(",", " ").split() if isinstance(targets, str) else targets
    if targets is not None:
        if not (isinstance(targets, Iterable) and (targets := tuple(map(str, targets)))):
            raise GraphError("targets must be names of modules, as in ['q_proj', 'v_proj'].")
        if name == "full":
            raise GraphError("targets are for LoRA. Give the method lora or qlora too.")
    dtype, autocast = given["dtype"], given["autocast"] or None
    if autocast is not None and models.type_name(autocast) not in ("bfloat16", "float16"):
        raise GraphError(f"autocast must be bfloat16 or float16, not {autocast!r}.")
    if dtype is not None and models.type_name(dtype) not in ("float32", "bfloat16", "float16"):
        raise GraphError(
            f"dtype must be float32, bfloat16 or float16, not {dtype!r}. For 4 bits, use qlora."
        )
    types = (None if own is None else models.float_type(own) for own in (dtype, autocast))
    return Method(name, _count(given, "rank", MOST_RANK), targets, *types)


def _check_quantization(checkpoint: Checkpoint, method: Method) -> None:
    stored = checkpoint.quantization
    if stored and not (method.name == "qlora" and stored.config.get("load_in_4bit")):
        way = "the method qlora" if stored.config.get("load_in_4bit") else "the unquantized one"
        raise GraphError(f"This checkpoint is quantized, by {stored.method}. To train, give {way}.")


def _trainable(checkpoint: Checkpoint) -> Checkpoint:
    """A vision model with no head gets its classifier."""
    import transformers

    classifiers = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if checkpoint.model_class.__name__.endswith("Model") and type(checkpoint.config) in classifiers:
        found = classifiers[type(checkpoint.config)]
        checkpoint.model_class = found[0] if isinstance(found, tuple) else found
    return checkpoint


def _as_loaded(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """With the parameters that `from_pretrained` keeps in float32."""
    model = checkpoint.model(dtype)
    for name in widening(model):
        model.get_parameter(name).data = model.get_parameter(name).data.float()
    return model


def _user_example(args: Any, kwargs: Any) -> UserExample:
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = None, args
    if not isinstance(kwargs, Mapping | None):
        raise GraphError("kwargs must be a dict of the model's keyword arguments.")
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    example = UserExample((args, dict(kwargs or {})))
    if example.samples == 0:
        raise GraphError("The example has no samples. Give a batch of at least one.")
    return example


def _length(model: Any, asked: int) -> int | None:
    if model.main_input_name == "pixel_values" and not model.can_generate():
        return None
    limit = models.length_limit(model) or MOST_TOKENS
    if isinstance(asked, Default):
        return min(int(asked), limit)
    # Training is how a model with RoPE learns a longer context. Learned positions simply end.
    if asked > limit and not getattr(models.layer_configs(model)[0], "rope_parameters", None):
        raise GraphError(f"A length of {asked:,} is past the model's limit of {limit:,} tokens.")
    return int(asked)


def _layers(chosen: Any, count: int) -> tuple[int, ...] | None:
    if chosen is None:
        return None
    if isinstance(chosen, str):
        is_all = _one_of(chosen, "checkpointed", ("all", "none")) == "all"
        return tuple(range(count)) if is_all else ()
    if not isinstance(chosen, Iterable):
        raise GraphError("checkpointed must be 'all', 'none', or indices of layers as in range(4).")
    indices = set()
    for index in chosen:
        if amount(index, "Each checkpointed layer") >= count:
            raise GraphError(
                f"There is no layer {index} to checkpoint. The model has {count}, counted from 0."
            )
        indices.add(int(index))
    return tuple(sorted(indices))
