"""Tables as people type them and spreadsheets save them, and the tables that we write."""

import csv
import re
from pathlib import Path

import pytest

import tensorlogic as tl

MINUTE = 60 * 10**9
CLEAN = 'task,duration (min),predecessors\na,2.5,\nb,90,a\nc,3,a\nd,1,"b,c"\n'


def described(graph):
    names = [graph.node(at).name for at in range(graph.num_nodes)]
    edges = {(names[a], names[b]) for a, b in zip(*graph.edges(), strict=True)}
    return dict(zip(names, tl.analyze_timing(graph).cost.tolist(), strict=True)), edges


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Plan for May,,\n\n" + CLEAN.replace("\nc", "\n,,\n\nc") + ",,\n",
        'sep=;\nTask;Duration [min];Depends on\na;2,5;\nb;90;a\nc;3;a\nd;1;"b;c"\n',
        "NAME\tDuration_min\tAfter\na\t2.5\t-\nb\t90\ta\nc\t3\ta\nd\t1\tb c\n",
        ' Task name , Minutes , Predecessors\n a , 2.5\nb, 90, a\nc, 3, a\nd, 1, "b, c" \n',
        "task,duration,predecessors\na,150 s,\nb,1.5 h,a\nc,0:03:00,a\nd,1min,b; c\n",
        'ID,Name,Duration in min,Predecessors,\n1,a,2.5,,\n2,b,90,1,\n3,c,3,1.0,\n4,d,1,"2,3",\n',
        "task,after,Cost,Est. minutes\na,[],900,2.5\nb,['a'],1,90\nc,a,1,3\nd,\"['b', 'c']\",1,1\n",
        "task,after,duration,unit,parent\na,,150,s,\nb,a,1.5,h,c\nc,a,3,min,\nd,b c,1,min,\n",
        ",task,after,time\n0,a,,0 days 00:02:30\n1,b,a,90 mins?\n2,c,a,3 min\n3,d,b c,1 min\n",
        "task,minutes,predecessor 1,predecessor 2\nd,1,b,c\nc,3,a,\nb,90,a,\na,2.5,,\n",
        'task,minutes,successors,notes\na,2.5,b c,"two\nlines"\nb,90,d,\nc,3,d,5" pipe\nd,1,,\n',
    ],
)
def test_a_table_as_it_is_saved_gives_the_graph_of_a_clean_one(load, text):
    costs = {"a": 2.5 * MINUTE, "b": 90 * MINUTE, "c": 3 * MINUTE, "d": MINUTE}
    edges = {("a", "b"), ("a", "c"), ("b", "d"), ("c", "d")}
    assert described(load("t.csv", text)) == (costs, edges)


@pytest.mark.parametrize(
    "text",
    [
        "src,dst\ncafé,b\nb,c d\n",
        "Flows\nFROM ; To\n\n cafe\u0301 ; b\nb ;c d\n",
        "target\tsource\nb\tcafé\nc d\tb",
        "predecessor,successor\ncafé,b\nb,c d\n",
    ],
)
def test_an_edge_list_as_it_is_saved_gives_the_graph_of_a_clean_one(load, text):
    assert described(load("e.csv", text))[1] == {("café", "b"), ("b", "c d")}


def test_names_that_differ_in_case_are_kept_apart_on_request(load):
    assert load("e.csv", "src,dst\na,A\n", fields={"src": "src"}).num_nodes == 2


def test_names_may_hold_the_separators(load):
    text = 'task,after\n"dig, then fill",\npour slab,\nroof,"dig, then fill; pour slab"\n'
    assert described(load("t.csv", text))[1] == {("dig, then fill", "roof"), ("pour slab", "roof")}


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [(["1,234.5", "2,000"], [1234.5, 2000]), (["1.234,5", "2 000"], [1234.5, 2000])],
)
def test_one_cell_settles_the_decimal_mark_of_its_column(load, cells, seconds):
    text = f'task,seconds,after\na,"{cells[0]}",\nb,"{cells[1]}",\n'
    assert [*described(load("t.csv", text))[0].values()] == [s * 1e9 for s in seconds]


def test_edges_have_times_and_sizes(load):
    roads = load("e.csv", "from,to,hours\na,b,2\nb,c,0.5\na,c,1\n")
    assert tl.analyze_timing(roads).critical_path_cost == 150 * MINUTE
    sent = load("e.csv", "src,dst,bytes\na,b,2 kB\nb,c,\n")
    assert tl.evaluate(sent, 2, [0, 1, 0]).transfer_bytes == 2000


def test_fields_name_the_columns(load):
    text = "Étape,Durée (h),Suit,Cost\na,2,,900\nb,3,a,50\n"
    graph = load("t.csv", text, fields={"name": "étape", "cost": "Durée (h)", "after": "Suit"})
    assert tl.analyze_timing(graph).critical_path_cost == 300 * MINUTE


