"""A phase's graph for sharding: its nodes have factors, and each tensor of the cache is a state.

A recording follows storages and has no views. So a factor is placed in the flat storage, by the
stride of the axis in which it lies.
"""

from collections import Counter
from collections.abc import Mapping

from tensorlogic._records import Cost, Detail, Execution, Factor, Place
from tensorlogic.llm.recorded.graphs import PhaseGraph
from tensorlogic.pytorch.phases import END, Visit
from tensorlogic.pytorch.pricing import bytes_of
from tensorlogic.pytorch.recorder import Call, Operand


def _flat(factor: Factor, tensors: list[Operand]) -> list[Place] | None:
    places: list[Place] = []
    for place, tensor in zip(factor.places, tensors, strict=True):
        if isinstance(place, tuple):
            # The stretch of the storage that the factor spans once. What is expanded has none.
            span = tensor.strides[place[0]] * tensor.shape[place[0]] // place[1]
            if span and tensor.elements % span:
                return None
            place = (0, tensor.elements // span) if span else None
        places.append(place)
    return places


class DivisibleGraph(PhaseGraph):
    def _add_visits(self) -> None:
        # By place and storage; and how many each place has.
        self.states: dict[tuple[str, int], int] = {}
        self._counts = Counter[str]()
        self._writes: list[tuple[int, int]] = []
        super()._add_visits()

    def _is_cache(self, tensor: Operand) -> bool:
        """Counters and settings are kept too, but are not worth cutting."""
        return (
            tensor.storage in self._phase.cache_storages
            and tensor.dtype.is_floating_point
            and tensor.elements > 1
        )

    def _state(self, like: Operand, place: str) -> int:
        """It is named for its turn in its place, which is the same in every phase."""
        if (place, like.storage) not in self.states:
            self._counts[place] += 1
            nbytes = like.elements * like.dtype.itemsize * self._cache_scale
            name = f"{place}.cache{self._counts[place]}"
            self.states[place, like.storage] = self._add_tensor(name, "state", like, nbytes)
        return self.states[place, like.storage]

    def _read(
        self, operand: Operand, visit: Visit, place: str, values: Mapping[int, int]
    ) -> int | None:
        if self._is_cache(operand) and operand.storage not in values:
            return self._state(operand, place)
        return super()._read(operand, visit, place, values)

    def _add_node(
        self, name: str, detail: Detail, step: Call, reads: list[int | None], place: str
    ) -> list[int]:
        # The node's operands, each with the position of the step's tensor that it stands for.
        known = [(tensor, at) for at, tensor in enumerate(reads) if tensor is not None]
        results, operands = [], step.operands
        for at, result in enumerate(step.results, start=len(reads)):
            base, state = None, None
            if self._is_cache(result):
                base = state = self._state(result, place)
                known.append((state, at))
            nbytes = bytes_of(result) * (1 if base is None else self._cache_scale)
            results.append(self._add_tensor(None, "activation", result, nbytes, base))
            self._writes.extend([] if state is None else [(state, results[-1])])
            detail = detail._replace(in_place=detail.in_place or base is not None)
        positions = [*(at for _, at in known), *range(len(reads), len(reads) + len(results))]
        factors = [
            factor._replace(places=[places[at] for at in positions])
            for factor in self._pricer.work(step).factors
            if (places := _flat(factor, operands + step.results))
        ]
        tensors = [tensor for tensor, _ in known]
        self.graph._native.add_task(
            name, tensors, detail._replace(factors=factors), results=results
        )
        return results

    def close(self, cuts_cache: bool) -> None:
        """Every device ends with the logits. Weights that the phase never reads stay whole."""
        native = self.graph._native
        native.add_outputs(native.node(native.num_nodes() - 1).results)
        # An output is held whole.
        native.add_outputs([] if cuts_cache else [*self.states.values()])
        unread = [s.index for s in native.sources() if not s.is_used]
        self._add_plain_node(END, "unread_weights", unread, Detail(), [Cost(0)])
        native.set_execution(Execution("eager", self._writes))
