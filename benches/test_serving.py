"""What serving adds to bare sessions of ONNX Runtime, and the memory that it really takes."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
import onnx
import onnxruntime
import pytest
from test_stages import kokoro, minilm, period, quantized_minilm, resnet

import tensorlogic as tl

HEADER = '<ir_version: 9, opset_import: ["" : 17]>'
RUN = """
import sys, numpy, onnxruntime, psutil
from tensorlogic import Pipeline
batch, process = dict(numpy.load(sys.argv[2])), psutil.Process()
before = process.memory_info().rss
with Pipeline.load(sys.argv[1]) as pipeline:
    for _ in pipeline.map([batch] * 8):
        pass
    print(process.memory_info().rss - before)
"""


def bare(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def minilm_16_by_256(folder):
    return minilm(folder, shape=(16, 256))


def resnet_8(folder):
    return resnet(folder, images=8)


@pytest.mark.parametrize("profiled", [False, True])
@pytest.mark.parametrize(
    "fetch", [minilm, minilm_16_by_256, quantized_minilm, resnet, resnet_8, kokoro]
)
def test_memory_beside_what_a_process_grows_by(row, tmp_path, fetch, profiled):
    model, batch = fetch(tmp_path)
    np.savez(tmp_path / "in.npz", **batch)
    shapes = {name: array.shape for name, array in batch.items()}
    profile = tl.profile(model, batch, device="core") if profiled else ()
    graph = tl.load(model, shapes=shapes, profile=profile)
    cells = {"Memory": fetch.__name__, "Profile": "Yes" if profiled else "No"}
    for devices, name in (("core", "One stage"), ("2xcore", "Two")):
        plan = tl.plan(graph, devices, "throughput")
        tl.split(model, plan, tmp_path / "stages")
        command = [sys.executable, "-c", RUN, tmp_path / "stages", tmp_path / "in.npz"]
        real = int(subprocess.check_output(command))
        cells[f"{name}: planned"] = f"{plan.peak_bytes.sum() / 2**20:.0f} MiB"
        cells[f"{name}: ÷ real"] = f"{plan.peak_bytes.sum() / real:.2f}"
    row(cells)


def test_replicas_of_one_dominant_node(row, tmp_path):
    text = "g (float[512,1024] x) => (float[512,1024] y) { h = MatMul(x, w)  y = Relu(h) }"
    model, batch = onnx.parser.parse_model(HEADER + text), {"x": np.ones((512, 1024), "f")}
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(1024, dtype="f"), "w"))
    tl.split(model, tl.plan(tl.load(model), "2xcore", "throughput", replicate=True), tmp_path / "s")
    sessions, ours, theirs = [bare(model), bare(model)], [], []

    def serve(session):
        for _ in range(30):
            session.run(None, batch)

    with tl.Pipeline.load(tmp_path / "s") as pipeline, ThreadPoolExecutor(2) as pool:
        for _ in range(9):
            ours.append(period(pipeline, batch, 60) / 1e6)
            start = time.perf_counter()
            list(pool.map(serve, sessions))
            theirs.append((time.perf_counter() - start) * 1e3 / 60)
    show(row, "Two replicas of one product, per batch", ours, theirs)


@pytest.mark.parametrize("tokens", [4096, 256])
def test_a_decode_step(row, tmp_path, tokens):
    """Eight caches go in, and come out one row longer."""
    caches = ", ".join(f"float[{tokens},192] k{i}" for i in range(8))
    longer = ", ".join(f"float[{tokens + 1},192] p{i}" for i in range(8))
    body = " ".join(f"p{i} = Concat<axis=0>(k{i}, x)" for i in range(8))
    model = onnx.parser.parse_model(
        f"{HEADER} g (float[1,192] x, {caches}) => ({longer}) {{{body}}}"
    )
    graph, session, times = tl.load(model), bare(model), ([], [])
    batch = {tensor.name: np.ones(tensor.shape, "f") for tensor in graph.inputs}
    tl.split(model, tl.plan(graph, "core"), tmp_path / "s")
    with tl.Pipeline.load(tmp_path / "s") as pipeline:
        for _ in range(200):
            for own, run in zip(times, (pipeline.run, lambda b: session.run(None, b)), strict=True):
                start = time.perf_counter()
                run(batch)
                own.append((time.perf_counter() - start) * 1e3)
    show(row, f"`run` of a decode step, {tokens:,} tokens cached", *times)


def show(row, task, ours, theirs):
    cells = {"Pipeline": f"{median(ours):.2f} ms", "Bare sessions": f"{median(theirs):.2f} ms"}
    row({"Task": task, **cells, "Ratio": f"{median(ours) / median(theirs):.2f}"})


def test_importing_kokoro(benchmark, row, tmp_path):
    model = kokoro(tmp_path)[0]
    graph = benchmark.pedantic(tl.load, [model], {"dims": {"sequence_length": 64}}, rounds=5)
    row(
        {
            "Import": f"Kokoro, {graph.num_nodes:,} nodes",
            "Time": f"{benchmark.stats.stats.min:.2f} s",
        }
    )
