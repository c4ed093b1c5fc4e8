"""Sharded generation. The last step chooses the groups, and how the weights and the cache lie. The
other phases then get the best plans that leave those as they are.
"""

from itertools import pairwise

import numpy as np

from tensorlogic import _core
from tensorlogic._job import Job
from tensorlogic._layouts import local_shape
from tensorlogic.constraints import Constraints
from tensorlogic.llm.divisible import DivisibleGraph
from tensorlogic.llm.placing import Needs
from tensorlogic.llm.recorder import END, START
from tensorlogic.llm.workload import Candidate, GenerationWorkload, RequestShape
from tensorlogic.planning import Plan


def sharded(workload: GenerationWorkload, load: RequestShape) -> Candidate | None:
    """`None` if no sharded plan fits."""
    needs = workload.needs(load)
    if len(workload.line) < 2 or sum(needs.on(slice(None))) > sum(workload.rooms):
        return None
    # How eager code holds its tensors is known only for the whole model, which is an upper limit.
    working = int(needs.working.max())
    # A cache with one head can be cut only within each token, in a way that no other length shares.
    for cuts_cache in (True, False):
        graphs = workload.graphs(load, DivisibleGraph)
        jobs = [_job(workload, built, cuts_cache) for built in graphs]
        if (last := jobs[-1].native.shard(working)) is None:
            return None
        earlier = zip(jobs[:-1], graphs, strict=False)
        natives = [*(_like(last, graphs[-1], job, built) for job, built in earlier), last]
        found = [native for native in natives if native is not None]
        if len(found) == len(jobs):
            break
    else:
        return None
    plans = [
        Plan(job, native, "latency", shard=True) for job, native in zip(jobs, found, strict=True)
    ]
    caches = np.array([_cache(native, built) for native, built in zip(found, graphs, strict=True)])
    resident = np.array([native.usage().resident_bytes for native in found])
    weights, cache = (resident - caches).max(0), caches.max(0)
    peaks = np.max([plan.peak_bytes for plan in plans], axis=0)
    is_used = weights + cache > 0
    activations = np.maximum(working * is_used, peaks - weights - cache)
    specs = workload.cluster._hardware.devices
    rooms = np.array([np.inf if s.capacity_bytes is None else s.capacity_bytes for s in specs])

    def fits(other: Needs) -> bool:
        more_cache = other.caches.sum(1).max() / max(1, needs.caches.sum(1).max())
        more_work = other.working.max() / max(1, working)
        return bool((weights + cache * more_cache + activations * more_work <= rooms).all())

    memory = [(int(w), int(c), int(a)) for w, c, a in zip(weights, cache, activations, strict=True)]
    return Candidate(plans, memory, fits, None) if fits(needs) else None


def _job(workload: GenerationWorkload, built: DivisibleGraph, cuts_cache: bool) -> Job:
    """Only the devices of the line take part, and a layer stays within one group."""
    built.close(workload.runtime, cuts_cache)
    steps = enumerate(pairwise(built.places))
    pairs = [(at, at + 1) for at, (a, b) in steps if a == b and a not in (START, END)]
    names = [str(workload.cluster.devices[at]) for at in workload.line]
    pins = [("*", names)] if len(names) < len(workload.cluster.devices) else None
    together = np.array(pairs, np.int64).reshape(-1, 2)
    return Job(built.graph, workload.cluster, Constraints(pins=pins, together=together))


def _like(
    chosen: _core.Plan, source: DivisibleGraph, job: Job, built: DivisibleGraph
) -> _core.Plan | None:
    firsts = [source.places[nodes[0]] for _, nodes in chosen.stages()[1:]]
    if START in firsts or not set(firsts) <= set(built.places):
        return None
    theirs = source.stored()
    pairs = [(tensor, theirs[name]) for name, tensor in built.stored().items() if name in theirs]
    return job.native.shard_like(chosen, [0, *map(built.places.index, firsts)], pairs)


def _cache(native: _core.Plan, built: DivisibleGraph) -> list[int]:
    """The bytes of the states on each device."""
    nbytes = [0] * len(native.usage().resident_bytes)
    for stage, (devices, nodes) in enumerate(native.stages()):
        places = {built.places[node] for node in nodes.tolist()}
        for state in (state for (place, _), state in built.states.items() if place in places):
            own, held = built.graph._native.tensor(state), native.held(stage, state)
            shape = own.shape or [1]
            for rank, device in enumerate(devices):
                nbytes[device] += round(
                    (own.nbytes or 0) * local_shape(shape, held, rank)[0] / shape[0]
                )
    return nbytes
