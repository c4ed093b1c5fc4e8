"""Building, analysing and scheduling large graphs, beside general graph libraries."""

import subprocess
import sys
import time
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import rustworkx as rx
from generators import layered
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import csr_array

import tensorlogic as tl
from tensorlogic import domains as d
from tensorlogic._job import Job


@pytest.fixture(scope="module")
def ordered():
    return layered()


def timing(edges):
    result = tl.analyze_timing(tl.Graph.from_edges(edges.src, edges.dst, cost=edges.cost))
    return result.order, result.level_widths(), result.critical_path_cost


def rustworkx_timing(edges):
    """Its input is made into Python objects beforehand, outside the time."""
    weighted = list(
        zip(*(a.tolist() for a in (edges.src, edges.dst, edges.cost[edges.src])), strict=True)
    )

    def run():
        graph = rx.PyDiGraph()
        graph.add_nodes_from(range(len(edges.cost)))
        graph.add_edges_from(weighted)
        order = rx.topological_sort(graph)
        length = rx.dag_weighted_longest_path_length(graph, lambda _a, _b, weight: weight)
        return order, [len(level) for level in rx.topological_generations(graph)], length

    return run


@pytest.mark.parametrize("ids", ["in order", "shuffled"])
def test_build_and_timing(race, ordered, ids):
    edges = ordered if ids == "in order" else ordered.shuffled()
    task = f"Build and timing, ids {ids}"
    ours, theirs = race(task, lambda: timing(edges), "rustworkx", rustworkx_timing(edges))
    assert ours[1].tolist() == theirs[1]


@pytest.mark.parametrize("ids", ["in order", "shuffled"])
def test_checked_schedule(race, ordered, ids):
    shuffled = ordered.shuffled()
    edges = ordered if ids == "in order" else shuffled
    plan, theirs = race(
        f"Build and checked latency plan on 8xT4, effort 0, ids {ids}",
        lambda: tl.plan(edges.graph(), "8xT4", effort=0, threads=1, runtime="dataflow"),
        "rustworkx's build and timing, shuffled",
        rustworkx_timing(shuffled),
    )
    assert plan.latency_ns >= theirs[2]


@pytest.mark.parametrize("source", ["SciPy", ".npz"])
def test_loading_arrays(race, ordered, source, tmp_path):
    src, dst, nodes = ordered.src, ordered.dst, len(ordered.cost)
    np.savez(path := tmp_path / "g.npz", src=src, dst=dst)
    given = (
        csr_array((np.ones(len(src), bool), (src, dst)), (nodes, nodes))
        if source == "SciPy"
        else path
    )
    peers = {
        "SciPy": ("our from_edges", lambda: tl.Graph.from_edges(src, dst)),
        ".npz": ("np.load and from_edges", lambda: tl.Graph.from_edges(**np.load(path))),
    }
    ours, theirs = race(f"Load from {source}", lambda: tl.load(given), *peers[source], rounds=7)
    np.testing.assert_equal(ours.edges(), theirs.edges())


def test_loading_networkx(race, ordered):
    graph = nx.DiGraph()
    graph.add_nodes_from((at, {"cost": 1}) for at in range(len(ordered.cost)))
    graph.add_edges_from(zip(ordered.src.tolist(), ordered.dst.tolist(), strict=True))
    ours, theirs = race(
        "Load from networkx, timing and critical path",
        lambda: tl.analyze_timing(tl.load(graph)).critical_path(),
        "its dag_longest_path",
        lambda: nx.dag_longest_path(graph),
    )
    assert len(ours) == len(theirs)


def test_count_transfers(race, ordered):
    graph, nodes = ordered.graph(), len(ordered.cost)
    assignment = np.random.default_rng(0).integers(0, 8, nodes)

    def scatter():
        needed = np.zeros((nodes, 8), bool)
        needed[ordered.src, assignment[ordered.dst]] = True
        needed[np.arange(nodes), assignment] = False
        return np.count_nonzero(needed)

    task = "count_transfers, 8 devices"
    ours, theirs = race(task, lambda: tl.count_transfers(graph, assignment), "NumPy", scatter, 15)
    assert ours == theirs


