import itertools
import json
import pickle
import random

import onnx_models
import opt_einsum
import pytest

import tensorlogic as tl
from tensorlogic import FusionStats

PASSES = [tl.fuse_elementwise, tl.fuse_map_reduce, tl.fuse_einsum, tl.fuse_all]


def groups(graph):
    return [graph.node(i).members for i in range(graph.num_nodes)]


@pytest.mark.parametrize(
    ("fuse", "members", "stats"),
    [
        (tl.fuse_elementwise, [[0], [1, 2, 3], [4]], FusionStats(3, 1, 92 / 52)),
        (tl.fuse_map_reduce, [[0], [1], [2], [3, 4]], FusionStats(2, 1, 92 / 76)),
        (tl.fuse_einsum, [[0], [1], [2], [3], [4]], FusionStats()),
        (tl.fuse_all, [[0], [1, 2, 3, 4]], FusionStats(4, 1, 92 / 36)),
    ],
)
def test_each_pass_rewrites_the_diamond_once(diamond, fuse, members, stats):
    fused, got = fuse(diamond)
    assert (groups(fused), got, fused.flops, diamond.num_nodes) == (members, stats, 80, 5)
    assert fused.outputs[0].name == "s"
    assert fuse(fused)[1] == FusionStats()


def test_an_output_is_never_fused_away(diamond):
    diamond.output(diamond.tensor("w"))
    fused, stats = tl.fuse_all(diamond)
    assert (stats, [t.name for t in fused.outputs]) == (FusionStats(3, 1, 92 / 52), ["s", "w"])


def test_statistics_count_the_nodes_that_were_given(diamond):
    assert tl.fuse_all(tl.fuse_elementwise(diamond)[0])[1] == FusionStats(2, 1, 52 / 36)


def test_a_smaller_producer_is_left_out_unless_it_is_a_scalar():
    g = tl.Graph()
    row, scalar = g.unary("exp", g.input("row", (4,))), g.unary("exp", g.input("scalar", ()))
    g.output(g.binary("add", g.binary("mul", g.input("x", (3, 4)), row), scalar))
    assert groups(tl.fuse_all(g)[0]) == [[0], [1, 2, 3]]


def test_a_value_that_two_groups_read_survives():
    g = tl.Graph()
    shared = g.unary("exp", g.input("x", (4,)))
    g.output(g.reduce("sum", shared, [0]), g.binary("mul", shared, shared))
    assert tl.fuse_all(g)[1] == FusionStats()


def test_an_order_only_edge_keeps_a_node_apart(diamond):
    diamond.add_dependency(diamond.tensor("u"), diamond.tensor("v"))
    assert groups(tl.fuse_all(diamond)[0]) == [[0], [1], [2], [3, 4]]


@pytest.mark.parametrize(
    ("constraints", "members"),
    [
        ({"pins": {"u": "cpu", "s": "gpu"}}, [[0], [1, 2, 3], [4]]),
        ({"pins": {"v": "gpu:1", "u": "gpu:0"}}, [[0], [1], [2, 3, 4]]),
        ({"pins": {"v": "gpu:1", "u": "gpu"}}, [[0], [1, 2, 3, 4]]),
        ({"pins": {"t": "cpu", "w": "gpu"}, "together": [["t", "u"]]}, [[0], [1], [2, 3, 4]]),
    ],
)
def test_nodes_that_constraints_keep_apart_stay_apart(diamond, constraints, members):
    constraints = tl.Constraints(**constraints)
    fused, _ = tl.fuse_all(diamond, constraints=constraints)
    assert groups(fused) == members
    assert tl.plan(fused, "cpu:0,gpu:0,gpu:1", constraints=constraints).fits


def two_einsums(first, second, *shapes):
    g = tl.Graph()
    a, b, *rest = (g.input(f"x{i}", shape) for i, shape in enumerate(shapes))
    g.output(g.einsum(second, g.einsum(first, a, b), *rest))
    return tl.fuse_einsum(g)


@pytest.mark.parametrize(
    ("first", "second", "shapes", "spec", "flops", "speedup"),
    [
        ("ij,jk->ik", "ij,jk->ik", [(2, 3), (3, 4), (4, 5)], "ab,bc,cd->ad", 128, 1.0),
        ("ij,jk->ik", "ii->", [(2, 3), (3, 2)], "ab,ba->", 12, 21 / 13),
        ("bc,ca->bca", "bca->ba", [(3, 3), (3, 3)], "ab,bc->ac", 54, 3.0),
        ("ij,jk->ik", "ij,jk->ik", [None] * 3, "ab,bc,cd->ad", None, None),
    ],
)
def test_einsums_merge_and_are_relettered(first, second, shapes, spec, flops, speedup):
    fused, stats = two_einsums(first, second, *shapes)
    assert (fused.node(0).spec, fused.node(0).flops) == (spec, flops)
    assert stats == FusionStats(2, 1, speedup)


