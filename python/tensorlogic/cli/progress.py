"""Progress on stderr: a spinner on a terminal, and now and then a line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

# A log gets its first line after so many seconds, and each later one after twice as long a wait.
QUIET_SECONDS = 1.0
Progress = Callable[[str], None]


def counting(progress: Progress) -> Callable[[int, int], None]:
    return lambda done, total: progress(f"searching, {done:,} of {total:,}")


@contextmanager
def showing_progress(activity: str) -> Iterator[Progress]:
    """Yields a function that takes the name of each phase."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(activity, spinner="line", refresh_per_second=3) as status:
            yield lambda phase: status.update(Text(f"{activity}: {phase}"))
        return
    started, due = time.monotonic(), QUIET_SECONDS

    def log(phase: str) -> None:
        nonlocal due
        if (seconds := time.monotonic() - started) > due:
            click.echo(f"{activity}, {seconds:.0f} s: {phase}", err=True)
            due = 2 * seconds

    yield log
