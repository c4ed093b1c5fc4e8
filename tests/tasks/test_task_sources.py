"""Task graphs from other libraries and files."""

import json
import random
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import rustworkx as rx
from scipy import sparse

import tensorlogic as tl


def workflow(tasks, files=(), runs=()):
    specification = {"tasks": [*tasks], "files": [{"id": f, "sizeInBytes": n} for f, n in files]}
    execution = {"tasks": [{"id": task, "runtimeInSeconds": seconds} for task, seconds in runs]}
    return json.dumps({"workflow": {"specification": specification, "execution": execution}})


def older(*tasks):
    return json.dumps({"workflow": {"tasks": tasks}})


def every_way_in(names, edges, seconds, sizes, folder):
    src, dst = np.array(edges).T
    nanoseconds = [round(value * 1e9) for value in seconds]
    rows = [*zip(names, seconds, sizes, strict=True)]
    yield tl.Graph.from_edges(src, dst, cost=nanoseconds, nbytes=sizes, names=names)
    options = {"cost": seconds, "nbytes": sizes, "names": names, "time_unit": "s"}
    yield tl.Graph.from_edges([names[a] for a in src], [names[b] for b in dst], **options)
    np.savez(folder / "g.npz", src=src, dst=dst, **options)
    yield tl.load(folder / "g.npz")

    first = nx.DiGraph()
    first.add_nodes_from((name, {"cost": s * 1e3, "nbytes": size}) for name, s, size in rows)
    first.add_edges_from((names[a], names[b]) for a, b in edges)
    yield (loaded := tl.load(first, time_unit="ms"))
    yield tl.load(loaded.to_networkx())

    second = rx.PyDiGraph()
    gone = second.add_node(None)
    second.add_nodes_from([{"name": name, "cost": s, "nbytes": size} for name, s, size in rows])
    second.add_edges_from_no_data([(a + 1, b + 1) for a, b in edges])
    second.remove_node(gone)
    yield tl.load(second, time_unit="s")

    tasks = [
        {
            "id": name,
            "parents": [names[a] for a, b in edges if b == at],
            "inputFiles": [f"{names[a]}.out" for a, b in edges if b == at],
            "outputFiles": [f"{name}.out"],
        }
        for at, name in enumerate(names)
    ]
    files = [(f"{name}.out", size) for name, _, size in rows]
    (folder / "w.json").write_text(workflow(tasks, files, [row[:2] for row in rows]))
    yield tl.load(folder / "w.json")


@pytest.mark.parametrize("seed", range(8))
def test_one_graph_gives_one_answer_whichever_way_it_came(seed, tmp_path):
    rng, count = random.Random(seed), 30
    ids = rng.sample(range(count), count)
    edges = [*{tuple(ids[at] for at in sorted(rng.sample(range(count), 2))) for _ in range(60)}]
    names = [f"task {at}" for at in rng.sample(range(count), count)]
    seconds = [rng.randint(1, 900) / 1e6 for _ in names]
    sizes = [rng.randint(1, 10**6) for _ in names]
    answers = []
    for graph in every_way_in(names, edges, seconds, sizes, tmp_path):
        assert [graph.node(at).name for at in range(count)] == names
        assert [*zip(*graph.edges(), strict=True)] == sorted(edges)
        plans = [
            tl.plan(graph, "3xT4", strategy, effort=0.05)
            for strategy in ("latency", "throughput", "min-transfer")
        ]
        timing = tl.analyze_timing(graph)
        answers.append(
            [
                timing.slack,
                timing.critical_path(),
                *((p.assignment, p.order, p.value) for p in plans),
            ]
        )
    np.testing.assert_equal(answers, answers[:1] * len(answers))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_an_entry_of_a_matrix_is_an_edge_whatever_its_value(kind):
    graph = tl.load(kind(([0.0, -2.5], ([2, 0], [0, 1])), shape=(4, 4)), time_unit="us")
    np.testing.assert_equal(graph.edges(), ([0, 2], [1, 0]))
    assert (graph.num_nodes, tl.analyze_timing(graph).critical_path_cost) == (4, 3000)
    assert (graph.node("2").index, graph.node(3).name) == (2, "3")


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_a_compressed_matrix_may_have_empty_rows_anywhere(kind, density):
    for size in range(20):
        dense = np.random.default_rng(size).random((size, size)) < density
        for side in (np.triu(dense, 1), np.tril(dense, -1)):
            np.testing.assert_equal(tl.load(kind(side)).edges(), np.nonzero(side))


