"""`plan-serving`."""

from typing import Any

import click

from tensorlogic.cli import hub, options
from tensorlogic.cli.progress import bar, showing_progress

_COUNT = click.IntRange(1)


@click.command("plan-serving")
@click.argument("model")
@click.option("--devices", metavar="SPEC", help="What you have, such as 8xH100.  [default: local]")
@click.option("--cards", metavar="A,B|all", help="Presets of which any number may be used.")
@click.option(
    "--users",
    type=_COUNT,
    default=1,
    metavar="N",
    show_default=True,
    help="Each asks again when answered.",
)
@click.option(
    "--ttft", metavar="T", help="The target for the mean time to the first token, such as 500ms."
)
@click.option(
    "--tpot", metavar="T", help="The target for the mean time for each later token, such as 30ms."
)
@click.option(
    "--price",
    "prices",
    multiple=True,
    callback=options.prices,
    metavar="CARD=X",
    help="For one card and hour.",
)
@hub.request_options
@click.option("--max-model-len", type=_COUNT, metavar="N", help="[default: prompt + generate]")
@click.option(
    "--gpu-memory-utilization",
    type=float,
    metavar="X",
    help="[default: 0.95, or less on a small card]",
)
@click.option(
    "--tensor-parallel",
    "--tensor-parallel-size",
    type=_COUNT,
    metavar="N",
    help="[default: chosen]",
)
@click.option(
    "--pipeline-parallel",
    "--pipeline-parallel-size",
    type=_COUNT,
    metavar="N",
    help="[default: chosen]",
)
@click.option(
    "--data-parallel", "--data-parallel-size", type=_COUNT, metavar="N", help="[default: chosen]"
)
@click.option("--expert-parallel/--no-expert-parallel", default=None, help="[default: chosen]")
@click.option("-o", "--output", metavar="FILE.json", help="Save the figures.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON, not the summary.")
@click.option("--report", metavar="FILE.html", help="Write a report that works offline.")
def plan_serving(
    model: str, output: str | None, as_json: bool, report: str | None, **given: Any
) -> None:
    """Find the cards and layout on which vLLM best serves MODEL, and the command that starts it.

    MODEL is owner/repo on the hub, or a folder with a config. With a target, the best is the
    cheapest that meets it. Without, it is the one with the most tokens per second.

    \b
    tensorlogic plan-serving Qwen/Qwen3-32B --cards all --users 50 --tpot 33ms
    """
    click.get_current_context().meta["as_json"] = as_json
    for written, others in ((output, ()), (report, (output,))):
        options.protect(written, model, f"{model}/config.json", given["devices"], *others)
    checkpoint = hub.read(model)
    from tensorlogic.llm.serving import search

    with showing_progress("Searching") as progress:
        best = search(checkpoint, lambda done, total: progress(bar(done, total)), **given)
    hub.show(best, "tensorlogic-serving", output, as_json, report)
