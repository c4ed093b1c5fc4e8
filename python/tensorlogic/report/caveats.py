"""What a graph's figures leave out."""

import shlex
from collections import Counter

from tensorlogic import _text as text
from tensorlogic.report.views import Gaps


def caveats(gaps: Gaps) -> list[str]:
    notes = []
    if unknown := gaps.unknown:
        names = text.some([text.name(name) for name in unknown[:4]] + unknown[4:])
        notes.append(
            f"Sizes are unknown for {text.plural(len(unknown), 'tensor')} ({names}), so the "
            "figures cover only the rest."
        )
        if dims := gaps.open_dims:
            notes.append("They depend on the data. If you know them, add:")
            notes += [f"  --dim {shlex.quote(text.printable(dim) + '=N')}" for dim in dims[:8]]
    if uncounted := Counter(gaps.uncounted):
        listed = ", ".join(f"{text.name(op)} ({count})" for op, count in uncounted.most_common())
        notes.append(f"No FLOP count, so costed by memory traffic alone: {listed}.")
    assumed = gaps.assumed
    notes += [f"{text.name(name)}: {text.printable(caveat)}." for name, caveat in assumed[:3]]
    if len(assumed) > 3:
        notes.append(f"The costs of {len(assumed) - 3:,} more nodes rest on such assumptions.")
    return notes
