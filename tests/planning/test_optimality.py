"""Plans and bounds against brute force."""

import random
from functools import cache
from itertools import product

import pytest
from reference import Case

import tensorlogic as tl

SEEDS = range(100)


@cache
def feasible(seed):
    return Case.random(seed).feasible()


def plan_or_none(case, strategy, exists, **options):
    """A refusal must be right if it claims a proof."""
    try:
        plan = case.plan(strategy, **options)
    except tl.PlacementError as error:
        assert not exists or "not proved" in str(error), error  # noqa: PT017
        return None
    assert case.fits(plan.assignment.tolist(), plan.order.tolist())
    assert case.allows(plan.assignment)
    return plan


def test_every_figure_of_a_scored_placement_follows_the_cost_model():
    for seed in SEEDS:
        case, rng = Case.random(seed, constraints=False), random.Random(seed)
        on, order = rng.choice(list(case.assignments())), rng.choice(list(case.orders()))
        plan = tl.evaluate(case.graph(), case.cluster(), on, order=order, runtime="dataflow")
        if not any(case.memory):
            assert plan.latency_ns == plan.value == case.latency(on, order)
            assert plan.peak_bytes.tolist() == case.peaks(on, order)
        # Where memory binds, a producer waits for room, and may fill all that there is.
        assert plan.latency_ns >= case.latency(on, order)
        assert (plan.peak_bytes >= case.peaks(on, order)).all()
        assert plan.period_ns == case.period(on)
        assert plan.transfer_bytes == case.volume(on)
        assert plan.fits == case.fits(on, order)
        assert (
            len(plan.transfers()) == tl.count_transfers(plan.graph, on) == len(case.transfers(on))
        )


@pytest.mark.parametrize("effort", [0, 1])
def test_latency_is_bounded_from_below_and_optimal_after_a_search(effort):
    for seed in SEEDS:
        case = Case.random(seed, nodes=(2, 5))
        schedules = product(case.assignments(), list(case.orders()))
        best = min((case.latency(*s) for s in schedules if case.fits(*s)), default=None)
        if plan := plan_or_none(case, "latency", best is not None, effort=effort):
            assert plan.lower_bound <= best <= plan.value, seed
            assert plan.value == best or not effort or any(case.memory), seed


@pytest.mark.parametrize(("contiguous", "effort"), list(product([True, False], [0, 1])))
def test_the_period_is_bounded_from_below_and_optimal_after_a_search(contiguous, effort):
    for seed in SEEDS:
        case = Case.random(seed)
        allowed = [on for on in feasible(seed) if not contiguous or case.is_pipeline(on)]
        best = min(map(case.period, allowed), default=None)
        options = {"contiguous": contiguous, "effort": effort}
        if plan := plan_or_none(case, "throughput", best is not None, **options):
            assert plan.lower_bound <= best <= plan.value, seed
            assert plan.value == best or not effort or any(case.memory), seed


@pytest.mark.parametrize("imbalance", [None, 0.03, 0.5])
def test_min_transfer_is_optimal_on_small_graphs(imbalance):
    for seed in SEEDS:
        case = Case.random(seed, nodes=(2, 7), memory=False, equal=True)
        cap = total = sum(times[0] for times in case.cost)
        if imbalance is not None:
            greedy = max(case.busy(case.plan("cost-based").assignment))
            cap = max(greedy, (1 + imbalance) * -(-total // len(case.devices)))
        best = min(case.volume(on) for on in case.assignments() if max(case.busy(on)) <= cap)
        plan = case.plan("min-transfer", imbalance=imbalance)
        assert plan.lower_bound == plan.value == best, seed
        assert max(case.busy(plan.assignment)) <= cap


def test_min_transfer_keeps_memory_limits_optimally():
    for seed in SEEDS:
        case = Case.random(seed)
        best = min(map(case.volume, feasible(seed)), default=None)
        if plan := plan_or_none(case, "min-transfer", best is not None, imbalance=None):
            assert plan.lower_bound <= best == plan.value, seed


def test_two_devices_without_a_cap_get_a_minimum_cut():
    for seed in range(10):
        case = Case.random(seed, nodes=(13, 13), devices=(2, 2), memory=False, constraints=False)
        case.pins = {0: [0], 1: [0], 11: [1], 12: [1]}
        plan = case.plan("min-transfer", imbalance=None, effort=0)
        assert plan.value == plan.lower_bound == min(map(case.volume, case.assignments()))


def test_no_single_move_improves_a_large_min_transfer_plan():
    for seed in range(5):
        case = Case.random(seed, (80, 120), (3, 5), memory=False, constraints=False, equal=True)
        plan = case.plan("min-transfer", imbalance=0.2, effort=0.05)
        cap = 1.2 * -(-sum(times[0] for times in case.cost) // len(case.devices))
        for node, device in product(case.nodes, case.devices):
            on = plan.assignment.tolist()
            on[node] = device
            assert case.volume(on) >= plan.value or max(case.busy(on)) > cap


def test_latency_is_never_worse_than_heft_or_one_device():
    for seed in range(60):
        case = Case.random(seed, nodes=(10, 60), devices=(2, 5), memory=False, constraints=False)
        case.cost = [[time + 1 for time in times] for times in case.cost]
        alone = min(sum(times) for times in zip(*case.cost, strict=True))
        assert case.plan("latency", effort=0).value <= min(case.heft(), alone), seed


def test_latency_finds_a_plan_whenever_a_pipeline_fits():
    pipelines = 0
    for seed in range(80):
        case = Case.random(seed, nodes=(15, 30), devices=(3, 4), memory=False)
        case.memory = [sum(case.resident) // len(case.devices) + 38] * len(case.devices)
        if plan_or_none(case, "throughput", False, effort=0.02):
            pipelines += 1
            assert case.plan("latency", effort=0.02).fits
    assert pipelines > 20


def test_a_free_placement_is_never_worse_than_a_pipeline():
    for seed in range(20):
        case = Case.random(seed, nodes=(15, 30), devices=(2, 4), memory=False)
        periods = [case.plan("throughput", contiguous=c, effort=0.02).value for c in (False, True)]
        assert periods[0] <= periods[1], seed
