"""`plan_serving`: its search beside trying every layout, and its simulation beside arithmetic."""

import json
from itertools import product

import numpy as np
import pytest

import tensorlogic as tl
from tensorlogic import _core

transformers = pytest.importorskip("transformers")
pytorch = pytest.importorskip("tensorlogic.pytorch")
step_times = pytest.importorskip("tensorlogic.llm.batching.step_times")
checkpoint = pytest.importorskip("tensorlogic.llm.checkpoint")
SIZES = {"num_key_value_heads": 8, "max_position_embeddings": 8192, "dtype": "bfloat16"}
DENSE = transformers.LlamaConfig(**SIZES)
MIXTURE = transformers.Qwen3MoeConfig(**SIZES | {"num_key_value_heads": 4})
NAMES = ("tensor_parallel", "pipeline_parallel", "data_parallel", "expert_parallel")


def scheduler(max_sequences=8, token_budget=100, stages=1):
    """A step takes 1,000 ns, 10 for each new token, and 1 for each token that it reads."""
    times = step_times.StepTimes([(0, 1000), (1, 1010)], [(0, 0)], [(0, 0), (1, 1)], [(0, 0)])
    return _core.Scheduler(times, max_sequences, token_budget, stages)


def test_one_request_takes_its_chunks_and_then_a_step_for_each_token():
    [(asked, first, last, tokens)] = scheduler().simulate((1, 250, 40), 1, 0)
    assert (asked, tokens) == (0, 40)
    assert first == 3 * 1000 + 10 * 250 + (100 + 200 + 250)
    assert last - first == sum(1010 + length for length in range(251, 290))


def test_users_beyond_the_pool_wait_for_an_answer_to_end():
    first, second = scheduler(max_sequences=1).simulate((2, 50, 10), 2, 0)
    assert second[1] == first[2] + first[1]


def test_a_pipeline_works_on_two_prompts_at_once():
    step = 1000 + 10 * 100 + 100
    answers = scheduler(stages=2).simulate((2, 100, 1), 2, 0)
    assert [own[1] for own in answers] == [step, 1.5 * step]


@pytest.mark.parametrize("users", [1, 8, 30])
def test_the_formula_is_near_the_simulation(users):
    own, shape = scheduler(), (users, 60, 200)
    asked, first, last, tokens = np.array(own.simulate(shape, 40 * users, 0.1)).T
    ttft, tpot = own.estimate(shape)
    assert tpot == pytest.approx((last - first).sum() / (tokens - 1).sum(), rel=0.03)
    assert ttft + 199 * tpot == pytest.approx((last - asked).mean(), rel=0.05)


def every_layout(model, **options):
    read = checkpoint.Checkpoint(model)
    for sizes in product([1, 2, 4], [1, 2, 3, 4], [1, 2, 3, 4], [False, True]):
        if np.prod(sizes[:3]) <= 4:
            try:
                yield pytorch.plan_serving(read, **options, **dict(zip(NAMES, sizes, strict=True)))
            except tl.PlacementError:
                continue


def cards_of(layout):
    return layout.tensor_parallel * layout.pipeline_parallel * layout.data_parallel


@pytest.mark.parametrize("model", [DENSE, MIXTURE])
@pytest.mark.parametrize(("devices", "users"), [("4xH100", 4), ("4xL40S", 300)])
def test_the_search_finds_the_best_of_all_layouts(model, devices, users):
    options = {"devices": devices, "users": users}
    every, best = [*every_layout(model, **options)], pytorch.plan_serving(model, **options)
    assert best.tokens_per_second >= max(own.tokens_per_second for own in every) / 1.02
    rates = [own.tokens_per_second for own in best.alternatives]
    assert all(rate <= 1.02 * best.tokens_per_second for rate in rates)
    target = int(np.median([own.token_ns for own in every]))
    cheapest = pytorch.plan_serving(model, tpot=f"{target} ns", **options)
    assert cheapest.token_ns <= target
    assert cards_of(cheapest) == min(cards_of(own) for own in every if own.token_ns < target)


def test_prices_decide_among_cards_and_one_engine_fewer_would_not_do():
    options = {"users": 400, "tpot": "60 ms", "ttft": "3 s", "cards": "H100, l40s"}
    by_count = pytorch.plan_serving(DENSE, **options)
    best = pytorch.plan_serving(DENSE, prices={"h100": 30, "L40S": 1}, **options)
    assert (by_count._row().cards[-4:], by_count.price_per_hour) == ("H100", None)
    assert best.price_per_hour == len(best.cluster.devices) == cards_of(best) == len(best.memory)
    prices = [own.price_per_hour for own in (best, *best.alternatives)]
    assert prices == sorted(prices)
    fewer = {name: getattr(best, name) for name in NAMES} | {
        "data_parallel": best.data_parallel - 1
    }
    with pytest.raises(tl.DoesNotFitError):
        pytorch.plan_serving(DENSE, **options | fewer | {"cards": "L40S"})


@pytest.mark.parametrize("model", [DENSE, MIXTURE])
def test_a_layout_is_never_refused_the_targets_that_it_meets(model):
    read = checkpoint.Checkpoint(model)
    loads = product([1, 7, 60, 900], [(20, 2), (1024, 16), (6000, 300)], [(2, 1), (1, 2)])
    for users, (prompt, generate), (tensor, pipeline) in loads:
        options = {"devices": "2xH100", "users": users, "prompt": prompt, "generate": generate}
        options |= {
            "tensor_parallel": tensor,
            "pipeline_parallel": pipeline,
            "expert_parallel": False,
        }
        free = pytorch.plan_serving(read, **options)
        targets = {"ttft": f"{free.first_token_ns + 1} ns", "tpot": f"{free.token_ns + 1} ns"}
        assert pytorch.plan_serving(read, **options | targets).launch == free.launch


