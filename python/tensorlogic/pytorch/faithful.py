"""A trace that gives the model's own outputs on inputs other than the example, or a refusal.

`torch.export` records one call. It takes a tensor that is passed twice for one input, and freezes
whatever Python decided: the order of a dict, a branch on strides, a counter on a module. So the
model is traced again with each of these changed, and the traces are compared.
"""

import copy
import itertools
import operator
import pickle
import random
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tensorlogic.errors import GraphError
from tensorlogic.pytorch.calling import (
    GRADIENTS,
    IDENTITY,
    KEY_ORDER,
    STRIDES,
    Arguments,
    Signature,
    needed_calls,
    parameters_of,
)
from tensorlogic.pytorch.importer.work import arguments, operator_name, storage_id, tensors_of
from tensorlogic.pytorch.strides import Strides, reads_strides, require_within_operand
from tensorlogic.pytorch.tracing import Args, Kwargs, cause_of, checked_call, export

# The values of attributes, keyed by module and attribute name.
Attributes = dict[tuple[torch.nn.Module, str], Any]
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_OWN_ATTRIBUTES = vars(torch.nn.Module()).keys()


class _Trace(NamedTuple):
    program: ExportedProgram
    # What the call changed, beside the model's parameters and buffers.
    attributes: Attributes
    # Whether any of those changed in more than its tensors, as a counter does.
    advanced: bool
    seeded_torch: bool


def functional(
    model: torch.nn.Module, args: Args, kwargs: Kwargs
) -> tuple[ExportedProgram, Signature]:
    """Without mutation, a tensor can be copied at a cut and its views need not follow."""
    call = checked_call(model, args, kwargs)
    example = Arguments(parameters_of(model), *_unaliased(model, call))
    trace = _trace(model, example)
    given = Arguments(example.parameters, *_unaliased(model, call, keep_identity=True))
    if not _holds_for(model, example, trace.program, IDENTITY, given):
        example, trace = given, _trace(model, given)
    _require_no_python_state(model, example, trace)
    depends_on = _dependencies(model, example, trace.program)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = trace.program.run_decompositions({})
    except Exception as error:
        # AOTAutograd raises errors of many types.
        raise GraphError(
            "The model's in-place operations cannot be rewritten to work across a cut. Check that "
            f"no buffer which it changes shares memory with another.\n{cause_of(error)}"
        ) from error
    draws = len(random_draws(needed_calls(program)))
    has_generator = any(isinstance(c, torch.Generator) for c in program.constants.values())
    if draws and (trace.seeded_torch or has_generator):
        raise GraphError(
            "The model seeds PyTorch or has a torch.Generator of its own, which a trace cannot "
            "follow. Seed before calling it, or pass the random numbers as an input."
        )
    if 0 < draws < len(random_draws([*trace.program.graph.nodes])):
        raise GraphError(
            "The model draws random numbers that it does not use. A trace leaves those out, so a "
            "seed would give other outputs. Call eval(), or remove those draws."
        )
    layouts = _required_layouts(program, example)
    return program, Signature(program, example, depends_on, layouts)


def random_draws(nodes: list[Node]) -> list[Node]:
    """Those that PyTorch tags as random, unless their own arguments turn that off."""
    draws = []
    for node in _with_bodies(nodes):
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            schema: Any = node.target._schema  # type: ignore[union-attr]
            given = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
            given |= arguments(node.target, node.args, node.kwargs)
            switches = ["train", "training", "dropout", "dropout_p"]
            if "dropout" in operator_name(node):
                switches.append("p")
            if not any(given.get(switch) in (False, 0) for switch in switches):
                draws.append(node)
    return draws


def _required_layouts(program: ExportedProgram, example: Arguments) -> dict[str, Strides]:
    """Inputs pass their strides on to what is computed from them, and their offsets to views."""
    readers = [node for node in _with_bodies(needed_calls(program)) if reads_strides(node)]
    reads_offsets = False
    for node in readers:
        require_within_operand(node)
        base = node
        while getattr(base.target, "is_view", False) or base is node:
            base = base.all_input_nodes[0]
        offset = arguments(node.target, node.args, node.kwargs).get("storage_offset")
        if offset is not None and base.op == "placeholder":
            reads_offsets = True
    layouts = {path: Strides.of(t) for path, t in example.tensors.items()} if readers else {}
    return {p: own if reads_offsets else own._replace(offset=-1) for p, own in layouts.items()}


