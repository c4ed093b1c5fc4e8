"""Ctrl-C and kills: the work stops, and nothing is left behind."""

import builtins
import signal
import subprocess
import sys

import onnx
import onnx_models as models
import pytest

import tensorlogic as tl

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

# It signals itself once its draft is written.
ENDED = """
import os, pathlib, sys
from tensorlogic.cli import main
pathlib.Path.rename = pathlib.Path.replace = lambda *_: os.kill(os.getpid(), int(sys.argv[1]))
main(sys.argv[2:])
"""


@pytest.mark.parametrize("number", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize(
    "command", ["split m.onnx --plan p.json -o out", "plan m.onnx --dim batch=1 --devices 2 -o out"]
)
def test_an_ended_command_leaves_no_draft_past_the_next(cli, tmp_path, command, number):
    onnx.save(models.mlp(), "m.onnx")
    tl.plan(tl.load("m.onnx", dims={"batch": 1}), "core").save("p.json")
    ended = subprocess.run(
        [sys.executable, "-c", ENDED, str(int(signal.Signals[number])), *command.split()]
    )
    drafts = len([*tmp_path.glob(".*")])
    assert (ended.returncode, drafts) == ((143, 0) if number == "SIGTERM" else (-9, 1))
    cli(*command.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "out", "p.json"]


def test_ctrl_c_within_a_native_import_is_an_interruption(cli, monkeypatch):
    def interrupted(name, *arguments, real=builtins.__import__, **options):
        if name == "tensorlogic.onnx.importer":
            raise ImportError("initialization failed") from KeyboardInterrupt()
        return real(name, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", interrupted)
    assert "Interrupted" in cli("analyze", "m.onnx", status=130).stderr


def test_matching_globs_heeds_ctrl_c():
    """Left alone, this would match for minutes, and then fail on the last glob."""
    graph = tl.Graph.from_edges([], [], names=[f"layers.{at}.x" for at in range(200_000)])
    rules = tl.Constraints(together=[[f"*s.{at}.*"] for at in range(200_001)])
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, 1)
    try:
        with pytest.raises(KeyboardInterrupt):
            tl.plan(graph, 2, "single", constraints=rules)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
