"""The manual's examples, run as they are printed. Only the names that they assume are supplied."""

import doctest
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import dask
import numpy as np
import onnx
import onnx_models as models
import pytest
from distributed import Client, LocalCluster

import tensorlogic as tl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
NEED_TORCH = ["training.md"]
NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
BATCH = {"x": np.ones((3, 4), "float32")}

pytestmark = pytest.mark.filterwarnings("ignore:Runs on")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_commands(text, cli):
    lines = "".join(blocks(text, "sh")).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    return [cli(*words[1:]).stdout for words in commands if words[:1] == ["tensorlogic"]]


def run_sessions(text, names):
    test = doctest.DocTestParser().get_doctest(text.replace("```", ""), names, "", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert runner.run(test, clear_globs=False).failed == 0
    names |= test.globs


@pytest.mark.parametrize(
    "page",
    [pytest.param(own, marks=[pytest.mark.torch] * (own.name in NEED_TORCH)) for own in PAGES],
    ids=lambda page: page.name,
)
def test_sessions_hold(page, tmp_path, monkeypatch):
    if page.name in NEED_TORCH:
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    run_sessions(read(page), {"tl": tl})


def test_links_hold():
    for page in [*PAGES, *ROOT.glob("docs/guides/*.md")]:
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
            target = page.parent / file if file else page
            assert target.exists()
            headings = (
                re.findall(r"^#+ `?([^`\n]*)", read(target), re.MULTILINE) if anchor else [""]
            )
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], page


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(map(read, PAGES))))
    for path in ROOT.glob("tests/released/tensorlogic*.txt"):
        names = re.findall(r"^(?:class )?(?:\w+\.)?(\w+)", read(path), re.MULTILINE)
        assert not {*names} - words


def follow(text, cli, tolerance):
    """Runs a page from start to finish. Its words must be as shown, and its numbers near them."""
    names, flags = {}, re.MULTILINE | re.DOTALL
    for language, block in re.findall(r"^```(python|console)\n(.*?)^```", text, flags):
        if language == "python":
            run_sessions(block, names)
            continue
        command, shown = block.split("\n", 1)
        result = cli(*shlex.split(command)[2:], status=3 * shown.startswith("Error"))
        pieces = [
            re.escape(NUMBER.sub("\0", piece)) for piece in " ".join(shown.split()).split("...")
        ]
        pattern = ".*".join(pieces).replace("\0", f"({NUMBER.pattern})")
        printed = result.stderr if result.exit_code else result.stdout
        found = re.search(pattern, " ".join(printed.split()))
        assert found, printed
        got, right = (
            [float(number.replace(",", "")) for number in own]
            for own in (found.groups(), NUMBER.findall(shown))
        )
        assert tolerance is None or got == pytest.approx(right, rel=tolerance), printed


@pytest.mark.torch
@pytest.mark.parametrize("guide", ["language-model", "serving", "training"])
def test_the_guides_to_language_models(guide, cli):
    pytest.importorskip("peft")
    follow(read(f"docs/guides/{guide}.md"), cli, tolerance=0.1)


@pytest.fixture
def qwen3(cli):
    """Folders that stand in for the two repositories, with their sizes."""
    config = pytest.importorskip("transformers").Qwen3Config
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shared = {"num_key_value_heads": 8, "max_position_embeddings": 40960, "dtype": "bfloat16"}
    for size, sizes in {"8B": (4096, 12288, 36, 32), "32B": (5120, 25600, 64, 64)}.items():
        config(**dict(zip(names, sizes, strict=True)), **shared).save_pretrained(
            f"Qwen/Qwen3-{size}"
        )


@pytest.mark.torch
def test_the_readme(cli, qwen3):
    pytest.importorskip("peft")
    shutil.copytree(ROOT / "examples", "examples")
    follow(read("README.md"), cli, tolerance=0.1)


@pytest.mark.torch
@pytest.mark.parametrize("command", ["plan", "plan-serving", "plan-training"])
def test_the_examples_for_language_models_in_the_help(command, cli, qwen3):
    pytest.importorskip("peft")
    examples = re.findall(r"\$ tensorlogic (.*Qwen.*)", cli(command, "--help").stdout)
    assert examples
    assert all("Qwen/Qwen3" in cli(*shlex.split(example)).stdout for example in examples)


@pytest.mark.torch
def test_the_page_on_serving(cli, qwen3):
    [summary] = run_commands(read("docs/serving.md"), cli)
    exec(*blocks(read("docs/serving.md"), "python"), names := {})
    assert "vllm serve Qwen/Qwen3-32B" in summary
    assert names["best"].token_ns <= 40e6


@pytest.mark.torch
@pytest.mark.download
def test_the_page_on_generation(cli):
    pytest.importorskip("bitsandbytes")
    models.fetch("openai-community/gpt2", "model.safetensors")
    [summary] = run_commands(read("docs/generation.md"), cli)
    exec(*blocks(read("docs/generation.md"), "python"), names := {})
    assert summary.startswith("It fits")
    assert names["model"].is_loaded_in_4bit


