"""What limits a plan, and what twice the speed there would give."""

from tensorlogic import _text as text
from tensorlogic.report import sharding
from tensorlogic.report.views import PlanView


def bottleneck(plan: PlanView) -> str:
    if (found := plan.bottleneck) is None:
        return sharding.cost(plan.sharding, plan.latency_ns) if plan.sharding else ""
    devices, is_latency = plan.devices, plan.objective == "latency"
    what, now = ("latency", plan.latency_ns) if is_latency else ("period", plan.period_ns)
    own = text.some([str(devices[at]) for at in plan.group(found.device)])
    parts = [(found.with_faster_device_ns, own)]
    if found.link is not None and found.with_faster_link_ns is not None:
        a, b = found.link
        parts.append((found.with_faster_link_ns, f"the link between {devices[a]} and {devices[b]}"))
    port = ""
    if (network := found.network) is not None:
        parts.append((network.with_faster_links_ns, "the network"))
        load = plan.spell(network.load_ns)
        if network.kind == "bus":
            port = f" Bus {network.number} is in use for {load}."
        else:
            verb = "sends" if network.kind == "out" else "receives"
            port = (
                f" The busiest port is that of {devices[network.number]}, which {verb} for {load}."
            )
    (best, name), *others = sorted(parts, key=lambda part: part[0])

    def effect(time: int) -> str:
        if 0 < 1.005 * time < now:
            return f"{plan.spell(time)} ({now / time:.2f}x)"
        return plan.spell(time) + (" still" if time else "")

    if now <= 1.005 * best:
        return f"No one part is the bottleneck: doubling {name} would not change the {what}.{port}"
    rest = "".join(f"; with {other} twice as fast, {effect(time)}" for time, other in others)
    doubled = f"At twice its speed, the {what} would be {effect(best)}{rest}."
    return f"The bottleneck is {name}. {doubled}{port}"
