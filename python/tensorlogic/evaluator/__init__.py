"""Evaluating a graph of einsum, unary, binary and reduce nodes, or running a plan on Dask."""

from tensorlogic.evaluator.running import run

__all__ = ["run"]
