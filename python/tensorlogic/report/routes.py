"""A plan's transfers, by the link that carries them."""

from typing import NamedTuple

import numpy as np

from tensorlogic._numbers import IntArray
from tensorlogic.report.views import PlanView


class Route(NamedTuple):
    """One direction between two devices, and its transfers by start."""

    name: str
    tensors: IntArray
    nbytes: IntArray
    start_ns: IntArray
    finish_ns: IntArray

    @property
    def time_ns(self) -> int:
        return int((self.finish_ns - self.start_ns).sum())


def routes(plan: PlanView) -> list[Route]:
    sent = plan.transfers
    sources, destinations, starts = sent.sources, sent.destinations, sent.start_ns
    devices = plan.devices
    pairs = sources * len(devices) + destinations
    order = np.lexsort((starts, pairs))
    return [
        Route(
            f"{devices[sources[own[0]]]} → {devices[destinations[own[0]]]}",
            sent.tensors[own],
            sent.nbytes[own],
            starts[own],
            starts[own] + sent.time_ns[own],
        )
        for own in np.split(order, np.flatnonzero(np.diff(pairs[order])) + 1)
        if len(own)
    ]
