"""Random placement problems, and the cost model again in plain Python, to search by brute force."""

import random
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, product

import tensorlogic as tl


@dataclass
class Case:
    """Node `i` reads the tensors of `reads[i]`, and makes one of `nbytes[i]`."""

    reads: list[list[int]]
    cost: list[list[int]]
    nbytes: list[int]
    resident: list[int]
    memory: list[int | None]
    overlaps: list[bool]
    # For each pair of devices, a latency and the nanoseconds per byte.
    links: dict[frozenset[int], tuple[int, int]]
    pins: dict[int, list[int]]
    together: list[tuple[int, int]]

    @classmethod
    def random(cls, seed, nodes=(2, 6), devices=(2, 3), memory=True, constraints=True, equal=False):
        rng = random.Random(seed)
        n, k = rng.randint(*nodes), rng.randint(*devices)
        is_alike = equal or rng.random() < 0.4
        is_tight = memory and rng.random() < 0.5
        is_bound = constraints and rng.random() < 0.5

        def per_device(draw):
            return [draw()] * k if is_alike else [draw() for _ in range(k)]

        link, pairs = (rng.randint(0, 3), 1), [*map(frozenset, combinations(range(k), 2))]
        return cls(
            reads=[rng.sample(range(i), min(i, rng.randint(0, 2))) for i in range(n)],
            cost=[per_device(lambda: rng.randint(0, 20)) for _ in range(n)],
            nbytes=[rng.randint(1, 8) for _ in range(n)],
            resident=[rng.choice([0, 0, 5, 10]) for _ in range(n)],
            memory=per_device(lambda: rng.randint(12, 16 + 6 * n // k) if is_tight else None),
            overlaps=per_device(lambda: rng.random() < 0.3),
            links={p: link if is_alike else (rng.randint(0, 3), rng.randint(1, 2)) for p in pairs},
            pins={rng.randrange(n): rng.sample(range(k), rng.randint(1, k))} if is_bound else {},
            together=[tuple(rng.sample(range(n), 2))] if is_bound else [],
        )

    @property
    def nodes(self):
        return range(len(self.cost))

    @property
    def devices(self):
        return range(len(self.memory))

    def graph(self):
        g = tl.Graph()
        for i in self.nodes:
            g.task(
                inputs=[g.tensor(j) for j in self.reads[i]],
                outputs=[self.nbytes[i]],
                cost={f"gpu:{d}": time for d, time in enumerate(self.cost[i])},
                resident_bytes=self.resident[i],
            )
        return g

    def cluster(self):
        rates = {"type": "gpu", "flops": 1e9, "bandwidth": 1e9}
        devices = [
            {**rates, "memory": memory or "unlimited", "overlaps_transfers": overlaps}
            for memory, overlaps in zip(self.memory, self.overlaps, strict=True)
        ]
        links = [
            {"between": [f"gpu:{d}" for d in ends], "latency": f"{ns} ns", "bandwidth": 1e9 / per}
            for ends, (ns, per) in self.links.items()
        ]
        return tl.Cluster({"device": devices, "link": links})

    def constraints(self):
        pins = {node: [f"gpu:{d}" for d in devices] for node, devices in self.pins.items()}
        return tl.Constraints(pins=pins, together=self.together)

    def plan(self, strategy, **options):
        options.setdefault("runtime", "dataflow")
        return tl.plan(
            self.graph(), self.cluster(), strategy, constraints=self.constraints(), **options
        )

    def allows(self, on):
        is_pinned = all(on[node] in devices for node, devices in self.pins.items())
        return is_pinned and all(on[a] == on[b] for a, b in self.together)

    def assignments(self):
        return filter(self.allows, product(self.devices, repeat=len(self.nodes)))

    def orders(self, done=()):
        ready = [i for i in self.nodes if i not in done and set(self.reads[i]) <= set(done)]
        if not ready:
            yield done
        for node in ready:
            yield from self.orders((*done, node))

    def transfers(self, on):
        return {(j, on[i]) for i in self.nodes for j in self.reads[i] if on[j] != on[i]}

    def travel(self, tensor, source, destination):
        latency, per_byte = self.links.get(frozenset((source, destination)), (0, 0))
        return latency + per_byte * self.nbytes[tensor]

    def latency(self, on, order):
        finish, free = {}, [0] * len(self.devices)
        for i in order:
            arrivals = [finish[j] + self.travel(j, on[j], on[i]) for j in self.reads[i]]
            finish[i] = free[on[i]] = max([free[on[i]], *arrivals]) + self.cost[i][on[i]]
        return max(free)

    def busy(self, on):
        return [sum(self.cost[i][d] for i in self.nodes if on[i] == d) for d in self.devices]

    def period(self, on):
        moving, sent = [0] * len(self.devices), {}
        for tensor, device in self.transfers(on):
            time = self.travel(tensor, on[tensor], device)
            moving[device] += time
            sent[tensor] = max(time, sent.get(tensor, 0))
        for tensor, time in sent.items():
            moving[on[tensor]] += time
        loads = zip(self.busy(on), moving, self.overlaps, strict=True)
        return max(busy + (0 if overlaps else moved) for busy, moved, overlaps in loads)

    def volume(self, on):
        return sum(self.nbytes[tensor] for tensor, _ in self.transfers(on))

    def peaks(self, on, order):
        step = {node: at for at, node in enumerate(order)}
        live = [[0] * len(order) for _ in self.devices]
        for j, device in product(self.nodes, self.devices):
            users = [i for i in self.nodes if j in self.reads[i] and device in (on[i], on[j])]
            users += [j] * (on[j] == device)
            for at in range(step[j], max((step[i] for i in users), default=-1) + 1):
                live[device][at] += self.nbytes[j]
        held = [sum(self.resident[i] for i in self.nodes if on[i] == d) for d in self.devices]
        return [held[d] + max(live[d]) for d in self.devices]

    def fits(self, on, order):
        if not any(self.memory):
            return True
        return all(p <= (m or p) for p, m in zip(self.peaks(on, order), self.memory, strict=True))

    def feasible(self):
        """The assignments that fit in some order."""
        orders = list(self.orders()) if any(self.memory) else [self.nodes]
        return [on for on in self.assignments() if any(self.fits(on, o) for o in orders)]

    def is_pipeline(self, on):
        hops = TopologicalSorter()
        for tensor, device in self.transfers(on):
            hops.add(device, on[tensor])
        try:
            hops.prepare()
        except CycleError:
            return False
        return True

    def heft(self):
        """The schedule length by the heuristic of Topcuoglu et al. (2002), without constraints."""
        pairs, rank = [tuple(pair) for pair in self.links], {}
        for j in reversed(self.nodes):
            send = sum(self.travel(j, *pair) for pair in pairs) / len(pairs)
            onward = [send + rank[i] for i in self.nodes if j in self.reads[i]]
            rank[j] = sum(self.cost[j]) / len(self.devices) + max(onward, default=0)
        on, finish, slots = {}, {}, [[] for _ in self.devices]

        def end(i, d):
            start = max((finish[j] + self.travel(j, on[j], d) for j in self.reads[i]), default=0)
            for begins, ends in sorted(slots[d]):
                if start + self.cost[i][d] > begins:
                    start = max(start, ends)
            return start + self.cost[i][d]

        for i in sorted(self.nodes, key=lambda i: -rank[i]):
            finish[i], on[i] = min((end(i, d), d) for d in self.devices)
            slots[on[i]].append((finish[i] - self.cost[i][on[i]], finish[i]))
        return max(finish.values())
