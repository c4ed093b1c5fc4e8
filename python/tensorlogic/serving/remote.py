"""Stages on Dask workers.

Each device is given to one worker, which receives its stages' files and keeps their sessions.
Tasks are bound to that worker, so tensors go from worker to worker and sessions never move. If a
worker is lost, its devices go to others, and the batches in flight start again.
"""

import shutil
import tempfile
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, wait

from tensorlogic._files import accessing
from tensorlogic.errors import RunError
from tensorlogic.inference.batches import Batch
from tensorlogic.inference.sessions import Session, Site, device_types, missing
from tensorlogic.serving.threads import Result, site_of, suppliers
from tensorlogic.stages.manifest import Split, Stage

CHUNK_BYTES, POLL_SECONDS, WORKER_WAIT_SECONDS, MOST_RESTARTS = 2**25, 0.5, 30, 3
# A worker may pause for a moment while it spills, so only a longer pause is an error.
PAUSE_SECONDS = 10


@dataclass
class _Tenant:
    """What a worker holds for one device of one pipeline."""

    folder: Path = field(default_factory=lambda: Path(tempfile.mkdtemp(prefix="tensorlogic-")))
    sessions: dict[int, Session] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


# On each worker.
_TENANTS: dict[str, _Tenant] = {}


def _receive(key: str, name: str, offset: int, chunk: bytes) -> None:
    if key not in _TENANTS:
        _TENANTS[key] = _Tenant()
    with (_TENANTS[key].folder / name).open("ab" if offset else "wb") as file:
        file.write(chunk)


def _load(key: str, at: int, label: str, stage: Stage, site: Site, optimize: bool) -> None:
    path, sessions = _TENANTS[key].folder / stage.files[0], _TENANTS[key].sessions
    sessions[at] = Session(label, path, site, outputs=stage.outputs, optimize=optimize)


def _tenants(token: str) -> list[str]:
    return [key.removeprefix(token) for key in _TENANTS if key.startswith(token)]


def _run(key: str, at: int, batch: Batch, *earlier: Result) -> Result:
    if key not in _TENANTS:
        # The worker was started again at the same address.
        raise _Lost
    with _TENANTS[key].lock:
        return (
            _TENANTS[key]
            .sessions[at]
            .run(batch | {n: x for values, _ in earlier for n, x in values.items()})
        )


def _pick(result: Result, names: list[str]) -> Result:
    return {name: result[0][name] for name in names}, result[1]


def _unload(token: str) -> None:
    for key in [key for key in _TENANTS if key.startswith(token)]:
        shutil.rmtree(_TENANTS.pop(key).folder, ignore_errors=True)


@dataclass(eq=False)
class _Ticket:
    batch: Batch
    number: int
    # Per stage, the model's outputs that it gives; and the arrangement that they were started on.
    futures: list[Any] = field(default_factory=list)
    epoch: int = -1


class _Lost(Exception):
    """A worker that holds stages has gone."""


