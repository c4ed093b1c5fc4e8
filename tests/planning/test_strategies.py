import json
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import Case

import tensorlogic as tl

BARE = ["cpu:0", "gpu:0"]
SEARCHES = [
    {"strategy": "latency"},
    {"strategy": "throughput"},
    {"strategy": "throughput", "contiguous": False},
    {"strategy": "min-transfer"},
]


def letters(plan):
    return "".join(plan.cluster.devices[i].type[0].upper() for i in plan.assignment)


def layers(count, weight_mib=0):
    g = tl.Graph()
    x = [g.input("x", (256,))]
    for i in range(count):
        w = g.weight(f"w{i}", (weight_mib * 2**20,), "uint8")
        x = g.task(f"layer{i}", inputs=[*x, w], outputs=[1024], cost=10**6).outputs
    return g


@pytest.mark.parametrize(
    ("strategy", "devices", "transfers", "nbytes"),
    [("single", "CCCCC", 0, 0), ("round-robin", "CGCGC", 3, 192), ("cost-based", "CGGGG", 1, 64)],
)
def test_the_simple_strategies_follow_their_rules(diamond, strategy, devices, transfers, nbytes):
    plan = tl.plan(diamond, BARE, strategy)
    assert (letters(plan), len(plan.transfers()), plan.transfer_bytes) == (
        devices,
        transfers,
        nbytes,
    )


def test_min_transfer_moves_the_least_within_its_cap_and_pins(diamond):
    assert tl.plan(diamond, BARE, tl.PlacementStrategy.MIN_TRANSFER).value == 64
    pins = tl.Constraints(pins={"a": "cpu", "b": "cpu", 1: "gpu", 4: "gpu"})
    plan = tl.plan(diamond, BARE, "min-transfer", constraints=pins, imbalance=None)
    assert (letters(plan), plan.value) == ("CGGGG", 64)


def test_a_custom_strategy_is_obeyed_or_refused(diamond):
    assert letters(tl.plan(diamond, BARE, lambda g, node, devices: devices[node > 2])) == "CCCGG"
    for answer in (None, tl.Device.gpu(7)):
        with pytest.raises(tl.PlacementError, match="one of the devices offered"):
            tl.plan(diamond, BARE, lambda *_, answer=answer: answer)


def test_tensors_live_with_their_producer_their_first_reader_or_their_pin(diamond):
    plan = tl.evaluate(diamond, BARE, [1, 0, 0, 0, 0])
    assert plan.device_of(diamond.tensor("t")) == plan.device_of("a") == tl.Device.gpu()
    pins = tl.Constraints(pins={"a": "cpu"})
    plan = tl.evaluate(diamond, BARE, [1] * 5, constraints=pins)
    assert plan.devices() == [tl.Device.cpu(), tl.Device.gpu()]
    assert [(t.name, str(a), str(b)) for t, a, b in plan.transfers()] == [("a", "cpu:0", "gpu:0")]
    assert tl.count_transfers(diamond, [1] * 5, inputs=0) == 2


def test_a_weight_is_resident_wherever_it_is_read_and_never_sent():
    g = tl.Graph()
    w = g.weight("w", (100,), "uint8")
    g.task(inputs=[w]), g.task(inputs=[w]), g.task(inputs=[w])
    plan = tl.evaluate(g, 3, [0, 0, 1])
    assert (plan.peak_bytes.tolist(), plan.transfers()) == ([100, 100, 0], [])


def test_a_type_missing_from_a_cost_cannot_run_the_node():
    g = tl.Graph()
    g.task(cost={"gpu": 100}), g.task(cost={"gpu": 100})
    for strategy in tl.PlacementStrategy:
        assert letters(tl.plan(g, BARE, strategy)) == "GG"


def test_unequal_devices_take_shares_in_proportion_to_speed():
    ids = np.arange(399)
    g = tl.Graph.from_edges(ids, ids + 1, cost=np.tile([1, 3], (400, 1)), nbytes=[1] * 400)
    for strategy in ("min-transfer", "throughput"):
        assert np.bincount(tl.plan(g, 2, strategy).assignment)[0] == pytest.approx(300, abs=10)


@pytest.mark.parametrize("options", SEARCHES)
def test_a_model_too_large_for_one_device_is_split(options):
    plan = tl.plan(layers(36, 1024), "3xT4", **options)
    assert plan.fits
    assert max(plan.peak_bytes) <= 13.56 * 2**30
    assert "No single device can hold" in plan.summary()


@pytest.mark.parametrize("strategy", list(tl.PlacementStrategy))
def test_a_model_that_does_not_fit_names_the_device_the_bytes_and_the_holders(strategy):
    with pytest.raises(tl.DoesNotFitError) as caught:
        tl.plan(layers(2, 8 * 1024), "T4", strategy)
    over = 16 * 2**30 + 3 * 1024 - round(13.56 * 2**30)
    for part in ("gpu:0", f"{over} bytes", "w0", "No plan can fit"):
        assert part in str(caught.value).replace(",", "")
    assert tl.evaluate(layers(2, 8 * 1024), "T4", [0, 0]).fits is False


def test_nothing_claims_to_fit_while_a_size_is_unknown():
    g = tl.Graph()
    g.task("find", outputs=[None])
    plan = tl.plan(g, "T4")
    assert (plan.fits, plan.unknown) == (None, ["find"])
    assert "at least" in plan.summary()


