"""The options that name a model, and those of the form NAME=VALUE."""

import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click
import msgspec

from tensorlogic.graph._edges import TIME_UNITS
from tensorlogic.importers import LoadOptions

Command = TypeVar("Command", bound=Callable[..., None])
Texts = tuple[str, ...]
COUNT = click.IntRange(1)
Callback = Callable[[click.Context, click.Parameter, Texts], object]


class Outputs(NamedTuple):
    output: str | None
    as_json: bool
    report: str | None


def _split(text: str, value_pattern: str, example: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name.strip() or not re.fullmatch(value_pattern, value.strip()):
        raise click.BadParameter(f"{text!r} should look like {example}.")
    return name.strip(), value.strip()


def _by_name(value_pattern: str, example: str, convert: Callable[[str], object]) -> Callback:
    """Reads the repeats of a NAME=VALUE option into a dict."""

    def parse(_context: click.Context, _option: click.Parameter, texts: Texts) -> dict[str, object]:
        written = (_split(text, value_pattern, example) for text in texts)
        pairs = [(name, convert(value)) for name, value in written]
        values = dict(pairs)
        for name, value in pairs:
            if values[name] != value:
                raise click.BadParameter(f"'{name}' is given twice, as {value} and {values[name]}.")
        return values

    return parse


def _extents(text: str) -> list[int]:
    return [*map(int, re.findall(r"[0-9]+", text))]


def _literal(text: str) -> object:
    try:
        return msgspec.json.decode(text.lower())
    except msgspec.DecodeError:
        raise click.BadParameter(f"'{text}' is not true, false, a number or a [list].") from None


values = click.option(
    "--value",
    "values",
    multiple=True,
    callback=_by_name(r".+", "use_cache_branch=true", _literal),
    metavar="NAME=V",
    help="Fix an input of an ONNX model, which opens an If on it.",
)


report = click.option("--report", metavar="FILE.html", help="Write a report that works offline.")
prices = _by_name(r"[0-9]*\.?[0-9]+", "H100=2.5", float)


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


def model(command: Callable[..., None]) -> Callable[..., None]:
    """Adds MODEL and the options for loading it, which the command receives as `loading`."""

    @click.argument("model")
    @click.option(
        "--dim",
        "dims",
        multiple=True,
        callback=_by_name(r"[0-9]{1,18}", "batch_size=8", int),
        metavar="NAME=N",
        help="The value of a symbolic or data-dependent dimension.",
    )
    @click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_by_name(r"([0-9]{1,18}([xX×,][0-9]{1,18})*)?", "x=2x3", _extents),
        metavar="NAME=2x3",
        help="The whole shape of an input.",
    )
    @click.option(
        "--profile",
        "profiles",
        multiple=True,
        metavar="FILE",
        help="Use the times, shapes and memory that `profile` measured.",
    )
    @click.option(
        "--time-unit",
        type=click.Choice(TIME_UNITS, False),
        metavar="U",
        help=f"Of its times, if it does not say: {', '.join(TIME_UNITS)}.  [default: whole ns]",
    )
    @values
    @click.option(
        "--field",
        "fields",
        multiple=True,
        callback=_by_name(
            r".+", "cost=duration", lambda name: None if name.lower() == "none" else name
        ),
        metavar="FIELD=NAME",
        help="Which column or attribute is which, as in cost=duration. 'none' reads nothing.",
    )
    @wraps(command)
    def with_loading(**given: Any) -> None:
        loading = LoadOptions(*(given.pop(name) for name in LoadOptions._fields))
        command(loading=loading, **given)

    return with_loading


def answers(command: Callable[..., None]) -> Callable[..., None]:
    """Adds MODEL and the ways to get a language model's answer, which it receives as `outputs`."""

    @click.argument("model")
    @click.option("-o", "--output", metavar="FILE.json", help="Save the figures.")
    @click.option(
        "--json", "as_json", is_flag=True, help="Print JSON, with all that the summary has."
    )
    @report
    @wraps(command)
    def with_outputs(model: str, **given: Any) -> None:
        outputs = Outputs(*(given.pop(name) for name in Outputs._fields))
        click.get_current_context().meta["as_json"] = outputs.as_json
        protect(outputs.output, model, f"{model}/config.json", given["devices"])
        protect(outputs.report, model, f"{model}/config.json", given["devices"], outputs.output)
        command(model, outputs, **given)

    return with_outputs


def protect(output: str | None, *inputs: object) -> None:
    if output and Path(output).resolve() in {Path(str(name)).resolve() for name in inputs if name}:
        raise click.UsageError(f"'{output}' is an input or another output. Choose another name.")
