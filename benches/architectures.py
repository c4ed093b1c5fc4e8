"""Small models of many architectures, each with a batch whose activations outweigh its inputs."""

import diffusers
import timm
import torch
import transformers

TEXT = {
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 32}
PAIRED = {"vocab_size": 500, "d_model": 128, "encoder_layers": 2, "decoder_layers": 2}
PAIRED |= {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
PAIRED |= {f"{side}_ffn_dim": 256 for side in ("encoder", "decoder")}
VISION = {key: TEXT[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")}


def ids():
    return torch.randint(3, 400, (4, 192))


def hub(kind, auto, config, inputs):
    def build():
        model = getattr(transformers, auto).from_config(
            transformers.AutoConfig.for_model(kind, **config)
        )
        return model, inputs()

    return build


def text():
    return {"input_ids": ids()}


def padded():
    return text() | {"attention_mask": (torch.arange(192) < 150).long().repeat(4, 1)}


def paired():
    return text() | {"decoder_input_ids": ids()}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 224, 224)}


def from_timm(name):
    return lambda: (timm.create_model(name), {"x": torch.randn(2, 3, 224, 224)})


def unet():
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DModel(block_out_channels=(32, 64), **blocks)
    return model, {"sample": torch.randn(2, 3, 32, 32), "timestep": torch.ones(2)}


def conditional_unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64), cross_attention_dim=64, **blocks
    )
    inputs = {"sample": torch.randn(2, 4, 32, 32), "timestep": torch.ones(2)}
    return model, inputs | {"encoder_hidden_states": torch.randn(2, 16, 64)}


def autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=(32,)), {"sample": torch.randn(2, 3, 32, 32)}


def diffusion_transformer():
    model = diffusers.DiTTransformer2DModel(4, 32, num_layers=2, sample_size=32)
    labels = torch.ones(2, dtype=torch.long)
    inputs = {"hidden_states": torch.randn(2, 4, 32, 32), "timestep": labels}
    return model, inputs | {"class_labels": labels.clone()}


CAUSAL, PLAIN = "AutoModelForCausalLM", "AutoModel"
DECODERS = "llama mistral qwen2 qwen3 gemma gemma2 phi phi3 olmo2 starcoder2 stablelm cohere"
ENCODERS = "bert roberta electra albert mpnet deberta-v2"
TIMM = (
    "resnet18 resnet50 mobilenetv3_small_100 efficientnet_b0 convnext_atto densenet121 "
    "vit_tiny_patch16_224 swin_tiny_patch4_window7_224 regnety_002 mixer_s32_224 levit_128s"
)
ARCHITECTURES = {
    **{kind: hub(kind, CAUSAL, GROUPED, text) for kind in DECODERS.split()},
    **{kind: hub(kind, CAUSAL, TEXT, text) for kind in ("gpt2", "gpt_neox", "opt", "bloom")},
    **{kind: hub(kind, PLAIN, TEXT, padded) for kind in ENCODERS.split()},
    "t5": hub("t5", PLAIN, {"vocab_size": 500, "d_model": 128, "num_layers": 2}, paired),
    "bart": hub("bart", PLAIN, PAIRED, paired),
    **{kind: hub(kind, PLAIN, VISION, pixels) for kind in ("vit", "dinov2", "clip_vision_model")},
    **{f"timm {name}": from_timm(name) for name in TIMM.split()},
    "diffusers UNet2D": unet,
    "diffusers UNet2DCondition": conditional_unet,
    "diffusers AutoencoderKL": autoencoder,
    "diffusers DiT": diffusion_transformer,
}
