import numpy as np
import onnx_models as models
import pytest

import tensorlogic as tl
from tensorlogic.profiling import measuring as profiling
from tensorlogic.profiling.measuring import _Kernel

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
