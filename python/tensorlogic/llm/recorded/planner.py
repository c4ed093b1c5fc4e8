"""Giving a generation workload to the core, which places it, checks it and adds up its memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from tensorlogic import _core
from tensorlogic._job import Job
from tensorlogic._records import Cost
from tensorlogic.devices import Cluster
from tensorlogic.llm.engines import MemoryUse
from tensorlogic.llm.recorded.divisible import DivisibleGraph
from tensorlogic.llm.recorded.graphs import HOST, PhaseGraph
from tensorlogic.llm.recorded.workload import BlockSizes, GenerationWorkload
from tensorlogic.llm.request import RequestShape
from tensorlogic.planning import Plan, evaluate


class Candidate(NamedTuple):
    """One way to run a request. Devices are positions in the cluster."""

    # Of the prefill, the first decode step and the last.
    plans: list[Plan]
    total_ns: float
    memory: list[MemoryUse]
    # Each block's device, unless the model is sharded.
    devices: list[int] | None
    # So many blocks after the first have their weights on the host.
    offloaded: int = 0

    def beats(self, other: "Candidate") -> bool:
        return self.total_ns * (1 + _core.TIE_MARGIN) < other.total_ns


class Sharding(NamedTuple):
    """The tensor-parallel layouts that an engine can run."""

    # The smallest first.
    groups: Sequence[list[int]]
    # For each weight that is cut, into how many runs its storage falls. Each is shared out equally.
    cuts: dict[str, int]
    cuts_cache: bool


class Planner:
    """Blocks may run on these `devices`, and if there is a `host`, keep their weights there."""

    def __init__(
        self,
        workload: GenerationWorkload,
        cluster: Cluster,
        devices: list[int],
        host: int | None,
        sharding: Sharding | None,
    ) -> None:
        self.workload, self.cluster, self.sharding = workload, cluster, sharding
        self.devices, self._host = devices, host

    def memory(self, sizes: BlockSizes) -> _core.BlockMemory:
        offload = None if self._host is None else (self._host, self._staging)
        weights, kv_cache, activations = (own.tolist() for own in sizes)
        return _core.BlockMemory(weights, kv_cache, activations, self.devices, offload)

    @cached_property
    def _staging(self) -> list[int]:
        """By block, its largest module. accelerate brings one at a time to a card."""
        largest = []
        for names in self.workload.weights_by_block():
            modules = Counter[str]()
            for name in names:
                modules[name.rpartition(".")[0]] += self.workload.holding.sizes[name]
            largest.append(max(modules.values(), default=0))
        return largest

    def best(self, shape: RequestShape) -> Candidate | None:
        best = self.by_layers(shape)
        for other in self.sharded(shape):
            best = other if best is None or other.beats(best) else best
        return best

    def by_layers(self, shape: RequestShape) -> Candidate | None:
        """With each layer on one device."""
        memory = self.memory(self.workload.block_sizes(shape))
        if (count := memory.fewest_offloaded(self.cluster._native)) is None:
            return None
        block_of = self.workload.recording.block_of
        offloaded = {
            at: self._streaming(at) for at, block in block_of.items() if 0 < block <= count
        }
        graphs = self.workload.graphs(shape, PhaseGraph, offloaded)
        for built in graphs:
            built.finish({place: self._staging[block_of[place]] for place in offloaded})
        # Offloaded blocks run beside the first. The host's block comes after all the others.
        numbers = block_of | dict.fromkeys(offloaded, 0) | {HOST: max(block_of.values()) + 1}
        jobs = [Job(built.graph, self.cluster, None) for built in graphs]
        blocks = [[numbers[place] for place in built.places] for built in graphs]
        found = _core.place_workload(_phases(shape, jobs, blocks), memory, count)
        return found and candidate(found, jobs, is_sharded=False)._replace(offloaded=count)

    def _streaming(self, place: str) -> list[Cost]:
        """For each device, the time to bring the place's weights from the host."""
        recording, hardware = self.workload.recording, self.cluster._hardware
        names = (name for name, own in recording.place_of_weight.items() if own == place)
        sizes = [self.workload.holding.sizes[name] for name in names]
        specs = {at: hardware.devices[at] for at in self.devices}
        return [
            Cost(hardware.streaming_ns(self._host or 0, at, sizes), spec.type, spec.id)
            for at, spec in specs.items()
        ]

    def sharded(self, shape: RequestShape, largest_first: bool = False) -> Iterator[Candidate]:
        """One for each tensor-parallel group in which it fits."""
        memory = self.memory(self.workload.block_sizes(shape))
        if self.sharding is None or not memory.fits_in_total(self.cluster._native):
            return
        groups, cuts, cuts_cache = self.sharding
        graphs = self.workload.graphs(shape, DivisibleGraph, {})
        jobs = [self._sharded_job(built, cuts_cache) for built in graphs]
        phases = _phases(shape, jobs, [[0] * len(built.places) for built in graphs])
        for group in reversed(groups) if largest_first else groups:
            if found := _core.shard_workload(phases, [group], cuts):
                yield candidate(found, jobs, is_sharded=True)

    def _sharded_job(self, built: DivisibleGraph, cuts_cache: bool) -> Job:
        built.close(cuts_cache)
        # `generate()` holds more than a program that frees each tensor at its last use. Each card
        # is taken to hold the same multiple of its own tensors as one card would of them all.
        alone = evaluate(built.graph, self.cluster, [0] * built.graph.num_nodes)._native.usage()
        least = int(alone.peak_bytes[0] - alone.resident_bytes[0])
        factor = built.working_bytes() / max(1, least)
        built.graph._native.set_setting(built.graph._setting._replace(arena_factor=max(1, factor)))
        return Job(built.graph, self.cluster, None)


def _phases(
    shape: RequestShape, jobs: list[Job], blocks: list[list[int]]
) -> list[tuple[_core.Job, float, list[int]]]:
    # The first decode step and the last each stand for half of them.
    repeats = [1, (shape.generate - 1) / 2, (shape.generate - 1) / 2]
    return [*zip([job.native for job in jobs], repeats, blocks, strict=True)]


def candidate(found: _core.WorkloadPlan, jobs: list[Job], is_sharded: bool) -> Candidate:
    plans = [
        Plan(job, own, "given", is_sharded) for job, own in zip(jobs, found.plans, strict=True)
    ]
    return Candidate(
        plans, found.total_ns, [MemoryUse(*own) for own in found.memory], found.devices
    )
