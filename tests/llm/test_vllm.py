"""Commands are given to vLLM itself, whose parser, models, cache planner and scheduler run."""

import os

import numpy as np
import pytest
import vllm_oracle

pytest.importorskip("transformers")
pytorch = pytest.importorskip("tensorlogic.pytorch")
jobs = pytest.importorskip("serving_jobs")

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif("ORACLE_PYTHON" not in os.environ, reason="run `make test-vllm`"),
]


@pytest.mark.parametrize(("card", "first"), [("T4", 0), ("A10G", 13), ("B200", 26), ("H100", 39)])
def test_vllm_starts_with_the_planned_settings_weights_and_pool(card, first, tmp_path):
    answers = {}
    for seed in range(first, first + len(jobs.MODELS)):
        folder = tmp_path / str(seed)
        if answer := jobs.ask_vllm(folder, jobs.job(seed, folder, card)):
            answers[seed] = answer
    assert len(answers) >= 4
    for seed, (weights, concurrency) in answers.items():
        is_mxfp4 = [*jobs.MODELS][seed % len(jobs.MODELS)] == "gpt_oss"
        assert weights == pytest.approx(1, abs=0.08 if is_mxfp4 else 0.02), seed
        assert 0.9 < concurrency <= 1, seed


def on_curve(curve, x):
    return float(np.interp(x, *zip(*curve, strict=True)))


@pytest.mark.parametrize(
    ("users", "prompt", "generate", "share"),
    [
        (1, 500, 20, None),
        (32, 1000, 100, None),
        (200, 100, 40, None),
        (6, 20_000, 30, None),
        (40, 3000, 50, 0.05),
    ],
)
def test_the_simulation_follows_vllms_scheduler(users, prompt, generate, share, tmp_path):
    """With so small a share of memory, most users wait."""
    jobs.save("llama", None, tmp_path)
    load = {"users": users, "prompt": prompt, "generate": generate}
    best = pytorch.plan_serving(tmp_path, devices="H100", gpu_memory_utilization=share, **load)
    times = best._server.times
    assert (best._server.max_sequences < users) == (share is not None)

    def step_time(batch):
        time_ns = on_curve(times.by_tokens, sum(new for new, _ in batch))
        time_ns += on_curve(times.by_sequences, len(batch))
        for new, cached in batch:
            chunk = on_curve(times.prefill, cached + new) - on_curve(times.prefill, cached)
            time_ns += max(on_curve(times.decode, cached + new), chunk if new > 1 else 0)
        return time_ns / 1e9

    pool = best.memory[0]["kv_cache"]
    real = vllm_oracle.simulate(
        best.launch, jobs.cards_of(best), step_time, cache_bytes=pool, **load
    )
    answers = best._server.scheduler.simulate((users, prompt, generate), 4 * users, 0)
    asked, first, last, _ = np.array(answers).T / 1e9
    assert real["load"]["preemptions"] == 0
    assert real["cache"]["max_concurrency"] == best.max_concurrency
    assert (first - asked).mean() == pytest.approx(real["load"]["ttft"], rel=0.01)
    assert (last - first).mean() / (generate - 1) == pytest.approx(real["load"]["tpot"], rel=0.01)


@pytest.mark.parametrize(
    ("devices", "options"),
    [("4xH100", {"shard": True}), ("2x2xH100", {"batch": 2000}), ("H100", {"quantization": "fp8"})],
)
def test_vllm_holds_the_batch_that_generation_plans(devices, options, tmp_path):
    jobs.save("gemma2", None, tmp_path)
    said = pytorch.plan_generation(
        tmp_path, devices=devices, runtime="compiled", **{"batch": 64} | options
    )
    card = vllm_oracle.Cards(2 if "2x2" in devices else 4, "NVIDIA H100", (9, 0), int(79.1 * 2**30))
    answer = vllm_oracle.plan(said.launch.splitlines()[0], card, overhead_bytes=2 * 2**30)
    assert answer["refusal"] is None
    assert answer["cache"]["max_concurrency"] >= options.get("batch", 64)
