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


class _Commands(click.Group):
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
    commands=[analyze, plan, plan_serving, plan_training, profile, split, run, devices, calibrate],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tensorlogic-planner")
def main() -> None:
    """Plan where and when each operation of a tensor graph runs.

    The exit status is 2 for bad input, and 3 when no plan fits.
    """