def test_the_summary_says_whether_splitting_pays():
    assert "Splitting does not pay: gpu:0 alone" in tl.plan(layers(8), "2xT4").summary()
    assert "2 whole replicas" in tl.plan(layers(8), "2xT4", "throughput").summary()
    fork = tl.Graph.from_edges([], [], cost=[5, 5])
    assert "Splitting pays: 2.00x" in tl.plan(fork, 2).summary()
    assert "bare" in tl.plan(fork, 2).summary()


@pytest.mark.parametrize("options", SEARCHES)
def test_the_plan_does_not_depend_on_the_threads(options):
    case = Case.random(1, nodes=(150, 150), devices=(4, 4), memory=False)
    with ThreadPoolExecutor(3) as pool:
        plans = pool.map(lambda n: case.plan(threads=n, effort=0.1, **options), (1, 2, 5))
    assert len({pickle.dumps(plan) for plan in plans}) == 1


INTERRUPTED = """
import signal, numpy as np, tensorlogic as tl
# A job that a shell started in the background inherits a SIGINT that is ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
rng, dst = np.random.default_rng(0), np.repeat(np.arange(50, 3000), 2)
sizes = rng.integers(1, 10**5, (2, 3000))
g = tl.Graph.from_edges(dst - rng.integers(1, 50, len(dst)), dst, cost=sizes[0], nbytes=sizes[1])
try:
    tl.plan(g, "4xT4", effort=1e6, progress=lambda phase: print(phase, flush=True), **{})
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize("options", SEARCHES)
def test_ctrl_c_ends_a_search_that_would_run_for_days(options):
    command = [sys.executable, "-c", INTERRUPTED.format(options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0].endswith("stopped\n")
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": []}, "1 to 1024 devices"),
        ({"devices": ["gpu:0", "cuda:0"]}, "gpu:0 is listed 2 times"),
        ({"strategy": "fastest"}, "Use one of"),
        ({"effort": float("nan")}, "effort"),
        ({"imbalance": -1}, "imbalance"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_options_are_named(diamond, options, message):
    with pytest.raises(tl.PlacementError, match=message):
        tl.plan(diamond, **{"devices": 2, **options})


@pytest.mark.parametrize(
    ("assignment", "order", "message"),
    [
        ([0] * 4, None, "4 entries"),
        ([0, 0, 0, 0, 2], None, "device 2"),
        ([0, 0, 0, 0, -1], None, "-1"),
        ([0] * 5, [0, 1, 1, 3, 4], "'u' twice"),
        ([0] * 5, [0, 1, 3, 2, 4], "'w' before 'v'"),
    ],
)
def test_a_bad_placement_is_named(diamond, assignment, order, message):
    with pytest.raises(tl.TensorLogicError, match=message):
        tl.evaluate(diamond, 2, assignment, order=order)


def test_a_workload_brings_its_devices_and_groups(tmp_path):
    common = {"fpgaLatency": 2, "cpuLatency": 50, "size": 6, "supportedOnFpga": 1}
    nodes = [
        {"id": 10 * i, "isBackwardNode": i > 1, "colorClass": min(i, 3 - i), **common}
        for i in range(4)
    ]
    edges = [{"sourceId": 10 * i, "destId": 10 * i + 10, "cost": 0.5} for i in range(3)]
    workload = {"maxFPGAs": 2, "maxCPUs": 1, "maxSizePerFPGA": 12, "nodes": nodes, "edges": edges}
    (tmp_path / "w.json").write_text(json.dumps(workload))
    graph, cluster, constraints = tl.load_workload(tmp_path / "w.json")
    plan = tl.plan(graph, cluster, "throughput", constraints=constraints)
    assert [str(device) for device in cluster.devices] == ["gpu:0", "gpu:1", "cpu:0"]
    # Two nodes each, one tensor sent and one received.
    assert (plan.assignment.tolist(), plan.value, plan.gap) == ([0, 1, 1, 0], 5_000_000, 0)


def test_a_weight_that_is_only_an_output_takes_memory_as_in_the_analysis():
    g = tl.Graph()
    g.output(g.weight("table", (25,)), *g.task(outputs=[8]).outputs)
    assert tl.plan(g, 1).peak_bytes.tolist() == [tl.analyze_memory(g).peak_bytes] == [108]


def test_a_search_says_why_it_stopped():
    # Two of these tasks share a device and take 21, and no quick bound sees that.
    three = tl.Graph.from_edges([], [], cost=[10, 11, 12])
    assert tl.plan(three, 2).stopped == "proved"
    assert tl.plan(three, 2, effort=0).stopped == "budget"
    assert tl.plan(three, 2, "single").stopped == "stalled"
    assert tl.evaluate(three, 1, [0, 0, 0]).stopped == "proved"


def test_an_error_says_whether_it_is_proved_that_nothing_fits():
    g = tl.Graph()
    g.task(resident_bytes=6), g.task(resident_bytes=6)
    card = {"preset": "T4", "memory": 10}
    for count, strategy, stopped in [(1, "latency", "proved"), (2, "single", "stalled")]:
        with pytest.raises(tl.DoesNotFitError) as caught:
            tl.plan(g, {"device": [card | {"count": count}]}, strategy)
        again = pickle.loads(pickle.dumps(caught.value))
        assert (again.stopped, str(again)) == (stopped, str(caught.value))
