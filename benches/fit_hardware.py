"""Fits the presets' constants to published measurements, and prints the errors that remain.

    python benches/fit_hardware.py FOLDER -o python/tensorlogic/devices/fitted.toml

docs/accuracy.md describes the folder. Every time comes from the installed planner, whose constants
are varied in place. Kernels settle what they can. Whole models settle the rest, and are judged with
their own family left out.
"""

import argparse
import copy
import csv
import json
from collections import defaultdict
from itertools import combinations, product
from math import prod
from pathlib import Path
from statistics import fmean, median

import msgspec
import numpy as np
from measured_models import graphs
from scipy.optimize import least_squares

import tensorlogic as tl
from tensorlogic._records import Detail, Kernel
from tensorlogic.devices.presets import FITTED, PRESETS, FittedLink, find, preset_key

# What the timer of one source adds to each of its kernels.
TIMER_NS = {"neusight": 34_000}
KINDS = {"linear": "product", "bmm": "product", "conv2d": "convolution"}
KINDS |= dict.fromkeys(["attention_causal", "attention_decode"], "attention")
KINDS |= dict.fromkeys(["layer_norm", "rms_norm", "softmax"], "reduction")
# Fitted freely, these take values that no kernel could have, to make up for other errors.
ASSUMED = {"copies": 1.0, "overlap": 1.0, "strided": 0.9}
# A card's clock may rise above that of its data sheet, but its memory must pause to be refreshed.
MOST = {"wide": 1.1, "narrow": 1.1, "bandwidth": 0.95}
# First guesses, for the constants that kernels settle and for those that only models show.
FROM_KERNELS = {"fill": 1e5, "convolution": 0.9, "attention": 0.7, "reduction": 0.7}
FROM_MODELS = {"depthwise": 0.2, "relayout": 1.0}
# The median of published decode steps that wait for the host, over the kernels in each.
DISPATCH_NS = 21_000


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def solve(guesses, apply, ratios):
    """Positive constants for which predicted ÷ measured is near 1. Outliers count for less."""
    start = np.log(list(guesses.values()))

    def residuals(logs):
        apply(dict(zip(guesses, np.exp(logs).tolist(), strict=True)))
        # A slight pull to the guesses holds a constant of which the data say nothing.
        return np.concatenate([np.log(ratios()), 0.05 * (logs - start)])

    # Times are whole nanoseconds, so the steps that find the slopes must not be tiny.
    def slopes(logs):
        here = residuals(logs)
        return np.transpose(
            [(residuals(logs + step) - here) / 0.01 for step in 0.01 * np.eye(len(logs))]
        )

    residuals(least_squares(residuals, start, slopes, loss="soft_l1", f_scale=0.1, ftol=1e-3).x)


def set_constants(values):
    for key, value in values.items():
        if isinstance(key, tuple):
            FITTED.cards.setdefault(key[0], {})[key[1]] = min(value, MOST[key[1]])
        elif key.endswith("_ns"):
            setattr(FITTED, key, round(value))
        else:
            FITTED.shared[key] = value


def on(preset):
    return tl.Cluster({"device": [{"preset": preset, "memory": "unlimited"}]})


def show(what, ratios):
    errors = abs(np.array(ratios) - 1)
    print(
        f"| {what} | {len(errors):,} | {np.median(errors):.1%} | {np.quantile(errors, 0.9):.1%} |"
    )


def presets_of(folder):
    """A measured card speaks for its own preset, and for the one that the data name as nearest."""
    names = {row["card"]: (row["card"], row["preset"]) for row in read(folder / "cards.csv")}
    return {
        card: {find(name).name for name in own if preset_key(name) in PRESETS}
        for card, own in names.items()
    }


