"""Rules of shape inference that onnx-shape-inference lacks or has wrong, by the operators' specs.

They join that library's own registry. Each is given the node and the library's rule, if it has one.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext as Context
from onnx_shape_inference import registry

from tensorlogic.onnx.importer.folding import value_of
from tensorlogic.onnx.importer.structure import known_shape

Usual = Callable[[Context, ir.Node], None]
Rule = Callable[[Context, ir.Node, Usual], None]
_RULES: dict[tuple[str, str], Rule] = {}

# The first operand whose value decides a result's shape. Any after it do too.
_SIZED_BY = {
    **dict.fromkeys(["ConstantOfShape", "Range", "MelWeightMatrix"], 0),
    **dict.fromkeys(["Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze"], 1),
    **dict.fromkeys(["Tile", "TopK", "Unsqueeze", "Upsample", "ReduceSum", "ReduceMean"], 1),
}


@cache
def install() -> None:
    registry.collect()
    for domain, name in _RULES.keys() | {("", name) for name in _SIZED_BY}:
        versions = registry.version_boundaries(domain, name)
        usuals = {version: registry.get(domain, name, version) for version in (1, *versions)}
        for version, usual in usuals.items():
            if usual is not None or (domain, name) in _RULES:
                plain = usual or (lambda _context, _node: None)
                own = partial(_infer, rule=_RULES.get((domain, name)), usual=plain)
                registry.register(domain, name, version)(own)


def _infer(context: Context, node: ir.Node, rule: Rule | None, usual: Usual) -> None:
    # Within a function, what holds for one call must not be kept for the next.
    if not node.domain and node.op_type in _SIZED_BY and context.resolved_attrs is None:
        for operand in filter(None, node.inputs[_SIZED_BY[node.op_type] :]):
            if _constant(operand) is None:
                folded = value_of(operand, dict(context.opset_imports))
                if folded is not None and folded.dtype.kind == "i" and folded.ndim < 2:
                    context.set_symbolic_value(operand, folded.ravel().tolist())
    if rule is not None:
        rule(context, node, usual)
    else:
        usual(context, node)


def rule_for(*names: str, domain: str = "") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update({(domain, name): rule for name in names})
        return rule

    return register


def operand_at(node: ir.Node, at: int) -> ir.Value | None:
    return node.inputs[at] if at < len(node.inputs) else None


def _constant(value: ir.Value | None) -> Any:
    stored = None if value is None else ir.convenience.get_const_tensor(value)
    return None if stored is None else stored.numpy()


def dims_of(value: ir.Value | None) -> list[Any] | None:
    return None if value is None or value.shape is None else list(value.shape)


def give(context: Context, value: ir.Value, dims: Any, like: ir.Value | None) -> None:
    """`None` stands for a shape or an extent that is not known. It has the type of `like`."""
    known = dims and [context.new_symbolic_dim() if dim is None else dim for dim in dims]
    shape = None if dims is None else ir.Shape(known)
    context.set_shape_and_dtype(value, shape, like.dtype if like else None)


@rule_for("Reshape")
def _reshape(context: Context, node: ir.Node, usual: Usual) -> None:
    """Where an open extent cancels, the library leaves a number as a formula."""
    usual(context, node)
    dims = dims_of(result := node.outputs[0]) or []
    if any(not isinstance(dim, int) and str(dim).isdecimal() for dim in dims):
        result.shape = ir.Shape([int(str(dim)) if str(dim).isdecimal() else dim for dim in dims])


@rule_for("Conv")
def _convolution(context: Context, node: ir.Node, usual: Usual) -> None:
    """Most are padded to keep their extents. For open ones, that spares some slow algebra."""
    image, weight = dims_of(operand_at(node, 0)), known_shape(operand_at(node, 1))
    if image and weight and len(image) == len(weight) > 2:
        axes, given = len(image) - 2, node.attributes.get_ints
        pads, dilations = given("pads", ()), given("dilations", [1] * axes)
        spans = [(kernel - 1) * step for kernel, step in zip(weight[2:], dilations, strict=False)]
        padded = [a + b for a, b in zip(pads[:axes], pads[axes:], strict=False)]
        if len(spans) == axes and spans == padded and {*given("strides", [1])} == {1}:
            shape = ir.Shape([image[0], weight[0], *image[2:]])
            context.set_shape_and_dtype(
                node.outputs[0], shape, node.inputs[1] and node.inputs[1].dtype
            )
            return
    usual(context, node)


@rule_for("Split")
def _split(context: Context, node: ir.Node, usual: Usual) -> None:
    """Sizes that are data are not equal parts."""
    sizes, dims = operand_at(node, 1), dims_of(node.inputs[0])
    if sizes is None or dims is None or context.get_symbolic_value(sizes) is not None:
        return usual(context, node)
    dims[node.attributes.get_int("axis", 0)] = None
    for part in node.outputs:
        give(context, part, dims, node.inputs[0])


@rule_for("Squeeze")
def _squeeze(context: Context, node: ir.Node, usual: Usual) -> None:
    """Axes that are data are not all the axes of extent 1."""
    axes, dims = operand_at(node, 1), dims_of(node.inputs[0]) or []
    is_all = known_shape(axes) == (dims.count(1),) and known_shape(node.inputs[0]) is not None
    if axes is None or is_all or context.get_symbolic_value(axes) is not None:
        return usual(context, node)
    give(context, node.outputs[0], None, node.inputs[0])


@rule_for("Resize")
def _resize(context: Context, node: ir.Node, usual: Usual) -> None:
    """To keep the aspect ratio, one scale serves all the axes."""
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    if (
        policy == "stretch"
        or operand_at(node, 3) is None
        or (dims := dims_of(node.inputs[0])) is None
    ):
        return usual(context, node)
    axes, sizes = node.attributes.get_ints("axes", range(len(dims))), _constant(node.inputs[3])
    scale = None
    if sizes is not None and all(isinstance(dims[axis], int) and dims[axis] for axis in axes):
        scales = [size / dims[axis] for size, axis in zip(sizes.tolist(), axes, strict=True)]
        scale = max(scales) if policy == "not_smaller" else min(scales)
    for axis in axes:
        dims[axis] = None if scale is None else int(dims[axis] * scale + 0.5)
    give(context, node.outputs[0], dims, node.inputs[0])


@rule_for("MelWeightMatrix")
def _mel_weights(context: Context, node: ir.Node, _usual: Usual) -> None:
    bins, length = map(_constant, node.inputs[:2])
    dims = [
        None if length is None else length.item() // 2 + 1,
        None if bins is None else bins.item(),
    ]
    like = ir.Value(type=ir.TensorType(ir.DataType(node.attributes.get_int("output_datatype", 1))))
    give(context, node.outputs[0], dims, like)


@rule_for("Gemm")
def _gemm(context: Context, node: ir.Node, usual: Usual) -> None:
    """In later opsets, the first operand may have any rank."""
    a, b = dims_of(node.inputs[0]), dims_of(node.inputs[1])
    if not a or len(a) == 2 or not b or len(b) != 2 or context.opset < 24:
        return usual(context, node)
    rows = [*a[:-2], *a[:-3:-1]] if node.attributes.get_int("transA", 0) else a
    give(
        context,
        node.outputs[0],
        [*rows[:-1], b[1 - node.attributes.get_int("transB", 0)]],
        node.inputs[0],
    )


@rule_for("CausalConvWithState")
def _causal_convolution(context: Context, node: ir.Node, usual: Usual) -> None:
    """The state spans the kernel as it is dilated."""
    x, weight = dims_of(node.inputs[0]), dims_of(node.inputs[1])
    if (dilation := node.attributes.get_int("dilation", 1)) == 1 or not x or not weight:
        return usual(context, node)
    for value, dims in zip(node.outputs, [x, [*x[:2], (weight[-1] - 1) * dilation]], strict=False):
        give(context, value, dims, node.inputs[0])


@rule_for("LayerNormalization", "SimplifiedLayerNormalization")
def _layer_norm(context: Context, node: ir.Node, usual: Usual) -> None:
    """ONNX Runtime has had these in the default domain since before the standard did."""
    usual(context, node)
    if node.outputs[0].shape is None and (dims := dims_of(node.inputs[0])) is not None:
        give(context, node.outputs[0], dims, node.inputs[0])
