"""Times and sizes are read where people put them, and never guessed."""

import random
from collections import namedtuple
from dataclasses import dataclass
from datetime import datetime, timedelta

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import rustworkx as rx
from scipy import sparse

import tensorlogic as tl

TIMES = {"fetch": 5, "train": 40, "report": 2}


def path_ns(graph):
    return tl.analyze_timing(graph).critical_path_cost


def each(value):
    return dict.fromkeys(TIMES, value)


def chain(**attributes):
    tasks = nx.path_graph(TIMES, nx.DiGraph)
    for name, values in attributes.items():
        nx.set_node_attributes(tasks, values, name)
    return tasks


@pytest.mark.parametrize("name", ["cost", "duration", "Weight", "TIME", "runtime"])
def test_a_time_is_read_under_any_usual_name(name):
    assert path_ns(tl.load(chain(**{name: TIMES}, layer=3), time_unit="s")) == 47e9


def test_one_attribute_may_have_several_spellings():
    assert path_ns(tl.load(chain(Time={"fetch": 5}, time={"train": 40, "report": 2}))) == 47


@dataclass(frozen=True)
class Job:
    name: str
    duration: int


class Slotted:
    __slots__ = ("_seconds", "name")

    def __init__(self, name, seconds):
        self.name, self._seconds = name, seconds

    @property
    def runtime(self):
        return self._seconds


@pytest.mark.parametrize("kind", [Job, Slotted, namedtuple("Row", "name time")])
def test_a_time_may_be_an_attribute_of_a_payload(kind):
    payloads = [kind(*row) for row in TIMES.items()]
    theirs = rx.PyDiGraph()
    theirs.add_nodes_from(payloads)
    theirs.add_edges_from_no_data([(0, 1), (1, 2)])
    as_keys, as_values = (
        nx.path_graph(payloads, nx.DiGraph),
        chain(job={p.name: p for p in payloads}),
    )
    assert [path_ns(tl.load(source)) for source in (theirs, as_keys, as_values)] == [47] * 3
    assert tl.load(theirs).node(1).name == "train"


def test_graphml_defaults_apply_to_nodes_and_edges():
    tasks = nx.parse_graphml("""<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
    <key id="c" for="node" attr.name="cost" attr.type="int"><default>10</default></key>
    <key id="n" for="edge" attr.name="bytes" attr.type="int"><default>64</default></key>
    <graph edgedefault="directed"><node id="a"/><node id="b"><data key="c">3</data></node>
    <edge source="a" target="b"/></graph></graphml>""")
    plan = tl.evaluate(tl.load(tasks), 2, [0, 1])
    assert (plan.latency_ns, plan.transfer_bytes) == (13, 64)


@pytest.mark.parametrize("seed", range(20))
def test_times_on_edges_alone_give_the_longest_path(seed):
    rng, tasks = random.Random(seed), nx.MultiDiGraph() if seed % 2 else nx.DiGraph()
    tasks.add_nodes_from(range(12))
    for _ in range(30):
        tasks.add_edge(*sorted(rng.sample(range(12), 2)), weight=rng.randint(0, 50))
    expected = nx.dag_longest_path_length(tasks)
    graph = tl.load(tasks)
    assert path_ns(graph) == tl.plan(graph, 30).latency_ns == expected
    theirs = rx.PyDiGraph()
    theirs.extend_from_weighted_edge_list([*tasks.edges(data="weight")])
    assert path_ns(tl.load(theirs)) == expected
    if not tasks.is_multigraph():
        matrix = nx.to_scipy_sparse_array(tasks)
        assert path_ns(tl.load(matrix, fields={"edge_cost": "data"})) == expected


def test_beside_times_on_nodes_those_on_edges_are_transfers():
    tasks = chain(duration=TIMES)
    tasks.edges["fetch", "train"].update(weight=100, size=7)
    together, apart = (tl.evaluate(tl.load(tasks), 2, own) for own in ([0, 0, 0], [0, 1, 1]))
    assert (together.latency_ns, apart.latency_ns, apart.transfer_bytes) == (47, 147, 7)


