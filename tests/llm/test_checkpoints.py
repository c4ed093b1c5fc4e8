"""Checkpoints as they are shipped: their sizes, their names, and what is not one."""

import http.server
import json
import re
import threading

import pytest

import tensorlogic as tl
from tensorlogic import _hub

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
huggingface_hub = pytest.importorskip("huggingface_hub")
pytorch = pytest.importorskip("tensorlogic.pytorch")
small = pytest.importorskip("generating")
LLAMA = small.config_of("llama", dtype="bfloat16").to_dict()
# Its layers' matrices, those of their MLPs, and all that is never quantized.
ELEMENTS, IN_MLPS, REST = 6 * 147_456, 6 * 98_304, 2 * (2 * 512 * 128 + 13 * 128) + 128


def planned(source, runtime="compiled"):
    return pytorch.plan_generation(source, devices="B200", prompt=8, generate=2, runtime=runtime)


def saved(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
def test_the_headers_are_believed_before_the_config(method, tmp_path):
    stored = small.save_quantized(tmp_path, method)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= {"modules_to_not_convert": ["mlp"], "ignore": ["re:.*mlp.*"]}
    assert planned(saved(tmp_path, config=config)).weight_bytes == pytest.approx(stored, rel=2e-3)


def test_a_config_without_a_dtype_has_that_of_its_tensors(tmp_path):
    small.real_model("llama").half().save_pretrained(tmp_path)
    saved(tmp_path, config={key: own for key, own in LLAMA.items() if key != "dtype"})
    assert planned(tmp_path, "eager").weight_bytes == 2 * ELEMENTS + REST


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_algo": "FP8"}, ELEMENTS + 4 * 42),
        ({"quant_algo": "NVFP4"}, ELEMENTS * (0.5 + 1 / 16)),
        (
            {"quant_algo": "FP8", "exclude_modules": ["model.layers.*.mlp*"]},
            ELEMENTS + IN_MLPS + 4 * 24,
        ),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, 2 * ELEMENTS),
    ],
)
def test_modelopts_own_file_is_read(settings, expected, tmp_path):
    saved(tmp_path, config=LLAMA, hf_quant_config={"quantization": settings})
    assert planned(tmp_path).weight_bytes == expected + REST


@pytest.mark.parametrize("pattern", ["mlp", "model.layers.*.mlp", r"model\.layers\.\d+\.mlp\..*"])
def test_exclusions_are_names_globs_or_regular_expressions(pattern, tmp_path):
    settings = {"quant_method": "fp8", "modules_to_not_convert": [pattern]}
    saved(tmp_path, config=LLAMA | {"quantization_config": settings})
    assert planned(tmp_path).weight_bytes == ELEMENTS + IN_MLPS + 4 * 24 + REST


def test_the_text_models_own_dtype_and_quantization_are_read(tmp_path):
    model = small.vision_language_model().bfloat16()
    text = LLAMA | {"quantization_config": {"quant_method": "fp8"}}
    saved(tmp_path, config=model.config.to_dict() | {"dtype": None, "text_config": text})
    whole = sum(own.nbytes for own in model.parameters())
    assert planned(tmp_path).weight_bytes == pytest.approx(whole - ELEMENTS, rel=1e-3)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"adapter_config.json": '{"base_model_name_or_path": "me/base"}'},
            "PEFT adapter.*me/base",
        ),
        ({"model_index.json": '{"_class_name": "FluxPipeline"}'}, "diffusers FluxPipeline"),
        ({"model-Q4_K_M.gguf": ""}, "GGUF"),
        ({"config.json": json.dumps(LLAMA | {"quantization": {"bits": 4}})}, "MLX"),
        ({"config.json": json.dumps(LLAMA)[:99]}, "is not JSON"),
        ({"config.json": '{"model_type": "unheard"}'}, "pip install -U transformers"),
    ],
)
def test_what_is_no_transformers_checkpoint_is_told_what_it_is(files, message, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(tl.FormatError, match=message):
        planned(tmp_path)


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        ("me/m", None),
        (" hf://me/m ", None),
        ("https://huggingface.co/me/m", None),
        ("me/m@v2", "v2"),
        ("hf://me/m@refs/pr/1", "refs/pr/1"),
        ("https://huggingface.co/me/m/tree/v2", "v2"),
    ],
)
def test_a_model_is_named_in_any_of_the_usual_ways(text, revision):
    assert _hub.parse(text) == ("me/m", revision, None, "model")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub, with `me/m` at the revision `v2`. Gives each file's bytes sent."""
    (folder := tmp_path / "m").mkdir()
    small.save_quantized(folder, "fp8")
    sent = {}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file, self.body = folder / self.path.rpartition("/")[2], b""
            status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40}
            if self.path.endswith("hf_quant_config.json"):
                # As a mirror answers.
                headers = {}
            elif "/gated/" in self.path:
                status, headers = 401, {"X-Error-Code": "GatedRepo"}
            elif "/busy/" in self.path:
                status, headers = 429, {}
            elif self.path.startswith("/me/m/resolve/v2/") and file.exists():
                first, last = map(int, re.findall(r"\d+", self.headers["Range"] or "0-99999999"))
                self.body = file.read_bytes()[first : last + 1]
                status, headers = 200, {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40}
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(self.body)}).items():
                self.send_header(key, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)
            sent[self.path.rpartition("/")[2]] = len(self.body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        # The client waits before it tries again.
        monkeypatch.setattr("time.sleep", lambda _: None)
        yield sent
        server.shutdown()


def test_only_the_config_and_the_headers_are_fetched(hub, tmp_path):
    said = planned("me/m@v2")
    assert said.weight_bytes == planned(tmp_path / "m").weight_bytes
    assert 0 < hub["model.safetensors"] < 0.2 * said.weight_bytes
    assert "serve me/m --revision v2 " in said.launch
    assert "revision='v2'" in planned("me/m@v2", "eager").launch


@pytest.mark.parametrize(
    ("name", "message"), [("me/gated", "Accept its terms"), ("me/busy", "rate limit")]
)
def test_the_hubs_refusals_say_what_to_do(hub, name, message):
    with pytest.raises(tl.FormatError, match=message):
        planned(name)


@pytest.mark.download
def test_a_real_repository_has_the_size_of_its_parameters():
    try:
        huggingface_hub.hf_hub_download("openai-community/gpt2", "config.json")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    assert planned("openai-community/gpt2", "eager").weight_bytes == 4 * 124_439_808
