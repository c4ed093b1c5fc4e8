"""Profiled graphs in the JSON format of Tarnawski et al. (NeurIPS 2020)."""

from collections import defaultdict
from typing import Annotated, Literal

import msgspec

from tensorlogic import _files
from tensorlogic._records import Cost, Detail
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster
from tensorlogic.devices.device import DeviceSpec, Hardware
from tensorlogic.devices.file import check_count
from tensorlogic.errors import FormatError
from tensorlogic.graph import Graph

Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=9e12)]
Bytes = Annotated[float, msgspec.Meta(ge=0, le=9e18)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Flag = bool | Literal[0, 1]


class _Node(msgspec.Struct, rename="camel"):
    id: int
    fpga_latency: Milliseconds
    cpu_latency: Milliseconds
    supported_on_fpga: Flag
    is_backward_node: Flag
    size: Bytes = 0
    name: str | None = None
    color_class: int | str | None = None


class _Edge(msgspec.Struct, rename="camel"):
    source_id: int
    dest_id: int
    cost: Milliseconds


class _Workload(msgspec.Struct):
    accelerators: Count = msgspec.field(name="maxFPGAs")
    accelerator_bytes: Bytes = msgspec.field(name="maxSizePerFPGA")
    cpus: Count = msgspec.field(name="maxCPUs")
    nodes: list[_Node]
    edges: list[_Edge]


def load_workload(path: _files.StrPath) -> tuple[Graph, Cluster, Constraints]:
    """Reads a workload of the `dnn-partitioning` benchmark, with its devices and its groups.

    Nodes keep their file order. The cluster lists the accelerators, as GPUs, and then the CPUs.
    """
    return parse_workload(_files.read_text(path), path)


def parse_workload(text: str, path: _files.StrPath) -> tuple[Graph, Cluster, Constraints]:
    workload = _files.decode(text, _Workload, path, "workload")
    check_count(workload.accelerators + workload.cpus)
    index = {node.id: i for i, node in enumerate(workload.nodes)}
    if len(index) < len(workload.nodes):
        twice = next(node.id for i, node in enumerate(workload.nodes) if index[node.id] != i)
        raise FormatError(f"'{path}' has two nodes with the id {twice}.")
    operands: defaultdict[int, list[int]] = defaultdict(list)
    prices: dict[int, int] = {}
    for edge in workload.edges:
        for end in (edge.source_id, edge.dest_id):
            if end not in index:
                raise FormatError(f"An edge of '{path}' names node {end}, which it does not have.")
        if abs(prices.setdefault(edge.source_id, _ns(edge.cost)) - _ns(edge.cost)) > 1:
            raise FormatError(
                f"In '{path}', the edges from node {edge.source_id} differ in cost, "
                "but a node has one output."
            )
        operands[edge.dest_id].append(index[edge.source_id])

    graph = Graph()
    classes = defaultdict(list)
    for node in workload.nodes:
        graph._native.add_tensor(None, "activation", nbytes=0, transfer_ns=prices.get(node.id, 0))
    for i, node in enumerate(workload.nodes):
        on_gpu = [Cost(_ns(node.fpga_latency), "gpu")] if node.supported_on_fpga else []
        graph._native.add_task(
            node.name,
            operands[node.id],
            Detail(resident_bytes=round(node.size), backward=bool(node.is_backward_node)),
            results=[i],
            costs=[Cost(_ns(node.cpu_latency), "cpu"), *on_gpu],
        )
        if node.color_class is not None:
            classes[node.color_class].append(i)

    memory = int(workload.accelerator_bytes)
    devices = [
        DeviceSpec("gpu", i, False, memory_bytes=memory) for i in range(workload.accelerators)
    ]
    devices += [DeviceSpec("cpu", i, True) for i in range(workload.cpus)]
    groups = [members for members in classes.values() if len(members) > 1]
    return graph, Cluster._of(Hardware.bare(devices)), Constraints(together=groups)


def _ns(milliseconds: float) -> int:
    return round(milliseconds * 1e6)
