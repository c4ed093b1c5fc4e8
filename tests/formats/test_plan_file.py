import json
import pickle

import pytest

import tensorlogic as tl
from tensorlogic.formats.plan import checksum


@pytest.mark.parametrize("strategy", list(tl.PlacementStrategy))
def test_a_plan_survives_saving_and_pickling(diamond, tmp_path, strategy):
    constraints = tl.Constraints(pins={"s": "cpu", "a": ["gpu:1"]}, together=[["u", 2]])
    plan = tl.plan(diamond, "2xT4+cpu", strategy, constraints=constraints)
    plan.save(tmp_path / "plan.json")
    for again in (tl.Plan.load(tmp_path / "plan.json", diamond), pickle.loads(pickle.dumps(plan))):
        assert again.summary() == plan.summary()
        assert again.start_ns.tolist() == plan.start_ns.tolist()
        assert again.cluster == plan.cluster


def test_a_plan_for_another_model_is_refused(diamond, tmp_path):
    tl.plan(diamond, 2).save(tmp_path / "plan.json")
    with pytest.raises(tl.InvalidPlanError, match="another model"):
        tl.Plan.load(tmp_path / "plan.json", tl.Graph.from_edges([0, 1, 2, 3], [1, 2, 3, 4]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": 1}, "do not hold"),
        ({"lower_bound": 10**9}, "lower bound"),
        ({"assignment": [0, 0, 0, 0, 9]}, "device 9"),
        ({"order": [4, 3, 2, 1, 0]}, "depends on"),
        ({"contiguous": True}, "not a pipeline"),
        ({"constraints": {"pins": [], "together": [], "pairs": [], "max_stages": 2}}, "max_stages"),
        ({"load_cap_ns": 1}, "over the cap"),
        ({"constraints": {"pins": [["t", ["gpu:1"]]], "together": [], "pairs": []}}, "pinned"),
        ({"constraints": {"pins": [], "together": [], "pairs": [[0, 1]]}}, "together"),
        ({"devices": {"devices": [], "links": [], "link_of": []}}, "devices"),
        ({"version": 99}, "version 99"),
        ({"cost_model": 99}, "cost model 99"),
        ({"format": "tensorlogic-graph"}, "is a tensorlogic-graph file"),
        ({"order": "none"}, "order"),
    ],
)
def test_a_false_claim_is_refused_even_with_a_valid_checksum(diamond, tmp_path, change, message):
    path = tmp_path / "plan.json"
    tl.plan(diamond, 2, "round-robin").save(path)
    edited = json.loads(path.read_text()) | change
    path.write_text(json.dumps(edited | {"checksum": checksum(json.dumps(edited))}))
    with pytest.raises(tl.TensorLogicError, match=message):
        tl.Plan.load(path, diamond)


@pytest.mark.parametrize("removed", [[], ["checksum"], ["checksum", "dimensions", "cost_model"]])
def test_an_edited_bound_never_opens_as_proved(tmp_path, removed):
    path, graph = tmp_path / "plan.json", tl.Graph.from_edges([0, 0], [1, 2], cost=[2, 50, 50])
    tl.evaluate(graph, 2, [0, 0, 0]).save(path)
    edited = json.loads(path.read_text()) | {"lower_bound": 102, "stopped": "proved"}
    path.write_text(json.dumps({key: edited[key] for key in edited if key not in removed}))
    if "cost_model" in removed:
        with pytest.warns(RuntimeWarning, match="cannot be verified"):
            plan = tl.Plan.load(path, graph)
        assert (plan.lower_bound, plan.stopped) == (52, "stalled")
    else:
        with pytest.raises(tl.InvalidPlanError, match="edited"):
            tl.Plan.load(path, graph)


@pytest.mark.parametrize("runtime", ["dataflow", "stages", "eager", "compiled"])
def test_a_limit_on_stages_is_saved_with_the_bound_that_rests_on_it(tmp_path, runtime):
    path, chain = tmp_path / "plan.json", tl.Graph.from_edges([0, 1, 2], [1, 2, 3], cost=[5] * 4)
    tl.plan(chain, 4, "throughput", max_stages=2, runtime=runtime).save(path)
    tl.Plan.load(path, chain).save(path)
    stored = json.loads(path.read_text())
    assert (stored["constraints"]["max_stages"], stored["value"]) == (2, 10)


def test_an_altered_plan_fails_its_check(diamond):
    plan = tl.plan(diamond, 2)
    plan.assignment = 1 - plan.assignment
    with pytest.raises(tl.InvalidPlanError):
        plan.check()


def test_a_failed_save_leaves_nothing(diamond, tmp_path):
    with pytest.raises(tl.FormatError, match="Cannot write"):
        tl.plan(diamond, 2).save(tmp_path / "missing" / "plan.json")
    assert not list(tmp_path.iterdir())


def test_after_a_correction_the_checksum_tells_an_edit_from_an_old_figure(tmp_path, monkeypatch):
    path, graph = tmp_path / "plan.json", tl.Graph.from_edges([0], [1], cost=[4, 4], nbytes=[8, 8])
    tl.plan(graph, 2).save(path)
    # As a cost model that halved every time would have written it.
    old = json.loads(path.read_text()) | dict.fromkeys(["value", "latency_ns", "lower_bound"], 4)
    old["checksum"] = checksum(json.dumps(old))
    monkeypatch.setattr(tl._core, "COST_MODEL", old["cost_model"] + 1)

    path.write_text(json.dumps(old, indent=2, sort_keys=True))
    with pytest.warns(RuntimeWarning, match="value from 4 to 8"):
        plan = tl.Plan.load(path, graph)
    assert (plan.value, plan.lower_bound, plan.fits) == (8, 8, True)
    with pytest.raises(tl.InvalidPlanError, match="other sizes or costs"):
        tl.Plan.load(path, tl.Graph.from_edges([0], [1], cost=[4, 4], nbytes=[16, 8]))
    path.write_text(json.dumps(old | {"assignment": [1, 1]}))
    with pytest.raises(tl.InvalidPlanError, match="edited"):
        tl.Plan.load(path, graph)
