"""A model's layers, which of them are alike, and the other modules that a device map must name."""

from collections import defaultdict
from typing import Any

import torch

from tensorlogic.pytorch.blocks import tensors_in


class LayerStructure:
    def __init__(self, model: Any, skips_layers: bool = True) -> None:
        self.model, self._skips_layers = model, skips_layers
        # The members of the outermost `ModuleList`s, and everything else that holds a tensor.
        self.layers: list[str] = []
        self.others: list[str] = []
        # For a layer that need not run, the earlier one that stands for it.
        self.template: dict[str, str] = {}
        # What meta kernels have returned for its calls, as they are slow.
        self.meta_results: dict[tuple[Any, str], Any] = {}
        self._descend("", model)

    def _descend(self, prefix: str, module: torch.nn.Module) -> None:
        self.others += [prefix + name for name in tensors_in(module, recurse=False)]
        children = {
            prefix + name: child for name, child in module._modules.items() if child is not None
        }
        if isinstance(module, torch.nn.ModuleList):
            self.layers += children
            if self._skips_layers:
                self._match(children)
            return
        for path, child in children.items():
            if any(isinstance(inner, torch.nn.ModuleList) for inner in child.modules()):
                self._descend(f"{path}.", child)
            elif tensors_in(child):
                self.others.append(path)

    def _match(self, layers: dict[str, torch.nn.Module]) -> None:
        """The very first layer is no template, as the caller may keep its input."""
        kinds = getattr(self.model.config.get_text_config(decoder=True), "layer_types", None) or ()
        alike = defaultdict(list)
        for index, (path, layer) in enumerate(layers.items()):
            alike[signature(layer, index), tuple(kinds[index:][:1])].append(path)
        for paths in alike.values():
            others = [path for path in paths if path != next(iter(layers))]
            self.template |= dict.fromkeys(others[1:], others[0]) if others else {}


def signature(layer: torch.nn.Module, index: int) -> tuple[object, ...]:
    """Its classes, shapes and settings, but not its own index."""
    parts: list[object] = []
    for module in layer.modules():
        parts += [type(module), *(tensor.shape for tensor in module.parameters(recurse=False))]
        for name, value in vars(module).items():
            is_index = value == index and "layer" in name if type(value) is int else False
            if isinstance(value, bool | int | float | str) and not is_index:
                parts.append((name, value))
    return tuple(parts)
