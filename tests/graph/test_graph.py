import json
import pickle
import random
import re

import numpy as np
import opt_einsum
import pytest

import tensorlogic as tl


def test_shapes_and_flops_follow_from_the_operands(diamond):
    assert [diamond.node(i).flops for i in range(5)] == [48, 8, 8, 8, 8]
    assert diamond.flops == 80
    assert [(t.name, t.shape, t.dtype, t.nbytes) for t in diamond.outputs] == [
        ("s", (2,), "float64", 16)
    ]


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("ii->i", [(3, 3)]),
        ("ii", [(3, 3)]),
        ("...ij,...jk->...ik", [(5, 1, 2, 3), (7, 3, 4)]),
        ("i...,i...", [(3, 2), (3, 4, 1)]),
        ("Ab, bC -> CA", [(2, 3), (3, 4)]),
        ("ij,ij->ij", [(1, 3), (2, 3)]),
        (",i->i", [(), (0,)]),
    ],
)
def test_einsum_shapes_are_numpys(spec, shapes):
    g = tl.Graph()
    result = g.einsum(spec, *(g.input(f"x{i}", shape) for i, shape in enumerate(shapes)))
    assert result.shape == np.einsum(spec, *map(np.zeros, shapes)).shape


def test_an_einsum_costs_no_more_than_opt_einsums_best_order():
    rng = random.Random(0)
    for _ in range(100):
        extent = {label: rng.randint(2, 9) for label in "abcdefg"}
        terms = [
            "".join(rng.sample("abcdefg", rng.randint(1, 3))) for _ in range(rng.randint(2, 5))
        ]
        used = sorted(set("".join(terms)))
        spec = f"{','.join(terms)}->{''.join(rng.sample(used, min(len(used), rng.randint(0, 2))))}"
        shapes = [tuple(extent[label] for label in term) for term in terms]
        g = tl.Graph()
        g.einsum(spec, *(g.input("x", shape) for shape in shapes))
        _, best = opt_einsum.contract_path(spec, *shapes, shapes=True, optimize="optimal")
        assert 0 < g.flops <= best.opt_cost, spec


def test_a_chain_of_matrices_is_multiplied_in_steps():
    g = tl.Graph()
    g.einsum("ab,bc,cd->ad", *(g.input("x", shape) for shape in [(2, 3), (3, 4), (4, 5)]))
    assert g.flops == 2 * 2 * 3 * 4 + 2 * 2 * 4 * 5


DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]


@pytest.mark.parametrize("left", DTYPES)
def test_operands_broadcast_and_promote_as_in_numpy(left):
    g, a = tl.Graph(), np.ones((3, 1), left)
    for right in DTYPES:
        b = np.ones(4, right)
        for name in ("add", "divide"):
            got = g.binary(name, g.input("a", a.shape, left), g.input("b", b.shape, right))
            assert (got.shape, got.dtype) == ((3, 4), getattr(np, name)(a, b).dtype.name)
    for scalar in (2, 0.5):
        got = g.binary("mul", g.input("a", a.shape, left), g.constant(scalar))
        assert got.dtype == (a * scalar).dtype.name


def test_reductions_take_axes_in_any_order_or_none():
    g = tl.Graph()
    x = g.input("x", (2, 3, 4))
    shapes = [g.reduce("SUM", x, axes).shape for axes in ([1, 0], [-1], [])]
    assert shapes == [(4,), (2, 3), (2, 3, 4)]


def test_without_shapes_a_node_costs_by_its_kind():
    g = tl.Graph()
    x = g.input("x", None)
    g.einsum("ab,bc->ac", x, x), g.unary("relu", x), g.binary("add", x, x)
    g.reduce("sum", x, [0, 1])
    assert tl.analyze_timing(g).cost.tolist() == [37, 2, 3, 5]


