"""Seeded modules that a trace easily gets wrong, and inputs for them other than the example."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import tensorlogic as tl

WIDTH = 8


def shifted(module, h, _batch):
    view = h[:, : WIDTH // 2]
    view.mul_(module.first(h)[:, : WIDTH // 2])
    return h


def counted(module, h, _batch):
    module.calls.add_(1)
    return h * module.calls


def changes_input(_module, h, batch):
    batch["b"].add_(1)
    return h + batch["a"]


STEPS = {
    "linear": lambda m, h, _: m.first(h).tanh(),
    "tied": lambda m, h, _: m.tied(h),
    "transposed": lambda m, h, _: m.transposed(h),
    "difference": lambda _, h, batch: h + batch["a"] - 2 * batch["b"],
    "nested": lambda _, h, batch: h * batch["more"][0] + batch["more"][1]["c"],
    "first value": lambda _, h, batch: h - next(v for v in batch.values() if torch.is_tensor(v)),
    "windows": lambda m, h, _: m.first(h).t().relu().as_strided(h.shape, (WIDTH - 1, 1)) * 1,
    "offset": lambda m, h, _: m.first(h)[1:].as_strided(h.shape, (3, 2), WIDTH + 2) * 1,
    "input windows": lambda _, h, batch: h + batch["a"].as_strided(h.shape, (1, 2)),
    "complex": lambda _, h, __: (
        h + torch.view_as_complex(h.reshape(WIDTH, -1, 2).contiguous()).abs().sum()
    ),
    "branch": lambda _, h, __: torch.cond(
        h.sum() > 0, torch.sin, lambda x: x + torch.ones(WIDTH), [h.contiguous()]
    ),
    "dropout": lambda _, h, __: F.dropout(h, 0.5),
    "attention": lambda _, h, __: F.scaled_dot_product_attention(*[h[None, None]] * 3)[0, 0],
    "shifted": shifted,
    "counted": counted,
    "changes input": changes_input,
}
# Each of these may rightly be refused, for some inputs or by `shard`.
REFUSABLE = {"first value", "windows", "offset", "input windows", "dropout", "changes input"}


class Odd(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.first, self.tied, self.transposed = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.tied.weight = self.first.weight
        self.transposed.weight = nn.Parameter(self.first.weight.t())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, batch, scale=1):
        h = self.first(x) * scale
        for name in self.steps:
            h = STEPS[name](self, h, batch)
        return {"h": h, "rest": (h.sum(0), None)}


def random_call(rng):
    """Tensors may be given twice or transposed, and keys and arguments come in any order."""
    pool = [torch.randn(WIDTH, WIDTH) for _ in range(rng.choice([1, 3, 20]))]

    def tensor():
        return rng.choice(pool).t() if rng.random() < 0.1 else rng.choice(pool)

    def shuffled(**items):
        return dict(rng.sample([*items.items()], len(items)))

    batch = shuffled(a=tensor(), b=tensor(), more=(tensor(), shuffled(c=tensor(), d=None)))
    named = {"x": tensor(), "batch": batch, "scale": 2}
    count = rng.randrange(4)
    return tuple(named.values())[:count], shuffled(**dict([*named.items()][count:]))


def compare(seed, cut):
    """How many of four calls the result of `cut` answered. Each answer must be the model's own."""
    rng, answered = random.Random(seed), 0
    torch.manual_seed(seed)
    model = Odd(rng.sample(sorted(STEPS), 3)).eval()
    may_refuse = not REFUSABLE.isdisjoint(model.steps)
    try:
        part = cut(copy.deepcopy(model), *random_call(rng))
    except tl.GraphError:
        assert may_refuse, model.steps
        return 0
    for _ in range(4):
        call = random_call(rng)
        own = copy.deepcopy(call)
        with torch.no_grad():
            try:
                torch.manual_seed(seed)
                got = part(*call[0], **call[1])
            except tl.GraphError:
                assert may_refuse, model.steps
                continue
            torch.manual_seed(seed)
            expected = model(*own[0], **own[1])
        for a, b in zip(tree_leaves((got, call)), tree_leaves((expected, own)), strict=True):
            torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-4, msg=f"{seed}: {model.steps}")
        answered += 1
    return answered
