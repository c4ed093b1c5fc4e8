"""The memory that a session adds to a process. It is measured in a new one, whose heap is clean."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tensorlogic.formats.profile import Memory
from tensorlogic.onnx.inference.batches import Batch
from tensorlogic.onnx.inference.sessions import Session, Site, device_types

# ONNX Runtime's memory arena still grows in the second run.
_RUNS = 3


def footprint(model: bytes, folder: Path | None, batch: Batch, site: Site) -> Memory | None:
    """`None` if no process could be started, or it ran out of memory."""
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "model.onnx")).write_bytes(model)
        # Load by path where possible, as a session keeps a model given as bytes in memory.
        job = pickle.dumps((path, folder, batch, site))
        command = [sys.executable, "-P", "-c", f"import {__name__} as own; own._measure()"]
        try:
            printed = subprocess.run(command, input=job, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            return None
    return Memory(*map(int, printed.split()[-2:]))


def _measure() -> None:
    path, folder, batch, site = pickle.load(sys.stdin.buffer)
    device_types()
    model, process = path if folder is None else path.read_bytes(), psutil.Process()
    before = process.memory_info().rss
    session = Session("The model", model, site, data_folder=folder)
    loaded = process.memory_info().rss
    for _ in range(_RUNS):
        session.run(batch)
    print(max(0, loaded - before), max(0, process.memory_info().rss - before))
