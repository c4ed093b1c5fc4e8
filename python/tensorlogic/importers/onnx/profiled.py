"""An ONNX model with the shapes and the times that its profiles saw."""

from contextlib import suppress

from onnx import ModelProto

from tensorlogic._files import StrPath
from tensorlogic.errors import FormatError, ShapeError
from tensorlogic.graph import Graph
from tensorlogic.importers.onnx import load_onnx
from tensorlogic.importers.profiles import Profile


def load_profiled(
    source: StrPath | ModelProto,
    dims: dict[str, int],
    shapes: dict[str, list[int]],
    profiles: list[Profile],
) -> Graph:
    inputs = profiles[0].inputs
    for name, shape in [*shapes.items(), *(item for p in profiles for item in p.inputs.items())]:
        if inputs.get(name, shape) != shape:
            raise ShapeError(f"'{name}' was profiled as {tuple(inputs[name])}, not {tuple(shape)}.")
    try:
        graph = load_onnx(source, dims, inputs | shapes)
    except ShapeError as error:
        raise ShapeError(f"The profile is for another model or other dimensions. {error}") from None
    if any(profile.fingerprint != graph._native.fingerprint() for profile in profiles):
        raise FormatError("The profile is for another model. Profile this one again.")
    seen = profiles[0].shapes
    if observed := {name: seen[name] for name in graph._native.unknown() if name in seen}:
        # These shapes may not suit a branch that was not taken. Then they stay unknown.
        with suppress(ShapeError):
            graph = load_onnx(source, dims, observed | inputs | shapes)
    times = {device: ns for profile in profiles for device, ns in profile.times_ns.items()}
    if any(len(ns) != graph.num_nodes for ns in times.values()):
        raise FormatError(
            "The profile does not have a time for every node. Profile the model again."
        )
    return graph._measured(times, {d: noise for p in profiles for d, noise in p.noise.items()})
