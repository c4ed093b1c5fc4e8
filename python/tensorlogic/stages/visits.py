"""From a placement to stages: runs of nodes on one device, with no cycle between them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

N = TypeVar("N", bound=Hashable)


def visits(
    order: list[N], makers: Mapping[N, list[N]], devices: Mapping[N, int]
) -> list[tuple[int, list[N]]]:
    """Each stage's device and nodes. Nodes with no device belong to none, and are looked through.

    A visit takes all that its device can run, and one that finishes its device goes first. So a
    pipeline gets one stage for each device.
    """
    readers, waiting, blocked = defaultdict(list), {}, Counter[int]()
    sources: dict[N, set[N]] = {}
    for node in order:
        sources[node] = {s for m in makers[node] for s in ([m] if m in devices else sources[m])}
        if node in devices:
            waiting[node] = len(sources[node])
            for source in sources[node]:
                readers[source].append(node)
                blocked[devices[node]] += devices[source] != devices[node]
    step, ready = {node: at for at, node in enumerate(order)}, defaultdict(list)
    for node in (node for node, count in waiting.items() if not count):
        ready[devices[node]].append(node)
    stages = []
    while ready:
        device = min(ready, key=lambda d: (blocked[d] > 0, min(map(step.__getitem__, ready[d]))))
        for node in ready[device]:
            for reader in readers[node]:
                waiting[reader] -= 1
                blocked[devices[reader]] -= devices[reader] != device
                if not waiting[reader]:
                    ready[devices[reader]].append(reader)
        stages.append((device, sorted(ready.pop(device), key=step.__getitem__)))
    return stages
