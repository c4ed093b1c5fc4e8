"""`plan_generation` beside a real `generate()`, a published speed, and `torch.export`."""

import runpy
import time
from pathlib import Path

import pytest

import tensorlogic as tl

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytorch = pytest.importorskip("tensorlogic.pytorch")
small = runpy.run_path(str(Path(__file__).parents[1] / "tests/generating.py"))


@pytest.mark.parametrize("kind", small["CONFIGS"])
def test_memory(row, kind):
    model, cells = small["real_model"](kind), {"Architecture": kind}
    for prompt, generate in ((200, 40), (8, 120)):
        cache, peak = small["really_generate"](model, 2, prompt, generate)
        said = pytorch.plan_generation(
            model, devices="cpu", batch=2, prompt=prompt, generate=generate
        )
        cells[f"Cache ÷ real, {prompt} + {generate}"] = f"{said.cache_bytes / cache:.3f}"
        cells[f"Peak ÷ real, {prompt} + {generate}"] = (
            f"{(said.peak_bytes[0] - said.weight_bytes) / peak:.3f}"
        )
    row(cells)


@pytest.mark.parametrize(
    ("cards", "quantization", "published"),
    [
        (1, None, 104.9),
        (1, "int8", 155.58),
        (2, None, 168.84),
        (4, None, 254.02),
        (8, None, 328.43),
    ],
)
def test_speed(row, cards, quantization, published):
    """As github.com/meta-pytorch/gpt-fast reports it."""
    options = {"dtype": "bfloat16", "quantization": quantization, "runtime": "compiled"}
    options |= {"devices": f"{cards}xA100-80GB", "shard": cards > 1}
    said = pytorch.plan_generation(transformers.LlamaConfig(), prompt=5, generate=200, **options)
    row(
        {
            "Llama 2 7B": quantization or "16-bit",
            "Cards": len(said.decode.devices()),
            "Predicted": f"{said.tokens_per_second:.1f}",
            "Published": published,
            "Ratio": f"{said.tokens_per_second / published:.2f}",
        }
    )


def test_the_search_for_layouts(benchmark, row):
    config, options = transformers.LlamaConfig(dtype="float16"), {"runtime": "compiled"}
    graph = pytorch.plan_generation(config, devices="2xT4", shard=True, **options).decode.graph
    plan = benchmark.pedantic(tl.plan, (graph, "2xT4"), options | {"shard": True}, rounds=5)
    row(
        {
            "Sharding on 2xT4": f"A step of Llama 7B, {graph.num_nodes:,} nodes",
            "Collectives": len(plan.collectives()),
            "Time": f"{benchmark.stats.stats.min:.2f} s",
        }
    )


def test_the_time_of_an_answer(row):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = transformers.LlamaConfig(
        **sizes,
        num_attention_heads=64,
        num_key_value_heads=8,
        use_cache=False,
        max_position_embeddings=4096,
    )
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config).half(), torch.zeros(1, 1024).long()
    times = [time.perf_counter()]
    said = pytorch.plan_generation(config, devices="4xA100-40GB", dtype="float16")
    for call in (said.summary, lambda: torch.export.export(model, (ids,)), lambda: None):
        times.append(time.perf_counter())
        call()
    spans = [
        f"{seconds:.1f} s"
        for seconds in (times[1] - times[0], times[2] - times[0], times[3] - times[2])
    ]
    row(
        dict(
            zip(
                ["Llama 70B", "With the largest batch and length", "torch.export"],
                spans,
                strict=True,
            )
        )
    )
