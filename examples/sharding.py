"""Tensor parallelism for a small Llama, with no plan written by hand.

    torchrun --standalone --nproc-per-node 3 examples/sharding.py

With a card for each rank it uses those. Otherwise the ranks are processes on the CPU, and the plan
is for slow devices with a fast link, on which even this model is worth sharding.
"""

import os

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from tensorlogic import pytorch

ranks = int(os.environ["WORLD_SIZE"])
has_cards = torch.cuda.device_count() == ranks
if has_cards:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if has_cards else "gloo")
slow = {
    "device": [
        {
            "type": "gpu",
            "count": ranks,
            "flops": "1 GFLOP/s",
            "bandwidth": "0.1 GB/s",
            "memory": "1 GiB",
        }
    ],
    "link": [{"between": ["gpu", "gpu"], "bandwidth": "10 GB/s", "latency": "10 us"}],
}

# Every rank must start from the same weights.
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=1000,
    hidden_size=256,
    intermediate_size=688,
    num_hidden_layers=2,
    num_attention_heads=8,
    use_cache=False,
)
model, tokens = LlamaForCausalLM(config).eval(), torch.randint(1000, (1, 4))

part = pytorch.shard(model, (tokens,), devices="local" if has_cards else slow)
error = (part(tokens).logits.cpu() - model(tokens).logits).abs().max()
held, whole = (sum(p.numel() for p in module.parameters()) for module in (part, model))
if dist.get_rank() == 0:
    print(part.plan.summary())
    print(f"\nRank 0 holds {held / whole:.0%} of the weights. The largest error is {error:.1e}.")
dist.destroy_process_group()
