"""The arguments of `plan` that steer a search."""

import math
from numbers import Real
from typing import NamedTuple

from tensorlogic._numbers import amount, thread_count
from tensorlogic.errors import PlacementError


class Options(NamedTuple):
    contiguous: bool = True
    imbalance: float | None = 0.03
    effort: float = 1.0
    seed: int = 0
    threads: int | None = None
    shard: bool = False
    replicate: bool = False

    def checked(self) -> "Options":
        return Options(
            bool(self.contiguous),
            None if self.imbalance is None else _scale(self.imbalance, "imbalance"),
            _scale(self.effort, "effort"),
            amount(self.seed, "seed", PlacementError),
            thread_count(self.threads),
            bool(self.shard),
            bool(self.replicate),
        )


def _scale(value: object, what: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise PlacementError(f"{what} must be a finite number, 0 or more, not {value!r}.")
    return min(float(value), 1e9)
