"""What a graph's figures leave out."""

import shlex
from collections import Counter

from tensorlogic import _text as text
from tensorlogic.graph import Graph


def caveats(graph: Graph) -> list[str]:
    notes = []
    if unknown := graph._native.unknown():
        names = text.some([text.name(name) for name in unknown[:4]] + unknown[4:])
        notes.append(
            f"Sizes are unknown for {text.plural(len(unknown), 'tensor')} ({names}), so the "
            "figures cover only the rest."
        )
        if dims := graph._setting.open_dims:
            notes.append("They depend on the data. If you know them, add:")
            notes += [f"  --dim {shlex.quote(text.printable(dim) + '=N')}" for dim in dims[:8]]
    if uncounted := Counter(graph._native.uncounted()):
        listed = ", ".join(f"{text.name(op)} ({count})" for op, count in uncounted.most_common())
        notes.append(f"No FLOP count, so costed by memory traffic alone: {listed}.")
    assumed = graph._native.caveats()
    notes += [f"{text.name(name)}: {text.printable(caveat)}." for name, caveat in assumed[:3]]
    if len(assumed) > 3:
        notes.append(f"The costs of {len(assumed) - 3:,} more nodes rest on such assumptions.")
    return notes
