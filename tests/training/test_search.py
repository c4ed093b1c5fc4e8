"""The choice of a recipe, what is said when none fits, and bad input."""

import copy
import json
from itertools import combinations, product

import pytest

pytest.importorskip("peft")

import torch
import transformers
from training_runs import build

import tensorlogic as tl
from tensorlogic import pytorch


class Unequal(torch.nn.Module):
    """Its layers differ in what they keep, and in what it costs to recompute that."""

    def __init__(self, norm=torch.nn.LayerNorm):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.Sequential(
                norm(512),
                torch.nn.Linear(512, width),
                *(torch.nn.GELU() for _ in range(depth)),
                torch.nn.Linear(width, 512),
            )
            for width, depth in [(2048, 1), (512, 9), (4096, 2), (1024, 3)]
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.mean()


def cards(count, nbytes):
    return {"device": [{"preset": "A100-80GB", "count": count, "memory": nbytes, "headroom": 0}]}


def needs(recipe):
    return sum(recipe.memory[0].values())


def test_the_recipe_is_the_fastest_of_all_that_fit():
    model, example = Unequal(), (torch.empty(4, 2048, 512, device="meta"),)
    subsets = [own for count in range(5) for own in combinations(range(4), count)]
    every = [
        pytorch.plan_training(
            model,
            example,
            devices="2xA100-80GB",
            micro_batch=size,
            checkpointed=layers,
            parallelism=way,
        )
        for size, layers, way in product([1, 2, 4], subsets, ["none", "ddp", "fsdp"])
        if size < 4 or way == "none"
    ]
    sizes, chosen = sorted({*map(needs, every)}), set()
    for capacity in sizes[::4]:
        best = pytorch.plan_training(model, example, devices=cards(2, capacity))
        assert needs(best) <= capacity
        assert best.step_ns == min(own.step_ns for own in every if needs(own) <= capacity)
        chosen.add((best.parallelism, best.checkpointed))
    assert len(chosen) > 3
    with pytest.raises(tl.DoesNotFitError) as raised:
        pytorch.plan_training(model, example, devices=cards(2, sizes[0] - 1))
    assert sum(raised.value.needs.values()) == sizes[0]


def test_a_step_takes_about_six_flops_for_each_parameter_and_token():
    config = transformers.LlamaConfig(num_hidden_layers=8, dtype="bfloat16")
    recipe = pytorch.plan_training(config, devices="H100", batch=8, padded=False)
    parameters = 8 * (4 * 4096**2 + 3 * 4096 * 11008) + 32000 * 4096

    # An H100 has 989 TFLOP/s, of which eager training attains 35% to 65%.
    assert 0.35 < 6 * parameters * recipe.tokens_per_second / 989e12 < 0.65
    assert recipe.memory[0]["optimizer"] == pytest.approx(4 * (parameters + 32000 * 4096), rel=1e-3)


def test_the_longest_length_fits_and_one_more_does_not():
    config, options = build("llama").config, {"devices": cards(1, "40 MB"), "batch": 2}
    longest = pytorch.plan_training(config, length=16, **options).max_length

    assert pytorch.plan_training(config, length=longest, **options).max_length == longest
    with pytest.raises(tl.DoesNotFitError):
        pytorch.plan_training(config, length=longest + 1, **options)


def test_each_remedy_fits():
    config = build("llama", num_hidden_layers=12).config
    options = {"devices": cards(1, "38 MB"), "batch": 2, "length": 64, "padded": False}
    with pytest.raises(tl.DoesNotFitError) as raised:
        pytorch.plan_training(config, **options)
    error = raised.value

    assert sum(error.needs.values()) > error.capacity_bytes == 38_000_000
    assert [next(iter(own)) for own in error.remedies] == ["method", "optimizer", "devices"]
    for remedy in error.remedies:
        assert needs(pytorch.plan_training(config, **options | remedy)) <= error.capacity_bytes


def test_the_logits_are_named_where_they_set_the_peak(cli):
    build("llama", vocab_size=50_000).config.save_pretrained("wide")
    build("llama", vocab_size=8).config.save_pretrained("narrow")
    wide, narrow = (
        json.loads(cli("plan-training", name, "--devices=T4", "--json", "--report=a.html").stdout)
        for name in ("wide", "narrow")
    )

    # Their log-softmax, its gradient, and the gradient of the logits, all in float32.
    assert wide["logits_bytes"] == 3 * 4 * 1024 * 50_000
    assert narrow["logits_bytes"] == 0
    assert "where the logits" in " ".join(
        cli("plan-training", "wide", "--devices=T4").stdout.split()
    )


def test_batch_norm_keeps_its_micro_batch():
    model, example = Unequal(torch.nn.BatchNorm1d), (torch.randn(8, 512),)
    recipe = pytorch.plan_training(model, example, devices="2xA100-80GB", batch=64)

    assert recipe.micro_batch == 8
    assert (
        pytorch.plan_training(model, example, devices="A100-80GB", micro_batch=2).accumulation == 4
    )
    with pytest.raises(tl.PlacementError, match=r"batch norm.* multiple of 8"):
        pytorch.plan_training(model, example, devices="A100-80GB", batch=12)


