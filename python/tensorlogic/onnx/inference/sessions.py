"""ONNX Runtime sessions, on the provider that a device calls for."""

from __future__ import annotations

import ctypes
import platform
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorlogic._extras import needing
from tensorlogic.devices import host
from tensorlogic.devices.device import parse_selector
from tensorlogic.errors import PlacementError, RunError

_PROVIDERS = {"cpu": "CPUExecutionProvider", "gpu": "CUDAExecutionProvider"}
# The shapes at a cut can set off this fusion, whose kernel is slower than the two it replaces.
_SLOWER = {"cpu": {"SkipLayerNormFusion"}}


@dataclass(frozen=True)
class Site:
    """Where a session runs. With no `threads`, it uses every core that this process may."""

    device: str
    threads: int | None = None


def device_types() -> list[str]:
    """Those that ONNX Runtime can use here."""
    with needing("onnxruntime"):
        import onnxruntime
    return [
        kind for kind, name in _PROVIDERS.items() if name in onnxruntime.get_available_providers()
    ]


def count_cards(most: int) -> int:
    """How many cards a session can start on, up to `most`. A CUDA build may have none."""
    if "gpu" not in device_types():
        return 0
    from onnxruntime.datasets import get_example

    for card in range(most):
        try:
            Session("A probe", Path(get_example("sigmoid.onnx")), Site(f"gpu:{card}", 1))
        except (PlacementError, RunError):
            return card
    return most


def missing(device: str, where: str = "This machine") -> PlacementError:
    return PlacementError(
        f"{where} has no {device} that ONNX Runtime can use. A GPU needs onnxruntime-gpu. "
        "To try the stages on the CPU, rehearse them (--rehearse)."
    )


def _give_back_memory() -> None:
    """Loading frees a copy of every weight, which glibc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Session:
    """`name` is what errors call it. It records its graph and its events in a `trace` folder."""

    def __init__(
        self,
        name: str,
        model: Path | bytes,
        site: Site,
        *,
        outputs: list[str] | None = None,
        optimize: bool = True,
        data_folder: Path | None = None,
        trace: Path | None = None,
    ) -> None:
        kind, id = parse_selector(site.device)
        if kind not in device_types():
            raise missing(site.device)
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = site.threads or host.cores(), 4
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # A stage that waits must leave its cores to the others.
        entries = {"force_spinning_stop": "1"}
        if data_folder is not None:
            entries["model_external_initializers_file_folder_path"] = str(data_folder)
        if trace is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(trace / "events")
            options.optimized_model_filepath = str(trace / "model.onnx")
            entries["optimized_model_external_initializers_file_name"] = "model.data"
        for key, value in entries.items():
            options.add_session_config_entry(f"session.{key}", value)
        providers = [(_PROVIDERS["gpu"], {"device_id": id or 0})] if kind == "gpu" else []
        self.name = name
        try:
            source = model if isinstance(model, bytes) else str(model)
            self.native = ort.InferenceSession(
                source,
                options,
                [*providers, _PROVIDERS["cpu"]],
                disabled_optimizers=_SLOWER.get(kind),
            )
        except Exception as error:
            raise self._failure("load", error) from None
        _give_back_memory()
        self._on_device: Collection[str] | None = None
        self._place = ("cuda" if kind == "gpu" else "cpu", id or 0)
        # Without its GPU, ONNX Runtime quietly takes the CPU.
        if _PROVIDERS[kind] not in self.native.get_providers():
            raise missing(site.device)
        self.native.disable_fallback()
        self._inputs = [value.name for value in self.native.get_inputs()]
        self._outputs = outputs or [value.name for value in self.native.get_outputs()]

    def _failure(self, verb: str, error: Exception) -> RunError:
        """ONNX Runtime's errors share no base class."""
        return RunError(f"{self.name} failed to {verb}: {str(error).strip()}")

    def run(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """Its outputs, and the nanoseconds that they took. It takes from `values` what it needs."""
        try:
            feed, start = {name: values[name] for name in self._inputs}, time.perf_counter_ns()
            is_bound = self._on_device is not None
            results = self._run_bound(feed) if is_bound else self.native.run(self._outputs, feed)
        except Exception as error:
            raise self._failure("run", error) from None
        return dict(zip(self._outputs, results, strict=True)), time.perf_counter_ns() - start

    def _run_bound(self, feed: dict[str, Any]) -> list[Any]:
        binding, staying = self.native.io_binding(), self._on_device or ()
        # The I/O binding does not own these values, so they must be kept alive.
        feed = {
            n: np.require(v, requirements="C") if isinstance(v, np.ndarray) else v
            for n, v in feed.items()
        }
        for name, value in feed.items():
            is_array = isinstance(value, np.ndarray)
            (binding.bind_cpu_input if is_array else binding.bind_ortvalue_input)(name, value)
        for name in self._outputs:
            binding.bind_output(name, *(self._place if name in staying else ("cpu", 0)))
        self.native.run_with_iobinding(binding)
        binding.synchronize_outputs()
        pairs = zip(self._outputs, binding.get_outputs(), strict=True)
        return [value if name in staying else value.numpy() for name, value in pairs]

    def bind(self, staying: Collection[str] | None) -> None:
        """From now on these outputs stay in the device's memory, for other bound sessions."""
        self._on_device = staying

    def has_plain_tensors(self) -> bool:
        """Whether all that it takes and gives can be bound: no sequence, map or string can."""
        ports = [*self.native.get_inputs(), *self.native.get_outputs()]
        return all(p.type.startswith("tensor(") and "string" not in p.type for p in ports)
