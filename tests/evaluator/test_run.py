import json
import random
import threading
import tracemalloc

import numpy as np
import pytest

import tensorlogic as tl

UNARY = {
    "relu": lambda a: np.maximum(a, 0),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "one_minus": lambda a: 1 - a,
    "negate": np.negative,
    **{name: getattr(np, name) for name in ["abs", "sqrt", "floor", "ceil", "round"]},
    **{name: getattr(np, name) for name in ["tanh", "exp", "log", "sin", "cos", "tan"]},
}
BINARY = {
    **{name: getattr(np, name) for name in ["add", "subtract", "multiply", "divide", "power"]},
    "min": np.minimum,
    "max": np.maximum,
    "or_max": np.maximum,
    "eq": lambda a, b: abs(a - b) < 1e-10,
    "lt": np.less,
    "gt": np.greater,
    "lte": np.less_equal,
    "gte": np.greater_equal,
    "or_prob_sum": lambda a, b: a + b - a * b,
    "nand": lambda a, b: 1 - a * b,
    "nor": lambda a, b: 1 - np.maximum(a, b),
    "xor": lambda a, b: a + b - 2 * a * b,
}
REDUCE = {"sum": np.sum, "max": np.max, "min": np.min, "mean": np.mean, "product": np.prod}
ROUNDED = {"sigmoid", "tanh", "exp", "log", "sin", "cos", "tan", "power"}
SPECIAL = [0.0, -0.0, 0.5, 1.5, 2.5, -2.0, 1e-30, 90.0, -90.0, 1e30, np.inf, -np.inf, np.nan]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run_one(build, *arrays, threads=None):
    g = tl.Graph()
    g.output(build(g, *(g.input(f"x{i}", a.shape, a.dtype) for i, a in enumerate(arrays))))
    inputs = {f"x{i}": array for i, array in enumerate(arrays)}
    [result] = tl.run(tl.fuse_all(g)[0], inputs, threads=threads).values()
    assert (result.shape, result.dtype) == (g.outputs[0].shape, g.outputs[0].dtype)
    return result


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", UNARY | BINARY)
def test_each_operation_is_numpys_to_the_bit_or_within_four_ulp(name, dtype):
    a = np.array([*SPECIAL, *np.random.default_rng(0).normal(0, 4, 500)], dtype)
    operands = [a] if name in UNARY else [a[:, None], a[:40]]
    got = run_one(lambda g, *x: (g.unary if name in UNARY else g.binary)(name, *x), *operands)
    if name in ROUNDED:
        exact = (UNARY | BINARY)[name](*(x.astype("float64") for x in operands)).astype(dtype)
        tolerance = {"rtol": 4 * np.finfo(dtype).eps, "atol": np.finfo(dtype).tiny}
        np.testing.assert_allclose(got, exact, **tolerance)
    elif (name, dtype) != ("eq", "float16"):
        np.testing.assert_array_equal(got, (UNARY | BINARY)[name](*operands))
    else:
        np.testing.assert_array_equal(got, np.equal(*operands) & np.isfinite(operands[0]))


def test_integers_and_booleans_go_through_numpy():
    a, b = np.arange(6, dtype="uint8"), np.arange(6, dtype="uint8")[::-1]
    got = run_one(lambda g, a, b: g.binary("mul", g.binary("sub", a, b), g.constant(3)), a, b)
    np.testing.assert_array_equal(got, (a - b) * 3)
    got = run_one(lambda g, a, b: g.reduce("sum", g.binary("xor", a, b), [0]), a > 1, b > 1)
    assert got == np.sum((a > 1) ^ (b > 1))


def test_integers_compare_without_wrapping():
    x = np.array([-64, 3, 64], "int8")
    assert run_one(lambda g, x: g.binary("eq", x, g.constant(64)), x).tolist() == [0, 0, 1]
    assert run_one(lambda g, x: g.binary("lt", x, g.constant(300)), x).tolist() == [1, 1, 1]


