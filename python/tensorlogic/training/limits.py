"""The longest sequence that fits, and the remedies for a request that does not fit."""

from collections.abc import Iterator
from math import prod
from typing import Any

from tensorlogic import _text as text
from tensorlogic._numbers import bisected
from tensorlogic.devices import Cluster
from tensorlogic.errors import DoesNotFitError, TensorLogicError
from tensorlogic.llm.engines import cards
from tensorlogic.llm.misfit import does_not_fit
from tensorlogic.report import training as report
from tensorlogic.training import adapters
from tensorlogic.training.optimizers import OPTIMIZERS
from tensorlogic.training.request import METHODS, Request
from tensorlogic.training.search import Candidate, Search
from tensorlogic.training.views import memory_of, peak_of, row_of

_CARDS_IN_A_MACHINE, _MOST_CARDS = 8, 256


def max_length(search: Search) -> int | None:
    """The longest sequence for which some recipe that the request allows fits, or 0 if none does.

    Memory is at most quadratic in the length, so a few recordings give a good guess.
    """
    request = search.request
    if request.length is None or (limit := request.length_limit) is None:
        return None
    spare = {request.length: search.leanest().spare_bytes}
    if spare[request.length] == float("inf"):
        return limit

    def predicted(length: int) -> float:
        """The spare bytes, by Lagrange interpolation of the last three recordings."""
        points = [*spare][-3:]
        shares = (prod((length - b) / (a - b) for b in points if b != a) for a in points)
        return sum(share * spare[at] for share, at in zip(shares, points, strict=True))

    while True:
        low = max((length for length, own in spare.items() if own >= 0), default=0)
        high = min((length for length in spare if length > low), default=limit + 1)
        if high == low + 1:
            return low
        guess = bisected(lambda length: predicted(length) >= 0, low, high)
        if len(spare) == 1 or len(spare) > 8:
            guess = 1 if low == 0 else min(4 * low, (low + high) // 2)
        guess = max(guess, low + 1)
        spare[guess] = search.at_length(guess).leanest().spare_bytes


def misfit(search: Search) -> DoesNotFitError:
    """The error for a request that does not fit. Each remedy in it is confirmed by a plan."""
    least = search.leanest()
    every = search.request.specs
    device = min(least.layout.devices, key=lambda at: cards.capacity(every, [at]))
    needs, capacity = memory_of(least), every[device].capacity_bytes
    lines = [
        f"It does not fit. With {report.choices(row_of(search, least))}, "
        f"{every[device].name} needs {text.size(least.needs_bytes)}, "
        f"and has {text.size(capacity)}.",
        report.describe_memory(peak_of(search, least), needs),
        *search.notes,
    ]
    return does_not_fit(lines, needs, capacity, dict(_remedies(search, least)))


def _fits(request: Request, changes: dict[str, Any]) -> bool:
    try:
        return Search(request.changed(changes)).leanest().plan.fits
    except TensorLogicError:
        return False


def _remedies(search: Search, least: Candidate) -> Iterator[tuple[str, dict[str, Any]]]:
    request = search.request
    choices = {
        "micro_batch": "micro-batch",
        "checkpointed": "checkpoints",
        "parallelism": "parallelism",
    }
    for name, what in choices.items():
        if getattr(request, name) is not None and _fits(request, {name: None}):
            yield f"the planner's own choice of {what}", {name: None}
    if request.micro_batch is None and least.micro_batch > 1 and _fits(request, {"micro_batch": 1}):
        yield "a micro-batch of 1", {"micro_batch": 1}
    if length := max_length(search):
        yield f"a length of {length:,} tokens", {"length": length}
    methods = METHODS[METHODS.index(request.method.name) + 1 :]
    optimizers = [*OPTIMIZERS][[*OPTIMIZERS].index(request.optimizer) + 1 :]
    # No optimizer can save more than this one's state and temporaries.
    may_help = 1.6 * memory_of(least)["optimizer"] + least.spare_bytes >= 0
    lighter = {
        "method": () if adapters.has_adapters(request.model) else methods,
        "optimizer": optimizers if may_help else (),
    }
    for argument, names in lighter.items():
        if mildest := next((name for name in names if _fits(request, {argument: name})), None):
            yield f"the {argument} {mildest}", {argument: mildest}
    yield from _more_cards(request)


def _more_cards(request: Request) -> Iterator[tuple[str, dict[str, Any]]]:
    specs = [*cards.usable(request.specs).values()]
    like, count = specs[0], 2 ** len(specs).bit_length()
    if like.preset is None or like.type == "cpu" or len({*map(cards.kind_of, specs)}) > 1:
        return
    entry: dict[str, Any] = {"preset": like.preset}
    if Cluster(like.preset)._hardware.devices[0].capacity_bytes != like.capacity_bytes:
        entry |= {"memory": like.memory_bytes, "headroom": like.headroom_bytes}
    while count <= _MOST_CARDS:
        size = min(count, _CARDS_IN_A_MACHINE)
        machines = [entry | {"count": size, "machine": at} for at in range(count // size)]
        is_plain = len(entry) == len(machines) == 1
        devices = f"{count}x{like.preset}" if is_plain else {"device": machines}
        step = count * (request.micro_batch or 1)
        batch = -(-request.batch // step) * step
        if _fits(request, {"devices": devices, "batch": batch}):
            words, changes = f"{count}x{like.preset}", {"devices": devices}
            if len(machines) > 1:
                words += f" in {len(machines)} machines"
            if batch == request.batch:
                yield words, changes
            else:
                yield f"{words}, with a batch of {batch:,}", changes | {"batch": batch}
            return
        count *= 2
