"""`split` and `shard` give the model's own outputs on other inputs than the example, or refuse."""

import itertools
import os
import pickle
import random
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import tensorlogic as tl

torch = pytest.importorskip("torch")

import odd_modules  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

from tensorlogic import pytorch  # noqa: E402
from tensorlogic.pytorch.sharding import part  # noqa: E402

X, Y = torch.tensor([5.0, 6.0]), torch.tensor([1.0, 3.0])


def module(forward, **attributes):
    model = type("Model", (nn.Module,), {"forward": forward})().eval()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(params=[pytorch.split, pytorch.shard])
def cut(request, one_rank):
    return lambda model, *args, **kwargs: request.param(model, args, kwargs, devices="core")


def test_odd_modules_give_their_own_outputs_across_every_cut():
    def split(model, args, kwargs):
        return pytorch.split(model, args, kwargs, devices="3xcore", strategy="round-robin")

    seeds = range(30)
    assert sum(odd_modules.compare(seed, split) for seed in seeds) > 2 * len(seeds)


def test_one_tensor_may_be_the_example_for_several_inputs(cut):
    model = module(lambda m, x, y, z: x - y + z * m.w, w=nn.Parameter(torch.ones(2)))
    assert cut(model, X, X, model.w)(X, Y, 2 * Y).tolist() == [6, 9]


def test_keys_may_come_in_any_order_unless_the_model_goes_by_it(cut):
    by_key = cut(module(lambda _, batch: batch["x"] - batch["y"]), {"x": X, "y": Y})
    assert by_key({"y": Y, "x": X}).tolist() == [4, 3]
    with pytest.raises(tl.GraphError, match=r"batch\['z'\]"):
        by_key({"x": X, "z": Y})
    by_order = cut(module(lambda _, **named: torch.sub(*named.values())), x=X, y=Y)
    assert by_order(x=Y, y=X).tolist() == [-4, -3]
    with pytest.raises(tl.GraphError, match="order"):
        by_order(y=Y, x=X)


def test_a_numpy_scalar_is_part_of_the_trace(cut):
    scaled = cut(module(lambda _, x, k: x * k), X, np.float64(2))
    assert scaled(Y, np.float64(2)).tolist() == [2, 6]
    with pytest.raises(tl.ShapeError, match="split for k"):
        scaled(Y, np.float64(5))


@pytest.mark.parametrize(
    ("example", "other"), [([X], (X,)), ([X, Y], {0: X, 1: Y}), ({}, {"a": []}), ([[]], [()])]
)
def test_other_containers_than_the_examples_are_refused(cut, example, other):
    traced = cut(module(lambda _, x, c: x + len(c)), X, example)
    assert torch.equal(traced(Y, example), Y + len(example))
    with pytest.raises(tl.GraphError, match="containers"):
        traced(Y, other)


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c.update(h=c["h"] + 1),
        lambda c: c["past"].append(c["h"] * 2),
        lambda c: c.pop("h"),
    ],
)
def test_a_model_that_changes_its_callers_container_is_refused(cut, change):
    model = module(lambda _, x, cache: [change(cache), x + 1][1])
    with pytest.raises(tl.GraphError, match="container that it is given"):
        cut(model, X, cache={"h": Y, "past": []})


def test_layerdrop_in_transformers_is_no_draw_in_eval_mode(cut):
    audio = pytest.importorskip("transformers.models.data2vec.modeling_data2vec_audio")
    config = audio.Data2VecAudioConfig(hidden_size=4, num_adapter_layers=1)
    model, x = audio.Data2VecAudioAdapter(config).eval(), torch.randn(1, 8, 4)
    torch.testing.assert_close(cut(model, x)(2 * x), model(2 * x))


def test_a_branch_on_any_first_key_is_seen(cut):
    model = module(lambda _, d: d["c"] * 2 if next(iter(d)) == "c" else d["a"] + d["b"])
    with pytest.raises(tl.GraphError, match="order"):
        cut(model, {"a": X, "b": Y, "c": X})({"c": X, "a": X, "b": Y})


