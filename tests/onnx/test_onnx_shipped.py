"""Models as they are shipped: merged decoders, quantized units, half precision and the hub."""

import hashlib
import http.server
import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnx_models as models
import onnxruntime
import pytest

import tensorlogic as tl

pytestmark = pytest.mark.filterwarnings("ignore:Runs on")

MERGED = """
g (float[4,64] x, bool[1] cached) => (float[4,64] y) {
    y = If(cached) <
        then_branch = yes () => (float[4,64] b) { a = MatMul(x, u)  b = MatMul(a, v) },
        else_branch = no () => (float[4,64] b) { b = MatMul(x, w) }
    >
}"""
X = np.ones((4, 64), "float32")


def merged():
    return models.parse(
        MERGED, {n: np.eye(64, dtype="f") * k for n, k in zip("uvw", (2, 3, 5), strict=True)}
    )


@pytest.mark.parametrize(("cached", "nodes", "answer"), [(True, 2, 6), (False, 1, 5)])
def test_a_fixed_input_opens_an_if(cached, nodes, answer, cli):
    onnx.save(merged(), "m.onnx")
    np.savez("in.npz", x=X)
    graph = tl.load("m.onnx", values={"cached": cached})
    assert (graph.num_nodes, graph.weight_bytes) == (nodes, nodes * 64 * 64 * 4)
    value = ["--value", f"cached={str(cached).lower()}"]
    cli("profile", "m.onnx", *value, "--inputs", "in.npz", "--device", "core", "-o", "p.json")
    cli("analyze", "m.onnx", *value, "--profile", "p.json")
    options = ["--devices", "2xcore", "--strategy", "round-robin", "--profile", "p.json"]
    cli("plan", "m.onnx", *value, *options, "-o", "plan.json")
    cli("split", "m.onnx", "--plan", "plan.json", "-o", "stages", "--inputs", "in.npz")
    with tl.Pipeline.load("stages") as pipeline:
        for batch in ({"x": X}, {"x": X, "cached": np.array([cached])}):
            assert (pipeline.run(batch)["y"] == answer).all()
        for run in (pipeline.run, lambda batch: next(pipeline.map([batch]))):
            with pytest.raises(tl.GraphError, match="cached"):
                run({"x": X, "cached": np.array([not cached])})


@pytest.mark.parametrize("values", [{"cache": True}, {"cached": "yes"}, {"cached": 0.5}, {"u": 1}])
def test_a_bad_value_is_refused_with_the_inputs_that_could_be_fixed(values):
    with pytest.raises(tl.GraphError, match=r"could be fixed: .*cached \(bool\)"):
        tl.load(merged(), values=values)


@pytest.mark.parametrize("devices", ["2xcore", "3xcore", "5xcore"])
@pytest.mark.parametrize("strategy", ["throughput", "min-transfer", "round-robin"])
def test_a_quantized_unit_is_never_cut(devices, strategy):
    units = (
        f"d{i} = DequantizeLinear(q{i}, s, z)  v{i} = DequantizeLinear(w, s, z)  "
        f"m{i} = MatMul(d{i}, v{i})  q{i + 1} = QuantizeLinear(m{i}, s, z)"
        for i in range(3)
    )
    weights = {"w": np.ones((512, 512), "int8"), "s": np.array(0.1, "f"), "z": np.array(0, "int8")}
    model = models.parse(
        f"g (int8[256,512] q0) => (int8[256,512] q3) {{ {' '.join(units)} }}", weights
    )
    plan = tl.plan(tl.load(model), devices, strategy)
    assert np.ptp(plan.assignment.reshape(3, 4)[:, [0, 2, 3]], axis=1).tolist() == [0, 0, 0]
    assert len(plan.devices()) > 1


@pytest.mark.parametrize("replicate", [False, True])
@pytest.mark.parametrize("strategy", ["throughput", "latency", "min-transfer", "cost-based"])
def test_the_bound_also_covers_plans_that_cut_a_quantized_unit(strategy, replicate):
    text = """g (int8[4096,4096] q) => (int8[4096,4096] y, float[4096,4096] e) {
        a = DequantizeLinear(q, s, z)  b = Softmax(a)  y = QuantizeLinear(b, s, z)
        e = Cast<to = 1>(q)
    }"""
    graph = tl.load(models.parse(text, {"s": np.array(0.1, "f"), "z": np.array(0, "int8")}))
    card = {"type": "gpu", "count": 2, "memory": "8 GiB", "flops": 1e9, "bandwidth": 1e12}
    devices = {"device": [card], "link": [{"between": ["gpu", "gpu"], "bandwidth": 1e12}]}
    replicate = replicate and strategy == "throughput"
    plan = tl.plan(graph, devices, strategy, imbalance=None, replicate=replicate)
    values = [
        tl.evaluate(graph, devices, assignment, objective=plan.objective).value
        for assignment in itertools.combinations_with_replacement([0, 1], 4)
    ]
    assert plan.lower_bound <= min(values)
    assert plan.stopped != "proved" or plan.value <= min(values)


