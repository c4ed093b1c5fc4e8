import pytest
from click.testing import CliRunner

import tensorlogic as tl
from tensorlogic.cli import main


def pytest_addoption(parser):
    parser.addoption("--fuzz-cases", type=int, default=500, help="cases for each fuzz test")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("pytorch", "llm", "training"):
            item.add_marker("torch")


@pytest.fixture
def fuzz(request):
    """Calls a function with each seed, and names the one that fails."""

    def attempt(case, seed):
        try:
            return case(seed)
        except BaseException as error:
            error.add_note(f"The seed is {seed}.")
            raise

    return lambda case: [attempt(case, seed) for seed in range(request.config.option.fuzz_cases)]


@pytest.fixture
def diamond():
    """s = sum(relu(t) + sigmoid(t)) with t = a @ b. FLOPs are 48, 8, 8, 8, 8."""
    g = tl.Graph()
    a, b = g.input("a", (2, 3), "float64"), g.input("b", (3, 4), "float64")
    t = g.einsum("ij,jk->ik", a, b, name="t")
    u, v = g.unary("relu", t, name="u"), g.unary("sigmoid", t, name="v")
    g.output(g.reduce("sum", g.binary("add", u, v, name="w"), [1], name="s"))
    return g


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in an empty folder, and requires the exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def idle_machine(monkeypatch):
    """On a busy machine a second core gains nothing, and a profile rightly leads to one stage."""
    monkeypatch.setattr("tensorlogic.onnx.profiling.measuring.contention", lambda *_: (2, 1.02))
