"""Why a request does not fit, and each least change that would."""

from typing import Any

from tensorlogic import _core
from tensorlogic import _text as text
from tensorlogic.devices import Cluster
from tensorlogic.devices.device import DeviceSpec
from tensorlogic.errors import DoesNotFitError
from tensorlogic.llm import limits
from tensorlogic.llm.planner import MemoryUse, Planner
from tensorlogic.llm.workload import RequestShape


def misfit(planner: Planner, shape: RequestShape) -> DoesNotFitError:
    """Each remedy is confirmed by a plan."""
    specs, sizes = planner.cluster._hardware.devices, planner.workload.block_sizes(shape)
    short, needs, roomiest, more = sizes.native().shortfall(planner.cluster._native)
    remedies: dict[str, dict[str, Any] | None] = {}

    def fits(other: Planner) -> bool:
        if not shape.can_be_recorded():
            return other.workload.block_sizes(shape).native().fits(other.cluster._native)
        return bool(other.by_layers(shape) or other.sharded(shape))

    weights = sizes._replace(kv_cache=0 * sizes.kv_cache, activations=0 * sizes.activations)
    if weights.native().fits_in_total(planner.cluster._native):
        if batch := limits.largest(planner, shape, "batch"):
            remedies[f"a batch of {batch:,}"] = {"batch": batch}
        if prompt := limits.largest(planner, shape, "prompt"):
            length = f"a length of {prompt + shape.generate:,} tokens"
            remedies[f"{length}, which is a prompt of {prompt:,}"] = {"prompt": prompt}
    for name in ("int8", "int4"):
        if fits(planner._replace(workload=planner.workload.quantized(name))):
            remedies[f"quantization to {name}"] = {"quantization": name}
            break
    if more is not None:
        devices = _described([*specs, *[specs[roomiest]] * more])
        is_enough = devices is not None and fits(planner._replace(cluster=Cluster(devices)))
        words = f"{more} more {specs[roomiest].preset or specs[roomiest].type}"
        remedies[words] = {"devices": devices} if is_enough else None

    name, capacity = specs[short].name, specs[short].capacity_bytes
    lines = [f"It does not fit. {name} needs {_spelled(needs)}, and has {text.size(capacity)}."]
    if needs != (total := sizes.native().total()):
        lines.append(
            f"That is with the other devices filled first. In all it takes {_spelled(total)}."
        )
    if planner.may_shard:
        lines.append("No sharded plan was found to fit either.")
    lines.append(
        "Any one of these would fit:"
        if remedies
        else "No single change would fit: use larger devices."
    )
    return DoesNotFitError(
        "\n".join([*lines, *(f"  {words}" for words in remedies)]),
        needs=MemoryUse(*needs)._asdict(),
        capacity_bytes=capacity,
        remedies=[remedy for remedy in remedies.values() if remedy],
    )


def _spelled(memory: tuple[int, int, int]) -> str:
    weights, kv_cache, activations = map(text.size, memory)
    return f"{weights} of weights, {kv_cache} of KV cache and {activations} of activations"


def _described(specs: list[DeviceSpec]) -> str | dict[str, Any] | None:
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
            }
            for own in specs
        ]
    }
