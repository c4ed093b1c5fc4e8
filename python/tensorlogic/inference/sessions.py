"""ONNX Runtime sessions, on the provider that a device calls for."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorlogic._extras import needing
from tensorlogic.devices.device import parse_selector
from tensorlogic.errors import PlacementError, RunError

_PROVIDERS = {"cpu": "CPUExecutionProvider", "gpu": "CUDAExecutionProvider"}
# The shapes at a cut can set off this fusion, whose kernel is slower than the two it replaces.
_SLOWER = {"cpu": {"SkipLayerNormFusion"}}


@dataclass(frozen=True)
class Site:
    """Where a session runs. With no `threads`, it uses every core."""

    device: str
    threads: int | None = None


def device_types() -> list[str]:
    """Those that ONNX Runtime can use here."""
    with needing("onnxruntime"):
        import onnxruntime
    return [
        kind for kind, name in _PROVIDERS.items() if name in onnxruntime.get_available_providers()
    ]


def missing(device: str, where: str = "This machine") -> PlacementError:
    return PlacementError(
        f"{where} has no {device} that ONNX Runtime can use. A GPU needs onnxruntime-gpu. "
        "To try the stages on the CPU, rehearse them (--rehearse)."
    )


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
        options.intra_op_num_threads, options.log_severity_level = site.threads or 0, 4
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
        providers: list[Any] = [(_PROVIDERS["gpu"], {"device_id": id or 0})] * (kind == "gpu")
        self.name = name
        with self._failing("load"):
            source = model if isinstance(model, bytes) else str(model)
            self.native = ort.InferenceSession(
                source,
                options,
                [*providers, _PROVIDERS["cpu"]],
                disabled_optimizers=_SLOWER.get(kind),
            )
        # Without its GPU, ONNX Runtime quietly takes the CPU.
        if _PROVIDERS[kind] not in self.native.get_providers():
            raise missing(site.device)
        self.native.disable_fallback()
        self._inputs = [value.name for value in self.native.get_inputs()]
        self._outputs = outputs or [value.name for value in self.native.get_outputs()]

    @contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Its errors share no base class.
            raise RunError(f"{self.name} failed to {verb}: {str(error).strip()}") from None

    def run(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """Its outputs, and the nanoseconds that they took. It takes from `values` what it needs."""
        with self._failing("run"):
            feed, start = {name: values[name] for name in self._inputs}, time.perf_counter_ns()
            results = self.native.run(self._outputs, feed)
        return dict(zip(self._outputs, results, strict=True)), time.perf_counter_ns() - start
