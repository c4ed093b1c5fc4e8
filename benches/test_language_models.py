"""Language models beside published runs and vLLM itself. docs/accuracy.md has the tables."""

import os
from collections import defaultdict
from pathlib import Path

import pytest
from published import errors, runs

import tensorlogic as tl

pytorch = pytest.importorskip("tensorlogic.pytorch")
GROUPED = {"bits": 4, "group_size": 128}
STORED = {
    "awq4": {"quant_method": "awq", **GROUPED},
    "gptq4": {"quant_method": "gptq", **GROUPED},
    "gptq8": {"quant_method": "gptq", **GROUPED, "bits": 8},
    "bnb4": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
NAMES = {
    "": "16 bits",
    "awq4": "AWQ",
    "gptq4": "GPTQ",
    "gptq8": "GPTQ",
    "bnb4": "nf4",
    "fp8": "FP8",
}


def test_the_time_of_a_batch(data, row, tmp_path):
    ratios = defaultdict(list)
    for run in runs(data("llm"), "batches.csv", tmp_path / "config.json", STORED):
        batch, prompt, generate = (int(run[name]) for name in ("batch", "prompt", "generate"))
        value, is_eager = float(run["value"]), run["engine"] == "transformers"
        seconds = {
            "output_rate": batch * generate / value,
            "total_rate": batch * (prompt + generate) / value,
            "time_per_token": generate * value / 1e3,
            "latency": value,
        }.get(run["metric"])
        if not seconds or not (is_eager or run["engine"] == "vllm") or run["card"] == "MI300X":
            continue
        said = pytorch.plan_generation(
            tmp_path,
            devices={
                "device": [
                    {"preset": run["card"], "count": int(run["count"]), "memory": "1000 GiB"}
                ]
            },
            **{"batch": batch, "prompt": prompt, "generate": generate, "dtype": run["dtype"]},
            **({} if is_eager else {"runtime": "compiled", "shard": True}),
        )
        kind = f"Transformers, {NAMES[run['quantization']]}" if is_eager else "vLLM of 2024"
        kind += ", on an H20" if run["card"] == "H20" else ""
        ratios[kind].append((said.first_token_ns + (generate - 1) * said.token_ns) / 1e9 / seconds)
    for kind, own in ratios.items():
        row({"The time of a batch": kind, **errors(own)})


def test_the_sequences_that_vllm_holds(data, row, tmp_path):
    ratios = []
    for run in runs(data("llm"), "vllm_memory.csv", tmp_path / "config.json"):
        if run["quantization"] not in ("", "config", "fp8"):
            continue
        try:
            held = pytorch.plan_serving(
                tmp_path,
                devices=f"{run['tp']}x{run['card']}",
                tensor_parallel=int(run["tp"]),
                expert_parallel=False,
                **{"prompt": 16, "generate": 16, "dtype": run["dtype"]},
                quantization="fp8" if run["quantization"] == "fp8" else None,
                cache_dtype=run["cache_dtype"] or None,
                max_model_len=int(run["max_model_len"]),
                gpu_memory_utilization=float(run["utilization"]),
            ).max_concurrency
        except tl.DoesNotFitError:
            held = 0
        assert not (held and run["outcome"] == "refused"), run
        ratios += [held / float(run["max_concurrency"])] if run["max_concurrency"] else []
    row({"vLLM's pool": "Sequences", **errors(ratios)})


@pytest.mark.skipif("ORACLE_PYTHON" not in os.environ, reason="see `make test-vllm`")
def test_commands_that_vllm_accepts(row, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "tests")
    import serving_jobs as jobs

    # vLLM is imported once for each kind of card.
    seeds = sorted(range(300), key=lambda seed: seed % len(jobs.CARDS))
    answers = {
        seed: jobs.ask_vllm(tmp_path / str(seed), jobs.job(seed, tmp_path / str(seed)))
        for seed in seeds
    }
    for is_mxfp4 in (False, True):
        own = [
            answer
            for seed, answer in answers.items()
            if answer and ([*jobs.MODELS][seed % len(jobs.MODELS)] == "gpt_oss") == is_mxfp4
        ]
        weights, held = (
            f"{min(ratios):.3f} to {max(ratios):.3f}" for ratios in zip(*own, strict=True)
        )
        row(
            {
                "Models": "gpt-oss" if is_mxfp4 else "Others",
                "Commands": len(own),
                "Weights ÷ vLLM's": weights,
                "Sequences ÷ vLLM's": held,
            }
        )
