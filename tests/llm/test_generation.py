"""`plan_generation`, beside real runs on the processor and the formats' own arithmetic."""

import json
from itertools import product

import pytest
from click.testing import CliRunner

import tensorlogic as tl
from tensorlogic.cli import main

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytorch = pytest.importorskip("tensorlogic.pytorch")
vllm = pytest.importorskip("tensorlogic.llm.engines.vllm")
small = pytest.importorskip("generating")
SHORT = {"prompt": 48, "generate": 8}


def cards(memory, count=1):
    return {"device": [{"preset": "T4", "memory": memory, "count": count}]}


@pytest.mark.parametrize(
    "kind", ["llama", "gemma3_text", "deepseek_v3", "gpt_oss", "mamba2", "t5", "whisper"]
)
def test_the_cache_and_the_peak_are_those_of_a_real_run(kind):
    model = small.real_model(kind)
    cache, peak = small.really_generate(model, 2, 48, 8)
    said = pytorch.plan_generation(model, devices="cpu", batch=2, **SHORT)
    assert said.weight_bytes == sum(t.nbytes for t in [*model.parameters(), *model.buffers()])
    assert said.cache_bytes == pytest.approx(cache, rel=0.05)
    assert 0.95 < (said.peak_bytes[0] - said.weight_bytes) / peak < 1.25


# Each of six layers has matrices of 128 × 128 (two), 64 × 128 (two) and 256 × 128 (three).
ELEMENTS, ROWS, COLUMNS = 6 * 147_456, 6 * 1024, 6 * 1024
GROUPED = {"num_bits": 4, "group_size": 32, "strategy": "group"}


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("int8", ELEMENTS + 4 * ROWS),
        ("int4", ELEMENTS / 2 + 2 * ELEMENTS / 128),
        ("nf4", ELEMENTS / 2 + 4 * ELEMENTS / 64),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, ELEMENTS * (0.5 + 2.5 / 64)),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, ELEMENTS + 3 * ROWS + 4 * COLUMNS),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, ELEMENTS + 4 * ROWS),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, ELEMENTS * (1 + 4 / 64**2)),
        (
            {
                "quant_method": "compressed-tensors",
                "ignore": ["lm_head", "re:.*mlp.*"],
                "config_groups": {"all": {"targets": ["Linear"], "weights": GROUPED}},
            },
            ELEMENTS / 3 * (0.5 + 2 / 32) + 2 * ELEMENTS * 2 / 3,
        ),
    ],
)
def test_quantized_weights_take_what_their_format_says(scheme, expected):
    asked, config = isinstance(scheme, str), small.config_of("llama", dtype="float16")
    if not asked:
        config.quantization_config = scheme
    said = pytorch.plan_generation(
        config, devices="L4", quantization=scheme if asked else None, runtime="compiled", **SHORT
    )
    # The embeddings, the head, thirteen norms and the rotary frequencies stay as they are.
    assert said.weight_bytes == expected + 2 * (2 * 512 * 128 + 13 * 128) + 128


def test_mxfp4_packs_the_experts_alone():
    plain = small.config_of("gpt_oss", dtype="bfloat16")
    packed = small.config_of(
        "gpt_oss", dtype="bfloat16", quantization_config={"quant_method": "mxfp4"}
    )
    before, after = (pytorch.plan_generation(c, devices="H100", **SHORT) for c in (plain, packed))
    # Eight experts in each of six layers, with a byte of scale for each 32 weights.
    elements = 6 * 8 * 3 * 128 * 256
    assert before.weight_bytes - after.weight_bytes == elements * (2 - 0.5 - 1 / 32)


def test_a_step_reads_the_cache_and_only_the_experts_that_it_reaches():
    config = transformers.MixtralConfig(num_hidden_layers=4, dtype="bfloat16")
    rates = {"type": "gpu", "memory": "unlimited", "flops": 1e20, "bandwidth": "1 GB/s"}
    said = pytorch.plan_generation(
        config, devices={"device": [rates]}, prompt=30_000, runtime="compiled"
    )
    layer = 2 * 3 * 4096 * 14336 + 2 * 4096 * (4096 + 1024)
    assert said.cache_bytes == 4 * 2 * 1024 * 2 * 30_256
    cache_ns = vllm.OVERHEADS.cache_traffic * said.cache_bytes
    assert said.token_ns == pytest.approx(2 * (4 * layer + 32_000 * 4096) + cache_ns, rel=0.01)
    assert said.tokens_per_second == 1e9 / said.token_ns


