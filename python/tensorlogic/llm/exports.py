"""A sharded plan in the terms of vLLM and of Transformers, or why it cannot be said in them."""

import shlex
from importlib import import_module
from typing import Any

import torch

from tensorlogic import _text as text
from tensorlogic._core import Layout
from tensorlogic._layouts import WHOLE
from tensorlogic.planning import Plan
from tensorlogic.report.sharding import pattern_of


class _InexpressibleError(Exception):
    pass


def loading(model: Any, plan: Plan, options: list[str]) -> list[str]:
    """A line for each. `options` are the first arguments of `from_pretrained`."""
    lines = []
    for name, say in (("vLLM", _vllm), ("Transformers", _transformers)):
        try:
            lines.append(say(model, plan, options))
        except _InexpressibleError as reason:
            lines.append(f"{name} cannot run this plan: {reason}.")
    return lines


def _require_even_shares(plan: Plan, padded: int | None = None) -> None:
    """An axis whose extent is `padded` need not divide."""
    for division in plan._native.divisions():
        if division.is_major and len(set(division.shares)) > 1 and sum(division.shares) != padded:
            shares = "/".join(map(str, division.shares))
            raise _InexpressibleError(
                f"it needs equal shares, and here {division.factor} go {shares}"
            )


def _vllm(model: Any, plan: Plan, _options: list[str]) -> str:
    stages, graph = plan.stages(), plan._job.placed
    size = len(stages[0].devices)
    config = model.config.get_text_config(decoder=True)
    _require_even_shares(plan, padded=getattr(config, "vocab_size", None))
    heads = getattr(config, "num_attention_heads", size)
    if heads % size:
        raise _InexpressibleError(f"{heads} heads do not divide among {size} cards")
    cuts = [d for d in plan._native.divisions() if "scaled_dot" in graph.node(d.node).operator]
    if {"tokens", "rows"} & {d.factor for d in cuts}:
        raise _InexpressibleError("it cuts attention by heads, and this plan does not")
    command = [
        "vllm",
        "serve",
        model.config.name_or_path or "MODEL",
        "--tensor-parallel-size",
        str(size),
    ]
    further = ["--pipeline-parallel-size", str(len(stages))] if len(stages) > 1 else []
    return shlex.join(command + further)


def _transformers(model: Any, plan: Plan, options: list[str]) -> str:
    _require_even_shares(plan)
    if len(plan.stages()) > 1:
        raise _InexpressibleError("a tp_plan is for one group of cards")
    for collective in plan.collectives():
        maker = collective.tensor.producer
        if collective.kind != "all_reduce" and maker is not None and maker.module is not None:
            kind = collective.kind.replace("_", "-")
            raise _InexpressibleError(f"no style has the {kind} within {text.name(maker.module)}")
    graph = plan._job.placed._native
    held = {graph.tensor(s.index).name: plan._native.held(0, s.index) for s in graph.sources()}
    names = {
        weight: name for name, weight in reversed([*model.named_parameters(remove_duplicate=False)])
    }
    styles: dict[str, str] = {}
    for path, module in model.named_modules():
        for weight in (w for w in module.parameters(recurse=False) if w.ndim > 1):
            style = _style(model, path, module, held.get(names[weight], WHOLE))
            if styles.setdefault(pattern_of(path), style) != style:
                raise _InexpressibleError(f"its layers differ in {text.name(pattern_of(path))}")
    known = import_module("transformers.distributed.tensor_parallel").ALL_PARALLEL_STYLES
    if "replicate" not in known:
        # In these versions a plan replaces the model's own, so what it leaves out stays whole.
        styles = {path: style for path, style in styles.items() if style != "replicate"}
    given = ", ".join([*options, f"distributed_config=DistributedConfig(tp_plan={styles!r})"])
    return f"{type(model).__name__}.from_pretrained({given})"


def _style(model: Any, path: str, module: torch.nn.Module, held: Layout) -> str:
    """A weight is cut in its flat storage, so a cut of its columns is one within every row."""
    if held == WHOLE:
        return "replicate"
    if isinstance(module, torch.nn.Linear) and held.outer == module.out_features:
        return "rowwise"
    if isinstance(module, torch.nn.Linear) and held.outer <= 2:
        is_head = module is model.get_output_embeddings()
        return "colwise_gather_output" if is_head else ("colwise", "packed_colwise")[held.outer - 1]
    if isinstance(module, torch.nn.Embedding) and held.outer == 1:
        return "embedding_rowwise"
    kind = type(module).__name__
    raise _InexpressibleError(f"no style cuts the {kind} {text.name(pattern_of(path))} in this way")
