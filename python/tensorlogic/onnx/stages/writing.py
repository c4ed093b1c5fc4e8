"""Writing a plan's stages as ONNX models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import onnx_ir as ir

from tensorlogic import _files
from tensorlogic._job import Job, Numbering
from tensorlogic.errors import DoesNotFitError, GraphError, InvalidPlanError, TensorLogicError
from tensorlogic.formats import plan as plan_file
from tensorlogic.formats.stages import FILE, Split, Stage, replacing
from tensorlogic.graph import Graph
from tensorlogic.importers import Model, load
from tensorlogic.onnx.importer.shapes import infer_symbolically
from tensorlogic.onnx.importer.structure import sort_nodes
from tensorlogic.onnx.inference.batches import check_batch
from tensorlogic.onnx.inference.source import Source, external_tensors
from tensorlogic.onnx.stages.parts import Part, Stager
from tensorlogic.onnx.stages.unsigned import make_unsigned
from tensorlogic.onnx.stages.verifying import verify
from tensorlogic.planning import Plan

# Lets a runtime map large weights straight from the file.
PAGE = 4096


def write_stages(
    model: Model,
    plan: Plan | _files.StrPath,
    folder: _files.StrPath,
    inputs: Mapping[str, Any] | _files.StrPath | None,
) -> Split:
    name = "The plan" if isinstance(plan, Plan) else plan
    text = plan._encode().decode() if isinstance(plan, Plan) else _files.read_text(plan)
    stored = plan_file.parse(text, name)
    try:
        source = Source(model, stored.values)
    except GraphError as error:
        raise InvalidPlanError(f"'{name}' is a plan for another model. {error}") from None
    batch = None if inputs is None else check_batch(inputs, source.ports())
    opened = Plan._decode(text, _as_planned(model, stored, name), name)
    writer = _Writer(source, _as_stages(opened))
    with replacing(Path(folder)) as draft:
        stages = [writer.write(part, f"stage{i}", draft) for i, part in enumerate(writer.parts)]
        verified, rounded, random_nodes = (
            ([], [], [])
            if batch is None
            else verify(source, writer.stager, writer.parts, stages, draft, batch)
        )
        result = Split(
            inputs=source.ports(),
            outputs=[value.name for value in source.proto.graph.output],
            stages=stages,
            period_ns=writer.plan.period_ns,
            verified=verified,
            rounded=rounded,
            random_nodes=random_nodes,
        )
        (draft / FILE).write_bytes(msgspec.json.format(msgspec.json.encode(result)))
    return result


def _as_planned(model: Model, stored: plan_file.PlanFile, name: _files.StrPath) -> Graph:
    try:
        return load(model, dims=stored.dims, shapes=stored.shapes, values=stored.values)
    except TensorLogicError as error:
        raise InvalidPlanError(f"'{name}' is a plan for another model. {error}") from None


def _as_stages(plan: Plan) -> Plan:
    """A plan for another runtime is scored again, so that the predictions are those of stages."""
    if plan.runtime == "stages":
        return plan
    old, replicas = plan._job, plan._native.replicas()
    fused = None if old.placed is old.graph else old.placed
    job = Job(old.graph, old.cluster, old.constraints, fused, runtime="stages")
    assignment, objective = plan._native.assignment(), plan._native.objective()
    native = job.native.evaluate(assignment, None, objective, replicas=replicas)
    staged = Plan(job, native, plan.strategy)
    if staged.fits is False and plan.fits is not False:
        raise DoesNotFitError(
            f"The plan is for the {plan.runtime} runtime, and does not fit in memory as ONNX "
            "Runtime stages. Plan again with the stages runtime."
        )
    return staged


class _Writer:
    def __init__(self, source: Source, plan: Plan) -> None:
        self.source, self.plan, graph = source, plan, plan.graph
        nodes = list(source.model.graph)
        self.index = {node: at for at, node in enumerate(nodes)}
        placed = {
            node
            for at, node in enumerate(nodes)
            if any(tensor.kind == "activation" for tensor in graph.node(at).outputs)
        }
        position = plan.cluster.devices.index
        stages = [(position(s.devices[0]), [nodes[at] for at in s.nodes]) for s in plan.stages()]
        self.stager = Stager(source.model.graph, stages, placed)
        self.parts = self.stager.parts()
        if not self.parts:
            raise InvalidPlanError("The model's outputs are its inputs, so it has no stages.")
        self.sized = {t.name: t.shape for at in range(len(nodes)) for t in graph.node(at).outputs}
        self.holders = Numbering(plan._job.placed).holders
        self.times = plan._native.finish_ns() - plan._native.start_ns()
        if graph._setting.contention and plan.objective == "throughput":
            # Busy cores slow each other. A device's load includes that, and node times do not.
            usage, devices = plan._native.usage(), plan._native.assignment()
            self.times = self.times * (usage.load_ns / np.maximum(usage.busy_ns, 1))[devices]
        self.declared = {output.name: output for output in source.proto.graph.output}
        sort_nodes(source.model)
        infer_symbolically(source.model)
        is_on_cpu = all(device.type == "cpu" for device in plan.devices())
        self.zero_points = make_unsigned(self.parts) if is_on_cpu else {}

    def write(self, part: Part, name: str, folder: Path) -> Stage:
        whole, weights = self.source.proto, {value.name for value in part.weights}
        model = onnx.ModelProto(
            # Before IR version 4, weights had to be listed as inputs too.
            ir_version=max(whole.ir_version, 4),
            opset_import=whole.opset_import,
            functions=whole.functions,
            producer_name="tensorlogic",
        )
        model.graph.name = name
        nodes, zeros = [node for node in self.stager.order if node in part.nodes], {}
        model.graph.node.extend(whole.graph.node[self.index[node]] for node in nodes)
        for node, copy in zip(nodes, model.graph.node, strict=True):
            if (zero := self.zero_points.get(node)) is not None:
                copy.input[2], zeros[zero.name] = zero.name, zero
        model.graph.initializer.extend(zeros.values())
        model.graph.initializer.extend(t for t in whole.graph.initializer if t.name in weights)
        model.graph.input.extend(map(self._describe, part.inputs))
        model.graph.output.extend(map(self._describe, part.outputs))
        files = [f"{name}.onnx", *self._copy_data(model, folder / f"{name}.data")]
        (folder / files[0]).write_bytes(model.SerializeToString())

        placed = np.unique(self.holders[[self.index[node] for node in part.own]])
        return Stage(
            name=name,
            device=str(self.plan.cluster.devices[part.device]),
            is_core=self.plan.cluster._hardware.devices[part.device].preset == "core",
            files=files,
            inputs=[value.name for value in model.graph.input],
            outputs=[value.name for value in model.graph.output],
            nodes=len(part.nodes),
            predicted_ns=int(self.times[placed].sum()),
            copies=[
                str(self.plan.cluster.devices[at])
                for at in self.plan._groups.get(part.device, [])[1:]
            ],
        )

    def _describe(self, value: ir.Value) -> onnx.ValueInfoProto:
        """With symbolic dimensions, and with no extent that the planned shape belies."""
        declared = self.declared.get(value.name or "")
        if declared and declared.type.sequence_type.elem_type.HasField("map_type"):
            return declared
        # NumPy carries the tensors, and has no type of its own for some.
        if value.dtype is None or value.dtype.numpy().isbuiltin != 1:
            raise InvalidPlanError(
                f"'{value.name}' is of type {value.type or 'unknown'}, which cannot cross a cut. "
                "Plan with --together for the node that makes it and those that read it."
            )
        sized = self.sized.get(value.name or "")
        shape = value.shape
        if sized is not None and (shape is None or len(shape) != len(sized)):
            shape = ir.Shape([None] * len(sized))
        elif sized is not None and shape is not None:
            shape = ir.Shape(
                [
                    None if isinstance(a, int) and a != b else a
                    for a, b in zip(shape, sized, strict=True)
                ]
            )
        shape = shape if isinstance(value.type, ir.TensorType) else None
        return ir.serde.serialize_value(ir.Value(name=value.name, type=value.type, shape=shape))

    def _copy_data(self, model: onnx.ModelProto, path: Path) -> list[str]:
        tensors = list(external_tensors(model))
        for tensor in tensors:
            with path.open("ab") as data:
                data.write(bytes(-data.tell() % PAGE))
                offset = data.tell()
                data.writelines(self.source.chunks(tensor))
                entries = {"location": path.name, "offset": offset, "length": data.tell() - offset}
            del tensor.external_data[:]
            for key, entry in entries.items():
                tensor.external_data.add(key=key, value=str(entry))
        return [path.name] if tensors else []
