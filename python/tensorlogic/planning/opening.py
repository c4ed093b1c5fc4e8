"""Opening a plan file: its decisions stand, and every figure is worked out afresh.

A plan that was valid under the cost model that made it is never refused. One for another model or
other dimensions is, and so is one that was edited. The checker cannot verify a lower bound, so the
stored one is kept only if the checksum vouches for it and no figure has changed.
"""

import warnings

import msgspec
import numpy as np

from tensorlogic import _core
from tensorlogic._files import StrPath
from tensorlogic._job import Job, Numbering
from tensorlogic._numbers import IntArray
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster
from tensorlogic.errors import DoesNotFitError, FormatError, InvalidPlanError
from tensorlogic.formats.migrations import migrate_plan
from tensorlogic.formats.plan import PlanFile, checksum, parse
from tensorlogic.graph import Graph, require_graph
from tensorlogic.planning.options import Options


def open_plan(text: str, graph: Graph, path: StrPath) -> tuple[Job, _core.Plan, str, bool]:
    """The arguments of `Plan`."""
    stored = parse(text, path)
    _require_unedited(stored, text, path)
    _require_same_model(stored, require_graph(graph), path)
    graph = graph._measured(stored.measurements())
    # Migrating reads the devices, so they must be valid first.
    _cluster(stored, path)
    is_bound_trusted = migrate_plan(stored, graph)
    job, native = _evaluate(stored, graph, path)
    claims, changes = _claims(stored), _changes(stored, native)
    if changes and stored.cost_model == _core.COST_MODEL:
        raise InvalidPlanError(
            f"The figures in '{path}' do not hold for this graph, which changes {changes}. "
            f"{_reload_hint(stored)}."
        )
    if changes or not is_bound_trusted:
        bound = native.claims().lower_bound
        if not changes and bound < stored.lower_bound:
            bound = max(bound, _searched_bound(stored, job))
        claims = _updated_claims(claims, native, bound)
        _warn_of_changes(stored, claims, changes, path)
    return job, native.claiming(claims), stored.strategy, stored.shard


def _require_unedited(stored: PlanFile, text: str, path: StrPath) -> None:
    if stored.cost_model > _core.COST_MODEL:
        raise FormatError(
            f"'{path}' was made by cost model {stored.cost_model}, and this release knows those up "
            f"to {_core.COST_MODEL}. Open it with the release that wrote it, or a later one."
        )
    has_checksum = stored.checksum is not None or stored.cost_model > 1
    if has_checksum and stored.checksum != checksum(text):
        raise InvalidPlanError(
            f"'{path}' has been edited since it was written. Plan again, or score your own "
            "placement with evaluate."
        )


def _require_same_model(stored: PlanFile, graph: Graph, path: StrPath) -> None:
    if stored.values != graph._values:
        raise InvalidPlanError(
            f"'{path}' is for other fixed inputs. Load the model with values={stored.values}."
        )
    if stored.fingerprint != graph._native.fingerprint():
        raise InvalidPlanError(f"'{path}' is a plan for another model. Plan this one again.")
    setting = graph._setting
    same_dims = all(stored.dims.get(name, size) == size for name, size in setting.dims)
    same_shapes = all(stored.shapes.get(name, shape) == shape for name, shape in setting.shapes)
    has_same_sizes = same_dims and same_shapes
    if has_same_sizes and stored.dimensions is not None:
        # The hash covers `dims`, but the same sizes may have been given as shapes or by a profile.
        as_planned = graph._native.copy()
        as_planned.set_setting(setting._replace(dims=[*stored.dims.items()]))
        has_same_sizes = stored.dimensions == as_planned.dimensions()
    if not has_same_sizes:
        raise InvalidPlanError(f"'{path}' is for other sizes or costs. {_reload_hint(stored)}.")


def _searched_bound(stored: PlanFile, job: Job) -> int:
    """What a new search proves. That of `min-transfer` would be for another cap on load."""
    if stored.objective == "min-transfer" or stored.fits is False:
        return 0
    options = Options(stored.contiguous, shard=stored.shard, replicate=bool(stored.replicas))
    try:
        fresh = job.native.plan(stored.objective.lower(), options, None)
    except DoesNotFitError:
        return 0
    return fresh.claims().lower_bound


