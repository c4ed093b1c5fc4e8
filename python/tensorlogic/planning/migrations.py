"""What must change in a plan file of an earlier cost model, so that today's can score it."""

from fnmatch import fnmatchcase

from tensorlogic.constraints import Target
from tensorlogic.devices import released
from tensorlogic.graph import Graph
from tensorlogic.planning.file import PlanFile, StoredConstraints


def migrate_plan(stored: PlanFile, graph: Graph) -> bool:
    """Changes `stored` in place. Returns whether its lower bound can be trusted."""
    if stored.cost_model == 1:
        stored.devices = released.corrected(stored.devices)
        _drop_unused_inputs(stored.constraints, graph)
        return False
    # The bounds of cost model 2 covered only the plans that keep quantized kernels whole.
    return stored.cost_model > 2 or not graph._native.has_quantized_kernels()


def _drop_unused_inputs(constraints: StoredConstraints, graph: Graph) -> None:
    """Cost model 1 let a placement ignore an input that nothing reads, and the groups it joins."""
    unused = [graph.tensor(s.index).name for s in graph._native.sources() if not s.is_used]

    def is_used(target: Target) -> bool:
        return not any(target == name or fnmatchcase(name, str(target)) for name in unused)

    constraints.pins = [pin for pin in constraints.pins if is_used(pin[0])]
    groups = ([*filter(is_used, group)] for group in constraints.together)
    constraints.together = [group for group in groups if group]
