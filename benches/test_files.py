"""Reading task graphs from files."""

import csv
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
from generators import layered

import tensorlogic as tl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import task_files


def written(folder, name, nodes):
    graph = layered(nodes)
    edges = [*dict.fromkeys(zip(graph.src.tolist(), graph.dst.tolist(), strict=True))]
    path = folder / f"{nodes}-{name}"
    path.write_text(task_files.ALL[name](graph.cost.tolist(), edges))
    return path


def test_a_million_edges(race, tmp_path):
    path = written(tmp_path, "edges.csv", 500_000)

    def read():
        with path.open(newline="") as file:
            return len(list(csv.reader(file)))

    graph, rows = race("Load a CSV of 1M edges", lambda: tl.load(path), "list(csv.reader)", read)
    assert len(graph.edges()[0]) == rows - 1


@pytest.mark.parametrize("name", task_files.ALL)
def test_growth(row, tmp_path, name):
    def measure(path):
        start = time.perf_counter()
        tl.load(path)
        seconds = time.perf_counter() - start
        tracemalloc.start()
        tl.load(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return seconds, peak

    _, small, large = (measure(written(tmp_path, name, n)) for n in (2_000, 3_000, 30_000))
    row(
        {
            "File": name,
            "30,000 tasks": f"{large[0]:.2f} s",
            "Time ÷ that of 3,000": f"{large[0] / small[0]:.1f}",
            "Python's memory ÷ that of 3,000": f"{large[1] / small[1]:.1f}",
        }
    )
