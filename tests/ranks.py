"""What each rank does in the tests of `pytorch.shard`. Run as: ranks.py RANK RANKS FOLDER JOB..."""

import json
import os
import random
import sys
from functools import partial
from pathlib import Path

import odd_modules
import torch
import torch.distributed as dist
import transformers
from torch.utils._pytree import tree_leaves

import tensorlogic as tl
from tensorlogic import pytorch

TEXT = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 85,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
GROUPED = TEXT | {"hidden_size": 80, "num_attention_heads": 10, "num_key_value_heads": 5}
MODELS = {
    "llama": GROUPED,
    "gpt2": TEXT | {"n_inner": 85},
    "gpt_neox": TEXT,
    "phi3": GROUPED,
    "olmo2": GROUPED,
    "t5": {
        "vocab_size": 101,
        "d_model": 48,
        "d_ff": 85,
        "d_kv": 8,
        "num_heads": 5,
        "num_layers": 2,
    },
    "bert": TEXT,
    "vit": TEXT | {"image_size": 16, "patch_size": 8},
    "gemma": TEXT | {"num_key_value_heads": 1, "head_dim": 8},
    "mixtral": GROUPED | {"intermediate_size": 96, "num_local_experts": 4},
}


class Counting(torch.nn.Module):
    """It changes a buffer, and has a size that depends on the data."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 90), torch.nn.Linear(90, 16)
        self.register_buffer("seen", torch.zeros(3, 90))

    def forward(self, x):
        self.seen += self.up(x)
        y = self.down(self.seen.relu())
        return {"y": y, "positive": y[y > 0].sum(), "x": x}


def example(kind):
    torch.manual_seed(0)
    if kind == "counting":
        return Counting(), {"x": torch.randn(3, 16)}
    config = transformers.AutoConfig.for_model(kind, **MODELS.get(kind, TEXT), use_cache=False)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind != "bert"
    auto = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    model = auto.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(2, 3, 16, 16)}
    names = ["input_ids", "decoder_input_ids"][: 1 + config.is_encoder_decoder]
    return model, {name: torch.randint(1, 101, (2, 3)) for name in names}


def devices(ranks, how):
    """`even` devices wait for their memory. A number seeds odd ones, with odd links."""
    card = {"type": "gpu", "memory": "1 GiB", "flops": 1e9, "bandwidth": 1e6, "launch": 0}
    link = {"between": ["gpu", "gpu"], "bandwidth": 1e9, "latency": "1 us"}
    cards = [card] * ranks
    if how == "far":
        link["latency"] = "100 s"
    elif how == "idle":
        cards = [card | {"launch": "100 s"}, *cards[1:]]
    elif how != "even":
        rng = random.Random(int(how))
        scale = 10 ** rng.uniform(-3, 0)
        cards = [
            card | {"flops": 1e9 * scale * rng.uniform(1, 2), "bandwidth": 1e6 * rng.uniform(1, 2)}
            for _ in cards
        ]
        link |= {"latency": "0 us", "bandwidth": 10 ** rng.uniform(6, 9)}
    return {"device": cards, "link": [link]}


def outcome(kind, how, ranks):
    if kind == "odd":
        shard = partial(pytorch.shard, devices=devices(ranks, "even"))
        return {"answered": sum(odd_modules.compare(seed, shard) for seed in range(int(how)))}
    model, inputs = example("gpt2" if how == "other" and dist.get_rank() else kind)
    hardware = devices(ranks + (how == "more"), "even" if how in ("more", "line", "other") else how)
    if how == "line":
        # Two machines of two, neither of which holds the model.
        nbytes = sum(parameter.nbytes for parameter in model.parameters())
        hardware["device"] = [card | {"memory": int(0.4 * nbytes)} for card in hardware["device"]]
        near = [hardware["link"][0] | {"between": [f"gpu:{i}", f"gpu:{i + 1}"]} for i in (0, 2)]
        hardware["link"] = [*near, hardware["link"][0] | {"latency": "10 ms"}]
    try:
        part = pytorch.shard(model, (), inputs, devices=hardware)
    except tl.TensorLogicError as error:
        return {"error": str(error)}
    errors = []
    for _ in range(2):
        got, right = part(**inputs), model(**inputs)
        assert type(got) is type(right)
        pairs = zip(tree_leaves(got), tree_leaves(right), strict=True)
        errors += [((a - b).abs().max() / b.abs().max()).item() for a, b in pairs]
    held, whole = (sum(p.nbytes for p in module.parameters()) for module in (part, model))
    return {
        "worst": max(errors),
        "held": held / whole,
        "bytes": held + sum(buffer.nbytes for buffer in part.buffers()),
        "planned": int(part.plan._native.usage().resident_bytes[dist.get_rank()]),
        "kinds": sorted({collective.kind for collective in part.plan.collectives()}),
        "groups": [len(stage.devices) for stage in part.plan.stages()],
    }


if __name__ == "__main__":
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    outcomes = {job: outcome(*job.split(":"), ranks) for job in sys.argv[4:]}
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
