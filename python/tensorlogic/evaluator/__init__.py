"""Evaluating a graph of einsum, unary, binary and reduce nodes."""

from tensorlogic.evaluator.running import run

__all__ = ["run"]
