"""`Pipeline`: streams batches through the stages, several at a time."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic._extras import needing
from tensorlogic._files import StrPath
from tensorlogic.errors import GraphError, RunError
from tensorlogic.formats.stages import Split, read_manifest
from tensorlogic.onnx.inference.batches import Batch, check_batch
from tensorlogic.onnx.serving.threads import Threads

if TYPE_CHECKING:
    from distributed import Client

    from tensorlogic.onnx.serving.remote import Workers

# Medians cover this many of the latest batches.
REMEMBERED = 1000


def _dtypes(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.dtype for name, value in batch.items() if type(value) is np.ndarray}


def _most_in_flight(manifest: Split) -> int:
    """The plan rounds each copy's share of the batches up, which leaves room for whole rounds."""
    planned = _core.batches_in_flight(len({d for stage in manifest.stages for d in stage.devices}))
    return min(planned + -planned % len(stage.devices) for stage in manifest.stages)


def _copy(value: Any, spare: Any) -> Any:
    """Filling an array that is done with is several times quicker than touching new memory."""
    are_arrays = type(value) is type(spare) is np.ndarray
    if not (are_arrays and (value.shape, value.dtype) == (spare.shape, spare.dtype)):
        return copy.deepcopy(value)
    spare[...] = value
    return spare


class Pipeline:
    """Stages that are loaded and ready. Close it, or use it in a `with` statement."""

    def __init__(self, manifest: Split, backend: Threads | Workers, rehearse: bool) -> None:
        self._manifest, self._rehearse = manifest, rehearse
        self._backend: Threads | Workers | None = backend
        self._times: deque[list[int]] = deque(maxlen=REMEMBERED)
        self._period_ns: float | None = None
        # The dtypes of the last batch that passed `check_batch`. A batch that matches skips it.
        self._checked: dict[str, Any] = {}

    @classmethod
    def load(
        cls,
        folder: StrPath,
        *,
        client: Client | None = None,
        rehearse: bool = False,
        optimize: bool = True,
    ) -> Self:
        """Loads what `split` wrote: here, or on the workers of a `dask.distributed` client.

        `rehearse` runs every stage on the CPU. Without `optimize`, ONNX Runtime runs the nodes as
        they are written, and the outputs are the whole model's bit for bit.
        """
        manifest = read_manifest(Path(folder))
        if client is None:
            return cls(manifest, Threads(Path(folder), manifest, rehearse, optimize), rehearse)
        with needing("dask"):
            from tensorlogic.onnx.serving.remote import Workers
        return cls(manifest, Workers(client, Path(folder), manifest, rehearse, optimize), rehearse)

    def run(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """One batch's outputs. Its arrays are not copied, so leave them alone until it returns."""
        ports = self._manifest.inputs
        is_like_last = type(batch) is dict and len(batch) == len(self._checked) > 0
        if not (is_like_last and _dtypes(batch) == self._checked):
            batch = check_batch(batch, ports)
            self._checked = _dtypes(batch) if len(_dtypes(batch)) == len(batch) else {}
        try:
            values, times = self._open().run(dict(batch))
        except RunError:
            # The batch may have skipped `check_batch`, whose errors are clearer than the runtime's.
            check_batch(batch, ports)
            raise
        self._times.append(times)
        return {
            name: values[name] if name in values else batch[name] for name in self._manifest.outputs
        }

    def map(self, batches: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """Each batch's outputs, in order. It reads only a few batches ahead."""
        if isinstance(batches, Mapping):
            raise GraphError("map takes several batches. For one, use run(batch).")
        most = _most_in_flight(self._manifest)
        flying: deque[tuple[Batch, Any]] = deque()
        source, landings, failure, spares = iter(batches), list[int](), None, Batch()
        while True:
            while failure is None and len(flying) < most:
                try:
                    batch = check_batch(next(source), self._manifest.inputs)
                except Exception as error:
                    # Raise only after the batches in flight have been yielded.
                    failure = error
                else:
                    # The caller may fill the same arrays again for the next batch.
                    batch = {name: _copy(x, spares.pop(name, None)) for name, x in batch.items()}
                    flying.append((batch, self._open().submit(batch)))
            if not flying:
                if isinstance(failure, StopIteration) or failure is None:
                    return
                raise failure
            batch, ticket = flying.popleft()
            values, times = self._open().collect(ticket)
            self._times.append(times)
            landings = [*landings[-REMEMBERED:], time.perf_counter_ns()]
            if len(landings) > 1:
                self._period_ns = (landings[-1] - landings[0]) / (len(landings) - 1)
            known = batch | values
            outputs = {name: known[name] for name in self._manifest.outputs}
            spares = {name: x for name, x in batch.items() if name not in outputs}
            # Free this batch's other tensors before the next batch is submitted.
            del batch, ticket, values, known
            yield outputs

    def summary(self) -> str:
        """Each stage's median time so far, beside the plan's prediction."""
        rows = [("stage", "device", "predicted", "measured", "ratio")]
        for at, stage in enumerate(self._manifest.stages):
            took = median(times[at] for times in self._times) if self._times else None
            ratio = f"{took / stage.predicted_ns:.2f}" if took and stage.predicted_ns else ""
            measured = "" if took is None else text.duration(took)
            devices, predicted = text.some(stage.devices), text.duration(stage.predicted_ns)
            rows.append((text.name(stage.name), text.name(devices), predicted, measured, ratio))
        rows = text.shortened(rows)
        if self._period_ns is not None:
            predicted, measured = map(text.duration, (self._manifest.period_ns, self._period_ns))
            rows.append(("period", "", predicted, measured, ""))
        note = "Rehearsed on the CPU, so these are not the planned devices' times."
        return text.sections(text.table(rows, "<<>>>"), [note] if self._rehearse else [])

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def _open(self) -> Threads | Workers:
        if self._backend is None:
            raise RunError("The pipeline is closed. Load it again.")
        return self._backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Pipeline of {text.plural(len(self._manifest.stages), 'stage')}>"
