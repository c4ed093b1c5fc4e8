import random

import numpy as np
import pytest

import tensorlogic as tl

BARE = ["cpu:0", "gpu:0", "gpu:1"]


@pytest.fixture
def model():
    g = tl.Graph()
    table = g.weight("table", (10, 4))
    x = g.task("embed", inputs=[g.input("ids", (4,)), table], outputs=[16]).outputs
    for layer in (0, 1, 10):
        x = g.task(f"mlp{layer}", inputs=x, outputs=[16], module=f"blocks.{layer}.mlp").outputs
    g.task("head", inputs=[*x, table], outputs=[40])
    return g


def on_cpu(graph, strategy="single", **constraints):
    devices = ["gpu:0", "cpu:0"]
    plan = tl.plan(graph, devices, strategy, constraints=tl.Constraints(**constraints))
    return [graph.node(int(i)).name for i in np.flatnonzero(plan.assignment)]


@pytest.mark.parametrize(
    ("target", "nodes"),
    [
        (1, ["mlp0"]),
        ("mlp1", ["mlp1"]),
        ("mlp1*", ["mlp1", "mlp10"]),
        ("blocks.1", ["mlp1"]),
        ("blocks.?.mlp", ["mlp0", "mlp1"]),
        ("table", ["embed", "head"]),
        ("ids", []),
    ],
)
def test_a_pin_takes_an_index_a_name_a_glob_a_module_a_weight_or_an_input(model, target, nodes):
    assert on_cpu(model, pins={target: "cpu"}) == nodes


def test_a_pin_pulls_its_group_along(model):
    expected = ["embed", "mlp1", "head"]
    assert on_cpu(model, pins={0: "cpu"}, together=[["embed", "head"], ["head", 2]]) == expected
    assert on_cpu(model, pins={0: "cpu"}, together=np.array([[0, 4], [4, 2]])) == expected


@pytest.mark.parametrize("strategy", [*tl.PlacementStrategy, lambda g, node, devices: devices[-1]])
def test_every_strategy_keeps_the_constraints(model, strategy):
    pins = {"embed": "cpu", "mlp0": ["gpu:1", "cpu:0"], "mlp10": "gpu"}
    constraints = tl.Constraints(pins=pins, together=[["mlp10", "head"]])
    plan = tl.plan(model, BARE, strategy, constraints=constraints)
    assert plan.device_of("embed") == tl.Device.cpu()
    assert plan.device_of("mlp0") != tl.Device.gpu(0)
    assert plan.device_of("mlp10") == plan.device_of("head") != tl.Device.cpu()


def test_a_pin_to_a_type_leaves_the_choice_to_the_strategy():
    g = tl.Graph.from_edges([], [], cost=[5, 5])
    plan = tl.plan(g, BARE, constraints=tl.Constraints(pins={"*": "gpu"}))
    assert sorted(plan.assignment) == [1, 2]


@pytest.mark.parametrize("strategy", list(tl.PlacementStrategy))
def test_an_unsupported_operator_avoids_the_device(diamond, strategy):
    devices = {"device": [{"preset": "T4", "unsupported": ["Sigmoid"]}, {"preset": "cpu"}]}
    assert tl.plan(diamond, devices, strategy).device_of("v") == tl.Device.cpu()


def test_an_operator_that_nothing_supports_is_named(diamond):
    with pytest.raises(tl.DeviceConflictError, match="'v' uses sigmoid, which no device"):
        tl.plan(diamond, {"device": [{"preset": "T4", "unsupported": ["sigmoid"]}]})


