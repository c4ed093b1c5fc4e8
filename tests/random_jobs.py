"""Random graphs, clusters and constraints that use every feature the planners must honour."""

from itertools import combinations

import tensorlogic as tl

OPERATORS = ["Add", "Conv", "Gather", "STFT"]


def amount(rng, scale):
    """Often zero or a repeat, as ties and empty tensors are where planners slip."""
    return rng.choice([0, 1, 5, 5, rng.randint(0, 20), rng.randint(0, 20)]) * scale


def random_graph(rng, scale):
    """The contents of a graph file, with its nodes in no particular order."""
    tensors, nodes = [], []

    def tensor(kind, **more):
        size = {"nbytes": amount(rng, scale)} if rng.random() < 0.98 else {}
        price = {"transfer_ns": amount(rng, scale)} if rng.random() < 0.2 else {}
        tensors.append({"name": f"t{len(tensors)}", "kind": kind, **size, **price, **more})
        return len(tensors) - 1

    for kind in ("input", "weight", "constant"):
        for _ in range(rng.randint(0, 3)):
            tensor(kind)
    for index in range(rng.randint(1, 10) if rng.random() < 0.9 else rng.randint(11, 60)):
        pool = range(max(0, len(tensors) - rng.choice([2, 6, 100])), len(tensors))
        operands = rng.choices(pool, k=rng.randint(0, 3)) if pool else []
        detail = {"operator": rng.choice(OPERATORS), "module": f"m.{index // 3}"}
        node = {"name": f"n{index}", "operands": operands, "detail": detail}
        match rng.randrange(12):
            case 0 if operands:
                node["results"] = [tensor("activation", view_of=operands[0])]
                detail["in_place"] = rng.random() < 0.3
            case 1:
                node["results"] = [tensor(rng.choice(["constant", "weight"]))]
            case _:
                node["results"] = [tensor("activation") for _ in range(rng.choice([0, 1, 1, 1, 2]))]
        match rng.randrange(10):
            case 0 | 1 | 2:
                node["costs"] = [["any", amount(rng, scale)]]
            case 3:
                kinds = rng.choice([["gpu"], ["cpu", "gpu"], ["cpu", "gpu"]])
                node["costs"] = [[{"type": kind}, amount(rng, scale)] for kind in kinds]
            case _:
                detail |= {"flops": amount(rng, scale), "role": "elementwise"}
        for key, value in [
            ("resident_bytes", amount(rng, scale)),
            ("backward", True),
            ("body", [{"name": f"inner{index}", "operator": rng.choice(OPERATORS)}]),
        ]:
            detail |= {key: value} if rng.random() < 0.1 else {}
        nodes.append(node)

    ids = rng.sample(range(len(nodes)), len(nodes)) if rng.random() < 0.5 else range(len(nodes))
    pairs = [sorted(rng.sample(range(len(nodes)), 2)) for _ in nodes[1:] if rng.random() < 0.1]
    return {
        "format": "tensorlogic-graph",
        "version": 1,
        "tensors": tensors,
        "nodes": [nodes[ids.index(at)] for at in range(len(nodes))],
        "dependencies": [[ids[a], ids[b]] for a, b in pairs],
        "outputs": [t for t in range(len(tensors)) if rng.random() < 0.1],
        "setting": {},
        "fusion_groups": [],
    }


def random_einsums(rng, nodes):
    """A graph of square matrices, and their extent."""
    g, size = tl.Graph(), rng.choice([5, 6, 12])
    made = [g.input("x", (size, size))]
    for at in range(nodes):
        a, b = made[-1], rng.choice(made)
        kind = rng.randrange(6)
        if kind == 0:
            made.append(g.unary(rng.choice(["tanh", "negate"]), a))
        elif kind == 1:
            made.append(g.binary(rng.choice(["add", "subtract", "multiply"]), a, b))
        elif kind == 2:
            reduced = g.reduce(rng.choice(["sum", "mean", "max"]), a, [rng.choice([0, -1])])
            made.append(g.binary("add", b, reduced))
        else:
            spec = rng.choice(["ij,jk->ik", "ij,kj->ki", "ii,ij->ij", "...j,kj->...k"])
            made.append(g.einsum(spec, a, b if kind == 3 else g.weight(f"w{at}", (size, size))))
    g.output(made[-1])
    return g, size


def random_devices(rng, graph):
    """A device file's tables, with memory near what the graph needs, and the devices' names."""
    total = sum(tensor.get("nbytes", 0) for tensor in graph["tensors"])
    is_tight, devices, names = rng.random() < 0.5, [], []
    for kind in ["gpu", *rng.choices(["gpu", "cpu"], k=rng.randint(0, 2))]:
        count = rng.choice([1, 1, 2, 3])
        first = sum(name.startswith(kind) for name in names)
        names += [f"{kind}:{first + i}" for i in range(count)]
        devices.append(
            {
                "type": kind,
                "count": count,
                "memory": int(total * rng.uniform(0.2, 1)) if is_tight else "unlimited",
                "flops": rng.choice([1e9, 1e9, 3e9, 1e8]),
                "bandwidth": rng.choice([1e9, 1e12]),
                "launch": f"{rng.choice([0, 0, 2])} ns",
                "overlaps_transfers": rng.random() < 0.3,
                "unsupported": ["STFT"] * (len(devices) > 0 and rng.random() < 0.3),
            }
        )
    kinds = sorted({device["type"] for device in devices})
    ends = [(a, b) for a in kinds for b in kinds if a <= b]
    ends += [pair for pair in combinations(names, 2) if rng.random() < 0.1]
    links = [
        {"between": [*pair], "bandwidth": rng.choice([3e8, 1e9, 1e10]), "latency": f"{ns} ns"}
        for pair in ends
        for ns in [rng.randint(0, 3)]
    ]
    return {"device": devices, "link": links}, names


def random_constraints(rng, graph, devices):
    """The arguments of `Constraints`."""
    nodes, tensors = graph["nodes"], graph["tensors"]
    targets = [*range(len(nodes)), *(item["name"] for item in nodes + tensors if "name" in item)]
    targets += ["m.0", "n*0"] * ("detail" in nodes[0])
    places = [*devices, "gpu", rng.sample(devices, rng.randint(1, len(devices)))]
    pins, groups = (rng.choice([0, 0, 1, 2, 3]) for _ in range(2))
    return {
        "pins": [(rng.choice(targets), rng.choice(places)) for _ in range(pins)],
        "together": [rng.choices(targets, k=rng.randint(2, 3)) for _ in range(groups)],
    }
