import json
import shutil
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from reference import Case

import tensorlogic as tl

HOSTILE = "</title><img src=x onerror=alert(1)>\"'{{7*7}}]]>\x1b\u202e層"


def hostile_plan():
    g = tl.Graph()
    first = g.task(HOSTILE, outputs=[2**30], cost=1000, module=HOSTILE)
    g.task("next", inputs=first.outputs, cost=1000, module="b")
    return tl.evaluate(g, ["плата:0", "gpu:0"], [0, 1])


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and afterwards requires that it asked for nothing and logged nothing."""
    page, noise = browser.new_page(offline=True, viewport={"width": 1280, "height": 800}), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: noise.append(what))
    page.on("request", lambda request: request.is_navigation_request() or noise.append(request))

    def show(subject):
        subject.write_report(tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield show
    page.close()
    assert not noise


def test_a_plans_page_opens_with_the_answer_and_hover_gives_detail(show):
    g = tl.Graph.from_edges([0, 0], [1, 2], cost=[1000, 5000, 5000], nbytes=[64, 8, 8])
    page = show(tl.plan(g, 2))
    assert page.locator(".tiles b").all_inner_texts() == ["6.00 us", "1.83×", "Optimal", "Yes"]
    assert page.locator("#tip").is_hidden()
    page.locator("rect.critical").first.hover()
    assert page.locator("#tip").inner_text() == "task_0 (task)\n1.00 us, from 0 ns"
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_an_analysis_has_a_page_too(show, diamond):
    page = show(tl.analyze(diamond))
    assert page.locator(".tiles b").all_inner_texts() == ["72", "1.11×", "336 B", "80 FLOP"]
    assert "Fuse u, v" in page.locator("table").last.inner_text()


@pytest.mark.parametrize("subject", [hostile_plan(), tl.analyze(hostile_plan().graph)], ids=type)
def test_names_stay_text_on_the_page(show, subject):
    page = show(subject)
    page.locator("rect.critical").first.hover()
    assert HOSTILE.replace("\x1b\u202e", "\\x1b\\u202e") in page.locator("#tip").inner_text()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_names_stay_text_in_the_trace_the_terminal_and_a_notebook(tmp_path):
    plan = hostile_plan()
    plan.write_trace(tmp_path / "t.json")
    assert HOSTILE in {
        e["name"] for e in json.loads((tmp_path / "t.json").read_bytes())["traceEvents"]
    }
    assert all(line.isprintable() and len(line) <= 80 for line in plan.summary().split("\n"))
    plan.graph.output(plan.graph.tensor(0))
    for shown in (plan, plan.graph, tl.analyze(plan.graph)):
        assert shown._repr_html_().count("<") == 2
        assert len(repr(shown)) < 80


def test_no_events_overlap_on_a_track(tmp_path):
    for seed in range(20):
        case = Case.random(seed, nodes=(30, 60), memory=False)
        plan = case.plan("round-robin", runtime=["dataflow", "workers"][seed % 2])
        plan.write_trace(tmp_path / "t.json")
        tracks = defaultdict(list)
        for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]:
            tracks[event["pid"], event["tid"]] += [event] * (event["ph"] == "X")
        assert all(a["ts"] + a["dur"] <= b["ts"] for t in tracks.values() for a, b in pairwise(t))
        events = [event for track in tracks.values() for event in track]
        assert sum(event["pid"] == 1 for event in events) == len(plan.assignment)
        assert sum(event["args"].get("bytes", 0) for event in events) == plan.transfer_bytes


@pytest.mark.parametrize(
    ("transfer", "objective", "sentence"),
    [
        (
            100,
            "latency",
            "is the link between gpu:0 and gpu:1. At twice its speed, the latency would be 110 ns",
        ),
        (10, "latency", "is gpu:1. At twice its speed, the latency would be 50 ns"),
        (10, "throughput", "is gpu:1. At twice its speed, the period would be 30 ns"),
    ],
)
def test_the_summary_names_the_bottleneck_and_what_doubling_gives(transfer, objective, sentence):
    g = tl.Graph.from_edges([0], [1], cost=[20, 40], edge_cost=[transfer])
    assert sentence in " ".join(tl.evaluate(g, 2, [0, 1], objective=objective).summary().split())


def test_memory_curves_reach_each_devices_peak_and_the_path_spans_the_plan():
    for seed in range(40):
        plan = Case.random(seed, nodes=(5, 40), memory=False).plan("round-robin")
        # On explicit costs the peak is by step, and a producer may run ahead of that.
        assert (np.max(plan._native.memory_curves(50), axis=1) >= plan.peak_bytes).all()
        path = plan._view.bottleneck.critical_path
        assert (plan.start_ns[path[0]], plan.finish_ns[path[-1]]) == (0, plan.latency_ns)


@pytest.mark.slow
def test_a_large_plan_is_aggregated(cli):
    ids = np.arange(60_000)
    tl.Graph.from_edges(ids, ids + 9, nbytes=np.arange(60_009) % 97).save("g.json")
    cli(
        "plan",
        "g.json",
        "--devices",
        "8xT4",
        "--strategy",
        "round-robin",
        "--report",
        "p.html",
        "--trace",
        "t.json",
    )
    cli("analyze", "g.json", "--report", "a.html")
    assert all(0 < Path(name).stat().st_size < 3e6 for name in ("p.html", "a.html"))
    assert "traceEvents" in json.loads(Path("t.json").read_text())