def test_a_branch_on_identity_holds_for_calls_like_the_example(cut):
    model = module(lambda _, x, y: x * 2 if x is y else x - y)
    same, distinct = cut(model, X, X), cut(model, X, Y)
    assert same(Y, Y).tolist() == [2, 6]
    assert distinct(Y, X).tolist() == [-4, -3]
    for traced, call in (same, (X, Y)), (distinct, (Y, Y)):
        with pytest.raises(tl.GraphError, match="same tensor"):
            traced(*call)


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x.contiguous().add_(1) + x,
        lambda _, x: [x.reshape(-1).mul_(2), x + 1][1],
        lambda _, x: [h := x * 2, h.flatten().add_(1), h + 1][2],
        lambda _, x: x * x.stride(0),
        lambda _, x: x + 1 if x.is_contiguous() else x - 1,
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_other_strides_are_refused_where_they_matter(cut, forward, step):
    rows = torch.arange(6.0).reshape(2, 3)
    example, other = [rows, rows.t().contiguous().t()][::step]
    traced = cut(module(forward), example)
    assert torch.equal(traced(example.clone()), forward(None, example.clone()))
    with pytest.raises(tl.GraphError, match="strides"):
        traced(other)


@pytest.mark.parametrize(
    ("asks", "grad_enabled", "requires_grad"),
    [
        (lambda x: x.requires_grad, True, True),
        (lambda _: torch.is_grad_enabled(), False, False),
        (lambda x: x.requires_grad and torch.is_grad_enabled(), True, True),
    ],
)
def test_a_branch_on_gradients_holds_for_calls_like_the_example(
    cut, asks, grad_enabled, requires_grad
):
    model = module(lambda _, x: x + 1 if asks(x) else x - 1)
    traced = cut(model, X)
    assert torch.equal(traced(Y), model(Y))
    with torch.set_grad_enabled(grad_enabled), pytest.raises(tl.GraphError, match="grad mode"):
        traced(Y.clone().requires_grad_(requires_grad))


def test_strides_and_grad_mode_are_free_where_they_do_not_matter(cut):
    def forward(_, x):
        with torch.no_grad():
            scale = x.sum()
        return (x.contiguous().reshape(-1) * scale).relu_()

    traced = cut(module(forward), torch.ones(2, 2))
    with torch.no_grad():
        assert traced(torch.tensor([[1.0, 2], [3, 4]]).t()).tolist() == [10, 30, 20, 40]


def test_the_example_may_come_from_inference_mode(cut):
    model = module(lambda _, x: x + 1)
    with torch.inference_mode():
        x = X.clone()
        assert cut(model, x)(Y).tolist() == [2, 4]
    assert cut(model, x)(Y).tolist() == [2, 4]


def test_a_weight_is_not_its_tied_transpose(cut):
    model, x = odd_modules.Odd(["transposed", "tied"]).eval(), torch.randn(8, 8)
    torch.testing.assert_close(cut(model, x, {})(x, {}), model(x, {}))


def count(model, x):
    model.calls += 1
    return x * model.calls


def warm_up(model, x):
    model.calls += 1
    return x * (2 if model.calls > 5 else 1)


def first_call(model, x):
    is_first, model.calls = model.calls == 0, 1
    return x * 2 if is_first else x + 1


def count_in_array(model, x):
    model.array += 1
    return x * float(model.array[0])


def accumulate(model, x):
    model.total = model.total + x
    return model.total


def replace_buffer(model, x):
    old, model.kept = model.kept, model.kept + x
    return old


def reseed(_model, x):
    torch.manual_seed(12345)
    return x + torch.rand(2)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (count, "attribute 'calls'"),
        (warm_up, "attribute 'calls'"),
        (first_call, "attribute 'calls'"),
        (count_in_array, "attribute 'array'"),
        (lambda m, x: count(m.notes, x), "attribute 'notes'"),
        (lambda m, x: x * next(m.counter), "attribute 'counter'"),
        (lambda m, x: x + (m.numpy.random() < 1e-6), "attribute 'numpy'"),
        (accumulate, "attribute 'total'"),
        (replace_buffer, "buffer 'kept'"),
        (lambda _, x: x * random.random(), "random or NumPy"),
        (lambda _, x: x * np.random.rand(), "random or NumPy"),
        (lambda m, x: x * m.numpy.random(), "attribute 'numpy'"),
        (lambda _, x: x * 0 if random.random() < 1e-6 else x + 1, "random or NumPy"),
        (lambda _, x: x * 0 if np.random.randint(10**6) == 3 else x + 1, "random or NumPy"),
        (lambda _, x: x + np.random.default_rng().random(), "something else each time"),
        (reseed, "seeds PyTorch"),
        (lambda _, x: [torch.rand(2), x + torch.rand(2)][1], "does not use"),
        (lambda _, x: (x * 2)[:1].as_strided((2,), (1,)), "outside its operand"),
    ],
)
def test_what_a_trace_would_freeze_is_refused(cut, forward, message):
    model = module(forward, calls=0, total=torch.zeros(2), numpy=np.random.default_rng(0))
    model.notes, model.counter = SimpleNamespace(calls=0), itertools.count()
    model.array = np.zeros(1)
    model.register_buffer("kept", torch.zeros(2))
    with pytest.raises(tl.GraphError, match=message):
        cut(model, X)


