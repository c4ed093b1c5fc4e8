import itertools

import numpy as np
import onnx_models as models
import pytest

import tensorlogic as tl
from tensorlogic.devices import host
from tensorlogic.onnx.inference.sessions import Site
from tensorlogic.onnx.profiling import measuring as profiling
from tensorlogic.onnx.profiling.footprint import footprint
from tensorlogic.onnx.profiling.measuring import _Kernel

BATCH = {"x": np.ones((3, 4), "float32")}

pytestmark = pytest.mark.filterwarnings("ignore:Runs on")


@pytest.fixture(scope="module")
def profile():
    return tl.profile(models.mlp(), BATCH, device="core")


def test_a_profile_gives_shapes_and_the_times_of_the_device_that_was_measured(profile, tmp_path):
    profile.save(tmp_path / "p.json")
    graph = tl.load(models.mlp(), profile=tmp_path / "p.json")
    assert profile.shapes == {"h": [3, 16], "r": [3, 16], "y": [3, 2]}
    assert tl.analyze_timing(graph, device="core").cost.tolist() == profile.times_ns["core"]
    plain = tl.load(models.mlp(), dims={"batch": 3})
    assert tl.plan(graph, "cpu").value == tl.plan(plain, "cpu").value
    assert "The profile timed core" in tl.plan(graph, "cpu").summary()
    tl.plan(graph, "core").save(tmp_path / "plan.json")
    opened = tl.Plan.load(tmp_path / "plan.json", plain)
    assert (opened.finish_ns - opened.start_ns).tolist() == profile.times_ns["core"]
    assert (opened.time_source, opened.time_error) == ("measured", profile.noise["core"])


def test_a_profile_of_another_model_or_size_is_refused(profile):
    with pytest.raises(tl.FormatError, match="another model"):
        tl.load(models.parse(models.SEQUENCE), profile=profile)
    with pytest.raises(tl.ShapeError, match="other dimensions"):
        tl.load(models.mlp(), dims={"batch": 8}, profile=profile)


def test_a_fused_kernels_time_is_shared_among_the_nodes_behind_it():
    graph = tl.load(models.mlp(), dims={"batch": 3})
    kernels = [
        _Kernel(["x"], ["reordered"], 20, []),
        _Kernel(["reordered", "w1"], ["r"], 100, []),
        _Kernel(["r", "w2"], ["y"], 7, []),
    ]
    assert profiling._attribute(graph, kernels, np.array([3.0, 1, 1])).tolist() == [90, 30, 7]


def test_times_add_up_to_a_run_without_recording_and_noise_is_reported(monkeypatch):
    monkeypatch.setattr(profiling._Subject, "wall_times", lambda *_: [1000, 2000, 3000])
    batch = {name: np.ones((4, 4), "float32") for name in "xm"}
    with pytest.warns(RuntimeWarning, match="varied by 50%"):
        profile = tl.profile(models.parse(models.LOOP), batch, device="cpu")
    assert profile.times_ns == {"cpu": [0, 0, 2000]}


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({}, "'x' is missing"),
        ({"xx": BATCH["x"]}, "Did you mean 'x'"),
        ({"x": np.ones((3, 4))}, "'x' is float64, but must be float32"),
        ({"x": np.ones((3, 5), "float32")}, r"'x' has shape \(3, 5\)"),
        ({"x": np.array([{}], object)}, "Pickles are never loaded"),
    ],
)
def test_bad_inputs_are_named(batch, message, tmp_path):
    np.savez(tmp_path / "in.npz", **batch)
    with pytest.raises(tl.TensorLogicError, match=message):
        tl.profile(models.mlp(), tmp_path / "in.npz")


def busy_chain(slowdown, cores=2):
    """Four nodes of 10 ms each, which take longer while that many cores are busy."""
    text = "g (float[4] a) => (float[4] e) { b = Sin(a)  c = Sin(b)  d = Sin(c)  e = Sin(d) }"
    model = models.parse(text)
    profile = tl.Profile(
        fingerprint=tl.load(model)._native.fingerprint(),
        inputs={},
        shapes={},
        times_ns={"core": [10**7] * 4},
        noise={"core": 0.0},
        contention={"core": (cores, slowdown)},
    )
    return model, tl.load(model, profile=profile)


@pytest.mark.parametrize(
    ("devices", "assignment", "period_ms"),
    [("2xcore", [0, 0, 0, 0], 40), ("2xcore", [0, 0, 1, 1], 30), ("2xcore", [0, 0, 0, 1], 35)],
)
def test_cores_are_slower_for_as_long_as_they_are_busy_together(devices, assignment, period_ms):
    plan = tl.evaluate(busy_chain(1.5)[1], devices, assignment, objective="throughput")
    assert plan.period_ns == pytest.approx(period_ms * 1e6, rel=0.02)
    assert plan.latency_ns == pytest.approx(40e6, rel=0.02)


@pytest.mark.parametrize("replicate", [False, True])
@pytest.mark.parametrize(("slowdown", "cores"), [(1.3, 2), (1.9, 3), (2.5, 2), (1.2, 8)])
def test_the_bound_allows_for_busy_cores_and_no_more(slowdown, cores, replicate, tmp_path):
    model, graph = busy_chain(slowdown, cores)
    plan = tl.plan(graph, "3xcore", "throughput", replicate=replicate)
    best = min(
        tl.evaluate(graph, "3xcore", assignment, objective="throughput").value
        for assignment in itertools.combinations_with_replacement(range(3), 4)
    )
    assert 0.9 * plan.value <= plan.lower_bound <= plan.value <= 1.02 * best
    assert tl.split(model, plan, tmp_path / "stages").period_ns == plan.period_ns


def test_a_core_is_also_timed_beside_the_others(profile):
    if host.cores() > 1:
        cores, slowdown = profile.contention["core"]
        assert 2 <= cores <= host.cores()
        assert slowdown >= 1
    assert "cpu" not in (profile.contention or {})


def test_without_a_profile_a_plan_allows_for_the_runtimes_own_memory():
    """Beside how much a fresh process grows, which is far more than the tensors take."""
    text = """g (float[4096,64] x) => (float[4096,64] y) {
        a = MatMul(x, up)  b = Sin(a)  c = MatMul(b, down)  d = MatMul(c, wide)  e = Cos(d)
        y = MatMul(e, narrow)
    }"""
    shapes = {"up": (64, 256), "down": (256, 64), "wide": (64, 384), "narrow": (384, 64)}
    model = models.parse(text, {name: np.ones(shape, "f") for name, shape in shapes.items()})
    batch, graph = {"x": np.ones((4096, 64), "f")}, tl.load(model)
    real = footprint(model.SerializeToString(), None, batch, Site("cpu:0", 1)).running
    assert tl.analyze_memory(graph).peak_bytes < 0.9 * real <= tl.plan(graph, "core").peak_bytes[0]
