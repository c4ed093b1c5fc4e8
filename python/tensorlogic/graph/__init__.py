"""The graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic._extras import needing
from tensorlogic._files import StrPath, write_whole
from tensorlogic._numbers import IntArray, amount, extents, integers
from tensorlogic._records import UNKNOWN_TRIPS, Cost, Detail, Measurements, Setting
from tensorlogic.devices.device import Device, parse_selector
from tensorlogic.errors import GraphError
from tensorlogic.graph import _edges, _series
from tensorlogic.graph.handles import Node, Tensor

if TYPE_CHECKING:
    from tensorlogic.tasks.dask import Tasks

T = TypeVar("T")
Costs = int | Mapping[str, int] | Mapping[Device, int]
Nodes = Node | Tensor | int | Iterable[Node | Tensor | int]


class Graph:
    """Tensors and the nodes between them. A call that raises changes nothing.

    >>> g = Graph()
    >>> y = g.einsum("ij,jk->ik", g.input("a", (2, 3)), g.weight("b", (3, 4)))
    >>> g.output(y)
    >>> y.shape, g.flops, g.weight_bytes
    ((2, 4), 48, 48)
    """

    # The tasks behind the nodes, if the graph is that of a Dask collection. Files do not hold them.
    _dask: Tasks | None = None

    def __init__(self) -> None:
        self._native = _core.Graph()
        # Shared with snapshots, in which this graph's handles stay valid.
        self._lineage = object()

    @classmethod
    def _wrap(cls, native: _core.Graph) -> Self:
        graph = cls()
        graph._native = native
        return graph

    @property
    def _setting(self) -> Setting:
        return Setting(**self._native.setting())

    @property
    def _values(self) -> dict[str, Any]:
        """The inputs of a model that were fixed as it was loaded."""
        return {name: msgspec.json.decode(value) for name, value in self._setting.values}

    @property
    def _omits_work(self) -> bool:
        """Whether estimated times and FLOPs are only lower bounds."""
        has_open_loop = any(caveat == UNKNOWN_TRIPS for _, caveat in self._native.caveats())
        return has_open_loop or bool(self._native.unknown())

    def _measured(self, seen: Measurements) -> Self:
        graph, old = self._snapshot(), self._setting
        seen = seen._replace(noise=dict(old.noise) | seen.noise)
        pairs: dict[str, Any] = {name: [*own.items()] for name, own in seen._asdict().items()}
        if any([*getattr(old, name)] != own for name, own in pairs.items()):
            graph._native.set_setting(old._replace(**pairs))
        return graph

    def _note(self, **facts: Any) -> None:
        """Records facts about the graph's source in its setting."""
        if (new := self._setting._replace(**facts)) != self._setting:
            self._native.set_setting(new)

    def _require_directed(self) -> None:
        if self._setting.is_undirected:
            raise GraphError(
                "The graph is undirected, so it does not say which task goes first, and cannot be "
                "timed. Partition it with the strategy min-transfer, or give a directed graph, "
                "such as a DiGraph, a PyDiGraph or a DOT digraph."
            )

    def _snapshot(self) -> Self:
        graph = self._wrap(self._native.copy())
        graph._lineage, graph._dask = self._lineage, self._dask
        return graph

    @classmethod
    def from_edges(
        cls,
        src: ArrayLike | Iterable[Hashable],
        dst: ArrayLike | Iterable[Hashable],
        *,
        num_nodes: int | None = None,
        cost: ArrayLike | None = None,
        nbytes: ArrayLike | None = None,
        edge_cost: ArrayLike | None = None,
        edge_bytes: ArrayLike | None = None,
        names: Iterable[Hashable] | None = None,
        time_unit: str | None = None,
    ) -> Self:
        """A task graph with an edge from each entry of `src` to that of `dst`.

        The entries are the nodes' numbers, or their names. Named nodes are in the order of `names`,
        or else in that in which the edges first mention them.

        `cost` has shape (nodes,) or (nodes, devices). Node `i` makes one tensor of `nbytes[i]`.
        With `edge_cost` or `edge_bytes` instead, each edge is a tensor with that transfer time or
        that size. Times are whole nanoseconds, unless `time_unit` is `d`, `h`, `min`, `s`, `ms`
        or `us`. A pandas Series is matched by its index.

        >>> g = Graph.from_edges(["load"], ["fit"], cost=[0.5, 2], time_unit="s")
        >>> g.node(1).name, g.edges()
        ('fit', (array([0]), array([1])))
        """
        if nbytes is not None and (edge_cost is not None or edge_bytes is not None):
            other = "edge_bytes" if edge_cost is None else "edge_cost"
            raise GraphError(f"Give nbytes (a tensor per node) or {other} (per edge), not both.")
        _edges.require_within_limits(src=src, dst=dst, names=names, cost=cost, nbytes=nbytes)
        _edges.require_within_limits(edge_cost=edge_cost, edge_bytes=edge_bytes)
        scale = _edges.scale_of(time_unit)
        dst = _series.by_edge(dst, "dst", src, dst)
        sources, targets, labels = _edges.numbered(src, dst, names)
        if labels is not None and names is None:
            labels = _series.with_isolated_nodes(labels, cost, nbytes)
        cost = _series.by_node(cost, "cost", labels, names)
        nbytes = _series.by_node(nbytes, "nbytes", labels, names)
        edge_cost = _series.by_edge(edge_cost, "edge_cost", src, dst)
        edge_bytes = _series.by_edge(edge_bytes, "edge_bytes", src, dst)
        count = None if labels is None else len(labels)
        native = _core.Graph.from_edges(
            sources,
            targets,
            count if num_nodes is None else amount(num_nodes, "num_nodes"),
            None if cost is None else _edges.nanoseconds(cost, "cost", scale, labels, (1, 2)),
            None if nbytes is None else integers(nbytes, "nbytes"),
            [
                None if edge_cost is None else _edges.nanoseconds(edge_cost, "edge_cost", scale),
                None if edge_bytes is None else integers(edge_bytes, "edge_bytes"),
            ],
            labels,
        )
        graph = cls._wrap(native)
        if time_unit is not None:
            graph._note(time_unit=str(time_unit))
        return graph

    def edges(self) -> tuple[IntArray, IntArray]:
        """The sources and the destinations, by index: each pair once, in ascending order."""
        return self._native.edges()

    def to_networkx(self) -> Any:
        """A `networkx.DiGraph` of the nodes' names, with `cost` in nanoseconds and `nbytes`.

        A name that several nodes have gets the index of each, as in `add#3`.
        """
        with needing("networkx"):
            import networkx

        names, graph = self._native.node_names(), networkx.DiGraph()
        counts = Counter(names)
        keys = [name if counts[name] == 1 else f"{name}#{at}" for at, name in enumerate(names)]
        for key, (cost, nbytes) in zip(keys, self._native.node_amounts(), strict=True):
            graph.add_node(key, cost=cost, **{} if nbytes is None else {"nbytes": nbytes})
        pairs = zip(*(ends.tolist() for ends in self.edges()), strict=True)
        graph.add_edges_from((keys[a], keys[b]) for a, b in pairs)
        return graph

    def input(self, name: str, shape: Iterable[int] | None, dtype: DTypeLike = "float32") -> Tensor:
        """A tensor that arrives with each batch. A shape of `None` is unknown."""
        return self._source(name, "input", shape, dtype)

    def weight(
        self, name: str, shape: Iterable[int] | None, dtype: DTypeLike = "float32"
    ) -> Tensor:
        """A tensor that is resident on every device that reads it."""
        return self._source(name, "weight", shape, dtype)

    def constant(
        self, value: ArrayLike, dtype: DTypeLike | None = None, *, name: str | None = None
    ) -> Tensor:
        """A tensor with a known value. One of rank 0 promotes like a Python scalar."""
        try:
            array = np.asarray(value, dtype)
        except (TypeError, ValueError) as error:
            raise GraphError(f"A constant must be a numeric NumPy array: {error}.") from error
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        index = self._native.add_tensor(
            name, "constant", dtype=array.dtype.name, shape=array.shape, value=data
        )
        return Tensor(self, index)

    def einsum(self, spec: str, *operands: Tensor, name: str | None = None) -> Tensor:
        """`spec` is whatever `numpy.einsum` takes."""
        return self._apply("einsum", spec, operands, name)

    def unary(self, op: str, operand: Tensor, *, name: str | None = None) -> Tensor:
        """An elementwise function, such as `relu`, `exp` or `sqrt`."""
        return self._apply("unary", op, [operand], name)

    def binary(self, op: str, left: Tensor, right: Tensor, *, name: str | None = None) -> Tensor:
        """The operands broadcast and promote as in NumPy."""
        return self._apply("binary", op, [left, right], name)

    def reduce(
        self, op: str, operand: Tensor, axes: Iterable[int] = (), *, name: str | None = None
    ) -> Tensor:
        """Reduces over `axes` and drops them. With no axes, nothing is reduced."""
        return self._apply("reduce", op, [operand], name, list(axes))

    def task(
        self,
        name: str | None = None,
        *,
        inputs: Iterable[Tensor] = (),
        outputs: Iterable[int | None] = (),
        cost: Costs = 1,
        resident_bytes: int = 0,
        module: str | None = None,
        backward: bool = False,
    ) -> Node:
        """An opaque node. `outputs` are sizes in bytes, with `None` for an unknown one.

        `cost` is in nanoseconds, for any device or by device or type. A device that a mapping
        leaves out cannot run the node.
        """
        index = self._native.add_task(
            name,
            self._tensor_indices(inputs),
            Detail(
                module=module,
                resident_bytes=amount(resident_bytes, "resident_bytes"),
                backward=backward,
            ),
            sizes=[None if size is None else amount(size, "An output's size") for size in outputs],
            costs=_costs(cost),
        )
        return Node(self, index)

    def add_dependency(self, before: Nodes, after: Nodes) -> None:
        """Orders nodes without sending data. A tensor stands for its producer."""
        self._native.add_dependencies(self._node_indices(before), self._node_indices(after))

    def output(self, *tensors: Tensor) -> None:
        """Marks tensors as results of the graph."""
        self._native.add_outputs(self._tensor_indices(tensors))

    def node(self, key: int | str) -> Node:
        """The node with this index, or the first with this name."""
        if isinstance(key, str):
            nodes, tensors = self._native.find(key)
            return Node(self, nodes[0] if nodes else self._node_index(Tensor(self, tensors[0])))
        return Node(self, self._node_index(key))

    def tensor(self, key: int | str) -> Tensor:
        """The tensor with this index, or the first with this name."""
        if not isinstance(key, str):
            return Tensor(self, _in_range(key, self._native.num_tensors(), "tensor"))
        tensors = self._native.find(key)[1]
        if not tensors:
            raise GraphError(f"'{key}' is a node, or was fused into one. Use node('{key}').")
        return Tensor(self, tensors[0])

    @property
    def inputs(self) -> list[Tensor]:
        return [Tensor(self, index) for index in self._native.inputs()]

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(self, index) for index in self._native.outputs()]

    @property
    def num_nodes(self) -> int:
        return self._native.num_nodes()

    @property
    def weight_bytes(self) -> int:
        """The size of the weights, counting a tied one once."""
        return self._native.weight_bytes()

    @property
    def flops(self) -> int:
        """The sum over the nodes whose FLOPs are known."""
        return self._native.flops()

    def save(self, path: StrPath) -> None:
        """Writes the graph as JSON, which `tensorlogic.load` reads. Weights have no values."""
        write_whole(path, self._native.to_json())

    def __repr__(self) -> str:
        return f"<Graph of {self.num_nodes:,} nodes>"

    def _repr_html_(self) -> str:
        def listed(tensors: list[Tensor]) -> str:
            described = [f"{text.name(t.name, 24)} {t.shape or ''}".strip() for t in tensors[:3]]
            return text.some(described + [""] * (len(tensors) - 3)) or "none"

        is_partial = self._omits_work or self._native.uncounted()
        rows = [
            ("inputs", listed(self.inputs)),
            ("outputs", listed(self.outputs)),
            ("weights", text.size(self.weight_bytes)),
            ("FLOPs", ("at least " if is_partial else "") + text.scaled(self.flops, "FLOP")),
        ]
        return text.preformatted("\n".join([repr(self).strip("<>"), *text.table(rows, "<<")]))

    def __reduce__(self) -> tuple[Callable[[str], Graph], tuple[str]]:
        return _from_json, (self._native.to_json().decode(),)

    def _source(
        self, name: str, kind: str, shape: Iterable[int] | None, dtype: DTypeLike
    ) -> Tensor:
        try:
            dtype_name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        except TypeError as error:
            raise GraphError(f"The dtype of '{name}' must be a name such as 'float32'.") from error
        known = None if shape is None else extents(shape, name)
        return Tensor(self, self._native.add_tensor(name, kind, dtype=dtype_name, shape=known))

    def _apply(
        self,
        kind: str,
        op: str,
        operands: Iterable[Tensor],
        name: str | None,
        axes: Iterable[int] = (),
    ) -> Tensor:
        indices = self._tensor_indices(operands)
        return Tensor(self, self._native.apply(kind, op, indices, list(axes), name, None))

    def _own(self, handle: Tensor | Node) -> int:
        if handle._graph._lineage is not self._lineage:
            raise GraphError(f"{handle!r} belongs to another graph.")
        return handle.index

    def _tensor_indices(self, tensors: Iterable[Tensor]) -> list[int]:
        indices = []
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise GraphError(
                    f"Expected a Tensor, not {tensor!r}. Use a node's .outputs, or wrap a number "
                    "with constant()."
                )
            indices.append(self._own(tensor))
        return indices

    def _node_index(self, node: Node | Tensor | int) -> int:
        if isinstance(node, Tensor):
            if node.producer is None:
                raise GraphError(f"'{node.name}' is not a node, and no node produces it.")
            node = node.producer
        return _in_range(
            self._own(node) if isinstance(node, Node) else node, self.num_nodes, "node"
        )

    def _node_indices(self, nodes: Nodes) -> list[int]:
        if isinstance(nodes, Iterable):
            return [self._node_index(node) for node in nodes]
        return [self._node_index(nodes)]


