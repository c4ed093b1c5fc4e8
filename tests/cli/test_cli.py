import json
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import onnx
import pytest
from click.testing import CliRunner
from onnx_models import mlp

import tensorlogic as tl
from tensorlogic import _text
from tensorlogic.cli import main


@pytest.fixture(autouse=True)
def files(cli, diamond):
    diamond.save("graph.json")
    onnx.save(mlp(), "mlp.onnx")
    Path("empty.onnx").touch()
    Path("notes.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    Path("list.json").write_text("[1, 2]")


def test_plan_prints_a_summary_and_saves_what_json_prints(cli):
    arguments = ["plan", "mlp.onnx", "--dim", "batch=8", "--devices", "2xT4+cpu"]
    summary = cli(*arguments, "-o", "plan.json").stdout
    for part in ("latency", "lower bound", "best single device", "peak memory", "Transfers"):
        assert part in summary
    assert cli(*arguments, "--json").stdout == Path("plan.json").read_text()
    assert tl.Plan.load("plan.json", tl.load("mlp.onnx", dims={"batch": 8})).fits
    with pytest.raises(tl.InvalidPlanError, match="'batch': 8"):
        tl.Plan.load("plan.json", tl.load("mlp.onnx", dims={"batch": 9}))


def test_pins_and_groups_reach_the_plan(cli):
    options = ["--strategy", "single", "--pin", "u=gpu:1", "--pin", "0=gpu", "--together", "u,s"]
    result = cli("plan", "graph.json", "--devices", "cpu:0,gpu:0,gpu:1", *options, "--json")
    assert json.loads(result.stdout)["assignment"] == [1, 2, 0, 0, 2]


def test_analyze_shows_the_critical_path(cli):
    assert "72, 4 nodes long" in cli("analyze", "graph.json").stdout
    figures = json.loads(cli("analyze", "graph.json", "--json").stdout)
    assert (figures["critical_path"], figures["flops"]) == ([0, 1, 3, 4], 80)


def test_devices_lists_presets_and_explains_a_spec(cli):
    assert "RTX4090" in cli("devices").stdout
    assert "320 GB/s" in cli("devices", "2xT4").stdout


def test_a_name_cannot_drive_the_terminal(cli):
    g = tl.Graph()
    g.task(module="\x1b[2Jwipe")
    g.save("odd.json")
    assert "\\x1b[2Jwipe" in cli("analyze", "odd.json").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("missing.onnx", 2, "No such file"),
        ("empty.onnx", 2, "empty"),
        ("notes.onnx", 2, "not an ONNX model"),
        ("list.json", 2, "not a valid graph file"),
        (".", 2, "directory"),
        ("hf://", 2, "hf://owner/repo/file"),
        ("mlp.onnx", 2, "--dim batch=N"),
        ("mlp.onnx --dim batch", 2, "batch_size=8"),
        ("mlp.onnx --dim batch=1 --dim batch=2", 2, "twice"),
        ("mlp.onnx --dim batch=999999999999999999", 2, "exceeds"),
        ("mlp.onnx --dim batch=1000000000 --devices T4", 3, "over by"),
        ("graph.json --devices 2xT5", 2, "not a preset"),
        ("graph.json --devices missing.toml", 2, "missing.toml"),
        ("graph.json --pin q=cpu", 2, "matches no node"),
        ("graph.json --devices 2 --pin u=gpu:0 --pin u=gpu:1", 2, "pinned"),
        ("graph.json --effort -1", 2, "effort"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(cli, arguments, status, message):
    result = cli("plan", *arguments.split(), "-o", "plan.json", status=status)
    assert message in result.stderr
    assert not result.stdout
    assert not Path("plan.json").exists()


def test_the_output_may_not_replace_an_input(cli):
    assert "is an input" in cli("plan", "graph.json", "-o", "./graph.json", status=2).stderr


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "cp932"])
def test_any_terminal_gets_the_summary(tmp_path, encoding):
    tl.Graph.from_edges(["größe"], ["层"], nbytes=[8, 8]).save(tmp_path / "g.json")
    command = [sys.executable, "-m", "tensorlogic", "plan", tmp_path / "g.json"]
    command += ["--devices", "2", "--strategy", "round-robin"]
    assert b"gr" in subprocess.check_output(
        command, env=os.environ | {"PYTHONIOENCODING": encoding}
    )


def test_messages_name_the_cause(cli):
    Path("g.json").write_text('{"format": "tensorlogic-graph", "version": "1"}')
    assert "the version must be a number" in cli("analyze", "g.json", status=2).stderr
    assert "as in '2'" in cli("devices", "2xgpu", status=2).stderr


def test_help_lists_every_option_once(cli):
    for name, command in main.commands.items():
        listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", cli(name, "--help").stdout, re.MULTILINE)
        options = [own for own in command.params if own.param_type_name == "option"]
        assert len({*listed}) == len(listed) == len(options) + 1, name


def test_a_terminal_gets_the_same_text_with_headings_in_bold():
    arguments = ["plan", "graph.json", "--devices", "2xT4"]
    styled, plain = (CliRunner().invoke(main, arguments, color=own).stdout for own in (True, False))
    assert click.unstyle(styled) == plain != styled


def test_wide_characters_keep_columns_aligned(cli):
    tl.Graph.from_edges(["a"], ["b"]).save("g.json")
    lines = cli("plan", "g.json", "--devices", "显卡:0,gpu:0").stdout.splitlines()
    wide, narrow = (
        next(own for own in lines if own.startswith(f"  {name}")) for name in ("显", "gpu")
    )
    assert len(wide) + 2 == len(narrow)


def spellings(value):
    """Each way in which a summary may show what is in some JSON."""
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return [*spellings(len(value)), *(own for member in members for own in spellings(member))]
    if not isinstance(value, int | float):
        return [str(value)]
    formats = (f"{value:{own}}" for own in (",.0f", ",.1f", ",.2f", ".1%", ".2%"))
    return [*formats, _text.duration(value), _text.size(value), _text.scaled(value, "")]


@pytest.mark.parametrize(
    "command",
    [
        "plan mlp.onnx --dim batch=8 --devices 2xT4+cpu --strategy round-robin",
        "plan graph.json --devices 2xT4 --strategy throughput",
        "analyze mlp.onnx --dim batch=8 --device T4",
        pytest.param("plan llama --devices 2xT4 --batch 3 --shard", marks=pytest.mark.torch),
        pytest.param(
            "plan-serving llama --devices 2xL4 --users 9 --ttft 9s", marks=pytest.mark.torch
        ),
        pytest.param("plan-training llama --devices 2xH100 --batch 4", marks=pytest.mark.torch),
    ],
)
def test_json_has_every_figure_of_the_summary(cli, command):
    if "llama" in command:
        config = pytest.importorskip("transformers").LlamaConfig
        config(num_hidden_layers=4, dtype="float16").save_pretrained("llama")
    figure = re.compile(r"\d+(?:[.,]\d+)*")
    known = figure.findall(" ".join(spellings(json.loads(cli(*command.split(), "--json").stdout))))
    assert not {*figure.findall(cli(*command.split()).stdout)} - {*known}