def test_a_conflict_names_both_requirements_and_the_chain_between_them(model):
    groups = [["embed", "mlp0"], ["mlp1", "mlp10"], ["mlp0", "head"]]
    constraints = tl.Constraints(pins={"emb*": "cpu", "head": "gpu:1"}, together=groups)
    with pytest.raises(tl.DeviceConflictError) as caught:
        tl.plan(model, BARE, constraints=constraints)
    assert str(caught.value) == (
        "'embed' is pinned to cpu:0 by 'emb*', but 'head' is pinned to gpu:1. "
        "They must share a device, because:\n"
        "  'embed' and 'mlp0' are kept together\n"
        "  'mlp0' and 'head' are kept together\n"
        "Drop or widen one of these requirements, or let them run apart."
    )


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"embd": "cpu"}, "Did you mean 'embed'"),
        ({"block.1*": "cpu"}, "Did you mean 'blocks.1'"),
        ({9: "cpu"}, "node 9"),
        ({"embed": "tpu"}, "no tpu among the devices"),
        ({"embed": []}, "empty list"),
    ],
)
def test_a_pin_that_matches_nothing_is_an_error(model, pins, message):
    with pytest.raises(tl.PlacementError, match=message):
        tl.plan(model, BARE, constraints=tl.Constraints(pins=pins))


def test_the_checker_holds_a_placement_made_elsewhere_to_the_constraints(model):
    with pytest.raises(tl.InvalidPlanError, match="'head' is on cpu:0, but is pinned"):
        tl.evaluate(model, BARE, [0] * 5, constraints=tl.Constraints(pins={"head": "gpu"}))


def test_a_group_in_a_pipeline_absorbs_what_lies_between(model):
    constraints = tl.Constraints(together=[["embed", "mlp10"]])
    plan = tl.plan(model, 4, "throughput", constraints=constraints)
    assert len(set(plan.assignment[:4])) == 1
    assert "absorbed 2 nodes" in plan.summary()


def test_constraints_conflict_exactly_when_a_naive_solver_finds_no_device():
    g, conflicts = tl.Graph.from_edges([], [], num_nodes=8), 0
    for seed in range(300):
        rng = random.Random(seed)
        pins = [(rng.randrange(8), rng.sample(BARE, rng.randint(1, 2))) for _ in range(4)]
        pairs = [rng.sample(range(8), 2) for _ in range(4)]
        left = [set(BARE) for _ in range(8)]
        for node, devices in pins:
            left[node] &= set(devices)
        for a, b in pairs * 4:
            left[a] = left[b] = left[a] & left[b]
        constraints = tl.Constraints(pins=pins, together=pairs)
        if all(left):
            plan = tl.plan(g, BARE, "single", constraints=constraints)
            assert [BARE[i] for i in plan.assignment] == [min(devices) for devices in left]
        else:
            conflicts += 1
            with pytest.raises(tl.DeviceConflictError):
                tl.plan(g, BARE, "single", constraints=constraints)
    assert 50 < conflicts < 250


def test_with_copies_has_a_copy_for_each_transfer(diamond):
    plan = tl.evaluate(diamond, BARE, [0, 1, 1, 0, 0])
    g = plan.with_copies()
    copies = [g.node(i) for i in range(5, g.num_nodes)]
    assert [(c.operator, c.inputs[0].name) for c in copies] == [("copy", name) for name in "tuv"]
    assert g.node("u").inputs == g.node("v").inputs == copies[0].outputs
    assert g.node("w").inputs == copies[1].outputs + copies[2].outputs
    assert tl.analyze_timing(g).max_level() == 5


def test_an_input_that_no_node_reads_follows_its_group():
    g = tl.Graph()
    g.output(g.input("passed", (4,)))
    g.task("first"), g.task("second")
    rules = tl.Constraints(pins={"second": "gpu:1"}, together=[["passed", "second"]])
    assert tl.plan(g, 2, constraints=rules).device_of("passed") == tl.Device.gpu(1)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"together": [["a", "unread"], ["unread", "b"]]}, "must be together"),
        ({"together": [["a", "unread"]], "pins": {"unread": "gpu:1"}}, "pinned to gpu:1"),
    ],
)
def test_an_input_that_nothing_reads_binds_the_checker_as_it_binds_the_planner(rules, message):
    g = tl.Graph()
    g.input("unread", (1,)), g.task("a", cost=10), g.task("b", cost=10)
    with pytest.raises(tl.InvalidPlanError, match=message):
        tl.evaluate(g, 2, [0, 1], constraints=tl.Constraints(**rules))
