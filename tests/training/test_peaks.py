"""The planned peak, beside that of real steps."""

import pytest

pytest.importorskip("peft")

import peft
import torch
import transformers
from training_runs import MODELS, Peak, batch_for, build, train

from tensorlogic import pytorch

RECIPES = {
    "plain": {},
    "checkpointed": {"checkpointed": "all", "padded": True, "optimizer": "adamw-foreach"},
    "mixed": {"checkpointed": (1, 2), "autocast": "bfloat16", "batch": 4, "optimizer": "sgd"},
    "lora": {"checkpointed": (0, 1), "method": "lora", "dtype": "bfloat16", "padded": True},
}
OTHERS = [
    ("llama", {"length": 4, "optimizer": "adamw-foreach"}),
    ("qwen3", {"length": 4, "batch": 6}),
    ("llama", {"optimizer": "adafactor", "dtype": "bfloat16"}),
    ("llama", {"method": "lora", "autocast": "bfloat16", "checkpointed": (3, 4), "batch": 4}),
]
CASES = [(name, own) for name in MODELS for own in RECIPES.values()] + OTHERS
USUAL = {"batch": 2, "micro_batch": 2, "length": 128, "padded": False, "checkpointed": "none"}


def planned(model, *example, **options):
    return pytorch.plan_training(model, *example, devices="cpu", **options)


def real_peak(model, batch, options):
    with Peak(model, batch) as peak:
        train(
            model,
            lambda: model(**batch).loss,
            options["batch"] // options["micro_batch"],
            options.get("optimizer", "adamw"),
            options.get("autocast"),
        )
    return peak.nbytes


def planned_and_real(name, options):
    options = USUAL | options
    model = build(name, options.get("dtype", "float32"))
    targets = ["q_proj", "v_proj"] if name in ("mixtral", "vit") else None
    recipe = planned(model.config, targets=targets if "method" in options else None, **options)

    # The model is prepared here by the libraries' own means, and not by `apply`.
    if options["checkpointed"] != "none":
        model.activation_checkpointing_enable()
        layers = (
            m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)
        )
        for index, layer in enumerate(layers):
            layer.gradient_checkpointing = index in recipe.checkpointed
    if "method" in options:
        head = ["classifier"] if name == "vit" else None
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=16, target_modules=targets, modules_to_save=head)
        )
    batch = batch_for(name, 2, options["length"], options["padded"])
    batch = {
        key: own.to(model.dtype) if own.is_floating_point() else own for key, own in batch.items()
    }
    assert sum(recipe.memory[0].values()) == recipe.peak_bytes[0] + recipe.memory[0]["reserved"]
    return recipe.peak_bytes[0], real_peak(model, batch, options)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_the_peak_is_that_of_real_steps(name, options):
    predicted, real = planned_and_real(name, options)
    assert predicted == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_qlora_holds_what_bitsandbytes_does(name, autocast):
    options = USUAL | {"method": "qlora", "autocast": autocast, "checkpointed": "all"}
    model = build(name, "bfloat16")
    plain = sum(
        own.nbytes
        for path, own in model.named_parameters()
        if any(map(str.isdigit, path.split(".")))
    )
    recipe = planned(model.config, **options)
    model = recipe.apply(model)

    packed = sum(own.nbytes for own in model.parameters() if hasattr(own, "quant_state"))
    assert packed == pytest.approx(plain / 4, rel=0.03)
    real = real_peak(model, batch_for(name, 2, 128), options)
    assert recipe.peak_bytes[0] == pytest.approx(real, rel=0.01)


def test_a_model_that_transformers_quantized_and_peft_adapted_is_taken_as_it_is(tmp_path):
    build("llama", "bfloat16").save_pretrained(tmp_path)
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype="bfloat16",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=nf4)
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16)).train()
    options = USUAL | {"autocast": "bfloat16", "checkpointed": "all"}

    as_it_is, by_name = planned(model, **options), planned(tmp_path, method="qlora", **options)
    real = real_peak(model, batch_for("llama", 2, 128), options)
    assert as_it_is.peak_bytes[0] == pytest.approx(real, rel=0.01)
    assert by_name.peak_bytes[0] == pytest.approx(real, rel=0.01)


class Residual(torch.nn.Module):
    def __init__(self, channels, stride):
        super().__init__()
        self.body = torch.nn.Sequential(
            torch.nn.Conv2d(channels, channels * stride, 3, stride, 1),
            torch.nn.BatchNorm2d(channels * stride),
            torch.nn.ReLU(inplace=True),
            torch.nn.Conv2d(channels * stride, channels * stride, 3, 1, 1),
        )

    def forward(self, x):
        y = self.body(x)
        return (y + x if y.shape == x.shape else y).relu_()


@pytest.mark.parametrize("checkpointed", ["none", "all", (0, 1, 2), (1, 4)], ids=str)
@pytest.mark.parametrize("kind", ["convolutions", "encoder"])
def test_any_module_is_planned_from_an_example(kind, checkpointed):
    torch.manual_seed(0)
    if kind == "convolutions":
        sizes = [(8, 1), (8, 1), (8, 1), (8, 2), (16, 1), (16, 2)]
        model, x = (
            torch.nn.Sequential(*(Residual(*own) for own in sizes)),
            torch.randn(4, 8, 32, 32),
        )
    else:
        layer = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        model, x = torch.nn.TransformerEncoder(layer, 6), torch.randn(4, 48, 64)
    recipe = planned(model, (x,), loss=torch.mean, micro_batch=4, checkpointed=checkpointed)
    model = recipe.apply(model)

    with Peak(model, x) as real:
        train(model, lambda: model(x).mean())
    assert recipe.peak_bytes[0] == pytest.approx(real.nbytes, rel=0.01)


def test_a_gpu_keeps_no_attention_scores_even_with_dropout():
    """On the CPU, each layer keeps the scores, dropout's mask and their product, in float32."""
    config, options = build("bert").config, USUAL | {"length": 512}
    on_gpu = pytorch.plan_training(config, devices="A100-80GB", **options)
    scores = 2 * config.num_attention_heads * 512 * 512 * 4

    saved = planned(config, **options).peak_bytes[0] - on_gpu.peak_bytes[0]
    assert saved == pytest.approx(3 * scores * config.num_hidden_layers, rel=0.1)


def test_an_lstm_keeps_its_workspace():
    model, x = torch.nn.LSTM(64, 128, 2, batch_first=True), torch.randn(8, 64, 64)
    recipe = planned(model, x, loss=lambda outputs: outputs[0].mean(), micro_batch=8)

    with Peak(model, x) as real:
        train(model, lambda: model(x)[0].mean())
    assert recipe.peak_bytes[0] == pytest.approx(real.nbytes, rel=0.01)
