import json

import numpy as np
import onnx_models
import pytest

import tensorlogic as tl


def advice(graph, category):
    return [r for r in tl.analyze(graph).recommendations if r.category == category]


def test_the_report_of_the_diamond(diamond):
    report = tl.analyze(diamond)
    assert (report.peak_bytes, report.potential_memory_savings) == (336, 80)
    assert report.memory_intensive_ops == [2, 3]
    [level] = report.parallel_opportunities
    assert (level.parallel_nodes, level.estimated_speedup) == ([1, 2], 2.0)
    assert [(r.priority, r.nodes, r.estimated_improvement) for r in report.recommendations] == [
        (9, [1, 2, 3, 4], 92 / 36),
        (7, [1, 2], 80 / 72),
    ]
    assert report.has_critical_recommendations()
    assert report.high_priority_recommendations() == report.recommendations
    assert report.estimated_total_speedup() == 92 / 36 * (80 / 72)
    assert tl.quick_analyze(diamond) == (336, 1)
    for part in ("0.00 MiB", "1. 2 nodes at level 1 (2.00x)", "1. FUSION (2.56x)", "2.84x"):
        assert part in str(report)


def test_an_empty_graph_gives_zeros():
    report = tl.analyze(tl.Graph())
    assert (report.peak_bytes, report.recommendations, tl.quick_analyze(tl.Graph())) == (
        0,
        [],
        (0, 0),
    )
    assert str(report) == "Peak memory: 0.00 MiB\nPotential savings: 0.00 MiB"


def test_unknown_sizes_are_admitted():
    g = tl.Graph()
    g.output(g.unary("exp", g.unary("relu", g.input("x", None))))
    assert tl.analyze(g).peak_bytes is None
    assert advice(g, "FUSION")[0].estimated_improvement == 1.0
    g.task(outputs=[2**20])
    assert "at least 1.00 MiB" in str(tl.analyze(g))


def test_no_level_holds_a_node_and_its_ancestor():
    result = tl.analyze_parallelization(tl.Graph.from_edges([0, 1, 2, 3, 0], [1, 2, 3, 4, 3]))
    assert result.parallel_groups == [[0], [1], [2], [3], [4]]
    assert (result.max_parallelism, result.avg_parallelism, result.estimated_speedup) == (1, 1, 1)


def test_unrelated_neighbours_are_no_reason_to_fuse():
    g = tl.Graph()
    g.output(g.unary("exp", g.input("x", (4,))), g.unary("exp", g.input("y", (4,))))
    assert not advice(g, "FUSION")


def test_memory_advice_says_what_reuse_and_reordering_save():
    g = tl.Graph.from_edges([0, 1], [2, 3], nbytes=[300_000_000, 300_000_000, 1, 1])
    [memory], [tiling] = advice(g, "MEMORY"), advice(g, "GENERAL")
    assert "saves 1 bytes" in memory.description
    assert "300,000,000 more" in memory.description
    assert (memory.nodes, tiling.nodes) == ([2], [0, 1, 2])
    assert not advice(tl.Graph.from_edges([0], [1], nbytes=[10**8, 10**8]), "MEMORY")


@pytest.mark.parametrize(("others", "expected"), [(3, [4 / 3]), (19, [])])
def test_layout_advice_needs_over_five_percent_of_the_traffic(others, expected):
    g = tl.Graph()
    x = g.einsum("ij->ji", g.input("x", (8, 8)))
    for _ in range(others):
        x = g.unary("relu", x)
    assert [r.estimated_improvement for r in advice(g, "LAYOUT")] == pytest.approx(expected)


@pytest.mark.parametrize(("shifted", "nodes"), [(False, [[0, 1, 2]]), (True, [])])
@pytest.mark.parametrize("last", ["div", "log"])
def test_a_softmax_must_subtract_its_maximum(shifted, nodes, last):
    g = tl.Graph()
    x = g.input("x", (8,))
    e = g.unary("exp", g.binary("sub", x, g.reduce("max", x, [0])) if shifted else x)
    total = g.reduce("sum", e, [0])
    g.output(g.binary("div", e, total) if last == "div" else g.unary("log", total))
    assert [r.nodes for r in advice(g, "NUMERICAL")] == nodes


@pytest.mark.parametrize(
    ("dtype", "length", "count"), [("float16", 2049, 1), ("float16", 2048, 0), ("float32", 9999, 0)]
)
def test_a_long_sum_of_16_bit_floats(dtype, length, count):
    g = tl.Graph()
    g.reduce("sum", g.input("x", (3, length), dtype), [1])
    assert len(advice(g, "NUMERICAL")) == count


def test_advice_on_an_onnx_model():
    text = """g (float[4,8] x) => (y) {
        t = Transpose(x)  n = Neg(t)  e = Exp(n)  s = ReduceSum(e)  y = Div(e, s) }"""
    fusion, layout, numerical = tl.analyze(tl.load(onnx_models.parse(text))).recommendations
    assert "Runtimes do some of these fusions themselves" in fusion.description
    assert (fusion.nodes, layout.nodes, numerical.nodes) == ([1, 2], [0], [2, 3, 4])


def test_a_large_graph_stays_on_one_screen(cli):
    ids = np.arange(20_000)
    g = tl.Graph.from_edges(ids, ids + 4, nbytes=np.full(20_004, 2 * 10**8))
    g.save("g.json")
    for shown in (str(tl.analyze(g)), cli("analyze", "g.json").stdout):
        assert len(shown.splitlines()) <= 24
        assert max(map(len, shown.splitlines())) <= 80
    figures = json.loads(cli("analyze", "g.json", "--json").stdout)
    assert (figures["peak_bytes"], len(figures["parallel_opportunities"])) == (10**9, 5001)
    assert figures["modules"] == [{"name": "task", "cost": 20_004, "nodes": 20_004}]