def test_each_kind_of_card_in_a_mixed_cluster_is_tried():
    options = {"devices": "H100+A100-80GB", "users": 5, "tpot": "100 ms"}
    assert (
        pytorch.plan_serving(DENSE, prices={"H100": 2.5, "A100-80GB": 1}, **options).price_per_hour
        == 1
    )
    assert pytorch.plan_serving(DENSE, devices="V100-32GB+L4").memory[0]["weights"] == 0


def test_making_users_wait_does_not_meet_a_target_for_tpot():
    best = pytorch.plan_serving(DENSE, cards="L4", users=500, tpot="200 ms")
    # Each user gets five tokens a second, with the waits for a turn but not the prefills.
    assert best.token_ns * 500 / (best.data_parallel * best._server.max_sequences) <= 200e6
    assert best.max_users < 1000


def test_the_most_users_meet_the_targets_and_one_more_does_not():
    options = {"devices": "H100", "tpot": "15 ms", "ttft": "1 s"}
    most = pytorch.plan_serving(DENSE, **options).max_users
    assert pytorch.plan_serving(DENSE, users=most, **options).token_ns <= 15e6
    with pytest.raises(tl.DoesNotFitError):
        pytorch.plan_serving(DENSE, users=most + 1, **options)


def test_memory_fills_the_share_and_the_pool_holds_what_is_said():
    best = pytorch.plan_serving(
        DENSE, devices="T4+H100", users=8, gpu_memory_utilization=0.8, max_model_len=4096
    )
    unused, used = best.memory
    assert not any(unused.values())
    assert sum(used.values()) == pytest.approx(0.8 * 79.1 * 2**30, rel=1e-3)
    # Each of 32 layers keeps keys and values of 1,024 numbers.
    assert best.max_concurrency == used["kv_cache"] / (4096 * 32 * 2 * 1024 * 2)


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"devices": "2xL4", "users": 100, "tpot": "50 ms"}, ["tpot", "users"]),
        ({"cards": "L4", "ttft": "1 ms", "tpot": "1 ms"}, ["ttft", "tpot"]),
        ({"devices": "RTX4070"}, ["quantization", "devices"]),
        ({"devices": "RTX4070", "tpot": "1 ms"}, ["quantization", "tpot", "devices", "tpot"]),
    ],
)
def test_each_thing_that_could_give_would_do(options, keys):
    with pytest.raises(tl.DoesNotFitError, match="The nearest is") as raised:
        pytorch.plan_serving(DENSE, **options)
    assert [key for remedy in raised.value.remedies for key in remedy] == keys
    for remedy in raised.value.remedies:
        assert pytorch.plan_serving(DENSE, **options | remedy).launch


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tpot": 30}, "needs one of the units"),
        ({"devices": None, "cards": "H1OO", "tpot": "30 ms"}, "The presets are"),
        ({"devices": None, "cards": "H100"}, "Give a target"),
        ({"cards": "H100", "tpot": "30 ms"}, "not both"),
        ({"tensor_parallel": 3}, "tensor_parallel may be 1, 2, 4$"),
        ({"tensor_parallel": 2, "data_parallel": 3}, "data_parallel may be 1, 2$"),
        ({"expert_parallel": True}, "expert_parallel may be False"),
        ({"max_model_len": 100}, "at least prompt"),
        ({"gpu_memory_utilization": 90}, "such as 0.9"),
        ({"prices": {"L4": 1}}, "no price for H100"),
        ({"users": 10**9}, "to 1,000,000"),
        ({"devices": 2}, "Name cards"),
        ({"devices": "V100"}, "compute capability 7.5"),
    ],
)
def test_bad_input_names_what_would_work(options, message):
    with pytest.raises(tl.TensorLogicError, match=message):
        pytorch.plan_serving(DENSE, **{"devices": "4xH100"} | options)


def test_the_command_gives_a_summary_figures_and_a_page(cli, tmp_path):
    DENSE.save_pretrained("<b> $(x)")
    command = ["plan-serving", "<b> $(x)", "--cards", "L4,H100", "--users", 50, "--tpot", "30ms"]
    summary = cli(*command, "-o", "out.json", "--report", "out.html").stdout
    figures = json.loads((tmp_path / "out.json").read_text())
    assert figures == json.loads(cli(*command, "--json").stdout)
    assert figures["launch"] in summary
    assert "vllm serve '<b> $(x)' " in summary
    page = (tmp_path / "out.html").read_text()
    assert page.count("<polyline") == 2 * (1 + len(figures["alternatives"]))
    assert "&lt;b&gt; $(x)" in page
    assert "<b> $(x)" not in page
    misfit = json.loads(cli(*command[:-1], "1us", "--json", status=3).stdout)
    assert [*misfit["remedies"][0]] == ["tpot"]


def test_a_model_whose_memory_is_not_predicted_rightly_is_refused():
    config = transformers.Zamba2Config(dtype="bfloat16")
    with pytest.raises(tl.TensorLogicError, match="cannot be predicted"):
        pytorch.plan_serving(config, devices="H100")
