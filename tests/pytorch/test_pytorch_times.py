"""What PyTorch's kernels cost on a card, and the tools that set that beside real runs."""

import subprocess
import sys
from pathlib import Path

import pytest

import tensorlogic as tl

torch = pytest.importorskip("torch")
pytorch = pytest.importorskip("tensorlogic.pytorch")


class Attend(torch.nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, q):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=self.causal)


@pytest.mark.parametrize(("causal", "pairs"), [(False, 64 * 64), (True, 64 * 65 // 2)])
def test_attention_counts_the_pairs_that_its_mask_leaves(causal, pairs):
    q = torch.empty(1, 8, 64, 32, device="meta")
    assert pytorch.from_module(Attend(causal), (q,)).flops == 4 * 8 * 32 * pairs


def test_a_mask_that_only_the_trace_builds_is_known_to_be_causal():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=64, num_attention_heads=2, num_hidden_layers=1
    )
    with torch.device("meta"):
        model = transformers.LlamaModel(config).eval()
    graph = pytorch.from_module(model, (torch.zeros(1, 8192, dtype=torch.long, device="meta"),))
    assert graph.flops == pytest.approx(4 * 64 * 8192**2 / 2, rel=0.1)


@pytest.mark.parametrize(
    ("preset", "peak", "uses_tf32"), [("A100-40GB", 19.5e12, True), ("V100", 15.7e12, False)]
)
def test_convolutions_but_not_products_use_tf32_where_a_card_has_it(preset, peak, uses_tf32):
    def rate(module, *shape):
        graph = pytorch.from_module(module, (torch.empty(shape, device="meta"),))
        return 1e9 * graph.flops / tl.plan(graph, preset).latency_ns

    assert (rate(torch.nn.Conv2d(512, 512, 3, device="meta"), 64, 512, 32, 32) > peak) == uses_tf32
    assert rate(torch.nn.Linear(4096, 4096, device="meta"), 4096, 4096) < peak


def test_a_card_is_calibrated_as_shares_of_its_rates(monkeypatch):
    """The processor stands in for the card, and a fixed time for the clock."""
    from tensorlogic.onnx.profiling import calibration, torch_probes

    monkeypatch.setattr(torch_probes, "seconds", lambda _call: 1e-3)
    hardware = tl.Cluster("2xT4")._hardware
    card = calibration._card(hardware.devices[0], "cpu", lambda _: None)
    expected = {
        "wide": 2e3 * 768**3 / 8.1e12,
        "narrow": 2e3 * 768**3 / 65e12,
        "bandwidth": 3e3 * 2**26 / 320e9,
    }
    assert {key: card.constants[key] for key in expected} == pytest.approx(expected, rel=0.01)
    link = calibration._link(hardware.link(0, 1), "cpu", "cpu")
    assert (link.latency_ns, link.rate, link.shared) == (
        10**6,
        pytest.approx(2**26 * 1e3, rel=0.01),
        0,
    )


def test_validation_runs_on_the_processor_and_finds_the_memory_right():
    script = Path(__file__).parents[2] / "benches/validate.py"
    table = subprocess.check_output([sys.executable, script, "--devices", "2xcore"], text=True)
    rows = [line.split(" | ") for line in table.splitlines()[2:]]
    assert len(rows) == 12 + 2 * sum(row[1].startswith("2 stages") for row in rows) > 12
    memory = [float(row[-1].strip(" |")) for row in rows if row[1] == "Eager memory"]
    assert memory == pytest.approx([1, 1, 1], abs=0.3)
