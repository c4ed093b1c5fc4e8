"""Recipes are really run. They must train as a plain loop does, within the planned peak."""

import copy
import os
import pickle
import subprocess
import sys
from functools import partial

import pytest

pytest.importorskip("peft")

import peft
import torch
import training_runs
import transformers
from training_runs import Peak, batch_for, build, gradients_of, with_trainer

import tensorlogic as tl
from tensorlogic import pytorch
from tensorlogic.training import distributing

TWO_RANKS = {
    "ddp": {"parallelism": "ddp", "checkpointed": (0, 1), "micro_batch": 2},
    "ddp_lora": {"parallelism": "ddp", "method": "lora", "micro_batch": 4},
    "fsdp": {"parallelism": "fsdp", "checkpointed": "none", "micro_batch": 4},
    "fsdp_accumulating": {"parallelism": "fsdp", "checkpointed": "all", "micro_batch": 1},
    "fsdp_lora": {
        "parallelism": "fsdp",
        "method": "lora",
        "checkpointed": (0, 2),
        "micro_batch": 2,
    },
    "fsdp_qlora": {
        "parallelism": "fsdp",
        "method": "qlora",
        "checkpointed": "all",
        "micro_batch": 2,
    },
}


def plain_gradients(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()
    return gradients_of(model)


@pytest.mark.parametrize(
    "options",
    [
        {"checkpointed": (0, 1, 2)},
        {"method": "lora", "checkpointed": "all", "optimizer": "sgd"},
        {"autocast": "bfloat16", "optimizer": "adafactor"},
    ],
    ids=str,
)
def test_the_launch_code_trains_with_trainer_as_planned(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build("llama").save_pretrained("tiny's \"model")
    load = {"devices": "cpu", "batch": 4, "length": 128, "padded": False, "micro_batch": 2}
    recipe = pytorch.plan_training("tiny's \"model", **load, **options)
    exec(recipe.launch, scope := {})
    model, batch = scope["model"], batch_for("llama", 4, 128)
    plain = build("llama")
    if "method" in options:
        plain = peft.get_peft_model(plain, peft.LoraConfig(r=16))
        plain.load_state_dict(model.state_dict())

    with Peak(model) as peak:
        gradients, _ = with_trainer(model, scope["arguments"], batch)
    tolerance = {"atol": 2e-3, "rtol": 0.05} if "autocast" in options else {}
    torch.testing.assert_close(gradients, plain_gradients(plain, batch), **tolerance)
    assert recipe.peak_bytes[0] == pytest.approx(peak.nbytes, rel=0.01)


def test_the_loop_trains_as_a_plain_one_and_counts_each_batch_once():
    torch.manual_seed(0)
    blocks = [(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh()) for _ in range(3)]
    model = torch.nn.Sequential(*(torch.nn.Sequential(*own) for own in blocks))
    plain, batches = copy.deepcopy(model), torch.randn(4, 16, 8)
    options = {"devices": "cpu", "batch": 32, "checkpointed": "all", "optimizer": "sgd"}
    recipe = pytorch.plan_training(model, batches[0], loss=torch.var, **options)

    exec(recipe.launch, scope := {})
    scope["train"](recipe, model, batches, lambda model, batch: model(batch).var(), lr=0.1)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for first, second in batches.split(2):
        ((plain(first).var() + plain(second).var()) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_recipe_for_two_ranks_says_how_to_start_them():
    model = build("llama")
    recipe = pytorch.plan_training(model, devices="2xcpu", parallelism="ddp")
    with pytest.raises(tl.PlacementError, match="torchrun --nproc-per-node 2"):
        recipe.apply(model)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    build("llama", hidden_size=256, intermediate_size=704).save_pretrained(folder / "model")
    load = {"devices": "2xcpu", "batch": 8, "length": 64, "padded": False}
    recipes = {
        name: pytorch.plan_training(folder / "model", **load, **own)
        for name, own in TWO_RANKS.items()
    }
    for name, recipe in recipes.items():
        (folder / f"{name}.py").write_text(recipe.launch)
    command = next(line for line in recipe.launch.splitlines() if line.startswith("# Run with: "))
    options = command.partition("torchrun")[2].split()[:-1]
    loopback = ["--master-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        *loopback,
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [*torchrun, training_runs.__file__, folder], check=True, env=environment, timeout=900
    )
    return folder, recipes, [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_train_as_one_does_within_the_planned_peak(two_ranks, name):
    folder, recipes, ranks = two_ranks
    method, batch = TWO_RANKS[name].get("method", "full"), batch_for("llama", 8, 64)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    plain = pytorch.plan_training(plain, devices="cpu", method=method, length=64).apply(plain)
    plain.load_state_dict(ranks[0][name]["initial"], strict=False)
    expected = plain_gradients(plain, batch)

    for planned, found in zip(recipes[name].peak_bytes, (own[name] for own in ranks), strict=True):
        assert found["peaks"] == pytest.approx([planned] * 2, rel=0.03)
        torch.testing.assert_close(found["gradients"], expected)
        if method == "full":
            torch.testing.assert_close(found["in_loop"], expected)
    torch.testing.assert_close(ranks[0][name]["in_loop"], ranks[1][name]["in_loop"])

    saved = folder / f"{name}-output"
    if method == "full":
        loaded = transformers.AutoModelForCausalLM.from_pretrained(saved)
    else:
        base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
        loaded = peft.PeftModel.from_pretrained(base, saved, is_trainable=True)
    weights = {path: own for path, own in loaded.named_parameters() if own.requires_grad}
    torch.testing.assert_close(weights, ranks[1][name]["final"])


def test_lora_trains_and_saves_all_of_a_new_head(tmp_path):
    config = transformers.DistilBertConfig(dim=32, n_layers=2, n_heads=2, hidden_dim=64)
    transformers.DistilBertModel(config).save_pretrained(tmp_path / "base")
    load = partial(
        transformers.AutoModelForSequenceClassification.from_pretrained, tmp_path / "base"
    )
    model, ids = load(), torch.ones(1, 8, dtype=torch.long)
    model = pytorch.plan_training(model, devices="cpu", method="lora").apply(model).eval()

    model.save_pretrained(tmp_path / "adapters")
    again = peft.PeftModel.from_pretrained(load(), tmp_path / "adapters")
    torch.testing.assert_close(again(ids).logits, model(ids).logits)


def test_a_merged_qlora_model_loads_again(tmp_path):
    model, ids = build("llama", "bfloat16"), torch.ones(1, 8, dtype=torch.long)
    merged = (
        pytorch.plan_training(model, devices="cpu", method="qlora").apply(model).merge_and_unload()
    )

    merged.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    torch.testing.assert_close(again(ids).logits, merged(ids).logits)


def test_batch_norm_takes_the_recipes_type_and_stays_frozen():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8).eval())
    x = torch.ones(2, 3, 8, 8, dtype=torch.bfloat16)
    model = pytorch.plan_training(model, x, loss=torch.sum, devices="cpu", dtype="bf16").apply(
        model
    )

    assert model(x).dtype == torch.bfloat16
    assert not model[1].running_mean.any()


def test_a_recipe_refuses_another_model():
    adapted = peft.get_peft_model(build("llama"), peft.LoraConfig())
    with torch.device("meta"):
        empty = build("llama")
    for planned, given in (adapted, build("llama")), (empty, build("llama", hidden_size=256)):
        with pytest.raises(tl.GraphError, match="Plan for the model that you train"):
            pytorch.plan_training(planned, devices="cpu").apply(given)
    with pytest.raises(tl.GraphError, match="meta device"):
        pytorch.plan_training(empty, devices="cpu").apply(empty)


def test_trainer_is_kept_from_spreading_a_recipe_for_one_card(monkeypatch):
    recipe = pytorch.plan_training(build("llama"), devices="T4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(tl.PlacementError, match="CUDA_VISIBLE_DEVICES=0 python"):
        _ = recipe.trainer_arguments


def test_a_copy_of_a_replicated_model_has_its_own_weights():
    distributing.replicate(model := torch.nn.Linear(2, 2), has_unused_parameters=False)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.requires_grad_(False).weight.zero_()
        torch.testing.assert_close(other(torch.ones(2)), model.bias.detach())
