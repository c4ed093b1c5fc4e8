"""Concrete shapes from the user's dimensions, and names for those that depend on the data."""

import shlex
from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir
import onnx_shape_inference as inference

from tensorlogic import _core
from tensorlogic.errors import FormatError, ShapeError
from tensorlogic.onnx.importer import contrib, rules  # noqa: F401 (contrib registers its rules)
from tensorlogic.onnx.importer.folding import UNKNOWABLE
from tensorlogic.onnx.importer.structure import known_shape

Dims = Mapping[str, int]


def infer(model: ir.Model) -> None:
    rules.install()
    try:
        inference.infer_symbolic_shapes(model, warn_on_missing=False, adopt_declared_symbols=False)
    except (ValueError, TypeError, OSError) as error:
        if isinstance(error.__cause__, FormatError):
            raise error.__cause__ from None
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise ShapeError(f"The model's shapes do not agree: {error}{cause}") from error


def resolve_shapes(model: ir.Model, dims: Dims, shapes: Mapping[str, list[int]]) -> list[str]:
    """Sets every shape that follows from the given ones. Returns the dimensions left open."""
    graph = model.graph
    inputs = [value for value in graph.inputs if value.const_value is None]
    results = [value for node in graph for value in node.outputs if value.name]
    names = [value.name or "" for value in (*inputs, *results)]
    for name in shapes.keys() - names:
        raise ShapeError(f"The model has no input named '{name}'.{_core.suggest(name, names)}")
    declared = {value: value.shape for value in _values(model)}
    whole = {v: shapes[v.name] for v in (*inputs, *results) if v.name and v.name in shapes}
    dims, offered = _set_inputs(inputs, dims, whole)

    # Exporters leave stale shapes behind, so one is trusted only where nothing can be inferred.
    rules.install()
    start = {value: _substitute(shape, dims) for value, shape in declared.items()}
    inferable = [value for value in results if _has_rule(value.producer(), model)]
    fallback = {value: start[value] for value in inferable}
    start |= dict.fromkeys(inferable)
    start |= {value: value.shape for value in inputs}
    start |= {value: ir.Shape(shape) for value, shape in whole.items()}
    while True:
        for value, shape in start.items():
            value.shape = None if shape is None else shape.copy()
            value.meta.pop(UNKNOWABLE, None)
        infer(model)
        symbols = _name_symbols(results, declared)
        offered += [name for aliases in symbols.values() for name in aliases]
        given = {
            s: dims[name] for s, aliases in symbols.items() for name in aliases if name in dims
        }
        learned = {}
        for value in (value for value in results if known_shape(value) is None):
            shape = _merge(_substitute(value.shape, given), fallback.get(value))
            if _count_known(shape) > max(_count_known(value.shape), _count_known(start[value])):
                learned[value] = shape
        if not learned:
            break
        start |= learned

    offered += [name for shape in declared.values() for name in _symbols(shape)]
    # A dimension may also be named as `tensor:axis`.
    for name in (n for n in dims.keys() - offered if n.rpartition(":")[0] not in names):
        hint = _core.suggest(name, offered) or f" It has: {', '.join(dict.fromkeys(offered[:8]))}."
        raise ShapeError(f"The model has no dimension named '{name}'.{hint if offered else ''}")
    return [aliases[0] for symbol, aliases in symbols.items() if symbol not in given]


def infer_symbolically(model: ir.Model) -> None:
    """Sets shapes in terms of the inputs' own dimensions, trusting none that can be inferred."""
    rules.install()
    declared = {value: value.shape for node in model.graph for value in node.outputs}
    for value in declared:
        value.shape = None if _has_rule(value.producer(), model) else value.shape
    # A dimension's name is free text, which the library would read as a formula.
    aliases: dict[str, str] = {}

    def alias(name: str) -> str | None:
        return None if _is_anonymous(name) else aliases.setdefault(name, f"dim{len(aliases)}_")

    _rename_dims(model, alias)
    infer(model)
    names = {alias: name for name, alias in aliases.items()}
    # The library's own names mean nothing in another file, and neither do formulas of the aliases.
    _rename_dims(model, names.get)
    for value, shape in declared.items():
        if value.shape is None and shape is not None:
            value.shape = ir.Shape([None] * len(shape))


def _rename_dims(model: ir.Model, rename: Callable[[str], str | None]) -> None:
    for value in _values(model):
        if _symbols(value.shape):
            dims = [rename(name) if (name := _symbol(d)) else d for d in value.shape or ()]
            value.shape = ir.Shape(dims)


