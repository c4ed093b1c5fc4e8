"""Sharded PyTorch models: on real ranks, and as they generate."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import tensorlogic as tl

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tensorlogic import pytorch  # noqa: E402

HERE = Path(__file__).parents[1]
KINDS = ["llama", "gpt2", "gpt_neox", "phi3", "olmo2", "t5", "bert", "vit"]
JOBS = {
    2: [*(f"{kind}:even" for kind in [*KINDS, "mixtral", "counting"]), "llama:more", "bert:far"],
    3: [*(f"{kind}:{seed}" for seed, kind in enumerate(KINDS)), "gemma:even", "gpt2:idle"],
    4: ["llama:line", "counting:other", "odd:12"],
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By job, a list with what each rank saw."""
    seen = {}
    for ranks, jobs in JOBS.items():
        folder = tmp_path_factory.mktemp("ranks")
        command = [sys.executable, HERE / "ranks.py"]
        workers = [
            subprocess.Popen([*command, str(r), str(ranks), folder, *jobs]) for r in range(ranks)
        ]
        try:
            assert [worker.wait(600) for worker in workers] == [0] * ranks
        finally:
            for worker in workers:
                worker.kill()
        files = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
        seen |= {job: [file[job] for file in files] for job in jobs}
    return seen


@pytest.mark.parametrize("job", [*JOBS[2][:-2], *JOBS[3][:-1]])
def test_ranks_hold_slices_and_give_the_whole_output(outcomes, job):
    ranks = outcomes[job]
    for rank in ranks:
        assert rank["worst"] < 1e-5
        assert rank["groups"] == [len(ranks)]
        assert rank["bytes"] == rank["planned"]
        assert rank["held"] < 0.8


def test_odd_modules_give_their_own_outputs_on_every_rank(outcomes):
    assert all(rank["answered"] > 12 for rank in outcomes["odd:12"])


def test_every_kind_of_collective_is_run(outcomes):
    kinds = {kind for ranks in outcomes.values() for kind in ranks[0].get("kinds", ())}
    assert kinds == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}


@pytest.mark.parametrize(("job", "unused"), [("bert:far", 1), ("gpt2:idle", 0)])
def test_an_unused_rank_holds_nothing_and_gets_the_output(outcomes, job, unused):
    assert outcomes[job][unused]["held"] == 0
    assert max(rank["worst"] for rank in outcomes[job]) < 1e-5


def test_groups_run_as_a_pipeline(outcomes):
    for rank in outcomes["llama:line"]:
        assert (rank["groups"], rank["worst"] < 1e-5, rank["held"] < 0.4) == ([2, 2], True, True)


def test_too_few_ranks_are_an_error_on_each(outcomes):
    for rank in outcomes["llama:more"]:
        assert "number of ranks is 2, but that of devices is 3" in rank["error"]


def test_ranks_that_trace_different_programs_all_say_so(outcomes):
    assert all("different programs" in rank["error"] for rank in outcomes["counting:other"])


def test_shard_needs_a_process_group():
    with pytest.raises(tl.PlacementError, match="torchrun"):
        pytorch.shard(torch.nn.Linear(2, 2), torch.ones(2), devices="2xcore")


def generation(devices, **changes):
    config = transformers.LlamaConfig(dtype="float16", max_position_embeddings=4096, **changes)
    options = {"prompt": 32, "generate": 64, "runtime": "compiled", "shard": True}
    return pytorch.plan_generation(config, devices=devices, **options)


def test_llama_on_two_cards_gets_megatrons_plan():
    answer = generation("2xT4")
    assert Counter(c.kind for c in answer.decode.collectives()) == {
        "all_reduce": 64,
        "all_gather": 1,
    }
    assert answer.device_map is None
    assert max(answer.peak_bytes) < 0.53 * (answer.weight_bytes + answer.cache_bytes)
    summary = " ".join(answer.summary().split())
    for words in (
        "attention cut by heads, 16/16",
        "2 all-reduces a layer",
        "--tensor-parallel-size 2",
        "'model.layers.*.self_attn.q_proj': 'colwise'",
        "'model.layers.*.mlp.down_proj': 'rowwise'",
        "'lm_head': 'colwise_gather_output'",
    ):
        assert words in summary


def test_both_phases_hold_the_same_slices():
    answer = generation("3xT4", num_hidden_layers=4)
    assert "attention cut by heads, 11/11/10" in answer.summary()
    assert "vLLM cannot run this plan: it needs equal shares" in answer.summary()

    def held(plan):
        sources = [plan.graph.tensor(s.index) for s in plan.graph._native.sources()]
        return {tensor.name: plan._native.held(0, tensor.index) for tensor in sources}

    assert held(answer.prefill) == held(answer.decode)


def test_a_cache_with_one_head_is_whole_on_each_card():
    answer = generation("2xT4", num_hidden_layers=4, num_key_value_heads=1, vocab_size=32001)
    assert "--tensor-parallel-size 2" in answer.summary()
    assert len(answer.decode.devices()) == 2
    assert max(answer.peak_bytes) < 0.6 * answer.weight_bytes


def test_machines_shard_within_and_pipeline_between():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
    answer = generation("2x8xH100", num_hidden_layers=126, num_key_value_heads=8, **sizes)
    groups = [[device.id for device in stage.devices] for stage in answer.decode.stages()]
    assert groups == [list(range(8)), list(range(8, 16))]
    assert "--tensor-parallel-size 8 --pipeline-parallel-size 2" in answer.summary()


def test_a_small_model_is_not_sharded():
    answer = generation("2xA100-80GB", hidden_size=256, intermediate_size=512, vocab_size=1000)
    assert answer.device_map == {"": 0}
    assert "Do not shard" in answer.summary()
