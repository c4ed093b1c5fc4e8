from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Final, Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from tensorlogic._records import Cost, Detail, Execution, Setting
from tensorlogic.devices.device import DeviceSpec, Link
from tensorlogic.planning.options import Options

_Ints: TypeAlias = NDArray[np.int64]
_Fields: TypeAlias = tuple[str | None, int | None, str | None, str | None]

COST_MODEL: int
MAX_ARENA_FACTOR: float
MAX_DEVICES: int
MAX_EDGES: int
MAX_NODES: int
ALLOCATOR_MARGIN: float
TIE_MARGIN: float

def format_bytes(nbytes: int) -> str: ...
def suggest(name: str, candidates: Sequence[str]) -> str: ...
def einsum_flops(spec: str, shapes: Sequence[Sequence[int]]) -> int: ...
def einsum_path(
    spec: str, shapes: Sequence[Sequence[int]]
) -> tuple[list[list[int | None]], list[tuple[int, int | None, int]], list[int]]: ...
def run_kernel(
    steps: Sequence[tuple[str, Sequence[int]]],
    operands: Sequence[NDArray[Any]],
    reduction: tuple[str, int, int] | None,
    out: NDArray[Any],
    threads: int | None,
) -> None: ...
def fuse(graph: Graph, passes: Sequence[str], job: Job | None, pins_only: bool) -> Fused: ...
def fusion_groups(graph: Graph) -> list[list[int]]: ...
def fusion_map(graph: Graph) -> list[_Ints]: ...
def regroup(graph: Graph, groups: Sequence[Sequence[int]]) -> Graph: ...
def recipes(
    graph: Graph,
) -> list[list[Instruction]]: ...
def memory_order(graph: Graph, effort: float) -> Frugal: ...
def allocate(columns: Sequence[_Ints], capacity: int | None, alignment: int) -> Arena: ...
def layout_changes(graph: Graph) -> tuple[list[int], float]: ...
def numerical_risks(graph: Graph) -> tuple[list[int], list[int], int]: ...
def heaviest_modules(graph: Graph, costs: _Ints, most: int) -> list[Module]: ...
def module_devices(graph: Graph, assignment: _Ints) -> list[tuple[str, list[int]]]: ...
def join_devices(a: _Fields, b: _Fields) -> _Fields | None: ...
def default_device(a: _Fields, b: _Fields) -> _Fields: ...

@final
class Graph:
    def __new__(cls) -> Self: ...
    def copy(self) -> Graph: ...
    @staticmethod
    def from_edges(
        src: _Ints,
        dst: _Ints,
        num_nodes: int | None,
        cost: _Ints | None,
        nbytes: _Ints | None,
        per_edge: Sequence[_Ints | None],
        names: Sequence[str] | None,
    ) -> Graph: ...
    def edges(self) -> tuple[_Ints, _Ints]: ...
    def name_by_number(self) -> None: ...
    def node_names(self) -> list[str]: ...
    def node_amounts(self) -> list[tuple[int, int | None]]: ...
    @staticmethod
    def from_json(json: str) -> Graph: ...
    def to_json(self) -> bytes: ...
    def add_tensor(
        self,
        name: str | None,
        kind: str,
        *,
        dtype: str | None = None,
        shape: Sequence[int] | None = None,
        nbytes: int | None = None,
        view_of: int | None = None,
        transfer_ns: int | None = None,
        value: bytes | None = None,
    ) -> int: ...
    def add_task(
        self,
        name: str | None,
        operands: Sequence[int],
        detail: Detail,
        *,
        results: Sequence[int] = ...,
        sizes: Sequence[int | None] = ...,
        costs: Sequence[Cost] = ...,
    ) -> int: ...
    def apply(
        self,
        kind: str,
        op: str,
        operands: Sequence[int],
        axes: Sequence[int],
        name: str | None,
        result: int | None,
    ) -> int: ...
    def with_shapes(self, shapes: Sequence[tuple[int, Sequence[int]]]) -> Graph: ...
    def sources(self) -> list[Source]: ...
    def order(self) -> list[int]: ...
    def predecessors(self) -> list[list[int]]: ...
    def node_flops(self, index: int) -> int | None: ...
    def add_dependencies(self, before: Sequence[int], after: Sequence[int]) -> None: ...
    def add_outputs(self, outputs: Sequence[int]) -> None: ...
    def set_setting(self, setting: Setting) -> None: ...
    def set_execution(self, execution: Execution) -> None: ...
    def setting(self) -> dict[str, Any]: ...
    def num_nodes(self) -> int: ...
    def num_tensors(self) -> int: ...
    def weight_bytes(self) -> int: ...
    def flops(self) -> int: ...
    def fingerprint(self) -> str: ...
    def dimensions(self) -> str: ...
    def inputs(self) -> list[int]: ...
    def outputs(self) -> list[int]: ...
    def tensor(self, index: int) -> TensorInfo: ...
    def node(self, index: int) -> NodeInfo: ...
    def find(self, name: str) -> tuple[list[int], list[int]]: ...
    def unknown(self) -> list[str]: ...
    def is_imported(self) -> bool: ...
    def has_quantized_kernels(self) -> bool: ...
    def uncounted(self) -> list[str]: ...
    def caveats(self) -> list[tuple[str, str]]: ...
    def count_transfers(self, assignment: _Ints, inputs: dict[int, int]) -> int: ...

