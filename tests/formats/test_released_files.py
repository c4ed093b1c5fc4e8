"""A file of each format and version, as its release wrote it. They are never written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorlogic as tl

V1 = Path(__file__).parents[1] / "released/v1"
# These have the keys that version 1 has gained.
LATER = V1 / "runtimes"
SECOND = V1 / "cost-model-2"
V0_2 = V1 / "0.2.0"


def test_a_graph_opens_whole(tmp_path):
    graph = tl.load(V1 / "graph.json")
    assert [graph.node(i).members for i in range(graph.num_nodes)] == [[0], [1, 2, 3], [4], [5]]
    assert (graph.weight_bytes, graph.tensor("y").shape) == (3 * 4 * 8, (2,))
    graph.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(
        (V1 / "graph.json").read_bytes()
    )


def test_a_plan_opens_with_its_devices_and_constraints():
    plan = tl.Plan.load(V1 / "plan.json", tl.load(V1 / "graph.json"))
    assert plan.cluster == tl.Cluster(V1 / "devices.toml")
    assert [str(plan.device_of(name)) for name in ("h", "save", "log")] == ["gpu:1", *["cpu:0"] * 2]
    assert (plan.objective, plan.gap, plan.fits) == ("throughput", 0, True)


def test_a_profile_and_a_plan_of_a_model_open():
    graph = tl.load(V1 / "model.onnx", profile=V1 / "profile.json")
    times = json.loads((V1 / "profile.json").read_bytes())["times_ns"]["core"]
    assert tl.analyze_timing(graph, device="core").cost.tolist() == times
    assert tl.Plan.load(V1 / "model-plan.json", graph).assignment.tolist() == [0, 0, 1]


def test_stages_open_and_run():
    w1, w2 = map(onnx.numpy_helper.to_array, onnx.load(V1 / "model.onnx").graph.initializer)
    x = np.ones((5, 4), "float32")
    with tl.Pipeline.load(V1 / "stages") as pipeline:
        [outputs] = pipeline.map([{"x": x}])
    np.testing.assert_allclose(outputs["y"], np.maximum(x @ w1, 0) @ w2, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("graph.json", tl.load),
        ("plan.json", lambda path: tl.Plan.load(path, tl.load(V1 / "graph.json"))),
        ("profile.json", tl.Profile.load),
        ("stages/manifest.json", lambda path: tl.Pipeline.load(path.parent)),
    ],
)
def test_a_newer_version_is_refused_whatever_else_changed(name, load, tmp_path):
    path = shutil.copytree(V1, tmp_path / "copy") / name
    path.write_text(json.dumps({"format": json.loads(path.read_bytes())["format"], "version": 2}))
    with pytest.raises(tl.FormatError, match="version 2, and this release reads version 1"):
        load(path)


def open_corrected(name, path=None):
    graph = tl.load(V1 / f"corrected/{name}.graph.json")
    return tl.Plan.load(path or V1 / f"corrected/{name}.plan.json", graph)


def test_a_plan_that_a_correction_changes_opens_with_a_warning(tmp_path):
    # Its 100-byte weight is only an output, which the first cost model left out.
    with pytest.warns(RuntimeWarning, match=r"peak_bytes from \[8\] to \[108\]. It no longer fits"):
        plan = open_corrected("output-weight")
    assert (plan.assignment.tolist(), plan.fits, plan.value) == ([0], False, 10)
    plan.save(tmp_path / "again.json")
    assert open_corrected("output-weight", tmp_path / "again.json").peak_bytes.tolist() == [108]


def test_a_placement_that_ignored_an_unread_input_still_opens():
    plan = open_corrected("unread-input")
    assert (plan.assignment.tolist(), plan.value) == ([0, 1], 10)


@pytest.mark.parametrize("change", [{"value": 9}, {"peak_bytes": [1]}, {"lower_bound": 11}])
def test_a_plan_with_no_checksum_is_scored_afresh(change, tmp_path):
    stored = json.loads((V1 / "corrected/output-weight.plan.json").read_bytes())
    (tmp_path / "plan.json").write_text(json.dumps(stored | change))
    with pytest.warns(RuntimeWarning):
        plan = open_corrected("output-weight", tmp_path / "plan.json")
    assert (plan.value, plan.lower_bound, plan.peak_bytes.tolist()) == (10, 10, [108])


def test_a_bound_that_covered_only_whole_quantized_kernels_is_replaced():
    graph = tl.load(SECOND / "quantized.onnx")
    with pytest.warns(RuntimeWarning):
        plan = tl.Plan.load(SECOND / "quantized.plan.json", graph)
    parted = tl.evaluate(graph, plan.cluster, [0, 0, 1], objective="throughput")
    assert plan.lower_bound <= parted.value < plan.value


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("graph", "name"), [("cached", "cached"), ("layers", "replicated")])
def test_a_plan_whose_figures_hold_keeps_its_bound(graph, name):
    path = SECOND / f"{name}.plan.json"
    plan, stored = tl.Plan.load(path, tl.load(SECOND / f"{graph}.graph.json")), path.read_bytes()
    for key in ("value", "lower_bound", "stopped"):
        assert getattr(plan, key) == json.loads(stored)[key]


def test_a_sharded_pipeline_opens_with_its_traffic_on_the_bus():
    with pytest.warns(RuntimeWarning, match="period_ns from 35780300"):
        plan = tl.Plan.load(
            SECOND / "sharded-pipeline.plan.json", tl.load(SECOND / "layers.graph.json")
        )
    assert [len(stage.devices) for stage in plan.stages()] == [2, 2]
    # Two all-reduces and two sends of 16 MiB, at a byte a nanosecond.
    assert plan.period_ns == 4 * 2**24


def test_a_plan_that_ran_ahead_of_its_memory_opens_and_waits_for_room():
    with pytest.warns(RuntimeWarning, match="latency_ns from 5040"):
        plan = open_corrected("running-ahead")
    stored = json.loads((V1 / "corrected/running-ahead.plan.json").read_bytes())
    assert (plan.assignment.tolist(), plan.order.tolist()) == (
        stored["assignment"],
        stored["order"],
    )
    assert (plan.runtime, plan.fits) == ("dataflow", True)
    assert plan.latency_ns > 5040


def test_a_sharded_plan_opens():
    plan = tl.Plan.load(LATER / "sharded.plan.json", tl.load(LATER / "sharded.graph.json"))
    assert ([c.kind for c in plan.collectives()], plan.latency_ns) == (["all_reduce"], 180_800)


def test_a_model_with_a_fixed_input_and_replicas_opens_and_runs():
    profile = tl.Profile.load(LATER / "merged.profile.json")
    graph = tl.load(LATER / "merged.onnx", profile=profile, values={"twice": True})
    plan = tl.Plan.load(LATER / "merged.plan.json", graph)
    assert (plan.runtime, [len(stage.devices) for stage in plan.stages()]) == ("stages", [2])
    assert profile.memory_bytes.keys() == {"core"}
    with tl.Pipeline.load(LATER / "stages") as pipeline:
        results = list(pipeline.map([{"x": np.ones((4, 8), "float32")}] * 2))
    np.testing.assert_array_equal([outputs["y"] for outputs in results], 9)


def test_an_eager_graph_with_state_opens_whole(tmp_path):
    graph = tl.load(path := LATER / "eager.graph.json")
    plan = tl.Plan.load(LATER / "eager.plan.json", graph)
    assert plan.runtime == "eager"
    assert (
        plan.cluster._hardware.devices[0] == tl.Cluster(LATER / "devices.toml")._hardware.devices[0]
    )
    graph.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(path.read_bytes())


@pytest.mark.parametrize(
    ("name", "path_ns", "nbytes"), [("tasks.npz", 3_500_000, 210), ("workflow.json", 25e8, 1000)]
)
def test_task_graphs_open(name, path_ns, nbytes):
    graph = tl.load(LATER / name)
    plan = tl.evaluate(graph, 3, range(graph.num_nodes))
    assert (plan.latency_ns, plan.transfer_bytes) == (path_ns, nbytes)


@pytest.mark.torch
def test_the_answer_for_a_pytorch_language_model_keeps_its_keys(cli):
    pytest.importorskip("transformers").LlamaConfig(num_hidden_layers=1).save_pretrained("model")
    now = json.loads(cli("plan", "model", "--devices", "T4", "--json").stdout)
    stored = json.loads((LATER / "generation.json").read_bytes())
    assert {key: type(now[key]) for key in stored} == {k: type(v) for k, v in stored.items()}


def test_the_files_of_0_2_open_and_run(tmp_path):
    graph = tl.load(V0_2 / "graph.json")
    plan = tl.Plan.load(V0_2 / "plan.json", graph)
    assert plan.cluster == tl.Cluster(V0_2 / "devices.toml")
    # Fetching, cleaning and reporting take 2, 90 and 5 minutes.
    assert (plan.runtime, plan.latency_ns, plan.gap) == ("workers", 97 * 60 * 10**9, 0)
    graph.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (V0_2 / "graph.json").read_bytes()

    assert tl.load(V1 / "model.onnx", profile=V0_2 / "profile.json").num_nodes == 3
    batch = {"x": np.ones((5, 4), "float32")}
    with tl.Pipeline.load(V0_2 / "stages") as new, tl.Pipeline.load(V1 / "stages") as old:
        np.testing.assert_allclose(new.run(batch)["y"], old.run(batch)["y"], rtol=1e-5)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "command", "status"),
    [
        ("generation", "plan model --devices L4", 0),
        ("serving", "plan-serving model --devices L4", 0),
        ("training", "plan-training model --devices L4", 0),
        ("misfit", "plan model --devices L4 --batch 512", 3),
    ],
)
def test_the_answers_of_0_2_keep_their_keys(cli, name, command, status):
    pytest.importorskip("transformers").LlamaConfig(num_hidden_layers=1).save_pretrained("model")
    now = json.loads(cli(*command.split(), "--json", status=status).stdout)
    stored = json.loads((V0_2 / f"{name}.json").read_bytes())
    assert {key: type(now[key]) for key in stored} == {k: type(v) for k, v in stored.items()}
