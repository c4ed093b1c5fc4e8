import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import tensorlogic as tl

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from torch import nn  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tensorlogic import pytorch  # noqa: E402


def gpus(count, nbytes, *others):
    cards = {"preset": "T4", "count": count, "memory": int(nbytes)}
    return {"device": [cards, *({"preset": name, "launch": "1 ms"} for name in others)]}


def weight_bytes(model):
    return sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])


def llama(**changes):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes | heads | changes)
    return transformers.LlamaForCausalLM(config).eval(), (torch.randint(99, (2, 8)),)


class Block(nn.Module):
    def __init__(self, project=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
        self.shortcut = nn.Linear(32, 32) if project else nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class Mutating(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale=1):
        h = self.first(x)
        corner, before = h[:, :2], h.sum()
        corner.mul_(self.second(h)[:, :2])
        self.calls.add_(1)
        return {"h": h * scale + self.calls, "rest": (before, None)}


def test_flops_weights_and_modules_are_the_models_own():
    model, args = llama(tie_word_embeddings=True)
    with torch.device("meta"):
        meta = transformers.LlamaForCausalLM(model.config).eval()
    with (
        FlopCounterMode(display=False) as counter,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        model(*args)
    for g in (pytorch.from_module(model, args), pytorch.from_module(meta, args[0].to("meta"))):
        assert g.weight_bytes == weight_bytes(model)
        assert counter.get_total_flops() <= g.flops <= 1.03 * counter.get_total_flops()
        assert "model.layers.3.mlp.up_proj" in {g.node(i).module for i in range(g.num_nodes)}
        assert "No FLOP count" not in tl.plan(g, "T4").summary()
        assert tl.fuse_all(g)[1].estimated_speedup > 1
    assert model.config.use_cache


def test_views_are_free_and_in_place_operations_take_time_but_no_memory():
    g = pytorch.from_module(Mutating(), (torch.ones(4, 8),))
    timing, memory = tl.analyze_timing(g), tl.analyze_memory(g)
    view, change = g.node("slice_1"), g.node("mul_")
    assert (timing.cost[view.index], timing.cost[change.index]) == (0, 8)
    assert memory.nbytes[[view.outputs[0].index, change.outputs[0].index]].tolist() == [0, 0]
    assert timing.level[g.node("sum_1").index] < timing.level[change.index]
    assert change.outputs[0] in g.node("mul").inputs


def test_an_exported_program_loads_from_memory_and_from_a_file(cli):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(), nn.Linear(4, 4, bias=False))
    model[2].weight = model[0].weight
    program = torch.export.export(model, (torch.ones(3, 4),))
    torch.export.save(program, "m.pt2")
    for g in (tl.load(program), tl.load("m.pt2")):
        assert (g.flops, g.weight_bytes) == (2 * 96 + 12, 64)
    Path("bad.pt2").write_text("nothing")
    assert "torch.export.save" in cli("plan", "bad.pt2", status=2).stderr


def test_an_export_failure_says_what_to_change():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(tl.GraphError, match=r"torch\.where"):
        pytorch.from_module(Branching(), (torch.ones(2),))
    with pytest.raises(tl.GraphError, match="use_cache=False"):
        pytorch.from_module(*llama(), {"use_cache": True})


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_cache_is_the_size_of_the_models_own(attention):
    model, args = llama(attn_implementation=attention)
    layers = model(torch.randint(99, (2, 50))).past_key_values.layers
    plain, cached = (pytorch.from_module(model, args, cache_length=n) for n in (None, 50))
    added = tl.analyze_memory(cached).weight_bytes - tl.analyze_memory(plain).weight_bytes
    assert added == sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


def test_a_map_never_tears_a_residual_block():
    model = nn.Sequential(*(Block(project=i % 2) for i in range(6)))
    mapping = pytorch.device_map(
        model, (torch.ones(2, 32),), devices=gpus(3, 0.4 * weight_bytes(model))
    )
    assert list(mapping) == list("012345")
    assert set(mapping.values()) == {0, 1, 2}
    accelerate.utils.check_device_map(model, mapping)


def test_what_glue_combines_shares_a_device():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
            self.unused = nn.Linear(64, 64)

        def forward(self, x):
            early = self.layers[0](x)
            return self.layers[3](self.layers[2](self.layers[1](early))) + early

    model = Skip()
    mapping = pytorch.device_map(
        model, (torch.ones(1, 64),), devices=gpus(3, 0.45 * weight_bytes(model))
    )
    assert mapping["layers.0"] == mapping["layers.3"] != mapping["layers.1"]
    assert max(list(mapping.values()).count(device) for device in range(3)) == 2


def test_a_map_keeps_tied_weights_together_and_speaks_of_layers():
    model, args = llama(tie_word_embeddings=True)
    model._no_split_modules = None
    mapping = pytorch.device_map(model, args, devices=gpus(2, 0.7 * weight_bytes(model)))
    accelerate.utils.check_device_map(model, mapping)
    assert mapping["lm_head"] == mapping["model.embed_tokens"]
    assert {mapping[f"model.layers.{i}"] for i in range(4)} == {0, 1}
    assert "\N{EN DASH}" in mapping.plan.summary()
    assert pickle.loads(pickle.dumps(mapping)) == mapping


def test_a_map_leaves_room_for_the_cache_and_offloads_only_if_it_must():
    model, args = llama()
    room = 1.2 * weight_bytes(model)
    assert pytorch.device_map(model, args, devices=gpus(1, room, "cpu")) == {"": 0}
    assert (
        len(set(pytorch.device_map(model, args, devices=gpus(2, room), cache_length=300).values()))
        == 2
    )
    with pytest.raises(tl.DoesNotFitError):
        pytorch.device_map(model, args, devices=gpus(1, room), cache_length=300)
    with pytest.warns(RuntimeWarning, match="offloaded"):
        mapping = pytorch.device_map(model, args, devices=gpus(1, 0.7 * room, "cpu"))
    assert set(mapping.values()) == {0, "cpu"}


def test_a_split_spec_runs_on_two_processes():
    example = Path(__file__).parents[2] / "examples/pipelining.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=300)
    assert "2 stages give the whole model's output" in done.stdout, done.stderr
    assert "0\N{EN DASH}1 on cpu:0" in done.stdout


def copying(split):
    """Copies every tensor that enters a stage, as a move between devices would."""
    for stage in split.stages:
        stage.register_forward_pre_hook(lambda _, inputs: tuple(x.clone() for x in inputs))
    return split


@pytest.mark.parametrize("strategy", ["throughput", "round-robin"])
def test_a_view_may_be_mutated_across_a_cut(strategy):
    model, x = Mutating(), torch.randn(4, 8)
    split = pytorch.split(model, (x,), {"scale": 2}, devices="2xcore", strategy=strategy)
    split = copying(pickle.loads(pickle.dumps(split)))
    assert len(split.stages) > 1
    for _ in range(2):
        torch.testing.assert_close(split(x, 2), model(x, scale=2))
    with pytest.raises(tl.ShapeError, match="Split it again"):
        split(x[:2], 2)


def test_a_stage_for_a_missing_gpu_says_so():
    with pytest.warns(RuntimeWarning, match="no gpu:900"):
        pytorch.split(Block(), (torch.ones(2, 32),), devices="gpu:900")


@pytest.mark.download
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        ("AutoModelForImageClassification", "microsoft/resnet-50"),
    ],
)
def test_real_models_split_two_to_four_ways(kind, name):
    try:
        model = getattr(transformers, kind).from_pretrained(name).eval()
    except OSError:
        pytest.skip(f"cannot download {name}, perhaps offline")
    ids = torch.randint(1000, (1, 16))
    kwargs = (
        {"pixel_values": torch.randn(1, 3, 224, 224)} if "Image" in kind else {"input_ids": ids}
    )
    kwargs |= {"decoder_input_ids": ids} if "Seq2Seq" in kind else {}
    with torch.no_grad():
        expected = model(**kwargs)
        for ways in (2, 3, 4):
            split = copying(pytorch.split(model, (), kwargs, devices=f"{ways}xcore"))
            assert len(split.stages) > 1
            assert split.plan.graph.weight_bytes == weight_bytes(model)
            got = split(**kwargs)
            assert type(got) is type(expected)
            torch.testing.assert_close(got.logits, expected.logits)
    mapping = pytorch.device_map(model, (), kwargs, devices=gpus(2, 0.75 * weight_bytes(model)))
    accelerate.utils.check_device_map(model, mapping)
    assert set(mapping.values()) == {0, 1}


