"""Task graphs from files, beside networkx's longest path and figures worked out by hand."""

import csv
import json
import random
import re
from pathlib import Path

import networkx as nx
import pytest
import task_files

import tensorlogic as tl


def random_graph(seed, size=12):
    rng = random.Random(seed)
    edges = [(a, b) for b in range(size) for a in range(b) if rng.random() < 0.25]
    return [rng.randint(1, 20) for _ in range(size)], edges


def named_edges(graph):
    return {(graph.node(a).name, graph.node(b).name) for a, b in zip(*graph.edges(), strict=True)}


@pytest.mark.parametrize("name", task_files.WITH_TIMES | task_files.WITHOUT_TIMES)
@pytest.mark.parametrize("seed", range(3))
def test_every_format_gives_the_same_critical_path(load, name, seed):
    costs, edges = random_graph(seed)
    costs = costs if name in task_files.WITH_TIMES else [1] * len(costs)
    weighted = nx.DiGraph([(a, b, {"weight": costs[b]}) for a, b in edges])
    weighted.add_weighted_edges_from(("start", task, cost) for task, cost in enumerate(costs))
    graph = load(name, task_files.ALL[name](costs, edges), time_unit="s")
    expected = nx.dag_longest_path_length(weighted) * 10**9
    assert tl.analyze_timing(graph).critical_path_cost == expected


@pytest.mark.parametrize("name", task_files.ALL)
def test_a_damaged_file_loads_or_is_refused(load, name):
    rng, whole, refused = random.Random(name), task_files.ALL[name](*random_graph(0, 8)), 0
    junk = [*"\"',;\n\t<>{}[]-.0 é\0", "9" * 30, "1e999", "null", "[]", "-1", ""]
    for _ in range(150):
        pieces = re.findall(r"\w+|.", whole, re.DOTALL)
        for _ in range(rng.randint(1, 3)):
            pieces[rng.randrange(len(pieces))] = rng.choice(rng.choice([junk, pieces]))
        try:
            load(name, "".join(pieces))
        except (tl.TensorLogicError, OverflowError):
            refused += 1
    assert 0 < refused < 150


def test_snakemake_s_labels_are_names_and_its_colours_are_not_times(load):
    graph = load(
        "dag.dot",
        r"""digraph snakemake_dag {
            node[shape=box, fontsize=10, penwidth=2]; edge[penwidth=2, color=grey];
            0[label = "all", color = "0.33 0.6 0.85"];
            1[label = "sort", color = "0.11 0.6 0.85"]; 2[label = "sort"];
            3[label = "map\nsample: A"];
            3 -> {1 2} -> 0
        }""",
    )
    sorts = ("sort #1", "sort #2")
    assert named_edges(graph) == {e for s in sorts for e in [("map sample: A", s), (s, "all")]}


def test_bazel_s_targets_come_after_what_they_need(load):
    graph = load("deps.dot", 'digraph mygraph { node [shape=box]; "//app:a" -> "//lib:b" }')
    assert named_edges(graph) == {("//lib:b", "//app:a")}


def test_daggen_s_sizes_are_work_on_tasks_and_bytes_on_edges(load):
    text = 'digraph G { 1 [size="70", alpha="0.05"] 1 -> 2 [size ="512"] 2 [size="5", alpha="0"] }'
    plan = tl.evaluate(load("g.dot", text), 2, [0, 1])
    assert (plan.latency_ns, plan.transfer_bytes) == (75, 512)


def test_a_dot_dependency_is_the_arrow_that_is_drawn(load):
    text = "digraph { a -> b [dir=back, weight=9]; a -> c [style=invis] }"
    graph = load("g.dot", text, fields={"cost": None, "edge_cost": None})
    assert named_edges(graph) == {("b", "a")}


def test_a_dot_default_and_a_unit_apply(load):
    graph = load("g.gv", 'digraph { node [duration="2 min"]; a -> b; b [duration="30 s"] }')
    assert tl.analyze_timing(graph).critical_path_cost == 150e9


def test_a_dax_file_is_sent_once_and_has_its_writer_s_size(load):
    text = """<adag xmlns="http://pegasus.isi.edu/schema/DAX">
      <job id="a"><profile key="runtime">2.5</profile>
        <uses name="f" link="output" size="900"/></job>
      <job id="b" runtime="1"><uses file="f" link="input" size="7"/></job>
      <job id="c" runtime="1"><uses file="f" link="input"/></job></adag>"""
    plan = tl.evaluate(load("flow.xml", text), 2, [0, 1, 1])
    assert (plan.latency_ns, plan.transfer_bytes) == (4.5e9, 900)


def test_an_old_workflow_s_sizes_are_unknown_until_their_unit_is_given(load):
    file = {"name": "f", "size": 9}
    jobs = [{"name": n, "runtime": 1, "files": [file | {"link": n}]} for n in ("output", "input")]
    text = json.dumps({"workflow": {"jobs": jobs}})
    with pytest.warns(UserWarning, match="--field nbytes=bytes"):
        assert tl.plan(load("w.json", text), 2).unknown == ["f"]
    for unit, nbytes in (("bytes", 9), ("KB", 9000)):
        assert load("w.json", text, fields={"nbytes": unit}).tensor("f").nbytes == nbytes


