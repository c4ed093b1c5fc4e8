"""What each runtime makes of a placement, by arithmetic and by brute force."""

import json
from itertools import pairwise

import numpy as np
import pytest
from reference import Case

import tensorlogic as tl

RUNTIMES = ["dataflow", "workers", "stages", "eager", "compiled"]
US = 1_000
STAGE = 250 * US


def cards(count=2, memory="unlimited", **keys):
    """A byte takes a nanosecond on the link."""
    device = {"type": "gpu", "count": count, "memory": memory, "flops": 1e9, "bandwidth": 1e9}
    return {"device": [device | keys], "link": [{"between": ["gpu", "gpu"], "bandwidth": 1e9}]}


def chain(costs, nbytes=0):
    count = len(costs)
    return tl.Graph.from_edges(
        range(count - 1), range(1, count), cost=costs, nbytes=[nbytes] * count
    )


def layers(count, width=8192, batch=64):
    g = tl.Graph()
    x = g.input("x", (batch, width), "float16")
    for i in range(count):
        x = g.einsum("bi,ij->bj", x, g.weight(f"w{i}", (width, width), "float16"))
    g.output(x)
    return g


def test_a_stage_waits_for_all_its_inputs_and_hands_over_at_its_end():
    # Node 2 needs only node 0, and node 3 only node 1.
    g = tl.Graph.from_edges([0, 1], [2, 3], cost=[10, 20, 1, 2], nbytes=[3, 4, 0, 0])
    plan = tl.evaluate(g, cards(), [0, 0, 1, 1], runtime="stages")
    assert plan.start_ns.tolist() == [STAGE, STAGE + 10, 2 * STAGE + 37, 2 * STAGE + 38]
    assert [(s.nodes, str(*s.devices)) for s in plan.stages()] == [
        ([0, 1], "gpu:0"),
        ([2, 3], "gpu:1"),
    ]
    assert plan.period_ns == STAGE + 30 + 7


@pytest.mark.parametrize(("work", "stages"), [(10 * US, 1), (5_000 * US, 4)])
def test_branches_get_stages_only_if_they_are_worth_them(work, stages):
    fork = tl.Graph.from_edges([0, 0, 1, 2], [1, 2, 3, 3], cost=[2 * STAGE, work, work, 1])
    plan = tl.plan(fork, cards(), runtime="stages")
    assert len(plan.stages()) == stages
    assert plan.latency_ns == (3 * STAGE + 2 * work if stages == 1 else 5 * STAGE + work) + 1


@pytest.mark.parametrize(
    ("keys", "latency", "period"),
    [
        ({}, 300 * US + 7, 300 * US),
        ({"dispatch": "2 ns"}, 72, 70),
        ({"type": "cpu"}, 300 * US + 70, 300 * US + 70),
    ],
)
def test_small_eager_kernels_wait_for_the_host(keys, latency, period):
    devices = {"device": cards(1, **keys)["device"]}
    plan = tl.plan(chain([7] * 10), devices, runtime="eager")
    assert (plan.latency_ns, plan.period_ns, plan.gap) == (latency, period, 0)
    assert tl.plan(chain([7] * 10), devices, runtime="compiled").latency_ns == 70


def test_a_copy_holds_up_both_ends_in_program_order():
    g = tl.Graph.from_edges([0], [1], num_nodes=3, cost=[10, 10, 10], nbytes=[100, 0, 0])
    starts = [
        tl.evaluate(g, cards(), [0, 1, 0], runtime=r).start_ns.tolist() for r in RUNTIMES[::4]
    ]
    assert starts == [[0, 110, 10], [0, 110, 110]]


def test_compiled_fuses_elementwise_work():
    g = tl.Graph()
    g.output(g.unary("exp", g.unary("relu", g.unary("abs", g.input("x", (1000,))))))
    plan = tl.plan(g, {"device": cards(1, launch="5 us")["device"]}, runtime="compiled")
    assert plan.latency_ns == 2 * 4000 + 1 * US


