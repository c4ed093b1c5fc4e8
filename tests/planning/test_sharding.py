"""Sharded plans of einsum graphs, beside arithmetic and NumPy."""

import json
import pickle
import random

import numpy as np
import pytest
from click.testing import CliRunner
from onnx_models import mlp
from random_jobs import random_einsums

import tensorlogic as tl
from tensorlogic.cli import main


def cards(speeds=(1, 1), latency="10 us", memory="1 GiB"):
    devices = [
        {"type": "gpu", "memory": memory, "flops": 1e12 * x, "bandwidth": 1e11 * x, "launch": 0}
        for x in speeds
    ]
    link = {"between": ["gpu", "gpu"], "bandwidth": "10 GB/s", "latency": latency}
    return {"device": devices, "link": [link]}


def two_products(rows=1):
    g = tl.Graph()
    h = g.einsum("bi,ij->bj", g.input("x", (rows, 1000)), g.weight("a", (1000, 4000)), name="h")
    g.output(g.einsum("bj,jk->bk", g.unary("relu", h), g.weight("b", (4000, 1000)), name="y"))
    return g


@pytest.mark.parametrize(
    ("rows", "devices", "latency_ns", "kinds"),
    [
        # Each product streams its half of a weight; a ring takes two steps of half the result.
        (1, cards(), 80_120 + 160 + 80_120 + 2 * 10_200, ["all_reduce"]),
        (1, cards([1] * 4), 40_080 + 80 + 40_080 + 6 * 10_100, ["all_reduce"]),
        (1, cards(latency="100 us"), 160_200 + 320 + 160_200, []),
        (1000, cards(), 8_160_000 + 210_000, ["all_gather"]),
        # With room for no whole weight beside the activations.
        (1000, cards(memory=41_000_000), 8_160_000 + 420_000, ["all_reduce"]),
        (1, cards([3, 1]), 40_080 + 80 + 40_080 + 2 * 10_200, ["all_reduce"]),
    ],
)
def test_two_products_take_what_arithmetic_says(rows, devices, latency_ns, kinds):
    plan = tl.plan(two_products(rows), devices, shard=True)
    assert (plan.latency_ns, [c.kind for c in plan.collectives()]) == (latency_ns, kinds)
    assert plan.fits
    assert ("Do not shard" in plan.summary()) == (not kinds)


def test_a_sharded_plan_names_its_groups_and_collectives(tmp_path):
    plan = tl.plan(two_products(), cards(), shard=True)
    both = list(plan.cluster.devices)
    assert plan.group_of("h") == plan.devices() == plan.stages()[0].devices == both
    [collective] = plan.collectives()
    assert (collective.tensor.name, collective.devices, collective.nbytes) == ("y", both, 4000)
    assert "h, y cut by 'j', 2000/2000" in plan.summary()
    plan.write_report(tmp_path / "page.html")
    plan.write_trace(tmp_path / "trace.json")
    assert "all_reduce of y" in (tmp_path / "page.html").read_text()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["tid"] for event in events if event["name"] == "all_reduce"] == [1, 2]
    assert pickle.loads(pickle.dumps(plan)).summary() == plan.summary()
    with pytest.raises(tl.PlacementError, match="no arenas"):
        plan.arenas()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[1,2]", "[1,3]"),
        ("[1,2]", "[2,1]"),
        ('"factor":1', '"factor":9'),
        ('"devices":[0,1]', '"devices":[0,0]'),
        ('"end":3', '"end":2'),
    ],
)
def test_an_edited_sharding_is_refused(tmp_path, old, new):
    tl.plan(two_products(), cards(), shard=True).save(path := tmp_path / "plan.json")
    head, tail = path.read_text().split('"sharding"')
    assert old in tail
    path.write_text(f'{head}"sharding"{tail.replace(old, new, 1)}')
    with pytest.raises(tl.InvalidPlanError):
        tl.Plan.load(path, two_products())


def test_a_pin_keeps_its_node_from_being_shared():
    rules = tl.Constraints(pins={"*": ["gpu:1", "gpu:2"]})
    plan = tl.plan(two_products(), cards([1] * 3), shard=True, constraints=rules)
    assert [device.id for device in plan.group_of("y")] == [1, 2]


@pytest.mark.parametrize("seed", range(150))
def test_slices_give_what_the_whole_graph_does(seed):
    rng = random.Random(seed)
    graph, size = random_einsums(rng, rng.randint(1, 9))
    devices = cards([10 ** rng.uniform(-5, -4.6) for _ in range(rng.randint(2, 4))], "0 us")
    devices["link"][0]["bandwidth"] = 10 ** rng.uniform(6.5, 9)
    graph = tl.fuse_all(graph)[0] if seed % 5 == 0 else graph
    strategy, runtime = rng.choice(["latency", "throughput"]), rng.choice(["dataflow", "compiled"])
    plan = tl.plan(graph, devices, strategy, shard=True, runtime=runtime)
    whole = tl.plan(graph, devices, strategy, runtime=runtime)
    assert plan.lower_bound <= plan.value <= whole.value
    plan.check()
    names = [graph.tensor(source.index).name for source in graph._native.sources()]
    values = {
        n: np.random.default_rng(at).normal(size=(size, size)) / 3 for at, n in enumerate(names)
    }
    [got], [right] = tl.run(plan, values).values(), tl.run(graph, values).values()
    np.testing.assert_allclose(got, right, atol=1e-4 * abs(right).max() + 1e-6)


