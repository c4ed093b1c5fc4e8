"""Progress on stderr, once a task has run for long enough to wonder about."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

QUIET_SECONDS = 1.0


def bar(done: int, total: int, width: int = 20) -> str:
    filled = width * done // max(total, 1)
    return f"[{'#' * filled:.<{width}}] {filled / width:.0%}"


@contextmanager
def showing_progress(activity: str = "Planning") -> Iterator[Callable[[str], None]]:
    """A terminal gets one line that is redrawn; a log gets a line per phase."""
    started, is_terminal, last_phase = time.monotonic(), sys.stderr.isatty(), None

    def report(phase: str) -> None:
        nonlocal last_phase
        seconds = time.monotonic() - started
        if seconds > QUIET_SECONDS and (is_terminal or phase != last_phase):
            line = f"{activity}, {seconds:.0f} s: {phase}"
            click.echo(f"\r{line:60}" if is_terminal else line, err=True, nl=not is_terminal)
            last_phase = phase

    try:
        yield report
    finally:
        if is_terminal and last_phase is not None:
            click.echo(f"\r{'':60}\r", err=True, nl=False)
