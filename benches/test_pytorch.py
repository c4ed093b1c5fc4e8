"""Llama on the meta device: the time to plan it, and predictions for our map and accelerate's."""

import json
import subprocess
import sys
import time
import warnings

import pytest

import tensorlogic as tl

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from tensorlogic.pytorch import blocks, dispatch, tracing  # noqa: E402
from tensorlogic.pytorch.importer.convert import Converter  # noqa: E402

LENGTH = 2048
SIZES = {
    "7B": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    "70B": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
}


def llama(size, batch):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES[size]))
        return model.half().eval(), (torch.zeros(batch, LENGTH, dtype=torch.long),)


def time_planning(size, devices):
    import resource

    model, args = llama(size, 1)
    start = time.perf_counter()
    program = tracing.export(model, args, None)
    exported = time.perf_counter()
    traced = tracing.with_eager_memory(
        Converter(program, LENGTH), model, args, {}, tracing.Backend()
    )
    dispatch.map_traced(model, traced, tl.Cluster(devices), "latency")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return exported - start, time.perf_counter() - exported, peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in Linux's unit")
@pytest.mark.parametrize(("size", "devices"), [("7B", "2xT4"), ("70B", "4xA100-40GB")])
def test_time_to_plan(row, size, devices):
    theirs, ours, kibibytes = json.loads(
        subprocess.check_output([sys.executable, __file__, size, devices])
    )
    row(
        {
            "Device map": f"Llama {size} on {devices}",
            "torch.export": f"{theirs:.1f} s",
            "Our part": f"{ours:.1f} s",
            "Peak memory in all": f"{kibibytes * 1.024e-3:,.0f} MB",
        }
    )


def score(model, traced, cluster, mapping):
    """The predicted latency, or why there is none."""
    if not all(isinstance(device, int) for device in mapping.values()):
        return "spills to disk"

    def device(unit):
        keys = (key for key in mapping if not key or f"{unit}.".startswith(f"{key}."))
        return mapping[next(keys)] if unit else min(mapping.values())

    plan = tl.evaluate(
        traced.graph, cluster, [*map(device, blocks.Blocks(model, traced).homes()[0])]
    )
    return plan.latency_ns if plan.fits else "overflows"


@pytest.mark.parametrize(
    ("size", "batch", "devices"),
    [
        ("7B", 1, "2xA10G"),
        ("7B", 1, "A100-40GB+T4"),
        ("7B", 1, "T4+A100-40GB"),
        ("7B", 4, "2xT4"),
        ("7B", 8, "2xT4"),
        ("70B", 1, "4xA100-40GB"),
        ("70B", 4, "2xA100-80GB+2xT4"),
    ],
)
def test_maps(row, size, batch, devices):
    (model, args), cluster = llama(size, batch), tl.Cluster(devices)
    traced = tracing.convert(model, args, None, LENGTH)
    room = {i: spec.capacity_bytes for i, spec in enumerate(cluster._hardware.devices)}
    options = {"no_split_module_classes": ["LlamaDecoderLayer"], "dtype": torch.float16}
    with warnings.catch_warnings(action="ignore"):
        balanced = accelerate.utils.get_balanced_memory(model, dict(room), **options)
        maps = {
            "Ours": dispatch.map_traced(model, traced, cluster, "latency"),
            "accelerate's default": accelerate.infer_auto_device_map(model, room, **options),
            "Its balanced map": accelerate.infer_auto_device_map(model, balanced, **options),
        }
    scores = {name: score(model, traced, cluster, mapping) for name, mapping in maps.items()}
    assert all(scores["Ours"] <= 1.02 * ns for ns in scores.values() if not isinstance(ns, str))
    cells = {
        name: ns if isinstance(ns, str) else f"{ns / 1e6:,.1f} ms" for name, ns in scores.items()
    }
    row({"Predicted latency": f"{size} at {batch}×{LENGTH} on {devices}", **cells})


if __name__ == "__main__":
    print(json.dumps(time_planning(*sys.argv[1:])))
