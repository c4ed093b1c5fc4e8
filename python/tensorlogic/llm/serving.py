"""`plan_serving`, and its answer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from math import inf, isfinite
from numbers import Real
from typing import Any

import numpy as np
import torch

from tensorlogic._files import StrPath
from tensorlogic._numbers import amount, per_second
from tensorlogic.devices import Cluster, Devices, presets, units
from tensorlogic.devices.presets import Preset
from tensorlogic.errors import GraphError, PlacementError
from tensorlogic.llm import models, unserved
from tensorlogic.llm.checkpoint import Checkpoint
from tensorlogic.llm.engines.cards import usable
from tensorlogic.llm.engines.vllm import Server, Settings
from tensorlogic.llm.generation import generating
from tensorlogic.llm.layouts import Layout, Search, Sizes, Speed
from tensorlogic.llm.request import GENERATE, PROMPT, Request, checked_shape, checked_types
from tensorlogic.report import serving as report
from tensorlogic.report.figures import device_figures

MOST_USERS = 1_000_000


def plan_serving(
    model: Any,
    *,
    devices: Devices | None = None,
    cards: str | Sequence[str] | None = None,
    users: int = 1,
    prompt: int = PROMPT,
    generate: int = GENERATE,
    ttft: str | None = None,
    tpot: str | None = None,
    dtype: str | torch.dtype | None = None,
    quantization: str | None = None,
    cache_dtype: str | torch.dtype | None = None,
    max_model_len: int | None = None,
    gpu_memory_utilization: float | None = None,
    tensor_parallel: int | None = None,
    pipeline_parallel: int | None = None,
    data_parallel: int | None = None,
    expert_parallel: bool | None = None,
    prices: Mapping[str, float] | None = None,
) -> "Serving":
    """The cards and the layout on which vLLM best serves so many users, and the command for it.

    Give `devices`, by default `local`; or `cards`, presets of which any number may be used, or
    `all`. Each user sends a `prompt` (1,024 tokens), gets `generate` more (256), and asks again.
    With targets for the mean `ttft` or `tpot`, such as "30 ms", the best is the cheapest that meets
    them: by `prices` for a card and hour, or else by the number of cards. Without targets it has
    the most tokens per second. Parallel sizes are chosen unless given. The other arguments are as
    in `plan_generation` and in vLLM.
    """
    return search(**locals())


def search(
    model: Any, progress: Callable[[int, int], None] = lambda *_: None, **given: Any
) -> "Serving":
    """`given` has every argument of `plan_serving`."""
    targets = Speed(_target(given["ttft"], "ttft"), _target(given["tpot"], "tpot"))
    prices = _prices(given["prices"])
    chosen = _presets(given["cards"], given["devices"], targets, prices)
    finder = _finder(model, chosen, given)
    if prices is not None:
        specs = usable(finder.request.cluster._hardware.devices).values()
        names = {own.name for own in chosen} or {own.preset or own.type for own in specs}
        if unpriced := sorted(names - prices.keys()):
            raise PlacementError(
                f"There is no price for {', '.join(unpriced)}. Give one, or leave that card out."
            )
    if found := finder.best(targets, prices, progress):
        best, *others = (Serving(finder, *own, targets, prices) for own in found)
        best.alternatives = others
        return best
    if finder.tried:
        raise unserved.too_slow(finder, targets)
    if finder.too_small:
        checkpoint = finder.request.checkpoint
        raise unserved.too_large(
            finder, targets, lambda **own: _finder(checkpoint, chosen, given | own)
        )
    if finder.refusals:
        raise PlacementError(finder.refusals[0])
    count = None if chosen else len(usable(finder.request.cluster._hardware.devices))
    raise unserved.impossible(finder.sizes, finder.possible(), count)


def _finder(model: Any, chosen: list[Preset], given: Mapping[str, Any]) -> Search:
    types = checked_types(given["dtype"], given["quantization"], given["cache_dtype"])
    devices = given["devices"]
    cluster = Cluster(chosen[0].name if chosen else "local" if devices is None else devices)
    counts = [_count(given[f"{name}_parallel"], f"{name}_parallel") for name in Sizes._fields[:3]]
    if not isinstance(expert := given["expert_parallel"], bool | None):
        raise PlacementError(f"expert_parallel is True or False, as in vLLM, not {expert!r}.")
    if any(spec.bandwidth is None for spec in cluster._hardware.devices):
        raise PlacementError("Bare devices have no speed to serve at. Name cards, as in '2xH100'.")
    if not 1 <= (users := amount(given["users"], "users")) <= MOST_USERS:
        raise GraphError(f"users must be from 1 to {MOST_USERS:,}, not {users:,}.")
    checkpoint = generating(model)
    shape = checked_shape(
        checkpoint.model(checkpoint.dtype), users, given["prompt"], given["generate"]
    )
    longest = _longest(checkpoint, shape.prompt + shape.generate, given["max_model_len"])
    settings = Settings(
        longest, shape.prompt, shape.generate, _utilization(given["gpu_memory_utilization"])
    )
    return Search(
        Request(checkpoint, cluster, shape, **types),
        chosen,
        Sizes._make((*counts, expert)),
        settings,
    )


def _target(value: object, name: str) -> float:
    if value is not None and not (time_ns := units.time(value, name)):
        raise PlacementError(f"{name} must be more than 0, as in '30 ms'.")
    return inf if value is None else time_ns


def _count(value: Any, name: str) -> int | None:
    if value is not None and not amount(value, name):
        raise PlacementError(f"{name} must be 1 or more. Leave it out to have it chosen.")
    return value and int(value)


def _is_positive(value: object) -> bool:
    return (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and isfinite(value)
        and float(value) > 0
    )


def _utilization(value: Any) -> float | None:
    if value is not None and not (_is_positive(value) and value <= 1):
        raise PlacementError(
            f"gpu_memory_utilization is a share from 0 to 1, such as 0.9, not {value!r}."
        )
    return value and float(value)


def _longest(checkpoint: Checkpoint, usual: int, given: int | None) -> int:
    longest = usual if given is None else amount(given, "max_model_len")
    limit = models.length_limit(checkpoint.model(checkpoint.dtype))
    if not usual <= longest <= (limit or inf):
        most = f" and at most the model's limit of {limit:,}" if limit else ""
        raise GraphError(
            f"max_model_len must be at least prompt + generate, which is {usual:,}{most}."
        )
    return longest


def _prices(given: Mapping[str, Any] | None) -> dict[str, float] | None:
    if not isinstance(given, Mapping | None) or not all(map(_is_positive, (given or {}).values())):
        raise PlacementError(
            "prices are numbers above 0, for one card and hour, as in {'H100': 2.5}."
        )
    if not given:
        return None
    return {
        name if name == "gpu" else presets.find(str(name)).name: float(own)
        for name, own in given.items()
    }


def _presets(
    cards: Any, devices: object, targets: Speed, prices: Mapping[str, float] | None
) -> list[Preset]:
    if cards is None:
        return []
    if devices is not None:
        raise PlacementError("Give devices that you have, or cards to choose from, but not both.")
    if targets == Speed():
        raise PlacementError(
            "With cards, more is always faster. Give a target too, such as a tpot of '30 ms'."
        )
    listed = (
        cards
        if isinstance(cards, Iterable) and not isinstance(cards, str)
        else str(cards).split(",")
    )
    names = [str(name).strip() for name in listed]
    if [name.lower() for name in names] == ["all"]:
        return [own for own in presets.ALL if (own.name in prices if prices else own.capability)]
    if not any(names):
        raise PlacementError("cards is empty. Name presets, such as 'H100,L40S', or write 'all'.")
    return [*{own.name: own for own in map(presets.find, filter(None, names))}.values()]


class Serving:
    """What `plan_serving` predicts for one layout. Times are nanoseconds and sizes are bytes."""

    def __init__(
        self,
        finder: Search,
        layout: Layout,
        speed: Speed,
        targets: Speed,
        prices: Mapping[str, float] | None,
    ) -> None:
        self._finder, self._layout, self._targets = finder, layout, targets
        self.tensor_parallel, self.pipeline_parallel, self.data_parallel, self.expert_parallel = (
            layout.parallelism
        )
        # The means of TTFT and TPOT, and all users' output together.
        self.first_token_ns, self.token_ns = map(round, speed)
        self.tokens_per_second = speed.tokens_per_second(
            finder.users, layout.server.settings.generate
        )
        # The sequences of `max_model_len` that one engine's pool holds, as vLLM logs it.
        self.max_concurrency = layout.server.max_concurrency
        self.price_per_hour = layout.price(prices) if prices else None
        # The next best layouts, which have none of their own.
        self.alternatives: list[Serving] = []

    @cached_property
    def _server(self) -> Server:
        return self._layout.whole()

    @property
    def cluster(self) -> Cluster:
        """The `devices` that were given, or as many of one of the `cards` as it takes."""
        return self._server.cluster

    @property
    def memory(self) -> list[dict[str, int]]:
        """For each device, bytes by role. `kv_cache` is the whole pool."""
        return [own._asdict() for own in self._server.memory()]

    @property
    def launch(self) -> str | None:
        """The command, with a line for each machine. `None` if it needs another checkpoint."""
        return self._server.launch

    @cached_property
    def max_users(self) -> int:
        """The most within the targets, or without any, the most that never wait."""
        return unserved.most_users(self._layout, self._targets, self._finder.users)

    def summary(self) -> str:
        return report.summarize(self._view)

    def write_report(self, path: StrPath) -> None:
        """An offline page, which plots each user's speed against each card's throughput."""
        report.page(self._view, [own._sweep() for own in (self, *self.alternatives)]).write(path)

    def _sweep(self) -> list[report.Point]:
        layout, users, generate = (
            self._layout,
            self._finder.users,
            self._layout.server.settings.generate,
        )
        most = layout.server.max_sequences * self.data_parallel
        counts = {
            users,
            *(np.geomspace(1, layout.server.max_sequences, 9).round() * self.data_parallel)
            .astype(int)
            .tolist(),
        }
        speeds = {own: layout.simulated(own) for own in sorted(counts) if own <= max(most, users)}
        return [
            report.Point(
                own, *speed, speed.tokens_per_second(own, generate) / layout.parallelism.cards
            )
            for own, speed in speeds.items()
        ]

    def _row(self) -> report.Row:
        layout = self._layout
        return report.Row(
            report.cards_of(layout.server.specs, layout.parallelism),
            str(layout.parallelism),
            self.first_token_ns,
            self.token_ns,
            self.tokens_per_second,
            self.price_per_hour,
        )

    @cached_property
    def _view(self) -> report.ServingView:
        server, checkpoint = self._server, self._finder.request.checkpoint
        memory = zip(self.cluster._hardware.devices, server.memory(), strict=True)
        return report.ServingView(
            name=checkpoint.name or checkpoint.model_class.__name__,
            load=self._finder.request.shape,
            dtype=server.setup.types,
            targets=self._targets,
            rows=[own._row() for own in (self, *self.alternatives)],
            max_users=self.max_users,
            running=server.max_sequences * self.data_parallel,
            devices=[(spec, own) for spec, own in memory if any(own)],
            launch=self.launch,
            notes=[*server.notes(), *checkpoint.notes()],
        )

    def _figures(self) -> dict[str, Any]:
        view = self._view
        targets = (None if own == float("inf") else own for own in view.targets)
        return {
            "model": view.name,
            "dtype": view.dtype,
            **dict(zip(("users", "prompt", "generate"), view.load, strict=True)),
            **dict(zip(("ttft_target_ns", "tpot_target_ns"), targets, strict=True)),
            "devices": device_figures(spec for spec, _ in view.devices),
            **self._layout_figures(),
            "alternatives": [own._layout_figures() for own in self.alternatives],
            "notes": report.notes(view),
        }

    def _layout_figures(self) -> dict[str, Any]:
        names = (
            *(f"{name}_parallel" for name in Sizes._fields),
            *("first_token_ns", "token_ns", "tokens_per_second", "max_concurrency", "max_users"),
            *("price_per_hour", "memory", "launch"),
        )
        figures = {"cards": self._row().cards} | {name: getattr(self, name) for name in names}
        return figures | {
            "tokens_per_second_per_user": per_second(self.token_ns),
            "peak_bytes": [sum(own.values()) for own in self.memory],
        }

    def __repr__(self) -> str:
        return f"<Serving: {report.named(self._layout.server.specs, self._layout.parallelism)}>"
