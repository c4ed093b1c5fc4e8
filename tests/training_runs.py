"""Real training steps of tiny models on the CPU, and the memory that they hold.

It shares nothing with the planner. `torchrun training_runs.py FOLDER` runs launch scripts.
"""

import os
import sys
import time
import weakref
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TEXT = {"vocab_size": 1024, "hidden_size": 128, "num_hidden_layers": 5, "num_attention_heads": 4}
GATED = TEXT | {"intermediate_size": 352, "num_key_value_heads": 2, "pad_token_id": 0}
PAIRED = {"vocab_size": 1024, "d_model": 128, "decoder_start_token_id": 0}
MODELS = {
    "llama": ("CausalLM", GATED),
    "qwen3": ("CausalLM", GATED | {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma2": ("CausalLM", GATED | {"head_dim": 32, "sliding_window": 32, "num_hidden_layers": 6}),
    "mixtral": ("CausalLM", GATED | {"num_local_experts": 4}),
    "gpt2": ("CausalLM", TEXT | {"bos_token_id": 0, "eos_token_id": 0}),
    "bert": ("MaskedLM", TEXT | {"intermediate_size": 512}),
    "t5": ("Seq2SeqLM", PAIRED | {"d_kv": 32, "d_ff": 256, "num_layers": 4, "num_heads": 4}),
    "vit": (
        "ImageClassification",
        TEXT | {"intermediate_size": 512, "image_size": 64, "patch_size": 8},
    ),
}
OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adamw-foreach": partial(torch.optim.AdamW, foreach=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adafactor": torch.optim.Adafactor,
}


def build(name, dtype="float32", **changes):
    torch.manual_seed(0)
    head, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **fields | changes, use_cache=False)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config, dtype=dtype)
    model.config.architectures = [type(model).__name__]
    return model.train()


def batch_for(name, samples, length, padded=False):
    generator = torch.Generator().manual_seed(0)
    if name == "vit":
        images = torch.randn(samples, 3, 64, 64, generator=generator)
        return {"pixel_values": images, "labels": torch.arange(samples) % 2}
    ids = torch.randint(1, 1000, (samples, length), generator=generator)
    mask = torch.ones_like(ids)
    mask[0, -3:] = int(not padded)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def train(model, compute_loss, accumulation=1, optimizer="adamw", autocast=None):
    """Two steps, as the first makes the optimizer's state."""
    stepper = OPTIMIZERS[optimizer]([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for _ in range(2):
        for _ in range(accumulation):
            with torch.autocast("cpu", torch.bfloat16, enabled=bool(autocast)):
                loss = compute_loss() / accumulation
            loss.backward()
            del loss
        stepper.step()
        stepper.zero_grad()


class Peak(TorchDispatchMode):
    """Of all live storages. FSDP frees one by resizing it, so sizes are read again each time."""

    def __init__(self, model, *others):
        super().__init__()
        self.storages, self.nbytes = weakref.WeakSet(), 0
        states = [getattr(module, "quant_state", None) for module in model.modules()]
        states += [state.state2 for state in states if state]
        scales = [vars(state) for state in states if state]
        self.see([*model.parameters(), *model.buffers(), scales, others])

    def see(self, value):
        for tensor in filter(torch.is_tensor, tree_leaves(value)):
            local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
            if not local.is_meta:
                self.storages.add(local.untyped_storage())
        self.nbytes = max(self.nbytes, sum(own.nbytes() for own in self.storages))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d":
            # gloo's thread needs the interpreter to let go of a finished collective's buffers.
            time.sleep(0.01)
        if not (func.is_view or torch._guards.active_fake_mode()):
            self.see(result)
        return result


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gradients_of(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def with_trainer(model, arguments, batch):
    """Two steps on the whole batch. Returns the first step's gradients, and the Trainer."""
    gradients = {}

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 0:
                with torch.utils._python_dispatch._disable_current_modes():
                    gradients.update(gradients_of(model))

    samples = [dict(zip(batch, own, strict=True)) for own in zip(*batch.values(), strict=True)]
    arguments.max_steps, arguments.max_grad_norm, arguments.disable_tqdm = 2, 0, True
    arguments.save_strategy = "no"
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Watch()])
    trainer.train()
    return gradients, trainer


def one_rank(folder):
    """Runs each launch script in the folder, with Trainer and in a plain loop."""
    rank, found = int(os.environ["RANK"]), {}
    sys.setswitchinterval(1e-5)
    for script in sorted(folder.glob("*.py")):
        scope = {}
        exec(script.read_text(), scope)
        model, recipe, arguments = scope["model"], scope["recipe"], scope["arguments"]
        initial = {name: whole(p) for name, p in model.named_parameters() if p.requires_grad}
        batch = batch_for("llama", 2 * recipe.micro_batch * recipe.accumulation, 64)
        arguments.output_dir = str(folder / f"{script.stem}-output")
        with Peak(model) as by_trainer:
            gradients, trainer = with_trainer(model, arguments, batch)
        trainer.save_model()
        final = {name: whole(p) for name, p in model.named_parameters() if p.requires_grad}

        exec(script.read_text(), scope)
        model, own = scope["model"], {name: part[rank::2].clone() for name, part in batch.items()}
        (model(**own).loss).backward()
        in_loop = gradients_of(model)
        exec(script.read_text(), scope)
        model, own = scope["model"], batch_for("llama", recipe.micro_batch, 64)
        with Peak(model, own) as by_loop:
            train(model, lambda m=model, b=own: m(**b).loss, recipe.accumulation)
        found[script.stem] = {
            "peaks": [by_trainer.nbytes, by_loop.nbytes],
            "gradients": gradients,
            "in_loop": in_loop,
            "initial": initial,
            "final": final,
        }
    torch.save(found, folder / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    one_rank(Path(sys.argv[1]))
