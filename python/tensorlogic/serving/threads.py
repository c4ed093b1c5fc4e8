"""Stages on this machine: a thread for each, and a lock for each device."""

import os
import threading
from collections import ChainMap
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tensorlogic.inference.batches import Batch
from tensorlogic.inference.sessions import Session, Site
from tensorlogic.stages.manifest import Split, Stage

Result = tuple[Batch, int]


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


class Threads:
    def __init__(self, folder: Path, manifest: Split, rehearse: bool, optimize: bool) -> None:
        stages = manifest.stages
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
        locks = {stage.device: threading.Lock() for stage in stages}
        self._locks = [locks[stage.device] for stage in stages]
        self._suppliers = suppliers(manifest)
        self._queues = [ThreadPoolExecutor(1, f"tensorlogic-{stage.name}") for stage in stages]

    def submit(self, batch: Batch) -> list[Future[Result]]:
        futures: list[Future[Result]] = []
        for at, queue in enumerate(self._queues):
            futures.append(
                queue.submit(self._run, at, batch, [futures[s] for s in self._suppliers[at]])
            )
        return futures

    def _run(self, at: int, batch: Batch, earlier: list[Future[Result]]) -> Result:
        values = ChainMap(*(future.result()[0] for future in earlier), batch)
        with self._locks[at]:
            return self._sessions[at].run(values)

    def collect(self, ticket: list[Future[Result]]) -> tuple[Batch, list[int]]:
        results = [future.result() for future in ticket]
        return {name: x for values, _ in results for name, x in values.items()}, [
            ns for _, ns in results
        ]

    def close(self) -> None:
        for queue in reversed(self._queues):
            queue.shutdown(wait=False, cancel_futures=True)
        for queue in self._queues:
            queue.shutdown()