def test_together_pairs(race, ordered):
    graph, nodes = ordered.graph(), len(ordered.cost)
    pairs = np.random.default_rng(0).integers(0, nodes, (2 * nodes, 2))
    listed = pairs.tolist()

    def merge():
        sets = DisjointSet(range(nodes))
        for a, b in listed:
            sets.merge(a, b)
        return sets.n_subsets

    def resolve():
        return Job(graph, 2, tl.Constraints(together=pairs)).native.resolve().groups

    groups, count = race("Resolve 2M together pairs", resolve, "SciPy's DisjointSet", merge, 2)
    assert len(np.unique(groups)) == count


def deep_program(depth):
    """Each level has a free annotation, so each is one optional unification."""
    p = body = d.var("p")
    for level in range(depth):
        pinned = d.on_device(d.op("exp", body), f"gpu:{level % 2}", constrain_result=True)
        body = d.on_device(pinned, None, constrain_body=False)
    return {"main": d.function([p], body)}


def shuffled_edges(nodes):
    return layered(nodes).shuffled()


def planner(strategy, **options):
    options = {"threads": 1, "runtime": "dataflow", **options}
    return lambda edges: tl.plan(edges.graph(), "8xT4", strategy, **options)


GROWTH = {
    "Build and timing, ids in order": (1_000_000, layered, timing),
    "Build and timing, ids shuffled": (1_000_000, shuffled_edges, timing),
    "analyze": (100_000, layered, lambda edges: str(tl.analyze(edges.graph()))),
    "Latency plan": (100_000, layered, planner("latency")),
    "Latency plan under workers": (100_000, layered, planner("latency", runtime="workers")),
    "Pipeline plan": (100_000, layered, planner("throughput")),
    "Free throughput plan": (100_000, layered, planner("throughput", contiguous=False)),
    "Min-transfer plan": (100_000, layered, planner("min-transfer")),
    "plan_devices and printing, by depth": (10_000, deep_program, lambda m: str(d.plan_devices(m))),
}


@pytest.mark.parametrize("task", GROWTH)
def test_growth(benchmark, row, task):
    size, make, run = GROWTH[task]
    small, large, times = make(size), make(10 * size), []

    def run_small():
        start = time.perf_counter()
        run(small)
        times.append(time.perf_counter() - start)

    benchmark.pedantic(lambda: run(large), setup=run_small, rounds=3 if run is timing else 1)
    longer = benchmark.stats.stats.min
    row(
        {
            "Task": task,
            "Size": f"{size:,}",
            "Time": f"{min(times):.3f} s",
            "At ten times the size": f"{longer:.3f} s",
            "Ratio": f"{longer / min(times):.1f}",
        }
    )


MEMORY = """
import re
from pathlib import Path
from tensorlogic import analyze_timing, plan
from generators import layered
read = lambda key: int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
edges = layered(){ids}
Path("/proc/self/clear_refs").write_text("5")
before = read("VmRSS")
{work}
print(read("VmHWM") - before)
"""
WORK = {
    "Build and timing": "t = analyze_timing(edges.graph()); t.order, t.level, t.slack",
    "Build and checked latency plan": "plan(edges.graph(), '8xT4', effort=0, threads=1, "
    "runtime='dataflow')",
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("task", WORK)
def test_memory(row, task):
    cells = {"Peak memory added": task}
    for name, ids in (("Ids in order", ""), ("Shuffled", ".shuffled()")):
        command = [sys.executable, "-c", MEMORY.format(ids=ids, work=WORK[task])]
        kibibytes = int(subprocess.check_output(command, cwd=Path(__file__).parent))
        cells[name] = f"{kibibytes * 1.024e-3:.0f} MB"
    row(cells)
