"""The kind of kernel that PyTorch runs for an operator, and the copies that it makes around it."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensorlogic._records import Kernel

_ACROSS_ELEMENTS = ("softmax", "layer_norm", "group_norm", "instance_norm", "rms_norm", "pool")
# Copies, though some of them are tagged as pointwise or cast on the way.
_COPIES = {"clone", "contiguous", "copy", "to", "to_copy", "type_as"}
_FILLS = ("empty", "full", "ones", "zeros", "arange")


class Copies(TorchDispatchMode):
    """Adds up the traffic of the copies and additions into which an operator falls."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ("clone", "add", "add_"):
            self.nbytes += 2 * result.nbytes
        return result


def product(name: str, inputs: list[torch.Tensor], result: torch.Tensor, copied: int) -> Kernel:
    """For an operator whose FLOPs PyTorch counts. Its parts have copied so many bytes."""
    if "scaled_dot_product" in name:
        return Kernel("attention")
    if "conv" not in name:
        is_allowed = torch.get_float32_matmul_precision() != "highest"
        return Kernel("product", copied, allows_tf32=is_allowed)
    # A backward kernel takes the result's gradient first.
    image, weight, *bias = inputs[1:] if "backward" in name else inputs
    if (
        weight.shape[1] == 1
        and weight.shape[0] % image.shape[1 - weight.ndim] == 0
        and image.shape[1 - weight.ndim] > 1
    ):
        # PyTorch's own kernel adds the bias as it goes.
        return Kernel("depthwise")
    # cuDNN's does not.
    added = 2 * result.nbytes * len(bias)
    channels_first = not (_has_channels_last(image) or _has_channels_last(weight))
    return Kernel("convolution", added, channels_first=channels_first, allows_tf32=True)


def _has_channels_last(tensor: torch.Tensor) -> bool:
    return (
        tensor.ndim > 3 and tensor.shape[1] > 1 and tensor.stride(1) == 1 and tensor.stride(-1) > 1
    )


def streaming(
    name: str, role: str | None, inputs: list[torch.Tensor], result: torch.Tensor
) -> Kernel:
    """For any other operator."""
    if any(part in name for part in _ACROSS_ELEMENTS):
        # The kernel of a max pool always writes the 64-bit index of each maximum.
        return Kernel("reduction", 8 * result.numel() * ("max_pool" in name))
    if role == "reduction":
        return Kernel("reduction")
    if "batch_norm" in name or any(part in name for part in _FILLS):
        return Kernel("elementwise")
    is_pointwise = role == "elementwise" or name in _COPIES
    is_aligned = all(_layout(t) == _layout(result) for t in inputs if t.numel() > 1)
    return Kernel("elementwise" if is_pointwise and is_aligned else "strided")


def _layout(tensor: torch.Tensor) -> list[tuple[int, int]]:
    return [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] > 1]
