"""The memory that ONNX Runtime takes beyond a model's tensors: estimated, or from a profile.

A session has a fixed part, which is shared among the nodes, and an arena that grows with the peak
of its activations. The constants are from sessions on a processor, by `benches/test_serving.py`.
"""

import numpy as np
import onnx_ir as ir

from tensorlogic import _core
from tensorlogic.formats.profile import Memory
from tensorlogic.graph import Graph

_SESSION_BYTES, _NODE_BYTES = 12 * 2**20, 5 * 2**10
# The arena's size over the peak of the tensors that are allocated. Measured: 1.7 to 4.
_ARENA_FACTOR = 2.6
# A convolution's kernel applies these to its result in place.
_EPILOGUES = {"Add", "BatchNormalization", "Clip", "HardSigmoid", "LeakyRelu", "Relu"}


def session_bytes(num_nodes: int) -> int:
    return _SESSION_BYTES + _NODE_BYTES * num_nodes


def estimated_arena_factor(graph: Graph, nodes: list[ir.Node]) -> float | None:
    """The memory for activations and inputs, as a multiple of their peak."""
    if not nodes:
        return None
    live = _core.Liveness(graph._native, None)
    made = live.live_bytes - live.weight_bytes - live.input_bytes
    step_of = np.argsort(live.order)
    real, fused = made.copy(), set[ir.Node]()
    for at, node in enumerate(nodes):
        for operand in filter(None, node.inputs if node.op_type in _EPILOGUES else ()):
            maker = operand.producer()
            if maker and (maker.op_type == "Conv" or maker in fused) and len(operand.uses()) == 1:
                real[step_of[at]] -= graph.node(at).outputs[0].nbytes or 0
                fused.add(node)
                break
    slack = max(0, _ARENA_FACTOR * int(real.max()) - int(made.max()))
    return round(1 + slack / max(1, live.peak_bytes - live.weight_bytes), 3)


def measured_memory(graph: Graph, seen: Memory) -> tuple[list[int], float]:
    """What a session took beyond the graph's own peak: each node's share, and an arena factor."""
    native, live = graph._native, _core.Liveness(graph._native, None)
    beyond = max(0, seen.running - live.peak_bytes)
    for_loading = min(beyond, max(0, seen.loaded - live.weight_bytes))
    activations = max(1, live.peak_bytes - live.weight_bytes)
    factor = min(1 + (beyond - for_loading) / activations, _core.MAX_ARENA_FACTOR)
    fixed = max(0, beyond - (factor - 1) * activations)
    # Share the fixed overhead among the nodes, in proportion to the weights that they read.
    weights = np.zeros(graph.num_nodes)
    for at in range(graph.num_nodes):
        node = native.node(at)
        reads, made = ([*map(native.tensor, own)] for own in (node.operands, node.results))
        if any(tensor.kind == "activation" for tensor in made):
            weights[at] = 1 + sum(t.nbytes or 0 for t in reads if t.kind == "weight")
    return [*map(round, fixed * weights / max(1, weights.sum()))], round(factor, 4)