@pytest.mark.parametrize("runtime", RUNTIMES[2:])
def test_a_link_carries_one_transfer_at_a_time(runtime):
    g = tl.Graph()
    made = g.task(outputs=[10**8] * 16, cost={"gpu:0": 1}).outputs
    g.task(inputs=made, cost={"gpu:1": 1})
    plan = tl.plan(g, cards(overlaps_transfers=True), runtime=runtime)
    assert 16 * 10**8 <= plan.period_ns <= plan.latency_ns < 16.1 * 10**8


def test_stages_count_batches_in_flight_and_each_copy_of_a_weight():
    g = tl.Graph()
    w, x = g.weight("w", (250,)), []
    for uses_it in (True, False, True):
        x = g.task(inputs=[*x, *[w] * uses_it], outputs=[10], cost=1).outputs
    plan = tl.evaluate(g, cards(), [0, 1, 0], runtime="stages")
    # Each device holds what it gives and what it takes for three batches. The last result is freed.
    assert plan.peak_bytes.tolist() == [2 * 1000 + 3 * 20 + 10, 3 * 20]


def test_a_producer_waits_for_room_and_arenas_hold_on_the_timeline():
    def plan_for(memory):
        g = tl.Graph()
        for _ in range(6):
            g.task(inputs=g.task(outputs=[100], cost=1).outputs, cost=1000)
        return tl.evaluate(g, cards(memory=memory), [0, 1] * 6, runtime="dataflow")

    free, tight = plan_for(600), plan_for(250)
    assert free.start_ns[::2].tolist() == [0, 1, 2, 3, 4, 5]
    assert tight.start_ns[::2].tolist() == [0, 1, 1101, 2101, 3101, 4101]
    assert (tight.fits, tight.latency_ns) == (True, free.latency_ns)
    assert [[a.arena_bytes for a in p.arenas()] for p in (free, tight)] == [[600, 600], [200, 200]]


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("strategy", ["latency", "throughput"])
def test_plans_hold_beside_every_assignment(runtime, strategy, tmp_path):
    for seed in range(25):
        case = Case.random(seed, nodes=(2, 5))
        given = {"constraints": case.constraints(), "runtime": runtime}
        graph, cluster = case.graph(), case.cluster()
        rivals = [
            tl.evaluate(graph, cluster, on, objective=strategy, **given)
            for on in case.assignments()
        ]
        least = min((rival.value for rival in rivals if rival.fits), default=None)
        if least is None:
            continue
        plan = tl.plan(graph, cluster, strategy, contiguous=False, effort=0.1, **given)
        assert plan.lower_bound <= min(least, plan.value)
        assert runtime in RUNTIMES[:3] or plan.value == least
        assert runtime in ("dataflow", "workers") or plan.period_ns <= plan.latency_ns
        assert sorted(node for stage in plan.stages() for node in stage.nodes) == list(case.nodes)
        again = tl.evaluate(
            graph, cluster, plan.assignment, order=plan.order, objective=strategy, **given
        )
        plan.save(tmp_path / "plan.json")
        opened = tl.Plan.load(tmp_path / "plan.json", graph)
        assert (again.value, opened.value, opened.runtime) == (plan.value, plan.value, runtime)
        assert len(plan.arenas()) == len(cluster.devices)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_max_stages_is_kept_or_the_error_says_what_would_do(runtime):
    plan = tl.plan(chain([10**7] * 12), cards(6), "throughput", runtime=runtime, max_stages=3)
    assert [len(stage.nodes) for stage in plan.stages()] == [4, 4, 4]
    pins = tl.Constraints(pins={0: "gpu:0", 1: "gpu:1", 2: "gpu:0"})
    with pytest.raises(tl.DoesNotFitError, match=r"at most 2 stages .* max_stages=3"):
        tl.plan(chain([5] * 4), cards(), constraints=pins, runtime=runtime, max_stages=2)
    with pytest.raises(tl.DoesNotFitError, match=r"at most 1 stage .* max_stages=2"):
        tl.plan(layers(160), "4xT4", runtime=runtime, max_stages=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "onnx"}, "dataflow, workers, stages, eager, compiled"),
        ({"max_stages": 0}, "1 or more"),
        ({"max_stages": 1.5}, "whole number"),
    ],
)
def test_a_bad_runtime_or_limit_is_named(options, message):
    with pytest.raises(tl.PlacementError, match=message):
        tl.plan(chain([1, 1]), 2, **options)


