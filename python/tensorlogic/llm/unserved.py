"""Why no layout serves a load, and what would have to give."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

from tensorlogic import _text as text
from tensorlogic._numbers import bisected
from tensorlogic.errors import DoesNotFitError, PlacementError
from tensorlogic.llm.batching.parallel import Parallelism
from tensorlogic.llm.engines.vllm import Server
from tensorlogic.llm.layouts import MOST_SHOWN, Layout, Search, Sizes, Speed
from tensorlogic.report.serving import named

_ARGUMENTS = ("tensor_parallel", "pipeline_parallel", "data_parallel", "expert_parallel")
Remedies = dict[str, dict[str, Any]]


def most_users(layout: Layout, targets: Speed, known: int = 0) -> int:
    """The most within the targets, given that `known` are. Without any, all that run at once."""
    if targets == Speed():
        return layout.server.max_sequences * layout.parallelism.data

    def meets(users: int) -> bool:
        return layout.meeting(users, targets) is not None

    high = max(1, 2 * known)
    while meets(high):
        known, high = high, 2 * high
    return bisected(meets, known, high)


def _nearest(search: Search, targets: Speed) -> list[tuple[Layout, Speed]]:
    """The nearest to the targets first."""
    users, layouts = search.users, search.largest(targets)
    layouts = sorted(layouts, key=lambda own: own.over(own.estimated(users), users, targets))
    simulated = [(own, own.simulated(users)) for own in layouts[: 8 * MOST_SHOWN]]
    return sorted(
        simulated,
        key=lambda own: (round(own[0].over(own[1], users, targets), 2), own[0].parallelism.cards),
    )


def _loosened(layout: Layout, speed: Speed, users: int, targets: Speed) -> Remedies:
    """The targets that it misses, rounded up to what it would meet."""
    looser = {}
    for name, own, target in zip(
        ("ttft", "tpot"), layout.judged(speed, users, targets), targets, strict=True
    ):
        if own > target:
            unit, scale = ("s", 1e9) if own > 1e10 else ("ms", 1e6)
            looser[name] = f"{ceil(10 * own / scale) / 10:.1f} {unit}"
    words = " and ".join(f"a {name.upper()} of {own}" for name, own in looser.items())
    return {words: looser} if looser else {}


def too_slow(search: Search, targets: Speed) -> DoesNotFitError:
    nearest, users = _nearest(search, targets), search.users
    layout, speed = nearest[0]
    remedies = _loosened(layout, speed, users, targets)
    if 0 < (fewer := max(most_users(own, targets) for own, _ in nearest[:MOST_SHOWN])) < users:
        remedies[text.plural(fewer, "user")] = {"users": fewer}
    lines = [
        f"No layout meets the targets for {text.plural(users, 'user')}. The nearest is "
        f"{named(layout.server.specs, layout.parallelism)}, with a TTFT of "
        f"{text.duration(speed.first_token_ns)} and a TPOT of {text.duration(speed.token_ns)}."
    ]
    if layout.judged(speed, users, targets) != speed:
        lines.append("Not all users can run at once there, and their turns count towards TPOT.")
    return _error(lines, remedies)


def too_large(search: Search, targets: Speed, changed: Callable[..., Search]) -> DoesNotFitError:
    """`changed` gives a search with other arguments."""

    def excess(server: Server) -> int:
        _, needs, share = server.needs(1)
        return sum(needs) - share

    server = min(search.too_small, key=excess)
    (device, needs, share), (longest, prompt, generate, *_) = server.needs(1), server.settings
    changes: Remedies = {
        "quantization to fp8": {"quantization": "fp8"},
        "an fp8 KV cache": {"cache_dtype": "fp8"},
    }
    if longest > prompt + generate:
        changes[f"a max_model_len of {prompt + generate:,}"] = {"max_model_len": prompt + generate}
    if server.settings.utilization:
        changes["the default gpu_memory_utilization"] = {"gpu_memory_utilization": None}
    freed = {
        name: None for name, size in zip(_ARGUMENTS, search.sizes, strict=True) if size is not None
    }
    changes |= {"any parallel sizes": freed} if freed else {}

    def remedy(words: str, change: dict[str, Any]) -> Remedies:
        """With looser targets, if it needs them too."""
        other = changed(**change)
        found = other.best(targets, None, lambda *_: None)
        if not other.tried or other.tried[0].server.setup.obstacle not in (
            None,
            server.setup.obstacle,
        ):
            return {}
        looser = {} if found else _loosened(*_nearest(other, targets)[0], other.users, targets)
        return {", with ".join([words, *looser]): change | next(iter(looser.values()), {})}

    remedies = {key: own for pair in changes.items() for key, own in remedy(*pair).items()}
    preset = server.specs[0].preset if search.is_on_a_cluster else None
    counts = (count for count in (2, 4, 8, 16, 32, 64) if count > len(server.cluster.devices))
    for count in counts if preset else ():
        devices = f"{count}x{preset}" if count <= 8 else f"{count // 8}x8x{preset}"
        words = f"the devices {devices}" + (" and any parallel sizes" if freed else "")
        if larger := remedy(words, {"devices": devices, **freed}):
            remedies |= larger
            break
    lines = [
        f"It does not fit. The nearest is {named(server.specs, server.parallelism)}, where "
        f"{server.cluster.devices[device]} needs {needs.spelled()} for one sequence of {longest:,} "
        f"tokens, and vLLM may use {text.size(share)}."
    ]
    return _error(lines, remedies, needs=needs._asdict(), capacity_bytes=share)


def _error(lines: list[str], remedies: Remedies, **figures: Any) -> DoesNotFitError:
    ending = (
        "Any one of these would do:" if remedies else "No single change would do: use larger cards."
    )
    message = "\n".join([*lines, ending, *(f"  {words}" for words in remedies)])
    return DoesNotFitError(message, remedies=[*remedies.values()], **figures)


def impossible(sizes: Sizes, possible: Sequence[Parallelism], cards: int | None) -> PlacementError:
    """For sizes that the model or so many `cards` cannot take, given those that they can."""
    given = [(name, size) for name, size in zip(_ARGUMENTS, sizes, strict=True) if size is not None]
    where = "this model" if cards is None else f"this model on {text.plural(cards, 'card')}"
    lines = [f"vLLM cannot run {where} with {', '.join(f'{name}={size}' for name, size in given)}."]
    for at, (name, size) in enumerate(zip(_ARGUMENTS, sizes, strict=True)):
        beside = [
            own
            for own in possible
            if all(s in (None, own[i]) for i, s in enumerate(sizes) if i != at)
        ]
        if size is not None and (options := sorted({own[at] for own in beside})):
            lines.append(f"  {name} may be {text.some([*map(str, options)], 12)}")
    if len(lines) == 1:
        largest = sorted(possible, key=lambda own: -own.cards)[:6]
        lines.append(f"  These would work: {'; '.join(map(str, largest))}")
    return PlacementError("\n".join(lines))
