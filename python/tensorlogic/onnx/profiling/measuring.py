"""Measuring a model: shapes and shares with optimisation off, kernels with it on, and the whole.

ONNX Runtime fuses nodes into kernels under new names, but keeps the names of the tensors between
kernels. So a kernel stands for the nodes behind its outputs, back to the other tensors that were
kept. Recording events slows a run, so the times are then fitted to runs without it.
"""

import re
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx
from numpy.typing import NDArray

from tensorlogic._files import StrPath
from tensorlogic.devices.device import parse_selector
from tensorlogic.devices.presets import PRESETS, preset_key
from tensorlogic.errors import PlacementError
from tensorlogic.formats.profile import Profile
from tensorlogic.graph import Graph
from tensorlogic.importers import Model, load
from tensorlogic.onnx.inference.batches import Batch, check_batch
from tensorlogic.onnx.inference.sessions import Session, Site, device_types
from tensorlogic.onnx.inference.source import Source, all_nodes
from tensorlogic.onnx.profiling.contention import contention
from tensorlogic.onnx.profiling.footprint import footprint

# ONNX Runtime's memory arena still grows in the second run.
WARM_UP_RUNS, SECONDS, NOISY = 2, 1.5, 0.1
Times = NDArray[np.float64]


class _Details(msgspec.Struct):
    output_type_shape: list[dict[str, list[int]]] = []


class _Event(msgspec.Struct):
    name: str
    dur: float = 0
    args: _Details = msgspec.field(default_factory=_Details)


