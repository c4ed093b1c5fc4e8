import itertools
import json
import os
import signal

import msgspec
import numpy as np
import onnx_models as models
import onnxruntime
import pytest
from distributed import Client, LocalCluster

import tensorlogic as tl
from tensorlogic.devices import host
from tensorlogic.formats.stages import read_manifest
from tensorlogic.onnx.inference import sessions
from tensorlogic.onnx.serving import remote, threads
from tensorlogic.onnx.serving.threads import keep_on_devices

LOOKUP = """
g (int64[n] i) => (float[n] y, int64[n] j) { j = Abs(i)  v = Gather(table, j)  y = Neg(v) }"""


@pytest.fixture
def folder(tmp_path):
    model = models.parse(LOOKUP, {"table": np.arange(100, dtype="float32")})
    plan = tl.plan(tl.load(model, dims={"n": 1}), "3xcore", "round-robin")
    tl.split(model, plan, tmp_path / "stages")
    return tmp_path / "stages"


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as cluster:
        yield cluster


@pytest.fixture
def dask(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture(params=["threads", "dask"])
def pipeline(request, folder):
    client = request.getfixturevalue("dask") if request.param == "dask" else None
    with tl.Pipeline.load(folder, client=client) as pipeline:
        yield pipeline


def numbers(outputs):
    return (-int(output["y"][0]) for output in outputs)


def test_results_come_in_order_from_a_bounded_read_ahead(pipeline):
    counter, reused = itertools.count(), np.zeros(1, "int64")

    def endless():
        for reused[0] in counter:
            yield {"i": reused}

    assert list(itertools.islice(numbers(pipeline.map(endless())), 20)) == list(range(20))
    assert next(counter) <= 24
    assert "stage2" in pipeline.summary()


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"i": [500]}, tl.RunError, "stage1 on cpu:1 failed to run: .*out of data bounds"),
        ({"k": [1]}, tl.GraphError, "no input named 'k'"),
    ],
)
def test_a_failure_is_named_after_the_batches_before_it(pipeline, bad, error, message):
    results = numbers(pipeline.map([{"i": [1]}, {"i": [2]}, bad, {"i": [3]}]))
    assert [next(results), next(results)] == [1, 2]
    with pytest.raises(error, match=message):
        next(results)
    assert list(numbers(pipeline.map([{"i": [7]}]))) == [7]


def test_one_batch_runs_and_is_checked(pipeline):
    assert pipeline.run({"i": np.array([3, 4])})["y"].tolist() == [-3, -4]
    with pytest.raises(tl.GraphError, match="'i'"):
        pipeline.run({"i": np.array([[3]])})
    with pytest.raises(tl.RunError, match="out of data bounds"):
        pipeline.run({"i": np.array([500])})


def test_bound_sessions_hand_on_their_own_values(folder):
    """As between stages on cards, but in the processor's memory."""
    with tl.Pipeline.load(folder) as pipeline:
        keep_on_devices(pipeline._manifest, pipeline._backend._sessions, "cpu")
        values, _ = pipeline._backend.run({"i": np.array([3])})
        assert isinstance(values["v"], onnxruntime.OrtValue)
        assert list(numbers(pipeline.map({"i": [i]} for i in range(9)))) == list(range(9))


@pytest.mark.parametrize("where", ["threads", "dask"])
def test_copies_take_turns_and_results_keep_their_order(where, request, tmp_path):
    model = models.parse(LOOKUP, {"table": np.arange(100, dtype="float32")})
    plan = tl.plan(tl.load(model, dims={"n": 10**7}), "3xcore", "throughput", replicate=True)
    tl.split(model, plan, tmp_path / "stages")
    assert [len(stage.devices) for stage in plan.stages()] == [3]
    client = request.getfixturevalue("dask") if where == "dask" else None
    with tl.Pipeline.load(tmp_path / "stages", client=client) as pipeline:
        batches = ({"i": np.full(1 + 10**5 * (i % 2), i)} for i in range(20))
        assert list(numbers(pipeline.map(batches))) == list(range(20))
        results = pipeline.map([{"i": [1]}, {"i": [2]}, {"i": [500]}])
        with pytest.raises(tl.RunError, match="stage0 on cpu:1"):
            list(results)


def test_a_closed_pipeline_says_so(pipeline):
    pipeline.close()
    with pytest.raises(tl.RunError, match="closed"):
        next(pipeline.map([{"i": [1]}]))


def test_workers_need_no_shared_files_and_keep_nothing(dask, folder):
    def held():
        return sum(len(tenant.sessions) for tenant in remote._TENANTS.values())

    with tl.Pipeline.load(folder, client=dask) as pipeline:
        folder.rename(folder.with_name("gone"))
        assert sorted(dask.run(held).values()) == [1, 2]
        assert list(numbers(pipeline.map([{"i": [5]}]))) == [5]
    assert not any(dask.run(held).values())


def test_the_command_runs_on_a_scheduler(dask, folder, cli):
    np.savez("in.npz", i=[-4])
    cli("run", folder, "--inputs", "in.npz", "-o", "out.npz", "--scheduler", dask.scheduler.address)
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {
        "y": [-4],
        "j": [4],
    }


