"""Stages on Dask workers.

Each device is given to one worker, which receives its stages' files and keeps their sessions.
Tasks are bound to that worker, so tensors go from worker to worker and sessions never move. If a
worker is lost or frozen, its devices go to others, and the batches in flight start again.
"""

import shutil
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Client, KilledWorker, wait

from tensorlogic._files import accessing
from tensorlogic.errors import RunError
from tensorlogic.formats.stages import Split, Stage
from tensorlogic.onnx.inference.batches import Batch
from tensorlogic.onnx.inference.sessions import Session, Site, count_cards, missing
from tensorlogic.onnx.serving.threads import Result, site_of, suppliers

CHUNK_BYTES, POLL_SECONDS, WORKER_WAIT_SECONDS, MOST_RESTARTS = 2**25, 0.5, 30, 3
# A worker may pause for a moment while it spills, so only a longer pause is an error.
PAUSE_SECONDS = 10
# A worker that sends no heartbeat for this long is lost. Loading holds its GIL for longer.
SILENCE_SECONDS, LOADING_SILENCE_SECONDS = 30, 300


@dataclass
class _Tenant:
    """What a worker holds for one device of one pipeline."""

    folder: Path = field(default_factory=lambda: Path(tempfile.mkdtemp(prefix="tensorlogic-")))
    sessions: dict[int, Session] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


# Lives in each worker's process.
_TENANTS: dict[str, _Tenant] = {}


def _receive(key: str, name: str, offset: int, chunk: bytes) -> None:
    if key not in _TENANTS:
        _TENANTS[key] = _Tenant()
    with (_TENANTS[key].folder / name).open("ab" if offset else "wb") as file:
        file.write(chunk)


def _load(
    key: str, at: int, label: str, stage: Stage, site: Callable[[], Site], optimize: bool
) -> None:
    """`site` is called here, as it counts this machine's cores."""
    path, sessions = _TENANTS[key].folder / stage.files[0], _TENANTS[key].sessions
    sessions[at] = Session(label, path, site(), outputs=stage.outputs, optimize=optimize)


class _Survey(NamedTuple):
    cards: int
    # The devices of one pipeline that the worker holds.
    devices: list[str]


def _survey(token: str, most_cards: int) -> _Survey:
    held = [key.removeprefix(token) for key in _TENANTS if key.startswith(token)]
    return _Survey(count_cards(most_cards), held)


def _run(key: str, at: int, batch: Batch, *earlier: Result) -> Result:
    if key not in _TENANTS:
        # The worker was started again at the same address.
        raise _Lost
    with _TENANTS[key].lock:
        return _TENANTS[key].sessions[at].run(batch | _merged(earlier))


def _merged(results: Iterable[Result]) -> Batch:
    return {name: value for values, _ in results for name, value in values.items()}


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


class _Heartbeats:
    """Dask keeps a frozen worker for minutes, but shows when it last heard from each."""

    def __init__(self, client: Any) -> None:
        self._client = client
        # By worker: its latest heartbeat by the scheduler's clock, and when we first saw that.
        self._latest: dict[str, tuple[float, float]] = {}

    def alive(self, silence_seconds: float) -> list[str]:
        workers, now = self._client.scheduler_info(n_workers=-1)["workers"], time.monotonic()
        for worker, facts in workers.items():
            if self._latest.get(worker, (None, 0))[0] != facts["last_seen"]:
                self._latest[worker] = facts["last_seen"], now
        return [w for w in sorted(workers) if now - self._latest[w][1] < silence_seconds]


