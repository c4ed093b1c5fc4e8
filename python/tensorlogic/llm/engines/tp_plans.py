"""A Transformers model's own `tp_plan` and `ep_plan`, as the cuts that the core is given."""

from collections.abc import Mapping
from math import prod
from typing import Any

from tensorlogic.devices.device import DeviceSpec
from tensorlogic.llm import models
from tensorlogic.llm.engines import cards
from tensorlogic.llm.recorded.planner import Sharding
from tensorlogic.report.sharding import pattern_of

# The styles under which each card keeps to its own heads, and never gathers them.
_BY_HEADS = {"colwise", "rowwise", "unit_colwise", "unit_rowwise"}
_WHOLE = {"replicated_with_grad_allreduce", "replicate", "local_params"}


def shares_experts(model: Any) -> bool:
    """Whether it takes expert parallelism to divide them."""
    return "grouped_gemm" in (model.ep_plan or {}).values() and not any(
        ".experts" in pattern for pattern in model.tp_plan or ()
    )


def sharding(model: Any, specs: Mapping[int, DeviceSpec]) -> Sharding | None:
    """For each number of these cards that divides all that the plans cut."""
    styles, cuts = {**(model.tp_plan or {}), **(model.ep_plan if shares_experts(model) else {})}, {}
    extents = [count for own in models.layer_configs(model) for count in models.head_counts(own)]
    for name, weight in model.named_parameters(remove_duplicate=False):
        pattern = pattern_of(name)
        style = styles.get(pattern) or styles.get(pattern.rpartition(".")[0]) or ""
        is_transposed = style.startswith("embedding")
        if style == "grouped_gemm" and weight.ndim == 3:
            # A card has whole experts. A slice of every expert has the same bytes and arithmetic.
            style = (
                "rowwise"
                if "down" in name
                else "packed_colwise"
                if "gate_up" in name
                else "colwise"
            )
            is_transposed = getattr(
                model.get_submodule(name.rpartition(".")[0]), "is_transposed", False
            )
            extents.append(len(weight))
        by_last_axis = ("rowwise" in style) != is_transposed
        if "wise" not in style or (by_last_axis and weight.ndim == 1):
            continue
        axis = max(0, weight.ndim - (1 if by_last_axis else 2))
        parts = 2 if style.startswith("packed") else 1
        cuts[name] = prod(weight.shape[:axis]) * parts
        extents.append(weight.shape[axis] // parts)
    counts = [n for n in range(2, len(specs) + 1) if cuts and not any(e % n for e in extents)]
    groups = [group for count in counts for group in cards.best_groups(specs, count)]
    in_attention = {style for pattern, style in styles.items() if "att" in pattern}
    return Sharding(groups, cuts, cuts_cache=in_attention <= _BY_HEADS | _WHOLE) if groups else None
