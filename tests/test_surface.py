"""The public names, arguments and flags. `released/*.txt` may gain lines, but not lose any."""

import inspect
import re
from enum import Enum
from importlib import import_module
from pathlib import Path

import click
import pytest

from tensorlogic.cli import main

RELEASED = Path(__file__).parent / "released"
# The other classes are results, whose constructors are not public.
MADE_BY_USERS = {"Cluster", "Constraints", "Device", "DeviceType", "Graph"}
MADE_BY_USERS |= {"CompilationConfig", "DeviceDomains", "Target", "VirtualDevice"}


def arguments(function):
    given = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in given if p.name != "self"])


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tensorlogic")]
    source = "".join(map(inspect.getsource, ours))
    assigned = re.findall(r"self\.(\w+)(?=(?:, self\.\w+)*(?:: [^=\n]+)? = )", source)
    declared = [n for base in ours for n in (*vars(base), *inspect.get_annotations(base))]
    return sorted({name for name in (*assigned, *declared) if name[0] != "_"})


def describe(name, thing):
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        yield f"{name}{arguments(thing)}"
    elif isinstance(thing, Enum):
        yield f"{name} = {thing.value!r}"
    elif not inspect.isclass(thing):
        yield name
    else:
        bases = [base.__name__ for base in thing.__bases__ if base.__name__[0] != "_"]
        yield f"class {name}({', '.join(bases)})".replace("(object)", "").replace("()", "")
        if name in MADE_BY_USERS:
            yield f"{name}{arguments(thing)}"
        for member in members(thing):
            yield from describe(f"{name}.{member}", getattr(thing, member, None))


def surface(name):
    if name == "cli":
        return [
            f"{command.name} {'/'.join(p.opts)}"
            + ("" if isinstance(p, click.Argument) or p.is_flag else " VALUE")
            + "..." * p.multiple
            + " (required)" * p.required
            for command in main.commands.values()
            for p in command.params
        ]
    module = import_module(name)
    return [line for n in module.__all__ for line in describe(n, getattr(module, n))]


@pytest.mark.parametrize(
    "name",
    [
        "tensorlogic",
        "tensorlogic.domains",
        pytest.param("tensorlogic.pytorch", marks=pytest.mark.torch),
        "cli",
    ],
)
def test_the_surface_is_as_released(name):
    if "torch" in name:
        pytest.importorskip("torch")
    assert surface(name) == (RELEASED / f"{name}.txt").read_text(encoding="utf-8").splitlines()
