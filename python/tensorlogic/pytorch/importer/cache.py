"""The KV cache that an attention node would keep during generation."""

from torch.fx import Node

from tensorlogic.pytorch.importer.work import concrete, operands, operator_name

_CARRIERS = {
    "clone",
    "contiguous",
    "dropout",
    "expand",
    "reshape",
    "to",
    "to_copy",
    "type_as",
    "unsafe_view",
    "unsqueeze",
    "view",
}


def _lineage(node: Node) -> list[Node]:
    """The node, and those before it that hold the same values."""
    nodes = [node]
    while nodes[-1].op == "call_function" and operator_name(nodes[-1]) in _CARRIERS:
        nodes.append(operands(nodes[-1])[0])
    return nodes


def cache_bytes(node: Node, length: int) -> int:
    """Zero unless the node is attention, or multiplies a softmax by the values."""
    name, reads = operator_name(node), operands(node)
    if "scaled_dot_product" in name:
        kept = reads[1:3]
    elif name in ("matmul", "bmm") and operator_name(_lineage(reads[0])[-1]).endswith("softmax"):
        kept = [reads[1]] * 2
    else:
        return 0
    total = 0
    for read in kept:
        # Grouped-query attention repeats its heads after the KV cache.
        elements = min(int(source.meta["val"].numel()) for source in _lineage(read))
        tokens = (concrete(read.meta["val"].shape[-2:]) or (1,))[0]
        total += elements // max(tokens, 1) * length * read.meta["val"].element_size()
    return total