def test_stages_keep_the_integer_kernels_of_the_whole_model(tmp_path):
    def kernels(path):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "o.onnx"), 3
        onnxruntime.InferenceSession(path, options)
        return [n.op_type for n in onnx.load(tmp_path / "o.onnx").graph.node if "Mat" in n.op_type]

    steps = (
        f"q{i} = QuantizeLinear(h{i}, s, z)  d{i} = DequantizeLinear(q{i}, s, z)  "
        + f"v{i} = DequantizeLinear(w{i}, s, zero)  h{i + 1} = MatMul(d{i}, v{i})" * (i < 2)
        for i in range(3)
    )
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.integers(-2, 3, (512, 512), "int8") for i in range(2)}
    weights |= {"s": np.array(0.05, "f"), "z": np.array(-9, "int8"), "zero": np.array(0, "int8")}
    text = f"g (float[256,512] h0) => (float[256,512] d2) {{ {' '.join(steps)} }}"
    onnx.save(models.parse(text, weights), path := tmp_path / "m.onnx")
    batch = {"h0": rng.normal(size=(256, 512)).astype("f")}
    plan = tl.plan(tl.load(path), "2xcore", "throughput")
    assert tl.split(path, plan, tmp_path / "s", inputs=batch).verified == ["d2"]
    assert [kernels(tmp_path / f"s/stage{i}.onnx") for i in range(2)] == [
        [k] for k in kernels(path)
    ]


def test_a_branch_may_reuse_the_name_of_another_node(tmp_path):
    model = models.parse(models.BRANCH)
    model.graph.node[1].attribute[0].g.node[0].name = model.graph.node[0].name
    plan = tl.plan(tl.load(model, values={"c": True}), "core")
    assert tl.split(model, plan, tmp_path / "s", inputs={"x": np.ones((4, 8), "f")}).verified


def test_an_if_that_is_left_closed_is_pointed_out():
    assert "unless --value" in " ".join(tl.plan(tl.load(merged()), "2xcore").summary().split())


def halves(width):
    text = f"""g (float16[8,{width}] x) => (float16[8,{width}] y) {{
        a = MatMul(x, u)  b = MatMul(a, v)  c = Tanh(b)  d = Tanh(c)  y = Tanh(d) }}"""
    rng = np.random.default_rng(0)
    return models.parse(
        text, {n: (rng.normal(size=(width, width)) / 50).astype("f2") for n in "uv"}
    )


def test_a_processor_holds_half_precision_weights_in_full():
    graph = tl.load(halves(4096))
    on_core, on_card = (tl.plan(graph, device).peak_bytes[0] for device in ("core", "T4"))
    assert [on_core, on_card] == pytest.approx([128 * 2**20, 64 * 2**20], rel=0.1)


def test_a_profile_follows_the_casts_that_the_runtime_adds_and_measures_memory(tmp_path):
    model = halves(2048)
    tl.profile(model, {"x": np.ones((8, 2048), "f2")}, device="core").save(tmp_path / "p.json")
    graph = tl.load(model, profile=tmp_path / "p.json")
    times = tl.analyze_timing(graph, device="core").cost
    # The products do 4,096 times the arithmetic of the rest.
    assert times[:2].min() > times[2:].sum()
    plan = tl.plan(graph, "core")
    assert 32 * 2**20 <= plan.peak_bytes[0] < 96 * 2**20
    plan.save(tmp_path / "plan.json")
    again = tl.Plan.load(tmp_path / "plan.json", tl.load(model))
    assert again.peak_bytes.tolist() == plan.peak_bytes.tolist()


def save_with_data(path):
    model = merged()
    onnx.save(model, path, save_as_external_data=True, location="m.onnx_data")


@pytest.mark.parametrize("blobs", ["models--me--m/blobs", "blobs/ab"])
def test_a_model_in_the_hubs_cache_profiles_and_splits(tmp_path, blobs):
    snapshot, blobs = tmp_path / "models--me--m/snapshots/abc/onnx", tmp_path / blobs
    snapshot.mkdir(parents=True), blobs.mkdir(parents=True)
    save_with_data(path := snapshot / "m.onnx")
    for at, file in enumerate(sorted(snapshot.iterdir())):
        file.symlink_to(os.path.relpath(file.rename(blobs / str(at)), snapshot))
    batch = {"x": X, "cached": np.array([True])}
    graph = tl.load(path, profile=tl.profile(path, batch, device="core"))
    assert tl.split(path, tl.plan(graph, "core"), tmp_path / "s", inputs=batch).verified == ["y"]

    data = snapshot / "m.onnx_data"
    outside = data.resolve().rename(tmp_path / "private")
    data.unlink(), data.symlink_to(outside)
    with pytest.raises(tl.FormatError, match="links outside"):
        tl.split(path, tl.plan(graph, "core"), tmp_path / "s")


@pytest.fixture
def hub(tmp_path):
    """Runs a program against a stand-in for the hub. Gives its output, and the files fetched."""
    save_with_data(tmp_path / "m.onnx")
    fetched = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = tmp_path / self.path.rpartition("/")[2]
            is_there = self.path.startswith("/me/m/resolve/") and file.exists()
            self.body = file.read_bytes() if is_there else b""
            self.send_response(200 if is_there else 401)
            found = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(self.body).hexdigest()}
            headers = found if is_there else {"X-Error-Code": "GatedRepo"}
            for key, value in (headers | {"Content-Length": len(self.body)}).items():
                self.send_header(key, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)
            fetched.extend([self.path.rpartition("/")[2]] * bool(self.body))

        def log_message(self, *_):
            pass

    def run(*arguments):
        fetched.clear()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        own |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf/hub")}
        command = [sys.executable, "-m", "tensorlogic", *arguments]
        done = subprocess.run(command, env=os.environ | own, cwd=tmp_path, capture_output=True)
        return done.returncode, done.stderr.decode(), [*fetched]

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


def test_external_data_is_fetched_only_when_it_is_needed(hub):
    address = "hf://models/me/m@dev%2Fonnx/onnx/m.onnx"
    assert hub("plan", address, "--devices", "core", "-o", "plan.json")[::2] == (0, ["m.onnx"])
    assert hub("split", address, "--plan", "plan.json", "-o", "s")[::2] == (0, ["m.onnx_data"])
    status, message, _ = hub("analyze", "hf://me/gated/m.onnx")
    assert (status, "is gated" in message) == (2, True)
