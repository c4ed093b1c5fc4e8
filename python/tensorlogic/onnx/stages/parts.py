"""What each stage of an ONNX model holds, takes and gives.

Constants and shape arithmetic belong to no stage. Each stage copies those that it needs, back to
the nodes that read a shape; if the tensor itself is elsewhere, only its shape is sent.
"""

from dataclasses import dataclass, field

import onnx_ir as ir

from tensorlogic.onnx.importer.structure import captured


@dataclass
class Part:
    device: int
    own: list[ir.Node]
    nodes: set[ir.Node] = field(default_factory=set)
    # Used as ordered sets.
    weights: dict[ir.Value, None] = field(default_factory=dict)
    inputs: dict[ir.Value, None] = field(default_factory=dict)
    outputs: dict[ir.Value, None] = field(default_factory=dict)


def _goes_along(node: ir.Node, own: Part, reader: Part) -> bool:
    """A dequantizer is copied to its readers, unless the plan parts it from its only one."""
    is_shared = len(node.outputs[0].consumers()) > 1
    return node.op_type == "DequantizeLinear" and (is_shared or own.device == reader.device)


class Stager:
    def __init__(
        self, graph: ir.Graph, stages: list[tuple[int, list[ir.Node]]], placed: set[ir.Node]
    ) -> None:
        """`stages` has each one's device and nodes. Those that are not `placed` may be copied."""
        self.graph, self.stages, self.placed = graph, stages, placed
        order = [node for _, nodes in stages for node in nodes]
        self.reads = {node: [*filter(None, node.inputs), *captured(node)] for node in order}
        needed = {value.producer() for value in graph.outputs}
        for node in reversed(order):
            needed.update(value.producer() for value in self.reads[node] if node in needed)
        self.order = [node for node in order if node in needed]

    def parts(self) -> list[Part]:
        makers = {n: [m for value in self.reads[n] if (m := value.producer())] for n in self.order}
        own = self.placed.intersection(self.order)
        parts = [Part(device, [n for n in nodes if n in own]) for device, nodes in self.stages]
        home = {node: at for at, part in enumerate(parts) for node in part.own}
        # The first stage that has all that a node needs.
        for node in self.order:
            home.setdefault(node, max((home[maker] for maker in makers[node]), default=0))
        for value in self.graph.outputs:
            if value.const_value is not None or value.producer() is not None:
                maker = value.producer()
                parts[home[maker] if maker else 0].outputs[value] = None
        for at in reversed(range(len(parts))):
            self._fill(parts, at, home)
        return [part for part in parts if part.outputs]

    def _fill(self, parts: list[Part], at: int, home: dict[ir.Node, int]) -> None:
        """Adds the copies that the stage needs, and asks earlier stages for the rest."""
        part = parts[at]
        part.nodes.update(part.own)
        pending = [*part.outputs, *(value for node in part.own for value in self.reads[node])]
        present = {*pending, *(value for node in part.own for value in node.outputs)}
        for value in pending:
            maker = value.producer()
            if maker is None:
                (part.inputs if value.const_value is None else part.weights)[value] = None
            elif maker in part.nodes:
                continue
            elif (
                home[maker] == at
                or _goes_along(maker, parts[home[maker]], part)
                or (
                    maker not in self.placed
                    and all(read in present or not self._moves(read) for read in self.reads[maker])
                )
            ):
                part.nodes.add(maker)
                pending += self.reads[maker]
            else:
                part.inputs[value] = parts[home[maker]].outputs[value] = None

    def _moves(self, value: ir.Value) -> bool:
        maker = value.producer()
        return value.const_value is None if maker is None else maker in self.placed
