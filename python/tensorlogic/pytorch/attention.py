"""Whether PyTorch has a fused kernel for a call of `scaled_dot_product_attention`.

Without one it writes out all the scores in float32, which can take more memory than the model.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from tensorlogic.devices.device import DeviceSpec


class Backend(NamedTuple):
    is_cpu: bool = False
    # Below compute capability 8.0 there is neither FlashAttention nor bfloat16.
    is_before_ampere: bool = False

    @classmethod
    def of(cls, devices: Sequence[DeviceSpec]) -> Self:
        """The least capable of them. A processor counts only if there is nothing else."""
        is_cpu = all(device.type == "cpu" for device in devices)
        return cls(is_cpu, any(device.is_older_than(8, 0) for device in devices))

    def fuses_grouped_queries(self, dtype: torch.dtype) -> bool:
        """On a card only FlashAttention takes fewer heads of keys than of queries."""
        return self.is_cpu or (not self.is_before_ampere and dtype.itemsize == 2)

    def fuses(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
        if query.ndim != 4:
            return False
        if self.is_cpu:
            return query.shape[-1] == value.shape[-1]
        if key.shape[1] != query.shape[1]:
            return self.fuses_grouped_queries(query.dtype)
        return not (self.is_before_ampere and query.dtype == torch.bfloat16)
