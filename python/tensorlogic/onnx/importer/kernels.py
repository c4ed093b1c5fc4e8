"""The kind of kernel that ONNX Runtime runs for an operator. On CUDA, it allows TF32 by default."""

from functools import lru_cache
from math import prod

import onnx_ir as ir

from tensorlogic._kernel_math import masked_flops
from tensorlogic._records import Kernel
from tensorlogic.onnx.importer.roles import role
from tensorlogic.onnx.importer.structure import bodies, has_channels_last, known_shape

# Per kind of kernel, the substrings that mark its operators' names.
_KINDS = {
    "attention": ("Attention",),
    "convolution": ("Conv",),
    "product": ("MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "MoE"),
    "elementwise": ("BatchNorm", "Cast", "Gelu", "antizeLinear", "ConstantOfShape"),
    "reduction": ("Reduce", "Norm", "Softmax", "Pool", "Arg", "TopK", "CumSum", "LRN"),
}


@lru_cache(1024)
def _kind(operator: str) -> str | None:
    return next((kind for kind, parts in _KINDS.items() if any(p in operator for p in parts)), None)


def kernel(node: ir.Node, model: ir.Model, flops: int) -> Kernel | None:
    """`None` for a node with a body, which may hold kernels of any kind."""
    if bodies(node) or node.op_identifier() in model.functions:
        return None
    kind = _kind(node.op_type) or ("elementwise" if role(node) == "elementwise" else "strided")
    if kind == "attention":
        return Kernel(kind, masked_flops=_masked(node, flops), allows_tf32=True)
    if kind != "convolution":
        return Kernel(kind, allows_tf32=kind == "product")
    image, groups = known_shape(node.inputs[0]), node.attributes.get_int("group", 1)
    is_last = has_channels_last(node)
    if image and groups > 1 and groups in (image[-1:] if is_last else image[1:2]):
        return Kernel("depthwise")
    return Kernel(kind, channels_first=not is_last, allows_tf32=True)


def _masked(node: ir.Node, flops: int) -> int:
    flag = node.attributes.get_int("is_causal", 0) or node.attributes.get_int("unidirectional", 0)
    is_causal = flag or node.op_type == "GroupQueryAttention"
    # These operators' FLOPs include their projections, which a causal mask does not reduce.
    projects = node.domain and node.op_type in ("Attention", "QAttention")
    result = known_shape(node.outputs[0])
    if not is_causal or projects or not result or len(result) < 3 or 0 in result:
        return 0
    queries, keys = result[-2], flops // (4 * prod(result))
    # The standard operator starts its mask at the first key, unless it is given a past.
    has_past = node.domain or any(node.inputs[4:5])
    return masked_flops(flops, queries, keys, max(0, keys - queries) if has_past else 0)