def test_the_largest_batch_and_length_fit_and_no_larger_one_does():
    config, devices = small.config_of("llama"), cards("3.5 MiB", 2)
    said = pytorch.plan_generation(config, devices=devices, **SHORT)
    for name, most in (("batch", said.max_batch), ("prompt", said.max_length - 8)):
        full = pytorch.plan_generation(config, devices=devices, **SHORT | {name: most})
        assert (full.prefill.fits, full.decode.fits) == (True, True)
        with pytest.raises(tl.DoesNotFitError, match=rf"(?s)a {name} of {most}\b.*1 more T4"):
            pytorch.plan_generation(config, devices=devices, **SHORT | {name: most + 1})


UNEQUAL = {"device": [{"preset": "A10G", "memory": "2 MiB"}, {"preset": "T4", "memory": "3 MiB"}]}


@pytest.mark.parametrize(
    ("runtime", "devices"), [("eager", UNEQUAL), ("compiled", cards("2.6 GiB", 2))]
)
def test_the_largest_sharded_batch_and_length_fit_and_no_larger_one_does(runtime, devices):
    config = small.config_of("llama", num_hidden_layers=3, max_position_embeddings=2**24)
    options = {"devices": devices, "shard": True, "runtime": runtime} | SHORT
    said = pytorch.plan_generation(config, **options)
    for name, most in (("batch", said.max_batch), ("prompt", said.max_length - 8)):
        pytorch.plan_generation(config, **options | {name: most}).prefill.check()
        with pytest.raises(tl.DoesNotFitError) as raised:
            pytorch.plan_generation(config, **options | {name: most + 1})
        assert {name: most} in raised.value.remedies


def test_each_card_holds_only_its_share_of_the_activations():
    # Nearly all of the prefill's activations are the MLP's three, which two cards halve.
    config = small.config_of("llama", num_hidden_layers=2, intermediate_size=16384)
    options = {"batch": 8, "prompt": 256, "generate": 8, "shard": True}
    [alone] = pytorch.plan_generation(config, devices="T4", **options).memory
    room = round(0.7 * sum(alone.values()))
    for half in pytorch.plan_generation(config, devices=cards(room, 2), **options).memory:
        assert 0.5 <= half["activations"] / alone["activations"] < 0.55


@pytest.mark.parametrize("is_tied", [False, True])
def test_memory_by_role_adds_up_to_the_checked_peaks(is_tied):
    config = small.config_of("llama", tie_word_embeddings=is_tied)
    said = pytorch.plan_generation(config, devices=cards("3.5 MiB", 2), **SHORT)
    assert [sum(own.values()) for own in said.memory] == said.peak_bytes.tolist()
    assert (said.peak_bytes >= said.prefill.peak_bytes).all()
    assert sum(own["weights"] for own in said.memory) == said.weight_bytes
    # Keys and values of 64 floats, for 56 tokens in each of six layers.
    assert sum(own["kv_cache"] for own in said.memory) == 6 * 2 * 64 * 4 * 56


@pytest.mark.parametrize(
    "memories", [("1.3 MiB", "1.7 MiB", "4 MiB"), ("0.7 MiB", "1.5 MiB", "1.6 MiB")]
)
def test_the_placement_is_the_best_of_all(memories):
    presets = ["H100", "T4", "A10G"]
    devices = {
        "device": [{"preset": p, "memory": m} for p, m in zip(presets, memories, strict=True)]
    }
    config = small.config_of("llama", num_hidden_layers=3)
    said = pytorch.plan_generation(config, devices=devices, **SHORT)
    plans, places = (
        said._engine._best(said._request.shape)[1].plans,
        ["(start)", *(f"model.layers.{at}" for at in range(3)), "(end)"],
    )

    def total_ns(on):
        times = []
        for plan in plans:
            names = [plan.graph.node(at).name for at in range(plan.graph.num_nodes)]
            assignment = [on[[name.startswith(p) for p in places].index(True)] for name in names]
            rival = tl.evaluate(plan.graph, devices, assignment)
            times.append(rival.latency_ns if rival.fits else float("inf"))
        return times[0] + 3.5 * (times[1] + times[2])

    best = min(map(total_ns, product(range(3), repeat=5)))
    assert (
        best
        <= plans[0].latency_ns + 3.5 * (plans[1].latency_ns + plans[2].latency_ns)
        <= 1.02 * best
    )


