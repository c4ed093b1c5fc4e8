"""A mixture of experts: all are resident, but a batch works only with those that it reaches."""

from collections.abc import Sequence


def is_grouped_product(operator_name: str) -> bool:
    return operator_name.startswith("grouped_mm")


def grouped_work(rows: Sequence[int], weights: Sequence[int], top_k: int) -> tuple[int, float]:
    """From the operands' shapes: the FLOPs, and the expected share of the weights that is read.

    There is a row for each of the `top_k` experts that a token picks, evenly at random.
    """
    (count, width), experts = rows, weights[0]
    picks = min(top_k, experts, max(count, 1))
    return 2 * count * width * weights[-1], 1 - (1 - picks / experts) ** (count / picks)
