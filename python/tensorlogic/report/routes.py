"""A plan's transfers, by the link or the port that carries them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorlogic._numbers import IntArray
from tensorlogic.report.views import PlanView


class Route(NamedTuple):
    """One direction of a link or of a port, and its transfers by start."""

    name: str
    tensors: IntArray
    nbytes: IntArray
    start_ns: IntArray
    finish_ns: IntArray

    @property
    def time_ns(self) -> int:
        """How long any transfer is under way."""
        earlier = np.append(0, np.maximum.accumulate(self.finish_ns)[:-1])
        return int(np.maximum(0, self.finish_ns - np.maximum(self.start_ns, earlier)).sum())


def links(plan: PlanView) -> list[Route]:
    sent, devices, count = plan.transfers, plan.devices, len(plan.devices)
    pairs = sent.sources * count + sent.destinations
    return _by(plan, pairs, lambda pair: f"{devices[pair // count]} → {devices[pair % count]}")


def routes(plan: PlanView) -> list[Route]:
    """What transfers compete for: ports under `workers`, and otherwise links."""
    if plan.runtime != "workers":
        return links(plan)
    sent, devices = plan.transfers, plan.devices
    return [
        *_by(plan, sent.sources, lambda device: f"{devices[device]} port, out"),
        *_by(plan, sent.destinations, lambda device: f"{devices[device]} port, in"),
    ]


def _by(plan: PlanView, keys: IntArray, name: Callable[[int], str]) -> list[Route]:
    sent = plan.transfers
    tensors, nbytes, starts, times = sent.tensors, sent.nbytes, sent.start_ns, sent.time_ns
    order = np.lexsort((starts, keys))
    return [
        Route(
            name(int(keys[own[0]])),
            tensors[own],
            nbytes[own],
            starts[own],
            starts[own] + times[own],
        )
        for own in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        if len(own)
    ]
