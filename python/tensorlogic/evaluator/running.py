"""`run`: binds the inputs, and steps through the nodes, on one thread or on one per device."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from tensorlogic import _core
from tensorlogic._numbers import thread_count
from tensorlogic.errors import GraphError, ShapeError
from tensorlogic.evaluator.dask import run_on_dask
from tensorlogic.evaluator.nodes import Array, Instruction, evaluate, numpy_dtype
from tensorlogic.evaluator.slices import run_sharded
from tensorlogic.graph import Graph, match_names, require_graph
from tensorlogic.graph.handles import Tensor
from tensorlogic.importers.logic import CONSTANT
from tensorlogic.planning import Plan


@overload
def run(
    graph: Graph | Plan, inputs: Mapping[str, ArrayLike], *, threads: int | None = None
) -> dict[str, Array]: ...
@overload
def run(graph: Plan, *, client: Any) -> Any: ...
def run(
    graph: Graph | Plan,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    threads: int | None = None,
    client: Any = None,
) -> Any:
    """Evaluates a graph of einsum, unary, binary and reduce nodes, fused or not.

    `inputs` holds the inputs and the weights by name. The result holds the outputs by name, in
    order. Given a `Plan`, each device is a thread that runs its nodes in the plan's order;
    a sharded plan is evaluated slice by slice.
    `threads` is for each elementwise node and reduction, and never changes a result.

    With a Dask `client`, it runs a collection's plan there, and returns what `compute()` would.

    >>> g = Graph()
    >>> g.output(g.reduce("sum", g.unary("relu", g.input("x", (3,))), [0], name="y"))
    >>> run(g, {"x": [1, -2, 3]})
    {'y': array(4., dtype=float32)}
    """
    source = graph.graph if isinstance(graph, Plan) else require_graph(graph)
    if client is not None or source._dask is not None:
        if inputs is not None or threads is not None:
            raise GraphError(
                "A Dask collection takes no inputs or threads. Write tl.run(plan, client=client)."
            )
        return run_on_dask(graph, client)
    threads = thread_count(threads)
    sharded = graph if isinstance(graph, Plan) and graph._is_sharded else None
    if isinstance(graph, Plan):
        order, devices = graph._native.order(), graph._native.assignment()
        queues = [order[devices[order] == device].tolist() for device in np.unique(devices)]
        graph = graph._job.placed
    else:
        queues = [require_graph(graph)._native.order()]
    # A node that cannot be evaluated is reported before any missing input.
    recipes = _core.recipes(graph._native)
    values, scalars, shapes = _bind(graph, inputs)
    if shapes:
        graph = Graph._wrap(graph._native.with_shapes(shapes))
        recipes = _core.recipes(graph._native)
    state = Run(graph, recipes, values, scalars, threads)
    if sharded:
        with np.errstate(all="ignore"):
            run_sharded(sharded, state)
    else:
        state.complete(queues)

    outputs: dict[str, Array] = {}
    for tensor in graph.outputs:
        name = f"{tensor.name}#{tensor.index}" if tensor.name in outputs else tensor.name
        outputs[name] = values[tensor.index] if tensor.producer else values[tensor.index].copy()
    return outputs


def _bind(
    graph: Graph, inputs: Mapping[str, ArrayLike] | None
) -> tuple[dict[int, Array], set[int], list[tuple[int, tuple[int, ...]]]]:
    """The values that no node makes, those that promote like Python scalars, and new shapes."""
    if not isinstance(inputs, Mapping):
        raise GraphError("The inputs must be a dict of arrays by name, as in {'x': ...}.")
    sources = [(Tensor(graph, s.index), s.is_used, s.value) for s in graph._native.sources()]
    free = [t for t, _, stored in sources if stored is None or CONSTANT.fullmatch(t.name)]
    given = match_names(free, inputs, GraphError)
    values, scalars, shapes = {}, set[int](), []
    for tensor, is_used, stored in sources:
        if tensor in given:
            array = values[tensor.index] = _convert(tensor, given[tensor])
            if tensor.shape is None or stored is not None:
                shapes.append((tensor.index, array.shape))
            elif array.shape != tensor.shape:
                raise ShapeError(f"'{tensor.name}' has shape {array.shape}, not {tensor.shape}.")
        elif isinstance(stored, bytes):
            dtype = numpy_dtype(tensor.dtype)
            array = np.frombuffer(stored, dtype.newbyteorder("<")).astype(dtype, copy=False)
            values[tensor.index] = array.reshape(tensor.shape or ())
            if tensor.shape == ():
                scalars.add(tensor.index)
        elif is_used:
            raise GraphError(f"The {tensor.kind} '{tensor.name}' is missing from the inputs.")
    return values, scalars, shapes


def _convert(tensor: Tensor, value: ArrayLike) -> Array:
    dtype = numpy_dtype(tensor.dtype)
    try:
        array = np.asarray(value)
        if array.size and not np.can_cast(array.dtype, dtype, "same_kind"):
            is_whole = array.dtype.kind in "iu" and np.array_equal(array, array.astype(dtype))
            if not is_whole:
                raise TypeError(f"it is {array.dtype}")
    except (TypeError, ValueError) as error:
        raise GraphError(f"'{tensor.name}' must be an array of {dtype}, but {error}.") from error
    return np.require(array, dtype, "A")


class Run:
    """The values that are alive, and which nodes are done."""

    def __init__(
        self,
        graph: Graph,
        recipes: list[list[Instruction]],
        values: dict[int, Array],
        scalars: set[int],
        threads: int | None,
    ) -> None:
        self.recipes, self.values, self.scalars, self.threads = recipes, values, scalars, threads
        self.waits = graph._native.predecessors()
        self.reads = [graph._native.node(node).operands for node in range(graph.num_nodes)]
        self.unread = Counter(tensor for reads in self.reads for tensor in reads)
        self.unread.update(graph._native.outputs())
        self.done: set[int] = set()
        self.has_failed = False
        self.changed = threading.Condition()

    def complete(self, queues: Sequence[list[int]]) -> None:
        if len(queues) == 1:
            return self._work(queues[0])
        with ThreadPoolExecutor(len(queues), "tensorlogic-device") as pool:
            try:
                for worker in [pool.submit(self._work, queue) for queue in queues]:
                    worker.result()
            finally:
                self._abandon()

    def _abandon(self) -> None:
        with self.changed:
            self.has_failed = True
            self.changed.notify_all()

    def _work(self, queue: list[int]) -> None:
        try:
            with np.errstate(all="ignore"):
                for node in queue:
                    if not self._wait_for(self.waits[node]):
                        return
                    self._step(node)
        except BaseException:
            self._abandon()
            raise

    def _wait_for(self, nodes: list[int]) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.has_failed or self.done.issuperset(nodes))
            return not self.has_failed

    def _step(self, node: int) -> None:
        recipe, reads = self.recipes[node], self.reads[node]
        result = recipe[-1].result
        operands = {tensor: self.values[tensor] for tensor in reads}
        self.values[result] = evaluate(recipe, operands, self.scalars, self.threads)
        with self.changed:
            self.unread.subtract(reads)
            for tensor in {*reads, result}:
                if not self.unread[tensor]:
                    del self.values[tensor]
            self.done.add(node)
            self.changed.notify_all()
