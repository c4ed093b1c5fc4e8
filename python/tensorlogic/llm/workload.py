"""One model on one cluster, at any load: what it needs, where it goes, and how long it takes."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tensorlogic.devices import Cluster
from tensorlogic.errors import GraphError
from tensorlogic.llm import limits, models, placing
from tensorlogic.llm.graphs import PhaseGraph
from tensorlogic.llm.layers import LayerStructure
from tensorlogic.llm.placing import Needs
from tensorlogic.llm.recorder import END, START, Phase, record_generate
from tensorlogic.llm.weights import weight_sizes
from tensorlogic.planning import Plan, evaluate
from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.importer.convert import identity
from tensorlogic.pytorch.importer.work import Work
from tensorlogic.pytorch.meta_execution import MOST_ELEMENTS

# The search for the largest batch or length goes no further, if the model sets no limit.
_MOST = 2**24


Built = TypeVar("Built", bound=PhaseGraph)


class RequestShape(NamedTuple):
    batch: int
    prompt: int
    generate: int

    def can_be_recorded(self) -> bool:
        """A recording keeps the values of only so many tokens."""
        return self.batch * (self.prompt + self.generate) <= MOST_ELEMENTS


class Phases(NamedTuple):
    prefill: Phase
    first_step: Phase
    # The last step, and the one before it.
    last_step: Phase
    before_last: Phase


class Candidate(NamedTuple):
    """One way to serve a load."""

    # Of the prefill, the first step and the last.
    plans: list[Plan]
    # Each device's weights, cache and activations.
    memory: list[tuple[int, int, int]]
    # Whether another load would fit in the same way.
    fits: Callable[[Needs], bool]
    # Each group's position in the cluster, unless the model is sharded.
    places: list[int] | None

    @property
    def token_ns(self) -> int:
        return (self.plans[1].latency_ns + self.plans[2].latency_ns) // 2

    def total_ns(self, load: RequestShape) -> int:
        return self.plans[0].latency_ns + (load.generate - 1) * self.token_ns


class GenerationWorkload:
    def __init__(
        self,
        model: Any,
        cluster: Cluster,
        runtime: str,
        quantization: str | None,
        cache_scale: float,
    ) -> None:
        self.model, self.cluster, self.runtime, self.cache_scale = (
            model,
            cluster,
            runtime,
            cache_scale,
        )
        self.layout = LayerStructure(model)
        self.sizes = weight_sizes(model, self.layout.layers, quantization)
        specs = cluster._hardware.devices
        cards = [at for at, spec in enumerate(specs) if spec.type != "cpu"]
        self._on_cpu = not cards
        # A step streams the weights, so the fastest device is the one with the most bandwidth.
        speed = {
            at: (specs[at].bandwidth or 0) * specs[at].constants.get("bandwidth", 1)
            for at in cards or range(len(specs))
        }
        self.line = sorted(speed, key=lambda at: -speed[at])
        self._speeds = [speed[at] for at in self.line]
        self.rooms = [
            math.inf if (room := specs[at].capacity_bytes) is None else room for at in self.line
        ]
        self.phases = cache(self._phases)
        self._works: dict[str, Work] = {}
        self._find_groups()

    def _find_groups(self) -> None:
        """Places that share a weight form one group. Any other is a group alone."""
        layers, late = self.layout.layers, self._read_only_at_the_end()
        # The model's own code may combine the other modules' results, so they stay together.
        self.place_of_unit = {
            unit: END if any(f"{name}.".startswith(f"{unit}.") for name in late) else START
            for unit in self.layout.others
        }
        self.place_of_unit |= {layer: layer for layer in layers}
        self.place_of_weight: dict[str, str] = {}
        self.owners: dict[Any, str] = {}
        leader = {place: place for place in (START, *layers, END)}
        for name, tensor in tensors_in(self.model).items():
            parts = name.split(".")
            unit = next(
                unit
                for at in range(len(parts))
                if (unit := ".".join(parts[: at + 1])) in self.place_of_unit
            )
            self.place_of_weight[name] = self.place_of_unit[unit]
            owner = self.owners.setdefault(identity(tensor), name)
            kept, dropped = leader[self.place_of_weight[owner]], leader[self.place_of_weight[name]]
            if kept != dropped:
                leader = {
                    place: kept if first == dropped else first for place, first in leader.items()
                }
        numbers = {first: at for at, first in enumerate(dict.fromkeys(leader.values()))}
        self.group_of = {place: numbers[first] for place, first in leader.items()}

    def _read_only_at_the_end(self) -> set[str]:
        [phase] = record_generate(self.layout, models.example(self.model, 1, 2), 1, self._on_cpu)
        read = {START: set[int](), END: set[int]()}
        for visit in phase.visits:
            read.get(visit.place, set()).update(o.storage for s in visit.steps for o in s.operands)
        return {name for number, name in phase.weights.items() if number in read[END] - read[START]}

    def _phases(self, load: RequestShape) -> Phases:
        is_paired = self.model.config.is_encoder_decoder
        reads_tokens = self.model.main_input_name == "input_ids"

        def run(further: int, passes: int) -> list[Phase]:
            """As if `further` tokens had been generated already."""
            tokens = max(1, load.prompt + (0 if is_paired and reads_tokens else further))
            inputs = models.example(self.model, load.batch, tokens)
            if is_paired:
                decoded = max(1, 1 + further) if reads_tokens else tokens
                inputs["decoder_input_ids"] = torch.ones(
                    load.batch, decoded, dtype=torch.long, device="meta"
                )
            return record_generate(self.layout, inputs, passes, self._on_cpu)

        _, before_last, last_step = run(load.generate - 2 - (is_paired and reads_tokens), 3)
        prefill, first_step = run(0, 2)
        return Phases(prefill, first_step, last_step, before_last)

    def weights(self, sizes: Mapping[str, int] | None = None) -> np.typing.NDArray[np.int64]:
        """By group."""
        totals = np.zeros(max(self.group_of.values()) + 1, np.int64)
        for name in self.owners.values():
            totals[self.group_of[self.place_of_weight[name]]] += (sizes or self.sizes)[name]
        return totals

    def needs(self, load: RequestShape) -> Needs:
        if load.batch > 1 and not load.can_be_recorded():
            weights, caches, working = self.needs(load._replace(batch=1))
            return Needs(weights, caches * load.batch, working * load.batch)
        phases, weights = self.phases(load), self.weights()
        # The rows: before any cache, as in an encoder; the rest of the prefill; the last step.
        caches, working = np.zeros((2, 3, len(weights)), np.int64)
        for row, phase in enumerate((phases.prefill, phases.last_step), start=1):
            for place, nbytes in phase.held.items():
                caches[row, self.group_of[place]] += round(nbytes * self.cache_scale)
            has_cache = phase is phases.last_step
            for visit in phase.visits:
                has_cache |= phase.held[visit.place] > 0
                at = (row * has_cache, self.group_of[visit.place])
                working[at] = max(working[at], visit.working_bytes)
        return Needs(weights, caches, working)

    def fits(self, needs: Needs) -> bool:
        return placing.fill(needs, self.rooms) is not None

    def by_layers(self, load: RequestShape) -> Candidate | None:
        """With each layer on one device, if that fits."""
        needs = self.needs(load)
        if (places := placing.place(needs, self.rooms, self._speeds)) is None:
            return None
        devices, plans = [self.line[at] for at in places], []
        away = {place for place, at in self.group_of.items() if devices[at] != devices[0]}
        for built in self.graphs(load, PhaseGraph):
            built.finish(self.runtime, self.place_of_weight, away)
            assignment = [devices[self.group_of[place]] for place in built.places]
            plans.append(evaluate(built.graph, self.cluster, assignment, runtime=self.runtime))
        memory = [needs.on(np.equal(devices, at)) for at in range(len(self.cluster.devices))]
        return Candidate(plans, memory, self.fits, devices)

    def graphs(self, load: RequestShape, kind: type[Built]) -> list[Built]:
        """Of the prefill, the first step and the last."""
        if not load.can_be_recorded():
            raise GraphError(
                f"At most {MOST_ELEMENTS:,} tokens can be planned. Give a smaller batch."
            )
        prefill, first_step, last_step, before_last = self.phases(load)
        setting = (self.model, self.sizes, self.cache_scale, self.runtime, self._works)
        pairs = ((prefill, Phase()), (first_step, prefill), (last_step, before_last))
        return [kind(phase, before.cache_storages, *setting) for phase, before in pairs]

    def max_batch(self, load: RequestShape, fits: Callable[[Needs], bool]) -> int:
        return limits.largest(
            lambda batch: self.probe(load, load._replace(batch=batch)),
            fits,
            load.batch,
            1,
            _MOST,
        )

    def max_length(self, load: RequestShape, fits: Callable[[Needs], bool]) -> int:
        """The prompt is what grows."""
        most = (models.length_limit(self.model) or _MOST) - self.added(load)
        prompt = limits.largest(
            lambda prompt: self.probe(load, load._replace(prompt=prompt)),
            fits,
            load.prompt,
            1,
            most,
        )
        return prompt and prompt + load.generate

    def added(self, load: RequestShape) -> int:
        """The tokens that follow the prompt in its sequence. A decoder of text starts another."""
        has_own = self.model.config.is_encoder_decoder and self.model.main_input_name == "input_ids"
        return 0 if has_own else load.generate

    def probe(self, given: RequestShape, load: RequestShape) -> Needs | None:
        """`None` for a prompt that is too long to record, as when the model loops over it."""
        if load.prompt > 2 * given.prompt:
            phases = self.phases(given if given.can_be_recorded() else given._replace(batch=1))
            whole, one = (sum(len(visit.steps) for visit in phase.visits) for phase in phases[:2])
            if whole > 2 * one or not load._replace(batch=1).can_be_recorded():
                return None
        try:
            return self.needs(load)
        except GraphError:
            return None
