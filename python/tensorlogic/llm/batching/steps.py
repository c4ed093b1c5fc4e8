"""A serving engine's steps as a graph, with a node for each of its fused kernels.

The graph is that of a whole tensor-parallel group. The core divides it, puts in the collectives
and times it, as it does any sharded plan.
"""

from collections.abc import Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from tensorlogic._records import Cost, Detail, Execution, Factor, Kernel, Place
from tensorlogic.graph import Graph
from tensorlogic.llm.batching.architecture import Architecture, Attention, Layer, Matmul
from tensorlogic.llm.batching.parallel import Parallelism

_COLUMNS: Place = (1, 1)
_SUMMED: Place = "summed"
# Steps of up to so many tokens replay a CUDA graph.
MOST_GRAPHED = 512


class Overheads(NamedTuple):
    """What an engine takes beyond the arithmetic and the traffic of its kernels."""

    # For each kernel, in a CUDA graph and outside one.
    kernel_ns: float
    ungraphed_kernel_ns: float
    # Each expert that is reached multiplies so many rows of padding.
    expert_padding: float
    # Routing is uneven, so a step reaches as few experts as this share of its tokens would.
    routing: float
    # How many times as long it takes to read the KV cache, and to multiply in 8 or 4 bits.
    cache_traffic: float
    narrow_flops: float
    # For each request, before it reaches the engine.
    request_ns: float


class Kernels(NamedTuple):
    """What the engine has on some card."""

    # The type in which it multiplies each quantized format, where that is not the model's.
    compute: tuple[tuple[str, str], ...]
    # The bytes of a number in the KV cache.
    cache_itemsize: float
    overheads: Overheads


class Step(NamedTuple):
    """So many sequences each have `new` tokens after those `cached`."""

    sequences: int
    new: int
    cached: int

    @property
    def tokens(self) -> int:
        return self.sequences * self.new


class Value(NamedTuple):
    tensor: int
    width: int


