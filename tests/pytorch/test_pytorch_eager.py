"""Eager memory and state, beside what real passes do."""

import pytest

import tensorlogic as tl

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from storages import Storages  # noqa: E402
from torch.distributed.pipelining import pipeline  # noqa: E402

from tensorlogic import pytorch  # noqa: E402

SMALL = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 4}


def real_peak(model, *args):
    with torch.no_grad(), Storages() as real:
        model(*args)
    return real.peak


def activations(plan):
    graph = plan.graph
    return plan.peak_bytes.sum() - graph.weight_bytes - sum(t.nbytes for t in graph.inputs)


def hub_model(kind, layers=2):
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, use_cache=False, pad_token_id=0, **SMALL
    )
    return transformers.AutoModel.from_config(config).eval()


class Forgetful(torch.nn.Module):
    def forward(self, x):
        a = x + 1
        b = a + 1
        c = b + 1
        if not torch.compiler.is_exporting():
            self.cached = c
        return c + 1


def test_a_tensor_lives_as_long_as_python_holds_it(tmp_path):
    model = Forgetful()
    graph = pytorch.from_module(model, (torch.ones(1000),))
    graph.save(tmp_path / "graph.json")
    plans = [
        tl.plan(tl.load(tmp_path / "graph.json"), "T4"),
        tl.plan(graph, "T4", runtime="compiled"),
    ]
    assert [(plan.runtime, activations(plan)) for plan in plans] == [
        ("eager", 16_000),
        ("compiled", 8_000),
    ]
    assert plans[0].arenas()[0].arena_bytes == 12_000
    assert not hasattr(model, "cached")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "bloom"])
def test_activations_are_those_of_a_real_pass_with_or_without_weights(kind):
    model, ids = hub_model(kind), torch.randint(1, 99, (2, 64))
    real = real_peak(model, ids)
    for device in ("cpu", "meta"):
        plan = tl.plan(pytorch.from_module(model.to(device), (ids.to(device),)), "T4")
        assert 0.99 * real <= activations(plan) <= 1.05 * real


def test_a_mask_that_only_the_trace_builds_takes_no_memory_and_is_not_sent():
    length = 2**15
    with torch.device("meta"):
        graph = pytorch.from_module(hub_model("llama"), (torch.ones(1, length, dtype=torch.long),))
    later = [int(i > graph.num_nodes // 2) for i in range(graph.num_nodes)]
    plan = tl.evaluate(graph, "2xT4", later)
    assert max(plan.transfer_bytes, *plan.peak_bytes) < length**2 / 8


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "bloom"])
def test_a_model_that_needs_its_values_is_not_taken_to_need_less_memory(kind):
    def look(_module, _args, hidden):
        if not torch.compiler.is_exporting():
            assert not hidden.isnan().any()

    model, ids = hub_model(kind), torch.randint(1, 99, (2, 64))
    model.get_input_embeddings().register_forward_hook(look)
    real, plan = real_peak(model, ids), tl.plan(pytorch.from_module(model, (ids,)), "T4")
    assert real <= activations(plan) <= 4 * real


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.key = torch.nn.Linear(16, 16, bias=False)
        self.register_buffer("cache", torch.zeros(64, 16))

    def forward(self, x, at):
        self.cache.index_copy_(0, at, self.key(x))
        self.cache.mul_(2)
        return x @ self.cache.T


def test_state_takes_time_to_write_has_one_home_and_reaches_its_readers():
    with torch.no_grad():
        graph = pytorch.from_module(Step(), (torch.ones(4, 16), torch.arange(4)))
    names = [graph.node(i).operator for i in range(graph.num_nodes)]
    assert (graph.weight_bytes, graph.tensor("cache").kind) == (4 * 16 * (16 + 64), "weight")

    def sent(*elsewhere):
        plan = tl.evaluate(graph, "2xT4", [int(name in elsewhere) for name in names])
        write = names.index("index_copy")
        assert plan.finish_ns[write] > plan.start_ns[write]
        assert plan.device_of("cache") == plan.device_of(write)
        return sorted((t.tensor.nbytes, t.destination.id) for t in plan.transfers())

    assert sent("matmul") == [(256, 1), (4096, 1)]
    # What is written elsewhere comes home, even with no reader there.
    assert sent("mul", "numpy_T", "matmul") == [(256, 1), (4096, 0), (4096, 1)]


def test_stage_modules_run_in_the_planned_order_and_memory():
    class Wide(torch.nn.Module):
        def forward(self, x):
            wide = [x.repeat(64, 1) for _ in range(4)]
            return torch.stack([w.sum() for w in wide])

    x = torch.ones(1, 256)
    devices = {"device": [{"type": "cpu", "memory": 200_000, "flops": 1e9, "bandwidth": 1e9}]}
    with pytest.raises(tl.DoesNotFitError):
        pytorch.split(Wide(), (x,), devices=devices)
    staged = pytorch.split(Wide(), (x,), devices="core")
    assert real_peak(staged, x) == activations(staged.plan)


def test_what_crosses_a_cut_is_contiguous():
    model, ids = hub_model("bert", layers=4), torch.ones(2, 64, dtype=torch.long)
    spec = pytorch.split_spec(model, (ids,), devices="2xcore")
    staged = pytorch.split(model, (ids,), devices="2xcore")
    assert len(spec.devices) == len(staged.stages) == len(staged.plan.stages()) == 2
    with torch.no_grad():
        sent = [
            *pipeline(model, (ids,), split_spec=spec).get_stage_module(0)(ids),
            *staged.stages[0](ids),
        ]
    assert all(tensor.is_contiguous() for tensor in sent)
