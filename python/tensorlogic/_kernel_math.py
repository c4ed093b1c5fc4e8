"""Arithmetic on kernels that the ONNX and PyTorch importers share."""

from string import ascii_uppercase


def matmul_spec(left_rank: int, right_rank: int) -> str:
    """NumPy's `matmul` as an einsum.

    A vector has no axis for rows or columns, and batch axes line up from the right.
    """
    left, right = (ascii_uppercase[: max(0, rank - 2)][::-1] for rank in (left_rank, right_rank))
    rows, columns = ("i" if left_rank > 1 else ""), ("k" if right_rank > 1 else "")
    return f"{left}{rows}j,{right}j{columns}->{max(left, right, key=len)}{rows}{columns}"


def masked_flops(flops: int, queries: int, keys: int, past: int = 0) -> int:
    """The FLOPs that a fused attention kernel skips under a causal mask.

    Query `i` sees the `past` keys and `i + 1` more. `keys` counts them all.
    """
    rising = max(0, min(queries, keys - past))
    seen = rising * past + rising * (rising + 1) // 2 + (queries - rising) * keys
    return flops - flops * seen // (queries * keys) if queries * keys else 0
