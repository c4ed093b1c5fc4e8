"""`plan-serving`."""

from typing import Any

import click

from tensorlogic.cli import hub, layout, options
from tensorlogic.cli.layout import Section


@layout.command(
    "plan-serving",
    Section(
        "On the cards that you have",
        "devices",
        "$ tensorlogic plan-serving Qwen/Qwen3-32B --devices 4xH100 --users 200",
    ),
    Section(
        "On the cheapest cards that meet a target",
        "cards prices",
        "$ tensorlogic plan-serving Qwen/Qwen3-32B --cards all --users 50 --tpot 33ms",
    ),
    Section("The load and the targets", "users prompt generate ttft tpot"),
    Section(
        "vLLM's settings",
        "dtype quantization cache_dtype max_model_len gpu_memory_utilization tensor_parallel "
        "pipeline_parallel data_parallel expert_parallel",
    ),
)
@options.answers
@click.option("--devices", metavar="SPEC", help="What you have, such as 8xH100.  [default: local]")
@click.option("--cards", metavar="A,B|all", help="Presets of which any number may be used.")
@click.option(
    "--users",
    type=options.COUNT,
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
@click.option(
    "--max-model-len", type=options.COUNT, metavar="N", help="[default: prompt + generate]"
)
@click.option(
    "--gpu-memory-utilization",
    type=float,
    metavar="X",
    help="[default: 0.95, or less on a small card]",
)
@click.option(
    "--tensor-parallel",
    "--tensor-parallel-size",
    type=options.COUNT,
    metavar="N",
    help="[default: chosen]",
)
@click.option(
    "--pipeline-parallel",
    "--pipeline-parallel-size",
    type=options.COUNT,
    metavar="N",
    help="[default: chosen]",
)
@click.option(
    "--data-parallel",
    "--data-parallel-size",
    type=options.COUNT,
    metavar="N",
    help="[default: chosen]",
)
@click.option("--expert-parallel/--no-expert-parallel", default=None, help="[default: chosen]")
def plan_serving(model: str, outputs: options.Outputs, **given: Any) -> None:
    """Find the cards and layout on which vLLM best serves MODEL, and the command that starts it.

    MODEL is owner/repo on the hub, or a folder with a config. With a target, the best is the
    cheapest that meets it. Without, it is the one with the most tokens per second.
    """
    checkpoint = hub.read(model)
    from tensorlogic.llm.serving import search

    hub.show(lambda progress: search(checkpoint, progress, **given), "tensorlogic-serving", outputs)
