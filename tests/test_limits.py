"""Input past a limit is refused before anything is allocated for it."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx_models as models
import pytest

import tensorlogic as tl

CAPPED = """
import resource, psutil, numpy as np, tensorlogic as tl
from scipy import sparse
cap = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
g = tl.Graph()
try:
    {}
except (tl.TensorLogicError, OverflowError) as error:
    print(error)
"""
MANY_LINKS = """{
    "device": [{"preset": "T4", "count": 64}],
    "link": [
        {"between": [f"gpu:{a}", f"gpu:{b}"], "bandwidth": 1 + 64 * a + b}
        for a in range(64) for b in range(a)
    ],
}"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the address space")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("tl.Graph.from_edges([0], [4 * 10**9])", "past the limits"),
        ("tl.Graph.from_edges([], [], num_nodes=2**62)", "past the limits"),
        ("tl.Graph.from_edges(range(10**12), range(10**12))", "past the limit"),
        ("tl.Graph.from_edges([0], [1], cost=np.broadcast_to(1, 10**10))", "past the limit"),
        ("tl.load(sparse.coo_array((10**12, 10**12)), time_unit='s')", "past the limits"),
        ("tl.Cluster(f'gpu:{i}' for i in range(10**12))", "1024 devices"),
        ("tl.Cluster('1000x1xT4+' * 10**6 + 'cpu')", "1024 devices"),
        ("tl.Cluster('gpu,' * 10**7)", "1024 devices"),
        ("tl.Graph.from_edges([], [], num_nodes=9 * 10**7)", "more memory than there is"),
        ("tl.Cluster({'device': [{'preset': 'T4', 'count': 10**9}]})", "1024 devices"),
        ("tl.Cluster('1000000000xT4')", "1024 devices"),
        ("tl.Cluster(10**9)", "1024 devices"),
        ("tl.count_transfers(tl.Graph.from_edges([0], [1]), [0, 4 * 10**9])", "1024 devices"),
        ("g.input('x', [1] * 65)", "limit is 64"),
        ("g.input('x', [2**40] * 2)", "exceeds 2^63 - 1"),
        ("g.einsum(','.join('i' * 65), *[g.input('x', [2])] * 65)", "limit is 64"),
        ("[g.task(cost={f'gpu:{i}': 1}) for i in range(10**6)]", "at most 2048 devices"),
        ("g.add_dependency([g.task()] * 10**5, [g.task()] * 10**5)", "at most 1000000000 edges"),
        ("g.add_dependency([g.task()] * 10**5, [g.task()] * 9000)", "more memory than there is"),
        (
            "tl.plan(tl.Graph.from_edges([], [], num_nodes=4 * 10**6), 2)",
            "more memory than there is",
        ),
        (f"tl.plan(tl.Graph.from_edges([], [], num_nodes=10**5), {MANY_LINKS})", "2016 of link"),
    ],
    ids=lambda text: text[:50],
)
def test_the_refusal_needs_little_memory(call, message):
    program = [sys.executable, "-c", CAPPED.format(call)]
    done = subprocess.run(program, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert message in done.stdout


@pytest.mark.parametrize(("rows", "message"), [(10**15, "past the limit"), (10**9, "cut off")])
def test_the_headers_of_an_archive_are_read_before_its_arrays(tmp_path, rows, message):
    with zipfile.ZipFile(tmp_path / "g.npz", "w") as archive, archive.open("src.npy", "w") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": (rows,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(tl.FormatError, match=message):
        tl.load(tmp_path / "g.npz")


def nested_calls(depth, calls):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    text = f"g (float[2] x) => (float[2] y) {{ y = local.F{depth}(x) }}"
    text += f"{header} F0 (a) => (b) {{ b = Erf(a) }}"
    for level in range(depth):
        body = " ".join(f"v{i + 1} = local.F{level}(v{i})" for i in range(calls))
        text += f"{header} F{level + 1} (v0) => (v{calls}) {{ {body} }}"
    return models.parse(text)


@pytest.mark.parametrize(("depth", "calls", "message"), [(64, 1, "64 deep"), (40, 2, "1,000,000")])
def test_functions_are_counted_before_they_are_expanded(depth, calls, message):
    with pytest.raises(tl.FormatError, match=message):
        tl.load(nested_calls(depth, calls))
    assert tl.load(nested_calls(5, calls)).flops == calls**5 * tl.load(nested_calls(0, 1)).flops


@pytest.mark.parametrize(
    ("name", "start", "load"),
    [
        ("graph.json", '{"format": "tensorlogic-graph", "version": 1, "nodes": ', tl.load),
        ("profile.json", '{"shapes": ', tl.Profile.load),
        ("devices.toml", "device = ", tl.Cluster),
    ],
)
def test_deep_nesting_is_an_error_and_no_crash(name, start, load, tmp_path):
    (tmp_path / name).write_text(start + "[" * 10**6 + "]" * 10**6 + "}")
    with pytest.raises(tl.FormatError, match=name):
        load(tmp_path / name)