@final
class TensorInfo:
    name: Final[str]
    kind: Final[str]
    dtype: Final[str | None]
    shape: Final[list[int] | None]
    nbytes: Final[int | None]
    producer: Final[int | None]

@final
class NodeInfo:
    name: Final[str]
    operator: Final[str]
    module: Final[str | None]
    operands: Final[list[int]]
    results: Final[list[int]]
    members: Final[list[int]]
    spec: Final[str | None]

@final
class Source:
    index: Final[int]
    is_used: Final[bool]
    value: Final[bytes | None]

@final
class Module:
    name: Final[str]
    cost: Final[int]
    nodes: Final[int]

@final
class Fused:
    graph: Final[Graph]
    ops_fused: Final[int]
    fusion_groups: Final[int]
    estimated_speedup: Final[float | None]

@final
class Instruction:
    kind: Final[str]
    op: Final[str]
    axes: Final[list[int]]
    operands: Final[list[int]]
    result: Final[int]
    dtype: Final[str | None]
    shape: Final[list[int] | None]

@final
class Frugal:
    order: Final[_Ints]
    peak_bytes: Final[int]
    lower_bound: Final[int]

@final
class Arena:
    offsets: Final[_Ints]
    arena_bytes: Final[int]
    lower_bound: Final[int]

@final
class Choices:
    groups: Final[_Ints]
    allowed: Final[_Ints]
    sets: Final[list[list[int]]]

@final
class Usage:
    busy_ns: Final[_Ints]
    load_ns: Final[_Ints]
    resident_bytes: Final[_Ints]
    peak_bytes: Final[_Ints]

@final
class Transfers:
    tensors: Final[_Ints]
    sources: Final[_Ints]
    destinations: Final[_Ints]
    nbytes: Final[_Ints]
    start_ns: Final[_Ints]
    time_ns: Final[_Ints]

@final
class Bottleneck:
    critical_path: Final[_Ints]
    device: Final[int]
    with_faster_device_ns: Final[int]
    link: Final[tuple[int, int] | None]
    with_faster_link_ns: Final[int | None]
    network: Final[NetworkLoad | None]

@final
class NetworkLoad:
    kind: Final[str]
    number: Final[int]
    load_ns: Final[int]
    with_faster_links_ns: Final[int]

@final
class Claims:
    lower_bound: Final[int]
    stopped: Final[str]
    fits: Final[bool]
    contiguous: Final[bool]
    load_cap_ns: Final[int | None]
    absorbed: Final[int]
    def __new__(
        cls,
        lower_bound: int,
        stopped: str,
        fits: bool,
        contiguous: bool,
        load_cap_ns: int | None,
        absorbed: int,
    ) -> Self: ...

@final
class Liveness:
    peak_bytes: Final[int]
    total_bytes: Final[int]
    weight_bytes: Final[int]
    input_bytes: Final[int]
    order: Final[_Ints]
    live_bytes: Final[_Ints]
    nbytes: Final[_Ints]
    first_step: Final[_Ints]
    last_step: Final[_Ints]
    def __new__(cls, graph: Graph, order: _Ints | None) -> Self: ...

@final
class Cluster:
    def __new__(
        cls, devices: Sequence[DeviceSpec], links: Sequence[Link], link_of: _Ints
    ) -> Self: ...
    def collective_ns(self, kind: str, count: int, nbytes: int) -> int: ...
    @staticmethod
    def dtype(name: str) -> str: ...

@final
class Constraints:
    def __new__(
        cls,
        cluster: Cluster,
        pins: Sequence[tuple[int | str, Sequence[int]]],
        groups: Sequence[Sequence[int | str]],
        pairs: _Ints,
        max_stages: int | None,
    ) -> Self: ...