def test_the_padding_of_a_block_matrix_is_no_edge():
    blocks = sparse.bsr_array(np.triu(np.ones((4, 4)), 1), blocksize=(2, 2))
    np.testing.assert_equal(tl.load(blocks).edges(), np.triu_indices(4, 1))


def test_keys_become_names_and_a_missing_cost_is_one():
    source = nx.DiGraph([((0, 1), 7), (7, "end")])
    source.nodes[7]["cost"] = 5
    graph = tl.load(source)
    assert [graph.node(at).name for at in range(3)] == ["(0, 1)", "7", "end"]
    assert tl.analyze_timing(graph).cost.tolist() == [1, 5, 1]
    assert tl.plan(graph, 2).device_of("end") == tl.Device.gpu(0)


def test_each_edge_may_have_a_size_and_times_are_rounded():
    options = {"cost": [1.0004, 2.0006, 3], "edge_bytes": [10, 200], "time_unit": "us"}
    graph = tl.Graph.from_edges(["a", "a"], ["b", "c"], **options)
    assert tl.analyze_timing(graph).cost.tolist() == [1000, 2001, 3000]
    assert tl.evaluate(graph, 2, [0, 0, 1]).transfer_bytes == 200


def with_cost(cost):
    graph = nx.DiGraph([("a", "b")])
    graph.nodes["b"]["cost"] = cost
    return graph


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nx.Graph([(0, 1)]), "undirected.*DiGraph"),
        (rx.PyGraph(), "undirected.*PyDiGraph"),
        (sparse.csr_array((2, 3)), r"\(2, 3\), but must be square"),
        (with_cost(-1), "negative.*'b' has -1"),
        (with_cost(float("nan")), "'b' has nan"),
        (with_cost("3"), "'b' must be a number, not '3'"),
        (with_cost(None), "'b' must be a number"),
        (with_cost(0.5), "time_unit.*'b' has 0.5"),
        (nx.DiGraph([(1, "1")]), "Two nodes are named '1'"),
        (nx.DiGraph([("in", "a"), ("a", "b"), ("b", "a")]), "cycle.*a.*b"),
    ],
)
def test_a_bad_graph_is_refused_with_the_place(source, message):
    with pytest.raises(tl.GraphError, match=message):
        tl.analyze_timing(tl.load(source))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"src": [0]}, "lacks 'dst'"),
        ({"src": [0], "dst": [1], "costs": [1, 2]}, "'costs', which is none of"),
        ({"src": [0], "dst": [1], "cost": [1, -2]}, "cost must not be negative"),
        ({"src": np.array([{}], object), "dst": [1]}, "pickle|object"),
        ({"src": [10], "dst": [20], "names": [10, 20]}, "An integer is a position"),
        ({"src": [b"a"], "dst": [b"c"], "names": ["a", "b"]}, "Edge 0 names 'c'"),
        ({"src": ["a"], "dst": [np.nan]}, "Entry 0 of dst is nan"),
        ({"src": [0], "dst": [1], "cost": np.ones(2, "m8[s]")}, "not timedelta64"),
        ({"src": ["a"], "dst": ["c"], "names": ["a", "b"]}, "Edge 0 names 'c'"),
    ],
)
def test_bad_arrays_are_refused(arrays, message, cli):
    np.savez("g.npz", **arrays)
    with pytest.raises(tl.TensorLogicError, match=message):
        tl.load("g.npz")
    cli("analyze", "g.npz", status=2)


