"""A plan as reports see it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tensorlogic import _core
from tensorlogic.analysis.overview import gaps_in
from tensorlogic.report.views import PlanView

if TYPE_CHECKING:
    from tensorlogic.planning.result import Plan


def view_of(plan: Plan) -> PlanView:
    native, graph, placed = plan._native, plan._job.graph, plan._job.placed
    return PlanView(
        placed=placed,
        gaps=gaps_in(graph),
        assumes_fusion=placed._native.is_imported() and bool(_core.fusion_groups(placed._native)),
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
        node_counts=np.bincount(plan.assignment, minlength=len(plan.cluster.devices)),
        alone=native.alone(),
        runtime=plan.runtime,
        stages=len(native.stages()),
        accuracy=plan._accuracy,
        is_measured=native.is_measured(),
        profiled=[name for name, _ in graph._setting.measured],
        assignment=native.assignment(),
        order=native.order(),
        start_ns=native.start_ns(),
        finish_ns=native.finish_ns(),
        transfers=native.transfers(),
        bottleneck=native.bottleneck(),
        modules=_core.module_devices(graph._native, plan.assignment),
    )
