"""Giving a generation workload to the core, which places it, checks it and adds up its memory."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorlogic import _core
from tensorlogic._job import Job
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster
from tensorlogic.llm.divisible import DivisibleGraph
from tensorlogic.llm.graphs import PhaseGraph
from tensorlogic.llm.workload import GenerationWorkload, RequestShape
from tensorlogic.planning import Plan, evaluate
from tensorlogic.pytorch.phases import END, START


class MemoryUse(NamedTuple):
    """A device's bytes by role. They add up to its peak."""

    weights: int
    kv_cache: int
    activations: int
    # What an engine sets aside. The headroom of a device is already left out of its capacity.
    reserved: int = 0


class Candidate(NamedTuple):
    """One way to run a request."""

    # Of the prefill, the first decode step and the last.
    plans: list[Plan]
    total_ns: float
    memory: list[MemoryUse]
    # Each block's position in the cluster, unless the model is sharded.
    devices: list[int] | None

    @property
    def token_ns(self) -> int:
        """TPOT, the time per output token."""
        return (self.plans[1].latency_ns + self.plans[2].latency_ns) // 2


class Planner(NamedTuple):
    workload: GenerationWorkload
    cluster: Cluster
    may_shard: bool

    def best(self, shape: RequestShape) -> Candidate | None:
        whole = self.by_layers(shape)
        sharded = self.sharded(shape)
        if whole is None or sharded is None:
            return whole or sharded
        return sharded if sharded.total_ns * (1 + _core.TIE_MARGIN) < whole.total_ns else whole

    def by_layers(self, shape: RequestShape) -> Candidate | None:
        """With each layer on one device."""
        workload, memory = self.workload, self.workload.block_sizes(shape).native()
        if not memory.fits(self.cluster._native):
            return None
        graphs = workload.graphs(shape, PhaseGraph)
        for built in graphs:
            built.finish(workload.runtime, workload.place_of_weight, built is graphs[0])
        jobs = [Job(built.graph, self.cluster, None) for built in graphs]
        blocks = [[workload.block_of[place] for place in built.places] for built in graphs]
        return _planned(shape, jobs, blocks, memory, shard=False)

    def sharded(self, shape: RequestShape) -> Candidate | None:
        """With tensor parallelism, if that is allowed."""
        workload, sizes = self.workload, self.workload.block_sizes(shape)
        if not self.may_shard or len(self._cards()) < 2:
            return None
        numbers = {place: at for at, place in enumerate(workload.block_of)}
        # A KV cache with one head can be cut only within each token, which no other length shares.
        for cuts_cache in (True, False):
            # Uncut, it is on at least two cards.
            least = sizes if cuts_cache else sizes._replace(kv_cache=2 * sizes.kv_cache)
            if not least.native().fits_in_total(self.cluster._native):
                break
            graphs = workload.graphs(shape, DivisibleGraph)
            jobs = [self._sharded_job(built, cuts_cache) for built in graphs]
            blocks = [[numbers[place] for place in built.places] for built in graphs]
            if found := _planned(shape, jobs, blocks, sizes.native(), shard=True):
                return found
        return None

    def _cards(self) -> list[str]:
        """Processors take part only if there is no card."""
        devices = self.cluster.devices
        return [*map(str, [device for device in devices if device.type != "cpu"] or devices)]

    def _sharded_job(self, built: DivisibleGraph, cuts_cache: bool) -> Job:
        """A layer stays within one group."""
        built.close(self.workload.runtime, cuts_cache)
        # `generate()` holds more than a program that frees each tensor at its last use. Each card
        # is taken to hold the same multiple of its own tensors as one card would of them all.
        alone = evaluate(built.graph, self.cluster, [0] * built.graph.num_nodes)._native.usage()
        least = int(alone.peak_bytes[0] - alone.resident_bytes[0])
        factor = built.working_bytes() / max(1, least)
        built.graph._native.set_setting(built.graph._setting._replace(arena_factor=max(1, factor)))

        steps = enumerate(pairwise(built.places))
        pairs = [(at, at + 1) for at, (a, b) in steps if a == b and a not in (START, END)]
        cards = self._cards()
        pins = [("*", cards)] if len(cards) < len(self.cluster.devices) else None
        together = np.array(pairs, np.int64).reshape(-1, 2)
        return Job(built.graph, self.cluster, Constraints(pins=pins, together=together))


def _planned(
    shape: RequestShape,
    jobs: list[Job],
    blocks: list[list[int]],
    memory: _core.BlockMemory,
    *,
    shard: bool,
) -> Candidate | None:
    # The first decode step and the last each stand for half of them.
    repeats = [1, (shape.generate - 1) / 2, (shape.generate - 1) / 2]
    phases = [*zip([job.native for job in jobs], repeats, blocks, strict=True)]
    if (found := _core.plan_workload(phases, memory, shard)) is None:
        return None
    strategy = "latency" if shard else "given"
    plans = [Plan(job, own, strategy, shard) for job, own in zip(jobs, found.plans, strict=True)]
    memory_use = [MemoryUse(*own) for own in found.memory]
    return Candidate(plans, found.total_ns, memory_use, found.devices)
