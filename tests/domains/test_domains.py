import random

import pytest

import tensorlogic as tl
from tensorlogic import domains as d

V = d.VirtualDevice
UNARY = d.function_type([d.TENSOR], d.TENSOR)


def test_virtual_devices_join_field_by_field():
    assert V("gpu").join(V(None, 1, None, "a")) == V("gpu", 1, None, "a")
    assert V("gpu", 0).join("gpu:1") is None
    assert V().is_fully_unconstrained
    assert V(None, 0, d.Target("cuda", "gpu"), "a").is_fully_constrained
    assert not V("gpu", 0).is_fully_constrained


def test_a_default_of_another_type_lends_nothing():
    assert V("cpu").default("gpu:1/tex") == V("cpu", 0)
    assert V("gpu").default("gpu:1/tex") == V("gpu", 1, None, "tex")


def test_the_configuration_gives_each_type_its_first_target():
    cuda, opencl = d.Target("cuda", "gpu"), d.Target("opencl", "gpu")
    config = d.CompilationConfig([cuda, opencl])
    assert (config.default.device, config.host.device) == (tl.Device.gpu(), tl.Device.cpu())
    assert config.canonical("gpu:1").target == cuda
    with pytest.raises(tl.PlacementError, match="tpu"):
        config.canonical("tpu:0")


def signature(table, *parts):
    """A function's domain, with these parameters and this result."""
    shapes = [UNARY if part.parts else d.TENSOR for part in parts]
    function = table.make(d.function_type(shapes[:-1], shapes[-1]))
    assert all(table.unify(*pair) for pair in zip(function.parts, parts, strict=True))
    return function


def test_a_failed_unification_leaves_no_trace():
    table = d.DeviceDomains()
    left = signature(table, table.make(), table.make(device="cpu:0"), table.make())
    right = signature(table, *[table.make(device="gpu:0")] * 2, table.make())
    assert table.unify(left, right) is None
    assert not table.collapse(table.make(device="gpu:0"), left)
    assert str(left) == "fn(?0,cpu:0):?1"


def test_unifying_joins_the_fields_and_shapes_must_agree():
    table = d.DeviceDomains()
    a, b = table.make(device="gpu"), table.make(device="?:1")
    assert (str(table.unify(a, b)), a.device) == ("gpu:1", b.device)
    with pytest.raises(TypeError):
        table.unify(a, table.make(UNARY))


def test_collapse_goes_through_functions_of_functions():
    table = d.DeviceDomains()
    f = table.make(d.function_type([UNARY], UNARY))
    assert table.collapse(table.make(), f)
    assert str(f) == "fn(fn(?0):?0):fn(?0):?0"


def test_parameters_can_default_to_the_result():
    table = d.DeviceDomains()
    f, g = table.make(UNARY, "cpu"), table.make(UNARY, "cpu")
    table.default(f, "gpu:1"), table.default(g, "gpu:1", result_first=True)
    assert (str(f), str(g)) == ("fn(gpu:1):cpu:0", "fn(cpu:0):cpu:0")
    assert not f.device.is_fully_constrained


def naive(values, equalities):
    """Each leaf's class and fields by flooding, or `None` if some class holds a clash."""
    classes = [{leaf} for leaf in range(len(values))]
    for a, b in equalities:
        merged = classes[a] | classes[b]
        classes = [merged if leaf in merged else known for leaf, known in enumerate(classes)]
    fields = [[{values[m][i] for m in members} - {None} for i in range(3)] for members in classes]
    if any(len(options) > 1 for leaf in fields for options in leaf):
        return None
    return classes, [[min(options, default=None) for options in leaf] for leaf in fields]