def test_the_command_takes_arrays_with_a_unit(cli):
    np.savez("g.npz", src=["fetch"], dst=["fit"], cost=[0.25, 1.5])
    assert "time_unit" in cli("plan", "g.npz", "--devices", 2, status=2).stderr
    result = cli("plan", "g.npz", "--devices", 2, "--time-unit", "s", "--json")
    assert json.loads(result.stdout)["latency_ns"] == 1_750_000_000


def test_a_workflow_of_the_older_schema_has_its_files_within_its_tasks(tmp_path):
    file = {"name": "reads", "sizeInBytes": 1000}
    tasks = [
        {"name": "split", "runtimeInSeconds": 2, "files": [file | {"link": "output"}]},
        {"name": "map", "runtime": 3, "parents": ["split"], "files": [file | {"link": "input"}]},
        {"name": "tidy", "runtimeInSeconds": 0.5, "parents": ["map"]},
    ]
    (tmp_path / "w.json").write_text(json.dumps({"workflow": {"tasks": tasks}}))
    plan = tl.evaluate(tl.load(tmp_path / "w.json"), 3, [0, 1, 2])
    assert (plan.latency_ns, plan.transfer_bytes) == (5_500_000_000, 1000)


def test_a_task_with_no_time_is_refused_unless_unit_costs_are_asked_for(cli):
    Path("w.json").write_text(
        workflow([{"id": "a"}, {"id": "b", "parents": ["a"]}], runs=[("a", 5)])
    )
    assert "--field cost=none" in cli("analyze", "w.json", status=2).stderr
    figures = json.loads(cli("analyze", "w.json", "--field", "cost=none", "--json").stdout)
    assert figures["critical_path_cost"] == 2e9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (workflow([{"id": "a", "children": ["z"]}]), "'a' names the task 'z', which is missing"),
        (workflow([{"id": "a", "inputFiles": ["f"]}]), "'a' names the file 'f'"),
        (workflow([{"id": "a"}], runs=[("b", 1)]), "names the task 'b'"),
        (workflow([{"id": "a"}], runs=[("a", -1)]), r"tasks\[0\].runtimeInSeconds"),
        (older({"name": "a", "files": [{"name": "f", "SizeInBytes": 9}]}), "'SizeInBytes' may"),
        (older({"name": "a", "files": [{"name": "f", "bytes": 9}]}), "'bytes' may"),
        (older({"name": "a"}, {"name": "b", "Parents": ["a"]}), "'Parents' may.*parents"),
        (older({"name": "a"}, {"name": "b", "depends_on": "a"}), "'depends_on' may"),
        (workflow([{"id": "a"}, {"id": "b", "dependencies": [{"on": "a"}]}]), "'dependencies'"),
        (older({"name": "a"}, {"name": " "}), "task 1 is called ' '"),
        (older({"name": "a"}, {"name": "a "}), "task 1 is called 'a '"),
        (workflow([{"id": "a"}], runs=[("a", 1), ("a", 9)]), "lists 'a' twice"),
        (workflow([{"id": "a"}, {"id": "a"}]), "two tasks called 'a'"),
    ],
)
def test_a_bad_workflow_is_refused_with_the_place(text, message, tmp_path):
    (tmp_path / "w.json").write_text(text)
    with pytest.raises(tl.FormatError, match=message):
        tl.load(tmp_path / "w.json", fields={"cost": None})


def test_a_workflow_may_have_only_ids_and_keys_that_describe_its_tasks(tmp_path):
    first = {"id": "a", "runtime": 5, "label": "a", "cores": 2}
    second = {"id": "b", "runtime": 7, "parents": ["a"], "command": {"arguments": ["a"]}}
    (tmp_path / "w.json").write_text(older(first, second))
    assert tl.analyze_timing(tl.load(tmp_path / "w.json")).critical_path_cost == 12e9
