"""A plan in the model's own names, as in `layers.0-15 on gpu:0`."""

from collections import defaultdict

from tensorlogic import _text as text
from tensorlogic.report.views import PlanView

MOST_LINES, MOST_NAMES = 10, 6


def module_groups(plan: PlanView) -> list[tuple[list[str], list[str]]]:
    """Each set of devices, and the modules that run on just those."""
    # By set of devices: runs of modules, each with its first and last number if it is numbered.
    places: dict[tuple[int, ...], list[tuple[str, int, int]]] = defaultdict(list)
    for module, on in plan.modules:
        runs, (stem, _, last) = places[tuple(on)], module.rpartition(".")
        if not (last.isdecimal() and len(last) < 10):
            runs.append((module, -1, -1))
        elif runs and runs[-1][0] == stem and runs[-1][2] == int(last) - 1 >= 0:
            runs[-1] = (stem, runs[-1][1], int(last))
        else:
            runs.append((stem, int(last), int(last)))
    devices = plan.devices
    return [
        (
            [str(devices[d]) for first in used for d in plan.group(first)],
            [_spelled(*run) for run in runs],
        )
        for used, runs in places.items()
    ]


def placement_by_module(plan: PlanView) -> list[str]:
    groups, lines = module_groups(plan), []
    copied = [[str(plan.devices[d]) for d in own] for own in plan.groups.values() if len(own) > 1]
    for devices, names in groups[:MOST_LINES]:
        are_copies = not plan.sharding and devices in copied
        word = "on each of" if are_copies else "across" if len(devices) > 1 else "on"
        where = f"{word} {text.some(devices, 4)}"
        lines += text.paragraph(f"  {text.some(names, MOST_NAMES)} {where}", indent=4)
    if len(groups) > MOST_LINES:
        lines.append(f"  and {len(groups) - MOST_LINES:,} more groups")
    return ["Modules", *lines] if lines else []


def _spelled(stem: str, first: int, last: int) -> str:
    numbers = "" if first < 0 else f"{first}" if first == last else f"{first}\N{EN DASH}{last}"
    return ".".join(filter(None, [text.name(stem), numbers]))
