"""The `tensorlogic` command. Results go to stdout; progress and errors go to stderr."""

import io
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from tensorlogic._text import printable
from tensorlogic.cli.commands import analyze, devices, plan
from tensorlogic.cli.running import calibrate, profile, run, split
from tensorlogic.cli.serving import plan_serving
from tensorlogic.cli.training import plan_training
from tensorlogic.errors import DoesNotFitError, TensorLogicError

BAD_INPUT, NO_PLAN_FITS, INTERRUPTED = 2, 3, 130


def _show(message: Warning | str, *_where: Any, **_how: Any) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    """A request to terminate unwinds as Ctrl-C does, and so leaves no draft behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


_COMMANDS = {
    "Language models": {
        plan: "Whether one fits, how fast it generates, and how to load it",
        plan_serving: "The cards and the vLLM command that serve your users",
        plan_training: "Whether you can fine-tune it, and the fastest recipe",
    },
    "Task graphs, ONNX and PyTorch files": {
        analyze: "The critical path, parallelism and memory",
        plan: "Where and when each operation runs",
    },
    "Running ONNX models": {
        profile: "Measure a model's times and memory",
        split: "Cut it into the stages of a plan",
        run: "Run the stages, and compare their times with the plan's",
    },
    "Devices": {
        devices: "List the presets, or explain a description",
        calibrate: "Measure this machine",
    },
}


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _COMMANDS.items():
            with formatter.section(click.style(title, bold=True)):
                formatter.write_dl([(f"{own.name:13}", use) for own, use in commands.items()])

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A name or a dash may have no letter in the terminal's encoding.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings(), _ending_cleanly():
                warnings.showwarning = _show
                return super().invoke(ctx)
        except (TensorLogicError, OverflowError, UnicodeError) as error:
            message = "\n".join(map(printable, str(error).split("\n")))
            click.echo(f"Error: {message}", err=True)
            if not isinstance(error, DoesNotFitError):
                ctx.exit(BAD_INPUT)
            if ctx.meta.get("as_json"):
                header = {"format": "tensorlogic-misfit", "version": 1, "message": str(error)}
                click.echo(msgspec.json.encode(header | vars(error)))
            ctx.exit(NO_PLAN_FITS)
        except MemoryError:
            click.echo("Error: Out of memory. Use a smaller input, or allow more.", err=True)
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(
    "tensorlogic",
    cls=_Commands,
    commands=[command for section in _COMMANDS.values() for command in section],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tensorlogic-planner")
def main() -> None:
    """Plan a model or a task graph for the devices that you have.

    Each command's --help has examples. The exit status is 2 for bad input, and 3 when no plan fits.
    """
