"""A scaffold for restructuring: `python recorded_plans.py FILE` records plans, or compares them."""

import hashlib
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
from random_jobs import random_constraints, random_devices, random_graph
from reference import Case
from test_fuzz_planning import strategies

import tensorlogic as tl


def jobs(folder):
    for seed in range(500):
        rng = random.Random(seed)
        stored = random_graph(rng, scale=rng.choice([1, 1, 1000, 10**9 + 7]))
        devices, names = random_devices(rng, stored)
        rules = tl.Constraints(**random_constraints(rng, stored, names))
        (folder / "graph.json").write_text(json.dumps(stored))
        yield f"mixed {seed}", tl.load(folder / "graph.json"), devices, rules, 0.01
    for seed in range(60):
        case = Case.random(seed, nodes=(10, 150), devices=(2, 5))
        yield f"tasks {seed}", case.graph(), case.cluster(), case.constraints(), 0.05
    for seed in range(6):
        rng, nodes = np.random.default_rng(seed), 1000 * (seed + 1)
        dst = np.arange(50, nodes).repeat(2)
        cost, nbytes = rng.integers(1, 10**5, (2, nodes))
        src = dst - rng.integers(1, 50, len(dst))
        graph = tl.Graph.from_edges(src, dst, cost=cost, nbytes=nbytes)
        yield f"layers {seed}", graph, "4xT4+cpu", None, 0.2


def outcomes(folder):
    for job, graph, devices, rules, effort in jobs(folder):
        for name, options in strategies(random.Random(job)).items():
            try:
                plan = tl.plan(graph, devices, constraints=rules, effort=effort, **options)
            except tl.PlacementError as error:
                yield f"{job} {name}", str(error)
                continue
            tables = repr([t.tolist() for t in (plan.assignment, plan.order, plan.start_ns)])
            digest = hashlib.sha1(tables.encode()).hexdigest()[:8]
            figures = [plan.value, plan.lower_bound, plan.period_ns, plan.peak_bytes.tolist()]
            yield f"{job} {name}", [digest, *figures]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path, found = Path(sys.argv[1]), dict(outcomes(Path(folder)))
    if not path.exists():
        path.write_text(json.dumps(found))
    for key, recorded in json.loads(path.read_text()).items():
        if found[key] != recorded:
            print(f"{key}: {recorded!r} became {found[key]!r}")
