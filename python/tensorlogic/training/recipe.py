"""`plan_training`, and its answer."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from math import isclose
from typing import Any

import numpy as np
import torch

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic._files import StrPath
from tensorlogic._numbers import frozen, per_second
from tensorlogic.devices import Devices
from tensorlogic.errors import GraphError, PlacementError
from tensorlogic.llm import models
from tensorlogic.llm.engines import cards
from tensorlogic.report import training as report
from tensorlogic.report.figures import device_figures
from tensorlogic.training import adapters, distributing, limits, views
from tensorlogic.training.launch import launch
from tensorlogic.training.layers import batch_norms, set_checkpoints, transformers_model
from tensorlogic.training.optimizers import OPTIMIZERS
from tensorlogic.training.request import BATCH, LENGTH, Request, checked_request
from tensorlogic.training.search import Candidate, Search

# docs/accuracy.md has the runs.
_PEAK_ERRORS, _TIME_ERROR = "0.5% on one card, 2.7% with FSDP and 14% for QLoRA", "7.5%"


def plan_training(
    model: Any,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    loss: Callable[[Any], torch.Tensor] | None = None,
    devices: Devices = "local",
    batch: int = BATCH,
    length: int = LENGTH,
    padded: bool = True,
    method: str = "full",
    rank: int = 16,
    targets: str | Iterable[str] | None = None,
    optimizer: str = "adamw",
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    micro_batch: int | None = None,
    checkpointed: str | Iterable[int] | None = None,
    parallelism: str | None = None,
) -> "Recipe":
    """Whether a model can be trained on these devices, and the fastest recipe that fits.

    `model` is a name on the hub, a folder or a config; or any module, with one example batch in
    `args` and `kwargs`, and a `loss(outputs)` if it returns none. No weights are read.

    An optimizer step takes `batch` samples on all devices together, of `length` tokens each. They
    are `padded`, unless they are packed or of equal lengths. `method` is `full`, `lora` or `qlora`.
    `optimizer` is `adamw`, `adamw-foreach`, `sgd` or `adafactor`. `dtype` is that of the weights,
    and `autocast` that of mixed precision. Unless they are given, the planner chooses the
    `micro_batch`, the `checkpointed` layers, and the `parallelism`: `none`, `ddp` or `fsdp`.
    """
    return best_recipe(checked_request(locals()))


def best_recipe(
    request: Request, progress: Callable[[int, int], None] = lambda *_: None
) -> "Recipe":
    search = Search(request)
    if not (found := search.fastest(progress)):
        raise limits.misfit(search)
    return Recipe(search, found)


class Recipe:
    """What `plan_training` chooses and predicts. Times are nanoseconds and sizes are bytes."""

    def __init__(self, search: Search, found: list[Candidate]) -> None:
        self._search, self._found, self._best = search, found, found[0]
        request, (layout, size, accumulation, plan, _) = search.request, self._best
        self.micro_batch, self.accumulation = size, accumulation
        self.checkpointed, self.parallelism = tuple(plan.checkpointed), layout.parallelism
        # Per device: the peak of its tensors, their roles then, and the allocator's margin.
        memory = views.memory_of(self._best)
        is_used = [at in layout.devices for at in range(len(request.cluster.devices))]
        self.peak_bytes = frozen(np.where(is_used, plan.peak_bytes, 0))
        self.memory = [dict(memory) if own else dict.fromkeys(memory, 0) for own in is_used]
        self.step_ns = round(plan.step_ns)
        self._samples_per_second = request.batch * per_second(self.step_ns)
        self.tokens_per_second = request.length and request.length * self._samples_per_second
        self.launch = launch(request, self._best)
        self._specs = [request.specs[at] for at in layout.devices]

    @cached_property
    def max_length(self) -> int | None:
        """The longest sample for which some recipe fits. `None` if an example sets the length."""
        return limits.max_length(self._search)

    @property
    def trainer_arguments(self) -> dict[str, Any]:
        """For Transformers' `TrainingArguments`, beside a model that `apply` has prepared."""
        is_one_card = self.parallelism == "none" and self._specs[0].type != "cpu"
        if is_one_card and torch.cuda.device_count() > 1:
            raise PlacementError(
                "The recipe is for one card, but Trainer would multiply its batch over all that it "
                f"sees. Start Python as in: {self.launch.splitlines()[0].partition(': ')[2]}"
            )
        return self._trainer_arguments()

    def _trainer_arguments(self) -> dict[str, Any]:
        request = self._search.request
        arguments = {
            "per_device_train_batch_size": self.micro_batch,
            "gradient_accumulation_steps": self.accumulation,
            **OPTIMIZERS[request.optimizer].trainer_arguments,
        }
        if autocast := request.method.autocast:
            arguments["bf16" if autocast == torch.bfloat16 else "fp16"] = True
        if self._specs[0].type == "cpu":
            arguments["use_cpu"] = True
        if self.parallelism == "ddp":
            arguments["ddp_find_unused_parameters"] = self._has_unused_parameters()
        if self.parallelism == "fsdp":
            # Trainer cannot save the optimizer of a model that it did not shard itself.
            arguments["save_only_model"] = True
            # Otherwise every rank holds the whole gradients until the last micro-batch.
            syncing = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
            arguments["accelerator_config"] = syncing
        return arguments

    def _has_unused_parameters(self) -> bool:
        workload = self._search.workload
        with_gradients = views.recording_of(self._search, self._best).with_gradients
        drops_layers = any(getattr(own, "layerdrop", 0) for own in workload.model.modules())
        return drops_layers or len(with_gradients) < len(workload.trained)

    def apply(self, model: torch.nn.Module) -> torch.nn.Module:
        """Prepares the real model in place, on its rank's device. Train the one that is returned.

        It gets the recipe's type, quantization, adapters, checkpoints, and DDP or FSDP.
        """
        request, first = self._search.request, self._specs[0]
        if not isinstance(model, torch.nn.Module):
            raise GraphError(f"apply takes the loaded model, not {type(model).__name__}.")
        if any(own.is_meta for own in model.parameters()):
            raise GraphError(
                "apply takes a model with its weights, but some are on the meta device."
            )
        index = cards.index_on_machine(request.specs, first)
        device = distributing.rank_device(first.type == "cpu", index)
        if self.parallelism != "none":
            distributing.join_process_group(len(self._specs), device)
        model = adapters.adapt(model, request.method, device)
        self._require_as_planned(model)
        set_checkpoints(model, self.checkpointed, is_enabled=bool(self.checkpointed))
        if self.parallelism == "fsdp":
            distributing.shard(model, device)
        else:
            model.to(device)
        if self.parallelism == "ddp":
            distributing.replicate(model, self._has_unused_parameters())
        return model

    def _require_as_planned(self, model: torch.nn.Module) -> None:
        """Refuses a model other than the planned one. The tolerance allows a few added tokens."""
        for what, counts_frozen in ("parameters", True), ("trained parameters", False):
            planned, given = (
                sum(own.nbytes for own in one.parameters() if counts_frozen or own.requires_grad)
                for one in (self._search.workload.model, model)
            )
            if not isclose(planned, given, rel_tol=0.02):
                raise GraphError(
                    f"The recipe is for {text.size(planned)} of {what}, but this model has "
                    f"{text.size(given)}. Plan for the model that you train, with any adapters."
                )

    def summary(self) -> str:
        return report.summarize(self._view)

    def write_report(self, path: StrPath) -> None:
        """An offline page, with the memory through one step."""
        report.page(self._view).write(path)

    @cached_property
    def _view(self) -> report.TrainingView:
        search, request = self._search, self._search.request
        checkpoint, method = request.checkpoint, request.method
        inner = transformers_model(request.model)
        name = (checkpoint and checkpoint.name) or (inner and inner.name_or_path)
        return report.TrainingView(
            name=name or type(inner or request.model).__name__,
            method="adapters" if adapters.has_adapters(request.model) else method.name,
            dtype=models.type_name(method.dtype or adapters.dtype_of(request.model)),
            autocast=models.type_name(method.autocast) if method.autocast else None,
            optimizer=request.optimizer,
            batch=request.batch,
            length=request.length,
            max_length=self.max_length,
            is_at_limit=self.max_length == request.length_limit,
            trained=sum(own.numel() for own in search.workload.trained),
            devices=self._specs,
            rows=[views.row_of(search, own) for own in self._found],
            memory=views.memory_of(self._best),
            peak=views.peak_of(search, self._best),
            spans=views.spans_of(search, self._best),
            launch=self.launch,
            notes=[*self._notes()],
        )

    def _notes(self) -> Iterator[str]:
        request = self._search.request
        yield from self._search.notes
        if request.micro_batch is None and batch_norms(request.model):
            yield "The model has batch norm, so the micro-batch was not searched."
        if request.method.name == "qlora" and request.method.autocast:
            yield (
                "Under autocast, QLoRA keeps the unquantized weights in float32, as PEFT's guide "
                "does. The hidden states are then twice as large."
            )
        if any(own.dtype == torch.float16 for own in self._search.workload.trained):
            yield "Gradients in float16 often underflow. Use bfloat16, or float32 with autocast."
        has_rnn = any(isinstance(own, torch.nn.RNNBase) for own in request.model.modules())
        if has_rnn and self._specs[0].type != "cpu":
            yield "RNNs are planned as separate kernels for each step. cuDNN's are much faster."
        limit = models.length_limit(inner) if (inner := transformers_model(request.model)) else None
        if limit and request.length and request.length > limit:
            yield f"The length is past the {limit:,} tokens for which the model was made."
        if request.checkpoint:
            if models.reads_images(request.model):
                yield "Only text was planned. For images, give an example batch."
            yield from request.checkpoint.notes()
        yield (
            f"The margin is {_core.ALLOCATOR_MARGIN:.0%} of what a step allocates and frees. "
            "All figures are predicted. On published A100 runs, the median error of the peak is "
            f"{_PEAK_ERRORS}, and that of the time is {_TIME_ERROR}."
        )

    def _figures(self) -> dict[str, Any]:
        view, request = self._view, self._search.request
        method = request.method
        asked = ("method", "dtype", "autocast", "optimizer", "batch", "length")
        return {
            "model": view.name,
            **{name: getattr(view, name) for name in asked},
            **({} if view.method == "full" else {"rank": method.rank, "targets": method.targets}),
            "padded": bool(request.arguments["padded"]),
            "trained_parameters": view.trained,
            "layers": view.rows[0].layers,
            "devices": device_figures(self._search.request.specs),
            "micro_batch": self.micro_batch,
            "accumulation": self.accumulation,
            "checkpointed": self.checkpointed,
            "parallelism": self.parallelism,
            "step_ns": self.step_ns,
            "samples_per_second": self._samples_per_second,
            "tokens_per_second": self.tokens_per_second,
            "max_length": self.max_length,
            "peak_bytes": self.peak_bytes.tolist(),
            "memory": self.memory,
            "peak_at": view.peak.when,
            "logits_bytes": view.peak.logits_bytes,
            "trainer_arguments": self._trainer_arguments(),
            "launch": self.launch,
            "alternatives": [own._asdict() for own in view.rows[1:]],
            "notes": view.notes,
        }

    def __repr__(self) -> str:
        return f"<Recipe: {report.choices(views.row_of(self._search, self._best))}>"