@pytest.mark.parametrize(
    ("source", "fields", "expected"),
    [
        (chain(cost=1000, duration=TIMES), {"cost": "duration"}, 47),
        (chain(minutes=TIMES), {"cost": "minutes"}, 47),
        (chain(Minutes=TIMES), {"cost": "minutes"}, 47),
        (chain(job=each({"minutes": 5})), {"cost": "minutes"}, 15),
        (chain(cpu=each({"time": 5}), gpu=each({"time": 50})), {"cost": "gpu.time"}, 150),
        (chain(duration=TIMES, job=Job("j", 9)), {"cost": "job.duration"}, 27),
        (chain(size=TIMES), {"cost": "size"}, 47),
        (chain(layer=TIMES), {"cost": None}, 3),
        (chain(took="12 s"), {"cost": None}, 3),
        (nx.DiGraph([("a", "b", {"days": 9})]), {"edge_cost": "days"}, 9),
        (nx.DiGraph([("a", "b", {"weight": 2, "time": 9})]), {"edge_cost": "time"}, 9),
        (sparse.csr_array([[0, 9], [0, 0]]), {"cost": None}, 2),
        (chain(cost=TIMES, size=0.5), {"nbytes": None}, 47),
    ],
)
def test_what_is_ambiguous_is_refused_until_fields_settles_it(source, fields, expected):
    with pytest.raises(tl.GraphError, match="fields="):
        tl.load(source)
    assert path_ns(tl.load(source, fields=fields)) == expected


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        (chain(duration={"fetch": 5}), {}, "no 'duration' for 'train'"),
        (chain(minutes=TIMES), {"cost": "minute"}, "Did you mean 'minutes'"),
        (chain(), {"costs": "x"}, "Did you mean 'cost'"),
        (chain(), ["cost"], "is a dict"),
        (nx.DiGraph([("a", "b", {"weight": 0.5})]), {}, "time_unit.*edge from 'a' to 'b'"),
        (nx.DiGraph([("a", "b"), (" b", "c")]), {}, "Two nodes are named 'b'"),
    ],
)
def test_a_bad_field_is_refused_with_the_place(source, fields, message):
    with pytest.raises(tl.GraphError, match=message):
        tl.load(source, fields=fields)


def test_a_graph_with_no_numbers_has_unit_costs():
    assert path_ns(tl.load(chain(color="red", done=False, id=7))) == 3


def test_the_command_says_which_array_is_which(cli):
    np.savez("g.npz", src=[0], dst=[1], duration=[4, 5])
    assert "--field cost=duration" in cli("analyze", "g.npz", status=2).stderr
    assert "9 ns" in cli("analyze", "g.npz", "--field", "cost=duration").stdout


EDGES = pd.DataFrame({"src": ["b", "a", "a"], "dst": ["d", "b", "c"], "nbytes": [1, 20, 300]})
TASKS = pd.DataFrame({"name": [*"abcde"], "cost": [1, 2, 50, 3, 7]})


@pytest.mark.parametrize(
    "arguments",
    [
        {"cost": TASKS.set_index("name").cost},
        {"cost": TASKS.set_index("name").cost, "names": [*"edcba"]},
        {"cost": TASKS.set_index("name")[["cost"]]},
        {"cost": TASKS.cost, "names": TASKS.name},
        {"cost": TASKS.cost, "names": [*"abcde"]},
        {"cost": TASKS.cost.sort_values(), "names": TASKS.name},
    ],
)
def test_a_series_is_matched_by_its_index(arguments):
    graph = tl.Graph.from_edges(EDGES.src, EDGES.dst, **arguments)
    costs = tl.analyze_timing(graph).cost
    assert [costs[graph.node(name).index] for name in TASKS.name] == TASKS.cost.tolist()


def test_a_series_is_matched_to_numbered_nodes_and_to_edges():
    graph = tl.Graph.from_edges([0], [1], cost=pd.Series({2: 30, 0: 10, 1: 20}))
    assert tl.analyze_timing(graph).cost.tolist() == [10, 20, 30]
    for sizes in (EDGES.nbytes[::-1], EDGES[::-1].set_index(["src", "dst"]).nbytes):
        graph = tl.Graph.from_edges(EDGES.src, EDGES.dst[::-1], edge_bytes=sizes, names=[*"abcd"])
        assert tl.evaluate(graph, 2, [0, 0, 1, 0]).transfer_bytes == 300


