"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorlogic.errors import TensorLogicError


class MissingExtraError(TensorLogicError, ImportError):
    pass


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turns a failed import into the command that mends it."""
    try:
        yield
    except ImportError as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            # A native module that is interrupted as it starts reports a failed import.
            raise KeyboardInterrupt from None
        if not isinstance(error, ModuleNotFoundError):
            raise
        # The package is installed, so pip adds the extra's dependencies without looking it up.
        raise MissingExtraError(
            f"This needs '{error.name}'. Add it with: pip install \"tensorlogic-planner[{extra}]\""
        ) from error
