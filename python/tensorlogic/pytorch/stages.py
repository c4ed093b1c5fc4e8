"""`split`: a module of stages that is called like the original."""

import warnings
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tensorlogic.devices import Cluster, Device, Devices
from tensorlogic.planning import PlacementStrategy, Plan, plan
from tensorlogic.pytorch.calling import Signature, TracedModule, needed_calls, stored_in
from tensorlogic.pytorch.faithful import functional
from tensorlogic.pytorch.importer.convert import Converter, exact_identity
from tensorlogic.pytorch.stage import Stage
from tensorlogic.pytorch.tracing import Args, Kwargs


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
    program, signature = functional(model, args, kwargs)
    traced = Converter(program, tied_by=exact_identity)
    best = plan(traced.graph, cluster, strategy)
    return SplitModule(signature, best, _cut(program, traced, best), model.training)


def _torch_device(device: Device) -> torch.device:
    if device.type == "gpu" and device.id < torch.cuda.device_count():
        return torch.device("cuda", device.id)
    if device.type != "cpu":
        warnings.warn(
            f"This machine has no {device}, so its stage stays on the CPU.", RuntimeWarning, 4
        )
    return torch.device("cpu")


def _cut(program: ExportedProgram, traced: Converter, best: Plan) -> list[Stage]:
    stored, final = stored_in(program, "split"), program.graph.output_node()
    order = needed_calls(program)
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
    if (key := (exact_identity(value), device)) not in moved:
        copy = value.detach().to(device)
        is_parameter = isinstance(value, torch.nn.Parameter)
        moved[key] = torch.nn.Parameter(copy, value.requires_grad) if is_parameter else copy.clone()
    return moved[key]


class SplitModule(TracedModule):
    """Runs its `stages` in turn. `plan` is what was predicted for them."""

    def __init__(
        self, signature: Signature, plan: Plan, stages: list[Stage], training: bool
    ) -> None:
        super().__init__()
        self.training = training
        self.stages, self.plan, self._signature = torch.nn.ModuleList(stages), plan, signature

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values, updates = self._signature.bind(args, kwargs), self._signature.updates
        stages: list[Any] = list(self.stages)
        last = {name: stage for stage in stages for name in stage.inputs}
        kept = {*updates, *updates.values(), *self._signature.outputs}
        for stage in stages:
            values.update(
                zip(stage.outputs, stage(*(values[name] for name in stage.inputs)), strict=True)
            )
            for name in (n for n in stage.inputs if last[n] is stage and n not in kept):
                del values[name]
        copies = {
            name: [values.get(name), *(getattr(stage, name, None) for stage in stages)]
            for name in updates
        }
        return self._signature.finish(values, copies)
