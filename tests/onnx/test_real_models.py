import warnings

import numpy as np
import onnx
import pytest
from onnx_models import fetch, run_whole

import tensorlogic as tl

pytestmark = pytest.mark.download

MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
DIMS = {"batch_size": 1, "sequence_length": 128}


@pytest.mark.parametrize("file", ["onnx/model.onnx", "onnx/model_quantized.onnx"])
def test_minilm_has_its_known_flops_and_weights(file):
    path = fetch(MINILM, file)
    g = tl.load(path, dims=DIMS)
    # onnx-tool counts 1.52G multiply-adds.
    assert g.flops == pytest.approx(2 * 1.52e9, rel=0.1)
    assert g.weight_bytes == pytest.approx(path.stat().st_size, rel=0.01)
    assert tl.plan(g, "2xT4+cpu", "throughput").fits


def test_the_command_plans_minilm_from_the_hub(cli):
    path = fetch(MINILM)
    dims = ["--dim", "batch_size=8", "--dim", "sequence_length=128"]
    model = f"hf://{MINILM}/onnx/model.onnx"
    result = cli("plan", model, *dims, "--devices", "2xT4+cpu", "-o", "plan.json")
    assert "best single device" in result.stdout
    graph = tl.load(path, dims={**DIMS, "batch_size": 8})
    assert tl.Plan.load("plan.json", graph).value <= tl.plan(graph, "T4", "single").value


def test_kokoro_plans_and_admits_what_depends_on_its_data():
    plan = tl.plan(tl.load(fetch(KOKORO), dims={"sequence_length": 64}), "2xT4+cpu", effort=0.1)
    assert plan.fits is None
    assert "--dim" in plan.summary()


def batch_for(repo, length):
    rng = np.random.default_rng(length)
    if repo == KOKORO:
        style, speed = rng.normal(0, 0.1, (1, 256)).astype("f"), np.ones(1, "f")
        return {"input_ids": rng.integers(1, 100, (1, length)), "style": style, "speed": speed}
    ids = rng.integers(0, 30_000, (2, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repo", "file"),
    [
        (MINILM, "onnx/model.onnx"),
        (MINILM, "onnx/model_quantized.onnx"),
        (KOKORO, "onnx/model.onnx"),
    ],
)
def test_profiled_models_split_two_to_four_ways_bit_for_bit(repo, file, tmp_path, idle_machine):
    path, batch = fetch(repo, file), batch_for(repo, 9)
    with warnings.catch_warnings(action="ignore"):
        graph = tl.load(path, profile=tl.profile(path, batch_for(repo, 12), device="core"))
    expected = run_whole(path, batch)
    for ways in (2, 3, 4):
        plan = tl.plan(graph, f"{ways}xcore", "throughput", effort=0.1)
        assert plan.fits
        assert len(tl.split(path, plan, tmp_path / "stages").stages) == ways
        for stage in tmp_path.glob("stages/*.onnx"):
            onnx.checker.check_model(stage)
        with tl.Pipeline.load(tmp_path / "stages", optimize=False) as pipeline:
            np.testing.assert_equal(list(pipeline.map([batch])), [expected])
