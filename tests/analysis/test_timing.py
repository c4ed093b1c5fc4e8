import random

import numpy as np
import pytest

import tensorlogic as tl


def test_a_worked_example():
    g = tl.Graph.from_edges([0, 0, 2, 1, 3], [1, 2, 3, 4, 4], cost=[2, 5, 1, 1, 3])
    timing = tl.analyze_timing(g)
    assert timing.level.tolist() == [0, 1, 1, 2, 3]
    assert timing.asap.tolist() == [0, 2, 2, 3, 7]
    assert timing.alap.tolist() == [0, 2, 5, 6, 7]
    assert timing.level_widths().tolist() == [1, 2, 1, 1]
    assert timing.priority_order().tolist() == [0, 1, 4, 2, 3]
    assert timing.critical_path_nodes().tolist() == [0, 1, 4]
    assert (timing.critical_path_edges, timing.max_level()) == (2, 3)
    info = timing.node_info(2)
    assert (info.slack, info.mobility(), info.on_critical_path) == (3, 3, False)
    assert timing.node_info(5) is timing.node_info(-1) is None


def test_order_and_critical_path_match_an_enumeration_of_all_paths():
    for seed in range(200):
        rng = random.Random(seed)
        ids = rng.sample(range(8), 8)
        edges = [(ids[a], ids[b]) for b in range(8) for a in range(b) if rng.random() < 0.3]
        edges += edges[:2]
        cost = [rng.randint(0, 3) for _ in ids]
        timing = tl.analyze_timing(tl.Graph.from_edges(*zip(*edges, strict=True), cost=cost))

        order = []
        for _ in ids:
            waiting = {b for a, b in edges if a not in order}
            order.append(min(set(ids) - waiting - set(order)))
        assert timing.order.tolist() == order

        paths = [[node] for node in ids]
        for path in paths:
            paths += [[*path, b] for a, b in set(edges) if a == path[-1]]
        price = {tuple(path): sum(cost[node] for node in path) for path in paths}
        best = min(price, key=lambda path: (-price[path], -len(path), path))
        assert tuple(timing.critical_path()) == best
        through = [max(price[path] for path in price if node in path) for node in range(8)]
        assert timing.slack.tolist() == [price[best] - longest for longest in through]


def test_order_only_edges_count():
    g = tl.Graph()
    a, b, c = (g.task(cost=cost) for cost in (1, 2, 4))
    g.add_dependency([b, c], a)
    timing = tl.analyze_timing(g)
    assert (timing.order.tolist(), timing.critical_path_cost) == ([1, 2, 0], 5)


def test_a_cycle_is_shown():
    g = tl.Graph()
    a, b, c = (g.task(name) for name in "abc")
    g.add_dependency(a, b), g.add_dependency(b, c), g.add_dependency(c, b)
    with pytest.raises(tl.GraphError, match="b -> c -> b"):
        tl.analyze_timing(g)


def test_an_empty_graph_has_no_timing():
    with pytest.raises(tl.EmptyGraphError):
        tl.analyze_timing(tl.Graph())


def test_a_sum_beyond_63_bits_does_not_wrap():
    g = tl.Graph.from_edges([0], [1], cost=[2**62, 2**62])
    for call in (tl.analyze_timing, lambda g: tl.plan(g, 2)):
        with pytest.raises(OverflowError):
            call(g)


def test_a_device_takes_the_longer_of_arithmetic_and_traffic():
    g = tl.Graph()
    x = g.input("x", (100, 100), "float16")
    g.unary("relu", g.einsum("ij,jk->ik", x, x))
    rates = {"flops": {"float32": 1e9, "float16": 1e10}, "bandwidth": 1e9, "launch": "5 ns"}
    device = {"device": [{"type": "gpu", "memory": "1 GB", **rates}]}
    assert tl.analyze_timing(g, device=device).cost.tolist() == [5 + 2 * 100**3 // 10, 5 + 40_000]


def test_a_chain_a_million_deep_and_a_node_with_a_million_readers():
    ids = np.arange(1_000_000)
    chain = tl.analyze_timing(tl.Graph.from_edges(ids + 1, ids))
    assert len(chain.critical_path()) == chain.critical_path_cost == 1_000_001
    star = tl.Graph.from_edges(ids * 0, ids + 1)
    assert tl.analyze_timing(star).level_widths().tolist() == [1, 1_000_000]
    assert tl.plan(star, 4, effort=0).latency_ns == 250_001
