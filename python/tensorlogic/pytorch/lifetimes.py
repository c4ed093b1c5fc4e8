"""The memory of a recorded eager pass, attributed to the nodes of its exported graph.

The two mostly call the same operators in the same modules, so they are aligned by a diff.
Each call then belongs to a node, and what it allocates becomes that node's holds.
"""

from collections import Counter, defaultdict
from difflib import SequenceMatcher

import torch

from tensorlogic._records import Hold
from tensorlogic.pytorch.importer.convert import Converter
from tensorlogic.pytorch.importer.work import concrete, name_of, operands, operator_name, tensors_of
from tensorlogic.pytorch.recorder import Allocation, Call, Recorder


def hold_as_recorded(model: torch.nn.Module, traced: Converter, recorder: Recorder) -> None:
    """Gives the graph the recorded lifetimes, and marks the masks that the pass never made."""
    calls = recorder.calls
    node_of = _line_up(model, traced, calls)
    unmasked = {node_of[at] for at, call in enumerate(calls) if call.is_unmasked_attention}
    holds = _holds(node_of, calls, [*recorder.allocations.values()])
    skipped = _masks(traced, unmasked)
    if skipped and (causal := {node_of[at] for at, call in enumerate(calls) if call.is_causal}):
        traced.convert_again(causal)
    traced.graph._native.set_execution(traced.execution._replace(holds=holds, skipped=skipped))


def hold_until_modules_return(traced: Converter) -> None:
    """For a model that cannot be recorded: the longest that a local variable can hold each tensor.

    That is until the innermost module call returns that has both its maker and its last reader.
    """
    final = len(traced.sources) - 1
    ends = {call: node for node, calls in enumerate(traced.calls) for call in calls}
    last_reader = {traced.owners[t]: n for n, reads in enumerate(traced.reads) for t in reads}
    outputs = {traced.owners[tensor.index] for tensor in traced.graph.outputs}
    holds = []
    for tensor, maker in enumerate(traced.makers):
        if maker is not None and traced.owners[tensor] == tensor and traced.sizes[tensor]:
            around = traced.calls[last_reader.get(tensor, maker)]
            end = min((ends[call] for call in traced.calls[maker] if call in around), default=final)
            holds.append(Hold(maker, traced.sizes[tensor] or 0, None if tensor in outputs else end))
    traced.graph._native.set_execution(traced.execution._replace(holds=holds))


def _line_up(model: torch.nn.Module, traced: Converter, calls: list[Call]) -> list[int]:
    """Each call's node, in non-decreasing order."""
    modules = dict(model.named_modules(remove_duplicate=False))
    nodes = [
        (
            modules.get(next(reversed(around.values()), "")),
            operator_name(source),
            concrete(tensors_of(source.meta["val"])[0].shape),
        )
        for source, around in zip(traced.sources, traced.calls, strict=True)
    ]
    real = [
        (c.modules[-1].module, name_of(c.operator), c.results[0].shape if c.results else None)
        for c in calls
    ]
    node_of = list[int]()
    for _, first, end, start, stop in SequenceMatcher(None, nodes, real, False).get_opcodes():
        for at in range(stop - start):
            spread = first + at * (end - first) // (stop - start)
            node_of.append(spread if end > first else max(first - 1, 0))
    return node_of


def _holds(node_of: list[int], calls: list[Call], allocations: list[Allocation]) -> list[Hold]:
    sizes = Counter[tuple[int, int | None]]()
    for allocation in allocations:
        until = None if allocation.last is None else node_of[allocation.last]
        if (node := node_of[allocation.first]) != until:
            sizes[node, until] += allocation.nbytes
    # What comes and goes within one node counts for no more than it adds to the peak there.
    peaks, taken, returned = Counter[int](), Counter[int](), Counter[int | None]()
    for node, call in zip(node_of, calls, strict=True):
        peaks[node] = max(peaks[node], call.peak_bytes)
    for (node, until), nbytes in sizes.items():
        taken[node] += nbytes
        returned[until] += nbytes
    live = 0
    for node, peak in peaks.items():
        live += taken[node]
        sizes[node, node] = max(0, peak - live)
        live -= returned[node]
    return [Hold(node, nbytes, until) for (node, until), nbytes in sizes.items() if nbytes]


def _masks(traced: Converter, unmasked: set[int]) -> list[int]:
    """The nodes that serve only to make masks for attention that really had none."""
    readers = defaultdict[int | None, list[tuple[int, bool]]](list)
    for node, (source, reads) in enumerate(zip(traced.sources, traced.reads, strict=True)):
        is_attention = node in unmasked and "scaled_dot_product" in operator_name(source)
        for at, tensor in enumerate(reads):
            is_mask = is_attention and 3 <= at < len(operands(source))
            readers[traced.makers[tensor]].append((node, is_mask))
    kept = {traced.makers[tensor.index] for tensor in traced.graph.outputs}
    kept |= {traced.makers[result] for _, result in traced.execution.writes}
    skipped = set[int]()
    for node in reversed(range(len(traced.sources))):
        serves_masks = all(is_mask or reader in skipped for reader, is_mask in readers[node])
        if readers[node] and serves_masks and node not in kept:
            skipped.add(node)
    return sorted(skipped)
