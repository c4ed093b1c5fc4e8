"""The search for layouts beside HiGHS, on transformers."""

import numpy as np
import pytest
from scipy import optimize, sparse

import tensorlogic as tl
from tensorlogic._job import Job

pytest.importorskip("torch")
pytest.importorskip("transformers")

import ranks

from tensorlogic import pytorch


def least_by_highs(sizes, terms):
    """A 0 or 1 for each choice of a variable, and for each pair of choices of a term."""
    starts = np.cumsum([0, *sizes])
    costs, rows = [np.zeros(starts[-1])], []
    for own, size in enumerate(sizes):
        rows.append(([*range(starts[own], starts[own] + size)], None))
    count = starts[-1]
    for term in terms:
        table = np.reshape(term.costs, [sizes[own] for own in term.variables])
        cells = count + np.arange(table.size).reshape(table.shape)
        costs.append(table.ravel())
        count += table.size
        for axis, own in enumerate(term.variables):
            rows += [(cells.take(at, axis).ravel(), starts[own] + at) for at in range(sizes[own])]
    # Each row's cells add up to its choice, or else to 1.
    matrix = sparse.lil_array((len(rows), count))
    for at, (cells, choice) in enumerate(rows):
        matrix[at, cells] = 1
        if choice is not None:
            matrix[at, choice] = -1
    totals, costs = [choice is None for _, choice in rows], np.concatenate(costs)
    result = optimize.milp(
        np.where(np.isfinite(costs), costs, 0),
        integrality=1,
        bounds=optimize.Bounds(0, np.isfinite(costs)),
        constraints=optimize.LinearConstraint(matrix, totals, totals),
        options={"mip_rel_gap": 0},
    )
    assert result.success
    return result.fun


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "vit"])
def test_the_search_finds_the_optimum_of_the_integer_program(kind):
    model, inputs = ranks.example(kind)
    graph, devices = pytorch.from_module(model, (), inputs), ranks.devices(2, "even")
    for bandwidth in (1e9, 1e7, 2e6):
        devices["link"][0]["bandwidth"] = bandwidth
        plan = tl.plan(graph, devices, shard=True, runtime="compiled")
        assert plan.collectives()
        terms = Job(graph, devices, None, runtime="compiled").native.layout_terms()
        assert plan.latency_ns == pytest.approx(least_by_highs(*terms), abs=1)
