"""Transfer volume beside Mt-KaHyPar and METIS, under the same cap on each device's time."""

import json
import time
from statistics import geometric_mean

import mtkahypar
import numpy as np
import pymetis
import pytest
from generators import Edges, layered
from scipy.sparse import coo_array

import tensorlogic as tl

KAHYPAR = mtkahypar.initialize(1, False)


def workload_edges(path):
    """Accelerator times as costs and transfer times as sizes, scaled to the peers' 32 bits."""
    workload = json.loads(path.read_text())
    index = {node["id"]: i for i, node in enumerate(workload["nodes"])}
    src, dst = ([index[edge[end]] for edge in workload["edges"]] for end in ("sourceId", "destId"))
    cost, size = np.array([node["fpgaLatency"] for node in workload["nodes"]]), np.zeros(len(index))
    size[src] = [edge["cost"] for edge in workload["edges"]]
    whole = [np.maximum(1, (1e6 * values / values.sum()).astype(int)) for values in (cost, size)]
    return Edges(np.array(src), np.array(dst), *whole).shuffled()


def cap(edges, devices):
    greedy = tl.plan(edges.graph(), devices, "cost-based").assignment
    share = int(1.03 * -(-edges.cost.sum() // devices))
    return max(share, int(np.bincount(greedy, edges.cost).max()))


def score(edges, assignment, limit):
    """The volume, by NumPy, or `None` if a device is over the cap."""
    assignment = np.asarray(assignment)
    reached = np.zeros((len(assignment), assignment.max() + 1), bool)
    reached[edges.src, assignment[edges.dst]] = True
    reached[np.arange(len(assignment)), assignment] = False
    is_within = np.bincount(assignment, edges.cost).max() <= limit
    return int(reached.sum(axis=1) @ edges.nbytes) if is_within else None


def kahypar(edges, devices, limit, preset):
    """A call that partitions a hypergraph which is already built."""
    nets = {}
    for source, reader in zip(edges.src.tolist(), edges.dst.tolist(), strict=True):
        nets.setdefault(source, {source}).add(reader)
    context = KAHYPAR.context_from_preset(getattr(mtkahypar.PresetType, preset))
    context.set_partitioning_parameters(devices, 0.03, mtkahypar.Objective.KM1)
    context.set_individual_target_block_weights([limit] * devices)
    context.logging = False
    mtkahypar.set_seed(0)
    pins, weights = [sorted(net) for net in nets.values()], edges.nbytes[list(nets)].tolist()
    graph = KAHYPAR.create_hypergraph(
        context, len(edges.cost), len(pins), pins, edges.cost.tolist(), weights
    )
    return lambda: graph.partition(context).get_partition()


def metis(edges, devices):
    """METIS knows only plain edges, so each gets its tensor's size."""
    nodes = len(edges.cost)
    matrix = coo_array((edges.nbytes[edges.src], (edges.src, edges.dst)), (nodes, nodes))
    matrix = (matrix + matrix.T).tocsr()
    adjacency = pymetis.CSRAdjacency(matrix.indptr, matrix.indices)
    weights = {"vweights": edges.cost, "eweights": matrix.data}
    return lambda: pymetis.part_graph(devices, adjacency, recursive=False, **weights)[1]


def ours(edges, devices, effort=1):
    graph = edges.graph()
    return lambda: tl.plan(graph, devices, "min-transfer", effort=effort, threads=1).assignment


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_workloads(benchmark, row, workloads, devices):
    graphs = [workload_edges(path) for path in workloads if not path.name.startswith("tight")]
    limits = [cap(edges, devices) for edges in graphs]
    calls = [ours(edges, devices) for edges in graphs]
    found = benchmark.pedantic(lambda: [call() for call in calls], rounds=1)
    for preset in ("DEFAULT", "QUALITY"):
        ratios, seconds = [], 0
        for edges, limit, assignment in zip(graphs, limits, found, strict=True):
            theirs, taken = timed(kahypar(edges, devices, limit, preset))
            seconds += taken
            if volume := score(edges, theirs, limit):
                ratios.append(score(edges, assignment, limit) / volume)
        row(
            {
                "Devices": devices,
                "Mt-KaHyPar preset": preset.lower(),
                "Volume ÷ the peer's": f"{geometric_mean(ratios):.3f}",
                "Better, equal, worse": ", ".join(
                    str(sum(np.sign(ratio - 1) == sign for ratio in ratios)) for sign in (-1, 0, 1)
                ),
                "Worst": f"{max(ratios):.3f}",
                "Time": f"{benchmark.stats.stats.min:.1f} s",
                "Peer's time": f"{seconds:.1f} s",
            }
        )


@pytest.mark.parametrize(
    ("peer", "effort"), [("Mt-KaHyPar default", 1), ("METIS", 1), ("METIS", 0)]
)
def test_a_million_nodes(race, row, peer, effort):
    edges = layered()
    # The peers add weights in 32 bits.
    edges = edges._replace(nbytes=edges.nbytes // 16 + 1).shuffled()
    limit = cap(edges, 8)
    call = metis(edges, 8) if peer == "METIS" else kahypar(edges, 8, limit, "DEFAULT")
    task = f"Min-transfer on 8 devices, effort {effort}, ids shuffled"
    own, theirs = race(task, ours(edges, 8, effort), peer, call, 2 if peer == "METIS" else 1)
    ratio = score(edges, own, limit) / score(edges, theirs, np.inf)
    row({"Peer at 1M nodes": peer, "Effort": effort, "Volume ÷ the peer's": f"{ratio:.3f}"})
