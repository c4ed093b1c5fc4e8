"""Real models on two cores: what the default plans say, beside what their stages then do."""

import time
import warnings
from contextlib import ExitStack
from statistics import median

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import tensorlogic as tl

ROUNDS, SECONDS = 7, 1.0


def minilm(_folder, file="model.onnx", shape=(1, 128)):
    ids = np.random.default_rng(0).integers(0, 30_000, shape)
    batch = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), batch


def quantized_minilm(folder):
    return minilm(folder, "model_quantized.onnx")


def kokoro(_folder):
    rng = np.random.default_rng(0)
    style = (rng.normal(size=(1, 256)) * 0.1).astype("float32")
    batch = {"input_ids": rng.integers(1, 100, (1, 16)), "style": style, "speed": np.ones(1, "f4")}
    return hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), batch


def resnet(folder, images=1):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    image, path = torch.randn(images, 3, 224, 224), folder / "resnet.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (image,), path, input_names=["image"], dynamo=False)
    return path, {"image": image.numpy()}


def latency(pipeline, batch, _count):
    start = time.perf_counter_ns()
    [_] = pipeline.map([batch])
    return time.perf_counter_ns() - start


def period(pipeline, batch, count):
    """From the first result to the last, so that filling the pipeline does not count."""
    landings = [time.perf_counter_ns() for _ in pipeline.map([batch] * (count + 1))]
    return (landings[-1] - landings[0]) / count


@pytest.mark.parametrize("fetch", [minilm, kokoro, resnet])
def test_plans_hold_on_two_cores(row, tmp_path, fetch):
    model, batch = fetch(tmp_path)
    graph = tl.load(model, profile=tl.profile(model, batch, device="core"))
    plans = {
        "one core": (tl.plan(graph, "core"), latency),
        "latency": (tl.plan(graph, "2xcore"), latency),
        "throughput": (tl.plan(graph, "2xcore", "throughput"), period),
    }
    count = max(4, round(SECONDS * 1e9 / plans["one core"][0].latency_ns))
    times = {name: [] for name in plans}
    with ExitStack() as stack:
        pipelines = {}
        for name, (plan, _) in plans.items():
            tl.split(model, plan, tmp_path / name)
            pipelines[name] = stack.enter_context(tl.Pipeline.load(tmp_path / name))
            period(pipelines[name], batch, 2)
        for _ in range(ROUNDS):
            for name, (_, measure) in plans.items():
                repeats = count // 4 if measure is latency else 1
                times[name] += [measure(pipelines[name], batch, count) for _ in range(repeats)]
    # A shared machine may be faster or slower than when it was profiled. The whole model shows it.
    drift = median(times["one core"]) / plans["one core"][0].value
    for name, (plan, _) in plans.items():
        row(
            {
                "Model": fetch.__name__,
                "Plan": name,
                "Stages": len(plan.stages()),
                "Predicted": f"{plan.value / 1e6:,.1f} ms",
                "Measured": f"{median(times[name]) / 1e6:,.1f} ms",
                "Measured ÷ predicted": f"{median(times[name]) / plan.value:.2f}",
                "Without drift": f"{median(times[name]) / plan.value / drift:.2f}",
                "× one core": f"{median(times['one core']) / median(times[name]):.2f}",
            }
        )


@pytest.mark.parametrize("fetch", [minilm, resnet])
def test_calibrated_times_with_no_profile(row, tmp_path, fetch):
    model, batch = fetch(tmp_path)
    graph = tl.load(model, shapes={name: array.shape for name, array in batch.items()})
    tl.split(model, tl.plan(graph, "core"), tmp_path / "whole")
    predicted, measured = [], []
    with tl.Pipeline.load(tmp_path / "whole") as pipeline:
        for _ in range(3):
            predicted.append(tl.plan(graph, tl.calibrate("core")).latency_ns)
            measured.append(median(latency(pipeline, batch, 1) for _ in range(20)))
    row(
        {
            "On one calibrated core": fetch.__name__,
            "Predicted": f"{median(predicted) / 1e6:.1f} ms",
            "Measured": f"{median(measured) / 1e6:.1f} ms",
            "Predicted ÷ measured": f"{median(predicted) / median(measured):.2f}",
        }
    )