@pytest.mark.parametrize("shard", [False, True])
def test_a_misfit_has_figures_that_add_up_and_remedies_that_fit(shard):
    config = small.config_of("llama")
    options = {"devices": cards("2.6 MiB", 2), "batch": 6, "shard": shard} | SHORT
    with pytest.raises(tl.DoesNotFitError) as raised:
        pytorch.plan_generation(config, **options)
    error = raised.value
    assert sum(error.needs.values()) > error.capacity_bytes
    assert [[*remedy] for remedy in error.remedies] == [
        ["batch"],
        ["prompt"],
        ["quantization"],
        ["devices"],
    ]
    for remedy in error.remedies:
        assert pytorch.plan_generation(config, **options | remedy).decode.fits


def test_the_command_prints_a_misfit_as_json(cli):
    transformers.LlamaConfig(dtype="float16").save_pretrained("model")
    said = json.loads(cli("plan", "model", "--devices", "RTX3060", "--json", status=3).stdout)
    assert said["format"] == "tensorlogic-misfit"
    assert sum(said["needs"].values()) > said["capacity_bytes"]
    assert said["remedies"] == [{"quantization": "int8"}, {"devices": "2xRTX3060"}]


def test_a_model_that_fits_one_card_gets_one_and_a_larger_gets_equal_shares():
    config = small.config_of("llama")
    assert pytorch.plan_generation(config, devices="2xT4", **SHORT).device_map == {"": 0}
    split = pytorch.plan_generation(config, devices=cards("3.5 MiB", 3), **SHORT).device_map
    assert [split[f"model.layers.{at}"] for at in range(6)] == [0, 0, 0, 1, 1, 1]
    assert (split["model.embed_tokens"], split["model.norm"], split["lm_head"]) == (0, 1, 1)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_device_map_loads_a_model_that_generates_the_same_tokens(kind, tmp_path):
    """With no card here, the disk stands in for the second."""
    model, ids = small.real_model(kind), torch.arange(3, 11)[None]
    model.save_pretrained(tmp_path)
    said = pytorch.plan_generation(tmp_path, devices=cards("4 MiB", 2), **SHORT)
    mapping = {name: ("cpu", "disk")[card] for name, card in said.device_map.items()}
    assert len(set(mapping.values())) == 2
    loaded = type(model).from_pretrained(
        tmp_path, device_map=mapping, offload_folder=tmp_path / "o"
    )
    assert torch.equal(
        *(m.generate(ids, max_new_tokens=5, do_sample=False) for m in (model, loaded))
    )


def test_the_summarys_limits_hold_for_the_placement_that_it_prints():
    config, devices = small.config_of("llama"), cards("8 MiB", 4)
    said = pytorch.plan_generation(config, devices=devices, **SHORT)
    alone = pytorch.plan_generation(config, devices=cards("8 MiB"), **SHORT)
    assert said.device_map == {"": 0}
    assert (said._view.largest_batch, said._view.largest_length) == (
        alone.max_batch,
        alone.max_length,
    )
    assert said.max_batch > 2 * alone.max_batch


def test_layers_that_do_not_fit_are_offloaded_and_streamed_for_every_token():
    config = transformers.LlamaConfig(dtype="float16")
    whole = pytorch.plan_generation(config, devices="RTX3090", **SHORT)
    said = pytorch.plan_generation(config, devices="RTX3070+cpu", **SHORT)
    card, host = said.memory
    assert card["weights"] + host["weights"] == said.weight_bytes == whole.weight_bytes
    # The card is filled to within one layer of 386 MiB.
    assert 0 <= 6.62 * 2**30 - sum(card.values()) < 400 * 2**20
    on_host = [name for name, device in said.device_map.items() if device == "cpu"]
    assert host["weights"] == len(on_host) * 2 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096)
    # PCIe 4 carries at most 32 GB/s.
    assert host["weights"] / 32 < said.token_ns < host["weights"] / 16


def test_the_usual_lengths_shrink_to_fit_a_short_model():
    said = pytorch.plan_generation(small.config_of("gpt2"), devices="T4")
    assert said._request.shape == (1, 768, 256)


def test_beams_have_a_cache_each(tmp_path):
    model = small.real_model("llama")
    model.generation_config.num_beams = 3
    model.save_pretrained(tmp_path)
    assert (
        pytorch.plan_generation(tmp_path, devices="T4", **SHORT).cache_bytes
        == 3 * 6 * 2 * 64 * 4 * 56
    )


