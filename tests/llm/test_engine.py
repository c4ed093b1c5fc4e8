"""`plan_generation` for vLLM, beside arithmetic."""

from collections import Counter

import pytest

import tensorlogic as tl

transformers = pytest.importorskip("transformers")
pytorch = pytest.importorskip("tensorlogic.pytorch")


def llama(**changes):
    return transformers.LlamaConfig(dtype="float16", max_position_embeddings=4096, **changes)


def planned(config, devices, **changes):
    options = {"prompt": 32, "generate": 64, "runtime": "compiled", "shard": True}
    return pytorch.plan_generation(config, devices=devices, **options | changes)


def test_llama_on_two_cards_gets_megatrons_plan():
    said = planned(llama(), "2xT4")
    # Two in each layer, and one for the embeddings.
    assert Counter(c.kind for c in said.decode.collectives()) == {"all_reduce": 65, "all_gather": 1}
    assert said.device_map is None
    assert said.memory[0]["weights"] == pytest.approx(said.weight_bytes / 2, rel=1e-3)
    assert said.token_ns == pytest.approx(said.decode.latency_ns, rel=0.02)


@pytest.mark.parametrize("kv_heads", [1, 8])
def test_the_checked_plan_holds_what_the_engine_counts(kv_heads):
    said = planned(llama(num_hidden_layers=8, num_key_value_heads=kv_heads), "4xA100-40GB", batch=4)
    assert len(said.decode.devices()) == 4
    # With fewer KV heads than cards, each card has a whole one.
    assert said.memory[0]["kv_cache"] == 4 * 96 * 8 * max(1, kv_heads // 4) * 2 * 128 * 2
    counted = [own["weights"] + own["kv_cache"] for own in said.memory]
    assert said.decode._native.usage().resident_bytes == pytest.approx(counted, rel=1e-3)


def test_experts_are_summed_before_the_all_reduce():
    said = planned(transformers.MixtralConfig(dtype="bfloat16"), "2xH100", batch=8)
    sizes = Counter(c.nbytes for c in said.decode.collectives() if c.kind == "all_reduce")
    assert sizes == {8 * 4096 * 2: 65}


def test_machines_shard_within_and_pipeline_between():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
    said = planned(llama(num_hidden_layers=126, num_key_value_heads=8, **sizes), "2x8xH100")
    groups = [[device.id for device in stage.devices] for stage in said.decode.stages()]
    assert groups == [list(range(8)), list(range(8, 16))]
    assert len(said.launch.splitlines()) == 2


def test_a_small_model_is_not_sharded():
    said = planned(llama(hidden_size=256, intermediate_size=512, vocab_size=1000), "2xA100-80GB")
    assert said.device_map == {"": 0}
    assert "Do not shard" in said.summary()


def test_unequal_cards_get_layers_in_proportion_to_their_memory():
    said = planned(llama(num_hidden_layers=60), "RTX4090+RTX4070", shard=False)
    layers = Counter(card for name, card in said.device_map.items() if ".layers." in name)
    assert layers.total() == 60
    assert layers[0] / 60 == pytest.approx(23.44 / (23.44 + 11.57), abs=1 / 60)


def test_a_window_bounds_the_cache():
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
    config = transformers.Gemma3TextConfig(num_hidden_layers=6, sliding_window=1024, **sizes)
    said = planned(config, "H100", prompt=32_000)
    assert said.cache_bytes == (32_064 + 5 * 1024) * 16 * 128 * 2 * 2


def test_a_latent_cache_is_read_as_it_is():
    config = transformers.DeepseekV3Config(dtype="bfloat16", num_hidden_layers=2, vocab_size=1000)
    said = planned(config, "H200", batch=50, prompt=4000)
    assert said.cache_bytes == 50 * 4064 * 2 * (512 + 64) * 2
    assert said.token_ns < 2 * (said.weight_bytes + said.cache_bytes) / 4800


def test_fp8_speeds_up_a_prefill_only_on_a_card_that_multiplies_in_it():
    def gain(card):
        times = [planned(llama(), card, prompt=4000, quantization=q) for q in (None, "fp8")]
        return times[0].first_token_ns / times[1].first_token_ns

    assert gain("H100") > 1.15 > 1.05 > gain("A100-80GB")


def test_a_batch_may_be_larger_than_vllm_allows_by_default():
    said = planned(llama(num_hidden_layers=2), "A100-40GB", batch=3000)
    assert "--max-num-seqs 3000 --max-num-batched-tokens 3000" in said.launch


def test_a_misfit_has_figures_that_add_up_and_remedies_that_fit():
    options = {"config": llama(), "devices": "L4", "batch": 4, "prompt": 4000}
    with pytest.raises(tl.DoesNotFitError) as raised:
        planned(**options)
    error = raised.value
    assert sum(error.needs.values()) > error.capacity_bytes
    assert [key for own in error.remedies for key in own] == [
        "batch",
        "prompt",
        "quantization",
        "devices",
    ]
    assert all(planned(**options | remedy).launch for remedy in error.remedies)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"quantization": "int4"}, "an AWQ or GPTQ checkpoint"),
        ({"cache_dtype": "int8"}, "no int8 KV cache"),
        ({"cache_dtype": "fp8", "devices": "T4"}, "compute capability 8.0"),
        ({"devices": "V100"}, "compute capability 7.5"),
    ],
)
def test_what_vllm_cannot_load_gets_a_reason_and_no_command(changes, reason):
    said = planned(llama(num_hidden_layers=4), **{"devices": "L4"} | changes)
    assert said.launch is None
    assert reason in " ".join(said.summary().split())


def test_an_encoder_decoder_is_sent_to_the_eager_runtime():
    with pytest.raises(tl.GraphError, match="eager runtime"):
        planned(transformers.T5Config(), "L4")