@pytest.mark.torch
def test_the_page_on_sharding(tmp_path, monkeypatch):
    """On one rank. tests/pytorch has several."""
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=24)).eval()
    names = {"pytorch": import_module("tensorlogic.pytorch"), "model": model}
    names["tokens"] = tokens = torch.ones(1, 8, dtype=torch.long)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        exec(blocks(read("docs/sharding.md"), "python")[-1].replace("local", "cpu"), names)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(names["logits"], model(tokens).logits)


@pytest.mark.download
def test_the_guide_to_onnx_models(cli, idle_machine):
    """It shows measured times, which depend on the machine."""
    models.fetch("Xenova/all-MiniLM-L6-v2")
    follow(read("docs/guides/onnx-model.md"), cli, tolerance=None)


@pytest.mark.slow
def test_the_guide_to_task_graphs(cli):
    follow(read("docs/guides/task-graph.md"), cli, tolerance=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_calibrating(cli):
    run_commands(read("docs/devices.md"), cli)
    assert tl.Cluster("devices.toml").devices == tl.Cluster("local").devices


def errors_in(text):
    return re.findall(r"\d+(?:\.\d+)?%", text)


def stated_errors(*rows):
    lines = read("docs/accuracy.md").splitlines()
    return {e for own in lines if own.startswith(rows) for e in errors_in(own.split("|")[3])}


@pytest.mark.parametrize(("card", "row"), [("H100", "a fitted GPU"), ("A10G", "any other GPU")])
def test_a_plan_states_the_error_of_its_row(diamond, card, row):
    stated = errors_in(tl.plan(diamond, card).summary().partition("Expect")[2])
    assert {*stated} == stated_errors(f"| [A plan's time on {row}")


def test_a_plan_for_dask_states_the_error_of_its_row():
    total = dask.delayed(sum)([1, 2])
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with Client(n_workers=1, processes=False, **options) as client:
        plan = tl.plan(tl.load(total, profile=tl.profile(total, client=client)), client)
    stated = errors_in(plan.summary().partition("Expect")[2])
    assert {*stated} == stated_errors("| [A schedule on Dask")


@pytest.mark.torch
@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("plan", ["Time of Transformers"]),
        ("plan-serving", ["vLLM's TPOT", "vLLM's TTFT"]),
        ("plan-training", ["Peak of a training", "Time of a training"]),
    ],
)
def test_an_answer_states_the_errors_of_its_rows(cli, qwen3, command, rows):
    summary = " ".join(cli(command, "Qwen/Qwen3-8B", "--devices", "H200").stdout.split())
    stated = errors_in(summary.partition("median error")[2])
    assert stated
    assert {*stated} <= stated_errors(*(f"| [{row}" for row in rows))


def test_the_device_file(tmp_path):
    (tmp_path / "devices.toml").write_text(blocks(read("docs/devices.md"), "toml")[0], "utf-8")
    assert len(tl.Cluster(tmp_path / "devices.toml").devices) == 2


def test_a_model_becomes_stages_that_run_here_and_on_workers(cli):
    onnx.save(models.mlp(), "model.onnx")
    np.savez("in.npz", **BATCH)
    expected = models.run_whole("model.onnx", BATCH)["y"]
    names = {"tl": tl, "Client": Client, "batch": BATCH, "batches": [BATCH] * 2}

    assert len(run_commands(read("docs/onnx.md"), cli)) == 4
    exec(*blocks(read("docs/onnx.md"), "python"), names)
    results = [np.load("out.npz")["y"], names["outputs"]["y"]]
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        page = read("docs/machines.md").replace("tcp://10.0.0.1:8786", cluster.scheduler_address)
        assert len(run_commands(page, cli)) == 1
        exec(*blocks(page, "python"), names)
    results += [np.load("out.npz")["y"], names["results"][1]["y"]]
    np.testing.assert_allclose(results, [expected] * 4, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*gpu")
@pytest.mark.torch
def test_the_pytorch_page(monkeypatch):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    from accelerate.utils import check_device_map

    device_map, split_points, stage_modules = blocks(read("docs/pytorch.md"), "python")
    config = transformers.LlamaConfig(num_hidden_layers=2)
    auto = transformers.AutoModelForCausalLM
    names = {"torch": torch, "AutoModelForCausalLM": auto, "config": config, "name": "llama"}

    def check_instead_of_loading(_name, dtype, device_map):
        check_device_map(names["model"], device_map)

    monkeypatch.setattr(auto, "from_pretrained", check_instead_of_loading)
    exec(device_map, names)

    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4)))
    x = torch.ones(64, 2048)
    names |= {"model": model, "micro_batch": x, "x": x}
    exec(split_points + stage_modules, names)
    assert names["pipe"].num_stages == len(names["spec"].devices) == 2
    torch.testing.assert_close(names["y"].cpu(), model(x))


def test_the_page_on_task_files(cli):
    text = read("docs/task-files.md")
    run_sessions(text, {"tl": tl})
    analysis, plan = run_commands(text, cli)
    assert "97.00 min" in analysis
    assert "97.00 min" in plan