class Workers:
    def __init__(
        self, client: Client, folder: Path, manifest: Split, rehearse: bool, optimize: bool
    ) -> None:
        self._client: Any = client
        self._folder, self._manifest, self._rehearse, self._optimize = (
            folder,
            manifest,
            rehearse,
            optimize,
        )
        self._token, self._suppliers = uuid.uuid4().hex, suppliers(manifest)
        self._homes: dict[str, str] = {}
        self._epoch = self._submitted = 0
        try:
            self._recover(_Lost(), restarts=0)
        except BaseException:
            self.close()
            raise

    def submit(self, batch: Batch) -> _Ticket:
        self._submitted += 1
        return self._start(_Ticket(batch, self._submitted - 1))

    def run(self, batch: Batch) -> tuple[Batch, list[int]]:
        return self.collect(self.submit(batch))

    def collect(self, ticket: _Ticket) -> tuple[Batch, list[int]]:
        restarts = 0
        while True:
            try:
                results = self._await(
                    (ticket if ticket.epoch == self._epoch else self._start(ticket)).futures
                )
                return {n: x for values, _ in results for n, x in values.items()}, [
                    ns for _, ns in results
                ]
            except _Lost as loss:
                restarts = self._recover(loss, restarts + 1)

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(OSError):
                self._client.run(_unload, self._token, on_error="ignore")

    def _call(self, worker: str, function: Any, *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, workers=[worker], pure=False)

    def _start(self, ticket: _Ticket) -> _Ticket:
        stages, runs = self._manifest.stages, list[Any]()
        devices = [stage.devices[ticket.number % len(stage.devices)] for stage in stages]

        def part(at: int, names: list[str]) -> Any:
            """Only what is wanted leaves a worker."""
            is_all = len(names) == len(stages[at].outputs)
            return (
                runs[at] if is_all else self._call(self._homes[devices[at]], _pick, runs[at], names)
            )

        for at, stage in enumerate(stages):
            own = {name: ticket.batch[name] for name in stage.inputs if name in ticket.batch}
            earlier = [part(*supply) for supply in self._suppliers[at].items()]
            runs.append(
                self._call(
                    self._homes[devices[at]], _run, self._token + devices[at], at, own, *earlier
                )
            )
        wanted = set(self._manifest.outputs)
        ticket.futures = [
            part(at, [n for n in s.outputs if n in wanted]) for at, s in enumerate(stages)
        ]
        ticket.epoch = self._epoch
        return ticket

    def _await(self, futures: list[Any]) -> list[Any]:
        """A task that is bound to a lost worker would wait for ever, so the workers are watched."""
        patience, last_active = POLL_SECONDS, time.monotonic()
        while True:
            try:
                wait(futures, POLL_SECONDS)  # type: ignore[no-untyped-call]
                for failed in (future for future in futures if future.status == "error"):
                    raise failed.exception()
                # A result may be lost before it is fetched, or may just be large.
                patience *= 2
                return [future.result(patience) for future in futures]
            except KilledWorker as error:
                raise _Lost from error
            except TimeoutError:
                if self._client.status != "running":
                    raise RunError("The Dask scheduler is gone. Load the pipeline again.") from None
                if set(self._homes.values()) - set(self._client.nthreads()):
                    raise _Lost from None
                if not (paused := self._paused()):
                    last_active = time.monotonic()
                elif time.monotonic() - last_active > PAUSE_SECONDS:
                    raise RunError(
                        f"The worker {paused[0]} is paused, as Dask does to one that is near its "
                        "memory limit. Give it a higher --memory-limit, or plan for more devices."
                    ) from None

    def _paused(self) -> list[str]:
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        return [w for w in self._homes.values() if workers.get(w, {}).get("status") == "paused"]

    def _recover(self, loss: _Lost, restarts: int) -> int:
        """Gives every device a live worker. Returns the restarts so far."""
        while restarts <= MOST_RESTARTS:
            try:
                self._settle()
                return restarts
            except _Lost as again:
                loss, restarts = again, restarts + 1
        raise RunError(
            f"Workers were lost {restarts} times in a row. Their logs may say why."
        ) from loss

    def _settle(self) -> None:
        deadline = time.monotonic() + WORKER_WAIT_SECONDS
        while not (abilities := self._client.run(device_types, on_error="return")) or any(
            isinstance(answer, OSError) for answer in abilities.values()
        ):
            if time.monotonic() > deadline:
                raise RunError("The Dask scheduler has no workers that answer. Start some.")
            time.sleep(POLL_SECONDS)
        for worker, answer in abilities.items():
            if isinstance(answer, Exception):
                raise RunError(f"The worker {worker} cannot run stages: {answer}")
        self._epoch += 1
        held = self._client.run(_tenants, self._token, on_error="ignore")
        self._homes = {device: w for device, w in self._homes.items() if device in held.get(w, ())}
        stages = self._manifest.stages
        devices = dict.fromkeys(device for stage in stages for device in stage.devices)
        new = [device for device in devices if device not in self._homes]
        homes = dict(self._homes)
        for device in new:
            kind, load = (
                "cpu" if self._rehearse else device.partition(":")[0],
                Counter(homes.values()),
            )
            able = [worker for worker in sorted(abilities) if kind in abilities[worker]]
            if not able:
                raise missing(device, "The Dask cluster")
            homes[device] = min(able, key=load.__getitem__)
        for device in new:
            self._homes[device] = homes[device]
            try:
                neighbours = [other for other in devices if homes[other] == homes[device]]
                for at in (at for at, stage in enumerate(stages) if device in stage.devices):
                    self._install(at, device, neighbours)
            except BaseException:
                del self._homes[device]
                raise

    def _install(self, at: int, device: str, neighbours: list[str]) -> None:
        stage = self._manifest.stages[at]
        worker, key = self._homes[device], self._token + device
        for name in stage.files:
            with accessing(self._folder / name), (self._folder / name).open("rb") as file:
                for offset in range(0, max(1, (self._folder / name).stat().st_size), CHUNK_BYTES):
                    try:
                        self._client.run(
                            _receive, key, name, offset, file.read(CHUNK_BYTES), workers=[worker]
                        )
                    except OSError as error:
                        raise _Lost from error
        site = site_of(stage, device, neighbours, self._rehearse)
        if site.device.startswith("gpu:"):
            # Each worker numbers its own cards from 0.
            cards = sorted(other for other in neighbours if other.startswith("gpu:"))
            site = replace(site, device=f"gpu:{cards.index(device)}")
        label = f"{stage.name} on {device}"
        self._await([self._call(worker, _load, key, at, label, stage, site, self._optimize)])