@final
class Timing:
    def __new__(cls, graph: Graph, cluster: Cluster | None) -> Self: ...
    def critical_path_cost(self) -> int: ...
    def order(self) -> _Ints: ...
    def level(self) -> _Ints: ...
    def level_widths(self) -> _Ints: ...
    def cost(self) -> _Ints: ...
    def asap(self) -> _Ints: ...
    def alap(self) -> _Ints: ...
    def critical_path(self) -> _Ints: ...

@final
class Accuracy:
    source: Final[str]
    error: Final[float]

@final
class SingleDeviceBaseline:
    period_ns: Final[int | None]
    beside_replicas_ns: Final[int | None]
    time_ns: Final[int | None]
    error: Final[float]
    is_known: Final[bool]

def batches_in_flight(devices: int) -> int: ...

@final
class Job:
    def __new__(
        cls,
        graph: Graph,
        cluster: Cluster,
        constraints: Constraints,
        runtime: str,
    ) -> Self: ...
    def resolve(self) -> Choices: ...
    def plan(
        self, strategy: str | _Ints, options: Options, progress: Callable[[str], object] | None
    ) -> Plan: ...
    def evaluate(
        self,
        assignment: _Ints,
        order: _Ints | None,
        objective: str,
        sharding: str | None = None,
        replicas: Sequence[Sequence[int]] = ...,
    ) -> Plan: ...
    def layout_terms(self) -> tuple[list[int], list[LayoutTerm]]: ...

@final
class LayoutTerm:
    variables: list[int]
    costs: list[float]

@final
class Layout:
    is_partial: bool
    axis: int | None
    outer: int
    ends: list[int]
    def __new__(cls) -> Self: ...
    def __eq__(self, other: object, /) -> bool: ...
    __hash__: ClassVar[None]  # type: ignore[assignment]

@final
class Division:
    node: int
    factor: str
    shares: list[int]
    is_major: bool

@final
class Exchange:
    kind: str
    tensor: int
    stage: int
    nbytes: int
    start_ns: int
    time_ns: int

@final
class Plan:
    def check(self) -> None: ...
    def claims(self) -> Claims: ...
    def claiming(self, claims: Claims) -> Plan: ...
    def objective(self) -> str: ...
    def value(self) -> int: ...
    def latency_ns(self) -> int: ...
    def period_ns(self) -> int: ...
    def transfer_bytes(self) -> int: ...
    def volume_unit(self) -> str: ...
    def is_within_memory(self) -> bool: ...
    def is_measured(self) -> list[bool]: ...
    def accuracy(self) -> Accuracy: ...
    def alone(self) -> list[SingleDeviceBaseline]: ...
    def stages(self) -> list[tuple[list[int], _Ints]]: ...
    def sharding(self) -> str | None: ...
    def has_best_layouts(self) -> bool | None: ...
    def layouts(self, stage: int, node: int) -> list[Layout]: ...
    def held(self, stage: int, tensor: int) -> Layout: ...
    def divisions(self) -> list[Division]: ...
    def collectives(self) -> list[Exchange]: ...
    def input_homes(self) -> dict[int, int]: ...
    def holders(self) -> dict[int, int]: ...
    def replicas(self) -> list[list[int]]: ...
    def groups(self) -> list[list[list[int]]]: ...
    def assignment(self) -> _Ints: ...
    def order(self) -> _Ints: ...
    def start_ns(self) -> _Ints: ...
    def finish_ns(self) -> _Ints: ...
    def usage(self) -> Usage: ...
    def transfers(self) -> Transfers: ...
    def arenas(self, alignment: int) -> list[tuple[_Ints, Arena]]: ...
    def bottleneck(self) -> Bottleneck: ...
    def memory_curves(self, bins: int) -> list[_Ints]: ...
    def with_copies(self) -> Graph: ...

@final
class Type:
    def __new__(cls, form: str, name: str, parts: Sequence[Type]) -> Self: ...

@final
class Expr:
    def __new__(
        cls,
        form: str,
        parts: Sequence[Expr],
        *,
        name: str = "",
        declared: Type | None = None,
        devices: Sequence[_Fields] = ...,
        flags: tuple[bool, bool] = ...,
        index: int = 0,
    ) -> Self: ...
    def identity(self) -> int: ...
    def parts(self) -> list[Expr]: ...
    def form(self) -> str: ...
    def name(self) -> str | None: ...

