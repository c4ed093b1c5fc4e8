"""A planned step in the terms of the report."""

from tensorlogic import _core
from tensorlogic.report import training as report
from tensorlogic.training.search import Candidate, Search
from tensorlogic.training.workload import MicroBatch


def memory_of(found: Candidate) -> dict[str, int]:
    """One rank's bytes by role, at its peak."""
    peak = found.plan.peak
    return {
        "weights": peak.weights,
        "kv_cache": 0,
        "activations": peak.activations,
        "gradients": peak.gradients,
        "optimizer": peak.optimizer,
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


def _when(span: _core.Span, recording: MicroBatch) -> str:
    blocks, direction = recording.blocks, "backward" if span.is_backward else "forward"
    if span.block is None:
        return "the optimizer's step"
    if (layer := blocks[span.block].layer) is not None:
        return f"the {direction} pass of layer {layer}"
    places = {0: ", before the layers", len(blocks) - 1: ", after the layers"}
    where = places.get(span.block, ", between layers") if len(blocks) > 1 else ""
    return f"the {direction} pass{where}"


def spans_of(search: Search, found: Candidate) -> list[report.Span]:
    recording = recording_of(search, found)
    return [
        report.Span(
            _when(own, recording),
            own.time_ns,
            own.weights,
            own.activations,
            own.gradients,
            own.optimizer,
        )
        for own in found.plan.spans
    ]


def peak_of(search: Search, found: Candidate) -> report.Peak:
    recording, peak = recording_of(search, found), found.plan.peak
    logits = recording.logits if peak.block == len(recording.blocks) - 1 else []
    made = (own for own in logits if own.first <= peak.call)
    live = (own for own in made if own.last is None or peak.call <= own.last)
    nbytes = sum(own.nbytes for own in live)
    is_loss = 10 * nbytes > peak.activations
    return report.Peak(report.LOSS if is_loss else _when(peak, recording), nbytes)
