"""`local`, beside a stand-in for NVIDIA's library and for a container's control groups."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
import pytest

import tensorlogic as tl
from tensorlogic.devices import host

MIB, GIB = 2**20, 2**30


@dataclass
class Card:
    name: str
    free_mib: int | None = 14_000
    uuid: str = "GPU-0"
    mig: bool = False
    # Cards with the same number are joined by NVLink.
    island: int | None = None
    generation: int = 4
    lanes: int = 16
    ours_mib: int = 0
    capability: tuple = (8, 9)
    cores: int = 5_000


def supported(value):
    if value is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


def p2p_status(a, b, capability):
    assert capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    return (
        pynvml.NVML_P2P_STATUS_OK if a.island == b.island else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED
    )


@pytest.fixture
def machine(monkeypatch):
    """Gives the hardware that `local` finds among these cards, given in the order of the bus."""
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)

    def find(*cards, **environment):
        answers = {
            "Count": lambda: len(cards),
            "HandleByIndex": lambda index: cards[index],
            "Name": lambda card: card.name,
            "UUID": lambda card: card.uuid,
            "MemoryInfo": lambda card: SimpleNamespace(free=supported(card.free_mib) * MIB),
            "MigMode": lambda card: supported([1, 1] if card.mig else None),
            "ComputeRunningProcesses": lambda card: [
                SimpleNamespace(pid=os.getpid(), usedGpuMemory=card.ours_mib * MIB)
            ],
            "MaxPcieLinkGeneration": lambda card: card.generation,
            "CurrPcieLinkWidth": lambda card: card.lanes,
            "NvLinkState": lambda card, link: supported(
                None if card.island is None or link > 11 else 1
            ),
            "P2PStatus": p2p_status,
            "CudaComputeCapability": lambda card: card.capability,
            "NumGpuCores": lambda card: card.cores,
            "MaxClockInfo": lambda _, clock: {
                pynvml.NVML_CLOCK_SM: 2_000,
                pynvml.NVML_CLOCK_MEM: 8_000,
            }[clock],
            "MemoryBusWidth": lambda _: 256,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
        for name in ("nvmlInit", "nvmlShutdown"):
            monkeypatch.setattr(pynvml, name, lambda: None)
        for name, value in environment.items():
            monkeypatch.setenv(f"CUDA_{name.upper()}", value)
        return tl.Cluster("local")._hardware

    return find


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("Tesla T4", "T4"),
        ("NVIDIA A10", "A10"),
        ("NVIDIA A10G", "A10G"),
        ("Tesla V100-SXM2-32GB", "V100-32GB"),
        ("Tesla V100-PCIE-32GB", "V100-PCIe-32GB"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA A100 80GB PCIe", "A100-PCIe-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA GeForce RTX 3090 Ti", "RTX3090Ti"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX4090-Laptop"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX6000Ada"),
    ],
)
def test_a_card_is_told_from_its_variants(machine, name, preset):
    assert [spec.preset for spec in machine(Card(name)).devices] == [preset, "cpu"]


@pytest.mark.parametrize(
    ("visible", "free"),
    [("2,3", [3, 4]), ("3, 0", [4, 1]), ("GPU-b", [2]), ("", []), ("1,7,2", [2]), ("0,-1,1", [1])],
)
def test_only_visible_cards_count_and_are_numbered_as_cuda_does(machine, visible, free):
    cards = [
        Card("Tesla T4", 1024 * (at + 1), f"GPU-{letter}123") for at, letter in enumerate("abcd")
    ]
    found = machine(*cards, visible_devices=visible).devices[:-1]
    assert [(spec.id, spec.memory_bytes // GIB) for spec in found] == list(enumerate(free))


def test_cards_that_differ_are_numbered_only_in_the_order_of_the_bus(machine):
    cards = Card("Tesla T4"), Card("NVIDIA L40S", uuid="GPU-1")
    for ordered in (cards, cards[::-1]):
        with pytest.raises(tl.PlacementError, match="PCI_BUS_ID"):
            machine(*ordered)
    assert machine(*cards, device_order="PCI_BUS_ID").devices[0].preset == "T4"


def test_a_card_with_no_preset_is_estimated_and_the_summary_says_so(machine):
    with pytest.warns(RuntimeWarning, match="has no preset"):
        hardware = machine(Card("NVIDIA GeForce RTX 4080 Laptop GPU"))
    card = hardware.devices[0]
    assert (card.flops["float32"], card.bandwidth, card.memory_bytes) == (
        20e12,
        512e9,
        14_000 * MIB,
    )
    g = tl.Graph()
    g.output(g.einsum("ij,jk->ik", g.input("a", (999, 999)), g.weight("b", (999, 999))))
    plan = tl.plan(g, tl.Cluster._of(hardware))
    assert plan.time_source == "inferred"
    assert "no preset for gpu:0" in plan.summary()


@pytest.mark.filterwarnings("ignore:.*has no preset")
def test_the_tensor_cores_of_a_card_with_no_preset_are_those_of_its_generation(machine):
    """An H800 has the cores of an H100, whose data sheet gives 989 TFLOP/s at about this clock."""
    card = machine(Card("NVIDIA H800", capability=(9, 0), cores=16_896)).devices[0]
    assert card.flops["float16"] == pytest.approx(989e12, rel=0.05)


@pytest.mark.filterwarnings("error")
def test_a_hidden_card_is_not_spoken_of(machine):
    assert (
        len(
            machine(
                Card("Tesla T4"), Card("Unheard of", uuid="GPU-1"), visible_devices="GPU-0"
            ).devices
        )
        == 2
    )


def test_plans_get_what_other_processes_leave_free(machine):
    card = machine(Card("Tesla T4", free_mib=3_000, ours_mib=2_000)).devices[0]
    assert card.capacity_bytes == 5_000 * MIB - GIB
    assert machine(Card("Tesla T4", free_mib=10)).devices[0].capacity_bytes == 0


def test_nvlink_counts_only_where_it_is_up(machine):
    islands = [0, 0, 1, None]
    cards = [
        Card("NVIDIA A100-SXM4-80GB", uuid=f"GPU-{at}", island=i) for at, i in enumerate(islands)
    ]
    cards[3].lanes = 4
    joined, apart, narrow = (machine(*cards).link(0, other) for other in (1, 2, 3))
    assert 150e9 < joined.rate < 300e9
    assert 16e9 < apart.rate < 32e9
    assert narrow.rate == pytest.approx(apart.rate / 4)
    assert (joined.shared, apart.shared) == (None, 0)


@pytest.mark.parametrize(
    ("card", "why"),
    [(Card("Tesla T4", mig=True), "MIG"), (Card("Tesla T4", free_mib=None), "shares the host's")],
)
def test_a_card_that_cannot_be_used_is_left_out_with_the_reason(machine, card, why):
    with pytest.warns(RuntimeWarning, match=f"gpu:0 .* is left out: .*{why}"):
        found = machine(card, Card("Tesla T4", uuid="GPU-1")).devices
    assert [spec.name for spec in found] == ["gpu:1", "cpu:0"]
    with pytest.raises(tl.PlacementError, match=f"cannot describe.*{why}"):
        machine(card)


def test_a_broken_driver_is_not_taken_for_a_machine_with_no_cards(machine, monkeypatch):
    def fail():
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    code = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    assert tl.Cluster("local").devices == (tl.Device.cpu(),)
    code = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    with pytest.raises(tl.PlacementError, match="driver fails"):
        tl.Cluster("local")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/jobs/one",
            {
                "jobs/memory.max": GIB,
                "jobs/one/memory.max": "max",
                "jobs/one/cpu.max": "50000 100000",
            },
        ),
        (
            "3:memory:/\n2:cpu:/",
            {
                "memory/memory.limit_in_bytes": GIB,
                "cpu/cpu.cfs_quota_us": 100,
                "cpu/cpu.cfs_period_us": 100,
            },
        ),
    ],
)
def test_a_containers_limits_hold(machine, monkeypatch, tmp_path, membership, files):
    for name, value in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    [cpu] = machine().devices
    assert (cpu.memory_bytes, cpu.flops["float32"]) == (GIB, 0.05e12)


@pytest.mark.parametrize(
    ("name", "preset", "capability"),
    [
        ("NVIDIA H20", "H20", (9, 0)),
        ("NVIDIA H200 NVL", "H200-NVL", (9, 0)),
        ("NVIDIA GH200 480GB", "GH200", (9, 0)),
        ("NVIDIA B300 SXM6 AC", "B300", (10, 3)),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTXPRO6000", (12, 0)),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX4070TiSuper", (8, 9)),
        ("NVIDIA GeForce RTX 3070", "RTX3070", (8, 6)),
    ],
)
def test_a_card_has_its_presets_capability(machine, name, preset, capability):
    card = machine(Card(name)).devices[0]
    assert (card.preset, card.capability) == (preset, capability)


def test_a_card_with_no_preset_has_the_drivers_capability(machine):
    with pytest.warns(RuntimeWarning, match="no preset"):
        assert machine(Card("NVIDIA Orin X", capability=(8, 7))).devices[0].capability == (8, 7)


def test_other_makers_gpus_are_not_taken_for_a_bare_processor(machine, monkeypatch, tmp_path):
    monkeypatch.setattr("tensorlogic.devices.local.AMD_DRIVER", tmp_path)
    with pytest.raises(tl.PlacementError, match=r"cannot describe.*AMD"):
        machine()
    assert machine(Card("Tesla T4")).devices[0].preset == "T4"
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    with pytest.raises(tl.PlacementError, match=r"cannot describe.*Apple"):
        machine()
    assert machine(visible_devices="").devices[0].type == "cpu"
