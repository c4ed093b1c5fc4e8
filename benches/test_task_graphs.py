"""Each search on circuits, solvers, stencils and workflows, beside the plain answer or a peer."""

from statistics import fmean, geometric_mean

import generators
import numpy as np
import pytest
from test_partition import cap, kahypar, score, timed

import tensorlogic as tl

FAMILIES = [generators.stencil, generators.fft, generators.cholesky, generators.fan_out]
PUBLISHED = ("circuit", "netlist", "sparse", "graphblas", "random")


@pytest.fixture(scope="module")
def graphs(data):
    paths = [path for path in sorted(data("dags").glob("*.npz")) if path.name.startswith(PUBLISHED)]
    columns = [
        [np.load(path)[key].astype(int) for key in generators.Edges._fields] for path in paths
    ]
    return [generators.Edges(*arrays) for arrays in columns] + [make() for make in FAMILIES]


def cluster(count):
    """Equal devices, between which a byte takes a nanosecond."""
    device = {"type": "gpu", "count": count, "memory": "unlimited", "flops": 1e9, "bandwidth": 1e9}
    return {
        "device": [device],
        "link": [{"between": ["gpu", "gpu"], "bandwidth": 1e9, "latency": "0 ns"}],
    }


def with_transfers(edges, ratio):
    """The graph whose mean transfer takes `ratio` times as long as its mean node."""
    cost = np.maximum(1, 100 * edges.cost)
    scale = ratio * cost.mean() / edges.nbytes[np.unique(edges.src)].mean()
    return edges._replace(cost=cost, nbytes=np.maximum(1, scale * edges.nbytes).astype(int)).graph()


def summarise(row, job, peer, results):
    """Each result is our plan and its time, and the peer's value and time."""
    ratios = [max(plan.value, 1) / max(value, 1) for plan, _, value, _ in results]
    slowness = [own / theirs for _, own, _, theirs in results if theirs]
    row(
        {
            "Job": job,
            "Beside": peer,
            "Value ÷ its": f"{geometric_mean(ratios):.3f}",
            "Worst": f"{max(ratios):.3f}",
            "Time ÷ its": f"{geometric_mean(slowness):.2f}" if slowness else "",
            "Mean time": f"{fmean(own for _, own, _, _ in results):.2f} s",
            "Median gap to our bound": f"{np.median([plan.gap for plan, *_ in results]):.0%}",
        }
    )


def planned(graph, count, strategy, threads=1, **options):
    options |= {"threads": threads, "runtime": "dataflow"}
    return timed(lambda: tl.plan(graph, cluster(count), strategy, **options))


@pytest.mark.parametrize("count", [2, 8, 64])
def test_volume(row, graphs, count):
    results = []
    for edges in graphs:
        limit = cap(edges, count)
        theirs, seconds = timed(kahypar(edges, count, limit, "DEFAULT"))
        if (volume := score(edges, theirs, limit)) is not None:
            results.append((*planned(edges.graph(), count, "min-transfer"), volume, seconds))
    summarise(row, f"Min-transfer on {count}", "Mt-KaHyPar default", results)


@pytest.mark.parametrize(("count", "ratio"), [(8, 1), (8, 10), (64, 10)])
def test_latency(row, graphs, count, ratio):
    results = []
    for graph in (with_transfers(edges, ratio) for edges in graphs):
        heft, seconds = planned(graph, count, "latency", effort=0)
        results.append((*planned(graph, count, "latency"), heft.value, seconds))
    summarise(row, f"Latency on {count}, transfers × {ratio}", "Our HEFT (effort 0)", results)


@pytest.mark.parametrize("count", [8, 32])
def test_pipeline(row, graphs, count):
    results = []
    for edges in graphs:
        graph = with_transfers(edges, 1)
        order, cuts = tl.plan(graph, 1, "single").order, np.empty_like(edges.cost)
        done = np.cumsum(np.maximum(1, 100 * edges.cost)[order])
        cuts[order] = (done - 1) * count // done[-1]
        period = tl.evaluate(graph, cluster(count), cuts, runtime="dataflow").period_ns
        results.append((*planned(graph, count, "throughput"), period, None))
    summarise(row, f"Pipeline on {count}", "Equal cuts", results)


def test_free_throughput(row, graphs):
    results = []
    for edges in graphs:
        graph, parts = with_transfers(edges, 1), kahypar(edges, 8, cap(edges, 8), "DEFAULT")()
        period = tl.evaluate(graph, cluster(8), parts, runtime="dataflow").period_ns
        results.append((*planned(graph, 8, "throughput", contiguous=False), period, None))
    summarise(row, "Free throughput on 8", "Mt-KaHyPar's partition", results)


@pytest.mark.parametrize("job", ["latency", "min-transfer", "throughput", "free throughput"])
def test_a_second_thread(row, graphs, job):
    gains, options = [], {"contiguous": False} if job.startswith("free") else {}
    for graph in (with_transfers(edges, 10) for edges in graphs if len(edges.cost) >= 50_000):
        runs = [planned(graph, 8, job.split()[-1], threads, **options) for threads in (1, 2, 1, 2)]
        assert np.array_equal(runs[0][0].assignment, runs[1][0].assignment)
        gains.append(min(runs[0][1], runs[2][1]) / min(runs[1][1], runs[3][1]))
    row({"With a second thread": job, "Speed-up": f"{geometric_mean(gains):.2f}×"})
