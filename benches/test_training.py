"""`plan_training` beside real steps and published runs, and the time that its search takes."""

import resource
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from published import errors, runs

import tensorlogic as tl

transformers = pytest.importorskip("transformers")
pytorch = pytest.importorskip("tensorlogic.pytorch")
LLAMA = {"vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
SIZES = {
    "8B": {"intermediate_size": 14336},
    "70B": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
}


def test_published_runs_on_a100s(data, row, tmp_path):
    ratios, verdicts = defaultdict(list), defaultdict(list)
    for run in runs(data("llm"), "training.csv", tmp_path / "config.json"):
        if run["source"] != "fms":
            continue
        cards, size = int(run["cards"]), int(run["micro_batch"])
        try:
            recipe = pytorch.plan_training(
                tmp_path,
                devices=f"{cards}x{run['preset']}",
                batch=cards * size,
                length=int(run["length"]),
                padded=False,
                targets=run["lora_targets"] or None,
                autocast="bfloat16" if "autocast" in run["precision"] else None,
                micro_batch=size,
                checkpointed="all",
                parallelism="fsdp" if cards > 1 else "none",
                **{name: run[name] for name in ("method", "optimizer", "dtype")},
            )
        except tl.DoesNotFitError:
            recipe = None
        verdicts[run["outcome"]].append(recipe is not None)
        if recipe and run["outcome"] == "ran":
            peak = recipe.peak_bytes[0] / int(run["peak_bytes"])
            kind = "QLoRA" if run["method"] == "qlora" else "full and LoRA"
            ratios[f"Peak, {kind}, {'FSDP' if cards > 1 else 'one card'}"].append(peak)
            ratios["Peak, QLoRA"] += [peak] if kind == "QLoRA" else []
            ratios["Time of a step"].append(recipe.step_ns / 1e6 / float(run["step_ms"]))
    for kind, own in sorted(ratios.items()):
        row({"Training": kind, **errors(own)})
    for outcome, own in verdicts.items():
        row({"Published outcome": outcome, "Runs": len(own), "Said to fit": sum(own)})


def test_real_steps_on_the_cpu(row, monkeypatch):
    for folder in ("tests", "tests/training"):
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / folder)
    from test_peaks import CASES, planned_and_real

    ratios = [planned / real for planned, real in (planned_and_real(*case) for case in CASES)]
    row({"Real steps": len(ratios), "Planned ÷ real": f"{min(ratios):.4f} to {max(ratios):.4f}"})


@pytest.mark.parametrize(
    ("size", "devices", "method"),
    [
        ("8B", "8xH100", "full"),
        ("8B", "RTX4090", "qlora"),
        ("70B", "8xH200", "full"),
        ("70B", "8xH100", "lora"),
        ("70B", "2xH100", "qlora"),
    ],
)
def test_the_time_of_a_search(row, tmp_path, size, devices, method):
    """The whole command, with its imports and the search for the longest length."""
    transformers.LlamaConfig(**LLAMA, **SIZES[size], dtype="bfloat16").save_pretrained(tmp_path)
    options = ["--devices", devices, "--method", method, "--batch=128", "--length=4096"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "tensorlogic", "plan-training", tmp_path, *options]
    subprocess.run(command, check=True, capture_output=True)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    row({"Llama": size, "Cards": devices, "Method": method, "CPU time": f"{seconds:.1f} s"})
