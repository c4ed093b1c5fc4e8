import re
from pathlib import Path

import pytest

import tensorlogic as tl

CLEAN = """\
[[device]]
type = "gpu"
count = 3
memory = "24 GB"
flops = "83 TFLOP/s"
bandwidth = "1500 GB/s"

[[link]]
between = ["gpu", "gpu"]
bandwidth = "12.5 GB/s"
latency = "10 us"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "mes cartes é.toml"
        path.write_bytes(text.encode(encoding))
        return tl.Cluster(str(path))

    return read


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ("2xT4+cpu+A100-80GB", "gpu:0 gpu:1 cpu:0 gpu:2"),
        (" 2 X rtx 4090 ", "gpu:0 gpu:1"),
        ("2xcore", "cpu:0 cpu:1"),
        ("CPU:0, cuda:1", "cpu:0 gpu:1"),
        (["npu:3", tl.Device.gpu()], "npu:3 gpu:0"),
        (2, "gpu:0 gpu:1"),
        (Path(__file__).parents[2] / "examples/devices.toml", "gpu:0 gpu:1 cpu:0"),
    ],
)
def test_the_ways_to_name_devices(spec, names):
    assert " ".join(map(str, tl.Cluster(spec).devices)) == names


def test_this_machine_has_a_cpu():
    assert tl.Cluster("local").devices[-1] == tl.Device.cpu()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("[[device]]", "\ufeff[[device]]"),
        ("24 GB", "24GB"),
        ("24 GB", "24 gb"),
        ("24 GB", "23437500 KiB"),
        ('"24 GB"', "24_000_000_000"),
        ("1500 GB/s", "1.5e3 GB/s"),
        ("12.5 GB/s", "100 Gb/s"),
        ("12.5 GB/s", "100 Gbps"),
        ("TFLOP/s", "TFLOPS"),
        ("10 us", "10 µs"),
        ("10 us", "0.01ms"),
        ("gpu", "GPU"),
        ("gpu", "cuda"),
    ],
)
def test_a_file_as_people_type_it_reads_like_a_clean_one(read, old, new):
    assert read(CLEAN.replace(old, new)) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("24 GB", "1,5 GB", "memory = '1,5 GB' is ambiguous"),
        ("24 GB", "24 Gb", "bits or bytes"),
        ("24 GB", "24 GHz", "unknown unit"),
        ("24 GB", "nan", "memory"),
        ("24 GB", "-1 GB", "memory"),
        ("10 us", "10", "latency"),
        ("12.5 GB/s", "0 GB/s", "bandwidth"),
        ("memory", "memroy", "Did you mean 'memory'"),
        ('flops = "83 TFLOP/s"', "", "'flops' is missing"),
        ("count = 3", "count = 1000000000", "1024 devices"),
        ("[[device]]", "[device]", "double brackets"),
        ('"24 GB"', "24 GB", "not valid TOML"),
        ('["gpu", "gpu"]', '["gpu", "tpu"]', "no tpu"),
        ('["gpu", "gpu"]', '["gpu:0", "gpu"]', "No link joins gpu:1 and gpu:2"),
        (CLEAN, "", "empty"),
    ],
)
def test_a_bad_file_names_the_key_and_the_cause(read, old, new, message):
    with pytest.raises(tl.FormatError, match=re.escape(message)):
        read(CLEAN.replace(old, new))


def test_another_encoding_is_named(read):
    with pytest.raises(tl.FormatError, match="UTF-8"):
        read(CLEAN, "utf-16")


def test_an_unknown_preset_suggests_a_known_one():
    with pytest.raises(tl.FormatError, match="A100-40GB"):
        tl.Cluster("2xA100")


def test_the_most_specific_link_wins(read):
    cluster = read(CLEAN + '[[link]]\nbetween = ["gpu:1", "gpu:0"]\nbandwidth = "100 GB/s"')
    g = tl.Graph.from_edges([0], [1], cost=[0, 0], nbytes=[10**6, 0])
    assert [tl.evaluate(g, cluster, [0, to]).latency_ns for to in (1, 2)] == [10_000, 90_000]


def test_headroom_is_not_available(read):
    cluster = read(CLEAN.replace("count", 'headroom = "1 GB"\ncount'))
    graphs = [tl.Graph.from_edges([], [], nbytes=[23 * 10**9 + extra]) for extra in (0, 1)]
    assert [tl.evaluate(g, cluster, [0]).fits for g in graphs] == [True, False]


@pytest.mark.parametrize("spec", ["2xT4,cpu", "cpu, 2 x T4", "A100-40GB,cpu"])
def test_presets_joined_by_commas_are_told_to_use_plus(spec):
    with pytest.raises(tl.PlacementError, match="Join presets with"):
        tl.Cluster(spec)


@pytest.mark.parametrize("stray", [None, True, 1])
def test_a_stray_value_in_a_list_does_not_become_a_device(stray):
    with pytest.raises(tl.PlacementError, match="is not a device"):
        tl.Cluster(["gpu:0", stray])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("4090", "RTX4090"), (4090, "RTX4090"), ("2x3080", "RTX3080"), ("4060 Ti", "RTX4060Ti-16GB")],
)
def test_a_cards_number_points_to_its_preset(typed, meant):
    with pytest.raises(tl.FormatError, match=f"Write {meant}"):
        tl.Cluster(typed)


@pytest.mark.parametrize(("written", "read"), [("8.9", (8, 9)), (12.0, (12, 0)), (9, (9, 0))])
def test_capability_and_machine_survive_a_device_file(tmp_path, written, read):
    card = {"preset": "T4", "capability": written}
    cluster = tl.Cluster({"device": [card, card | {"machine": 1}]})
    cluster.save(tmp_path / "devices.toml")
    assert tl.Cluster(tmp_path / "devices.toml") == cluster
    assert cluster._hardware.devices[1].capability == read


@pytest.mark.parametrize("written", ["sm_89", 89, "8,9", True])
def test_a_capability_in_another_form_is_refused(written):
    with pytest.raises(tl.FormatError, match=r'such as "8\.9"'):
        tl.Cluster({"device": [{"preset": "T4", "capability": written}]})
