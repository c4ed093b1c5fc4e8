"""Operators that do less than their operands' sizes suggest, in traced and in recorded graphs.

Gathers and scatters touch only the elements that their indices name. A mixture of experts reads
only the experts that a batch reaches. Causal attention skips the scores that are masked.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from tensorlogic._kernel_math import masked_flops
from tensorlogic._records import Kernel
from tensorlogic.pytorch.importer.work import Work, arguments, is_grouped_product, name_of

_GATHERS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add", "index_copy", "index_put", "scatter", "scatter_add"}


class Price(NamedTuple):
    flops: int | None
    kernel: Kernel | None
    # For each operand.
    read_bytes: Sequence[float]
    written_bytes: int
    # Whether a rule set the bytes. If not, they are the sizes of the operands and results.
    is_sparse: bool = False


class OperatorRules:
    """Give it a pass's calls in order: a router's `topk` says how many experts a token picks."""

    def __init__(self, counts_expert_offsets: bool) -> None:
        self._top_k, self._counts_expert_offsets = 1, counts_expert_offsets

    def price(
        self,
        operator: Any,
        given: tuple[Any, ...],
        work: Work,
        *,
        shapes: Sequence[Sequence[int] | None],
        read_bytes: Sequence[float],
        written_bytes: int,
        in_place: bool,
        is_causal: bool = False,
    ) -> Price:
        """`given` is `(args, kwargs)`. `is_causal` marks attention whose mask tensor is causal."""
        name, flops, kernel = name_of(operator), work.flops, work.kernel
        first, second, *_ = *shapes, None, None
        if name == "topk":
            self._top_k = arguments(operator, *given)["k"]
        elif name in _GATHERS:
            return Price(flops, kernel, [written_bytes, *read_bytes[1:]], written_bytes, True)
        elif name in _SCATTERS and in_place:
            return Price(flops, kernel, [0, *read_bytes[1:]], int(sum(read_bytes[1:])), True)
        elif name == "gemm_4bit" and first:
            # bitsandbytes' matmul. Its third argument is the shape of the weight.
            return Price(
                2 * prod(first) * given[0][2][0], Kernel("product"), read_bytes, written_bytes
            )
        elif is_grouped_product(name) and first and second and len(first) == len(second) == 2:
            # The gradient of the experts' weights.
            return Price(2 * prod(first) * second[1], Kernel("product"), read_bytes, written_bytes)
        elif is_grouped_product(name) and first and second and len(first) == 2:
            # There is a row for each of the experts that a token picks, uniformly at random.
            (rows, width), experts = first, second[0]
            picks = min(self._top_k, experts, max(rows, 1))
            reached = 1 - (1 - picks / experts) ** (rows / picks)
            offsets = read_bytes[2:] if self._counts_expert_offsets else ()
            reads = [read_bytes[0], reached * read_bytes[1], *offsets]
            flops = 2 * rows * width * second[-1]
            return Price(flops, Kernel("product"), reads, written_bytes, True)
        elif kernel and kernel.kind == "attention":
            is_causal = is_causal or arguments(operator, *given).get("is_causal", False)
            if is_causal and flops and first and second:
                kernel = kernel._replace(masked_flops=masked_flops(flops, first[-2], second[-2]))
        return Price(flops, kernel, read_bytes, written_bytes)
