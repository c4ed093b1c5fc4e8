from pathlib import Path

import numpy as np
import onnx
import onnx_models as models
import pytest
from onnx_models import parse

import tensorlogic as tl


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.fixture
def mlp():
    return models.mlp()


def test_dims_or_shapes_size_a_model(mlp):
    for g in (tl.load(mlp, dims={"batch": 3}), tl.load(mlp, shapes={"x": (3, 4)})):
        assert g.flops == 2 * 3 * 4 * 16 + 3 * 16 + 2 * 3 * 16 * 2
        assert (g.weight_bytes, g.outputs[0].shape) == (4 * (64 + 32), (3, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--dim batch=N"),
        ({"dims": {"batch": 1, "bach": 2}}, "Did you mean 'batch'"),
        ({"dims": {"batch": -1}}, "-1"),
        ({"shapes": {"x": (3, 5)}}, "does not agree"),
        ({"shapes": {"xx": (3, 4)}}, "Did you mean 'x'"),
    ],
)
def test_missing_and_wrong_dims_say_what_to_add(mlp, options, message):
    with pytest.raises(tl.ShapeError, match=message):
        tl.load(mlp, **options)


@pytest.mark.parametrize(
    ("inputs", "node", "flops"),
    [
        ("float[5,2,3] a, float[3,4] b", "MatMul(a, b)", 2 * 5 * 2 * 3 * 4),
        ("float[3,2] a, float[3,4] b, float[4] c", "Gemm<transA=1>(a, b, c)", 2 * 24 + 8),
        ("uint8[2,3] a, int8[3,4] b", "MatMulInteger(a, b)", 2 * 24),
        ("float[1,4,8,8] a, float[6,2,3,3] b", "Conv<group=2>(a, b)", 2 * (6 * 36) * 18),
        ("uint8[1,4,8,8] a, uint8[6,4,3,3] b", "ConvInteger(a, b)", 2 * (6 * 36) * 36),
        ("float[1,4,8,8] a, float[4,6,3,3] b", "ConvTranspose(a, b)", 2 * 256 * 54),
        ("float[1,1,8,8] a", "MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)", 16 * 4),
        ("float[2,3] a, float[3,4] b", 'Einsum<equation="ij,jk">(a, b)', 2 * 24),
        (
            "float[7,2,3] a, float[1,20,3] w, float[1,20,5] r",
            "LSTM<hidden_size=5>(a, w, r)",
            2 * 7 * 2 * 20 * (3 + 5),
        ),
        (
            "float[2,6,8] q, float[2,9,8] k, float[2,9,8] v",
            "com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v)",
            2 * (2 * 2 * 6 * 9 * 8),
        ),
        ("float[2,3] a", "Transpose(a)", 0),
    ],
)
def test_flops_by_operator(inputs, node, flops):
    model = parse(f"g ({inputs}) => (y) {{ y = {node} }}")
    assert tl.load(model).flops == flops


def test_an_operator_with_no_rule_is_costed_by_traffic_and_listed():
    g = tl.load(parse("g (float[1000] x) => (float[1000] y) { y = local.Magic(x) }"))
    device = {"device": [{"type": "gpu", "memory": "1 GB", "flops": 1e12, "bandwidth": 1e9}]}
    plan = tl.plan(g, device)
    assert plan.finish_ns[0] - plan.start_ns[0] == 8000
    assert "Magic (1)" in plan.summary()


def test_views_are_free_and_a_gather_reads_only_its_rows():
    text = "g (int64[2] i) => (float[16] y) { e = Gather(table, i)  y = Reshape(e, flat) }"
    g = tl.load(parse(text, {"table": ones(1000, 8), "flat": np.array([16])}))
    device = {"device": [{"type": "gpu", "memory": "1 GB", "flops": 1e12, "bandwidth": 1e9}]}
    plan = tl.plan(g, device)
    assert (plan.finish_ns - plan.start_ns).tolist() == [16 + 64 + 64, 0]
    assert tl.plan(g, 1).peak_bytes.tolist() == [32_000 + 8 + 16 + 64]


def test_a_constant_subgraph_counts_as_the_weight_that_it_makes():
    text = "g (float[2,30] x) => (y) { w = ConstantOfShape(s)  t = Transpose(w)  y = MatMul(x, t) }"
    g = tl.load(parse(text, {"s": np.array([20, 30])}))
    assert (g.weight_bytes, g.flops) == (2400, 2400)
    assert tl.evaluate(g, 2, [0, 0, 1]).transfers() == []


