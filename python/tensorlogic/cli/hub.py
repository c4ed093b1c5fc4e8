"""Transformers models, which are named by a repository or a folder, and the answers for them."""

import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from tensorlogic import _hub
from tensorlogic._extras import needing
from tensorlogic._files import write_whole
from tensorlogic.cli import layout
from tensorlogic.cli.options import COUNT, Command, Outputs
from tensorlogic.cli.progress import counting, showing_progress
from tensorlogic.graph import Graph

if TYPE_CHECKING:
    from tensorlogic.llm.checkpoint import Checkpoint
    from tensorlogic.llm.generation import Generation
    from tensorlogic.llm.serving import Serving
    from tensorlogic.training.recipe import Recipe

_OPTIONS: list[Callable[[Any], Any]] = [
    click.option(
        "--prompt",
        type=COUNT,
        metavar="N",
        help="Tokens in each prompt.  [default: 1024]",
    ),
    click.option("--generate", type=COUNT, metavar="N", help="Tokens to add.  [default: 256]"),
    click.option(
        "--dtype",
        metavar="D",
        help="float32, float16 or bfloat16.  [default: as stored, but 16 bits under vLLM]",
    ),
    click.option(
        "--quantization", metavar="Q", help="int8, fp8, int4, nf4 or nvfp4.  [default: as stored]"
    ),
    click.option("--cache-dtype", metavar="D", help="The type of the KV cache, such as fp8."),
]
_CHECKPOINT_FILES = ("*config.json", "model_index.json", "params.json", "*.safetensors", "*.gguf")
_FOR_GENERATING = {"model", "devices", "runtime", "output", "as_json", "report"}


def request_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def names_a_model(model: str) -> bool:
    """As opposed to a file."""
    if name := _hub.parse(model):
        return name.file in (None, "config.json") or name.file.endswith((".safetensors", ".gguf"))
    path = Path(model)
    # `Path.is_dir` raises for a name that is too long.
    if os.path.isdir(model):  # noqa: PTH112
        return any(any(path.glob(pattern)) for pattern in _CHECKPOINT_FILES)
    return path.name == "config.json" or path.suffix.lower() == ".gguf"


def refuse(names: set[str], reason: str) -> None:
    """If any of these parameters was given."""
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if parameter.name in names and source == click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.opts[-1]} {reason}. Leave it out.")


def read(model: str) -> "Checkpoint":
    # These imports make a million objects that live to the end, which are not worth collecting.
    gc.disable()
    try:
        with showing_progress("Reading the model"):
            with needing("transformers"):
                import torch  # noqa: F401
            from tensorlogic import pytorch  # noqa: F401
            from tensorlogic.llm.checkpoint import Checkpoint

            return Checkpoint(model)
    finally:
        gc.freeze()
        gc.enable()


def forward_pass(checkpoint: "Checkpoint", load: dict[str, Any]) -> Graph:
    """Of a model that does not generate."""
    from tensorlogic import pytorch
    from tensorlogic.llm import models

    built = checkpoint.model(models.float_type(load.get("dtype", checkpoint.dtype)))
    refuse({"generate", "quantization", "cache_dtype"}, "is for a model that generates")
    refuse({"dims", "shapes", "profiles", "values"}, "is for an ONNX model")
    refuse({"time_unit", "fields"}, "is for a task graph")
    limit = models.length_limit(built) or 1024
    if (tokens := load.get("prompt", min(limit, 1024))) > limit and models.length_limit(built):
        raise click.UsageError(f"--prompt {tokens} is past the model's limit of {limit:,} tokens.")
    inputs = models.example(built, load.get("batch", 1), tokens)
    [(name, tensor)] = inputs.items()
    dtype = models.type_name(built.dtype)
    click.echo(f"One forward pass in {dtype}, with {name} of shape {(*tensor.shape,)}.", err=True)
    return pytorch.from_module(built, (), inputs)


def answer(model: "Checkpoint", load: dict[str, Any], outputs: Outputs) -> None:
    from tensorlogic import pytorch

    given = set(click.get_current_context().params)
    refuse(given - _FOR_GENERATING - set(load), "is not for a model that generates")
    show(lambda _: pytorch.plan_generation(model, **load), "tensorlogic-generation", outputs)


def show(
    search: "Callable[[Callable[[int, int], None]], Generation | Serving | Recipe]",
    format: str,
    outputs: Outputs,
) -> None:
    """`search` is given a function that it may tell how much of how much is done."""
    output, as_json, report = outputs
    with showing_progress("Planning") as progress:
        result, figures = search(counting(progress)), b""
        progress("finding its limits")
        if as_json or output is not None:
            figures = msgspec.json.encode({"format": format, "version": 1} | result._figures())
        summary = "" if as_json else result.summary()
        if output is not None:
            write_whole(output, figures + b"\n")
        if report is not None:
            result.write_report(report)
    if as_json:
        click.echo(figures)
    else:
        layout.show(summary)