HEADER = "task,duration,predecessors\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,2.5,", "'2.5' on line 2, column 'duration'.*--time-unit s"),
        (HEADER + 'a,"1,234",', "line 2, column 'duration' is ambiguous"),
        ("task;seconds;after\na;1.234;", "ambiguous"),
        ("task;seconds;after\na;1,5;\nb;2.5;", "line 3.*another decimal mark"),
        (HEADER + "a,2 h,\nb,3,", "'3' on line 3.*no unit"),
        (HEADER + "a,1:30,", "'1:30' on line 2.*not a number"),
        (HEADER + "a,2 m,", "unknown unit"),
        (HEADER + "a,-2,", "not a number, 0 or more"),
        (HEADER + "a,,", "line 2, column 'duration' is empty"),
        (HEADER + "fetch,1,\n\nb,1,fech", "no task 'fech' on line 4.*fetch"),
        (HEADER + "a,1,c\nb,1,a\nc,1,b", r"cycle: 'a' -> 'b' \(line 3\) -> 'c' \(line 4\) -> 'a'"),
        (HEADER + "a,1,\na,2,", "Two tasks are called 'a', on lines 2 and 3"),
        (HEADER + "a,1,\nb,1,\nc,1,a,b", "Line 4 has 'b' past the header"),
        (HEADER + "a,1,\nb,1,\na b,1,\nc,1,a b", "line 5.*one task or several"),
        (HEADER + "a,1,\nb,2,a\nTotal,3,", "'Total' on line 4"),
        ('task,after,notes\na,,"open\nb,a,\nc,b,"x"', "quote on line 2"),
        ("id,name,after\n1,2,\n2,1,\n3,3,1", "by 'name' or by 'id'"),
        ("task,duration,follows\na,1,\nb,1,a", "--field after="),
        ("task,duration,cost,after\na,1,900,", "'duration' and 'cost'"),
        ("task,points,after\na,3,", "--field cost=points"),
        ("task,duration (months),after\na,3,", "'months' is not a unit"),
        ("task,duration_months,after\na,3,", "'months' is not a unit"),
        ("task,after,hours,minutes\na,,1,30", "'hours' and 'minutes'"),
        ("task,after,Outline Level\na,,1\nb,,2", "line 3.*under another"),
        ("task,after,Dependency type\na,,\nb,a,SS", "'SS' on line 3"),
        ("task,after,lag (d)\na,,0\nb,a,2", "'2' on line 3.*no lag"),
        ("task,after,,notes\na,,,\nb,,,\nc,a,b,x", "line 4, column 3 has no header"),
        ("task,after,notes\na,,\nb,,\nc,a,b", "'b' on line 4.*may be a predecessor"),
        ("task,from,to\na,2024-01-01,2024-01-03", "is a date"),
        (HEADER + "a,1,\nb,2,a\nTotal duration,3,", "line 4 could be a task or the sum"),
        ("a,b\nb,c", "'src' and 'dst'"),
        ("src,dst\na,\n", "line 2, column 'dst' is empty"),
        ("src,dst\na,b\nsrc,dst\n", "Line 3 repeats the header"),
        ("src,dst\na,fetch\nFetch,b\n", "'Fetch' on line 3.*may be the task 'fetch'.*src=src"),
        ("src,dst\n", "no rows"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_place(load, text, message):
    with pytest.raises(tl.TensorLogicError, match=message):
        load("t.csv", text)


def rows(path):
    return [*csv.reader(Path(path).read_text(encoding="utf-8-sig").splitlines())]


def test_answers_come_back_in_the_user_s_names_and_unit(cli):
    Path("t.csv").write_text(CLEAN.replace("\nd,", "\n=é,"), encoding="utf-8")
    printed = cli("analyze", "t.csv", "-o", "timing.csv").stdout
    assert re.search("critical path +93.50 min", printed)
    times = [f"{name} (min)" for name in ("duration", "earliest start", "latest start", "slack")]
    assert rows("timing.csv") == [
        ["task", *times, "critical"],
        ["a", "2.5", "0", "0", "0", "yes"],
        ["b", "90", "2.5", "2.5", "0", "yes"],
        ["c", "3", "2.5", "89.5", "87", "no"],
        ["'=é", "1", "92.5", "92.5", "0", "yes"],
    ]
    cli("plan", "t.csv", "--devices", 2, "-o", "schedule.csv")
    header, a, b, c, last = rows("schedule.csv")
    assert header == ["task", "device", "start (min)", "finish (min)"]
    assert (a[2:], b[2:], last[2:]) == (["0", "2.5"], ["2.5", "92.5"], ["92.5", "93.5"])
    assert b[1] != c[1]


def test_a_table_is_not_written_over_its_input(cli):
    Path("t.csv").write_text(CLEAN)
    cli("analyze", "t.csv", "-o", "t.csv", status=2)
    assert Path("t.csv").read_text() == CLEAN