class Workers:
    def __init__(
        self, client: Client, folder: Path, manifest: Split, rehearse: bool, optimize: bool
    ) -> None:
        self._client: Any = client
        self._folder, self._manifest = folder, manifest
        self._rehearse, self._optimize = rehearse, optimize
        self._token, self._suppliers = uuid.uuid4().hex, suppliers(manifest)
        # By device: its worker, and for a GPU, which of that worker's cards it is.
        self._homes: dict[str, str] = {}
        self._cards: dict[str, int] = {}
        self._heartbeats = _Heartbeats(client)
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
                if ticket.epoch != self._epoch:
                    self._start(ticket)
                results = self._await(ticket.futures, SILENCE_SECONDS)
                return _merged(results), [ns for _, ns in results]
            except _Lost as loss:
                restarts = self._recover(loss, restarts + 1)

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(OSError):
                self._client.run(
                    _unload,
                    self._token,
                    workers=self._heartbeats.alive(SILENCE_SECONDS),
                    on_error="ignore",
                    callback_timeout=SILENCE_SECONDS,
                )

    def _ask(self, worker: str, function: Any, *arguments: Any) -> Any:
        """Calls the function on the worker, outside Dask's scheduling."""
        try:
            return self._client.run(
                function, *arguments, workers=[worker], callback_timeout=SILENCE_SECONDS
            )[worker]
        except (OSError, KeyError) as error:
            raise _Lost from error

    def _call(self, worker: str, function: Any, *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, workers=[worker], pure=False)

    def _start(self, ticket: _Ticket) -> _Ticket:
        stages, runs = self._manifest.stages, list[Any]()
        devices = [stage.devices[ticket.number % len(stage.devices)] for stage in stages]
        homes = [self._homes[device] for device in devices]

        def part(at: int, names: list[str]) -> Any:
            """Only what is wanted leaves a worker."""
            is_all = len(names) == len(stages[at].outputs)
            return runs[at] if is_all else self._call(homes[at], _pick, runs[at], names)

        for at, stage in enumerate(stages):
            own = {name: ticket.batch[name] for name in stage.inputs if name in ticket.batch}
            earlier = [part(*supply) for supply in self._suppliers[at].items()]
            runs.append(self._call(homes[at], _run, self._token + devices[at], at, own, *earlier))
        wanted = set(self._manifest.outputs)
        ticket.futures = [
            part(at, [n for n in s.outputs if n in wanted]) for at, s in enumerate(stages)
        ]
        ticket.epoch = self._epoch
        return ticket

    def _await(self, futures: list[Any], silence_seconds: float) -> list[Any]:
        """A task that is bound to a lost or frozen worker waits for ever, so they are watched."""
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
                if set(self._homes.values()) - set(self._heartbeats.alive(silence_seconds)):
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

    def _surveys(self, most_cards: int) -> dict[str, _Survey]:
        """Of the workers that answer. It waits for there to be one."""
        deadline, surveys = time.monotonic() + WORKER_WAIT_SECONDS, dict[str, _Survey]()
        while True:
            for worker in self._heartbeats.alive(SILENCE_SECONDS):
                try:
                    surveys[worker] = self._ask(worker, _survey, self._token, most_cards)
                except _Lost:
                    continue
                except Exception as error:
                    # Dask re-raises whatever the worker raised.
                    raise RunError(f"The worker {worker} cannot run stages: {error}") from None
            if surveys:
                return surveys
            if time.monotonic() > deadline:
                raise RunError("The Dask scheduler has no workers that answer. Start some.")
            time.sleep(POLL_SECONDS)

    def _settle(self) -> None:
        stages = self._manifest.stages
        devices = dict.fromkeys(device for stage in stages for device in stage.devices)
        on_cards = [d for d in devices if not (self._rehearse or d.startswith("cpu:"))]
        surveys = self._surveys(len(on_cards))
        self._epoch += 1
        self._homes = {
            device: worker
            for device, worker in self._homes.items()
            if worker in surveys and device in surveys[worker].devices
        }
        new, homes = [device for device in devices if device not in self._homes], dict(self._homes)
        for device in new:
            if device in on_cards:
                homes[device], self._cards[device] = self._idlest_card(device, surveys, homes)
            else:
                homes[device] = min(surveys, key=Counter(homes.values()).__getitem__)
        for device in new:
            self._homes[device] = homes[device]
            try:
                neighbours = [other for other in devices if homes[other] == homes[device]]
                for at in (at for at, stage in enumerate(stages) if device in stage.devices):
                    self._install(at, device, neighbours)
            except BaseException:
                del self._homes[device]
                raise

    def _idlest_card(
        self, device: str, surveys: dict[str, _Survey], homes: dict[str, str]
    ) -> tuple[str, int]:
        """Each worker numbers its own cards from 0. Devices share one only if none is free."""
        cards = [(worker, card) for worker, own in surveys.items() for card in range(own.cards)]
        if not cards or not device.startswith("gpu:"):
            raise missing(device, "The Dask cluster")
        on_card = Counter((worker, self._cards.get(other)) for other, worker in homes.items())
        on_worker = Counter(homes.values())
        return min(cards, key=lambda card: (on_card[card], on_worker[card[0]]))

    def _install(self, at: int, device: str, neighbours: list[str]) -> None:
        stage = self._manifest.stages[at]
        worker, key = self._homes[device], self._token + device
        for name in stage.files:
            with accessing(self._folder / name), (self._folder / name).open("rb") as file:
                for offset in range(0, max(1, (self._folder / name).stat().st_size), CHUNK_BYTES):
                    self._ask(worker, _receive, key, name, offset, file.read(CHUNK_BYTES))
        own_name = f"gpu:{self._cards[device]}" if device in self._cards else device
        site = partial(site_of, stage, own_name, neighbours, self._rehearse)
        label = f"{stage.name} on {device}"
        loading = self._call(worker, _load, key, at, label, stage, site, self._optimize)
        self._await([loading], LOADING_SILENCE_SECONDS)
