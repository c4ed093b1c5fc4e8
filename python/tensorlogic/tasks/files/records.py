"""JSON that lists nodes and edges: networkx's node-link format, and that of DAGBench."""

import math
from typing import Any, TypeVar

import msgspec

from tensorlogic.errors import FormatError
from tensorlogic.graph import Graph
from tensorlogic.tasks.fields import AttributedGraph, Fields
from tensorlogic.tasks.files.building import build, edge_ends, positions_of
from tensorlogic.tasks.libraries import columns_of

T = TypeVar("T")
Records = list[dict[str, Any]]


class _NodeLink(msgspec.Struct):
    nodes: Records
    directed: bool
    edges: Records | None = None
    # Before networkx 3.6.
    links: Records | None = None


class _TaskGraph(msgspec.Struct):
    tasks: Records
    dependencies: Records


class _Problem(msgspec.Struct):
    task_graph: _TaskGraph


def parse_node_link(text: str, fields: Fields, time_unit: str | None) -> Graph:
    own = _decoded(text, _NodeLink, "node-link JSON")
    if own.edges is own.links is None:
        raise FormatError("It has no 'edges' or 'links'. Write it with networkx.node_link_data.")
    source = _attributed(own.nodes, "id", (own.edges or []) + (own.links or []))
    source.is_directed = own.directed
    return build(source, fields, time_unit)


def parse_dagbench(text: str, fields: Fields, time_unit: str | None) -> Graph:
    own = _decoded(text, _Problem, "DAGBench JSON").task_graph
    for edge in (edge for edge in own.dependencies if isinstance(edge.get("size"), float)):
        edge["size"] = math.ceil(edge["size"])
    return build(_attributed(own.tasks, "name", own.dependencies), fields, time_unit)


def _decoded(text: str, schema: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"This is not valid {what}: {error}.") from None


def _attributed(nodes: Records, key: str, edges: Records) -> AttributedGraph:
    def take(records: Records, name: str, what: str) -> list[str]:
        for at in (at for at, record in enumerate(records) if record.get(name) is None):
            raise FormatError(f"{what} {at + 1} has no '{name}'. Add it.")
        values = [record.pop(name) for record in records]
        return [str(tuple(value) if isinstance(value, list) else value) for value in values]

    names = take(nodes, key, "Node")
    pairs = [*zip(take(edges, "source", "Edge"), take(edges, "target", "Edge"), strict=True)]
    src, dst = edge_ends(pairs, positions_of(names))
    return AttributedGraph(src, dst, len(names), names, columns_of(nodes), columns_of(edges))
