"""`plan-training`."""

import re
from functools import partial
from typing import Any

import click

from tensorlogic.cli import hub, layout, options
from tensorlogic.cli.layout import Section


def _layers(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
    if text is None or text.strip().lower() in ("all", "none"):
        return text
    layers: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,4})\s*(?:[-\N{EN DASH}]\s*([0-9]{1,4})\s*)?", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise click.BadParameter(f"{text!r} should be all, none, or layers as in 0-15,20.")
        layers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return layers


@layout.command(
    "plan-training",
    Section(
        "What is trained",
        "devices batch length padded optimizer dtype autocast",
        "$ tensorlogic plan-training Qwen/Qwen3-8B --devices 4xH100 --batch 64 --length 4096",
    ),
    Section(
        "LoRA and QLoRA",
        "method rank targets",
        "$ tensorlogic plan-training Qwen/Qwen3-8B --devices RTX4090 --method lora --batch 16",
    ),
    Section("What the planner chooses, unless you do", "micro_batch checkpointed parallelism"),
)
@options.answers
@click.option("--devices", metavar="SPEC", help="What you have, such as 2xH100.  [default: local]")
@click.option(
    "--batch",
    type=options.COUNT,
    metavar="N",
    help="Samples in an optimizer step, on all cards.  [default: 1 on each]",
)
@click.option(
    "--length", type=options.COUNT, metavar="N", help="Tokens in a sample.  [default: 1024]"
)
@click.option(
    "--padded/--packed",
    default=True,
    help="Whether samples are padded, which needs a mask.  [default: padded]",
)
@click.option("--method", metavar="M", help="full, lora or qlora.  [default: full]")
@click.option("--rank", type=options.COUNT, metavar="N", help="Of LoRA.  [default: 16]")
@click.option("--targets", metavar="A,B", help="LoRA's modules, or all-linear.  [default: PEFT's]")
@click.option(
    "--optimizer", metavar="O", help="adamw, adamw-foreach, sgd or adafactor.  [default: adamw]"
)
@click.option("--dtype", metavar="D", help="Of the weights.  [default: as stored]")
@click.option("--autocast", metavar="D", help="bfloat16 or float16, for mixed precision.")
@click.option("--micro-batch", type=options.COUNT, metavar="N", help="[default: chosen]")
@click.option(
    "--checkpointed",
    callback=_layers,
    metavar="LAYERS",
    help="all, none, or as in 0-15.  [default: chosen]",
)
@click.option("--parallelism", metavar="P", help="none, ddp or fsdp.  [default: chosen]")
def plan_training(model: str, outputs: options.Outputs, **given: Any) -> None:
    """Find whether MODEL can be trained on your cards, and the fastest recipe that fits.

    MODEL is owner/repo on the hub, or a folder with a config.
    """
    if (given["method"] or "full").strip().lower() == "full":
        hub.refuse({"rank", "targets"}, "is for --method lora or qlora")
    checkpoint = hub.read(model)
    from tensorlogic.training import recipe
    from tensorlogic.training.request import checked_request

    usual = recipe.plan_training.__kwdefaults__ or {}
    request = checked_request(
        usual
        | {"model": checkpoint, "args": None, "kwargs": None}
        | {k: v for k, v in given.items() if v is not None}
    )
    hub.show(partial(recipe.best_recipe, request), "tensorlogic-training", outputs)