def test_a_graph_that_is_too_wide_gets_a_good_plan_and_says_so():
    rng, g = random.Random(0), tl.Graph()
    made = [g.input("x", (600, 600))]
    for _ in range(300):
        made.append(g.einsum("ij,jk->ik", made[-1], rng.choice(made)))
    g.output(made[-1])
    plan = tl.plan(g, cards(), shard=True)
    assert plan.latency_ns < 0.8 * tl.plan(g, cards()).latency_ns
    assert (plan.stopped, "too wide" in plan.summary()) == ("budget", True)


def test_a_graph_with_nothing_to_divide_keeps_its_proof():
    plan = tl.plan(tl.Graph.from_edges([0, 0], [1, 2], cost=[5, 10, 20]), 2, shard=True)
    assert (plan.value, plan.stopped) == (25, "proved")


def test_what_cannot_be_sharded_is_refused(tmp_path):
    (tmp_path / "m.onnx").write_bytes(mlp().SerializeToString())
    result = CliRunner().invoke(
        main, ["plan", str(tmp_path / "m.onnx"), "--dim", "batch=1", "--devices", "2xT4", "--shard"]
    )
    assert (result.exit_code, "ONNX Runtime has no collectives" in result.output) == (2, True)
    with pytest.raises(tl.PlacementError, match="latency and throughput"):
        tl.plan(two_products(), cards(), "min-transfer", shard=True)


def wide_layers(width, batch, layers, expansion):
    g = tl.Graph()
    x = g.input("x", (batch, width), "float16")
    for at in range(layers):
        up = g.weight(f"up{at}", (width, expansion * width), "float16")
        down = g.weight(f"down{at}", (expansion * width, width), "float16")
        x = g.einsum("bj,jk->bk", g.unary("relu", g.einsum("bi,ij->bj", x, up)), down)
    g.output(x)
    return g


def test_the_period_is_no_shorter_than_the_time_that_traffic_holds_the_bus():
    # A byte takes a nanosecond, and an all-reduce between two cards moves its tensor's size.
    card = {"type": "gpu", "count": 4, "memory": "2.4 GiB", "flops": 1e15, "bandwidth": 1e13}
    link = {"between": ["gpu", "gpu"], "bandwidth": 1e9, "bus": 0}
    g, devices = wide_layers(8192, 1024, 2, 16), {"device": [card], "link": [link]}

    plan = tl.plan(g, devices, "throughput", shard=True, runtime="compiled")

    reduced = sum(c.nbytes for c in plan.collectives() if c.kind == "all_reduce")
    assert plan.period_ns >= reduced + sum(sent.tensor.nbytes for sent in plan.transfers()) > 0


def test_a_sharded_group_can_have_replicas(tmp_path):
    # The one weight needs two cards, and more than two only add traffic.
    g = tl.Graph()
    g.output(g.einsum("bi,ij->bj", g.input("x", (64, 256)), g.weight("w", (256, 1024))))
    card = {"type": "gpu", "memory": "1 MiB", "flops": 1e9, "bandwidth": 1e13}
    link = {"between": ["gpu", "gpu"], "bandwidth": 1e7}
    pair, six = ({"device": [card | {"count": count}], "link": [link]} for count in (2, 6))
    one = tl.plan(g, pair, "throughput", shard=True)

    plan = tl.plan(g, six, "throughput", shard=True, replicate=True)

    assert plan.period_ns == -(-one.period_ns // 3)
    assert plan.peak_bytes.tolist() == 3 * one.peak_bytes.tolist()
    assert [len(c.devices) for c in plan.collectives()] == [2]
    assert "Tensor parallel size 2, data parallel size 3" in " ".join(plan.summary().split())
    plan.save(tmp_path / "plan.json")
    opened = tl.Plan.load(tmp_path / "plan.json", g)
    assert (opened.period_ns, opened.stages()) == (plan.period_ns, plan.stages())
    x, w = np.random.default_rng(0).random((64, 256), "f"), np.ones((256, 1024), "f")
    [result] = tl.run(plan, {"x": x, "w": w}).values()
    np.testing.assert_allclose(result, x @ w, rtol=1e-4)
    plan.write_report(tmp_path / "plan.html")


@pytest.mark.parametrize(
    ("sizes", "fewer", "more", "strategy", "options"),
    [
        ((16384, 64, 3, 4), "3x4xT4", "3x4xT4+cpu", "latency", {"shard": True}),
        ((16384, 64, 2, 4), "2x4xH100", "3x4xH100", "throughput", {"shard": True}),
        ((8192, 256, 4, 4), "4xA10G", "6xA10G", "throughput", {"shard": True}),
        ((2048, 1, 3, 1), "3x4xT4", "3x4xT4+cpu", "throughput", {"replicate": True}),
        (
            (16384, 64, 4, 4),
            "2x4xT4",
            "2x4xT4+L4",
            "throughput",
            {"shard": True, "replicate": True},
        ),
    ],
)
@pytest.mark.parametrize("runtime", ["eager", "compiled"])
def test_more_devices_never_give_a_worse_plan(sizes, fewer, more, strategy, options, runtime):
    before, after = (
        tl.plan(wide_layers(*sizes), devices, strategy, runtime=runtime, **options).value
        for devices in (fewer, more)
    )
    assert after <= 1.02 * before
