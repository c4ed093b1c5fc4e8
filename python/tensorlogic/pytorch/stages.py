"""`split`: a module of stages that is called like the original."""

import inspect
import warnings
from typing import Any, Self

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_unflatten

from tensorlogic.devices import Cluster, Device, Devices
from tensorlogic.errors import GraphError, ShapeError
from tensorlogic.importers.torch.convert import Converter, identity
from tensorlogic.planning import PlacementStrategy, Plan, plan
from tensorlogic.pytorch.stage import Name, Stage
from tensorlogic.pytorch.tracing import Args, Kwargs, as_tuple, export


def split(
    model: torch.nn.Module,
    args: Args,
    kwargs: Kwargs = None,
    *,
    devices: Devices = "local",
    strategy: PlacementStrategy | str = "throughput",
) -> "SplitModule":
    """Cuts the model at any operation, and moves each stage's weights to its device.

    The result takes inputs of the example's shapes. A stage for a GPU that this machine lacks stays
    on the CPU, with a warning.
    """
    cluster = Cluster(devices)
    # Without mutation, a tensor can be copied at a cut and its views need not follow.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = export(model, args, kwargs).run_decompositions({})
    traced = Converter(program)
    best = plan(traced.graph, cluster, strategy)
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    stages = _cut(program, traced, best)
    return SplitModule(program, best, stages, names, as_tuple(args), kwargs, model.training)


def _torch_device(device: Device) -> torch.device:
    if device.type == "gpu" and device.id < torch.cuda.device_count():
        return torch.device("cuda", device.id)
    if device.type != "cpu":
        warnings.warn(
            f"This machine has no {device}, so its stage stays on the CPU.", RuntimeWarning, 4
        )
    return torch.device("cpu")


def _stored(program: ExportedProgram) -> dict[Node, Any]:
    """The weights, constants and bodies, by the node that names them."""
    values = {**program.constants, **program.state_dict}
    specs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    stored: dict[Node, Any] = {
        n: values[s.target] for n, s in specs if s.kind != InputKind.USER_INPUT and s.target
    }
    if any(value.is_meta for value in stored.values()):
        raise GraphError(
            "split needs real weights. For a meta model, use device_map or split_spec."
        )
    bodies = program.graph.find_nodes(op="get_attr")
    return stored | {node: getattr(program.graph_module, node.target) for node in bodies}


