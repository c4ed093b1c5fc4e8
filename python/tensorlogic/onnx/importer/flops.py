"""FLOPs by operator. A multiply-add is two; moving data is none.

A rule gets the node and the shapes of its inputs and outputs, and may fail on an unknown one.
"""

from collections.abc import Callable
from math import log2, prod

import onnx_ir as ir

from tensorlogic import _core
from tensorlogic.errors import GraphError
from tensorlogic.onnx.importer.roles import POINTWISE
from tensorlogic.onnx.importer.structure import BLOCKED, MICROSOFT, known_shape


class _Unknown(Exception):
    pass


class Shapes:
    def __init__(self, node: ir.Node) -> None:
        self.node = node

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def of(self, index: int) -> tuple[int, ...]:
        return self._known(self.node.inputs[index])

    def size(self, index: int) -> int:
        return prod(self.of(index))

    @property
    def result(self) -> tuple[int, ...]:
        return self._known(self.node.outputs[0])

    @property
    def elements(self) -> int:
        return prod(self.result)

    def attribute(self, name: str, default: int = 0) -> int:
        return self.node.attributes.get_int(name, default)

    @staticmethod
    def _known(value: ir.Value | None) -> tuple[int, ...]:
        shape = known_shape(value)
        if shape is None:
            raise _Unknown
        return shape


Rule = Callable[[Shapes], float]


def _matmul(s: Shapes) -> int:
    rows = 0 if s.attribute("transBatchA") else -2
    return 2 * s.elements * s.of(0)[rows if s.attribute("transA") else -1]


def _gemm(s: Shapes) -> int:
    return _matmul(s) + s.elements * s.has(2)


def _conv(weight: int) -> Rule:
    return lambda s: 2 * s.elements * prod(s.of(weight)[1:]) + s.elements * s.has(weight + 1)


def _einsum(s: Shapes) -> int:
    shapes = [s.of(index) for index in range(len(s.node.inputs))]
    return _core.einsum_flops(s.node.attributes.get_string("equation", ""), shapes)


def _recurrent(s: Shapes) -> int:
    """Each step of each sequence multiplies by both weight matrices."""
    return 2 * prod(s.of(0)[:2]) * (s.size(1) + s.size(2))


def _attend(s: Shapes, past: int | None) -> int:
    """Scores and the weighted sum: two products over the keys, for each element of the result."""
    key = s.of(1) if s.has(1) else s.of(0)
    keys = key[2 if len(key) == 4 else 1]
    return 4 * s.elements * (keys + (s.of(past)[-2] if past and s.has(past) else 0))


def _projected_attention(past: int) -> Rule:
    """The contrib operator, which projects queries, keys and values itself."""

    def rule(s: Shapes) -> int:
        keys = s.of(0)[1] + (s.of(past)[-2] if s.has(past) else 0)
        return 2 * s.size(0) * s.of(1)[-1] + 4 * s.elements * keys

    return rule


def _attention(s: Shapes) -> float:
    return _projected_attention(4)(s) if s.node.domain else _attend(s, 4)


def _experts(s: Shapes) -> int:
    """Each token meets the matrices of `k` experts. A quantized byte holds several weights."""
    is_packed = s.node.op_type == "QMoE"
    matrices = [at for at in ((2, 5, 8) if is_packed else (2, 4, 6)) if s.has(at)]
    weights = sum(prod(s.of(at)[1:]) for at in matrices)
    packing = 8 // s.attribute("expert_weight_bits", 4) if is_packed else 1
    return 2 * prod(s.of(0)[:-1]) * s.attribute("k", 1) * weights * packing


def _pool(s: Shapes) -> int:
    return s.elements * prod(s.node.attributes.get_ints("kernel_shape", ()))


def _fourier(s: Shapes) -> float:
    """An FFT of n points takes about 5 n log2 n."""
    bins = s.result[-2]
    points = 2 * (bins - 1) if s.attribute("onesided", s.node.op_type == "STFT") else bins
    return 5 * prod(s.result[:-2]) * points * log2(max(points, 2))


def _per_result(count: int) -> Rule:
    return lambda s: count * s.elements


