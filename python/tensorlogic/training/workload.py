"""A model's training step, recorded once for each size of micro-batch, for any cluster."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from functools import cache, partial
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from tensorlogic import _core
from tensorlogic.devices import Cluster
from tensorlogic.errors import GraphError, TensorLogicError
from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.importer.work import Work, storage_id, tensors_of
from tensorlogic.pytorch.layers import signature
from tensorlogic.pytorch.meta_execution import META
from tensorlogic.pytorch.pricing import Pricer
from tensorlogic.training import adapters, optimizers
from tensorlogic.training.examples import SyntheticExample, UserExample, loss_of
from tensorlogic.training.gpu_kernels import autocasting, gpu_kernels
from tensorlogic.training.layers import layers_of, set_checkpoints, transformers_model
from tensorlogic.training.recording import (
    Allocation,
    Block,
    BlockReader,
    Kernels,
    Layer,
    allocations_of,
    writes_to_view,
)
from tensorlogic.training.weightless import AutogradRecorder, TrainingValues, Weightless


class Variant(Enum):
    """How every layer runs in a recording."""

    # Checkpointing is off.
    PLAIN = auto()
    # A layer that is not checkpointed, in a model that has others which are.
    KEEPING = auto()
    # A checkpointed layer.
    RECOMPUTING = auto()


class Weight(NamedTuple):
    """`rust/core/src/workload/training/parallel.rs` describes the fields."""

    nbytes: int
    rows: int | None
    layer: int | None
    is_trained: bool


class MicroBatch(NamedTuple):
    blocks: list[Block]
    allocations: list[Allocation]
    # For each block that ran, the kernels of its two passes.
    kernels: dict[int, tuple[Kernels, Kernels]]
    # The trained parameters that get a gradient.
    with_gradients: list[torch.Tensor]
    # The allocations that hold a language model's logits, or something of their size.
    logits: list[Allocation]
    writes_to_view: bool

    def on(self, cluster: Cluster, devices: Sequence[int]) -> _core.MicroBatch:
        """With each block's time on the slowest of these devices."""
        times = {
            at: [max(own.time_ns(cluster, device) for device in devices) for own in passes]
            for at, passes in self.kernels.items()
        }
        blocks = [
            (
                own.layer,
                own.template,
                [(calls.start, calls.stop) for calls in (own.forward, own.backward)],
                times.get(at, [0, 0]),
            )
            for at, own in enumerate(self.blocks)
        ]
        return _core.MicroBatch(blocks, self.allocations)


