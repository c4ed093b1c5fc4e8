"""Whatever the graph's shape, a search does at least as well as the plain answers."""

import numpy as np
import pytest

import tensorlogic as tl


def butterfly(bits, cost=100_000, nbytes=4096):
    width = 2**bits
    dst = np.arange(width, width * (bits + 1))
    src = np.concatenate([dst - width, (dst - width) ^ 2 ** (dst // width - 1)])
    ones = np.ones(width * (bits + 1), int)
    return tl.Graph.from_edges(src, np.tile(dst, 2), cost=cost * ones, nbytes=nbytes * ones)


@pytest.mark.parametrize(("bits", "count"), [(8, 64), (10, 32)])
def test_a_pipeline_of_many_devices_is_no_slower_than_equal_cuts(bits, count):
    g, devices = butterfly(bits), f"{count}xT4"
    equal = tl.evaluate(g, devices, np.arange(g.num_nodes) * count // g.num_nodes)
    assert tl.plan(g, devices, "throughput").period_ns <= equal.period_ns


def test_more_devices_do_not_slow_a_pipeline():
    g = tl.Graph()
    x = g.input("x", (2048, 2048), "float16")
    for layer in range(1000):
        x = g.einsum("bi,ij->bj", x, g.weight(f"w{layer}", (2048, 2048), "float16"))
    few, many = (tl.plan(g, f"{count}xH100", "throughput").period_ns for count in (128, 256))
    assert many <= few


def test_free_throughput_is_no_slower_than_a_pipeline_or_the_least_transfer():
    g = butterfly(8, nbytes=400_000)
    free = tl.plan(g, "8xT4", "throughput", contiguous=False).period_ns
    assert free <= min(
        tl.plan(g, "8xT4", other).period_ns for other in ("throughput", "min-transfer")
    )


@pytest.mark.parametrize("readers", [40, 400])
def test_a_large_tensor_stays_with_its_many_readers(readers):
    owner = np.arange(8 * readers) % 8
    ids = 8 + np.arange(len(owner))
    # The readers also form a chain of one byte, which crosses every cut.
    src, dst = np.concatenate([owner, ids[:-1]]), np.concatenate([ids, ids[1:]])
    nbytes = np.repeat([10**6, 1], [8, len(ids)])
    g = tl.Graph.from_edges(src, dst, cost=np.full(len(nbytes), 100), nbytes=nbytes)
    assert tl.plan(g, 8, "min-transfer").value <= len(ids) - 1


def test_dear_transfers_keep_each_tree_on_one_device():
    # Four binary trees are reduced, and a transfer takes longer than a whole tree does.
    size = 255
    children = np.tile(np.arange(1, size), 4) + np.repeat(size * np.arange(4), size - 1)
    parents = children - children % size + (children % size - 1) // 2
    times = {"cost": np.full(4 * size, 10), "edge_cost": np.full(len(children), 5_000)}
    assert tl.plan(tl.Graph.from_edges(children, parents, **times), 4).value == 10 * size


def test_equal_tasks_are_proved_by_counting():
    none = np.array([], int)
    plan = tl.plan(tl.Graph.from_edges(none, none, cost=np.full(1001, 7)), 8)
    assert (plan.value, plan.stopped) == (7 * 126, "proved")


def test_a_cap_on_time_that_rules_out_a_fit_is_named():
    g, x = tl.Graph(), []
    for i in range(4):
        x = g.task(f"n{i}", inputs=x, outputs=[20], cost=10, resident_bytes=10).outputs
    devices = {"device": [{"preset": "T4", "memory": size} for size in (100, 30)]}
    with pytest.raises(tl.DoesNotFitError, match="allow imbalance=1,"):
        tl.plan(g, devices, "min-transfer")
    assert tl.plan(g, devices, "min-transfer", imbalance=1).fits


@pytest.mark.parametrize("strategy", ["latency", "throughput", "min-transfer"])
def test_every_strategy_finds_the_one_order_that_fits(strategy):
    g = tl.Graph()
    x = g.input("x", (13,), "uint8")
    first = g.task("first", inputs=[x], outputs=[2], cost=1)
    g.add_dependency(first, g.task("large", outputs=[28], cost=14))
    g.task("reader", inputs=[x, *first.outputs], outputs=[11], cost=16)
    devices = {"device": [{"preset": "T4", "count": 2, "memory": 28}]}
    rules = tl.Constraints(pins={"x": "gpu:1"}, together=[[0, 1, 2]])
    assert tl.plan(g, devices, strategy, constraints=rules).order.tolist() == [0, 2, 1]


def grid(rows, columns):
    ids = np.arange(rows * columns).reshape(rows, columns)
    src = np.r_[ids[:-1].ravel(), ids[:, :-1].ravel()]
    dst = np.r_[ids[1:].ravel(), ids[:, 1:].ravel()]
    return tl.Graph.from_edges(src, dst, nbytes=np.ones(ids.size, int))


def test_chains_that_can_be_packed_are_not_cut():
    rng = np.random.default_rng(0)
    firsts = rng.integers(30, 50, 32)
    # Each of 32 devices can take one chain of each kind, 100 tasks in all.
    lengths = rng.permutation(np.r_[firsts, 90 - firsts, np.full(32, 10)])
    dst = np.setdiff1d(np.arange(3200), np.cumsum(lengths) - lengths)
    g = tl.Graph.from_edges(dst - 1, dst, nbytes=rng.integers(1, 10**6, 3200))
    assert tl.plan(g, 32, "min-transfer").value == 0


def test_the_bound_on_volume_grows_with_the_width_of_the_graph():
    # Three straight cuts send 8 tensors each. Counting components would give only 3.
    plan = tl.plan(grid(64, 8), 4, "min-transfer")
    assert 8 <= plan.lower_bound <= plan.value <= 24


def test_a_bound_that_says_nothing_gives_no_gap():
    plan = tl.plan(grid(64, 64), 4, "min-transfer", effort=0)
    assert plan.lower_bound == 3
    assert "gap" not in plan.summary()


def test_a_large_mesh_is_not_cut_across_its_order():
    # Seven cuts across either order send over 4,000 tensors. Four by two blocks send 2,800.
    assert tl.plan(grid(700, 700), 8, "min-transfer", effort=0.1).value < 3_800


@pytest.mark.parametrize("strategy", ["latency", "min-transfer"])
def test_a_large_plan_is_the_same_on_any_number_of_threads(strategy):
    g = butterfly(13)
    one, three = (tl.plan(g, "4xT4", strategy, effort=0, threads=n) for n in (1, 3))
    assert np.array_equal(one.assignment, three.assignment)
    assert np.array_equal(one.start_ns, three.start_ns)
    assert np.array_equal(one.peak_bytes, three.peak_bytes)