def test_attention_writes_out_its_scores_where_no_fused_kernel_takes_grouped_queries():
    config, load = small.config_of("llama", dtype="float16"), {"prompt": 1000, "generate": 8}
    old, new = (pytorch.plan_generation(config, devices=d, **load).memory[0] for d in ("T4", "L4"))
    scores = 4 * 1000 * 1000 * 4
    assert old["activations"] > scores > new["activations"]


def test_a_card_without_bfloat16_gets_float16():
    said = pytorch.plan_generation(
        small.config_of("llama", dtype="bfloat16"), devices="T4", **SHORT
    )
    assert said._deployment.dtype == "float16"


def test_the_command_answers_for_a_folder(tmp_path):
    small.config_of("llama").save_pretrained(tmp_path)
    command = ["plan", str(tmp_path), "--devices", "T4", "--prompt", "48", "--generate", "8"]
    result = CliRunner().invoke(main, [*command, "--json", "--report", str(tmp_path / "r.html")])
    figures = json.loads(result.stdout)
    assert (figures["format"], figures["max_length"]) == ("tensorlogic-generation", 1024)
    assert figures["cache_bytes"] == 6 * 2 * 64 * 4 * 56
    assert (tmp_path / "r.html").read_text().count("<polyline") == 4
    assert "--fuse is not for" in CliRunner().invoke(main, [*command, "--fuse"]).stderr


def test_a_model_that_does_not_generate_gets_a_plan_of_one_pass(tmp_path):
    transformers.BertConfig(**small.UNGROUPED, architectures=["BertModel"]).save_pretrained(
        tmp_path
    )
    result = CliRunner().invoke(main, ["plan", str(tmp_path), "--devices", "T4", "--json"])
    assert json.loads(result.stdout)["format"] == "tensorlogic-plan"


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"quantization": "int3"}, "Use one of: int8"),
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "'aqlm', is not one of"),
        ({}, {"prompt": 1000, "generate": 256}, "limit of 1,024"),
        ({}, {"batch": 10**7}, "the limit is 4,194,304"),
        ({"num_hidden_layers": 10**6}, {}, "the limit is 1,024"),
        ({}, {"dtype": "int8"}, "give a quantization"),
        ({}, {"cache_dtype": "tiny"}, "cache_dtype must be"),
        ({}, {"batch": 0}, "1 or more"),
        ({"model_type": "unheard", "auto_map": {"AutoConfig": "own.Config"}}, {}, "remote code"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, changes, options, message):
    (tmp_path / "config.json").write_text(json.dumps(small.config_of("llama").to_dict() | changes))
    with pytest.raises(tl.TensorLogicError, match=message):
        pytorch.plan_generation(tmp_path, devices="T4", **{"prompt": 8} | options)


def meta_model(kind, auto=transformers.AutoModelForCausalLM, dtype=torch.bfloat16, **changes):
    with torch.device("meta"):
        return auto.from_config(small.config_of(kind, **changes), dtype=dtype).eval()


IDS = torch.zeros(2, 4, dtype=torch.long, device="meta")


def test_cache_length_counts_the_cache_that_the_model_keeps():
    model = meta_model("deepseek_v3")
    plain, caching = (
        pytorch.device_map(model, (IDS,), devices="T4", cache_length=n).plan for n in (None, 500)
    )
    # Each layer keeps a latent of 32 and a rotary key of 16.
    assert caching.peak_bytes[0] - plain.peak_bytes[0] == 6 * 2 * 500 * 48 * 2
    with pytest.raises(tl.DoesNotFitError, match="is the cache"):
        pytorch.device_map(model, (IDS,), devices=cards(int(plain.peak_bytes[0])), cache_length=500)


def test_modules_that_are_loaded_in_float32_count_as_such():
    model = meta_model("t5", transformers.AutoModelForSeq2SeqLM, torch.float16)
    loaded = sum(p.nbytes * (1 + (".wo." in name)) for name, p in model.named_parameters())
    assert pytorch.plan_generation(model, devices="T4", **SHORT).weight_bytes == loaded
    assert (
        pytorch.device_map(model, (IDS,), {"decoder_input_ids": IDS}, devices="T4").plan.peak_bytes[
            0
        ]
        > loaded
    )


def test_an_unapplied_quantization_is_warned_of():
    with pytest.warns(RuntimeWarning, match="config is quantized"):
        pytorch.from_module(
            meta_model("llama", quantization_config={"quant_method": "awq"}), (IDS,)
        )
