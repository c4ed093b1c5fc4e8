"""Sharded PyTorch models on real ranks."""

import json
import subprocess
import sys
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
