"""`launch` is run on the processor. The model must then hold the planned bytes, and generate."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytorch = pytest.importorskip("tensorlogic.pytorch")
small = pytest.importorskip("generating")
SHORT = {"prompt": 8, "generate": 4}
PROMPT = torch.arange(3, 11)[None]


def tokens_of(model):
    return model.generate(PROMPT, max_new_tokens=4, min_new_tokens=4, do_sample=False).tolist()


def bytes_held(model):
    """With bitsandbytes' scales as it loads them. Some processors then halve those of nf4."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [
        own.quant_state.absmax.float() for own in tensors if getattr(own, "quant_state", None)
    ]
    states = (getattr(module, "state", None) for module in model.modules())
    tensors += [own.SCB for own in states if getattr(own, "SCB", None) is not None]
    return sum(own.nbytes for own in tensors)


def launched(folder, **options):
    """The plan, and the model after it has generated, with its tokens."""
    said, names = pytorch.plan_generation(folder, **{"devices": "cpu"} | SHORT | options), {}
    exec(said.launch, names)
    tokens = tokens_of(names["model"])
    assert bytes_held(names["model"]) == pytest.approx(said.weight_bytes, rel=0.02)
    return said, names["model"], tokens


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "llava", "t5", "bart"])
def test_the_model_is_loaded_as_planned_and_gives_its_own_tokens(kind, tmp_path):
    model = small.vision_language_model() if kind == "llava" else small.real_model(kind)
    folder = tmp_path / 'it\'s a "model"'
    model.save_pretrained(folder)
    assert launched(folder)[2] == tokens_of(model)


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5"])
def test_bitsandbytes_holds_the_planned_bytes(kind, quantization, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = small.real_model(kind).bfloat16()
    model.save_pretrained(tmp_path)
    assert launched(tmp_path, quantization=quantization)[0].weight_bytes < bytes_held(model)


def test_a_bitsandbytes_checkpoint_stays_packed(tmp_path):
    pytest.importorskip("bitsandbytes")
    small.real_model("llama").bfloat16().save_pretrained(tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=config, device_map="cpu"
    ).save_pretrained(tmp_path / "packed")
    said, _, _ = launched(tmp_path / "packed")
    assert said.weight_bytes < 0.5 * launched(tmp_path / "plain")[0].weight_bytes


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
def test_a_checkpoint_that_transformers_unpacks_is_planned_unpacked(method, tmp_path):
    if method == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    stored = small.save_quantized(tmp_path, method)
    assert launched(tmp_path)[0].weight_bytes > 1.5 * stored


def test_a_checkpoint_that_turns_its_cache_off_has_it_turned_on(tmp_path):
    model = small.real_model("llama")
    model.config.use_cache = model.generation_config.use_cache = False
    model.save_pretrained(tmp_path)
    _, loaded, _ = launched(tmp_path)
    lengths = []
    loaded.model.embed_tokens.register_forward_hook(
        lambda _, ids, out: lengths.append(ids[0].numel())
    )
    tokens_of(loaded)
    assert lengths == [8, 1, 1, 1]


def test_an_fp8_cache_has_the_planned_bytes(tmp_path):
    small.real_model("llama").bfloat16().save_pretrained(tmp_path)
    said, model, _ = launched(tmp_path, cache_dtype="fp8")
    output = model.generate(
        PROMPT, max_new_tokens=5, min_new_tokens=5, return_dict_in_generate=True
    )
    assert small.held_by(output.past_key_values, set()) == pytest.approx(said.cache_bytes, rel=0.05)


RANK = """
import json, os
settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
tokens = model.generate(torch.arange(3, 11)[None], **settings)
own = [*model.parameters(), *model.buffers()]
own = [t.to_local() if hasattr(t, "to_local") else t for t in own]
with open(os.environ["RANK"] + ".json", "w") as file:
    json.dump([sum(t.nbytes for t in own), tokens.tolist()], file)
"""


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss"])
def test_two_ranks_hold_the_planned_slices_and_give_the_same_tokens(kind, tmp_path):
    model = small.real_model(kind)
    model.save_pretrained(tmp_path)
    card = {
        "type": "gpu",
        "count": 2,
        "flops": "1 GFLOP/s",
        "bandwidth": "0.1 GB/s",
        "memory": "1 GiB",
    }
    link = {"between": ["gpu", "gpu"], "bandwidth": "10 GB/s", "latency": "10 us"}
    said = pytorch.plan_generation(
        tmp_path, devices={"device": [card], "link": [link]}, shard=True, **SHORT
    )
    (tmp_path / "script.py").write_text(said.launch + RANK)
    words = shlex.split(re.search("torchrun (.*)", said.launch)[1])
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *loopback, *words]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=tmp_path, env=settings, check=True, timeout=600)
    for rank, planned in enumerate(said.memory):
        held, tokens = json.loads((tmp_path / f"{rank}.json").read_text())
        assert held == pytest.approx(planned["weights"], rel=0.02)
        assert held < 0.6 * said.weight_bytes
        assert tokens == tokens_of(model)


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"quantization": "int4"}, "AWQ or GPTQ"), ({"quantization": "nvfp4"}, "NVFP4 checkpoint")],
)
def test_what_transformers_cannot_make_names_the_checkpoint_to_use(options, advice):
    said = pytorch.plan_generation(small.config_of("llama"), devices="L4", **SHORT | options)
    assert said.launch is None
    assert advice in " ".join(said.summary().split())