def test_a_standard_task_graph_may_have_transfer_times(load):
    graph = load("g.stg", "2\n0 0 0\n1 4 1\n 0 0\n2 5 1\n 1 30\n3 0 1\n 2 0\n")
    assert tl.evaluate(graph, 2, [0, 0, 1, 1]).latency_ns == 39


def test_a_matrix_s_diagonal_is_no_dependency(load):
    text = "%%MatrixMarket matrix coordinate pattern general\n2 2 3\n1 1\n1 2\n2 2\n"
    assert named_edges(load("g.mtx", text)) == {("1", "2")}


UNDIRECTED = {
    # Two triangles of heavy edges, which an edge of weight 2 joins.
    "g.graph": "% weighted\n6 7 1\n2 9 3 9\n1 9 3 9\n1 9 2 9 4 2\n3 2 5 9 6 9\n4 9 6 9\n4 9 5 9\n",
    "g.csv": "Source,Target,Type,Weight\n"
    + "".join(f"{a},{b},Undirected,9\n" for a, b in ["12", "23", "31", "45", "56", "64"])
    + "4,3,Undirected,2",
    "g.dot": "graph { edge [weight=9]; 1--2--3--1; 4--5--6--4; 4--3 [weight=2] }",
}


@pytest.mark.parametrize("name", UNDIRECTED)
def test_an_undirected_graph_is_partitioned_but_not_timed(cli, name):
    Path(name).write_text(UNDIRECTED[name])
    result = cli("plan", name, "--devices", 2, "--strategy", "min-transfer", "-o", "parts.csv")
    assert re.search(r"cut weight +2\n", result.stdout)
    assert "latency" not in result.stdout
    parts = dict(csv.reader(Path("parts.csv").read_text().splitlines()))
    assert parts["1"] == parts["2"] == parts["3"] != parts["4"] == parts["5"] == parts["6"]
    assert "undirected" in cli("analyze", name, status=2).stderr
    assert "min-transfer" in cli("plan", name, "--devices", 2, status=2).stderr


def test_the_volume_of_an_undirected_graph_is_its_cut(tmp_path):
    club = nx.karate_club_graph()
    tl.load(club).save(tmp_path / "club.json")
    plan = tl.plan(tl.load(tmp_path / "club.json"), 2, "min-transfer")
    side = [node for node in club if plan.assignment[node]]
    assert plan.value == nx.cut_size(club, side, weight="weight")
    plan.check()
    with pytest.raises(tl.GraphError, match="undirected"):
        plan.latency_ns  # noqa: B018


LAUGHS = '<!DOCTYPE a [<!ENTITY x "ha"><!ENTITY y "&x;&x;">]><graphml>&y;</graphml>'
GRAPHML = (
    '<graphml><graph edgedefault="directed">\n<node id="a"/><node id="b"/>\n{}</graph></graphml>'
)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.graphml", LAUGHS, "entity 'x'"),
        ("g.xml", "<a>" * 100_000, "nested over 100"),
        ("g.xml", "<svg/>", "<svg>.*GraphML"),
        ("g.graphml", GRAPHML.format('<edge source="a" target="c"/>'), "no task 'c'.*line 3"),
        (
            "g.graphml",
            GRAPHML.format('<edge source="a" target="b"/>\n<edge source="b" target="a"/>'),
            r"cycle: 'a' -> 'b' \(line 3\) -> 'a' \(line 4\)",
        ),
        ("g.dax", '<adag><job id="a"/>\n<child ref="z"/></adag>', "no task 'z'.*line 2"),
        ("g.dax", '<adag>\n<job id="a" runtime="-1"/></adag>', "line 2 has a bad number"),
        ("g.dot", "digraph {\na -> \n}", "syntax error in line 3"),
        ("g.dot", "digraph { a -> b " + "{" * 50_000 + "}" * 50_001, "not valid DOT"),
        ("g.dot", "digraph { 1st -> b }", "badly delimited number"),
        ("g.dot", "digraph { a }\ndigraph { b }", "several graphs"),
        ("g.dot", "digraph { a [cost=2.5] }", "--time-unit s"),
        ("g.json", '{"directed": true, "nodes": ' + "[" * 100_000, "not a valid"),
        ("g.stg", "1\n0 0 0\n1 4 1 7\n2 0 1 1\n", "no task '7'.*line 3"),
        ("g.json", json.dumps(nx.adjacency_data(nx.DiGraph(["ab"]))), "no 'edges' or 'links'"),
        ("g.json", '{"nodes": [], "links": []}', "`directed`"),
        ("g.dot", "digraph { a -> b [weight=100]; b -> c }", "only guide the layout"),
        ("g.stg", "5\n0 0 0\n", "promises 5 tasks"),
        ("g.graph", "3 2\n2\n1 3\n\n", "Line 3 joins the vertices 2 and 3"),
        ("g.mtx", "%%MatrixMarket matrix coordinate real general\n90000000 90000000 0", "short"),
        ("g.yaml", "a: [b]", r"unknown kind.*\.csv.*\.dot"),
        ("g.xlsx", "PK", "Save it as CSV"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_with_its_cause(load, name, text, message):
    with pytest.raises(tl.TensorLogicError, match=message):
        load(name, text)