def test_a_tied_weight_counts_once():
    g = tl.Graph()
    w, x = g.weight("w", (4, 4)), g.input("x", (4,))
    g.einsum("ij,j->i", w, g.einsum("ij,j->i", w, x))
    assert g.weight_bytes == 64


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda g, x: g.unary("relux", x), tl.GraphError, "Use one of: relu"),
        (lambda g, x: g.binary("add", x, g.tensor("y")), tl.ShapeError, "(2, 3)"),
        (lambda g, x: g.binary("add", x, 1), tl.GraphError, "constant()"),
        (lambda g, x: g.reduce("sum", x, [0, -2]), tl.GraphError, "repeat axis 0"),
        (lambda g, x: g.reduce("sum", x, [2]), tl.ShapeError, "2"),
        (lambda g, x: g.reduce("sum", x, [0.5]), TypeError, "integer"),
        (lambda g, x: g.einsum("ij->ii", x), tl.GraphError, "'i'"),
        (lambda g, x: g.einsum("ij->k", x), tl.GraphError, "'k'"),
        (lambda g, x: g.einsum("ij,jk", x), tl.GraphError, "2 operands"),
        (lambda g, x: g.einsum("ij,jk", x, x), tl.ShapeError, "'j'"),
        (lambda g, x: g.input("z", (-1,)), tl.ShapeError, "-1"),
        (lambda g, x: g.input("z", (2,), "flaot32"), tl.GraphError, "Unknown dtype"),
        (lambda g, x: g.input("z", (2**40, 2**40)), OverflowError, "exceeds"),
        (lambda g, x: g.task(cost=-1), tl.GraphError, "-1"),
        (lambda g, x: g.task(outputs=[1.5]), tl.GraphError, "1.5"),
        (lambda g, x: g.add_dependency(0, 7), tl.GraphError, "no node"),
        (lambda g, x: g.unary("relu", tl.Graph().input("z", ())), tl.GraphError, "another graph"),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(build, error, message):
    g = tl.Graph()
    x, _ = g.input("x", (2, 3)), g.input("y", (4,))
    before = pickle.dumps(g)
    with pytest.raises(error, match=re.escape(message)):
        build(g, x)
    assert pickle.dumps(g) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"src": [0, 1], "dst": [1]}, "must match"),
        ({"src": [-1], "dst": [1]}, "negative"),
        ({"src": [0.0], "dst": [1.0]}, "integers"),
        ({"src": [[0]], "dst": [[1]]}, "rank"),
        ({"src": [0], "dst": [5], "num_nodes": 3}, "node 5"),
        ({"src": [0], "dst": [4_000_000_000]}, "limits"),
        ({"src": [0], "dst": [1], "num_nodes": 2, "cost": [1, 2, 3]}, "one per node"),
        ({"src": [0], "dst": [1], "cost": [1, -2]}, "negative"),
        ({"src": [0], "dst": [1], "edge_cost": [1, 2]}, "one per edge"),
        ({"src": [0], "dst": [1], "edge_cost": [1], "nbytes": [1, 1]}, "not both"),
    ],
)
def test_bad_edge_arrays_are_refused(arguments, message):
    with pytest.raises(tl.GraphError, match=message):
        tl.Graph.from_edges(**arguments)


def test_a_repeated_edge_keeps_its_greatest_cost():
    g = tl.Graph.from_edges([0, 0], [1, 1], edge_cost=[3, 9])
    assert tl.evaluate(g, 2, [0, 1]).latency_ns == 1 + 9 + 1


def test_a_plan_keeps_the_graph_as_it_was(diamond):
    plan = tl.plan(diamond, 2)
    diamond.unary("exp", diamond.outputs[0])
    plan.check()
    assert (plan.graph.num_nodes, len(tl.plan(diamond, 2).assignment)) == (5, 6)


def test_a_saved_graph_loads_whole(diamond, tmp_path):
    a = diamond.task("ré\n<b>", outputs=[8, None], cost={"cpu": 9, "gpu:1": 2}, resident_bytes=7)
    diamond.add_dependency(a, diamond.task(inputs=a.outputs[:1], module="m.0", backward=True))
    diamond.constant([1.5, 2.5])
    diamond.save(tmp_path / "a.json")
    loaded = tl.load(tmp_path / "a.json")
    assert pickle.dumps(loaded) == pickle.dumps(diamond)
    assert (loaded.node(5).name, loaded.node(6).module) == ("ré\n<b>", "m.0")
    assert [t.nbytes for t in loaded.node(5).outputs] == [8, None]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version 2"),
        ('"operands":[0,1]', '"operands":[0,99]', "no tensor 99"),
        ('"results":[3]', '"results":[2]', "two producers"),
        ('"shape":[2]', '"shape":[3]', "type its operands imply"),
        ('"relu"', '"rilu"', "rilu"),
        ('"outputs":[', '"outputs":', "not a valid"),
    ],
)
def test_a_damaged_graph_file_is_refused(diamond, tmp_path, old, new, message):
    path = tmp_path / "g.json"
    diamond.save(path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(tl.TensorLogicError, match=message):
        tl.load(path)


def test_names_are_found_while_a_graph_grows():
    g = tl.Graph()
    g.input("n0", (4,))
    for at in range(300):
        made = g.unary("relu", g.tensor(f"n{at}"), name=f"n{at + 1}")
        assert (g.tensor(f"n{at + 1}"), g.node(f"n{at + 1}").index) == (made, at)


@pytest.mark.parametrize("setting", [{"cost_error": -5}, {"noise": [["cpu", -0.1]]}])
def test_a_file_with_a_negative_error_is_refused(setting, diamond, tmp_path):
    diamond.save(path := tmp_path / "graph.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"setting": setting}), "utf-8")
    with pytest.raises(tl.FormatError, match="negative"):
        tl.load(path)
