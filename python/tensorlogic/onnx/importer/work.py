"""What one node costs: its FLOPs and traffic, including all that runs in its bodies."""

from dataclasses import dataclass, replace
from math import prod

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass
from onnx_shape_inference import SYM_DATA_KEY

from tensorlogic._records import UNKNOWN_TRIPS
from tensorlogic.errors import FormatError
from tensorlogic.onnx.importer.flops import count_flops
from tensorlogic.onnx.importer.shapes import infer
from tensorlogic.onnx.importer.structure import bodies, known_shape

VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
SHAPE_READERS = {"Shape", "Size"}
# These operators read only the elements that they return.
_GATHERS = {"Gather", "GatherElements", "GatherND", "GatherBlockQuantized", "Slice", "SequenceAt"}
# The position of the first rotary (cos/sin) table. Only its rows in use are read.
_ANGLES = {"RotaryEmbedding": 2, "GroupQueryAttention": 7}
# Exporters write this for a loop that only its condition ends.
_UNBOUNDED = 2**31 - 1


@dataclass(frozen=True)
class Work:
    flops: int | None = 0
    traffic_bytes: int = 0
    # The weights inside its bodies.
    resident_bytes: int = 0
    caveat: str | None = None


def nbytes(value: ir.Value | None) -> int | None:
    shape = known_shape(value)
    if value is None or shape is None or value.dtype is None:
        return None
    if value.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        return None
    return -(-prod(shape) * value.dtype.bitwidth // 8)


def _total(values: list[ir.Value | None]) -> int:
    return sum(nbytes(value) or 0 for value in dict.fromkeys(values))


def measure(node: ir.Node, model: ir.Model) -> Work:
    if node.op_identifier() in model.functions:
        return _graph(_expand_call(node, model), model)
    if parts := [_graph(body, model) for body in bodies(node)]:
        return _control_flow(node, parts)
    reads, writes = list(node.inputs), list[ir.Value | None](node.outputs)
    if node.op_type in VIEWS | SHAPE_READERS:
        return Work()
    if node.op_type == "Constant":
        return Work(resident_bytes=_total(writes))
    if node.op_type in _GATHERS:
        return Work(count_flops(node), 2 * _total(writes) + _total(reads[1:]))
    if node.op_type in _ANGLES and node.domain:
        del reads[_ANGLES[node.op_type] : _ANGLES[node.op_type] + 2]
    if node.op_type in ("MoE", "QMoE") and (routes := known_shape(reads[1])):
        # Each token picks its experts evenly at random, and only those that are picked are read.
        picked = min(1, node.attributes.get_int("k", 1) / max(routes[-1], 1))
        reached = round((1 - (1 - picked) ** prod(routes[:-1])) * _total(reads[2:]))
        return Work(count_flops(node), _total(reads[:2] + writes) + reached)
    if node.op_type == "EmbedLayerNormalization":
        return Work(count_flops(node), 4 * _total(writes) + _total(reads[:2]))
    return Work(count_flops(node), _total(reads) + _total(writes))


def _graph(graph: ir.Graph, model: ir.Model) -> Work:
    works = {node: measure(node, model) for node in graph}
    uncounted = sorted({node.op_type for node, work in works.items() if work.flops is None})
    caveats = [work.caveat for work in works.values() if work.caveat]
    if uncounted:
        caveats.append(f"its body has no FLOP count for {', '.join(uncounted)}")
    if any(value.name and nbytes(value) is None for node in graph for value in node.outputs):
        caveats.append("some sizes in its body are unknown")
    return Work(
        sum(work.flops or 0 for work in works.values()),
        sum(work.traffic_bytes for work in works.values()),
        sum(work.resident_bytes for work in works.values())
        + _total(list(graph.initializers.values())),
        UNKNOWN_TRIPS if UNKNOWN_TRIPS in caveats else next(iter(caveats), None),
    )


def _control_flow(node: ir.Node, parts: list[Work]) -> Work:
    """The costlier branch, times the number of iterations."""
    work = max(parts, key=lambda part: (part.flops or 0, part.traffic_bytes))
    work = replace(work, resident_bytes=sum(part.resident_bytes for part in parts))
    trips = _trip_count(node)
    if trips is None or any(part.caveat == UNKNOWN_TRIPS for part in parts):
        work = replace(work, caveat=UNKNOWN_TRIPS)
    elif node.op_type == "Loop" and _may_stop_early(node):
        early = f"it may stop early, but its limit of {trips:,} iterations is counted"
        work = replace(work, caveat=work.caveat or early)
    if node.op_type == "If" and max(len(body) for body in bodies(node)) > 1 and work.flops:
        closed = "an If is never divided, unless --value fixes the inputs that decide it"
        return replace(work, caveat=work.caveat or closed)
    if trips is None:
        return work
    return replace(work, flops=trips * (work.flops or 0), traffic_bytes=trips * work.traffic_bytes)


def _may_stop_early(loop: ir.Node) -> bool:
    """Whether its body computes the condition, and does not just hand it on."""
    [body] = bodies(loop)
    maker = body.outputs[0].producer() if body.outputs else None
    while maker is not None and maker.op_type in ("Identity", "Cast") and maker.inputs[0]:
        maker = maker.inputs[0].producer()
    return maker is not None and maker.op_type != "Constant"


def _trip_count(node: ir.Node) -> int | None:
    if node.op_type == "If":
        return 1
    if node.op_type == "Scan" and (shape := known_shape(node.inputs[-1])):
        return shape[node.attributes.get_ints("scan_input_axes", [0])[-1]]
    if node.op_type == "Loop" and node.inputs[0] is not None:
        limit = ir.convenience.get_const_tensor(node.inputs[0])
        inferred = node.inputs[0].metadata_props.get(SYM_DATA_KEY, "")
        is_stored = limit is not None and not isinstance(limit, ir.ExternalTensor | ir.LazyTensor)
        count = str(limit.numpy().item()) if limit and is_stored else inferred.strip("[]")
        if count.isdecimal() and int(count) < _UNBOUNDED:
            return int(count)
    return None


def _expand_call(call: ir.Node, model: ir.Model) -> ir.Graph:
    """The function's body, with the shapes and the attributes of this call."""
    arguments = [
        value
        and ir.Value(
            name=f"argument_{index}",
            shape=value.shape,
            type=value.type,
            const_value=ir.convenience.get_const_tensor(value),
            metadata_props=dict(value.metadata_props),
        )
        for index, value in enumerate(call.inputs)
    ]
    node = ir.Node(
        call.domain,
        call.op_type,
        arguments,
        list(call.attributes.values()),
        overload=call.overload,
        num_outputs=len(call.outputs),
    )
    inputs = [argument for argument in arguments if argument is not None]
    graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports=dict(model.opset_imports))
    expanded = ir.Model(graph, ir_version=model.ir_version, functions=[*model.functions.values()])
    try:
        InlinePass()(expanded)
    except (ValueError, RuntimeError) as error:
        raise FormatError(f"The call of function {call.op_type} is not valid: {error}") from error
    infer(expanded)
    return graph
