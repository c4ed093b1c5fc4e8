"""Stages on this machine, with a thread for each device.

A device runs one batch's stages in the plan's order. While the next of them waits for another
device, it works on a later batch.
"""

import os
import threading
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from queue import PriorityQueue

from tensorlogic.errors import RunError
from tensorlogic.inference.batches import Batch
from tensorlogic.inference.sessions import Session, Site
from tensorlogic.stages.manifest import Split, Stage

Result = tuple[Batch, int]
# It sorts ahead of every batch.
_STOP = (0, 0)


def site_of(stage: Stage, neighbours: list[Stage], rehearse: bool) -> Site:
    """The devices that run on one machine's processor share its cores."""
    on_cpu = {s.device for s in neighbours if rehearse or s.device.startswith("cpu:")}
    if stage.device not in on_cpu:
        return Site(stage.device, 1)
    share = max(1, (os.cpu_count() or 1) // len(on_cpu)) if len(on_cpu) > 1 else None
    return Site("cpu:0", 1 if stage.is_core else share)


def suppliers(manifest: Split) -> list[dict[int, list[str]]]:
    """Per stage, what it takes from each earlier one."""
    maker: dict[str, int] = {}
    needs: list[dict[int, list[str]]] = []
    for at, stage in enumerate(manifest.stages):
        needs.append({})
        for name in (name for name in stage.inputs if name in maker):
            needs[at].setdefault(maker[name], []).append(name)
        maker |= dict.fromkeys(stage.outputs, at)
    return needs


@dataclass(eq=False)
class _Flight:
    """A batch on its way through the stages."""

    number: int
    values: Batch
    # Per stage: how many others it still waits for, and the time that it took.
    waiting: list[int]
    times: dict[int, int] = field(default_factory=dict)
    landed: Future[tuple[Batch, list[int]]] = field(default_factory=Future)


class Threads:
    def __init__(self, folder: Path, manifest: Split, rehearse: bool, optimize: bool) -> None:
        self._stages = stages = manifest.stages
        self._sessions = [
            Session(
                f"{s.name} on {s.device}",
                folder / s.files[0],
                site_of(s, stages, rehearse),
                outputs=s.outputs,
                optimize=optimize,
            )
            for s in stages
        ]
        self._followers, self._waiting, latest = defaultdict(list), [], dict[str, int]()
        for at, supplied in enumerate(suppliers(manifest)):
            awaited = {*supplied, latest.get(stages[at].device, at)} - {at}
            latest[stages[at].device] = at
            self._waiting.append(len(awaited))
            for earlier in awaited:
                self._followers[earlier].append(at)

        self._lock, self._submitted, self._flights = threading.Lock(), 0, dict[int, _Flight]()
        # Each holds the stages that are ready, by batch and then by stage.
        self._queues = {device: PriorityQueue[tuple[int, int]]() for device in latest}
        self._threads = [
            threading.Thread(target=self._serve, args=[queue], name=f"tensorlogic-{d}", daemon=True)
            for d, queue in self._queues.items()
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, batch: Batch) -> _Flight:
        with self._lock:
            self._submitted += 1
            flight = _Flight(self._submitted, dict(batch), self._waiting.copy())
            self._flights[flight.number] = flight
            for at in (at for at, count in enumerate(self._waiting) if not count):
                self._queues[self._stages[at].device].put((flight.number, at))
        return flight

    def _serve(self, queue: PriorityQueue[tuple[int, int]]) -> None:
        while (turn := queue.get()) != _STOP:
            self._run(*turn)

    def _run(self, number: int, at: int) -> None:
        if (flight := self._flights.get(number)) is None:
            return
        try:
            values, time = self._sessions[at].run(flight.values)
        except Exception as error:
            if self._flights.pop(number, None) is not None:
                flight.landed.set_exception(error)
            return
        with self._lock:
            flight.values.update(values)
            flight.times[at] = time
            for later in self._followers[at]:
                flight.waiting[later] -= 1
                if not flight.waiting[later]:
                    self._queues[self._stages[later].device].put((number, later))
            if len(flight.times) == len(self._stages):
                del self._flights[number]
                times = [flight.times[stage] for stage in range(len(self._stages))]
                flight.landed.set_result((flight.values, times))

    def collect(self, ticket: _Flight) -> tuple[Batch, list[int]]:
        return ticket.landed.result()

    def close(self) -> None:
        for queue in self._queues.values():
            queue.put(_STOP)
        for thread in self._threads:
            thread.join()
        for flight in self._flights.values():
            flight.landed.set_exception(RunError("The pipeline was closed."))
        self._flights.clear()
