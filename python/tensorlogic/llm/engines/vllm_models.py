"""What vLLM does differently from one kind of model to another, by Transformers' `model_type`.

It has code of its own for the native ones. It runs any other through Transformers' code, if that
lets it take over attention, and divides it only as the config's own plans say.
"""

from typing import Any

from tensorlogic.devices.device import DeviceSpec
from tensorlogic.llm.batching.architecture import Habits

_NATIVE = """
    afmoe apertus beam bloom cohere cohere2 cohere2_moe cohere_compass deepseek_v2 deepseek_v3
    deepseek_v32 deepseek_v4 dory dots3_note ergo ernie4_5_moe ernie4_5_vl_moe exaone4 exaone4_5
    exaone_moe falcon falcon_h1 flint gemma2 gemma3 gemma3n gemma4 gemma4_unified glm4 glm4_moe
    glm4_moe_lite glm4v glm4v_moe glm5_next glm_moe_dsa glm_ocr gpt2 gpt_oss granite granite_swa
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared hrm hy_v3 hy_v4 hyperclovax inkling
    inkling2 inkling2_loop kimi_linear laguna lfm2 lfm2_moe lfm3 llama4 longcat_flash mamba2
    mimo_v2_flash minicpm3 minimax_m2 minimax_m3_vl ministral3 mistral mixtral molmo2 molmo3
    muse_glimmer muse_spark nemotron nemotron_h olmo_hybrid opt qwen2_5_vl qwen2_vl qwen3 qwen3_5
    qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen4_exp qwen4_moe step3p5 zamba2 zaya
"""
_NO_PIPELINE = "dory gemma3n hrm mamba2 zamba2 zaya"
# Of those that are not native, these still get a latent KV cache; and of the native, these do not.
_OTHER_ABOUT_LATENTS = "axk1 youtu minicpm3"
_ENDS_ON_EVERY_STAGE = """
    bloom cohere cohere2 cohere2_moe falcon gemma2 gemma4 gpt2 granitemoe granitemoe_swa
    granitemoeshared minicpm3 mixtral opt
"""
# Model types whose predicted memory differs from what vLLM takes, so they are not planned.
UNPREDICTED_MEMORY = {"gemma4_unified", "mellum", "zamba2", "zaya"}


def habits_for(model: Any, card: DeviceSpec, method: str | None) -> Habits:
    """`method` is that of the checkpoint's quantization."""
    config = model.config.get_text_config(decoder=True)

    def is_among(kinds: str) -> bool:
        return config.model_type.removesuffix("_text") in kinds.split()

    is_native = is_among(_NATIVE)
    has_stages = not is_among(_NO_PIPELINE) if is_native else bool(config.base_model_pp_plan)
    generation = card.capability[0] if card.capability else None
    tiles = {"mxfp4": (64 if generation == 9 else 128, 256)}
    if generation == 10 and config.model_type != "deepseek_v2":
        tiles["bfloat16"] = (128, 1)
    return Habits(
        runs=is_native or model._supports_attention_backend,
        runs_recurrences=is_native,
        cuts_matrices=is_native or any("att" in path for path in config.base_model_tp_plan or ()),
        cuts_stages=has_stages and not getattr(config, "hidden_size_per_layer_input", 0),
        caches_latents=is_native != is_among(_OTHER_ABOUT_LATENTS),
        keeps_rotary_table=is_native,
        has_ends_on_every_stage=is_among(_ENDS_ON_EVERY_STAGE),
        expert_tiles=tuple(tiles.items()),
        parts_expert_groups=method == "mxfp4" or (method == "fp8" and not card.is_older_than(8, 9)),
    )