class _Kernel(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    time_ns: float
    shapes: list[list[int]]


def measure(
    model: Model, inputs: Mapping[str, Any] | StrPath, device: str | None, values: Mapping[str, Any]
) -> Profile:
    sites = dict(map(_site, ["core", "cpu"] if device is None else [device]))
    source = Source(model, values)
    batch = check_batch(inputs, source.ports())
    given = {name: list(value.shape) for name, value in batch.items() if hasattr(value, "shape")}
    graph = load(source.origin, shapes=given, values=values)
    # Events name their nodes, so every name must differ.
    named, folder = source.runnable()
    for number, node in enumerate(all_nodes(named)):
        node.name = f"node{number}"
    subject = _Subject(
        named.SerializeToString(),
        folder,
        batch,
        {node.name: [*node.output] for node in named.graph.node},
    )

    times, noise, memory, slowdowns, shapes = {}, {}, {}, {}, dict[str, list[int]]()
    for label, site in sites.items():
        plain = subject.kernels(site, False, 1)
        for kernel in (k for k in plain if len(k.shapes) == len(k.outputs)):
            shapes.update(zip(kernel.outputs, kernel.shapes, strict=True))
        wall = subject.wall_times(site)
        low, whole, high = np.percentile(wall, [25, 50, 75])
        kernels = _fitted(subject.kernels(site, True, min(len(wall), 15)), whole)
        shares = _attribute(graph, plain, np.ones(graph.num_nodes)) + 1
        spread = _attribute(graph, kernels, shares)
        times[label] = np.rint(spread * whole / (spread.sum() or 1)).astype(np.int64).tolist()
        if site.device.startswith("cpu") and (
            seen := footprint(subject.model, folder, batch, site)
        ):
            memory[label] = seen
        if site.threads == 1 and (
            busy := contention(subject.session(site), batch, memory.get(label))
        ):
            slowdowns[label] = busy
        noise[label] = round(float((high - low) / whole), 4)
        if noise[label] > NOISY:
            warnings.warn(
                f"Runs on {label} varied by {noise[label]:.0%}, so these times are rough. "
                "Profile again when the machine is quiet.",
                RuntimeWarning,
                stacklevel=3,
            )
    return Profile(
        fingerprint=graph._native.fingerprint(),
        inputs=given,
        shapes=shapes,
        times_ns=times,
        noise=noise,
        memory_bytes=memory or msgspec.UNSET,
        contention=slowdowns or msgspec.UNSET,
        values=source.fixed or msgspec.UNSET,
    )


def _site(device: str) -> tuple[str, Site]:
    """The name that the times are filed under, and where to take them."""
    preset = PRESETS.get(preset_key(str(device)))
    kind, id = (preset.type, None) if preset else parse_selector(device)
    if kind not in device_types():
        raise PlacementError(f"ONNX Runtime cannot use a {device} here. Profile on core or cpu.")
    label = preset.name if preset else kind if id is None or kind == "cpu" else f"{kind}:{id}"
    return label, Site(f"{kind}:{id or 0}", 1 if label == "core" else None)


class _Subject(NamedTuple):
    model: bytes
    folder: Path | None
    batch: Batch
    # What each node of the model makes, by its name.
    results: dict[str, list[str]]

    def session(self, site: Site, **options: Any) -> Session:
        return Session("The model", self.model, site, data_folder=self.folder, **options)

    def wall_times(self, site: Site) -> list[int]:
        session = self.session(site)
        times, end = list[int](), time.monotonic() + SECONDS
        while len(times) < WARM_UP_RUNS + 3 or (time.monotonic() < end and len(times) < 200):
            times.append(session.run(self.batch)[1])
        return times[WARM_UP_RUNS:]

    def kernels(self, site: Site, optimize: bool, runs: int) -> list[_Kernel]:
        """The top level of the graph that really ran. A loop's time includes its body's."""
        with tempfile.TemporaryDirectory() as folder:
            session = self.session(site, optimize=optimize, trace=Path(folder))
            for _ in range(runs + 1):
                session.run(self.batch)
            recorded = Path(session.native.end_profiling()).read_bytes()
            nodes = onnx.load(Path(folder, "model.onnx"), load_external_data=False).graph.node
        events, known = (
            defaultdict(list),
            {name for own in self.results.values() for name in own if name},
        )
        for event in msgspec.json.decode(recorded, type=list[_Event]):
            events[event.name].append(event)

        def kernel(node: onnx.NodeProto) -> _Kernel:
            own = events[f"{node.name}_kernel_time"][-runs:] or [_Event("")]
            shapes = [shape for typed in own[0].args.output_type_shape for shape in typed.values()]
            outputs = [*node.output]
            if known.isdisjoint(outputs):
                outputs = self._original_outputs(node.name, known) or outputs
            return _Kernel(
                list(node.input),
                [*filter(None, outputs)],
                1e3 * median(e.dur for e in own),
                shapes,
            )

        return [*map(kernel, nodes)]

    def _original_outputs(self, kernel: str, known: set[str]) -> list[str]:
        """Where the runtime changes a type or a layout it renames the tensors, but it names the
        kernel after the node or the tensor that it replaces."""
        tensor = re.sub(r"(_bn|_mul)?_nchwc(_token_\d+)?$", "", kernel)
        if tensor != kernel and tensor in known:
            return [tensor]
        return self.results.get(re.sub(r"_token_\d+$", "", kernel), [])


def _fitted(kernels: list[_Kernel], whole_ns: float) -> list[_Kernel]:
    """Recording costs each kernel about the same, and no more than the quickest ones take."""
    times = [kernel.time_ns for kernel in kernels] or [0]
    overhead = np.clip((sum(times) - whole_ns) / len(times), 0, np.percentile(times, 10))
    return [kernel._replace(time_ns=max(kernel.time_ns - overhead, 1)) for kernel in kernels]


def _attribute(graph: Graph, kernels: list[_Kernel], shares: Times) -> Times:
    """Divides each kernel's time among the nodes that it stands for, by their shares."""
    nodes = [graph.node(index) for index in range(graph.num_nodes)]
    moving = [(t.name, node) for node in nodes for t in node.outputs if t.kind == "activation"]
    makers, kept = dict(moving), {name for kernel in kernels for name in kernel.outputs}
    times, owed = np.zeros(len(nodes)), dict[str, float]()
    for kernel in kernels:
        due = kernel.time_ns + sum(owed.pop(name, 0) for name in kernel.inputs)
        covered = {makers[name].index for name in kernel.outputs if name in makers}
        pending = list(covered)
        while pending:
            for name in (tensor.name for tensor in nodes[pending.pop()].inputs):
                if name in makers and name not in kept and makers[name].index not in covered:
                    covered.add(makers[name].index)
                    pending.append(makers[name].index)
        if members := sorted(covered):
            times[members] += due * shares[members] / shares[members].sum()
        elif kernel.outputs:
            # A layout change or shape arithmetic has no node: charge the kernel that reads it.
            owed[kernel.outputs[0]] = due
    return times