class TrainingWorkload:
    """Records training steps on a copy of the model without weights. The original is unchanged."""

    def __init__(
        self,
        model: torch.nn.Module,
        method: adapters.Method,
        example: UserExample | SyntheticExample,
        loss: Callable[[Any], torch.Tensor] | None,
        backend: Backend,
    ) -> None:
        self._method, self._example, self._loss, self._backend = method, example, loss, backend
        self._values, self._works = TrainingValues(), dict[str, Work]()
        with _silently():
            self.model = adapters.adapt(_on_meta(model), method, META)
        self.layers = layers_of(self.model)
        self._kinds = [*self._layer_kinds()]
        self._buffers = self._make_weightless()
        self.trained = [own for own in self.model.parameters() if own.requires_grad]
        self.micro_batch, self.update = cache(self._record_or_explain), cache(self._record_update)

    def _layer_kinds(self) -> Iterator[object | None]:
        """Each `Layer.kind`. The first and last of a list always run: their neighbours differ."""
        parents = [None, *(path.rpartition(".")[0] for path in self.layers), None]
        for at, (path, layer) in enumerate(self.layers.items()):
            index = path.rpartition(".")[2]
            trained = tuple(own.requires_grad for own in layer.parameters())
            kind = parents[at], signature(layer, int(index) if index.isdecimal() else at), trained
            yield hash(kind) if len({*parents[at : at + 3]}) == 1 else None

    def _make_weightless(self) -> list[Weightless]:
        """Makes each of the model's tensors weightless, and returns those that are no parameter."""
        # Each entry keeps its original alive, so that no other tensor can take its id.
        made: dict[int, tuple[torch.Tensor, Weightless]] = {}

        def without_values(tensor: torch.Tensor) -> Weightless:
            """`weightless` would keep the values of integer scales, on which no size depends."""
            return Weightless(torch.empty_like(tensor, device=META), self._values)

        def replace_in(table: dict[str, Any], make: Callable[[torch.Tensor], Weightless]) -> None:
            for name, old in table.items():
                if isinstance(old, torch.Tensor) and not isinstance(old, Weightless):
                    if id(old) not in made:
                        made[id(old)] = old, make(old)
                        if isinstance(old, torch.nn.Parameter):
                            made[id(old)][1].as_parameter(old.requires_grad)
                    table[name] = new = made[id(old)][1]
                    if adapters.is_quantized(old):
                        vars(new)["quant_state"] = state = vars(old)["quant_state"]
                        replace_in(vars(state), without_values)
                        if state.nested:
                            replace_in(vars(state.state2), without_values)

        for module in self.model.modules():
            for table in (module._parameters, module._buffers, vars(module)):
                replace_in(table, self._values.weightless)
        others = (new for old, new in made.values() if not isinstance(old, torch.nn.Parameter))
        return [*{storage_id(own.meta): own for own in others}.values()]

    def weights(self) -> list[Weight]:
        layers = enumerate(self.layers.values())
        layer_of = {own: index for index, layer in layers for own in layer.parameters()}
        return [
            *(
                Weight(own.nbytes, [*own.shape, 1][0], layer_of.get(own), own.requires_grad)
                for own in self.model.parameters()
            ),
            *(Weight(own.nbytes, None, None, False) for own in self._buffers),
        ]

    def _record_or_explain(self, samples: int, length: int | None, variant: Variant) -> MicroBatch:
        chosen = range(len(self.layers) if variant is Variant.RECOMPUTING else 0)
        set_checkpoints(self.model, chosen, is_enabled=variant is not Variant.PLAIN)
        record = partial(self._record, samples, length)
        try:
            # The model's own code may raise anything, perhaps as it needs the skipped layers.
            with suppress(Exception):
                return record([*map(Layer, self.layers, self.layers.values(), self._kinds)])
            return record([Layer(*own, None) for own in self.layers.items()])
        except TensorLogicError:
            raise
        except Exception as error:
            name = type(transformers_model(self.model) or self.model).__name__
            advice = "Check that the example runs, also through loss(outputs), and that"
            if isinstance(self._example, SyntheticExample):
                advice = "Give an example batch in kwargs, and check that"
            cause = (str(error).strip().splitlines() or [""])[0]
            raise UnrecordedError(
                f"A step of {name} failed without its weights. {advice} no size or branch "
                f"depends on a weight.\n{type(error).__name__}: {cause}"
            ) from error

    def _record(self, samples: int, length: int | None, layers: list[Layer]) -> MicroBatch:
        recorder = AutogradRecorder(self._backend, self._values)
        reader, accumulated = BlockReader(recorder, layers), dict[torch.Tensor, int]()
        inputs = tree_map_only(
            torch.Tensor, self._values.weightless, self._example.batch(samples, length)
        )

        def note_accumulated(parameter: torch.Tensor) -> None:
            accumulated[parameter] = len(recorder.calls)

        with ExitStack() as stack:
            for parameter in self.trained:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(note_accumulated))  # type: ignore[no-untyped-call]
                stack.callback(setattr, parameter, "grad", None)
            stack.enter_context(_silently())
            with gpu_kernels(self._backend), recorder.training():
                # As a batch is copied to its device.
                args, kwargs = tree_map_only(torch.Tensor, torch.clone, inputs)
                with reader.watching(), autocasting(self._backend, self._method.autocast):
                    outputs = self.model(*args, **kwargs)
                    loss, logits = loss_of(outputs, self._loss), _logits_size(outputs)
                del outputs
                backward_start = len(recorder.calls)
                # A loss may read real parameters too, whose gradients must be left alone.
                torch.autograd.backward(loss, inputs=self.trained)
            gradients = {recorder.storage_of(own.grad): at for own, at in accumulated.items()}  # type: ignore[arg-type]
        reader.finish(backward_start)
        return self._to_micro_batch(recorder, reader.blocks, gradients, {*accumulated}, logits)

    def _to_micro_batch(
        self,
        recorder: AutogradRecorder,
        blocks: list[Block],
        gradients: dict[int | None, int],
        with_gradients: set[torch.Tensor],
        logits: int | None,
    ) -> MicroBatch:
        pricer, layers, kernels = Pricer(self._works), [*self.layers.values()], {}
        for at, block in enumerate(blocks):
            if block.template == at and (block.forward or block.backward):
                passes = (
                    recorder.calls[own.start : own.stop] for own in (block.forward, block.backward)
                )
                kernels[at] = Kernels(next(passes), pricer), Kernels(next(passes), pricer)
            elif block.layer is not None:
                own, like = (
                    layers[b.layer or 0].parameters() for b in (block, blocks[block.template])
                )
                with_gradients |= {
                    mine for mine, other in zip(own, like, strict=True) if other in with_gradients
                }
        allocations = allocations_of(recorder, blocks, gradients)
        calls = chain(blocks[-1].forward, blocks[-1].backward)
        results = (result for at in calls for result in recorder.calls[at].results)
        as_logits = {own.storage for own in results if own.elements == logits} - gradients.keys()
        return MicroBatch(
            blocks,
            [*allocations.values()],
            kernels,
            [own for own in self.trained if own in with_gradients],
            [allocations[number] for number in as_logits & allocations.keys()],
            writes_to_view(recorder.calls, blocks),
        )

    def _record_update(
        self, optimizer: str, like: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    ) -> tuple[list[Allocation], Kernels]:
        """For parameters of these shapes and types. The first step makes the state."""

        def tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Weightless:
            return Weightless(torch.empty(shape, dtype=dtype, device=META), self._values)

        parameters = [tensor(*own).as_parameter(True) for own in like]
        for parameter, own in zip(parameters, like, strict=True):
            parameter.grad = tensor(*own)
        recorder = AutogradRecorder(self._backend, self._values)
        stepper = optimizers.make(optimizer, parameters, transformers_model(self.model) is not None)
        with recorder.training():
            stepper.step()
            second = len(recorder.calls)
            stepper.step()
        allocations = [*allocations_of(recorder, [], {}).values()]
        return allocations, Kernels(recorder.calls[second:], Pricer(self._works))


