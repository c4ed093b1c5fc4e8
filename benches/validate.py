"""Sets the planner's times, memory and stages beside real runs on this machine.

    python benches/validate.py [--devices devices.toml]

It needs PyTorch. The rows for stages also need ONNX Runtime, which on a GPU is onnxruntime-gpu.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import tensorlogic as tl
from tensorlogic import _text as text
from tensorlogic import pytorch
from tensorlogic.onnx.profiling.stopwatch import seconds


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        batch, tokens, width = map(int, x.shape)
        heads = self.attend(x).view(batch, tokens, 3, width // 64, 64).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).reshape(batch, tokens, width))
        return x + self.feed(x)


def transformer(scale, tokens):
    return nn.Sequential(*(Block(256 * scale) for _ in range(4))), torch.randn(
        scale, tokens, 256 * scale
    )


def convolutions(scale):
    width = 32 * scale
    layers = [
        layer
        for _ in range(6)
        for layer in (nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
    ]
    return nn.Sequential(*layers), torch.randn(2 * scale, width, 56, 56)


MODELS = {
    "Transformer, 512 tokens": lambda scale: transformer(scale, 512),
    "Transformer, 1 token": lambda scale: transformer(scale, 1),
    "Convolutions": convolutions,
}


def show(model, what, predicted, measured, unit):
    print(
        f"| {model} | {what} | {unit(predicted)} | {unit(measured)} | {predicted / measured:.2f} |",
        flush=True,
    )


def peak_activations(run, device):
    """The most that a call adds to what was allocated before it."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(torch.tensor([nbytes for _, nbytes in changes]).cumsum(0).max())


def validate_eager(name, model, x, cluster, device):
    model, x = model.eval().to(device), x.to(device)
    graph = pytorch.from_module(model, (x,))
    plan = tl.plan(graph, cluster, "single")

    @torch.no_grad()
    def run():
        model(x)
        getattr(torch, device.type).synchronize(device)

    show(
        name,
        f"Eager time, {plan.time_source}",
        plan.latency_ns,
        round(1e9 * seconds(run)),
        text.duration,
    )
    held = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers(), x])
    show(
        name,
        "Eager memory",
        int(plan.peak_bytes[0]),
        held + peak_activations(run, device),
        text.size,
    )


def validate_stages(name, model, x, cluster, folder):
    path, batch = folder / "model.onnx", {"x": x.numpy()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=False)
    graph = tl.load(path)
    for strategy in ("single", "throughput")[: len(cluster.devices)]:
        plan = tl.plan(graph, cluster, strategy)
        tl.split(path, plan, folder / strategy)
        count = 1 if strategy == "single" else 20
        with tl.Pipeline.load(folder / strategy) as pipeline:
            measured = seconds(lambda count=count: list(pipeline.map([batch] * count)))
        predicted = plan.latency_ns + (count - 1) * plan.period_ns
        what = f"{text.plural(len(plan.stages()), 'stage')}, {text.plural(count, 'run')}"
        show(name, what, predicted, round(1e9 * measured), text.duration)
    if len(plan.stages()) > 1:
        validate_binding(name, folder / "throughput", batch, plan)


def validate_binding(name, folder, batch, plan):
    """Between stages on cards, I/O binding keeps tensors from passing through the host."""
    results = []
    for what in ("as served", "through the host"):
        with tl.Pipeline.load(folder) as pipeline:
            for [session] in pipeline._backend._sessions * (what != "as served"):
                session.bind(None)
            measured = round(1e9 * seconds(lambda: pipeline.run(batch)))
            results.append(pipeline.run(batch))
        show(name, f"One batch, {what}", plan.latency_ns, measured, text.duration)
    np.testing.assert_allclose(*([*own.values()] for own in results), rtol=1e-3, atol=1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", default="local", help="this machine's; the first is timed")
    cluster = tl.Cluster(parser.parse_args().devices)
    first = cluster.devices[0]
    device = torch.device("cuda", first.id) if first.type == "gpu" else torch.device("cpu")
    if cluster._hardware.devices[0].preset == "core":
        torch.set_num_threads(1)
    scale, dtypes = (
        (8, [torch.float32, torch.float16]) if first.type == "gpu" else (1, [torch.float32])
    )
    print(f"| On {first} | What | Predicted | Measured | Ratio |\n| --- | --- | --- | --- | --- |")
    for name, build in MODELS.items():
        for dtype in dtypes:
            model, x = build(scale)
            validate_eager(
                f"{name}, {str(dtype).removeprefix('torch.')}",
                model.to(dtype),
                x.to(dtype),
                cluster,
                device,
            )
    for name, build in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                validate_stages(name, *build(scale), cluster, Path(folder))
            except tl.TensorLogicError as error:
                print(f"| {name} | Stages did not run: {error} | | | |")


if __name__ == "__main__":
    main()