@pytest.mark.parametrize("length", [3, 8, 20, 70])
def test_a_merged_chain_never_costs_more_and_is_optimal_when_short(length):
    for seed in range(20):
        extents = random.Random(seed).choices(range(1, 30), k=length + 1)
        g, shapes = tl.Graph(), list(itertools.pairwise(extents))
        x, *rest = (g.input("x", shape) for shape in shapes)
        for operand in rest:
            x = g.einsum("ij,jk->ik", x, operand)
        fused, _ = tl.fuse_einsum(g)
        assert fused.flops <= g.flops
        assert max(len(fused.node(i).inputs) for i in range(fused.num_nodes)) == min(length, 32)
        assert tl.fuse_einsum(fused)[1] == FusionStats()
        if length <= 8 and 1 not in extents:
            path = opt_einsum.contract_path(fused.node(0).spec, *shapes, shapes=True, optimize="dp")
            assert fused.flops == path[1].opt_cost


def test_an_einsum_that_only_drops_labels_is_a_sum():
    g = tl.Graph()
    g.output(g.einsum("ba->a", g.einsum("ab->ba", g.unary("exp", g.input("x", (2, 3))))))
    assert groups(tl.fuse_map_reduce(g)[0]) == [[0], [1], [2]]
    assert groups(tl.fuse_all(g)[0]) == [[0, 1, 2]]


def test_a_chain_100000_deep_becomes_one_node():
    g = tl.Graph()
    x = g.input("x", (2,))
    for _ in range(100_000):
        x = g.unary("negate", x)
    g.output(x)
    fused, stats = tl.fuse_all(g)
    assert stats == FusionStats(100_000, 1, 100_000)
    assert next(iter(tl.run(fused, {"x": [1, 2]}).values())).tolist() == [1, 2]


def test_a_fused_graph_saves_grows_and_hides_what_is_gone(diamond):
    fused = pickle.loads(pickle.dumps(tl.fuse_all(diamond)[0]))
    assert [tensor.name for tensor in fused.inputs] == ["a", "b"]
    with pytest.raises(tl.GraphError, match="fused away"):
        fused.unary("exp", fused.tensor(diamond.tensor("u").index))
    fused.output(fused.unary("exp", fused.tensor("s"), name="e"))
    assert groups(pickle.loads(pickle.dumps(fused))) == [[0], [1, 2, 3, 4], [5]]


@pytest.mark.parametrize("bad", [[[0, 1]], [[3, 1]], [[1, 3], [1, 3]], [[1, 9]], [[0, 1, 2, 3]]])
def test_a_file_cannot_hold_an_unsound_fusion(diamond, tmp_path, bad):
    path = tmp_path / "g.json"
    diamond.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fusion_groups": bad}))
    with pytest.raises(tl.TensorLogicError, match=r"fusion group|no node 9"):
        tl.load(path)


def test_imported_operators_fuse():
    text = """g (float[8,2] x, float[2,8] v, float[8,2] w) => (y) {
        p = MatMul(x, v)  q = MatMul(p, w)  e = Erf(q)  c = Cast<to=10>(e)  y = ReduceMax(c) }"""
    g = tl.load(onnx_models.parse(text))
    fused, _ = tl.fuse_all(g)
    assert groups(fused) == [[0, 1], [2, 3, 4]]
    assert fused.node(0).flops == 2 * (2 * 8 * 2) * 2 < g.node(0).flops
    devices = {"device": [{"preset": "T4", "unsupported": ["Erf"]}, {"preset": "cpu"}]}
    assert tl.plan(fused, devices, "single").device_of("c") == tl.Device.cpu()


def test_a_plan_of_the_fused_graph_maps_back_to_every_node(diamond, cli):
    diamond.save("g.json")
    options = ["--fuse", "--strategy", "single", "--pin", "2=gpu:1", "-o", "plan.json"]
    assert "fused into 2" in cli("plan", "g.json", "--devices", 2, *options).stdout
    plan = tl.Plan.load("plan.json", diamond)
    assert (plan.assignment.tolist(), plan.order.tolist()) == ([0, 1, 1, 1, 1], [0, 1, 2, 3, 4])
    assert (plan.device_of("u"), plan.peak_bytes[1]) == (tl.Device.gpu(1), 64 + 16)
    again = tl.Plan.load("plan.json", tl.fuse_all(diamond)[0])
    assert again.assignment.tolist() == [0, 1]
    assert pickle.loads(pickle.dumps(again)).value == plan.value
    assert groups(again.with_copies()) == [[0], [1, 2, 3, 4], [5]]
