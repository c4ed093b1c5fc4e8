"""What the core is told about a graph's nodes and its origin, by name."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

# The caveat of a node whose cost is only a lower bound. Stored graphs have these words too.
UNKNOWN_TRIPS = "its trip count is unknown, so one iteration is counted"


class Cost(NamedTuple):
    """A node's time on one device, on a type of device, or with neither, on any."""

    time_ns: int
    type: str | None = None
    id: int | None = None


class Kernel(NamedTuple):
    """What decides how near a node comes to a device's peak rates."""

    # One of product, convolution, depthwise, attention, elementwise, strided and reduction.
    kind: str
    # The traffic of what the framework adds around it, such as a dense copy of an operand.
    copied_bytes: int = 0
    # Of the node's FLOPs, those that a causal mask spares.
    masked_flops: int = 0
    channels_first: bool = False
    allows_tf32: bool = False
    # The Python code around it, such as a quantized layer's, as so many further dispatches.
    extra_dispatches: int = 0


# Where a factor lies in a tensor: nowhere; or the tensor is a sum over it; or in an axis, which is
# seen as so many times the factor's extent, times the rest.
Place = None | Literal["summed"] | tuple[int, int]


class Factor(NamedTuple):
    """A loop of a node that devices can share. One at no axis says that the node is linear."""

    name: str
    extent: int
    # For each operand, and then each result.
    places: Sequence[Place]


class Detail(NamedTuple):
    """What is known about an opaque node beyond its operands."""

    operator: str | None = None
    module: str | None = None
    # `None` if there is no rule for the operator, which is then costed by its traffic.
    flops: int | None = None
    # The bytes read and written, and the type of the arithmetic, if its tensors do not imply them.
    traffic_bytes: int | None = None
    dtype: str | None = None
    resident_bytes: int = 0
    backward: bool = False
    # The name and the operator of each node inside it.
    body: Sequence[tuple[str, str]] = ()
    # What had to be assumed to cost it.
    caveat: str | None = None
    # What fusion may take it for: `elementwise` or `reduction`.
    role: str | None = None
    in_place: bool = False
    # The node is this einsum instead, if that gives its result.
    einsum: str | None = None
    kernel: Kernel | None = None
    factors: Sequence[Factor] = ()
    # What ONNX Runtime keeps for it on a processor, beyond its weights and results.
    session_bytes: int = 0


class Setting(NamedTuple):
    """What a model was loaded with, the dimensions left open, and the times measured by device."""

    dims: list[tuple[str, int]]
    shapes: list[tuple[str, list[int]]]
    open_dims: list[str]
    # The inputs that were fixed, each with its value as JSON.
    values: Sequence[tuple[str, str]] = ()
    # Its own runtime's memory for activations as a multiple of their peak, where no profile says.
    arena_factor: float | None = None
    # The fields of `Measurements`, as pairs.
    measured: Sequence[tuple[str, list[int]]] = ()
    noise: Sequence[tuple[str, float]] = ()
    kept: Sequence[tuple[str, list[int]]] = ()
    arena_factors: Sequence[tuple[str, float]] = ()
    contention: Sequence[tuple[str, tuple[int, float]]] = ()
    # Of a task graph, as its source had them.
    time_unit: str | None = None
    is_undirected: bool = False
    # If its costs were measured, the relative error to expect of a plan's time.
    cost_error: float | None = None


class Measurements(NamedTuple):
    """What profiles saw, by device."""

    # Each node's time, and how much the runs varied.
    measured: dict[str, list[int]]
    noise: dict[str, float]
    # What the runtime keeps for each node beyond its weights and results.
    kept: dict[str, list[int]]
    arena_factors: dict[str, float]
    # How many cores were busy at once, and how many times as long a run then took.
    contention: dict[str, tuple[int, float]]


class Hold(NamedTuple):
    """Memory that `node` takes as it starts. It is given back when `until` ends, or else never."""

    node: int
    nbytes: int
    until: int | None


class Workflow(NamedTuple):
    """What each task of a workflow takes while it runs. Its tensors are files on disk."""

    memory_bytes: Sequence[int]
    cores: Sequence[int]


class Execution(NamedTuple):
    """How an imported model really runs."""

    runtime: str
    # Each state, with each result that is written into it.
    writes: Sequence[tuple[int, int]] = ()
    # If an eager pass was watched: all that it allocated, and the nodes that it did not run.
    holds: Sequence[Hold] | None = None
    skipped: Sequence[int] = ()
    # Whether the holds are all of each device's activations, copies included.
    holds_are_total: bool = False
    # Pairs of nodes that the runtime makes one kernel of.
    qdq_groups: Sequence[tuple[int, int]] = ()
    workflow: Workflow | None = None