@pytest.mark.parametrize(
    ("ends", "cost"),
    [
        ((EDGES.src, EDGES.dst), TASKS.cost[:4]),
        ((EDGES.src, EDGES.dst), pd.Series({"a": 1, "b": 2, "c": 3, "x": 4})),
        (([0], [1]), pd.Series({"a": 1, "b": 2})),
    ],
)
def test_a_series_whose_index_does_not_match_is_refused(ends, cost):
    with pytest.raises(tl.GraphError, match="index"):
        tl.Graph.from_edges(*ends, cost=cost)


@pytest.mark.parametrize("blank", [None, np.nan, pd.NA, pd.NaT, "", "  "])
def test_a_blank_is_no_task(blank):
    with pytest.raises(tl.GraphError, match="Entry 0 of dst"):
        tl.Graph.from_edges(["a", "b"], [blank, "c"])
    with pytest.raises(tl.GraphError, match="Entry 1 of names"):
        tl.Graph.from_edges([0], [1], names=["a", blank])


def test_spaces_around_a_name_are_no_part_of_it():
    assert path_ns(tl.Graph.from_edges(["\ufeffa", "b", "c\xa0"], [" b", "c\t", "d"])) == 4


def test_ids_are_not_taken_for_positions():
    with pytest.raises(tl.GraphError, match="num_nodes=1031"):
        tl.Graph.from_edges([1010, 1020], [1020, 1030])
    assert tl.Graph.from_edges([1010], [1020], num_nodes=1031).num_nodes == 1031


def test_an_index_of_ids_is_matched_to_a_column_of_ids():
    table = pd.DataFrame({"id": [103, 101, 102], "ns": [500, 10, 20]})
    for cost in (table.groupby("id").ns.sum(), table.ns, table.ns.sort_values()):
        assert path_ns(tl.Graph.from_edges(["101"], ["102"], names=table.id, cost=cost)) == 500


@pytest.mark.parametrize("names", [["2", "1", "0"], pd.Series([2, 1, 0])])
def test_an_index_that_may_be_names_or_rows_is_refused_until_it_is_one(names):
    def costs(cost):
        return tl.analyze_timing(tl.Graph.from_edges(["0"], ["1"], names=names, cost=cost)).cost

    cost = pd.Series([10, 20, 500])
    with pytest.raises(tl.GraphError, match=r"rename\(str\)"):
        costs(cost)
    assert costs(cost.rename(str)).tolist() == [500, 20, 10]
    assert costs(cost.to_numpy()).tolist() == [10, 20, 500]


@pytest.mark.parametrize(
    "arguments",
    [
        {"names": pd.Series([*"abc"]), "cost": pd.Series([1, 2, 3], [7, 8, 9])},
        {"names": pd.Series([*"abc"], [0, 1, 0]), "cost": pd.Series([1, 2, 3], [1, 0, 0])},
        {"edge_bytes": pd.Series({"b": 7, "a": 5})},
        {"src": pd.Series([*"ab"]), "edge_cost": pd.Series([7, 5], [2, 1])},
        {"src": pd.Series([*"ab"]), "dst": pd.Series([*"bc"], [2, 1])},
    ],
)
def test_a_series_with_an_unrelated_index_is_not_read_by_position(arguments):
    with pytest.raises(tl.GraphError, match="index"):
        tl.Graph.from_edges(**{"src": [*"ab"], "dst": [*"bc"]} | arguments)


@pytest.mark.parametrize("fields", [{}, {"cost": "cost"}])
def test_one_attribute_may_be_in_several_places(fields):
    tasks = chain(Cost={"fetch": 5}, job={"train": {"cost": 40}}, cost={"report": 2, "fetch": 5})
    assert path_ns(tl.load(tasks, fields=fields)) == 47


class Timed:
    @property
    def seconds(self):
        raise AssertionError("A property with no usual name is not run.")