def test_stages_refuse_to_change_their_mode():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), torch.ones(2, 8)
    with pytest.raises(tl.GraphError, match="on the model, and then split"):
        pytorch.split(model, (x,), devices="2xcore").eval()
    assert torch.equal(pytorch.split(model.eval(), (x,), devices="2xcore").eval()(x), model(x))


def test_common_slips_are_named(cli):
    model, x = nn.Linear(8, 8), torch.ones(2, 8)
    with pytest.raises(tl.GraphError, match="devices='2xT4'"):
        pytorch.device_map(model, (x,), "2xT4")
    with pytest.raises(tl.ShapeError, match="float32"):
        pytorch.split(model, (x,), devices=[torch.device("cpu")])(x.numpy())
    torch.save(model.state_dict(), "weights.pt2")
    command = [sys.executable, "-m", "tensorlogic", "plan", "weights.pt2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def vision_language(kind):
    text = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 100}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = torch.tensor([[1, 99, 99, 99, 99, 5, 6, 7]])
    if kind == "qwen2_vl":
        text["rope_parameters"] = {
            "rope_type": "default",
            "mrope_section": [2, 3, 3],
            "rope_theta": 1e4,
        }
        vision = {"depth": 2, "embed_dim": 16, "hidden_size": 64, "num_heads": 2}
        options = {"image_token_id": 99, "vision_start_token_id": 1}
        inputs = {
            "pixel_values": torch.zeros(16, 1176),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
        }
        inputs["mm_token_type_ids"] = (ids == 99).int()
    else:
        text["head_dim"] = 16
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        options = {"mm_tokens_per_image": 4, "image_token_index": 99}
        inputs = {"pixel_values": torch.zeros(1, 3, 28, 28), "token_type_ids": (ids == 99).long()}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, **options
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval(), inputs | {
        "input_ids": ids
    }