def test_a_loss_with_labels_of_its_own_keeps_the_examples_size():
    model, labels = torch.nn.Linear(16, 4), torch.zeros(8, dtype=torch.long)
    recipe = pytorch.plan_training(
        model,
        torch.randn(8, 16),
        loss=lambda logits: torch.nn.functional.cross_entropy(logits, labels) + model.bias.sum(),
        devices="T4",
        batch=32,
    )

    assert (recipe.micro_batch, recipe.accumulation) == (8, 4)
    assert model.bias.grad is None


def test_planning_leaves_the_model_and_the_random_state_alone():
    model = build("gpt2").eval()
    before, state, fields = copy.deepcopy(model), torch.get_rng_state(), model.config.to_dict()
    with torch.no_grad():
        pytorch.plan_training(
            model, devices="A100-80GB", method="qlora", checkpointed="all", dtype="bf16"
        )

    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (str(model), model.training, model.config.to_dict()) == (str(before), False, fields)
    assert all(own.requires_grad and own.grad is None for own in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("card", "stored", "method", "weights", "arguments"),
    [
        ("A100-80GB", "float16", "full", 2, {}),
        ("T4", "bfloat16", "full", 4, {"fp16": True}),
        ("T4", "bfloat16", "lora", 2, {"fp16": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:There is no GPU")
def test_by_default_no_gradient_is_left_in_float16(card, stored, method, weights, arguments):
    model = build("llama", stored)
    recipe = pytorch.plan_training(model, devices=card, method=method, rank=1)

    assert recipe.memory[0]["weights"] == pytest.approx(weights * model.num_parameters(), rel=0.02)
    assert {k: v for k, v in recipe.trainer_arguments.items() if k.endswith("16")} == arguments
    assert {own.dtype for own in recipe.apply(model).parameters() if own.requires_grad} != {
        torch.half
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lora", "targets": ["q_proj", "vproj"]}, r"'vproj' matches no module.*v_proj"),
        ({"targets": "q_proj"}, "Give the method lora"),
        ({"devices": "2xA100-80GB", "batch": 3}, "Give a batch of 4"),
        ({"batch": 6, "micro_batch": 4}, "multiple of 4"),
        ({"parallelism": "ddp"}, "two or more devices"),
        (
            {"devices": "2xA100-80GB", "batch": 2, "parallelism": "fsdp", "optimizer": "adafactor"},
            "Use DDP",
        ),
        ({"checkpointed": [5]}, "no layer 5"),
        ({"checkpointed": True}, "'all', 'none', or indices"),
        ({"optimizer": "adam"}, "Use one of: adamw"),
        ({"batch": 0}, "from 1"),
        ({"batch": None}, "from 1"),
        ({"padded": "False"}, "True or False"),
        ({"devices": "T4", "autocast": "bfloat16"}, "no bfloat16"),
        ({"dtype": "float16", "autocast": "float16"}, "Give the dtype float32"),
    ],
)
def test_bad_options_say_what_to_give(options, message):
    with pytest.raises(tl.TensorLogicError, match=message):
        pytorch.plan_training(build("llama").config, **{"devices": "A100-80GB"} | options)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (None, {}, "Give one example batch"),
        (torch.ones(2, 4), {}, "returns no loss.*give loss="),
        (torch.ones(2, 4), {"loss": torch.relu}, "one element"),
        (torch.ones(2, 4), {"loss": lambda out: out.detach().sum()}, "depends on no parameter"),
        (torch.ones(2, 5), {"loss": torch.sum}, "Check that the example runs"),
    ],
)
def test_a_module_that_cannot_be_trained_says_why(example, options, message):
    with pytest.raises(tl.GraphError, match=message):
        pytorch.plan_training(torch.nn.Linear(4, 4), example, devices="T4", **options)


def test_only_a_model_with_rope_trains_past_its_length():
    assert (
        pytorch.plan_training(build("llama").config, devices="T4", length=4096).max_length == 4096
    )
    with pytest.raises(tl.GraphError, match="past the model's limit of 1,024"):
        pytorch.plan_training(build("gpt2").config, devices="T4", length=4096)


def test_a_remedy_has_the_types_that_its_method_would_get():
    """On a T4, full fine-tuning needs float32 weights, and LoRA only half of that."""
    config = transformers.LlamaConfig(num_hidden_layers=20, dtype="bfloat16")
    with pytest.raises(tl.DoesNotFitError) as raised:
        pytorch.plan_training(config, devices="T4", length=256)
    assert {"method": "lora"} in raised.value.remedies


def test_robertas_longest_length_runs():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 99}
    model = transformers.RobertaForMaskedLM(transformers.RobertaConfig(**sizes))
    longest = pytorch.plan_training(model, devices="T4").max_length

    model(torch.full((1, longest), 5))
    with pytest.raises((RuntimeError, IndexError)):
        model(torch.full((1, longest + 1), 5))


def test_fsdp_is_not_chosen_where_it_would_fail():
    layers = [torch.nn.Linear(8, 8), torch.nn.ReLU(inplace=True), torch.nn.Linear(8, 8)]
    convolutions = torch.nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
    for model, x, why in (
        (torch.nn.Sequential(*layers), torch.ones(2, 4, 8), "changed in place"),
        (convolutions, torch.ones(2, 3, 8, 8), "not contiguous"),
    ):
        with pytest.raises(tl.PlacementError, match=why):
            pytorch.plan_training(model, x, loss=torch.sum, devices="2xT4", parallelism="fsdp")
