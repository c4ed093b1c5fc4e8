"""Where a model can be cut between modules, from its dataflow.

A *block* is one entry of a device map: accelerate moves its inputs to its device. Code between
blocks is *glue*, which runs wherever its operands are, so whatever one glue operation combines must
share a device. A module whose own glue joins two routes from one value is a residual block, and is
kept whole.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import torch

from tensorlogic.pytorch.importer.convert import Converter, identity

# The home of the model's inputs, and of glue that reads nothing else.
START = ""


def tensors_in(module: torch.nn.Module, recurse: bool = True) -> dict[str, torch.Tensor]:
    options = {"recurse": recurse, "remove_duplicate": False}
    return dict(chain(module.named_parameters("", **options), module.named_buffers("", **options)))


def size_of(module: torch.nn.Module) -> int:
    return sum({identity(t): t.nbytes for t in tensors_in(module).values()}.values())


class Blocks:
    """With `open_large`, a residual block that holds most of the weights is cut all the same."""

    def __init__(self, model: torch.nn.Module, traced: Converter, open_large: bool = False) -> None:
        self._traced, self._open_large = traced, open_large
        self._half = size_of(model) / 2
        self._whole = set(getattr(model, "_no_split_modules", None) or ())
        self._inside = defaultdict(list)
        for node, calls in enumerate(traced.calls):
            for path in dict.fromkeys(calls.values()):
                self._inside[path].append(node)
        # Modules, and the parameters and buffers that lie outside all of them.
        self.names = list(self._descend("", model))
        known = set(self.names)
        # Per node, its block unless it is glue. Per parameter and buffer, its block.
        self.of_node = [
            next((p for p in calls.values() if p in known), None) for calls in traced.calls
        ]
        self.of_weight = {
            name: next(p for p in _prefixes(name) if p in known) for name in tensors_in(model)
        }

    def _descend(self, path: str, module: torch.nn.Module) -> Iterator[str]:
        children = {
            name: child
            for name, child in module._modules.items()
            if child is not None and tensors_in(child)
        }
        own, prefix = tensors_in(module, recurse=False), f"{path}." if path else ""
        is_large = size_of(module) > self._half
        is_whole = (
            not children
            or type(module).__name__ in self._whole
            # accelerate does not move the tensors of a module that it has no entry for.
            or (own and not is_large and path in self._inside)
            or (
                self._is_residual(path, {prefix + name for name in children})
                and not (is_large and self._open_large)
            )
        )
        if path and is_whole:
            yield path
            return
        yield from (prefix + name for name in own)
        for name, child in children.items():
            yield from self._descend(prefix + name, child)

    def _is_residual(self, path: str, children: set[str]) -> bool:
        traced, nodes = self._traced, self._inside.get(path, [])
        # Per node: the child that it is in or follows, and the values and children it stems from.
        homes: dict[int, object] = {}
        origins: dict[int, frozenset[object]] = {}
        weights = set(traced.weights.values())
        for node in nodes:
            routes = []
            for tensor in (tensor for tensor in traced.reads[node] if tensor not in weights):
                maker = traced.makers[tensor]
                if maker not in origins:
                    routes.append((START, frozenset[object]([tensor])))
                elif maker is not None and homes[maker] is not None:
                    routes.append((homes[maker], origins[maker]))  # type: ignore[arg-type]
            called = traced.calls[node].values()
            child = next((p for p in called if not children.isdisjoint(_prefixes(p))), None)
            if child is None and any(a != b and x & y for a, x in routes for b, y in routes):
                return True
            homes[node] = child or next((home for home, _ in routes), None)
            origins[node] = frozenset[object]([child] if child else []).union(
                *(stems for _, stems in routes)
            )
        return False

    def homes(self) -> tuple[list[str], list[tuple[str, str]]]:
        """Per node, the block whose device it runs on; and the blocks that must share a device."""
        traced, homes, ties = self._traced, list[str | None](), []
        owners: dict[int, str] = {}
        for name, tensor in traced.weights.items():
            ties.append((owners.setdefault(tensor, self.of_weight[name]), self.of_weight[name]))
        for block, reads in zip(self.of_node, traced.reads, strict=True):
            sources = [block] if block else []
            for tensor in reads:
                maker = traced.makers[tensor]
                if tensor in owners:
                    sources.append(owners[tensor])
                elif (
                    block is None and (home := START if maker is None else homes[maker]) is not None
                ):
                    sources.append(home)
            # A tensor made from nothing, such as a range, has no device until it is used.
            homes.append(sources[0] if sources else None)
            ties += [(sources[0], other) for other in sources[1:]]
        ties += [(START, name) for name in self.names if name in self.of_weight and "." not in name]
        return [home or START for home in homes], [(a, b) for a, b in dict.fromkeys(ties) if a != b]


def _prefixes(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[:length]) for length in range(1, len(parts) + 1))
