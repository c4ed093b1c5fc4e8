"""Why a request does not fit, and each least change that would."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic.devices import Cluster
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.errors import DoesNotFitError
from tensorlogic.llm.engines import Engine
from tensorlogic.llm.request import Request


def misfit(engine: Engine, request: Request) -> DoesNotFitError:
    """Each remedy is confirmed by a plan."""
    specs, shape, short = request.cluster._hardware.devices, request.shape, engine.shortfall()
    remedies: dict[str, dict[str, Any] | None] = {}
    if short.weights_fit:
        if batch := engine.largest("batch"):
            remedies[f"a batch of {batch:,}"] = {"batch": batch}
        if prompt := engine.largest("prompt"):
            length = f"a length of {prompt + shape.generate:,} tokens"
            remedies[f"{length}, which is a prompt of {prompt:,}"] = {"prompt": prompt}
    for name in engine.QUANTIZATIONS if request.checkpoint.quantization is None else ():
        found = type(engine)(replace(request, quantization=name)).deploy(shape)
        if found and found.launch:
            remedies[f"quantization to {name}"] = {"quantization": name}
            break
    card = specs[short.roomiest]
    if (more := short.more_devices) and card.type != "cpu":
        devices = devices_argument(
            [*(s for s in specs if s.machine == card.machine), *[card] * more]
        )
        words = f"{more} more {card.preset or card.type}"
        if isinstance(devices, str) and any(spec.machine for spec in specs):
            words = f"one machine with {devices}"
        if devices is None:
            remedies[words] = None
        elif type(engine)(replace(request, cluster=Cluster(devices))).deploy(shape):
            remedies[words] = {"devices": devices}

    name, has = specs[short.device].name, text.size(short.capacity_bytes)
    lines = [f"It does not fit. {name} needs {short.needs.spelled()}, and has {has}.", *short.notes]
    return does_not_fit(lines, short.needs._asdict(), short.capacity_bytes, remedies)


def does_not_fit(
    lines: list[str],
    needs: dict[str, int],
    capacity_bytes: int | None,
    remedies: Mapping[str, dict[str, Any] | None],
) -> DoesNotFitError:
    """`remedies` maps each one's description to the arguments that apply it, if there are any."""
    ending = (
        "Any one of these would fit:"
        if remedies
        else "No single change would fit: use larger devices."
    )
    return DoesNotFitError(
        "\n".join([*lines, ending, *(f"  {words}" for words in remedies)]),
        needs=needs,
        capacity_bytes=capacity_bytes,
        remedies=[remedy for remedy in remedies.values() if remedy],
    )


def devices_argument(specs: list[DeviceSpec]) -> str | dict[str, Any] | None:
    """These devices as a `devices` argument for one machine, if they are all presets."""
    presets = [spec.preset or "" for spec in specs]
    if not all(presets):
        return None
    counts = {preset: presets.count(preset) for preset in presets}
    name = "+".join(
        f"{count}x{preset}" if count > 1 else preset for preset, count in counts.items()
    )
    if len(specs) > _core.MAX_DEVICES:
        return None
    usual = {spec.preset: spec.capacity_bytes for spec in Cluster(name)._hardware.devices}
    if all(usual.get(spec.preset) == spec.capacity_bytes for spec in specs):
        return name
    return {
        "device": [
            {
                "preset": own.preset,
                "memory": own.memory_bytes or "unlimited",
                "headroom": own.headroom_bytes,
                **({"capability": "{}.{}".format(*own.capability)} if own.capability else {}),
            }
            for own in specs
        ]
    }
