"""Sizes and costs of imported operators, beside their specifications and real results."""

import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_models as models
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnxruntime import quantization

import tensorlogic as tl


@pytest.mark.slow
def test_no_size_is_wrong_on_the_node_tests_of_onnx():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    stated, wrong = 0, []
    for case in cases:
        try:
            graph = tl.load(case.model)
        except tl.TensorLogicError:
            continue
        for port, result in zip(case.model.graph.output, case.data_sets[0][1], strict=True):
            shape = graph.tensor(port.name).shape
            if shape is not None and isinstance(result, np.ndarray | np.generic | onnx.TensorProto):
                right = tuple(result.dims) if isinstance(result, onnx.TensorProto) else result.shape
                stated += 1
                wrong += [(case.name, shape, right)] * (shape != right)
    assert not wrong
    assert stated > 0.8 * len(cases)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


QUERY = "float[1,3,64] q, float[1,3,32] k, float[1,3,32] v"
CACHE = "float[1,2,5,16] pk, float[1,2,5,16] pv"
CASES = {
    "grouped-query attention": (
        f"""g ({QUERY}, {CACHE}) => (y, nk, nv) {{
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>
            (q, k, v, pk, pv, last, all) }}""",
        {"last": np.int32([7]), "all": np.array(8, "int32")},
    ),
    "four-bit product": (
        """g (float[2,3,64] x) => (y) {
        y = com.microsoft.MatMulNBits<K=64, N=48, bits=4, block_size=32>(x, w, s) }""",
        {"w": ones(48, 2, 16, dtype="uint8"), "s": ones(96)},
    ),
    "rotary embedding": (
        "g (float[1,3,64] x) => (y) { y = com.microsoft.RotaryEmbedding(x, at, c, c) }",
        {"at": np.int64([[0, 1, 2]]), "c": ones(9, 8)},
    ),
    "skip norm": (
        "g (float[1,3,8] x) => (y) { y = com.microsoft.SkipLayerNormalization(x, x, s) }",
        {"s": ones(8)},
    ),
    "simplified skip norm": (
        "g (float[1,3,8] x) => (y) { y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, s) }",
        {"s": ones(8)},
    ),
    "packed table": (
        """g (int64[1,4] i) => (y) {
        y = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(e, i, s) }""",
        {"e": ones(10, 32, dtype="uint8"), "s": ones(10, 2)},
    ),
    "fused convolution": (
        'g (float[1,3,8,8] x) => (y) { y = com.microsoft.FusedConv<activation="Relu">(x, w) }',
        {"w": ones(4, 3, 3, 3)},
    ),
    **{
        name: (
            f"g (uint8[1,3,8,8] x) => (y) {{ y = com.microsoft.{name}{options}(x, s, z, s, z) }}",
            {"s": ones(), "z": ones(dtype="uint8")},
        )
        for name, options in {
            "QLinearGlobalAveragePool": "",
            "QLinearAveragePool": "<kernel_shape=[2,2], strides=[2,2]>",
        }.items()
    },
    **{
        f"QGemm with {count} operands": (
            f"g (uint8[2,8] x) => (y) {{ y = com.microsoft.QGemm<transB=1>({operands}) }}",
            {"s": ones(), "z": ones(dtype="uint8"), "w": ones(4, 8, dtype="uint8")},
        )
        for count, operands in {6: "x, s, z, w, s, z", 9: 'x, s, z, w, s, z, "", s, z'}.items()
    },
    "product of transposed batches": (
        """g (float[5,2,3] x, float[2,5,7] w) => (y) {
        y = com.microsoft.FusedMatMul<transBatchA=1, transA=1>(x, w) }""",
        {},
    ),
    "sixteen-bit integer product": (
        "g (int16[2,8] x, int16[8,3] w) => (y) { y = com.microsoft.MatMulInteger16(x, w) }",
        {},
    ),
    "sixteen-bit quantization": (
        """g (float[2,8] x) => (y) {
        q = com.microsoft.QuantizeLinear(x, s, z)  y = com.microsoft.DequantizeLinear(q, s, z) }""",
        {"s": ones(), "z": ones(dtype="int16")},
    ),
    "bitsandbytes product": (
        """g (float[2,64] x) => (y) {
        y = com.microsoft.MatMulBnb4<K=64, N=8, block_size=64, quant_type=1>(x, w, s) }""",
        {"w": ones(256, dtype="uint8"), "s": ones(8)},
    ),
    "quantized recurrence": (
        """g (float[5,2,4] x) => (y) {
        y = com.microsoft.DynamicQuantizeLSTM<hidden_size=3>
            (x, w, r, "", "", "", "", "", s, z, s, z) }""",
        {
            "w": ones(1, 4, 12, dtype="int8"),
            "r": ones(1, 3, 12, dtype="int8"),
            "s": ones(1),
            "z": ones(1, dtype="int8"),
        },
    ),
    "padding that follows from a shape": (
        """g (float[2,5] x) => (y) {
        s = Shape(x)  m = Mod(s, three)  z = Mul(m, zero)  c = Concat<axis=0>(z, m)
        r = Reshape(c, square)  t = Transpose(r)  p = Reshape(t, flat)  y = Pad(x, p) }""",
        {
            "three": np.int64([3]),
            "zero": np.int64([0]),
            "square": np.int64([2, 2]),
            "flat": np.int64([-1]),
        },
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_shapes_are_those_that_the_runtime_gives(name):
    model = models.parse(*CASES[name])
    graph = tl.load(model)
    batch = {tensor.name: np.ones(tensor.shape, tensor.dtype) for tensor in graph.inputs}
    for output, array in models.run_whole(model, batch).items():
        assert (graph.tensor(output).shape, graph.tensor(output).nbytes) == (
            array.shape,
            array.nbytes,
        )
    assert "no FLOP rule" not in tl.plan(graph, "core").summary()


CNN = """g (float[1,3,32,32] x) => (float[1,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, stem)  b = Relu(a)
    c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
    d = Conv<pads=[1,1,1,1], group=32>(c, depthwise)  e = Add(c, d)
    f = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">
        (e, "", twice)
    g = Conv(f, narrow)  h = Erf(g)  i = Conv<pads=[1,1,1,1]>(h, wide)
    j = AveragePool<kernel_shape=[2,2]>(i)  k = GlobalAveragePool(j)  l = Flatten(k)
    y = Gemm(l, head, bias)
}"""


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("form", [None, "QOperator", "QDQ"])
def test_what_the_runtime_has_quantized_or_optimized_is_sized_and_split(tmp_path, form, optimized):
    shapes = {"stem": (32, 3, 3, 3), "depthwise": (32, 1, 3, 3), "narrow": (28, 32, 1, 1)}
    shapes |= {"wide": (64, 28, 3, 3), "head": (64, 10), "bias": (10,)}
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, "f") for name, shape in shapes.items()}
    original = models.parse(CNN, weights | {"twice": np.float32([1, 1, 2, 2])})
    batch, path = {"x": rng.standard_normal((1, 3, 32, 32), "f")}, tmp_path / "m.onnx"
    onnx.save(original, path)
    if form is not None:
        reader = SimpleNamespace(get_next=partial(next, iter([batch]), None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            path, path, reader, quantization.QuantFormat[form], activation_type=unsigned
        )
    if optimized:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(path), 3
        onnxruntime.InferenceSession(path.read_bytes(), options)

    graph, exposed = tl.load(path), onnx.load(path)
    inner = [name for node in exposed.graph.node for name in node.output if name != "y"]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    for name, real in models.run_whole(exposed, batch).items():
        assert (graph.tensor(name).shape, graph.tensor(name).dtype) == (real.shape, real.dtype)
    assert 0.95 < graph.flops / tl.load(original).flops < 1.2
    plan = tl.evaluate(graph, "2xcore", np.arange(graph.num_nodes) % 2)
    assert tl.split(path, plan, tmp_path / "stages", inputs=batch).verified == ["y"]


@pytest.mark.parametrize("name", ["?", "batch size", "input:0_dim0", "a-b", "max", "1/0", "n("])
def test_a_dimension_may_have_any_name(tmp_path, name):
    model = models.parse(
        "g (float[n,4] x) => (float[m,4] y) { t = Concat<axis=0>(x, x)  y = Neg(t) }"
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    plan = tl.evaluate(tl.load(model, dims={name: 2}), "2xcore", [0, 1])
    tl.split(model, plan, tmp_path / "stages")
    with tl.Pipeline.load(tmp_path / "stages") as pipeline:
        np.testing.assert_equal(pipeline.run({"x": ones(3, 4)})["y"], -ones(6, 4))


def test_two_dimensions_that_are_both_a_question_mark_may_differ(tmp_path):
    model = models.parse("g (float[a,b] x) => (float[c,d] y) { t = Transpose(x)  y = Neg(t) }")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "?"
    plan = tl.evaluate(tl.load(model, shapes={"x": (2, 3)}), "2xcore", [0, 1])
    assert tl.split(model, plan, tmp_path / "s", inputs={"x": ones(2, 3)}).verified == ["y"]


def test_a_loop_with_an_unknown_trip_count_gives_only_least_figures(cli):
    known = models.parse(models.LOOP)
    unknown = models.parse(models.LOOP.replace("Loop(n,", 'Loop("",'))
    for model, is_least in ((known, False), (unknown, True)):
        onnx.save(model, "m.onnx")
        assert ("at least" in cli("analyze", "m.onnx").stdout) == is_least
        assert ("at least" in cli("plan", "m.onnx", "--devices", "T4").stdout) == is_least


def test_a_four_bit_product_costs_as_any_other():
    graph = tl.load(models.parse(*CASES["four-bit product"]))
    assert (graph.flops, graph.weight_bytes) == (2 * 6 * 64 * 48, 64 * 48 // 2 + 4 * 96)


def test_sizes_that_are_data_are_not_guessed():
    text = "g (float[100] x, int64[2] s) => (a, b) { a, b = Split(x, s) }"
    assert tl.load(models.parse(text)).tensor("a").shape is None


def test_each_token_reaches_only_its_experts():
    text = """g (float[10,16] x, float[10,8] r) => (y) {
        y = com.microsoft.MoE<k=2, activation_type="relu">(x, r, up, "", down) }"""
    graph = tl.load(models.parse(text, {"up": ones(8, 32, 16), "down": ones(8, 16, 32)}))
    assert graph.flops == pytest.approx(10 * 2 * (2 * 2 * 16 * 32), rel=0.05)


@pytest.mark.torch
def test_modules_come_from_the_metadata_of_pytorchs_exporter():
    model = models.mlp()
    scopes = "['', 'head', 'head.proj', 'linear_1']"
    model.graph.node[2].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    rules = tl.Constraints(pins={"head": "cpu", "h_node": "gpu"})
    plan = tl.plan(tl.load(model, dims={"batch": 1}), "T4+cpu", constraints=rules)
    assert str(plan.device_of("y_node")) == "cpu:0"
