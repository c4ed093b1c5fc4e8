"""The phases of generation, prefill and decode, from a recording of the model's own `generate()`.

The KV cache is whatever the layers allocate and still hold when a forward pass returns, so no
architecture needs a rule. A layer that has a template, an earlier layer just like it, is skipped:
it returns its input, and is taken to cost what the template did.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tensorlogic.errors import GraphError
from tensorlogic.pytorch.attention import Backend
from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.importer.work import name_of, tensors_of
from tensorlogic.pytorch.layers import LayerStructure
from tensorlogic.pytorch.meta_execution import WithoutOverflow
from tensorlogic.pytorch.pretrained import quietly
from tensorlogic.pytorch.recorder import Call, Operand, Recorder

# The places of what runs outside the layers: before the last of them, and after it.
START, END = "(start)", "(end)"
_GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}


@dataclass
class Visit:
    """Consecutive calls in one place. `takes` and `gives` are the storages of its hidden states."""

    place: str
    steps: list[Call] = field(default_factory=list)
    takes: int | None = None
    gives: int | None = None
    is_skipped: bool = False
    # The peak of live memory, without the KV cache.
    working_bytes: int = 0


@dataclass
class Phase:
    """One forward pass, with what `generate` does around it."""

    visits: list[Visit] = field(default_factory=list)
    # By place, after the pass: the bytes of the KV cache's tensors, and of their whole storages.
    cached: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)
    cache_storages: set[int] = field(default_factory=set)
    # The name of each weight's storage.
    weights: dict[int, str] = field(default_factory=dict)
    templates: dict[str, str] = field(default_factory=dict)


def record_generate(
    layout: LayerStructure,
    inputs: Mapping[str, torch.Tensor],
    passes: int,
    backend: Backend,
    beams: int = 1,
) -> list[Phase]:
    """The prefill, and then decode steps of one token.

    Beams are run as so many greedy copies of each prompt, which are made after any encoder.
    """
    import transformers

    model, generate = layout.model, transformers.GenerationMixin.generate
    recorder = Recorder(model, backend, _AnyToken(layout.meta_results))
    try:
        with (
            quietly(),
            warnings.catch_warnings(action="ignore"),
            recorder.recording(dict(inputs)) as given,
            torch.inference_mode(),
        ):
            # With no end-of-sequence token, it generates as many tokens as it is asked to.
            model.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
                decoder_start_token_id=1, max_new_tokens=passes, **_GREEDY
            )
            expand = model._expand_inputs_for_generation
            model._expand_inputs_for_generation = lambda **own: expand(
                **own | {"expand_size": beams}
            )
            reader = _PhaseReader(layout, recorder)
            generate(model, **given)
    except Exception as error:
        # The model's own code may raise anything, perhaps because it needs the skipped layers.
        if layout.template:
            whole = LayerStructure(model, skips_layers=False)
            return record_generate(whole, inputs, passes, backend, beams)
        cause = (str(error).strip().splitlines() or [""])[0]
        raise GraphError(
            f"{type(model).__name__} cannot generate without its weights. Plan one "
            f"pass with pytorch.device_map instead.\n{type(error).__name__}: {cause}"
        ) from error
    return reader.phases


class _AnyToken(WithoutOverflow):
    """Without weights the next token is unknown, but `generate` needs one. Any will do."""

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = super().run(operator, args, kwargs)
        if name_of(operator) == "argmax":
            self.remember(result, torch.ones(()))
        return result


class _PhaseReader:
    """Cuts a recording into phases and visits. It patches the model, until the recording ends."""

    def __init__(self, layout: LayerStructure, recorder: Recorder) -> None:
        self.phases: list[Phase] = []
        self._layout, self._recorder, self._phase = layout, recorder, Phase([Visit(START)])
        # The place of each call, up to the current visit.
        self._places: list[str] = []
        # Per layer that has run: how to make what it returned beside its hidden states.
        self._extras: dict[str, list[Callable[[Any], Any]] | None] = {}
        self._layer_outputs: set[int] = set()
        named = reversed(tensors_in(layout.model).items())
        self._weights = {self._number(tensor): name for name, tensor in named}
        for path in layout.layers:
            layer = layout.model.get_submodule(path)
            layer.forward = partial(self._run_layer, path, layer.forward)
        # `generate` inspects the signature of `forward`, so that cannot be wrapped.
        layout.model._forward_hooks = {0: self._end_phase}

    def _number(self, tensor: torch.Tensor) -> int:
        return self._recorder.operand(tensor).storage

    def _end_visit(self) -> None:
        visit, calls = self._phase.visits[-1], self._recorder.calls[len(self._places) :]
        self._places += [visit.place] * len(calls)
        visit.steps = [call for call in calls if call.arguments]
        visit.working_bytes = max((call.peak_bytes for call in visit.steps), default=0)

    def _run_layer(self, path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        hidden = next(iter(tensors_of((args[:1], kwargs.get("hidden_states")))), None)
        visit, template = Visit(path), self._layout.template.get(path)
        visit.takes = None if hidden is None else self._number(hidden)
        self._end_visit()
        self._phase.visits.append(visit)
        try:
            given = dict[object, Any]([*enumerate(args), *kwargs.items()])
            if template in self._extras:
                visit.is_skipped, extras = True, self._extras[template]
                with _disable_current_modes():
                    return hidden if extras is None else (hidden, *(make(given) for make in extras))
            result = forward(*args, **kwargs)
            first = result[0] if isinstance(result, tuple) else result
            if isinstance(first, torch.Tensor):
                visit.gives = self._number(first)
                self._layer_outputs.add(visit.gives)
                if hidden is not None and first.shape == hidden.shape:
                    self._extras[path] = None
                    if first is not result:
                        self._extras[path] = [self._imitation(rest, given) for rest in result[1:]]
            return result
        finally:
            self._end_visit()
            self._phase.visits.append(Visit(START))

    def _imitation(self, extra: Any, given: dict[object, Any]) -> Callable[[Any], Any]:
        """How a skipped layer makes `extra`: the argument that was passed through, or a blank."""
        for key, argument in given.items():
            if argument is extra and extra is not None:
                return itemgetter(key)
        likeness = tree_map_only(torch.Tensor, self._recorder.operand, extra)
        return lambda _: tree_map_only(Operand, Operand.empty, likeness)

    def _end_phase(self, _model: Any, _args: Any, output: Any) -> None:
        self._end_visit()
        recorder = self._recorder
        phase, before = self._phase, self.phases[-1].held if self.phases else Counter[str]()
        prefixes = ("past", "state", "mems")
        caches = [output[name] for name in output if "cache" in name or name.startswith(prefixes)]
        for module in self._layout.model.modules():
            caches += [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
        reachable = {self._number(tensor): tensor.nbytes for tensor in _reachable(caches, set())}
        for number in recorder.storages.values():
            if (allocation := recorder.allocations.get(number)) is None:
                continue
            place, nbytes = self._places[allocation.first], allocation.nbytes
            is_kept_by_layer = place != START and number not in self._layer_outputs
            if nbytes and (number in reachable or is_kept_by_layer):
                phase.cache_storages.add(number)
                phase.held[place] += nbytes
                phase.cached[place] += min(nbytes, reachable.get(number, nbytes))
        phase.weights, phase.templates = self._weights, self._layout.template
        # `generate` then copies the last token's logits as float32.
        last, peak = phase.visits[-1], recorder.live_bytes + 4 * output["logits"][:, -1].numel()
        last.place, last.working_bytes = END, max(last.working_bytes, peak)
        _set_caches_apart(phase, before)
        self.phases.append(phase)
        self._phase = Phase([Visit(START)])


def _set_caches_apart(phase: Phase, before: Counter[str]) -> None:
    """Takes the KV cache out of each visit's working memory, and fills in the skipped layers."""
    templates = phase.templates
    ran = {visit.place: visit for visit in phase.visits if not visit.is_skipped}
    sizes = {place: before[place] for place in before if place not in templates or place in ran}
    for visit in phase.visits:
        if visit.is_skipped:
            template = templates[visit.place]
            visit.working_bytes = ran[template].working_bytes
            phase.held[visit.place] = phase.held[template]
            phase.cached[visit.place] = phase.cached[template]
        else:
            sizes[visit.place] = phase.held[visit.place]
            visit.working_bytes = max(0, visit.working_bytes - sum(sizes.values()))
    # A place that this pass did not visit, or whose KV cache it left alone, is as it was.
    for place in before.keys() - phase.held.keys():
        phase.held[place] = phase.cached[place] = before[place]


def _reachable(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, torch.nn.Module | type):
        seen.add(id(value))
        if not isinstance(value, dict | list | tuple):
            value = getattr(value, "__dict__", {})
        for member in value.values() if isinstance(value, dict) else value:
            yield from _reachable(member, seen)


def real_caches(
    model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], length: int
) -> dict[str, int] | None:
    """KV cache bytes by layer, at this length and the example's batch, if the model generates."""
    if not hasattr(model, "can_generate") or not model.can_generate():
        return None
    main = args[0] if args else kwargs.get(model.main_input_name)
    if not isinstance(main, torch.Tensor):
        return None
    inputs = {model.main_input_name: torch.empty_like(main, device="meta")}
    tokens = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    inputs[tokens] = torch.empty(1, length, dtype=torch.long, device="meta")
    # The KV cache grows with the batch in proportion, so one sequence tells all.
    first = {name: tensor[:1] for name, tensor in inputs.items()}
    [phase] = record_generate(LayerStructure(model), first, 1, Backend())
    return {place: len(main) * nbytes for place, nbytes in phase.cached.items() if nbytes} or None
