"""Shapes and types for ONNX Runtime's own operators, which its quantizer and optimizer write."""

from typing import Any

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext as Context
from onnx_shape_inference import registry

from tensorlogic.onnx.importer.rules import Usual, dims_of, give, operand_at, rule_for
from tensorlogic.onnx.importer.structure import BLOCKED, MICROSOFT, has_channels_last

_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
# Each operator with the standard one whose shapes it has, given the same operands.
_LIKE = {
    **{f"Fused{name}": name for name in ("Conv", "Gemm")},
    **{name: name for name in ("QuantizeLinear", "DequantizeLinear", "Trilu", "GridSample")},
    "DynamicQuantizeLSTM": "LSTM",
}
# Each operator on images with the standard one, and the position of its weight if it has one.
_ON_IMAGES = {
    **{f"QLinear{name}": (name, None) for name in ("AveragePool", "GlobalAveragePool")},
    "NhwcMaxPool": ("MaxPool", None),
    "NhwcFusedConv": ("Conv", 1),
    "QLinearConv": ("Conv", 3),
}


def _infer_as(standard: str, context: Context, node: ir.Node) -> None:
    if (rule := registry.get("", standard, 21)) is not None:
        rule(context, node)


def _standard_dims(standard: str, context: Context, node: ir.Node, *operands: Any) -> Any:
    """What the standard operator would give for operands of these shapes."""
    if None in operands:
        return None
    floats = ir.TensorType(ir.DataType.FLOAT)
    values = [ir.Value(name="operand", type=floats, shape=ir.Shape(dims)) for dims in operands]
    twin = ir.Node("", standard, values, [*node.attributes.values()], outputs=[ir.Value(name="y")])
    _infer_as(standard, context, twin)
    return dims_of(twin.outputs[0])


def _channels_first(dims: Any) -> Any:
    return dims and [dims[0], dims[-1], *dims[1:-1]]


def _channels_last(dims: Any) -> Any:
    return dims and [dims[0], *dims[2:], dims[1]]


@rule_for(*_LIKE, domain=MICROSOFT)
@rule_for(*_POOLS, domain=BLOCKED)
def _like_standard(context: Context, node: ir.Node, _usual: Usual) -> None:
    _infer_as(_LIKE.get(node.op_type, node.op_type), context, node)


@rule_for(*_ON_IMAGES, domain=MICROSOFT)
@rule_for("Conv", domain=BLOCKED)
def _on_images(context: Context, node: ir.Node, _usual: Usual) -> None:
    standard, weight_at = _ON_IMAGES.get(node.op_type, ("Conv", 1))
    image, is_last = dims_of(node.inputs[0]), has_channels_last(node)
    weight = [] if weight_at is None else [dims_of(operand_at(node, weight_at))]
    image = _channels_first(image) if is_last else image
    dims = _standard_dims(standard, context, node, image, *weight)
    like = operand_at(node, 7) if node.op_type == "QLinearConv" else None
    give(
        context, node.outputs[0], _channels_last(dims) if is_last else dims, like or node.inputs[0]
    )


@rule_for("ReorderInput", domain=BLOCKED)
def _into_blocks(context: Context, node: ir.Node, _usual: Usual) -> None:
    """Channels are padded to whole blocks, as are the weights of a convolution that reads them."""
    dims = dims_of(node.inputs[0])
    dims = _channels_first(dims) if has_channels_last(node) else dims
    for reader, at in node.outputs[0].uses():
        weight = dims_of(operand_at(reader, 1))
        if (reader.op_type, at) == ("Conv", 0) and dims and weight:
            dims[1] = weight[1] * reader.attributes.get_int("group", 1)
    give(context, node.outputs[0], dims, node.inputs[0])


@rule_for("ReorderOutput", domain=BLOCKED)
def _out_of_blocks(context: Context, node: ir.Node, _usual: Usual) -> None:
    dims = dims_of(node.inputs[0])
    dims = dims and [dims[0], node.attributes.get_int("channels"), *dims[2:]]
    dims = _channels_last(dims) if has_channels_last(node) else dims
    give(context, node.outputs[0], dims, node.inputs[0])


