"""The manual's examples, run as they are printed. Only the names that they assume are supplied."""

import doctest
import re
import shlex
from pathlib import Path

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


def follow(guide, cli, tolerance):
    """Runs a guide from start to finish. Its words must be as shown, and its numbers near them."""
    text, names = read(f"docs/guides/{guide}.md"), {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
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
    pytest.importorskip("transformers")
    follow(guide, cli, tolerance=0.1)


@pytest.mark.download
def test_the_guide_to_onnx_models(cli, idle_machine):
    """It shows measured times, which depend on the machine."""
    models.fetch("Xenova/all-MiniLM-L6-v2")
    follow("onnx-model", cli, tolerance=None)


def test_the_guide_to_task_graphs(cli):
    follow("task-graph", cli, tolerance=0)


@pytest.mark.download
def test_the_first_command_of_the_readme(cli):
    models.fetch("Xenova/all-MiniLM-L6-v2")
    [summary] = run_commands(read("README.md"), cli)
    assert "lower bound" in summary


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