def test_only_an_order_that_the_default_runtime_cannot_follow_falls_back(tmp_path):
    tl.Graph.from_edges([0, 0], [1, 2], cost=[1, 1, 1]).save(tmp_path / "g.json")
    stored = json.loads((tmp_path / "g.json").read_bytes())
    stored["setting"]["execution"] = {"runtime": "eager"}
    (tmp_path / "g.json").write_text(json.dumps(stored))
    g = tl.load(tmp_path / "g.json")
    assert tl.evaluate(g, 1, [0] * 3, order=[0, 1, 2]).runtime == "eager"
    with pytest.raises(tl.InvalidPlanError, match="program order"):
        tl.evaluate(g, 1, [0] * 3, order=[0, 2, 1])
    assert tl.evaluate(g, 1, [0] * 3, order=[0, 2, 1], runtime="dataflow").latency_ns == 3


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("count", "shares"),
    # A layer takes 1/120 of a card. 112 fit one, but only at the brim.
    [(40, [40]), (112, [56, 56]), (160, [80, 80]), (270, [90, 90, 90])],
)
def test_a_near_tie_goes_to_few_cards_with_equal_room(runtime, count, shares):
    plan = tl.plan(layers(count), "4xT4", runtime=runtime)
    stages = plan.stages()
    assert [stage.devices[0].id for stage in stages] == list(range(len(shares)))
    assert np.abs(np.subtract([len(stage.nodes) for stage in stages], shares)).max() <= 2
    assert plan.time_source == "inferred"


def test_given_times_win_however_narrowly():
    g = tl.Graph.from_edges([], [], cost=[1000, 1])
    plan = tl.plan(g, "2xT4")
    assert (plan.value, plan.time_source, plan.time_error) == (1000, "given", 0)
    assert "Splitting pays" in plan.summary()


def test_a_plan_for_one_device_is_not_compared_with_itself():
    summary = tl.plan(layers(8), "T4").summary()
    assert not [word for word in ("Splitting", "single device", "replicas") if word in summary]


def test_a_gain_within_the_error_is_not_said_to_pay():
    g = tl.Graph()
    for name, width in (("a", 4096), ("b", 1024)):
        x = g.input(name, (4096, width))
        g.output(g.einsum("bi,ij->bj", x, g.weight(f"w{name}", (width, width))))
    plan = tl.plan(g, "2xT4")
    assert len(plan.devices()) == 2
    # The smaller product has a sixteenth of the larger's work.
    assert "may not pay: it is 1.06x faster" in plan.summary()


def test_one_device_is_ruled_out_only_if_no_order_fits_it():
    g = tl.Graph()
    for made in [g.task(outputs=[100]) for _ in range(4)]:
        g.task(inputs=made.outputs, outputs=[1])
    assert "best single device" in tl.plan(g, cards(memory=150)).summary()
    assert "No single device can hold" in tl.plan(g, cards(memory=250), runtime="eager").summary()


def test_the_command_takes_the_flags(cli):
    layers(4).save("g.json")
    flags = ["--strategy", "throughput", "--runtime", "stages", "--max-stages", "2", "--json"]
    stored = json.loads(cli("plan", "g.json", "--devices", "4xT4", *flags).stdout)
    assert stored["runtime"] == "stages"
    assert sum(a != b for a, b in pairwise(stored["assignment"])) == 1