def test_shape_arithmetic_never_makes_a_tensor_travel():
    text = """g (float[100,100] x, float[10000] z) => (y) {
        h = Relu(x)  s = Shape(h)  t = Concat<axis=0>(s)  y = Reshape(z, t) }"""
    constraints = tl.Constraints(pins={"h": "gpu", "s_node": "cpu", "y": "cpu"})
    plan = tl.plan(tl.load(parse(text)), "T4+cpu", constraints=constraints)
    assert (plan.transfer_bytes, plan.graph.outputs[0].shape) == (0, (100, 100))


def test_a_data_dependent_size_is_named_and_can_be_given():
    model = parse("g (float[50] x) => (y) { found = NonZero(x)  y = Neg(found) }")
    plan = tl.plan(tl.load(model), "T4")
    assert (plan.fits, plan.unknown) == (None, ["found", "y"])
    assert "--dim found:1=N" in plan.summary()
    g = tl.load(model, dims={"found:1": 7})
    assert (tl.plan(g, "T4").fits, g.outputs[0].nbytes) == (True, 56)


def test_a_branch_is_one_node_that_reads_what_its_bodies_capture():
    branch = tl.load(parse(models.BRANCH)).node("y_node")
    assert sorted(tensor.name for tensor in branch.inputs) == ["c", "h", "x"]
    assert branch.flops == 2 * 32


@pytest.mark.parametrize(
    ("text", "flops"),
    [(models.LOOP, 5 * 2 * 64), (models.SCAN, 7 * 3), (models.FUNCTION, 2 * 6 + 2 * 15)],
    ids=["loop", "scan", "function"],
)
def test_a_body_costs_what_runs_in_it(text, flops):
    assert tl.load(parse(text)).flops == flops


def test_a_loop_of_unknown_length_says_so():
    text = models.LOOP.replace("n = Constant<value = int64 {5}>()", "").replace(
        "m)", "m, int64 n)", 1
    )
    assert "trip count is unknown" in tl.plan(tl.load(parse(text)), "T4").summary()


@pytest.mark.parametrize(
    ("text", "inner"), [(models.BRANCH, "a_node"), (models.FUNCTION, "b_node")]
)
def test_a_pin_or_an_unsupported_operator_in_a_body_moves_its_holder(text, inner):
    g, cpu = tl.load(parse(text)), tl.Device.cpu()
    pinned = tl.plan(g, "T4+cpu", "single", constraints=tl.Constraints(pins={inner: "cpu"}))
    devices = {"device": [{"preset": "T4", "unsupported": ["Erf"]}, {"preset": "cpu"}]}
    assert pinned.device_of("y_node") == tl.plan(g, devices, "single").device_of("y_node") == cpu
    with pytest.raises(tl.DeviceConflictError, match=f"'{inner}' is inside 'y_node'"):
        tl.plan(g, devices, constraints=tl.Constraints(pins={"y_node": "gpu"}))


def test_a_model_of_40_gb_loads_without_its_external_data(tmp_path):
    model = parse("g (float[1,100000] x) => (y) { y = MatMul(x, w) }")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[100_000, 100_000])
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="absent.bin")
    (tmp_path / "big.onnx").write_bytes(model.SerializeToString())
    assert tl.load(tmp_path / "big.onnx").weight_bytes == 4 * 10**10


@pytest.mark.parametrize("keep", [0, 0.1, 0.5, 0.9])
def test_a_cut_off_file_is_refused(mlp, tmp_path, keep):
    data = mlp.SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data[: int(keep * len(data))])
    with pytest.raises(tl.FormatError, match="cut off"):
        tl.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [("a = Add(x, y)  y = Relu(a)", "cycle: .*a_node"), ("y = Relu(lost)", "'lost'")],
)
def test_a_broken_model_is_refused(nodes, message):
    with pytest.raises(tl.TensorLogicError, match=message):
        tl.load(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


CNNS = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))


@pytest.mark.parametrize("path", CNNS, ids=lambda path: path.stem)
def test_the_cnns_of_the_onnx_package_plan(path):
    g = tl.load(path)
    plan = tl.plan(g, "2xT4+cpu", effort=0.05)
    assert plan.fits
    assert g.num_nodes == len(onnx.load(path).graph.node)
    if "resnet50" in path.stem:
        # 25.6M parameters and 4.1G multiply-adds.
        assert g.weight_bytes == pytest.approx(4 * 25.6e6, rel=0.01)
        assert g.flops == pytest.approx(2 * 4.1e9, rel=0.03)
