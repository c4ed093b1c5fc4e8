"""The factors of PyTorch's operators: the loops that the devices of a group can share.

Most rules label each axis of each tensor, as an einsum does. An operator with no rule runs whole.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import gcd
from operator import mul
from typing import Any, NamedTuple

import torch

from tensorlogic._records import Factor, Place

# Each axis's label, or `None` if it cannot be cut.
Term = Sequence[Hashable]


class Call(NamedTuple):
    name: str
    # The arguments that were given, by name.
    given: dict[str, Any]
    inputs: list[torch.Tensor]
    results: list[torch.Tensor]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self.inputs + self.results

    def axis(self, key: str = "dim", default: int = 0) -> int:
        return int(self.given.get(key, default)) % max(self.inputs[0].ndim, 1)


Rule = Callable[[Call], list[Factor]]
_RULES: dict[str, Rule] = {}

RESHAPES = {"view", "unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
SLICES = {"slice", "narrow"}
SPLITS = {"split", "split_with_sizes", "chunk"}
_COPIES = {"alias", "clone", "contiguous", "detach", "dropout", "lift_fresh_copy", "to", "to_copy"}
_FILLS = {"copy", "empty_like", "full_like", "ones_like", "zeros_like"}


def factors_of(call: Call, is_pointwise: bool) -> list[Factor]:
    if not call.inputs or not call.results:
        return []
    if is_pointwise or call.name in _COPIES | _FILLS:
        return _pointwise(call)
    return _RULES[call.name](call) if call.name in _RULES else []


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _labelled(
    call: Call, terms: Sequence[Term], summed: Collection[Hashable] = (), bias: int | None = None
) -> list[Factor]:
    """A label that is `summed` leaves partial sums, to which the operand at `bias` is added once.

    Any other label that a result lacks cannot be cut. An extent of 1 broadcasts.
    """
    if [len(term) for term in terms] != [tensor.ndim for tensor in call.tensors]:
        return []
    factors, made = [], range(len(call.inputs), len(terms))
    for label in dict.fromkeys(label for term in terms for label in term if label is not None):
        axes = [term.index(label) if label in term else None for term in terms]
        sizes = [1 if at is None else t.shape[at] for t, at in zip(call.tensors, axes, strict=True)]
        extent, is_sum = max(sizes), label in summed
        places: list[Place] = [
            None if at is None or size == 1 else (at, 1)
            for at, size in zip(axes, sizes, strict=True)
        ]
        for at in [*made, *([] if bias is None else [bias])] if is_sum else ():
            places[at] = "summed"
        is_simple = set(sizes) <= {1, extent} and all(term.count(label) < 2 for term in terms)
        if extent > 1 and is_simple and all(places[at] for at in made):
            factors.append(Factor(label if isinstance(label, str) else "rows", extent, places))
    return factors


def _linear(call: Call) -> list[Factor]:
    is_alike = len({tensor.dtype for tensor in call.tensors}) == 1
    return [Factor("terms", 1, ["summed"] * len(call.tensors))] if is_alike else []


def _last(rank: int, *named: Hashable) -> list[Hashable]:
    """Labels that end with these. The others count from the end, so that they broadcast."""
    return [*range(rank - len(named), 0, -1), *named][-rank:] if rank else []


def _but(tensor: torch.Tensor, *axes: int) -> list[Hashable]:
    return [None if at in axes else at for at in range(tensor.ndim)]


def _pointwise(call: Call) -> list[Factor]:
    name, count = call.name, len(call.inputs)
    if name in ("prelu", "type_as"):
        return []
    scales = name in ("mul", "div") and call.given.get("rounding_mode") is None
    scales &= count == 1 and call.given.get("self") is call.inputs[0]
    adds = name in ("add", "sub") and count == 2
    is_linear = scales or adds or (name in _COPIES | {"neg"} and count == 1)
    factors = _labelled(call, [_last(tensor.ndim) for tensor in call.tensors])
    return factors + (_linear(call) if is_linear else [])


@_rule("expand")
def _expand(call: Call) -> list[Factor]:
    return _labelled(call, [_last(tensor.ndim) for tensor in call.tensors]) + _linear(call)


@_rule(*RESHAPES)
def _reshape(call: Call) -> list[Factor]:
    """A factor is a stretch of the flat index that lies within one axis of each shape."""
    if call.inputs[0].dtype != call.results[0].dtype or call.results[0].numel() == 0:
        return []
    starts = [[*accumulate(tensor.shape, mul, initial=1)] for tensor in call.tensors]

    def places(low: int, high: int) -> Iterator[Place]:
        for own in starts:
            for axis, (first, end) in enumerate(pairwise(own)):
                if low % first == 0 and high % low == 0 and end % high == 0:
                    yield axis, low // first

    stretches = pairwise(sorted({*starts[0], *starts[1]}))
    found = [Factor("rows", high // low, [*places(low, high)]) for low, high in stretches]
    return [factor for factor in found if len(factor.places) == 2] + _linear(call)


@_rule("permute", "transpose", "t")
def _permute(call: Call) -> list[Factor]:
    rank = call.inputs[0].ndim
    order = [axis % rank for axis in call.given.get("dims", range(rank))]
    if call.name != "permute" and rank > 1:
        a, b = call.axis("dim0", 0), call.axis("dim1", 1)
        order[a], order[b] = b, a
    return _labelled(call, [range(rank), order]) + _linear(call)


@_rule("select", "unbind")
def _select(call: Call) -> list[Factor]:
    term = _but(call.inputs[0], call.axis())
    kept = [label for label in term if label is not None]
    return _labelled(call, [term, *[kept] * len(call.results)]) + _linear(call)


def slice_start(call: Call) -> int:
    return slice(call.given.get("start"), None).indices(call.inputs[0].shape[call.axis()])[0]


@_rule(*SLICES, *SPLITS, "cat")
def _parts(call: Call) -> list[Factor]:
    """Parts of an axis can be cut alike, in blocks that divide them all, as in a fused weight."""
    if call.name in SLICES and len(call.inputs) > 1:
        return []
    rank = call.results[0].ndim
    axis = call.given.get("dim", 0) % rank
    # `cat` passes over an empty vector, whatever the others' rank.
    terms = [_but(t, axis) if t.ndim == rank else [None] * t.ndim for t in call.tensors]
    extents = [t.shape[axis] if t.ndim == rank else 0 for t in call.tensors]
    block = gcd(*extents, slice_start(call) if call.name in SLICES else 0)
    places: list[Place] = [(axis, extent // block) if extent else None for extent in extents]
    is_even = call.given.get("step", 1) == 1 and 0 not in extents[len(call.inputs) :]
    along = [Factor("rows", block, places)] if is_even else []
    return _labelled(call, terms) + along + _linear(call)


@_rule("stack")
def _stack(call: Call) -> list[Factor]:
    term = _but(call.results[0], call.given.get("dim", 0) % call.results[0].ndim)
    kept = [label for label in term if label is not None]
    return _labelled(call, [*[kept] * len(call.inputs), term]) + _linear(call)


@_rule("repeat_interleave")
def _repeat(call: Call) -> list[Factor]:
    if len(call.inputs) > 1 or call.given.get("dim") is None or call.given.get("output_size"):
        return []
    return [Factor("rows", n, [(at, 1)] * 2) for at, n in enumerate(call.inputs[0].shape)]


@_rule("linear")
def _linear_layer(call: Call) -> list[Factor]:
    x, _, *bias = call.inputs
    terms: list[Sequence[Hashable]] = [
        _last(x.ndim, "inputs"),
        ["outputs", "inputs"],
        *(_last(b.ndim, "outputs") for b in bias),
    ]
    return _labelled(call, [*terms, _last(x.ndim, "outputs")], ["inputs"], 2 if bias else None)


@_rule("mm", "bmm", "matmul", "addmm", "baddbmm")
def _matrix_product(call: Call) -> list[Factor]:
    *bias, a, b = call.inputs
    if min(a.ndim, b.ndim) < 2:
        return []
    terms = [_last(t.ndim, "rows", "outputs") for t in (*bias, call.results[0])]
    terms[-1:-1] = [_last(a.ndim, "rows", "inputs"), _last(b.ndim, "inputs", "outputs")]
    return _labelled(call, terms, ["inputs"], 0 if bias else None)


@_rule("einsum")
def _einsum(call: Call) -> list[Factor]:
    given, arrow, made = call.given["equation"].replace(" ", "").partition("->")
    terms = []
    for term, tensor in zip([*given.split(","), made], call.tensors, strict=True):
        head, _, tail = term.partition("...")
        terms.append([*head, *_last(max(0, tensor.ndim - len(head + tail))), *tail])
    return _labelled(call, terms, set(given) - set(made)) if arrow else []


def of_experts(inputs: list[torch.Tensor]) -> list[Factor]:
    """For a grouped product, each expert's matrix is cut, into rows of whole 16 bytes."""
    if [tensor.ndim for tensor in inputs] != [2, 3, 1]:
        return []
    _, width, outputs = inputs[1].shape
    factors = [
        Factor("inputs, in eights", width // 8, [(1, 1), (1, 1), None, "summed"]),
        Factor("outputs, in eights", outputs // 8, [None, (2, 1), None, (1, 1)]),
    ]
    return factors if width % 8 == outputs % 8 == 0 else []


@_rule("conv1d", "conv2d", "conv3d")
def _convolution(call: Call) -> list[Factor]:
    image, weight, *bias = call.inputs
    space, is_dense = [None] * (weight.ndim - 2), call.given.get("groups", 1) == 1
    into, out = ("inputs", "outputs") if is_dense else (None, None)
    terms: list[Sequence[Hashable]] = [_last(image.ndim, into, *space), [out, into, *space]]
    terms += [[out]] * len(bias)
    return _labelled(
        call, [*terms, _last(image.ndim, out, *space)], ["inputs"], 2 if bias else None
    )


@_rule("embedding")
def _embedding(call: Call) -> list[Factor]:
    rank = call.inputs[1].ndim
    table, result = ["vocabulary", "width"], _last(rank + 1, "width")
    return _labelled(call, [table, _last(rank), result], ["vocabulary"])


@_rule("scaled_dot_product_attention")
def _attention(call: Call) -> list[Factor]:
    """Queries that share a head of keys stay with it. Causal ones must know their positions."""
    query, key, value, *mask = call.inputs
    if not query.ndim == key.ndim == value.ndim > 2 or key.shape[-3] != value.shape[-3]:
        return []
    tokens = None if call.given.get("is_causal") else "tokens"
    ends = [tokens, None, None, *[tokens] * len(mask), tokens]
    terms = [_last(t.ndim, "heads", end, None) for t, end in zip(call.tensors, ends, strict=True)]
    factors = _labelled(call, terms)
    if 1 < key.shape[-3] < query.shape[-3]:
        has_heads = [t.ndim > 2 and t.shape[-3] > 1 for t in call.tensors]
        places = [
            (t.ndim - 3, 1) if has else None for t, has in zip(call.tensors, has_heads, strict=True)
        ]
        factors.append(Factor("groups of heads", key.shape[-3], places))
    return factors


@_rule("layer_norm", "rms_norm", "tril", "triu", "pad", "constant_pad_nd")
def _leading_axes(call: Call) -> list[Factor]:
    given = call.given
    count = len(given["pad"]) // 2 if "pad" in given else len(given.get("normalized_shape", (0, 0)))
    return _labelled(call, [_last(t.ndim, *[None] * count) for t in call.tensors])


@_rule("softmax", "log_softmax", "safe_softmax", "cumsum", "topk", "sort", "index_copy")
def _along_an_axis(call: Call) -> list[Factor]:
    rank, axis = call.inputs[0].ndim, call.axis(default=-1)
    terms = [_but(t, axis) if t.ndim == rank else [None] * t.ndim for t in call.tensors]
    return _labelled(call, terms)


@_rule("sum", "mean", "amax", "amin", "any", "all", "var", "std", "logsumexp")
def _reduction(call: Call) -> list[Factor]:
    rank, dims = call.inputs[0].ndim, call.given.get("dim")
    axes = [at % max(rank, 1) for at in ([dims] if isinstance(dims, int) else dims or range(rank))]
    made = _but(call.inputs[0], *axes)
    made = made if call.given.get("keepdim") else [label for label in made if label is not None]
    if call.name not in ("sum", "mean"):
        return _labelled(call, [range(rank), made])
    return _labelled(call, [range(rank), made], axes) + _linear(call)
