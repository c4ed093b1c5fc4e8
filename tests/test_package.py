import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorlogic as tl

ROOT = Path(__file__).parents[1]
PACKAGE = Path(tl.__file__).parent
FILES = (path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py"))
MODULES = [".".join(path.parts).removesuffix(".__init__") for path in FILES]


def python(*arguments, cwd=None):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_stubs_match_the_native_module(tmp_path):
    assert "Success" in python("-m", "mypy.stubtest", "tensorlogic._core", cwd=tmp_path)


def loaded_by(code):
    return set(python("-c", f"import sys, tensorlogic as tl; {code}; print(*sys.modules)").split())


def test_importing_loads_only_what_is_used():
    assert not loaded_by("pass") & {"numpy", "tensorlogic._core"}
    planning = loaded_by("tl.plan(tl.Graph.from_edges([0], [1]), 2)")
    assert not planning & {"tensorlogic.onnx", "tensorlogic.tasks", "jinja2", "rich"}
    every = loaded_by("[getattr(tl, name) for name in tl.__all__]")
    assert not every & {"onnx", "onnx_ir", "click", "huggingface_hub", "psutil", "torch"}


def test_any_public_name_may_be_the_first_that_is_used():
    for name in {getattr(tl, name).__module__: name for name in tl.__all__}.values():
        python("-c", f"from tensorlogic import {name}")


def test_no_submodule_shares_a_name_with_a_public_function():
    assert not {f"tensorlogic.{name}" for name in tl.__all__ if name != "domains"} & set(MODULES)


@pytest.mark.parametrize(
    ("missing", "call", "extra"),
    [
        ("onnx", "tl.load('model.onnx')", "onnx"),
        ("huggingface_hub", "tl.load('hf://owner/repo/model.onnx')", "onnx"),
        ("onnxruntime", "tl.Pipeline.load(stages)", "onnxruntime"),
        ("distributed", "tl.Pipeline.load(stages, client=object())", "dask"),
        ("torch", "tl.load('model.pt2')", "torch"),
        ("torch", "from tensorlogic import pytorch", "torch"),
    ],
)
def test_a_missing_extra_names_the_command_that_adds_it(missing, call, extra):
    stages = ROOT / "tests/released/v1/stages"
    program = f"""
import sys, tensorlogic as tl
sys.modules[{missing!r}], stages = None, sys.argv[1]
try:
    {call}
except tl.TensorLogicError as error:
    print(error)
"""
    assert f'pip install "tensorlogic-planner[{extra}]"' in python("-c", program, stages)


def test_the_examples_in_docstrings_hold():
    names = [
        name for name in MODULES if not re.search("torch|llm|^tensorlogic.training|__main__", name)
    ]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.failed for result in results) == 0 < sum(r.attempted for r in results)


def test_the_demo_plans_a_transformer():
    assert "lower bound" in python(str(ROOT / "examples/transformer.py"))
