"""vLLM for `plan_generation`: one batch, whose sequences all arrive at once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from tensorlogic import _core
from tensorlogic._numbers import bisected
from tensorlogic.errors import GraphError, PlacementError
from tensorlogic.llm import models
from tensorlogic.llm.batching.parallel import Parallelism
from tensorlogic.llm.batching.step_times import plan_step
from tensorlogic.llm.batching.steps import Step, StepGraph
from tensorlogic.llm.engines import Deployment, Shortfall, cards
from tensorlogic.llm.engines.vllm import Server, Settings, servers
from tensorlogic.llm.request import Request, RequestShape
from tensorlogic.pytorch.layers import LayerStructure

# The most sequences, and the most tokens in one if the model sets no limit.
_MOST_SEQUENCES, _MOST_TOKENS = 2**16, 2**24
_MOST_MORE_CARDS = 32


def _settings(shape: RequestShape) -> Settings:
    return Settings(shape.prompt + shape.generate, shape.prompt, shape.generate, None, shape.batch)


def _times(server: Server, shape: RequestShape) -> tuple[float, float]:
    """When every sequence has its first token, and when every one has its last."""
    answers = server.scheduler.simulate(shape, shape.batch, 0)
    return max(own[1] for own in answers), max(own[2] for own in answers)


def _device_map(server: Server) -> dict[str, int | str] | None:
    """The same places for Transformers, if whole layers lie on the cards of one machine."""
    every, checkpoint = server.cluster._hardware.devices, server.setup.request.checkpoint
    if server.parallelism.tensor > 1 or len({spec.machine for spec in server.specs}) > 1:
        return None
    names = [cards.torch_name(every, spec) for spec in server.specs]
    if len(names) == 1:
        return {"": names[0]}
    model, paths = checkpoint.model(checkpoint.dtype), server.setup.model.paths
    structure, head = LayerStructure(model, skips_layers=False), model.get_output_embeddings()
    mapping = dict.fromkeys([*structure.others, *structure.layers], names[0])
    if not server.setup.model.is_tied:
        mapping |= {
            path: names[-1]
            for path, own in model.named_modules()
            if own is head and path in mapping
        }
    return mapping | {
        paths[at]: name for name, stage in zip(names, server.stages, strict=True) for at in stage
    }


class VLLM:
    QUANTIZATIONS: Sequence[str] = ("fp8",)

    def __init__(self, request: Request) -> None:
        if request.shape.batch > _MOST_SEQUENCES:
            raise GraphError(
                f"A batch for vLLM has at most {_MOST_SEQUENCES:,} sequences. "
                "For more users than run at once, use plan_serving."
            )
        self._request, self._best = request, cache(self._fastest)
        self._count = len(cards.usable(request.cluster._hardware.devices))

    def _servers(self, shape: RequestShape, tensor: int) -> Iterator[Server]:
        """The shortest pipelines first."""
        for pipeline in range(1, self._count // tensor + 1):
            yield from servers(self._request, Parallelism(tensor, pipeline), _settings(shape))

    def _tensor_sizes(self) -> range:
        return range(1, (self._count if self._request.shard else 1) + 1)

    def _all(self, shape: RequestShape) -> Iterator[Server]:
        return (own for tensor in self._tensor_sizes() for own in self._servers(shape, tensor))

    def _fastest(self, shape: RequestShape) -> Server | None:
        """Of the shortest pipelines that fit. More cards must gain more than a tie."""
        fitting = []
        for tensor in self._tensor_sizes():
            for server in (own for own in self._servers(shape, tensor) if own.holds(shape.batch)):
                fitting.append(server)
                if not server.setup.refusal:
                    break
        fitting = [own for own in fitting if not own.setup.refusal] or fitting
        ends = [_times(own, shape)[1] for own in fitting]
        tied = (
            own
            for own, end in zip(fitting, ends, strict=True)
            if end <= min(ends) * (1 + _core.TIE_MARGIN)
        )
        return min(tied, key=lambda own: own.parallelism.cards, default=None)

    def deploy(self, shape: RequestShape) -> Deployment | None:
        if (server := self._best(shape)) is None:
            return None
        model, (tensor, stages, _, _), length = (
            server.setup.model,
            server.parallelism,
            shape.prompt + shape.generate,
        )
        groups = [server.positions[at * tensor :][:tensor] for at in range(stages)]
        chunk = min(shape.prompt, server.token_budget)
        steps = (
            Step(min(shape.batch, server.token_budget // chunk), chunk, shape.prompt - chunk),
            Step(shape.batch, 1, length - 1),
        )
        prefill, decode = (
            plan_step(
                StepGraph(model, server.parallelism, server.setup.kernels),
                step,
                server.stages,
                server.cluster,
                groups,
            )
            for step in steps
        )
        if prefill is None or decode is None:
            return None
        # The part of the pool that this batch leaves empty is reserved all the same.
        memory, used = server.memory(), server.paging.used_bytes(server.stages, length)
        for group, nbytes in zip(groups, used, strict=True):
            for at in group:
                own, cached = memory[at], shape.batch * nbytes
                memory[at] = own._replace(
                    kv_cache=cached, reserved=own.reserved + own.kv_cache - cached
                )
        first_ns, last_ns = _times(server, shape)
        notes = [*server.notes()]
        if self._request.shard and tensor == 1 and self._count > 1:
            notes.append("Do not shard: vLLM has no tensor-parallel layout here that ends sooner.")
        return Deployment(
            prefill,
            decode,
            first_token_ns=round(first_ns),
            token_ns=round((last_ns - first_ns) / (shape.generate - 1))
            if shape.generate > 1
            else decode.latency_ns,
            memory=memory,
            weight_bytes=model.weight_bytes,
            cache_bytes=sum(own.kv_cache for own in memory),
            dtype=server.setup.types,
            device_map=_device_map(server),
            launch=server.launch,
            notes=notes,
        )

    def largest(self, field: str) -> int:
        return max(self._largest(own, field) for own in self._all(self._request.shape))

    def largest_as_deployed(self, field: str) -> int:
        server = self._best(self._request.shape)
        return 0 if server is None else self._largest(server, field)

    def _largest(self, server: Server, field: str) -> int:
        """With its cards and its parallel sizes."""
        shape, checkpoint = self._request.shape, self._request.checkpoint
        if field == "batch":
            return bisected(server.holds, 0, _MOST_SEQUENCES + 1)

        def fits(prompt: int) -> bool:
            settings = _settings(shape._replace(prompt=prompt))
            return Server(
                server.setup, server.cluster, server.positions, server.parallelism, settings
            ).holds(shape.batch)

        limit = models.length_limit(checkpoint.model(checkpoint.dtype)) or _MOST_TOKENS
        return bisected(fits, 0, limit - shape.generate + 1)

    def shortfall(self) -> Shortfall:
        request, shape, every = (
            self._request,
            self._request.shape,
            self._request.cluster._hardware.devices,
        )

        def excess(server: Server) -> float:
            _, needs, share = server.needs(shape.batch)
            return sum(needs) - share

        server = min(self._all(shape), key=lambda own: (own.setup.refusal is not None, excess(own)))
        if server.setup.refusal:
            raise PlacementError(server.setup.refusal)
        device, needs, share = server.needs(shape.batch)
        notes = [
            f"That is for vLLM with {server.parallelism}, "
            f"and {server.utilization:.0%} of each card's memory."
        ]
        roomiest = max(server.positions, key=lambda at: cards.capacity(every, [at]))
        machine = [spec for spec in every if spec.machine == every[roomiest].machine]

        def fits_with(more: int) -> bool:
            cluster = cards.with_copies(request.cluster, machine, roomiest, more)
            return any(
                own.holds(shape.batch)
                for own in VLLM(replace(request, cluster=cluster))._all(shape)
            )

        more = next(filter(fits_with, range(1, _MOST_MORE_CARDS + 1)), None)
        return Shortfall(device, needs, share, roomiest, more, True, notes)