def _updated_claims(stored: _core.Claims, native: _core.Plan, lower_bound: int) -> _core.Claims:
    """The stored promises that still hold, with a new bound."""
    cap = stored.load_cap_ns
    return _core.Claims(
        lower_bound=lower_bound,
        stopped="proved" if lower_bound == native.value() else "stalled",
        fits=native.is_within_memory(),
        contiguous=stored.contiguous,
        load_cap_ns=cap if cap is not None and native.usage().busy_ns.max() <= cap else None,
        absorbed=stored.absorbed,
    )


def _warn_of_changes(stored: PlanFile, claims: _core.Claims, changes: str, path: StrPath) -> None:
    if changes:
        lost = " It no longer fits." if stored.fits is not False and not claims.fits else ""
        message = f"Under today's cost model, '{path}' changes {changes}.{lost}"
    elif claims.lower_bound < stored.lower_bound:
        message = (
            f"The lower bound in '{path}' cannot be verified, so {claims.lower_bound} takes the "
            f"place of {stored.lower_bound}."
        )
    else:
        return
    warnings.warn(f"{message} Planning again may give a better plan.", RuntimeWarning, 4)


def _changes(stored: PlanFile, native: _core.Plan) -> str:
    figures = {
        "value": (stored.value, native.value()),
        "latency_ns": (stored.latency_ns, native.latency_ns()),
        "period_ns": (stored.period_ns, native.period_ns()),
        "peak_bytes": (stored.peak_bytes, native.usage().peak_bytes.tolist()),
    }
    return ", ".join(
        f"{key} from {old} to {new}" for key, (old, new) in figures.items() if old != new
    )


def _claims(stored: PlanFile) -> _core.Claims:
    implied = "proved" if stored.value == stored.lower_bound else "budget"
    return _core.Claims(
        lower_bound=stored.lower_bound,
        stopped=stored.stopped or implied,
        fits=stored.fits is not False,
        contiguous=stored.contiguous,
        load_cap_ns=stored.load_cap_ns,
        absorbed=stored.absorbed,
    )


def _reload_hint(stored: PlanFile) -> str:
    if stored.shapes:
        return f"Load the model with dims={stored.dims} and the same shapes or profile"
    return f"Load the model with dims={stored.dims}" if stored.dims else "Plan it again"


def _cluster(stored: PlanFile, path: StrPath) -> Cluster:
    try:
        return Cluster._of(stored.devices)
    except (ValueError, OverflowError) as error:
        raise FormatError(f"'{path}' has devices that are not valid: {error}.") from error


def _evaluate(stored: PlanFile, graph: Graph, path: StrPath) -> tuple[Job, _core.Plan]:
    cluster = _cluster(stored, path)
    constraints = Constraints(pins=stored.constraints.pins, together=stored.constraints.together)
    constraints._pairs = np.array(stored.constraints.pairs, np.int64).reshape(-1, 2)

    assignment, order = np.array(stored.assignment, np.int64), np.array(stored.order, np.int64)
    groups = _core.fusion_groups(graph._native)
    if groups and groups != stored.fusion_groups:
        raise InvalidPlanError(f"'{path}' is for another fusion. Load it with the unfused graph.")
    fused = None
    if stored.fusion_groups:
        fused = Graph._wrap(_core.regroup(graph._native, stored.fusion_groups))
        assignment, order = _collapse(Numbering(fused), assignment, order, path)
    constraints = constraints._renumbered(Numbering(graph).holders)
    job = Job(
        graph,
        cluster,
        constraints,
        None if groups else fused,
        runtime=stored.runtime,
        max_stages=stored.constraints.max_stages,
    )
    sharding = None if stored.sharding is None else msgspec.json.encode(stored.sharding).decode()
    return job, job.native.evaluate(assignment, order, stored.objective, sharding, stored.replicas)


def _collapse(
    numbering: Numbering, assignment: IntArray, order: IntArray, path: StrPath
) -> tuple[IntArray, IntArray]:
    """The devices and the order of the fused nodes."""
    nodes = np.arange(len(numbering.holders))
    if len(assignment) == len(nodes) and np.array_equal(np.sort(order), nodes):
        devices = assignment[numbering.roots]
        if np.array_equal(devices[numbering.holders], assignment):
            return devices, numbering.holders[order[np.isin(order, numbering.roots)]]
    raise InvalidPlanError(f"'{path}' must place and order every node, and split no fused group.")