@pytest.mark.parametrize("weights", ["cpu", "meta"])
@pytest.mark.parametrize("kind", ["qwen2_vl", "gemma3"])
def test_a_vision_language_model_is_mapped_for_a_real_image(kind, weights, capfd):
    model, inputs = vision_language(kind)
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    cards = gpus(2, 0.75 * weight_bytes(model) + inputs["pixel_values"].nbytes)
    mapping = pytorch.device_map(model.to(weights), (), inputs, devices=cards)
    accelerate.utils.check_device_map(model, mapping)
    assert set(mapping.values()) == {0, 1}
    assert mapping.plan.graph.weight_bytes == weight_bytes(model)
    assert mapping.plan.graph.flops == pytest.approx(counter.get_total_flops(), rel=0.05)
    assert "def forward" not in capfd.readouterr().err


def test_the_work_within_vmap_counts_for_every_row():
    class Mapped(nn.Linear):
        def forward(self, x):
            return torch.vmap(super().forward)(x)

    graph = pytorch.from_module(Mapped(16, 32, bias=False), (torch.ones(10, 16),))
    assert graph.flops == 2 * 10 * 16 * 32


def test_an_offloaded_module_takes_the_time_to_copy_its_weights():
    with torch.device("meta"):
        model, x = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(8))), torch.ones(1, 8192)
    with pytest.warns(RuntimeWarning, match="offloaded"):
        mapping = pytorch.device_map(model, (x,), devices=gpus(1, weight_bytes(model) / 2, "cpu"))
    offloaded = sum(weight_bytes(model[int(at)]) for at, to in mapping.items() if to == "cpu")
    # A T4's PCIe link carries at most 16 bytes a nanosecond.
    assert offloaded / 16 < mapping.plan.latency_ns < offloaded / 4


def test_a_training_step_is_not_planned_as_a_forward_pass():
    model, (ids,) = llama()
    with pytest.raises(tl.GraphError, match="gradients"):
        pytorch.device_map(model.train(), (ids,), {"labels": ids}, devices="T4")
