"""From a model with shapes to a graph: which tensors are weights, host values or views."""

from math import prod

import onnx_ir as ir

from tensorlogic._numbers import amount
from tensorlogic._records import Detail
from tensorlogic.graph import Graph
from tensorlogic.onnx.importer.kernels import kernel
from tensorlogic.onnx.importer.roles import einsum_spec, role
from tensorlogic.onnx.importer.rules import operand_at
from tensorlogic.onnx.importer.runtime_memory import session_bytes
from tensorlogic.onnx.importer.structure import (
    bodies,
    captured,
    inner_nodes,
    is_random,
    known_shape,
    module_path,
)
from tensorlogic.onnx.importer.work import SHAPE_READERS, VIEWS, measure, nbytes

# Arithmetic on shapes is the host's work up to this many elements. Beyond it, as when a mask is
# expanded to a shape, a device computes the result.
_HOST_ELEMENTS = 1024
# Operands of which only the type or the shape is read.
_TEMPLATES = {"CastLike": 1, "EyeLike": 0, "RandomNormalLike": 0, "RandomUniformLike": 0}
_CONTAINERS = {
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceInsert",
    "Optional",
}
_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64", "STRING": None, "UNDEFINED": None}


def _dtype(value: ir.Value | None) -> str | None:
    if value is None or value.dtype is None:
        return None
    name = value.dtype.name
    if name.startswith("FLOAT") and value.dtype.bitwidth <= 8:
        return f"float{value.dtype.bitwidth}"
    return _DTYPES.get(name, name.lower())


def _is_small(value: ir.Value) -> bool:
    shape = known_shape(value)
    return shape is not None and prod(shape) <= _HOST_ELEMENTS


def _data_operands(node: ir.Node) -> list[ir.Value]:
    template = _TEMPLATES.get(node.op_type)
    reads = [value for i, value in enumerate(node.inputs) if value is not None and i != template]
    return reads + captured(node)


class Converter:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = Graph()
        self.tensors: dict[ir.Value, int] = {}
        self.kinds: dict[ir.Value, str] = {}
        self.sizes: dict[ir.Value, int | None] = {}
        self.widened: set[ir.Value] = set()

    def convert(self, nodes: list[ir.Node]) -> Graph:
        """`nodes` are in file order, which the graph keeps."""
        source, native = self.model.graph, self.graph._native
        for value in source.inputs:
            if value.const_value is None:
                self._add_tensor(value, "input", nbytes(value))
        for value in source.initializers.values():
            text = value.const_value if value.dtype == ir.DataType.STRING else None
            self._add_tensor(value, "weight", nbytes(value) if text is None else text.nbytes)
        for node in source:
            self._add_results(node)
        self._share = session_bytes(len(nodes)) // max(1, sum(map(self._computes, nodes)))
        indices = {node: self._add_node(node) for node in nodes}
        for node in (node for node in nodes if node.op_type in _TEMPLATES):
            template = operand_at(node, _TEMPLATES[node.op_type])
            if template and (producer := template.producer()):
                native.add_dependencies([indices[producer]], [indices[node]])
        native.add_outputs([self.tensors[value] for value in source.outputs])
        return self.graph

    def _add_tensor(
        self, value: ir.Value, kind: str, size: int | None, base: ir.Value | None = None
    ) -> None:
        self.kinds[value], self.sizes[value] = kind, size
        self.tensors[value] = self.graph._native.add_tensor(
            value.name,
            kind,
            dtype=_dtype(value),
            shape=known_shape(value),
            nbytes=None if size is None else amount(size, f"The size of '{value.name}'"),
            view_of=None if base is None else self.tensors[base],
        )

    def _is_plain(self, node: ir.Node) -> bool:
        """Whether it is a standard operator with no body, whose results its operands decide."""
        return not (is_random(node) or bodies(node) or node.op_identifier() in self.model.functions)

    def _kind(self, node: ir.Node, operands: list[ir.Value], results: list[ir.Value]) -> str:
        kinds = {self.kinds[value] for value in operands}
        if not self._is_plain(node):
            return "activation"
        if node.op_type in SHAPE_READERS:
            return "constant"
        if kinds <= {"weight"}:
            return "weight" if operands or node.op_type == "Constant" else "activation"
        is_host_work = kinds <= {"weight", "constant"} and all(map(_is_small, operands + results))
        return "constant" if is_host_work else "activation"

    def _add_results(self, node: ir.Node) -> None:
        operands, results = _data_operands(node), [value for value in node.outputs if value.name]
        kind = self._kind(node, operands, results)
        # Dropout does nothing at inference, but may also return a mask.
        is_view = node.op_type in VIEWS or (
            (node.op_type, len(results)) == ("Dropout", 1) and not is_random(node)
        )
        base = operands[0] if is_view and operands and not node.domain else None
        for value in results:
            size, sizes = nbytes(value), [self.sizes[operand] for operand in operands]
            # A runtime keeps quantized weights as they are stored.
            is_packed = node.op_type == "DequantizeLinear" and kind == "weight"
            if node.op_type == "SplitToSequence":
                size = sizes[0]
            elif is_packed or node.op_type in _CONTAINERS:
                size = None if None in sizes else sum(filter(None, sizes))
            elif base is not None and (size is None or self.kinds[base] == "weight"):
                size = self.sizes[base]
            is_static = base is not None and self.kinds[base] in ("weight", "constant")
            self._add_tensor(value, self.kinds[base] if base and is_static else kind, size, base)

    def _computes(self, node: ir.Node) -> bool:
        return any(self.kinds.get(value) == "activation" for value in node.outputs)

    def _widened(self, node: ir.Node, operands: list[ir.Value]) -> int:
        """On a processor, ONNX Runtime holds the `float16` weights of arithmetic as `float32`."""
        if (
            node.op_type in ("Gather", "Cast")
            or not node.outputs
            or self.kinds.get(node.outputs[0]) != "activation"
        ):
            return 0
        halves = {
            v for v in operands if v.dtype == ir.DataType.FLOAT16 and self.kinds[v] == "weight"
        }
        halves = halves - self.widened
        self.widened |= halves
        return sum(self.sizes[value] or 0 for value in halves)

    def _add_node(self, node: ir.Node) -> int:
        name, operands = node.name or None, _data_operands(node)
        body = [(n.name or n.op_type, n.op_type) for n in inner_nodes(node, self.model)]
        work = measure(node, self.model)
        # Integer kernels accumulate in a wider type, but run at their operands' rate.
        dtype = _dtype(operands[0]) if operands and work.flops else None
        # Constants and shapes belong to no device, so the other nodes bear their share.
        share = self._share if self._computes(node) else 0
        detail = Detail(
            operator=node.op_type,
            module=module_path(node),
            flops=None if work.flops is None else amount(work.flops, f"The FLOPs of '{name}'"),
            traffic_bytes=amount(work.traffic_bytes, f"The traffic of '{name}'"),
            dtype={"uint8": "int8", "bool": None}.get(dtype or "", dtype),
            resident_bytes=work.resident_bytes if body else 0,
            body=body,
            caveat=work.caveat,
            role=role(node),
            einsum=einsum_spec(node),
            kernel=kernel(node, self.model, work.flops or 0),
            session_bytes=share + self._widened(node, operands),
        )
        reads = [self.tensors[value] for value in operands]
        results = [self.tensors[value] for value in node.outputs if value.name]
        return self.graph._native.add_task(name, reads, detail, results=results)
