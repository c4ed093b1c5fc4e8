"""An ONNX model with the shapes and the times that its profiles saw."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import ModelProto

from tensorlogic import _core
from tensorlogic._files import StrPath
from tensorlogic.errors import FormatError, ShapeError
from tensorlogic.graph import Graph
from tensorlogic.importers.onnx import load_onnx
from tensorlogic.importers.profiles import Memory, Profile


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
    return graph._measured(times, noise, {d: _kept(graph, own) for d, own in memory.items()})


def _kept(graph: Graph, seen: Memory) -> list[int]:
    """What a session took beyond the graph's own peak, divided among the nodes.

    That of loading goes by the weights that each node reads, and that of running by its results.
    """
    native, live = graph._native, _core.Liveness(graph._native, None)
    beyond = max(0, seen.running - live.peak_bytes)
    for_loading = min(beyond, max(0, seen.loaded - live.weight_bytes))
    weights, results = np.zeros((2, graph.num_nodes))
    for at in range(graph.num_nodes):
        node = native.node(at)
        reads, made = ([*map(native.tensor, own)] for own in (node.operands, node.results))
        if any(tensor.kind == "activation" for tensor in made):
            weights[at] = 1 + sum(t.nbytes or 0 for t in reads if t.kind == "weight")
            results[at] = 1 + sum(tensor.nbytes or 0 for tensor in made)
    shares = [own / max(1, own.sum()) for own in (weights, results)]
    return [*map(round, for_loading * shares[0] + (beyond - for_loading) * shares[1])]
