"""The models whose GPU times are published, rebuilt on the meta device with the same kernels."""

import timm
import torch
import transformers
import transformers.activations
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tensorlogic import pytorch

MATMULS = "addmm bmm conv2d linear matmul __matmul__ scaled_dot_product_attention"
AUTOCAST = dict.fromkeys(MATMULS.split(), torch.float16)
AUTOCAST |= dict.fromkeys(["group_norm", "layer_norm", "softmax"], torch.float32)


class ExplicitAutocast(TorchFunctionMode):
    """CUDA's autocast, which itself ignores meta tensors."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        dtype = AUTOCAST.get(getattr(func, "__name__", None))

        def cast(tensor):
            needs_cast = dtype not in (None, tensor.dtype) and tensor.is_floating_point()
            return tensor.to(dtype) if needs_cast else tensor

        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs or {}))
        return func(*args, **kwargs)


class MixedPrecision(nn.Sequential):
    def forward(self, images):
        with ExplicitAutocast():
            return super().forward(images)


class EagerLayer(nn.Module):
    """With a kernel for each operator that NeuSight timed. The subclasses have what differs."""

    FUSES_QKV = False

    def __init__(self, width, heads, ffn):
        super().__init__()
        self.heads, parts = heads, 1 if self.FUSES_QKV else 3
        self.projections = nn.ModuleList(nn.Linear(width, 3 * width // parts) for _ in range(parts))
        self.output, self.norms = (
            nn.Linear(width, width),
            nn.ModuleList(map(nn.LayerNorm, [width] * 2)),
        )
        self.expand, self.contract = nn.Linear(width, ffn), nn.Linear(ffn, width)

    def by_head(self, tensors):
        return [own.unflatten(-1, (self.heads, -1)).transpose(1, 2) for own in tensors]

    def qkv(self, hidden):
        return self.by_head([projection(hidden) for projection in self.projections])

    def attention(self, hidden, mask):
        query, key, value = self.qkv(hidden)
        mixed = self.masked(query @ key.transpose(2, 3), mask).softmax(-1) @ value
        return self.output(mixed.transpose(1, 2).contiguous().flatten(2))

    def mlp(self, hidden):
        return self.contract(self.activation(self.expand(hidden)))

    def forward(self, hidden, mask):
        hidden = hidden + self.attention(self.norms[0](hidden), mask)
        return hidden + self.mlp(self.norms[1](hidden))


class BertLayer(EagerLayer):
    activation = staticmethod(nn.functional.gelu)

    def masked(self, scores, mask):
        return scores / 8 + mask

    def forward(self, hidden, mask):
        hidden = self.norms[0](hidden + self.attention(hidden, mask))
        return self.norms[1](hidden + self.mlp(hidden))


class GPT2Layer(EagerLayer):
    FUSES_QKV = True
    activation = staticmethod(transformers.activations.NewGELUActivation().forward)

    def qkv(self, hidden):
        return self.by_head(self.projections[0](hidden).chunk(3, -1))

    def masked(self, scores, mask):
        return torch.where(mask, scores / 8, -1e30)


class OPTLayer(EagerLayer):
    activation = staticmethod(torch.relu)

    def qkv(self, hidden):
        query, key, value = (projection(hidden) for projection in self.projections)
        return [own.contiguous() for own in self.by_head([query / 8, key, value])]

    def masked(self, scores, mask):
        return (scores + mask).clamp(min=-1e30)


class EagerTransformer(nn.Module):
    def __init__(self, sizes, depth, batch, length):
        super().__init__()
        layer, mask = {
            "bert": (BertLayer, torch.empty(batch, 1, 1, length)),
            "gpt2": (GPT2Layer, torch.empty(1, 1, length, length, dtype=torch.bool)),
            "opt": (OPTLayer, torch.empty(batch, 1, length, length)),
        }[sizes["style"]]
        width, self.pools = sizes["width"], layer is BertLayer
        self.tokens, self.mask = nn.Embedding(sizes["vocab"], width), nn.Buffer(mask)
        self.positions, self.norm = nn.Parameter(torch.empty(length, width)), nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            layer(width, sizes["heads"], sizes["ffn"]) for _ in range(depth)
        )
        self.head = nn.Linear(width, width if self.pools else sizes["vocab"], bias=False)

    def forward(self, ids):
        hidden = self.tokens(ids) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask)
        hidden = self.norm(hidden)
        return self.head(hidden[:, 0] if self.pools else hidden)


def traced(run, sizes, depth):
    batch, side = int(run["batch"]), int(run["size"])
    with torch.device("meta"):
        example = torch.empty(batch, 3, side, side)
        if "style" in sizes:
            model = EagerTransformer(sizes, depth, batch, side)
            example = torch.zeros(batch, side, dtype=torch.long)
        elif "class" in sizes:
            kind, fields = getattr(transformers, sizes["class"]), dict(sizes["config"])
            if depth:
                fields |= {"num_hidden_layers": depth, "attn_implementation": sizes["attention"]}
            model = kind(kind.config_class(**fields))
        else:
            model = timm.create_model(run["model"])
    if run["layout"] == "nhwc":
        model, example = (own.to(memory_format=torch.channels_last) for own in (model, example))
    prepare = {"fp32": nn.Module.float, "fp16": nn.Module.half, "amp16": MixedPrecision}
    return pytorch.from_module(prepare[run["precision"]](model).eval(), example)


def graphs(run, models):
    """Each with its weight in the model's time. Equal layers are extrapolated from one and two."""
    sizes = models.get(run["model"], {})
    if not (layers := sizes.get("layers")):
        return [(1, traced(run, sizes, None))]
    return [(2 - layers, traced(run, sizes, 1)), (layers - 1, traced(run, sizes, 2))]
