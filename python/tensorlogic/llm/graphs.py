"""A recorded phase as a graph: a node for each kernel, with every skipped layer filled in."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from math import prod

from torch.utils._pytree import tree_map_only

from tensorlogic._records import Cost, Detail, Execution, Hold
from tensorlogic.graph import Graph
from tensorlogic.pytorch.blocks import tensors_in
from tensorlogic.pytorch.importer.convert import dtype_name
from tensorlogic.pytorch.importer.rules import OperatorRules
from tensorlogic.pytorch.importer.work import Work, is_mutable, measure_call, name_of
from tensorlogic.pytorch.phases import END, START, Phase, Visit
from tensorlogic.pytorch.recorder import Call, Operand

# Unpacking a quantized weight takes as long as reading this share of the plain one. It is fitted
# to one published figure: Llama 2 7B with 8-bit weights on an A100, by gpt-fast.
_UNPACKING = 0.15
_COPIES = {"cat", "clone", "contiguous", "reshape", "repeat_interleave"}


def bytes_of(operand: Operand) -> int:
    """The elements along an expanded (stride 0) axis are read once."""
    extents = (size for size, stride in zip(operand.shape, operand.strides, strict=True) if stride)
    return prod(extents) * operand.dtype.itemsize


class PhaseGraph:
    """`sizes` has each weight's bytes as it is loaded, and `cache_scale` shrinks the KV cache."""

    def __init__(
        self,
        phase: Phase,
        earlier_caches: set[int],
        model: object,
        sizes: Mapping[str, int],
        cache_scale: float,
        runtime: str,
        works: dict[str, Work],
    ) -> None:
        self.graph, self._phase, self._works = Graph(), phase, works
        self._is_compiled, self._cache_scale = runtime != "eager", cache_scale
        self._rules = OperatorRules(counts_expert_offsets=True)
        # The KV cache's storages. A copy that an engine avoids maps to its source's bytes, else 0.
        self._caches = dict.fromkeys(phase.cache_storages | earlier_caches, 0)
        # Per node, its place. Per visit that has nodes, the first of them.
        self.places: list[str] = []
        self._firsts: list[tuple[Visit, int]] = []
        tensors = tensors_in(model)  # type: ignore[arg-type]
        self._packed = {
            name: sizes[name] / max(1, tensors[name].nbytes) for name in phase.weights.values()
        }
        # Each tensor is a whole storage, and so has one axis.
        self.weights = {
            name: self.graph._native.add_tensor(
                name,
                "weight",
                dtype=dtype_name(tensors[name].dtype),
                shape=[tensors[name].numel()],
                nbytes=sizes[name],
            )
            for name in self._packed
        }
        self._details: dict[int, tuple[Detail, list[Operand]] | None] = {}

        self._ran = {visit.place: visit for visit in phase.visits if not visit.is_skipped}
        self._add_visits()

    def _add_visits(self) -> None:
        phase, values = self._phase, dict[int, int]()
        for visit in phase.visits:
            first = len(self.places)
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
            if (described := self._details[id(step)]) is None:
                continue
            detail, operands = described
            reads = [self._read(operand, visit, place, values) for operand in operands]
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

    def _add_tensor(
        self, name: str | None, kind: str, like: Operand, nbytes: float, base: int | None = None
    ) -> int:
        dtype, shape = dtype_name(like.dtype), [like.elements]
        return self.graph._native.add_tensor(
            name, kind, dtype=dtype, shape=shape, nbytes=round(nbytes), view_of=base
        )

    def _work(self, step: Call) -> Work:
        if step.key not in self._works:
            arguments = tree_map_only(Operand, Operand.empty, step.arguments)
            self._works[step.key] = measure_call(step.operator, *arguments)
        return self._works[step.key]

    def _describe(self, step: Call) -> tuple[Detail, list[Operand]] | None:
        """`None` if it runs no kernel."""
        name, made = name_of(step.operator), step.results
        reads = step.operands
        is_view = {result.storage for result in made} <= {read.storage for read in reads}
        if is_view and not (made and is_mutable(step.operator)):
            return None
        work = self._work(step)
        flops, kernel, sizes, written, _ = self._rules.price(
            step.operator,
            step.arguments,
            work,
            shapes=[read.shape for read in reads],
            read_bytes=[self._read_bytes(read) for read in reads],
            written_bytes=sum(map(bytes_of, made)),
            in_place=is_view,
        )
        cached = [read for read in reads if read.storage in self._caches]
        if self._is_compiled and cached and name in _COPIES:
            # An engine appends to its KV cache in place, and never repeats its heads.
            sizes = [
                size
                for size, read in zip(sizes, reads, strict=True)
                if read not in cached or (name == "cat" and read is reads[-1])
            ]
            written = int(sum(sizes))
            if name != "cat":
                self._caches[made[0].storage] = bytes_of(cached[0])
        traffic = round(sum(sizes)) + written
        return Detail(
            name, flops=flops, traffic_bytes=traffic, role=work.role, kernel=kernel
        ), reads

    def _read_bytes(self, read: Operand) -> float:
        if read.storage in self._caches:
            return (self._caches[read.storage] or bytes_of(read)) * self._cache_scale
        packed = self._packed.get(self._phase.weights.get(read.storage, ""), 1)
        return bytes_of(read) * (packed + _UNPACKING if packed < 1 else packed)

    def working_bytes(self) -> int:
        """The most that `generate()` held beside the weights and the KV cache."""
        return max(visit.working_bytes for visit in self._phase.visits)

    def finish(self, runtime: str, place_of_weight: Mapping[str, str], is_prefill: bool) -> None:
        """Adds a node that reads what is resident in each place, and the memory of the pass."""
        native, resident = self.graph._native, dict[str, list[int]]()
        for name, tensor in self.weights.items():
            resident.setdefault(place_of_weight[name], []).append(tensor)
        # A head that is tied to the embeddings runs on their device, and the logits stay there.
        early, has_returned = set(resident.get(START, ())), False
        for node in (node for node, place in enumerate(self.places) if place == END):
            has_returned = has_returned or not early.isdisjoint(native.node(node).operands)
            self.places[node] = START if has_returned else END
        caches = {
            place: round(size * self._cache_scale) for place, size in self._phase.held.items()
        }
        holds = [Hold(node, visit.working_bytes, node) for visit, node in self._firsts]
        if is_prefill:
            # Each layer makes its KV cache as it runs, so an encoder before it has the room.
            firsts = {visit.place: node for visit, node in reversed(self._firsts)}
            holds += [Hold(firsts[at], caches.pop(at), None) for at in caches.keys() & firsts]
        for place, nbytes in caches.items():
            state = native.add_tensor(f"{place}.cache", "state", nbytes=nbytes)
            resident.setdefault(place, []).append(state)
        for place, tensors in resident.items():
            detail = Detail(module=None if place in (START, END) else place)
            native.add_task(f"{place}.resident", tensors, detail, costs=[Cost(0)])
            self.places.append(place)
        holds.sort(key=lambda hold: hold.node)
        native.set_execution(Execution(runtime, holds=holds, holds_are_total=True))
