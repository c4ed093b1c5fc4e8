"""`plan` for a Transformers model, which is named by a repository or a folder."""

import os
import re
from collections.abc import Callable
from typing import Any

import click
import msgspec

from tensorlogic._extras import needing
from tensorlogic._files import write_whole
from tensorlogic.cli.options import Command
from tensorlogic.graph import Graph

_OPTIONS: list[Callable[[Any], Any]] = [
    click.option(
        "--batch", type=click.IntRange(1), metavar="N", help="Sequences at once.  [default: 1]"
    ),
    click.option(
        "--prompt", type=click.IntRange(1), metavar="N", help="Tokens in each.  [default: 1024]"
    ),
    click.option(
        "--generate", type=click.IntRange(1), metavar="N", help="Tokens to add.  [default: 256]"
    ),
    click.option(
        "--dtype", metavar="D", help="float32, float16 or bfloat16.  [default: the config's]"
    ),
    click.option(
        "--quantization", metavar="Q", help="int8, fp8, int4 or nf4.  [default: the config's]"
    ),
    click.option("--cache-dtype", metavar="D", help="The type of the KV cache, such as fp8."),
]
_FOR_GENERATING = {"model", "devices", "runtime", "output", "as_json", "report"}


def load_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def names_a_model(model: str) -> bool:
    """As opposed to a file."""
    has_config = os.path.lexists(f"{model}/config.json")
    return has_config or bool(re.fullmatch(r"hf://[^/]+/[^/]+/?", model))


def refuse(names: set[str], reason: str) -> None:
    """If any of these parameters was given."""
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if parameter.name in names and source == click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.opts[-1]} {reason}. Leave it out.")


def forward_pass(model: str, load: dict[str, Any]) -> Graph | None:
    """`None` if the model generates."""
    with needing("transformers"):
        import torch  # noqa: F401
    from tensorlogic import pytorch
    from tensorlogic.llm import models

    built = models.build(model, load.get("dtype"))
    if built.can_generate():
        return None
    refuse({"generate", "quantization", "cache_dtype"}, "is for a model that generates")
    refuse({"dims", "shapes", "profiles", "values"}, "is for an ONNX model")
    refuse({"time_unit", "fields"}, "is for a task graph")
    limit = models.length_limit(built) or 1024
    if (tokens := load.get("prompt", min(limit, 1024))) > limit and models.length_limit(built):
        raise click.UsageError(f"--prompt {tokens} is past the model's limit of {limit:,} tokens.")
    return pytorch.from_module(built, (), models.example(built, load.get("batch", 1), tokens))


def answer(
    model: str, load: dict[str, Any], output: str | None, as_json: bool, report: str | None
) -> None:
    from tensorlogic import pytorch

    given = set(click.get_current_context().params)
    refuse(given - _FOR_GENERATING - set(load), "is not for a model that generates")
    result = pytorch.plan_generation(model, **load)
    figures = msgspec.json.encode(
        {"format": "tensorlogic-generation", "version": 1} | result._figures()
    )
    if output is not None:
        write_whole(output, figures + b"\n")
    if report is not None:
        result.write_report(report)
    click.echo(figures if as_json else result.summary())
