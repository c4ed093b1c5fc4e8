"""Stages with copies: planned beside arithmetic, and run."""

import json

import numpy as np
import onnx
import onnx_models as models
import pytest

import tensorlogic as tl


def chain(costs, weight=0):
    g, x = tl.Graph(), []
    for at, cost in enumerate(costs):
        w = g.weight(f"w{at}", [weight], "uint8")
        x = g.task(f"n{at}", inputs=[*x, w], outputs=[0], cost=cost).outputs
    return g


def cards(count, memory="unlimited"):
    card = {"type": "gpu", "count": count, "memory": memory, "flops": 1e9, "bandwidth": 1e9}
    link = {"between": ["gpu", "gpu"], "bandwidth": 1e9, "latency": 0}
    return {"device": [card | {"launch": 0}], "link": [link]}


@pytest.mark.parametrize(
    ("costs", "devices", "period", "copies"),
    [
        ([100, 1000, 100], cards(3), 400, [3]),
        # No device holds both weights.
        ([300, 100], cards(4, memory=15), 100, [3, 1]),
        ([200, 200], cards(4, memory=15), 100, [2, 2]),
        ([100, 100], cards(2, memory=15), 100, [1, 1]),
        ([100, 100], cards(1), 200, [1]),
    ],
)
def test_the_search_chooses_between_cutting_and_copying(costs, devices, period, copies):
    plan = tl.plan(chain(costs, weight=10), devices, "throughput", replicate=True)
    assert [len(stage.devices) for stage in plan.stages()] == copies
    assert (plan.period_ns, plan.lower_bound, plan.latency_ns) == (period, period, sum(costs))
    assert plan.peak_bytes.tolist() == [10 * len(costs) // len(copies)] * sum(copies)
    assert plan.group_of("n0") == plan.stages()[0].devices


def test_a_pinned_node_has_no_copies():
    rules = tl.Constraints(pins={"n0": "gpu:2"})
    plan = tl.plan(chain([100, 200]), cards(3), "throughput", replicate=True, constraints=rules)
    assert ([d.id for d in plan.group_of("n0")], plan.period_ns) == ([2], 100)


def test_replicas_are_stored_and_checked(tmp_path):
    graph, path = chain([300, 100], weight=10), tmp_path / "plan.json"
    plan = tl.plan(graph, cards(4, memory=15), "throughput", replicate=True)
    plan.save(path)
    plan.write_report(tmp_path / "page.html")
    assert tl.Plan.load(path, graph).summary() == plan.summary()
    stored = json.loads(path.read_text())
    for replicas in ([[0, 1]], [[0, 0, 1]], [[0, 1, 9]], [[0, 1, 2, 3]]):
        path.write_text(json.dumps(stored | {"replicas": replicas}))
        with pytest.raises(tl.InvalidPlanError):
            tl.Plan.load(path, graph)


def test_replicas_are_only_for_throughput():
    with pytest.raises(tl.PlacementError, match="throughput strategy"):
        tl.plan(chain([1]), 2, replicate=True)


def test_the_command_copies_a_model_with_one_heavy_node(cli):
    weight = np.random.default_rng(0).normal(size=(512, 512)).astype("f")
    text = "g (float[512,512] x) => (float[512,512] y) { h = MatMul(x, w)  y = Relu(h) }"
    onnx.save(models.parse(text, {"w": weight}), "m.onnx")
    options = ["--devices", "2xcore", "--strategy", "throughput", "--replicate"]
    cli("plan", "m.onnx", *options, "-o", "plan.json")
    cli("split", "m.onnx", "--plan", "plan.json", "-o", "stages")
    batches = [{"x": np.full((512, 512), at, "f")} for at in range(5)]
    with tl.Pipeline.load("stages") as pipeline:
        for batch, outputs in zip(batches, pipeline.map(batches), strict=True):
            np.testing.assert_allclose(outputs["y"], np.maximum(batch["x"] @ weight, 0), atol=1e-2)
        assert "cpu:0, cpu:1" in pipeline.summary()
