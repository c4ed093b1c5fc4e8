"""Presets, what kernels attain of their rates, links, and saved clusters."""

import json
import math

import pytest
from click.testing import CliRunner

import tensorlogic as tl
from tensorlogic.cli import main
from tensorlogic.devices import presets

GIB = 2**30


def product(rows=1000, width=1000, dtype="float32"):
    g = tl.Graph()
    x, w = g.input("x", (rows, width), dtype), g.weight("w", (width, width), dtype)
    g.output(g.einsum("bi,ij->bj", x, w))
    return g


def on(g, **device):
    return tl.plan(g, {"device": [device]})


def holding(nbytes):
    g = tl.Graph()
    g.task(cost=1, resident_bytes=int(nbytes))
    return g


@pytest.mark.parametrize(
    ("preset", "offered_gib"), [("T4", 14.56), ("L4", 22.05), ("A10G", 22.06), ("H100", 79.2)]
)
def test_a_preset_lets_a_plan_use_no_more_than_cuda_offers(preset, offered_gib):
    assert not tl.evaluate(holding(offered_gib * GIB), preset, [0]).fits
    assert tl.evaluate(holding((offered_gib - 1.2) * GIB), preset, [0]).fits


@pytest.mark.parametrize("preset", presets.ALL, ids=lambda preset: preset.name)
def test_every_preset_has_a_source_and_stays_near_its_peak(preset):
    assert preset.sources or {"memory", "tflops", "bandwidth"} <= set(preset.assumed)
    plan = tl.plan(product(8192, 8192), preset.name)
    assert 0.25 < 2 * 8192**3 / plan.latency_ns / 1e3 / preset.tflops["float32"] <= 1.1
    assert plan.time_source in ("fitted", "inferred")


def test_a_v100_outruns_an_l4_whose_peak_is_twice_its_own():
    l4, v100 = (tl.plan(product(8192, 4096), card).latency_ns for card in ("L4", "V100"))
    assert 1.2 < l4 / v100 < 2


def test_rates_that_a_user_wrote_are_taken_as_written_beside_a_preset():
    plan = on(product(), preset="T4", flops="8.1 TFLOP/s", bandwidth="320 GB/s", launch=0)
    assert plan.latency_ns == math.ceil(2e9 / 8.1e3)
    assert (plan.time_source, plan.time_error) == ("given", 0)
    assert on(product(), preset="T4", flops="1 TFLOP/s", launch=0).latency_ns == 2_000_000
    # A vector times a matrix moves 4,008,000 bytes.
    assert on(product(1), preset="T4", bandwidth="1 GB/s", launch=0).latency_ns == 4_008_000


@pytest.mark.parametrize(
    ("efficiency", "expected_ns"),
    [
        ({"wide": 0.5}, 4_000_000),
        ({"narrow": 0.5}, 2_000_000),
        ({"fill": 500_000}, 3_000_000),
        ({"bandwidth": 0.25}, 6_000_000),
        ({"overlap": 1}, 2_500_000),
    ],
)
def test_each_constant_of_an_efficiency(efficiency, expected_ns):
    # 2 GFLOP take 2 ms, and 12 MB take 1.5 ms.
    rates = {"type": "gpu", "memory": "1 GB", "flops": "1 TFLOP/s", "bandwidth": "8 GB/s"}
    assert on(product(), **rates, efficiency=efficiency).latency_ns == expected_ns


@pytest.mark.parametrize(
    ("efficiency", "message"),
    [
        ({"wdie": 1}, "Did you mean 'wide'"),
        ({"wide": 80}, "write 0.8"),
        ({"wide": "80%"}, "unquoted"),
        ({"wide": 0}, "from 0.0001"),
        (0.8, "a table"),
    ],
)
def test_a_bad_efficiency_is_explained(efficiency, message):
    with pytest.raises(tl.FormatError, match=message):
        on(product(), preset="T4", efficiency=efficiency)


def test_a_time_says_where_it_comes_from(tmp_path):
    # Only float32 kernels were measured on a T4, and nothing on an H200.
    fitted, half = (tl.plan(product(dtype=dtype), "T4") for dtype in ("float32", "float16"))
    sources = [plan.time_source for plan in (fitted, half, tl.plan(product(), "H200"))]
    assert sources == ["fitted", "inferred", "inferred"]
    assert 0 < fitted.time_error < half.time_error
    fitted.save(tmp_path / "plan.json")
    fitted.write_report(tmp_path / "plan.html")
    stored = json.loads((tmp_path / "plan.json").read_text())
    assert (stored["time_source"], stored["time_error"]) == ("fitted", fitted.time_error)
    for words in (fitted.summary(), (tmp_path / "plan.html").read_text()):
        assert f"of such devices. Expect an error of about {fitted.time_error:.0%}" in " ".join(
            words.split()
        )


