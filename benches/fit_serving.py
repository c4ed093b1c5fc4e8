"""Fits vLLM's overheads to published serving runs, and prints the errors that remain.

    python benches/fit_serving.py FOLDER

docs/accuracy.md describes the folder. The constants that it prints belong in
`tensorlogic/llm/engines/vllm.py`. Each model is also judged with its own runs left out of the fit.
"""

import argparse
import csv
import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from tensorlogic import pytorch
from tensorlogic.llm.checkpoint import Checkpoint
from tensorlogic.llm.engines import vllm

# With more users, the first token does not repeat between versions of vLLM.
MOST_USERS_FOR_TTFT = 64
# TTFT is the noisier, so its residuals count for less.
WEIGHTS = np.array([1, 0.4])
# Each round changes a constant's logarithm by at most so much.
ROUNDS, TRUST = 3, 0.3
# Fitted freely, FP8 would be no faster than 16 bits, to make up for other errors.
MOST = vllm.Overheads(*[np.inf] * len(vllm.OVERHEADS))._replace(narrow_flops=1.4, routing=1)


class Runs:
    def __init__(self, folder):
        with (folder / "serving.csv").open(newline="") as file:
            self.rows = [
                r for r in csv.DictReader(file) if r["engine"] == "vllm" and r["peer_tpot_ms"]
            ]
        self.configs = json.loads((folder / "models.json").read_text())
        self.checkpoint = cache(self._read)
        self.measured, self.peer = (
            np.array(
                [[float(row[f"{who}{name}_ms"]) for name in ("tpot", "ttft")] for row in self.rows]
            )
            for who in ("", "peer_")
        )
        self.counts = np.array(
            [[True, int(row["users"]) <= MOST_USERS_FOR_TTFT] for row in self.rows]
        )
        self.families = np.array([row["model"].removesuffix("-NVFP4") for row in self.rows])
        self.is_dense = np.array(
            [not any(m.experts for m in self.checkpoint(r["model"]).matrices) for r in self.rows]
        )

    def _read(self, name):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.configs[name]))
            return Checkpoint(folder)

    def predict(self, row):
        asked = row["quantization"] if row["quantization"] in ("fp8", "nvfp4") else None
        best = pytorch.plan_serving(
            self.checkpoint(row["model"]),
            devices=f"{row['tp']}x{row['card']}",
            **{name: int(row[name]) for name in ("users", "prompt", "generate")},
            quantization=asked,
            cache_dtype=row["cache_dtype"] or None,
            tensor_parallel=int(row["tp"]),
            expert_parallel=int(row["ep"]) > 1,
        )
        return best.token_ns / 1e6, best.first_token_ns / 1e6

    def log_ratios(self, logs):
        vllm.OVERHEADS = vllm.Overheads(*np.exp(logs).tolist())
        return np.log(np.array([*map(self.predict, self.rows)]) / self.measured)

    def errors(self, log_ratios):
        errors, dense = np.abs(np.exp(log_ratios) - 1), self.is_dense
        parts = {
            "dense TPOT": errors[dense, 0],
            "mixture TPOT": errors[~dense, 0],
            "TTFT": errors[self.counts[:, 1], 1],
        }
        return "; ".join(
            "{} {:.1%} / {:.0%} of {}".format(name, *np.percentile(part, [50, 90]), len(part))
            for name, part in parts.items()
        )


def improved(runs, logs, here, slopes, kept):
    """The constants' logarithms that are best if the `kept` runs' ratios are linear in them."""
    weights = runs.counts * WEIGHTS * kept[:, None]

    def residuals(change):
        # A slight pull holds a constant of which the data say nothing.
        return np.concatenate([(weights * (here + slopes @ change)).ravel(), 0.1 * change])

    bounds = (-TRUST, np.minimum(TRUST, np.log(MOST) - logs + 1e-9))
    found = least_squares(residuals, -1e-3 + 0 * logs, bounds=bounds, loss="soft_l1", f_scale=0.05)
    return logs + found.x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    runs, logs = Runs(parser.parse_args().folder), np.log(vllm.OVERHEADS)
    here = runs.log_ratios(logs)
    print("As shipped:", runs.errors(here))
    for _ in range(ROUNDS):
        nudged = (runs.log_ratios(logs + 0.1 * own) for own in np.eye(len(logs)))
        slopes = np.stack([(own - here) / 0.1 for own in nudged], -1)
        logs = improved(runs, logs, here, slopes, np.ones(len(here)))
        here = runs.log_ratios(logs)
    print("Fitted:", runs.errors(here))
    print(*(f"    {name}={own:.3g}," for name, own in vllm.OVERHEADS._asdict().items()), sep="\n")
    left_out = np.zeros_like(here)
    for family in np.unique(runs.families):
        own, others, ratios = runs.families == family, logs, here
        for _ in range(ROUNDS):
            others = improved(runs, others, ratios, slopes, ~own)
            ratios = runs.log_ratios(others)
        left_out[own] = ratios[own]
        print(f"{family}, left out: TPOT {np.median(np.abs(np.exp(ratios[own, 0]) - 1)):.0%}")
    print("Each model left out:", runs.errors(left_out))
    print("aiconfigurator:", runs.errors(np.log(runs.peer / runs.measured)))


if __name__ == "__main__":
    main()