def test_axes_may_come_in_any_order():
    got = run_one(lambda g, x: g.reduce("sum", x, [1, 0]), np.arange(24.0).reshape(2, 3, 4))
    assert got.tolist() == [60, 66, 72, 78]


@pytest.mark.parametrize("op", REDUCE)
@pytest.mark.parametrize("shape", [(3, 70_000, 2), (300, 5, 300), (2, 150, 1100), (40, 30, 7)])
def test_reductions_over_any_axes_of_any_layout(op, shape):
    base = np.random.default_rng(0).uniform(0.999, 1.001, (*shape[:2], 2 * shape[2]))
    for a in (base[..., : shape[2]].copy(), base[::-1, :, ::2], np.asfortranarray(base[..., ::2])):
        for axes in ([0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2]):
            got = run_one(lambda g, x, axes=axes: g.reduce(op, g.unary("abs", x), axes), a)
            np.testing.assert_allclose(got, REDUCE[op](a, axis=tuple(axes)), rtol=1e-11)


@pytest.mark.parametrize(("dtype", "big"), [("float32", 2.0**25), ("float64", 2.0**54)])
def test_sums_are_accurate_and_do_not_depend_on_the_threads(dtype, big):
    a = np.ones((400_000, 3), dtype)
    a[0], a[-1] = big, -big
    assert run_one(lambda g, x: g.reduce("sum", x, [0]), a).tolist() == [399_998] * 3
    noise = np.random.default_rng(0).normal(size=1_000_003).astype(dtype)
    sums = {run_one(lambda g, x: g.reduce("sum", x, [0]), noise, threads=n)[()] for n in (1, 2, 7)}
    assert len(sums) == 1


