"""Small kernels and copies under PyTorch, on any device that it names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from tensorlogic.onnx.profiling.stopwatch import seconds


@contextmanager
def plain_settings(threads: int) -> Iterator[None]:
    before, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    try:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision("highest")
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(before)
        torch.set_float32_matmul_precision(precision)
        torch.cuda.empty_cache()


def _timed(call: Callable[[], object], *devices: str) -> float:
    """On a card, several calls are queued at once, so that waiting for it counts for little."""
    cards = [device for device in devices if device != "cpu"]
    repeats = 8 if cards else 1

    def run() -> None:
        for _ in range(repeats):
            call()
        for card in cards:
            torch.cuda.synchronize(card)

    return seconds(run) / repeats


def product_rate(device: str, dtype: str) -> float:
    """FLOPs per second. Random numbers draw more power than zeros do, as real ones would."""
    side = 768 if device == "cpu" else 4096
    a, b = torch.randn(2, side, side, dtype=getattr(torch, dtype), device=device)
    return 2 * side * side * side / _timed(lambda: a @ b, device)


def bandwidth(device: str) -> float:
    """Bytes per second, on more than a cache holds."""
    a, b, result = torch.ones(3, 2**24 if device == "cpu" else 2**25, device=device)
    return 3 * int(a.nbytes) / _timed(lambda: torch.add(a, b, out=result), device)


def dispatch(device: str) -> float:
    """The seconds for each operator of a model whose kernels take next to none."""
    layers = [
        make()
        for _ in range(16)
        for make in (lambda: torch.nn.Linear(8, 8), lambda: torch.nn.LayerNorm(8), torch.nn.GELU)
    ]
    model, x = torch.nn.Sequential(*layers).to(device), torch.ones(1, 4, 8, device=device)
    return _timed(lambda: model(x), device) / len(layers)


def copy(source: str, destination: str) -> tuple[float, float]:
    """A copy's latency in seconds, and its bytes per second."""
    small, large = (torch.ones(count, device=source) for count in (1, 2**24))
    latency = _timed(lambda: small.to(destination, copy=True), source, destination)
    return latency, large.nbytes / _timed(
        lambda: large.to(destination, copy=True), source, destination
    )


def small_models() -> Iterator[tuple[torch.export.ExportedProgram, float]]:
    """A stack of products and one of convolutions, each with its seconds on the processor."""
    nn, products, convolutions = torch.nn, list[torch.nn.Module](), list[torch.nn.Module]()
    for _ in range(6):
        products += [nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512), nn.LayerNorm(512)]
        for before, after, side in ((256, 64, 1), (64, 64, 3), (64, 256, 1)):
            convolution = nn.Conv2d(before, after, side, padding=side // 2, bias=False)
            convolutions += [convolution, nn.BatchNorm2d(after), nn.ReLU()]
    for layers, shape in ((products, (1, 128, 512)), (convolutions, (1, 256, 56, 56))):
        model, x = nn.Sequential(*layers).eval(), torch.randn(shape)
        yield torch.export.export(model, (x,)), seconds(partial(model, x))
