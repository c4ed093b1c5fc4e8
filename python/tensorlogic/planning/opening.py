"""Opening a plan file: its decisions stand, and every figure is worked out afresh.

A plan that was valid under the cost model that made it is never refused. One for another model or
other dimensions is, and so is one that was edited.
"""

import warnings
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec
import numpy as np

from tensorlogic import _core
from tensorlogic._files import StrPath
from tensorlogic._job import Job, Numbering
from tensorlogic._numbers import IntArray
from tensorlogic.constraints import Constraints, Target
from tensorlogic.devices import Cluster, naming, released
from tensorlogic.errors import FormatError, InvalidPlanError
from tensorlogic.graph import Graph, require_graph
from tensorlogic.planning.file import PlanFile, checksum, parse


class Opened(NamedTuple):
    job: Job
    native: _core.Plan
    strategy: str
    shard: bool


def open_plan(text: str, graph: Graph, path: StrPath) -> Opened:
    stored = parse(text, path)
    if stored.values != require_graph(graph)._values:
        raise InvalidPlanError(
            f"'{path}' is for other fixed inputs. Load the model with values={stored.values}."
        )
    if stored.fingerprint != graph._native.fingerprint():
        raise InvalidPlanError(f"'{path}' is a plan for another model. Plan this one again.")
    if stored.cost_model > _core.COST_MODEL:
        raise FormatError(
            f"'{path}' was made by cost model {stored.cost_model}, and this release knows those up "
            f"to {_core.COST_MODEL}. Open it with the release that wrote it, or a later one."
        )
    naming.warn_of_cards(stored.devices)
    graph = graph._measured(stored.measured_ns, stored.noise, stored.kept_bytes)
    if stored.cost_model == _core.COST_MODEL:
        return _as_stated(stored, graph, path, first_revision=False)
    if stored.checksum is None:
        stored = (
            stored if _is_beyond_checking(stored, graph) else _first_revision(stored, graph, path)
        )
        stored.devices = released.corrected(stored.devices)
    elif stored.checksum != checksum(text):
        raise InvalidPlanError(f"'{path}' has been edited since it was written. Plan it again.")
    elif stored.dimensions != graph._native.dimensions():
        raise InvalidPlanError(f"'{path}' is for other sizes or costs. {_way_out(stored)}.")
    return _corrected(stored, graph, path)


def _as_stated(stored: PlanFile, graph: Graph, path: StrPath, first_revision: bool) -> Opened:
    """The plan, whose figures and claims must all hold."""
    job, native = _evaluate(stored, graph, path, first_revision)
    if changes := _changes(stored, native):
        raise InvalidPlanError(
            f"The figures in '{path}' do not hold for this graph, which changes {changes}. "
            f"{_way_out(stored)}."
        )
    return Opened(job, native.claiming(_claims(stored)), stored.strategy, stored.shard)


def _is_beyond_checking(stored: PlanFile, graph: Graph) -> bool:
    """Whether the importer now finds other sizes for the same call, so no old figure can hold."""
    is_same_call = stored.dims == dict(graph._setting.dims)
    has_same_shapes = all(stored.shapes.get(name) == shape for name, shape in graph._setting.shapes)
    return graph._has_corrections and is_same_call and has_same_shapes


def _first_revision(stored: PlanFile, graph: Graph, path: StrPath) -> PlanFile:
    """Checks a file that has no checksum by the rules that made it, and gives what it holds."""
    try:
        _as_stated(stored, graph, path, first_revision=True)
    except InvalidPlanError:
        # Those rules let a placement ignore an input that nothing uses, and so the groups it joins.
        unused = [graph.tensor(s.index).name for s in graph._native.sources() if not s.is_used]

        def is_used(target: Target) -> bool:
            return not any(target == name or fnmatchcase(name, str(target)) for name in unused)

        rules = stored.constraints
        rules.pins = [pin for pin in rules.pins if is_used(pin[0])]
        rules.together = [kept for group in rules.together if (kept := [*filter(is_used, group)])]
        _as_stated(stored, graph, path, first_revision=True)
    return stored


def _corrected(stored: PlanFile, graph: Graph, path: StrPath) -> Opened:
    """The plan under today's cost model. Its claims stand only while its figures do."""
    job, native = _evaluate(stored, graph, path, first_revision=False)
    claims = _claims(stored)
    if changes := _changes(stored, native):
        lost = " It no longer fits." if claims.fits and not native.is_within_memory() else ""
        warnings.warn(
            f"'{path}' was made by an earlier cost model. Corrections have changed "
            f"{changes}.{lost} Planning again may give a better plan.",
            RuntimeWarning,
            stacklevel=4,
        )
        afresh, cap = native.claims(), claims.load_cap_ns
        claims = _core.Claims(
            lower_bound=afresh.lower_bound,
            stopped=afresh.stopped,
            fits=native.is_within_memory(),
            contiguous=claims.contiguous,
            load_cap_ns=cap if cap is not None and native.usage().busy_ns.max() <= cap else None,
            absorbed=claims.absorbed,
        )
    return Opened(job, native.claiming(claims), stored.strategy, stored.shard)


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
        stopped=_core.Stop.parse(stored.stopped or implied),
        fits=stored.fits is not False,
        contiguous=stored.contiguous,
        load_cap_ns=stored.load_cap_ns,
        absorbed=stored.absorbed,
    )


def _way_out(stored: PlanFile) -> str:
    if stored.shapes:
        return f"Load the model with dims={stored.dims} and the same shapes or profile"
    return f"Load the model with dims={stored.dims}" if stored.dims else "Plan it again"


def _evaluate(
    stored: PlanFile, graph: Graph, path: StrPath, first_revision: bool
) -> tuple[Job, _core.Plan]:
    try:
        cluster = Cluster._of(stored.devices)
    except (ValueError, OverflowError) as error:
        raise FormatError(f"'{path}' has devices that are not valid: {error}.") from error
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
        first_revision=first_revision,
    )
    objective = _core.Objective.parse(stored.objective)
    if stored.sharding is None:
        native = job.native.evaluate(assignment, order, objective)
        return job, native.replicating(stored.replicas) if stored.replicas else native
    native = job.native.evaluate_sharding(msgspec.json.encode(stored.sharding).decode(), objective)
    if not all(map(np.array_equal, (assignment, order), (native.assignment(), native.order()))):
        raise InvalidPlanError(f"The assignment and order in '{path}' are not those of its groups.")
    return job, native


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
