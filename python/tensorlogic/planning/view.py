"""A plan's sharding, for the reports of workloads that are made of several plans."""

from tensorlogic.planning.result import Plan
from tensorlogic.report.views import ShardingView


def sharding_of(plan: Plan) -> ShardingView | None:
    return plan._sharding
