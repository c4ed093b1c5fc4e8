"""Benchmarks run beside their peers, in turns, and end by printing the tables of the docs."""

import json
import time
from collections import defaultdict
from pathlib import Path

import pytest

TABLES = defaultdict(list)
SOURCES = {
    "workloads": "from github.com/msr-fiddle/dnn-partitioning",
    "workloads.results.json": "reference values for github.com/msr-fiddle/dnn-partitioning",
    "allocation": "from github.com/google/minimalloc and github.com/cappadokes/idealloc",
    "dags": "task graphs of circuits and sparse solvers",
    "llm": "published runs of language models, and their configs",
    "ordering": "graphs with their optimal peaks",
}


def pytest_addoption(parser):
    parser.addoption("--data", help="the folder of inputs that docs/performance.md describes")


def pytest_terminal_summary(terminalreporter):
    for header, rows in TABLES.items():
        lines = (header, ["---"] * len(header), *rows)
        terminalreporter.write_line("\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines))


@pytest.fixture
def row():
    """Adds a row to the table whose header is the keys."""
    return lambda cells: TABLES[tuple(cells)].append([str(cell) for cell in cells.values()])


@pytest.fixture
def race(benchmark, row):
    """Times ours and a peer in turns, records the best of each, and returns both results."""

    def run(task, ours, peer_name, peer, rounds=3):
        peer_times, peer_results = [], [None]

        def run_peer():
            start = time.perf_counter()
            peer_results[0] = peer()
            peer_times.append(time.perf_counter() - start)

        result = benchmark.pedantic(ours, setup=run_peer, rounds=rounds)
        own, theirs = benchmark.stats.stats.min, min(peer_times)
        row(
            {
                "Task": task,
                "tensorlogic": f"{own * 1e3:,.1f} ms",
                "Peer": peer_name,
                "Peer's time": f"{theirs * 1e3:,.1f} ms",
                "Speed-up": f"{theirs / own:.1f}×",
            }
        )
        return result, peer_results[0]

    return run


@pytest.fixture(scope="session")
def data(request):
    """Gives the path of an entry of the data folder, or skips."""

    def find(name):
        path = Path(request.config.getoption("--data") or "", name)
        if not path.exists():
            pytest.skip(
                f"give --data, a folder with {name}: {SOURCES[name]} (see docs/performance.md)"
            )
        return path

    return find


@pytest.fixture(scope="session")
def workloads(data):
    """Each workload's path, with its reference values."""
    results = json.loads(data("workloads.results.json").read_text())
    return {data("workloads") / f"{result['name']}.json": result for result in results}