@pytest.mark.parametrize(
    "value",
    [
        Job("j", timedelta(seconds=5)),
        pd.Series({"duration": 5}),
        {"stats": {"duration": 5}},
        Timed(),
        [5, 7],
        np.array(5),
        ".5",
        "+5",
        "PT5M",
        datetime(2020, 1, 1),
        np.datetime64("2020-01-01"),
    ],
)
def test_a_time_in_any_form_rules_out_unit_costs(value):
    tasks = chain(extra=each(value))
    with pytest.raises(tl.GraphError, match=r"times in 'extra'.*fields="):
        tl.load(tasks)
    assert path_ns(tl.load(tasks, fields={"cost": None})) == 3


def test_a_time_hidden_in_a_node_itself_rules_out_unit_costs():
    theirs = rx.PyDiGraph()
    theirs.add_node(Timed())
    for source in (theirs, nx.DiGraph([(Timed(), Timed())])):
        with pytest.raises(tl.GraphError, match="may have times"):
            tl.load(source)


def test_payloads_with_no_times_have_unit_costs():
    loop = {"id": 7, "nbytes": 8, "tags": ["x"], "run": print, "row": namedtuple("R", "id")(3)}
    loop["self"] = loop
    assert path_ns(tl.load(chain(job=each(loop)))) == 3


FOR_ALL = """<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="c" for="all" attr.name="cost" attr.type="int"><default>50</default></key>
<graph edgedefault="directed"><node id="a"><data key="c">5</data></node><node id="b"/>
<edge source="a" target="b"/></graph></graphml>"""


@pytest.mark.parametrize(
    ("source", "fields", "message", "expected"),
    [
        (chain(cost={"fetch": 5}, cots={"report": 9}), {"cost": "cost"}, "'report'.*'cots'", 7),
        (nx.parse_graphml(FOR_ALL), {"cost": "cost"}, "'b'.*GraphML default", 6),
        (
            nx.DiGraph([("a", "b", {"weight": 5}), ("b", "c", {"minutes": 70})]),
            {"edge_cost": "weight"},
            "'b' to 'c'.*'minutes'",
            6,
        ),
    ],
)
def test_a_missing_time_is_refused_if_it_may_be_elsewhere(source, fields, message, expected):
    with pytest.raises(tl.GraphError, match=message):
        tl.load(source)
    assert path_ns(tl.load(source, fields=fields)) == expected


@pytest.mark.parametrize(("one", "other"), [("\xe9", "e\u0301"), ("x y", "x\xa0y")])
def test_names_that_look_the_same_are_not_two_tasks(one, other):
    with pytest.raises(tl.GraphError, match="look the same"):
        tl.Graph.from_edges(["a", one], [other, "c"])
    with pytest.raises(tl.GraphError, match="look the same"):
        tl.load(nx.DiGraph([("a", other), (one, "c")]))
    assert tl.Graph.from_edges(["a", other], [other, "c"]).node(other).index == 1


def test_an_empty_cell_that_numpy_made_text_is_no_task():
    src = np.array([np.nan, "a"])
    with pytest.raises(tl.GraphError, match="empty cell"):
        tl.Graph.from_edges(src, ["a", "b"])
    assert tl.Graph.from_edges(src.tolist(), ["a", "b"]).num_nodes == 3


def test_a_refusal_names_the_task_or_a_way_out(tmp_path):
    with pytest.raises(tl.FormatError, match="from_edges"):
        tl.load(EDGES)
    with pytest.raises(OverflowError, match="'train'"):
        tl.load(chain(duration=TIMES | {"train": 2**70}))
    weighted = nx.DiGraph([("a", "b", {"weight": 0.5})])
    with pytest.raises(tl.GraphError, match="'edge_cost': None"):
        tl.load(weighted, fields={"cost": None})
    assert path_ns(tl.load(weighted, fields={"cost": None, "edge_cost": None})) == 2
    np.savez(tmp_path / "g.npz", src=[0], dst=[1], Duration=[4, 5])
    assert path_ns(tl.load(tmp_path / "g.npz", fields={"cost": None})) == 2