def _cut(program: ExportedProgram, traced: Converter, best: Plan) -> list[Stage]:
    stored, final = _stored(program), program.graph.output_node()
    needed = {final}
    for node in reversed(program.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    order = [node for node in program.graph.nodes if node in needed and node.op == "call_function"]

    # Views of weights are in no stage, and are copied. Numbers and items stay with their source.
    planned = best.stages()
    numbers = {traced.sources[node]: at for at, stage in enumerate(planned) for node in stage.nodes}
    kinds = {node: traced.graph.node(at).outputs[0].kind for at, node in enumerate(traced.sources)}
    stage_of = dict[Node, int]()
    for node in order:
        sources = [stage_of[read] for read in node.all_input_nodes if read in stage_of]
        if (kinds[node] == "activation" if node in kinds else sources) or final in node.users:
            stage_of[node] = max([numbers.get(node, 0), *sources])
    homes = {d: _torch_device(d) for d in dict.fromkeys(stage.devices[0] for stage in planned)}

    stages, moved = list[Stage](), dict[Any, Any]()
    wanted, sent = dict.fromkeys(final.all_input_nodes), set[Node]()
    for at in reversed(range(len(planned))):
        own, home = (
            [node for node in order if stage_of.get(node) == at],
            homes[planned[at].devices[0]],
        )
        reads, inside = [read for node in own for read in node.all_input_nodes], set(own)
        reads += [node for node in wanted if node in stored and not stages]
        held, inputs = {}, dict[Node, None]()
        for read in (read for read in reads if read not in inside):
            if read in stored:
                held[read.name] = _moved(stored[read], home, moved)
            elif read.op == "placeholder" or read in stage_of:
                inputs[read] = None
            else:
                inside.add(read)
                reads += read.all_input_nodes
        outputs = {
            n.name: n in sent
            for n in wanted
            if (n in stage_of and n in inside) or (n.name in held and not stages)
        }
        nodes = [node for node in order if node in inside]
        stages.append(Stage(nodes, [node.name for node in inputs], outputs, held, home))
        wanted |= inputs
        sent.update(inputs)
    return stages[::-1]


def _moved(value: Any, device: torch.device, moved: dict[Any, Any]) -> Any:
    """Tied weights stay tied on each device."""
    if not isinstance(value, torch.Tensor):
        return value
    if (key := (identity(value), device)) not in moved:
        copy = value.detach().to(device)
        is_parameter = isinstance(value, torch.nn.Parameter)
        moved[key] = torch.nn.Parameter(copy, value.requires_grad) if is_parameter else copy.clone()
    return moved[key]


class SplitModule(torch.nn.Module):
    """Runs its `stages` in turn. `plan` is what was predicted for them."""

    def __init__(
        self,
        program: ExportedProgram,
        plan: Plan,
        stages: list[Stage],
        positional: list[str],
        args: tuple[Any, ...],
        kwargs: Kwargs,
        training: bool,
    ) -> None:
        super().__init__()
        self.training = training
        self.stages, self.plan, self._positional = torch.nn.ModuleList(stages), plan, positional
        example = self._by_name(args, dict(kwargs or {}))
        self._keys, self._example = list(example), [*map(_form, tree_leaves([*example.values()]))]
        signature = program.graph_signature
        self._inputs = [s.arg.name for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        placeholders = {
            spec.target or spec.arg.name: spec.arg.name for spec in signature.input_specs
        }
        self._outputs, self._updates, self._structure = [], {}, program.call_spec.out_spec
        for spec, value in zip(
            signature.output_specs, program.graph.output_node().args[0], strict=True
        ):
            if spec.kind == OutputKind.USER_OUTPUT:
                self._outputs.append(Name(value.name) if isinstance(value, Node) else value)
            elif spec.target in placeholders:
                self._updates[placeholders[spec.target]] = value.name

    def train(self, mode: bool = True) -> Self:
        """The mode is part of the trace, so it cannot change."""
        if mode != self.training:
            call = "train" if mode else "eval"
            warnings.warn(
                f"{call}() has no effect on stages, whose dropout and batch norm stay as traced. "
                f"Call {call}() on the model, and then split it.",
                stacklevel=2,
            )
        return self

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        keys = [*self._positional, *range(len(args))]
        return dict(zip(keys, args, strict=False)) | kwargs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self._by_name(args, kwargs)
        if given.keys() != set(self._keys):
            raise GraphError(f"The model was split for the arguments {self._keys}, not {[*given]}.")
        leaves = tree_leaves([given[key] for key in self._keys])
        if (forms := [*map(_form, leaves)]) != self._example:
            raise ShapeError(
                f"The model was split for {self._example}, not {forms}. Split it again."
            )
        values = dict(zip(self._inputs, leaves, strict=True))
        stages: list[Any] = list(self.stages)
        last = {name: stage for stage in stages for name in stage.inputs}
        kept = {*self._updates, *self._updates.values(), *self._outputs}
        for stage in stages:
            values.update(
                zip(stage.outputs, stage(*(values[name] for name in stage.inputs)), strict=True)
            )
            for name in (n for n in stage.inputs if last[n] is stage and n not in kept):
                del values[name]
        with torch.no_grad():
            for name, new in self._updates.items():
                copies = [values.get(name), *(getattr(stage, name, None) for stage in stages)]
                for old in (copy for copy in copies if isinstance(copy, torch.Tensor)):
                    old.copy_(values[new])
        results = [
            values[output] if isinstance(output, Name) else output for output in self._outputs
        ]
        return tree_unflatten(results, self._structure)


def _form(leaf: Any) -> Any:
    """What the trace depends on."""
    return (tuple(leaf.shape), leaf.dtype) if hasattr(leaf, "shape") else leaf
