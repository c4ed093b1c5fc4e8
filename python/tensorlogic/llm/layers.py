"""The layers of a model that generates."""

from tensorlogic.pytorch.layers import LayerStructure

__all__ = ["LayerStructure"]
