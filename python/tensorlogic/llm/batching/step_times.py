"""Having the core plan and time a serving engine's steps."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorlogic import _core
from tensorlogic._job import Job
from tensorlogic.devices import Cluster
from tensorlogic.llm.batching.architecture import Architecture
from tensorlogic.llm.batching.parallel import Parallelism
from tensorlogic.llm.batching.steps import MOST_GRAPHED, Kernels, Step, StepGraph
from tensorlogic.planning import Plan, evaluate

Curve = list[tuple[float, float]]
# Attention in a decode step is timed for so many sequences, as one alone would not fill a card.
_DECODING = 64


class StepTimes(NamedTuple):
    """The parts of a step's time. `rust/core/src/serving` says what each is a function of."""

    by_tokens: Curve
    by_sequences: Curve
    decode: Curve
    prefill: Curve


def _planned(
    built: StepGraph, cluster: Cluster, groups: list[list[int]], stage_of: list[int]
) -> Plan | None:
    """With each node on the tensor-parallel group of its stage. `None` if that does not fit."""
    if len(groups[0]) == 1:
        plan = evaluate(built.graph, cluster, [groups[stage][0] for stage in stage_of])
        return plan if plan.fits is not False else None
    job = Job(built.graph, cluster, None)
    found = _core.shard_workload([(job.native, 1, stage_of)], groups, built.cuts)
    return found and Plan(job, found.plans[0], "given", shard=True)


def plan_step(
    built: StepGraph, step: Step, stages: Sequence[range], cluster: Cluster, groups: list[list[int]]
) -> Plan | None:
    """Of one step through all the layers."""
    hidden, stage_of = built.embed(step), list[int]()
    for at, stage in enumerate(stages):
        for index in stage:
            hidden = built.layer(index, step, hidden)
        if stage is stages[-1]:
            built.head(step.sequences, hidden, is_apart=len(stages) > 1)
        stage_of += [at] * (built.graph.num_nodes - len(stage_of))
    built.close()
    return _planned(built, cluster, groups, stage_of)


class _Samples:
    """Steps of many sizes in one graph, each through one layer of every kind."""

    def __init__(
        self,
        model: Architecture,
        parallelism: Parallelism,
        kernels: Kernels,
        prompt: int,
        longest: int,
    ) -> None:
        own = [layer.attention for layer in model.kinds if layer.attention]
        bends = {
            size for kind in own for size in (kind.window, kind.top_k) if size and size < longest
        }
        sizes = {
            prompt,
            MOST_GRAPHED + 1,
            *(2**power for power in range(max(prompt, 2**14).bit_length())),
        }
        self.prompts = [Step(1, size, 0) for size in sorted(sizes)]
        self.decodes = [
            Step(_DECODING, 1, length - 1) for length in sorted({1, longest + 1, *bends})
        ]
        self.built = built = StepGraph(model, parallelism, kernels)
        # Per node: its step, and how many layers it stands for, which is none in the head.
        steps, layers = list[int](), list[int]()

        def note(step: int, count: int) -> None:
            added = built.graph.num_nodes - len(steps)
            steps.extend([step] * added)
            layers.extend([count] * added)

        for at, step in enumerate([*self.prompts, *self.decodes]):
            hidden = built.embed(step)
            note(at, 1)
            for kind, count in Counter(model.kind_of).items():
                hidden = built.layer(model.kind_of.index(kind), step, hidden)
                note(at, count)
            built.head(step.tokens, hidden, is_apart=False)
            note(at, 0)
        built.close()
        self.steps, self.layers = np.array(steps), np.array(layers)


_samples = lru_cache(maxsize=64)(_Samples)


@lru_cache(maxsize=1024)
def step_times(
    model: Architecture,
    parallelism: Parallelism,
    kernels: Kernels,
    stage: Cluster,
    prompt: int,
    longest: int,
) -> StepTimes:
    """On the cards of one `stage` of every engine, the first engine's first. They hold any size."""
    samples = _samples(model, parallelism, kernels, prompt, longest)
    built, prompts = samples.built, samples.prompts
    plan = _planned(built, stage, [[*range(parallelism.tensor)]], [0] * built.graph.num_nodes)
    assert plan is not None
    # Nodes run one after another, so each is charged with the collectives just before it.
    times = np.diff(plan._native.finish_ns(), prepend=0)
    is_mixing = np.isin(np.arange(len(times)), built.mixing)
    shared, head, mixing = (
        np.bincount(samples.steps, times * weights).tolist()
        for weights in (
            samples.layers * ~is_mixing,
            samples.layers == 0,
            samples.layers * is_mixing,
        )
    )
    mixtures = sum(any(own.experts for own in layer.matmuls) for layer in model.layers)
    for at, step in enumerate(prompts if mixtures and parallelism.data > 1 else ()):
        # Every engine's tokens are gathered for the experts, and the results scattered back.
        nbytes = step.tokens * parallelism.data * model.hidden * model.itemsize
        for kind in ("all_gather", "reduce_scatter"):
            shared[at] += mixtures * stage._native.collective_ns(kind, len(stage.devices), nbytes)
    sizes, lengths = [step.new for step in prompts], [step.cached + 1 for step in samples.decodes]
    return StepTimes(
        by_tokens=[*zip(sizes, shared, strict=False)],
        by_sequences=[*zip(sizes, head, strict=False)],
        decode=[
            (at, own / _DECODING) for at, own in zip(lengths, mixing[len(sizes) :], strict=True)
        ],
        prefill=[(0, 0), *zip(sizes, mixing, strict=False)],
    )