@rule_for("Upsample", domain=BLOCKED)
def _upsample(context: Context, node: ir.Node, _usual: Usual) -> None:
    dims, scales = dims_of(node.inputs[0]), node.attributes.get_ints("scales", ())
    scaled = dims and [dim * scale for dim, scale in zip(dims, scales, strict=True)]
    give(context, node.outputs[0], scaled, node.inputs[0])


@rule_for("MemcpyFromHost", "MemcpyToHost")
@rule_for("BiasSoftmax", domain=MICROSOFT)
def _same_shape(context: Context, node: ir.Node, _usual: Usual) -> None:
    give(context, node.outputs[0], dims_of(node.inputs[0]), node.inputs[0])


@rule_for("QGemm", domain=MICROSOFT)
def _quantized_gemm(context: Context, node: ir.Node, _usual: Usual) -> None:
    """With a zero point for its result, it has that type. Otherwise it has a scale's."""
    operands = dims_of(node.inputs[0]), dims_of(operand_at(node, 3))
    like = operand_at(node, 8) or operand_at(node, 1)
    give(context, node.outputs[0], _standard_dims("Gemm", context, node, *operands), like)


@rule_for("FusedMatMul", "TransposeMatMul", "FusedMatMulActivation", domain=MICROSOFT)
def _transposing_product(context: Context, node: ir.Node, _usual: Usual) -> None:
    def transposed(at: int, side: str) -> Any:
        dims = dims_of(operand_at(node, at))
        swaps_batch, swaps = (node.attributes.get_int(f"trans{of}{side}") for of in ("Batch", ""))
        if dims and swaps_batch:
            dims = [*dims[1:-1], dims[0], dims[-1]]
        if dims and swaps:
            dims[-2:] = reversed(dims[-2:])
        return dims

    dims = _standard_dims("MatMul", context, node, transposed(0, "A"), transposed(1, "B"))
    give(context, node.outputs[0], dims, node.inputs[0])


@rule_for("MatMulInteger16", domain=MICROSOFT)
def _wide_integer_product(context: Context, node: ir.Node, _usual: Usual) -> None:
    dims = _standard_dims("MatMul", context, node, *map(dims_of, node.inputs))
    is_unsigned = all(value and value.dtype == ir.DataType.UINT16 for value in node.inputs)
    like = ir.Value(type=ir.TensorType(ir.DataType.UINT32 if is_unsigned else ir.DataType.INT32))
    give(context, node.outputs[0], dims, like)


@rule_for("QLinearReduceMean", domain=MICROSOFT)
def _quantized_mean(context: Context, node: ir.Node, _usual: Usual) -> None:
    dims = dims_of(node.inputs[0])
    if dims:
        axes = {axis % len(dims) for axis in node.attributes.get_ints("axes", range(len(dims)))}
        keeps = node.attributes.get_int("keepdims", 1) != 0
        dims = [1 if at in axes else dim for at, dim in enumerate(dims) if keeps or at not in axes]
    give(context, node.outputs[0], dims, node.inputs[0])


@rule_for("MatMulBnb4", domain=MICROSOFT)
def _packed_product(context: Context, node: ir.Node, _usual: Usual) -> None:
    a = dims_of(node.inputs[0])
    give(context, node.outputs[0], a and [*a[:-1], node.attributes.get_int("N")], node.inputs[0])


@rule_for("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domain=MICROSOFT)
def _integer_product(context: Context, node: ir.Node, _usual: Usual) -> None:
    """The third operand of either is a scale, of the result's type."""
    a, b = dims_of(node.inputs[0]), dims_of(node.inputs[1])
    give(context, node.outputs[0], _standard_dims("MatMul", context, node, a, b), node.inputs[2])


@rule_for("GatherBlockQuantized", domain=MICROSOFT)
def _quantized_gather(context: Context, node: ir.Node, _usual: Usual) -> None:
    """A table of bytes packs several elements into each, along its last axis."""
    table, indices = dims_of(node.inputs[0]), dims_of(node.inputs[1])
    if not table or indices is None or node.inputs[0] is None:
        return give(context, node.outputs[0], None, node.inputs[2])
    if node.inputs[0].dtype == ir.DataType.UINT8:
        table[-1] *= 8 // node.attributes.get_int("bits", 4)
    axis = node.attributes.get_int("gather_axis", 0) % len(table)
    give(context, node.outputs[0], [*table[:axis], *indices, *table[axis + 1 :]], node.inputs[2])
