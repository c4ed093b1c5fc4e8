"""An ONNX model with the shapes and the times that its profiles saw."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from onnx import ModelProto

from tensorlogic._files import StrPath
from tensorlogic._records import Measurements
from tensorlogic.errors import FormatError, ShapeError
from tensorlogic.formats.profile import Profile
from tensorlogic.graph import Graph
from tensorlogic.onnx.importer import load_onnx
from tensorlogic.onnx.importer.runtime_memory import measured_memory


def load_profiled(
    source: StrPath | ModelProto,
    dims: dict[str, int],
    shapes: dict[str, list[int]],
    values: Mapping[str, Any],
    profiles: list[Profile],
) -> Graph:
    inputs, values = profiles[0].inputs, values or profiles[0].values or {}
    for name in values.keys() & inputs.keys() if isinstance(values, Mapping) else ():
        raise FormatError(f"The profile was made without a value for '{name}'. Profile with it.")
    for name, shape in [*shapes.items(), *(item for p in profiles for item in p.inputs.items())]:
        if inputs.get(name, shape) != shape:
            raise ShapeError(f"'{name}' was profiled as {tuple(inputs[name])}, not {tuple(shape)}.")
    try:
        graph = load_onnx(source, dims, inputs | shapes, values)
    except ShapeError as error:
        raise ShapeError(f"The profile is for another model or other dimensions. {error}") from None
    if any(profile.fingerprint != graph._native.fingerprint() for profile in profiles):
        raise FormatError("The profile is for another model. Profile this one again.")
    if any((profile.values or {}) != graph._values for profile in profiles):
        raise FormatError(f"The profile is not for values={graph._values}. Profile with those.")
    seen = profiles[0].shapes
    if observed := {name: seen[name] for name in graph._native.unknown() if name in seen}:
        # These shapes may not suit a branch that was not taken. Then they stay unknown.
        with suppress(ShapeError):
            graph = load_onnx(source, dims, observed | inputs | shapes, values)
    times = {device: ns for profile in profiles for device, ns in profile.times_ns.items()}
    if any(len(ns) != graph.num_nodes for ns in times.values()):
        raise FormatError(
            "The profile does not have a time for every node. Profile the model again."
        )
    noise = {device: own for profile in profiles for device, own in profile.noise.items()}
    memory = {device: own for p in profiles for device, own in (p.memory_bytes or {}).items()}
    contention = {device: own for p in profiles for device, own in (p.contention or {}).items()}
    kept, factors = {}, {}
    for device, seen_memory in memory.items():
        kept[device], factors[device] = measured_memory(graph, seen_memory)
    return graph._measured(Measurements(times, noise, kept, factors, contention))
