"""A checkpoint as it is stored: the one source of its model, its types and its weights' sizes.

Safetensors headers are believed first, and the config says the rest. What an engine makes of those
weights as it loads them is in `engines/`.
"""

import copy
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import torch

from tensorlogic._extras import needing
from tensorlogic.errors import FormatError, GraphError
from tensorlogic.llm import models, quantization, weights
from tensorlogic.llm.batching.architecture import Architecture, Habits
from tensorlogic.llm.quantization import Quantization
from tensorlogic.llm.weights import Matrix, Packed
from tensorlogic.pytorch.pretrained import quietly

MOST_LAYERS, MOST_EXPERTS = 1024, 8192
_COUNTS = {
    re.compile(r"(num|n)_\w*(layers?|blocks)|(en|de)coder_layers|depth"): MOST_LAYERS,
    re.compile(r"(num|n)_\w*experts"): MOST_EXPERTS,
}
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Checkpoint:
    """`source` is a name on the hub, a folder, a config or a model. No remote code is run."""

    def __init__(self, source: Any) -> None:
        with needing("transformers"):
            import transformers

            from tensorlogic.llm.repository import Repository

        self.revision: str | None = None
        self.model = cache(self._build)
        # As a serving engine has it, by its type, its quantization and the engine's habits.
        self.architectures: dict[tuple[torch.dtype, str | None, Habits], Architecture] = {}
        given, side_file = getattr(source, "config", source), None
        if isinstance(given, transformers.PretrainedConfig):
            fields, self._tensors = given.to_dict(), {}
            _check_counts(fields)
            self.config: Any = copy.deepcopy(given)
            self.name: str = given.name_or_path or ""
            settings = getattr(source, "generation_config", None)
            generation = settings and settings.to_diff_dict()
        elif isinstance(source, str | os.PathLike):
            repository = Repository(source)
            fields, self.name, self.revision = (
                repository.config(),
                repository.name,
                repository.revision,
            )
            _check_counts(fields)
            self.config = _parsed(fields, self.name)
            generation = repository.read("generation_config.json")
            side_file, self._tensors = repository.read("hf_quant_config.json"), repository.tensors()
        else:
            raise GraphError(
                "Expected owner/repo, a folder, or a Transformers config or model, "
                f"not {type(source).__name__}."
            )
        # What `generate()` obeys. Older checkpoints have it in their config.
        self.generation: dict[str, Any] = generation or fields
        self.quantization = Quantization.of(fields, side_file)
        if self.quantization is None and weights.has_quantized(self._tensors):
            self.quantization = Quantization("undeclared", {})
        # The KV cache's type, if the checkpoint has scales for one.
        self.cache_dtype = quantization.cache_dtype(fields, side_file)
        # Whether only its own code can read its config.
        self.has_own_config = (
            "auto_map" in fields and fields.get("model_type") not in transformers.CONFIG_MAPPING
        )
        is_module = isinstance(source, torch.nn.Module)
        self.model_class = type(source) if is_module else models.class_for(self.config)
        self.dtype: torch.dtype = source.dtype if is_module else self._stored_dtype()
        # The class of the checkpoint's own code, if Transformers' stands in for it.
        named = (fields.get("architectures") or [self.model_class.__name__])[0]
        self._remote_class = None if is_module or hasattr(transformers, named) else str(named)

    def _stored_dtype(self) -> torch.dtype:
        """The config's, unless the weights are stored in fewer bits, when it would gain nothing."""
        configs = (self.config, self.config.get_text_config(decoder=True))
        said = [models.float_type(own.dtype) for own in configs if own.dtype in _FLOATS.values()]
        sizes = Counter[torch.dtype]()
        for name, tensor in self._tensors.items():
            if tensor.dtype in _FLOATS and name.endswith("weight"):
                sizes[_FLOATS[tensor.dtype]] += tensor.nbytes
        known = said[:1] + [dtype for dtype, _ in sizes.most_common(1)]
        usual = torch.bfloat16 if self.quantization else torch.float32
        return min(known, key=lambda dtype: dtype.itemsize, default=usual)

    def _build(self, dtype: torch.dtype) -> Any:
        """The model on the meta device, with no weight quantized."""
        try:
            with quietly(), torch.device("meta"):
                return self.model_class._from_config(copy.deepcopy(self.config), dtype=dtype).eval()
        except Exception as error:
            # It passes on whatever the model's own code raises.
            raise GraphError(
                f"Transformers cannot build a {self.model_class.__name__} from this config: {error}"
            ) from error

    @cached_property
    def matrices(self) -> list[Matrix]:
        return weights.matrices(self.model(self.dtype), renames=self.quantization is not None)

    @cached_property
    def packed(self) -> dict[str, Packed]:
        """The weights that are stored quantized, by name."""
        if self.quantization is None:
            return {}
        stored = weights.stored_sizes(self.model(self.dtype), self._tensors)
        return self.quantization.packed(self.matrices, stored)

    def notes(self) -> Iterator[str]:
        """What any plan for it leaves out."""
        if self._remote_class:
            yield (
                f"The checkpoint names the class {self._remote_class}, which Transformers lacks. "
                f"Its {self.model_class.__name__} was planned instead."
            )

    @property
    def sequences_per_prompt(self) -> int:
        """The beams that `generate()` keeps by default, or the samples that it returns."""
        counts = [self.generation.get(key) or 1 for key in ("num_beams", "num_return_sequences")]
        if not all(type(count) is int and count > 0 for count in counts):
            raise FormatError(
                f"num_beams and num_return_sequences must be whole numbers, not {counts}. "
                "Mend the generation_config.json."
            )
        return int(max(counts))


def _check_counts(fields: dict[str, Any]) -> None:
    """Building a model takes time for each layer, so an absurd count is refused first."""
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_counts(value)
        for pattern, most in _COUNTS.items() if type(value) is int else ():
            if value > most and pattern.fullmatch(str(key)):
                raise FormatError(
                    f"The config's {key} is {value:,}, and the limit is {most:,}. Check it."
                )


def _parsed(fields: dict[str, Any], name: str) -> Any:
    import transformers

    kind, classes = fields.get("model_type", ""), fields.get("architectures") or [""]
    try:
        # A checkpoint may give a model_type of its own to a class that Transformers has.
        config_class = getattr(getattr(transformers, classes[0], None), "config_class", None)
        if kind in transformers.CONFIG_MAPPING:
            config_class = transformers.CONFIG_MAPPING[kind]
        if config_class is not None:
            own = copy.deepcopy(fields) | {"model_type": config_class.model_type}
            with quietly():
                return config_class.from_dict(own)
    except Exception as error:
        # Each config class checks its own fields, and raises what it likes.
        said = " ".join(str(error).split())
        raise FormatError(f"The config of '{name}' is not valid. {said}") from error
    if "auto_map" in fields:
        raise FormatError(
            f"'{name}' needs remote code, which is never run here. Upgrade Transformers, which "
            "may have gained the model, or build it yourself on the meta device and pass that."
        )
    raise FormatError(
        f"Transformers {transformers.__version__} has no model of the type {kind!r}. "
        "Upgrade it with `pip install -U transformers`."
    )