class StepGraph:
    """Call `embed`, `layer` and `head` in the order in which they run, and then `close`."""

    def __init__(self, model: Architecture, parallelism: Parallelism, kernels: Kernels) -> None:
        self.graph, self._model, self._parallelism = Graph(), model, parallelism
        self._native, self._kernels, self._overheads = (
            self.graph._native,
            kernels,
            kernels.overheads,
        )
        # The stored tensors that are cut, as the core takes them.
        self.cuts: dict[str, int] = {}
        # The nodes of attention and recurrences.
        self.mixing: list[int] = []
        self._stored: dict[str, int] = {}
        self._module: str | None = None
        self._launches = 0

    def embed(self, step: Step) -> int:
        """Returns the hidden states, as `layer` does."""
        model, self._module = self._model, None
        shape = model.vocabulary, model.hidden
        table = self._weight("embed_tokens.weight", model.embedding_bytes, shape, "outputs")
        shared = self._weight("shared", model.shared_bytes, (1, 1), None)
        hidden = self._tensor(step.tokens, model.hidden)
        factor = Factor("vocabulary", model.vocabulary, [(0, 1), None, "summed"])
        self._node(
            "embedding", "strided", [table, shared], hidden, 2 * step.tokens * model.hidden, factor
        )
        return self._pause(hidden, step.tokens, self._model.hidden)

    def layer(self, index: int, step: Step, hidden: int) -> int:
        layer, self._module = self._model.layers[index], self._model.paths[index]
        small = [self._weight(f"{self._module}.norms", layer.small_bytes, (1, 1), None)]
        for mixes_tokens in (True, False):
            if matmuls := [own for own in layer.matmuls if own.mixes_tokens == mixes_tokens]:
                # The norm also adds the residual.
                normed = self._tensor(step.tokens, self._model.hidden)
                self._node(
                    "norm",
                    "reduction",
                    [hidden, *small],
                    normed,
                    4 * step.tokens * self._model.hidden,
                )
                hidden = self._block(layer, matmuls, step, normed)
        return self._pause(hidden, step.tokens, self._model.hidden)

    def head(self, sequences: int, hidden: int, is_apart: bool) -> None:
        """If it `is_apart` from the embeddings, a tied head has a copy of them."""
        model, self._module = self._model, None
        name = "embed_tokens" if model.is_tied and not is_apart else "lm_head"
        matmul = Matmul(name, (model.vocabulary,), model.hidden, 0, "outputs", False, model.head)
        logits = self._matmul(matmul, Layer((), None, None, 0), sequences, hidden)
        # The sampler widens the logits to float32, and passes over them twice.
        tokens, passes = self._tensor(sequences, 1), 1 + 3 * 4 // model.itemsize
        self._node(
            "sample", "reduction", [logits.tensor], tokens, passes * sequences * model.vocabulary
        )
        self._native.add_outputs([self._pause(tokens, sequences, 1)])

    def close(self) -> Graph:
        self._native.set_execution(Execution("compiled"))
        return self.graph

    def _block(self, layer: Layer, matmuls: list[Matmul], step: Step, normed: int) -> int:
        """Attention, or an MLP. Experts and the shared MLP are summed before the all-reduce."""
        outputs, width = [], self._model.hidden
        whole = [
            self._matmul(own, layer, step.tokens, normed) for own in matmuls if own.cut is None
        ]
        for is_routed in (False, True):
            part = [own for own in matmuls if own.cut and bool(own.experts) == is_routed]
            inner = [
                self._matmul(own, layer, step.tokens, normed)
                for own in part
                if own.cut == "outputs"
            ]
            lasts = [own for own in part if own.cut == "inputs"]
            for last in lasts:
                rows, inputs = self._rows(last, step.tokens), self._padded(last.inputs)
                result = Value(self._tensor(rows, inputs), inputs)
                if last.mixes_tokens and last is lasts[0]:
                    self._mix(layer, step, inner, result)
                else:
                    self._activation(inner, result, rows)
                outputs.append(self._matmul(last, layer, step.tokens, result.tensor).tensor)
        if not outputs:
            return normed
        if len(outputs) == 1 and not whole and not matmuls[0].experts:
            return outputs[0]
        routed = [self._rows(own, step.tokens) for own in matmuls if own.experts]
        # Choosing experts, and sorting the tokens by expert, takes several small kernels.
        self._launches += 4 if routed else -1
        total, terms = self._tensor(step.tokens, width), [*outputs, *(own.tensor for own in whole)]
        places = [*[_SUMMED] * len(outputs), *[None] * len(whole), _SUMMED]
        # Each card sums what its own experts gave, which under EP is only its share of the rows.
        rows = max(routed, default=0) // (
            self._parallelism.tensor if self._parallelism.expert else 1
        )
        self._node("sum", "elementwise", terms, total, 2 * rows * width, Factor("terms", 1, places))
        return total

    def _rows(self, matmul: Matmul, tokens: int) -> int:
        return tokens * self._model.top_k if matmul.experts else tokens

    def _padded(self, width: int) -> int:
        """Expert-parallel cards need not divide a width, but share the work as if they did."""
        return width + -width % self._parallelism.tensor

    def _matmul(self, matmul: Matmul, layer: Layer, tokens: int, operand: int) -> Value:
        parallelism, overheads, rows = (
            self._parallelism,
            self._overheads,
            self._rows(matmul, tokens),
        )
        outputs, inputs = parallelism.outputs(matmul, layer), matmul.inputs
        nbytes = read = parallelism.group_bytes(self._model, matmul, layer)
        flops, dtype = (
            2.0 * rows * outputs * inputs,
            dict(self._kernels.compute).get(matmul.weight.format),
        )
        if matmul.experts:
            choosers = 1 + (tokens * parallelism.data - 1) * overheads.routing
            reached = 1 - (1 - self._model.top_k / matmul.experts) ** choosers
            read = nbytes * reached
            padding = reached * matmul.experts / parallelism.data * overheads.expert_padding
            flops *= 1 + padding / rows
        if dtype:
            # The activations are quantized first.
            self._launches += 1
            flops *= overheads.narrow_flops
        shape = (
            (self._padded(outputs), inputs)
            if matmul.cut == "outputs"
            else (outputs, self._padded(inputs))
        )
        path = f"{self._module}.{matmul.name}" if self._module else matmul.name
        weight, result = (
            self._weight(f"{path}.weight", nbytes, shape, matmul.cut),
            self._tensor(rows, shape[0]),
        )
        factor = None
        if matmul.cut == "outputs":
            factor = Factor("outputs", shape[0], [None, (0, 1), _COLUMNS])
        elif matmul.cut == "inputs":
            factor = Factor("inputs", shape[1], [_COLUMNS, (0, outputs), "summed"])
        numbers = rows * (inputs + outputs) + read / self._model.itemsize
        self._node(
            "grouped_mm" if matmul.experts else "linear",
            "product",
            [operand, weight],
            result,
            numbers,
            factor,
            flops,
            dtype,
        )
        return Value(result, shape[0])

    def _activation(self, operands: Sequence[Value], result: Value, rows: int) -> None:
        widths, tensors = (
            [own.width for own in (*operands, result)],
            [own.tensor for own in operands],
        )
        factor = Factor("features", gcd(*widths), [_COLUMNS] * len(widths))
        self._node("activation", "elementwise", tensors, result.tensor, rows * sum(widths), factor)

    def _mix(self, layer: Layer, step: Step, operands: Sequence[Value], result: Value) -> None:
        """Attention or a recurrence, each of which reads and writes the sequences' KV cache."""
        cards, itemsize = self._parallelism.tensor, self._kernels.cache_itemsize
        widths = [own.width for own in (*operands, result)]
        heads, flops, kept, read, is_cut = cards, 0.0, 0.0, 0.0, True
        if own := layer.attention:
            heads, is_cut, length = own.heads, not own.latent, step.cached + step.new
            token = own.token_bytes(itemsize, cards) * (cards if is_cut else 1)
            kept = token * min(length, own.window or length) if own.owns_cache else 0
            index = own.index_bytes / own.compression
            read = (token - index) * min(length, _reach(own) + step.new) + index * length
            flops = _attention_flops(own, step)
        if layer.recurrence:
            kept += layer.recurrence.state_bytes
            read += 2 * layer.recurrence.state_bytes
            flops += 8 * layer.recurrence.elements * step.new
        extent, name = (
            gcd(heads, *widths),
            f"{self._module}.cache.{step.sequences}.{step.cached + step.new}",
        )
        state = self._store(name, "state", kept * step.sequences, extent, 1 if is_cut else None)
        places = [*[_COLUMNS] * len(operands), (0, 1) if is_cut else None, _COLUMNS]
        factor = Factor("heads" if extent == heads else "groups of heads", extent, places)
        read *= step.sequences * self._overheads.cache_traffic
        numbers = step.tokens * sum(widths) + read / self._model.itemsize
        # Positions are applied, and the new keys and values are cached, by kernels of their own.
        self._launches += 2
        self.mixing.append(self.graph.num_nodes)
        operator = "scaled_dot_product_attention" if layer.attention else "recurrence"
        tensors = [*(own.tensor for own in operands), state]
        self._node(
            operator, "attention", tensors, result.tensor, numbers, factor, flops * step.sequences
        )

    def _pause(self, operand: int, rows: int, width: int) -> int:
        """The time that the kernels since the last pause take to start and to end."""
        is_graphed = rows <= MOST_GRAPHED
        each_ns = self._overheads.kernel_ns if is_graphed else self._overheads.ungraphed_kernel_ns
        time_ns, self._launches = round(self._launches * each_ns), 0
        result, detail = (
            self._tensor(rows, width),
            Detail("overhead", self._module),
        )
        self._native.add_task(
            self._name("overhead"), [operand], detail, results=[result], costs=[Cost(time_ns)]
        )
        return result

    def _node(
        self,
        operator: str,
        kind: str,
        operands: list[int],
        result: int,
        numbers: float,
        factor: Factor | None = None,
        flops: float = 0,
        dtype: str | None = None,
    ) -> None:
        """Its traffic is so many `numbers` of the model's type."""
        self._launches += 1
        detail = Detail(
            operator,
            self._module,
            round(flops),
            round(numbers * self._model.itemsize),
            dtype or self._model.dtype,
            kernel=Kernel(kind),
            factors=[factor] if factor else [],
        )
        self._native.add_task(self._name(operator), operands, detail, results=[result])

    def _name(self, operator: str) -> str:
        return f"{self._module or 'model'}.{operator}_{self.graph.num_nodes}"

    def _tensor(self, rows: int, width: int) -> int:
        return self._native.add_tensor(
            None, "activation", dtype=self._model.dtype, shape=[rows, width]
        )

    def _weight(self, name: str, nbytes: float, shape: tuple[int, int], cut: str | None) -> int:
        runs: Mapping[str | None, int] = {"outputs": 1, "inputs": shape[0]}
        return self._store(name, "weight", nbytes, prod(shape), runs.get(cut))

    def _store(self, name: str, kind: str, nbytes: float, elements: int, runs: int | None) -> int:
        if name not in self._stored:
            self._stored[name] = self._native.add_tensor(
                name, kind, dtype=self._model.dtype, shape=[elements], nbytes=round(nbytes)
            )
            self.cuts |= {name: runs} if runs else {}
        return self._stored[name]


def _reach(attention: Attention) -> float:
    """The most earlier tokens that a token attends to, on average."""
    if attention.window:
        return attention.window / (2 if attention.is_chunked else 1)
    return (attention.top_k or float("inf")) * attention.compression


def _attention_flops(own: Attention, step: Step) -> float:
    """For one sequence. A decode step attends in the latent space, and a prefill does not."""

    def pairs(reach: float) -> float:
        def up_to(length: int) -> float:
            growing = min(length, reach)
            return growing * (growing + 1) / 2 + (length - growing) * growing

        return (up_to(step.cached + step.new) - up_to(step.cached)) / own.compression

    is_absorbed = own.latent and (step.new == 1 or own.top_k)
    width = 2 * own.latent if is_absorbed else own.key_width + own.value_width
    return 2 * own.heads * width * pairs(_reach(own)) + prod(own.indexer) * pairs(float("inf"))