def _per_operand(count: int) -> Rule:
    return lambda s: count * s.size(0)


_MOVEMENT = (
    "Cast CastLike Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand EyeLike "
    "Flatten Gather GatherBlockQuantized GatherElements GatherND Identity OneHot Optional "
    "OptionalGetElement OptionalHasElement Pad QLinearConcat Reshape ReverseSequence Scatter "
    "ScatterElements ScatterND Shape Size Slice SpaceToDepth Split Squeeze TensorScatter Tile "
    "Transpose Trilu Unsqueeze ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty "
    "SequenceErase SequenceInsert SequenceLength SplitToSequence ReorderInput ReorderOutput "
    "MemcpyFromHost MemcpyToHost"
)
_FAMILIES: list[tuple[Rule, str]] = [
    (lambda _: 0, _MOVEMENT),
    (_matmul, "MatMul MatMulInteger QLinearMatMul FusedMatMul TransposeMatMul MatMulInteger16 "
     "MatMulIntegerToFloat DynamicQuantizeMatMul MatMulNBits MatMulBnb4 MatMulFpQ4 QGemm "
     "GemmFastGelu FusedMatMulActivation"),
    (_gemm, "Gemm FusedGemm GemmFloat8"),
    (_conv(1), "Conv FusedConv NhwcConv NhwcFusedConv DeformConv"),
    (lambda s: 2 * s.elements * prod(s.of(1)[1:]), "ConvInteger"),
    (lambda s: 2 * s.elements * prod(s.of(3)[1:]), "QLinearConv"),
    (lambda s: 2 * s.size(0) * prod(s.of(1)[1:]), "ConvTranspose"),
    (_einsum, "Einsum"),
    (_experts, "MoE QMoE"),
    (_recurrent, "LSTM GRU RNN DynamicQuantizeLSTM"),
    (_attention, "Attention"),
    (_projected_attention(8), "QAttention"),
    (lambda s: _attend(s, 6), "MultiHeadAttention"),
    (lambda s: _attend(s, 3), "GroupQueryAttention"),
    (_pool, "MaxPool AveragePool LpPool QLinearAveragePool NhwcMaxPool"),
    (_fourier, "DFT STFT"),
    (lambda s: s.elements * (s.attribute("size") + 4), "LRN"),
    (lambda s: s.elements * max(1, len(s.node.inputs) - 1), "Sum Mean Max Min"),
    (_per_operand(1), "GlobalAveragePool GlobalMaxPool GlobalLpPool QLinearGlobalAveragePool "
     "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceLogSum ArgMax ArgMin "
     "CumSum NonZero Hardmax TopK QLinearReduceMean"),
    (_per_operand(2), "ReduceL2 ReduceSumSquare ReduceLogSumExp"),
    (_per_result(2), "BatchNormalization QuantizeLinear DequantizeLinear"),
    (_per_result(4), "RMSNormalization SimplifiedLayerNormalization LpNormalization "
     "DynamicQuantizeLinear RotaryEmbedding Resize Upsample GridSample"),
    (_per_result(5), "Softmax LogSoftmax QLinearSoftmax BiasSoftmax "
     "SkipSimplifiedLayerNormalization"),
    (_per_result(7), "LayerNormalization InstanceNormalization GroupNormalization GroupNorm "
     "MeanVarianceNormalization"),
    (_per_result(8), "SkipLayerNormalization EmbedLayerNormalization Gelu FastGelu BiasGelu "
     "QuickGelu"),
    (_per_result(1), f"{POINTWISE} Range"),
]  # fmt: skip
_RULES = {operator: rule for rule, operators in _FAMILIES for operator in operators.split()}


def count_flops(node: ir.Node) -> int | None:
    """`None` if there is no rule, and 0 if the rule needs a shape that is unknown."""
    if node.domain not in ("", "ai.onnx", MICROSOFT, BLOCKED) or node.op_type not in _RULES:
        return None
    try:
        return int(_RULES[node.op_type](Shapes(node)))
    except _Unknown:
        return 0
    except (IndexError, TypeError, ZeroDivisionError, GraphError):
        # The node is not of the form that the rule describes.
        return None
