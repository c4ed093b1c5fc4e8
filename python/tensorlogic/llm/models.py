"""From a name, a folder, a config or a model to a model without weights, and inputs for it."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import torch

from tensorlogic._extras import needing
from tensorlogic.errors import FormatError, GraphError
from tensorlogic.pytorch.pretrained import quietly

_SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def float_type(dtype: object) -> torch.dtype:
    name = str(dtype).lower().removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in _SHORT_NAMES.values():
        raise GraphError(
            f"dtype must be float32, float16 or bfloat16, not {dtype!r}. "
            "For fewer bits, give a quantization."
        )
    return getattr(torch, name)  # type: ignore[no-any-return]


def read_config(source: Any) -> Any:
    """A copy, with the name that would load it."""
    with needing("transformers"):
        import transformers
    given = getattr(source, "config", source)
    if isinstance(given, transformers.PretrainedConfig):
        config: Any = copy.deepcopy(given)
        if isinstance(source, torch.nn.Module):
            config.architectures, config.dtype = [type(source).__name__], source.dtype
        return config
    if not isinstance(source, str | os.PathLike):
        raise GraphError(
            f"Expected hf://owner/repo, a folder, or a Transformers config or model, "
            f"not {type(source).__name__}."
        )
    on_hub = re.fullmatch(r"hf://([^/@]+(?:/[^/@]+)?)(?:@(.+?))?/?", str(source))
    if not on_hub and not Path(source, "config.json").is_file():
        raise FormatError(
            f"'{source}' is not a folder with a config.json. For the hub, write hf://owner/repo."
        )
    name, revision = on_hub.groups() if on_hub else (str(source), None)
    try:
        with quietly():
            return transformers.AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
    except Exception as error:
        # It raises its own errors, the hub client's and the system's.
        raise FormatError(
            f"Cannot read the config of '{source}'. {_reason(error, bool(on_hub))}"
        ) from error


def _reason(error: Exception, is_on_hub: bool) -> str:
    said = (str(error).strip() or type(error).__name__).splitlines()[0]
    if "trust_remote_code" in str(error):
        return (
            "It needs remote code, which is never run here. "
            "Build the model yourself on the meta device, and pass that."
        )
    if "gated" in said:
        return (
            "The repository is gated: accept its terms on the hub, and log in with `hf auth login`."
        )
    return (
        said
        + " Check the name, your connection, and for a private model `hf auth login`." * is_on_hub
    )


def build(source: Any, dtype: object = None) -> Any:
    """The model on the meta device. Its `quantization_config` is kept, but not applied."""
    config = read_config(source)
    import transformers

    named = getattr(transformers, (config.architectures or [""])[0], None)
    automatic = [
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    ] * bool(getattr(config, "is_encoder_decoder", False)) + [
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_MAPPING,
    ]
    known = (mapping[type(config)] for mapping in automatic if type(config) in mapping)
    kind: Any = type(source) if isinstance(source, torch.nn.Module) else named or next(known, None)
    if kind is None:
        raise GraphError(
            f"Transformers has no model for a '{config.model_type}' config. "
            "Upgrade it, or pass the model."
        )
    precision = float_type(dtype or getattr(config, "dtype", None) or "float32")
    try:
        with quietly(), torch.device("meta"):
            return kind._from_config(config, dtype=precision).eval()
    except Exception as error:
        # It passes on whatever the model's own code raises.
        raise GraphError(
            f"Transformers cannot build a {kind.__name__} from this config: {error}"
        ) from error


def length_limit(model: Any) -> int | None:
    """The most tokens that a sequence may have, if the config says."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in _LIMITS)
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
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