def test_machines_are_joined_by_a_slower_network():
    cluster, g = (
        tl.Cluster("2x8xH100"),
        tl.Graph.from_edges([0], [1], cost=[0, 0], nbytes=[10**9, 0]),
    )
    gb_per_s = [
        1e9 / tl.evaluate(g, cluster, ends).latency_ns for ends in ([0, 7], [8, 15], [7, 8])
    ]
    # Measured: 345 GB/s within a machine, and 34 between two.
    assert gb_per_s == pytest.approx([345, 345, 34], rel=0.15)
    assert len(cluster.devices) == 16


@pytest.mark.parametrize(("bus", "expected_ns"), [({}, 1_000), ({"bus": 0}, 2_000)])
def test_links_on_one_bus_take_turns(bus, expected_ns):
    g = tl.Graph.from_edges([0, 1], [2, 3], cost=[0] * 4, nbytes=[1000, 1000, 0, 0])
    link = {"between": ["gpu", "gpu"], "bandwidth": "1 GB/s"} | bus
    cluster = {"device": [{"preset": "T4", "count": 4, "dispatch": 0}], "link": [link]}
    assert tl.evaluate(g, cluster, [0, 1, 2, 3], runtime="compiled").latency_ns == expected_ns


@pytest.mark.parametrize(
    ("devices", "measured_ms"), [("2xL40S", 26.7), ("8xL40S", 649.5), ("4xA100-80GB", 3.716)]
)
def test_an_all_reduce_takes_about_as_long_as_nccl_does(devices, measured_ms):
    cluster = tl.Cluster(devices)
    time_ns = cluster._native.collective_ns("all_reduce", len(cluster.devices), 2**29)
    assert time_ns / 1e6 == pytest.approx(measured_ms, rel=0.3)


@pytest.mark.parametrize(
    ("spec", "right"),
    [
        ("A100:8", "8xA100-40GB"),
        ("H200:8", "8xH200"),
        ("L40S:4", "4xL40S"),
        ("A100,A100", "2xA100-80GB"),
        ("8 x a100", "A100-80GB"),
        ("H100x8", "8xH100"),
        ("4091", "1024 devices"),
        ("2x4090", "RTX4090"),
    ],
)
def test_a_near_miss_for_a_preset_is_refused_with_its_spelling(spec, right):
    with pytest.raises(tl.TensorLogicError, match=right):
        tl.Cluster(spec)


@pytest.mark.parametrize("spec", ["H100-80GB", "NVIDIA H100", "h100 sxm"])
def test_other_names_of_a_card_are_understood(spec):
    assert tl.Cluster(spec) == tl.Cluster("H100")


@pytest.mark.parametrize("devices", ["h200:0,h200:1", "h200:0", ["h200", "h200"]])
def test_a_card_is_never_a_bare_device(devices):
    with pytest.raises(tl.PlacementError, match=r"unlimited memory.*'(2x)?H200'"):
        tl.Cluster(devices)


def test_an_mi300x_holds_nearly_192_gib():
    graph = tl.Graph()
    graph.task(resident_bytes=190 * 2**30)
    assert tl.plan(graph, "MI300X").fits


@pytest.mark.parametrize("spec", ["T4", "2x2xH100+L4+cpu", "3xcore", "local"])
def test_a_saved_cluster_reads_back_the_same(tmp_path, spec):
    cluster = tl.Cluster(spec)
    cluster.save(tmp_path / "devices.toml")
    assert tl.Cluster(tmp_path / "devices.toml") == cluster


def test_bare_devices_cannot_be_saved(tmp_path):
    with pytest.raises(tl.FormatError, match="bare"):
        tl.Cluster(2).save(tmp_path / "devices.toml")
    assert not list(tmp_path.iterdir())


def test_calibrating_saves_a_file_that_plans_use(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorlogic.onnx.profiling.stopwatch._SECONDS", 0)
    path = str(tmp_path / "devices.toml")
    result = CliRunner().invoke(main, ["calibrate", "--devices", "2xcore", "-o", path])
    assert result.exit_code == 0, result.output
    plan = tl.plan(product(), path)
    assert (plan.time_source, len(plan.cluster.devices)) == ("fitted", 2)
    assert plan.cluster != tl.Cluster("2xcore")


def test_only_this_machine_can_be_calibrated():
    with pytest.raises(tl.PlacementError, match="Use 'local'"):
        tl.calibrate("2xT4")
