"""Damaged input gives a result or one of our errors, and nothing else. See `--fuzz-cases`."""

import json
import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from random_jobs import random_graph

import tensorlogic as tl
from tensorlogic.formats.stages import read_manifest

V1 = Path(__file__).parents[1] / "released/v1"
ODD_NUMBERS = [0, 1, 2, 3, 7, -1, 64, 2**31, 2**32 - 1, 2**32, 2**62, 2**63 - 1, 2**64, 0.5, 1e308]
ODD_VALUES = [*ODD_NUMBERS, None, True, "", "é\0<", "gpu", "*", [], {}, [0], [[]], [[0, 0]]]
PIECES = [*"0129 x+,:.-_*/\"'=[]\n#µ×\0", "T4", "cpu", "gpu", "core", "e999", "GiB", "9" * 30]


def damaged_text(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice([*PIECES, "", ""]) + text[at + rng.choice([0, 0, 1, 4]) :]
    return text


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    return [slot for key in keys for slot in [(value, key), *slots(value[key])]]


def damaged_json(rng, stored):
    """Most edits keep a value's type, so as to get past the schema."""
    for _ in range(rng.randint(1, 2)):
        if not (places := slots(stored)):
            break
        holder, key = rng.choice(places)
        old = holder[key]
        alike = [h[k] for h, k in places if type(h[k]) is type(old)]
        match rng.randrange(6):
            case 0:
                del holder[key]
            case 1:
                holder[key] = json.loads(json.dumps(rng.choice(ODD_VALUES)))
            case 2 | 3 if type(old) in (int, float):
                holder[key] = rng.choice(ODD_NUMBERS)
            case 2 if type(old) is list:
                holder[key] = json.loads(json.dumps(old + old[:1]))
            case _:
                holder[key] = json.loads(json.dumps(rng.choice(alike)))
    text = json.dumps(stored)
    return damaged_text(rng, text) if rng.random() < 0.05 else text


def use(graph, devices, rng, folder):
    """Whatever loaded must survive all that follows, or be refused by it."""
    zeros = {t.name: np.zeros(t.shape) for t in graph.inputs if t.shape and sum(t.shape) < 20}
    strategy = rng.choice([*tl.PlacementStrategy])
    for step in [
        lambda: str(tl.analyze(graph)) + graph._repr_html_(),
        lambda: tl.fuse_all(graph)[0].save(folder / "fused.json"),
        lambda: tl.run(graph, zeros | {"w": np.zeros((3, 4))}),
        lambda: show(tl.plan(graph, devices, strategy, effort=0), folder),
        lambda: show(tl.plan(graph, devices, strategy, effort=0, shard=True), folder),
    ]:
        with suppress(tl.TensorLogicError, OverflowError):
            step()


def show(plan, folder):
    plan.summary(), plan.stages(), plan.collectives(), plan.write_trace(folder / "trace.json")
    plan.write_report(folder / "report.html"), plan.save(folder / "again.json")
    with suppress(tl.PlacementError):
        plan.with_copies(), plan.arenas()


def device_string(rng, folder):
    text = rng.choice(["2xT4+cpu", "cpu:0,gpu:1", "3", "2 x A100-80GB + 2xcore"])
    tl.plan(tl.load(V1 / "graph.json"), damaged_text(rng, text), effort=0).summary()


def device_file(rng, folder):
    path, clean = folder / "devices.toml", V1 / rng.choice(["", "", "runtimes"]) / "devices.toml"
    path.write_text(damaged_text(rng, clean.read_text("utf-8")), "utf-8")
    tl.plan(tl.load(V1 / "graph.json"), path, effort=0).summary()


def damage(rng, folder, name):
    (folder / name).write_text(damaged_json(rng, json.loads((V1 / name).read_bytes())), "utf-8")
    return folder / name


def graph_file(rng, folder):
    names = ["graph.json", "runtimes/eager.graph.json", "runtimes/sharded.graph.json"]
    path = damage(rng, folder, rng.choice(names))
    if rng.random() < 0.3:
        path.write_text(damaged_json(rng, random_graph(rng, 1)), "utf-8")
    use(tl.load(path), "2xT4+cpu", rng, folder)


def plan_file(rng, folder):
    if rng.random() < 0.7:
        name, graph = "plan.json", tl.load(V1 / "graph.json")
    else:
        name, graph = "model-plan.json", tl.load(V1 / "model.onnx", dims={"batch": 3})
    show(tl.Plan.load(damage(rng, folder, name), graph), folder)


def later_plan_file(rng, folder):
    kind = rng.choice(["sharded", "merged", "eager"])
    path = folder / f"runtimes/{kind}.plan.json"
    source = (V1 / f"runtimes/{kind}.graph.json", {})
    if kind == "merged":
        source = (V1 / "runtimes/merged.onnx", {"twice": True})
    stored = json.loads((V1 / path.relative_to(folder)).read_bytes())
    # Without its checksum and its revision, an edited file gets further.
    for key in rng.choice([[], ["checksum", "cost_model"], ["checksum", "cost_model"]]):
        del stored[key]
    path.write_text(
        damaged_json(rng, stored) if rng.random() < 0.9 else json.dumps(stored), "utf-8"
    )
    show(tl.Plan.load(path, tl.load(source[0], values=source[1])), folder)


def workflow_file(rng, folder):
    use(tl.load(damage(rng, folder, "runtimes/workflow.json")), "2xcore", rng, folder)


def array_file(rng, folder):
    arrays, path = dict(np.load(V1 / "runtimes/tasks.npz")), folder / "tasks.npz"
    key = rng.choice([*arrays, "nbytes", "edge_cost", "num_nodes"])
    odd = rng.choice([value for value in ODD_VALUES if value not in (2**31, 2**32 - 1, 2**32)])
    arrays[key] = np.array(rng.choice([odd, [odd] * 2, [odd] * 3, [[odd] * 2] * 3]))
    np.savez(path, **arrays)
    if rng.random() < 0.2:
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
    use(tl.load(path), "2xcore", rng, folder)


def profile_file(rng, folder):
    model, name, values = rng.choice(
        [
            ("model.onnx", "profile.json", {}),
            ("runtimes/merged.onnx", "runtimes/merged.profile.json", {"twice": True}),
        ]
    )
    use(tl.load(V1 / model, profile=damage(rng, folder, name), values=values), "core", rng, folder)


def manifest_file(rng, folder):
    name, shape = rng.choice([("stages", (3, 4)), ("runtimes/stages", (4, 8))])
    str(read_manifest(damage(rng, folder, f"{name}/manifest.json").parent))
    with tl.Pipeline.load(folder / name) as pipeline:
        batch = {"x": np.ones(shape, "float32")}
        list(pipeline.map([batch] * 2)), pipeline.run(batch), pipeline.summary()


TYPED = [device_string, device_file, workflow_file, array_file]
WRITTEN = [graph_file, plan_file, later_plan_file, profile_file, manifest_file]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", TYPED + WRITTEN)
def test_damaged_input_is_read_or_refused(case, fuzz, tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)

    def is_read(seed):
        with suppress(tl.TensorLogicError, OverflowError):
            case(random.Random(seed), tmp_path)
            return True
        return False

    assert 0.01 < np.mean(fuzz(is_read)) < 0.9


def einsum_agrees_with_numpy(seed):
    rng = random.Random(seed)
    extents = {label: rng.choice([0, 1, 2, 2, 3, 3]) for label in "abcZ."}
    terms = [rng.choices("abcZ.", k=rng.randint(0, 3)) for _ in range(rng.randint(1, 3))]
    shapes = [[extents[label] if rng.random() < 0.9 else 1 for label in term] for term in terms]
    result = "->" + "".join(rng.sample("abcZ.", rng.randint(0, 3)))
    spec = (",".join(map("".join, terms)) + result * rng.randint(0, 1)).replace(".", "...")
    spec = damaged_text(rng, spec).replace("\0", "") if rng.random() < 0.3 else spec
    arrays = {str(i): np.random.default_rng(seed).normal(size=s) for i, s in enumerate(shapes)}
    g = tl.Graph()
    operands = [g.input(name, array.shape, "float64") for name, array in arrays.items()]
    try:
        expected = np.einsum(spec, *arrays.values())
    except ValueError:
        with pytest.raises(tl.GraphError):
            g.einsum(spec, *operands)
        return False
    g.output(g.einsum(spec, *operands, name="y"))
    np.testing.assert_allclose(tl.run(g, arrays)["y"], expected, atol=1e-9, strict=True)
    return True


def test_an_einsum_is_accepted_exactly_when_numpy_accepts_it(fuzz):
    assert 0.1 < np.mean(fuzz(einsum_agrees_with_numpy)) < 0.9
