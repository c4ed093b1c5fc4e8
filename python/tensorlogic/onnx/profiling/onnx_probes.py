"""Small kernels of each kind under ONNX Runtime, on the processor.

Each probe is a chain, so that the cost of a call and of changing the layout counts for little.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tensorlogic.onnx.inference.sessions import Session, Site
from tensorlogic.onnx.profiling.stopwatch import seconds


class Step(NamedTuple):
    operator: str
    weight: tuple[int, ...] | None = None
    attributes: dict[str, Any] | None = None


def _chain(site: Site, shape: tuple[int, ...], steps: Sequence[Step]) -> float:
    """The seconds that the steps take, each on the result of the one before."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for at, step in enumerate(steps):
        reads = [f"x{at}"] if step.weight is None else [f"x{at}", f"w{at}"]
        nodes.append(
            helper.make_node(step.operator, reads, [f"x{at + 1}"], **(step.attributes or {}))
        )
        if step.weight is not None:
            # At this scale, values neither overflow nor fade into subnormal numbers.
            values = rng.standard_normal(step.weight, np.float32) / prod(step.weight[1:]) ** 0.5
            weights.append(numpy_helper.from_array(values, f"w{at}"))
    first = helper.make_tensor_value_info("x0", TensorProto.FLOAT, shape)
    last = helper.make_tensor_value_info(f"x{len(steps)}", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "probe", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = Session("A probe", model.SerializeToString(), site)
    batch = {"x0": rng.standard_normal(shape, np.float32)}
    return seconds(lambda: session.run(batch))


def _product(site: Site) -> float:
    return 8 * 2 * 256 * 768**2 / _chain(site, (256, 768), [Step("MatMul", (768, 768))] * 8)


def _convolution(site: Site) -> float:
    steps = [
        Step("Conv", (128, 128, 3, 3), {"pads": [1] * 4}),
        Step("Conv", (512, 128, 1, 1)),
        Step("Conv", (128, 512, 1, 1)),
    ] * 4
    flops = sum(2 * 28**2 * prod(step.weight or ()) for step in steps)
    return flops / _chain(site, (1, 128, 28, 28), steps)


def _depthwise(site: Site) -> float:
    steps = [Step("Conv", (192, 1, 3, 3), {"pads": [1] * 4, "group": 192})] * 16
    return 16 * 2 * 9 * 192 * 28**2 / _chain(site, (1, 192, 28, 28), steps)


def _streaming(shape: tuple[int, ...], steps: list[Step]) -> Callable[[Site], float]:
    return lambda site: len(steps) * 2 * 4 * prod(shape) / _chain(site, shape, steps)


# The operators alternate, so that ONNX Runtime cannot merge neighbours.
_MAPS = [Step("Abs"), Step("Neg")]
SMALL = (16, 128, 128)
# Each probe gives FLOPs or bytes per second, except `launches`, which gives nodes per second.
PROBES: dict[str, Callable[[Site], float]] = {
    "products": _product,
    "convolutions": _convolution,
    "depthwise convolutions": _depthwise,
    "memory": _streaming((2**25,), _MAPS * 2),
    "the cache": _streaming(SMALL, _MAPS * 8),
    "reductions": _streaming(SMALL, [Step("Softmax")] * 16),
    "launches": lambda site: 256 / _chain(site, (1,), _MAPS * 128),
}
