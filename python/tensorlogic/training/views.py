"""A planned step in the terms of the report."""

from tensorlogic.report import training as report
from tensorlogic.training.search import Candidate, Search
from tensorlogic.training.workload import MicroBatch


def memory_of(found: Candidate) -> dict[str, int]:
    """One rank's bytes by role, at its peak."""
    weights, activations, gradients, optimizer = found.plan.spans[found.plan.peak][-1]
    return {
        "weights": weights,
        "kv_cache": 0,
        "activations": activations,
        "gradients": gradients,
        "optimizer": optimizer,
        "reserved": found.plan.margin_bytes,
    }


def row_of(search: Search, found: Candidate) -> report.Row:
    return report.Row(
        parallelism=found.layout.parallelism,
        ranks=len(found.layout.devices),
        micro_batch=found.micro_batch,
        accumulation=found.accumulation,
        checkpointed=tuple(found.plan.checkpointed),
        layers=len(search.workload.layers),
        step_ns=round(found.plan.step_ns),
        peak_bytes=found.plan.peak_bytes,
    )


def recording_of(search: Search, found: Candidate) -> MicroBatch:
    """The recording from which the code after the last layer, such as the loss, was planned."""
    chosen = found.plan.checkpointed
    kept, recomputed = search.variants(chosen)
    is_recomputed = len(search.workload.layers) - 1 in chosen
    return search.recording(found.micro_batch, recomputed if is_recomputed else kept)


def spans_of(search: Search, found: Candidate) -> list[report.Span]:
    blocks, spans = recording_of(search, found).blocks, []
    for at, is_backward, _, time_ns, memory in found.plan.spans:
        when, half = "the optimizer's step", "backward" if is_backward else "forward"
        if at is not None and blocks[at].layer is not None:
            when = f"the {half} pass of layer {blocks[at].layer}"
        elif at is not None:
            places = {0: ", before the layers", len(blocks) - 1: ", after the layers"}
            where = places.get(at, ", between layers") if len(blocks) > 1 else ""
            when = f"the {half} pass{where}"
        spans.append(report.Span(when, time_ns, *memory))
    return spans


def peak_of(search: Search, found: Candidate) -> report.Peak:
    recording, (at, _, call, *_) = recording_of(search, found), found.plan.spans[found.plan.peak]
    logits = recording.logits if at == len(recording.blocks) - 1 else []
    live = (own for own in logits if own.first <= call and (own.last is None or call <= own.last))
    when = spans_of(search, found)[found.plan.peak].when
    return report.Peak(when, sum(own.nbytes for own in live))
