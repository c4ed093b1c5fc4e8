"""`shard`, and the module that it gives each rank."""

from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.export import ExportedProgram

from tensorlogic._layouts import take
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster, Device, Devices
from tensorlogic.errors import GraphError, PlacementError, TensorLogicError
from tensorlogic.graph import Graph
from tensorlogic.planning import Plan, plan
from tensorlogic.pytorch.calling import Signature, TracedModule, needed_calls
from tensorlogic.pytorch.faithful import functional, random_draws
from tensorlogic.pytorch.importer.convert import Converter, exact_identity
from tensorlogic.pytorch.sharding.script import Script
from tensorlogic.pytorch.stage import Body
from tensorlogic.pytorch.tracing import Args, Kwargs


def shard(
    model: torch.nn.Module, args: Args, kwargs: Kwargs = None, *, devices: Devices = "local"
) -> "ShardedModule":
    """This rank's part of the model. Call it on every rank of the default process group.

    Rank 0 is the first of `devices`, and so on; `local` means this machine's cards. Every rank must
    have the same weights, and call the result with the same inputs, of the example's shapes.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise PlacementError(
            "shard needs a process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )
    cluster = Cluster(devices)
    positions = _positions(cluster, devices == "local")
    program, signature = functional(model, args, kwargs)
    if draws := random_draws(needed_calls(program)):
        raise GraphError(
            f"The model draws random numbers in '{draws[0].name}', on which ranks would differ. "
            "Call eval(), set any dropout_p to 0, or pass the random numbers as an input."
        )
    traced = Converter(program, tied_by=exact_identity)
    device = _own_device(cluster.devices[positions[dist.get_rank()]])
    with _as_current(device):
        best = _agreed_plan(traced.graph, cluster, positions)
        script = Script(program, traced, best, positions, device)
    return ShardedModule(program, signature, best, script, device, model.training)


def _own_device(planned: Device) -> torch.device:
    """The card that the caller has chosen for this rank, or else the plan's."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    if planned.type == "cpu" or backends.get("cuda") != "nccl" or not torch.cuda.is_available():
        if "cpu" not in backends:
            raise PlacementError(
                f"{planned} would run on the processor, but the process group has only "
                f"{dist.get_backend_config()}. Give cards as the devices, or use the gloo backend."
            )
        return torch.device("cpu")
    if (bound := getattr(dist.group.WORLD, "bound_device_id", None)) is not None:
        return torch.device(bound)
    # Each machine numbers its own cards from 0.
    return torch.device(
        "cuda", torch.cuda.current_device() or planned.id % torch.cuda.device_count()
    )


def _as_current(device: torch.device) -> AbstractContextManager[Any]:
    """NCCL exchanges pickled objects through the current card, so each rank needs its own."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _positions(cluster: Cluster, is_local: bool) -> list[int]:
    """Each rank's place in the cluster."""
    cards = [at for at, device in enumerate(cluster.devices) if device.type != "cpu"]
    positions = cards if is_local and cards else list(range(len(cluster.devices)))
    if len(positions) != (ranks := dist.get_world_size()):
        raise PlacementError(
            f"The number of ranks is {ranks}, but that of devices is {len(positions)}. Start one "
            f"rank for each device, or give other devices, such as '{ranks}xA100-80GB' or "
            f"'{ranks}xcore'."
        )
    return positions


def _agreed_plan(graph: Graph, cluster: Cluster, positions: list[int]) -> Plan:
    """Rank 0 plans for all, as what the ranks find on their machines may differ."""
    traces: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(traces, graph._native.fingerprint())
    if len(set(traces)) > 1:
        raise GraphError(
            "The ranks traced different programs. Give each the same model. If its code loops over "
            "a set, start them all with PYTHONHASHSEED=0."
        )
    box: list[Any] = [None]
    if dist.get_rank() == 0:
        names = [str(cluster.devices[at]) for at in positions]
        pins = Constraints(pins=[("*", names)]) if len(names) < len(cluster.devices) else None
        try:
            box[0] = plan(graph, cluster, constraints=pins, shard=True)._encode().decode()
        except TensorLogicError as error:
            box[0] = error
    dist.broadcast_object_list(box)
    if isinstance(box[0], TensorLogicError):
        raise box[0]
    return Plan._decode(box[0], graph, "rank 0's plan")


class ShardedModule(TracedModule):
    """Its parameters are this rank's slices, under their own names. It is for inference only."""

    def __init__(
        self,
        program: ExportedProgram,
        signature: Signature,
        plan: Plan,
        script: Script,
        device: torch.device,
        training: bool,
    ) -> None:
        super().__init__()
        self.plan, self._signature, self._device = plan, signature, device
        targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
        # The path of each stored value within this module. Tied weights stay tied.
        self._paths: dict[str, str] = {}
        known: dict[Any, str] = {}
        for name, (value, layout, rank) in script.stored.items():
            key = exact_identity(value) if isinstance(value, torch.Tensor) else name
            if key not in known:
                known[key] = targets.get(name) or name
                if isinstance(value, torch.Tensor):
                    own = take(value.detach(), layout, rank).to(device, copy=True).contiguous()
                    is_parameter = isinstance(value, torch.nn.Parameter)
                    value = torch.nn.Parameter(own, False) if is_parameter else own
                elif isinstance(value, torch.fx.GraphModule):
                    value = Body(value, device)
                self._hold(known[key], value)
            self._paths[name] = known[key]
        kept = {*signature.outputs, *signature.updates, *signature.updates.values()}
        last = {name: step for step in script.steps for name in (step.result, *step.reads)}
        self._steps = [
            (step, [n for n in {step.result, *step.reads} if last[n] is step and n not in kept])
            for step in script.steps
        ]
        self.training = training

    def _hold(self, path: str, value: Any) -> None:
        module: torch.nn.Module = self
        *parents, name = path.split(".")
        for parent in parents:
            module = module._modules.setdefault(parent, torch.nn.Module()) or module
        if isinstance(value, torch.nn.Parameter | torch.nn.Module):
            setattr(module, name, value)
        else:
            module.register_buffer(name, value)

    def _held(self, path: str) -> Any:
        first, _, rest = path.partition(".")
        return attrgetter(rest)(self._modules[first]) if rest else getattr(self, first)

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self._signature.bind(args, kwargs)
        values = {
            n: v.to(self._device) if isinstance(v, torch.Tensor) else v for n, v in given.items()
        }
        values |= {name: self._held(path) for name, path in self._paths.items()}
        with _as_current(self._device):
            for step, dead in self._steps:
                values[step.result] = step.run(values, self._device)
                for name in dead:
                    del values[name]
        updates = self._signature.updates.items()
        copies = {n: [given.get(n, values[n])] for n, new in updates if {n, new} <= values.keys()}
        return self._signature.finish(values, copies)
