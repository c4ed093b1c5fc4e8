"""`plan_generation` beside a real `generate()`, and beside `torch.export`."""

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


def test_the_search_for_layouts(benchmark, row):
    config = transformers.LlamaConfig(dtype="float16")
    graph = pytorch.plan_generation(config, devices="2xT4", shard=True).decode.graph
    options = {"runtime": "compiled", "shard": True}
    plan = benchmark.pedantic(tl.plan, (graph, "2xT4"), options, rounds=5)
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


@pytest.mark.parametrize("targets", [{"tpot": "33 ms"}, {"tpot": "100 ms", "ttft": "2 s"}])
def test_the_search_for_a_way_to_serve(benchmark, row, targets):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, **heads, vocab_size=128_256, dtype="bfloat16")
    best = benchmark.pedantic(
        pytorch.plan_serving, (config,), targets | {"cards": "all", "users": 50}
    )
    row(
        {
            "Serving Llama 70B to 50 users": targets,
            "Best": best,
            "Time": f"{benchmark.stats.stats.min:.1f} s",
        }
    )
