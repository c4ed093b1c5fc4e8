"""One task graph, written in each format. Tasks are 0 to n - 1, and every edge goes up."""

import json

import networkx as nx


def predecessors(costs, edges):
    before = [[] for _ in costs]
    for a, b in edges:
        before[b].append(a)
    return before


def task_table(costs, edges):
    rows = zip(costs, predecessors(costs, edges), strict=True)
    lines = [f't{i},{c},"{",".join(f"t{p}" for p in own)}"' for i, (c, own) in enumerate(rows)]
    return "\n".join(["task,duration,predecessors", *lines])


def dot(costs, edges):
    nodes = [f'{i} [label="t{i}", duration={cost}];' for i, cost in enumerate(costs)]
    return "\n".join(["digraph {", *nodes, *(f"{a} -> {b}" for a, b in edges), "}"])


def digraph(costs, edges):
    graph = nx.DiGraph()
    graph.add_nodes_from((f"t{i}", {"cost": cost}) for i, cost in enumerate(costs))
    graph.add_edges_from((f"t{a}", f"t{b}") for a, b in edges)
    return graph


def graphml(costs, edges):
    return "\n".join(nx.generate_graphml(digraph(costs, edges)))


def node_link(costs, edges):
    return json.dumps(
        {
            "directed": True,
            "nodes": [{"id": f"t{i}", "cost": cost} for i, cost in enumerate(costs)],
            "links": [{"source": f"t{a}", "target": f"t{b}"} for a, b in edges],
        }
    )


def dagbench(costs, edges):
    tasks = [{"name": f"t{i}", "cost": float(cost)} for i, cost in enumerate(costs)]
    links = [{"source": f"t{a}", "target": f"t{b}", "size": 2.5} for a, b in edges]
    return json.dumps({"task_graph": {"tasks": tasks, "dependencies": links}, "network": {}})


def stg(costs, edges):
    rows = [
        [i + 1, costs[i], len(own) or 1, *([p + 1 for p in own] or [0])]
        for i, own in enumerate(predecessors(costs, edges))
    ]
    exit_row = [len(costs) + 1, 0, len(costs), *range(1, len(costs) + 1)]
    return "\n".join(" ".join(map(str, row)) for row in [[len(costs)], [0, 0, 0], *rows, exit_row])


def dax(costs, edges):
    jobs = [f'<job id="t{i}" name="x" runtime="{cost}"/>' for i, cost in enumerate(costs)]
    links = [f'<child ref="t{b}"><parent ref="t{a}"/></child>' for a, b in edges]
    return "\n".join(["<adag>", *jobs, *links, "</adag>"])


def wfformat(costs, edges):
    jobs = [
        {"name": f"t{i}", "runtime": costs[i], "parents": [f"t{p}" for p in own]}
        for i, own in enumerate(predecessors(costs, edges))
    ]
    return json.dumps({"schemaVersion": "1.0", "workflow": {"jobs": jobs}})


def edge_table(costs, edges):
    return "\n".join(["src,dst", *(f"t{a},t{b}" for a, b in edges)])


def matrix_market(costs, edges):
    header = f"%%MatrixMarket matrix coordinate pattern general\n{len(costs)} {len(costs)}"
    return "\n".join([f"{header} {len(edges)}", *(f"{a + 1} {b + 1}" for a, b in edges)])


def metis(costs, edges):
    neighbours = predecessors(costs, edges + [(b, a) for a, b in edges])
    lines = [" ".join(str(other + 1) for other in own) for own in neighbours]
    return "\n".join([f"{len(costs)} {len(edges)}", *lines])


WITH_TIMES = {
    "tasks.csv": task_table,
    "g.dot": dot,
    "g.graphml": graphml,
    "node-link.json": node_link,
    "dagbench.json": dagbench,
    "g.stg": stg,
    "g.dax": dax,
    "wfformat.json": wfformat,
}
WITHOUT_TIMES = {"edges.csv": edge_table, "g.mtx": matrix_market}
ALL = WITH_TIMES | WITHOUT_TIMES | {"g.graph": metis}
