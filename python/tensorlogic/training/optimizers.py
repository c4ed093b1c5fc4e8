"""The optimizers, as a plain loop and as Transformers' Trainer make them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Optimizer(NamedTuple):
    # A class of `torch.optim`, and its arguments.
    kind: str
    options: dict[str, Any]
    trainer_arguments: dict[str, Any]


# From the most memory to the least.
OPTIMIZERS = {
    "adamw-foreach": Optimizer("AdamW", {"foreach": True}, {"optim": "adamw_torch"}),
    "adamw": Optimizer("AdamW", {"fused": True}, {"optim": "adamw_torch_fused"}),
    "sgd": Optimizer("SGD", {"momentum": 0.9}, {"optim": "sgd", "optim_args": "momentum=0.9"}),
    "adafactor": Optimizer("Adafactor", {}, {"optim": "adafactor"}),
}


def make(name: str, parameters: Sequence[torch.Tensor], for_trainer: bool) -> Any:
    if name == "adafactor" and for_trainer:
        # Trainer has its own, whose temporaries are float32.
        from transformers.optimization import Adafactor

        return Adafactor(parameters, 1e-3, scale_parameter=False, relative_step=False)  # type: ignore[no-untyped-call]
    kind, options, _ = OPTIMIZERS[name]
    return getattr(torch.optim, kind)(parameters, 1e-3, **options)