def _with_bodies(nodes: list[Node]) -> Iterator[Node]:
    """The calls, and those within each `torch.cond` or other operator that has a body."""
    for node in (node for node in nodes if node.op == "call_function"):
        yield node
        for read in (read for read in node.all_input_nodes if read.op == "get_attr"):
            body = getattr(read.graph.owning_module, str(read.target))
            yield from _with_bodies([*body.graph.nodes]) if isinstance(body, GraphModule) else ()


def _unaliased(model: torch.nn.Module, call: Any, keep_identity: bool = False) -> Any:
    """The example, with a copy of each tensor whose memory the model or another input has."""
    seen = {storage_id(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if storage_id(tensor) in seen:
            copied = Strides.of(tensor).copy_of(tensor.detach())
            tensor = copied.detach().requires_grad_(tensor.requires_grad)
        seen.add(storage_id(tensor))
        return tensor

    return _map_tensors(own, call) if keep_identity else tree_map_only(torch.Tensor, own, call)


def _map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """A tensor that occurs twice is still one tensor afterwards."""
    tensors = {id(leaf): leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)}
    changed = {key: change(tensor) for key, tensor in tensors.items()}
    return tree_map_only(torch.Tensor, lambda tensor: changed[id(tensor)], tree)


def _trace(model: torch.nn.Module, example: Arguments) -> _Trace:
    """`torch.export` puts the model's attributes back afterwards, so hooks watch them meanwhile."""
    before: Attributes = {}
    changed: Attributes = {}
    buffers: dict[str, torch.Tensor] = {}
    lost: list[str] = []
    advanced: list[bool] = []
    inputs: list[Any] = []

    def enter(_model: Any, args: Any, kwargs: Any) -> None:
        inputs.append(_state((args, kwargs), depth=32))
        before.update((key, _state(value)) for key, value in _attributes(model).items())
        buffers.update(model.named_buffers())

    def leave(_model: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        inputs.append(_state((args, kwargs), depth=32))
        for key, value in _attributes(model).items():
            if (old := before.get(key, [])) != (new := _state(value)):
                old, new = ([s for s in state if not isinstance(s, int)] for state in (old, new))
                advanced.append(old != new)
                changed[key] = copy.copy(value) if isinstance(value, list | dict) else value
        now = dict(model.named_buffers())
        kept = {id(t if t._base is None else t._base) for t in tensors_of((outputs, now))}
        lost.extend(n for n, old in buffers.items() if now.get(n) is not old and id(old) in kept)

    with torch.random.fork_rng(devices=[]):
        # After a draw, even seeding with the caller's own seed changes the generator's state.
        torch.rand(1, device="cpu")
        python_state, torch_state = _python_generators(), torch.get_rng_state()
        with (
            _without_idle_draws(model),
            model.register_forward_pre_hook(enter, with_kwargs=True),
            model.register_forward_hook(leave, with_kwargs=True),
        ):
            program = export(model, example.args, example.kwargs)
        seeded_torch = not torch.equal(torch_state, torch.get_rng_state())
    if python_state != _python_generators():
        raise GraphError(
            "The model draws from random or NumPy, and a trace would keep one call's draw. Draw "
            "random numbers with torch, or pass them as an input."
        )
    if inputs[:1] != inputs[-1:]:
        raise GraphError(
            "The model changes a list, dict or other container that it is given, which a trace "
            "cannot do. Return the new values, or change the tensors in place."
        )
    if lost:
        raise GraphError(
            f"The model assigns a new tensor to the buffer '{lost[0]}' and keeps the old one, "
            "which a trace overwrites. Keep a clone of it."
        )
    return _Trace(program, changed, any(advanced), seeded_torch)


def _attributes(model: torch.nn.Module) -> Attributes:
    pairs = ((module, name) for module in model.modules() for name in vars(module))
    return {(m, name): vars(m)[name] for m, name in pairs if name not in _OWN_ATTRIBUTES}


def _state(value: Any, depth: int = 6) -> list[int | str | bytes]:
    """Equal before and after a call, unless the call has changed the value. Ints are tensors."""
    if isinstance(value, torch.Tensor):
        return [id(value)]
    if isinstance(value, _GENERATORS) or (isinstance(value, np.ndarray) and value.dtype != object):
        return [pickle.dumps(value)]
    if isinstance(value, int | float | str | np.generic | itertools.count):
        return [repr(value)]
    if not depth or isinstance(value, torch.nn.Module | type | ModuleType):
        return [hex(id(value))]
    if isinstance(value, list | tuple | set | deque):
        parts = [*value]
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
        parts = [getattr(value, name, None) for name in names]
    return [type(value).__name__, *(leaf for part in parts for leaf in _state(part, depth - 1))]


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextmanager
def _without_idle_draws(model: torch.nn.Module) -> Iterator[None]:
    """Undoes the draws of Transformers' own layers, as for LayerDrop, which eval mode ignores."""
    states: list[bytes] = []

    def restore(*_: Any) -> None:
        python, numpy = pickle.loads(states.pop())
        random.setstate(python)
        np.random.set_state(numpy)

    with ExitStack() as stack:
        for module in (module for module in model.modules() if not module.training):
            homes = {str(getattr(m.forward, "__module__", "")) for m in module.modules()}
            if {home.partition(".")[0] for home in homes} - {"torch"} == {"transformers"}:
                stack.enter_context(
                    module.register_forward_pre_hook(lambda *_: states.append(_python_generators()))
                )
                stack.enter_context(module.register_forward_hook(restore))
        yield


def _require_no_python_state(model: torch.nn.Module, example: Arguments, first: _Trace) -> None:
    if not first.attributes:
        return
    with _as_after(first.attributes):
        second = _trace(model, example)
    # A table that only the first call fills, as of rotary angles, is no state.
    has_table = tensors_of([*first.attributes.values()])
    is_settled = has_table and not second.attributes
    # A counter may change the outputs only after many calls.
    if second.advanced or not (is_settled or _is_same(first.program, second.program)):
        _, name = next(iter(second.attributes or first.attributes))
        raise GraphError(
            f"The model changes its attribute '{name}' when called, and a trace would keep the "
            "first call's value. Keep state in a buffer, and draw random numbers with torch."
        )


@contextmanager
def _as_after(attributes: Attributes) -> Iterator[None]:
    """The model as a call would leave it, with zeros for the tensors that the call made."""

    def zeros(tensor: torch.Tensor) -> torch.Tensor:
        shape = [size if isinstance(size, int) else 1 for size in tensor.shape]
        return torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)

    with ExitStack() as stack:
        for (module, name), value in attributes.items():
            own = vars(module)
            if name in own:
                stack.callback(own.__setitem__, name, own[name])
            else:
                stack.callback(own.pop, name, None)
            own[name] = tree_map_only(torch.Tensor, zeros, value)
        yield


def _dependencies(
    model: torch.nn.Module, example: Arguments, program: ExportedProgram
) -> list[str]:
    """The traits of the example that calls must share, since changing them changes the trace."""
    found: list[str] = []
    for trait, other in _variations(example):
        if trait not in found and not _holds_for(model, example, program, trait, other):
            found.append(trait)
    # Grad mode is always varied, so an equal trace there has shown that the model repeats itself.
    if GRADIENTS in found and not _is_same(program, export(model, example.args, example.kwargs)):
        raise GraphError(
            "The model computes something else each time, as with a new random generator, a clock "
            "or a global counter. Keep state in a buffer, and draw random numbers with torch."
        )
    return found


def _variations(example: Arguments) -> Iterator[tuple[str, Arguments]]:
    """Calls that differ from the example in at most one trait each."""
    names, call = example.parameters, (example.args, example.kwargs)

    def restrided(tensor: torch.Tensor) -> torch.Tensor:
        """Contiguous if it was not, and otherwise with gaps and its axes in reverse."""
        strides = [2 * tensor.shape[:axis].numel() for axis in range(tensor.dim())]
        copied = tensor.new_empty(tensor.shape)
        if tensor.is_contiguous():
            copied = tensor.new_empty_strided(tensor.shape, strides)
        return copied.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    def with_grad(tensor: torch.Tensor) -> torch.Tensor:
        """An inference tensor cannot require grad, and a leaf cannot be changed in place."""
        return tensor.detach().clone().requires_grad_(tensor.is_floating_point()).clone()

    for mode, change in (False, torch.Tensor.detach), (True, with_grad):
        with torch.set_grad_enabled(mode):
            other = Arguments(names, *_map_tensors(change, call))
        yield GRADIENTS, other
    yield STRIDES, Arguments(names, *_map_tensors(restrided, call))
    alike = {(t.shape, t.dtype): t for t in example.tensors.values()}
    for pick in (lambda t: alike[t.shape, t.dtype]), torch.Tensor.clone:
        yield IDENTITY, Arguments(names, *tree_map_only(torch.Tensor, pick, call))
    # Each key comes first once, and each pair of keys comes in both orders.
    orders = {tuple(example.order)}
    for shift in range(len(example.leaves)):
        other = Arguments(names, *_reordered(call, shift))
        if tuple(other.order) not in orders:
            orders.add(tuple(other.order))
            yield KEY_ORDER, other


def _reordered(tree: Any, shift: int) -> Any:
    """With the keys of each dict rotated by `shift`, or for 0 reversed."""

    def reordered(value: Any) -> Any:
        if type(value) not in (dict, OrderedDict, defaultdict):
            return value
        result, keys = copy.copy(value), deque(value if shift else reversed(value))
        keys.rotate(shift)
        result.clear()
        result.update((key, _reordered(value[key], shift)) for key in keys)
        return result

    return tree_map(reordered, tree, is_leaf=lambda value: isinstance(value, dict))


def _holds_for(
    model: torch.nn.Module,
    example: Arguments,
    program: ExportedProgram,
    trait: str,
    other: Arguments,
) -> bool:
    """Whether the example's trace is also that of a call which differs in `trait`."""
    if other.traits()[trait] == example.traits()[trait]:
        return True
    try:
        with torch.set_grad_enabled(other.grad_enabled), warnings.catch_warnings(action="ignore"):
            traced = export(model, other.args, other.kwargs)
    except GraphError:
        return False
    same = other.traits()[IDENTITY]
    first, second = ([same.get(path, path) for path in call.leaves] for call in (example, other))
    return _listing(program, first, trait == STRIDES) == _listing(traced, second, trait == STRIDES)


def _is_same(first: ExportedProgram, second: ExportedProgram) -> bool:
    return _listing(first, range(2**32)) == _listing(second, range(2**32))


def _listing(
    program: ExportedProgram, input_names: Iterable[Any], with_aliases: bool = False
) -> list[Any]:
    """What the program computes, whatever it calls its values."""
    inputs, sources = iter(input_names), list[Any]()
    for spec in program.graph_signature.input_specs:
        constant = program.constants.get(str(spec.target))
        if spec.kind == InputKind.USER_INPUT:
            sources.append(("input", next(inputs)))
        elif isinstance(constant, torch.Tensor) and spec.kind == InputKind.CONSTANT_TENSOR:
            # Identify a constant that the call made by value, and an attribute by its storage.
            is_made = "lifted_tensor" in str(spec.target)
            sources.append(repr(constant.tolist()) if is_made else storage_id(constant))
        else:
            sources.append(spec.target)
    lines: list[Any] = [program.call_spec.out_spec]
    aliases = defaultdict[Any, list[Any]](list)

    def add_lines(module: GraphModule, operands: Iterable[Any]) -> Any:
        """Gives the names of the outputs. Blocks under no_grad and `contiguous` change no value."""
        names = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=False))
        for node in module.graph.nodes:
            reads: Any = map_arg(node.args, names.__getitem__)
            storages = [storage_id(tensor) for tensor in tensors_of(node.meta.get("val"))]
            if node.op == "get_attr":
                names[node] = getattr(module, node.target)
            elif str(node.target) == "wrap_with_set_grad_enabled":
                names[node] = [*add_lines(reads[1], reads[2:])]
            elif node.target is operator.getitem and isinstance(reads[0], list):
                names[node] = reads[0][reads[1]]
            elif node.target is torch.ops.aten.contiguous.default:
                names[node] = reads[0]
                continue
            elif node.op == "call_function":
                reads = [
                    add_lines(r, itertools.count()) if isinstance(r, GraphModule) else r
                    for r in reads
                ]
                names[node] = ("value", len(lines))
                lines.append((node.target, repr((reads, map_arg(node.kwargs, names.__getitem__)))))
                # Strides decide whether `reshape` copies, and so what a later write reaches.
                if with_aliases and getattr(
                    getattr(node.target, "_schema", None), "is_mutable", False
                ):
                    lines.append([[*aliases[storage]] for storage in storages])
            for storage in storages:
                aliases[storage].append(names.get(node))
        return map_arg(module.graph.output_node().args[0], names.__getitem__)

    return [add_lines(program.graph_module, sources), lines]
