"""The search for a way to serve: over cards, and tensor, pipeline, expert and data parallel sizes.

Layouts are taken cheapest first. The steady-state formula rules out most, and says how many
engines the others need. Only one that it passes has its scheduler simulated.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count, product
from math import ceil, inf, prod
from typing import NamedTuple

import numpy as np

from tensorlogic import _core
from tensorlogic.devices import Cluster
from tensorlogic.devices.presets import Preset
from tensorlogic.llm.batching.parallel import Parallelism
from tensorlogic.llm.engines import cards
from tensorlogic.llm.engines.vllm import Server, Settings, servers, setup_for
from tensorlogic.llm.request import Request

MOST_SHOWN = 8
# Pipelines of these lengths are tried, and one for each machine or each card of a cluster.
_PIPELINES = (1, 2, 3, 4, 6, 8, 16)
# Of a preset of which any number may be used, one engine has at most so many.
_MOST_IN_ONE_ENGINE = 64
# The formula errs low, but at worst it is somewhat under this many times too slow.
_SLACK = 1.2
# A simulation has so many requests for each user, and answers whose lengths vary by this share.
_ROUNDS, _SPREAD = 10, 0.1


class Speed(NamedTuple):
    """Mean TTFT and TPOT, or the targets for them."""

    first_token_ns: float = inf
    token_ns: float = inf

    def tokens_per_second(self, users: int, generate: int) -> float:
        return 1e9 * users * generate / (self.first_token_ns + (generate - 1) * self.token_ns)


class Sizes(NamedTuple):
    """The parallel sizes that the user fixed."""

    tensor: int | None = None
    pipeline: int | None = None
    data: int | None = None
    expert: bool | None = None


class Layout(NamedTuple):
    """Like engines are alike, so with a `preset` the `server` may stand for just one of them."""

    server: Server
    parallelism: Parallelism
    preset: Preset | None

    def estimated(self, users: int) -> Speed:
        """For the busiest engine."""
        settings = self.server.settings
        shape = ceil(users / self.parallelism.data), settings.prompt, settings.generate
        first_token_ns, token_ns = self.server.scheduler.estimate(shape)
        return Speed(first_token_ns + self.server.setup.kernels.overheads.request_ns, token_ns)

    def simulated(self, users: int) -> Speed:
        """Some engines may have one user more. Those of a mixture all go at their pace."""
        fewer, busier = divmod(users, self.parallelism.data)
        if not busier or not fewer or self.server.setup.model.experts:
            return self._of_one_engine(ceil(users / self.parallelism.data))
        speeds = [self._of_one_engine(fewer), self._of_one_engine(fewer + 1)]
        counts = [fewer * (self.parallelism.data - busier), (fewer + 1) * busier]
        generate = self.server.settings.generate
        rates = [
            own.tokens_per_second(count, generate)
            for own, count in zip(speeds, counts, strict=True)
        ]
        return Speed(*np.average(speeds, 0, rates).tolist())

    def _of_one_engine(self, users: int) -> Speed:
        """As `vllm bench serve` measures it: the users start together, and every request counts."""
        server, present = self.server, min(users, 2 * self.server.max_sequences)
        shape = present, server.settings.prompt, server.settings.generate
        answers = server.scheduler.simulate(shape, _ROUNDS * present, _SPREAD)
        asked, first, last, tokens = np.array(answers).T
        later = (tokens - 1).sum()
        token_ns = (last - first).sum() / later if later else self.estimated(1).token_ns
        # Each user beyond those simulated adds the time between two answers to every wait.
        queueing = (users - present) * (last - asked).mean() / present
        waiting = (first - asked).mean() + queueing + server.setup.kernels.overheads.request_ns
        return Speed(float(waiting), float(token_ns))

    def judged(self, speed: Speed, users: int, targets: Speed) -> Speed:
        """Making users wait must not meet a target for TPOT: with none for TTFT, turns count."""
        turns = max(1, users / (self.parallelism.data * self.server.max_sequences))
        return (
            speed._replace(token_ns=speed.token_ns * turns)
            if targets.first_token_ns == inf
            else speed
        )

    def over(self, speed: Speed, users: int, targets: Speed) -> float:
        """How many times the targets it takes, for the one that it is further from."""
        return max(
            own / target
            for own, target in zip(self.judged(speed, users, targets), targets, strict=True)
        )

    def may_meet(self, users: int, targets: Speed) -> bool:
        return self.over(self.estimated(users), users, targets) <= _SLACK

    def meeting(self, users: int, targets: Speed) -> Speed | None:
        """Its simulated speed, if that meets the targets."""
        if not self.may_meet(users, targets):
            return None
        speed = self.simulated(users)
        return speed if self.over(speed, users, targets) <= 1 else None

    def price(self, prices: Mapping[str, float]) -> float:
        if self.preset:
            return prices[self.preset.name] * self.parallelism.cards
        return sum(prices[spec.preset or spec.type] for spec in self.server.specs)

    def whole(self) -> Server:
        """With all its engines, on a cluster of just its cards if any number may be used."""
        if self.preset is None:
            return self.server
        return _on_new_cluster(
            self.server.setup.request, self.preset, self.parallelism, self.server.settings
        )[0]


_cluster = lru_cache(maxsize=1024)(Cluster)


def _on_new_cluster(
    request: Request, preset: Preset, parallelism: Parallelism, settings: Settings
) -> list[Server]:
    tensor, pipeline, _, _ = parallelism
    shares = range(preset.per_machine, 0, -1)
    share = next(
        own
        for own in shares
        if cards.is_even_share(own, parallelism.cards, tensor, tensor * pipeline)
    )
    cluster = _cluster(f"{parallelism.cards // share}x{share}x{preset.name}")
    return servers(replace(request, cluster=cluster), parallelism, settings)


Found = tuple[Layout, Speed]


class Search:
    """On the request's cluster, or with `presets` on any number of cards of one of those."""

    def __init__(
        self, request: Request, presets: Sequence[Preset], sizes: Sizes, settings: Settings
    ) -> None:
        self.request, self.sizes, self._settings = request, sizes, settings
        self._presets: Sequence[Preset | None] = presets or [None]
        self.users, self.is_on_a_cluster = request.shape.batch, not presets
        self._has_experts = any(own.experts for own in request.checkpoint.matrices)
        # Every layout that was tried and has room, and the servers that have none.
        self.tried: list[Layout] = []
        self.too_small: list[Server] = []
        # Why some cards cannot run the model at all.
        self.refusals: list[str] = []

    def _most_cards(self, preset: Preset | None) -> int:
        return (
            _core.MAX_DEVICES
            if preset
            else len(cards.usable(self.request.cluster._hardware.devices))
        )

    def starts(self) -> Iterator[tuple[Preset | None, Parallelism]]:
        """Each with the fewest engines allowed."""
        sizes, machines = self.sizes, cards.by_machine(self.request.cluster._hardware.devices)
        for preset in self._presets:
            most = _MOST_IN_ONE_ENGINE if preset else self._most_cards(None)
            widest = preset.per_machine if preset else max(map(len, machines))
            own = () if preset else (len(machines), most)
            for parallelism in product(
                [sizes.tensor] if sizes.tensor else range(1, widest + 1),
                [sizes.pipeline] if sizes.pipeline else sorted({*_PIPELINES, *own}),
                [sizes.data or 1],
                [False, True] if sizes.expert is None else [sizes.expert],
            ):
                start = Parallelism(*parallelism)
                if start.tensor * start.pipeline <= most and start.cards <= self._most_cards(
                    preset
                ):
                    yield preset, start

    def _layouts(self, preset: Preset | None, parallelism: Parallelism) -> list[Layout]:
        """Those that vLLM can run, and that have room."""
        request, has_experts = self.request, self._has_experts
        if parallelism.expert and not has_experts:
            return []
        if preset is None:
            found = servers(request, parallelism, self._settings)
        else:
            setup = setup_for(request, _cluster(preset.name)._hardware.devices)
            own = parallelism if has_experts else parallelism._replace(data=1)
            is_possible = own.cards <= _MOST_IN_ONE_ENGINE and own.divides(setup.model)
            found = _on_new_cluster(request, preset, own, self._settings) if is_possible else []
        self.refusals += [own.setup.refusal for own in found if own.setup.refusal]
        found = [own for own in found if not own.setup.refusal]
        self.too_small += [own for own in found if not own.max_sequences]
        layouts = [Layout(own, parallelism, preset) for own in found if own.max_sequences]
        self.tried += layouts
        return layouts

    def _engine_counts(self, preset: Preset | None, parallelism: Parallelism) -> Sequence[int]:
        """Those above its own. The engines of a mixture exchange tokens, so they are doubled."""
        most = min(self.users, self._most_cards(preset) * parallelism.data // parallelism.cards)
        counts = range(parallelism.data + 1, 0 if self.sizes.data else most + 1)
        if self._has_experts:
            return [own for own in counts if own.bit_count() == 1 or (own == most and not preset)]
        return counts

    def largest(self, targets: Speed) -> list[Layout]:
        """The layouts that were tried, with as many engines as could be of use."""
        if self._has_experts:
            # Each count of engines takes a plan of its own, so only the fastest card gets any.
            fastest = min(self.tried, key=lambda own: own.over(own.estimated(1), 1, targets)).preset
            sizes: dict[Parallelism, None] = {}
            for layout in (own for own in self.tried if own.preset is fastest):
                counts = self._engine_counts(fastest, layout.parallelism)
                sizes |= dict.fromkeys(layout.parallelism._replace(data=data) for data in counts)
            for parallelism in sizes:
                self._layouts(fastest, parallelism)
            return self.tried
        largest = []
        for layout in [*self.tried]:
            fewer_and_fewer = reversed(self._engine_counts(layout.preset, layout.parallelism))
            larger = (layout.parallelism._replace(data=data) for data in fewer_and_fewer)
            if layout.preset:
                largest.append(layout._replace(parallelism=next(larger, layout.parallelism)))
            else:
                largest += next(
                    filter(None, (self._layouts(None, own) for own in larger)), [layout]
                )
        return largest

    def best(
        self,
        targets: Speed,
        prices: Mapping[str, float] | None,
        progress: Callable[[int, int], None],
    ) -> list[Found]:
        """Best first. It is empty if no layout has room, or none meets the targets."""
        return (
            self._fastest(progress)
            if targets == Speed()
            else self._cheapest(targets, prices, progress)
        )

    def possible(self) -> list[Parallelism]:
        """The sizes that the model and the cards can take, whatever the memory."""
        preset, every = self._presets[0], self.request.cluster._hardware.devices
        model, most = (
            setup_for(self.request, every[:1]).model,
            min(self._most_cards(preset), _MOST_IN_ONE_ENGINE),
        )
        counts = [own for own in product(range(1, most + 1), repeat=3) if prod(own) <= most]
        sizes = (Parallelism._make((*own, expert)) for own in counts for expert in (False, True))
        return [
            own
            for own in sizes
            if own.divides(model)
            and (preset or cards.choices(every, own.cards, own.tensor, own.tensor * own.pipeline))
        ]

    def _fastest(self, progress: Callable[[int, int], None]) -> list[Found]:
        """By tokens per second. More cards must gain more than a tie."""
        starts, generate = [*self.starts()], self._settings.generate
        for done, (preset, start) in enumerate(starts):
            progress(done, len(starts))
            counts = self._engine_counts(preset, start)
            for data in (
                start.data,
                *(own for own in counts if own.bit_count() == 1 or own == counts[-1]),
            ):
                self._layouts(preset, start._replace(data=data))

        def ranked(found: list[Found]) -> list[Found]:
            rates = [speed.tokens_per_second(self.users, generate) for _, speed in found]
            tied = max(rates, default=0) / (1 + _core.TIE_MARGIN)
            keys = [
                (0, own.parallelism.cards, -rate) if rate >= tied else (1, 0, -rate)
                for (own, _), rate in zip(found, rates, strict=True)
            ]
            return [found[at] for at in sorted(range(len(found)), key=keys.__getitem__)]

        promising = ranked([(own, own.estimated(self.users)) for own in self.tried])
        return ranked([(own, own.simulated(self.users)) for own, _ in promising[: 4 * MOST_SHOWN]])[
            :MOST_SHOWN
        ]

    def _cheapest(
        self,
        targets: Speed,
        prices: Mapping[str, float] | None,
        progress: Callable[[int, int], None],
    ) -> list[Found]:
        """Of those that meet the targets, by price or else cards, and then by throughput."""
        turns, found = count(), list[tuple[float, Found]]()
        queue: list[tuple[float, int, Preset | None, Parallelism]] = []

        def push(preset: Preset | None, parallelism: Parallelism) -> None:
            each = 1 if prices is None else prices[preset.name] if preset else min(prices.values())
            heapq.heappush(queue, (each * parallelism.cards, next(turns), preset, parallelism))

        for start in self.starts():
            push(*start)
        for done in count():
            enough = sorted(cost for cost, _ in found)[MOST_SHOWN - 1 :]
            if not queue or (enough and queue[0][0] > enough[0]):
                break
            progress(done, done + len(queue))
            _, _, preset, parallelism = heapq.heappop(queue)
            layouts, before = self._layouts(preset, parallelism), len(found)
            for layout in layouts:
                if speed := layout.meeting(self.users, targets):
                    found.append(
                        (layout.price(prices) if prices else parallelism.cards, (layout, speed))
                    )
            # On a mixed cluster, more of the cheaper cards may still be worth trying.
            missed = [
                own for own in layouts if all(own is not met for _, (met, _) in found[before:])
            ]
            if (missed or not layouts) and (
                data := self._more_engines(preset, parallelism, missed, targets)
            ):
                push(preset, parallelism._replace(data=data))
        found.sort(
            key=lambda own: (
                own[0],
                -own[1][1].tokens_per_second(self.users, self._settings.generate),
            )
        )
        return [own for _, own in found[:MOST_SHOWN]]

    def _more_engines(
        self, preset: Preset | None, parallelism: Parallelism, layouts: list[Layout], targets: Speed
    ) -> int | None:
        """The next number of them that may meet the targets."""
        counts = self._engine_counts(preset, parallelism)
        if self._has_experts:
            # They also share the weights, but each user's own tokens gain little.
            is_hopeless = layouts and all(
                own.over(own.estimated(1), 1, targets) > 2 for own in layouts
            )
            return None if is_hopeless or not counts else counts[0]
        if not layouts:
            # This many may only have failed to divide among the machines.
            return counts[0] if counts and not preset and parallelism.data > 1 else None

        def scaled(data: int) -> list[Layout]:
            return [own._replace(parallelism=parallelism._replace(data=data)) for own in layouts]

        def may_meet(data: int) -> bool:
            return any(own.may_meet(self.users, targets) for own in scaled(data))

        def meets(data: int) -> bool:
            return any(own.meeting(self.users, targets) for own in scaled(data))

        at = bisect_left(counts, True, key=may_meet)
        if at == 0 and (near := counts[: 1 + parallelism.data // 4]):
            # Simulations are slow, so it looks only a little ahead, as cheaper layouts may do.
            at = bisect_left(near, True, key=meets) if meets(near[-1]) else len(near)
        return counts[at] if at < len(counts) else None
