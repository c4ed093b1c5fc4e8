"""Stages on this machine, with a thread for each device.

A device runs one batch's stages in the plan's order. While the next of them waits for another
device, it works on a later batch. The copies of a stage take batches in turn.
"""

import threading
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from queue import PriorityQueue

from tensorlogic.devices import host
from tensorlogic.errors import RunError
from tensorlogic.formats.stages import Split, Stage
from tensorlogic.onnx.inference.batches import Batch
from tensorlogic.onnx.inference.sessions import Session, Site

Result = tuple[Batch, int]
# Tells a thread to stop. Batches count from 1, so this sorts ahead of them all.
_STOP = (0, 0)


def site_of(stage: Stage, device: str, neighbours: Collection[str], rehearse: bool) -> Site:
    """The devices that run on one machine's processor share its cores."""
    on_cpu = {other for other in neighbours if rehearse or other.startswith("cpu:")}
    if device not in on_cpu:
        return Site(device, 1)
    return Site("cpu:0", 1 if stage.is_core else max(1, host.cores() // len(on_cpu)))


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


def keep_on_devices(manifest: Split, sessions: list[list[Session]], kind: str = "gpu") -> None:
    """What only stages on this kind of device read stays in its memory, and is not copied back."""
    is_bound = [
        stage.device.startswith(f"{kind}:") and own[0].has_plain_tensors()
        for stage, own in zip(manifest.stages, sessions, strict=True)
    ]
    leaving = set(manifest.outputs)
    leaving.update(
        n for s, is_it in zip(manifest.stages, is_bound, strict=True) if not is_it for n in s.inputs
    )
    for stage, own in compress(zip(manifest.stages, sessions, strict=True), is_bound):
        for session in own:
            session.bind(set(stage.outputs) - leaving)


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
        devices = dict.fromkeys(device for stage in stages for device in stage.devices)

        def load(stage: Stage, device: str) -> Session:
            path, site = folder / stage.files[0], site_of(stage, device, devices, rehearse)
            return Session(
                f"{stage.name} on {device}", path, site, outputs=stage.outputs, optimize=optimize
            )

        # Per stage, a session for each replica.
        self._sessions = [[load(stage, device) for device in stage.devices] for stage in stages]
        if not rehearse:
            keep_on_devices(manifest, self._sessions)
        self._followers, self._waiting, latest = defaultdict(list), [], dict[str, int]()
        for at, supplied in enumerate(suppliers(manifest)):
            awaited = {*supplied, latest.get(stages[at].device, at)} - {at}
            latest[stages[at].device] = at
            self._waiting.append(len(awaited))
            for earlier in awaited:
                self._followers[earlier].append(at)

        self._is_chain = all(at + 1 in self._followers[at] for at in range(len(stages) - 1))
        self._lock, self._submitted, self._flights = threading.Lock(), 0, dict[int, _Flight]()
        # Per device, the (batch, stage) pairs that are ready to run.
        self._queues = {device: PriorityQueue[tuple[int, int]]() for device in devices}
        self._threads = [
            threading.Thread(target=self._serve, args=[queue], name=f"tensorlogic-{d}", daemon=True)
            for d, queue in self._queues.items()
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, batch: Batch) -> _Flight:
        """Starts the batch on every stage, and returns a ticket for it."""
        with self._lock:
            self._submitted += 1
            flight = _Flight(self._submitted, dict(batch), self._waiting.copy())
            self._flights[flight.number] = flight
            for at in (at for at, count in enumerate(self._waiting) if not count):
                self._enqueue(flight.number, at)
        return flight

    def _enqueue(self, number: int, at: int) -> None:
        devices = self._stages[at].devices
        self._queues[devices[(number - 1) % len(devices)]].put((number, at))

    def run(self, batch: Batch) -> tuple[Batch, list[int]]:
        """Stages that can only follow each other need no thread but the caller's."""
        if not self._is_chain or self._flights:
            return self.collect(self.submit(batch))
        values, times = dict(batch), []
        for first, *_ in self._sessions:
            results, time = first.run(values)
            values.update(results)
            times.append(time)
        return values, times

    def _serve(self, queue: PriorityQueue[tuple[int, int]]) -> None:
        while (turn := queue.get()) != _STOP:
            self._run(*turn)

    def _run(self, number: int, at: int) -> None:
        if (flight := self._flights.get(number)) is None:
            return
        copies = self._sessions[at]
        try:
            values, time = copies[(number - 1) % len(copies)].run(flight.values)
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
                    self._enqueue(number, later)
            if len(flight.times) == len(self._stages):
                del self._flights[number]
                times = [flight.times[stage] for stage in range(len(self._stages))]
                flight.landed.set_result((flight.values, times))

    def collect(self, ticket: _Flight) -> tuple[Batch, list[int]]:
        """Waits for the model's outputs, and gives each stage's nanoseconds."""
        return ticket.landed.result()

    def close(self) -> None:
        for queue in self._queues.values():
            queue.put(_STOP)
        for thread in self._threads:
            thread.join()
        for flight in self._flights.values():
            flight.landed.set_exception(RunError("The pipeline was closed."))
        self._flights.clear()
