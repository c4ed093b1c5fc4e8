"""The `tensorlogic` command. Results go to stdout; progress and errors go to stderr."""

import warnings
from typing import Any

import click

from tensorlogic._text import printable
from tensorlogic.cli.commands import analyze, devices, plan
from tensorlogic.cli.running import calibrate, profile, run, split
from tensorlogic.errors import DoesNotFitError, TensorLogicError

BAD_INPUT, NO_PLAN_FITS, INTERRUPTED = 2, 3, 130


def _show(message: Warning | str, *_where: Any, **_how: Any) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show
                return super().invoke(ctx)
        except (TensorLogicError, OverflowError, UnicodeError) as error:
            message = "\n".join(map(printable, str(error).split("\n")))
            click.echo(f"Error: {message}", err=True)
            ctx.exit(NO_PLAN_FITS if isinstance(error, DoesNotFitError) else BAD_INPUT)
        except MemoryError:
            click.echo("Error: Out of memory. Use a smaller input, or allow more.", err=True)
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(
    "tensorlogic",
    cls=_Commands,
    commands=[analyze, plan, profile, split, run, devices, calibrate],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tensorlogic-planner")
def main() -> None:
    """Plan where and when each operation of a tensor graph runs.

    The exit status is 2 for bad input, and 3 when no plan fits.
    """
