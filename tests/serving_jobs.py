"""Seeded jobs for `plan_serving`, and what vLLM itself makes of their commands."""

import random

import transformers
import vllm_oracle

import tensorlogic as tl
from tensorlogic import pytorch
from tensorlogic.devices import presets

# One for each compute capability.
CARDS = ["T4", "A100-80GB", "A10G", "L40S", "H100", "B200", "RTXPRO6000"]
WIDE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 12,
    "vocab_size": 32_000,
}
GROUPED = WIDE | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
ROUTED = {"moe_intermediate_size": 768, "num_experts_per_tok": 4}
MODELS = {
    "llama": GROUPED | {"max_position_embeddings": 32_768},
    "qwen2": GROUPED | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": GROUPED,
    "phi3": WIDE
    | {
        "hidden_size": 2560,
        "num_attention_heads": 20,
        "num_key_value_heads": 10,
        "pad_token_id": 0,
    },
    "mistral": GROUPED | {"sliding_window": 1024},
    "gemma2": GROUPED | {"sliding_window": 512},
    "gemma3_text": GROUPED | {"sliding_window": 512},
    "mixtral": GROUPED | {"intermediate_size": 2048},
    "qwen3_moe": GROUPED | ROUTED | {"num_experts": 32},
    "gpt_oss": {"num_hidden_layers": 6, "num_local_experts": 16},
    "deepseek_v3": WIDE
    | ROUTED
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "n_routed_experts": 32},
    "qwen3_next": WIDE | ROUTED | {"num_experts": 32},
    "granitemoehybrid": GROUPED
    | {
        "num_local_experts": 0,
        "max_position_embeddings": 8192,
        "layer_types": ["mamba", "mamba", "attention"] * 4,
    },
}
_SPARED = ["lm_head", "re:.*gate$", "re:.*router.*", "re:.*in_proj_ba"]


def _compressed(format, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    settings = {"format": format, "ignore": _SPARED, "config_groups": {"all": group}}
    return {"quant_method": "compressed-tensors", "quantization_status": "compressed", **settings}


_BY_ROW = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
STORED = {
    "awq": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 128,
        "zero_point": True,
        "version": "gemm",
    },
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "w4a16": _compressed(
        "pack-quantized",
        _BY_ROW | {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128},
    ),
    "w8a8": _compressed(
        "float-quantized", _BY_ROW, _BY_ROW | {"strategy": "token", "dynamic": True}
    ),
    "nvfp4": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["lm_head", "*.gate"],
    },
}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["*.self_attn", "*.router", "lm_head"]}


def save(kind, quantization, folder):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind], dtype="bfloat16")
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    if quantization:
        config.quantization_config = quantization
    config.save_pretrained(folder)


def job(seed, folder, card=None):
    """Saves a config in the folder, and returns the other arguments of `plan_serving`."""
    rng = random.Random(seed)
    kind, card = [*MODELS][seed % len(MODELS)], card or CARDS[seed % len(CARDS)]
    stored = rng.choice([None, None, None, *STORED.values()])
    stored = {"gpt_oss": MXFP4, "granitemoehybrid": None}.get(kind, stored)
    save(kind, stored, folder)
    sizes = {
        "tensor_parallel": rng.choice([None, 1, 2, 2, 4, 4, 8]),
        "pipeline_parallel": rng.choice([None, 1, 1, 1, 2, 3]),
        "data_parallel": rng.choice([None, 1, 1, 2]),
    }
    return {
        "devices": rng.choice(["8x", "8x", "2x8x"]) + card,
        "users": rng.choice([1, 16, 200]),
        "prompt": rng.choice([100, 1000, 3000]),
        "generate": rng.choice([50, 500]),
        "quantization": None if stored else rng.choice([None, "fp8"]),
        "cache_dtype": rng.choice([None, None, "fp8"]),
        "gpu_memory_utilization": rng.choice([None, None, 0.8]),
        "max_model_len": rng.choice([None, 4096]),
        "expert_parallel": rng.choice([None, None, False, True])
        if "moe" in kind or "deep" in kind
        else None,
        **sizes,
    }


def cards_of(best):
    specs = [spec for spec in best.cluster._hardware.devices if not spec.machine]
    preset = presets.find(specs[0].preset)
    return vllm_oracle.Cards(
        len(specs), f"NVIDIA {preset.name}", specs[0].capability, specs[0].memory_bytes
    )


def ask_vllm(folder, options):
    """Checks vLLM's settings. Gives our weights and concurrency over its, unless we refuse."""
    try:
        best = pytorch.plan_serving(folder, **options)
    except tl.PlacementError:
        return None
    used = [own for own in best.memory if own["weights"]]
    stages = used[:: best.tensor_parallel][: best.pipeline_parallel]
    overhead = max(own["activations"] + own["reserved"] for own in stages)
    command = best.launch.splitlines()[0].replace("$MASTER_ADDR", "127.0.0.1")
    answer = vllm_oracle.plan(command, cards_of(best), overhead_bytes=0.98 * overhead)
    assert answer["refusal"] is None, (command, answer["refusal"])
    server, settings = best._server, answer["settings"]
    expected = {
        "dtype": server.setup.model.dtype,
        "max_model_len": options["max_model_len"] or options["prompt"] + options["generate"],
        "gpu_memory_utilization": options["gpu_memory_utilization"] or server.utilization,
        "max_num_seqs": server.max_sequences,
        "max_num_batched_tokens": server.token_budget,
        "tensor_parallel_size": best.tensor_parallel,
        "pipeline_parallel_size": best.pipeline_parallel,
        "data_parallel_size": best.data_parallel,
        "enable_expert_parallel": best.expert_parallel,
    }
    assert {key: settings[key] for key in expected} == expected, command
    assert settings["cache_dtype"].startswith("fp8") == (options["cache_dtype"] == "fp8"), command
    weights = [
        own["weights"] / real for own, real in zip(stages, answer["weight_bytes"], strict=True)
    ]
    return max(weights, key=lambda own: abs(own - 1)), best.max_concurrency / answer["cache"][
        "max_concurrency"
    ]
