"""The code that runs a recipe: with Trainer for a checkpoint, and as a plain loop for a module."""

from collections import Counter
from typing import Any

import msgspec

from tensorlogic import _text as text
from tensorlogic.devices import writing
from tensorlogic.llm import models
from tensorlogic.llm.engines import cards
from tensorlogic.llm.misfit import devices_argument
from tensorlogic.training.examples import SyntheticExample
from tensorlogic.training.optimizers import OPTIMIZERS
from tensorlogic.training.request import Request
from tensorlogic.training.search import Candidate


def launch(request: Request, found: Candidate) -> str:
    is_synthetic = isinstance(request.example, SyntheticExample)
    if request.checkpoint is not None and is_synthetic and not request.loss:
        lines = _with_trainer(request, found)
    else:
        lines = _loop(request, found)
    return "\n".join([*_commands(request, found), *lines])


def _commands(request: Request, found: Candidate) -> list[str]:
    used = [request.specs[at] for at in found.layout.devices]
    machines = Counter(spec.machine for spec in used)
    if len(machines) == 1:
        runner = f"torchrun --nproc-per-node {len(used)}" if len(used) > 1 else "python"
        return [f"# Run with: {cards.selection(request.cluster, used)}{runner} train.py"]
    nodes = f'--nnodes {len(machines)} --master-addr "$FIRST_MACHINE"'
    return [
        f"# On machine {own}: torchrun {nodes} --node-rank {at} --nproc-per-node {count} train.py"
        for at, (own, count) in enumerate(machines.items())
    ]


def _with_trainer(request: Request, found: Candidate) -> list[str]:
    checkpoint, method, chosen = request.checkpoint, request.method, found.plan.checkpointed
    assert checkpoint is not None
    assert isinstance(request.example, SyntheticExample)
    loading = [
        repr(checkpoint.name or "path/to/model"),
        f"dtype={models.type_name(method.dtype)!r}",
    ]
    if checkpoint.revision:
        loading.append(f"revision={checkpoint.revision!r}")
    size = {"devices": _devices(request, found), "batch": request.batch}
    if request.length:
        size |= {"length": request.length, "padded": request.example.padded}
    adapters = {"rank": method.rank} | ({"targets": [*method.targets]} if method.targets else {})
    training = {
        "method": method.name,
        **({} if method.name == "full" else adapters),
        "optimizer": request.optimizer,
        "dtype": models.type_name(method.dtype),
    }
    if method.autocast:
        training["autocast"] = models.type_name(method.autocast)
    is_prefix = chosen == [*range(len(chosen))]
    choices = {
        "micro_batch": found.micro_batch,
        "checkpointed": (range(len(chosen)) if is_prefix else chosen) or "none",
        "parallelism": found.layout.parallelism,
    }
    name = checkpoint.model_class.__name__
    extras = "transformers" if method.name == "full" else "peft"
    return [
        f'# pip install accelerate "tensorlogic-planner[{extras}]"',
        "from tensorlogic import pytorch",
        f"from transformers import {name}, Trainer, TrainingArguments",
        "",
        f"model = {name}.from_pretrained({', '.join(loading)})",
        "recipe = pytorch.plan_training(",
        f"    model, {_keywords(size)},",
        f"    {_keywords(training)},",
        f"    {_keywords(choices)},",
        ")",
        "model = recipe.apply(model)",
        "arguments = TrainingArguments('output', **recipe.trainer_arguments)",
        "# Then: Trainer(model, arguments, train_dataset=...).train()",
    ]


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _devices(request: Request, found: Candidate) -> object:
    """The `devices` argument: a name such as `2xH100`, or else a table with no memory limit."""
    specs = [request.specs[at] for at in found.layout.devices]
    if isinstance(name := devices_argument(specs), str):
        return name
    if all(spec.preset for spec in specs):
        counts = Counter(spec.preset for spec in specs).items()
        return {"device": [{"preset": own, "count": n, "memory": "unlimited"} for own, n in counts]}
    return msgspec.toml.decode(
        writing.encode(cards.alone(request.cluster, found.layout.devices)._hardware)
    )


def _loop(request: Request, found: Candidate) -> list[str]:
    kind, options, _ = OPTIMIZERS[request.optimizer]
    count, autocast = found.accumulation, request.method.autocast
    uses_scaler = models.type_name(autocast) == "float16"
    step = ["loss = compute_loss(model, batch)"]
    if autocast:
        step = [f"with torch.autocast(device.type, {autocast}):", *_indented(step)]
    share = f"loss / {count}" if count > 1 else "loss"
    if uses_scaler:
        step.append(f"scaler.scale({share}).backward()")
    else:
        step.append(f"({share}).backward()" if count > 1 else "loss.backward()")
    uses_no_sync = found.layout.parallelism == "ddp" and count > 1
    if uses_no_sync:
        step = [f"with model.no_sync() if number % {count} else nullcontext():", *_indented(step)]
    update = ["scaler.step(optimizer)", "scaler.update()"] if uses_scaler else ["optimizer.step()"]
    update.append("optimizer.zero_grad()")
    if count > 1:
        update = [f"if number % {count} == 0:", *_indented(update)]
    arguments = "".join(f", {name}={value!r}" for name, value in options.items())
    body = [
        f"# Each micro-batch has {text.plural(found.micro_batch, 'sample')}, on its device.",
        "model = recipe.apply(model)",
        "trained = [p for p in model.parameters() if p.requires_grad]",
        f"optimizer = torch.optim.{kind}(trained, lr{arguments})",
        *(["device = trained[0].device"] if autocast else []),
        *(["scaler = torch.amp.GradScaler(device.type)"] if uses_scaler else []),
        "for number, batch in enumerate(micro_batches, 1):"
        if count > 1
        else "for batch in micro_batches:",
        *_indented(step + update),
        "return model",
    ]
    return [
        *(["from contextlib import nullcontext"] if uses_no_sync else []),
        "import torch",
        "",
        "def train(recipe, model, micro_batches, compute_loss, lr):",
        *_indented(body),
    ]
