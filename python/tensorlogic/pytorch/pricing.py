"""The FLOPs, the traffic and the kind of kernel of each recorded call."""

from collections.abc import Callable
from math import prod

from torch.utils._pytree import tree_map_only

from tensorlogic._records import Detail, Kernel
from tensorlogic.pytorch.importer.rules import OperatorRules
from tensorlogic.pytorch.importer.work import Work, is_mutable, measure_call, name_of
from tensorlogic.pytorch.recorder import Call, Operand


def bytes_of(operand: Operand) -> int:
    """The elements along an expanded (stride 0) axis are read once."""
    extents = (size for size, stride in zip(operand.shape, operand.strides, strict=True) if stride)
    return prod(extents) * operand.dtype.itemsize


class Pricer:
    """Prices a pass's calls, in order. `works` is a cache, which a model's passes may share."""

    def __init__(self, works: dict[str, Work]) -> None:
        self._works, self._rules = works, OperatorRules(counts_expert_offsets=True)

    def work(self, call: Call) -> Work:
        if call.key not in self._works:
            arguments = tree_map_only(Operand, Operand.empty, call.arguments)
            self._works[call.key] = measure_call(call.operator, *arguments)
        return self._works[call.key]

    def detail(
        self, call: Call, read_bytes: Callable[[Operand], float] = bytes_of
    ) -> Detail | None:
        """`None` if it runs no kernel."""
        name, made, reads = name_of(call.operator), call.results, call.operands
        if is_multi_tensor(name):
            return _multi_tensor(call)
        is_view = {result.storage for result in made} <= {read.storage for read in reads}
        if (is_view and not (made and is_mutable(call.operator))) or "empty" in name:
            return None
        work = self.work(call)
        flops, kernel, sizes, written, _ = self._rules.price(
            call.operator,
            call.arguments,
            work,
            shapes=[read.shape for read in reads],
            read_bytes=[*map(read_bytes, reads)],
            written_bytes=sum(map(bytes_of, made)),
            in_place=is_view,
        )
        if kernel and call.unfused_bytes:
            # Every score is computed, and each temporary is written and read.
            kernel, written = kernel._replace(masked_flops=0), written + 2 * call.unfused_bytes
        traffic = round(sum(sizes)) + written
        return Detail(name, flops=flops, traffic_bytes=traffic, role=work.role, kernel=kernel)


def is_multi_tensor(name: str) -> bool:
    """Whether it is one of the optimizers' kernels, which each go over a list of tensors."""
    return name.startswith(("foreach_", "fused_adam", "fused_sgd"))


def _multi_tensor(call: Call) -> Detail:
    given = zip(call.operator._schema.arguments, call.arguments[0], strict=False)
    lists = (value for own, value in given if own.alias_info and own.alias_info.is_write)
    written = call.results or [operand for own in lists for operand in own]
    return Detail(
        name_of(call.operator),
        flops=sum(prod(operand.shape) for operand in written),
        traffic_bytes=sum(map(bytes_of, [*call.operands, *written])),
        kernel=Kernel("elementwise"),
    )
