"""A plan as reports see it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tensorlogic import _core
from tensorlogic.analysis.overview import gaps_in
from tensorlogic.report.views import PlanView, ShardingView

if TYPE_CHECKING:
    from tensorlogic.planning.result import Plan


def view_of(plan: Plan) -> PlanView:
    native, graph, placed = plan._native, plan._job.graph, plan._job.placed
    node_counts = np.bincount(plan.assignment, minlength=len(plan.cluster.devices))
    for first, group in plan._groups.items():
        node_counts[group] = node_counts[first]
    gaps, is_measured = gaps_in(graph), native.is_measured()
    is_all_measured = all(is_measured[at] for at in np.flatnonzero(node_counts))
    return PlanView(
        placed=placed,
        gaps=gaps,
        omits_work=bool(gaps.unknown) or (gaps.omit_work and not is_all_measured),
        assumes_fusion=placed._native.is_imported() and bool(_core.fusion_groups(placed._native)),
        has_quantized_kernels=placed._native.has_quantized_kernels(),
        max_stages=plan._job.max_stages,
        strategy=plan.strategy,
        objective=plan.objective,
        volume_unit=native.volume_unit(),
        value=plan.value,
        gap=plan.gap,
        claims=native.claims(),
        latency_ns=plan.latency_ns,
        period_ns=plan.period_ns,
        fits=plan.fits,
        devices=plan.cluster.devices,
        devices_used=len(plan.devices()),
        specs=plan.cluster._hardware.devices,
        usage=native.usage(),
        nodes=graph.num_nodes,
        node_counts=node_counts,
        alone=native.alone(),
        runtime=plan.runtime,
        stages=len(native.stages()),
        accuracy=plan._accuracy,
        is_measured=is_measured,
        profiled=[name for name, _ in graph._setting.measured],
        assignment=native.assignment(),
        order=native.order(),
        start_ns=native.start_ns(),
        finish_ns=native.finish_ns(),
        transfers=native.transfers(),
        bottleneck=None if plan._is_sharded else native.bottleneck(),
        replicas=native.groups(),
        groups=plan._groups,
        may_shard=plan._may_shard,
        sharding=sharding_of(plan),
        modules=_core.module_devices(graph._native, plan.assignment),
    )


def sharding_of(plan: Plan) -> ShardingView | None:
    native = plan._native
    if (is_exact := native.has_best_layouts()) is None:
        return None
    return ShardingView(plan._job.placed, native.divisions(), native.collectives(), is_exact)
