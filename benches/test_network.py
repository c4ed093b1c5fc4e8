"""Schedules on a switched network, beside an independent replay and Dask's own scheduler."""

import gc
import sys
import time
from pathlib import Path

import dask.array as da
import generators
import numpy as np
import pytest
from distributed import Client, LocalCluster

import tensorlogic as tl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from network import replay

TASK_NS, ROUNDS = 5_000_000, 3
GRAPHS = {
    "Cholesky": lambda: generators.cholesky(24),
    "Stencil": lambda: generators.stencil(12, 24),
    "FFT": lambda: generators.fft(8),
}


@pytest.mark.parametrize("ratio", [1, 10])
@pytest.mark.parametrize("name", GRAPHS)
def test_replay(row, name, ratio):
    """On eight machines, with the mean transfer `ratio` times as long as the mean task."""
    edges = GRAPHS[name]()
    cost = (edges.cost * TASK_NS / edges.cost.mean()).astype(int)
    edges = edges._replace(cost=cost, nbytes=np.full(len(cost), ratio * TASK_NS))
    machines = {
        "device": [{"preset": "cpu", "count": 8, "memory": "unlimited"}],
        "link": [{"between": ["cpu", "cpu"], "bandwidth": "1 GB/s"}],
    }
    figures = {"Graph": name, "Transfers ×": ratio}
    for runtime in ("workers", "dataflow"):
        plan = tl.plan(edges.graph(), machines, runtime=runtime)
        real = replay(*edges, plan.assignment, plan.order, bandwidth=1)
        figures[f"`{runtime}` claims"] = f"{plan.latency_ns / 1e9:.2f} s"
        figures[f"`{runtime}` replayed"] = f"{real / 1e9:.2f} s"
    row(figures | {"One machine": f"{cost.sum() / 1e9:.2f} s"})


def matrix(rows, columns, chunks):
    return da.random.default_rng(0).random((rows, columns), chunks=chunks)


def product():
    x = matrix(4000, 4000, 800)
    return (x @ x.T).sum()


def stencil():
    x = matrix(6000, 6000, 1000)
    for _ in range(3):
        x = x.map_overlap(lambda a: (a + np.roll(a, 1, 0) + np.roll(a, 1, 1)) / 3, 1, "reflect")
    return x.sum()


def transpose():
    x = matrix(10_000, 10_000, 1000)
    return (x + x.T).std()


def svd():
    return da.linalg.svd(matrix(100_000, 100, (5000, 100)))[1].sum()


def small_chunks():
    return (matrix(2000, 2000, 50) + 1).sum()


def bytes_sent(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


@pytest.mark.parametrize(
    ("make", "threads"), [(product, 1), (stencil, 1), (transpose, 1), (svd, 1), (small_chunks, 4)]
)
def test_dask(row, make, threads):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    cluster = LocalCluster(n_workers=2, threads_per_worker=threads, **options)
    with cluster, Client(cluster) as client:
        collection = make()
        collection.compute()
        graph = tl.load(collection, profile=tl.profile(collection, client=client))
        plan = tl.plan(graph, client)
        calls = {"Dask": collection.compute, "Plan": lambda: tl.run(plan, client=client)}
        runs = {name: [] for name in calls}
        for name, call in [*calls.items()] * ROUNDS:
            # Otherwise the result of the run before would still be there.
            gc.collect()
            time.sleep(0.5)
            before, start = bytes_sent(client), time.perf_counter()
            result = call()
            runs[name].append((time.perf_counter() - start, bytes_sent(client) - before, result))
    assert runs["Plan"][0][2] == pytest.approx(runs["Dask"][0][2])
    (theirs, their_bytes, _), (ours, our_bytes, _) = (
        np.median(own, axis=0) for own in runs.values()
    )
    row(
        {
            "Workload": make.__name__,
            "Tasks": graph.num_nodes,
            "Predicted": f"{plan.latency_ns / 1e9:.2f} s",
            "Plan's time": f"{ours:.2f} s",
            "Dask's time": f"{theirs:.2f} s",
            "Plan moves": f"{our_bytes / 2**20:,.0f} MiB",
            "Dask moves": f"{their_bytes / 2**20:,.0f} MiB",
        }
    )