@final
class Config:
    def __new__(
        cls,
        targets: Sequence[tuple[str, str]] | None,
        host: _Fields | None,
        default: _Fields | None,
    ) -> Self: ...
    def host(self) -> _Fields: ...
    def default(self) -> _Fields: ...
    def canonical(self, of: _Fields) -> _Fields: ...

@final
class DeviceDomains:
    def __new__(cls, config: Config) -> Self: ...
    def make(self, shape: Type, on: _Fields) -> int: ...
    def lookup(self, domain: int) -> int: ...
    def parts(self, domain: int) -> list[int]: ...
    def result_device(self, domain: int) -> _Fields: ...
    def unify(self, a: int, b: int) -> bool: ...
    def collapse(self, value: int, domain: int) -> bool: ...
    def set_default(self, domain: int, to: _Fields, result_first: bool) -> None: ...
    def format(self, domain: int) -> str: ...

@final
class Planned:
    def __new__(
        cls, module: Sequence[tuple[str, Expr]], config: Config, copy_on_conflict: bool
    ) -> Self: ...
    def module(self) -> list[tuple[str, Expr]]: ...
    def copies(self) -> list[tuple[Expr, _Fields, _Fields]]: ...
    def device_of(self, expr: Expr) -> _Fields | None: ...

# Weights, KV cache and activations.
_MemoryUse = tuple[int, int, int]

@final
class BlockMemory:
    def __new__(
        cls,
        weights: Sequence[int],
        kv_cache: Sequence[Sequence[int]],
        activations: Sequence[Sequence[int]],
        devices: Sequence[int],
        offload: tuple[int, Sequence[int]] | None,
    ) -> Self: ...
    def total(self) -> _MemoryUse: ...
    def fewest_offloaded(self, cluster: Cluster) -> int | None: ...
    def holds(self, cluster: Cluster, devices: Sequence[int], offloaded: int) -> bool: ...
    def fits_in_total(self, cluster: Cluster) -> bool: ...
    def shortfall(self, cluster: Cluster) -> tuple[int, _MemoryUse, int, int | None]: ...

@final
class WorkloadPlan:
    plans: Final[list[Plan]]
    total_ns: Final[float]
    memory: Final[list[_MemoryUse]]
    devices: Final[list[int] | None]

@final
class Scheduler:
    def __new__(
        cls, times: tuple[object, ...], max_sequences: int, token_budget: int, stages: int
    ) -> Self: ...
    def estimate(self, shape: tuple[int, int, int]) -> tuple[float, float]: ...
    def simulate(
        self, shape: tuple[int, int, int], requests: int, spread: float
    ) -> list[tuple[float, float, float, int]]: ...

_Allocation = tuple[int, int, int | None, int | None, bool, int | None]

@final
class MicroBatch:
    def __new__(
        cls,
        blocks: Sequence[tuple[int | None, int, Sequence[tuple[int, int]], Sequence[int]]],
        allocations: Sequence[_Allocation],
    ) -> Self: ...

@final
class Span:
    block: Final[int | None]
    is_backward: Final[bool]
    call: Final[int]
    time_ns: Final[int]
    weights: Final[int]
    activations: Final[int]
    gradients: Final[int]
    optimizer: Final[int]

@final
class TrainingPlan:
    checkpointed: Final[list[int]]
    step_ns: Final[float]
    spans: Final[list[Span]]
    peak: Final[Span]
    peak_bytes: Final[int]
    margin_bytes: Final[int]
    fits: Final[bool]

@final
class Training:
    def __new__(
        cls,
        cluster: Cluster,
        devices: Sequence[int],
        parallelism: str,
        weights: Sequence[tuple[int, int | None, int | None, bool]],
        update: Sequence[_Allocation],
        update_ns: int,
    ) -> Self: ...
    def plan(
        self,
        plain: MicroBatch,
        checkpointed: MicroBatch,
        accumulation: int,
        layers: Sequence[int] | None,
    ) -> TrainingPlan | None: ...

def runtimes() -> list[str]: ...
def runtime_for(graph: Graph, cluster: Cluster, name: str | None) -> str: ...
def place_workload(
    phases: Sequence[tuple[Job, float, Sequence[int]]], memory: BlockMemory, offloaded: int
) -> WorkloadPlan | None: ...
def shard_workload(
    phases: Sequence[tuple[Job, float, Sequence[int]]],
    groups: Sequence[Sequence[int]],
    cuts: dict[str, int],
) -> WorkloadPlan | None: ...
