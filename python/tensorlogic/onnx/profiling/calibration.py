"""Fitting this machine's devices to small kernels and copies that are timed on them."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from math import prod
from statistics import geometric_mean

from tensorlogic._extras import needing
from tensorlogic.devices import Cluster, host
from tensorlogic.devices.device import DeviceSpec, Hardware, Link
from tensorlogic.devices.presets import FITTED
from tensorlogic.errors import PlacementError
from tensorlogic.importers import load
from tensorlogic.onnx.inference.sessions import Site
from tensorlogic.planning import plan

Progress = Callable[[str], None]
# The relative error assumed of CPU times: CPU runtimes fuse more than GPU ones, and speed drifts.
_CPU_ERROR = 0.2
# The fraction of a byte's access time that the CPU cache saves, as in the cost model.
_SAVED_IN_CACHE = 0.75


def calibrate(devices: str = "local") -> Cluster:
    """Measures this machine: `local`, `cpu`, or single cores, as in `2xcore`.

    The processor is timed under ONNX Runtime and PyTorch, if they are installed. Cards need
    PyTorch.
    """
    return measure(devices, lambda _: None)


def measure(devices: str, progress: Progress) -> Cluster:
    hardware = Cluster(devices)._hardware
    is_local = isinstance(devices, str) and devices.strip().lower() == "local"
    if not is_local and any(spec.preset not in ("cpu", "core") for spec in hardware.devices):
        raise PlacementError(
            f"Only this machine can be calibrated, and '{devices}' describes other devices. "
            "Use 'local', 'cpu', or cores, as in '2xcore'."
        )
    has_cards = any(spec.type == "gpu" for spec in hardware.devices) and _reaches_cards()
    known: dict[object, DeviceSpec] = {}
    specs = []
    for spec in hardware.devices:
        # Equal devices get equal figures, which also keeps them interchangeable for the searches.
        kind = (spec.preset, spec.bandwidth, spec.flops["default"])
        if kind not in known and spec.type == "cpu":
            known[kind] = _processor(spec, progress)
        elif kind not in known:
            known[kind] = _card(spec, _torch_name(spec), progress) if has_cards else spec
        memory = host.memory() if spec.preset == "cpu" else spec.memory_bytes
        specs.append(
            replace(
                known[kind], id=spec.id, memory_bytes=memory, headroom_bytes=spec.headroom_bytes
            )
        )

    links: dict[object, Link] = {}

    def between(i: int, j: int) -> Link:
        link, kind = hardware.link(i, j), (hardware.link(i, j), specs[i].type, specs[j].type)
        if has_cards and kind not in links:
            progress(f"copies from {specs[i].name} to {specs[j].name}")
            links[kind] = _link(link, _torch_name(specs[i]), _torch_name(specs[j]))
        return links.get(kind, link)

    return Cluster._of(Hardware.joined(specs, between))


def _torch_name(spec: DeviceSpec) -> str:
    return "cpu" if spec.type == "cpu" else f"cuda:{spec.id}"


def _reaches_cards() -> bool:
    if find_spec("torch") is not None:
        import torch

        if torch.cuda.is_available():
            return True
    message = "The cards were not measured, and keep their presets. That needs PyTorch with CUDA."
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    return False


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


def _card(spec: DeviceSpec, device: str, progress: Progress) -> DeviceSpec:
    """Measures the constants in which cards differ. Those of each kind of kernel stay."""
    from tensorlogic.onnx.profiling import torch_probes

    constants = dict(spec.constants)
    with torch_probes.plain_settings(host.cores()):
        for key, dtype in {"wide": "float32", "narrow": "float16"}.items():
            if dtype in spec.flops:
                progress(f"{dtype} products on {spec.name}")
                constants[key] = _rounded(
                    torch_probes.product_rate(device, dtype) / spec.flops[dtype]
                )
                constants[f"{key}_error"] = FITTED.fitted_error
        progress(f"memory on {spec.name}")
        constants["bandwidth"] = _rounded(torch_probes.bandwidth(device) / (spec.bandwidth or 1))
        dispatch_ns = round(1e9 * torch_probes.dispatch(device))
    return replace(spec, efficiency=constants, dispatch_ns=dispatch_ns)


def _link(link: Link, source: str, destination: str) -> Link:
    from tensorlogic.onnx.profiling import torch_probes

    latency, rate = torch_probes.copy(source, destination)
    return replace(link, latency_ns=round(1e9 * latency), bandwidth=_rounded(rate))


def _processor(spec: DeviceSpec, progress: Progress) -> DeviceSpec:
    threads = 1 if spec.preset == "core" else host.cores()
    if find_spec("torch") is None:
        return _under_onnx_runtime(spec, threads, progress)
    from tensorlogic.onnx.profiling import torch_probes

    with torch_probes.plain_settings(threads):
        if find_spec("onnx") and find_spec("onnxruntime"):
            spec = _under_onnx_runtime(spec, threads, progress)
        else:
            rates = torch_probes.product_rate("cpu", "float32"), torch_probes.bandwidth("cpu")
            spec = _with_rates(spec, *rates, {})
        progress(f"PyTorch on {spec.name}")
        spec = replace(spec, dispatch_ns=round(1e9 * torch_probes.dispatch("cpu")))
        # Unlike ONNX Runtime, PyTorch has no packed weights, blocked layout or memory arena.
        alone = Cluster._of(Hardware.bare([replace(spec, memory_bytes=None)]))
        speeds = [
            plan(load(program), alone, "single").latency_ns / (1e9 * seconds)
            for program, seconds in torch_probes.small_models()
        ]
    return replace(spec, efficiency=spec.constants | {"eager": _rounded(geometric_mean(speeds))})


def _under_onnx_runtime(spec: DeviceSpec, threads: int, progress: Progress) -> DeviceSpec:
    with needing("onnx,onnxruntime"):
        import onnxruntime  # noqa: F401

        from tensorlogic.onnx.profiling.onnx_probes import PROBES, SMALL
    rates = {}
    for name, probe in PROBES.items():
        progress(f"{name} on {spec.name}")
        rates[name] = probe(Site("cpu:0", threads))
    saved = max(0.0, 1 - rates["memory"] / rates["the cache"])
    constants = {
        "convolution": rates["convolutions"] / rates["products"],
        "depthwise": rates["depthwise convolutions"] / rates["products"],
        "cache": 2 * 4 * prod(SMALL) * min(1.0, saved / _SAVED_IN_CACHE),
        "reduction": rates["reductions"] / rates["the cache"],
        "copies": 1.0,
    }
    spec = replace(spec, launch_ns=round(1e9 / rates["launches"]))
    return _with_rates(spec, rates["products"], rates["memory"], constants)


def _with_rates(
    spec: DeviceSpec, flops: float, bandwidth: float, constants: dict[str, float]
) -> DeviceSpec:
    """`flops` is for `float32`. The other types keep their proportion to it."""
    scale = flops / spec.flops["default"]
    return replace(
        spec,
        flops={dtype: _rounded(rate * scale) for dtype, rate in spec.flops.items()},
        bandwidth=_rounded(bandwidth),
        efficiency={key: _rounded(value) for key, value in constants.items()}
        | {"wide_error": _CPU_ERROR},
    )
