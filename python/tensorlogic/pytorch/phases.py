"""Running the model's own `generate()` without weights, and noting what each forward pass does.

A cache is whatever the layers allocate and still hold when the pass returns, so no architecture
needs a rule. A layer that has a template hands on its input, and is taken to do as that one did.
"""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorlogic.errors import GraphError
from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.importer.work import name_of, tensors_of
from tensorlogic.pytorch.layers import LayerStructure
from tensorlogic.pytorch.memory_tracker import Watcher
from tensorlogic.pytorch.meta_execution import KeepingLiterals, map_arguments, without_weights
from tensorlogic.pytorch.pretrained import quietly

# The places of what runs outside the layers: before the last of them, and after it.
START, END = "(start)", "(end)"


@dataclass(frozen=True)
class Operand:
    """A tensor, without keeping it alive. Views have the number of the storage that they share."""

    storage: int = field(repr=False)
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # Of the whole storage.
    elements: int = field(repr=False)


@dataclass
class Step:
    operator: Any
    arguments: tuple[Any, Any]
    results: list[Operand]

    @cached_property
    def key(self) -> str:
        """Equal for steps that do the same work."""
        return repr((self.operator, self.arguments))

    @cached_property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Operand)]


@dataclass
class Visit:
    """A stretch of a pass in one place. A layer takes one storage, and gives another."""

    place: str
    steps: list[Step] = field(default_factory=list)
    takes: int | None = None
    gives: int | None = None
    is_skipped: bool = False
    # The most that was live, caches apart.
    working_bytes: int = 0


@dataclass
class Phase:
    """One forward pass, with what `generate` does around it."""

    visits: list[Visit] = field(default_factory=list)
    # By place, at its end: the bytes of the cache's tensors, and of the storage that they hold.
    cached: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)
    cache_storages: set[int] = field(default_factory=set)
    # The name of each weight's storage.
    weights: dict[int, str] = field(default_factory=dict)
    templates: dict[str, str] = field(default_factory=dict)


def record_generate(
    layout: LayerStructure, inputs: Mapping[str, torch.Tensor], passes: int, on_cpu: bool
) -> list[Phase]:
    """The prefill, and then steps of one token."""
    while True:
        try:
            return _rehearse(layout, inputs, passes, on_cpu)
        except Exception as error:
            # It passes on whatever the model's own code raises. A layer may need its neighbours.
            if not layout.template:
                cause = (str(error).strip().splitlines() or [""])[0]
                raise GraphError(
                    f"{type(layout.model).__name__} cannot generate without its weights. Plan one "
                    f"pass with pytorch.device_map instead.\n{type(error).__name__}: {cause}"
                ) from error
            layout = layout.unabridged()


def _rehearse(
    layout: LayerStructure, inputs: Mapping[str, torch.Tensor], passes: int, on_cpu: bool
) -> list[Phase]:
    import transformers

    model: Any = layout.model
    recorder = _Recorder(layout, on_cpu)
    settings = {"max_new_tokens": passes, "do_sample": False, "num_beams": 1, "use_cache": True}
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(quietly())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(without_weights(model, recorder.shadows))
        # With no token that ends a sequence, it runs for as long as it is asked to.
        model.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
            decoder_start_token_id=1, **settings
        )
        recorder.take_over()
        given = {name: recorder.shadows.stand_in(tensor) for name, tensor in inputs.items()}
        with torch.inference_mode(), KeepingLiterals(), recorder:
            transformers.GenerationMixin.generate(model, **given)
    return recorder.phases


