"""The plan file. It stores the decisions, and the figures that its cost model gave them."""

import hashlib
from typing import Annotated, Any

import msgspec

from tensorlogic import _core, _files
from tensorlogic._job import Job, Numbering
from tensorlogic._numbers import Amount, Contention
from tensorlogic._records import Measurements
from tensorlogic.devices.device import Hardware

FORMAT, VERSION = "tensorlogic-plan", 1


class StoredConstraints(msgspec.Struct, omit_defaults=True):
    pins: list[tuple[int | str, list[str]]]
    together: list[list[int | str]]
    pairs: list[Annotated[list[Amount], msgspec.Meta(min_length=2, max_length=2)]]
    max_stages: Annotated[int, msgspec.Meta(ge=1)] | None = None


class PlanFile(msgspec.Struct, omit_defaults=True):
    format: str
    version: int
    fingerprint: str
    dims: dict[str, Amount]
    shapes: dict[str, list[Amount]]
    strategy: str
    objective: str
    value: Amount
    lower_bound: Amount
    latency_ns: int
    period_ns: int
    transfer_bytes: int
    peak_bytes: list[int]
    fits: bool | None
    contiguous: bool
    load_cap_ns: Amount | None
    absorbed: Amount
    devices: Hardware
    constraints: StoredConstraints
    measured_ns: dict[str, list[Amount]]
    fusion_groups: list[list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]]
    assignment: list[Amount]
    order: list[Amount]
    stopped: str | None = None
    runtime: str = "dataflow"
    noise: dict[str, Annotated[float, msgspec.Meta(ge=0)]] = {}
    time_source: str = "given"
    time_error: float = 0.0
    # Whether sharding was allowed, and if it was chosen, the groups and their layouts.
    shard: bool = False
    sharding: dict[str, Any] | None = None
    replicas: list[list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]] = []
    kept_bytes: dict[str, list[Amount]] = {}
    arena_factors: dict[str, Annotated[float, msgspec.Meta(ge=1)]] = {}
    contention: dict[str, Contention] = {}
    values: dict[str, Any] = {}
    cost_model: Annotated[int, msgspec.Meta(ge=1)] = 1
    # Hashes that show a file to be for other sizes, or edited. Cost model 1 wrote neither.
    dimensions: str | None = None
    checksum: str | None = None
    # What the command's summary says beyond the keys above. It is not read back.
    summary: dict[str, Any] | None = None

    def measurements(self) -> Measurements:
        return Measurements(
            self.measured_ns, self.noise, self.kept_bytes, self.arena_factors, self.contention
        )


def checksum(text: str | bytes) -> str:
    """Of the keys and values as they were written, whatever their order and spacing."""
    contents = msgspec.json.decode(text)
    contents.pop("checksum", None)
    return hashlib.sha256(msgspec.json.encode(contents, order="sorted")).hexdigest()[:32]


def encode(
    job: Job,
    plan: _core.Plan,
    strategy: str,
    shard: bool,
    fits: bool | None,
    summary: dict[str, Any] | None,
) -> bytes:
    """Nodes are numbered as they were before any fusion."""
    claims, accuracy, setting = plan.claims(), plan.accuracy(), job.graph._setting
    graph, numbering = job.placed._native, Numbering(job.placed)
    constraints = job.constraints._renumbered(Numbering(job.graph).roots)
    stored = PlanFile(
        format=FORMAT,
        version=VERSION,
        cost_model=_core.COST_MODEL,
        fingerprint=graph.fingerprint(),
        dimensions=graph.dimensions(),
        dims=dict(setting.dims),
        shapes=dict(setting.shapes),
        measured_ns=dict(setting.measured),
        noise=dict(setting.noise),
        runtime=job.runtime,
        replicas=plan.replicas(),
        kept_bytes=dict(setting.kept),
        arena_factors=dict(setting.arena_factors),
        contention=dict(setting.contention),
        values=job.graph._values,
        shard=shard,
        sharding=msgspec.json.decode(plan.sharding() or "null"),
        time_source=accuracy.source,
        time_error=accuracy.error,
        strategy=strategy,
        objective=plan.objective(),
        value=plan.value(),
        lower_bound=claims.lower_bound,
        stopped=claims.stopped,
        latency_ns=plan.latency_ns(),
        period_ns=plan.period_ns(),
        transfer_bytes=plan.transfer_bytes(),
        peak_bytes=plan.usage().peak_bytes.tolist(),
        fits=fits,
        contiguous=claims.contiguous,
        load_cap_ns=claims.load_cap_ns,
        absorbed=claims.absorbed,
        devices=job.cluster._hardware,
        constraints=StoredConstraints(
            constraints._pins, constraints._groups, constraints._pairs.tolist(), job.max_stages
        ),
        fusion_groups=_core.fusion_groups(graph),
        assignment=plan.assignment()[numbering.holders].tolist(),
        order=numbering.unfused_order(plan.order()).tolist(),
        summary=summary,
    )
    stored.checksum = checksum(msgspec.json.encode(stored))
    return msgspec.json.encode(stored) + b"\n"


def parse(text: str, path: _files.StrPath) -> PlanFile:
    return _files.decode_ours(text, PlanFile, FORMAT, VERSION, path)
