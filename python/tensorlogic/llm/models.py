"""Facts about a Transformers model: its class, its limit on length, and inputs for it."""

from collections.abc import Sequence
from typing import Any

import torch

from tensorlogic.errors import GraphError

_SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
# The activations of these models are too large for float16, in which vLLM refuses them.
OVERFLOW_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "glm4"}
_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def type_name(dtype: object) -> str:
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def float_type(dtype: object) -> torch.dtype:
    if (name := type_name(dtype)) not in _SHORT_NAMES.values():
        raise GraphError(
            f"dtype must be float32, float16 or bfloat16, not {dtype!r}. "
            "For fewer bits, give a quantization."
        )
    return getattr(torch, name)  # type: ignore[no-any-return]


def class_for(config: Any) -> Any:
    """The one that the config names, or else Transformers' usual one for its type."""
    import transformers

    if named := getattr(transformers, (config.architectures or [""])[0], None):
        return named
    mappings = ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"]
    if getattr(config, "is_encoder_decoder", False):
        mappings = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", *mappings]
    elif hasattr(config, "vision_config"):
        # The class for text alone would leave out the vision tower.
        mappings.reverse()
    for name in [*(f"MODEL_FOR_{task}_MAPPING" for task in mappings), "MODEL_MAPPING"]:
        if type(config) in (mapping := getattr(transformers, name)):
            return mapping[type(config)]
    raise GraphError(
        f"Transformers has no model for a '{config.model_type}' config. "
        "Upgrade it, or pass the model."
    )


def layer_configs(model: Any) -> Sequence[Any]:
    """The text model's config; or one for each layer, if their sizes differ."""
    config = model.config.get_text_config(decoder=True)
    return config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]


def head_counts(config: Any) -> tuple[int, int]:
    """Of a layer's queries, and of its keys and values."""
    heads = getattr(config, "num_attention_heads", None) or 1
    return heads, getattr(config, "num_key_value_heads", None) or heads


def encodes_prompt(model: Any) -> bool:
    """Whether an encoder reads the prompt, so that the answer is a sequence of its own."""
    return bool(model.config.is_encoder_decoder) and model.main_input_name == "input_ids"


def without_bfloat16(model: Any) -> torch.dtype:
    """The type for a card that lacks bfloat16."""
    kinds = {model.config.model_type, model.config.get_text_config(decoder=True).model_type}
    return torch.float32 if kinds & OVERFLOW_FLOAT16 else torch.float16


def reads_images(model: Any) -> bool:
    return model.main_input_name == "input_ids" and hasattr(model.config, "vision_config")


def length_limit(model: Any) -> int | None:
    """The most tokens that a sequence may have, if the config says."""
    config = layer_configs(model)[0]
    limits = (getattr(config, name, None) for name in _LIMITS)
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if limit and (padding := getattr(positions, "padding_idx", None)) is not None:
        # RoBERTa's positions start after that of the padding.
        return int(limit - padding - 1)
    scaling = getattr(config, "rope_parameters", None) or {}
    if limit and scaling.get("rope_type") in ("linear", "dynamic", "yarn"):
        trained = scaling.get("original_max_position_embeddings") or limit
        return max(limit, int(trained * (scaling.get("factor") or 1)))
    return limit


def example(model: Any, batch: int, tokens: int) -> dict[str, torch.Tensor]:
    """Its main input: so many tokens, or one window of sound, or one image."""
    name, config = model.main_input_name, getattr(model.config, "encoder", model.config)
    if name == "input_ids":
        return {name: torch.ones(batch, tokens, dtype=torch.long, device="meta")}
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        # The encoder's first convolutions halve the frames.
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    elif name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = [
            getattr(config, "num_channels", 3),
            *([side] * 2 if isinstance(side, int) else side),
        ]
    else:
        raise GraphError(
            f"The config does not say how large '{name}' is. "
            "Give the model and an example to pytorch.from_module."
        )
    return {name: torch.empty(batch, *shape, dtype=model.dtype, device="meta")}