class _Recorder(Watcher):
    def __init__(self, layout: LayerStructure, on_cpu: bool) -> None:
        super().__init__(layout.model, on_cpu)
        self.phases: list[Phase] = []
        self._layout, self._phase = layout, Phase([Visit(START)])
        self._numbers, self._counter = WeakKeyDictionary[torch.UntypedStorage, int](), count()
        self._weights: dict[int, str] = {}
        # Per storage that is or was allocated: its place and its bytes.
        self._made: dict[int, tuple[str, int]] = {}
        # Per layer that has run: how to make what it returned beside its main result.
        self._extras: dict[str, list[Callable[[Any], Any]] | None] = {}
        self._given: set[int | None] = set()

    def take_over(self) -> None:
        """Only on a model that `without_weights` will restore."""
        model, layers = self._layout.model, self._layout.layers
        self._weights = {
            self._number(tensor): name for name, tensor in reversed(tensors_in(model).items())
        }
        for path in layers:
            layer = model.get_submodule(path)
            layer.forward = partial(self._run_layer, path, layer.forward)
        # Its signature tells `generate` what it takes, so the pass is marked from outside.
        model._forward_hooks = {0: self._end_phase}

    def _number(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage not in self._numbers:
            self._numbers[storage] = next(self._counter)
        return self._numbers[storage]

    def _operand(self, tensor: torch.Tensor) -> Operand:
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        return Operand(
            self._number(tensor), tuple(tensor.shape), tensor.stride(), tensor.dtype, elements
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self._depth == 0:
            visit = self._phase.visits[-1]
            visit.working_bytes = max(visit.working_bytes, self.calls[-1].peak_bytes)
            arguments = map_arguments(
                lambda v: self._operand(v) if isinstance(v, torch.Tensor) else v,
                (args, kwargs or {}),
            )
            visit.steps.append(Step(func, arguments, [*map(self._operand, tensors_of(result))]))
            if name_of(func) == "argmax":
                # Any token will do.
                self.shadows._remember(result, torch.ones(()))
        return result

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        super()._allocate(storage)
        self._numbers[storage] = number = next(self._counter)
        self._made[number] = (self._phase.visits[-1].place, storage.nbytes())

    def _run_layer(self, path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        hidden = next(iter(tensors_of((args[:1], kwargs.get("hidden_states")))), None)
        visit, template = Visit(path), self._layout.template.get(path)
        visit.takes = None if hidden is None else self._number(hidden)
        self._phase.visits.append(visit)
        try:
            given = dict[object, Any]([*enumerate(args), *kwargs.items()])
            if template in self._extras:
                visit.is_skipped, extras = True, self._extras[template]
                with _disable_current_modes():  # type: ignore[no-untyped-call]
                    return hidden if extras is None else (hidden, *(make(given) for make in extras))
            result = forward(*args, **kwargs)
            first = result[0] if isinstance(result, tuple) else result
            if isinstance(first, torch.Tensor):
                visit.gives = self._number(first)
                self._given.add(visit.gives)
                if hidden is not None and first.shape == hidden.shape:
                    self._extras[path] = (
                        None
                        if first is result
                        else [self._imitation(extra, given) for extra in result[1:]]
                    )
            return result
        finally:
            self._phase.visits.append(Visit(START))

    def _imitation(self, extra: Any, given: dict[object, Any]) -> Callable[[Any], Any]:
        """From a skipped layer's arguments: the same one if it was handed on, else a likeness."""
        for key, argument in given.items():
            if argument is extra and extra is not None:
                return itemgetter(key)
        likeness = tree_map_only(torch.Tensor, self._operand, extra)
        return lambda _: tree_map_only(Operand, empty_like, likeness)

    def _end_phase(self, _model: Any, _args: Any, output: Any) -> None:
        phase, before = self._phase, self.phases[-1].held if self.phases else Counter[str]()
        names = [
            name for name in output if "cache" in name or name.startswith(("past", "state", "mems"))
        ]
        caches = [output[name] for name in names]
        caches += [
            value
            for module in self._known
            for value in vars(module).values()
            if isinstance(value, torch.Tensor)
        ]
        shown = {self._number(tensor): tensor.nbytes for tensor in _reachable(caches, set())}
        for number in self._numbers.values():
            place, nbytes = self._made.get(number, (START, 0))
            if nbytes and (number in shown or (place != START and number not in self._given)):
                phase.cache_storages.add(number)
                phase.held[place] += nbytes
                phase.cached[place] += min(nbytes, shown.get(number, nbytes))
        phase.visits[-1].place, phase.weights = END, self._weights
        # The logits are then copied as float32.
        phase.visits[-1].working_bytes = max(
            phase.visits[-1].working_bytes, self._live + 4 * output["logits"][:, -1].numel()
        )
        phase.templates = self._layout.template
        _set_caches_apart(phase, before)
        self.phases.append(phase)
        self._phase = Phase([Visit(START)])


def _set_caches_apart(phase: Phase, before: Counter[str]) -> None:
    """Takes the caches out of each visit's working memory, and fills in the skipped layers."""
    templates = phase.templates
    ran = {visit.place: visit for visit in phase.visits if not visit.is_skipped}
    sizes = {place: before[place] for place in before if place not in templates or place in ran}
    for visit in phase.visits:
        if visit.is_skipped:
            template = templates[visit.place]
            visit.working_bytes = ran[template].working_bytes
            phase.held[visit.place], phase.cached[visit.place] = (
                phase.held[template],
                phase.cached[template],
            )
        else:
            sizes[visit.place] = phase.held[visit.place]
            visit.working_bytes = max(0, visit.working_bytes - sum(sizes.values()))
    # A place that this pass did not visit, or whose cache it left alone, is as it was.
    for place in before.keys() - phase.held.keys():
        phase.held[place] = phase.cached[place] = before[place]


def _reachable(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, torch.nn.Module | type):
        seen.add(id(value))
        members = (
            value.values()
            if isinstance(value, dict)
            else value
            if isinstance(value, list | tuple)
            else getattr(value, "__dict__", {}).values()
        )
        for member in members:
            yield from _reachable(member, seen)


def empty_like(operand: Operand) -> torch.Tensor:
    return torch.empty_strided(operand.shape, operand.strides, dtype=operand.dtype, device="meta")


def real_caches(
    model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], length: int
) -> dict[str, int] | None:
    """By layer, at this length and the example's batch. `None` unless the model generates."""
    if not hasattr(model, "can_generate") or not model.can_generate():
        return None
    main = args[0] if args else kwargs.get(model.main_input_name)
    if not isinstance(main, torch.Tensor):
        return None
    inputs = {model.main_input_name: torch.empty_like(main, device="meta")}
    tokens = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    inputs[tokens] = torch.empty(1, length, dtype=torch.long, device="meta")
    # A cache grows with the batch in proportion, so one sequence tells all.
    [phase] = record_generate(
        LayerStructure(model),
        {name: tensor[:1] for name, tensor in inputs.items()},
        1,
        on_cpu=False,
    )
    return {place: len(main) * nbytes for place, nbytes in phase.cached.items() if nbytes} or None