def result_elements(op, sizes):
    if op == "conv2d":
        batch, _, channels, side, window, stride, padding = sizes
        return batch * channels * ((side + 2 * padding - window) // stride + 1) ** 2
    skipped = {"product": [2], "attention": [2, 4]}.get(KINDS.get(op), [])
    return prod(size for at, size in enumerate(sizes) if at not in skipped)


def kernel_graph(rows):
    graph = tl.Graph()
    for row in rows:
        shape = [result_elements(row["op"], [int(size) for size in row["shape"].split("x")])]
        result = graph._native.add_tensor(None, "activation", dtype=row["dtype"], shape=shape)
        work = {"flops": int(row["flops"]), "traffic_bytes": int(row["bytes"])}
        detail = Detail(row["op"], kernel=Kernel(KINDS.get(row["op"], "elementwise")), **work)
        graph._native.add_task(None, [], detail, results=[result])
    return graph


def fit_kernels(folder):
    rows_of, speaks_for = defaultdict(list), presets_of(folder)
    for row in read(folder / "kernels.csv"):
        for preset in speaks_for[row["card"]]:
            rows_of[preset].append(row)
    guesses, sets = FROM_KERNELS | {"launch_ns": 3_500}, []
    for preset, rows in sorted(rows_of.items()):
        widths = {"wide" if row["dtype"] == "float32" else "narrow" for row in rows}
        guesses |= {(preset, key): 0.8 for key in [*sorted(widths), "bandwidth"]}
        columns = [(TIMER_NS.get(row["source"], 0), 1e6 * float(row["ms"])) for row in rows]
        sets.append((preset, kernel_graph(rows), *np.transpose(columns)))

    def ratios(preset, graph, timer_ns, measured_ns):
        plan = tl.evaluate(graph, on(preset), np.zeros(graph.num_nodes, int))
        return (plan.finish_ns - plan.start_ns + timer_ns) / measured_ns

    solve(guesses, set_constants, lambda: np.concatenate([ratios(*own) for own in sets]))
    show("Single kernels, as fitted", np.concatenate([ratios(*own) for own in sets]))


def traced_models(folder):
    """Each has `terms`: graphs, with the weights in which their times add up to the model's."""
    shapes, cases, known = (
        json.loads((folder / "models.json").read_text()),
        read(folder / "models.csv"),
        {},
    )
    for case in cases:
        case["job"] = tuple(
            case[key] for key in ("source", "model", "batch", "size", "precision", "layout")
        )
        if case["job"] not in known:
            known[case["job"]] = graphs(case, shapes)
        case["terms"] = known[case["job"]]
    return cases


def model_ratios(cases):
    clusters = {preset: on(preset) for preset in {case["preset"] for case in cases}}

    def predicted(case):
        cluster = clusters[case["preset"]]
        return sum(
            weight * tl.evaluate(graph, cluster, np.zeros(graph.num_nodes, int)).latency_ns
            for weight, graph in case["terms"]
        )

    return np.array([predicted(case) / 1e6 / float(case["ms"]) for case in cases])


def fit_models(cases):
    unseen = sorted({case["preset"] for case in cases} - set(FITTED.cards))
    guesses = FROM_MODELS | dict.fromkeys(product(unseen, ["narrow", "bandwidth"]), 0.85)
    FITTED.dispatch_ns = DISPATCH_NS
    held_out = np.zeros(len(cases))
    for family in sorted({case["family"] for case in cases}):
        rest = [case for case in cases if case["family"] != family]
        solve(guesses, set_constants, lambda rest=rest: model_ratios(rest))
        is_own = [case["family"] == family for case in cases]
        held_out[is_own] = model_ratios(cases)[is_own]
    solve(guesses, set_constants, lambda: model_ratios(cases))
    show("Whole models, as fitted", model_ratios(cases))
    show("Whole models, their family left out", held_out)
    pairs = combinations(zip(cases, held_out, strict=True), 2)
    show(
        "Speed ratio of two cards, family left out",
        [max(x / y, y / x) for (a, x), (b, y) in pairs if a["job"] == b["job"]],
    )
    FITTED.fitted_error = fmean(abs(held_out - 1))
    return held_out


def judge_unmeasured_cards(cases):
    """Each card in turn gets the median constants of the others."""
    errors, cards = [], copy.deepcopy(FITTED.cards)
    for preset in sorted({case["preset"] for case in cases}):
        others = [own for name, own in cards.items() if not name.startswith(preset.split("-")[0])]
        FITTED.cards[preset] = {
            key: median(o[key] for o in others if key in o) for key in cards[preset]
        }
        errors.append(model_ratios([case for case in cases if case["preset"] == preset]))
        FITTED.cards[preset] = cards[preset]
    show("Whole models, their card left out", np.concatenate(errors))
    FITTED.inferred_error = fmean(fmean(abs(ratios - 1)) for ratios in errors)


def machine(card, wiring, count, each):
    """The cluster on which a collective was measured."""
    preset = find({"H100-pairs": "H100-PCIe"}.get(card, card))
    devices = [{"preset": preset.name, "count": each, "machine": at} for at in range(count // each)]
    links = []
    if wiring == "nvlink-pairs":
        bridge = preset.link("nvlink", preset.bridge)
        rates = {
            "bandwidth": bridge.bandwidth,
            "latency": f"{bridge.latency_ns} ns",
            "pipelined": True,
        }
        links = [{"between": [f"gpu:{at}", f"gpu:{at + 1}"], **rates} for at in range(0, count, 2)]
    return tl.Cluster({"device": devices, "link": links})


def collective_ratios(groups):
    ratios = []
    for setup, rows in groups.items():
        cluster = machine(*setup)
        for row in rows:
            if row["op"] == "send_recv":
                link = cluster._hardware.link(0, 1)
                time_ns = link.latency_ns + 1e9 * int(row["bytes"]) / link.rate
            else:
                kind = row["op"].replace("alltoall", "all_to_all")
                # For an all-to-all, nccl-tests gives the size of one rank's part of the tensor.
                nbytes = int(row["bytes"]) * (setup[2] if kind == "all_to_all" else 1)
                time_ns = cluster._native.collective_ns(kind, setup[2], nbytes)
            ratios.append(time_ns / 1e6 / float(row["ms"]))
    return np.array(ratios)


def fit_links(folder):
    groups = defaultdict(list)
    for row in read(folder / "collectives.csv"):
        groups[row["card"], row["link"], int(row["gpus"]), int(row["gpus_per_node"])].append(row)
    # Those that were measured on one card alone stand for their kind.
    names = ["pcie", "nvlink", "nvlink H100", "network", "network H100"]

    def apply(values):
        FITTED.links = {
            name: FittedLink(round(values[name, "ns"]), values[name, "share"]) for name in names
        }

    guesses = {
        (name, key): guess for name in names for key, guess in [("ns", 1e4), ("share", 0.75)]
    }
    solve(guesses, apply, lambda: collective_ratios(groups))
    show("Collectives and copies, as fitted", collective_ratios(groups))


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return type(value)(float(f"{value:.3g}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="where to write the constants")
    args = parser.parse_args()
    FITTED.shared, FITTED.cards = dict(ASSUMED), {}
    print("| Predicted | Cases | Median error | 90th percentile |\n| --- | --- | --- | --- |")
    fit_kernels(args.folder)
    cases = traced_models(args.folder)
    fit_models(cases)
    judge_unmeasured_cards(cases)
    fit_links(args.folder)
    if args.output:
        header = (
            b"# Written by benches/fit_hardware.py. docs/accuracy.md credits the measurements.\n"
        )
        args.output.write_bytes(header + msgspec.toml.encode(rounded(msgspec.to_builtins(FITTED))))


if __name__ == "__main__":
    main()
