"""`plan-training`."""

import re
from typing import Any

import click

from tensorlogic.cli import hub, options
from tensorlogic.cli.progress import bar, showing_progress

_COUNT = click.IntRange(1)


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


@click.command("plan-training")
@click.argument("model")
@click.option("--devices", metavar="SPEC", help="What you have, such as 2xH100.  [default: local]")
@click.option(
    "--batch",
    type=_COUNT,
    metavar="N",
    help="Samples in an optimizer step, on all cards.  [default: 1]",
)
@click.option("--length", type=_COUNT, metavar="N", help="Tokens in a sample.  [default: 1024]")
@click.option(
    "--padded/--packed",
    default=True,
    help="Whether samples are padded, which needs a mask.  [default: padded]",
)
@click.option("--method", metavar="M", help="full, lora or qlora.  [default: full]")
@click.option("--rank", type=_COUNT, metavar="N", help="Of LoRA.  [default: 16]")
@click.option("--targets", metavar="A,B", help="LoRA's modules, or all-linear.  [default: PEFT's]")
@click.option(
    "--optimizer", metavar="O", help="adamw, adamw-foreach, sgd or adafactor.  [default: adamw]"
)
@click.option("--dtype", metavar="D", help="Of the weights.  [default: as stored]")
@click.option("--autocast", metavar="D", help="bfloat16 or float16, for mixed precision.")
@click.option("--micro-batch", type=_COUNT, metavar="N", help="[default: chosen]")
@click.option(
    "--checkpointed",
    callback=_layers,
    metavar="LAYERS",
    help="all, none, or as in 0-15.  [default: chosen]",
)
@click.option("--parallelism", metavar="P", help="none, ddp or fsdp.  [default: chosen]")
@click.option("-o", "--output", metavar="FILE.json", help="Save the figures.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON, not the summary.")
@click.option("--report", metavar="FILE.html", help="Write a report that works offline.")
def plan_training(
    model: str, output: str | None, as_json: bool, report: str | None, **given: Any
) -> None:
    """Find whether MODEL can be trained on your cards, and the fastest recipe that fits.

    MODEL is owner/repo on the hub, or a folder with a config.

    \b
    tensorlogic plan-training Qwen/Qwen3-8B --devices RTX4090 --method lora --batch 16
    """
    click.get_current_context().meta["as_json"] = as_json
    for written, others in ((output, ()), (report, (output,))):
        options.protect(written, model, f"{model}/config.json", given["devices"], *others)
    if (given["method"] or "full").strip().lower() == "full":
        hub.refuse({"rank", "targets"}, "is for --method lora or qlora")
    checkpoint = hub.read(model)
    from tensorlogic.training import recipe
    from tensorlogic.training.request import checked_request

    usual = recipe.plan_training.__kwdefaults__ or {}
    request = checked_request(
        checkpoint, None, None, usual | {k: v for k, v in given.items() if v is not None}
    )
    with showing_progress("Searching") as progress:
        best = recipe.best_recipe(request, lambda done, total: progress(bar(done, total)))
    hub.show(best, "tensorlogic-training", output, as_json, report)