def test_a_worker_that_has_lost_its_stages_gets_them_again(dask, folder):
    with tl.Pipeline.load(folder, client=dask) as pipeline:
        # As when it is started again at the same address.
        dask.run(remote._unload, "")
        assert list(numbers(pipeline.map([{"i": [5]}]))) == [5]


def test_a_paused_worker_is_an_error(dask, folder, monkeypatch):
    def limit(nbytes, dask_worker):
        manager = dask_worker.memory_manager
        old, manager.memory_limit = manager.memory_limit, nbytes
        return old

    monkeypatch.setattr(remote, "PAUSE_SECONDS", 0.5)
    with tl.Pipeline.load(folder, client=dask) as pipeline:
        usual = max(dask.run(limit, 1000).values())
        try:
            with pytest.raises(tl.RunError, match=r"is paused.*--memory-limit"):
                list(pipeline.map(itertools.repeat({"i": [5]}, 10_000)))
        finally:
            dask.run(limit, usual)
        assert list(numbers(pipeline.map([{"i": [5]}]))) == [5]


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_every_batch_comes_out_once_and_in_order_when_workers_are_killed(dask, folder):
    seen, victims = [], list(dask.run(os.getpid).values())
    with tl.Pipeline.load(folder, client=dask) as pipeline:
        for number in numbers(pipeline.map({"i": [i]} for i in range(40))):
            seen.append(number)
            if number in (10, 25):
                os.kill(victims.pop(), signal.SIGKILL)
    assert seen == list(range(40))


@pytest.mark.skipif(os.name != "posix", reason="sends SIGSTOP")
def test_the_stages_of_a_frozen_worker_go_to_another(dask, folder, monkeypatch):
    monkeypatch.setattr(remote, "SILENCE_SECONDS", 4)
    seen, victim = [], min(dask.run(os.getpid).values())
    try:
        with tl.Pipeline.load(folder, client=dask) as pipeline:
            for number in numbers(pipeline.map({"i": [i]} for i in range(20))):
                seen.append(number)
                if number == 5:
                    os.kill(victim, signal.SIGSTOP)
    finally:
        os.kill(victim, signal.SIGCONT)
    assert seen == list(range(20))


@pytest.fixture
def with_cards(dask, folder):
    """Moves the stages to GPUs, and gives each worker stand-ins for so many cards."""

    def stand_in(count):
        def session(name, model, site, **options):
            if int(site.device.removeprefix("gpu:")) >= count:
                raise sessions.missing(site.device)
            return usual[0](name, model, sessions.Site("cpu:0", 1), **options)

        usual = remote.__dict__.setdefault("usual", (sessions.Session, sessions.device_types))
        remote.Session = sessions.Session = session
        sessions.device_types = lambda: ["cpu", "gpu"]

    def restore():
        sessions.Session, sessions.device_types = remote.__dict__.pop("usual")
        remote.Session = sessions.Session

    def give(*counts):
        for worker, count in zip(dask.nthreads(), counts, strict=True):
            dask.run(stand_in, count, workers=[worker])

    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"cpu:', '"gpu:'))
    yield give
    dask.run(restore, on_error="ignore")


def test_stages_go_only_to_workers_on_whose_cards_a_session_starts(dask, folder, with_cards):
    with_cards(0, 1)
    with tl.Pipeline.load(folder, client=dask) as pipeline:
        assert list(numbers(pipeline.map([{"i": [5]}]))) == [5]
    with_cards(0, 0)
    with pytest.raises(tl.PlacementError, match="no gpu"):
        tl.Pipeline.load(folder, client=dask)


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_a_lost_card_is_made_up_for_by_a_worker_with_one_card(dask, folder, with_cards):
    with_cards(1, 1)
    with tl.Pipeline.load(folder, client=dask) as pipeline:
        os.kill(min(dask.run(os.getpid).values()), signal.SIGKILL)
        assert list(numbers(pipeline.map([{"i": [5]}]))) == [5]


def test_stages_share_only_the_cores_that_the_process_may_use(folder, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(host, "cores", lambda: 6)
    stage = msgspec.structs.replace(read_manifest(folder).stages[0], is_core=False)
    assert threads.site_of(stage, "cpu:0", ["cpu:0", "cpu:1"], False).threads == 3


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("files", ["../stage0.onnx"], "outside its folder"),
        ("files", ["/etc/hostname"], "outside its folder"),
        ("files", ["stage9.onnx"], "missing"),
        ("files", ["manifest.json"], "stage0 on cpu:0 failed to load"),
        ("inputs", ["nothing"], "nothing gives it"),
        ("device", "tpu:0", "no tpu:0"),
    ],
)
def test_a_bad_manifest_is_refused(folder, key, value, message):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["stages"][0][key] = value
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(tl.TensorLogicError, match=message):
        tl.Pipeline.load(folder)


def test_a_later_batch_never_overwrites_a_result(tmp_path):
    text = "g (float[2] x, float[2] z) => (float[2] y, float[2] z) { y = Identity(x) }"
    model = models.parse(text)
    tl.split(model, tl.plan(tl.load(model), "core"), tmp_path / "s")
    with tl.Pipeline.load(tmp_path / "s") as pipeline:
        results = list(pipeline.map({"x": [i, i], "z": [-i, -i]} for i in range(5)))
    assert [(r["y"][0], r["z"][0]) for r in results] == [(i, -i) for i in range(5)]