def random_graph(seed, with_einsums):
    """A graph, its inputs, and its outputs by plain NumPy."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    g, inputs, values = tl.Graph(), {}, []
    full = rng.choices([0, 1, 2, 3, 3, 3, 5, 5], k=3)

    def source(shape):
        array = numbers.integers(-3, 4, shape) / 2
        if not with_einsums:
            array = np.where(numbers.random(shape) < 0.05, rng.choice(SPECIAL[-3:]), array)
        inputs[name := f"x{len(inputs)}"] = array
        return g.input(name, shape, "float64"), array

    values += [source([rng.choice([n, n, 1]) for n in full[rng.randint(0, 3) :]]) for _ in range(3)]
    values.append((g.constant(0.5), np.array(0.5)))
    exact = [name for name in UNARY | BINARY if name not in {*ROUNDED, "divide", "sqrt"}]
    for _ in range(rng.randint(1, 12)):
        (x, a), (y, b) = rng.choice(values[-2:]), rng.choice(values)
        name, form = rng.choice(exact), rng.random()
        try:
            if with_einsums and form < 0.6:
                term = "".join(rng.choices("abcde", k=a.ndim))
                other = "".join(rng.choices("abcde", k=rng.randint(0, 2)))
                y, b = source([a.shape[term.index(c)] if c in term else 2 for c in other])
                kept = rng.sample(sorted({*term, *other}), rng.randint(0, len({*term, *other})))
                spec = f"{term},{other}->{''.join(kept)}"
                array = np.einsum(spec, a, b)
                tensor = g.einsum(spec, x, y)
            elif form > 0.8:
                name = rng.choice(["sum", "max", "min"])
                axes = rng.sample(range(a.ndim), rng.randint(0, a.ndim))
                array = REDUCE[name](a, axis=tuple(axes))
                tensor = g.reduce(name, x, axes)
            else:
                array = UNARY[name](a) if name in UNARY else BINARY[name](a, b)
                tensor = g.unary(name, x) if name in UNARY else g.binary(name, x, y)
        except ValueError:
            continue
        values.append((tensor, np.asarray(array, "float64")))
    outputs = dict([values[-1], rng.choice(values)])
    g.output(*outputs)
    return g, inputs, list(outputs.values())


@pytest.mark.parametrize("with_einsums", [False, True])
def test_fused_equals_unfused_equals_numpy(with_einsums):
    merged = 0
    for seed in range(400):
        g, inputs, expected = random_graph(seed, with_einsums)
        fused, stats = tl.fuse_all(g)
        merged += stats.ops_fused
        assert fused.flops <= g.flops
        assert tl.fuse_all(fused)[1] == tl.FusionStats()
        for form in (g, fused, tl.plan(fused, 3, "round-robin") if fused.num_nodes else g):
            for got, wanted in zip(tl.run(form, inputs).values(), expected, strict=True):
                np.testing.assert_allclose(got, wanted, 1e-12, 1e-12, strict=True, err_msg=seed)
    assert merged > 600


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("...ij,...jk->...ik", [(5, 1, 2, 3), (7, 3, 4)]),
        ("iij,jk,l->ki", [(3, 3, 2), (2, 4), (5,)]),
        ("ij,ij->j", [(1, 3), (2, 3)]),
        (",".join(a + b for a, b in zip("abcdefghijk", "bcdefghijka", strict=True)), [(2, 2)] * 11),
    ],
)
def test_einsums_are_numpys(spec, shapes):
    arrays = [np.random.default_rng(i).normal(size=shape) for i, shape in enumerate(shapes)]
    got = run_one(lambda g, *operands: g.einsum(spec, *operands), *arrays)
    np.testing.assert_allclose(got, np.einsum(spec, *arrays))


def test_each_device_of_a_plan_is_a_thread(diamond, monkeypatch):
    from tensorlogic.evaluator import running as module

    seen, evaluate = [], module.evaluate

    def spy(recipe, *rest):
        seen.append((recipe[-1].op, threading.get_ident()))
        return evaluate(recipe, *rest)

    monkeypatch.setattr(module, "evaluate", spy)
    inputs = {"a": np.ones((2, 3)), "b": np.ones((3, 4))}
    tl.run(tl.evaluate(diamond, 2, [0, 1, 1, 0, 0], order=[0, 2, 1, 3, 4]), inputs)
    assert [op for op, thread in seen if thread != seen[0][1]] == ["sigmoid", "relu"]


def test_a_failing_device_stops_the_others():
    g = tl.Graph()
    x = g.input("x", (2,), "int32")
    g.output(g.unary("abs", g.binary("power", x, x)))
    with pytest.raises(tl.GraphError, match="'power'"):
        tl.run(tl.evaluate(g, 2, [1, 0]), {"x": [-1, 2]})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"b": None}, tl.GraphError, "'b' is missing"),
        ({"b": np.ones((4, 3))}, tl.ShapeError, r"'b' has shape \(4, 3\)"),
        ({"c": 1}, tl.GraphError, "no input named 'c'"),
        ({"b": np.ones((3, 4), complex)}, tl.GraphError, "'b' must be an array of float64"),
        ({"b": [[1], [1, 2]]}, tl.GraphError, "'b' must be an array"),
    ],
)
def test_a_bad_input_is_named(diamond, change, error, message):
    inputs = {"a": np.ones((2, 3)), **change}
    with pytest.raises(error, match=message):
        tl.run(diamond, {name: value for name, value in inputs.items() if value is not None})


def test_an_opaque_node_is_named(diamond):
    diamond.task("mystery")
    with pytest.raises(tl.GraphError, match="'mystery' is an opaque"):
        tl.run(diamond, {})


def logic_graph(tensors, *nodes):
    """The last tensor is the output. A node is an op, its operands and its result."""
    listed = [{"op": op, "inputs": inputs, "outputs": [result]} for op, inputs, result in nodes]
    return {"tensors": tensors, "nodes": listed, "inputs": [], "outputs": [len(tensors) - 1]}


def einsum(spec):
    return {"Einsum": {"spec": spec}}


COUNT = logic_graph(
    ["edge[ab]", "const_0.5", "temp_0", "temp_1"],
    ({"Reduce": {"op": "sum", "axes": [1]}}, [2], 3),
    ({"ElemBinary": {"op": "GreaterThan"}}, [0, 1], 2),
)


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (tmp_path / "g.json").write_text(json.dumps(content))
        return tl.load(tmp_path / "g.json", **options)

    return load


@pytest.mark.parametrize(
    "content", [COUNT, {"version": "1.2.0", "graph": COUNT}, {"graph": json.dumps(COUNT), "x": 1}]
)
def test_logic_graphs_load_from_each_envelope(load, content):
    edge = [[0.9, 0.6], [0.1, 0.7]]
    for g in (load(content), tl.fuse_all(load(content, shapes={"edge": (2, 2)}))[0]):
        assert tl.run(g, {"edge": edge})["temp_1"].tolist() == [2, 1]
        assert tl.run(g, {"edge[ab]": edge, "const_0.5": 0.8})["temp_1"].tolist() == [1, 0]


def test_a_label_that_only_the_result_has_broadcasts(load):
    content = logic_graph(["p[a]", "q[cb]", "out"], (einsum("a->ba"), [0], 2))
    assert load(content, shapes={"p": [2], "out": [3, 2]}).outputs[0].shape == (3, 2)
    got = tl.run(load(content), {"p": [1, 2], "q": np.ones((1, 3))})
    assert got["out"].tolist() == [[1, 2]] * 3
    with pytest.raises(tl.ShapeError, match="extent of 'b'"):
        tl.run(load(content), {"p": [1, 2]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": "2.0.0", "graph": COUNT}, "version 2.0.0"),
        ({**COUNT, "outputs": [9]}, "no tensor 9"),
        ({**COUNT, "nodes": COUNT["nodes"] * 2}, "two producers"),
        (logic_graph(["a"], (einsum("a->a"), [0], 0)), "cycle"),
        (logic_graph(["a", "b"], (einsum("a,b->a"), [0], 1)), "2 operands"),
        (logic_graph(["a", "b"], (einsum("a-a"), [0], 1)), "a-a"),
        (logic_graph(["a", "b"], ({"ElemUnary": {"op": "gelu"}}, [0], 1)), "gelu"),
        (logic_graph(["a", "b"], ({"Conv": {}}, [0], 1)), "Conv"),
        ({}, "tensors"),
    ],
)
def test_a_bad_logic_graph_is_refused(load, content, message):
    with pytest.raises(tl.TensorLogicError, match=message):
        load(content)


def test_three_hops_run_fused_without_their_four_axis_intermediate(load):
    content = logic_graph(
        ["road[bc]", "road[cd]", "t0", "road[da]", "t1", "t2", "out"],
        (einsum("bc,cd->bcd"), [0, 1], 2),
        (einsum("bcd,da->bcda"), [2, 3], 4),
        (einsum("bcda->bca"), [4], 5),
        (einsum("bca->ba"), [5], 6),
    )
    road = np.random.default_rng(0).random((300, 300))
    tracemalloc.start()
    got = tl.run(tl.fuse_all(load(content))[0], {"road": road})["out"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(got, road @ road @ road)
    assert peak < 3 * road.nbytes


@pytest.mark.parametrize("name", ["abs", "negate", "sqrt", "floor", "ceil"])
def test_complex_numbers_are_numpys_or_refused_as_it_refuses_them(name):
    g, z = tl.Graph(), np.complex64([3 + 4j])
    g.output(g.unary(name, g.input("x", z.shape, z.dtype), name="y"))
    try:
        expected = getattr(np, name.replace("negate", "negative"))(z)
    except TypeError:
        with pytest.raises(tl.TensorLogicError, match="complex"):
            tl.run(g, {"x": z})
    else:
        np.testing.assert_allclose(tl.run(g, {"x": z})["y"], expected, strict=True)


def test_a_sum_of_no_terms_is_zero_whatever_the_other_operand_holds():
    g = tl.Graph()
    g.output(g.einsum("i,j->", g.input("a", [1]), g.input("b", [0]), name="y"))
    assert tl.run(g, {"a": [np.inf], "b": []}) == {"y": 0}
