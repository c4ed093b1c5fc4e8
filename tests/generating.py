"""Small models of each kind of cache, and what a real `generate()` on the processor takes."""

import torch
import transformers
from safetensors.torch import save_file

SMALL = {
    "vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    "max_position_embeddings": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
UNGROUPED = {
    key: size for key, size in SMALL.items() if key not in ("num_key_value_heads", "head_dim")
}
PAIRED = {
    "vocab_size": 512, "d_model": 128, "encoder_layers": 3, "decoder_layers": 4,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 256,
    "decoder_ffn_dim": 256, "pad_token_id": 0, "decoder_start_token_id": 1,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {
    "kv_lora_rank": 32, "q_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16,
    "v_head_dim": 32, "n_routed_experts": 8, "n_group": 2, "topk_group": 1,
    "first_k_dense_replace": 1, "num_key_value_heads": 4,
}  # fmt: skip
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
LINEAR = {
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 4,
    "linear_num_value_heads": 4, "num_experts": 8, "shared_expert_intermediate_size": 64,
}  # fmt: skip
CONFIGS = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "gemma", "phi3", "olmo2", "cohere", "lfm2"], SMALL),
    **dict.fromkeys(["gpt2", "gpt_neox", "bloom", "falcon", "gpt_bigcode"], UNGROUPED),
    **dict.fromkeys(
        ["mistral", "gemma2", "gemma3_text", "starcoder2"], SMALL | {"sliding_window": 32}
    ),
    "opt": UNGROUPED | {"ffn_dim": 256, "word_embed_proj_dim": 128},
    "mixtral": SMALL,
    "qwen3_moe": SMALL | EXPERTS | {"num_experts": 8},
    "gpt_oss": SMALL | {"num_local_experts": 8, "sliding_window": 32},
    "deepseek_v3": UNGROUPED | EXPERTS | LATENT,
    "mamba": UNGROUPED,
    "mamba2": UNGROUPED | {"num_heads": 8, "head_dim": 32, "n_groups": 2, "chunk_size": 16},
    "jamba": SMALL | {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 4},
    "bamba": SMALL | MAMBA | {"attn_layer_indices": [2, 5]},
    "qwen3_next": SMALL | EXPERTS | LINEAR,
    "recurrent_gemma": SMALL | {"attention_window_size": 32, "lru_width": 128},
    "t5": {
        "vocab_size": 512,
        "d_model": 128,
        "d_ff": 256,
        "d_kv": 32,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "bart": PAIRED,
    "whisper": PAIRED | {"max_source_positions": 100, "bos_token_id": 1, "eos_token_id": 2},
}


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)


def real_model(kind):
    config, auto = config_of(kind), transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        is_speech = kind == "whisper"
        auto = (
            transformers.AutoModelForSpeechSeq2Seq
            if is_speech
            else transformers.AutoModelForSeq2SeqLM
        )
    torch.manual_seed(0)
    return auto.from_config(config).eval()


def vision_language_model():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    tower = transformers.CLIPVisionConfig(num_hidden_layers=2, image_size=32, patch_size=8, **sizes)
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=config_of("llama"), image_token_index=511
    )
    torch.manual_seed(0)
    return transformers.LlavaForConditionalGeneration(config).eval()


def save_quantized(folder, method):
    """A Llama whose layers are in FP8 blocks, or in 4 bits. Returns the bytes of its tensors."""
    model, tensors = real_model("llama").bfloat16(), {}
    for name, weight in model.state_dict().items():
        if "_proj" not in name:
            tensors[name] = weight
            continue
        rows, columns = weight.shape
        if method == "fp8":
            tensors[name] = weight.to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.ones(rows // 64, columns // 64)
        else:
            tensors[f"{name}_packed"] = torch.randint(2**31, (rows, columns // 8)).int()
            tensors[f"{name}_scale"] = torch.full((rows, columns // 32), 0.01).bfloat16()
            tensors[f"{name}_shape"] = torch.tensor(weight.shape)
    grouped = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    settings = {
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"all": {"targets": ["Linear"], "weights": grouped}},
    }
    if method == "fp8":
        settings = {"weight_block_size": [64, 64]}
    model.config.quantization_config = {"quant_method": method, **settings}
    model.config.dtype = "bfloat16"
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return sum(tensor.nbytes for tensor in tensors.values())


def held_by(value, seen):
    """The bytes of the floating-point tensors in a cache."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.nbytes * value.is_floating_point()
    members = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    return sum(
        held_by(m, seen) for m in (members.values() if isinstance(members, dict) else members)
    )


def really_generate(model, batch, prompt, generate):
    """The bytes of the cache at the end, and the peak above the weights."""
    ids = torch.randint(3, 512, (batch, prompt))
    inputs = {"input_ids": ids}
    if batch > 1:
        # As in a real batch, one prompt is shorter. A decoder's is padded on the left.
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][0, -1 if model.config.is_encoder_decoder else 0] = 0
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(batch, 80, 200), "decoder_input_ids": ids}
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=generate, decoder_start_token_id=1, return_dict_in_generate=True
    )
    with torch.profiler.profile(profile_memory=True) as profiler:
        output = transformers.GenerationMixin.generate(model, **inputs)
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = int(torch.tensor([nbytes for _, nbytes in changes]).cumsum(0).max())
    # Some models keep their state on their modules.
    stashed = [
        value
        for module in model.modules()
        for name, value in vars(module).items()
        if "state" in name
    ]
    return held_by([output.past_key_values, stashed], set()), peak