def require_graph(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise TypeError(f"Expected a Graph, not {type(graph).__name__}. Use tensorlogic.load.")
    return graph


def match_names(
    tensors: list[Tensor], given: Mapping[str, T], error: type[GraphError]
) -> dict[Tensor, T]:
    """Each tensor takes the entry with its name, or else with the part of that before `[`."""
    keys = {tensor: [tensor.name, tensor.name.partition("[")[0]] for tensor in tensors}
    known = dict.fromkeys(key for pair in keys.values() for key in reversed(pair))
    for name in (name for name in given if name not in known):
        hint = (
            _core.suggest(str(name), [*known]) or f" It has: {', '.join([*known][:8]) or 'none'}."
        )
        raise error(f"The graph has no input named '{name}'.{hint}")
    return {t: given[key] for t, pair in keys.items() for key in reversed(pair) if key in given}


def _from_json(json: str) -> Graph:
    return Graph._wrap(_core.Graph.from_json(json))


def _in_range(index: object, count: int, what: str) -> int:
    if not isinstance(index, SupportsIndex) or not 0 <= int(index) < count:
        raise GraphError(f"There is no {what} {index!r}: the graph has {count} {what}s.")
    return int(index)


def _costs(cost: Costs) -> list[Cost]:
    if not isinstance(cost, Mapping):
        return [Cost(amount(cost, "A cost in nanoseconds"))]
    times = {parse_selector(key): amount(time, f"The cost on {key}") for key, time in cost.items()}
    if not times or len(times) < len(cost):
        raise GraphError(f"The costs {dict(cost)} must name at least one device, and each once.")
    return [Cost(time, kind, id) for (kind, id), time in times.items()]