def _is_anonymous(name: str) -> bool:
    """Converters write these for any open dimension, so two of them need not be equal."""
    return name.strip().lower() in ("?", "*", "-1", "none", "null", "unk", "unknown", "dynamic")


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in (model.graph, *model.graph.subgraphs()):
        yield from (value for value in graph.inputs if value.const_value is None)
        yield from (value for node in graph for value in node.outputs)


def _has_rule(node: ir.Node | None, model: ir.Model) -> bool:
    return node is not None and (
        inference.registry.has(node.domain, node.op_type) or node.op_identifier() in model.functions
    )


def _symbol(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) else dim.value


def _symbols(shape: ir.Shape | None) -> list[str]:
    return [name for dim in shape or () if (name := _symbol(dim))]


def _evaluate(dim: int | ir.SymbolicDim, dims: Dims) -> int | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    if dim.value in dims or dim.value is None or not any(name in dim.value for name in dims):
        return dims.get(dim.value or "")
    try:
        value = dim.evaluate(dims)
    except (ValueError, TypeError, ArithmeticError):
        # A dimension's name is free text, and need not be a formula.
        return None
    return value if isinstance(value, int) else None


def _substitute(shape: ir.Shape | None, dims: Dims) -> ir.Shape | None:
    return None if shape is None else ir.Shape([_evaluate(dim, dims) for dim in shape])


def _count_known(shape: ir.Shape | None) -> int:
    return -1 if shape is None else sum(isinstance(dim, int) for dim in shape)


def _merge(inferred: ir.Shape | None, declared: ir.Shape | None) -> ir.Shape | None:
    if inferred is None or declared is None or len(inferred) != len(declared):
        return declared if inferred is None else inferred
    return ir.Shape(
        [a if isinstance(a, int) else b for a, b in zip(inferred, declared, strict=True)]
    )


def _set_inputs(
    inputs: list[ir.Value], given: Dims, shapes: Mapping[ir.Value, list[int]]
) -> tuple[Dims, list[str]]:
    """Returns the dimensions with those that the shapes imply, and the names that inputs offer."""
    dims, offered, flags = dict(given), [], []
    for value in inputs:
        if value not in shapes or value.shape is None:
            continue
        shape = shapes[value]
        fits = len(shape) == len(value.shape) and all(
            _is_anonymous(name := _symbol(dim) or "")
            or extent == (dims.setdefault(name, extent) if name else _evaluate(dim, {}))
            or _evaluate(dim, dims) is None
            for dim, extent in zip(value.shape, shape, strict=True)
        )
        if not fits:
            raise ShapeError(
                f"The shape {tuple(shape)} does not agree with '{value.name}', which is "
                f"{value.shape}" + (f" with {dims}." if dims else ".")
            )
    for value in inputs:
        if value in shapes:
            offered += _symbols(value.shape)
            value.shape = ir.Shape(shapes[value])
        elif value.shape is not None:
            extents = []
            for axis, dim in enumerate(value.shape):
                name, extent = _symbol(dim) or f"{value.name}:{axis}", _evaluate(dim, dims)
                extents.append(dims.get(name) if extent is None else extent)
                if _evaluate(dim, {}) is None:
                    offered.append(name)
                if extents[-1] is None:
                    flags.append(f"--dim {shlex.quote(f'{name}=N')}")
            value.shape = ir.Shape(extents)
        elif isinstance(value.type, ir.TensorType):
            flags.append(f"--shape {shlex.quote(f'{value.name}=AxB')}")
    if flags:
        unused = "".join(f" It has no '{name}'." for name in given if name not in offered)
        raise ShapeError(
            f"The model's inputs have dimensions with no value.{unused} "
            f"Add (or in Python, pass dims=): {' '.join(dict.fromkeys(flags))}"
        )
    return dims, offered


def _name_symbols(
    values: list[ir.Value], declared: Mapping[ir.Value, ir.Shape | None]
) -> dict[str, list[str]]:
    """The names of each open symbol: what the model calls it, and `tensor:axis` where it arises."""
    names: dict[str, list[str]] = {}
    for value in values:
        written = declared[value]
        for axis, dim in enumerate(value.shape or ()):
            symbol = _symbol(dim)
            if symbol is None or not symbol.isidentifier():
                continue
            aliases = names.setdefault(symbol, [f"{value.name}:{axis}"])
            alias = _symbol(written[axis]) if written and axis < len(written) else None
            if alias and alias not in aliases:
                # Names that a tool made up are accepted, but not the ones to show.
                aliases.insert(len(aliases) if alias.startswith("unk__") else 0, alias)
    return names