def test_the_unifier_agrees_with_a_naive_solver_after_every_success_and_failure():
    outcomes = []
    for seed in range(150):
        rng, table, equalities = random.Random(seed), d.DeviceDomains(), []
        choices = (["cpu", "gpu", *[None] * 6], [0, 1, *[None] * 8], ["a", "b", *[None] * 12])
        values = [[rng.choice(options) for options in choices] for _ in range(14)]
        leaves = [table.make(device=V(kind, id, None, scope)) for kind, id, scope in values]
        signatures = [rng.choices(range(14), k=3) for _ in range(5)]
        functions = [
            signature(table, signature(table, leaves[a], leaves[b]), leaves[c])
            for a, b, c in signatures
        ]
        for _ in range(8):
            (a, b), (f, g) = rng.sample(range(14), 2), rng.sample(range(5), 2)
            kind = rng.randrange(3)
            if kind == 0:
                worked, new = table.unify(leaves[a], leaves[b]), [(a, b)]
            elif kind == 1:
                worked = table.unify(functions[f], functions[g])
                new = list(zip(signatures[f], signatures[g], strict=True))
            else:
                worked = table.collapse(leaves[a], functions[f])
                new = [(a, leaf) for leaf in signatures[f]]
            outcomes.append(bool(worked))
            assert bool(worked) == bool(naive(values, equalities + new))
            equalities += new if worked else []
            roots = [table.lookup(leaf) for leaf in leaves]
            devices = [leaf.device for leaf in leaves]
            assert naive(values, equalities) == (
                [{i for i, other in enumerate(roots) if other == root} for root in roots],
                [[v.device_type, v.device_id, v.memory_scope] for v in devices],
            )
    assert 0.2 < sum(outcomes) / len(outcomes) < 0.8


def random_program(rng):
    params = [d.var(name, device=rng.choice([None, None, "cpu:0"])) for name in "pq"]
    x = d.var("x")
    helper = d.function([x], d.on_device(d.op("neg", x), rng.choice(["gpu", "cpu"])))

    def block(scope, depth):
        scope = list(scope)
        for _ in range(rng.randint(1, 5)):
            a, b, c = rng.choices(scope[-4:], k=3)
            device, v = rng.choice(["cpu:0", "gpu:0", "gpu:1", "gpu:0/a", "gpu"]), d.var("v")
            flags = {"constrain_body": rng.random() < 0.7, "constrain_result": rng.random() < 0.3}
            forms = [
                d.op("add", a, b),
                d.op("exp", d.on_device(a, device)),
                d.on_device(a, device, **flags),
                d.on_device(d.op("exp", d.constant()), device, **flags),
                d.field(d.on_device(d.tuple_(a, b), device), 0),
                d.reshape_tensor(a, d.shape_of(b)),
                d.read(d.ref(a)),
                d.if_(a, b, c),
                d.call(d.global_("helper"), a),
                d.let(v, a, block([*scope, v], depth - 1) if depth else v),
            ]
            scope.append(rng.choice(forms))
        return d.op("add", *scope[-2:])

    return {"helper": helper, "main": d.function(params, block(params, 1))}


def test_planning_a_random_program_twice_changes_nothing():
    planned = 0
    for seed in range(600):
        module = random_program(random.Random(seed))
        try:
            result = d.plan_devices(module, default="gpu:0", on_conflict="copy")
        except tl.DeviceConflictError:
            continue
        planned += 1
        assert str(d.plan_devices(result.module, default="gpu:0")) == str(result), seed
    assert planned > 300


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body, level: d.op("exp", body),
        lambda body, level: d.let(d.var("v"), d.constant(), body),
        lambda body, level: d.call(d.function([], body)),
        lambda body, level: d.on_device(
            d.on_device(body, f"gpu:{level % 2}", constrain_body=False, constrain_result=True),
            None,
            constrain_body=False,
        ),
    ],
    ids=["operators", "lets", "functions", "optional unifications"],
)
def test_a_program_100000_deep_plans_prints_and_frees(wrap):
    body = p = d.var("p", device="cpu:0")
    for level in range(100_000):
        body = wrap(body, level)
    result = d.plan_devices({"main": d.function([p], body)}, default="gpu:0")
    assert result.device_of(p).device == tl.Device.cpu()
    assert 100_000 < len(str(result)) < 100_000 * 300


def test_a_type_100000_deep_unifies_prints_and_frees():
    deep, table = d.TENSOR, d.DeviceDomains()
    for _ in range(100_000):
        deep = d.function_type([], deep)
    assert str(table.unify(table.make(deep), table.make(deep, "gpu:0"))).endswith("):gpu:0")
