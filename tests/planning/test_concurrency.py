import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tensorlogic as tl


def layered(nodes=600, width=6):
    rng = np.random.default_rng(0)
    dst = np.repeat(np.arange(width, nodes), 2)
    src = (dst // width - 1) * width + rng.integers(width, size=len(dst))
    cost, nbytes = rng.integers(1, 10**6, (2, nodes))
    return tl.Graph.from_edges(src, dst, cost=cost, nbytes=nbytes)


def everything(graph, strategy="latency"):
    """Goes through each part that starts threads."""
    kernel = tl.Graph()
    kernel.output(kernel.reduce("sum", kernel.unary("abs", kernel.input("x", [2**20])), [0]))
    [total] = tl.run(kernel, {"x": -np.ones(2**20)}, threads=2).values()
    plan = tl.plan(graph, "3xT4", strategy, effort=0.02, threads=2)
    return float(total), plan.assignment.tolist(), tl.memory_order(graph).tolist()


def test_threads_share_a_graph():
    strategies = ["latency", "throughput", "min-transfer"] * 2
    expected = [everything(layered(), strategy) for strategy in strategies[:3]] * 2
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(everything, [layered()] * 6, strategies)) == expected


def test_a_graph_may_grow_while_it_is_planned():
    graph = layered()
    with ThreadPoolExecutor(4) as pool:
        plans = [pool.submit(tl.plan, graph, 3, effort=0.01) for _ in range(3)]
        added = list(pool.map(lambda _: graph.task(outputs=[8]).index, range(2000)))
    assert sorted(added) == list(range(600, 2600))
    for plan in (future.result() for future in plans):
        plan.check()
        assert len(plan.assignment) == plan.graph.num_nodes


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_other_processes_take_graphs_and_give_plans(method):
    graph = layered()
    expected, plan = everything(graph), tl.plan(graph, "2xT4", "throughput")
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(everything, graph).result(timeout=60) == expected
        remote = pool.submit(tl.plan, graph, plan.cluster, "throughput").result(timeout=60)
    assert remote.summary() == plan.summary()