class UnrecordedError(GraphError):
    """The model's own code raised while a step was recorded."""


def _logits_size(outputs: Any) -> int | None:
    """The number of elements in the logits, if the model gives logits for every token."""
    logits = outputs.logits if hasattr(outputs, "logits") else next(iter(tensors_of(outputs)), None)
    return prod(logits.shape) if isinstance(logits, torch.Tensor) and logits.ndim == 3 else None


@contextmanager
def _silently() -> Iterator[None]:
    """The libraries' advice would be about our calls, and not the user's."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _on_meta(model: torch.nn.Module) -> torch.nn.Module:
    """A deep copy, with its weights on the meta device. Integer buffers keep their values."""
    copies: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise GraphError("The model has lazy modules. Run it once first, to give them sizes.")
        if isinstance(tensor, torch.nn.Parameter):
            empty = torch.empty_like(tensor.data, device=META)
            copies[id(tensor)] = new = torch.nn.Parameter(empty, tensor.requires_grad)
            if adapters.is_quantized(tensor):
                vars(new).update(vars(tensor), module=None)
                state = vars(tensor)["quant_state"]
                vars(new)["quant_state"] = copies[id(state)] = copy.copy(state)
                copies[id(state)].state2 = copy.copy(state.state2)
        else:
            is_large = tensor.is_meta or (tensor.is_floating_point() and tensor.numel() > 1)
            copies[id(tensor)] = tensor.detach().to(META if is_large else "cpu", copy=True)
    try:
        copied = copy.deepcopy(model, copies)
    except (TypeError, RuntimeError) as error:
        raise GraphError(
            f"{type(model).__name__} cannot be copied. Give the model as it is built, before any "
            f"forward pass, DDP or FSDP.\n{error}"
        ) from error
    if getattr(inner := transformers_model(copied), "use_kernels", False):
        # Kernels from the hub cannot run without a device.
        inner._kernels_device, inner.use_kernels = torch.device("cpu"), False
    return copied