def test_a_table_or_a_note_that_the_model_keeps_is_no_state(cut):
    def forward(model, x):
        if model.table is None:
            model.table = torch.arange(2.0)
        return x + model.table

    def noting(model, x):
        model.latest = x * 2
        return model.latest + 1

    assert cut(module(forward, table=None), X)(Y).tolist() == [1, 4]
    assert cut(module(noting), X)(Y).tolist() == [3, 7]


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda _, x: F.gumbel_softmax(x, hard=True),
        lambda _, x: F.rrelu(x, training=True),
        lambda _, x: torch.poisson(x.abs()),
        lambda _, x: torch.cond(x.sum() > 0, torch.rand_like, torch.sin, [x]),
    ],
)
def test_ranks_never_draw_their_own_random_numbers(one_rank, forward):
    with pytest.raises(tl.GraphError, match="random numbers"):
        pytorch.shard(module(forward), (torch.randn(1, 2, 4, 8),), devices="core")


def test_an_operator_whose_randomness_is_turned_off_may_be_sharded(one_rank):
    model = module(lambda m, x: F.rrelu(m.lstm(x)[0]), lstm=nn.LSTM(2, 2).eval())
    x = torch.randn(3, 2)
    torch.testing.assert_close(pytorch.shard(model, (x,), devices="core")(x), model(x))


def test_a_branch_makes_its_tensors_on_the_device_of_its_stage():
    def forward(_, x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.ones(2, device=x.device), torch.sin, [x])

    staged = pickle.loads(pickle.dumps(pytorch.split(module(forward), (X,), devices="core")))
    assert staged(Y).tolist() == [2, 4]
    branches = [*staged.to("meta").stages[0].children()]
    assert [branch(Y.to("meta"))[0].device.type for branch in branches] == ["meta"] * 2


@pytest.mark.parametrize(
    ("backends", "planned", "current", "expected"),
    [
        ("cuda:nccl", "gpu:3", 0, "cuda:3"),
        ("cuda:nccl", "gpu:5", 0, "cuda:1"),
        ("cpu:gloo,cuda:nccl", "gpu:1", 2, "cuda:2"),
        ("cpu:gloo,cuda:nccl", "cpu:1", 0, "cpu"),
        ("cpu:gloo,cuda:gloo", "gpu:1", 0, "cpu"),
    ],
)
def test_a_rank_takes_the_card_of_the_caller_or_the_plan(
    one_rank, monkeypatch, backends, planned, current, expected
):
    """With stand-ins for a machine of four cards."""
    monkeypatch.setattr(dist, "get_backend_config", lambda: backends)
    answers = {"is_available": True, "device_count": 4, "current_device": current}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert part._own_device(tl.Cluster([planned]).devices[0]) == torch.device(expected)


def test_ranks_agree_on_a_plan_with_their_own_card_current(one_rank, monkeypatch):
    current, seen = [], []

    @contextmanager
    def as_current(device):
        current.append(device)
        yield
        current.pop()

    def gather(traces, own):
        seen.extend(current)
        traces[:] = [own]

    monkeypatch.setattr(part, "_own_device", lambda _: torch.device("cuda", 3))
    monkeypatch.setattr(torch.cuda, "device", as_current)
    monkeypatch.setattr(dist, "all_gather_object", gather)
    pytorch.shard(module(lambda _, x: x + 1), (X,), devices="T4")
    assert seen == [torch.device("cuda", 3)]
