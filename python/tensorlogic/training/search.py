"""The search for a recipe: every layout and micro-batch, each with the core's best checkpoints."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache
from math import isqrt
from typing import NamedTuple

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic.errors import PlacementError
from tensorlogic.llm.engines import cards
from tensorlogic.training import adapters
from tensorlogic.training.examples import UserExample
from tensorlogic.training.layers import batch_norms
from tensorlogic.training.request import MOST_TOKENS, Request
from tensorlogic.training.workload import MicroBatch, UnrecordedError, Variant


class Layout(NamedTuple):
    parallelism: str
    # Each rank's position in the cluster.
    devices: tuple[int, ...]


class Candidate(NamedTuple):
    layout: Layout
    micro_batch: int
    accumulation: int
    plan: _core.TrainingPlan
    # The least capacity among its devices.
    capacity_bytes: float

    @property
    def needs_bytes(self) -> int:
        return self.plan.peak_bytes + self.plan.margin_bytes

    @property
    def spare_bytes(self) -> float:
        return self.capacity_bytes - self.needs_bytes


class Search:
    def __init__(self, request: Request) -> None:
        self.request, self.workload = request, request.workload
        self._training, self._timed = cache(self._make_training), cache(self._time)
        # What could not be tried, and why.
        self.notes: dict[str, None] = {}
        self.layouts = self._layouts()

    def _layouts(self) -> list[Layout]:
        """The simplest first."""
        request, usable = self.request, cards.usable(self.request.specs)
        asked, count = request.parallelism, len(usable)
        if asked in ("ddp", "fsdp") and count == 1:
            raise PlacementError(f"{asked.upper()} needs two or more devices, such as 2xH100.")
        if asked != "none" and request.batch % count:
            raise PlacementError(
                f"{count} devices cannot share a batch of {request.batch:,} equally. Give a batch "
                f"of {-(-request.batch // count) * count:,}, or the parallelism none to use one."
            )
        layouts = [Layout("none", (at,)) for at in sorted(self._one_of_each_kind((*usable,)))]
        layouts += [Layout(name, (*usable,)) for name in ("ddp", "fsdp") if count > 1]
        layouts = [own for own in layouts if asked in (None, own.parallelism)]
        if layouts[-1].parallelism == "fsdp" and (obstacle := self._fsdp_obstacle()):
            if asked:
                raise PlacementError(f"FSDP {obstacle}. Use DDP, or one card.")
            self.notes[f"FSDP was not tried: it {obstacle}."] = None
            layouts.pop()
        if possible := [own for own in layouts if self._micro_batches(own)]:
            return possible
        ranks, size = len(layouts[0].devices), self._fixed_micro_batch()
        why = "" if request.micro_batch else ", which batch norm ties to the example's size"
        raise PlacementError(
            f"A batch of {request.batch:,} on {text.plural(ranks, 'device')} is not a whole number "
            f"of micro-batches of {size}{why}. Give a batch that is a multiple of "
            f"{ranks * (size or 1):,}, or another micro_batch."
        )

    def _fsdp_obstacle(self) -> str | None:
        model, layers = self.workload.model, self.workload.layers
        if self.request.optimizer == "adafactor":
            return "does not work with Adafactor"
        if any(own.ndim == 0 for own in model.parameters()):
            return "cannot shard the model's scalar parameters"
        quantized = (own for own in model.parameters() if adapters.is_quantized(own))
        stored = self.request.checkpoint and self.request.checkpoint.quantization
        if stored or not all(own.is_floating_point() for own in quantized):
            return "cannot shard weights that were quantized before"
        uses = Counter(own for _, own in model.named_parameters(remove_duplicate=False))
        for layer in layers.values():
            inside = Counter(own for _, own in layer.named_parameters(remove_duplicate=False))
            if any(count < uses[own] for own, count in inside.items()):
                return "cannot shard layers that share parameters"
        if not all(own.is_contiguous() for own in model.parameters()):
            return "cannot shard parameters that are not contiguous, as under channels_last"
        trained_dtypes = defaultdict[int | None, set[object]](set)
        for own, weight in zip(model.parameters(), self.workload.weights(), strict=False):
            if weight.is_trained:
                trained_dtypes[weight.layer].add(own.dtype)
        if any(len(types) > 1 for types in trained_dtypes.values()):
            return "needs the trained parameters of a layer, and all the others, to have one dtype"
        example = self.request.example
        if (
            isinstance(example, UserExample)
            and self.recording(example.samples, Variant.PLAIN).writes_to_view
        ):
            return "loses track of a layer whose result is a view that is then changed in place"
        return None

    def _fixed_micro_batch(self) -> int | None:
        """The only size allowed, if any. With batch norm, another size would change the results."""
        request = self.request
        if request.micro_batch or not batch_norms(self.workload.model):
            return request.micro_batch
        if isinstance(request.example, UserExample):
            return request.example.samples
        ranks = 1 if request.parallelism == "none" else len(cards.usable(request.specs))
        return request.batch // ranks

    def _micro_batches(self, layout: Layout) -> list[int]:
        """The sizes to try, in ascending order."""
        share, fixed = self.request.batch // len(layout.devices), self._fixed_micro_batch()
        if fixed:
            return [] if share % fixed else [fixed]
        small = [size for size in range(1, isqrt(share) + 1) if share % size == 0]
        sizes = sorted({*small, *(share // size for size in small)})
        return [size for size in sizes if size * (self.request.length or 1) <= MOST_TOKENS]

    def at_length(self, length: int) -> "Search":
        return Search(replace(self.request, length=length))

    def recording(self, micro_batch: int, variant: Variant) -> MicroBatch:
        return self.workload.micro_batch(micro_batch, self.request.length, variant)

    def variants(self, layers: Collection[int] | None) -> tuple[Variant, Variant]:
        """Of the layers that are not checkpointed, and of those that are. One may be both."""
        if layers is not None and len(layers) in (0, len(self.workload.layers)):
            return (Variant.RECOMPUTING,) * 2 if layers else (Variant.PLAIN,) * 2
        return Variant.KEEPING, Variant.RECOMPUTING

    def _one_of_each_kind(self, devices: tuple[int, ...]) -> tuple[int, ...]:
        kinds = {cards.kind_of(self.request.specs[at]): at for at in reversed(devices)}
        return tuple(kinds.values())

    def _time(self, devices: tuple[int, ...], size: int, variant: Variant) -> _core.MicroBatch:
        return self.recording(size, variant).on(self.request.cluster, devices)

    def _make_training(
        self, layout: Layout, trained: tuple[tuple[tuple[int, ...], object], ...]
    ) -> _core.Training:
        cluster = self.request.cluster
        shards = len(layout.devices) if layout.parallelism == "fsdp" else 1
        local = tuple(
            ((*(-(-n // shards) for n in shape[:1]), *shape[1:]), dtype) for shape, dtype in trained
        )
        allocations, kernels = self.workload.update(self.request.optimizer, local)
        time_ns = max(kernels.time_ns(cluster, at) for at in self._one_of_each_kind(layout.devices))
        weights = self.workload.weights()
        return _core.Training(
            cluster._native, layout.devices, layout.parallelism, weights, allocations, time_ns
        )

    def evaluate(
        self, layout: Layout, size: int, layers: tuple[int, ...] | None
    ) -> Candidate | None:
        """With these layers checkpointed; or with the fastest choice that fits, if there is one."""
        devices, variants = self._one_of_each_kind(layout.devices), self.variants(layers)
        plain, checkpointed = (self._timed(devices, size, own) for own in variants)
        with_gradients = self.recording(size, variants[0]).with_gradients
        trained = tuple((tuple(own.shape), own.dtype) for own in with_gradients)
        accumulation = self.request.batch // (size * len(layout.devices))
        plan = self._training(layout, trained).plan(plain, checkpointed, accumulation, layers)
        capacity = min(cards.capacity(self.request.specs, [at]) for at in layout.devices)
        return plan and Candidate(layout, size, accumulation, plan, capacity)

    def _attempt(
        self, layout: Layout, size: int, layers: tuple[int, ...] | None
    ) -> Candidate | None:
        """As `evaluate`, but `None` if the model fails on a size or checkpoints that we chose."""
        try:
            return self.evaluate(layout, size, layers)
        except UnrecordedError as error:
            example, cause = self.request.example, str(error).splitlines()[-1]
            if layers != () and self.request.checkpointed is None:
                if self._attempt(layout, size, ()):
                    self.notes[f"The layers cannot be checkpointed. {cause}"] = None
            elif (
                isinstance(example, UserExample)
                and size != example.samples
                and not self.request.micro_batch
            ):
                self.recording(example.samples, Variant.PLAIN)
                self.notes["The model or the loss refuses some sizes of micro-batch."] = None
            else:
                raise
            return None

    def fastest(self, progress: Callable[[int, int], None]) -> list[Candidate]:
        """For each layout in which anything fits, its fastest recipe. The best comes first."""
        found, total = [], sum(len(self._micro_batches(own)) for own in self.layouts)
        done = 0
        for layout in self.layouts:
            best, sizes, has_room = None, self._micro_batches(layout), True
            for size in sizes:
                progress(done := done + 1, total)
                # Memory grows with the micro-batch, but the largest needs no gradient accumulation.
                if not has_room and size != sizes[-1]:
                    continue
                own = self._attempt(layout, size, self.request.checkpointed or ())
                if own is None or (best and own.plan.step_ns > best.plan.step_ns):
                    continue
                if not own.plan.fits and self.request.checkpointed is None:
                    own = self._attempt(layout, size, None)
                has_room = own is not None and own.plan.fits
                if own and has_room and (best is None or own.plan.step_ns <= best.plan.step_ns):
                    best = own
            if best:
                found.append(best)
        return sorted(found, key=lambda own: own.plan.step_ns)

    def leanest(self) -> Candidate:
        """The recipe with the most memory to spare, even if it does not fit."""
        found = [*self._low_memory_candidates()]
        if not found:
            raise PlacementError(
                "The model or the loss takes only micro-batches of the example's size. Give a "
                "batch that is a multiple of that on each device."
            )
        return max(found, key=lambda own: own.spare_bytes)

    def _low_memory_candidates(self) -> Iterator[Candidate]:
        chosen = self.request.checkpointed
        layers = tuple(range(len(self.workload.layers))) if chosen is None else chosen
        for layout in self.layouts:
            sizes = self._micro_batches(layout)
            tried = (
                self._attempt(layout, size, layers) or self._attempt(layout, size, chosen or ())
                for size in sizes
            )
            if (least := next(filter(None, tried), None)) is None:
                continue
            yield least
            # Without accumulation, the gradients are not there when the activations are greatest.
            peak, growth = least.plan.peak, sizes[-1] / least.micro_batch - 1
            may_gain = growth * peak.activations < 2 * peak.gradients
            if may_gain and (whole := self._attempt(layout, sizes[-1], layers)):
                yield whole
