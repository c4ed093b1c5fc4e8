"""Handles to the tensors and nodes of a graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorlogic.graph import Graph


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class _Handle:
    _graph: Graph
    index: int

    def __index__(self) -> int:
        return self.index

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, type(self))
            and other.index == self.index
            and other._graph._lineage is self._graph._lineage
        )

    def __hash__(self) -> int:
        return hash(self.index)


class Tensor(_Handle):
    """A tensor of a graph. `index` counts tensors in the order added."""

    __slots__ = ()

    @property
    def name(self) -> str:
        return self._graph._native.tensor(self.index).name

    @property
    def kind(self) -> str:
        """One of `input`, `weight`, `constant` and `activation`."""
        return self._graph._native.tensor(self.index).kind

    @property
    def dtype(self) -> str | None:
        return self._graph._native.tensor(self.index).dtype

    @property
    def shape(self) -> tuple[int, ...] | None:
        shape = self._graph._native.tensor(self.index).shape
        return None if shape is None else tuple(shape)

    @property
    def nbytes(self) -> int | None:
        """`None` if the size is unknown."""
        return self._graph._native.tensor(self.index).nbytes

    @property
    def producer(self) -> Node | None:
        index = self._graph._native.tensor(self.index).producer
        return None if index is None else Node(self._graph, index)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"


class Node(_Handle):
    """A node of a graph. `index` counts nodes in the order added."""

    __slots__ = ()

    @property
    def name(self) -> str:
        return self._graph._native.node(self.index).name

    @property
    def operator(self) -> str:
        return self._graph._native.node(self.index).operator

    @property
    def module(self) -> str | None:
        return self._graph._native.node(self.index).module

    @property
    def inputs(self) -> list[Tensor]:
        return [Tensor(self._graph, i) for i in self._graph._native.node(self.index).operands]

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(self._graph, i) for i in self._graph._native.node(self.index).results]

    @property
    def flops(self) -> int | None:
        """`None` if shapes are unknown or the operator has no rule."""
        return self._graph._native.node_flops(self.index)

    @property
    def members(self) -> list[int]:
        """The indices, before any fusion, of the nodes that this one holds."""
        return self._graph._native.node(self.index).members

    @property
    def spec(self) -> str | None:
        """That of an einsum."""
        return self._graph._native.node(self.index).spec

    def __repr__(self) -> str:
        return f"Node({self.name!r})"
