"""What must change in a plan file of an earlier cost model, so that today's can score it."""

from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

from tensorlogic.constraints import Target
from tensorlogic.devices.device import DeviceSpec, Hardware, Link
from tensorlogic.devices.file import read_device
from tensorlogic.devices.presets import GIB, find
from tensorlogic.formats.plan import PlanFile, StoredConstraints
from tensorlogic.graph import Graph


class _FirstPreset(NamedTuple):
    """A preset as plans of cost model 1 stored it. These figures never change."""

    memory_gib: int
    bandwidth_gb_s: int
    bus_gb_s: int
    nvlink_gb_s: int | None
    # In the order of `_DTYPES`. The last ones may be missing.
    tflops: tuple[float, ...]


_DTYPES = ("float32", "float64", "float16", "int8", "bfloat16", "float8")
_FIRST_PRESETS = {
    "T4": _FirstPreset(16, 320, 16, None, (8.1, 0.25, 65, 130)),
    "L4": _FirstPreset(24, 300, 32, None, (30.3, 0.47, 121, 242, 121, 242)),
    "A10G": _FirstPreset(24, 600, 32, None, (35, 0.55, 70, 140, 70)),
    "V100": _FirstPreset(16, 900, 16, 150, (15.7, 7.8, 125)),
    "A100-40GB": _FirstPreset(40, 1555, 32, 300, (19.5, 9.7, 312, 624, 312)),
    "A100-80GB": _FirstPreset(80, 2039, 32, 300, (19.5, 9.7, 312, 624, 312)),
    "H100": _FirstPreset(80, 3350, 64, 450, (67, 34, 989, 1979, 989, 1979)),
    "RTX3090": _FirstPreset(24, 936, 32, None, (35.6, 0.56, 71, 284, 71)),
    "RTX4090": _FirstPreset(24, 1008, 32, None, (82.6, 1.29, 165.2, 660.6, 165.2, 330.3)),
    "cpu": _FirstPreset(64, 50, 64, None, (0.8, 0.4)),
    "core": _FirstPreset(4, 10, 64, None, (0.05, 0.025)),
}


def migrate_plan(stored: PlanFile, graph: Graph) -> bool:
    """Changes `stored` in place. Returns whether its lower bound can be trusted."""
    if stored.cost_model == 1:
        stored.devices = _corrected_hardware(stored.devices)
        _drop_unused_inputs(stored.constraints, graph)
        return False
    # The bounds of cost model 2 covered only the plans that keep quantized kernels whole.
    return stored.cost_model > 2 or not graph._native.has_quantized_kernels()


def _drop_unused_inputs(constraints: StoredConstraints, graph: Graph) -> None:
    """Cost model 1 let a placement ignore an input that nothing reads, and the groups it joins."""
    unused = [graph.tensor(s.index).name for s in graph._native.sources() if not s.is_used]

    def is_used(target: Target) -> bool:
        return not any(target == name or fnmatchcase(name, str(target)) for name in unused)

    constraints.pins = [pin for pin in constraints.pins if is_used(pin[0])]
    groups = ([*filter(is_used, group)] for group in constraints.together)
    constraints.together = [group for group in groups if group]


def _corrected_hardware(hardware: Hardware) -> Hardware:
    """Cost model 1 stored presets with all their defaults, which give way to today's.

    Any other figure was written by the user, and stays.
    """
    specs = hardware.devices
    if not any(spec.preset in _FIRST_PRESETS for spec in specs):
        return hardware

    def between(i: int, j: int) -> Link:
        return _corrected_link(specs[i].preset or "", specs[j].preset or "", hardware.link(i, j))

    return Hardware.joined([_corrected_device(spec) for spec in specs], between)


def _corrected_device(spec: DeviceSpec) -> DeviceSpec:
    if (first := _FIRST_PRESETS.get(spec.preset or "")) is None:
        return spec
    flops = {dtype: round(rate * 1e12) for dtype, rate in zip(_DTYPES, first.tflops, strict=False)}
    defaults = {
        "flops": flops | {"default": flops["float32"]},
        "bandwidth": first.bandwidth_gb_s * 1e9,
    }
    written: dict[str, Any] = {
        key: getattr(spec, key) for key, usual in defaults.items() if getattr(spec, key) != usual
    }
    today = read_device({"preset": spec.preset, **written})
    spec = replace(
        spec,
        efficiency=today.efficiency,
        dispatch_ns=today.dispatch_ns,
    )
    if spec.launch_ns == 5_000 and today.type == "gpu" and not written:
        spec = replace(spec, launch_ns=today.launch_ns)
    if (spec.memory_bytes, spec.headroom_bytes) == (first.memory_gib * GIB, GIB):
        spec = replace(spec, memory_bytes=today.memory_bytes)
    return spec


@cache
def _corrected_link(first: str, second: str, stored: Link) -> Link:
    if first not in _FIRST_PRESETS or second not in _FIRST_PRESETS:
        return stored
    a, b = _FIRST_PRESETS[first], _FIRST_PRESETS[second]
    nominal = a.nvlink_gb_s if a is b and a.nvlink_gb_s else min(a.bus_gb_s, b.bus_gb_s)
    return find(first).link_to(find(second)) if stored == Link(10_000, nominal * 1e9) else stored
