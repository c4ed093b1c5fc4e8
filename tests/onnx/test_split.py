import json
import random
from pathlib import Path

import numpy as np
import onnx
import onnx_models as models
import pytest
from onnx_models import parse, run_whole

import tensorlogic as tl
from tensorlogic.onnx.stages import writing as splitting


def floats(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype("float32")


def scattered(model, batch, devices=2, assignment=None):
    graph = tl.load(model, shapes={name: array.shape for name, array in batch.items()})
    if assignment is None:
        return tl.plan(graph, f"{devices}xcore", "round-robin")
    return tl.evaluate(graph, f"{devices}xcore", assignment)


def assert_stages_match(model, plan, folder, *batches):
    result = tl.split(model, plan, folder)
    for stage in result.stages:
        onnx.checker.check_model(folder / stage.files[0], full_check=True)
    with tl.Pipeline.load(folder, optimize=False) as pipeline:
        np.testing.assert_equal(list(pipeline.map(batches)), [run_whole(model, b) for b in batches])
    return result


@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.parametrize(
    ("text", "batch"),
    [
        (models.BRANCH, {"c": np.array(True), "x": floats(4, 8)}),
        (models.BRANCH, {"c": np.array(False), "x": floats(4, 8)}),
        (models.LOOP.replace("n = C", "w = Neg(m) n = C").replace("(s, m)", "(s, w)"), None),
        (models.SCAN, {"start": floats(3), "xs": floats(7, 3)}),
        (models.FUNCTION, {"x": floats(2, 3), "big": floats(5, 3)}),
        (models.SEQUENCE, {"x": floats(3, 4)}),
    ],
    ids=["then", "else", "loop", "scan", "function", "sequence"],
)
def test_bodies_and_sequences_cross_cuts(text, batch, devices, tmp_path):
    model, batch = parse(text), batch or {"x": floats(4, 4), "m": floats(4, 4)}
    assert_stages_match(model, scattered(model, batch, devices), tmp_path / "out", batch)


def random_model(rng):
    values, lines = ["x"], []
    for i in range(rng.randint(1, 12)):
        a, b, v = rng.choice(values[-3:]), rng.choice(values), f"v{i}"
        forms = [
            f"{v} = Add({a}, {b})",
            f"{v} = Tanh({a})",
            f"{v} = MatMul({a}, w)",
            f"{v}t = Transpose(w)  {v} = MatMul({a}, {v}t)",
            f"{v}s = Shape({b})  {v}f = Flatten<axis=0>({a})  {v} = Reshape({v}f, {v}s)",
            f"{v}l, {v}r = Split<axis=1, num_outputs=2>({a})  {v} = Concat<axis=1>({v}r, {v}l)",
            f"{v}c = Constant<value_int = 3>()  {v}k = CastLike({v}c, {b})  {v} = Mul({a}, {v}k)",
            f"{v} = If(c) <then_branch = t () => (float[n,4] {v}t) {{ {v}t = Neg({a}) }},"
            f" else_branch = e () => (float[n,4] {v}e) {{ {v}e = Sub({a}, {b}) }}>",
        ]
        lines.append(rng.choice(forms))
        values.append(v)
    outputs = ", ".join(f"float[n,4] {name}" for name in {values[-1]: 0, rng.choice(values): 0})
    text = f"g (float[n,4] x, bool c) => ({outputs}) {{ {' '.join(lines)} }}"
    return parse(text, {"w": floats(4, 4)})


def test_any_placement_of_a_random_model_is_bit_identical_at_any_batch_size(tmp_path):
    batches = [{"x": floats(n, 4), "c": np.array(n > 3)} for n in (3, 5)]
    for seed in range(80):
        rng = random.Random(seed)
        model = random_model(rng)
        plan = scattered(model, batches[0], 3, rng.choices(range(3), k=len(model.graph.node)))
        assert_stages_match(model, plan, tmp_path / "out", *batches)


def test_a_device_that_is_visited_twice_gets_two_stages(tmp_path):
    model, batch = models.mlp(), {"x": floats(3, 4)}
    result = tl.split(model, scattered(model, batch), tmp_path / "out", inputs=batch)
    assert [stage.device for stage in result.stages] == ["cpu:0", "cpu:1", "cpu:0"]
    assert result.verified == ["y"]
    last = onnx.load(tmp_path / "out/stage2.onnx").graph
    assert [weight.name for weight in last.initializer] == ["w2"]
    assert last.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_constants_are_copied_and_only_a_shape_is_sent(tmp_path):
    text = """g (float[n,4] x) => (float[n,4] y) {
        h = Relu(x)  s = Shape(h)  k = Neg(w)  m = ReduceMax(h)  a = Add(m, k)
        e = Expand(a, s)  y = Mul(e, k) }"""
    model, batch = parse(text, {"w": floats(4)}), {"x": floats(3, 4)}
    plan = scattered(model, batch, 2, [0, 1, 0, 0, 0, 1, 1])
    result = assert_stages_match(model, plan, tmp_path / "out", batch)
    assert sorted(result.stages[1].inputs) == ["a", "s"]


def test_random_operators_are_named_and_the_rest_is_verified(tmp_path):
    text = """g (float[4] x) => (float[4] y, float[4] z) {
        y = Relu(x)  noise = RandomNormalLike(y)  z = Add(y, noise) }"""
    model, batch = parse(text), {"x": floats(4)}
    result = tl.split(model, scattered(model, batch), tmp_path / "out", inputs=batch)
    assert (result.verified, result.random_nodes) == (["y"], ["noise_node"])
    assert "noise_node" in str(result)


def test_float16_may_be_rounded_at_a_cut(tmp_path):
    text = "g (float16[64,64] x) => (float16[64,64] y) { h = MatMul(x, x)  y = MatMul(h, x) }"
    model, batch = parse(text), {"x": floats(64, 64).astype("float16")}
    result = tl.split(model, scattered(model, batch), tmp_path / "out", inputs=batch)
    assert result.verified + result.rounded == ["y"]


def test_a_tensor_that_numpy_cannot_carry_may_not_cross(tmp_path):
    model = parse("g (float[4] x) => (float[4] y) { b = Cast<to=16>(x)  y = Cast<to=1>(b) }")
    with pytest.raises(tl.InvalidPlanError, match=r"'b' is of type .*BFLOAT16"):
        tl.split(model, scattered(model, {"x": floats(4)}), tmp_path / "out")


def test_a_classifier_may_end_in_maps(tmp_path):
    text = """g (float[1,2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5]>(p) }"""
    model, batch = parse(text), {"x": floats(1, 2)}
    assert tl.split(model, scattered(model, batch), tmp_path / "out", inputs=batch).verified == [
        "y"
    ]


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(models.mlp(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path, scattered(path, {"x": floats(3, 4)})


def test_stages_own_their_external_data_and_can_be_moved(external, tmp_path):
    (path, plan), batch = external, {"x": floats(3, 4)}
    tl.split(path, plan, tmp_path / "out", inputs=batch)
    path.with_name("w.bin").unlink()
    with tl.Pipeline.load(
        (tmp_path / "out").rename(tmp_path / "moved é"), optimize=False
    ) as stages:
        np.testing.assert_equal([*stages.map([batch])], [run_whole(models.mlp(), batch)])


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../w.bin", "outside"),
        ("link.bin", "outside"),
        ("gone.bin", "missing"),
        ("cut.bin", "cut off"),
    ],
)
def test_external_data_must_be_whole_and_in_the_models_folder(
    external, tmp_path, location, message
):
    path, plan = external
    (tmp_path / "w.bin").write_bytes(path.with_name("w.bin").read_bytes())
    path.with_name("link.bin").symlink_to(tmp_path / "w.bin")
    path.with_name("cut.bin").write_bytes(bytes(10))
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(tl.FormatError, match=message):
        tl.split(path, plan, tmp_path / "out")
    assert {entry.name for entry in tmp_path.iterdir()} == {"model", "w.bin"}


def test_an_interrupted_split_leaves_the_earlier_one(external, tmp_path, monkeypatch):
    path, plan = external
    tl.split(path, plan, tmp_path / "out")
    before = {entry: entry.read_bytes() for entry in tmp_path.glob("*/*")}

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(splitting, "verify", interrupt)
    for folder in ("out", "new"):
        with pytest.raises(KeyboardInterrupt):
            tl.split(path, plan, tmp_path / folder, inputs={"x": floats(3, 4)})
    assert {entry: entry.read_bytes() for entry in tmp_path.glob("*/*")} == before


def test_a_folder_with_other_files_is_never_replaced(external):
    with pytest.raises(tl.FormatError, match="Choose a new folder"):
        tl.split(*external, external[0].parent)
    assert external[0].exists()


def test_a_plan_for_another_model_is_refused(external, tmp_path):
    with pytest.raises(tl.InvalidPlanError, match="another model"):
        tl.split(parse(models.SEQUENCE), external[1], tmp_path / "out")


@pytest.mark.filterwarnings("ignore:Runs on")
def test_profile_plan_split_and_run_from_the_command_line(cli):
    text = "g (float[n] x) => (float[1,k] y) { r = Relu(x)  f = NonZero(r)  y = Cast<to=1>(f) }"
    onnx.save(parse(text), "m.onnx")
    np.savez("in.npz", x=np.array([1, -1, 2, 3], "float32"))
    assert "core" in cli("profile", "m.onnx", "--inputs", "in.npz", "-o", "p.json").stdout
    options = ["--profile", "p.json", "--devices", "core+T4", "--strategy", "round-robin"]
    summary = cli("plan", "m.onnx", *options, "-o", "plan.json").stdout
    assert "Times on cpu:0 are measured. Those on gpu:0" in summary
    stored = json.loads(Path("plan.json").read_text())
    assert (stored["fits"], stored["transfer_bytes"]) == (True, 16 + 24)
    split = ["split", "m.onnx", "--plan", "plan.json", "-o", "out", "--inputs", "in.npz"]
    assert "bit-identical" in cli(*split).stdout
    run = ["run", "out", "--inputs", "in.npz", "-o", "out.npz"]
    if "gpu" not in tl.onnx.inference.sessions.device_types():
        assert "--rehearse" in cli(*run, status=2).stderr
    assert "predicted" in cli(*run, "--rehearse").stdout
    assert np.load("out.npz")["y"].tolist() == [[0, 2, 3]]


@pytest.mark.parametrize("runtime", ["stages", "dataflow"])
def test_the_stages_are_the_plans_and_run_in_its_order(runtime, tmp_path):
    body = "a = Abs(x) b = Exp(a) c = Neg(a) y = Add(b, c)"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17]> g (float[4] x) => (float[4] y) {{ {body} }}'
    )
    plan = tl.evaluate(tl.load(model), "2xcore", [0, 1, 0, 0], order=range(4), runtime=runtime)
    expected = [[0], [1], [2], [3]] if runtime == "stages" else [[0, 2], [1], [3]]
    assert [stage.nodes for stage in plan.stages()] == expected
    written = tl.split(model, plan, tmp_path / "out").stages
    names = [
        [n.output[0] for n in onnx.load(tmp_path / "out" / s.files[0]).graph.node] for s in written
    ]
    assert names == [["abcy"[node] for node in nodes] for nodes in expected]
    x = np.arange(4, dtype="float32")
    with tl.Pipeline.load(tmp_path / "out") as pipeline:
        for outputs in pipeline.map([{"x": x}] * 7):
            np.testing.assert_allclose(outputs["y"], np.exp(x) - x, rtol=1e-6)
