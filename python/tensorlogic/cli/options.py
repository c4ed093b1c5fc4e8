"""The options that name a model, and those of the form NAME=VALUE."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., None])
Texts = tuple[str, ...]


def _split(text: str, value_pattern: str, example: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name.strip() or not re.fullmatch(value_pattern, value.strip()):
        raise click.BadParameter(f"{text!r} should look like {example}.")
    return name.strip(), value.strip()


def _once_each(pairs: list[tuple[str, T]]) -> dict[str, T]:
    values = dict(pairs)
    for name, value in pairs:
        if values[name] != value:
            raise click.BadParameter(f"'{name}' is given twice, as {value} and {values[name]}.")
    return values


def _dims(_context: click.Context, _option: click.Parameter, texts: Texts) -> dict[str, int]:
    pairs = (_split(text, r"[0-9]{1,18}", "batch_size=8") for text in texts)
    return _once_each([(name, int(value)) for name, value in pairs])


def _shapes(_context: click.Context, _option: click.Parameter, texts: Texts) -> dict[str, Any]:
    pairs = (_split(text, r"([0-9]{1,18}([xX×,][0-9]{1,18})*)?", "x=2x3") for text in texts)
    return _once_each([(name, [*map(int, re.findall(r"[0-9]+", v))]) for name, v in pairs])


def _values(_context: click.Context, _option: click.Parameter, texts: Texts) -> dict[str, Any]:
    pairs = []
    for name, value in (_split(text, r".+", "use_cache_branch=true") for text in texts):
        try:
            pairs.append((name, msgspec.json.decode(value.lower())))
        except msgspec.DecodeError:
            raise click.BadParameter(
                f"'{value}' is not true, false, a number or a [list]."
            ) from None
    return _once_each(pairs)


values = click.option(
    "--value",
    "values",
    multiple=True,
    callback=_values,
    metavar="NAME=V",
    help="Fix an input of an ONNX model, which opens an If on it.",
)


def _target(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else text


def pins(
    _context: click.Context, _option: click.Parameter, texts: Texts
) -> list[tuple[int | str, list[str]]]:
    pairs = (_split(text, r".+", "'embed*=cpu'") for text in texts)
    return [(_target(name), devices.split(",")) for name, devices in pairs]


def groups(
    _context: click.Context, _option: click.Parameter, texts: Texts
) -> list[list[int | str]]:
    return [[_target(name.strip()) for name in text.split(",")] for text in texts]


def imbalance(_context: click.Context, _option: click.Parameter, text: str) -> float | None:
    return None if text.lower() == "none" else float(click.FLOAT(text))


def _fields(_context: click.Context, _option: click.Parameter, texts: Texts) -> dict[str, Any]:
    pairs = (_split(text, r".+", "cost=duration") for text in texts)
    return _once_each([(field, None if name.lower() == "none" else name) for field, name in pairs])


def model(command: Command) -> Command:
    command = click.option(
        "--field",
        "fields",
        multiple=True,
        callback=_fields,
        metavar="FIELD=NAME",
        help="Which array of a task graph is which, as in cost=duration. 'none' reads nothing.",
    )(command)
    command = click.option(
        "--time-unit",
        type=click.Choice(["s", "ms", "us", "ns"], False),
        help="Of the costs in an .npz file.  [default: whole nanoseconds]",
    )(values(command))
    command = click.option(
        "--profile",
        "profiles",
        multiple=True,
        metavar="FILE",
        help="Use the times, shapes and memory that `profile` measured.",
    )(command)
    command = click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_shapes,
        metavar="NAME=2x3",
        help="The whole shape of an input.",
    )(command)
    command = click.option(
        "--dim",
        "dims",
        multiple=True,
        callback=_dims,
        metavar="NAME=N",
        help="The value of a symbolic or data-dependent dimension.",
    )(command)
    return click.argument("model")(command)


def protect(output: str | None, *inputs: str | None) -> None:
    if output and Path(output).resolve() in {Path(name).resolve() for name in inputs if name}:
        raise click.UsageError(f"'{output}' is an input or another output. Choose another name.")
