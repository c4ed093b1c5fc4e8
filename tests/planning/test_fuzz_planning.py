"""Every strategy on random jobs, under every runtime. `--fuzz-cases` sets how many."""

import json
import math
import pickle
import random

import numpy as np
from random_jobs import random_constraints, random_devices, random_einsums, random_graph

import tensorlogic as tl

RUNTIMES = ["dataflow", "workers", "stages", "eager", "compiled"]


def strategies(rng):
    """Those whose plans place each node on one device."""
    return {
        **{name: {"strategy": name} for name in ("single", "round-robin", "cost-based", "latency")},
        "custom": {"strategy": lambda _graph, _node, devices: rng.choice(devices)},
        "pipeline": {"strategy": "throughput"},
        "free": {"strategy": "throughput", "contiguous": False},
        "balanced": {"strategy": "min-transfer", "imbalance": rng.choice([0, 0.03, 1])},
        "uncapped": {"strategy": "min-transfer", "imbalance": None},
    }


# Each may use groups of devices, and must do as well as the strategy that it widens.
WIDER = {
    "copied": ("pipeline", {"strategy": "throughput", "replicate": True}),
    "sharded": ("latency", {"strategy": "latency", "shard": True}),
    "both": ("pipeline", {"strategy": "throughput", "shard": True, "replicate": True}),
}


def random_job(rng, path):
    if rng.random() < 0.15:
        random_einsums(rng, rng.randint(1, 8))[0].save(path)
        stored = json.loads(path.read_text())
        for tensor in stored["tensors"]:
            tensor["nbytes"] = 4 * math.prod(tensor["type"]["shape"])
    else:
        stored = random_graph(rng, scale=rng.choice([1, 1, 1000, 10**9 + 7, 10**14]))
        path.write_text(json.dumps(stored))
    devices, names = random_devices(rng, stored)
    graph = tl.fuse_all(tl.load(path))[0] if rng.random() < 0.1 else tl.load(path)
    return graph, tl.Cluster(devices), tl.Constraints(**random_constraints(rng, stored, names))


def check_job(seed, path):
    """Returns the plans that were made. Each has passed the checker, or `plan` would raise."""
    rng = random.Random(seed)
    graph, cluster, constraints = random_job(rng, path)
    given = {"constraints": constraints, "runtime": rng.choice(RUNTIMES)}
    shared = {"effort": rng.choice([0, 0.001, 0.01]), "seed": seed, "threads": 1}
    plans, proofs = {}, []
    for name, options in (strategies(rng) | {n: o for n, (_, o) in WIDER.items()}).items():
        try:
            plans[name] = tl.plan(graph, cluster, **given, **shared, **options)
        except (tl.PlacementError, OverflowError) as error:
            is_proof = str(error).startswith(("No plan can fit", "No plan fits"))
            is_proof &= "allow imbalance" not in str(error)
            proofs += [name] * (is_proof or isinstance(error, tl.DeviceConflictError))
    plain = {name: plan for name, plan in plans.items() if name not in WIDER}
    assert not (plain and set(proofs) - {"pipeline", *WIDER}), "a plan was said not to exist"
    assert "latency" in plans or "pipeline" not in plans
    assert all(p.fits is not False and p.lower_bound <= p.value for p in plans.values())

    # A bound covers the plans of every other strategy, unless it rests on a promise of its own.
    for rival in plain.values():
        scored = tl.evaluate(graph, cluster, rival.assignment, objective="min-transfer", **given)
        scores = {"free": rival.period_ns, "uncapped": scored.value}
        scores |= dict.fromkeys(["latency", "sharded"], rival.latency_ns)
        assert all(plans[name].lower_bound <= scores[name] for name in scores.keys() & plans)
    for name, (narrower, _) in WIDER.items():
        if name in plans and narrower in plans:
            assert plans[name].value <= plans[narrower].value

    if plans:
        plan = rng.choice(list(plans.values()))
        again = pickle.loads(pickle.dumps(plan))
        assert again.summary() == plan.summary()
        assert np.array_equal(again.start_ns, plan.start_ns)
    if plain:
        plan = rng.choice(list(plain.values()))
        assert plan.with_copies().num_nodes == graph.num_nodes + len(plan.transfers())
    return [name for name, p in plans.items() if name in plain or len(p.stages()[0].devices) > 1]


def test_every_plan_is_valid_and_no_bound_exceeds_a_value(fuzz, tmp_path):
    made = fuzz(lambda seed: check_job(seed, tmp_path / "graph.json"))
    assert np.mean([*map(len, made)]) > 4, "most jobs must allow a plan, or little is tested"
    assert {*WIDER} <= {name for names in made for name in names}


def test_a_schedule_is_found_where_only_a_mended_pipeline_fits(tmp_path):
    assert {"latency", "pipeline"} <= {*check_job(9638, tmp_path / "graph.json")}
