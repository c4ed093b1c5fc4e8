"""Seeded graphs for the benchmarks."""

from typing import NamedTuple

import numpy as np

import tensorlogic as tl


class Edges(NamedTuple):
    src: np.ndarray
    dst: np.ndarray
    cost: np.ndarray
    nbytes: np.ndarray

    def graph(self):
        return tl.Graph.from_edges(self.src, self.dst, cost=self.cost, nbytes=self.nbytes)

    def shuffled(self, seed=0):
        rng = np.random.default_rng(seed)
        new, order = rng.permutation(len(self.cost)), rng.permutation(len(self.src))
        old = np.argsort(new)
        return Edges(new[self.src[order]], new[self.dst[order]], self.cost[old], self.nbytes[old])


def layered(nodes=1_000_000, layers=1_000, seed=0):
    """Every node past the first layer reads two random nodes of the layer before."""
    rng, width = np.random.default_rng(seed), nodes // layers
    dst = np.repeat(np.arange(width, nodes), 2)
    src = (dst // width - 1) * width + rng.integers(0, width, len(dst))
    return Edges(src, dst, rng.integers(1, 1_000, nodes), rng.integers(1, 4_096, nodes))


def small_schedule(seed):
    """10 to 30 tasks on 2 to 4 unequal devices: edges, a cost matrix and transfer times."""
    rng = np.random.default_rng(seed)
    tasks, devices = rng.integers(10, 31), rng.integers(2, 5)
    src, dst = np.nonzero(np.triu(rng.random((tasks, tasks)) < rng.uniform(2, 5) / tasks, 1))
    cost = rng.integers(5, 40, (tasks, 1)) * rng.uniform(0.5, 1.5, (tasks, devices))
    return src, dst, cost.astype(int), rng.integers(0, rng.choice([10, 30, 60]), len(src))


def _unit(src, dst):
    ones = np.ones(dst.max() + 1, int)
    return Edges(src, dst, ones, ones)


def stencil(steps=25, side=64):
    """Each cell reads itself and its four neighbours of the step before."""
    ids = np.arange(steps * side * side).reshape(steps, side, side)
    old, new = ids[:-1], ids[1:]
    pairs = [(old, new)]
    for axis in (1, 2):
        low, high = (np.arange(side - 1) + shift for shift in (0, 1))
        pairs += [(old.take(a, axis), new.take(b, axis)) for a, b in ((low, high), (high, low))]
    return _unit(
        *(np.concatenate([end.ravel() for end in ends]) for ends in zip(*pairs, strict=True))
    )


def fft(bits=12):
    width = 2**bits
    dst = np.arange(width, width * (bits + 1))
    partner = (dst - width) ^ 2 ** (dst // width - 1)
    return _unit(np.concatenate([dst - width, partner]), np.tile(dst, 2))


def cholesky(tiles=40):
    """The tasks of a tiled factorisation. Each updates one tile, and reads up to two more."""
    tasks = []
    for k in range(tiles):
        below = range(k + 1, tiles)
        tasks += [(1, [(k, k)])] + [(3, [(i, k), (k, k)]) for i in below]
        tasks += [
            (3 if i == j else 6, [(i, j), (i, k), (j, k)]) for i in below for j in below if j <= i
        ]
    writer, edges = {}, set()
    for task, (_, touched) in enumerate(tasks):
        edges |= {(writer[tile], task) for tile in touched if tile in writer}
        writer[touched[0]] = task
    cost = np.array([cost for cost, _ in tasks])
    return Edges(*np.array(sorted(edges)).T, cost, np.ones_like(cost))


def fan_out(sources=8, readers=200):
    """Each large tensor feeds many chains of two tasks, whose small results are gathered."""
    count = sources * readers
    heads, gatherers = sources + np.arange(count), count // 8
    gathered = sources + 2 * count + np.random.default_rng(0).integers(0, gatherers, count)
    src = np.concatenate([np.arange(count) % sources, heads, heads + count])
    dst = np.concatenate([heads, heads + count, gathered])
    counts = [sources, count, count, gatherers]
    return Edges(
        src, dst, np.repeat([1, 100, 100, 1], counts), np.repeat([10_000, 100, 1, 1], counts)
    )
