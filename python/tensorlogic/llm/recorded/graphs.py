"""A recorded phase as a graph: a node for each kernel, with every skipped layer filled in."""

from collections import ChainMap, Counter
from collections.abc import Mapping, MutableMapping

from tensorlogic._records import Cost, Detail, Execution, Hold, Kernel
from tensorlogic.graph import Graph
from tensorlogic.llm.recorded.holding import Holding
from tensorlogic.llm.recorded.recording import Recording
from tensorlogic.llm.request import RequestShape
from tensorlogic.pytorch.importer.convert import dtype_name
from tensorlogic.pytorch.phases import END, START, Phase, Visit
from tensorlogic.pytorch.pricing import Pricer, bytes_of
from tensorlogic.pytorch.recorder import Call, Operand

# The place of the node that holds offloaded weights.
HOST = "(host)"


class PhaseGraph:
    """`offloaded` has each place whose weights are on the host, with the time to bring them."""

    def __init__(
        self,
        phase: Phase,
        before: Phase,
        recording: Recording,
        holding: Holding,
        shape: RequestShape,
        offloaded: Mapping[str, list[Cost]],
    ) -> None:
        self.graph, self._phase, self._is_prefill = Graph(), phase, not before.visits
        self._recording, self._holding, self._offloaded = recording, holding, offloaded
        self._pricer = Pricer(recording.works)
        self._caches = phase.cache_storages | before.cache_storages
        self._cache_scale, self._workspace = holding.cache.scale(shape), holding.workspace(phase)
        # Per node, its place. Per visit that has nodes, the first of them.
        self.places: list[str] = []
        self._firsts: list[tuple[Visit, int]] = []
        # Each tensor is a whole storage, and so has one axis.
        self.weights = {
            name: self.graph._native.add_tensor(
                name,
                "weight",
                dtype=dtype_name(recording.tensors[name].dtype),
                shape=[recording.tensors[name].numel()],
                nbytes=holding.sizes[name],
            )
            for name in phase.weights.values()
        }
        self._details: dict[int, Detail | None] = {}

        self._ran = {visit.place: visit for visit in phase.visits if not visit.is_skipped}
        self._add_visits()

    def _add_visits(self) -> None:
        phase, values = self._phase, dict[int, int]()
        for visit in phase.visits:
            first = len(self.places)
            if costs := self._offloaded.get(visit.place):
                self._add_plain_node(visit.place, f"copy_weights_{first}", [], Detail(), costs)
            if not visit.is_skipped:
                self._add_steps(visit, visit.place, values)
            else:
                template = self._ran[phase.templates[visit.place]]
                own = ChainMap[int, int]({}, values)
                if template.takes is not None and visit.takes in values:
                    own[template.takes] = values[visit.takes]
                self._add_steps(template, visit.place, own)
                if template.gives is not None and visit.takes is not None and template.gives in own:
                    values[visit.takes] = own[template.gives]
            if len(self.places) > first:
                self._firsts.append((visit, first))

    def _add_steps(self, visit: Visit, place: str, values: MutableMapping[int, int]) -> None:
        for at, step in enumerate(visit.steps):
            if id(step) not in self._details:
                self._details[id(step)] = self._describe(step)
            if (detail := self._details[id(step)]) is None:
                continue
            reads = [self._read(operand, visit, place, values) for operand in step.operands]
            module = None if place in (START, END) else place
            name = f"{place}.{detail.operator}_{len(self.places) if module is None else at}"
            results = self._add_node(name, detail._replace(module=module), step, reads, place)
            values.update(zip((result.storage for result in step.results), results, strict=True))
            self.places.append(place)

    def _read(
        self, operand: Operand, visit: Visit, place: str, values: Mapping[int, int]
    ) -> int | None:
        """The operand's tensor when the visit's steps run in this place, if it has one."""
        if not (name := self._phase.weights.get(operand.storage)):
            return values.get(operand.storage)
        if place in self._offloaded:
            return None
        is_own = name.startswith(f"{visit.place}.")
        own = place + name.removeprefix(visit.place) if is_own else name
        return self.weights.get(own, self.weights[name])

    def _add_node(
        self, name: str, detail: Detail, step: Call, reads: list[int | None], place: str
    ) -> list[int]:
        """Returns its results. One that is written into the KV cache takes no memory of its own."""
        results = [
            self._add_tensor(None, "activation", r, 0 if r.storage in self._caches else bytes_of(r))
            for r in step.results
        ]
        known = [tensor for tensor in reads if tensor is not None]
        self.graph._native.add_task(name, known, detail, results=results)
        return results

    def _add_plain_node(
        self, place: str, name: str, reads: list[int], detail: Detail, costs: list[Cost]
    ) -> None:
        """One that stands for no recorded call."""
        detail = detail._replace(module=None if place in (START, END, HOST) else place)
        self.graph._native.add_task(f"{place}.{name}", reads, detail, costs=costs)
        self.places.append(place)

    def _add_tensor(
        self, name: str | None, kind: str, like: Operand, nbytes: float, base: int | None = None
    ) -> int:
        dtype, shape = dtype_name(like.dtype), [like.elements]
        return self.graph._native.add_tensor(
            name, kind, dtype=dtype, shape=shape, nbytes=round(nbytes), view_of=base
        )

    def _describe(self, step: Call) -> Detail | None:
        """`None` if it runs no kernel."""
        detail = self._pricer.detail(step, lambda read: self._read_bytes(read, step))
        if detail and detail.kernel and self._holding.packed_weight(self._phase, step):
            kernel = detail.kernel._replace(extra_dispatches=self._holding.matmul.dispatches)
            return detail._replace(kernel=kernel)
        return detail

    def _read_bytes(self, read: Operand, step: Call) -> float:
        holding, name = self._holding, self._phase.weights.get(read.storage, "")
        if name not in holding.packed:
            return bytes_of(read)
        share = holding.sizes[name] / holding.packed[name]
        return bytes_of(read) * (share + holding.matmul.traffic(step))

    def working_bytes(self) -> int:
        """The most that `generate()` held beside the weights and the KV cache."""
        return max(
            visit.working_bytes + self._workspace[visit.place] for visit in self._phase.visits
        )

    def finish(self, staging: Mapping[str, int]) -> None:
        """Adds a node that reads what is resident in each place, and the memory of the pass.

        An offloaded place also needs room for its `staging` bytes of weights.
        """
        native, resident = self.graph._native, dict[str, list[int]]()
        for name, tensor in self.weights.items():
            place = self._recording.place_of_weight[name]
            resident.setdefault(HOST if place in self._offloaded else place, []).append(tensor)
        # A head that is tied to the embeddings runs on their device, and the logits stay there.
        early, has_returned = set(resident.get(START, ())), False
        for node in (node for node, place in enumerate(self.places) if place == END):
            has_returned = has_returned or not early.isdisjoint(native.node(node).operands)
            self.places[node] = START if has_returned else END
        caches = {at: round(size * self._cache_scale) for at, size in self._phase.held.items()}
        extra = self._workspace + Counter({at: staging[at] for at in self._offloaded})
        holds = [Hold(at, own.working_bytes + extra[own.place], at) for own, at in self._firsts]
        if self._is_prefill:
            # Each layer makes its KV cache as it runs, so an encoder before it has the room.
            firsts = {visit.place: node for visit, node in reversed(self._firsts)}
            holds += [Hold(firsts[at], caches.pop(at), None) for at in caches.keys() & firsts]
        elif passes := self._holding.cache.traffic:
            for place, nbytes in self._phase.held.items():
                upkeep = Detail(
                    "copy", traffic_bytes=round(passes * nbytes), kernel=Kernel("strided")
                )
                self._add_plain_node(place, "cache_upkeep", [], upkeep, [])
        for place, nbytes in caches.items():
            state = native.add_tensor(f"{place}.cache", "state", nbytes=nbytes)
            resident.setdefault(place, []).append(state)
        for place, tensors in resident.items():
            self._add_plain_node(place, "resident", tensors, Detail(), [Cost(0)])
        holds.sort(key=lambda hold: hold.node)
        native.set_execution(Execution("eager", holds=holds, holds_are_total=True))
