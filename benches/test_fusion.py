"""Fused kernels beside NumPy and numexpr, and the time that fusion itself takes."""

import time

import numexpr
import numpy as np
import pytest

import tensorlogic as tl

SIZE = 16 * 2**20
EXPRESSIONS = {
    "Eight arithmetic operations": "((a + b) * c - a) * (b - c) + a * b - c",
    "`sum((a-b)*(a-b)*c)`": "sum((a - b) * (a - b) * c)",
    "GELU, with tanh": "half * a * (one + tanh(k * (a + m * a * a * a)))",
    "exp and sigmoid": "exp(-a * a) * b + one / (one + exp(-c))",
}
# Where NumPy is quicker if a repeated part is named.
BEST_SPELLINGS = {
    "`sum((a-b)*(a-b)*c)`": "sum((d := a - b) * d * c)",
}
CONSTANTS = dict(zip(["half", "one", "k", "m"], np.float32([0.5, 1, 0.7979, 0.0447]), strict=True))


class Traced:
    """Builds a graph from the same text that NumPy evaluates."""

    def __init__(self, graph, tensor):
        self.graph, self.tensor = graph, tensor

    def apply(self, op, *others):
        build = self.graph.binary if others else self.graph.unary
        return Traced(self.graph, build(op, self.tensor, *(other.tensor for other in others)))

    def __neg__(self):
        return self.apply("negate")


for method, op in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
    setattr(Traced, f"__{method}__", lambda a, b, op=op: a.apply(op, b))


def fused(text):
    g = tl.Graph()
    names = {name: Traced(g, g.input(name, (SIZE,))) for name in "abc"}
    names |= {name: Traced(g, g.constant(value)) for name, value in CONSTANTS.items()}
    names |= {op: lambda x, op=op: x.apply(op) for op in ("exp", "tanh", "sigmoid")}
    names["sum"] = lambda x: Traced(g, g.reduce("sum", x.tensor, [0]))
    g.output(eval(text.replace("one / (one + exp(-c))", "sigmoid(c)"), names).tensor)
    return tl.fuse_all(g)[0]


@pytest.mark.parametrize("task", EXPRESSIONS)
def test_kernels(benchmark, row, task):
    rng, text = np.random.default_rng(0), EXPRESSIONS[task]
    arrays = {name: rng.uniform(0.1, 2, SIZE).astype("float32") for name in "abc"}
    graph, names = fused(text), arrays | CONSTANTS
    functions = {"exp": np.exp, "tanh": np.tanh, "sum": np.sum}

    def by_numexpr(threads):
        numexpr.set_num_threads(threads)
        return numexpr.evaluate(text, names)

    calls = {
        "ours": lambda: next(iter(tl.run(graph, arrays, threads=1).values())),
        "ours on two": lambda: tl.run(graph, arrays, threads=2),
        "numpy": lambda: eval(BEST_SPELLINGS.get(task, text), names | functions),
        "numexpr": lambda: by_numexpr(1),
        "numexpr on two": lambda: by_numexpr(2),
    }
    best = dict.fromkeys(calls, np.inf)

    def one_round():
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)

    benchmark.pedantic(one_round, rounds=7)
    got = calls["ours"]()
    exact = eval(text, {name: x.astype("float64") for name, x in names.items()} | functions)
    ulps = np.max(np.abs(got - exact) / np.spacing(got))
    row(
        {
            "Expression": task,
            "Time": f"{best['ours'] * 1e3:.0f} ms",
            "× NumPy": f"{best['numpy'] / best['ours']:.1f}",
            "× numexpr": f"{best['numexpr'] / best['ours']:.1f}",
            "Two threads": f"{best['ours on two'] * 1e3:.0f} ms",
            "× numexpr on two": f"{best['numexpr on two'] / best['ours on two']:.1f}",
            "Error": "NumPy's bits" if np.array_equal(got, calls["numpy"]()) else f"{ulps:.1f} ULP",
        }
    )


def million_nodes(with_einsums):
    """Random elementwise nodes over recent values, with some reductions and matrix products."""
    g, rng = tl.Graph(), np.random.default_rng(0)
    values = [g.input(f"x{i}", (8, 8)) for i in range(8)]
    for form, back in zip(rng.random(1_000_000), rng.integers(2, 8, 1_000_000), strict=True):
        if form < 0.05 and with_einsums:
            values.append(g.einsum("ij,jk->ik", values[-1], values[0]))
        elif form < 0.1:
            g.output(g.reduce("sum", values.pop() if len(values) > 8 else values[0], [1]))
        elif form < 0.6:
            values.append(g.unary("relu", values[-1]))
        else:
            values.append(g.binary("add", values[-1], values[-back]))
    g.output(values[-1])
    return g


@pytest.mark.parametrize("with_einsums", [False, True])
def test_fusing_a_million_nodes(race, with_einsums):
    g = million_nodes(with_einsums)
    task = "fuse_all" + ", 5% einsums" * with_einsums
    (graph, stats), _ = race(
        task, lambda: tl.fuse_all(g), "our analyze_timing", lambda: tl.analyze_timing(g)
    )
    assert graph.num_nodes == g.num_nodes - stats.ops_fused + stats.fusion_groups
